//! GPT-2: learned positions, layer norms and a plain perceptron.

use crate::gguf::blocks::{Activation, Built, Decoder};

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let attention = model.attention()?;
    let (tokens, positions) = (model.embed()?, model.embed_positions()?);
    let x = model.add(tokens, positions)?;
    let x = model.transformer(
        x,
        |model, x| model.attend(x, &attention),
        |model, x| model.perceptron(x, Activation::Gelu),
    )?;
    model.logits(x)
}
