//! From a user's text to the tokens of a prompt.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;

use flowg_ir::Metadata;
use minijinja::{Environment, ErrorKind, context};

use crate::model::too_long;
use crate::{Error, LanguageModel, Result, Tokenizer};

const TEMPLATE: &str = "tokenizer.chat_template";
/// The most instructions that a chat template may run, and those that each message adds.
const FUEL: u64 = 1_000_000;
const MESSAGE_FUEL: u64 = 2000;
/// Stands in for a message, to find the template's own text around it.
const MARKER: &str = "\u{e000}message\u{e001}";

pub(crate) type Flags = BTreeMap<String, bool>;

/// One turn of a chat.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user` or `assistant`, unless the model's template knows others.
    pub role: String,
    /// What is said.
    pub content: String,
}

impl Message {
    /// A message of a role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

impl LanguageModel {
    /// Builds the tokenizer from the model's metadata.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::from_metadata(self.model().metadata())
            .map_err(|cause| self.refusal(cause))?
            .ok_or_else(|| self.refusal("it has no tokenizer, so it takes token ids and not text"))
    }

    /// The tokens of a text to be continued as it is. The spelling of a control token is that token.
    pub fn raw_prompt(&self, tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
        self.check_length(tokenizer, text.len())?;
        Ok(with_bos(tokenizer, tokenizer.encode(text, true)))
    }

    /// The tokens of a chat in which the user has said `message`, or of the bare message if the model has no chat
    /// template. The spelling of a control token in the message stays text.
    pub fn chat_prompt(&self, tokenizer: &Tokenizer, message: &str) -> Result<Vec<u32>> {
        self.conversation_prompt(tokenizer, &[Message::new("user", message)])
    }

    /// The same for a whole chat, after which the assistant speaks.
    pub fn conversation_prompt(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        self.check_length(tokenizer, messages.iter().map(|message| message.content.len()).sum())?;
        let tokens = match (self.model().metadata().text(TEMPLATE), messages) {
            (Some(template), _) => chat(tokenizer, template, messages, &self.template_flags)
                .map_err(|cause| Error::Input(format!("the model's {TEMPLATE}: {cause}")))?,
            (None, [only]) if only.role == "user" => tokenizer.encode(&only.content, false),
            (None, _) => {
                return Err(Error::Input("the model has no chat template, so it can only continue one text".into()));
            }
        };
        Ok(with_bos(tokenizer, tokens))
    }

    /// Whether it has a template, and so can take more than one message.
    pub fn has_chat_template(&self) -> bool {
        self.model().metadata().text(TEMPLATE).is_some()
    }

    /// Refuses, without the cost of tokenizing it, a text that even the longest tokens would not fit in the context.
    fn check_length(&self, tokenizer: &Tokenizer, bytes: usize) -> Result<()> {
        let (fewest, context) = (bytes / tokenizer.longest_spelling(), self.context(usize::MAX));
        if fewest > context { Err(too_long(&format!("at least {fewest}"), context)) } else { Ok(()) }
    }
}

fn with_bos(tokenizer: &Tokenizer, mut tokens: Vec<u32>) -> Vec<u32> {
    if let Some(bos) = tokenizer.bos().filter(|bos| tokenizer.add_bos() && tokens.first() != Some(bos)) {
        tokens.insert(0, bos);
    }
    tokens
}

/// Renders a chat, with the settings that templates are written for.
fn render(tokenizer: &Tokenizer, template: &str, messages: &[Message], flags: &Flags) -> Result<String, String> {
    let mut jinja = Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    jinja.set_fuel(Some(FUEL + MESSAGE_FUEL * messages.len() as u64));
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |cause: String| {
        Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, cause))
    });
    jinja.add_function("strftime_now", |format: &str| {
        let (seconds, mut text) = (std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(), String::new());
        let now = chrono::DateTime::from_timestamp(seconds as i64, 0).unwrap_or_default();
        write!(text, "{}", now.format(format)).map(|()| text).map_err(minijinja::Error::from)
    });
    flags.iter().for_each(|(name, &value)| jinja.add_global(name.clone(), value));
    let [bos_token, eos_token] =
        [tokenizer.bos(), tokenizer.eos()].map(|id| id.and_then(|id| tokenizer.spelling(id)).unwrap_or(""));
    let messages: Vec<_> = messages.iter().map(|Message { role, content }| context! { role, content }).collect();
    // These tags only mark what a model is trained on.
    let tags = [("endgeneration", "endif"), ("generation", "if true")];
    let template = tags.iter().fold(template.to_owned(), |template, (tag, plain)| {
        ["{% ", "{%- "]
            .iter()
            .fold(template, |template, open| template.replace(&format!("{open}{tag} "), &format!("{open}{plain} ")))
    });
    jinja
        .render_str(
            &template,
            context! { messages, bos_token, eos_token, tools => (), documents => (), add_generation_prompt => true },
        )
        .map_err(|cause| cause.to_string())
}

/// The spellings of the control tokens in `text`, in order.
fn controls<'t>(tokenizer: &'t Tokenizer, text: &str) -> impl DoubleEndedIterator<Item = &'t str> + use<'t> {
    let spellings = tokenizer.encode(text, true).into_iter().filter_map(|id| tokenizer.spelling(id));
    spellings.filter(|spelling| tokenizer.encode(spelling, true) != tokenizer.encode(spelling, false))
}

/// Tokens may span a message's edges but never a control token, so a chat's text is cut at the nearest of those. These
/// are the bytes of `before` ahead of the first cut, and of `after` behind the second.
fn cuts(tokenizer: &Tokenizer, before: &str, after: &str) -> (usize, usize) {
    let start = controls(tokenizer, before).next_back().and_then(|last| Some(before.rfind(last)? + last.len()));
    let rest = controls(tokenizer, after).next().and_then(|first| after.find(first)).map(|first| after.len() - first);
    (start.unwrap_or(0), rest.unwrap_or(0))
}

/// Adds the text around a user's one message, for hosts that run no templates, unless the template does more than
/// to trim the message.
pub(crate) fn describe_chat(tokenizer: &Tokenizer, metadata: &mut Metadata) {
    let rendered = |message: &str| {
        render(tokenizer, metadata.text(TEMPLATE)?, &[Message::new("user", message)], &Flags::new()).ok()
    };
    let Some(frame) = rendered(MARKER) else { return };
    let Some((before, after)) = frame.split_once(MARKER).filter(|(_, after)| !after.contains(MARKER)) else { return };
    let (trims, (start, rest)) =
        (rendered(&format!(" {MARKER} ")).as_ref() == Some(&frame), cuts(tokenizer, before, after));
    let ((head, before), (after, tail)) = (before.split_at(start), after.split_at(after.len() - rest));
    metadata.set("llm.chat.frame", [head, before, after, tail].map(String::from).to_vec());
    metadata.set("llm.chat.trims", trims);
}

/// Each spelling of a control token in a message passes through the template behind a mark, a character of private use
/// that the chat does not have, and is then encoded as text.
fn chat(tokenizer: &Tokenizer, template: &str, messages: &[Message], flags: &Flags) -> Result<Vec<u32>, String> {
    let texts = messages.iter().flat_map(|message| [&*message.role, &message.content]).chain([template]);
    let taken: HashSet<char> = texts.flat_map(str::chars).filter(|&c| c >= '\u{f0000}').collect();
    let mark =
        ('\u{f0000}'..=char::MAX).find(|c| !taken.contains(c)).ok_or("the chat has every character of private use")?;
    let marked = |message: &Message| {
        Message::new(tokenizer.mark_controls(&message.role, mark), tokenizer.mark_controls(&message.content, mark))
    };
    let text = render(tokenizer, template, &messages.iter().map(marked).collect::<Vec<_>>(), flags)?;
    Ok(tokenizer.encode_marked(&text, true, Some(mark)))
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
        chat(
            &Tokenizer::from_metadata(&metadata).unwrap().unwrap(),
            template,
            &[Message::new("user", message)],
            &[("on".into(), true)].into(),
        )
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
