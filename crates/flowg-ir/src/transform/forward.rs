//! Forward mode: each value is joined by its tangent.

use super::replay::Replay;
use super::slopes::{self, scaled};
use super::{dense, sparse, transposes, varied, zeros_like};
use crate::trace::{Expr, Result};
use crate::{Combiner, FunctionGraph, Op, Precision};

/// A value, and its tangent unless that is zero.
pub(super) type Dual<'t> = (Expr<'t>, Option<Expr<'t>>);

pub(super) fn tangent(dual: Dual<'_>) -> Expr<'_> {
    dual.1.unwrap_or_else(|| zeros_like(dual.0))
}

/// The values, then the tangents of those that are marked.
fn flat<'t>(duals: &[Dual<'t>], varies: &[bool]) -> Vec<Expr<'t>> {
    let (values, tangents): (Vec<_>, Vec<_>) = duals.iter().copied().unzip();
    [&values[..], &dense(&tangents, &values, varies)].concat()
}

/// The converse of [`flat`].
fn paired<'t>(flat: &[Expr<'t>], varies: &[bool]) -> Vec<Dual<'t>> {
    flat.iter().copied().zip(sparse(&flat[varies.len()..], varies)).collect()
}

fn total<'t>(terms: impl IntoIterator<Item = Option<Expr<'t>>>) -> Option<Expr<'t>> {
    terms.into_iter().flatten().reduce(|a, b| a + b)
}

impl<'t> Replay<'_, 't> {
    pub(super) fn push(self, graph: &FunctionGraph, arguments: &[Dual<'t>]) -> Result<Vec<Dual<'t>>> {
        self.walk(graph, arguments, |position, op, duals| {
            let (x, d): (Vec<_>, Vec<_>) = duals.iter().copied().unzip();
            let (given, results) = (Vec::from_iter(d.iter().map(Option::is_some)), graph.nodes()[position].results());
            if !given.contains(&true) || !results.iter().any(|&result| graph.ty(result).dtype().is_float()) {
                return Ok(self.copy(op, &x)?.into_iter().map(|y| (y, None)).collect());
            }
            let varies = varied::results(op, &given, results.len());
            match op {
                Op::If(sides) => {
                    let side = |side: usize| Ok(flat(&self.push(&sides[side], &duals[1..])?, &varies));
                    Ok(paired(&self.branch(x[0], side)?, &varies))
                }
                Op::While { body, turns } => {
                    let ((first, fixed), with_condition) =
                        (duals.split_at(1 + varies.len()), [&[false], &varies[..]].concat());
                    let last = self.repeat(&flat(first, &with_condition), turns, |carried| {
                        Ok(flat(&self.push(body, &[&paired(carried, &varies), fixed].concat())?, &with_condition))
                    })?;
                    Ok(paired(&last, &varies))
                }
                Op::Scatter(Combiner::Replace) => {
                    let x = slopes::without_rivals(&x);
                    let tangents = [&[tangent(duals[0]), tangent(duals[1])], &x[2..]].concat();
                    Ok(vec![(self.copy(op, &x)?[0], Some(self.copy(op, &tangents)?[0]))])
                }
                _ => {
                    let y = self.copy(op, &x)?;
                    let tangents = self.repeated().tangents(op, duals, &y)?;
                    Ok(y.into_iter().zip(tangents).collect())
                }
            }
        })
    }

    /// The tangents of an operation's results, which are `y`.
    fn tangents(self, op: &Op, duals: &[Dual<'t>], y: &[Expr<'t>]) -> Result<Vec<Option<Expr<'t>>>> {
        let (x, d): (Vec<_>, Vec<_>) = duals.iter().copied().unzip();
        // The operation itself, with the tangents of the operands at these places.
        let linear = |op: &Op, places: std::ops::Range<usize>| {
            let operands =
                duals.iter().enumerate().map(|(at, &dual)| if places.contains(&at) { tangent(dual) } else { dual.0 });
            Ok(self.copy(op, &operands.collect::<Vec<_>>())?.into_iter().map(Some).collect::<Vec<_>>())
        };
        let only = match *op {
            Op::Unary(_) | Op::Binary(_) | Op::Silu => {
                total((0..x.len()).map(|at| Some(scaled(d[at]?, slopes::elementwise(op, &x, y[0], at)?))))
            }
            Op::Select => return linear(op, 1..3),
            Op::Gather => return linear(op, 0..1),
            Op::Scatter(Combiner::Add) => return linear(op, 0..2),
            Op::Assign | Op::Fft(_) => return linear(op, 0..x.len()),
            _ if transposes::moves(op) => return linear(op, 0..x.len()),
            Op::Bitcast(dtype) => d[0].filter(|d| d.dtype() == dtype),
            Op::Reduce { op, axis } => d[0].map(|d| scaled(d, slopes::reduction(op, axis, x[0], y[0])).sum(axis)),
            Op::Softmax => d[0].map(|d| slopes::softmax(y[0], d)),
            Op::Scatter(combiner) => {
                let (slopes, [target, updates]) =
                    (slopes::scatter(combiner, &x, y[0]), [duals[0], duals[1]].map(tangent));
                Some(scaled(target, slopes[0]).scatter(Combiner::Add, scaled(updates, slopes[1]), &x[2..]))
            }
            Op::MatMul { .. } => {
                let exact = op.clone().with_precision(Precision::Exact);
                let term = |at: usize| d[at].map_or(Ok(None), |_| linear(&exact, at..at + 1).map(|terms| terms[0]));
                total([term(0)?, term(1)?])
            }
            _ => {
                let (graph, arguments) = self.expansion(op, &x)?;
                let arguments = arguments.into_iter().zip(d.into_iter().chain(std::iter::repeat(None)));
                return Ok(self.push(&graph, &arguments.collect::<Vec<_>>())?.into_iter().map(|dual| dual.1).collect());
            }
        };
        Ok(vec![only])
    }
}
