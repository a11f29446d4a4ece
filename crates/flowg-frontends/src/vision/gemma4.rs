//! Gemma 4: an image keeps its shape, and its patches know their column and row from two tables.
//!
//! The encoder has Gemma's own layers, with a rope along each axis. The unified models have no encoder.

use flowg_ir::DType;
use flowg_ir::trace::{Expr, Result};

use super::{Kind, Tower, global_attention, places, pooled, rotated, squares};
use crate::error::require;
use crate::layers::{Weights, width};

const PATCHES: &str = "v.patch_embd.weight";
const POSITIONS: &str = "v.position_embd.weight";
/// That of PyTorch's layer norms.
const UNIFIED_EPSILON: f64 = 1e-5;

/// The axis of the table of positions that counts places. The other chooses between columns and rows.
fn place_axis(tower: &Tower) -> usize {
    usize::from(tower.kind == Kind::Gemma4 || !tower.is_checkpoint)
}

/// The most cells along a side that the table has positions for.
pub(super) fn longest_side(tower: &Tower, w: &Weights) -> usize {
    w.length(POSITIONS, place_axis(tower)) / if tower.kind == Kind::Gemma4 { tower.merge } else { 1 }
}

fn with_positions<'t>(tower: &Tower, w: &Weights, x: Expr<'t>) -> Expr<'t> {
    let (axis, [row, column]) = (place_axis(tower), places(x));
    let mut shape = [2, 2, width(x)];
    shape[axis] = w.length(POSITIONS, axis);
    let table = w.stored(x.tracer, POSITIONS, &shape);
    let look_up = |which: i32, place: Expr<'t>| {
        let mut indices = [place.like(which); 2];
        indices[axis] = place;
        table.gather(&indices).cast(DType::F32)
    };
    x + look_up(0, column) + look_up(1, row)
}

/// A linear layer, whose input and output are clipped if the model has bounds for them.
fn clipped<'t>(w: &Weights, name: &str, x: Expr<'t>, outputs: usize) -> Expr<'t> {
    let is_clipped = w.has(&format!("{name}.input_min"));
    let clip = |x: Expr<'t>, side: &str| {
        let bound = |end: &str| w.number(x.tracer, &format!("{name}.{side}_{end}"));
        if is_clipped { x.clamp(bound("min"), bound("max")) } else { x }
    };
    clip(w.linear(name, clip(x, "input"), outputs), "output")
}

fn norm<'t>(tower: &Tower, w: &Weights, name: &str, x: Expr<'t>) -> Expr<'t> {
    tower.rms_norm(x, w.beside(&format!("{name}.weight"), x))
}

fn attend<'t>(tower: &Tower, w: &Weights, layer: &str, x: Expr<'t>, [row, column]: [Expr<'t>; 2]) -> Result<Expr<'t>> {
    let head_width = 4 * width(row);
    let kv_heads = w.length(&format!("{layer}.attn_k.weight"), 0) / head_width;
    let [q, k, v] = [('q', tower.heads), ('k', kv_heads), ('v', kv_heads)]
        .map(|(part, heads)| clipped(w, &format!("{layer}.attn_{part}"), x, heads * head_width).unmerge(2, heads));
    let [q, k] = [('q', q), ('k', k)].map(|(part, x)| norm(tower, w, &format!("{layer}.attn_{part}_norm"), x));
    let fits = kv_heads > 0 && tower.heads.is_multiple_of(kv_heads);
    require!(fits, "{layer} cannot have {} heads of {head_width}, and {kv_heads} for keys and values", tower.heads);

    // The first half of a head turns with the column, and the second with the row.
    let half = head_width / 2;
    let turn =
        |x: Expr<'t>| x.tracer.concat(&[rotated(x.slice(3, 0, half), column), rotated(x.slice(3, half, half), row)], 3);
    let [k, v] = [turn(k), tower.rms_norm(v, v.like(1))].map(|x| x.repeat(2, tower.heads / kv_heads));
    Ok(clipped(w, &format!("{layer}.attn_out"), global_attention([turn(q), k, v], 1.0), width(x)))
}

fn feed_forward<'t>(tower: &Tower, w: &Weights, layer: &str, x: Expr<'t>) -> Expr<'t> {
    let hidden = w.length(&format!("{layer}.ffn_up.weight"), 0);
    let [gate, up] = ["gate", "up"].map(|part| clipped(w, &format!("{layer}.ffn_{part}"), x, hidden));
    clipped(w, &format!("{layer}.ffn_down"), (tower.activation)(gate) * up, width(x))
}

fn embed<'t>(tower: &Tower, w: &Weights, cells: Expr<'t>) -> Expr<'t> {
    w.linear("mm.input_projection", tower.rms_norm(cells, cells.like(1)), w.length("mm.input_projection.weight", 0))
}

pub(super) fn forward<'t>(tower: &Tower, w: &Weights, image: Expr<'t>) -> Result<Expr<'t>> {
    let (image, width) = (2.0 * image - 1, w.length(PATCHES, 0));
    let mut x = match tower.is_checkpoint {
        true => w.linear("v.patch_embd", squares(image, tower.patch).merge(2..4), width),
        false => tower.embed_patches(image, w.floats(image.tracer, PATCHES, &[width, 3, tower.patch, tower.patch])),
    };
    x = with_positions(tower, w, x);
    let pairs = w.length("v.blk.0.attn_q_norm.weight", 0).div_ceil(4);
    let angles = places(x).map(|places| tower.angles(places, pairs));
    for layer in tower.layer_names() {
        let norm = |name: &str, x| norm(tower, w, &format!("{layer}.{name}"), x);
        x = x + norm("attn_post_norm", attend(tower, w, &layer, norm("ln1", x), angles)?);
        x = x + norm("ffn_post_norm", feed_forward(tower, w, &layer, norm("ln2", x)));
    }
    let mut cells = pooled(x, tower.merge) * (width as f64).sqrt();
    if w.has("v.std_bias") {
        cells = (cells - w.beside("v.std_bias", cells)) * w.beside("v.std_scale", cells);
    }
    Ok(embed(tower, w, cells))
}

pub(super) fn unified<'t>(tower: &Tower, w: &Weights, image: Expr<'t>) -> Expr<'t> {
    let norm = |number: u32, x| w.layer_norm(&format!("v.patch_norm.{number}"), x, UNIFIED_EPSILON);
    // A converter has put the channels first.
    let cells = squares(image, tower.cell());
    let cells = if tower.is_checkpoint { cells } else { cells.swap_last() }.merge(2..4);
    let x = norm(2, w.affine("v.patch_embd", norm(1, cells), w.length(PATCHES, 0)));
    embed(tower, w, norm(3, with_positions(tower, w, x)))
}
