//! The decomposition of pools, as reductions of windows.

use crate::trace::window::{Slide, padded, windows};
use crate::trace::{Expr, Result};
use crate::{Pool, PoolOp, ReduceOp, dims};

pub(super) fn pool<'t>(x: Expr<'t>, pool: &Pool) -> Result<Expr<'t>> {
    let x = if pool.channels_last { x } else { x.channels_last() };
    let slides = pool.window.slides(&x.shape()[1..x.last()])?;
    let fold = |x: Expr<'t>, op, fill| windows(padded(x, &slides, fill), &slides, fill).reduce(op, x.last());
    let wide = x.wide_if_float();
    let y = match pool.op {
        PoolOp::Max => fold(x, ReduceOp::Max, x.lowest()),
        PoolOp::Sum => fold(wide, ReduceOp::Sum, wide.like(0)),
        PoolOp::Average => fold(wide, ReduceOp::Sum, wide.like(0)) / counts(wide, &slides, pool.counts_padding),
    };
    Ok(if pool.channels_last { y } else { y.channels_first() })
}

/// What each window's sum is divided by.
fn counts<'t>(x: Expr<'t>, slides: &[Slide], counts_padding: bool) -> Expr<'t> {
    let is_full = |slide: &Slide| slide.overhang == 0 && (counts_padding || &slide.before + &slide.after == 0.into());
    if slides.iter().all(is_full) {
        return x.like(slides.iter().map(|slide| slide.kernel as f64).product::<f64>());
    }
    let ones = x.like(1).broadcast([&dims![1], &x.shape()[1..x.last()], &dims![1]].concat());
    windows(padded(ones, slides, x.like(i32::from(counts_padding))), slides, x.like(0)).sum(x.last())
}
