//! Granite: Llama with multipliers for embeddings, scores, updates and logits. In the hybrid models, the layers without
//! key-value heads are Mamba-2.

use flowg_ir::Value;

use crate::gguf::blocks::{Attention, Built, Decoder, Experts};

/// A checkpoint's shared expert has its gate and what that gates in one matrix, and may be the only expert.
fn feed_forward(model: &mut Decoder<'_>, x: Value) -> Built {
    if model.has("ffn_gate_up_shexp") {
        let hidden = model.outputs_of("ffn_gate_up_shexp")? / 2;
        model.split("ffn_gate_up_shexp", &[("ffn_gate_shexp", hidden), ("ffn_up_shexp", hidden)])?;
    }
    let alone = if model.has_experts()? { None } else { model.shared_expert(x, &Experts::default())? };
    alone.map_or_else(|| super::llama::feed_forward(model, x), Ok)
}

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
        feed_forward,
    )?;
    let logits = model.logits(x)?;
    model.scale(logits, model.source.factor("logit_scale")?.unwrap_or(1.0).recip())
}
