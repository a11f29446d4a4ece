//! Gemma 2, 3 and 4.

use serde_json::json;

use super::llama::{LLAMA, WINDOW};
use super::{Defaults, Family, Fault, Translation, family};
use crate::checkpoint::forms::Form;
use crate::checkpoint::layers::all_but_every;
use crate::error::refuse;

const GEMMA: Defaults = &[
    ("hidden_size", 2304.0),
    ("intermediate_size", 9216.0),
    ("num_hidden_layers", 26.0),
    ("num_attention_heads", 8.0),
    ("num_key_value_heads", 4.0),
    ("head_dim", 256.0),
    ("max_position_embeddings", 131_072.0),
];
const GEMMA2: Defaults =
    &[("max_position_embeddings", 8192.0), ("final_logit_softcapping", 30.0), ("attn_logit_softcapping", 50.0)];
const GEMMA3: Defaults = &[("rope_theta", 1e6)];
const GEMMA4: Defaults = &[("num_hidden_layers", 30.0), ("sliding_window", 512.0)];
const PER_LAYER: Defaults = &[("hidden_size_per_layer_input", 256.0)];
const UNIFIED: Defaults = &[("max_position_embeddings", 262_144.0), ("sliding_window", 1024.0)];

/// A cap that is null is none.
fn cap(t: &mut Translation<'_>, key: &str) -> Result<(), Fault> {
    let cap = t.config.number(key)?;
    t.set(key, cap.unwrap_or(0.0));
    Ok(())
}

/// What Gemma 2 and 3 share.
fn older(t: &mut Translation<'_>, slides: Vec<bool>) -> Result<(), Fault> {
    let scalar = t.config.number("query_pre_attn_scalar")?.unwrap_or(256.0);
    t.set("attention.scale", scalar.sqrt().recip());
    t.layout.forms.push(Form::NormsFromZero);
    t.config.allow("sliding_window_size", t.config.peek("sliding_window").clone());
    t.window_in(slides)?;
    cap(t, "final_logit_softcapping")
}

fn gemma2(t: &mut Translation<'_>) -> Result<(), Fault> {
    older(t, all_but_every(2, t.layers()))?;
    cap(t, "attn_logit_softcapping")?;
    t.usual_rope()
}

fn gemma3(t: &mut Translation<'_>) -> Result<(), Fault> {
    let slides = t.all_but_every("sliding_window_pattern", 6)?;
    older(t, slides)?;
    let local_base = t.config.number("rope_local_base_freq")?.unwrap_or(1e4);
    t.ropes_by_layer_type(local_base)
}

/// The heads of Gemma 4's global layers have a width and a number of their own. Newer files state them for each layer.
fn global_heads(t: &mut Translation<'_>, slides: &[bool], keys_are_values: bool) -> Result<(), Fault> {
    let local = [t.head_width(), t.int("attention.head_count_kv").unwrap_or(t.size("attention.head_count"))];
    let width = t.config.integer("global_head_dim")?.unwrap_or(512);
    let count = t.config.integer("num_global_key_value_heads")?.filter(|_| keys_are_values).unwrap_or(local[1]);
    let global = if t.config.peek("per_layer_config").is_null() { [width, count] } else { local };
    let mut heads: Vec<_> = slides.iter().map(|&slides| if slides { local } else { global }).collect();
    let mut stated = t.config.object("per_layer_config")?;
    for key in stated.keys() {
        let Some([width, count]) = key.parse().ok().and_then(|layer: usize| heads.get_mut(layer)) else { continue };
        let mut own = stated.object(&key)?;
        (*width, *count) =
            (own.integer("head_dim")?.unwrap_or(*width), own.integer("num_key_value_heads")?.unwrap_or(*count));
        own.finish()?;
    }
    for (kind, key) in [(true, "attention.key_length_swa"), (false, "attention.key_length")] {
        let mut widths = heads.iter().zip(slides).filter(|(_, slides)| **slides == kind).map(|([width, _], _)| *width);
        let first = widths.next().unwrap_or(local[0]);
        if widths.any(|width| width != first) {
            refuse!(Unsupported, "\"per_layer_config\" gives layers of one type heads of different widths");
        }
        t.set(key, first);
    }
    t.set("attention.head_count_kv", heads.iter().map(|[_, count]| *count).collect::<Vec<_>>());
    stated.finish()
}

fn gemma4(t: &mut Translation<'_>) -> Result<(), Fault> {
    let mut slides = t.layer_types(&["sliding_attention"], all_but_every(6, t.layers()))?;
    // In `transformers` the last layer is global, whatever the list says.
    slides.last_mut().into_iter().for_each(|last| *last = false);
    t.window_in(slides.clone())?;
    let keys_are_values = t.config.flag("attention_k_eq_v")?;
    global_heads(t, &slides, keys_are_values == Some(true))?;
    t.default_rope(
        json!({"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}),
    );
    t.ropes_by_layer_type(1e4)?;

    t.sizes(&[("num_kv_shared_layers", "attention.shared_kv_layers")])?;
    let unshared = t.layers().saturating_sub(t.size("attention.shared_kv_layers") as usize);
    let has_values = |layer: usize| keys_are_values.filter(|_| layer < unshared).map(|same| !same || slides[layer]);
    t.implies("attention_k_eq_v", "attn_v", has_values);
    let (hidden, doubles) = (t.size("feed_forward_length"), t.config.flag("use_double_wide_mlp")? == Some(true));
    let of_layer = |layer| if doubles && layer >= unshared { hidden.saturating_mul(2) } else { hidden };
    t.set("feed_forward_length", (0..t.layers()).map(of_layer).collect::<Vec<_>>());

    let has_experts = t.config.flag("enable_moe_block")?;
    t.implies("enable_moe_block", "ffn_gate_inp", |_| has_experts);
    if has_experts == Some(false) {
        t.without_experts();
    }
    t.sizes(&[("hidden_size_per_layer_input", "embedding_length_per_layer_input")])?;
    t.config.pass(&["vocab_size_per_layer_input"]);
    // It bears only on the rows of an image.
    t.config.allow("use_bidirectional_attention", "vision");
    cap(t, "final_logit_softcapping")
}

const fn gemma(family: Family) -> Family {
    const ALIASES: &[(&str, &str)] =
        &[("expert_intermediate_size", "moe_intermediate_size"), ("top_k_experts", "num_experts_per_tok")];
    Family { aliases: ALIASES, activations: &["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], ..family }
}

pub(super) const FAMILIES: &[Family] = &[
    gemma(family("gemma2", "gemma2", &[GEMMA2, GEMMA, WINDOW, LLAMA], gemma2)),
    gemma(family("gemma3_text", "gemma3", &[GEMMA3, GEMMA, WINDOW, LLAMA], gemma3)),
    gemma(family("gemma4_text", "gemma4", &[PER_LAYER, GEMMA4, GEMMA, LLAMA], gemma4)),
    gemma(family("gemma4_unified_text", "gemma4", &[UNIFIED, GEMMA4, GEMMA, LLAMA], gemma4)),
];
