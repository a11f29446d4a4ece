//! Losses.

use super::{Expr, Node, Operator, Result, many, one};
use crate::error::require;
use crate::formula::index::checked;
use crate::formula::reduce::log_softmax;

pub(super) const OPERATORS: &[Operator] = &[
    one("NegativeLogLikelihoodLoss", "ignore_index reduction", |n| negative_likelihood(n, n.input(0))).wide(),
    many("SoftmaxCrossEntropyLoss", "ignore_index reduction", |n| {
        let logarithms = log_softmax(n.input(0), 1);
        Ok(vec![negative_likelihood(n, logarithms)?, logarithms])
    })
    .wide(),
];

fn negative_likelihood<'g>(n: &Node<'g>, x: Expr<'g>) -> Result<Expr<'g>> {
    require!(x.rank() >= 2, "{} has no axis of classes", x.ty());
    let target = n.input(1).fit(&[x.split_shape(1).0, x.split_shape(2).1].concat());
    let counted = n.maybe_int("ignore_index").map_or(target, |ignored| target.ne(ignored).select(target, 0));
    let class = checked(counted, x.dim(1))?;
    let mut weight =
        n.optional(2).map_or_else(|| x.like(1).broadcast(class.shape()), |weights| weights.gather(&[class]));
    let mut loss = -x.gather(&class.unsqueeze(1).coordinates(1)).squeeze(1) * weight;
    if let Some(ignored) = n.maybe_int("ignore_index") {
        (loss, weight) = (target.ne(ignored).select(loss, 0), target.ne(ignored).select(weight, 0));
    }
    Ok(match n.choice("reduction", &["mean", "sum", "none"])? {
        "mean" => loss.flatten().sum(0) / weight.flatten().sum(0),
        "sum" => loss.flatten().sum(0),
        _ => loss,
    })
}
