//! StarCoder2: GPT-2 with a rope and grouped queries.

use crate::gguf::blocks::{Activation, Built, Decoder, Pairs};

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let mut attention = model.rotary_attention(Pairs::Halves)?;
    attention.window = model.window(0)?;
    let x = model.embed()?;
    let x = model.transformer(
        x,
        |model, x| model.attend(x, &attention),
        |model, x| model.perceptron(x, Activation::Gelu),
    )?;
    model.logits(x)
}
