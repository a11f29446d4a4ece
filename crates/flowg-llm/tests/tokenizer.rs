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
    let cases: [(usize, &str, MetadataValue, &str); 7] = [
        (0, "model", "bert".into(), "\"bert\" is not supported"),
        (0, "pre", "novel".into(), "unknown pre-tokenizer \"novel\""),
        (0, "merges", vec![String::from("ab")].into(), "merge 0 is not two tokens"),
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
