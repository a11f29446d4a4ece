//! Granite: dense, with experts, and with layers of Mamba-2.

use serde_json::json;

use super::llama::{LLAMA, plain};
use super::{ATTENTION_BIAS, Defaults, Family, Fault, MLP_BIAS, Translation, family};
use crate::checkpoint::forms::Form;
use crate::checkpoint::layers::Sliding;

const GRANITE: Defaults = &[("attention_multiplier", 1.0)];
const MOE: Defaults = &[("num_local_experts", 8.0), ("num_experts_per_tok", 2.0)];
const HYBRID: Defaults = &[
    ("mamba_n_heads", 128.0),
    ("mamba_n_groups", 1.0),
    ("mamba_d_state", 256.0),
    ("mamba_d_conv", 4.0),
    ("mamba_expand", 2.0),
];

const MULTIPLIERS: &[(&str, &str)] = &[
    ("attention_multiplier", "attention.scale"),
    ("embedding_multiplier", "embedding_scale"),
    ("logits_scaling", "logit_scale"),
    ("residual_multiplier", "residual_scale"),
];
const MAMBA: &[(&str, &str)] = &[
    ("mamba_d_conv", "ssm.conv_kernel"),
    ("mamba_d_state", "ssm.state_size"),
    ("mamba_n_groups", "ssm.group_count"),
    ("mamba_n_heads", "ssm.time_step_rank"),
];

fn granite(t: &mut Translation<'_>) -> Result<(), Fault> {
    t.numbers(MULTIPLIERS)?;
    t.config.pass(&["shared_intermediate_size"]);
    plain(t, Sliding::Never)
}

fn hybrid(t: &mut Translation<'_>) -> Result<(), Fault> {
    let recurrent = t.layer_types(&["linear_attention", "mamba"], vec![true; t.layers()])?;
    t.without_attention_in(&recurrent);
    t.sizes(MAMBA)?;
    let inner = t.config.required_integer("mamba_expand")?.saturating_mul(t.size("embedding_length"));
    t.set("ssm.inner_size", inner);
    t.layout.forms.push(Form::Mamba { groups: t.size("ssm.group_count") as usize });
    t.config.allow("mamba_d_head", "auto");
    t.config.allow("mamba_d_head", inner.checked_div(t.size("ssm.time_step_rank")));
    for unlimited in [json!([0.0, "Infinity"]), json!([0.0, {"__float__": "Infinity"}])] {
        t.config.allow("time_step_limit", unlimited);
    }
    t.config.allow("normalization_function", "rmsnorm");
    t.config.pass(&["mamba_chunk_size", "time_step_max", "time_step_min"]);

    t.set("attention.rope_pattern", t.config.peek("position_embedding_type") == "rope");
    ["nope", "rope"].into_iter().for_each(|kind| t.config.allow("position_embedding_type", kind));
    granite(t)
}

pub(super) const FAMILIES: &[Family] = &[
    Family { biases: &[ATTENTION_BIAS, MLP_BIAS], ..family("granite", "granite", &[GRANITE, LLAMA], granite) },
    family("granitemoe", "granitemoe", &[MOE, GRANITE, LLAMA], granite),
    Family {
        aliases: &[("layers_block_type", "layer_types")],
        biases: &[ATTENTION_BIAS, ("mamba_conv_bias", "ssm_conv1d"), ("mamba_proj_bias", "ssm_in")],
        ..family("granitemoehybrid", "granitehybrid", &[HYBRID, MOE, GRANITE, LLAMA], hybrid)
    },
    family("granitemoeshared", "granitemoe", &[MOE, GRANITE, LLAMA], granite),
];
