//! Mamba-2: state-space layers, with no attention and no KV cache.

use crate::gguf::blocks::{Built, Decoder};

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let space = model.state_space()?;
    let mut x = model.embed()?;
    for index in 0..model.layers {
        let layer = format!("blk.{index}");
        let normed = model.norm(&format!("{layer}.attn_norm"), x)?;
        let mixed = model.mix(&layer, normed, &space)?;
        let [mixed, residual] = model.wanted(index, [mixed, x])?;
        let update = model.mixer_output(&layer, mixed, &space)?;
        x = model.add(residual, update)?;
    }
    model.logits(x)
}
