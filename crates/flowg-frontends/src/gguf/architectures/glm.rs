//! GLM-4.5 and its successors: a rope on half of each head, and after some dense layers experts with a shared one.

use crate::gguf::blocks::{Attention, Built, Decoder, Experts, Gating, Pairs, QkNorm, Sections};

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let attention = model.rotary_attention(Pairs::Halves)?;
    let attention = model.on_axes(attention, Sections::InRuns)?;
    let experts = Experts { gating: Gating::Sigmoid, normalizes: false, ..Experts::default() };
    let x = model.embed()?;
    let x = model.transformer(
        x,
        |model, x| {
            let norm = if model.has("attn_q_norm") { QkNorm::Head } else { QkNorm::None };
            model.attend(x, &Attention { norm, ..attention })
        },
        |model, x| if model.is_dense()? { model.swiglu(x) } else { model.experts(x, &experts) },
    )?;
    model.logits(x)
}
