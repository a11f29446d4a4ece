//! LFM2, dense or with experts.

use super::llama::LLAMA;
use super::{Defaults, Family, Fault, Translation, family};

const LFM2: Defaults = &[
    ("hidden_size", 2560.0),
    ("intermediate_size", 12288.0),
    ("num_key_value_heads", 8.0),
    ("max_position_embeddings", 128_000.0),
    ("rms_norm_eps", 1e-5),
    ("rope_theta", 1e6),
    ("conv_L_cache", 3.0),
];
const DENSE: Defaults = &[("block_ffn_dim_multiplier", 1.0), ("block_multiple_of", 256.0)];
const MOE: Defaults = &[
    ("hidden_size", 2048.0),
    ("intermediate_size", 7168.0),
    ("moe_intermediate_size", 1792.0),
    ("num_dense_layers", 2.0),
    ("num_local_experts", 32.0),
    ("num_experts_per_tok", 4.0),
];

fn shared(t: &mut Translation<'_>) -> Result<(), Fault> {
    let attends = t.listed_layers("full_attn_idxs")?.unwrap_or_else(|| vec![true; t.layers()]);
    let convolves = t.layer_types(&["conv"], attends.iter().map(|attends| !attends).collect())?;
    t.without_attention_in(&convolves);
    t.sizes(&[("conv_L_cache", "shortconv.l_cache")])?;
    t.usual_rope()?;

    // Its makers' files repeat several settings under names that `transformers` does not read.
    let width = t.size("embedding_length");
    ["block_dim", "conv_dim", "conv_dim_out"].into_iter().for_each(|key| t.config.allow(key, width));
    t.config.allow("num_heads", t.size("attention.head_count"));
    t.config.allow("block_norm_eps", t.float("attention.layer_norm_rms_epsilon"));
    t.config.allow("theta", t.float("rope.freq_base"));
    ["block_use_swiglu", "use_pos_enc"].into_iter().for_each(|key| t.config.allow(key, true));
    t.config.pass(&["block_mlp_init_scale", "block_out_init_scale", "block_use_xavier_init", "conv_use_xavier_init"]);
    Ok(())
}

/// The perceptron's size may be stated as if it had no gate.
fn dense(t: &mut Translation<'_>) -> Result<(), Fault> {
    let mut hidden = t.config.integer("block_ff_dim")?.unwrap_or(t.size("feed_forward_length")) as f64;
    let (factor, unit) =
        (t.config.number("block_ffn_dim_multiplier")?, t.config.required_integer("block_multiple_of")?);
    if t.config.flag("block_auto_adjust_ff_dim")? != Some(false) {
        hidden = (2.0 * hidden / 3.0).floor();
        hidden = factor.map_or(hidden, |factor| ((factor * hidden).floor() / unit as f64).ceil() * unit as f64);
    }
    t.set("feed_forward_length", hidden as i64);
    shared(t)
}

fn with_experts(t: &mut Translation<'_>) -> Result<(), Fault> {
    t.flag("norm_topk_prob", "expert_weights_norm", true)?;
    t.numbers(&[("routed_scaling_factor", "expert_weights_scale")])?;
    let dense = t.config.required_integer("num_dense_layers")?;
    t.dense_at_first(dense);
    shared(t)
}

const fn lfm2(family: Family) -> Family {
    const ALIASES: &[(&str, &str)] = &[("norm_eps", "rms_norm_eps"), ("tie_embedding", "tie_word_embeddings")];
    Family { aliases: ALIASES, biases: &[("conv_bias", "shortconv"), ("use_expert_bias", "exp_probs_b")], ..family }
}

pub(super) const FAMILIES: &[Family] = &[
    lfm2(family("lfm2", "lfm2", &[DENSE, LFM2, LLAMA], dense)),
    lfm2(family("lfm2_moe", "lfm2moe", &[MOE, LFM2, LLAMA], with_experts)),
];
