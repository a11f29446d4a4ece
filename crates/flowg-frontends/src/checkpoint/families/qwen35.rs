//! Qwen3-Next and Qwen3.5.

use super::llama::LLAMA;
use super::qwen::{axes, experts};
use super::{Defaults, Family, Fault, Translation, family};
use crate::checkpoint::forms::Form;

const QWEN35: Defaults = &[
    ("intermediate_size", 12288.0),
    ("num_attention_heads", 16.0),
    ("num_key_value_heads", 4.0),
    ("head_dim", 256.0),
    ("max_position_embeddings", 32768.0),
    ("partial_rotary_factor", 0.25),
    ("linear_conv_kernel_dim", 4.0),
    ("linear_key_head_dim", 128.0),
    ("linear_value_head_dim", 128.0),
    ("linear_num_key_heads", 16.0),
    ("linear_num_value_heads", 32.0),
];
const MOE: Defaults = &[
    ("hidden_size", 2048.0),
    ("num_hidden_layers", 40.0),
    ("num_key_value_heads", 2.0),
    ("moe_intermediate_size", 512.0),
    ("num_local_experts", 256.0),
    ("num_experts_per_tok", 8.0),
];
const NEXT: Defaults = &[
    ("intermediate_size", 5632.0),
    ("num_hidden_layers", 48.0),
    ("num_local_experts", 512.0),
    ("num_experts_per_tok", 10.0),
];

const DELTA_NET: &[(&str, &str)] = &[
    ("linear_conv_kernel_dim", "ssm.conv_kernel"),
    ("linear_key_head_dim", "ssm.state_size"),
    ("linear_num_key_heads", "ssm.group_count"),
    ("linear_num_value_heads", "ssm.time_step_rank"),
];

fn hybrid(t: &mut Translation<'_>, sections: Option<[i64; 3]>) -> Result<(), Fault> {
    t.sizes(DELTA_NET)?;
    let value_width = t.config.required_integer("linear_value_head_dim")?;
    t.set("ssm.inner_size", value_width.saturating_mul(t.size("ssm.time_step_rank")));
    let usual = t.all_but_every("full_attention_interval", 4)?;
    let recurrent = t.layer_types(&["linear_attention"], usual)?;
    t.set_flags("attention.recurrent_layers", &recurrent);
    t.layout.forms.push(Form::NormsFromZero);

    t.config.allow("attn_output_gate", true);
    t.config.allow("use_sliding_window", false);
    ["silu", "swish"].into_iter().for_each(|name| t.config.allow("output_gate_type", name));
    // The layers that predict further tokens take no part, and a model that was saved as text alone may keep its tower.
    t.config.pass(&["mamba_ssm_dtype", "mtp_*"]);
    t.layout.left_out.extend(["mtp", "visual"].map(String::from));

    let mut rope = t.rope_parameters()?;
    t.partial_rope(&mut rope)?;
    if let Some(usual) = sections {
        rope.allow("mrope_interleaved", true);
        axes(t, &mut rope, usual)?;
    }
    t.rope(rope)
}

fn qwen35(t: &mut Translation<'_>) -> Result<(), Fault> {
    hybrid(t, Some([11, 11, 10]))
}

pub(super) const FAMILIES: &[Family] = &[
    family("qwen3_5_moe_text", "qwen35moe", &[MOE, QWEN35, LLAMA], |t| experts(t, None).and_then(|()| qwen35(t))),
    family("qwen3_5_text", "qwen35", &[QWEN35, LLAMA], qwen35),
    family("qwen3_next", "qwen3next", &[NEXT, MOE, QWEN35, LLAMA], |t| {
        experts(t, Some(true)).and_then(|()| hybrid(t, None))
    }),
];
