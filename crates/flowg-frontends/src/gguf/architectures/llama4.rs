//! Llama 4: layers with a rope attend within chunks, and every fourth has none and sees all. A token takes one expert
//! beside a shared one.

use crate::gguf::blocks::{Attention, Built, Decoder, Experts, Gating, Pairs, QkNorm, Temperature};

const CHUNK: usize = 8192;
/// Maverick has no norms of queries and keys. Most files do not say so, and it is known by its number of experts.
const EXPERTS_OF_MAVERICK: usize = 128;

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let has_chunks = model.source.optional_count("attention.sliding_window")? != Some(0);
    let rotary = model.rotary_attention(Pairs::Neighbours)?;
    let usually_norms = model.source.size("expert_count")? != EXPERTS_OF_MAVERICK;
    let norms = model.source.optional_flag("use_qk_norm")?.unwrap_or(usually_norms);
    let norm = if norms { QkNorm::Unweighted } else { QkNorm::None };
    let local = Attention { norm, is_chunked: true, ..model.sliding_attention(&rotary, CHUNK)? };
    let temperature = has_chunks.then_some(Temperature { scale: 0.1, length: CHUNK, offset: 1 });
    let global = Attention { rope: None, temperature, ..rotary };
    let experts = Experts { gating: Gating::Sigmoid, normalizes: false, weighs_inputs: true, ..Experts::default() };
    let step = model.source.optional_count("interleave_moe_layer_step")?.unwrap_or(1);

    let x = model.embed()?;
    let x = model.transformer(
        x,
        |model, x| {
            let attention = if model.has_rope(model.is_within(4) || !has_chunks)? { local } else { global };
            model.attend(x, &model.by_layer(&attention, 4)?)
        },
        |model, x| if model.is_within(step) { model.swiglu(x) } else { model.experts(x, &experts) },
    )?;
    model.logits(x)
}
