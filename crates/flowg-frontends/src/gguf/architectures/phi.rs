//! Phi-2, with attention and a perceptron side by side; and Phi-3 and 4, which are Llama with merged matrices.

use crate::gguf::blocks::{Activation, Attention, Built, Decoder, Pairs};

pub(super) fn phi2(model: &mut Decoder<'_>) -> Built {
    let attention = model.rotary_attention(Pairs::Halves)?;
    let x = model.embed()?;
    let x =
        model.parallel(x, |model, x| model.attend(x, &attention), |model, x| model.perceptron(x, Activation::Gelu))?;
    model.logits(x)
}

pub(super) fn phi3(model: &mut Decoder<'_>) -> Built {
    let attention = Attention { window: model.window(0)?, ..model.rotary_attention(Pairs::Halves)? };
    let x = model.embed()?;
    let x = model.transformer(
        x,
        |model, x| model.attend(x, &model.by_layer(&attention, 0)?),
        |model, x| {
            let hidden = model.size("feed_forward_length")?;
            model.split("ffn_up", &[("ffn_gate", hidden), ("ffn_up", hidden)])?;
            model.swiglu(x)
        },
    )?;
    model.logits(x)
}
