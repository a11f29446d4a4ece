//! The attention operators of `com.microsoft`.

use flowg_ir::Dim;

use super::attention::{extended, join_heads, mix, rotate, scores, soft_capped, split_heads};
use super::{Expr, Node, Operator, Result, dims, many, one, plus};
use crate::error::{refuse, require};
use crate::formula::index::checked;
use crate::formula::linear::matmul;
use crate::formula::slice::parts;

/// The attributes of attention that projects its input.
pub(super) const PROJECTED: &str =
    "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes scale unidirectional";

pub(super) const OPERATORS: &[Operator] = &[
    many("Attention", PROJECTED, projected_attention).wide(),
    many("MultiHeadAttention", "mask_filter_value num_heads scale unidirectional", multi_head_attention).wide(),
    many(
        "GroupQueryAttention",
        "do_rotary kv_num_heads local_window_size num_heads qk_output rotary_interleaved scale smooth_softmax softcap",
        group_query_attention,
    )
    .wide(),
    one("RotaryEmbedding", "interleaved is_packed_batching num_heads rotary_embedding_dim scale", rotary_embedding)
        .wide(),
];

/// Refuses flags and inputs that select a form with no lowering.
pub(super) fn without(n: &Node<'_>, flags: &[&str], inputs_from: usize) -> Result<()> {
    if let Some(flag) = flags.iter().find(|flag| n.int(flag, 0) > 0) {
        refuse!(Unsupported, "attribute {flag:?} is supported only as 0");
    }
    match (inputs_from..n.items.len()).find(|&index| n.has(index)) {
        Some(index) => refuse!(Unsupported, "input {index} is not supported"),
        None => Ok(()),
    }
}

fn stated_scale(n: &Node<'_>) -> Option<f64> {
    n.maybe_float("scale").filter(|&scale| scale != 0.0)
}

/// Attention under a mask that holds each sequence's length, or a flag for each key, or one for each query and key.
fn attend<'g>(
    n: &Node<'g>,
    [q, k, v]: [Expr<'g>; 3],
    mask: Option<Expr<'g>>,
    bias: Option<Expr<'g>>,
) -> Result<Expr<'g>> {
    let mut scores = plus(scores(q, k, stated_scale(n)), bias);
    let (key, batch) = (scores.positions(3), q.dim(0));
    if let Some(mask) = mask.map(Expr::index) {
        let bound = |first: Dim| mask.slice(0, first, &batch).along(0, 4);
        let visible = match mask.rank() {
            1 if n.tracer.assume_equal(&mask.dim(0), &batch) => key.lt(bound(0.into())),
            1 if mask.dim(0) == &batch * 2 => key.lt(bound(0.into())) & key.ge(bound(batch.clone())),
            2 => mask.gt(0).unsqueeze(1).unsqueeze(1),
            3 => mask.gt(0).unsqueeze(1),
            _ => refuse!(Unsupported, "a mask of {} is not supported", mask.ty()),
        };
        scores = scores + visible.select(scores.like(0), n.float("mask_filter_value", -10000.0));
    }
    if n.flag("unidirectional") {
        scores = key.le(scores.positions(2) + (k.dim(2) - q.dim(2))).select(scores, f64::from(f32::MIN));
    }
    Ok(join_heads(mix(scores.softmax(3), v)))
}

fn projected_attention<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    without(n, &["do_rotary", "past_present_share_buffer"], 6)?;
    let projections = plus(matmul(n.input(0), n.input(1))?, n.optional(2));
    attend_to_projections(n, projections, [3, 4].map(|index| n.optional(index)), n.optional(5))
}

/// Attention among queries, keys and values that lie side by side, and the next KV cache if the node wants it.
pub(super) fn attend_to_projections<'g>(
    n: &Node<'g>,
    projections: Expr<'g>,
    [mask, past]: [Option<Expr<'g>>; 2],
    bias: Option<Expr<'g>>,
) -> Result<Vec<Expr<'g>>> {
    let (heads, [_, _, width]) = (n.positive("num_heads", None)?, projections.dims()?);
    let stated = n.ints("qkv_hidden_sizes").map(|sizes| sizes.into_iter().map(Dim::from).collect());
    let widths = stated.unwrap_or_else(|| vec![width.floor_div(&3.into()); 3]);
    let [q, k, v] = parts(projections, 2, &widths)?[..] else {
        refuse!(Malformed, "attribute \"qkv_hidden_sizes\" must hold 3 numbers");
    };
    let [k, v] = [(k, 0), (v, 1)].map(|(x, i)| extended(past.map(|past| past.at(0, i)), split_heads(x, heads)));
    let y = attend(n, [split_heads(q, heads), k, v], mask, bias)?;
    Ok(if n.wants(1) { vec![y, n.tracer.stack(&[k, v], 0)] } else { vec![y] })
}

fn multi_head_attention<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    without(n, &[], 8)?;
    if n.input(0).rank() != 3 || !n.has(2) {
        refuse!(Unsupported, "packed queries, keys and values are not supported");
    }
    let (heads, width) = (n.positive("num_heads", None)?, n.input(0).dim(2));
    let [q, k, v] = [0, 1, 2].map(|index| match n.input(index) {
        x if x.rank() == 4 => x,
        x => split_heads(plus(x, n.optional(3).map(|bias| bias.slice(0, &width * index as i64, x.dim(2)))), heads),
    });
    let (k, v) = (extended(n.optional(6), k), extended(n.optional(7), v));
    Ok(vec![attend(n, [q, k, v], n.optional(4), n.optional(5))?, k, v])
}

fn group_query_attention<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    without(n, &["qk_output", "smooth_softmax"], 11)?;
    let (heads, kv_heads, [_, new, _]) =
        (n.positive("num_heads", None)?, n.positive("kv_num_heads", None)?, n.input(0).dims()?);
    let [mut q, mut k, v] = if n.has(1) {
        [(0, heads), (1, kv_heads), (2, kv_heads)].map(|(index, heads)| split_heads(n.input(index), heads))
    } else {
        let packed = split_heads(n.input(0), heads + 2 * kv_heads);
        [(0, heads), (heads, kv_heads), (heads + kv_heads, kv_heads)]
            .map(|(first, count)| packed.slice(1, first, count))
    };
    // A layer that borrows another's KV cache brings no keys of its own.
    let (added, lacking) = (k.dim(2), &new - k.dim(2));
    let is_sound = n.tracer.assume(&lacking) && n.tracer.assume(&(&lacking * &added * -1));
    require!(is_sound, "{new} queries need as many new keys or none, not {added}");
    // Input 5 holds the last position of each sequence. A first prompt may be padded behind, and still starts at 0.
    let last = n.input(5).index().flatten();
    let start = |count: &Dim| (last + 1 - count.clone()).max(0);
    let position = start(&new).unsqueeze(1) + n.tracer.count(&new, 1, 2);
    if n.flag("do_rotary") {
        let rows = checked(n.optional(9).unwrap_or(position), n.input(7).dim(0))?;
        let table = |index, x: Expr<'g>| n.input(index).gather(&[rows]).slice(1, 0, x.dim(2));
        [q, k] = [q, k].map(|x| rotate(x, table(7, x), table(8, x), n.flag("rotary_interleaved")));
    }
    let (total, kept) = (n.input(6).size()?, n.optional(3).map_or(0.into(), |past| past.dim(2)));
    let length = if n.tracer.assume(&(&total - &kept)) { total } else { kept };
    checked(n.input(5), length.clone())?;
    let slot = n.tracer.count(&length, 2, 3) - start(&added).along(0, 3);
    let [k, v] = [(k, 3), (v, 4)].map(|(x, past)| {
        // Slots past the new ones are clamped to a row of zeros.
        let x = x.fit(&k.shape()).pad(2, 0, 1, x.like(0));
        let fresh = x.gather(&[n.tracer.count(x.dim(0), 0, 3), n.tracer.count(x.dim(1), 1, 3), slot]);
        let old = n.optional(past).map_or(x.like(0), |past| past.pad(2, 0, &length - past.dim(2), x.like(0)));
        slot.lt(0).unsqueeze(3).select(old, fresh)
    });
    let scores = plus(soft_capped(scores(q, k, stated_scale(n)), n.float("softcap", 0.0)), n.optional(10));
    let (newest, key) = (position.min(last.unsqueeze(1)).unsqueeze(1).unsqueeze(3), scores.positions(3));
    let window = n.int("local_window_size", -1).min(i32::MAX.into());
    let oldest = (window > 0).then(|| position.unsqueeze(1).unsqueeze(3) - (window - 1));
    let visible = oldest.map_or(key.le(newest), |oldest| key.le(newest) & key.ge(oldest));
    let y = mix(visible.select(scores, scores.lowest()).softmax(3), v);
    // Far into the padding, a window holds no key.
    Ok(vec![join_heads(oldest.map_or(y, |oldest| oldest.le(newest).select(y, 0))), k, v])
}

fn rotary_embedding<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    without(n, &["is_packed_batching"], 4)?;
    require!(n.float("scale", 1.0) == 1.0, "attribute \"scale\" is supported only as 1");
    let (x, ids, rotated) = (n.input(0), n.input(1).index(), n.input(2).dim(1) * 2);
    let by_head = match n.int("num_heads", 0) {
        _ if x.rank() != 3 => x,
        0 => split_heads(x, n.tracer.fixed(&x.dim(2).floor_div(&rotated))?),
        heads => split_heads(x, heads),
    };
    // A single id is the position of the first token.
    let positions = if ids.rank() < 2 { ids.scalar() + n.tracer.count(by_head.dim(2), 1, 2) } else { ids };
    let positions = checked(positions, n.input(2).dim(0))?;
    let [cos, sin] =
        [2, 3].map(|table| n.input(table).gather(&[positions.fit(&dims![positions.dim(0), by_head.dim(2)])]));
    let y = rotate(by_head, cos, sin, n.flag("interleaved"));
    Ok(if x.rank() == 3 { join_heads(y) } else { y })
}
