//! What ONNX's operators and PyTorch's have in common, as functions of a tracer's tensors.

pub(crate) mod activation;
pub(crate) mod conv;
pub(crate) mod index;
pub(crate) mod linear;
pub(crate) mod norm;
pub(crate) mod pool;
pub(crate) mod recurrent;
pub(crate) mod reduce;
pub(crate) mod resize;
pub(crate) mod sample;
pub(crate) mod search;
pub(crate) mod signal;
pub(crate) mod slice;
pub(crate) mod transcendental;
pub(crate) mod window;

use crate::error::require;
use flowg_ir::trace::{Expr, Result};

/// An axis that may count from the end.
pub(crate) fn axis_of(axis: i64, rank: usize) -> Result<usize> {
    require!((-(rank as i64)..rank as i64).contains(&axis), "there is no axis {axis} at rank {rank}");
    Ok(axis.rem_euclid(rank as i64) as usize)
}

/// Distinct axes that may count from the end.
pub(crate) fn axes_of(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    require!(axes.len() <= rank, "{} axes are too many for rank {rank}", axes.len());
    let axes = axes.iter().map(|&axis| axis_of(axis, rank)).collect::<Result<Vec<_>>>()?;
    require!((1..axes.len()).all(|i| !axes[..i].contains(&axes[i])), "an axis is named twice in {axes:?}");
    Ok(axes)
}

/// `x + y`, if there is a `y`.
pub(crate) fn plus<'g>(x: Expr<'g>, y: Option<Expr<'g>>) -> Expr<'g> {
    y.map_or(x, |y| x + y)
}
