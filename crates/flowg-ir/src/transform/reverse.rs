//! Reverse mode: the function runs, then its nodes are visited backwards.
//!
//! A branch, an iteration and a composite compute their inner values again on the way back. A loop keeps on tapes those
//! of its carried values that this takes.

use foldhash::HashMap;

use super::replay::{Replay, length};
use super::slopes::{self, scaled};
use super::{dense, ids, sparse, transposes, varied, zeros_like};
use crate::trace::{Expr, Fault, Result};
use crate::{Body, Combiner, DType, Dim, FunctionGraph, Op, Value, dims};

/// For each of some values, its cotangent unless that is zero.
type Cotangents<'t> = Vec<Option<Expr<'t>>>;

pub(super) struct Call<'a, 't> {
    pub(super) arguments: &'a [Expr<'t>],
    pub(super) is_varied: &'a [bool],
    /// What the cotangents of the arguments are added to. So a loop that reads one element a turn adds to one.
    pub(super) sums: Cotangents<'t>,
}

/// A node that has run.
struct Step<'t> {
    position: usize,
    op: Op,
    operands: Vec<Expr<'t>>,
    results: Vec<Expr<'t>>,
    tape: Option<Tape<'t>>,
}

struct Tape<'t> {
    turns_taken: Expr<'t>,
    /// By its place among the carried values, what one was at the start of each turn.
    values: Vec<(usize, Expr<'t>)>,
}

fn add<'t>(sum: &mut Option<Expr<'t>>, term: Option<Expr<'t>>) {
    *sum = [*sum, term].into_iter().flatten().reduce(|a, b| a + b);
}

/// Which inputs of a loop's body vary, given which operands of the loop do.
fn varied_in(op: &Op, body: &Body, given: &[bool]) -> Vec<bool> {
    [&varied::results(op, given, body.outputs().len() - 1), &given[body.outputs().len()..]].concat()
}

impl<'t> Replay<'_, 't> {
    /// The outputs of a call, and its sums with the cotangents of its arguments added, given those of its outputs.
    pub(super) fn pull(
        self,
        graph: &FunctionGraph,
        call: Call<'_, 't>,
        seeds: &[Option<Expr<'t>>],
    ) -> Result<(Vec<Expr<'t>>, Cotangents<'t>)> {
        let varies = varied::values(graph, call.is_varied);
        let matters = varied::reaching(graph, &varies, seeds.iter().map(Option::is_some));
        let marks = |values: &[Value]| Vec::from_iter(values.iter().map(|value| matters[value.index()]));
        let mut steps = Vec::new();
        let outputs = self.walk(graph, call.arguments, |position, op, x| {
            let node = &graph.nodes()[position];
            if !marks(node.results()).contains(&true) {
                return self.copy(op, x);
            }
            let operands = if *op == Op::Scatter(Combiner::Replace) { slopes::without_rivals(x) } else { x.into() };
            let (results, tape) = match op {
                Op::While { body, turns } => {
                    self.taped(body, turns, x, &varied_in(op, body, &marks(node.operands())))?
                }
                _ => (self.copy(op, &operands)?, None),
            };
            Ok(steps.push_mut(Step { position, op: op.clone(), operands, results, tape }).results.clone())
        })?;

        let mut sums: HashMap<Value, Option<Expr<'t>>> =
            graph.inputs().iter().map(|(_, x)| *x).zip(call.sums).collect();
        for ((_, output), &seed) in graph.outputs().iter().zip(seeds).filter(|((_, output), _)| matters[output.index()])
        {
            add(sums.entry(*output).or_default(), seed);
        }
        for step in steps.iter().rev() {
            let node = &graph.nodes()[step.position];
            let seeds: Vec<_> = node.results().iter().map(|result| sums.remove(result).flatten()).collect();
            if seeds.iter().any(Option::is_some) {
                let own = node.operands().iter().map(|operand| sums.remove(operand).flatten()).collect();
                let call = Call { arguments: &step.operands, is_varied: &marks(node.operands()), sums: own };
                self.at(node, || {
                    let own = self.repeated().back(step, call, &seeds)?;
                    node.operands()
                        .iter()
                        .zip(own)
                        .for_each(|(operand, sum)| add(sums.entry(*operand).or_default(), sum));
                    Ok(())
                })?;
            }
        }
        Ok((outputs, graph.inputs().iter().map(|(_, input)| sums.remove(input).flatten()).collect()))
    }

    /// The sums of a node's operands, given the cotangents of its results.
    fn back(self, step: &Step<'t>, call: Call<'_, 't>, seeds: &[Option<Expr<'t>>]) -> Result<Cotangents<'t>> {
        let (Call { arguments: x, is_varied, mut sums }, op, y) = (call, &step.op, step.results[0]);
        let d = seeds[0].unwrap_or_else(|| zeros_like(y));
        let each = |mut sums: Cotangents<'t>, rule: &dyn Fn(usize) -> Option<Expr<'t>>| {
            (0..x.len()).filter(|&at| is_varied[at]).for_each(|at| add(&mut sums[at], rule(at)));
            sums
        };
        let expanded = |mut is_varied: Vec<bool>, mut sums: Cotangents<'t>| -> Result<_> {
            let (graph, arguments) = self.expansion(op, x)?;
            is_varied.resize(arguments.len(), false);
            sums.resize(arguments.len(), None);
            Ok(self.pull(&graph, Call { arguments: &arguments, is_varied: &is_varied, sums }, seeds)?.1)
        };
        Ok(match *op {
            Op::Unary(_) | Op::Binary(_) | Op::Silu => {
                each(sums, &|at| Some(scaled(d, slopes::elementwise(op, x, y, at)?)))
            }
            _ if transposes::moves(op) => each(sums, &|at| Some(transposes::moved(op, x, at, d))),
            Op::Assign => each(sums, &|at| (at == 1).then_some(d)),
            Op::Bitcast(dtype) => each(sums, &|_| (x[0].dtype() == dtype).then_some(d)),
            Op::Gather => vec![Some(transposes::gather(x, d, sums[0].unwrap_or_else(|| zeros_like(x[0]))))],
            Op::Scatter(combiner) => {
                let slopes = slopes::scatter(combiner, x, y);
                each(sums, &|at| match (at, combiner) {
                    (0, Combiner::Replace) => Some(d.scatter(combiner, zeros_like(x[1]), &x[2..])),
                    (0, _) => Some(scaled(d, slopes[0])),
                    _ if d.elements().as_const() == Some(0) => None,
                    _ => Some(scaled(slopes::lands(x).select(d.gather(&x[2..]), 0.0), slopes[1])),
                })
            }
            Op::Reduce { op, axis } => each(sums, &|_| {
                Some(scaled(d.unsqueeze(axis).broadcast(x[0].shape()), slopes::reduction(op, axis, x[0], y)))
            }),
            Op::Softmax => each(sums, &|_| Some(slopes::softmax(y, d))),
            Op::MatMul { transpose_b, .. } => each(sums, &|at| Some(transposes::matmul(x, transpose_b, at, d))),
            Op::Fft(ref fft) => {
                let parts = self.copy(&Op::Fft(fft.clone().inverse(!fft.inverse)), &dense(seeds, x, &[true; 2]))?;
                each(sums, &|at| Some(parts[at]))
            }
            Op::Conv(ref conv) if is_varied[0] => {
                add(&mut sums[0], Some(transposes::convolved(x, conv, d)?));
                expanded([&[false], &is_varied[1..]].concat(), sums)?
            }
            Op::If(ref sides) => {
                let side = |side: usize| {
                    let call = Call { arguments: &x[1..], is_varied: &is_varied[1..], sums: sums[1..].into() };
                    Ok(dense(&self.pull(&sides[side], call, seeds)?.1, &x[1..], &is_varied[1..]))
                };
                let taken = sparse(&self.branch(x[0], side)?, is_varied);
                taken.into_iter().zip(sums).map(|(new, old)| new.or(old)).collect()
            }
            Op::While { ref body, ref turns } => {
                let (tape, count) = (step.tape.as_ref().expect("a loop that matters has one"), seeds.len());
                let varies = varied_in(op, body, is_varied);
                let first = dense(&[seeds, &sums[1 + count..]].concat(), &x[1..], &varies);
                let last =
                    self.repeat(&[vec![tape.turns_taken.gt(0), tape.turns_taken], first].concat(), turns, |carried| {
                        let (turn, mut arguments) = (carried[0] - 1, x[1..].to_vec());
                        tape.values.iter().for_each(|&(at, values)| arguments[at] = values.gather(&[turn]));
                        Ok([vec![turn.gt(0), turn], self.turn_back(body, &arguments, &varies, &carried[1..])?].concat())
                    })?;
                for (at, sum) in sparse(&last[1..], &varies).into_iter().enumerate().filter(|(at, _)| is_varied[1 + at])
                {
                    if at < count { add(&mut sums[1 + at], sum) } else { sums[1 + at] = sum }
                }
                sums
            }
            _ => expanded(is_varied.into(), sums)?,
        })
    }

    /// One turn of a loop backwards. `carried` has the cotangents of what the turn gives and the sums of its fixed
    /// inputs, for those that vary. So has the result, for the turn before.
    fn turn_back(
        self,
        body: &Body,
        arguments: &[Expr<'t>],
        varies: &[bool],
        carried: &[Expr<'t>],
    ) -> Result<Vec<Expr<'t>>> {
        let (count, mut sums) = (body.outputs().len() - 1, sparse(carried, varies));
        let seeds: Vec<_> = [None].into_iter().chain(sums[..count].iter_mut().map(Option::take)).collect();
        let sums = self.repeated().pull(body, Call { arguments, is_varied: varies, sums }, &seeds)?.1;
        Ok(dense(&sums, arguments, varies))
    }

    /// The results of a loop, and its tape.
    fn taped(
        self,
        body: &Body,
        turns: &Dim,
        x: &[Expr<'t>],
        varies: &[bool],
    ) -> Result<(Vec<Expr<'t>>, Option<Tape<'t>>)> {
        if turns.as_const() == Some(0) {
            return Err(Fault::Unsupported("reverse mode needs a bound on the turns of this loop".into()));
        }
        let (tracer, (first, fixed)) = (self.tracer, x.split_at(body.outputs().len()));
        let (count, stand_ins) = (first.len() - 1, self.parameters(&x[1..]));
        let cotangents = self.parameters(&dense(&vec![None; varies.len()], &stand_ins, varies));
        let (region, earlier) = self.region(|| self.turn_back(body, &stand_ins, varies, &cotangents))?;
        let used = tracer.trace().captures(&region, &[], &ids(&earlier));
        let kept: Vec<_> = (0..count).filter(|&at| used.contains(&stand_ins[at].id())).collect();

        let room = if turns.lower_bound() > Some(0) { turns.clone() } else { turns.maximum(&1.into()) };
        let blank = |&at: &usize| tracer.zeros(x[1 + at].dtype(), [dims![room], x[1 + at].shape()].concat());
        let first = [first, &[tracer.literal(0, DType::I32)], &kept.iter().map(blank).collect::<Vec<_>>()].concat();
        let mut last = self.repeat(&first, turns, |carried| {
            let (own, turn) = (&carried[..count], carried[count]);
            let written = kept
                .iter()
                .zip(&carried[count + 1..])
                .map(|(&at, tape)| tape.scatter(Combiner::Replace, own[at], &[turn]));
            let written: Vec<_> = written.collect();
            Ok([self.call(body, &[own, fixed].concat())?, vec![turn + 1], written].concat())
        })?;
        let values = kept.into_iter().zip(last.split_off(count + 1)).collect();
        let turns_taken = last.pop().expect("the count follows the carried values");
        if self.asserts {
            let message = format!("a loop took more than the {turns} turns that its derivative has room for");
            turns_taken.le(length(tracer, &room)).apply(Op::Assert(message.into()));
        }
        Ok((last, Some(Tape { turns_taken, values })))
    }
}
