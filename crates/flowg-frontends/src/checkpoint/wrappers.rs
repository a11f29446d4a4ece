//! Models of several modalities, whose language model has its settings in `text_config`.

use serde_json::Value;

use super::generation;
use super::json::Object;
use crate::error::Fault;

/// Each type, and that of its language model if `text_config` states none.
pub(super) const WRAPPERS: &[(&str, &str)] = &[
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
    ("gemma4_unified", "gemma4_unified_text"),
    ("mistral3", "mistral"),
    ("qwen2_5_vl", "qwen2_5_vl_text"),
    ("qwen2_vl", "qwen2_vl_text"),
    ("qwen3_5", "qwen3_5_text"),
    ("qwen3_5_moe", "qwen3_5_moe_text"),
    ("qwen3_vl", "qwen3_vl_text"),
    ("qwen3_vl_moe", "qwen3_vl_moe_text"),
];

/// The modules that only images and sounds pass through.
pub(super) const TOWERS: &[&str] = &[
    "audio_tower",
    "embed_audio",
    "embed_vision",
    "multi_modal_projector",
    "vision_embedder",
    "vision_tower",
    "visual",
];

/// Their settings.
#[rustfmt::skip]
const OF_TOWERS: &[&str] = &[
    "audio_config", "language_model_only", "mm_tokens_per_image", "multimodal_projector_bias", "projector_hidden_act",
    "spatial_merge_size", "vision_feature_layer", "vision_soft_tokens_per_image",
];

const TIED: &str = "tie_word_embeddings";

/// The settings of the language model within `outer`.
fn text_config<'a>(outer: &mut Object<'a>) -> Result<Object<'a>, Fault> {
    let mut text = outer.object("text_config")?;
    if text.keys().is_empty() {
        // The first files of Qwen-VL have them all at the top.
        return Ok(outer.split_off(&["*"]));
    }
    match outer.flag(TIED)? {
        Some(true) => text.set(TIED, true),
        Some(false) => text.default_to(TIED, false),
        None => {}
    }
    // Some files repeat settings at the top, where `transformers` does not read them.
    text.keys().iter().for_each(|key| _ = outer.take(key));
    generation::split_off(&mut text);
    text.pass(&["quantization_config"]);
    Ok(text)
}

/// If `config` is a wrapper's: the settings of its language model, and its `vision_config`. The rest stays in `config`.
pub(super) fn unwrap<'a>(config: &mut Object<'a>) -> Result<Option<(Object<'a>, Value)>, Fault> {
    let Some(&(kind, usual)) = WRAPPERS.iter().find(|(kind, _)| config.peek("model_type") == kind) else {
        return Ok(None);
    };
    config.take("model_type");
    config.pass(OF_TOWERS);
    let vision = config.take("vision_config");
    let mut text = text_config(config)?;
    text.allow("model_type", kind);
    text.default_to("model_type", usual);
    Ok(Some((text, vision)))
}
