//! Gemma 2 and 3: most layers see a sliding window, and each block has a norm after it as well as before.

use flowg_ir::Value;

use crate::gguf::blocks::{Activation, Attention, Built, Decoder, Pairs, QkNorm};

/// The model of 27 billion weights scales its scores by another width than its heads have. Files seldom say so, and it
/// is known by its number of layers.
fn scale(model: &Decoder<'_>, layers_of_27b: usize) -> Built<f64> {
    let of_27b = ((model.width / model.size("attention.head_count")?) as f64).sqrt().recip();
    let usual = if model.layers == layers_of_27b { of_27b } else { model.attention()?.scale };
    Ok(model.source.factor("attention.scale")?.unwrap_or(usual))
}

/// `x + norm(attention(norm(x)))`.
pub(super) fn attention_block(model: &mut Decoder<'_>, x: Value, attention: &Attention) -> Built {
    let normed = model.norm("attn_norm", x)?;
    let update = model.attend(normed, attention)?;
    model.add_normed(x, "post_attention_norm", update)
}

/// `perceptron(norm(x))`.
pub(super) fn perceptron(model: &mut Decoder<'_>, x: Value, activation: Activation) -> Built {
    let normed = model.norm("ffn_norm", x)?;
    model.gated(normed, activation)
}

fn forward(model: &mut Decoder<'_>, [local, global]: [Attention; 2], period: usize, usual_cap: f64) -> Built {
    let x = model.embed_scaled((model.width as f64).sqrt())?;
    let x = model.stack(x, |model, x| {
        let h = attention_block(model, x, if model.is_sliding(period)? { &local } else { &global })?;
        let update = perceptron(model, h, Activation::Gelu)?;
        model.add_normed(h, "post_ffw_norm", update)
    })?;
    let logits = model.logits(x)?;
    model.soft_cap(logits, usual_cap)
}

pub(super) fn gemma2(model: &mut Decoder<'_>) -> Built {
    let cap = model.source.optional_number("attn_logit_softcapping")?.unwrap_or(50.0);
    let global = Attention { scale: scale(model, 46)?, cap, ..model.rotary_attention(Pairs::Halves)? };
    let local = model.sliding_attention(&global, 4096)?;
    forward(model, [local, global], 2, 30.0)
}

pub(super) fn gemma3(model: &mut Decoder<'_>) -> Built {
    let mut global =
        Attention { scale: scale(model, 62)?, norm: QkNorm::Head, sees_whole_images: true, ..model.attention()? };
    global.rope = Some(model.scaled_rope(&global, Pairs::Halves, model.rope_base(1e6)?)?);
    let local_base = model.source.optional_number("rope.freq_base_swa")?.unwrap_or(1e4);
    let mut local = global;
    if model.source.optional_count("attention.sliding_window")? > Some(0) {
        (local.rope, local.window) = (Some(model.plain_rope(&local, Pairs::Halves, local_base, "")?), model.window(0)?);
    }
    forward(model, [local, global], 6, 0.0)
}
