//! The operators of torchvision that detectors end with.

use flowg_ir::ReduceOp::{Max, Min};
use flowg_ir::{DType, Dim};

use super::{Call, Expr, Operator, Result, dims, one};
use crate::formula::search::true_at;

pub(super) const OPERATORS: &[Operator] = &[one("torch.ops.torchvision.nms.default", non_max_suppression)];

/// The largest number of a type that is not above `limit`. Both are passed by the same numbers of that type.
fn rounded_down(limit: f64, dtype: DType) -> f64 {
    match limit as f32 {
        _ if dtype == DType::F64 => limit,
        near if f64::from(near) > limit => near.next_down().into(),
        near => near.into(),
    }
}

/// Each iteration keeps the best box that is left, and strikes out those that overlap it.
fn non_max_suppression<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (scores, threshold) = (c.tensor("scores"), c.float("iou_threshold", 0.0));
    let ([count], order) = (scores.dims()?, scores.argsort(0, true));
    let boxes = c.tensor("dets").fit(&dims![count, 4]).wide().gather(&[order]);
    if count.as_const() == Some(0) {
        return Ok(order);
    }
    let (low, high, each) = (boxes.slice(1, 0, 2), boxes.slice(1, 2, 2), order.positions(0));
    let area = |sides: Expr<'g>| sides.at(sides.last(), 0) * sides.at(sides.last(), 1);
    let all = c.tracer.literal(1, DType::Bool).broadcast([&count]);
    let iteration = || {
        let [left, kept] = [all, all].map(|flags| c.tracer.parameter(flags.ty()));
        let best = left.select(each, count.clone()).reduce(Min, 0);
        let [best_low, best_high] = [low, high].map(|corner| corner.gather(&[best]));
        let shared = area((high.min(best_high) - low.max(best_low)).max(0));
        let overlap = shared / (area(best_high - best_low) + area(high - low) - shared);
        let still = left & each.ne(best) & !overlap.gt(rounded_down(threshold, overlap.dtype()));
        Ok([vec![left, kept], vec![still.reduce(Max, 0), still, kept | each.eq(best)]])
    };
    let first = vec![each.like(count.clone()).gt(0), all, c.tracer.zeros(DType::Bool, [&count])];
    let kept = c.tracer.repeat(iteration, |_| (first, Dim::default()))?[1];
    Ok(order.gather(&[true_at(kept)?]))
}
