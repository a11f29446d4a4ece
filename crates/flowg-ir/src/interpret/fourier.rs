//! The discrete Fourier transform in f64.

use std::f64::consts::FRAC_PI_2;

use super::element::{View, write_float};

type Complex = [f64; 2];

fn times([a, b]: Complex, [c, d]: Complex) -> Complex {
    [a * c - b * d, a * d + b * c]
}

fn swapped([re, im]: Complex) -> Complex {
    [im, re]
}

/// `e^(-2πi step / count)`. Quarters of a circle are exact.
pub(crate) fn root(step: usize, count: usize) -> Complex {
    let quarters = 4 * (step % count);
    let (sin, cos) = libm::sincos(FRAC_PI_2 * (quarters % count) as f64 / count as f64);
    [[cos, -sin], [-sin, -cos], [-cos, sin], [sin, cos]][quarters / count]
}

/// The transform of a power of two of numbers.
fn by_halves(mut z: Vec<Complex>) -> Vec<Complex> {
    let (half, mut next) = (z.len() / 2, z.clone());
    let roots: Vec<_> = (0..z.len()).map(|step| root(step, z.len())).collect();
    for done in (0..z.len().ilog2()).map(|pass| 1 << pass) {
        for (place, result) in next.iter_mut().enumerate() {
            let source = place / (2 * done) * done + place % done;
            let turned = times(z[source + half], roots[place % (2 * done) * (half / done)]);
            *result = [z[source][0] + turned[0], z[source][1] + turned[1]];
        }
        std::mem::swap(&mut z, &mut next);
    }
    z
}

/// Bluestein's chirp `e^(-πi n² / length)`, and the spectrum of its conjugate over a power of two, divided by that.
pub(crate) fn chirp_and_filter(length: usize) -> (Vec<Complex>, Vec<Complex>) {
    let size = (2 * length - 1).next_power_of_two();
    let chirp: Vec<_> =
        (0..length).map(|n| root((n as u128).pow(2).rem_euclid(2 * length as u128) as usize, 2 * length)).collect();
    let tap = |place: usize| {
        chirp.get(place.min(size - place)).map_or([0.0; 2], |&[re, im]| [re, -im].map(|x| x / size as f64))
    };
    let filter = by_halves((0..size).map(tap).collect());
    (chirp, filter)
}

fn bluestein(z: Vec<Complex>, chirp: &[Complex], filter: &[Complex]) -> Vec<Complex> {
    let mut padded: Vec<_> = z.into_iter().zip(chirp).map(|(z, &chirp)| times(z, chirp)).collect();
    padded.resize(filter.len(), [0.0; 2]);
    let filtered = by_halves(padded).into_iter().zip(filter).map(|(z, &filter)| swapped(times(z, filter)));
    by_halves(filtered.collect()).into_iter().zip(chirp).map(|(z, &chirp)| times(swapped(z), chirp)).collect()
}

pub(super) fn transform(mut parts: [&View<'_>; 2], inverse: bool, mut results: [&mut [u8]; 2]) {
    if inverse {
        parts.reverse();
        results.reverse();
    }
    let (dtype, (rows, length, _)) = (parts[0].dtype, parts[0].around(parts[0].shape.len() - 1));
    let tables = (!length.is_power_of_two()).then(|| chirp_and_filter(length));
    for first in (0..rows).map(|row| row * length) {
        let z = (first..first + length).map(|index| parts.map(|part| part.float(index))).collect();
        let spectrum = match &tables {
            Some((chirp, filter)) => bluestein(z, chirp, filter),
            None => by_halves(z),
        };
        for (part, out) in results.iter_mut().enumerate() {
            let elements = out[first * dtype.bytes()..].chunks_exact_mut(dtype.bytes());
            elements.zip(&spectrum).for_each(|(element, z)| write_float(dtype, z[part], element));
        }
    }
}
