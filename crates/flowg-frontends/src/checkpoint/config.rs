//! `config.json`, as GGUF metadata.

use std::collections::BTreeSet;

use flowg_ir::MetadataValue;
use serde_json::Value;

use super::families::{self, Family};
use super::forms::{Form, Implied};
use super::json::Object;
use super::quantized::Scheme;
use super::wrappers::{self, TOWERS, WRAPPERS};
use crate::error::{Fault, refuse};
use crate::gguf::Container;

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
    "add_cross_attention", "attention_bias", "bias", "is_encoder_decoder", "mlp_bias", "rope_interleaved",
    "rope_traditional", "scale_attn_by_inverse_layer_idx", "tie_encoder_decoder", "use_bidirectional_attention",
    "use_mrope",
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
#[derive(Default)]
pub(super) struct Layout {
    /// Whether the output matrix is the embedding, if that is stated.
    pub(super) is_tied: Option<bool>,
    /// Settings that deny biases, each with the start of those tensors' names.
    pub(super) without_biases: Vec<(&'static str, &'static str)>,
    pub(super) quantization: Option<Scheme>,
    pub(super) implied: Vec<Implied>,
    /// The modules that take no part, by their names in the checkpoint.
    pub(super) left_out: Vec<String>,
    pub(super) forms: Vec<Form>,
}

/// A language model's settings on their way to the metadata. Keys of that are given without the architecture's prefix.
pub(super) struct Translation<'a> {
    /// The settings that are left.
    pub(super) config: Object<'a>,
    /// Those of the vision tower beside it, if it has one.
    pub(super) vision: Option<Value>,
    pub(super) layout: Layout,
    pub(super) container: &'a mut Container,
    architecture: &'static str,
}

impl Translation<'_> {
    pub(super) fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub(super) fn set(&mut self, key: &str, value: impl Into<MetadataValue>) {
        self.container.metadata.set(self.key(key), value);
    }

    pub(super) fn set_some(&mut self, key: &str, value: Option<impl Into<MetadataValue>>) {
        value.into_iter().for_each(|value| self.set(key, value));
    }

    pub(super) fn int(&self, key: &str) -> Option<i64> {
        self.container.metadata.int(&self.key(key))
    }

    pub(super) fn float(&self, key: &str) -> Option<f64> {
        self.container.metadata.float(&self.key(key))
    }

    /// A size to compute with. If it is missing or out of range, building the model refuses it.
    pub(super) fn size(&self, key: &str) -> i64 {
        self.int(key).unwrap_or(0).clamp(0, i32::MAX.into())
    }

    /// Takes whole numbers, each by its name and its key.
    pub(super) fn sizes(&mut self, table: &[(&str, &str)]) -> Result<(), Fault> {
        table.iter().try_for_each(|(name, key)| self.config.integer(name).map(|size| self.set_some(key, size)))
    }

    pub(super) fn numbers(&mut self, table: &[(&str, &str)]) -> Result<(), Fault> {
        table.iter().try_for_each(|(name, key)| self.config.number(name).map(|number| self.set_some(key, number)))
    }

    pub(super) fn flag(&mut self, name: &str, key: &str, usual: bool) -> Result<(), Fault> {
        self.config.flag(name).map(|flag| self.set(key, flag.unwrap_or(usual)))
    }

    /// Takes `auto_map` if it names the code with which the family was published, and which `transformers` has since.
    pub(super) fn allow_own_code(&mut self, class: &str) {
        let named = self.config.peek("auto_map")["AutoModelForCausalLM"].as_str();
        if named.is_some_and(|named| named.rsplit("--").next() == Some(class)) {
            self.config.take("auto_map");
        }
    }
}

fn family(config: &mut Object<'_>) -> Result<&'static Family, Fault> {
    let kind = config.text("model_type")?.ok_or_else(|| config.missing("model_type"))?;
    let Some(family) = families::all().find(|family| family.model_type == kind) else {
        let own = families::all().map(|family| family.model_type).filter(|kind| !kind.ends_with("_text"));
        let known = Vec::from_iter(BTreeSet::from_iter(own.chain(WRAPPERS.iter().map(|&(kind, _)| kind)))).join(", ");
        refuse!(Unsupported, "a checkpoint of type {kind:?} is not supported, only {known}; try a GGUF file of it");
    };
    Ok(family)
}

/// Gives every setting today's name, and the omitted ones their defaults.
fn complete(config: &mut Object<'_>, family: &Family) {
    for (old, new) in ALIASES.iter().chain(family.aliases) {
        let value = config.peek(old).clone();
        if !value.is_null() {
            config.default_to(new, value);
            config.allow(old, config.peek(new).clone());
        }
    }
    family.defaults.iter().copied().flatten().for_each(|&(key, value)| config.default_to(key, value));
}

/// Takes the settings that have the one value which is implemented, and refuses the rest.
fn finish(mut config: Object<'_>) -> Result<(), Fault> {
    OFF.iter().for_each(|key| config.allow(key, false));
    ["is_causal", "scale_attn_weights"].into_iter().for_each(|key| config.allow(key, true));
    config.allow("decoder_sparse_step", 1);
    config.pass(HARMLESS);
    let is_harmless =
        |key: &String| ["dropout", "_pdrop", "_token_id", "_token_index"].iter().any(|word| key.contains(word));
    config.keys().into_iter().filter(is_harmless).for_each(|key| _ = config.take(&key));
    config.finish()
}

fn language_model(mut config: Object<'_>, vision: Option<Value>, container: &mut Container) -> Result<Layout, Fault> {
    let family = family(&mut config)?;
    complete(&mut config, family);
    container.metadata.set("general.architecture", family.architecture);
    let mut t = Translation { config, vision, layout: Layout::default(), container, architecture: family.architecture };
    t.sizes(SIZES)?;
    t.numbers(EPSILONS)?;
    (family.translate)(&mut t)?;

    let Translation { mut config, mut layout, .. } = t;
    layout.is_tied = config.flag("tie_word_embeddings")?;
    for &(key, tensors) in family.biases {
        if config.flag(key)? == Some(false) {
            layout.without_biases.push((key, tensors));
        }
    }
    for key in ["activation_function", "hidden_act", "hidden_activation"] {
        family.activations.iter().for_each(|&name| config.allow(key, name));
    }
    finish(config).map(|()| layout)
}

pub(super) fn translate(mut config: Object<'_>, container: &mut Container) -> Result<Layout, Fault> {
    let quantization = Scheme::read(&mut config)?;
    let layout = match wrappers::unwrap(&mut config)? {
        None => language_model(config, None, container)?,
        Some((text, vision)) => {
            let mut layout = language_model(text, Some(vision), container)?;
            layout.left_out.extend(TOWERS.iter().map(|&tower| tower.into()));
            finish(config).map(|()| layout)?
        }
    };
    Ok(Layout { quantization, ..layout })
}
