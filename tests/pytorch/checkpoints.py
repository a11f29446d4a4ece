"""Tiny random checkpoints of each family. Their settings are spelled as the family's publishers spell them."""

import copy
import json
from pathlib import Path

import torch
import transformers

VOCABULARY = 200
# An epsilon this large shows in the logits of any norm that takes the wrong one.
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256, "rms_norm_eps": 0.02}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
WIDER = {"hidden_size": 96, "intermediate_size": 80, "num_hidden_layers": 5, "num_attention_heads": 6}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 16}
YARN = STRETCH | {"rope_type": "yarn"}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 48}


def text(model_type, *settings, **more):
    """Ellipsis leaves a setting out."""
    merged = {key: value for part in (SIZES, *settings, more) for key, value in part.items()}
    return {"model_type": model_type} | {key: value for key, value in merged.items() if value is not ...}


def wrapped(model_type, text_config, vision_config, **more):
    return {"model_type": model_type, "text_config": text_config, "vision_config": vision_config} | more


VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VIT = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
DEEP_VIT = QWEN_VIT | {"deepstack_visual_indexes": [0], "num_position_embeddings": 4}

OLDER = {
    "gpt2": {"model_type": "gpt2", "vocab_size": VOCABULARY, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_inner": 80},
    "llama-biases": text("llama", attention_bias=True, mlp_bias=True),
    "llama-3": text(
        "llama", rope_scaling=STRETCH | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    ),
    "llama-linear": text("llama", rope_parameters={"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}),
    "mistral": text("mistral", sliding_window=9),
    "ministral": text("ministral", layer_types=[SLIDING, FULL, SLIDING], sliding_window=9, head_dim=16),
    "mixtral": text("mixtral", num_local_experts=4),
    "qwen2-tied": text("qwen2", tie_word_embeddings=True, rope_scaling=YARN),
    "qwen2-mscale": text("qwen2", rope_parameters=YARN | {"truncate": False, "mscale": 2, "mscale_all_dim": 1}),
    "qwen2-sliding": text("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "qwen2_moe": text("qwen2_moe", SHARED, mlp_only_layers=[1]),
    "qwen2_moe-sliding": text("qwen2_moe", SHARED, use_sliding_window=True, sliding_window=9, qkv_bias=False),
    "qwen3": text("qwen3", head_dim=32),
    "qwen3_moe": text("qwen3_moe", EXPERTS, use_sliding_window=True, sliding_window=9),
    "qwen3_moe-sparse": text("qwen3_moe", EXPERTS, norm_topk_prob=True, decoder_sparse_step=2),
    "smollm3": text("smollm3", WIDER, max_window_layers=28),
    "smollm3-sliding": text("smollm3", no_rope_layers=[0, 1, 1], use_sliding_window=True, sliding_window=7),
    "olmo2": text("olmo2"),
    "olmo3": text("olmo3", WIDER, sliding_window=9, rope_theta=5e5, rope_scaling=YARN | {"attention_factor": 1.2}),
}

MINISTRAL_ROPE = YARN | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1e3}
PIXTRAL = VIT | {"model_type": "pixtral", "head_dim": 8, "image_size": 28, "patch_size": 14}
MISTRAL = {
    "ministral3": text("ministral3", head_dim=16),
    "mistral3": wrapped("mistral3", text("ministral3", head_dim=32, rope_parameters=MINISTRAL_ROPE), PIXTRAL),
    "mistral3-small": wrapped(
        "mistral3", text("mistral", WIDER, sliding_window=None), PIXTRAL, tie_word_embeddings=False
    ),
}

LONG = {"type": "longrope", "short_factor": [1.0, 1.1, 1.3, 1.5, 2.0, 2.2], "long_factor": [1.0, 2, 3, 5, 8, 13]}
PHI4 = {"partial_rotary_factor": 0.75, "rope_scaling": LONG, "full_attn_mod": 1, "lm_head_bias": False}
PHI = {
    "phi3": text("phi3", sliding_window=9, auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}),
    "phi3-long": text("phi3", PHI4, original_max_position_embeddings=16, tie_word_embeddings=True),
    "phi3-short": text("phi3", PHI4, WIDER, original_max_position_embeddings=128),
}

GEMMA_SIZES = {"head_dim": 32, "sliding_window": 9, "hidden_activation": "gelu_pytorch_tanh"}
GEMMA3 = GEMMA_SIZES | {"query_pre_attn_scalar": 24, "cache_implementation": "hybrid", "sliding_window_pattern": 2}
GEMMA4 = GEMMA_SIZES | {"head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
SMALL_GEMMA4 = {"num_hidden_layers": 6, "layer_types": [SLIDING, SLIDING, FULL] * 2, "num_kv_shared_layers": 3}
SMALL_GEMMA4 |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCABULARY}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
K_EQ_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_ROPES = {
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 300.0, "factor": 2.0},
    SLIDING: {"rope_type": "default", "rope_theta": 50.0},
}
SIGLIP = VIT | {"model_type": "siglip_vision_model", "image_size": 28, "patch_size": 14}
GEMMA = {
    "gemma2": text("gemma2", GEMMA_SIZES, query_pre_attn_scalar=2, attn_logit_softcapping=3.0, sliding_window_size=9),
    "gemma2-uncapped": text("gemma2", GEMMA_SIZES, WIDER, attn_logit_softcapping=None, final_logit_softcapping=None),
    "gemma3_text": text(
        "gemma3_text", GEMMA3, rope_local_base_freq=50.0, rope_theta=900.0, final_logit_softcapping=4.0
    ),
    "gemma3": wrapped(
        "gemma3",
        text("gemma3_text", GEMMA_SIZES, num_hidden_layers=7, rope_scaling={"rope_type": "linear", "factor": 8.0}),
        SIGLIP,
        mm_tokens_per_image=4,
    ),
    "gemma4_text": text("gemma4_text", GEMMA4, SMALL_GEMMA4, use_double_wide_mlp=True, final_logit_softcapping=5.0),
    "gemma4-experts": wrapped(
        "gemma4",
        text("gemma4_text", GEMMA4, GEMMA4_EXPERTS, K_EQ_V, use_bidirectional_attention="vision"),
        VIT | {"head_dim": 8, "num_key_value_heads": 2, "position_embedding_size": 8},
        audio_config=None,
    ),
    "gemma4-ropes": text("gemma4_text", GEMMA4, WIDER, K_EQ_V, rope_parameters=GEMMA4_ROPES, attention_bias=True),
    "gemma4_unified": wrapped(
        "gemma4_unified", text("gemma4_unified_text", GEMMA4, K_EQ_V, hidden_size_per_layer_input=...), None
    ),
}

MROPE = {"mrope_section": [2, 3, 3]}
INTERLEAVED = {"mrope_section": [4, 2, 2], "mrope_interleaved": True, "rope_type": "default"}
DELTA = {"linear_key_head_dim": 16, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 6}
DELTA |= {"head_dim": 32, "full_attention_interval": 2}
QWEN35 = {"attn_output_gate": True, "mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32", "mlp_only_layers": []}
QWEN35 |= {"rope_parameters": INTERLEAVED | {"rope_theta": 300.0, "partial_rotary_factor": 0.5}}
QWEN = {
    "qwen2_vl": text(
        "qwen2_vl", rope_scaling=MROPE | {"type": "mrope"}, vision_config={"depth": 1, "embed_dim": 16, "num_heads": 2}
    ),
    "qwen2_5_vl": wrapped(
        "qwen2_5_vl",
        text("qwen2_5_vl_text", rope_scaling=MROPE | {"rope_type": "default"}, tie_word_embeddings=True),
        QWEN_VIT,
        hidden_size=64,
    ),
    "qwen3_vl": wrapped("qwen3_vl", text("qwen3_vl_text", head_dim=16, rope_scaling=INTERLEAVED), DEEP_VIT),
    "qwen3_vl_moe": wrapped(
        "qwen3_vl_moe",
        text("qwen3_vl_moe_text", EXPERTS, moe_intermediate_size=24, tie_word_embeddings=False),
        DEEP_VIT,
    ),
    "qwen3_5": wrapped("qwen3_5", text("qwen3_5_text", DELTA, QWEN35), DEEP_VIT, tie_word_embeddings=True),
    "qwen3_5_text": text("qwen3_5_text", DELTA, WIDER, linear_conv_kernel_dim=3, layer_types=[FULL, *[LINEAR] * 4]),
    "qwen3_5_moe": wrapped(
        "qwen3_5_moe", text("qwen3_5_moe_text", DELTA, QWEN35, SHARED, intermediate_size=...), DEEP_VIT
    ),
    "qwen3_next": text("qwen3_next", DELTA, SHARED, mlp_only_layers=[0], use_sliding_window=False),
    "qwen3_next-unnormed": text("qwen3_next", DELTA, SHARED, WIDER, norm_topk_prob=False, partial_rotary_factor=0.5),
}

OSS = {"head_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 9}
OSS_ROPE = {"rope_scaling": YARN | {"truncate": False}, "initial_context_length": 16, "experts_per_token": 2}
GPT_OSS = {
    "gpt_oss": text("gpt_oss", OSS, intermediate_size=64),
    "gpt_oss-limited": text("gpt_oss", OSS, OSS_ROPE, WIDER, swiglu_limit=1.0, layer_types=[FULL, *[SLIDING] * 4]),
}

MULTIPLIERS = {"attention_multiplier": 0.2, "embedding_multiplier": 3, "logits_scaling": 2, "residual_multiplier": 0.6}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16, "shared_intermediate_size": 48}
MAMBA |= {"layer_types": ["mamba", "attention", "mamba"], "normalization_function": "rmsnorm"}
GRANITE = {
    "granite": text("granite", MULTIPLIERS, attention_bias=True, mlp_bias=True),
    "granitemoe": text("granitemoe", WIDER, MULTIPLIERS, num_local_experts=5, tie_word_embeddings=True),
    "granitemoeshared": text("granitemoeshared", shared_intermediate_size=32),
    "granitemoehybrid": text("granitemoehybrid", MULTIPLIERS, MAMBA, position_embedding_type="nope"),
    "granitemoehybrid-dense": text(
        "granitemoehybrid",
        MULTIPLIERS | MAMBA | {"mamba_n_groups": 2, "mamba_d_conv": 3, "mamba_proj_bias": True},
        num_local_experts=0,
        num_experts_per_tok=0,
        position_embedding_type="rope",
    ),
}

LIQUID = {"rms_norm_eps": ..., "norm_eps": 0.02}
BLOCKS = {"block_dim": 64, "block_ff_dim": 100, "block_multiple_of": 16, "block_use_swiglu": True, "num_heads": 4}
LFM2_EXPERTS = EXPERTS | {"layer_types": ["conv", FULL, "conv"], "num_dense_layers": 1}
LFM2 = {
    "lfm2": text("lfm2", LIQUID, BLOCKS, intermediate_size=..., full_attn_idxs=[1], tie_embedding=False),
    "lfm2-biases": text(
        "lfm2", LIQUID, WIDER, block_auto_adjust_ff_dim=False, conv_bias=True, conv_L_cache=4, full_attn_idxs=[0, 4]
    ),
    "lfm2_moe": text("lfm2_moe", LIQUID, LFM2_EXPERTS, routed_scaling_factor=1.5),
    "lfm2_moe-plain": text("lfm2_moe", LIQUID, LFM2_EXPERTS, use_expert_bias=False, norm_topk_prob=False),
}

ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "first_k_dense_replace": 1}
GROUPS = {"n_group": 4, "topk_group": 2}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 24, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 24}
LATENT |= ROUTED | {"num_key_value_heads": 4}
V2 = {"aux_loss_alpha": 0.001, "moe_layer_freq": 1, "scoring_func": "softmax", "seq_aux": True}
V3 = {"ep_size": 1, "num_nextn_predict_layers": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
DEEPSEEK = {
    "deepseek_v2-lite": text(
        "deepseek_v2",
        LATENT,
        V2,
        GROUPS,
        q_lora_rank=None,
        rope_scaling=YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    ),
    "deepseek_v2": text(
        "deepseek_v2", LATENT, GROUPS, topk_method="group_limited_greedy", routed_scaling_factor=4.0, rope_scaling=YARN
    ),
    "deepseek_v3": text("deepseek_v3", LATENT, V3, GROUPS, rope_scaling=YARN | {"mscale": 2.0, "mscale_all_dim": 1.0}),
    "deepseek_v3-halves": text(
        "deepseek_v3", LATENT, GROUPS, rope_interleave=False, norm_topk_prob=False, attention_bias=True
    ),
    "deepseek_v3-dense": text("deepseek_v3", LATENT, first_k_dense_replace=...),
    "glm4_moe": text("glm4_moe", ROUTED, head_dim=32, attention_bias=True, num_nextn_predict_layers=1),
    "glm4_moe-normed": text("glm4_moe", ROUTED, GROUPS, WIDER, use_qk_norm=True, routed_scaling_factor=2.5),
    "glm4_moe_lite": text("glm4_moe_lite", LATENT, topk_method="noaux_tc", partial_rotary_factor=1.0),
    "glm4_moe_lite-dense": text(
        "glm4_moe_lite", LATENT, first_k_dense_replace=..., mlp_layer_types=["dense", "dense", "sparse"]
    ),
}

CONFIGS = OLDER | MISTRAL | PHI | GEMMA | QWEN | GPT_OSS | GRANITE | LFM2 | DEEPSEEK
# What starts as a constant in `transformers`, and is no norm.
FACTORS = ("layer_scalar", "router.scale", "per_expert_scale", ".D")


def random_model(config, seed):
    """Every weight, bias, sink and router differs from its neighbours."""
    torch.manual_seed(seed)
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    kind = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    model = kind.from_config(settings, attn_implementation="eager").float().eval()
    for name, weights in model.state_dict().items():
        if "norm" in name or name.endswith(FACTORS):
            weights.add_(torch.randn_like(weights), alpha=0.2)
        elif weights.is_floating_point():
            weights.normal_(0, 1.0 if name.endswith(("sinks", "A_log", "dt_bias")) else 0.15)
    return model


def publish(folder: Path, config):
    """Replaces the settings that `transformers` saved, which are complete and have today's names."""
    (folder / "config.json").write_text(json.dumps(config))
