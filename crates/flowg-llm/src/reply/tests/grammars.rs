//! What the grammar of a reply lets a model write.

use std::time::{Duration, Instant};

use super::*;
use crate::Grammars;
use crate::grammar::NextMask;

/// The tokens that a mask lets through.
fn allowed(mask: &NextMask) -> Vec<u32> {
    let bits = mask.bits(Instant::now() + Duration::from_secs(600)).unwrap().unwrap();
    (0..bits.len() as u32 * 32).filter(|&token| bits[token as usize / 32] >> (token % 32) & 1 == 1).collect()
}

impl Model {
    fn first_mask(&self, reply: &Reply) -> NextMask {
        let grammars = Grammars::new(&self.tokenizer, self.tokenizer.vocabulary_size());
        NextMask::first(&grammars.compile(&reply.grammar().unwrap().unwrap()).unwrap())
    }

    fn admits(&self, mut mask: NextMask, tokens: &[u32]) -> bool {
        for token in tokens {
            if !allowed(&mask).contains(token) {
                return false;
            }
            mask = mask.after(*token);
        }
        allowed(&mask).iter().any(|&token| self.tokenizer.is_end(token))
    }

    /// A reply of random tokens, which lean to those that spell the end of a free text.
    fn wander(&self, mut mask: NextMask, rng: &mut Rng) -> Vec<u32> {
        let ends = ["</think>", "<|done|>", "<|end|>", "<|q|>", "</value>", "</parameter>", "</|X|", "\""];
        let (mut tokens, mut plan) = (Vec::new(), Vec::new());
        loop {
            let allowed = allowed(&mask);
            if plan.is_empty() && allowed.len() > 50 && rng.bool() {
                plan = self.tokenizer.encode(rng.choice(ends).unwrap(), true);
                plan.reverse();
            }
            let token = plan.pop().filter(|token| allowed.contains(token)).or(rng.choice(allowed)).unwrap();
            if self.tokenizer.is_end(token) {
                return tokens;
            }
            tokens.push(token);
            mask = mask.after(token);
        }
    }
}

/// A tool with an argument of each kind that a grammar writes in its own way.
fn strict_tool() -> Tool {
    let properties = json!({
        "text": {"type": "string"},
        "unit": {"enum": ["1", "true"]},
        "count": {"$ref": "#/$defs/digit"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
    });
    let digit = json!({"type": "integer", "minimum": 0, "maximum": 9});
    let schema = json!({"properties": properties, "required": ["count"], "additionalProperties": false, "$defs": {"digit": digit}});
    Tool { is_strict: true, ..Tool::new("get", schema) }
}

#[test]
fn whatever_the_grammar_of_a_forced_call_allows_keeps_the_schema() {
    for (kind, template) in templates() {
        let (model, mut rng) = (Model::new(template, &CONTROLS), Rng::with_seed(3));
        let reply = model.reply().with_tools(vec![strict_tool()]).with_choice(Choice::Required, true);
        let mask = model.first_mask(&reply);
        allowed(&mask);
        for _ in 0..12 {
            let tokens = model.wander(mask.clone(), &mut rng);
            let said = model.parse(&reply, &tokens);
            let is_valid = |(key, value): (&String, &Value)| match &**key {
                "text" => value.is_string(),
                "unit" => value == "1" || value == "true",
                "count" => value.as_u64().is_some_and(|count| count < 10),
                _ => key == "code" && value.as_str().is_some_and(|code| code.len() == 2 && code.parse::<u8>().is_ok()),
            };
            let keeps = |(name, given): &(String, Value)| {
                name == "get" && given["count"].is_u64() && given.as_object().unwrap().iter().all(is_valid)
            };
            let is_right = said.content.is_empty() && !said.calls.is_empty() && said.calls.iter().all(keeps);
            assert!(is_right, "{kind}: {said:?} from {:?}", model.tokenizer.decode(&tokens));
        }
    }
}

#[test]
fn a_grammar_admits_what_the_template_writes_and_no_wrong_call() {
    for (kind, template) in templates() {
        let model = Model::new(template, &CONTROLS);
        let mask = model.first_mask(&model.reply().with_tools(vec![strict_tool()]));
        let admits =
            |said: Said| model.admits(mask.clone(), &model.generate(&Said { reasoning: "Hm.".into(), ..said }));
        assert!(admits(saying("a < b")), "{kind}");
        assert!(admits(calling(&[("get", json!({"count": 3}))])), "{kind}");
        assert!(
            kind == "python" || admits(calling(&[("get", json!({"text": "a </ b", "unit": "1", "count": 3}))])),
            "{kind}"
        );
        for wrong in [("get", json!({"count": 30})), ("get", json!({})), ("get_all", json!({"count": 3}))] {
            assert!(!admits(calling(&[wrong])), "{kind}");
        }

        let shaped = Reply { tools: [].into(), ..model.reply() }.with_content(Some(Grammar::Regex("yes|no".into())));
        let (mask, mut rng) = (model.first_mask(&shaped), Rng::with_seed(4));
        allowed(&mask);
        for _ in 0..8 {
            let said = model.parse(&shaped, &model.wander(mask.clone(), &mut rng));
            assert!(["yes", "no"].contains(&&*said.content), "{kind}: {said:?}");
        }
    }
}

#[test]
fn a_grammar_lets_a_header_name_its_recipient_last() {
    let model = Model::of("headers");
    let reply = model.reply().with_tools(vec![strict_tool()]);
    let tokens = model.tokenizer.encode(r#"<|channel|>commentary to=functions.get json<|message|>{"count":2}"#, true);
    assert!(model.admits(model.first_mask(&reply), &tokens));
    assert_eq!(model.parse(&reply, &tokens), calling(&[("get", json!({"count": 2}))]));
}
