//! How a model asks to be sampled: GGUF's `general.sampling.*`, which a checkpoint's `generation_config.json` fills too.

use flowg_ir::MetadataValue;
use flowg_ir::keys::Reader;

use crate::{LanguageModel, Result, Sampling};

const PREFIX: &str = "general.sampling.";
/// llama.cpp's names of the samplers that flowg has, in the order in which they apply.
const ORDER: [&str; 5] = ["penalties", "top_k", "top_p", "min_p", "temperature"];
/// These only tune samplers that must be off.
const IDLE: [&str; 3] = ["mirostat_eta", "mirostat_tau", "xtc_threshold"];

/// A number, or `None` if there is none. Anything else is left, to be refused.
fn number(reader: &Reader, key: &str) -> Option<f64> {
    let key = format!("{PREFIX}{key}");
    let number = reader.metadata().float(&key).or(reader.metadata().int(&key).map(|number| number as f64));
    number.inspect(|_| _ = reader.get(&key))
}

/// The samplers that the model uses. A sequence in another order is left.
fn samplers(reader: &Reader) -> Vec<&str> {
    let key = format!("{PREFIX}sequence");
    let Some(sequence) = reader.metadata().text(&key) else { return ORDER.into() };
    let named: Vec<_> = sequence.split(';').map(str::trim).collect();
    let places: Vec<_> = named.iter().filter_map(|name| ORDER.iter().position(|known| known == name)).collect();
    // The others do nothing unless keys of their own say so.
    let is_known = |name: &&str| ORDER.contains(name) || ["", "dry", "top_n_sigma", "typ_p", "xtc"].contains(name);
    if places.is_sorted() && named.iter().all(is_known) {
        reader.get(&key);
    }
    named
}

fn read(reader: &Reader, mut sampling: Sampling) -> Result<Sampling, String> {
    if let Some(MetadataValue::Text(cause)) = reader.get(&format!("{PREFIX}refusal")) {
        return Err(cause.clone());
    }
    let samplers = samplers(reader);
    let stated = |sampler, key| number(reader, key).filter(|_| samplers.contains(&sampler));
    for (sampler, key, setting) in [
        ("penalties", "penalty_repeat", &mut sampling.repetition_penalty),
        ("penalties", "penalty_frequency", &mut sampling.frequency_penalty),
        ("penalties", "penalty_presence", &mut sampling.presence_penalty),
        ("top_p", "top_p", &mut sampling.top_p),
        ("min_p", "min_p", &mut sampling.min_p),
    ] {
        *setting = stated(sampler, key).map_or(*setting, |value| value as f32);
    }
    sampling.top_k = stated("top_k", "top_k").map_or(sampling.top_k, |count| count as usize);
    let window =
        stated("penalties", "penalty_last_n").map(|count| if count < 0.0 { usize::MAX } else { count as usize });
    sampling.repetition_window = window.unwrap_or(sampling.repetition_window);
    // A filter makes sense only if tokens are drawn.
    let filters = ["top_k", "top_p", "min_p"].into_iter().any(|key| stated(key, key).is_some());
    let temperature = stated("temperature", "temp").or((filters && sampling.temperature == 0.0).then_some(1.0));
    sampling.temperature = temperature.map_or(sampling.temperature, |value| value.max(0.0) as f32);

    number(reader, "max_tokens");
    ["mirostat", "xtc_probability"].into_iter().for_each(|key| reader.allow(&format!("{PREFIX}{key}"), &[0.0]));
    reader.finish(|key| key.strip_prefix(PREFIX).is_some_and(|key| !IDLE.contains(&key)))?;
    sampling
        .check()
        .map_err(|cause| format!("its own sampling: {cause}; --ignore-key general.sampling leaves that out"))?;
    Ok(sampling)
}

impl LanguageModel {
    /// `otherwise`, with the settings that the model states for itself. One that is not implemented is refused.
    pub fn sampling(&self, otherwise: Sampling) -> Result<Sampling> {
        read(&Reader::new(self.model().metadata().clone()), otherwise).map_err(|cause| self.refusal(cause))
    }

    /// The most tokens that the model asks to generate, if it says.
    pub fn token_limit(&self) -> Option<usize> {
        let limit = self.model().metadata().int(&format!("{PREFIX}max_tokens"))?;
        usize::try_from(limit).ok().filter(|&limit| limit > 0)
    }
}
