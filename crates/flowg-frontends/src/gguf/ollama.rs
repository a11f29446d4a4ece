//! Files from Ollama's converter, which spells some keys in its own way, omits others, and adds the vision tower.

use flowg_ir::{Metadata, MetadataValue, keys};

use super::Container;

/// Ollama's spelling of a key, and llama.cpp's.
const SPELLINGS: &[(&str, &str)] = &[
    ("attention.head_dim", "attention.key_length"),
    ("norm_top_k_prob", "expert_weights_norm"),
    ("rope.global.freq_base", "rope.freq_base"),
    ("rope.local.freq_base", "rope.freq_base_swa"),
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    ("rope.scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor"),
];

/// Groups of tensors that only images pass through.
const VISION: &[&str] = &["v", "mm"];
const GEMMA3_EPSILON: &str = "gemma3.attention.layer_norm_rms_epsilon";
/// Keys that only Ollama writes for Gemma 3.
const GEMMA3_MARKS: &[&str] = &[
    "gemma3.mm",
    "gemma3.rope.global",
    "gemma3.rope.local",
    "gemma3.vision",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
];
/// The sizes of Gemma 3 that have this context stretch their global layers' rope eightfold; the smaller ones do not.
const GEMMA3_LONG_CONTEXT: i64 = 131_072;

fn default_to(metadata: &mut Metadata, key: &str, value: impl Into<MetadataValue>) {
    if metadata.get(key).is_none() {
        metadata.set(key, value);
    }
}

fn complete_gemma3(Container { metadata, tensors, .. }: &mut Container) {
    let has_tower = tensors.extract_if(.., |name, _| keys::is_named(name, VISION)).count() > 0;
    let is_marked = metadata.iter().any(|(key, _)| keys::is_named(key, GEMMA3_MARKS));
    if !has_tower && !is_marked && metadata.get(GEMMA3_EPSILON).is_some() {
        return;
    }
    default_to(metadata, GEMMA3_EPSILON, 1e-6);
    if metadata.int("gemma3.context_length") >= Some(GEMMA3_LONG_CONTEXT) {
        default_to(metadata, "gemma3.rope.scaling.factor", 8.0);
    }
    keys::remove(metadata, &["gemma3.mm", "gemma3.vision"]);
}

/// Brings a file into llama.cpp's form. A key whose two spellings disagree stays, and is refused.
pub(super) fn normalize(container: &mut Container, architecture: &str) {
    if architecture == "gemma3" {
        complete_gemma3(container);
    }
    let metadata = &mut container.metadata;
    for (own, usual) in SPELLINGS {
        let (own, usual) = (format!("{architecture}.{own}"), format!("{architecture}.{usual}"));
        if metadata.get(&usual).is_none_or(|value| metadata.get(&own) == Some(value))
            && let Some(value) = metadata.remove(&own)
        {
            metadata.set(usual, value);
        }
    }
}
