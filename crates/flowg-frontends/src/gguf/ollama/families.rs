//! What Ollama's files of single families omit, or say in another way.

use flowg_ir::{Metadata, MetadataValue, keys};

use super::{File, SECTIONS};

const EPSILON: &str = "attention.layer_norm_rms_epsilon";
/// Keys that only Ollama writes for Gemma 3 and 3n.
const GEMMA_MARKS: &[&str] = &[
    "gemma3.mm",
    "gemma3.rope.global",
    "gemma3.rope.local",
    "gemma3.vision",
    "gemma3n.head_dim",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
];
/// The sizes of Gemma 3 that have this context stretch their global layers' rope eightfold; the smaller ones do not.
const GEMMA3_LONG_CONTEXT: i64 = 131_072;
/// GGUF's type of a token that stands for one byte.
const BYTE: i64 = 6;

fn is_marked(metadata: &Metadata) -> bool {
    metadata.iter().any(|(key, _)| keys::is_named(key, GEMMA_MARKS))
}

fn mark_bytes(metadata: &mut Metadata) {
    const TYPES: &str = "tokenizer.ggml.token_type";
    let Some((tokens, types)) = metadata.texts("tokenizer.ggml.tokens").zip(metadata.ints(TYPES)) else { return };
    let mut types = types.to_vec();
    for (kind, text) in types.iter_mut().zip(tokens) {
        if text.len() == 6 && text.starts_with("<0x") && text.ends_with('>') {
            *kind = BYTE;
        }
    }
    metadata.set(TYPES, types);
}

/// Gemma puts no space before a text, and Gemma 4 merges by a list.
pub(super) fn gemma_tokenizer(metadata: &mut Metadata, architecture: &str) {
    const MODEL: &str = "tokenizer.ggml.model";
    const PREFIX: &str = "tokenizer.ggml.add_space_prefix";
    match (architecture, metadata.text(MODEL)) {
        ("gemma4", Some("llama")) if metadata.text("tokenizer.ggml.pre") == Some("gemma4") => {
            metadata.set(MODEL, "gemma4")
        }
        ("gemma3" | "gemma3n", Some("llama")) if is_marked(metadata) && metadata.get(PREFIX).is_none() => {
            metadata.set(PREFIX, false);
            mark_bytes(metadata);
        }
        _ => {}
    }
}

fn gemma3(file: &mut File<'_>) {
    file.default_to(EPSILON, 1e-6);
    if matches!(file.get("context_length"), Some(MetadataValue::Int(GEMMA3_LONG_CONTEXT..))) {
        file.default_to("rope.scaling.factor", 8.0);
    }
}

/// Its widths with `_mla` are those of the cache, and the others those of a head: the reverse of llama.cpp's.
fn glm4moelite(file: &mut File<'_>) {
    for key in ["attention.key_length", "attention.value_length"] {
        file.get(key).cloned().into_iter().for_each(|width| file.set(&format!("{key}_mla"), width));
    }
}

fn qwen3vl(file: &mut File<'_>) {
    if let Some(MetadataValue::Ints(depths)) = file.get("vision.deepstack_visual_indexes").cloned() {
        file.default_to("n_deepstack_layers", depths.len() as i64);
        file.respell("rope.mrope_section", SECTIONS);
        file.default_to(SECTIONS, vec![24i64, 20, 20]);
    }
}

pub(super) fn complete(file: &mut File<'_>, has_towers: bool) {
    match file.architecture {
        "gemma3" if has_towers || is_marked(&file.container.metadata) || file.get(EPSILON).is_none() => gemma3(file),
        "gemma3n" => {
            file.allow("altup.correct_scale", true);
            file.remove(&["altup.lr_multiplier"]);
        }
        "glm4moelite" => glm4moelite(file),
        "gptoss" => {
            file.default_to("rope.scaling.type", "yarn");
            file.default_to("expert_rows_alternate", true);
        }
        // Its first files state the perceptron's size as it is before it is rounded.
        "lfm2" if file.container.tensors.contains_key("output_norm.weight") => {
            file.inputs_of(".ffn_down.weight").into_iter().for_each(|hidden| file.set("feed_forward_length", hidden));
        }
        "mistral3" => file.allow("rope.scaling.mscale", 1.0),
        "nemotron_h_moe" => {
            file.inputs_of(".ffn_latent_up.weight")
                .into_iter()
                .for_each(|width| file.default_to("moe_latent_size", width));
        }
        // The factor has YaRN's own growth in it.
        "olmo3" => file.respell("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"),
        "qwen35" | "qwen35moe" => {
            ["rope.mrope_interleaved", "ssm.v_head_reordered"].into_iter().for_each(|key| file.allow(key, true));
        }
        "qwen3vl" | "qwen3vlmoe" => qwen3vl(file),
        _ => {}
    }
}
