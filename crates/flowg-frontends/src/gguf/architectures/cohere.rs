//! Command R: attention and a perceptron side by side, and scaled logits. In Command R7B three layers of four slide, and
//! the fourth has no rope.

use crate::gguf::blocks::{Attention, Built, Decoder, Pairs, QkNorm};

fn forward(model: &mut Decoder<'_>, of_layer: impl Fn(&Decoder<'_>) -> Built<Attention>) -> Built {
    let x = model.embed()?;
    let x = model.parallel(x, |model, x| model.attend(x, &of_layer(model)?), Decoder::swiglu)?;
    let logits = model.logits(x)?;
    model.scale(logits, model.source.factor("logit_scale")?.unwrap_or(1.0))
}

pub(super) fn command_r(model: &mut Decoder<'_>) -> Built {
    let attention = model.rotary_attention(Pairs::Neighbours)?;
    forward(model, |model| {
        Ok(Attention { norm: if model.has("attn_q_norm") { QkNorm::OwnWeights } else { QkNorm::None }, ..attention })
    })
}

pub(super) fn cohere2(model: &mut Decoder<'_>) -> Built {
    let global = model.rotary_attention(Pairs::Neighbours)?;
    let local = model.sliding_attention(&global, 4096)?;
    forward(model, |model| {
        let attention = model.by_layer(&local, 4)?;
        Ok(if model.has_rope(model.is_sliding(4)?)? { attention } else { Attention { rope: None, ..attention } })
    })
}
