//! GGUF files, changed entry by entry.

#[allow(dead_code)]
#[path = "../../../flowg-frontends/tests/gguf/writer.rs"]
mod writer;

use std::path::Path;

use fastrand::Rng;
use flowg_llm::{Encoder, LanguageModel};
use flowg_runtime::Model;
use writer::Gguf;

use crate::{File, Format, Reached, bytes, edge, files, graphs, pick, text};

pub(crate) const FORMAT: Format = Format { name: "gguf", quick: 200, seeds, mutate, check };

const ARCHITECTURES: [&str; 9] = ["llama", "qwen2", "qwen3", "qwen3moe", "gemma2", "gemma3", "phi3", "gpt2", "mamba2"];
/// The bytes of each type of number; 8 and 9 are strings and lists.
const WIDTHS: [usize; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8];

pub(crate) fn llama() -> Gguf {
    Gguf::llama()
}

/// One layer of width 8, with a classifier and a tokenizer.
fn bert() -> Gguf {
    let words = ["[UNK]", "[CLS]", "[SEP]", "▁hello", "s"];
    let spelled = words.iter().flat_map(|word| [&(word.len() as u64).to_le_bytes(), word.as_bytes()].concat());
    let tokens = [&8u32.to_le_bytes()[..], &(words.len() as u64).to_le_bytes(), &Vec::from_iter(spelled)].concat();
    let file = Gguf::default().text("general.architecture", "bert").float("bert.attention.layer_norm_epsilon", 1e-12);
    let file = file.text("tokenizer.ggml.model", "bert").int("tokenizer.ggml.unknown_token_id", 0);
    let mut file = file.raw("tokenizer.ggml.tokens", 9, &tokens).int("bert.pooling_type", 4);
    let sizes = [("block_count", 1), ("context_length", 32), ("embedding_length", 8), ("feed_forward_length", 12)];
    for (key, size) in sizes.into_iter().chain([("attention.head_count", 2)]) {
        file = file.int(&format!("bert.{key}"), size);
    }
    let shapes: [(&[&str], &[u64]); 8] = [
        (&["token_embd"], &[5, 8]),
        (&["position_embd"], &[32, 8]),
        (&["token_types", "cls.output"], &[2, 8]),
        (&["token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"], &[8]),
        (&["blk.0.attn_qkv"], &[24, 8]),
        (&["blk.0.attn_output", "cls"], &[8, 8]),
        (&["blk.0.ffn_up"], &[12, 8]),
        (&["blk.0.ffn_down"], &[8, 12]),
    ];
    let tensors = shapes.iter().flat_map(|&(names, shape)| names.iter().map(move |name| (name, shape)));
    tensors.fold(file, |file, (name, shape)| file.random(&format!("{name}.weight"), shape))
}

fn seeds() -> Vec<File> {
    let scaled = llama().text("llama.rope.scaling.type", "yarn").float("llama.rope.scaling.factor", 2.5);
    let scaled = scaled.int("llama.rope.scaling.original_context_length", 16).int("llama.rope.dimension_count", 4);
    [llama().bytes(), scaled.bytes(), bert().bytes()].into_iter().chain(files("gguf", &["examples"])).collect()
}

fn take<'a>(rest: &mut &'a [u8], length: usize) -> Option<&'a [u8]> {
    rest.split_off(..length)
}

fn number(rest: &mut &[u8], width: usize) -> Option<u64> {
    Some(take(rest, width)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
}

fn string(rest: &mut &[u8]) -> Option<String> {
    let length = number(rest, 8)? as usize;
    Some(String::from_utf8_lossy(take(rest, length)?).into())
}

fn skip(rest: &mut &[u8], kind: u64) -> Option<()> {
    match kind {
        8 => string(rest).map(drop),
        9 => {
            let kind = number(rest, 4).filter(|&kind| kind != 9)?;
            (0..number(rest, 8)?).try_for_each(|_| skip(rest, kind))
        }
        _ => take(rest, *WIDTHS.get(kind as usize)?).map(drop),
    }
}

/// With the length of its header.
fn parse(file: &[u8]) -> Option<(Gguf, usize)> {
    let (rest, mut parsed, mut tensors) = (&mut file.get(8..)?, Gguf::default(), Vec::new());
    let (tensor_count, entries) = (number(rest, 8)?, number(rest, 8)?);
    for _ in 0..entries {
        let (key, value) = (string(rest)?, *rest);
        number(rest, 4).and_then(|kind| skip(rest, kind))?;
        parsed.metadata.insert(key, value[..value.len() - rest.len()].into());
    }
    for _ in 0..tensor_count {
        let name = string(rest)?;
        let mut shape = (0..number(rest, 4)?).map(|_| number(rest, 8)).collect::<Option<Vec<_>>>()?;
        shape.reverse();
        tensors.push((name, shape, number(rest, 4)? as u32, number(rest, 8)? as usize));
    }
    let header = file.len() - rest.len();
    let mut data = file.get(header.next_multiple_of(32)..)?;
    for (name, shape, encoding, offset) in tensors.into_iter().rev() {
        parsed = parsed.tensor(&name, &shape, encoding, data.split_off(offset..)?.into());
    }
    Some((parsed, header))
}

/// Gives one size another value in the metadata and in every shape, so that they still agree.
fn resize(file: &mut Gguf, old: u64, new: u64) {
    let entry = |size: u64| [4, size as u32].map(u32::to_le_bytes).concat();
    file.metadata.values_mut().filter(|value| **value == entry(old)).for_each(|value| *value = entry(new));
    for tensor in file.tensors.values_mut() {
        for length in tensor.shape.iter_mut().filter(|length| **length == old) {
            *length = new;
            tensor
                .data
                .resize((tensor.data.len() as u64).saturating_mul(new).div_ceil(old.max(1)).min(1 << 18) as usize, 0);
        }
    }
}

fn change(rng: &mut Rng, mut file: Gguf, other: &Gguf) -> Option<Gguf> {
    let (key, name) = (rng.choice(file.metadata.keys())?.clone(), rng.choice(file.tensors.keys())?.clone());
    let architecture = string(&mut file.metadata.get("general.architecture")?.get(4..)?)?;
    let (value, tensor) = (file.metadata.get_mut(&key)?, file.tensors.get_mut(&name)?);
    match rng.u8(..16) {
        0..6 => match value[0] {
            6 => return Some(file.float(&key, *pick(rng, &[0.0, -1.0, 0.5, 1e-40, 3e38, f32::NAN, f32::INFINITY]))),
            8 => {
                let new = text::mutate(rng, &value[12..], &value[12..], &["\"\"", "none", "range(99999999999)", "[]"]);
                return Some(file.text(&key, &String::from_utf8_lossy(&new)));
            }
            9 => *value = [&value[..4], &bytes::mutate(rng, &value[4..])].concat(),
            _ => {
                let (old, kind) = (number(&mut &value[4..], value.len() - 4)?, *pick(rng, &[4, 4, 5, 10, 11, 7, 12]));
                return Some(file.raw(&key, kind, &edge(rng, old as i64).to_le_bytes()[..WIDTHS[kind as usize]]));
            }
        },
        6 | 7 => return Some(file.without(if rng.u8(..3) > 0 { &key } else { &name })),
        8 | 9 => {
            let (key, value) = rng.choice(&other.metadata)?;
            let owned = key.split_once('.').filter(|(owner, _)| ARCHITECTURES.contains(owner));
            file.metadata
                .insert(owned.map_or(key.clone(), |(_, rest)| format!("{architecture}.{rest}")), value.clone());
        }
        10 => {
            let new = pick(rng, &ARCHITECTURES);
            file.metadata =
                file.metadata.into_iter().map(|(key, value)| (key.replace(&architecture, new), value)).collect();
            return Some(file.text("general.architecture", new));
        }
        11 => tensor.encoding = rng.u32(..42),
        12 if rng.bool() => tensor.shape.insert(rng.usize(..=tensor.shape.len()), edge(rng, 1) as u64),
        12 => file.tensors.extend(rng.choice(&other.tensors).map(|(name, tensor)| (name.clone(), tensor.clone()))),
        13 => *rng.choice(&mut tensor.shape)? = edge(rng, 32) as u64,
        _ => {
            let old = *rng.choice(&tensor.shape)?;
            resize(&mut file, old, edge(rng, old as i64) as u64);
        }
    }
    Some(file)
}

pub(crate) fn mutate(rng: &mut Rng, file: &[u8], seeds: &[File]) -> File {
    let Some((parsed, header)) = parse(file) else { return bytes::mutate(rng, file) };
    let (other, _) = parse(&pick(rng, seeds)[..]).unwrap();
    match (0..rng.u8(1..4)).try_fold(parsed, |parsed, _| change(rng, parsed, &other)) {
        Some(changed) if rng.u8(..6) > 0 => changed.bytes(),
        _ => [&bytes::mutate(rng, &file[..header]), &file[header..]].concat(),
    }
}

fn check(rng: &mut Rng, path: &Path) -> Reached {
    let Ok(model) = Model::load(path) else { return Reached::Refused };
    if let (Ok(encoder), Some(module)) = (Encoder::new(model.clone()), model.module()) {
        let _ = (encoder.text("Hello, wörld!", None), encoder.pair("hellos", "[SEP] 猫", None));
        return graphs::compile(rng, module);
    }
    let Ok(model) = LanguageModel::new(model) else { return Reached::Refused };
    if let Ok(tokenizer) = model.tokenizer() {
        tokenizer.decode(&tokenizer.encode("Hello, wörld! 12345\n\t<s>猫", true));
        let _ = model.chat_prompt(&tokenizer, "Hello");
    }
    let Ok(Some(mut module)) = model.entries_with_sampling() else { return Reached::Accepted };
    let name = pick(rng, module.functions()).name().to_owned();
    module.retain_functions(|function| function.name() == name);
    graphs::compile(rng, &module)
}
