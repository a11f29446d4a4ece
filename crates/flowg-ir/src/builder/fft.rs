//! The decomposition of the Fourier transform, in n log n time and linear memory for every length.
//!
//! A length with only small factors takes Cooley and Tukey's passes, each a map whose elements are butterflies. Any other is a
//! convolution with a chirp, after Bluestein, which takes transforms of a power of two. A symbolic length always does,
//! with a loop of passes of radix two.

use std::f64::consts::{PI, TAU};
use std::ops::{Add, Mul, Sub};

use crate::interpret::fourier;
use crate::trace::{Expr, Tracer};
use crate::{Constant, DType, Dim, Fft, Tensor, Type};

/// The longest butterfly, and the largest prime that has one.
const MOST_RADIX: usize = 32;
const MOST_PRIME: usize = 31;

#[derive(Clone, Copy)]
struct Complex<'t>([Expr<'t>; 2]);

impl<'t> Complex<'t> {
    fn each(self, change: impl FnMut(Expr<'t>) -> Expr<'t>) -> Self {
        Self(self.0.map(change))
    }

    /// With its parts exchanged. Doing so before and after a transform turns it the other way.
    fn swapped(self) -> Self {
        Self([self.0[1], self.0[0]])
    }

    fn conjugate(self) -> Self {
        Self([self.0[0], -self.0[1]])
    }

    /// `e^(-i angle)`.
    fn turning(angle: Expr<'t>) -> Self {
        Self([angle.cos(), -angle.sin()])
    }

    /// A table in the type of `like`.
    fn table(like: Expr<'t>, values: &[[f64; 2]]) -> Self {
        Self([0, 1].map(|part| {
            let numbers = values.iter().map(|value| value[part]);
            let bytes: Vec<u8> = match like.dtype() {
                DType::F64 => numbers.flat_map(f64::to_le_bytes).collect(),
                _ => numbers.flat_map(|number| (number as f32).to_le_bytes()).collect(),
            };
            let tensor =
                Tensor::from_bytes(like.dtype(), [values.len()], bytes).expect("the shape comes from the length");
            like.tracer.opaque(Constant::new("roots of unity", tensor))
        }))
    }

    /// Turned clockwise by `step` parts in `count` of a circle. Quarters are exact.
    fn turned(self, step: usize, count: usize) -> Self {
        let Self([re, im]) = self;
        match (4 * step % count, 4 * step / count % 4) {
            (0, 0) => self,
            (0, 1) => Self([im, -re]),
            (0, 2) => Self([-re, -im]),
            (0, _) => Self([-im, re]),
            _ => self * Self(fourier::root(step, count).map(|part| re.like(part))),
        }
    }
}

impl Add for Complex<'_> {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self([self.0[0] + other.0[0], self.0[1] + other.0[1]])
    }
}

impl Sub for Complex<'_> {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self([self.0[0] - other.0[0], self.0[1] - other.0[1]])
    }
}

impl Mul for Complex<'_> {
    type Output = Self;
    fn mul(self, Self([c, d]): Self) -> Self {
        let Self([a, b]) = self;
        Self([a * c - b * d, a * d + b * c])
    }
}

pub(super) fn transform<'t>(parts: [Expr<'t>; 2], fft: &Fft) -> [Expr<'t>; 2] {
    let (shape, last) = (parts[0].shape(), parts[0].last());
    let oriented = |z: Complex<'t>| if fft.inverse { z.swapped() } else { z };
    let rows = oriented(Complex(parts).each(|part| part.merge(0..last)));
    let spectrum = match shape[last].as_const().map(|length| length as usize) {
        Some(0 | 1) => rows,
        Some(length) if let Some(radices) = radices(length) => in_passes(rows, &radices),
        Some(length) => bluestein(rows, length),
        None => of_any_length(rows, &shape[last]),
    };
    oriented(spectrum).each(|part| part.reshape(&shape)).0
}

/// Factors of a length that have butterflies, if it is their product.
fn radices(mut length: usize) -> Option<Vec<usize>> {
    let mut radices = Vec::new();
    while length > 1 {
        // Two passes of 8 cost less than one of 32 and one of 2.
        let longest = (length != 2 * MOST_RADIX).then_some(MOST_RADIX);
        let mut candidates = longest.into_iter().chain((2..=16).rev()).chain(17..=MOST_PRIME);
        length /= *radices.push_mut(candidates.find(|&radix| length.is_multiple_of(radix))?);
    }
    Some(radices)
}

/// The transform of a few numbers, written out.
fn butterfly<'t>(z: &[Complex<'t>]) -> Vec<Complex<'t>> {
    let count = z.len();
    if count % 2 == 1 {
        return (0..count).map(|k| (1..count).fold(z[0], |sum, j| sum + z[j].turned(j * k, count))).collect();
    }
    let [even, odd] = [0, 1].map(|first| butterfly(&z[first..].iter().copied().step_by(2).collect::<Vec<_>>()));
    let pairs: Vec<_> = (0..count / 2).map(|k| (even[k], odd[k].turned(k, count))).collect();
    pairs.iter().map(|&(a, b)| a + b).chain(pairs.iter().map(|&(a, b)| a - b)).collect()
}

/// The transform of rows whose length is the product of `radices`. Each pass reads what the one before has written in
/// that order, so the digits of the frequencies end up reversed, and a transpose sorts them.
fn in_passes<'t>(mut z: Complex<'t>, radices: &[usize]) -> Complex<'t> {
    let (like, length, mut frequencies) = (z.0[0], radices.iter().product::<usize>(), vec![0]);
    let (tracer, rows) = (like.tracer, like.dim(0));
    for &radix in radices {
        let (groups, done) = (length / radix / frequencies.len(), frequencies.len());
        let parts = z.each(|part| part.reshape([rows.clone(), radix.into(), groups.into(), done.into()]));
        let roots: Vec<_> =
            (0..radix * done).map(|i| fourier::root(i / done * frequencies[i % done], radix * done)).collect();
        let roots = Complex::table(like, &roots).each(|part| part.reshape([radix, done]));
        let next = tracer.map([rows.clone(), groups.into(), done.into()], |[row, group, k]| {
            let input = |r: usize| {
                let x = parts.each(|part| part.gather(&[row, k.like(r as i64), group, k]));
                if r == 0 || done == 1 { x } else { x * roots.each(|part| part.gather(&[k.like(r as i64), k])) }
            };
            let outputs = butterfly(&(0..radix).map(input).collect::<Vec<_>>());
            [0, 1].map(|part| tracer.stack(&outputs.iter().map(|z| z.0[part]).collect::<Vec<_>>(), 0))
        });
        z = Complex(next);
        frequencies = frequencies.iter().flat_map(|low| (0..radix).map(move |digit| low + digit * done)).collect();
    }
    let digits: Vec<_> = [rows.clone()].into_iter().chain(radices.iter().map(|&radix| radix.into())).collect();
    let order: Vec<_> = [0].into_iter().chain((1..digits.len()).rev()).collect();
    z.each(|part| part.reshape(&digits).transpose(order.clone()).reshape([rows.clone(), length.into()]))
}

/// `chirp * ((z * chirp) convolved with a filter)`, given the filter's spectrum over its length.
fn convolved<'t>(
    z: Complex<'t>,
    chirp: Complex<'t>,
    filter: Complex<'t>,
    transform: impl Fn(Complex<'t>) -> Complex<'t>,
) -> Complex<'t> {
    let (length, zero) = (z.0[0].dim(1), z.0[0].like(0));
    let padded = (z * chirp).each(|part| part.pad(1, 0, filter.0[0].elements() - &length, zero));
    transform((transform(padded) * filter).swapped()).swapped().each(|part| part.slice(1, 0, &length)) * chirp
}

fn bluestein(z: Complex<'_>, length: usize) -> Complex<'_> {
    let (chirp, filter) = fourier::chirp_and_filter(length);
    let radices = radices(filter.len()).expect("it is a power of two");
    convolved(z, Complex::table(z.0[0], &chirp), Complex::table(z.0[0], &filter), |z| in_passes(z, &radices))
}

fn of_any_length<'t>(z: Complex<'t>, length: &Dim) -> Complex<'t> {
    let (tracer, dtype) = (z.0[0].tracer, z.0[0].dtype());
    let passes_power = |bit: u32| (length * 2 - 2).floor_div(&(1i64 << bit).into()).minimum(&1.into());
    let size = (1..30).fold(Dim::from(2), |size, bit| size.maximum(&(passes_power(bit) * (2i64 << bit))));
    let (place, passes) = (tracer.count(&size, 0, 1), (1..30).map(passes_power).sum::<Dim>() + 1);
    let chirp_at = |n: Expr<'t>| {
        let (n, period) = (n.cast(DType::I64), tracer.size(&(length * 2), DType::I64));
        Complex::turning((n * n % period).cast(dtype) / length.clone() * PI)
    };
    let roots = Complex::turning(place.cast(dtype) / size.clone() * TAU);
    let transform = |z| radix_two(tracer, z, roots, &passes);
    let distance = place.min(place.like(size.clone()) - place);
    let filter = chirp_at(distance).conjugate().each(|part| distance.lt(length.clone()).select(part / size.clone(), 0));
    convolved(z, chirp_at(tracer.count(length, 0, 1)), transform(filter.each(|part| part.unsqueeze(0))), transform)
}

/// The transform of rows as long as `roots`, a power of two, in a loop of `passes`.
fn radix_two<'t>(tracer: &'t Tracer, z: Complex<'t>, roots: Complex<'t>, passes: &Dim) -> Complex<'t> {
    let size = roots.0[0].dim(0);
    let pass = || {
        let (done, parts) = (tracer.parameter(Type::scalar(DType::I32)), z.each(|part| tracer.parameter(part.ty())));
        let (place, half) = (tracer.count(&size, 0, 1), done.like(size.clone()) >> 1);
        let source = ((place >> 1) & -done) + (place & (done - 1));
        let root = roots.each(|part| part.gather(&[(place & (done * 2 - 1)) * (half / done)]));
        let next = parts.each(|part| part.take(1, source)) + parts.each(|part| part.take(1, source + half)) * root;
        Ok([vec![done, parts.0[0], parts.0[1]], vec![done.lt(half), done * 2, next.0[0], next.0[1]]])
    };
    let first = vec![tracer.literal(true, DType::Bool), tracer.literal(1, DType::I32), z.0[0], z.0[1]];
    match tracer.repeat(pass, |_| (first, passes.clone())) {
        Ok(last) => Complex([last[1], last[2]]),
        Err(fault) => {
            tracer.fail(fault);
            z
        }
    }
}
