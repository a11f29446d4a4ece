//! The fields that say how tokens are chosen and where a text ends, whatever the prompt is.

use flowg_llm::reply::Reply;
use flowg_llm::{Constraint, Logprobs, Prompt, Request, Sampling, Stops};
use serde_json::Value;

use super::idle::{self, HARMLESS, TUNING};
use super::job::{Ends, Task};
use super::{Asked, Served};
use crate::fields::Fields;
use crate::refusal::{Checked, Refusal};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 256;
/// The most choices of one request.
pub(super) const MAX_CHOICES: usize = 256;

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
        idle::is_usual_order(&names).then_some(())
    })?;
    sampling.seed = Sampling::seed_of(body.integer("seed")?);
    Ok(sampling)
}

/// The least of the limits that the request names. None may be below `least`.
pub(super) fn limit(body: &mut Fields<'_>, least: i128) -> Checked<Option<usize>> {
    let mut count = |name| match body.integer(name)? {
        None => Ok(None),
        // llama.cpp's word for no limit.
        Some(-1) => Ok(Some(usize::MAX)),
        Some(count) if count >= least => Ok(Some(usize::try_from(count).unwrap_or(usize::MAX))),
        Some(_) => Err(body.refusal(name, format!("must be a whole number from {least} on"))),
    };
    let own = count("max_completion_tokens")?.or(count("max_output_tokens")?).or(count("max_tokens")?);
    Ok([own, count("n_predict")?, count("num_predict")?, count("max_new_tokens")?].into_iter().flatten().min())
}

/// A count of the likeliest tokens.
pub(super) fn alternatives(body: &mut Fields<'_>, name: &str) -> Checked<Option<usize>> {
    body.count(name, 0..=Logprobs::MOST)
}

/// How many copies of each prompt are asked for.
pub(super) fn copies(body: &mut Fields<'_>) -> Checked<usize> {
    Ok(body.count("n", 1..=MAX_CHOICES)?.or(body.count("n_cmpl", 1..=MAX_CHOICES)?).unwrap_or(1))
}

fn ends(body: &mut Fields<'_>, served: &Served, name: &str) -> Checked<Ends> {
    let text = |stop: &Value| stop.as_str().filter(|stop| stop.len() <= MAX_STOP_BYTES).map(String::from);
    let all = |stops| match stops {
        Value::Array(all) if all.len() <= MAX_STOPS => all.iter().map(text).collect(),
        one => Some(vec![text(&one)?]),
    };
    let kind = format!("up to {MAX_STOPS} texts of up to {MAX_STOP_BYTES} bytes");
    let texts = body.checked(name, &kind, all)?.unwrap_or_default();
    let mut tokens = body.take::<Vec<u32>>("stop_token_ids", "a list of token ids")?.unwrap_or_default();
    // A control token has no text, so its spelling could never be found.
    tokens.extend(texts.iter().filter_map(|text| served.tokenizer.control_token(text)));
    tokens.sort_unstable();
    let stops = Stops::new(texts, body.flag("include_stop_str_in_output")? == Some(true));
    Ok(Ends { stops, tokens, ignores_own: body.flag("ignore_eos")? == Some(true) })
}

/// OpenAI's map from ids to numbers, or llama-server's list of pairs. There a text stands for its tokens, and false bans.
fn bias(body: &mut Fields<'_>, served: &Served) -> Checked<Vec<(u32, f32)>> {
    let vocabulary = served.model.vocabulary();
    let entry = |(key, bias): (Value, Value)| {
        let tokens = match key {
            Value::String(text) if text.len() <= MAX_STOP_BYTES => served.tokenizer.encode(&text, true),
            id => vec![u32::try_from(id.as_u64()?).ok().filter(|&id| (id as usize) < vocabulary)?],
        };
        let bias =
            if bias == false { f32::NEG_INFINITY } else { bias.as_f64().filter(|bias| bias.abs() <= 100.0)? as f32 };
        Some(Vec::from_iter(tokens.into_iter().map(|token| (token, bias))))
    };
    let key = |key: String| key.parse::<i64>().map_or_else(|_| key.into(), Value::from);
    let entries = |given| {
        let pairs: Vec<_> = match given {
            Value::Object(map) => map.into_iter().map(|(name, bias)| (key(name), bias)).collect(),
            list => serde_json::from_value(list).ok()?,
        };
        (pairs.len() <= vocabulary).then(|| pairs.into_iter().map(entry).collect::<Option<Vec<_>>>())?
    };
    let kind = format!("a map from token ids below {vocabulary} to numbers from -100 to 100");
    Ok(body.checked("logit_bias", &kind, entries)?.unwrap_or_default().concat())
}

/// What tells the parties apart that must not learn of one another's prompts through the KV cache.
fn salt(body: &mut Fields<'_>, party: &blake3::Hash) -> Checked<Vec<u8>> {
    let own =
        [body.text("cache_salt")?, body.text("prompt_cache_key")?].map(|text| text.unwrap_or_default().into_bytes());
    let alone = (body.flag("cache_prompt")? == Some(false)).then(|| Sampling::seed_of(None).to_le_bytes().to_vec());
    let mut hasher = blake3::Hasher::new_keyed(party.as_bytes());
    for part in own.iter().chain(&alone) {
        hasher.update(&part.len().to_le_bytes()).update(part);
    }
    Ok(hasher.finalize().as_bytes().into())
}

/// A [`Task`] but for its prompts, which are the costly part of a request.
pub(super) struct Decoding {
    /// Each prompt gets a copy of it.
    pub(super) request: Request,
    pub(super) copies: usize,
    pub(super) streams: bool,
    ends: Ends,
}

impl Decoding {
    /// `stops` is the name of the field with the stop strings.
    pub(super) fn read(body: &mut Fields<'_>, asked: &Asked<'_>, limit: usize, stops: &str) -> Checked<Self> {
        let served = asked.served;
        let mut request = Request::new(Prompt::default(), limit, sampling(body, served.sampling)?);
        (request.bias, request.salt) = (bias(body, served)?, salt(body, &asked.party)?);
        let (ends, streams) = (ends(body, served, stops)?, body.flag("stream")? == Some(true));
        if let Some(least @ 1..) = body.count("min_tokens", 0..=served.engine.context())? {
            if !ends.stops.is_empty() {
                return Err(body.refusal("min_tokens", "cannot go with stop strings"));
            }
            request.withheld = ([served.tokenizer.ends(), &ends.tokens].concat(), least);
        }
        body.pass(HARMLESS);
        body.pass(TUNING);
        Ok(Self { request, copies: 1, streams, ends })
    }

    /// The same for a chat, whose limit is by default what the context leaves.
    pub(super) fn of_chat(body: &mut Fields<'_>, asked: &Asked<'_>, stops: &str) -> Checked<Self> {
        let limit = limit(body, 1)?.or(asked.served.model.token_limit()).unwrap_or(usize::MAX);
        Self::read(body, asked, limit, stops)
    }

    pub(super) fn constrain(&mut self, constraint: Option<Constraint>) -> Checked<()> {
        let prolonging = [("ignore_eos", self.ends.ignores_own), ("min_tokens", self.request.withheld.1 > 0)];
        if let Some((field, _)) = prolonging.into_iter().find(|&(_, is_set)| is_set && constraint.is_some()) {
            return Err(Refusal::of_field(field, "cannot go with a grammar, after which only the end may come"));
        }
        self.request.constraint = constraint;
        Ok(())
    }

    pub(super) fn task(self, served: &Served, prompts: Vec<Prompt>, reply: Reply) -> Checked<Task> {
        let mut requests = Vec::new();
        for prompt in prompts {
            let mut request = self.request.clone();
            request.prompt = prompt;
            served.engine.check(&request)?;
            requests.push(request);
        }
        Ok(Task { requests, copies: self.copies, ends: self.ends, reply, allows_parallel_calls: true })
    }
}
