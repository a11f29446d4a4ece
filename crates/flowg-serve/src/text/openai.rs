//! What OpenAI's chat completions and text completions have in common.

use flowg_llm::{Logprobs, Tokenizer};
use serde_json::{Value, json};

use super::answer::Events;
use super::job::Usage;
use super::tokens::{bytes_of, name_of};
use super::transcript::Transcript;
use crate::fields::Fields;
use crate::refusal::Checked;

/// What OpenAI gives a token that is all but impossible. JSON has no infinity.
const LEAST_LOGPROB: f32 = -9999.0;

pub(super) fn logprob(value: f32) -> Value {
    value.max(LEAST_LOGPROB).into()
}

/// The log probabilities of tokens, as a chat and a response have them. A token that ends the text is left out.
pub(super) fn scored(tokenizer: &Tokenizer, tokens: &[(u32, Logprobs)]) -> Vec<Value> {
    let entry = |id, value| json!({"token": name_of(tokenizer, id), "logprob": logprob(value), "bytes": bytes_of(tokenizer, id)});
    let with_others = |(id, logprobs): &(u32, Logprobs)| {
        let mut chosen = entry(*id, logprobs.chosen);
        chosen["top_logprobs"] = logprobs.top.iter().map(|&(id, value)| entry(id, value)).collect();
        chosen
    };
    tokens.iter().filter(|(id, _)| !tokenizer.is_end(*id)).map(with_others).collect()
}

fn counts(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    })
}

/// As llama-server has them. The first token of a choice comes out of the prefill, so it counts for no rate of decoding.
fn timings(transcript: &Transcript) -> Value {
    let usage = transcript.usage();
    let (prefilled, decoded) = (usage.prompt - usage.cached, usage.generated.saturating_sub(transcript.choices.len()));
    let ratio = |a: f64, b: f64| if b > 0.0 { a / b } else { 0.0 };
    let mut timings = json!({"cache_n": usage.cached, "prompt_n": prefilled, "predicted_n": usage.generated});
    for (name, tokens, time) in [("prompt", prefilled, usage.prefill), ("predicted", decoded, usage.decode)] {
        let (tokens, seconds) = (tokens as f64, time.as_secs_f64());
        timings[format!("{name}_ms")] = (seconds * 1e3).into();
        timings[format!("{name}_per_token_ms")] = ratio(seconds * 1e3, tokens).into();
        timings[format!("{name}_per_second")] = ratio(tokens, seconds).into();
    }
    timings
}

/// What goes around choices.
pub(super) struct Wrapper {
    prefix: &'static str,
    /// What the whole answer is called, and a chunk.
    objects: [&'static str; 2],
    streams_usage: bool,
}

impl Wrapper {
    pub(super) fn read(body: &mut Fields<'_>, prefix: &'static str, objects: [&'static str; 2]) -> Checked<Self> {
        let mut options = body.object("stream_options")?;
        let streams_usage = options.flag("include_usage")? == Some(true);
        options.pass(&["include_obfuscation"]);
        // Usage comes once, in the last chunk.
        options.pass(&["continuous_usage_stats"]);
        options.finish(&[])?;
        Ok(Self { prefix, objects, streams_usage })
    }

    fn wrap(&self, transcript: &Transcript, object: &str, choices: Vec<Value>) -> Value {
        let Transcript { id, created, model, .. } = transcript;
        let mut all =
            json!({"id": format!("{}-{id}", self.prefix), "object": object, "created": created, "model": model});
        all["choices"] = choices.into();
        all
    }

    pub(super) fn whole(&self, transcript: &Transcript, choices: Vec<Value>) -> Value {
        let mut whole = self.wrap(transcript, self.objects[0], choices);
        (whole["usage"], whole["timings"]) = (counts(transcript.usage()), timings(transcript));
        whole
    }

    pub(super) fn chunk(&self, transcript: &Transcript, choice: Value, events: &mut Events) {
        let is_last = transcript.is_finished() && !choice["finish_reason"].is_null();
        let mut chunk = self.wrap(transcript, self.objects[1], vec![choice]);
        if self.streams_usage {
            chunk["usage"] = Value::Null;
        } else if is_last {
            chunk["timings"] = timings(transcript);
        }
        events.data(chunk);
    }

    pub(super) fn close(&self, transcript: &Transcript, events: &mut Events) {
        if self.streams_usage {
            let mut total = self.whole(transcript, Vec::new());
            total["object"] = self.objects[1].into();
            events.data(total);
        }
        events.data("[DONE]");
    }
}
