//! Llama 1 to 3, Mistral, SmolLM and their kin; with experts, Mixtral. Mistral 3 and SmolLM3 each add one thing.

use flowg_ir::Value;

use crate::gguf::blocks::{Attention, Built, Decoder, Experts, Temperature};

fn attention(model: &mut Decoder<'_>) -> Built<Attention> {
    Ok(Attention { window: model.window(0)?, ..model.rotary_attention(model.converted_pairs())? })
}

/// A gated perceptron, or experts of that size.
pub(super) fn feed_forward(model: &mut Decoder<'_>, x: Value) -> Built {
    let experts = Experts { hidden: "feed_forward_length", ..Experts::default() };
    if model.has_experts()? { model.experts(x, &experts) } else { model.swiglu(x) }
}

fn forward(model: &mut Decoder<'_>, of_layer: impl Fn(&Decoder<'_>) -> Built<Attention>) -> Built {
    let x = model.embed()?;
    let x = model.transformer(x, |model, x| model.attend(x, &model.by_layer(&of_layer(model)?, 0)?), feed_forward)?;
    model.logits(x)
}

pub(super) fn llama(model: &mut Decoder<'_>) -> Built {
    let attention = attention(model)?;
    forward(model, |_| Ok(attention))
}

/// Its queries grow at each multiple of the original context, in place of YaRN's growth.
pub(super) fn mistral3(model: &mut Decoder<'_>) -> Built {
    let (mut attention, length) = (attention(model)?, model.original_context()?);
    let growth = model.own_growth(1.0)?.unwrap_or(1.0);
    attention.rope.iter_mut().for_each(|rope| rope.magnitude /= growth);
    attention.scale = model.source.factor("attention.scale")?.unwrap_or(attention.scale);
    let scale = model.source.factor("attention.temperature_scale")?;
    attention.temperature = scale.map(|scale| Temperature { scale, length, offset: 0 });
    forward(model, |_| Ok(attention))
}

/// Every fourth layer has no rope.
pub(super) fn smollm3(model: &mut Decoder<'_>) -> Built {
    let attention = attention(model)?;
    forward(model, |model| {
        Ok(if model.has_rope(model.is_within(4))? { attention } else { Attention { rope: None, ..attention } })
    })
}
