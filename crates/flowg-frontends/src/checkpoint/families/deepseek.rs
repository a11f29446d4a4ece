//! DeepSeek V2 and V3, and GLM: GLM-4.5 has the experts of V3, and GLM-4.7-Flash its attention too.

use super::llama::LLAMA;
use super::{ATTENTION_BIAS, Defaults, Family, Fault, MLP_BIAS, Translation, family};
use crate::checkpoint::forms::Form;
use crate::checkpoint::rope::growth;

const V2: Defaults = &[("num_local_experts", 64.0), ("n_shared_experts", 2.0), ("moe_intermediate_size", 1407.0)];
const LATENT: Defaults = &[
    ("kv_lora_rank", 512.0),
    ("q_lora_rank", 1536.0),
    ("qk_nope_head_dim", 128.0),
    ("qk_rope_head_dim", 64.0),
    ("v_head_dim", 128.0),
];
const V3: Defaults = &[
    ("hidden_size", 7168.0),
    ("intermediate_size", 18432.0),
    ("moe_intermediate_size", 2048.0),
    ("num_hidden_layers", 61.0),
    ("num_attention_heads", 128.0),
    ("num_local_experts", 256.0),
    ("num_experts_per_tok", 8.0),
    ("n_shared_experts", 1.0),
    ("n_group", 8.0),
    ("topk_group", 4.0),
    ("routed_scaling_factor", 2.5),
    ("first_k_dense_replace", 3.0),
    ("max_position_embeddings", 4096.0),
];
const GLM: Defaults = &[
    ("intermediate_size", 10944.0),
    ("moe_intermediate_size", 1408.0),
    ("num_hidden_layers", 46.0),
    ("num_attention_heads", 96.0),
    ("num_key_value_heads", 8.0),
    ("num_local_experts", 128.0),
    ("num_experts_per_tok", 8.0),
    ("n_shared_experts", 1.0),
    ("first_k_dense_replace", 1.0),
    ("max_position_embeddings", 131_072.0),
    ("partial_rotary_factor", 0.5),
    ("rms_norm_eps", 1e-5),
];
const GLM_LITE: Defaults = &[
    ("hidden_size", 2048.0),
    ("intermediate_size", 10240.0),
    ("moe_intermediate_size", 1536.0),
    ("num_hidden_layers", 47.0),
    ("num_attention_heads", 20.0),
    ("num_local_experts", 64.0),
    ("num_experts_per_tok", 4.0),
    ("n_shared_experts", 1.0),
    ("routed_scaling_factor", 1.8),
    ("q_lora_rank", 768.0),
    ("qk_nope_head_dim", 192.0),
    ("v_head_dim", 256.0),
    ("max_position_embeddings", 202_752.0),
    ("rms_norm_eps", 1e-5),
];

const RANKS: &[(&str, &str)] = &[
    ("kv_lora_rank", "attention.kv_lora_rank"),
    ("q_lora_rank", "attention.q_lora_rank"),
    ("qk_rope_head_dim", "rope.dimension_count"),
    ("v_head_dim", "attention.value_length"),
];
const GROUPS: &[(&str, &str)] = &[("n_group", "expert_group_count"), ("topk_group", "expert_group_used_count")];
/// GGUF's numbers for the functions of a router.
const SOFTMAX: i64 = 1;
const SIGMOID: i64 = 2;

fn latent_attention(t: &mut Translation<'_>) -> Result<(), Fault> {
    t.sizes(RANKS)?;
    let still = t.config.required_integer("qk_nope_head_dim")?;
    let (heads, width) = (t.size("attention.head_count"), still.saturating_add(t.rotated()));
    t.set("attention.key_length", width);
    t.config.allow("qk_head_dim", width);
    t.layout.forms.push(Form::LatentHeads { heads: heads as usize, key_width: still as usize });
    t.flag("rope_interleave", "rope.interleaved", true)?;

    let rope = t.rope_parameters()?;
    let rate = rope.peek("mscale_all_dim").as_f64().unwrap_or(0.0);
    t.rope(rope)?;
    let growth = growth(t.float("rope.scaling.factor").unwrap_or(1.0), rate);
    t.set("attention.scale", growth * growth / (width as f64).sqrt());
    Ok(())
}

fn experts(t: &mut Translation<'_>, gating: i64, dense: i64) -> Result<(), Fault> {
    t.set("expert_gating_func", gating);
    t.config.allow("scoring_func", if gating == SIGMOID { "sigmoid" } else { "softmax" });
    t.sizes(&[("n_shared_experts", "expert_shared_count")])?;
    t.numbers(&[("routed_scaling_factor", "expert_weights_scale")])?;
    t.config.allow("moe_layer_freq", 1);
    t.config.pass(&["aux_loss_alpha", "ep_size", "seq_aux"]);
    t.dense_at_first(dense);
    Ok(())
}

fn v2(t: &mut Translation<'_>) -> Result<(), Fault> {
    t.allow_own_code("modeling_deepseek.DeepseekV2ForCausalLM");
    if t.config.peek("topk_method") == "group_limited_greedy" {
        t.sizes(GROUPS)?;
    }
    ["greedy", "group_limited_greedy"].into_iter().for_each(|method| t.config.allow("topk_method", method));
    t.config.pass(&["n_group", "topk_group"]);
    t.config.allow("norm_topk_prob", false);
    let dense = t.config.integer("first_k_dense_replace")?.unwrap_or(0);
    experts(t, SOFTMAX, dense)?;
    latent_attention(t)
}

/// The layers that predict further tokens follow the last one, and take no part.
fn experts_of_v3(t: &mut Translation<'_>, dense: i64) -> Result<(), Fault> {
    let ahead = t.config.integer("num_nextn_predict_layers")?.max(t.config.integer("num_mtp_layers")?).unwrap_or(1);
    let (first, ahead) = (t.layers(), ahead.clamp(0, u8::MAX.into()) as usize);
    t.layout.left_out.extend((first..first + ahead).map(|layer| format!("layers.{layer}")));
    t.sizes(GROUPS)?;
    t.flag("norm_topk_prob", "expert_weights_norm", true)?;
    t.config.allow("topk_method", "noaux_tc");
    experts(t, SIGMOID, dense)
}

fn v3(t: &mut Translation<'_>) -> Result<(), Fault> {
    t.allow_own_code("modeling_deepseek.DeepseekV3ForCausalLM");
    let dense = t.config.required_integer("first_k_dense_replace")?;
    experts_of_v3(t, dense)?;
    latent_attention(t)
}

fn glm(t: &mut Translation<'_>) -> Result<(), Fault> {
    let (dense, has_norms) = (t.config.required_integer("first_k_dense_replace")?, t.config.flag("use_qk_norm")?);
    experts_of_v3(t, dense)?;
    t.implies("use_qk_norm", "attn_q_norm", |_| has_norms);
    let mut rope = t.rope_parameters()?;
    t.partial_rope(&mut rope)?;
    t.rope(rope)
}

fn glm_lite(t: &mut Translation<'_>) -> Result<(), Fault> {
    let kinds = t.config.peek("mlp_layer_types").as_array();
    let dense = kinds.map_or(1, |kinds| kinds.iter().take_while(|kind| *kind == "dense").count());
    let kind = |layer| if layer < dense { "dense" } else { "sparse" };
    t.config.allow("mlp_layer_types", (0..t.layers()).map(kind).collect::<Vec<_>>());
    t.config.allow("first_k_dense_replace", dense);
    experts_of_v3(t, dense as i64)?;
    latent_attention(t)
}

const fn routed(family: Family) -> Family {
    Family { aliases: &[("n_routed_experts", "num_local_experts")], biases: &[ATTENTION_BIAS, MLP_BIAS], ..family }
}

pub(super) const FAMILIES: &[Family] = &[
    routed(family("deepseek_v2", "deepseek2", &[V2, LATENT, LLAMA], v2)),
    routed(family("deepseek_v3", "deepseek2", &[V3, LATENT, LLAMA], v3)),
    routed(family("glm4_moe", "glm4moe", &[GLM, LLAMA], glm)),
    routed(family("glm4_moe_lite", "deepseek2", &[GLM_LITE, LATENT, LLAMA], glm_lite)),
];
