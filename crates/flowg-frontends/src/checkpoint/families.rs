//! The families of checkpoints, as `transformers` configures them.

/// Which layers have a sliding window.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sliding {
    Never,
    /// All, if `sliding_window` is set.
    All,
    /// Those of `layer_types`, or else all.
    Listed,
    /// All, with `use_sliding_window`.
    AllOnRequest,
    /// With `use_sliding_window`, those of `layer_types`, or else those from `max_window_layers` on.
    ListedOnRequest,
}

pub(super) struct Family {
    pub(super) model_type: &'static str,
    pub(super) architecture: &'static str,
    pub(super) sliding: Sliding,
    /// The settings that give projections a bias, each with the start of those tensors' names in GGUF.
    pub(super) biases: &'static [(&'static str, &'static str)],
    /// What omitted settings are. An earlier entry wins.
    pub(super) defaults: &'static [&'static [(&'static str, f64)]],
}

const ATTENTION_BIAS: (&str, &str) = ("attention_bias", "attn_");

const LLAMA: &[(&str, f64)] = &[
    ("hidden_size", 4096.0),
    ("intermediate_size", 11008.0),
    ("num_hidden_layers", 32.0),
    ("num_attention_heads", 32.0),
    ("max_position_embeddings", 2048.0),
    ("rms_norm_eps", 1e-6),
    ("rope_theta", 1e4),
];
const MISTRAL: &[(&str, f64)] =
    &[("intermediate_size", 14336.0), ("num_key_value_heads", 8.0), ("max_position_embeddings", 131_072.0)];
const MIXTRAL: &[(&str, f64)] =
    &[("rms_norm_eps", 1e-5), ("rope_theta", 1e6), ("num_local_experts", 8.0), ("num_experts_per_tok", 2.0)];
const WINDOW: &[(&str, f64)] = &[("sliding_window", 4096.0)];
const QWEN: &[(&str, f64)] = &[
    ("intermediate_size", 22016.0),
    ("num_key_value_heads", 32.0),
    ("max_position_embeddings", 32768.0),
    ("max_window_layers", 28.0),
];
const QWEN_MOE: &[(&str, f64)] = &[
    ("hidden_size", 2048.0),
    ("intermediate_size", 6144.0),
    ("num_hidden_layers", 24.0),
    ("num_key_value_heads", 4.0),
    ("moe_intermediate_size", 768.0),
    ("num_local_experts", 128.0),
    ("num_experts_per_tok", 8.0),
];
const GPT2: &[(&str, f64)] = &[
    ("hidden_size", 768.0),
    ("num_hidden_layers", 12.0),
    ("num_attention_heads", 12.0),
    ("max_position_embeddings", 1024.0),
    ("layer_norm_epsilon", 1e-5),
];

const fn family(
    model_type: &'static str,
    architecture: &'static str,
    sliding: Sliding,
    defaults: &'static [&'static [(&'static str, f64)]],
) -> Family {
    Family { model_type, architecture, sliding, biases: &[], defaults }
}

pub(super) const FAMILIES: &[Family] = &[
    family("gpt2", "gpt2", Sliding::Never, &[GPT2]),
    Family { biases: &[ATTENTION_BIAS, ("mlp_bias", "ffn_")], ..family("llama", "llama", Sliding::Never, &[LLAMA]) },
    family("ministral", "llama", Sliding::Listed, &[MISTRAL, WINDOW, LLAMA]),
    family("mistral", "llama", Sliding::Listed, &[MISTRAL, WINDOW, LLAMA]),
    family("mixtral", "llama", Sliding::All, &[MIXTRAL, MISTRAL, LLAMA]),
    family("qwen2", "qwen2", Sliding::ListedOnRequest, &[QWEN, WINDOW, LLAMA]),
    Family {
        biases: &[ATTENTION_BIAS],
        ..family("qwen3", "qwen3", Sliding::ListedOnRequest, &[&[("head_dim", 128.0)], QWEN, WINDOW, LLAMA])
    },
    Family {
        biases: &[ATTENTION_BIAS],
        ..family("qwen3_moe", "qwen3moe", Sliding::AllOnRequest, &[QWEN_MOE, QWEN, WINDOW, LLAMA])
    },
];
