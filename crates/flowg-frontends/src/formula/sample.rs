//! Reading an image at coordinates that are themselves computed.

use flowg_ir::ReduceOp::{self, Sum};
use flowg_ir::{DType, Dim};

use crate::error::require;
use flowg_ir::trace::{Expr, Result};

/// The whole coordinates around some points on one axis, and their weights. The last axis runs over the taps.
#[derive(Clone, Copy)]
pub(crate) struct Taps<'g> {
    pub at: Expr<'g>,
    pub weights: Expr<'g>,
}

impl<'g> Taps<'g> {
    pub(crate) fn around(points: Expr<'g>, filter: &str) -> Self {
        let points = points.unsqueeze(points.rank());
        let near =
            |count: i32| points.floor() + (points.tracer.count(count, 0, 1) - (count / 2 - 1)).cast(points.dtype());
        match filter {
            "nearest" => Self { at: points.round(), weights: points.like(1) },
            "cubic" | "bicubic" => {
                let (a, d) = (-0.75, (near(4) - points).abs());
                let weights = d.le(1).select(((a + 2.0) * d - (a + 3.0)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a);
                Self { at: near(4), weights }
            }
            _ => Self { at: near(2), weights: 1.0 - (near(2) - points).abs() },
        }
    }

    /// Gives no weight to taps outside the axis.
    pub(crate) fn within(self, length: Dim) -> Self {
        Self { weights: (self.at.ge(0) & self.at.lt(length)).select(self.weights, 0), ..self }
    }
}

/// Folds the weighted taps of `[N, spatial.., C]` into `[points.., C]`. `image` says which of `N` a point reads.
pub(crate) fn interpolate<'g>(x: Expr<'g>, image: Expr<'g>, taps: &[Taps<'g>], fold: ReduceOp) -> Expr<'g> {
    let (points, rank) = (image.rank(), image.rank() + taps.len());
    let (mut indices, mut weights) = (vec![image.along(0, rank)], x.like(1));
    for (axis, taps) in taps.iter().enumerate() {
        let lay = |t: Expr<'g>| t.with_rank(points + 1).regroup(points..points, vec![1.into(); axis]).along(0, rank);
        indices.push(lay(taps.at.cast(DType::I32)));
        weights = weights * lay(taps.weights.cast(x.dtype()));
    }
    (x.gather(&indices) * weights.unsqueeze(rank)).merge(points..rank).reduce(fold, points)
}

/// Reads `[N, C, spatial..]` at the points of a grid, whose coordinates run from -1 to 1. The words are ONNX's.
pub(crate) fn grid_sample<'g>(
    x: Expr<'g>,
    grid: Expr<'g>,
    filter: &str,
    padding: &str,
    corners: bool,
) -> Result<Expr<'g>> {
    let suits = x.rank() > 2
        && grid.rank() == x.rank()
        && x.tracer.assume_equal(&grid.dim(grid.last()), &(x.rank() - 2).into());
    require!(
        suits && x.tracer.assume_equal(&x.dim(0), &grid.dim(0)),
        "the grid {} does not suit {}",
        grid.ty(),
        x.ty()
    );
    let taps = (2..x.rank()).map(|axis| {
        let (unit, length) = (grid.at(grid.last(), x.last() - axis) + 1, grid.like(x.dim(axis)));
        let (low, span) = if corners { (0.0, length - 1) } else { (-0.5, length) };
        let reflect = |at: Expr<'g>| {
            let phase = (at - low).abs() % (span * 2).max(1);
            phase.min(span * 2 - phase).max(0) + low
        };
        let points = (unit * span + 2.0 * low) / 2;
        let taps = Taps::around(points, filter);
        match padding {
            "zeros" => taps.within(x.dim(axis)),
            "border" => taps,
            _ => Taps { at: reflect(taps.at), ..taps },
        }
    });
    let y = interpolate(x.channels_last(), x.tracer.count(grid.dim(0), 0, grid.last()), &taps.collect::<Vec<_>>(), Sum);
    Ok(y.channels_first())
}
