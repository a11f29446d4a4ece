//! The keys that an architecture may leave unread. Keys are given without its prefix.

use flowg_ir::keys::{self, Reader};

use crate::provenance::is_provenance;

/// Settings that are not implemented everywhere, each with the values that mean "off".
const NEUTRAL: &[(&str, &[f64])] = &[
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.output_scale", &[0.0, 1.0]),
    ("attention.rope_pattern", &[1.0]),
    ("attention.scale", &[0.0]),
    ("attention.shared_kv_layers", &[0.0]),
    ("attention.sliding_window", &[0.0]),
    ("attention.temperature_scale", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("embedding_scale", &[0.0, 1.0]),
    ("expert_count", &[0.0]),
    ("expert_gating_func", &[0.0, 1.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_group_used_count", &[0.0, 1.0]),
    ("expert_shared_count", &[0.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("final_logit_softcapping", &[0.0]),
    ("leading_dense_block_count", &[0.0]),
    ("logit_scale", &[0.0, 1.0]),
    ("nextn_predict_layers", &[0.0]),
    ("residual_scale", &[0.0, 1.0]),
    ("rope.dimension_sections", &[0.0]),
    ("rope.mrope_section", &[0.0]),
    ("rope.scaling.alpha", &[0.0]),
    ("rope.scaling.yarn_attn_factor", &[1.0]),
    ("rope.scaling.yarn_ext_factor", &[1.0]),
    ("rope.scaling.yarn_log_multiplier", &[0.0]),
    ("router_logit_softcapping", &[0.0]),
    ("ssm.dt_b_c_rms", &[0.0]),
    ("swin_norm", &[0.0]),
    ("use_parallel_residual", &[0.0]),
];

/// Converters write these for every model. Each is read wherever the part that it describes exists, and a part with
/// tensors cannot be missed, since those are refused.
const OF_ABSENT_PARTS: &[&str] = &[
    "attention.head_count",
    "attention.head_count_kv",
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "expert_used_count",
    "expert_weights_norm",
    "feed_forward_length",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_truncate",
];

/// These describe the file, or outputs other than logits.
const INFORMATIVE: &[&str] =
    &["classifier.output_labels", "pooling_type", "rope.scaling.finetuned", "tensor_data_layout", "vocab_size"];

/// Sizes that sliding layers may have of their own, under these keys and `_swa`.
const OF_SLIDING_LAYERS: &[&str] = &["attention.key_length", "attention.value_length", "rope.dimension_count"];

/// The groups that pass into the module, whose readers answer for them.
pub(super) const KEPT: &[&str] = &["general", "tokenizer"];

/// Refuses each key that is left and could bear on the result, whatever its group.
pub(super) fn refuse_the_rest(reader: &Reader, architecture: &str) -> Result<(), String> {
    let prefix = format!("{architecture}.");
    NEUTRAL.iter().for_each(|(key, neutral)| reader.allow(&format!("{prefix}{key}"), neutral));
    for key in OF_SLIDING_LAYERS {
        let usual = reader.metadata().int(&format!("{prefix}{key}")).map(|size| size as f64);
        reader.allow(&format!("{prefix}{key}_swa"), usual.as_slice());
    }
    reader.finish(|key| match key.strip_prefix(&prefix) {
        Some(key) => !OF_ABSENT_PARTS.contains(&key) && !INFORMATIVE.contains(&key),
        None => !keys::is_named(key, KEPT) && !keys::is_named(key, &["split"]) && !is_provenance(key),
    })
}
