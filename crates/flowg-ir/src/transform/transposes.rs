//! The transposes of the operations that are linear in an operand.

use super::replay::length;
use super::zeros_like;
use crate::trace::{Expr, Result};
use crate::{Combiner, Conv, ConvTranspose, Dim, Op, Padding, Precision, ReduceOp};

/// Whether an operation only moves or adds elements.
pub(super) fn moves(op: &Op) -> bool {
    use Op::*;
    let is_view = matches!(op, Broadcast(_) | Reshape(_) | Transpose(_) | Slice { .. } | Concat { .. } | Pad { .. });
    is_view || matches!(op, Select | Cast(_) | Publish(_) | Scan { op: ReduceOp::Sum, .. })
}

/// The cotangent of operand `at` of such an operation, given that of its result.
pub(super) fn moved<'t>(op: &Op, x: &[Expr<'t>], at: usize, d: Expr<'t>) -> Expr<'t> {
    let (own, zero) = (x[at], d.like(0));
    match *op {
        Op::Select if at == 1 => x[0].select(d, zero),
        Op::Select => x[0].select(zero, d),
        Op::Cast(_) => d.cast(own.dtype()),
        Op::Broadcast(_) => {
            let wide = own.with_rank(d.rank());
            let axes: Vec<_> = (0..d.rank()).filter(|&axis| wide.dim(axis) != d.dim(axis)).collect();
            d.wide().fold(ReduceOp::Sum, &axes).reshape(own.shape()).cast(own.dtype())
        }
        Op::Transpose(ref order) => {
            d.transpose((0..order.len()).flat_map(|axis| order.iter().position(|&a| a == axis)))
        }
        Op::Slice { ref len, .. } if len.as_const() == Some(0) => zeros_like(own),
        Op::Slice { axis, ref start, ref len, step } => {
            let (d, first) = if step < 0 { (d.reverse(axis), start + (len - 1) * step) } else { (d, start.clone()) };
            // Each element is followed by the zeros up to the next. An empty slice may start anywhere.
            let d = d.unsqueeze(axis + 1).pad(axis + 1, 0, step.abs() - 1, zero).merge(axis..axis + 2);
            let whole = own.dim(axis);
            let [first, after] = [first.clone(), &whole - first - d.dim(axis)].map(|count| not_negative(&count));
            d.pad(axis, first, after, zero).slice(axis, 0, whole)
        }
        Op::Concat { axis } => d.slice(axis, x[..at].iter().map(|part| part.dim(axis)).sum::<Dim>(), own.dim(axis)),
        Op::Pad { axis, ref before, .. } if at == 0 => d.slice(axis, before, own.dim(axis)),
        Op::Pad { axis, ref before, ref after } => {
            let parts = [d.slice(axis, 0, before), d.slice(axis, before + x[0].dim(axis), after)];
            d.tracer.concat(&parts, axis).wide().flatten().sum(0).cast(own.dtype())
        }
        Op::Scan { op, axis } => d.reverse(axis).scan(op, axis).reverse(axis),
        _ => d.reshape(own.shape()),
    }
}

fn not_negative(count: &Dim) -> Dim {
    if count.lower_bound() >= Some(0) { count.clone() } else { count.maximum(&0.into()) }
}

/// `sum` with the cotangent of a gather's source added. It takes no longer than the gather did.
pub(super) fn gather<'t>(x: &[Expr<'t>], d: Expr<'t>, sum: Expr<'t>) -> Expr<'t> {
    let clamped = |(axis, index): (usize, &Expr<'t>)| index.index().clamp(0, length(d.tracer, &(x[0].dim(axis) - 1)));
    sum.scatter(Combiner::Add, d, &x[1..].iter().enumerate().map(clamped).collect::<Vec<_>>())
}

/// The cotangent of operand `at` of a matmul.
pub(super) fn matmul<'t>(x: &[Expr<'t>], transpose_b: bool, at: usize, d: Expr<'t>) -> Expr<'t> {
    // Cotangents are often too small for f16.
    let product = |a, b, transpose_b| d.tracer.push(Op::MatMul { transpose_b, precision: Precision::Exact }, &[a, b]);
    let rows = |y: Expr<'t>| if x[1].rank() == 2 { y.merge(0..y.last()) } else { y };
    let cotangent = match (at, transpose_b) {
        (0, _) => product(d, x[1], !transpose_b),
        (_, true) => product(rows(d).swap_last(), rows(x[0]), false),
        (_, false) => product(rows(x[0]).swap_last(), rows(d), false),
    };
    cotangent.cast(x[at].dtype())
}

/// The cotangent of a convolution's image.
pub(super) fn convolved<'t>(x: &[Expr<'t>], conv: &Conv, d: Expr<'t>) -> Result<Expr<'t>> {
    let shape = x[0].shape();
    let lengths = if conv.channels_last { &shape[1..shape.len() - 1] } else { &shape[2..] };
    let starts: Vec<_> = conv.window.slides(lengths)?.into_iter().map(|slide| slide.before).collect();
    let window = conv.window.clone().pads([]).padding(Padding::Explicit).ceil(false);
    let conv = conv.clone().window(window).precision(Precision::Exact);
    let attributes = ConvTranspose::default().conv(conv).starts(starts).lengths(lengths);
    Ok(d.tracer.push(Op::ConvTranspose(attributes.into()), &[d, x[1]]).cast(x[0].dtype()))
}
