//! Llama, Mistral, Mixtral, Ministral 3 and SmolLM3.

use serde_json::json;

use super::{ATTENTION_BIAS, Defaults, Family, Fault, MLP_BIAS, Translation, family};
use crate::checkpoint::layers::Sliding;

/// Most families start from these.
pub(super) const LLAMA: Defaults = &[
    ("hidden_size", 4096.0),
    ("intermediate_size", 11008.0),
    ("num_hidden_layers", 32.0),
    ("num_attention_heads", 32.0),
    ("max_position_embeddings", 2048.0),
    ("rms_norm_eps", 1e-6),
    ("rope_theta", 1e4),
];
pub(super) const WINDOW: Defaults = &[("sliding_window", 4096.0)];
const MISTRAL: Defaults =
    &[("intermediate_size", 14336.0), ("num_key_value_heads", 8.0), ("max_position_embeddings", 131_072.0)];
const MIXTRAL: Defaults =
    &[("rms_norm_eps", 1e-5), ("rope_theta", 1e6), ("num_local_experts", 8.0), ("num_experts_per_tok", 2.0)];
const MINISTRAL3: Defaults =
    &[("num_hidden_layers", 34.0), ("head_dim", 128.0), ("max_position_embeddings", 262_144.0), ("rms_norm_eps", 1e-5)];
const SMOLLM3: Defaults = &[
    ("hidden_size", 2048.0),
    ("num_hidden_layers", 36.0),
    ("num_attention_heads", 16.0),
    ("num_key_value_heads", 4.0),
    ("max_position_embeddings", 32768.0),
    ("rope_theta", 2e6),
];

pub(super) fn plain(t: &mut Translation<'_>, sliding: Sliding) -> Result<(), Fault> {
    t.sliding_window(sliding)?;
    t.usual_rope()
}

fn ministral3(t: &mut Translation<'_>) -> Result<(), Fault> {
    t.sliding_window(Sliding::All)?;
    t.default_rope(json!({
        "type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
        "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
    }));
    let mut rope = t.rope_parameters()?;
    t.set_some("attention.temperature_scale", rope.number("llama_4_scaling_beta")?);
    rope.pass(&["max_position_embeddings"]);
    t.rope(rope)
}

/// Its list of layers without a rope has a 1 for each layer with one.
fn smollm3(t: &mut Translation<'_>) -> Result<(), Fault> {
    let periodic = t.all_but_every("no_rope_layer_interval", 4)?;
    let turns = match t.config.integers("no_rope_layers")? {
        Some(listed) => listed.into_iter().take(t.layers()).map(|flag| flag != 0).collect(),
        None => periodic,
    };
    let is_asked = t.config.flag("use_sliding_window")? == Some(true);
    t.window_in(turns.iter().map(|turns| is_asked && !turns).collect())?;
    t.set_flags("attention.rope_pattern", &turns);
    t.config.pass(&["max_window_layers"]);
    t.usual_rope()
}

const BOTH_BIASES: &[(&str, &str)] = &[ATTENTION_BIAS, MLP_BIAS];

pub(super) const FAMILIES: &[Family] = &[
    Family { biases: BOTH_BIASES, ..family("llama", "llama", &[LLAMA], |t| plain(t, Sliding::Never)) },
    Family { biases: &[], ..family("ministral", "llama", &[MISTRAL, WINDOW, LLAMA], |t| plain(t, Sliding::Listed)) },
    Family { biases: &[], ..family("ministral3", "mistral3", &[MINISTRAL3, MISTRAL, LLAMA], ministral3) },
    Family { biases: &[], ..family("mistral", "llama", &[MISTRAL, WINDOW, LLAMA], |t| plain(t, Sliding::Listed)) },
    Family { biases: &[], ..family("mixtral", "llama", &[MIXTRAL, MISTRAL, LLAMA], |t| plain(t, Sliding::All)) },
    Family { biases: BOTH_BIASES, ..family("smollm3", "smollm3", &[SMOLLM3, LLAMA], smollm3) },
];
