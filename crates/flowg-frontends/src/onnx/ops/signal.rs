//! Fourier transforms, and the windows and filters that go with them.

use std::f64::consts::TAU;

use flowg_ir::trace::Tracer;
use flowg_ir::{DType, Dim};

use super::{Expr, Node, Operator, Result, dims, one};
use crate::error::require;
use crate::formula::{axis_of, signal};

pub(super) const OPERATORS: &[Operator] = &[
    one("DFT", "axis inverse onesided", dft).wide(),
    one("STFT", "onesided", stft).wide(),
    one("HannWindow", "output_datatype periodic", |n| window(n, [0.5, 0.5, 0.0])),
    one("HammingWindow", "output_datatype periodic alpha beta", hamming_window),
    one("BlackmanWindow", "output_datatype periodic", |n| window(n, [0.42, 0.5, 0.08])),
    one("MelWeightMatrix", "output_datatype", mel_weights),
];

/// The most points of a window, and the most filters and bins of a mel matrix.
const MAX_TABULATED: i64 = 1 << 24;

fn positive(tracer: &Tracer, length: Dim) -> Result<Dim> {
    require!(tracer.assume(&(&length - 1)), "the length must be positive, not {length}");
    Ok(length)
}

/// The parts of `[.., samples, 1 or 2]`.
fn parts(x: Expr<'_>) -> Result<[Expr<'_>; 2]> {
    let count = x.tracer.fixed(&x.dim(x.last()))?;
    require!(x.rank() >= 2 && (1..=2).contains(&count), "{} is neither a real nor a complex signal", x.ty());
    let real = x.at(x.last(), 0);
    Ok([real, if count == 2 { x.at(x.last(), 1) } else { x.tracer.zeros(x.dtype(), real.shape()) }])
}

fn joined<'g>(parts: [Expr<'g>; 2]) -> Expr<'g> {
    parts[0].tracer.stack(&parts, parts[0].rank())
}

fn dft<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, inverse, one_sided) = (n.input(0), n.flag("inverse"), n.flag("onesided"));
    let default = if n.version < 20 { n.int("axis", 1) } else { -2 };
    let axis = axis_of(n.optional(2).map_or(Ok(default), Expr::int)?, x.rank())?;
    require!(axis < x.last(), "the last axis holds the parts of complex numbers");
    let implied = if inverse && one_sided { x.dim(axis) * 2 - 2 } else { x.dim(axis) };
    let length = positive(n.tracer, n.optional(1).map_or(Ok(implied), Expr::size)?)?;
    let z = parts(x.move_axis(axis, x.last() - 1))?;
    let y = match (inverse, one_sided) {
        (true, true) => (signal::real_inverse(z, &length) / length).unsqueeze(x.last()),
        (true, false) => joined(signal::transform(z, &length, true)) / length,
        (false, true) => joined(signal::one_sided(signal::transform(z, &length, false))),
        (false, false) => joined(signal::transform(z, &length, false)),
    };
    Ok(y.move_axis(x.last() - 1, axis))
}

fn stft<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, step, window) = (n.input(0).along(0, 3), n.input(1).int()?, n.optional(2));
    let implied = window.map_or_else(|| x.dim(1), |window| window.dim(0));
    let length = positive(n.tracer, n.optional(3).map_or(Ok(implied), Expr::size)?)?;
    let [real, imaginary] = parts(x)?.map(|part| signal::frames(part, &length, step));
    let windowed = |frames: Expr<'g>| window.map_or(frames, |window| frames * window.fit(&dims![length]));
    let spectra = signal::transform([windowed(real?), windowed(imaginary?)], &length, false);
    Ok(joined(if n.int("onesided", 1) != 0 { signal::one_sided(spectra) } else { spectra }))
}

fn window<'g>(n: &Node<'g>, [a, b, c]: [f64; 3]) -> Result<Expr<'g>> {
    let size = n.input(0).int()?;
    require!((0..=MAX_TABULATED).contains(&size), "a window of {size} points is not between 0 and {MAX_TABULATED}");
    let period = size as f64 - if n.int("periodic", 1) != 0 { 0.0 } else { 1.0 };
    let values = (0..size).map(|i| TAU * i as f64 / period).map(|angle| a - b * angle.cos() + c * (2.0 * angle).cos());
    Ok(n.tracer.floats(values, n.dtype("output_datatype", DType::F32)?))
}

fn hamming_window<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (alpha, beta) =
        if n.version < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (n.float("alpha", 0.54), n.float("beta", 0.46)) };
    window(n, [alpha, beta, 0.0])
}

fn mel_weights<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (filters, length, rate) = (n.input(0).int()?, n.input(1).int()?, n.input(2).float()?);
    require!(
        [filters, length].iter().all(|count| (1..=MAX_TABULATED).contains(count)),
        "{filters} filters over {length} points are not between 1 and {MAX_TABULATED}"
    );
    let mel = |index| n.input(index).float().map(|hertz| (hertz / 700.0).ln_1p());
    let (low, high) = (mel(3)?, mel(4)?);
    let hertz = |edge: i64| 700.0 * (low + (high - low) * edge as f64 / (filters + 2) as f64).exp_m1();
    let edges =
        n.tracer.floats((0..filters + 2).map(|edge| ((length + 1) as f64 * hertz(edge) / rate).floor()), DType::F32);
    let [left, peak, right] = [0, 1, 2].map(|first| edges.slice(0, first, filters));
    let bin = n.tracer.count(length / 2 + 1, 0, 2).cast(DType::F32);
    let slope = bin.lt(peak).select((bin - left) / (peak - left).max(1), (right - bin) / (right - peak).max(1));
    Ok(bin.eq(peak).select(bin.like(1), slope.max(0)).cast(n.dtype("output_datatype", DType::F32)?))
}
