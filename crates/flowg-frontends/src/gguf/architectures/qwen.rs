//! Qwen 2 and 2.5; Qwen 3, which norms each head of its queries and keys; and Qwen 3 with experts.

use flowg_ir::Value;

use crate::gguf::blocks::{Activation, Built, Decoder, Pairs, SLIDING_PATTERN};

fn forward(
    model: &mut Decoder<'_>,
    norms: bool,
    feed_forward: impl Fn(&mut Decoder<'_>, &str, Value) -> Built,
) -> Built {
    let mut attention = model.attention()?;
    (attention.rope, attention.norms) = (Some(model.rope(&attention, Pairs::Halves)?), norms);
    // Only some of Qwen's layers ever slide, so a window alone does not say enough.
    if model.source.get(SLIDING_PATTERN).is_some() {
        attention.window = model.window(0)?;
    }
    let x = model.embed()?;
    let x = model.transformer(x, &attention, feed_forward)?;
    model.logits(x)
}

pub(super) fn qwen2(model: &mut Decoder<'_>) -> Built {
    forward(model, false, |model, layer, x| model.gated(layer, x, Activation::Silu))
}

pub(super) fn qwen3(model: &mut Decoder<'_>) -> Built {
    forward(model, true, |model, layer, x| model.gated(layer, x, Activation::Silu))
}

pub(super) fn qwen3moe(model: &mut Decoder<'_>) -> Built {
    let hidden = match model.source.optional_size("expert_feed_forward_length")? {
        Some(hidden) => hidden,
        None => model.source.size("feed_forward_length")? / model.source.size("expert_used_count")?,
    };
    forward(model, true, |model, layer, x| model.experts(layer, x, hidden))
}
