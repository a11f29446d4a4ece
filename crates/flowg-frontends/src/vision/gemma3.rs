//! Gemma 3: SigLIP on a square of fixed size, then an average over each cell, a norm and a projection.

use flowg_ir::trace::{Expr, Result};

use super::{Tower, global_attention, pooled};
use crate::layers::Weights;

const PROJECTION: &str = "mm.input_projection.weight";

pub(super) fn forward<'t>(tower: &Tower, w: &Weights, image: Expr<'t>) -> Result<Expr<'t>> {
    let (tracer, width) = (image.tracer, w.length("v.patch_embd.weight", 0));
    let side = tracer.fixed(&image.dim(0))? as usize / tower.patch;
    let kernel = w.floats(tracer, "v.patch_embd.weight", &[width, 3, tower.patch, tower.patch]);
    let mut x = tower.embed_patches(image, kernel) + w.floats(tracer, "v.patch_embd.bias", &[width]);
    x = x + w.floats(tracer, "v.position_embd.weight", &[side * side, width]).reshape(x.shape());

    let scale = (tower.head_width(width, 1)? as f64).powf(-0.5);
    for layer in tower.layer_names() {
        let parts = tower.project(w, &layer, w.layer_norm(&format!("{layer}.ln1"), x, tower.epsilon));
        x = x + w.affine(&format!("{layer}.attn_out"), global_attention(parts, scale), width);
        x = x + tower.feed_forward(w, &layer, w.layer_norm(&format!("{layer}.ln2"), x, tower.epsilon));
    }
    let cells = pooled(w.layer_norm("v.post_ln", x, tower.epsilon), tower.merge);

    // A converter has added the 1 of Gemma's norms.
    let weight = w.beside("mm.soft_emb_norm.weight", cells) + i32::from(tower.is_checkpoint);
    Ok(tower.rms_norm(cells, weight).matmul(w.floats(tracer, PROJECTION, &[width, w.length(PROJECTION, 1)])))
}
