//! A chat, rendered by its template and turned into tokens so that only the template can write control tokens.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use flowg_frontends::vision::Family;
use minijinja::Value;

use crate::Tokenizer;
use crate::reply::{Call, History};
use crate::template::{self, Json, MARKS};

pub(crate) const TEMPLATE: &str = "tokenizer.chat_template";
/// Follows a message that is to be continued, to find its end in the text. `transformers` uses the same, so a template
/// that looks at a message's end sees there what it sees here.
const CONTINUATION: &str = "CONTINUE_FINAL_MESSAGE_TAG ";
/// The names that templates have for an assistant's reasoning. `transformers` supplies the first two from any.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

pub(crate) type Variables = BTreeMap<String, Json>;

/// One turn of a chat.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user` or `assistant`, unless the model's template knows others.
    pub role: String,
    /// What is said.
    pub content: String,
    fields: Vec<(String, Json)>,
    /// For each, how many bytes of the content go before it.
    images: Vec<usize>,
    pub(crate) calls: Vec<Call>,
    pub(crate) call_id: Option<String>,
    history: History,
}

impl Message {
    /// A message of a role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self {
            role: role.into(),
            content: content.into(),
            fields: Vec::new(),
            images: Vec::new(),
            calls: Vec::new(),
            call_id: None,
            history: History::default(),
        }
    }

    /// Adds a field for the template to read, such as `name` or `reasoning_content`.
    #[must_use]
    pub fn with_field(mut self, name: impl Into<String>, value: Json) -> Self {
        self.fields.push((name.into(), value));
        self
    }

    /// Puts so many images before what is said, for [`VisionTower::conversation_prompt`](crate::VisionTower::conversation_prompt).
    #[must_use]
    pub fn with_images(self, images: usize) -> Self {
        Self { images: vec![0; images], ..self }
    }

    /// Puts an image behind what has been said so far.
    pub fn push_image(&mut self) {
        self.images.push(self.content.len());
    }

    /// Gives an assistant's message the calls that it has made. [`Syntax::arranged`](crate::reply::Syntax::arranged) suits
    /// them to a template.
    #[must_use]
    pub fn with_calls(self, calls: Vec<Call>) -> Self {
        Self { calls, ..self }
    }

    /// Makes it the result of the call with this id.
    #[must_use]
    pub fn with_call_id(self, id: impl Into<String>) -> Self {
        Self { call_id: Some(id.into()), ..self }
    }

    /// The calls that it has made.
    pub fn calls(&self) -> &[Call] {
        &self.calls
    }

    pub(crate) fn with_history(self, history: History) -> Self {
        Self { history, ..self }
    }

    /// A text, or with images a list of parts.
    fn content(&self, suffix: &str) -> Value {
        let text = [&self.content, suffix].concat();
        if self.images.is_empty() {
            let is_null = self.history.has_null_content && text.is_empty() && !self.calls.is_empty();
            return if is_null { Value::from(()) } else { text.into() };
        }
        let part = |text: &str| Value::from_pairs([("type", "text"), ("text", text)]);
        let (mut parts, mut done) = (Vec::new(), 0);
        for place in self.images.iter().map(|&place| text.floor_char_boundary(place)) {
            parts.extend((place > done).then(|| part(&text[done..place])));
            parts.push(Value::from_pairs([("type", "image")]));
            done = done.max(place);
        }
        parts.extend((done < text.len() || done == 0).then(|| part(&text[done..])));
        parts.into()
    }

    fn call(&self, call: &Call) -> Value {
        let object = serde_json::from_str::<Json>(&call.arguments).ok().filter(|_| !self.history.has_text_arguments);
        let arguments = object.map_or_else(|| Value::from(&*call.arguments), |object| object.0);
        let function = Value::from_pairs([("name", Value::from(&*call.name)), ("arguments", arguments)]);
        Value::from_pairs([("id", Value::from(&*call.id)), ("type", "function".into()), ("function", function)])
    }

    fn to_value(&self, suffix: &str) -> Value {
        let mut fields = vec![("role", Value::from(&*self.role)), ("content", self.content(suffix))];
        if !self.calls.is_empty() {
            fields.push(("tool_calls", self.calls.iter().map(|call| self.call(call)).collect()));
        }
        fields.extend(self.call_id.as_deref().map(|id| ("tool_call_id", Value::from(id))));
        fields.extend(
            self.fields.iter().filter(|(_, value)| !value.0.is_none()).map(|(name, value)| (&**name, value.0.clone())),
        );
        let field = |name: &&str| fields.iter().find(|(known, _)| known == name).map(|(_, value)| value.clone());
        if let Some(reasoning) = REASONING.iter().find_map(field) {
            fields.insert(0, (REASONING[1], reasoning.clone()));
            fields.push((REASONING[0], reasoning));
        }
        Value::from_pairs(fields)
    }
}

/// Where the prompt of a chat ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// Where the assistant's next message begins: `add_generation_prompt`.
    NewAnswer,
    /// Behind the last message.
    AfterMessage,
    /// Inside the last message, which the model then continues: `continue_final_message`.
    InsideMessage,
}

impl Ending {
    /// A last message of the assistant is continued, and any other is answered.
    pub fn usual(messages: &[Message]) -> Self {
        if messages.last().is_some_and(|last| last.role == "assistant") { Self::InsideMessage } else { Self::NewAnswer }
    }
}

pub(crate) struct Chat<'a> {
    pub tokenizer: &'a Tokenizer,
    pub template: &'a str,
    pub messages: &'a [Message],
    pub variables: &'a Variables,
    pub ending: Ending,
}

impl Chat<'_> {
    /// All that comes from users.
    fn data(&self) -> Value {
        let suffix = |number: usize| match self.ending {
            Ending::InsideMessage if number + 1 == self.messages.len() => CONTINUATION,
            _ => "",
        };
        let messages = self.messages.iter().enumerate().map(|(number, message)| message.to_value(suffix(number)));
        let variables = self.variables.iter().map(|(name, value)| (&**name, value.0.clone()));
        Value::from_pairs(variables.chain([("messages", messages.collect())]))
    }

    fn render(&self, data: &Value, now: &template::Clock) -> Result<String, String> {
        let special =
            self.tokenizer.special_tokens.iter().map(|(name, text)| (Value::from(&**name), Value::from(&**text)));
        let usual = ["tools", "documents"].map(|name| (name.into(), Value::from(())));
        let prompts = ("add_generation_prompt".into(), Value::from(self.ending == Ending::NewAnswer));
        let context = Value::from_pairs(special.chain(usual).chain(template::pairs(data)).chain([prompts]));
        let mut text = template::render(self.template, &context, now.clone())?;
        if self.ending == Ending::InsideMessage {
            let end = text.rfind(CONTINUATION.trim_end()).ok_or("it leaves out the message that is to be continued")?;
            let is_trimmed = !text[end..].starts_with(CONTINUATION);
            text.truncate(if is_trimmed { text[..end].trim_end_matches(template::is_space).len() } else { end });
        }
        Ok(text)
    }

    pub(crate) fn text(&self) -> Result<String, String> {
        self.text_at(&template::Clock::now())
    }

    pub(crate) fn text_at(&self, now: &template::Clock) -> Result<String, String> {
        self.render(&self.data(), now)
    }

    /// Where `text` spells control tokens, without those that overlap an earlier one.
    fn controls<'t>(&'t self, text: &'t str) -> impl Iterator<Item = Range<usize>> + 't {
        let mut done = 0;
        self.tokenizer.controls(text).filter(move |found| {
            let is_apart = found.start >= done;
            done = if is_apart { found.end } else { done };
            is_apart
        })
    }

    /// `text` with a mark on each side of each control token's spelling.
    fn bracketed(&self, text: &str, [open, close]: [char; 2]) -> String {
        let (mut marked, mut done) = (String::new(), 0);
        for found in self.controls(text) {
            marked.extend([&text[done..found.start], &format!("{open}{}{close}", &text[found.clone()])]);
            done = found.end;
        }
        marked + &text[done..]
    }

    /// The template must see the data as it is, so that is rendered first. If the data spells control tokens, a second
    /// rendering with marks around them tells which of the text's spellings come from there, and those are encoded as text.
    pub(crate) fn tokens(&self, images: Option<&Family>) -> Result<Vec<u32>, String> {
        let (data, now) = (self.data(), template::Clock::now());
        let (text, mut taken) = (self.render(&data, &now)?, HashSet::new());
        let (mut spells, mut hides) = (false, false);
        template::map_texts(&data, &mut |text| {
            taken.extend(text.chars().filter(|c| MARKS.contains(c)));
            spells |= self.controls(text).next().is_some();
            hides |= self.tokenizer.hides_control(text, *MARKS.start());
            String::new()
        });
        if hides {
            return Err("a message spells a control token once it is normalized; leave the spelling out".into());
        }
        if !spells {
            return self.tokenizer.try_encode(&framed(text, images, None), true).map_err(|cause| cause.to_string());
        }
        let mut free = MARKS.filter(|c| !taken.contains(c) && !text.contains(*c));
        let (open, close) = free.next().zip(free.next()).ok_or("the chat has too many of Unicode's noncharacters")?;
        let marked = self.render(&template::map_texts(&data, &mut |text| self.bracketed(text, [open, close])), &now)?;

        let (plain, traced): (Vec<_>, Vec<_>) = (self.controls(&text).collect(), self.controls(&marked).collect());
        if !plain.iter().map(|found| &text[found.clone()]).eq(traced.iter().map(|found| &marked[found.clone()])) {
            return Err(
                "a message spells a control token, and the template acts on that; leave the spelling out".into()
            );
        }
        let is_data =
            |found: &Range<usize>| marked[..found.start].ends_with(open) && marked[found.end..].starts_with(close);
        let mut literal =
            plain.iter().zip(&traced).filter(|(_, traced)| is_data(traced)).map(|(found, _)| found).peekable();
        let (mut escaped, mut done) = (String::new(), 0);
        for Range { start, .. } in self.tokenizer.controls(&text) {
            while literal.next_if(|span| span.end <= start).is_some() {}
            if literal.peek().is_some_and(|span| span.start <= start) {
                escaped.extend([&text[done..start], open.encode_utf8(&mut [0; 4])]);
                done = start;
            }
        }
        let text = framed(escaped + &text[done..], images, Some(open));
        self.tokenizer.encode_marked(&text, true, Some(open)).map_err(|cause| cause.to_string())
    }
}

/// `text` with the tokens around an image in place of each placeholder, unless that is `marked` as a user's text.
fn framed(text: String, images: Option<&Family>, marked: Option<char>) -> String {
    let Some(family) = images else { return text };
    let frame = |piece: &str| match piece.strip_suffix(family.placeholder) {
        Some(before) if marked.is_none_or(|mark| !before.ends_with(mark)) => [before, family.frame].concat(),
        _ => piece.into(),
    };
    text.split_inclusive(family.placeholder).map(frame).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TURNS: &str = "{% for m in messages %}<s>{{ m.role[0] }}{{ m.content.strip() }}u<s>{% endfor %}";

    fn tokens(template: &str, message: &str) -> Result<Vec<u32>, String> {
        let mut metadata = flowg_ir::Metadata::new();
        metadata.set("tokenizer.ggml.model", "gpt2");
        metadata.set("tokenizer.ggml.pre", "gpt-2");
        metadata.set("tokenizer.ggml.tokens", ["<s>", "<", "s", ">", "u", "us"].map(String::from).to_vec());
        metadata.set("tokenizer.ggml.token_type", vec![3i64, 1, 1, 1, 1, 1]);
        metadata.set("tokenizer.ggml.merges", vec![String::from("u s")]);
        let tokenizer = &Tokenizer::from_metadata(&metadata).unwrap().unwrap();
        let variables =
            &[("on".into(), true.into()), ("note".into(), serde_json::from_str(r#"{"<s>": ["<s>"]}"#).unwrap())].into();
        let messages = &[Message::new("user", message)];
        Chat { tokenizer, template, messages, variables, ending: Ending::NewAnswer }.tokens(None)
    }

    #[test]
    fn a_token_may_span_the_edge_of_the_message() {
        assert_eq!(tokens(TURNS, " s ").unwrap(), [0, 5, 4, 0]);
    }

    #[test]
    fn a_control_spelling_in_a_message_stays_text() {
        assert_eq!(tokens(TURNS, "<s>").unwrap(), [0, 4, 1, 2, 3, 4, 0]);
        let twice = "<s>{{ messages[0].content }}{{ messages[0].content }}";
        assert_eq!(tokens(twice, "s").unwrap(), [0, 2, 2]);
        assert_eq!(tokens(twice, "<s>").unwrap(), [0, 1, 2, 3, 1, 2, 3]);
        assert_eq!(
            tokens("{% generation %}{{ messages[0].content[1:] }}{% endgeneration %}<s>", "u<s><s>").unwrap(),
            [1, 2, 3, 1, 2, 3, 0]
        );
    }

    #[test]
    fn it_stays_text_in_a_variable_and_through_json() {
        assert_eq!(tokens("{{ note | tojson(ensure_ascii=true) }}<s>", "").unwrap(), [1, 2, 3, 1, 2, 3, 0]);
        assert_eq!(tokens("{{ note }}<s>", "").unwrap(), [1, 2, 3, 1, 2, 3, 0]);
    }

    #[test]
    fn a_template_that_cuts_at_a_spelling_keeps_its_own_tokens() {
        assert_eq!(tokens("{{ messages[0].content.split('<s>')[0] }}<s>", "u<s>s").unwrap(), [4, 0]);
        assert_eq!(tokens("{{ messages[0].content.split('<s>')[1].lstrip('u') }}<s>", "u<s>us").unwrap(), [2, 0]);
        let acts = "{% if messages[0].content == '<s>' %}<s>{% endif %}";
        assert!(tokens(acts, "<s>").unwrap_err().contains("spells a control token"));
    }

    #[test]
    fn a_template_has_the_date_its_flags_and_no_tools() {
        let template = "{% if strftime_now('%Y')|int > 2024 and on and tools is none %}<s>{% endif %}";
        assert_eq!(tokens(template, "s").unwrap(), [0]);
    }

    #[test]
    fn a_broken_or_endless_template_is_refused() {
        let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
        for (template, cause) in
            [("{% if %}", "syntax"), ("{{ raise_exception('no users') }}", "no users"), (endless, "fuel")]
        {
            assert!(tokens(template, "s").unwrap_err().contains(cause), "{template}");
        }
    }
}
