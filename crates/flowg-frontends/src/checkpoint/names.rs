//! The names that GGUF has for a checkpoint's tensors. Those of a layer are given without its prefix.

use flowg_ir::keys;

/// Modules, which have a weight and may have a bias.
const MODULES: &[(&str, &str)] = &[
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    // Experts
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.router", "ffn_gate_inp"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.experts.w1", "ffn_gate_exps"),
    ("mlp.experts.w3", "ffn_up_exps"),
    ("mlp.experts.w2", "ffn_down_exps"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    // DeepSeek
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    ("self_attn.kv_b_proj", "attn_kv_b"),
    // Gemma
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("router.proj", "ffn_gate_inp"),
    ("experts.gate_proj", "ffn_gate_exps"),
    ("experts.up_proj", "ffn_up_exps"),
    ("experts.gate_up_proj", "ffn_gate_up_exps"),
    ("experts.down_proj", "ffn_down_exps"),
    ("embed_tokens_per_layer", "per_layer_token_embd"),
    ("per_layer_model_projection", "per_layer_model_proj"),
    ("per_layer_projection_norm", "per_layer_proj_norm"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    // GPT-2
    ("wte", "token_embd"),
    ("wpe", "position_embd"),
    ("ln_f", "output_norm"),
    ("ln_1", "attn_norm"),
    ("attn.c_attn", "attn_qkv"),
    ("attn.c_proj", "attn_output"),
    ("ln_2", "ffn_norm"),
    ("mlp.c_fc", "ffn_up"),
    ("mlp.c_proj", "ffn_down"),
    // Granite
    ("mlp.router.layer", "ffn_gate_inp"),
    ("mlp.input_linear", "ffn_gate_up_exps"),
    ("mlp.output_linear", "ffn_down_exps"),
    ("shared_mlp.input_linear", "ffn_gate_up_shexp"),
    ("shared_mlp.output_linear", "ffn_down_shexp"),
    ("mamba.in_proj", "ssm_in"),
    ("mamba.conv1d", "ssm_conv1d"),
    ("mamba.norm", "ssm_norm"),
    ("mamba.out_proj", "ssm_out"),
    // LFM2
    ("embedding_norm", "output_norm"),
    ("operator_norm", "attn_norm"),
    ("self_attn.q_layernorm", "attn_q_norm"),
    ("self_attn.k_layernorm", "attn_k_norm"),
    ("self_attn.out_proj", "attn_output"),
    ("conv.in_proj", "shortconv.in_proj"),
    ("conv.conv", "shortconv.conv"),
    ("conv.out_proj", "shortconv.out_proj"),
    ("ffn_norm", "ffn_norm"),
    ("mlp.w1", "ffn_gate"),
    ("mlp.w3", "ffn_up"),
    ("mlp.w2", "ffn_down"),
    // Phi-3
    ("self_attn.qkv_proj", "attn_qkv"),
    ("mlp.gate_up_proj", "ffn_up"),
    // Qwen3-Next and Qwen3.5
    ("linear_attn.in_proj_qkvz", "ssm_in"),
    ("linear_attn.in_proj_ba", "ssm_ba"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
];

/// Parameters of no such module.
const PARAMETERS: &[(&str, &str)] = &[
    ("experts.down_proj", "ffn_down_exps.weight"),
    ("experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    ("layer_scalar", "layer_output_scale.weight"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("mamba.A_log", "ssm_a"),
    ("mamba.D", "ssm_d"),
    ("mamba.dt_bias", "ssm_dt.bias"),
    ("mlp.expert_bias", "exp_probs_b.bias"),
    ("mlp.experts.down_proj", "ffn_down_exps.weight"),
    ("mlp.experts.down_proj_bias", "ffn_down_exps.bias"),
    ("mlp.experts.gate_proj", "ffn_gate_exps.weight"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    ("mlp.experts.gate_up_proj_bias", "ffn_gate_up_exps.bias"),
    ("mlp.experts.up_proj", "ffn_up_exps.weight"),
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("self_attn.sinks", "attn_sinks.weight"),
];

/// Words that some families have for those above.
const SYNONYMS: &[(&str, &str)] =
    &[("block_sparse_moe", "mlp"), ("feed_forward", "mlp"), ("shared_experts", "shared_expert")];

/// What the classes of `transformers` put around a model.
const PREFIXES: &[&str] = &["language_model.", "model.", "transformer."];

/// Masks and tables that older checkpoints store, and that follow from the configuration.
const DERIVED: &[&str] = &[".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"];

fn bare(mut name: &str) -> &str {
    while let Some(rest) = PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)) {
        name = rest;
    }
    name
}

fn look_up(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|(known, _)| *known == name).map(|&(_, own)| own)
}

/// Whether a tensor is derived, or lies in one of the modules that are `left_out`.
pub(super) fn takes_no_part(name: &str, left_out: &[String]) -> bool {
    DERIVED.iter().any(|suffix| name.ends_with(suffix)) || keys::is_named(bare(name), left_out)
}

/// A tensor's name in GGUF, and the number of its expert if it belongs to one.
pub(super) fn translate(name: &str) -> Option<(String, Option<usize>)> {
    let words = bare(name).split('.').map(|word| look_up(SYNONYMS, word).unwrap_or(word));
    let (numbers, words): (Vec<_>, Vec<_>) = words.partition(|word| word.parse::<usize>().is_ok());
    let (layer, path) = match (numbers.first(), &words[..]) {
        (Some(number), ["layers" | "h", rest @ ..]) => (format!("blk.{number}."), rest.join(".")),
        (None, _) => (String::new(), words.join(".")),
        _ => return None,
    };
    let own = match (look_up(PARAMETERS, &path), path.rsplit_once('.')) {
        (Some(own), _) => own.into(),
        (None, Some((module, kind @ ("weight" | "bias")))) => format!("{}.{kind}", look_up(MODULES, module)?),
        _ => return None,
    };
    Some((layer + &own, numbers.get(1).and_then(|number| number.parse().ok())))
}
