//! Normalizations.

use flowg_ir::DType;
use flowg_ir::ReduceOp::Sum;

use super::{Expr, Node, Operator, Result, many, one};
use crate::error::{refuse, require};
use crate::formula::{axes_of, norm};

pub(super) const OPERATORS: &[Operator] = &[
    many("BatchNormalization", "epsilon momentum spatial training_mode", batch_norm),
    one("InstanceNormalization", "epsilon", instance_norm).wide(),
    one("GroupNormalization", "epsilon num_groups stash_type", group_norm).wide(),
    many("LayerNormalization", "axis epsilon stash_type", layer_norm),
    one("RMSNormalization", "axis epsilon stash_type", |n| Ok(rms_norm(n)?.cast(n.input(1).dtype()))),
    one("MeanVarianceNormalization", "axes epsilon", mean_variance_norm).wide(),
    one("LpNormalization", "axis p", lp_norm).wide(),
    one("LRN", "alpha beta bias size", local_response_norm).wide(),
];

fn batch_norm<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (x, epsilon) = (n.input(0).wide(), n.float("epsilon", 1e-5));
    let per = if n.int("spatial", 1) == 0 { x.split_shape(1).1 } else { vec![x.dim(1)] };
    let [scale, bias, mean, variance] = [1, 2, 3, 4].map(|index| n.input(index).cast(x.dtype()).fit(&per));
    let spread = |values: Expr<'g>| if x.rank() > 1 { values.along(1, x.rank()) } else { values };
    if n.flag("training_mode") {
        let axes: Vec<_> = (0..x.rank()).filter(|&axis| axis != 1).collect();
        let deviation = x - x.mean(&axes);
        let (batch_variance, momentum) = ((deviation * deviation).mean(&axes), n.float("momentum", 0.9));
        let y = deviation * (batch_variance + epsilon).rsqrt() * spread(scale) + spread(bias);
        let blend =
            |old: Expr<'g>, new: Expr<'g>| (old * momentum + new.flatten() * (1.0 - momentum)).cast(n.input(3).dtype());
        return Ok(vec![y.cast(n.input(0).dtype()), blend(mean, x.mean(&axes)), blend(variance, batch_variance)]);
    }
    let factor = scale * (variance + epsilon).rsqrt();
    let convolution = n.scope.import.convolutions.borrow().get(&x.id()).cloned();
    let folded = convolution.and_then(|convolution| convolution.normalized(mean, factor, bias));
    let y = folded.unwrap_or_else(|| Ok((x - spread(mean)) * spread(factor) + spread(bias)))?;
    Ok(vec![y.cast(n.input(0).dtype())])
}

fn instance_norm<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    norm::group_norm(n.input(0), &n.input(0).dim(1), n.float("epsilon", 1e-5), [1, 2].map(|index| Some(n.input(index))))
}

fn group_norm<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, groups) = (n.input(0), n.positive("num_groups", None)?.into());
    // Before version 21, a group had one scale and one bias.
    let times = if n.version < 21 { x.dim(1).floor_div(&groups) } else { 1.into() };
    norm::group_norm(x, &groups, n.float("epsilon", 1e-5), [1, 2].map(|index| Some(n.input(index).repeat(0, &times))))
}

fn layer_norm<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (x, epsilon) = (n.input(0).wide(), n.float("epsilon", 1e-5));
    let (axis, stash) = (n.axis(-1, x.rank())?, n.dtype("stash_type", DType::F32)?);
    let y = norm::layer_norm(x, axis, epsilon, n.input(1), n.optional(2));
    let [mean, inverse_deviation] = norm::moments(x, axis, epsilon);
    Ok(vec![y.cast(n.input(0).dtype()), mean.cast(stash), inverse_deviation.cast(stash)])
}

pub(super) fn rms_norm<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    Ok(norm::rms_norm(n.input(0).wide(), n.axis(-1, n.input(0).rank())?, n.float("epsilon", 1e-5), n.input(1)))
}

fn mean_variance_norm<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    let listed = axes_of(&n.ints("axes").unwrap_or_else(|| vec![0, 2, 3]), x.rank())?;
    let axes: Vec<_> = (0..x.rank()).filter(|axis| listed.is_empty() || listed.contains(axis)).collect();
    let deviation = x - x.mean(&axes);
    Ok(deviation / ((deviation * deviation).mean(&axes).sqrt() + n.float("epsilon", 1e-9)))
}

fn lp_norm<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, axes) = (n.input(0), [n.axis(-1, n.input(0).rank())?]);
    let norm = match n.int("p", 2) {
        1 => x.abs().fold(Sum, &axes),
        2 => (x * x).fold(Sum, &axes).sqrt(),
        p => refuse!(Malformed, "attribute \"p\" must be 1 or 2, not {p}"),
    };
    Ok(norm.eq(0).select(x.like(0), x / norm))
}

fn local_response_norm<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, size) = (n.input(0), n.positive("size", None)?);
    require!(x.rank() >= 2, "{} has no channels", x.ty());
    let neighbours = n.tracer.count(x.dim(1), 0, 2) + n.tracer.count(size, 1, 2);
    let energy = (x * x).pad(1, (size - 1) / 2, size / 2, x.like(0)).take(1, neighbours).sum(2);
    Ok(x / (energy * (n.float("alpha", 1e-4) / size as f64) + n.float("bias", 1.0)).pow(n.float("beta", 0.75)))
}
