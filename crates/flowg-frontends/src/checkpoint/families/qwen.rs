//! Qwen 2 to 3: dense, with experts, and as the language models of Qwen-VL.

use super::llama::{LLAMA, WINDOW, plain};
use super::{Defaults, Family, Fault, Translation, family};
use crate::checkpoint::forms::Form;
use crate::checkpoint::json::Object;
use crate::checkpoint::layers::Sliding;

const QWEN: Defaults = &[
    ("intermediate_size", 22016.0),
    ("num_key_value_heads", 32.0),
    ("max_position_embeddings", 32768.0),
    ("max_window_layers", 28.0),
];
const HEAD: Defaults = &[("head_dim", 128.0)];
const QWEN2_MOE: Defaults = &[
    ("hidden_size", 2048.0),
    ("intermediate_size", 5632.0),
    ("num_hidden_layers", 24.0),
    ("num_attention_heads", 16.0),
    ("num_key_value_heads", 16.0),
    ("moe_intermediate_size", 1408.0),
    ("num_local_experts", 60.0),
    ("num_experts_per_tok", 4.0),
];
const QWEN3_MOE: Defaults = &[
    ("hidden_size", 2048.0),
    ("intermediate_size", 6144.0),
    ("num_hidden_layers", 24.0),
    ("num_key_value_heads", 4.0),
    ("moe_intermediate_size", 768.0),
    ("num_local_experts", 128.0),
    ("num_experts_per_tok", 8.0),
];
const QWEN2_VL: Defaults = &[
    ("hidden_size", 8192.0),
    ("intermediate_size", 29568.0),
    ("num_hidden_layers", 80.0),
    ("num_attention_heads", 64.0),
    ("num_key_value_heads", 8.0),
    ("max_window_layers", 80.0),
    ("rms_norm_eps", 1e-5),
    ("rope_theta", 1e6),
];
const QWEN3_VL: Defaults = &[("max_position_embeddings", 128_000.0), ("rope_theta", 5e5)];

/// Which layers have experts. Their shares add up to one as `norm_topk_prob` or else its default says, or without a
/// default always.
pub(super) fn experts(t: &mut Translation<'_>, normalizes: Option<bool>) -> Result<(), Fault> {
    match normalizes {
        Some(usual) => t.flag("norm_topk_prob", "expert_weights_norm", usual)?,
        None => t.config.allow("norm_topk_prob", true),
    }
    t.config.pass(&["shared_expert_intermediate_size"]);
    let (between, listed) = (t.all_but_every("decoder_sparse_step", 1)?, t.listed_layers("mlp_only_layers")?);
    for (key, dense) in [("decoder_sparse_step", between), ("mlp_only_layers", listed.unwrap_or_default())] {
        t.implies(key, "ffn_up", |layer| dense.get(layer).copied().filter(|&is_dense| is_dense));
    }
    Ok(())
}

/// How many pairs of the rope follow time, rows and columns.
pub(super) fn axes(t: &mut Translation<'_>, rope: &mut Object<'_>, usual: [i64; 3]) -> Result<(), Fault> {
    let mut sections = rope.integers("mrope_section")?.unwrap_or(usual.into());
    if sections.len() != 3 {
        return Err(rope.wrong("mrope_section", "a list of three sizes"));
    }
    // A fourth section takes the pairs that are left.
    sections.push(sections.iter().fold(t.rotated() / 2, |left, &size| left.saturating_sub(size)).max(0));
    t.set("rope.dimension_sections", sections);
    Ok(())
}

fn qwen2(t: &mut Translation<'_>) -> Result<(), Fault> {
    t.config.allow("attention_bias", true);
    plain(t, Sliding::ListedOnRequest)
}

fn qwen2_moe(t: &mut Translation<'_>) -> Result<(), Fault> {
    let end = t.config.integer("max_window_layers")?.unwrap_or(0);
    if t.config.flag("use_sliding_window")? != Some(true) {
        t.config.pass(&["sliding_window"]);
    }
    t.window_in((0..t.layers() as i64).map(|layer| layer % 2 == 0 && layer < end).collect())?;
    experts(t, Some(false))?;
    t.usual_rope()
}

fn qwen3_moe(t: &mut Translation<'_>) -> Result<(), Fault> {
    experts(t, Some(false))?;
    plain(t, Sliding::AllOnRequest)
}

fn qwen2_vl(t: &mut Translation<'_>) -> Result<(), Fault> {
    t.sliding_window(Sliding::ListedOnRequest)?;
    let mut rope = t.rope_parameters()?;
    ["rope_type", "type"].into_iter().for_each(|key| rope.allow(key, "mrope"));
    axes(t, &mut rope, [16, 24, 24])?;
    t.rope(rope)
}

fn qwen3_vl(t: &mut Translation<'_>) -> Result<(), Fault> {
    let depths = |vision: &serde_json::Value| vision["deepstack_visual_indexes"].as_array().map_or(3, Vec::len);
    t.set_some("n_deepstack_layers", t.vision.as_ref().map(|vision| depths(vision).min(t.layers()) as i64));
    t.sliding_window(Sliding::Never)?;
    let mut rope = t.rope_parameters()?;
    rope.allow("mrope_interleaved", true);
    axes(t, &mut rope, [24, 20, 20])?;
    t.rope(rope)
}

fn qwen3_vl_moe(t: &mut Translation<'_>) -> Result<(), Fault> {
    experts(t, None)?;
    t.layout.forms.push(Form::ExpertsEitherWay { hidden: t.size("expert_feed_forward_length") as usize });
    qwen3_vl(t)
}

pub(super) const FAMILIES: &[Family] = &[
    Family { biases: &[], ..family("qwen2", "qwen2", &[QWEN, WINDOW, LLAMA], qwen2) },
    Family { biases: &[], ..family("qwen2_5_vl_text", "qwen2vl", &[QWEN2_VL, QWEN, WINDOW, LLAMA], qwen2_vl) },
    Family {
        biases: &[("qkv_bias", "attn_")],
        ..family("qwen2_moe", "qwen2moe", &[QWEN2_MOE, QWEN, WINDOW, LLAMA], qwen2_moe)
    },
    Family { biases: &[], ..family("qwen2_vl_text", "qwen2vl", &[QWEN2_VL, QWEN, WINDOW, LLAMA], qwen2_vl) },
    family("qwen3", "qwen3", &[HEAD, QWEN, WINDOW, LLAMA], |t| plain(t, Sliding::ListedOnRequest)),
    family("qwen3_moe", "qwen3moe", &[QWEN3_MOE, QWEN, WINDOW, LLAMA], qwen3_moe),
    family("qwen3_vl_moe_text", "qwen3vlmoe", &[QWEN3_VL, QWEN2_MOE, LLAMA], qwen3_vl_moe),
    family("qwen3_vl_text", "qwen3vl", &[QWEN3_VL, HEAD, QWEN, LLAMA], qwen3_vl),
];
