//! Gemma 2 and 3: most layers see a sliding window, and each block has a norm after it as well as before.

use crate::gguf::blocks::{Activation, Attention, Built, Decoder, Pairs};

/// The model of 27 billion weights scales its scores by another width than its heads have. Files do not say so, and it
/// is known by its number of layers.
fn attention(model: &Decoder<'_>, layers_of_27b: usize) -> Built<Attention> {
    let mut attention = model.attention()?;
    if model.layers == layers_of_27b {
        attention.scale = ((model.width / attention.heads) as f64).sqrt().recip();
    }
    Ok(attention)
}

fn forward(model: &mut Decoder<'_>, [local, global]: [Attention; 2], period: usize, usual_cap: f64) -> Built {
    let mut x = model.embed_scaled((model.width as f64).sqrt())?;
    for index in 0..model.layers {
        let (layer, attention) =
            (format!("blk.{index}"), if model.is_sliding(index, period)? { &local } else { &global });
        let normed = model.norm(&format!("{layer}.attn_norm"), x)?;
        let attended = model.attend(&layer, normed, attention)?;
        let [attended, residual] = model.wanted(index, [attended, x])?;
        let update = model.attention_output(&layer, attended, attention)?;
        let update = model.norm(&format!("{layer}.post_attention_norm"), update)?;
        let h = model.add(residual, update)?;
        let normed = model.norm(&format!("{layer}.ffn_norm"), h)?;
        let update = model.gated(&layer, normed, Activation::Gelu)?;
        let update = model.norm(&format!("{layer}.post_ffw_norm"), update)?;
        x = model.add(h, update)?;
    }
    let logits = model.logits(x)?;
    model.soft_cap(logits, model.source.optional_number("final_logit_softcapping")?.unwrap_or(usual_cap))
}

pub(super) fn gemma2(model: &mut Decoder<'_>) -> Built {
    let mut global = attention(model, 46)?;
    global.cap = model.source.optional_number("attn_logit_softcapping")?.unwrap_or(50.0);
    global.rope = Some(model.rope(&global, Pairs::Halves)?);
    let mut local = global;
    local.window = model.window(4096)?;
    if let Some(base) = model.source.optional_number("rope.freq_base_swa")? {
        local.rope = Some(model.scaled_rope(&local, Pairs::Halves, base)?);
    }
    forward(model, [local, global], 2, 30.0)
}

pub(super) fn gemma3(model: &mut Decoder<'_>) -> Built {
    let mut global = attention(model, 62)?;
    let base = model.source.optional_number("rope.freq_base")?.unwrap_or(1e6);
    (global.rope, global.norms) = (Some(model.scaled_rope(&global, Pairs::Halves, base)?), true);
    let local_base = model.source.optional_number("rope.freq_base_swa")?.unwrap_or(1e4);
    let mut local = global;
    if model.source.optional_count("attention.sliding_window")? > Some(0) {
        (local.rope, local.window) = (Some(model.plain_rope(&local, Pairs::Halves, local_base)?), model.window(0)?);
    }
    forward(model, [local, global], 6, 0.0)
}
