//! The body of a request for a completion, checked and turned into tokens. Each field is honoured or refused.

use flowg_llm::Sampling;
use serde_json::Value;

use crate::Served;
use crate::dialects::{self, HARMLESS, IDLE, TUNING};
use crate::fields::Fields;
use crate::messages::Conversation;
use crate::refusal::Checked;
use crate::stops::Stops;
use crate::worker::Task;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
/// What OpenAI's text completions give if no limit is named.
const COMPLETION_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Chat,
    Text,
}

pub(crate) struct Completion {
    pub(crate) task: Task,
    pub(crate) streams: bool,
    pub(crate) streams_usage: bool,
}

/// A number that [`Sampling::check`] accepts as this setting.
fn setting(
    body: &mut Fields<'_>,
    name: &str,
    sampling: &mut Sampling,
    place: fn(&mut Sampling) -> &mut f32,
) -> Checked<bool> {
    let Some(value) = body.take::<f64>(name, "a number")? else { return Ok(false) };
    *place(sampling) = value as f32;
    sampling.check().map(|()| true).map_err(|cause| body.refusal(name, format!("cannot be used: {cause}")))
}

fn sampling(body: &mut Fields<'_>, usual: Sampling) -> Checked<Sampling> {
    let mut sampling = usual;
    let has_temperature = setting(body, "temperature", &mut sampling, |sampling| &mut sampling.temperature)?;
    let mut filters = setting(body, "top_p", &mut sampling, |sampling| &mut sampling.top_p)?;
    filters |= setting(body, "min_p", &mut sampling, |sampling| &mut sampling.min_p)?;
    if let Some(count) = body.integer("top_k")? {
        (sampling.top_k, filters) = (count.clamp(0, i32::MAX.into()) as usize, true);
    }
    // A model that is greedy by default would make nothing of a filter.
    if filters && !has_temperature && sampling.temperature == 0.0 {
        sampling.temperature = 1.0;
    }
    setting(body, "frequency_penalty", &mut sampling, |sampling| &mut sampling.frequency_penalty)?;
    setting(body, "presence_penalty", &mut sampling, |sampling| &mut sampling.presence_penalty)?;
    // Under vLLM's name it looks at the whole text, and under llama.cpp's at its end.
    if setting(body, "repetition_penalty", &mut sampling, |sampling| &mut sampling.repetition_penalty)? {
        sampling.repetition_window = usize::MAX;
    }
    if setting(body, "repeat_penalty", &mut sampling, |sampling| &mut sampling.repetition_penalty)? {
        sampling.repetition_window = usual.repetition_window;
    }
    if let Some(count) = body.integer("repeat_last_n")? {
        sampling.repetition_window = usize::try_from(count).unwrap_or(usize::MAX);
    }
    body.checked("samplers", "in llama-server's usual order", |names: Vec<String>| {
        dialects::is_usual_order(&names).then_some(())
    })?;
    sampling.seed = Sampling::seed_of(body.integer("seed")?);
    Ok(sampling)
}

/// The least of the limits that the request names.
fn limit(body: &mut Fields<'_>) -> Checked<Option<usize>> {
    let mut count = |name| match body.integer(name)? {
        None => Ok(None),
        // llama.cpp's word for no limit.
        Some(-1) => Ok(Some(usize::MAX)),
        Some(count @ 1..) => Ok(Some(usize::try_from(count).unwrap_or(usize::MAX))),
        Some(_) => Err(body.refusal(name, "must be a whole number above 0")),
    };
    let own = count("max_completion_tokens")?.or(count("max_tokens")?);
    Ok([own, count("n_predict")?, count("num_predict")?, count("max_new_tokens")?].into_iter().flatten().min())
}

fn stop_texts(body: &mut Fields<'_>) -> Checked<Vec<String>> {
    let text = |stop: &Value| stop.as_str().filter(|stop| stop.len() <= MAX_STOP_BYTES).map(String::from);
    let texts =
        body.checked(
            "stop",
            &format!("up to {MAX_STOPS} texts of up to {MAX_STOP_BYTES} bytes"),
            |stops| match stops {
                Value::Array(all) if all.len() <= MAX_STOPS => all.iter().map(text).collect(),
                one => Some(vec![text(&one)?]),
            },
        );
    texts.map(Option::unwrap_or_default)
}

/// What tells the parties apart that must not learn of one another's prompts through the KV cache.
fn salt(body: &mut Fields<'_>, keys: &[Vec<u8>]) -> Checked<[u8; blake3::OUT_LEN]> {
    let own =
        [body.text("cache_salt")?, body.text("prompt_cache_key")?].map(|text| text.unwrap_or_default().into_bytes());
    let alone = (body.flag("cache_prompt")? == Some(false)).then(|| Sampling::seed_of(None).to_le_bytes().to_vec());
    let mut hasher = blake3::Hasher::new();
    for part in keys.iter().chain(&own).chain(&alone) {
        hasher.update(&part.len().to_le_bytes()).update(part);
    }
    Ok(hasher.finalize().into())
}

enum Prompt {
    Chat(Box<Conversation>),
    Text(String),
    Tokens(Vec<u32>),
}

fn text_or_tokens(prompt: Value) -> Option<Prompt> {
    match prompt {
        Value::String(text) => Some(Prompt::Text(text)),
        Value::Array(mut only) if only.len() == 1 && !only[0].is_number() => text_or_tokens(only.remove(0)),
        ids => serde_json::from_value(ids).ok().map(Prompt::Tokens),
    }
}

impl Prompt {
    fn read(body: &mut Fields<'_>, served: &Served, kind: Kind) -> Checked<Self> {
        const KIND: &str = "one text, or one list of token ids";
        match kind {
            Kind::Chat => Ok(Self::Chat(Conversation::read(body, &served.model)?.into())),
            Kind::Text => body
                .checked("prompt", KIND, text_or_tokens)?
                .ok_or_else(|| body.refusal("prompt", format!("must be {KIND}"))),
        }
    }

    /// `is_bare` leaves out the tokens that the tokenizer would add.
    fn tokens(self, Served { model, tokenizer, .. }: &Served, is_bare: bool) -> Checked<Vec<u32>> {
        Ok(match self {
            Self::Tokens(ids) => ids,
            Self::Text(text) if is_bare => {
                tokenizer.try_encode(&text, true).map_err(|cause| flowg_llm::Error::Input(cause.to_string()))?
            }
            Self::Text(text) => model.raw_prompt(tokenizer, &text)?,
            Self::Chat(chat) => {
                let mut tokens = chat.model.conversation_prompt_until(tokenizer, &chat.messages, chat.ending)?;
                let bos = tokenizer.bos().filter(|bos| is_bare && tokens.first() == Some(bos));
                if let Some(spelling) = bos.and_then(|bos| tokenizer.spelling(bos))
                    && !chat.model.conversation_text(tokenizer, &chat.messages, chat.ending)?.starts_with(spelling)
                {
                    tokens.remove(0);
                }
                tokens
            }
        })
    }
}

/// Reads all that a request says. Its task has no prompt yet, since that is the costly part.
fn read(served: &Served, body: &[u8], kind: Kind, keys: &[Vec<u8>]) -> Checked<(Completion, Prompt, bool)> {
    let mut body = Fields::of_body(body)?;
    let (sampling, texts) = (sampling(&mut body, served.sampling)?, stop_texts(&mut body)?);
    let usual_limit =
        served.model.token_limit().unwrap_or(if kind == Kind::Chat { usize::MAX } else { COMPLETION_TOKENS });
    let mut stop_tokens = body.take::<Vec<u32>>("stop_token_ids", "a list of token ids")?.unwrap_or_default();
    // A control token has no text, so its spelling could never be found.
    stop_tokens.extend(texts.iter().filter_map(|text| served.tokenizer.control_token(text)));
    stop_tokens.sort_unstable();
    let task = Task {
        prompt: Vec::new(),
        limit: limit(&mut body)?.unwrap_or(usual_limit),
        sampling,
        stops: Stops::new(texts, body.flag("include_stop_str_in_output")? == Some(true)),
        stop_tokens,
        ignores_ends: body.flag("ignore_eos")? == Some(true),
        salt: salt(&mut body, keys)?,
    };
    let mut options = body.object("stream_options")?;
    let (streams, streams_usage) = (body.flag("stream")? == Some(true), options.flag("include_usage")? == Some(true));
    options.pass(&["include_obfuscation"]);
    options.finish(&[("continuous_usage_stats", &["false"])])?;
    let is_bare = match body.flag("add_special_tokens")? {
        Some(true) if kind == Kind::Chat => {
            return Err(body.refusal("add_special_tokens", "is not supported in a chat"));
        }
        adds => adds == Some(false),
    };
    body.pass(HARMLESS);
    body.pass(TUNING);
    let prompt = Prompt::read(&mut body, served, kind)?;
    body.finish(IDLE)?;
    Ok((Completion { task, streams, streams_usage }, prompt, is_bare))
}

impl Completion {
    /// `keys` are those that the request bears.
    pub(crate) fn parse(served: &Served, body: &[u8], kind: Kind, keys: &[Vec<u8>]) -> Checked<Self> {
        let (mut completion, prompt, is_bare) = read(served, body, kind, keys)?;
        completion.task.prompt = prompt.tokens(served, is_bare)?;
        served.model.check(&completion.task.prompt, served.context)?;
        Ok(completion)
    }
}

/// The text that the chat template makes of a request for a chat.
pub(crate) fn chat_text(served: &Served, body: &[u8]) -> Checked<String> {
    let chat = Conversation::read(&mut Fields::of_body(body)?, &served.model)?;
    read(served, body, Kind::Chat, &[])?;
    Ok(chat.model.conversation_text(&served.tokenizer, &chat.messages, chat.ending)?)
}
