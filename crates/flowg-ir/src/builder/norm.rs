//! The decompositions of norms that take off the mean. What is left is an RMS norm, which back ends may have whole.

use crate::trace::{Expr, Result};
use crate::{GroupNorm, LayerNorm, Op, Real, RmsNorm};

/// Mean 0 and variance 1 over the axes from `axis` on, times a weight for all their elements.
fn standardized<'t>(x: Expr<'t>, axis: usize, weight: Expr<'t>, epsilon: Real) -> Expr<'t> {
    let rows = (x - x.mean(&Vec::from_iter(axis..x.rank()))).merge(axis..x.rank());
    let operands = [rows, weight.broadcast([rows.dim(axis)])];
    x.tracer.push(Op::RmsNorm(RmsNorm::default().epsilon(epsilon)), &operands).reshape(x.shape())
}

pub(super) fn layer_norm<'t>(operands: &[Expr<'t>], norm: &LayerNorm) -> Result<Expr<'t>> {
    let x = operands[0].wide();
    let y = standardized(x, x.last(), operands[1].cast(x.dtype()), norm.epsilon);
    Ok(operands.get(2).map_or(y, |bias| y + bias.cast(x.dtype())))
}

pub(super) fn group_norm<'t>(operands: &[Expr<'t>], norm: &GroupNorm) -> Result<Expr<'t>> {
    let x = operands[0].wide();
    let grouped = if norm.groups == 0 { x.unsqueeze(2) } else { x.unmerge(1, i64::from(norm.groups)) };
    let unit = standardized(grouped, 2, x.like(1), norm.epsilon).reshape(x.shape());
    let per_channel = |index: usize| operands.get(index).map(|each| each.cast(x.dtype()).along(1, x.rank()));
    let scaled = per_channel(1).map_or(unit, |weight| unit * weight);
    Ok(per_channel(2).map_or(scaled, |bias| scaled + bias))
}
