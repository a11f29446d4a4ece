//! Resizing an axis whose lengths are symbolic: a run computes the indices and the weights.

use crate::trace::Expr;
use crate::{Coordinates, DType, Dim, Interpolation, Resize, Rounding};

/// The old coordinate of new index `i` is exactly `(step * i + start) / unit`.
struct Line {
    step: Dim,
    start: Dim,
    unit: Dim,
}

impl Line {
    /// For the scale `above / below`. A crop is no such line.
    fn new(coordinates: Coordinates, old: &Dim, new: &Dim, [above, below]: &[Dim; 2]) -> Self {
        let (one, centered) = (Dim::from(1), below - above);
        let in_halves = |start| Self { step: below * 2, start, unit: above * 2 };
        match coordinates {
            Coordinates::Asymmetric => Self { step: below.clone(), start: 0.into(), unit: above.clone() },
            Coordinates::AlignCorners | Coordinates::TfCropAndResize => {
                Self { step: old - 1, start: 0.into(), unit: new.maximum(&2.into()) - 1 }
            }
            Coordinates::HalfPixel => in_halves(centered),
            Coordinates::PytorchHalfPixel => in_halves(centered * (new - 1).minimum(&one)),
            Coordinates::HalfPixelSymmetric => in_halves(centered + old * above - new * below),
            Coordinates::TfHalfPixelForNn => in_halves(below.clone()),
        }
    }

    /// The quotient, rounded down, and the remainder.
    ///
    /// The dividend may pass 32 bits, and GPUs are slow to divide wider ones. So floats estimate the quotient. What
    /// that leaves is small, and therefore right even if its terms wrap.
    fn at<'t>(&self, index: Expr<'t>) -> [Expr<'t>; 2] {
        let [step, start, unit] = [&self.step, &self.start, &self.unit].map(|dim| index.like(dim.clone()));
        let estimate = ((index.wide() * step.wide() + start.wide()) / unit.wide()).cast(DType::I32);
        let left = index * step + start - estimate * unit;
        let rest = left.modulo(unit);
        [estimate + (left - rest) / unit, rest]
    }
}

impl Resize {
    /// `x` with `new` elements along an axis. A stated scale comes as a fraction.
    pub(super) fn computed<'t>(&self, x: Expr<'t>, axis: usize, new: &Dim, stated: Option<[i64; 2]>) -> Expr<'t> {
        let (old, index) = (x.dim(axis), x.tracer.count(new, 0, 1));
        let scale = stated.map_or_else(|| [new.maximum(&1.into()), old.clone()], |terms| terms.map(Dim::from));
        let line = Line::new(self.coordinates, &old, new, &scale);
        if self.interpolation == Interpolation::Nearest {
            return x.take(axis, self.nearest_indices(index, &line, &scale));
        }
        let reach = Dim::from(if self.interpolation == Interpolation::Cubic { 2 } else { 1 });
        let radius = if self.antialias { (&reach * &scale[1]).ceil_div(&scale[0]).maximum(&reach) } else { reach };
        let [floor, rest] = line.at(index).map(|part| part.unsqueeze(1));
        let (tap, float) = (x.tracer.count(&radius * 2, 1, 2) - (radius - 1), |dim: &Dim| x.like(dim.clone()));
        let (near, mut distance) =
            (floor + tap, (tap.cast(x.dtype()) - rest.cast(x.dtype()) / float(&line.unit)).abs());
        if self.antialias {
            distance = distance * (float(&scale[0]) / float(&scale[1])).min(1);
        }
        let mut weights = self.kernel(distance);
        if self.exclude_outside {
            weights = (near.ge(0) & near.lt(old)).select(weights, 0);
        }
        if self.exclude_outside || self.antialias {
            weights = weights / weights.sum(1).unsqueeze(1);
        }
        (x.take(axis, near) * weights.along(axis, x.rank() + 1)).sum(axis + 1)
    }

    fn nearest_indices<'t>(&self, index: Expr<'t>, line: &Line, scale: &[Dim; 2]) -> Expr<'t> {
        let ([floor, rest], [above, below]) = (line.at(index), scale.each_ref().map(|dim| index.like(dim.clone())));
        let in_f32 = |at: Expr<'t>| (at * (below.wide() / above.wide())).cast(DType::I32);
        let goes_up = match (self.rounding, self.coordinates) {
            (Rounding::FloorF32, Coordinates::Asymmetric) => return in_f32(index.wide()),
            (Rounding::FloorF32, Coordinates::TfHalfPixelForNn) => return in_f32(index.wide() + 0.5),
            (Rounding::Floor | Rounding::FloorF32, _) => return floor,
            (Rounding::RoundPreferFloor, _) => (rest * 2).gt(line.unit.clone()),
            (Rounding::RoundPreferCeil, _) => (rest * 2).ge(line.unit.clone()),
            (Rounding::Ceil, _) => rest.gt(0),
            (Rounding::Simple, _) => rest.gt(0) & above.lt(below),
        };
        floor + goes_up.cast(DType::I32)
    }

    /// The weight of an element at a distance.
    fn kernel<'t>(&self, d: Expr<'t>) -> Expr<'t> {
        if self.interpolation == Interpolation::Linear {
            return (1.0 - d).max(0);
        }
        let a = f64::from(self.cubic.get());
        let (inner, outer) = (((a + 2.0) * d - (a + 3.0)) * d * d + 1, (d - 1) * (d - 2) * (d - 2) * a);
        d.le(1).select(inner, d.lt(2).select(outer, 0))
    }
}
