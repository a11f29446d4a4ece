//! Fourier transforms, as products with a table of roots of unity, and the windows and filters that go with them.

use std::f64::consts::TAU;

use flowg_ir::{DType, Dim};

use super::{Expr, Node, Operator, Result, dims, one};
use crate::error::{refuse, require};
use crate::formula::axis_of;
use crate::formula::slice::pad_or_crop;

pub(super) const OPERATORS: &[Operator] = &[
    one("DFT", "axis inverse onesided", dft).wide(),
    one("STFT", "onesided", stft).wide(),
    one("HannWindow", "output_datatype periodic", |n| window(n, [0.5, 0.5, 0.0])),
    one("HammingWindow", "output_datatype periodic alpha beta", hamming_window),
    one("BlackmanWindow", "output_datatype periodic", |n| window(n, [0.42, 0.5, 0.08])),
    one("MelWeightMatrix", "output_datatype", mel_weights),
];

/// A transform takes time in the square of its length.
const MAX_LENGTH: i64 = 1 << 14;

fn bounded(length: i64) -> Result<i64> {
    require!(length > 0, "the length must be positive, not {length}");
    if length > MAX_LENGTH {
        refuse!(Unsupported, "a length of {length} is past the limit of {MAX_LENGTH}");
    }
    Ok(length)
}

/// The first `bins` sums of `[.., samples, 1 or 2]` against the roots of unity of order `length`: `[.., bins, 2]`.
fn transform<'g>(x: Expr<'g>, length: i64, bins: i64, inverse: bool) -> Result<Expr<'g>> {
    let (draft, parts) = (x.draft, x.draft.fixed(&x.dim(x.last()))?);
    require!(x.rank() >= 2 && (1..=2).contains(&parts), "{} is neither a real nor a complex signal", x.ty());
    let (axis, turn) = (x.rank() - 2, if inverse { TAU } else { -TAU } / length as f64);
    let powers = draft.count(bins, 0, 2) * draft.count(x.dim(axis), 1, 2) % length;
    let table =
        |part: fn(f64) -> f64| draft.floats((0..length).map(|k| part(turn * k as f64)), x.dtype()).gather(&[powers]);
    // A signal's mean belongs to bin 0 alone. Taken out first, it adds no rounding error to the other bins.
    let whole = x.dim(axis) == length.into();
    let mean = if whole { x.mean(&[axis]) } else { draft.zeros(x.dtype(), [1, parts]) };
    let sums = |part, root| (x - mean).at(axis + 1, part).with_rank(2).times_transposed(table(root));
    let (mut real, mut imaginary) = (sums(0, f64::cos), sums(0, f64::sin));
    if parts == 2 {
        (real, imaginary) = (real - sums(1, f64::sin), imaginary + sums(1, f64::cos));
    }
    let rest = draft.stack(&[real, imaginary], real.rank()).reshape([x.split_shape(axis).0, dims![bins, 2]].concat());
    let constant = (mean * length).pad(mean.last(), 0, 2 - parts, x.like(0));
    Ok(rest.positions(axis).eq(0).select(rest + constant, rest))
}

fn dft<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, inverse, one_sided) = (n.input(0), n.flag("inverse"), n.flag("onesided"));
    let default = if n.version < 20 { n.int("axis", 1) } else { -2 };
    let axis = axis_of(n.optional(2).map_or(Ok(default), Expr::int)?, x.rank())?;
    require!(axis < x.last(), "the last axis holds the parts of complex numbers");
    let implied = if inverse && one_sided { x.dim(axis) * 2 - 2 } else { x.dim(axis) };
    let length = bounded(n.optional(1).map_or_else(|| n.draft.fixed(&implied), Expr::int)?)?;
    let (samples, half) = (x.last() - 1, length / 2 + 1);
    let sized = |count: i64| {
        let growth = Dim::from(count - n.draft.fixed(&x.dim(axis))?);
        Result::Ok(pad_or_crop(x.move_axis(axis, samples), samples, &0.into(), &growth, x.like(0)))
    };
    let y = if inverse && one_sided {
        // Each bin but the first and the middle one also stands for its mirror image.
        let counts = n.draft.floats((0..half).map(|bin| if 2 * bin % length == 0 { 1.0 } else { 2.0 }), x.dtype());
        transform(sized(half)? * counts.unsqueeze(1), length, length, true)?.slice(x.last(), 0, 1)
    } else {
        transform(sized(length)?, length, if one_sided { half } else { length }, inverse)?
    };
    Ok(if inverse { y / length } else { y }.move_axis(samples, axis))
}

fn stft<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, step, window) = (n.input(0).along(0, 3), n.input(1).int()?, n.optional(2));
    let implied = window.map_or_else(|| x.dim(1), |window| window.dim(0));
    let length = bounded(n.optional(3).map_or_else(|| n.draft.fixed(&implied), Expr::int)?)?;
    require!(
        step > 0 && n.draft.assume(&(x.dim(1) - length)),
        "frames of {length}, {step} apart, do not suit {}",
        x.ty()
    );
    let count = (x.dim(1) - length).floor_div(&step.into()) + 1;
    let frames = x.take(1, n.draft.count(count, 0, 2) * step + n.draft.count(length, 1, 2));
    let frames = window.map_or(frames, |window| frames * window.fit(&dims![length]).unsqueeze(1));
    transform(frames, length, if n.int("onesided", 1) != 0 { length / 2 + 1 } else { length }, false)
}

fn window<'g>(n: &Node<'g>, [a, b, c]: [f64; 3]) -> Result<Expr<'g>> {
    let size = super::unrolled(n, &n.input(0).int()?.into())?;
    let period = size as f64 - if n.int("periodic", 1) != 0 { 0.0 } else { 1.0 };
    let values = (0..size).map(|i| TAU * i as f64 / period).map(|angle| a - b * angle.cos() + c * (2.0 * angle).cos());
    Ok(n.draft.floats(values, n.dtype("output_datatype", DType::F32)?))
}

fn hamming_window<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (alpha, beta) =
        if n.version < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (n.float("alpha", 0.54), n.float("beta", 0.46)) };
    window(n, [alpha, beta, 0.0])
}

fn mel_weights<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (filters, length, rate) = (bounded(n.input(0).int()?)?, bounded(n.input(1).int()?)?, n.input(2).float()?);
    let mel = |index| n.input(index).float().map(|hertz| (hertz / 700.0).ln_1p());
    let (low, high) = (mel(3)?, mel(4)?);
    let hertz = |edge: i64| 700.0 * (low + (high - low) * edge as f64 / (filters + 2) as f64).exp_m1();
    let edges =
        n.draft.floats((0..filters + 2).map(|edge| ((length + 1) as f64 * hertz(edge) / rate).floor()), DType::F32);
    let [left, peak, right] = [0, 1, 2].map(|first| edges.slice(0, first, filters));
    let bin = n.draft.count(length / 2 + 1, 0, 2).cast(DType::F32);
    let slope = bin.lt(peak).select((bin - left) / (peak - left).max(1), (right - bin) / (right - peak).max(1));
    Ok(bin.eq(peak).select(bin.like(1), slope.max(0)).cast(n.dtype("output_datatype", DType::F32)?))
}
