//! `config.json`, as GGUF metadata.

use flowg_ir::MetadataValue;
use serde_json::Value;

use super::families::{FAMILIES, Family, Sliding};
use super::json::Object;
use super::quantized::Scheme;
use super::rope;
use crate::error::{Fault, refuse};
use crate::gguf::Container;

/// As many layers as a GGUF file may have tensors.
const MAX_LAYERS: i64 = 1 << 16;

/// Older names of settings, and today's.
const ALIASES: &[(&str, &str)] = &[
    ("n_embd", "hidden_size"),
    ("n_head", "num_attention_heads"),
    ("n_inner", "intermediate_size"),
    ("n_layer", "num_hidden_layers"),
    ("n_positions", "max_position_embeddings"),
    ("num_experts", "num_local_experts"),
];

/// Each size, and its key in GGUF.
const SIZES: &[(&str, &str)] = &[
    ("num_hidden_layers", "block_count"),
    ("max_position_embeddings", "context_length"),
    ("hidden_size", "embedding_length"),
    ("intermediate_size", "feed_forward_length"),
    ("num_attention_heads", "attention.head_count"),
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("num_local_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
];

const EPSILONS: &[(&str, &str)] =
    &[("layer_norm_epsilon", "attention.layer_norm_epsilon"), ("rms_norm_eps", "attention.layer_norm_rms_epsilon")];

/// Features that are implemented only as being off.
#[rustfmt::skip]
const OFF: &[&str] = &[
    "add_cross_attention", "bias", "is_encoder_decoder", "rope_interleaved", "rope_traditional",
    "scale_attn_by_inverse_layer_idx", "tie_encoder_decoder", "use_bidirectional_attention", "use_mrope",
];

/// Settings of training, of other heads, of how `transformers` runs the model, and those that the tensors repeat.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "architectures", "attn_implementation", "chunk_size_feed_forward", "classifier_*", "dtype",
    "experts_implementation", "finetuning_task", "gradient_checkpointing", "id2label", "init_*", "initializer_*",
    "is_decoder", "is_llama_config", "label2id", "max_seq_len", "max_seq_length", "max_sequence_length",
    "model_max_length", "n_ctx", "n_special", "neftune_*", "num_labels", "output_*", "pad_token",
    "predict_special_tokens", "pretraining_tp", "problem_type", "reorder_and_upcast_attn", "return_dict",
    "router_aux_loss_coef", "router_jitter_noise", "seq_length", "summary_*", "task_specific_params", "tf_legacy_loss",
    "tokenizer_*", "torch_dtype", "torchscript", "transformers.js_config", "unpadded_vocab_size", "use_bfloat16",
    "use_cache", "use_flash_attention*", "use_flash_attn*", "vocab_size",
];

/// What the tensors must agree with.
pub(super) struct Layout {
    /// Whether the output matrix is the embedding, if that is stated.
    pub(super) is_tied: Option<bool>,
    /// Settings that deny biases, each with the start of those tensors' names.
    pub(super) without_biases: Vec<(&'static str, &'static str)>,
    pub(super) quantization: Option<Scheme>,
}

/// The metadata under an architecture's prefix.
pub(super) struct Settings<'a> {
    architecture: &'static str,
    pub(super) container: &'a mut Container,
}

impl Settings<'_> {
    pub(super) fn set(&mut self, key: &str, value: impl Into<MetadataValue>) {
        self.container.metadata.set(format!("{}.{key}", self.architecture), value);
    }

    pub(super) fn set_some(&mut self, key: &str, value: Option<impl Into<MetadataValue>>) {
        value.into_iter().for_each(|value| self.set(key, value));
    }

    pub(super) fn int(&self, key: &str) -> Option<i64> {
        self.container.metadata.int(&format!("{}.{key}", self.architecture))
    }
}

fn family(config: &mut Object<'_>) -> Result<&'static Family, Fault> {
    let kind = config.text("model_type")?.ok_or_else(|| config.missing("model_type"))?;
    let Some(family) = FAMILIES.iter().find(|family| family.model_type == kind) else {
        let known = FAMILIES.iter().map(|family| family.model_type).collect::<Vec<_>>().join(", ");
        refuse!(Unsupported, "a checkpoint of type {kind:?} is not supported, only {known}; try a GGUF file of it");
    };
    Ok(family)
}

/// Gives every setting today's name, and the omitted ones their defaults.
fn complete(config: &mut Object<'_>, family: &Family) {
    for (old, new) in ALIASES {
        let value = config.peek(old).clone();
        if !value.is_null() {
            config.default_to(new, value);
            config.allow(old, config.peek(new).clone());
        }
    }
    family.defaults.iter().copied().flatten().for_each(|&(key, value)| config.default_to(key, value));
}

/// A setting that `transformers` does not apply in this family is left, unless it says what happens anyway.
fn sliding_window(config: &mut Object<'_>, sliding: Sliding, settings: &mut Settings<'_>) -> Result<(), Fault> {
    let layers = settings.int("block_count").unwrap_or(0).clamp(0, MAX_LAYERS);
    let is_on_request = matches!(sliding, Sliding::AllOnRequest | Sliding::ListedOnRequest);
    let is_declined = config.peek("use_sliding_window") == false;
    let window = match sliding {
        Sliding::Never if !is_declined && config.peek("sliding_window").as_i64() < settings.int("context_length") => {
            None
        }
        Sliding::Never => config.integer("sliding_window").map(|_| None)?,
        _ if is_on_request && config.peek("use_sliding_window") != true => {
            config.integer("sliding_window").map(|_| None)?
        }
        _ => config.integer("sliding_window")?,
    };
    config.allow("use_sliding_window", window.is_some());
    if window.is_none() && sliding != Sliding::Never {
        config.take("use_sliding_window");
    }

    let first = config.integer("max_window_layers")?.filter(|_| sliding == Sliding::ListedOnRequest).unwrap_or(0);
    let mut slides: Vec<_> = (0..layers).map(|layer| window.is_some() && layer >= first).collect();
    let is_sliding = |kind: &Value| match kind.as_str()? {
        "sliding_attention" => Some(window.is_some()),
        "full_attention" => Some(false),
        _ => None,
    };
    let listed = config.peek("layer_types").as_array().and_then(|kinds| kinds.iter().map(is_sliding).collect());
    let follows_list = matches!(sliding, Sliding::Listed | Sliding::ListedOnRequest);
    if let Some(listed) = listed.filter(|listed: &Vec<_>| *listed == slides || follows_list) {
        if listed.len() != slides.len() {
            refuse!(Malformed, "\"layer_types\" has {} entries for {layers} layers", listed.len());
        }
        slides = listed;
        config.take("layer_types");
    }
    if window.is_some() {
        settings.set_some("attention.sliding_window", window);
        settings.set("attention.sliding_window_pattern", slides.into_iter().map(i64::from).collect::<Vec<_>>());
    }
    Ok(())
}

/// Takes the settings that have the one value which is implemented.
fn allow_the_usual(config: &mut Object<'_>, family: &Family) {
    let activations: &[&str] = if family.architecture == "gpt2" {
        &["gelu_new", "gelu_pytorch_tanh", "gelu_fast"]
    } else {
        &["silu", "swish"]
    };
    for key in ["hidden_act", "activation_function"] {
        activations.iter().for_each(|&name| config.allow(key, name));
    }
    OFF.iter().for_each(|key| config.allow(key, false));
    ["is_causal", "scale_attn_weights"].into_iter().for_each(|key| config.allow(key, true));
    config.allow("decoder_sparse_step", 1);
    config.allow("attention_bias", family.model_type == "qwen2");
    config.allow("mlp_bias", false);
    config.pass(HARMLESS);
    let is_harmless =
        |key: &String| ["dropout", "_pdrop", "_token_id", "_token_index"].iter().any(|word| key.contains(word));
    config.keys().into_iter().filter(is_harmless).for_each(|key| _ = config.take(&key));
}

pub(super) fn translate(mut config: Object<'_>, container: &mut Container) -> Result<Layout, Fault> {
    let family = family(&mut config)?;
    complete(&mut config, family);
    container.metadata.set("general.architecture", family.architecture);
    let mut settings = Settings { architecture: family.architecture, container };
    for (name, key) in SIZES {
        settings.set_some(key, config.integer(name)?);
    }
    for (name, key) in EPSILONS {
        settings.set_some(key, config.number(name)?);
    }
    sliding_window(&mut config, family.sliding, &mut settings)?;
    if family.architecture == "gpt2" {
        let usual = settings.int("embedding_length").unwrap_or(0).saturating_mul(4);
        settings.set("feed_forward_length", settings.int("feed_forward_length").unwrap_or(usual));
        config.default_to("tie_word_embeddings", true);
    } else {
        rope::translate(&mut config, &mut settings)?;
    }
    if family.model_type == "qwen3_moe" {
        settings.set("expert_weights_norm", config.flag("norm_topk_prob")?.unwrap_or(false));
    }

    let quantization = Scheme::read(&mut config)?;
    let mut layout = Layout { is_tied: config.flag("tie_word_embeddings")?, without_biases: Vec::new(), quantization };
    for &(key, tensors) in family.biases {
        if config.flag(key)? == Some(false) {
            layout.without_biases.push((key, tensors));
        }
    }
    allow_the_usual(&mut config, family);
    config.finish().map(|()| layout)
}
