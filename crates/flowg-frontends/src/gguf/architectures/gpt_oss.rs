//! gpt-oss: attention with sinks, of which every other layer slides, and experts with a clamped activation.

use crate::gguf::blocks::{Activation, Attention, Built, Decoder, Experts, Pairs};

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let global = Attention { has_sinks: true, ..model.rotary_attention(Pairs::Halves)? };
    let local = model.sliding_attention(&global, 128)?;
    let activation = Activation::ClampedSilu(model.source.optional_number("swiglu_limit")?.unwrap_or(7.0));
    let alternates = model.source.optional_flag("expert_rows_alternate")?.unwrap_or(false);
    let experts = Experts { activation, alternates, ..Experts::default() };
    let x = model.embed()?;
    let x = model.transformer(
        x,
        |model, x| model.attend(x, if model.is_sliding(2)? { &local } else { &global }),
        |model, x| model.experts(x, &experts),
    )?;
    model.logits(x)
}
