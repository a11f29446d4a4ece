//! Constrained generation, with a model that has a token for each letter and some longer ones.

use std::collections::BTreeSet;
use std::sync::Arc;

use flowg_ir::Metadata;
use flowg_llm::{Engine, Grammar, Grammars, Request, Tokenizer};
use serde_json::{Value, json};

use crate::{load, warm, with_table};

const END: u32 = 0;

fn tokenizer() -> Arc<Tokenizer> {
    let letters = ('!'..='~').chain(['Ġ', 'Ċ']).map(String::from);
    let tokens: Vec<_> = ["<end>", "<mark>", "ab", "\":"].map(String::from).into_iter().chain(letters).collect();
    let mut metadata = Metadata::new();
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "gpt-2");
    metadata
        .set("tokenizer.ggml.token_type", Vec::from_iter((0..tokens.len()).map(|id| if id < 2 { 3i64 } else { 1 })));
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.merges", ["a b", "\" :"].map(String::from).to_vec());
    metadata.set("tokenizer.ggml.eos_token_id", i64::from(END));
    Tokenizer::from_metadata(&metadata).unwrap().unwrap().into()
}

/// The texts that end by themselves, of many from a model to which all tokens are alike. It has more logits than tokens.
fn language(device: &str, grammar: Grammar) -> BTreeSet<String> {
    let (tokenizer, model) = (tokenizer(), with_table(130, |_, _| 0.0));
    let constraint = Grammars::new(&tokenizer, 130).compile(&grammar).unwrap();
    let mut engine = Engine::new(&model, Some(100)).unwrap();
    let (mut session, mut sampling) = (load(device, engine.workload()), warm());
    for seed in 0..100 {
        sampling.seed = seed;
        let mut request = Request::new([5], 12, sampling);
        request.constraint = Some(constraint.clone());
        engine.submit(request).unwrap();
    }
    let (mut texts, mut ended) = (vec![String::new(); 100], BTreeSet::new());
    while engine.running() > 0 {
        for output in engine.step(&mut *session).unwrap() {
            match output.token.unwrap() {
                END => {
                    engine.stop(output.slot);
                    ended.insert(texts[output.slot].clone());
                }
                token => texts[output.slot] += &tokenizer.spelling(token).unwrap().replace('Ġ', " "),
            }
        }
    }
    ended
}

fn set(texts: &[&str]) -> BTreeSet<String> {
    texts.iter().map(|&text| text.into()).collect()
}

#[test]
fn a_constraint_lets_its_whole_language_through_and_nothing_else() {
    for device in ["cpu", "vulkan"] {
        assert_eq!(
            language(device, Grammar::Regex("(ab|/){1,2}|<end>".into())),
            set(&["ab", "/", "abab", "ab/", "/ab", "//", "<end>"])
        );
    }
    assert_eq!(
        language("cpu", Grammar::JsonSchema(r#"{"enum": [true, "a", 7]}"#.into())),
        set(&["true", "\"a\"", "7"])
    );
    assert_eq!(language("cpu", Grammar::Lark("start: <[1]> \"a\"?".into())), set(&["<mark>", "<mark>a"]));
}

#[test]
fn what_pydantic_and_zod_write_for_dictionaries_and_formats_is_kept() {
    let named = json!({"propertyNames": {"$ref": "#/$defs/key"}, "$defs": {"key": {"enum": ["a"], "type": "string"}}});
    let mut dictionary = json!({"type": "object", "additionalProperties": {"const": 1}});
    dictionary.as_object_mut().unwrap().extend(named.as_object().unwrap().clone());
    let compact = |schema: Value| {
        BTreeSet::from_iter(
            language("cpu", Grammar::JsonSchema(schema.to_string())).iter().map(|it| it.replace([' ', 'Ċ'], "")),
        )
    };
    assert_eq!(compact(dictionary), set(&["{}", r#"{"a":1}"#]));
    assert_eq!(
        compact(json!({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": false})),
        set(&["{}"])
    );
    assert_eq!(compact(json!({"enum": ["a"], "format": "path"})), set(&[r#""a""#]));
}

#[test]
fn gbnf_means_what_it_does_in_llama_cpp() {
    let cases: [(&str, &[&str]); 5] = [
        ("root ::= \"x\" | # or\r\n  \"\\\"\\x41\" |\r\n", &["x", "\"A", ""]),
        (
            "root ::= my-pair{1,2}\nmy-pair ::= [\\]a-b]",
            &["]", "a", "b", "]]", "]a", "]b", "a]", "aa", "ab", "b]", "ba", "bb"],
        ),
        ("root ::= [^\\x00-|] ( \"-\"? )", &["}", "~", "}-", "~-"]),
        ("root ::= <mark> [+-]", &["<mark>+", "<mark>-"]),
        ("root ::= \"a\"{2}? \"b\"{0}", &["", "aa"]),
    ];
    for (grammar, texts) in cases {
        assert_eq!(language("cpu", Grammar::Gbnf(grammar.into())), set(texts), "{grammar}");
    }
    let nested = language("cpu", Grammar::Gbnf("root ::= \"(\" gap root \")\" | \"x\"\ngap ::= \"_\"?".into()));
    assert!(nested.is_superset(&set(&["x", "(x)", "(_x)"])));
    for text in nested {
        let (open, close) = text.split_once('x').unwrap();
        assert_eq!(open.replace("(_", "(").replace('(', ")"), close);
    }
}

#[test]
fn a_grammar_that_cannot_be_kept_is_refused_with_its_cause() {
    let grammars = Grammars::new(&tokenizer(), 130);
    let cases = [
        (Grammar::JsonSchema(r#"{"type": "array", "uniqueItems": true}"#.into()), "uniqueItems"),
        (Grammar::JsonSchema(r#"{"not": {}, "x-guidance": {"lenient": true}}"#.into()), "not"),
        (Grammar::JsonSchema(r#"{"$ref": "https://example.com/a.json"}"#.into()), "example.com"),
        (Grammar::JsonSchema("{\n\"type\"".into()), "line 2"),
        (Grammar::Regex("a".repeat(Grammar::MAX_BYTES + 1)), "the limit is 262144"),
        (
            Grammar::JsonSchema(
                json!({"allOf": vec![json!({"$ref": "#/$defs/a"}); 9], "$defs": {"a": {"pattern": "a"}}}).to_string(),
            ),
            "8 patterns",
        ),
        (
            Grammar::JsonSchema(
                json!({"items": [{"properties": Value::from_iter((0..1001).map(|key| (key.to_string(), true)))}]})
                    .to_string(),
            ),
            "1000 properties",
        ),
        (Grammar::Lark(format!("start: A\nA: /&/ {}", "& \"&\" ".repeat(8))), "intersections"),
        (Grammar::Gbnf("root ::= root \"a\"".into()), "no text matches it"),
        (Grammar::Regex("(a".into()), "unclosed group"),
        (Grammar::Gbnf("root ::= a\n\nb ::= (\"x\"".into()), "line 3: a parenthesis"),
        (Grammar::Gbnf("root ::= other".into()), "other, which is not defined"),
        (Grammar::Gbnf(format!("root ::= {}", "(".repeat(9999))), "nested more than"),
        (Grammar::Gbnf(format!("root ::= \"a\"{}", "*".repeat(9999))), "nested more than"),
    ];
    for (grammar, cause) in cases {
        let refusal = grammars.compile(&grammar).err().unwrap().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn no_gbnf_makes_the_reader_panic() {
    let pieces = [
        "root", "a", " ::= ", "\n", "\"", "[", "]", "(", ")", "|", "*", "{", "2", ",", "}", "\\", "x", "u", "é", "-",
        "^", ".", "<", ">", "#", " ", "\"b\"",
    ];
    let (grammars, mut rng, mut accepted) = (Grammars::new(&tokenizer(), 130), fastrand::Rng::with_seed(1), 0);
    for _ in 0..5000 {
        let body: String = (0..rng.usize(..10)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
        match grammars.compile(&Grammar::Gbnf(format!("root ::= {body}"))) {
            Ok(_) => accepted += 1,
            Err(cause) => assert!(!cause.to_string().contains("panic"), "{body:?}: {cause}"),
        }
    }
    assert!(accepted > 100);
}
