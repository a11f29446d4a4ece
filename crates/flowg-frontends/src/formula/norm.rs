//! Normalizations.

use flowg_ir::trace::{Expr, Result};
use flowg_ir::{DType, Dim, GroupNorm, LayerNorm, Op, RmsNorm};

use super::plus;
use crate::error::require;

/// An epsilon in f32, as attributes are, and what has the same norm with it as `x` has with the exact one.
fn with_short_epsilon(x: Expr<'_>, epsilon: f64) -> (Expr<'_>, f32) {
    if x.dtype() != DType::F64 || f64::from(epsilon as f32) == epsilon {
        return (x, epsilon as f32);
    }
    let short = (epsilon.abs().clamp(1e-30, 1e30) as f32).copysign(epsilon as f32);
    (x * (f64::from(short) / epsilon).sqrt(), short)
}

/// `op` over the axes from `axis` on. A scale or a bias that varies along earlier axes is applied afterwards.
fn over_rows<'g>(x: Expr<'g>, axis: usize, op: Op, scale: Expr<'g>, bias: Option<Expr<'g>>) -> Expr<'g> {
    let (row, scale, bias) = (x.split_shape(axis).1, scale.cast(x.dtype()), bias.map(|bias| bias.cast(x.dtype())));
    let normalize = |affine: &[Expr<'g>]| {
        let affine = affine.iter().map(|each| each.broadcast(&row).flatten());
        let operands: Vec<_> = [x.merge(axis..x.rank())].into_iter().chain(affine).collect();
        x.tracer.push(op, &operands).reshape(x.shape())
    };
    match bias {
        _ if scale.rank() > row.len() => plus(normalize(&[x.like(1)]) * scale, bias),
        Some(bias) if bias.rank() <= row.len() => normalize(&[scale, bias]),
        _ => plus(normalize(&[scale]), bias),
    }
}

/// `x / sqrt(mean(x²) + epsilon) * scale` over the axes from `axis` on.
pub(crate) fn rms_norm<'g>(x: Expr<'g>, axis: usize, epsilon: f64, scale: Expr<'g>) -> Expr<'g> {
    let (x, epsilon) = with_short_epsilon(x, epsilon);
    over_rows(x, axis, Op::RmsNorm(RmsNorm::default().epsilon(epsilon)), scale, None)
}

/// Mean 0 and variance 1 over the axes from `axis` on, times the scale, plus the bias.
pub(crate) fn layer_norm<'g>(
    x: Expr<'g>,
    axis: usize,
    epsilon: f64,
    scale: Expr<'g>,
    bias: Option<Expr<'g>>,
) -> Expr<'g> {
    let (x, epsilon) = with_short_epsilon(x, epsilon);
    over_rows(x, axis, Op::LayerNorm(LayerNorm::default().epsilon(epsilon)), scale, bias)
}

/// The mean over the axes from `axis` on, and one over the deviation.
pub(crate) fn moments(x: Expr<'_>, axis: usize, epsilon: f64) -> [Expr<'_>; 2] {
    let axes = Vec::from_iter(axis..x.rank());
    let deviation = x - x.mean(&axes);
    [x.mean(&axes), ((deviation * deviation).mean(&axes) + epsilon).rsqrt()]
}

/// Mean 0 and variance 1 within each of `groups` runs of channels, then a scale and a bias for each channel.
pub(crate) fn group_norm<'g>(
    x: Expr<'g>,
    groups: &Dim,
    epsilon: f64,
    affine: [Option<Expr<'g>>; 2],
) -> Result<Expr<'g>> {
    require!(x.rank() >= 2, "{} has no channels", x.ty());
    let (tracer, (mut x, epsilon)) = (x.tracer, with_short_epsilon(x, epsilon));
    let mut norm = GroupNorm::default().epsilon(epsilon);
    if *groups != x.dim(1) {
        let count = tracer.fixed(groups)?;
        let channels = x.dim(1).floor_div(groups) * count;
        let divides = (1..=i32::MAX.into()).contains(&count) && tracer.assume_equal(&channels, &x.dim(1));
        require!(divides, "{} channels do not fall into {count} groups", x.dim(1));
        (x, norm.groups) = (x.slice(1, 0, channels), count as u32);
    }
    let [scale, bias] = affine.map(|each| each.map(|each| each.fit(&[x.dim(1)])));
    let scale = scale.or_else(|| bias.map(|bias| x.like(1).broadcast(bias.shape())));
    Ok(tracer.push(Op::GroupNorm(norm), &[Some(x), scale, bias].into_iter().flatten().collect::<Vec<_>>()))
}
