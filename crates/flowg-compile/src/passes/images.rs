//! Rewrites work on images so that neighbouring threads, or lanes, take neighbouring channels.

use flowg_ir::trace::Expr;
use flowg_ir::trace::window::{padded, windows};
use flowg_ir::{Conv, DType, Dim, FunctionGraph, GroupNorm, Module, Op, Result, Rewriter, Value, rewrite};

use super::canonicalize::is_channels_first;
use crate::Target;

/// The fewest elements in a group of a norm for which its further dispatches pay.
const LARGE_GROUP: i64 = 4096;
/// The most channels in a group of a convolution that would leave a matmul's tiles nearly empty.
const NARROW_GROUP: i64 = 16;

pub(super) fn channels_last(module: &mut Module, graph: &FunctionGraph, target: &Target) -> Result<FunctionGraph> {
    rewrite(module, graph, |r| {
        let operands = r.operands().to_vec();
        let Some(&x) = operands.first().filter(|&&x| r.ty(x).dtype() == DType::F32) else { return Ok(None) };
        match (r.op(), image_under(r, x)) {
            (Op::GroupNorm(norm), Some(image)) => group_norm(r, norm, image, &operands),
            (&Op::Reduce { op, axis: 2 }, Some(image)) if is_by_channel(r, x, image) => {
                let [count, channels, places] = [0, 1, 2].map(|axis| r.ty(x).shape()[axis].clone());
                let rows = r.reshape(image, [count, places, channels])?;
                Ok(Some(vec![r.reduce(op, rows, 1)?]))
            }
            (Op::Conv(conv), _) if target.subgroup > 1 => narrow_groups(r, conv, &operands),
            _ => Ok(None),
        }
    })
}

/// The `[N, .., C]` that `value` is as `[N, C, ..]`, perhaps reshaped after its first axis.
fn image_under(r: &Rewriter<'_>, value: Value) -> Option<Value> {
    let node = r.producer(value)?;
    let source = *node.operands().first()?;
    match node.op() {
        Op::Reshape(to) if to.first() == r.ty(source).shape().first() => image_under(r, source),
        Op::Transpose(order) if is_channels_first(order) => Some(source),
        _ => None,
    }
}

/// Whether `x` is `[N, C, places]` of an image.
fn is_by_channel(r: &Rewriter<'_>, x: Value, image: Value) -> bool {
    r.ty(x).rank() == 3 && r.ty(image).shape().last() == r.ty(x).shape().get(1)
}

/// Sums each channel over its places, and only then each group over its channels.
fn group_norm(r: &mut Rewriter<'_>, norm: &GroupNorm, image: Value, operands: &[Value]) -> Result<Option<Vec<Value>>> {
    let shape = r.ty(operands[0]).shape().to_vec();
    let channels = r.ty(image).shape().last().and_then(Dim::as_const).unwrap_or(0);
    let groups = if norm.groups == 0 { shape[1].as_const().unwrap_or(0) } else { norm.groups.into() };
    let is_small = shape[1..].iter().product::<Dim>().as_const().is_some_and(|count| count < groups * LARGE_GROUP);
    let has_whole_channels = shape[1].as_const().is_some_and(|parts| parts > 0 && channels % parts == 0);
    if channels == 0 || groups == 0 || !has_whole_channels || is_small {
        return Ok(None);
    }
    let epsilon = f64::from(norm.epsilon.get());
    let normalized = r.traced(&[&[image], &operands[1..]].concat(), |given| {
        let rows = given[0].merge(1..given[0].last());
        let mean = |x| mean_of_groups(x, groups);
        let centered = rows - mean(rows);
        let unit = centered * (mean(centered * centered) + epsilon).rsqrt();
        let per_channel = |index: usize| {
            given.get(index).map(|each| each.cast(DType::F32).repeat(0, Dim::from(channels).floor_div(&shape[1])))
        };
        let scaled = per_channel(1).map_or(unit, |weight| unit * weight);
        vec![per_channel(2).map_or(scaled, |bias| scaled + bias).reshape(given[0].shape())]
    })?[0];
    let rank = r.ty(image).rank();
    let first = r.transpose(normalized, &[0, rank - 1].into_iter().chain(1..rank - 1).collect::<Vec<_>>())?;
    Ok(Some(vec![r.reshape(first, shape)?]))
}

/// From `[N, places, C]` to `[N, 1, C]`, in which each channel has the mean of its group.
fn mean_of_groups(x: Expr<'_>, groups: i64) -> Expr<'_> {
    let each = x.dim(2).floor_div(&groups.into());
    (x.sum(1).unmerge(1, groups).sum(2) / (x.dim(1) * &each)).repeat(1, each).unsqueeze(1)
}

/// A convolution with a few channels to a group, as a sum for each result, which is what a depthwise one is.
fn narrow_groups(r: &mut Rewriter<'_>, conv: &Conv, operands: &[Value]) -> Result<Option<Vec<Value>>> {
    let (shape, groups) = (r.ty(operands[0]).shape().to_vec(), i64::from(conv.groups));
    let is_narrow =
        shape[shape.len() - 1].as_const().is_some_and(|channels| (2..=NARROW_GROUP).contains(&(channels / groups)));
    let slides = conv.window.slides(&shape[1..shape.len() - 1]);
    let (true, Ok(slides)) = (conv.channels_last && groups > 1 && is_narrow, slides) else { return Ok(None) };
    let summed = r.traced(operands, |given| {
        let (x, zero, within) = (given[0], given[0].like(0), given[0].last());
        let weights = given[1].cast(DType::F32).transpose(conv.layout.inverse_order(x.rank()));
        let columns = weights.transpose((2..x.rank()).chain([1, 0])).merge(0..within);
        let patches = windows(padded(x, &slides, zero), &slides, zero).unmerge(within + 1, groups).swap_last();
        let patches = patches.merge(within..within + 2).repeat(within + 1, weights.dim(0).floor_div(&groups.into()));
        let sums = (patches * columns).sum(within);
        vec![given.get(2).map_or(sums, |bias| sums + bias.cast(DType::F32))]
    });
    summed.map(Some)
}
