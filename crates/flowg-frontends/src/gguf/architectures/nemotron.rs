//! Nemotron-H: each layer is one of Mamba-2, attention without a rope, and a perceptron or experts with a squared ReLU.

use flowg_ir::Value;

use crate::gguf::blocks::{Activation, Built, Decoder, Experts, Gating};

/// The routed experts may work in a narrower, latent space.
fn experts(model: &mut Decoder<'_>, x: Value) -> Built {
    let (gating, activation) = (Gating::Sigmoid, Activation::SquaredRelu);
    let experts = Experts { gating, normalizes: false, activation, is_gated: false, ..Experts::default() };
    let Some(width @ 1..) = model.source.optional_count("moe_latent_size")? else { return model.experts(x, &experts) };
    let (scores, latent) = (model.router(x)?, model.linear("ffn_latent_down", x, width)?);
    let routed = model.routed_experts(latent, scores, &experts, width)?;
    let routed = model.linear("ffn_latent_up", routed, model.width)?;
    model.shared_expert(x, &experts)?.map_or(Ok(routed), |shared| model.add(routed, shared))
}

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let attention = model.attention()?;
    model.source.accept(&["rope.dimension_count", "rope.freq_base", "attention.rope_pattern"]);
    let x = model.embed()?;
    let x = model.stack(x, |model, x| {
        model.residual("attn_norm", x, |model, x| {
            match (model.lacks("feed_forward_length")?, model.lacks("attention.head_count_kv")?) {
                (true, true) => model.mamba2(x),
                (true, false) => model.attend(x, &attention),
                _ if model.has("ffn_gate_inp") => experts(model, x),
                _ => model.perceptron(x, Activation::SquaredRelu),
            }
        })
    })?;
    model.logits(x)
}
