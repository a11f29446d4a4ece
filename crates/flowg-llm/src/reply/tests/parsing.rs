//! What the parser makes of replies that are well formed, damaged or cut.

use super::*;

#[test]
fn what_a_template_writes_is_read_back() {
    for (kind, template) in templates() {
        let (model, mut rng) = (Model::new(template, &CONTROLS), Rng::with_seed(1));
        assert!(model.syntax.has_calls(), "{kind}");
        for _ in 0..100 {
            let said = model.random(&mut rng);
            let tokens = model.generate(&said);
            assert_eq!(model.parse(&model.reply(), &tokens), said, "{kind}: {:?}", model.tokenizer.decode(&tokens));
        }
    }
}

#[test]
fn damaged_replies_are_read_alike_however_they_are_cut() {
    for (kind, template) in templates() {
        let (model, mut rng) = (Model::new(template, &CONTROLS), Rng::with_seed(2));
        let (tokenizer, reply) = (&model.tokenizer, model.reply());
        for _ in 0..200 {
            let mut tokens = model.generate(&model.random(&mut rng));
            for _ in 0..rng.usize(1..5) {
                let (place, start) = (rng.usize(..=tokens.len()), rng.usize(..=tokens.len()));
                let run = start..tokens.len().min(start + rng.usize(..30));
                match rng.u8(..3) {
                    0 => tokens.insert(place, rng.u32(..tokenizer.vocabulary_size() as u32 + 2)),
                    1 => _ = tokens.drain(run),
                    _ => _ = tokens.splice(place..place, tokens[run].to_vec()),
                }
            }
            let mut decoder = tokenizer.decoder();
            let mut units = Vec::new();
            for &token in &tokens {
                units.extend(decoder.push(token).chars().map(Unit::Char));
                units.extend(tokenizer.is_control(token).then_some(Unit::Control(token)));
            }
            units.extend(decoder.finish().chars().map(Unit::Char));
            let at_once = gathered(reply.parser(tokenizer).read_all(units));
            assert_eq!(model.parse(&reply, &tokens), at_once, "{kind}: {:?}", tokenizer.decode(&tokens));
        }
    }
}

#[test]
fn the_spelling_of_a_control_token_is_no_marker() {
    let (model, text) = (Model::of("names and ids"), "<|one|>get<|with|>{}");
    assert_eq!(model.read(text), calling(&[("get", json!({}))]));
    assert_eq!(model.parse(&model.reply(), &model.tokenizer.encode(text, false)), saying(text));
}

#[test]
fn objects_are_read_as_models_really_write_them() {
    let (model, one) = (Model::of("tagged objects"), calling(&[("get", json!({"count": 1}))]));
    for object in [
        r#"{"arguments": {"count": 1}, "name": "get"}"#,
        r#"{"type":"function","name":"get","parameters":{"count":1}}"#,
        r#"{"name": "get", "arguments": "{\"count\": 1}"}"#,
        r#"{"name": "get", "arguments": {"count": 1}"#,
        r#"{"name": "get", "arguments": {"count": 1}}}"#,
        "{'name': 'get', 'arguments': {'count': 1}}",
    ] {
        assert_eq!(model.read(&format!("<call>{object}</call>")), one, "{object}");
    }
    assert_eq!(model.read("<call>{\"name\": \"get\"}</ca"), calling(&[("get", json!({}))]));
    for text in ["<call>none</call>", "Use <call> {\"a\": 1}", " a <think>b</think> \n", "<cal"] {
        assert_eq!(model.read(text), saying(text));
    }
}

#[test]
fn without_a_marker_only_the_name_of_a_tool_makes_a_call() {
    let model = Model::of("a bare object");
    for text in [r#"{"name": "Ada", "age": 36}"#, r#"{"age": 36, "name": "get"}"#, r#"So {"name": "get"}"#, "{", "{}"] {
        assert_eq!(model.read(text), saying(text));
    }
    let both = calling(&[("get", json!({})), ("get_all", json!({}))]);
    assert_eq!(model.read(r#"<|all|>{"name": "get", "arguments": {}}; {"name": "get_all", "arguments": {}}"#), both);
}

#[test]
fn a_header_may_name_its_recipient_last() {
    let text = "<|channel|>commentary<|message|>Wait.<|end|><|turn|>assistant<|channel|>commentary to=functions.get \
        <|with|>json<|message|>{\"count\":2}";
    assert_eq!(
        Model::of("headers").read(text),
        Said { content: "Wait.".into(), ..calling(&[("get", json!({"count": 2}))]) }
    );
}

#[test]
fn arguments_go_out_before_they_are_whole() {
    for (kind, text) in [
        ("tagged objects", r#"<call>{"name": "get", "arguments": {"text": "ab"#),
        ("parameters", "</think><call><function=get><parameter=text>\nab\n</par"),
    ] {
        let model = Model::of(kind);
        let mut parser = model.reply().parser(&model.tokenizer);
        let pieces = model.tokenizer.encode(text, true).into_iter().flat_map(|token| parser.push(token)).collect();
        assert_eq!(gathered(pieces), calling(&[("get", r#"{"text": "ab"#.into())]), "{kind}");
    }
}

#[test]
fn a_limit_that_cuts_a_later_call_leaves_no_marker_in_the_content() {
    for kind in ["tagged objects", "a list", "names and ids", "parameters", "typed parameters"] {
        let model = Model::of(kind);
        let one = model.generate(&calling(&[("get", json!({}))]));
        let two = model.generate(&calling(&[("get", json!({})), ("get_all", json!({"count": 1}))]));
        for limit in one.len()..two.len() {
            let mut parser = model.reply().parser(&model.tokenizer);
            let pieces = Vec::from_iter(two[..limit].iter().flat_map(|&token| parser.push(token)));
            assert_eq!(gathered([pieces, parser.finish(true)].concat()).content, "", "{kind} at {limit}");
        }
    }
}

#[test]
fn reasoning_is_found_in_a_template_that_only_cuts_it_out() {
    let cuts = template("{{ m.content.split('</think>')[-1] }}", "<think>\n");
    let model = Model::new(cuts, &CONTROLS);
    assert!(!model.syntax.has_calls());
    assert_eq!(model.read("Hm.\n</think>\n\nYes."), Said { reasoning: "Hm.".into(), ..saying("Yes.") });

    let begun = |content| {
        Reply::new(model.syntax.clone()).after(
            &model.tokenizer,
            &[],
            Ending::InsideMessage,
            &Message::new("assistant", content),
        )
    };
    let tokens = model.tokenizer.encode(" a</think> b", true);
    assert_eq!(model.parse(&begun("<think>So"), &tokens), Said { reasoning: " a".into(), ..saying("b") });
    assert_eq!(model.parse(&begun("So"), &tokens), saying(" a</think> b"));
}

#[test]
fn a_syntax_that_cannot_be_read_back_has_no_calls() {
    for reply in [
        "{{ m.content }}",
        "@{{ c.name }}$",
        "@<call>{{ c.name }}{% for k, v in c.arguments | items %}<key>{{ k }}</key><value>{{ v | e }}</value>$</call>$",
        "@<{{ c.name }}>{% for k, v in c.arguments | items %}<{{ k }}>{{ v }}</{{ k }}>$$",
    ] {
        assert!(!Model::new(template(reply, ""), &CONTROLS).syntax.has_calls(), "{reply}");
    }
}

#[test]
fn parallel_calls_are_told_one_by_one_to_a_template_that_takes_no_more() {
    let calls = vec![Call::new("1", "get", "{}"), Call::new("2", "get_all", "{}")];
    let result = |id| Message::new("tool", id).with_call_id(id);
    let chat = Model::of("a bare object").syntax.arranged(vec![
        Message::new("assistant", "").with_calls(calls),
        result("2"),
        result("1"),
    ]);
    let said = |message: &Message| message.calls.first().map_or(message.content.clone(), |call| call.name.clone());
    assert_eq!(Vec::from_iter(chat.iter().map(said)), ["get", "1", "get_all", "2"]);
}
