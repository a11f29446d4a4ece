//! The partial derivatives of the operations that combine single elements. Both modes multiply by them.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::replay::length;
use super::zeros_like;
use crate::trace::Expr;
use crate::{BinaryOp, Combiner, DType, Op, ReduceOp, UnaryOp};

/// `derivative * slope`, where a derivative of 0 hides a slope that is not finite. Finite slopes stay, so that the
/// product has the right derivative too.
pub(super) fn scaled<'t>(derivative: Expr<'t>, slope: Expr<'t>) -> Expr<'t> {
    match uniform(slope) {
        Some(1.0) => derivative,
        Some(-1.0) => -derivative,
        Some(number) if number.is_finite() => derivative * slope,
        _ => derivative * (derivative.ne(0.0) | slope.abs().lt(f64::INFINITY)).select(slope, 0.0),
    }
}

fn uniform(x: Expr<'_>) -> Option<f64> {
    x.tracer.trace().uniform(x.id()).map(|number| number.as_f64())
}

/// The slope of an elementwise operation, whose result is `y`, by operand `at`. It has none where it is always 0.
pub(super) fn elementwise<'t>(op: &Op, x: &[Expr<'t>], y: Expr<'t>, at: usize) -> Option<Expr<'t>> {
    let (a, b, one) = (x[0], x[x.len() - 1], y.like(1));
    let share = |wins: Expr<'t>| wins.select(one, a.eq(b).select(y.like(0.5), 0.0));
    Some(match (op, at) {
        (Op::Unary(UnaryOp::Neg), _) | (Op::Binary(BinaryOp::Sub), 1) => y.like(-1),
        (Op::Unary(UnaryOp::Abs), _) => a.gt(0.0).select(one, a.lt(0.0).select(y.like(-1), 0.0)),
        (Op::Unary(UnaryOp::Exp), _) => y,
        (Op::Unary(UnaryOp::Log), _) | (Op::Binary(BinaryOp::Div), 0) => 1.0 / b,
        (Op::Unary(UnaryOp::Sqrt), _) => 0.5 / y,
        (Op::Unary(UnaryOp::Rsqrt), _) => -0.5 * y / a,
        (Op::Unary(UnaryOp::Sin), _) => a.cos(),
        (Op::Unary(UnaryOp::Cos), _) => -a.sin(),
        (Op::Unary(UnaryOp::Tanh), _) => (1.0 - y) * (1.0 + y),
        (Op::Unary(UnaryOp::Erf), _) => FRAC_2_SQRT_PI * (-(a * a)).exp(),
        (Op::Unary(UnaryOp::Sigmoid), _) => y * (1.0 - y),
        (Op::Silu, _) => a.sigmoid() + y * (1.0 - a.sigmoid()),
        (Op::Binary(BinaryOp::Add), _) | (Op::Binary(BinaryOp::Sub | BinaryOp::Rem), 0) => one,
        (Op::Binary(BinaryOp::Mul), _) => x[1 - at],
        (Op::Binary(BinaryOp::Div), _) => -y / b,
        (Op::Binary(BinaryOp::Rem), _) => ((y - a) / b).round(),
        (Op::Binary(BinaryOp::Pow), 0) => match uniform(b) {
            Some(0.0) => return None,
            Some(1.0) => one,
            Some(2.0) => 2.0 * a,
            Some(power) => power * a.pow(power - 1.0),
            None => b * (a.eq(0.0) & b.eq(0.0)).select(one, a).pow(b - 1.0),
        },
        (Op::Binary(BinaryOp::Pow), _) => y * a.eq(0.0).select(one, a).log(),
        (Op::Binary(BinaryOp::Min), _) => share(x[at].lt(x[1 - at])),
        (Op::Binary(BinaryOp::Max), _) => share(x[at].gt(x[1 - at])),
        _ => return None,
    })
}

/// The slope of a reduction, whose result is `y`, by each element.
pub(super) fn reduction<'t>(op: ReduceOp, axis: usize, x: Expr<'t>, y: Expr<'t>) -> Expr<'t> {
    let before = |x: Expr<'t>| x.pad(axis, 1, 0, x.like(1)).scan(op, axis).slice(axis, 0, x.dim(axis));
    match op {
        ReduceOp::Sum => x.like(1),
        ReduceOp::Product => before(x) * before(x.reverse(axis)).reverse(axis),
        ReduceOp::Min | ReduceOp::Max => {
            let hits = x.eq(y.unsqueeze(axis)).cast(x.wide().dtype());
            (hits / hits.fold(ReduceOp::Sum, &[axis])).cast(x.dtype())
        }
    }
}

/// The product of `d` with the Jacobian of a softmax whose result is `y`. That is symmetric, so it serves both modes.
pub(super) fn softmax<'t>(y: Expr<'t>, d: Expr<'t>) -> Expr<'t> {
    scaled(y, d) - y * scaled(y, d).fold(ReduceOp::Sum, &[y.last()])
}

/// Whether each index of a scatter, whose operands are `x`, is in range. It broadcasts against the updates.
pub(super) fn lands<'t>(x: &[Expr<'t>]) -> Expr<'t> {
    let inside = |(axis, index): (usize, &Expr<'t>)| {
        index.index().ge(0) & index.index().lt(length(index.tracer, &x[0].dim(axis)))
    };
    x[2..].iter().enumerate().map(inside).reduce(|a, b| a & b).expect("a scatter has indices").along(0, x[1].rank())
}

/// The operands of a scatter that replaces, where of several updates to one element only the last is left in range.
pub(super) fn without_rivals<'t>(x: &[Expr<'t>]) -> Vec<Expr<'t>> {
    let (tracer, indices, mut x) = (x[0].tracer, &x[2..], x.to_vec());
    if indices[0].elements().as_const() != Some(1) {
        let order = tracer.count(indices[0].elements(), 0, 1).reshape(indices[0].shape());
        let last = tracer.zeros(DType::I32, x[0].split_shape(indices.len()).0).scatter(Combiner::Max, order, indices);
        x[2] = last.gather(indices).eq(order).select(indices[0].index(), -1);
    }
    x
}

/// The slopes of a scatter that merges, whose result is `y`, by its target and by its updates.
pub(super) fn scatter<'t>(combiner: Combiner, x: &[Expr<'t>], y: Expr<'t>) -> [Expr<'t>; 2] {
    let (&[target, updates], indices) = x.split_first_chunk().expect("a scatter has a target and updates");
    let (one, count) = (y.like(1), |holds: Expr<'t>| holds.cast(DType::F32));
    match combiner {
        Combiner::Add | Combiner::Replace => [one, one],
        Combiner::Min | Combiner::Max => {
            let (stays, wins) = (count(target.eq(y)), count(updates.eq(y.gather(indices))));
            let ties = stays.scatter(Combiner::Add, wins, indices);
            [stays / ties, wins / ties.gather(indices)].map(|share| share.cast(y.dtype()))
        }
        Combiner::Mul => {
            let (is_zero, ones) = (updates.eq(0.0), one.broadcast(y.shape()));
            let factors = is_zero.select(one, updates);
            let others = target.scatter(combiner, factors, indices).gather(indices) / factors;
            // Beside one other zero the slope is 0, and its own slope is not. So that zero stays a factor.
            let zeroes = is_zero.select(updates, 0.0);
            let other_zeroes =
                count(zeros_like(y)).scatter(Combiner::Add, count(is_zero), indices).gather(indices) - count(is_zero);
            let zero = zeros_like(y).scatter(Combiner::Add, zeroes, indices).gather(indices) - zeroes;
            let rest = other_zeroes.eq(0.0).select(one, other_zeroes.eq(1.0).select(zero, 0.0));
            [ones.scatter(combiner, updates, indices), others * rest]
        }
    }
}
