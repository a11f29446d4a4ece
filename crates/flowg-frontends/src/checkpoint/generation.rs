//! `generation_config.json`, as GGUF's `general.sampling.*`.

use flowg_ir::Metadata;

use super::json::Object;
use crate::error::Fault;

/// Each setting, and its key in GGUF.
const NUMBERS: &[(&str, &str)] = &[
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
    ("frequency_penalty", "penalty_frequency"),
    ("presence_penalty", "penalty_presence"),
];

/// Settings that are not implemented, each with the value that does nothing.
const NEUTRAL: &[(&str, f64)] = &[
    ("encoder_repetition_penalty", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("guidance_scale", 1.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("num_beam_groups", 1.0),
    ("num_beams", 1.0),
    ("num_return_sequences", 1.0),
    ("penalty_alpha", 0.0),
    ("typical_p", 1.0),
];

/// Settings of beam search, of encoders, of speculation, of what `generate` returns, and of how it runs. `max_length`
/// stands for the context, which is the user's to choose.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "assistant_*", "attn_implementation", "cache_*", "compile_config", "continuous_batching_config", "disable_compile",
    "diversity_penalty", "early_stopping", "encoder_no_repeat_ngram_size", "is_assistant", "length_penalty",
    "low_memory", "max_cache_len", "max_length", "max_matching_ngram_size", "num_assistant_*", "output_*",
    "prefill_chunk_size", "prompt_lookup_num_tokens", "remove_invalid_values", "renormalize_logits", "return_*",
    "speculation_type", "target_lookbehind", "trust_remote_code", "use_cache", "use_mtp",
];

const TOKENS: &[&str] = &["bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id"];

/// Takes the settings of generation out of `config.json`, where older checkpoints keep them.
pub(super) fn split_off<'a>(config: &mut Object<'a>) -> Object<'a> {
    let others = [
        "bad_words_ids",
        "begin_suppress_tokens",
        "do_sample",
        "exponential_decay_length_penalty",
        "forced_*",
        "max_new_tokens",
        "suppress_tokens",
        "temperature",
        "top_k",
    ];
    let tabled = NUMBERS.iter().map(|(name, _)| *name).chain(NEUTRAL.iter().map(|(name, _)| *name));
    config.split_off(&tabled.chain(others).chain(HARMLESS.iter().copied()).collect::<Vec<_>>())
}

pub(super) fn translate(mut file: Object<'_>, metadata: &mut Metadata) -> Result<(), Fault> {
    let key = |name: &str| format!("general.sampling.{name}");
    let temperature = match (file.flag("do_sample")?, file.number("temperature")?) {
        (Some(false), _) => Some(0.0),
        (Some(true), None) => Some(1.0),
        (_, given) => given,
    };
    temperature.inspect(|&temperature| metadata.set(key("temp"), temperature));
    for (name, own) in NUMBERS {
        file.number(name)?.inspect(|&number| metadata.set(key(own), number));
    }
    for (name, own) in [("top_k", "top_k"), ("max_new_tokens", "max_tokens")] {
        file.integer(name)?.inspect(|&number| metadata.set(key(own), number));
    }
    if metadata.get(&key("penalty_repeat")).is_some() {
        // In `transformers` it looks at the whole text.
        metadata.set(key("penalty_last_n"), -1);
    }
    file.integers("suppress_tokens")?.into_iter().for_each(|ids| metadata.set("tokenizer.ggml.suppress_tokens", ids));
    NEUTRAL.iter().for_each(|&(name, value)| file.allow(name, value));
    file.allow("token_healing", false);
    file.pass(HARMLESS);
    file.pass(TOKENS);
    file.finish()
}
