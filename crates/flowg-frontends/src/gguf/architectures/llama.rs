//! Llama 1 to 3, Mistral, SmolLM and their kin; with experts, Mixtral.

use crate::gguf::blocks::{Activation, Built, Decoder, Pairs};

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let mut attention = model.attention()?;
    // Converting a checkpoint to GGUF reorders the rows of its queries and keys.
    let pairs = if model.source.is_checkpoint() { Pairs::Halves } else { Pairs::Neighbours };
    (attention.rope, attention.window) = (Some(model.rope(&attention, pairs)?), model.window(0)?);
    let has_experts = model.source.optional_count("expert_count")? > Some(0);
    let x = model.embed()?;
    let x = model.transformer(x, &attention, |model, layer, x| match has_experts {
        true => model.experts(layer, x, model.source.size("feed_forward_length")?),
        false => model.gated(layer, x, Activation::Silu),
    })?;
    model.logits(x)
}
