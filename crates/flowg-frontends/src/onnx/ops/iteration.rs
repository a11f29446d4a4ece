//! Repeating a step: written out if it takes few iterations, and otherwise as a loop on the device.

use std::cell::Cell;

use flowg_ir::{Combiner, DType, Dim, Type};

use super::{Expr, Item, Node, Result, dims, unrolled};
use crate::error::{Fault, refuse};
use crate::onnx::walk::MAX_STEPS;

/// Up to this many iterations run faster written out.
const FEW_ITERATIONS: i64 = 32;

/// The most elements in a list that is set aside for a loop which may end early.
const MOST_LISTED: i64 = 1 << 28;

/// What one iteration gives.
pub(super) struct Iteration<'g> {
    /// Whether to go on, if the iteration has a say.
    pub again: Option<Expr<'g>>,
    pub carried: Vec<Item<'g>>,
    /// Values to keep of every iteration.
    pub listed: Vec<Expr<'g>>,
}

pub(super) struct Repetition<'g, 'a> {
    /// The most iterations, if there is such a number.
    pub limit: Option<Dim>,
    /// Whether to take the first, if that is in doubt.
    pub start: Option<Expr<'g>>,
    pub carried: Vec<Item<'g>>,
    /// From the iteration's number, an i32, and the carried values.
    pub iteration: &'a dyn Fn(Expr<'g>, Vec<Item<'g>>) -> Result<Iteration<'g>>,
}

/// The last carried values, and each listed value along a new first axis. There may be no lists if there was no iteration.
type Outcome<'g> = (Vec<Item<'g>>, Vec<Expr<'g>>);

pub(super) fn tensors<'g>(items: &[Item<'g>]) -> Result<Vec<Expr<'g>>> {
    items.iter().map(Item::tensor).collect()
}

pub(super) fn as_items<'g>(tensors: impl IntoIterator<Item = Expr<'g>>) -> Vec<Item<'g>> {
    tensors.into_iter().map(Item::Tensor).collect()
}

fn always_holds(condition: Option<Expr<'_>>) -> bool {
    condition.is_none_or(|condition| condition.is_constant() && condition.int().is_ok_and(|holds| holds != 0))
}

impl<'g> Repetition<'g, '_> {
    pub(super) fn run(&self, n: &Node<'g>) -> Result<Outcome<'g>> {
        let is_short = self.limit.as_ref().and_then(Dim::as_const).is_some_and(|limit| limit <= FEW_ITERATIONS);
        let ways = if is_short { [Self::written_out, Self::on_device] } else { [Self::on_device, Self::written_out] };
        match ways[0](self, n) {
            // If neither way works, what stands in the device's way is the cause to name.
            Err(first @ Fault::Undetermined(_)) => match ways[1](self, n) {
                Err(Fault::Undetermined(_)) if !is_short => Err(first),
                outcome => outcome,
            },
            outcome => outcome,
        }
    }

    fn written_out(&self, n: &Node<'g>) -> Result<Outcome<'g>> {
        let limit = self.limit.as_ref().map_or(Ok(i64::MAX), |limit| n.tracer.fixed(limit))?;
        let is_certain = self.start.is_none() && self.limit.is_some();
        if is_certain {
            unrolled(n, &limit.max(0).into())?;
        }
        let (mut again, mut carried, mut lists) = (self.start, self.carried.clone(), Vec::<Vec<_>>::new());
        for number in 0..limit {
            if again.map(Expr::int).transpose()? == Some(0) {
                break;
            }
            unrolled(n, &(number + 1).into())?;
            let before = n.scope.step()?;
            let iteration = (self.iteration)(n.tracer.literal(number, DType::I32), carried)?;
            // One iteration tells whether the device must take them all.
            let steps = (n.scope.step()? - before).saturating_mul(limit as usize);
            if is_certain && steps > MAX_STEPS {
                refuse!(Undetermined, "its {limit} iterations unroll to more than {MAX_STEPS} nodes");
            }
            lists.resize(iteration.listed.len(), vec![]);
            lists.iter_mut().zip(iteration.listed).for_each(|(list, x)| list.push(x));
            (again, carried) = (iteration.again, iteration.carried);
        }
        Ok((carried, lists.iter().map(|list| n.tracer.stack(list, 0)).collect()))
    }

    fn on_device(&self, n: &Node<'g>) -> Result<Outcome<'g>> {
        let tracer = n.tracer;
        let Ok(first) = tensors(&self.carried) else {
            refuse!(Undetermined, "only tensors can be carried by a loop on the device")
        };
        let limit = self.limit.clone().filter(|limit| limit.as_const() < Some(i32::MAX.into()));
        let goes_on = |number: Expr<'g>, wish: Option<Expr<'g>>| {
            let wish = wish.map_or(tracer.literal(1, DType::Bool), |wish| wish.scalar().cast(DType::Bool));
            limit.as_ref().map_or(wish, |limit| wish & number.lt(limit.minimum(&i32::MAX.into())))
        };
        let is_counted = Cell::new(always_holds(self.start));
        let iteration = || {
            let number = tracer.parameter(Type::scalar(DType::I32));
            let mut carried: Vec<_> = first.iter().map(|x| tracer.parameter(x.ty())).collect();
            n.scope.import.iterations.borrow_mut().push(number);
            let iteration = (self.iteration)(number, as_items(carried.clone()));
            n.scope.import.iterations.borrow_mut().pop();
            let iteration = iteration?;
            is_counted.set(is_counted.get() && always_holds(iteration.again));
            let mut next =
                [vec![goes_on(number + 1, iteration.again), number + 1], tensors(&iteration.carried)?].concat();
            if limit.is_none() && (always_holds(iteration.again) || !iteration.listed.is_empty()) {
                refuse!(Undetermined, "nothing bounds the number of its iterations");
            }
            for (x, limit) in iteration.listed.into_iter().zip(limit.iter().cycle()) {
                let list = Type::new(x.dtype(), [dims![tracer.larger(limit, &0.into())], x.shape()].concat());
                next.push(carried.push_mut(tracer.parameter(list)).scatter(Combiner::Replace, x, &[number]));
            }
            Ok([[vec![number], carried].concat(), next])
        };
        let start = |parameters: &[Expr<'g>]| {
            let zero = tracer.literal(0, DType::I32);
            let lists = parameters[1 + first.len()..].iter().map(|list| tracer.zeros(list.dtype(), list.shape()));
            let values = [goes_on(zero, self.start), zero].into_iter().chain(first.iter().copied()).chain(lists);
            (values.collect(), limit.clone().filter(|_| is_counted.get()).unwrap_or_default())
        };
        let mut last = tracer.repeat(iteration, start)?;
        let mut lists = last.split_off(1 + first.len());
        if let (false, Some(list)) = (is_counted.get(), lists.first()) {
            if lists.iter().any(|list| list.elements().as_const() > Some(MOST_LISTED)) {
                refuse!(Undetermined, "its lists may be too large to plan for");
            }
            let taken = tracer.measure(last[0], &list.dim(0))?;
            lists.iter_mut().for_each(|list| *list = list.slice(0, 0, &taken));
        }
        Ok((as_items(last.split_off(1)), lists))
    }
}
