//! gpt-oss.

use serde_json::json;

use super::{Defaults, Family, Fault, Translation, family};
use crate::checkpoint::forms::Form;
use crate::checkpoint::layers::all_but_every;

const GPT_OSS: Defaults = &[
    ("hidden_size", 2880.0),
    ("intermediate_size", 2880.0),
    ("num_hidden_layers", 36.0),
    ("num_attention_heads", 64.0),
    ("num_key_value_heads", 8.0),
    ("head_dim", 64.0),
    ("num_local_experts", 128.0),
    ("num_experts_per_tok", 4.0),
    ("sliding_window", 128.0),
    ("max_position_embeddings", 131_072.0),
    ("rms_norm_eps", 1e-5),
    ("rope_theta", 150_000.0),
];

fn gpt_oss(t: &mut Translation<'_>) -> Result<(), Fault> {
    t.window_in(all_but_every(2, t.layers()))?;
    t.default_rope(json!({"type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}));
    t.usual_rope()?;
    t.config.allow("initial_context_length", t.int("rope.scaling.original_context_length"));

    t.set("expert_feed_forward_length", t.size("feed_forward_length"));
    t.config.allow("experts_per_token", t.int("expert_used_count"));
    t.config.allow("swiglu_alpha", 1.702);
    t.set("expert_rows_alternate", true);
    t.layout.forms.push(Form::ExpertsByInput);
    t.numbers(&[("swiglu_limit", "swiglu_limit")])
}

pub(super) const FAMILIES: &[Family] = &[family("gpt_oss", "gpt-oss", &[GPT_OSS], gpt_oss)];
