//! Sorting and selection. Where the data decides the size of a result, that size is measured.

use flowg_ir::DType;
use flowg_ir::ReduceOp::{Max, Sum};

use super::iteration::{Iteration, Repetition, as_items};
use super::{Expr, Item, Node, Operator, Result, dims, many, one};
use crate::error::require;
use crate::formula::index::counts;
use crate::formula::reduce::argmax;
use crate::formula::search::{true_at, unravel};

pub(super) const OPERATORS: &[Operator] = &[
    many("TopK", "axis k largest sorted", top_k),
    one("NonZero", "", non_zero),
    one("Compress", "axis", compress),
    many("Unique", "axis sorted", unique),
    one("NonMaxSuppression", "center_point_box", non_max_suppression),
];

fn top_k<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (x, axis) = (n.input(0), n.axis(-1, n.input(0).rank())?);
    let k = match n.computed(1) {
        Some(k) => n.tracer.measure(counts(k.scalar(), x.dim(axis), "k"), &x.dim(axis))?,
        None if n.has(1) => n.input(1).size()?,
        None => n.required_int("k")?.into(),
    };
    require!(
        n.computed(1).is_some() || n.tracer.assume(&(x.dim(axis) - &k)),
        "axis {axis} of {} has fewer than {k} elements",
        x.ty()
    );
    let indices = x.argsort(axis, n.int("largest", 1) != 0).slice(axis, 0, k);
    Ok(vec![x.gather(&indices.coordinates(axis)), indices.cast(DType::I64)])
}

fn non_zero<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let x = n.input(0).with_rank(1);
    let coordinates = n.tracer.stack(&unravel(true_at(x.flatten().cast(DType::Bool))?, x), 0);
    Ok(coordinates.slice(0, 0, n.input(0).rank()).cast(DType::I64))
}

/// The first input and its `axis`; without that attribute, the flattened input.
fn flat_or_along<'g>(n: &Node<'g>) -> Result<(Expr<'g>, usize)> {
    Ok(if n.maybe_int("axis").is_some() {
        (n.input(0), n.axis(0, n.input(0).rank())?)
    } else {
        (n.input(0).flatten(), 0)
    })
}

fn compress<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let ((x, axis), [length]) = (flat_or_along(n)?, n.input(1).dims()?);
    Ok(x.take(axis, true_at(n.input(1).slice(0, 0, length.minimum(&x.dim(axis))))?))
}

fn unique<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (x, axis) = flat_or_along(n)?;
    let (rows, length) = (x.move_axis(axis, 0).merge(1..x.rank()), x.dim(axis));
    let each = n.tracer.count(&length, 0, 1);
    // Stable sorts from the last column to the first put the rows in lexical order.
    let columns = rows.reverse(1).transpose([1, 0]);
    let iteration = |number: Expr<'g>, order: Vec<Item<'g>>| {
        let order = order[0].tensor()?;
        let column = if rows.dim(1) == 1.into() { rows.squeeze(1) } else { columns.gather(&[number]) };
        let order = order.gather(&[column.gather(&[order]).argsort(0, false)]);
        Ok(Iteration { again: None, carried: as_items([order]), listed: vec![] })
    };
    let sorts = Repetition { limit: Some(rows.dim(1)), start: None, carried: as_items([each]), iteration: &iteration };
    let order = sorts.run(n)?.0[0].tensor()?;
    let sorted = rows.gather(&[order]);
    let leads = sorted.ne(sorted.gather(&[each - 1])).reduce(Max, 1) | each.eq(0);
    let starts = true_at(leads)?;
    let mut first = order.gather(&[starts]);
    let mut counts = starts.pad(0, 0, 1, each.like(length)).slice(0, 1, starts.dim(0)) - starts;
    let mut inverse = (leads.cast(DType::I32).scan(Sum, 0) - 1).gather(&[order.argsort(0, false)]);
    if n.int("sorted", 1) == 0 {
        let seen = first.argsort(0, false);
        (first, counts, inverse) =
            (first.gather(&[seen]), counts.gather(&[seen]), seen.argsort(0, false).gather(&[inverse]));
    }
    Ok(vec![x.take(axis, first), first.cast(DType::I64), inverse.cast(DType::I64), counts.cast(DType::I64)])
}

/// Each iteration takes the best box that is left in every class of every image, and strikes out those that overlap it.
fn non_max_suppression<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (scores, [images, classes, count]) = (n.input(1), n.input(1).dims()?);
    let boxes = n.input(0).fit(&dims![images, count, 4]);
    let (a, b) = (boxes.slice(2, 0, 2), boxes.slice(2, 2, 2));
    let (low, high) = if n.flag("center_point_box") { (a - b / 2, a + b / 2) } else { (a.min(b), a.max(b)) };
    let area = |sides: Expr<'g>| sides.at(3, 0) * sides.at(3, 1);
    let threshold = n.filled(3).map_or_else(|| scores.like(0), Expr::scalar);
    let left = n.filled(4).map_or_else(|| scores.eq(scores), |least| scores.gt(least.scalar()));
    let (image, wanted) =
        (n.tracer.count(&images, 0, 3), n.filled(2).map_or(n.tracer.literal(0, DType::I64), Expr::scalar));
    let goes_on = |number: Expr<'g>, left: Expr<'g>| Some(number.lt(wanted.index()) & left.flatten().reduce(Max, 0));
    let iteration = |number: Expr<'g>, left: Vec<Item<'g>>| {
        let left = left[0].tensor()?;
        let peak = left.select(scores, scores.lowest()).fold(Max, &[2]);
        let best = argmax((left & scores.eq(peak)).cast(DType::I32), 2).unsqueeze(2);
        let listed = vec![left.fold(Max, &[2]).select(best, -1).squeeze(2)];
        let [best_low, best_high] = [low, high].map(|corner| corner.gather(&[image, best]));
        let shared = area((best_high.min(high.unsqueeze(1)) - best_low.max(low.unsqueeze(1))).max(0));
        let union = area(best_high - best_low) + area((high - low).unsqueeze(1)) - shared;
        let left = left & !(shared.gt(0) & (shared / union).gt(threshold)) & best.ne(scores.positions(2));
        Ok(Iteration { again: goes_on(number + 1, left), carried: as_items([left]), listed })
    };
    let limit = if wanted.is_constant() { count.minimum(&wanted.size()?) } else { count.clone() };
    let start = goes_on(n.tracer.literal(0, DType::I32), left);
    let (_, mut lists) =
        Repetition { limit: Some(limit), start, carried: as_items([left]), iteration: &iteration }.run(n)?;
    let chosen = lists.pop().map_or(n.tracer.zeros(DType::I32, dims![images, classes, 0]), |list| list.move_axis(0, 2));
    let flat = true_at(chosen.flatten().ge(0))?;
    let places = unravel(flat, chosen.with_rank(3)).into_iter().take(2);
    let columns = Vec::from_iter(places.chain([chosen.flatten().gather(&[flat])]));
    Ok(n.tracer.stack(&columns, 1).cast(DType::I64))
}
