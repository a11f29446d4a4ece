//! The tokenizer against ids from the `tokenizers` and `sentencepiece` libraries; see `fixtures/tokenizers/make.py`.

use flowg_ir::{Metadata, MetadataValue};
use flowg_llm::Tokenizer;
use serde_json::{Value, from_value};

const FIXTURES: [&str; 2] = [
    include_str!("../../../fixtures/tokenizers/byte-level.json"),
    include_str!("../../../fixtures/tokenizers/sentencepiece.json"),
];

fn metadata(fixture: &str) -> Metadata {
    from_value(serde_json::from_str::<Value>(fixture).unwrap()["metadata"].take()).unwrap()
}

fn build(metadata: &Metadata) -> Tokenizer {
    Tokenizer::from_metadata(metadata).unwrap().unwrap()
}

#[test]
fn ids_match_the_libraries_that_trained_the_vocabularies() {
    for fixture in FIXTURES {
        let (mut metadata, fixture) = (metadata(fixture), serde_json::from_str::<Value>(fixture).unwrap());
        let texts: Vec<String> = from_value(fixture["texts"].clone()).unwrap();
        for (family, ids) in fixture["ids"].as_object().unwrap() {
            metadata.set("tokenizer.ggml.pre", family.as_str());
            let tokenizer = build(&metadata);
            for (text, want) in texts.iter().zip(from_value::<Vec<Vec<u32>>>(ids.clone()).unwrap()) {
                assert_eq!(tokenizer.encode(text, false), want, "{family}: {text:?}");
            }
        }
    }
}

#[test]
fn any_text_comes_back() {
    let mut rng = fastrand::Rng::with_seed(1);
    for tokenizer in FIXTURES.map(|fixture| build(&metadata(fixture))) {
        let long = [" ", "\n", "a", "9"].map(|unit| unit.repeat(50_000) + "x");
        let random = (0..300).map(|_| (0..20).map(|i| rng.char('\0'..=['z', '\u{7ff}', char::MAX][i % 3])).collect());
        for text in random.chain(long) {
            assert_eq!(tokenizer.decode(&tokenizer.encode(&text, false)), text);
        }
    }
}

#[test]
fn the_decoder_holds_back_part_of_a_character() {
    let tokenizer = build(&metadata(FIXTURES[1]));
    let byte = |byte: u8| 3 + u32::from(byte);
    let mut decoder = tokenizer.decoder();
    let pieces: Vec<_> = b"\xe2\x82\xac\xe2a\xff\xf0\x9f".iter().map(|&b| decoder.push(byte(b))).collect();
    assert_eq!(pieces, ["", "", "€", "", "\u{fffd}a", "\u{fffd}", "", ""]);
    assert_eq!(decoder.push(u32::MAX), "");
    assert_eq!(decoder.finish(), "\u{fffd}");
}

#[test]
fn control_tokens_are_parsed_only_on_request() {
    let mut metadata = metadata(FIXTURES[0]);
    let mut tokens = metadata.texts("tokenizer.ggml.tokens").unwrap().to_vec();
    let first = tokens.len() as u32;
    metadata.set("tokenizer.ggml.token_type", [vec![1i64; tokens.len()], vec![3, 1, 4]].concat());
    tokens.extend(["<|go|>", "<|im_end|>", "<think>"].map(String::from));
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.bos_token_id", i64::from(first));
    let tokenizer = build(&metadata);

    let text = "<|go|><think><|im_end|>";
    assert_eq!(tokenizer.encode(text, true), [first, first + 2, first + 1]);
    assert_eq!(tokenizer.decode(&tokenizer.encode(text, true)), "<think>");
    let plain = tokenizer.encode(text, false);
    assert_eq!(plain.iter().filter(|&&id| id >= first).collect::<Vec<_>>(), [&(first + 2)]);
    assert_eq!(tokenizer.decode(&plain), text);
    assert!(tokenizer.is_end(first + 1) && !tokenizer.is_end(first));

    assert!(!tokenizer.add_bos());
    metadata.set("tokenizer.ggml.pre", "llama-bpe");
    assert!(build(&metadata).add_bos());
    metadata.set("tokenizer.ggml.add_bos_token", false);
    assert!(!build(&metadata).add_bos());
}

#[test]
fn sentencepiece_has_its_usual_ends() {
    let tokenizer = build(&metadata(FIXTURES[1]));
    assert_eq!((tokenizer.bos(), tokenizer.eos(), tokenizer.add_bos()), (Some(1), Some(2), true));
    assert_eq!(tokenizer.encode("<s>it", true), [vec![1], tokenizer.encode("it", false)].concat());
}

#[test]
fn bad_metadata_is_named() {
    assert!(Tokenizer::from_metadata(&Metadata::new()).unwrap().is_none());
    let cases: [(usize, &str, MetadataValue, &str); 8] = [
        (0, "model", "rwkv".into(), "\"rwkv\" is not supported"),
        (0, "pre", "novel".into(), "unknown pre-tokenizer \"novel\""),
        (0, "merges", vec![String::from("ab")].into(), "merge 0 is not two tokens"),
        (0, "tokens", vec!["a".repeat(70_000)].into(), "token 0 is longer than"),
        (0, "tokens", 3.into(), "it has the wrong type"),
        (0, "eos_token_id", 70_000.into(), "70000 is out of range"),
        (1, "scores", vec![0.0].into(), "1 scores for 480 tokens"),
        (1, "token_type", vec![6i64; 480].into(), "token 0 cannot have type 6"),
    ];
    for (fixture, key, value, cause) in cases {
        let mut metadata = metadata(FIXTURES[fixture]);
        metadata.set(format!("tokenizer.ggml.{key}"), value);
        let error = Tokenizer::from_metadata(&metadata).unwrap_err().to_string();
        assert!(error.starts_with(&format!("metadata \"tokenizer.ggml.{key}\": {cause}")), "{error}");
    }
}

#[test]
fn long_runs_are_encoded_or_refused_by_every_kind_of_pattern() {
    let mut metadata = metadata(FIXTURES[0]);
    for family in ["default", "deepseek-llm", "deepseek-v3", "tiny_aya", "tekken-num3", "exaone-moe"] {
        metadata.set("tokenizer.ggml.pre", family);
        let tokenizer = build(&metadata);
        let text = [" ", "\n", "a", "9"].map(|unit| unit.repeat(20_000)).join("x");
        assert!(tokenizer.decode(&tokenizer.try_encode(&text, false).unwrap()) == text, "{family}");
    }
    let (tokenizer, spaces) = (build(&metadata), " ".repeat(1_100_000));
    assert!(tokenizer.try_encode(&spaces, false).unwrap_err().to_string().contains("gave up"));
    assert!(tokenizer.decode(&tokenizer.encode(&spaces, false)) == spaces);
}

#[test]
fn a_damaged_table_of_replacements_is_refused_or_harmless() {
    let (mut rng, mut metadata) = (fastrand::Rng::with_seed(1), metadata(FIXTURES[1]));
    metadata.set("tokenizer.ggml.model", "t5");
    let replaced = build(&metadata).encode("y y", false);
    // The root's children are in the second block, where "x" leads to the replacement "y".
    let mut units = [0u32; 512];
    (units[0], units[256 + 120], units[256 + 121]) = (256 << 10, 1 << 10 | 1 << 8 | 120, 1 << 31);
    let sound = [&2048u32.to_le_bytes(), units.map(u32::to_le_bytes).as_flattened(), "y\0é\0".as_bytes()].concat();
    let mut with = |table: Vec<u8>| {
        metadata.set("tokenizer.ggml.precompiled_charsmap", MetadataValue::Bytes(table));
        Tokenizer::from_metadata(&metadata).map(|tokenizer| tokenizer.unwrap().encode("x y", false))
    };
    assert_eq!(with(sound.clone()).unwrap(), replaced);
    for _ in 0..60 {
        let mut table = sound.clone();
        table[[0, 4, 1508, 1512, 2052][rng.usize(..5)] + rng.usize(..4)] = rng.u8(..);
        assert!(with(table).err().is_none_or(|error| error.to_string().contains("damaged")));
    }
}

#[test]
#[ignore = "needs llama.cpp's folder `models` in FLOWG_VOCABULARIES"]
fn ids_are_those_of_llama_cpps_vocabulary_tests() {
    let (mut count, mut wrong) = (0, Vec::new());
    for entry in std::fs::read_dir(std::env::var("FLOWG_VOCABULARIES").unwrap()).unwrap() {
        let path = entry.unwrap().path();
        let read = |ending| std::fs::read_to_string(path.with_added_extension(ending));
        let (Ok(texts), Ok(lines)) = (read("inp"), read("out")) else { continue };
        let tokenizer = build(&flowg_runtime::Model::load_metadata(&path).unwrap());
        for (text, line) in texts.split_terminator("\n__ggml_vocab_test__\n").zip(lines.lines()) {
            let want: Vec<u32> = line.split_whitespace().map(|id| id.parse().unwrap()).collect();
            count += 1;
            if tokenizer.encode(text, false) != want {
                wrong.push(format!("{}: {text:?}", path.display()));
            }
        }
    }
    println!("{count} texts");
    assert!(count > 0 && wrong.is_empty(), "{wrong:#?}");
}
