//! Loading GGUF files that the tests write themselves.

mod writer;

use std::io::Write;

use flowg_frontends::{Result, gguf};
use flowg_ir::{Bindings, Interpreter, Module, Tensor};
use writer::Gguf;

fn load(bytes: &[u8]) -> Result<Module> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    gguf::load(&file)
}

#[track_caller]
fn refused(bytes: &[u8], cause: &str) {
    let error = load(bytes).unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

fn forward(module: &Module, inputs: [&[i32]; 4]) -> Vec<f32> {
    let mut interpreter = Interpreter::new(module, &Bindings::from_iter([("S", 2), ("C", 8)])).unwrap();
    interpreter.run("forward", &inputs.map(|input| Tensor::from_i32([input.len()], input).unwrap())).unwrap()[0]
        .to_f32()
}

/// Every feature of the architecture at once.
fn elaborate() -> Gguf {
    let mut file = Gguf::llama()
        .float("llama.rope.freq_base", 50.0)
        .text("llama.rope.scaling.type", "linear")
        .float("llama.rope.scaling.factor", 2.5)
        .int("llama.vocab_size", 11)
        .tensor("rope_freqs.weight", &[2], 0, [0.5f32, 0.125].map(f32::to_le_bytes).concat())
        .random("output.weight", &[11, 8]);
    let biases = [
        ("attn_q", 8),
        ("attn_k", 4),
        ("attn_v", 4),
        ("attn_output", 8),
        ("ffn_gate", 12),
        ("ffn_up", 12),
        ("ffn_down", 8),
    ];
    for (name, width) in biases {
        file = file.random(&format!("blk.0.{name}.bias"), &[width]);
    }
    file
}

#[test]
fn biases_and_rope_scaling_match_llama_cpp() {
    // From llama.cpp build 9222 on the CPU with an f32 cache.
    let want =
        [-0.20834f32, -0.39254, 0.95481, -1.17048, 1.31806, -0.53785, 0.52781, 0.17041, 0.08959, 0.00339, -0.91661];
    let got = forward(&load(&elaborate().bytes()).unwrap(), [&[3, 1, 4, 10, 5], &[0, 1, 2, 3, 4], &[0; 5], &[4]]);
    let peak = want.iter().fold(0.0, |peak, logit| logit.abs().max(peak));
    assert!(got.len() == 11 && got.iter().zip(want).all(|(a, b)| (a - b).abs() <= 5e-3 * peak), "{got:?}");
}

#[test]
fn sequences_in_one_batch_do_not_mix() {
    let module = load(&Gguf::llama().bytes()).unwrap();
    let alone = |tokens: &[i32]| forward(&module, [tokens, &[0, 1], &[0, 0], &[1]]);
    let together = forward(&module, [&[3, 7, 4, 8], &[0, 0, 1, 1], &[0, 1, 0, 1], &[3, 2]]);
    assert_eq!(together, [alone(&[7, 8]), alone(&[3, 4])].concat());
    assert_ne!(alone(&[3, 8]), alone(&[7, 8]));
}

#[test]
fn embeddings_stand_for_tokens_and_hidden_states_precede_the_logits() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let source = Gguf::llama();
    file.write_all(&source.bytes()).unwrap();
    let options = gguf::Options { takes_embeddings: true, gives_hidden: true, ..Default::default() };
    let (plain, module) = (gguf::load(&file).unwrap(), gguf::load_with(&file, &options).unwrap());
    let contract = flowg_frontends::contract::Contract::read(module.metadata()).unwrap();
    assert_eq!((contract.embedding_width, contract.hidden_width, contract.check(&module)), (Some(8), Some(8), Ok(())));

    let table = source.tensors["token_embd.weight"].data.as_chunks().0.iter().map(|&x| f32::from_le_bytes(x));
    let table: Vec<_> = table.collect();
    // The row beside a token is not looked at.
    let embeddings = Tensor::from_f32([3, 8], &[&table[3 * 8..][..8], &[f32::NAN; 8], &table[4 * 8..][..8]].concat());
    let ids = [&[-1, 7, -1][..], &[0, 1, 2], &[0; 3], &[2]].map(|ids| Tensor::from_i32([ids.len()], ids).unwrap());
    let mut interpreter = Interpreter::new(&module, &Bindings::from_iter([("S", 2), ("C", 8)])).unwrap();
    let outputs = interpreter.run("forward", &[&ids[..], &[embeddings.unwrap()]].concat()).unwrap();
    let (logits, hidden) = (outputs[0].to_f32(), outputs[1].to_f32());
    assert_eq!(logits, forward(&plain, [&[3, 7, 4], &[0, 1, 2], &[0; 3], &[2]]));
    for (logit, row) in logits.iter().zip(table.chunks(8)) {
        let projected: f32 = row.iter().zip(&hidden).map(|(weight, state)| weight * state).sum();
        assert!((logit - projected).abs() < 1e-5, "{logit}, not {projected}");
    }
}

#[test]
fn metadata_is_kept_and_summed_up() {
    let nested =
        [&9u32.to_le_bytes()[..], &1u64.to_le_bytes(), &0u32.to_le_bytes(), &1u64.to_le_bytes(), &[7]].concat();
    let mut bytes = Gguf::llama().raw("general.small", 1, &[0xff]).raw("general.nested", 9, &nested).bytes();
    bytes[4] = 2;
    let module = load(&bytes).unwrap();
    let keys = ["general.small", "llm.context_length", "llm.vocabulary", "llm.layers", "llama.block_count"];
    assert_eq!(keys.map(|key| module.metadata().int(key)), [Some(-1), Some(32), Some(11), Some(1), None]);
    assert_eq!(module.metadata().text("tokenizer.ggml.model"), Some("no_vocab"));
}

#[test]
fn a_split_model_equals_the_whole() {
    let (mut first, mut second) = (Gguf::llama(), Gguf::default());
    second.tensors = first.tensors.split_off("blk.0.ffn");
    let folder = tempfile::tempdir().unwrap();
    let paths = [1, 2].map(|part| folder.path().join(format!("m-0000{part}-of-00002.gguf")));
    for (part, file) in [first, second].into_iter().enumerate() {
        let file = file.int("split.no", part as u32).int("split.count", 2).int("split.tensors.count", 11);
        std::fs::write(&paths[part], file.bytes()).unwrap();
    }
    assert_eq!(gguf::load(&paths[0]).unwrap(), load(&Gguf::llama().bytes()).unwrap());
    assert!(gguf::load(&paths[1]).unwrap_err().to_string().contains("ends in -00001-of-00002.gguf"));
    std::fs::remove_file(&paths[1]).unwrap();
    assert!(gguf::load(&paths[0]).unwrap_err().to_string().contains("m-00002-of-00002.gguf: "));
}

#[test]
fn files_that_are_not_models_are_named() {
    refused(b"", "it is empty");
    refused(b"\xef\xbb\xbf\r\n<!DOCTYPE html><title>Sign in</title>", "an HTML page");
    refused(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer");
    refused(b"GGUF\x01\0\0\0", "version 1 is not supported");
    refused(b"GGUF\0\0\0\x03", "big-endian");
    assert!(gguf::load(std::env::temp_dir()).unwrap_err().to_string().ends_with("not a regular file"));
}

#[test]
fn what_is_missing_or_unknown_is_named() {
    let llama = Gguf::llama;
    for (file, cause) in [
        (llama().without("blk.0.attn_k.weight"), "tensor \"blk.0.attn_k.weight\" is missing"),
        (llama().without("llama.block_count"), "metadata \"llama.block_count\" is missing"),
        (llama().int("llama.block_count", i32::MAX as u32), "tensor \"blk.1.attn_norm.weight\" is missing"),
        (llama().int("llama.attention.head_count", 0), "expected a positive size"),
        (llama().int("llama.attention.head_count_kv", 3), "not a multiple of 3"),
        (llama().int("llama.feed_forward_length", 16), "has shape [12, 8], but the metadata implies [16, 8]"),
        (llama().float("llama.rope.freq_base", 0.0), "not finite"),
        (llama().int("general.alignment", 0), "not a power of two"),
        (llama().text("general.architecture", "novel"), "unknown architecture \"novel\""),
        (llama().tensor("output.weight", &[11, 8], 99, vec![]), "unknown encoding 99"),
        (llama().tensor("output.weight", &[11, 8], 15, vec![]), "encoding Q8_K is not supported"),
        (llama().tensor("output.weight", &[11, 8], 8, vec![]), "not whole blocks of 32"),
        (llama().tensor("output.weight", &[1 << 40, 1 << 40], 0, vec![]), "overflows"),
        (llama().tensor("output.weight", &[1 << 40], 0, vec![]), "past the file's"),
        (llama().tensor("output.weight", &[2, 8], 0, vec![]), "overlap"),
        (llama().random("blk.0.attn_q_norm.weight", &[4]), "has no place in the llama architecture"),
        (llama().text("llama.rope.scaling.type", "novel"), "rope scaling \"novel\" is not supported"),
        (llama().int("llama.expert_count", 8), "metadata \"llama.expert_used_count\" is missing"),
        (llama().int("llama.expert_shared_count", 2), "\"llama.expert_shared_count\" is 2"),
        (llama().raw("a", 9, &[0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0]), "4294967296 list items do not fit"),
        (llama().raw("a", 9, &[9, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0].repeat(50)), "nest more than 8 deep"),
    ] {
        refused(&file.bytes(), cause);
    }
}

#[test]
fn every_truncation_is_called_one() {
    let file = Gguf::llama().bytes();
    (1..file.len()).step_by(3).for_each(|len| refused(&file[..len], "truncated"));
}

#[test]
fn a_corrupt_header_is_refused_or_runs() {
    let file = elaborate().bytes();
    let header = file.len() - elaborate().tensors.values().map(|tensor| tensor.data.len()).sum::<usize>();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..4000 {
        let mut damaged = file.clone();
        damaged[rng.usize(..header)] = [0, 1, 0x7f, 0xff, rng.u8(..)][rng.usize(..5)];
        if let Ok(module) = load(&damaged) {
            assert_eq!(forward(&module, [&[1], &[0], &[0], &[0]]).len(), 11);
            accepted += 1;
        }
    }
    assert!((1..4000).contains(&accepted));
}

#[test]
fn codecs_match_the_gguf_package() {
    let fixture: serde_json::Value =
        serde_json::from_str(include_str!("../../../../fixtures/gguf/blocks.json")).unwrap();
    for codec in gguf::codecs() {
        let case = &fixture[codec.name()];
        let block: Vec<u8> = serde_json::from_value(case["block"].clone()).unwrap();
        let want: Vec<f32> = serde_json::from_value(case["values"].clone()).unwrap();
        assert_eq!((block.len(), codec.decode(&block)), (codec.bytes(), want), "{}", codec.name());
    }
}

#[test]
fn codecs_survive_both_stored_forms() {
    let mut module = flowg_ir::Module::new();
    for codec in gguf::codecs() {
        let (shape, block) = ([codec.block()], vec![7; codec.bytes()]);
        module.add_constant(flowg_ir::Constant::encoded("block", &shape, codec, block).unwrap());
    }
    let folder = tempfile::tempdir().unwrap();
    module.save(folder.path().join("m.fg")).unwrap();
    assert!(flowg_ir::Module::open(folder.path().join("m.fg")).unwrap() == module);
    assert!(flowg_ir::Module::from_text(&module.to_text()).unwrap() == module);
}
