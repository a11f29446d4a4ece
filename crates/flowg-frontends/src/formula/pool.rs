//! Pools of `[N, C, spatial..]`, as reductions of windows.

use flowg_ir::ReduceOp::{Max, Min};

use super::window::{Slide, padded, windows};
use flowg_ir::dims;
use flowg_ir::trace::Expr;

/// The windows of `[N, C, spatial..]`. Their elements lie along the axis that is that tensor's last.
fn patches<'g>(x: Expr<'g>, slides: &[Slide], fill: Expr<'g>) -> Expr<'g> {
    windows(padded(x.channels_last(), slides, fill), slides, fill)
}

pub(crate) fn max_pool<'g>(x: Expr<'g>, slides: &[Slide]) -> Expr<'g> {
    patches(x, slides, x.lowest()).reduce(Max, x.last()).channels_first()
}

/// The least of the i32 `labels` among each window's maxima.
pub(crate) fn max_pool_labels<'g>(x: Expr<'g>, slides: &[Slide], labels: Expr<'g>) -> Expr<'g> {
    let values = patches(x, slides, x.lowest());
    let hit = values.eq(values.reduce(Max, x.last()).unsqueeze(x.last())) | values.ne(values);
    hit.select(patches(labels, slides, labels.like(i32::MAX)), i32::MAX).reduce(Min, x.last()).channels_first()
}

pub(crate) fn sum_pool<'g>(x: Expr<'g>, slides: &[Slide]) -> Expr<'g> {
    patches(x, slides, x.like(0)).sum(x.last()).channels_first()
}

pub(crate) fn average_pool<'g>(x: Expr<'g>, slides: &[Slide], counts_padding: bool) -> Expr<'g> {
    let full = |slide: &Slide| slide.overhang == 0 && (counts_padding || &slide.before + &slide.after == 0.into());
    let count = if slides.iter().all(full) {
        x.like(slides.iter().map(|slide| slide.kernel as f64).product::<f64>())
    } else {
        let ones = x.like(1).broadcast([dims![1], x.split_shape(2).1, dims![1]].concat());
        windows(padded(ones, slides, x.like(i32::from(counts_padding))), slides, x.like(0)).sum(x.last())
    };
    (sum_pool(x, slides).channels_last() / count).channels_first()
}
