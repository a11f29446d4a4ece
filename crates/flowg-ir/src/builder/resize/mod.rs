//! The decomposition of a resize, one axis at a time: each new index is a weighted sum of a few old ones.
//!
//! Where both lengths are numbers, the indices and the weights are tables.

mod dynamic;

use crate::error::ensure;
use crate::trace::{Expr, Fault, simplest_fraction};
use crate::{Coordinates, DType, Dim, Interpolation, Resize, Rounding};

/// The most entries in the table of one axis.
const MAX_TABLE: f64 = (1 << 24) as f64;

/// What becomes of one axis.
pub(crate) enum Change {
    Repeat(i64),
    Empty,
    Tabulate(Stretch),
    /// A length is symbolic. A stated scale is a numerator and a denominator.
    Compute(Option<[i64; 2]>),
}

pub(crate) struct Stretch {
    old: f64,
    new: f64,
    scale: f64,
    /// The part of the axis that is taken, as fractions.
    region: (f64, f64),
}

/// Keys' cubic kernel.
fn cubic(distance: f64, a: f64) -> f64 {
    match distance {
        d if d <= 1.0 => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
        d if d < 2.0 => ((d - 5.0) * d + 8.0) * d * a - 4.0 * a,
        _ => 0.0,
    }
}

pub(super) fn resize<'t>(input: Expr<'t>, resize: &Resize) -> Expr<'t> {
    let mut x = if resize.interpolation == Interpolation::Nearest { input } else { input.wide() };
    for (index, axis) in resize.axes.iter().map(|&axis| axis as usize).enumerate() {
        match resize.change(index, &x.dim(axis)) {
            Ok(Change::Repeat(1)) => {}
            Ok(Change::Repeat(times)) => x = x.repeat(axis, times),
            Ok(Change::Empty) => x = x.slice(axis, 0, 0),
            Ok(Change::Tabulate(stretch)) => x = resize.stretched(x, axis, &stretch),
            Ok(Change::Compute(scale)) => x = resize.computed(x, axis, &resize.lengths[index], scale),
            Err(cause) => x.tracer.fail(Fault::Malformed(cause)),
        }
    }
    if x.dtype().is_float() && !input.dtype().is_float() { x.round() } else { x }
}

impl Resize {
    /// What becomes of the axis that `axes` lists at `index`, whose length is `old`.
    pub(crate) fn change(&self, index: usize, old: &Dim) -> Result<Change, String> {
        let (new, scale) = (&self.lengths[index], self.scale(index));
        let bound = |at: usize, default| self.region.get(at).map_or(default, |bound| bound.as_f64());
        let region = (bound(index, 0.0), bound(self.axes.len() + index, 1.0));
        match self.whole_scale(index, old) {
            Some(1) if region == (0.0, 1.0) => return Ok(Change::Repeat(1)),
            Some(times) if self.repeats(times) => return Ok(Change::Repeat(times)),
            _ => {}
        }
        let (Some(old), Some(new)) = (old.as_const(), new.as_const()) else {
            ensure!(self.coordinates != Coordinates::TfCropAndResize, "a crop depends on the sizes {old} and {new}");
            let terms = |scale| simplest_fraction(scale).filter(|_| scale > 0.0).ok_or(format!("{scale} is no scale"));
            return Ok(Change::Compute(scale.map(terms).transpose()?));
        };
        let (old, new) = (old as f64, new as f64);
        ensure!(new >= 0.0 && (old > 0.0 || new == 0.0), "an axis of {old} cannot become one of {new}");
        if new == 0.0 {
            return Ok(Change::Empty);
        }
        let stretch = Stretch { old, new, scale: scale.unwrap_or(new / old), region };
        ensure!(stretch.scale > 0.0, "{} is no scale", stretch.scale);
        ensure!(
            new * 2.0 * self.radius(&stretch) <= MAX_TABLE,
            "resizing an axis from {old} to {new} is past the limit"
        );
        Ok(Change::Tabulate(stretch))
    }

    /// The scale that is stated for the axis that `axes` lists at `index`.
    pub fn scale(&self, index: usize) -> Option<f64> {
        self.scales.get(index).map(|scale| scale.as_f64()).filter(|&scale| scale != 0.0)
    }

    /// The scale of that axis, whose length is `old`, if it is a whole number that gives the new length exactly.
    pub fn whole_scale(&self, index: usize, old: &Dim) -> Option<i64> {
        let new = self.lengths.get(index)?;
        let times = if new == old { Some(1) } else { new.floor_div(old).as_const() };
        let is_stated = |times: i64| self.scale(index).is_none_or(|scale| scale == times as f64);
        times.filter(|&times| times > 0 && old * times == *new && is_stated(times))
    }

    /// Whether a whole scale simply repeats each element.
    pub fn repeats(&self, times: i64) -> bool {
        use {Coordinates::*, Rounding::*};
        // In f32, 41 times its own reciprocal is less than 1.
        let is_exact = || 1.0 - f64::from(1.0 / times as f32) * times as f64 <= f64::from(f32::EPSILON / 4.0);
        self.interpolation == Interpolation::Nearest
            && match (self.coordinates, self.rounding) {
                (Asymmetric, Floor | Simple) => true,
                (Asymmetric, FloorF32) => is_exact(),
                (HalfPixel | HalfPixelSymmetric | PytorchHalfPixel, RoundPreferFloor | RoundPreferCeil) => true,
                _ => false,
            }
    }

    /// The old coordinate of a new index.
    fn source(&self, index: f64, &Stretch { old, new, scale, region: (start, end) }: &Stretch) -> f64 {
        use Coordinates::*;
        let (centered, in_f32) = ((index + 0.5) / scale - 0.5, self.rounding == Rounding::FloorF32);
        let single = |at: f64| f64::from(at as f32 * (1.0 / scale) as f32);
        match self.coordinates {
            Asymmetric if in_f32 => single(index),
            TfHalfPixelForNn if in_f32 => single(index + 0.5),
            Asymmetric => index / scale,
            AlignCorners | PytorchHalfPixel if new == 1.0 => 0.0,
            AlignCorners => index * (old - 1.0) / (new - 1.0),
            HalfPixelSymmetric => centered + (old - new / scale) / 2.0,
            TfHalfPixelForNn => centered + 0.5,
            TfCropAndResize if new == 1.0 => (start + end) * (old - 1.0) / 2.0,
            TfCropAndResize => start * (old - 1.0) + index * (end - start) * (old - 1.0) / (new - 1.0),
            HalfPixel | PytorchHalfPixel => centered,
        }
    }

    fn nearest(&self, at: f64, scale: f64) -> f64 {
        // A coordinate that is whole or half in exact arithmetic must round as such.
        let at = if ((at * 2.0).round() - at * 2.0).abs() < 1e-9 { (at * 2.0).round() / 2.0 } else { at };
        match self.rounding {
            Rounding::RoundPreferFloor => (at - 0.5).ceil(),
            Rounding::RoundPreferCeil => (at + 0.5).floor(),
            Rounding::Ceil => at.ceil(),
            Rounding::Simple if scale < 1.0 => at.ceil(),
            Rounding::Floor | Rounding::Simple | Rounding::FloorF32 => at.floor(),
        }
    }

    /// What a distance is multiplied by before the kernel sees it.
    fn narrowing(&self, stretch: &Stretch) -> f64 {
        if self.antialias { stretch.scale.min(1.0) } else { 1.0 }
    }

    fn radius(&self, stretch: &Stretch) -> f64 {
        (if self.interpolation == Interpolation::Cubic { 2.0 } else { 1.0 } / self.narrowing(stretch)).ceil()
    }

    /// For each source, the indices that the kernel meets and their weights.
    fn taps(&self, sources: &[f64], stretch: &Stretch) -> (Vec<i64>, Vec<f64>) {
        let (radius, top) = (self.radius(stretch), stretch.old - 1.0);
        let (mut indices, mut weights) = (Vec::new(), Vec::new());
        for at in sources {
            let near = (0..2 * radius as usize).map(|tap| at.floor() - radius + 1.0 + tap as f64);
            let weight = |index: f64| match (index - at).abs() * self.narrowing(stretch) {
                _ if self.exclude_outside && !(0.0..=top).contains(&index) => 0.0,
                distance if self.interpolation == Interpolation::Cubic => cubic(distance, self.cubic.get().into()),
                distance => (1.0 - distance).max(0.0),
            };
            let total: f64 = near.clone().map(weight).sum();
            weights.extend(near.clone().map(|index| weight(index) / total));
            indices.extend(near.map(|index| index.min(top).max(0.0) as i64));
        }
        (indices, weights)
    }

    fn stretched<'t>(&self, x: Expr<'t>, axis: usize, stretch: &Stretch) -> Expr<'t> {
        let (tracer, count) = (x.tracer, stretch.new as usize);
        let sources: Vec<_> = (0..count).map(|index| self.source(index as f64, stretch)).collect();
        let y = if self.interpolation == Interpolation::Nearest {
            let nearest = sources.iter().map(|&at| i64::from(self.nearest(at, stretch.scale) as i32));
            x.take(axis, tracer.ints(nearest, DType::I32))
        } else {
            let (indices, weights) = self.taps(&sources, stretch);
            let shape = [count, indices.len() / count];
            let weights = tracer.floats(weights, x.dtype()).reshape(shape).along(axis, x.rank() + 1);
            (x.take(axis, tracer.ints(indices, DType::I32).reshape(shape)) * weights).sum(axis + 1)
        };
        if self.coordinates != Coordinates::TfCropAndResize {
            return y;
        }
        let inside = tracer.ints(sources.iter().map(|at| (0.0..=stretch.old - 1.0).contains(at).into()), DType::Bool);
        inside.along(axis, x.rank()).select(y, f64::from(self.outside.get()))
    }
}
