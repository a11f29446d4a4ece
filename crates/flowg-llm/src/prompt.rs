//! From a user's text to the tokens of a prompt.

use flowg_frontends::vision::Family;

use crate::chat::{Chat, Ending, Message, TEMPLATE};
use crate::{Error, LanguageModel, Result, Tokenizer};

/// The tokens before the prefix, the suffix and the middle of a text that is to be filled in, by their keys in GGUF.
const INFILL_KEYS: [[&str; 3]; 2] = [["fim_pre", "fim_suf", "fim_mid"], ["prefix", "suffix", "middle"]];
/// The same as vocabularies spell them, for a file that does not declare them.
const INFILL_SPELLINGS: [[&str; 3]; 7] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["<PRE>", "<SUF>", "<MID>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
];

impl LanguageModel {
    /// Builds the tokenizer from the model's metadata.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::from_metadata(self.model().metadata())
            .map_err(|cause| self.refusal(cause))?
            .ok_or_else(|| self.refusal("it has no tokenizer, so it takes token ids and not text"))
    }

    /// The tokens of a text to be continued as it is, with those that the tokenizer puts around it. The spelling of a
    /// control token is that token.
    pub fn raw_prompt(&self, tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
        self.check_length(tokenizer, text.len())?;
        Ok(tokenizer.framed(encoded(tokenizer, text, true)?))
    }

    /// The tokens that ask for what goes between two texts, or `None` if the vocabulary has none for filling in the middle.
    pub fn infill_prompt(&self, tokenizer: &Tokenizer, prefix: &str, suffix: &str) -> Result<Option<Vec<u32>>> {
        self.check_length(tokenizer, prefix.len() + suffix.len())?;
        let declared =
            |key| u32::try_from(self.model().metadata().int(&format!("tokenizer.ggml.{key}_token_id"))?).ok();
        let spelled = |text| tokenizer.encode(text, true).pop().filter(|&id| tokenizer.spelling(id) == Some(text));
        let mut candidates = INFILL_KEYS
            .iter()
            .map(|keys| keys.map(declared))
            .chain(INFILL_SPELLINGS.iter().map(|texts| texts.map(spelled)));
        let Some([before, behind, middle]) = candidates.find_map(|[a, b, c]| Some([a?, b?, c?])) else {
            return Ok(None);
        };
        let [prefix, suffix] = [encoded(tokenizer, prefix, false)?, encoded(tokenizer, suffix, false)?];
        Ok(Some(led(tokenizer, [vec![before], prefix, vec![behind], suffix, vec![middle]].concat())))
    }

    /// The tokens of a chat in which the user has said `message`, or of the bare message if the model has no chat
    /// template. The spelling of a control token in the message stays text.
    pub fn chat_prompt(&self, tokenizer: &Tokenizer, message: &str) -> Result<Vec<u32>> {
        self.conversation_prompt(tokenizer, &[Message::new("user", message)])
    }

    /// The same for a whole chat, after which the assistant speaks.
    pub fn conversation_prompt(&self, tokenizer: &Tokenizer, messages: &[Message]) -> Result<Vec<u32>> {
        self.conversation_prompt_until(tokenizer, messages, Ending::NewAnswer)
    }

    /// The same with any ending.
    pub fn conversation_prompt_until(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        ending: Ending,
    ) -> Result<Vec<u32>> {
        self.framed_conversation(tokenizer, messages, ending, None)
    }

    /// The same, with the tokens that a family has around each image.
    pub(crate) fn framed_conversation(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Message],
        ending: Ending,
        images: Option<&Family>,
    ) -> Result<Vec<u32>> {
        self.check_length(tokenizer, messages.iter().map(|message| message.content.len()).sum())?;
        if let ([only], false) = (messages, self.has_chat_template() || images.is_some())
            && only.role == "user"
        {
            return Ok(tokenizer.framed(encoded(tokenizer, &only.content, false)?));
        }
        let tokens = self.chat(tokenizer, messages, ending)?.tokens(images).map_err(failed)?;
        Ok(if tokenizer.is_checkpoint { tokens } else { led(tokenizer, tokens) })
    }

    /// The text that the chat template makes of a chat.
    pub fn conversation_text(&self, tokenizer: &Tokenizer, messages: &[Message], ending: Ending) -> Result<String> {
        self.chat(tokenizer, messages, ending)?.text().map_err(failed)
    }

    /// Whether it has a template, and so can take more than one message.
    pub fn has_chat_template(&self) -> bool {
        self.chat_template().is_some()
    }

    /// The source of its chat template.
    pub fn chat_template(&self) -> Option<&str> {
        self.model().metadata().text(TEMPLATE)
    }

    fn chat<'a>(&'a self, tokenizer: &'a Tokenizer, messages: &'a [Message], ending: Ending) -> Result<Chat<'a>> {
        let missing = || Error::Input("the model has no chat template, so it can only continue one text".into());
        let template = self.chat_template().ok_or_else(missing)?;
        Ok(Chat { tokenizer, template, messages, variables: &self.template_variables, ending })
    }

    /// Refuses, without the cost of tokenizing it, a text that even the longest tokens would not fit in the context.
    fn check_length(&self, tokenizer: &Tokenizer, bytes: usize) -> Result<()> {
        let (fewest, context) = (bytes / tokenizer.longest_spelling(), self.context(usize::MAX));
        if fewest > context { Err(Error::TooLong { tokens: fewest, context, is_exact: false }) } else { Ok(()) }
    }
}

pub(crate) fn encoded(tokenizer: &Tokenizer, text: &str, parse_special: bool) -> Result<Vec<u32>> {
    tokenizer.try_encode(text, parse_special).map_err(|cause| Error::Input(cause.to_string()))
}

fn failed(cause: String) -> Error {
    Error::Input(format!("the model's {TEMPLATE}: {cause}"))
}

/// `tokens` behind those that go before a text, unless they start so.
fn led(tokenizer: &Tokenizer, tokens: Vec<u32>) -> Vec<u32> {
    if tokens.starts_with(&tokenizer.leading) { tokens } else { [&tokenizer.leading[..], &tokens].concat() }
}

impl Tokenizer {
    /// The tokens of a text, with those that go before it and behind it.
    pub fn framed(&self, tokens: Vec<u32>) -> Vec<u32> {
        [&led(self, tokens)[..], &self.trailing].concat()
    }
}
