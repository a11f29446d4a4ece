//! LFM2: gated short convolutions in the layers without key-value heads, and attention in the others.

use crate::gguf::blocks::{Attention, Built, Decoder, Experts, Gating, Pairs, QkNorm};

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let attention =
        Attention { norm: QkNorm::Head, window: model.window(0)?, ..model.rotary_attention(Pairs::Halves)? };
    let experts = Experts { gating: Gating::Sigmoid, ..Experts::default() };
    model.source.accept(&["shortconv.l_cache"]);
    let x = model.embed()?;
    let x = model.transformer(
        x,
        |model, x| {
            if model.lacks("attention.head_count_kv")? {
                model.short_convolution(x)
            } else {
                model.attend(x, &attention)
            }
        },
        |model, x| {
            if model.is_dense()? || !model.has_experts()? { model.swiglu(x) } else { model.experts(x, &experts) }
        },
    )?;
    model.logits_after(if model.has("output_norm") { "output_norm" } else { "token_embd_norm" }, x)
}
