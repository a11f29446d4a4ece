//! `torch.fft` and `torch.stft`.

use flowg_ir::Dim;

use super::complex::{joined, parts};
use super::{Call, Expr, Item, Operator, Result, one};
use crate::error::{refuse, require};
use crate::formula::axes_of;
use crate::formula::signal::{self, Complex};

/// Those that take or give complex numbers.
pub(super) const COMPLEX: &[Operator] = &[
    one("fft_fft fft_fft2 fft_fftn", |c| named(c, Kind::Whole, false)),
    one("fft_ifft fft_ifft2 fft_ifftn", |c| named(c, Kind::Whole, true)),
    one("fft_rfft fft_rfft2 fft_rfftn", |c| named(c, Kind::FromReal, false)),
    one("fft_ihfft fft_ihfft2 fft_ihfftn", |c| named(c, Kind::FromReal, true)),
    one("_fft_c2c", |c| core(c, Kind::Whole, !c.flag("forward", true))),
    one("_fft_r2c", |c| core(c, if c.flag("onesided", true) { Kind::FromReal } else { Kind::Whole }, false)),
    one("_fft_c2r", |c| core(c, Kind::ToReal, true)),
];

/// Those that may see only real numbers, too.
pub(super) const ANY: &[Operator] = &[
    one("fft_irfft fft_irfft2 fft_irfftn", |c| named(c, Kind::ToReal, true)),
    one("fft_hfft fft_hfft2 fft_hfftn", |c| named(c, Kind::ToReal, false)),
    one("stft", short_time),
];

pub(super) const REAL: &[Operator] = &[
    one("fft_fftshift", |c| shifted(c, |length| length.ceil_div(&2.into()))),
    one("fft_ifftshift", |c| shifted(c, |length| length.floor_div(&2.into()))),
    one("fft_fftfreq", |c| {
        let (count, bin) = (c.size("n"), c.tracer.count(c.size("n"), 0, 1));
        Ok(frequencies(c, (bin * 2).lt(count.clone()).select(bin, bin - count)))
    }),
    one("fft_rfftfreq", |c| Ok(frequencies(c, c.tracer.count(c.size("n").floor_div(&2.into()) + 1, 0, 1)))),
    one("hann_window", |c| Ok(window(c, [0.5, 0.5]))),
    one("hamming_window", |c| Ok(window(c, [c.float("alpha", 0.54), c.float("beta", 0.46)]))),
];

/// What the last of a transform's axes holds.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Whole,
    /// The signal is real, so half of the spectrum is given.
    FromReal,
    /// Half of a spectrum is taken, whose signal is real.
    ToReal,
}

/// What the result is divided by.
#[derive(Clone, Copy)]
enum Norm {
    One,
    Root,
    Length,
}

struct Transform {
    kind: Kind,
    inverse: bool,
    norm: Norm,
    axes: Vec<usize>,
    /// The signal's length along each axis, where it is stated.
    lengths: Vec<Option<Dim>>,
}

fn named<'g>(c: &Call<'_, 'g>, kind: Kind, inverse: bool) -> Result<Expr<'g>> {
    let (z, lengths) = (parts(c, 0), [c.sizes("n"), c.sizes("s")].concat());
    let (rank, mut listed) = (z[0].rank(), c.ints("dim"));
    if listed.is_empty() {
        let count = match c.name.chars().last() {
            Some('2') => 2,
            Some('n') if lengths.is_empty() => rank,
            Some('n') => lengths.len(),
            _ => 1,
        };
        listed = (-(count as i64)..0).collect();
    }
    let norm = match (c.text("norm", "backward"), inverse) {
        ("ortho", _) => Norm::Root,
        ("backward", true) | ("forward", false) => Norm::Length,
        ("backward", false) | ("forward", true) => Norm::One,
        (other, _) => refuse!(Malformed, "{other:?} is no normalization"),
    };
    require!([0, listed.len()].contains(&lengths.len()), "lengths {lengths:?} do not suit the axes {listed:?}");
    let lengths = (0..listed.len()).map(|index| lengths.get(index).filter(|&length| *length != (-1).into()).cloned());
    Transform { kind, inverse, norm, axes: axes_of(&listed, rank)?, lengths: lengths.collect() }.apply(z)
}

fn core<'g>(c: &Call<'_, 'g>, kind: Kind, inverse: bool) -> Result<Expr<'g>> {
    let (z, code) = (parts(c, 0), c.count("normalization"));
    let Some(&norm) = [Norm::One, Norm::Root, Norm::Length].get(code as usize) else {
        refuse!(Malformed, "{code} is no normalization")
    };
    let axes = axes_of(&c.ints("dim"), z[0].rank())?;
    let mut lengths = vec![None; axes.len()];
    lengths.last_mut().into_iter().for_each(|last| *last = c.maybe_size("last_dim_size"));
    Transform { kind, inverse, norm, axes, lengths }.apply(z)
}

fn along<'g>(z: Complex<'g>, axis: usize, change: impl FnOnce(Complex<'g>) -> Complex<'g>) -> Complex<'g> {
    change(z.map(|part| part.move_axis(axis, part.last()))).map(|part| part.move_axis(part.last(), axis))
}

impl Transform {
    fn signal_lengths(&self, x: Expr<'_>) -> Result<Vec<Dim>> {
        let length = |(index, stated): (usize, &Option<Dim>)| {
            let (own, is_half) = (x.dim(self.axes[index]), self.kind == Kind::ToReal && index + 1 == self.axes.len());
            let length = stated.clone().unwrap_or(if is_half { own * 2 - 2 } else { own });
            require!(x.tracer.assume(&(&length - 1)), "the length must be positive, not {length}");
            Ok(length)
        };
        self.lengths.iter().enumerate().map(length).collect()
    }

    fn apply<'g>(&self, z: Complex<'g>) -> Result<Expr<'g>> {
        let lengths = self.signal_lengths(z[0])?;
        let (Some((&axis, others)), Some(length)) = (self.axes.split_last(), lengths.last()) else {
            refuse!(Malformed, "it has no axis to transform")
        };
        let whole = |z, (&axis, length)| along(z, axis, |z| signal::transform(z, length, self.inverse));
        let on_others = |z| others.iter().zip(&lengths).fold(z, whole);
        let y = match self.kind {
            Kind::Whole => joined(on_others(whole(z, (&axis, length)))),
            Kind::FromReal => joined(on_others(along(whole(z, (&axis, length)), axis, signal::one_sided))),
            Kind::ToReal => {
                // For a real result, turning the other way is taking the conjugate first.
                let [real, imaginary] = on_others(z);
                let bins = [real, if self.inverse { imaginary } else { -imaginary }];
                along(bins, axis, |bins| [signal::real_inverse(bins, length); 2])[0]
            }
        };
        let count = y.like(lengths.iter().product::<Dim>());
        Ok(match self.norm {
            Norm::One => y,
            Norm::Root => y / count.sqrt(),
            Norm::Length => y / count,
        })
    }
}

/// The signal comes already padded, if its frames are centered.
fn short_time<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (length, is_real) = (c.count("n_fft"), !matches!(c.at(0), Item::Complex(_)));
    let (step, width) = (c.int("hop_length", length / 4), c.int("win_length", length));
    require!((1..=length).contains(&width), "a window of {width} does not suit frames of {length}");
    if c.flag("align_to_window", false) || c.has("pad_mode") || c.has("center") {
        refuse!(Unsupported, "it pads its own signal; run_decompositions() spells that out");
    }
    let ([real, imaginary], front) =
        (parts(c, 0).map(|part| signal::frames(part, &length.into(), step)), (length - width) / 2);
    let (real, imaginary) = (real?, imaginary?);
    let window = c.maybe_operand("window").unwrap_or_else(|| real.like(1)).broadcast([width]);
    let window = window.pad(0, front, length - width - front, real.like(0));
    let spectra = signal::transform([real * window, imaginary * window], &length.into(), false);
    let spectra = if c.flag("onesided", is_real) { signal::one_sided(spectra) } else { spectra };
    // The result's type tells whether its last axis stands for a complex number, and both lie alike.
    c.item("return_complex");
    let y = joined(spectra.map(Expr::swap_last));
    Ok(if c.flag("normalized", false) { y / (length as f64).sqrt() } else { y })
}

/// Each listed axis, or else each axis, starts at the index that `first` gives for its length.
fn shifted<'g>(c: &Call<'_, 'g>, first: fn(&Dim) -> Dim) -> Result<Expr<'g>> {
    Ok(c.axes("dim", c.x())?.into_iter().fold(c.x(), |x, axis| {
        let length = x.dim(axis);
        x.take(axis, (c.tracer.count(&length, 0, 1) + first(&length)) % length)
    }))
}

fn frequencies<'g>(c: &Call<'_, 'g>, bins: Expr<'g>) -> Expr<'g> {
    let bins = c.promote(bins);
    bins / (bins.like(c.size("n")) * c.float("d", 1.0))
}

/// `a - b cos(2π i / period)`. A window of one element is 1.
fn window<'g>(c: &Call<'_, 'g>, [a, b]: [f64; 2]) -> Expr<'g> {
    let length = c.size("window_length");
    let index = c.promote(c.tracer.count(&length, 0, 1));
    let period = index.like(&length - i64::from(!c.flag("periodic", true)));
    index.like(length).eq(1).select(index.like(1), a - b * (index * std::f64::consts::TAU / period).cos())
}
