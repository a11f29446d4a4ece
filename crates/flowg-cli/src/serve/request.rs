//! The body of a request for a completion, checked and turned into tokens.

use std::hash::{BuildHasher, RandomState};

use flowg_llm::{Message, Sampling};
use serde_json::{Value, json};

use super::Server;

const MAX_MESSAGES: usize = 4096;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
/// What OpenAI's text completions give if no limit is named.
const COMPLETION_TOKENS: usize = 16;

pub(super) struct Request {
    pub(super) prompt: Vec<u32>,
    pub(super) limit: usize,
    pub(super) sampling: Sampling,
    pub(super) stops: Vec<String>,
    pub(super) streams: bool,
    pub(super) streams_usage: bool,
}

type Checked<T> = Result<T, String>;

/// A field that may be missing or null.
fn field<'a, T>(
    object: &'a Value,
    name: &str,
    kind: &str,
    read: impl Fn(&'a Value) -> Option<T>,
) -> Checked<Option<T>> {
    let value = Some(&object[name]).filter(|value| !value.is_null());
    value.map(|value| read(value).ok_or_else(|| format!("{name:?} must be {kind}"))).transpose()
}

/// Refuses what would change the answer and is not implemented, unless it has a value that does nothing.
fn refuse_the_rest(body: &Value) -> Checked<()> {
    let idle = [
        ("n", json!(1)),
        ("best_of", json!(1)),
        ("echo", json!(false)),
        ("suffix", json!("")),
        ("logprobs", json!(false)),
        ("top_logprobs", json!(0)),
        ("logit_bias", json!({})),
        ("tools", json!([])),
        ("functions", json!([])),
        ("response_format", json!({"type": "text"})),
        ("modalities", json!(["text"])),
    ];
    if body["tool_choice"].is_object() || body["tool_choice"] == "required" {
        return Err("\"tool_choice\" cannot ask for a tool, since tools are not supported".into());
    }
    match idle.iter().find(|(name, idle)| !body[name].is_null() && body[name] != *idle) {
        Some((name, idle)) => Err(format!("{name:?} is not supported, other than as {idle}")),
        None => Ok(()),
    }
}

fn sampling(body: &Value) -> Checked<Sampling> {
    let mut sampling = Sampling::default();
    sampling.temperature = 1.0;
    for (name, setting) in [
        ("temperature", &mut sampling.temperature),
        ("top_p", &mut sampling.top_p),
        ("min_p", &mut sampling.min_p),
        ("repetition_penalty", &mut sampling.repetition_penalty),
        ("frequency_penalty", &mut sampling.frequency_penalty),
        ("presence_penalty", &mut sampling.presence_penalty),
    ] {
        *setting = field(body, name, "a number", Value::as_f64)?.map_or(*setting, |value| value as f32);
    }
    let penalty = field(body, "repeat_penalty", "a number", Value::as_f64)?;
    sampling.repetition_penalty = penalty.map_or(sampling.repetition_penalty, |value| value as f32);
    sampling.top_k = field(body, "top_k", "a whole number", Value::as_i64)?.map_or(0, |count| count.max(0) as usize);
    let seed = field(body, "seed", "a whole number", |seed| seed.as_u64().or(seed.as_i64().map(|seed| seed as u64)))?;
    sampling.seed = seed.unwrap_or_else(|| RandomState::new().hash_one(0));
    sampling.check().map(|()| sampling).map_err(|cause| cause.to_string())
}

fn message(message: &Value) -> Checked<Message> {
    let role = match message["role"].as_str() {
        Some("developer") => "system",
        Some(role @ ("system" | "user" | "assistant")) => role,
        _ => return Err("its \"role\" must be system, developer, user or assistant".into()),
    };
    if message["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty()) {
        return Err("\"tool_calls\" are not supported".into());
    }
    let content = match &message["content"] {
        Value::Null if role == "assistant" => Some(String::new()),
        Value::Array(parts) => {
            parts.iter().map(|part| part["text"].as_str()).collect::<Option<Vec<_>>>().map(|texts| texts.join("\n"))
        }
        text => text.as_str().map(String::from),
    };
    Ok(Message::new(role, content.ok_or("its \"content\" must be text, or a list of parts of text")?))
}

fn chat_prompt(server: &Server, body: &Value) -> Checked<Vec<u32>> {
    let Some(messages) = body["messages"].as_array().filter(|all| (1..=MAX_MESSAGES).contains(&all.len())) else {
        return Err(format!("\"messages\" must be a list of 1 to {MAX_MESSAGES} messages"));
    };
    let messages = messages
        .iter()
        .enumerate()
        .map(|(index, one)| message(one).map_err(|cause| format!("message {index}: {cause}")));
    let mut model = server.model.clone();
    for (name, value) in field(body, "chat_template_kwargs", "an object", Value::as_object)?.into_iter().flatten() {
        model = model
            .with_template_flag(name, value.as_bool().ok_or("\"chat_template_kwargs\" takes only true and false")?);
    }
    model
        .conversation_prompt(&server.tokenizer, &messages.collect::<Checked<Vec<_>>>()?)
        .map_err(|cause| cause.to_string())
}

fn text_prompt(server: &Server, prompt: &Value) -> Checked<Vec<u32>> {
    let id = |id: &Value| id.as_u64().filter(|&id| id < server.model.vocabulary() as u64).map(|id| id as u32);
    match (prompt.as_str(), prompt.as_array().map(Vec::as_slice)) {
        (Some(text), _) => server.model.raw_prompt(&server.tokenizer, text).map_err(|cause| cause.to_string()),
        (_, Some([only])) if !only.is_number() => text_prompt(server, only),
        (_, ids) => ids
            .and_then(|ids| ids.iter().map(id).collect())
            .ok_or("\"prompt\" must be one text, or one list of the model's token ids".into()),
    }
}

impl Request {
    pub(super) fn parse(server: &Server, body: &[u8], is_chat: bool) -> Checked<Self> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let body: Value = serde_json::from_slice(body).map_err(|cause| format!("the body is not JSON: {cause}"))?;
        if !body.is_object() {
            return Err("the body must be a JSON object".into());
        }
        refuse_the_rest(&body)?;
        // -1 is llama.cpp's word for no limit.
        let whole = |count: &Value| match count.as_f64()? {
            -1.0 => Some(usize::MAX),
            count => (count >= 1.0 && count.fract() == 0.0).then_some(count as usize),
        };
        let count = |name| field(&body, name, "a whole number above 0", whole);
        let limit = count("max_completion_tokens")?.or(count("max_tokens")?);
        let stop = |stop: &Value| stop.as_str().filter(|stop| stop.len() <= MAX_STOP_BYTES).map(String::from);
        let stops =
            field(&body, "stop", &format!("up to {MAX_STOPS} texts of up to {MAX_STOP_BYTES} bytes"), |stops| {
                match stops {
                    Value::Array(all) => {
                        all.iter().map(stop).collect::<Option<Vec<_>>>().filter(|all| all.len() <= MAX_STOPS)
                    }
                    one => Some(vec![stop(one)?]),
                }
            })?;
        let flag = |object, name| field(object, name, "true or false", Value::as_bool).map(Option::unwrap_or_default);
        let (streams, streams_usage) = (flag(&body, "stream")?, flag(&body["stream_options"], "include_usage")?);
        let sampling = sampling(&body)?;

        let prompt = if is_chat { chat_prompt(server, &body)? } else { text_prompt(server, &body["prompt"])? };
        if prompt.is_empty() {
            return Err("the prompt has no tokens".into());
        } else if prompt.len() > server.context {
            return Err(format!(
                "the prompt has {} tokens, more than the context of {}; shorten it, or raise --ctx",
                prompt.len(),
                server.context
            ));
        }
        let limit = limit.unwrap_or(if is_chat { usize::MAX } else { COMPLETION_TOKENS });
        Ok(Self { prompt, limit, sampling, stops: stops.unwrap_or_default(), streams, streams_usage })
    }
}
