//! Granite: Llama with multipliers for embeddings, scores, updates and logits. In the hybrid models, the layers without
//! key-value heads are Mamba-2.

use crate::gguf::blocks::{Attention, Built, Decoder};

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let mut rotary = model.rotary_attention(model.converted_pairs())?;
    rotary.scale = model.source.factor("attention.scale")?.unwrap_or(rotary.scale);
    let has_rope = model.source.optional_flag("rope.scaling.finetuned")?.unwrap_or(true);
    model.residual_scale = model.source.factor("residual_scale")?.unwrap_or(1.0);
    model.accept_state_space();

    let x = model.embed_scaled(model.source.factor("embedding_scale")?.unwrap_or(1.0))?;
    let x = model.transformer(
        x,
        |model, x| match (model.lacks("attention.head_count_kv")?, model.has_rope(has_rope)?) {
            (true, _) => model.mamba2(x),
            (false, true) => model.attend(x, &rotary),
            (false, false) => model.attend(x, &Attention { rope: None, ..rotary }),
        },
        super::llama::feed_forward,
    )?;
    let logits = model.logits(x)?;
    model.scale(logits, model.source.factor("logit_scale")?.unwrap_or(1.0).recip())
}
