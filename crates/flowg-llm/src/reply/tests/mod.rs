//! One small template for each kind of syntax. What a template writes of a message is what its model would generate.

mod grammars;
mod parsing;

use fastrand::Rng;

use super::*;
use crate::chat::Chat;

const CONTROLS: [&str; 18] = [
    "<|turn|>",
    "<|im_end|>",
    "<|list|>",
    "<|one|>",
    "<|id|>",
    "<|with|>",
    "<|done|>",
    "<|all|>",
    "<|q|>",
    "|X|",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|muse|>",
    "<|say|>",
    "<|said|>",
];
const THINKS: &str =
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}";
const JSON: &str = "{{ c.arguments | tojson }}";
const BARE: &str = "{{ v if v is string else v | tojson }}";

/// `@` stands for the loop over a message's calls, and `$` for its end.
fn template(reply: &str, opening: &str) -> String {
    let reply =
        reply.replace('@', "{% for call in m.tool_calls %}{% set c = call.function %}").replace('$', "{% endfor %}");
    let bare_keys = "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}\
        {% for k, w in v | items %}{{ k }}:{{ show(w) }}{{ '' if loop.last else ',' }}{% endfor %}}{% elif v is sequence %}[\
        {% for w in v %}{{ show(w) }}{{ '' if loop.last else ',' }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}";
    // Jinja drops a line end that follows a tag.
    let turn = format!("{{% if m.role == 'assistant' %}}{reply}{{% else %}}{{{{ m.content }}}}{{% endif %}}")
        .replace("%}\n", "%}\n\n");
    format!(
        "{bare_keys}{{{{ tools | tojson }}}}{{% for m in messages %}}<|turn|>{{{{ m.role }}}}{turn}<|im_end|>{{% endfor %}}\
        {{% if add_generation_prompt %}}<|turn|>assistant{opening}{{% endif %}}"
    )
}

fn templates() -> Vec<(&'static str, String)> {
    let pairs = "{% for k, v in c.arguments | items %}";
    let (some, fi, comma) = ("{% if m.tool_calls %}", "{% endif %}", "{{ '' if loop.last else ', ' }}");
    let object = format!(r#"{{"name": "{{{{ c.name }}}}", "arguments": {JSON}"#);
    let opened = "\n<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}";
    let mused = "{% if m.reasoning_content %}<|muse|>thought\n{{ m.reasoning_content }}\n<|done|>{% endif %}";
    let header = "<|end|><|turn|>assistant";
    let harmony = format!(
        "{{% if m.thinking %}}<|channel|>analysis<|message|>{{{{ m.thinking }}}}{header}{fi}{some}\
        {{% set c = m.tool_calls[0].function %}} to=functions.{{{{ c.name }}}}<|channel|>commentary json<|message|>{JSON}<|call|>\
        {{% else %}}<|channel|>final<|message|>{{{{ m.content }}}}<|return|>{fi}"
    );
    let name = "{{ c.name }}";
    let kinds = [
        ("tagged objects", format!("\n{THINKS}@\n<call>\n{object}}}\n</call>$"), "\n"),
        (
            "a bare object",
            format!("\n{some}{{% set c = m.tool_calls[0].function %}}{object}}}{{% else %}}{{{{ m.content }}}}{fi}"),
            "\n",
        ),
        (
            "a list",
            format!(r#"{{{{ m.content }}}}{some}<|list|>[@{object}, "id": "{{{{ call.id }}}}"}}{comma}$]{fi}"#),
            "",
        ),
        ("names and ids", format!("{{{{ m.content }}}}@<|one|>{name}<|id|>{{{{ call.id }}}}<|with|>{JSON}$"), ""),
        (
            "fenced text",
            format!(
                "{{{{ m.content }}}}{some}<|all|>@<|one|>function<|with|>{name}\n```json\n{{{{ '' + c.arguments }}}}\n```<|done|>\n$<|said|>{fi}"
            ),
            "",
        ),
        (
            "parameters",
            format!(
                "{opened}@\n<call>\n<function={name}>\n{pairs}<parameter={{{{ k }}}}>\n{BARE}\n</parameter>\n$</function>\n</call>$"
            ),
            "\n<think>\n",
        ),
        (
            "keys and values",
            format!("{THINKS}@<call>{name}{pairs}<key>{{{{ k }}}}</key><value>{BARE}</value>$</call>$"),
            "",
        ),
        (
            "typed parameters",
            format!(
                r#"{THINKS}{some}<|X|calls>@<|X|call name="{name}">{pairs}<|X|arg name="{{{{ k }}}}" string="{{{{ (v is string) | tojson }}}}">{BARE}</|X|arg>$</|X|call>$</|X|calls>{fi}"#
            ),
            "",
        ),
        (
            "bare keys",
            format!("{some}{mused}{fi}{{{{ m.content }}}}@<|one|>call:{name}{{{{ show(c.arguments) }}}}<|said|>$"),
            "",
        ),
        (
            "python",
            format!(
                "{THINKS}{some}<|all|>[@{name}({pairs}{{{{ k }}}}={{{{ ([v] | string)[1:-1] }}}}{comma}$){comma}$]<|done|>{fi}"
            ),
            "",
        ),
        ("headers", harmony, ""),
        (
            "framed content",
            format!("{mused}{some}@<call>{object}}}</call>${{% else %}}<|say|>{{{{ m.content }}}}<|said|>{fi}"),
            "",
        ),
    ];
    kinds.into_iter().map(|(kind, reply, opening)| (kind, template(&reply, opening))).collect()
}

/// Each byte is a token, and so are some runs of them that straddle markers.
fn tokenizer_with(controls: &[&str]) -> Tokenizer {
    let visible = |byte: &u32| matches!(byte, 33..=126 | 161..=172 | 174..=255);
    let bytes = (0..256).filter(visible).chain(256..324).filter_map(char::from_u32).map(String::from);
    let merges = ["< /", "> <", "} }", "} Ċ", "\" :", "Ċ <", "> Ċ", "> {", "a l", "al l", "all >"];
    let tokens = Vec::from_iter(bytes.chain(merges.map(|merge| merge.replace(' ', ""))));
    let mut metadata = flowg_ir::Metadata::new();
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "gpt-2");
    metadata.set("tokenizer.ggml.token_type", [vec![1i64; tokens.len()], vec![3; controls.len()]].concat());
    metadata.set(
        "tokenizer.ggml.tokens",
        Vec::from_iter(tokens.into_iter().chain(controls.iter().map(|text| text.to_string()))),
    );
    metadata.set("tokenizer.ggml.merges", merges.map(String::from).to_vec());
    Tokenizer::from_metadata(&metadata).unwrap().unwrap()
}

fn tools() -> Vec<Tool> {
    let properties = json!({
        "text": {"type": "string"},
        "unit": {"enum": ["1", "true"]},
        "count": {"type": "integer"},
        "flag": {"$ref": "#/$defs/flag"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "list": {"type": "array"},
        "map": {"type": "object"},
    });
    let schema = json!({"type": "object", "properties": properties, "$defs": {"flag": {"type": "boolean"}}});
    ["get", "get_all", "fs.read-2"].map(|name| Tool::new(name, schema.clone())).into()
}

fn prose(rng: &mut Rng) -> String {
    let words = [
        "a", "12", " ", "\n", "\n\n", "\t", "\"", "'", "\\", "{", "}", "]", ",", ":", "<", "</", ">", "é", "🦀",
        "null", "<cal",
    ];
    (0..rng.usize(..9)).map(|_| words[rng.usize(..words.len())]).collect()
}

fn arguments(rng: &mut Rng) -> Value {
    let all = json!({
        "text": prose(rng),
        "unit": rng.choice(["1", "true"]),
        "count": rng.i32(..),
        "flag": rng.bool(),
        "note": rng.bool().then(|| rng.u8(..).to_string()),
        "list": [prose(rng), -1.5, null, [true]],
        "map": {"inner": {"deep": prose(rng)}, "empty": []},
    });
    Value::Object(all.as_object().unwrap().clone().into_iter().filter(|_| rng.bool()).collect())
}

#[derive(Debug, Default, PartialEq)]
struct Said {
    reasoning: String,
    content: String,
    calls: Vec<(String, Value)>,
}

fn gathered(pieces: Vec<Piece>) -> Said {
    let (mut said, mut calls, mut is_in_call) = (Said::default(), Vec::<(String, String)>::new(), false);
    for piece in pieces {
        let was_in_call = std::mem::replace(&mut is_in_call, matches!(piece, Piece::Call(_) | Piece::Arguments(_)));
        match piece {
            Piece::Reasoning(text) => said.reasoning += &text,
            Piece::Content(text) => said.content += &text,
            Piece::Call(name) => calls.push((name, String::new())),
            Piece::Arguments(text) => {
                assert!(was_in_call);
                calls.last_mut().unwrap().1 += &text;
            }
        }
    }
    let parsed = |(name, text): (String, String)| (name, serde_json::from_str(&text).unwrap_or(text.into()));
    Said { calls: calls.into_iter().map(parsed).collect(), ..said }
}

struct Model {
    tokenizer: Arc<Tokenizer>,
    template: String,
    syntax: Arc<Syntax>,
}

impl Model {
    fn new(template: String, controls: &[&str]) -> Self {
        let tokenizer = Arc::new(tokenizer_with(controls));
        Self { syntax: Syntax::of_template(&template, &tokenizer).into(), tokenizer, template }
    }

    fn of(kind: &str) -> Self {
        Self::new(templates().into_iter().find(|(name, _)| *name == kind).unwrap().1, &CONTROLS)
    }

    fn text(&self, messages: &[Message], ending: Ending) -> String {
        let Self { tokenizer, template, .. } = self;
        let variables = &[("tools".into(), Json::from_iter(tools().iter().map(Tool::to_json)))].into();
        let messages = &[&[Message::new("user", "Go.")], messages].concat();
        Chat { tokenizer, template, messages, variables, ending }.text().unwrap()
    }

    fn reply(&self) -> Reply {
        let prompt = self.tokenizer.encode(&self.text(&[], Ending::NewAnswer), true);
        let reply = Reply::new(self.syntax.clone()).with_tools(tools());
        reply.after(&self.tokenizer, &prompt, Ending::NewAnswer, &Message::new("user", "Go."))
    }

    fn random(&self, rng: &mut Rng) -> Said {
        let calls = self.syntax.calls.as_ref().unwrap();
        let count = rng.usize(..=if calls.between.is_some() { 3 } else { 1 });
        let call = |_| (tools().swap_remove(rng.usize(..3)).name, arguments(rng));
        let said = Said {
            calls: (0..count).map(call).collect(),
            reasoning: format!("T{}.", prose(rng)),
            content: format!("C{}.", prose(rng)),
        };
        let said = Said { reasoning: if rng.bool() { said.reasoning } else { String::new() }, ..said };
        // Not every template writes every part beside the others.
        let written = self.tokenizer.decode(&self.generate(&said));
        let kept = |text: String| if written.contains(&text) { text } else { String::new() };
        Said { reasoning: kept(said.reasoning), content: kept(said.content), ..said }
    }

    fn generate(&self, said: &Said) -> Vec<u32> {
        let calls = said.calls.iter().map(|(name, arguments)| Call::new("a1b2c3d4e", name, arguments.to_string()));
        let message = Message::new("assistant", &said.content).with_calls(calls.collect());
        let message = message.with_field("reasoning_content", said.reasoning.as_str().into());
        let whole = self.text(&[message.with_history(self.syntax.history)], Ending::AfterMessage);
        let tokens = self.tokenizer.encode(whole.strip_prefix(&self.text(&[], Ending::NewAnswer)).unwrap(), true);
        tokens.into_iter().take_while(|&token| !self.tokenizer.is_end(token)).collect()
    }

    fn parse(&self, reply: &Reply, tokens: &[u32]) -> Said {
        let mut parser = reply.parser(&self.tokenizer);
        let pieces = Vec::from_iter(tokens.iter().flat_map(|&token| parser.push(token)));
        gathered([pieces, parser.finish(false)].concat())
    }

    fn read(&self, text: &str) -> Said {
        self.parse(&self.reply(), &self.tokenizer.encode(text, true))
    }
}

fn calling(calls: &[(&str, Value)]) -> Said {
    Said {
        calls: calls.iter().map(|(name, arguments)| (name.to_string(), arguments.clone())).collect(),
        ..Said::default()
    }
}

fn saying(content: &str) -> Said {
    Said { content: content.into(), ..Said::default() }
}
