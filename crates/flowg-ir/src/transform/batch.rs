//! Many calls of a function at once, each in its lane: an index of a new first axis.

use super::replay::Replay;
use crate::trace::{Expr, Fault, Result};
use crate::{AtomicOp, Body, Combiner, Dim, FunctionGraph, Op, ReduceOp, dims};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// One value for all lanes.
    Same,
    /// One for each.
    Each,
    /// A target of a map, which all lanes update.
    Shared,
}

pub(super) type Lanes<'t> = (Expr<'t>, Kind);

#[derive(Clone, Copy)]
pub(super) struct Batch<'a, 't> {
    pub(super) replay: Replay<'a, 't>,
    pub(super) size: &'a Dim,
    /// The lanes that have taken the way to this code, if not all have.
    pub(super) mask: Option<Expr<'t>>,
}

pub(super) fn stretched<'t>(x: Expr<'t>, size: &Dim) -> Expr<'t> {
    x.broadcast([dims![size], x.shape()].concat())
}

fn values<'t>(lanes: &[Lanes<'t>]) -> Vec<Expr<'t>> {
    lanes.iter().map(|lanes| lanes.0).collect()
}

fn with_kinds<'t>(values: &[Expr<'t>], kinds: &[Kind]) -> Vec<Lanes<'t>> {
    values.iter().copied().zip(kinds.iter().copied()).collect()
}

fn refused<T>(cause: &str) -> Result<T> {
    Err(Fault::Unsupported(cause.into()))
}

impl<'t> Batch<'_, 't> {
    /// The values with their axis of lanes.
    pub(super) fn each(self, (x, kind): Lanes<'t>) -> Expr<'t> {
        if kind == Kind::Same { stretched(x, self.size) } else { x }
    }

    fn all(self, lanes: &[Lanes<'t>]) -> Vec<Expr<'t>> {
        lanes.iter().map(|&lanes| self.each(lanes)).collect()
    }

    /// The values, stretched where `kinds` asks for lanes.
    fn conformed(self, lanes: &[Lanes<'t>], kinds: &[Kind]) -> Vec<Expr<'t>> {
        lanes.iter().zip(kinds).map(|(&x, &kind)| if kind == Kind::Each { self.each(x) } else { x.0 }).collect()
    }

    fn within(self, condition: Expr<'t>) -> Self {
        Self { mask: Some(self.mask.map_or(condition, |mask| mask & condition)), ..self }
    }

    pub(super) fn call(self, graph: &FunctionGraph, arguments: &[Lanes<'t>]) -> Result<Vec<Lanes<'t>>> {
        self.replay.walk(graph, arguments, |position, op, x| {
            let is_used = |value| {
                graph.nodes().iter().any(|node| node.operands().contains(value))
                    || graph.outputs().iter().any(|(_, output)| output == value)
            };
            let is_masked = self.mask.is_some() && op.effects().asserts;
            match (op, x.first().map(|first| first.1)) {
                (Op::Scatter(combiner), Some(Kind::Shared)) => Ok(vec![self.update(*combiner, x)]),
                (&Op::Atomic(op), Some(Kind::Shared))
                    if op != AtomicOp::CompareSwap && !is_used(&graph.nodes()[position].results()[1]) =>
                {
                    let combiner = match op {
                        AtomicOp::Add => Combiner::Add,
                        AtomicOp::Min => Combiner::Min,
                        AtomicOp::Max => Combiner::Max,
                        _ => Combiner::Replace,
                    };
                    Ok(vec![self.update(combiner, x), x[1]])
                }
                (_, Some(Kind::Shared)) => {
                    refused("this map reads an array that it updates, so it cannot be transformed")
                }
                _ if !is_masked && x.iter().all(|x| x.1 == Kind::Same) => {
                    Ok(self.replay.copy(op, &values(x))?.into_iter().map(|y| (y, Kind::Same)).collect())
                }
                (Op::If(sides), _) => self.branch(sides, x),
                (Op::While { body, turns }, _) => self.repeat(body, turns, x),
                _ => self.operation(op, x),
            }
        })
    }

    fn update(self, combiner: Combiner, x: &[Lanes<'t>]) -> Lanes<'t> {
        let mut indices = self.all(&x[2..]);
        if let Some(mask) = self.mask {
            indices[0] = mask.along(0, indices[0].rank()).select(indices[0].index(), -1);
        }
        (x[0].0.scatter(combiner, self.each(x[1]), &indices), Kind::Shared)
    }

    /// The indices with that of the lane in front.
    fn in_own_lane(self, indices: &[Lanes<'t>]) -> Vec<Expr<'t>> {
        let indices = self.all(indices);
        [vec![indices[0].positions(0)], indices].concat()
    }

    /// An operation without bodies, some of whose operands have lanes.
    fn operation(self, op: &Op, lanes: &[Lanes<'t>]) -> Result<Vec<Lanes<'t>>> {
        let (tracer, x) = (self.replay.tracer, values(lanes));
        let (only_first, grown) =
            (lanes[1..].iter().all(|x| x.1 == Kind::Same), |shape: &[Dim]| [&dims![self.size], shape].concat());
        let on_all = |op: Op| self.replay.copy(&op, &self.all(lanes));
        let results = match *op {
            Op::Unary(_)
            | Op::Binary(_)
            | Op::Compare(_)
            | Op::Select
            | Op::Cast(_)
            | Op::Bitcast(_)
            | Op::Silu
            | Op::Softmax
            | Op::ArgMax
            | Op::Fft(_) => on_all(op.clone())?,
            Op::Broadcast(ref shape) => {
                vec![x[0].regroup(1..1, vec![1.into(); shape.len() + 1 - x[0].rank()]).broadcast(grown(shape))]
            }
            Op::Reshape(ref shape) => on_all(Op::Reshape(grown(shape)))?,
            Op::Transpose(ref order) => vec![x[0].transpose([0].into_iter().chain(order.iter().map(|axis| axis + 1)))],
            Op::Slice { axis, ref start, ref len, step } => vec![x[0].strided(axis + 1, start, len, step)],
            Op::Concat { axis } => on_all(Op::Concat { axis: axis + 1 })?,
            Op::Pad { axis, ref before, ref after } if only_first => vec![x[0].pad(axis + 1, before, after, x[1])],
            Op::Pad { axis, ref before, ref after } => {
                let inner = self.each(lanes[0]);
                let fill = |len| x[1].along(0, inner.rank()).repeat(axis + 1, len);
                let fill = |len: &Dim| {
                    fill(len.clone())
                        .broadcast([inner.split_shape(axis + 1).0, dims![len], inner.split_shape(axis + 2).1].concat())
                };
                vec![tracer.concat(&[fill(before), inner, fill(after)], axis + 1)]
            }
            Op::Reduce { op, axis } => on_all(Op::Reduce { op, axis: axis + 1 })?,
            Op::Scan { op, axis } => on_all(Op::Scan { op, axis: axis + 1 })?,
            Op::Sort { axis, descending } => on_all(Op::Sort { axis: axis + 1, descending })?,
            Op::Sorted { axis, descending } => on_all(Op::Sorted { axis: axis + 1, descending })?,
            Op::Gather if lanes[0].1 == Kind::Same => vec![x[0].gather(&self.all(&lanes[1..]))],
            Op::Gather => vec![x[0].gather(&self.in_own_lane(&lanes[1..]))],
            Op::Scatter(combiner) => {
                vec![self.each(lanes[0]).scatter(combiner, self.each(lanes[1]), &self.in_own_lane(&lanes[2..]))]
            }
            Op::MatMul { .. } if only_first && x[1].rank() == 2 => self.replay.copy(op, &x)?,
            Op::MatMul { transpose_b, precision } if lanes[0].1 == Kind::Same && x[0].rank() == 2 => {
                let rows = if transpose_b { x[1] } else { x[1].swap_last() };
                vec![tracer.push(Op::MatMul { transpose_b: true, precision }, &[rows, x[0]]).swap_last()]
            }
            Op::MatMul { .. } => {
                let (a, b) = (self.each(lanes[0]), self.each(lanes[1]));
                let shape = [a.split_shape(a.rank() - 2).0, b.split_shape(b.rank() - 2).1].concat();
                self.replay.copy(op, &[a, b.regroup(1..1, vec![1.into(); a.rank() - b.rank()]).broadcast(shape)])?
            }
            Op::RmsNorm(_) | Op::LayerNorm(_) if only_first => self.replay.copy(op, &x)?,
            Op::Conv(_) | Op::ConvTranspose(_) | Op::Pool(_) | Op::GroupNorm(_) if only_first => {
                let y = self.replay.copy(op, &[&[x[0].merge(0..2)], &x[1..]].concat())?[0];
                vec![y.regroup(0..1, x[0].split_shape(2).0)]
            }
            Op::Assert(_) => {
                let holds = self.mask.map_or(x[0], |mask| x[0] | !mask);
                return self.replay.copy(op, &[holds.reduce(ReduceOp::Min, 0)]).map(|_| lanes.into());
            }
            Op::Assign => return Ok(vec![lanes[1]]),
            Op::Publish(_) => return Ok(lanes.into()),
            Op::Measure { .. } => {
                return refused("the data decides a size here, which could differ from call to call of a batch");
            }
            _ => {
                let one = |&(x, kind): &Lanes<'t>| if kind == Kind::Each { x.split_shape(1).1 } else { x.shape() };
                let likes: Vec<_> = lanes.iter().map(|x| tracer.zeros(x.0.dtype(), one(x))).collect();
                let (graph, arguments) = self.replay.expansion(op, &likes)?;
                let captured = arguments[lanes.len()..].iter().map(|&x| (x, Kind::Same));
                return self.call(&graph, &lanes.iter().copied().chain(captured).collect::<Vec<_>>());
            }
        };
        Ok(results.into_iter().map(|y| (y, Kind::Each)).collect())
    }

    /// The kinds of a body's results.
    fn kinds(self, body: &Body, arguments: &[Lanes<'t>]) -> Result<Vec<Kind>> {
        Ok(self.replay.region(|| self.call(body, arguments))?.1.into_iter().map(|result| result.1).collect())
    }

    fn branch(self, sides: &[Body; 2], x: &[Lanes<'t>]) -> Result<Vec<Lanes<'t>>> {
        let ((condition, kind), mut arguments) = (x[0], x[1..].to_vec());
        if kind == Kind::Same {
            let (one, other) = (self.kinds(&sides[0], &arguments)?, self.kinds(&sides[1], &arguments)?);
            let kinds: Vec<_> = one.into_iter().zip(other).map(|(a, b)| if a == Kind::Same { b } else { a }).collect();
            let side = |side: usize| Ok(self.conformed(&self.call(&sides[side], &arguments)?, &kinds));
            return Ok(with_kinds(&self.replay.branch(condition, side)?, &kinds));
        }
        let then = self.within(condition).call(&sides[0], &arguments)?;
        // The other lanes go on updating the targets from there.
        for (&result, (_, output)) in then.iter().zip(sides[0].outputs()).filter(|(result, _)| result.1 == Kind::Shared)
        {
            arguments[target_of(&sides[0], *output)] = result;
        }
        let otherwise = self.within(!condition).call(&sides[1], &arguments)?;
        let merged = |(a, b): (Lanes<'t>, Lanes<'t>)| match (a.1, self.each(a)) {
            (Kind::Shared, _) => b,
            (_, then) => (condition.along(0, then.rank()).select(then, self.each(b)), Kind::Each),
        };
        Ok(then.into_iter().zip(otherwise).map(merged).collect())
    }

    fn repeat(self, body: &Body, turns: &Dim, x: &[Lanes<'t>]) -> Result<Vec<Lanes<'t>>> {
        let (first, fixed) = x.split_at(body.outputs().len());
        let mut kinds: Vec<_> = first.iter().map(|first| first.1).collect();
        while kinds[0] == Kind::Same {
            let (before, carried) = (kinds.clone(), self.conformed(&first[1..], &kinds[1..]));
            let next = self.kinds(body, &[&with_kinds(&carried, &kinds[1..]), fixed].concat())?;
            kinds.iter_mut().zip(next).filter(|(kind, _)| **kind == Kind::Same).for_each(|(kind, next)| *kind = next);
            if kinds == before {
                let last = self.replay.repeat(&self.conformed(first, &kinds), turns, |carried| {
                    Ok(self.conformed(&self.call(body, &[&with_kinds(carried, &kinds[1..]), fixed].concat())?, &kinds))
                })?;
                return Ok(with_kinds(&last, &kinds[1..]));
            }
        }
        // The loop goes on while any lane does, and one that has ended keeps its values.
        kinds.iter_mut().filter(|kind| **kind == Kind::Same).for_each(|kind| *kind = Kind::Each);
        let running = self.within(self.each(first[0])).mask.expect("it was just set");
        let first = [vec![running.reduce(ReduceOp::Max, 0), running], self.all(&first[1..])].concat();
        let last = self.replay.repeat(&first, turns, |carried| {
            let (running, old) = (carried[0], with_kinds(&carried[1..], &kinds[1..]));
            let next = self.all(&Self { mask: Some(running), ..self }.call(body, &[&old, fixed].concat())?);
            let kept = |(&(old, kind), &new): (&Lanes<'t>, &Expr<'t>)| match kind {
                Kind::Shared => new,
                _ => running.along(0, old.rank()).select(new, old),
            };
            let goes_on = running & next[0];
            Ok([goes_on.reduce(ReduceOp::Max, 0), goes_on]
                .into_iter()
                .chain(old.iter().zip(&next[1..]).map(kept))
                .collect())
        })?;
        Ok(with_kinds(&last[1..], &kinds[1..]))
    }
}

/// The input of a body that a version of a map's target comes from.
fn target_of(body: &FunctionGraph, mut version: crate::Value) -> usize {
    while let Some(node) = body.producer(version) {
        let place = node.results().iter().position(|result| *result == version).expect("the node defines it");
        version = node.operands()[match node.op() {
            Op::If([then, _]) => 1 + target_of(then, then.outputs()[place].1),
            Op::While { .. } => 1 + place,
            _ => 0,
        }];
    }
    body.inputs().iter().position(|(_, input)| *input == version).expect("what no node defines is an input")
}
