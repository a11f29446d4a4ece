//! Pools of `[N, C, spatial..]`.

use flowg_ir::ReduceOp::{Max, Min};
use flowg_ir::trace::window::{padded, windows};
use flowg_ir::trace::{Expr, Result};
use flowg_ir::{Op, Pool, PoolOp, Window};

use super::window::slides;

fn pooled(x: Expr<'_>, pool: Pool) -> Result<Expr<'_>> {
    slides(x.tracer, &pool.window, &x.split_shape(2).1)?;
    Ok(x.channels_last().apply(Op::Pool(pool.channels_last(true).into())).channels_first())
}

pub(crate) fn max_pool(x: Expr<'_>, window: Window) -> Result<Expr<'_>> {
    pooled(x, Pool::default().window(window))
}

pub(crate) fn sum_pool(x: Expr<'_>, window: Window) -> Result<Expr<'_>> {
    pooled(x, Pool::default().op(PoolOp::Sum).window(window))
}

pub(crate) fn average_pool(x: Expr<'_>, window: Window, counts_padding: bool) -> Result<Expr<'_>> {
    pooled(x, Pool::default().op(PoolOp::Average).window(window).counts_padding(counts_padding))
}

/// The least of the i32 `labels` among each window's maxima.
pub(crate) fn max_pool_labels<'g>(x: Expr<'g>, window: &Window, labels: Expr<'g>) -> Result<Expr<'g>> {
    let (slides, within) = (slides(x.tracer, window, &x.split_shape(2).1)?, x.last());
    let patches = |x: Expr<'g>, fill| windows(padded(x.channels_last(), &slides, fill), &slides, fill);
    let values = patches(x, x.lowest());
    let hit = values.eq(values.reduce(Max, within).unsqueeze(within)) | values.ne(values);
    Ok(hit.select(patches(labels, labels.like(i32::MAX)), i32::MAX).reduce(Min, within).channels_first())
}
