//! Qwen 2 and 2.5, and Qwen 3, which norms each head of its queries and keys: dense, with experts, or with the rope of
//! several axes that their vision models have.

use crate::gguf::blocks::{Built, Decoder, Experts, Pairs, QkNorm, SLIDING_PATTERN, Sections};

fn forward(model: &mut Decoder<'_>, norm: QkNorm, sections: Sections, experts: Experts) -> Built {
    let attention = model.rotary_attention(Pairs::Halves)?;
    let mut attention = model.on_axes(attention, sections)?;
    attention.norm = norm;
    // Only some of Qwen's layers ever slide, so a window alone does not say enough.
    if model.source.get(SLIDING_PATTERN).is_some() {
        attention.window = model.window(0)?;
    }
    let x = model.embed()?;
    let x = model.stack(x, |model, x| {
        let h = model.residual("attn_norm", x, |model, x| model.attend(x, &model.by_layer(&attention, 0)?))?;
        let norm = model.second_norm();
        let x = model.residual(norm, h, |model, x| match model.has_experts()? && !model.has("ffn_up") {
            true => model.experts(x, &experts),
            false => model.swiglu(x),
        })?;
        model.deepstack(x)
    })?;
    model.logits(x)
}

pub(super) fn qwen2(model: &mut Decoder<'_>) -> Built {
    forward(model, QkNorm::None, Sections::InRuns, Experts { normalizes: false, ..Experts::default() })
}

pub(super) fn qwen3(model: &mut Decoder<'_>) -> Built {
    forward(model, QkNorm::Head, Sections::InTurn, Experts::default())
}
