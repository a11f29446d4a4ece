//! `config.json`, as GGUF metadata.

use std::f64::consts::TAU;

use flowg_ir::{Constant, MetadataValue, Tensor};
use serde_json::{Value, json};

use crate::error::{Fault, refuse};
use crate::gguf::Container;

/// Each `model_type`, and its architecture.
const FAMILIES: &[(&str, &str)] = &[
    ("gpt2", "gpt2"),
    ("llama", "llama"),
    ("mistral", "llama"),
    ("mixtral", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3_moe", "qwen3moe"),
];

/// A key of GGUF, and the names that a configuration may have for it.
const SETTINGS: &[(&str, &[&str])] = &[
    ("block_count", &["num_hidden_layers", "n_layer"]),
    ("context_length", &["max_position_embeddings", "n_positions"]),
    ("embedding_length", &["hidden_size", "n_embd"]),
    ("feed_forward_length", &["intermediate_size", "n_inner"]),
    ("attention.head_count", &["num_attention_heads", "n_head"]),
    ("attention.head_count_kv", &["num_key_value_heads"]),
    ("attention.key_length", &["head_dim"]),
    ("attention.layer_norm_epsilon", &["layer_norm_epsilon"]),
    ("attention.layer_norm_rms_epsilon", &["rms_norm_eps"]),
    ("expert_count", &["num_local_experts", "num_experts"]),
    ("expert_used_count", &["num_experts_per_tok"]),
    ("expert_feed_forward_length", &["moe_intermediate_size"]),
];

/// The widest head, as for GGUF.
const MAX_HEAD_WIDTH: f64 = 65_536.0;

/// Refuses a setting that has none of the values that are implemented.
fn expect(object: &Value, key: &str, known: &[Value]) -> Result<(), Fault> {
    match &object[key] {
        value
            if value.is_null()
                || known
                    .iter()
                    .any(|known| known == value || known.as_f64().is_some_and(|n| value.as_f64() == Some(n))) =>
        {
            Ok(())
        }
        value => refuse!(Unsupported, "{key:?} is {:.80}, which is not supported", value.to_string()),
    }
}

fn number(object: &Value, key: &str) -> Result<Option<f64>, Fault> {
    match &object[key] {
        Value::Null => Ok(None),
        value => value.as_f64().map(Some).ok_or_else(|| Fault::Malformed(format!("{key:?} is not a number"))),
    }
}

fn required(object: &Value, key: &str) -> Result<f64, Fault> {
    number(object, key)?.ok_or_else(|| Fault::Malformed(format!("{key:?} is missing")))
}

struct Settings<'a> {
    architecture: &'static str,
    container: &'a mut Container,
}

impl Settings<'_> {
    fn set(&mut self, key: &str, value: impl Into<MetadataValue>) {
        self.container.metadata.set(format!("{}.{key}", self.architecture), value);
    }

    fn int(&self, key: &str) -> Option<i64> {
        self.container.metadata.int(&format!("{}.{key}", self.architecture))
    }

    fn copy(&mut self, key: &str, object: &Value, name: &str) -> Result<(), Fault> {
        match (object[name].as_i64(), number(object, name)?) {
            (Some(integer), _) => self.set(key, integer),
            (_, Some(float)) => self.set(key, float),
            _ => {}
        }
        Ok(())
    }

    fn rope(&mut self, config: &Value) -> Result<(), Fault> {
        let rope = [&config["rope_scaling"], &config["rope_parameters"]]
            .into_iter()
            .find(|rope| !rope.is_null())
            .unwrap_or(&Value::Null);
        let setting = |key| Ok::<_, Fault>(number(rope, key)?.or(number(config, key)?));
        let base = setting("rope_theta")?.unwrap_or(if config["model_type"] == "mixtral" { 1e6 } else { 1e4 });
        self.set("rope.freq_base", base);
        // These families turn whole heads.
        [config, rope].into_iter().try_for_each(|object| expect(object, "partial_rotary_factor", &[json!(1)]))?;
        match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
            "default" => {}
            "linear" => self.set("rope.scaling.factor", required(rope, "factor")?),
            "yarn" => {
                ["mscale", "mscale_all_dim"].into_iter().try_for_each(|key| expect(rope, key, &[]))?;
                expect(rope, "truncate", &[json!(true)])?;
                let factor = required(rope, "factor")?;
                self.set("rope.scaling.type", "yarn");
                self.set("rope.scaling.factor", factor);
                self.copy("rope.scaling.original_context_length", rope, "original_max_position_embeddings")?;
                self.copy("rope.scaling.yarn_beta_fast", rope, "beta_fast")?;
                self.copy("rope.scaling.yarn_beta_slow", rope, "beta_slow")?;
                if let Some(whole) = number(rope, "attention_factor")? {
                    self.set("rope.scaling.attn_factor", whole / (1.0 + 0.1 * factor.max(1.0).ln()));
                }
            }
            "llama3" => {
                let usual = required(config, "hidden_size")? / required(config, "num_attention_heads")?;
                let pairs = (number(config, "head_dim")?.unwrap_or(usual).min(MAX_HEAD_WIDTH) / 2.0) as usize;
                let (factor, original) =
                    (required(rope, "factor")?, required(rope, "original_max_position_embeddings")?);
                let (slow, fast) = (required(rope, "low_freq_factor")?, required(rope, "high_freq_factor")?);
                // A pair keeps its frequency if it turns often in the original context, and is slowed if seldom.
                let divisor = |pair: usize| {
                    let turns = original * base.powf(-(pair as f64) / pairs as f64) / TAU;
                    let kept = ((turns - slow) / (fast - slow)).clamp(0.0, 1.0);
                    ((1.0 - kept) / factor + kept).recip() as f32
                };
                let (name, divisors) = ("rope_freqs.weight", (0..pairs).map(divisor).collect::<Vec<_>>());
                self.container.tensors.insert(name.into(), Constant::new(name, Tensor::from_f32([pairs], &divisors)?));
            }
            other => refuse!(Unsupported, "rope scaling {other:?} is not supported"),
        }
        Ok(())
    }
}

pub(super) fn translate(config: &Value, container: &mut Container) -> Result<(), Fault> {
    let Some(kind) = config["model_type"].as_str() else { refuse!(Malformed, "\"model_type\" is missing") };
    let Some(&(_, architecture)) = FAMILIES.iter().find(|(known, _)| *known == kind) else {
        let known: Vec<_> = FAMILIES.iter().map(|(known, _)| *known).collect();
        refuse!(
            Unsupported,
            "a checkpoint of type {kind:?} is not supported, only {}; try a GGUF file of it",
            known.join(", ")
        );
    };
    if !config["quantization_config"].is_null() {
        refuse!(
            Unsupported,
            "a quantized checkpoint is not supported; take the plain one with --quantize, or a GGUF file"
        );
    }
    expect(config, "hidden_act", &[json!("silu"), json!("swish")])?;
    expect(config, "activation_function", &[json!("gelu_new"), json!("gelu_pytorch_tanh"), json!("gelu_fast")])?;
    for key in ["use_sliding_window", "scale_attn_by_inverse_layer_idx", "add_cross_attention", "rope_interleaved"] {
        expect(config, key, &[json!(false)])?;
    }
    expect(config, "scale_attn_weights", &[json!(true)])?;
    expect(config, "mlp_only_layers", &[json!([])])?;
    expect(config, "decoder_sparse_step", &[json!(1)])?;
    if kind == "qwen3_moe" && config["norm_topk_prob"] != true {
        refuse!(Unsupported, "\"norm_topk_prob\" is not true, which is not supported");
    }

    container.metadata.set("general.architecture", architecture);
    let mut settings = Settings { architecture, container };
    for (key, names) in SETTINGS {
        names.iter().rev().try_for_each(|name| settings.copy(key, config, name))?;
    }
    if architecture == "gpt2" {
        let usual = settings.int("embedding_length").unwrap_or(0).saturating_mul(4);
        settings.set("feed_forward_length", settings.int("feed_forward_length").unwrap_or(usual));
        return Ok(());
    }
    if matches!(kind, "mistral" | "mixtral") {
        settings.copy("attention.sliding_window", config, "sliding_window")?;
    }
    settings.rope(config)
}
