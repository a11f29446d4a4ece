//! Phi 3 and 4. The file has the gate and what it gates in one matrix.

use crate::gguf::blocks::{Activation, Built, Decoder, Pairs};

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let mut attention = model.attention()?;
    (attention.rope, attention.window) = (Some(model.rope(&attention, Pairs::Halves)?), model.window(0)?);
    let hidden = model.source.size("feed_forward_length")?;
    let x = model.embed()?;
    let x = model.transformer(x, &attention, |model, layer, x| {
        model.source.split(layer, "ffn_up", &[("ffn_gate", hidden), ("ffn_up", hidden)])?;
        model.gated(layer, x, Activation::Silu)
    })?;
    model.logits(x)
}
