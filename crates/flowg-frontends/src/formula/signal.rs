//! Fourier transforms along the last axis. A complex tensor is its real and its imaginary part.

use flowg_ir::trace::{Expr, Result};
use flowg_ir::{Dim, Fft, Op};

use crate::error::require;

pub(crate) type Complex<'g> = [Expr<'g>; 2];

/// The last axis cut, or filled with zeros, to a length.
fn sized<'g>(x: Expr<'g>, length: &Dim) -> Expr<'g> {
    let missing = x.tracer.larger(&(length - x.dim(x.last())), &0.into());
    x.pad(x.last(), 0, missing, x.like(0)).slice(x.last(), 0, length)
}

/// The transform of the first `length` samples. Neither direction divides by that.
pub(crate) fn transform<'g>(z: Complex<'g>, length: &Dim, inverse: bool) -> Complex<'g> {
    z[0].tracer.push_all(Op::Fft(Fft::default().inverse(inverse)), &z.map(|part| sized(part, length)))
}

/// The bins that tell all of a real signal's spectrum.
pub(crate) fn one_sided(spectrum: Complex<'_>) -> Complex<'_> {
    spectrum.map(|part| part.slice(part.last(), 0, part.dim(part.last()).floor_div(&2.into()) + 1))
}

/// The real signal of `length` samples whose spectrum starts with these bins, times that length.
pub(crate) fn real_inverse<'g>(bins: Complex<'g>, length: &Dim) -> Expr<'g> {
    let (axis, bin) = (bins[0].last(), bins[0].tracer.count(length, 0, 1));
    let mirrored = bin.like(length.clone()) - bin;
    let [real, imaginary] =
        bins.map(|part| sized(part, &(length.floor_div(&2.into()) + 1)).take(axis, bin.min(mirrored)));
    transform([real, bin.gt(mirrored).select(-imaginary, imaginary)], length, true)[0]
}

/// From `[.., samples]` to `[.., frames, length]`, with the frames `step` apart.
pub(crate) fn frames<'g>(x: Expr<'g>, length: &Dim, step: i64) -> Result<Expr<'g>> {
    let (tracer, room) = (x.tracer, x.dim(x.last()) - length);
    require!(step > 0 && tracer.assume(&room), "frames of {length}, {step} apart, do not suit {}", x.ty());
    Ok(x.take(x.last(), tracer.count(room.floor_div(&step.into()) + 1, 0, 2) * step + tracer.count(length, 1, 2)))
}
