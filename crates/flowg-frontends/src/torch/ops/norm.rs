//! Normalizations.

use flowg_ir::{DType, Dim};

use super::{Call, Expr, Operator, Result, many, one};
use crate::error::{refuse, require};
use crate::formula::{norm, plus};

pub(super) const OPERATORS: &[Operator] = &[
    many("layer_norm native_layer_norm", layer_norm),
    one("rms_norm", rms_norm),
    many("batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training", |c| {
        Ok(vec![batch_norm(c, c.flag("training", false))?])
    }),
    one("instance_norm", instance_norm),
    many("group_norm native_group_norm", group_norm),
    one("cosine_similarity", cosine_similarity),
    one("_weight_norm", weight_norm),
];

/// The first of the axes that are normalized together.
fn first_axis(c: &Call<'_, '_>) -> usize {
    c.x().rank().saturating_sub(c.items("normalized_shape").len())
}

fn weight<'g>(c: &Call<'_, 'g>) -> Expr<'g> {
    c.maybe_operand("weight").unwrap_or_else(|| c.input().like(1))
}

fn layer_norm<'g>(c: &Call<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (x, axis, epsilon) = (c.input(), first_axis(c), c.float("eps", 1e-5));
    let [mean, inverse_deviation] = norm::moments(x, axis, epsilon);
    Ok(vec![norm::layer_norm(x, axis, epsilon, weight(c), c.maybe_operand("bias")), mean, inverse_deviation])
}

fn rms_norm<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let least = if c.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    Ok(norm::rms_norm(c.input(), first_axis(c), c.float("eps", least), weight(c)))
}

/// Scales and shifts each channel.
fn affine<'g>(c: &Call<'_, 'g>, x: Expr<'g>) -> Expr<'g> {
    let [weight, bias] = ["weight", "bias"].map(|name| c.maybe_operand(name).map(|each| each.along(1, x.rank())));
    plus(weight.map_or(x, |weight| x * weight), bias)
}

fn batch_norm<'g>(c: &Call<'_, 'g>, uses_own_moments: bool) -> Result<Expr<'g>> {
    let (x, epsilon) = (c.input(), c.float("eps", 1e-5));
    require!(x.rank() >= 2, "{} has no channels", x.ty());
    if uses_own_moments {
        c.inference(c.has("running_mean"))?;
        let axes: Vec<_> = (0..x.rank()).filter(|&axis| axis != 1).collect();
        let deviation = x - x.mean(&axes);
        return Ok(affine(c, deviation * ((deviation * deviation).mean(&axes) + epsilon).rsqrt()));
    }
    let (mean, factor) = (c.operand("running_mean"), weight(c) * (c.operand("running_var") + epsilon).rsqrt());
    let bias = c.maybe_operand("bias").unwrap_or_else(|| x.like(0).broadcast(mean.shape()));
    let convolution = c.scope.import.convolutions.borrow().get(&x.id()).cloned();
    let spread = |each: Expr<'g>| each.along(1, x.rank());
    let folded = convolution.and_then(|convolution| convolution.normalized(mean, factor, bias));
    folded.unwrap_or_else(|| Ok((x - spread(mean)) * spread(factor) + spread(bias)))
}

fn instance_norm<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    if !c.flag("use_input_stats", true) {
        return batch_norm(c, false);
    }
    c.inference(c.has("running_mean"))?;
    in_groups(c, &c.x().dim(1))
}

fn group_norm<'g>(c: &Call<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let Some(groups) = c.maybe_size("num_groups").or(c.maybe_size("group")) else {
        refuse!(Malformed, "it has no groups")
    };
    ["N", "C", "HxW"].into_iter().for_each(|idle| _ = c.item(idle));
    Ok(vec![in_groups(c, &groups)?])
}

fn in_groups<'g>(c: &Call<'_, 'g>, groups: &Dim) -> Result<Expr<'g>> {
    norm::group_norm(c.input(), groups, c.float("eps", 1e-5), ["weight", "bias"].map(|name| c.maybe_operand(name)))
}

fn cosine_similarity<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let both = c.tracer.broadcast_together(&[c.input(), c.promote(c.nth(1))]);
    let (axis, least) = (c.axis("dim", 1, both[0])?, c.float("eps", 1e-8));
    let unit = |x: Expr<'g>| x / super::reduce::norm(x, 2.0, &[axis]).max(least);
    Ok((unit(both[0]) * unit(both[1])).sum(axis))
}

fn weight_norm<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (direction, kept) = (c.input(), c.int("dim", 0));
    let axes: Vec<_> = (0..direction.rank()).filter(|&axis| axis as i64 != kept).collect();
    Ok(direction * (c.operand("g") / super::reduce::norm(direction, 2.0, &axes)))
}
