//! The fields of OpenAI, llama-server, vLLM, Ollama and their kin that a request may have although nothing reads them.

/// Features that a route does not implement, each with the values that leave it off. An empty text, list or object does too.
pub(super) const IDLE: &[(&str, &[&str])] = &[
    ("adaptive_target", &["-1"]),
    ("best_of", &["1"]),
    ("do_sample", &["true"]),
    ("dry_multiplier", &["0"]),
    ("dynatemp_range", &["0"]),
    ("echo", &["false"]),
    ("epsilon_cutoff", &["0"]),
    ("eta_cutoff", &["0"]),
    ("function_call", &["\"none\"", "\"auto\""]),
    ("guidance_scale", &["1"]),
    ("include_reasoning", &["true"]),
    ("logprobs", &["false"]),
    ("min_keep", &["0", "1"]),
    ("mirostat", &["0"]),
    ("mirostat_mode", &["0"]),
    ("modalities", &["[\"text\"]"]),
    ("n_indent", &["0"]),
    ("n_probs", &["0"]),
    ("no_repeat_ngram_size", &["0"]),
    ("penalize_nl", &["true"]),
    ("raw", &["false"]),
    ("reasoning_budget", &["-1"]),
    ("reasoning_budget_tokens", &["-1"]),
    ("reasoning_control", &["false"]),
    ("reasoning_format", &["\"none\"", "\"auto\""]),
    ("return_prompt_text", &["false"]),
    ("return_token_ids", &["false"]),
    ("return_tokens", &["false"]),
    ("return_tokens_as_token_ids", &["false"]),
    ("shift", &["false"]),
    ("skip_special_tokens", &["true"]),
    ("smoothing_factor", &["0"]),
    ("t_max_predict_ms", &["-1", "0"]),
    ("temperature_last", &["true"]),
    ("tfs", &["1"]),
    ("tfs_z", &["1"]),
    ("thinking_budget_tokens", &["-1"]),
    ("tool_choice", &["\"none\"", "\"auto\""]),
    ("top_a", &["0"]),
    ("top_logprobs", &["0"]),
    ("top_n_sigma", &["-1", "0"]),
    ("truncate", &["false"]),
    ("typical", &["1"]),
    ("typical_p", &["1"]),
    ("use_beam_search", &["false"]),
    ("verbosity", &["\"medium\""]),
    ("watermarking", &["false"]),
    ("xtc_probability", &["0"]),
];

/// Who asks, what is logged, and how the work is scheduled or reported.
#[rustfmt::skip]
pub(super) const HARMLESS: &[&str] = &[
    "backend_sampling", "chat_id", "conversation_id", "id", "id_slot", "keep_alive", "metadata", "model",
    "n_cache_reuse", "prediction", "priority", "prompt_cache_options", "prompt_cache_retention", "request_id",
    "return_progress", "safety_identifier", "service_tier", "session_id", "slot_id", "speculative", "sse_ping_interval",
    "store", "stream_interval", "timings_per_token", "user", "verbose",
];

/// These only tune features that must be off.
#[rustfmt::skip]
pub(super) const TUNING: &[&str] = &[
    "adaptive_decay", "dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers",
    "dynatemp_exponent", "early_stopping", "grammar_lazy", "length_penalty", "mirostat_eta", "mirostat_tau",
    "n_discard", "n_keep", "parallel_tool_calls", "post_sampling_probs", "spaces_between_special_tokens",
    "truncation_side", "xtc_threshold",
];

/// llama-server's names of the samplers that flowg has, in the order in which they apply.
const SAMPLERS: [&str; 5] = ["penalties", "top_k", "top_p", "min_p", "temperature"];
/// Its others, which do nothing unless fields of their own say so.
const IDLE_SAMPLERS: [&str; 5] = ["dry", "top_n_sigma", "typ_p", "typical_p", "xtc"];

/// Whether a request's `samplers` ask for what happens anyway.
pub(super) fn is_usual_order(samplers: &[String]) -> bool {
    samplers.iter().map(String::as_str).filter(|name| !IDLE_SAMPLERS.contains(name)).eq(SAMPLERS)
}
