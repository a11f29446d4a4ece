//! Qwen-VL: a transformer over the patches of an image of any size, with a rope along both axes, and a network that merges
//! the patches of each cell.
//!
//! Qwen2.5-VL has RMS norms and gates, and most of its layers attend within windows. Qwen3-VL and Qwen3.5 add learned
//! positions, and may merge the patches of some inner layers too (DeepStack).

use flowg_ir::trace::{Expr, Result};
use flowg_ir::{Coordinates, Interpolation, Op, Resize, dims};

use super::{Kind, Tower, global_attention, places, rotated, squares};
use crate::error::require;
use crate::formula::activation::gelu;
use crate::layers::{Weights, attention, width};

const PATCHES: &str = "v.patch_embd.weight";
const POSITIONS: &str = "v.position_embd.weight";

/// The kernel spans several frames of a video, and an image is the same in each.
fn kernel<'t>(tower: &Tower, w: &Weights, image: Expr<'t>) -> Expr<'t> {
    let (tracer, width, side) = (image.tracer, w.length(PATCHES, 0), tower.patch);
    if tower.is_checkpoint {
        return w.floats(tracer, PATCHES, &[width, 3, w.length(PATCHES, 2), side, side]).sum(2);
    }
    let [first, second] =
        [PATCHES, "v.patch_embd.weight.1"].map(|name| w.floats(tracer, name, &[width, 3, side, side]));
    first + second
}

/// The square of learned positions, stretched over the patches.
fn positions<'t>(w: &Weights, x: Expr<'t>) -> Expr<'t> {
    let side = w.length(POSITIONS, 0).isqrt();
    let table = w.floats(x.tracer, POSITIONS, &[side * side, width(x)]).reshape([side, side, width(x)]);
    let resize = Resize::default().interpolation(Interpolation::Linear).coordinates(Coordinates::AlignCorners);
    table.apply(Op::Resize(resize.axes(vec![0, 1]).lengths(x.split_shape(2).0).into()))
}

fn norm<'t>(tower: &Tower, w: &Weights, name: &str, x: Expr<'t>) -> Expr<'t> {
    match tower.kind {
        Kind::Qwen25 => tower.rms_norm(x, w.beside(&format!("{name}.weight"), x)),
        _ => w.layer_norm(name, x, tower.epsilon),
    }
}

/// Attention within squares of `side` patches. Those at the right and at the bottom may be cut short.
fn window_attention<'t>(parts: [Expr<'t>; 3], scale: f64, side: usize) -> Expr<'t> {
    let [height, breadth] = [0, 1].map(|axis| parts[0].dim(axis));
    let [rows, columns] = [&height, &breadth].map(|length| length.ceil_div(&side.into()));
    let [tall, wide] = [&rows, &columns].map(|count| count * side as i64);
    let windows = |x: Expr<'t>| {
        let padded = x.pad(0, 0, &tall - &height, x.like(0)).pad(1, 0, &wide - &breadth, x.like(0));
        squares(padded, side).merge(0..2)
    };
    let is_patch = windows(parts[0].like(1).broadcast(dims![height, breadth])).gt(0);
    let mixed = attention(parts.map(windows), scale, Some(is_patch.unsqueeze(1).unsqueeze(1)));
    let whole = mixed.regroup(0..2, dims![rows, columns, side, side]).move_axis(2, 1).regroup(0..4, dims![tall, wide]);
    whole.slice(0, 0, height).slice(1, 0, breadth)
}

/// A row for the language model, from all the features of a cell.
fn merge<'t>(w: &Weights, [first, second]: [&str; 2], cells: Expr<'t>) -> Expr<'t> {
    w.affine(second, gelu(w.affine(first, cells, width(cells))), w.length(&format!("{second}.weight"), 0))
}

pub(super) fn forward<'t>(tower: &Tower, w: &Weights, image: Expr<'t>) -> Result<Expr<'t>> {
    let mut x = tower.embed_patches(image, kernel(tower, w, image));
    if tower.kind == Kind::Qwen3 {
        x = x + w.beside("v.patch_embd.bias", x) + positions(w, x);
    }
    let (head_width, window) = (tower.head_width(width(x), 4)?, tower.window / tower.cell() * tower.merge);
    require!(tower.kind != Kind::Qwen25 || window > 0, "a window of {} pixels holds no cell", tower.window);
    let angles = x.tracer.concat(&places(x).map(|places| tower.angles(places, head_width / 4)), 2);
    let (scale, cells) = ((head_width as f64).powf(-0.5), |x: Expr<'t>| squares(x, tower.merge).merge(2..4));

    let mut rows = Vec::new();
    for (index, layer) in tower.layer_names().enumerate() {
        let [q, k, v] = tower.project(w, &layer, norm(tower, w, &format!("{layer}.ln1"), x));
        let parts = [rotated(q, angles), rotated(k, angles), v];
        let is_global = tower.kind != Kind::Qwen25 || tower.global_layers.contains(&index);
        let mixed = if is_global { global_attention(parts, scale) } else { window_attention(parts, scale, window) };
        x = x + w.affine(&format!("{layer}.attn_out"), mixed, width(x));
        x = x + tower.feed_forward(w, &layer, norm(tower, w, &format!("{layer}.ln2"), x));
        if tower.deepstack.contains(&index) {
            let [normed, first, second] = ["norm", "fc1", "fc2"].map(|part| format!("v.deepstack.{index}.{part}"));
            rows.push(merge(w, [&first, &second], norm(tower, w, &normed, cells(x))));
        }
    }
    rows.insert(0, merge(w, ["mm.0", "mm.2"], cells(norm(tower, w, "v.post_ln", x))));
    Ok(x.tracer.concat(&rows, 2))
}
