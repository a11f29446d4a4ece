//! Axes and lengths that an input's value gives, computed on the device. Each length is measured, below a bound that
//! the operand's shape gives. What is out of range fails the run.

use flowg_ir::ReduceOp::{self, Max, Product, Sum};
use flowg_ir::{DType, Dim, Type};

use super::{Expr, Node, Result};
use crate::error::{refuse, require};
use crate::formula::index::resolved;
use crate::formula::reduce::Axes;

/// Whether the axes in a list, which may count from the end, name each of `rank` axes: `bool[listed, rank]`.
fn matches(list: Expr<'_>, rank: usize) -> Expr<'_> {
    let axes = resolved(list.flatten(), rank.into()).map_err(|fault| list.tracer.fail(fault)).unwrap_or(list);
    let matches = axes.unsqueeze(1).eq(list.tracer.count(rank, 1, 2));
    list.tracer.require(matches.cast(DType::I32).sum(0).le(1), "an axis is named twice");
    matches
}

/// Whether a list names each of `rank` axes.
pub(super) fn named(list: Expr<'_>, rank: usize) -> Expr<'_> {
    matches(list, rank).reduce(Max, 0)
}

fn lengths(x: Expr<'_>) -> Expr<'_> {
    x.tracer.sizes(x.shape(), Type::new(DType::I32, [x.rank()]))
}

fn longest(x: Expr<'_>) -> Dim {
    x.shape().iter().fold(1.into(), |most, length| x.tracer.larger(&most, length))
}

/// The elements of `x` under the shape that an i32 vector gives, none of whose lengths passes `bound`.
fn under<'g>(x: Expr<'g>, lengths: Expr<'g>, bound: &Dim) -> Result<Expr<'g>> {
    let is_whole = lengths.cast(DType::I64).reduce(Product, 0).eq(x.elements());
    x.tracer.require(is_whole, "the new shape does not have the tensor's number of elements");
    let measure = |axis| x.tracer.measure(lengths.at(0, axis), bound);
    let shape = (0..x.tracer.fixed(&lengths.dim(0))?).map(measure).collect::<Result<Vec<_>>>()?;
    let each = x.tracer.count(shape.iter().product::<Dim>(), 0, 1);
    // The element behind the last leaves something to read where there is none.
    Ok(x.flatten().pad(0, 0, 1, x.like(0)).gather(&[each]).reshape(shape))
}

pub(super) fn squeeze<'g>(x: Expr<'g>, list: Expr<'g>) -> Result<Expr<'g>> {
    let left = x.rank() as i64 - x.tracer.fixed(&list.elements())?;
    require!(left >= 0, "{} axes are too many for rank {}", list.elements(), x.rank());
    let kept = named(list, x.rank()).cast(DType::I32).argsort(0, false).slice(0, 0, left);
    under(x, lengths(x).gather(&[kept]), &x.tracer.most(&longest(x)))
}

pub(super) fn unsqueeze<'g>(x: Expr<'g>, list: Expr<'g>) -> Result<Expr<'g>> {
    let is_old = !named(list, x.rank() + x.tracer.fixed(&list.elements())? as usize);
    let old = lengths(x.with_rank(1)).gather(&[is_old.cast(DType::I32).scan(Sum, 0) - 1]);
    under(x, is_old.select(old, 1), &x.tracer.most(&longest(x)))
}

pub(super) fn reshape<'g>(x: Expr<'g>, asked: Expr<'g>, allows_zero: bool) -> Result<Expr<'g>> {
    if !x.tracer.assume(&(x.elements() - 1)) {
        refuse!(Undetermined, "the lengths of an empty tensor have no bound");
    }
    let asked = asked.flatten().index();
    let asked = if allows_zero {
        asked
    } else {
        asked.eq(0).select(lengths(x.with_rank(1)).gather(&[asked.positions(0)]), asked)
    };
    x.tracer
        .require(asked.ge(-1) & asked.lt(0).cast(DType::I32).sum(0).le(1), "only one length may be left open, as -1");
    let free = asked.like(x.elements()) / asked.abs().reduce(Product, 0);
    under(x, asked.lt(0).select(free, asked), &x.elements())
}

pub(super) fn slice<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (mut x, starts) = (n.input(0), n.input(1).flatten().index());
    let list = |index| n.optional(index).map(|list| list.flatten().index().fit(&starts.shape()));
    let (ends, axes) = (n.input(2).flatten().index().fit(&starts.shape()), list(3).unwrap_or(starts.positions(0)));
    let (steps, chosen) = (list(4).unwrap_or(starts.like(1)), matches(axes, x.rank()));
    for axis in 0..x.rank() {
        let (is_chosen, length) = (chosen.at(1, axis), starts.like(x.dim(axis)));
        if !is_chosen.is_undetermined() && !is_chosen.ints()?.contains(&1) {
            continue;
        }
        let pick =
            |list: Expr<'g>, otherwise| is_chosen.reduce(Max, 0).select(is_chosen.select(list, 0).sum(0), otherwise);
        let step = pick(steps, 1);
        n.tracer.require(step.ne(0), "a step is zero");
        let (floor, top) = (step.gt(0).select(step.like(0), -1), step.gt(0).select(length, length - 1));
        let [start, end] = [pick(starts, 0), pick(ends, i32::MAX)].map(|at| at.lt(0).select(at + length, at));
        let start = start.max(0).min(top);
        let span = (end.max(floor).min(top) - start) * step.gt(0).select(step.like(1), -1);
        let count = n.tracer.measure(span.gt(0).select((span - 1) / step.abs() + 1, 0), &x.dim(axis))?;
        x = x.take(axis, n.tracer.count(count, 0, 1) * step + start);
    }
    Ok(x)
}

/// The axes of a reduction. Every axis is folded, and the run then takes either the fold or the operand.
pub(super) struct ChosenAxes<'g> {
    chosen: Expr<'g>,
    /// For each axis, the indices of the result into the fold with the operand behind it.
    taken: Vec<Expr<'g>>,
}

impl<'g> ChosenAxes<'g> {
    pub(super) fn new(list: Expr<'g>, shape: Vec<Dim>) -> Result<Self> {
        let (tracer, chosen) = (list.tracer, named(list, shape.len()));
        let taken = |(axis, length): (usize, Dim)| {
            let (is_chosen, bound) = (chosen.at(0, axis), tracer.larger(&length, &1.into()));
            let length = tracer.measure(is_chosen.select(tracer.literal(1, DType::I32), length), &bound)?;
            Ok(tracer.count(length, 0, 1) + (!is_chosen).cast(DType::I32))
        };
        Ok(Self { chosen, taken: shape.into_iter().enumerate().map(taken).collect::<Result<_>>()? })
    }
}

impl<'g> Axes<'g> for ChosenAxes<'g> {
    fn fold(&self, x: Expr<'g>, op: ReduceOp) -> Expr<'g> {
        let fold = |x: Expr<'g>, (axis, &taken)| x.tracer.concat(&[x.fold(op, &[axis]), x], axis).take(axis, taken);
        self.taken.iter().enumerate().fold(x, fold)
    }

    fn spread(&self, folded: Expr<'g>, x: Expr<'g>) -> Expr<'g> {
        // Indices are clamped, so an axis of length 1 repeats.
        folded.gather(&(0..x.rank()).map(|axis| x.positions(axis)).collect::<Vec<_>>())
    }

    fn count(&self, x: Expr<'g>) -> Expr<'g> {
        self.chosen.select(lengths(x), 1).reduce(Product, 0).cast(x.dtype())
    }
}
