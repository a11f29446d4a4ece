//! Mamba-2: state-space layers, with no attention and no KV cache.

use crate::gguf::blocks::{Built, Decoder};

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let x = model.embed()?;
    let x = model.stack(x, |model, x| model.residual("attn_norm", x, Decoder::mamba2))?;
    model.logits(x)
}
