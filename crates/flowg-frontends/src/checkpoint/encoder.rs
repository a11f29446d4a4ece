//! A checkpoint of BERT, RoBERTa, XLM-RoBERTa, ModernBERT or Nomic's BERT.

use std::path::Path;

use flowg_ir::Module;
use serde_json::Value;

use super::json::Object;
use super::named::{self, bounded, size};
use super::sentence::Sentence;
use super::{CONFIG, defer, empty_container, generation, tokenizer};
use crate::encoder::{self, Family, Network, Pooling, Step};
use crate::error::{Fault, InFile, Result, refuse, require};
use crate::gguf::Options;
use crate::layers::{Activation, MAX_LAYERS};

const FAMILIES: &[(&str, Family)] = &[
    ("bert", Family::Bert),
    ("camembert", Family::Bert),
    ("modernbert", Family::ModernBert),
    ("nomic_bert", Family::Nomic),
    ("roberta", Family::Bert),
    ("xlm-roberta", Family::Bert),
];

/// Each module's name in GGUF, and its names in checkpoints. Those of a layer lose its prefix.
#[rustfmt::skip]
const NAMES: &[(&str, &[&str])] = &[
    ("token_embd", &["embeddings.word_embeddings", "embeddings.tok_embeddings"]),
    ("token_types", &["embeddings.token_type_embeddings"]),
    ("position_embd", &["embeddings.position_embeddings"]),
    ("token_embd_norm", &["embeddings.LayerNorm", "embeddings.norm", "emb_ln"]),
    ("attn_norm", &["attn_norm"]),
    ("attn_q", &["attention.self.query", "self_attn.q_proj"]),
    ("attn_k", &["attention.self.key", "self_attn.k_proj"]),
    ("attn_v", &["attention.self.value", "self_attn.v_proj"]),
    ("attn_qkv", &["attn.Wqkv"]),
    ("attn_output", &["attention.output.dense", "attn.Wo", "attn.out_proj", "self_attn.o_proj"]),
    ("attn_output_norm", &["attention.output.LayerNorm", "norm1", "post_attention_layernorm"]),
    ("ffn_norm", &["mlp_norm"]),
    ("ffn_gate", &["mlp.fc12", "mlp.gate_proj"]),
    ("ffn_up", &["intermediate.dense", "mlp.Wi", "mlp.fc11", "mlp.up_proj"]),
    ("ffn_down", &["output.dense", "mlp.Wo", "mlp.fc2", "mlp.down_proj"]),
    ("layer_output_norm", &["output.LayerNorm", "norm2", "post_mlp_layernorm"]),
    ("output_norm", &["final_norm"]),
    ("cls", &["pooler.dense", "classifier.dense", "head.dense"]),
    ("cls.norm", &["head.norm"]),
    ("cls.output", &["classifier", "classifier.out_proj"]),
];

/// The heads of pretraining, and tables that follow from the configuration.
const UNUSED: &[&str] = &["cls", "decoder", "embeddings.position_ids", "embeddings.token_type_ids", "lm_head"];

/// Names that Nomic's own code has for settings, and those of `transformers`.
const NOMIC_ALIASES: &[(&str, &str)] = &[
    ("layer_norm_epsilon", "layer_norm_eps"),
    ("max_trained_positions", "max_position_embeddings"),
    ("n_embd", "hidden_size"),
    ("n_head", "num_attention_heads"),
    ("n_inner", "intermediate_size"),
    ("n_layer", "num_hidden_layers"),
    ("rotary_emb_base", "rope_theta"),
];

/// Features that are implemented only as being off.
#[rustfmt::skip]
const OFF: &[&str] = &[
    "add_cross_attention", "causal", "is_causal", "is_decoder", "is_encoder_decoder", "parallel_block",
    "parallel_block_tied_norm", "prenorm", "rotary_emb_interleaved", "scale_attn_by_inverse_layer_idx",
    "tie_encoder_decoder", "use_rms_norm",
];

/// Settings of training, of other heads, of how the model is run elsewhere, and those that the tensors repeat.
#[rustfmt::skip]
const HARMLESS: &[&str] = &[
    "auto_map", "classifier_*", "decoder_bias", "dense_seq_output", "deterministic_flash_attn", "directionality",
    "finetuning_task", "fused_*", "initializer_*", "n_positions", "num_labels", "output_past", "pad_vocab_size_multiple",
    "pooler_*", "problem_type", "reference_compile", "reorder_and_upcast_attn", "repad_logits_with_grad",
    "sbert_ce_default_activation_function", "sentence_transformers", "sparse_*", "summary_*", "task_specific_params",
    "tf_legacy_loss", "tie_word_embeddings", "tokenizer_class", "torchscript", "transformers.js_config",
    "type_vocab_size", "use_bfloat16", "use_flash_attn", "use_xentropy", "vocab_size",
];

/// Settings that give biases, each with the ends of those modules' names.
const BIASES: &[(&str, &[&str])] = &[
    ("attention_bias", &["attn_qkv", "attn_output"]),
    ("classifier_bias", &["cls"]),
    ("mlp_bias", &["ffn_up", "ffn_down"]),
    ("mlp_fc1_bias", &["ffn_up", "ffn_gate"]),
    ("mlp_fc2_bias", &["ffn_down"]),
    ("norm_bias", &["norm"]),
    ("qkv_proj_bias", &["attn_qkv"]),
];

fn family(config: &Object<'_>) -> Option<Family> {
    FAMILIES.iter().find(|(name, _)| config.peek("model_type") == name).map(|&(_, family)| family)
}

pub(super) fn is_encoder(config: &Object<'_>) -> bool {
    family(config).is_some()
}

pub(super) struct Settings {
    network: Network,
    /// How the head of a `...ForSequenceClassification` pools, and the activation within it.
    classifier: Option<(Pooling, Activation)>,
    /// Whether rope reaches past the trained positions unchanged.
    extrapolates: bool,
    denied_biases: Vec<(&'static str, &'static [&'static str])>,
}

/// The base of a rope, and whether it is dynamic, which changes nothing within the trained positions.
fn rope(mut parameters: Object<'_>, older: Option<f64>, usual: f64) -> Result<(f64, bool), Fault> {
    let base = parameters.number("rope_theta")?.or(older).unwrap_or(usual);
    require!((1.0..).contains(&base), "the base of its rope is {base}, expected 1 or more");
    let is_dynamic = parameters.peek("rope_type") == "dynamic";
    parameters.allow("rope_type", if is_dynamic { "dynamic" } else { "default" });
    parameters.pass(if is_dynamic { &["factor"] } else { &[] });
    parameters.finish().map(|()| (base, is_dynamic))
}

/// Reads what only ModernBERT has.
fn sliding(config: &mut Object<'_>, network: &mut Network) -> Result<bool, Fault> {
    const KINDS: [&str; 2] = ["full_attention", "sliding_attention"];
    let period = size(config, "global_attn_every_n_layers", 3)?;
    network.reach = size(config, "local_attention", 128)? / 2;
    network.slides = match config.list("layer_types")? {
        None => (0..network.layers).map(|layer| !layer.is_multiple_of(period)).collect(),
        Some(kinds)
            if kinds.len() == network.layers && kinds.iter().all(|kind| KINDS.iter().any(|own| kind == own)) =>
        {
            kinds.iter().map(|kind| kind == KINDS[1]).collect()
        }
        Some(_) => return Err(config.wrong("layer_types", "a list with full or sliding attention for each layer")),
    };
    let mut ropes = config.object("rope_parameters")?;
    let (global, is_dynamic) = rope(ropes.object(KINDS[0])?, config.number("global_rope_theta")?, 160_000.0)?;
    let (local, is_also_dynamic) = rope(ropes.object(KINDS[1])?, config.number("local_rope_theta")?, 10_000.0)?;
    network.rope_bases = [global, local];
    // These two are left over in its first checkpoints, and have no effect.
    config.pass(&["layer_norm_eps", "position_embedding_type"]);
    ropes.finish().map(|()| is_dynamic || is_also_dynamic)
}

fn classifier(config: &mut Object<'_>, family: Family) -> Result<Option<(Pooling, Activation)>, Fault> {
    if !config.peek("architectures")[0].as_str().is_some_and(|name| name.ends_with("ForSequenceClassification")) {
        return Ok(None);
    } else if family != Family::ModernBert {
        return Ok(Some((Pooling::First, |x| x.tanh())));
    }
    let pooling = match config.text("classifier_pooling")?.as_deref() {
        None | Some("cls") => Pooling::First,
        Some("mean") => Pooling::Mean,
        Some(_) => return Err(config.wrong("classifier_pooling", "\"cls\" or \"mean\"")),
    };
    Ok(Some((pooling, named::activation(config, "classifier_activation", "gelu")?)))
}

pub(super) fn settings(mut config: Object<'_>) -> Result<Settings, Fault> {
    let (family, config) = (family(&config).expect("it is an encoder"), &mut config);
    for (old, new) in NOMIC_ALIASES.iter().filter(|_| family == Family::Nomic) {
        if !config.peek(old).is_null() {
            config.default_to(new, config.peek(old).clone());
            config.allow(old, config.peek(new).clone());
        }
    }
    let (layers, hidden, positions, epsilon, activation) = match family {
        Family::Bert => (12, 3072, 512, ("layer_norm_eps", 1e-12), ("hidden_act", "gelu")),
        Family::ModernBert => (22, 1152, 8192, ("norm_eps", 1e-5), ("hidden_activation", "gelu")),
        Family::Nomic => (12, 3072, 2048, ("layer_norm_eps", 1e-12), ("hidden_act", "silu")),
    };
    let (width, heads) = (size(config, "hidden_size", 768)?, size(config, "num_attention_heads", 12)?);
    let mut network = Network {
        family,
        layers: bounded(config, "num_hidden_layers", layers, MAX_LAYERS)?,
        width,
        heads,
        head_width: size(config, "head_dim", (width / heads).max(1))?,
        hidden: size(config, "intermediate_size", hidden)?,
        positions: size(config, "max_position_embeddings", positions)?,
        epsilon: config.number(epsilon.0)?.unwrap_or(epsilon.1),
        activation: named::activation(config, activation.0, activation.1)?,
        padding: None,
        has_types: true,
        rope_bases: [0.0; 2],
        slides: Vec::new(),
        reach: 0,
        experts: None,
    };
    let extrapolates = match family {
        Family::Bert => {
            if config.peek("model_type") != "bert" {
                let padding = usize::try_from(config.integer("pad_token_id")?.unwrap_or(1)).ok();
                let padding = padding.filter(|padding| padding + 1 < network.positions);
                network.padding = Some(padding.ok_or_else(|| config.wrong("pad_token_id", "among the positions"))?);
            }
            config.allow("position_embedding_type", "absolute");
            false
        }
        Family::ModernBert => !sliding(config, &mut network)?,
        Family::Nomic => {
            let (base, is_dynamic) = rope(config.object("rope_parameters")?, config.number("rope_theta")?, 1000.0)?;
            network.rope_bases = [base; 2];
            config.allow("activation_function", "swiglu");
            config.allow("rotary_emb_fraction", 1);
            config.allow("scale_attn_weights", true);
            config.number("rotary_scaling_factor")?.is_none() && !is_dynamic
        }
    };
    let mut denied_biases = Vec::new();
    for &(key, modules) in BIASES {
        denied_biases.extend((config.flag(key)? == Some(false)).then_some((key, modules)));
    }
    let classifier = classifier(config, family)?;
    OFF.iter().for_each(|key| config.allow(key, false));
    [named::NOTES, HARMLESS].into_iter().for_each(|keys| config.pass(keys));
    let is_harmless = |key: &String| ["dropout", "_pdrop", "_token_id"].iter().any(|word| key.contains(word));
    config.keys().into_iter().filter(is_harmless).for_each(|key| _ = config.take(&key));
    config.split_off(&["*"]).finish().map(|()| Settings { network, classifier, extrapolates, denied_biases })
}

/// A tensor's name in GGUF, or `None` if it takes no part. One that is not known keeps its name, to be refused by it.
fn rename(name: &str, has_classifier: bool) -> Option<String> {
    let own = ["bert.", "model.", "nomic_bert.", "roberta."].iter().find_map(|prefix| name.strip_prefix(prefix));
    let own = own.unwrap_or(name);
    if flowg_ir::keys::is_named(own, UNUSED) || own.ends_with(".inv_freq") {
        return None;
    }
    let layer = ["encoder.layer.", "encoder.layers.", "layers."].iter().find_map(|prefix| own.strip_prefix(prefix));
    let (layer, rest) = match layer.and_then(|rest| rest.split_once('.')) {
        Some((number, rest)) => (format!("blk.{number}."), rest),
        None => (String::new(), own),
    };
    let (module, kind) = rest.rsplit_once('.').unwrap_or_default();
    let kind = match kind {
        "gamma" => "weight",
        "beta" => "bias",
        other => other,
    };
    match NAMES.iter().find(|(_, names)| names.contains(&module)) {
        Some(("cls" | "cls.norm", _)) if !has_classifier => None,
        Some((known, _)) if has_classifier || *known != "cls.output" => Some(format!("{layer}{known}.{kind}")),
        _ => Some(name.into()),
    }
}

fn check_biases(settings: &Settings, tensors: &encoder::Tensors) -> Result<(), Fault> {
    let with_bias: Vec<_> = tensors.keys().filter_map(|name| name.strip_suffix(".bias")).collect();
    for (key, modules) in &settings.denied_biases {
        if with_bias.iter().any(|name| modules.iter().any(|module| name.ends_with(module))) {
            refuse!(
                Malformed,
                "config.json says that {key:?} is false, but the weights have such biases; --ignore-key {key} uses them"
            );
        }
    }
    Ok(())
}

/// Whether the tokenizer of `transformers` hands the model the types of tokens.
fn gives_types(settings: &Object<'_>) -> bool {
    match (settings.peek("model_input_names"), settings.peek("tokenizer_class").as_str()) {
        (Value::Array(names), _) => names.contains(&"token_type_ids".into()),
        (_, class) => class.is_none_or(|class| class.starts_with("Bert") || class.starts_with("Electra")),
    }
}

pub(super) fn load(folder: &Path, mut config: Object<'_>, options: &Options) -> Result<Module> {
    let (ignored, mut container) = (&options.ignored_keys, empty_container());
    let metadata = &mut container.metadata;
    metadata.set("general.architecture", config.peek("model_type").as_str().unwrap_or_default());
    defer(tokenizer::read(folder, &config, Vec::new(), ignored, metadata), "tokenizer.ggml.refusal", metadata)?;
    let mut sentence = Sentence::read(folder, &config, ignored)?;
    generation::split_off(&mut config);
    let mut settings = settings(config).map_err(|fault| fault.in_file(&folder.join(CONFIG)))?;
    settings.network.has_types = gives_types(&Object::read_optional(&folder.join("tokenizer_config.json"), ignored)?);

    let (network, classifier) = (&settings.network, settings.classifier.filter(|_| sentence.poolings.is_empty()));
    container.tensors = named::read(folder, &|name| match rename(name, classifier.is_some()) {
        // A pooling of its own takes the place of the classifier.
        Some(name) if classifier.is_none() && settings.classifier.is_some() && name.starts_with("classifier.") => None,
        name => name,
    })?;
    if let Some((pooling, activation)) = classifier {
        let mut steps = vec![Step::dense("cls", network.width, activation)];
        let norm = Step::LayerNorm { name: "cls.norm".into(), epsilon: network.epsilon };
        steps.extend((network.family == Family::ModernBert).then_some(norm));
        steps.push(Step::dense("cls.output", encoder::rows(&container.tensors, "cls.output.weight"), |x| x));
        sentence.classify(pooling, steps);
    }
    let build = || {
        check_biases(&settings, &container.tensors)?;
        encoder::apply_options(&mut container, options)?;
        let (head, own) = sentence.head(Pooling::Mean, network.longest(), settings.extrapolates);
        container.tensors.extend(own);
        network.build(container.tensors, &head, container.metadata)
    };
    build().map_err(|fault| fault.in_file(folder))
}
