//! Resizing, one axis at a time: each new index is a weighted sum of a few old ones, tabulated at import.

use flowg_ir::{DType, Dim};

use crate::error::{refuse, require};
use flowg_ir::trace::{Expr, Result};

/// The most entries in the table of one axis.
const MAX_TABLE: f64 = (1 << 24) as f64;

/// How to interpolate, in the words of ONNX.
pub(crate) struct Method {
    pub filter: &'static str,
    pub mapping: &'static str,
    pub rounding: &'static str,
    pub cubic: f64,
    pub antialias: bool,
    pub exclude_outside: bool,
    /// Whether the nearest index is the floor of a product in f32, as in PyTorch, and not of an exact quotient.
    pub single: bool,
}

/// What is asked of one axis.
pub(crate) struct Target {
    pub axis: usize,
    pub length: Dim,
    /// `None` follows from the lengths.
    pub scale: Option<f64>,
    /// The part of the axis that is taken, as fractions.
    pub region: (f64, f64),
}

/// The same in numbers.
struct Stretch {
    old: f64,
    new: f64,
    scale: f64,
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

impl Method {
    /// Whether a whole scale simply repeats each element.
    fn repeats(&self, times: i64) -> bool {
        // In f32, 41 times its own reciprocal is less than 1.
        if self.single && 1.0 - f64::from(1.0 / times as f32) * times as f64 > f64::from(f32::EPSILON / 4.0) {
            return false;
        }
        let centered = self.mapping.contains("half_pixel") && !self.mapping.starts_with("tf");
        let floors = self.mapping == "asymmetric" && matches!(self.rounding, "floor" | "legacy");
        self.filter == "nearest" && (floors || (centered && self.rounding.starts_with("round")))
    }

    /// The old coordinate of a new index.
    fn source(&self, index: f64, &Stretch { old, new, scale, region: (start, end) }: &Stretch) -> f64 {
        let centered = (index + 0.5) / scale - 0.5;
        let single = |at: f64| f64::from((at as f32 * (1.0 / scale) as f32).floor());
        match self.mapping {
            "asymmetric" if self.single => single(index),
            "tf_half_pixel_for_nn" if self.single => single(index + 0.5),
            "asymmetric" => index / scale,
            "align_corners" | "pytorch_half_pixel" if new == 1.0 => 0.0,
            "align_corners" => index * (old - 1.0) / (new - 1.0),
            "half_pixel_symmetric" => centered + (old - new / scale) / 2.0,
            "tf_half_pixel_for_nn" => centered + 0.5,
            "tf_crop_and_resize" if new == 1.0 => (start + end) * (old - 1.0) / 2.0,
            "tf_crop_and_resize" => start * (old - 1.0) + index * (end - start) * (old - 1.0) / (new - 1.0),
            _ => centered,
        }
    }

    fn nearest(&self, at: f64, scale: f64) -> f64 {
        // A coordinate that is whole or half in exact arithmetic must round as such.
        let at = if ((at * 2.0).round() - at * 2.0).abs() < 1e-9 { (at * 2.0).round() / 2.0 } else { at };
        match self.rounding {
            "round_prefer_floor" => (at - 0.5).ceil(),
            "round_prefer_ceil" => (at + 0.5).floor(),
            "ceil" => at.ceil(),
            "legacy" if scale < 1.0 => at.ceil(),
            _ => at.floor(),
        }
    }

    fn apply<'g>(&self, x: Expr<'g>, axis: usize, stretch: &Stretch, outside: f64) -> Result<Expr<'g>> {
        let narrowing = if self.antialias { stretch.scale.min(1.0) } else { 1.0 };
        let radius = (if self.filter == "cubic" { 2.0 } else { 1.0 } / narrowing).ceil();
        if (stretch.new * 2.0 * radius).partial_cmp(&MAX_TABLE).is_none_or(|order| order.is_gt()) {
            refuse!(Unsupported, "resizing an axis from {} to {} is past the limit", stretch.old, stretch.new);
        }
        // Releases of the standard disagree on whether the corner lies at the fractional length or at the whole one.
        if self.mapping == "align_corners" && (stretch.old * stretch.scale - stretch.new).abs() > 1e-6 * stretch.new {
            refuse!(
                Unsupported,
                "aligning corners at a fractional length has no agreed meaning; give sizes, not scales"
            );
        }
        let (tracer, top, count) = (x.tracer, stretch.old - 1.0, stretch.new as usize);
        let sources: Vec<_> = (0..count).map(|index| self.source(index as f64, stretch)).collect();
        let y = if self.filter == "nearest" {
            x.take(
                axis,
                tracer.ints(sources.iter().map(|&at| self.nearest(at, stretch.scale) as i32 as i64), DType::I32),
            )
        } else {
            let (mut indices, mut weights, taps) = (Vec::new(), Vec::new(), 2 * radius as usize);
            for at in &sources {
                let near = (0..taps).map(|tap| at.floor() - radius + 1.0 + tap as f64);
                let weight = |index: f64| match (index - at).abs() * narrowing {
                    _ if self.exclude_outside && !(0.0..=top).contains(&index) => 0.0,
                    distance if self.filter == "cubic" => cubic(distance, self.cubic),
                    distance => (1.0 - distance).max(0.0),
                };
                let total: f64 = near.clone().map(weight).sum();
                weights.extend(near.clone().map(|index| weight(index) / total));
                indices.extend(near.map(|index| index.min(top).max(0.0) as i64));
            }
            let weights = tracer.floats(weights, x.dtype()).reshape([count, taps]).along(axis, x.rank() + 1);
            (x.take(axis, tracer.ints(indices, DType::I32).reshape([count, taps])) * weights).sum(axis + 1)
        };
        if self.mapping != "tf_crop_and_resize" {
            return Ok(y);
        }
        let inside = tracer.ints(sources.iter().map(|at| (0.0..=top).contains(at).into()), DType::Bool);
        Ok(inside.along(axis, x.rank()).select(y, outside))
    }

    /// Resizes the axes that `targets` name. What lies outside the tensor, in a target's region, becomes `outside`.
    pub(crate) fn resize<'g>(&self, input: Expr<'g>, targets: Vec<Target>, outside: f64) -> Result<Expr<'g>> {
        let (tracer, channels_last) = (input.tracer, input.lies_channels_last());
        let x = if channels_last { input.channels_last() } else { input };
        let mut x = if self.filter == "nearest" { x } else { x.wide() };
        for Target { axis, length: new, scale, region } in targets {
            let old = input.dim(axis);
            let axis = match axis {
                1 if channels_last => input.last(),
                2.. if channels_last => axis - 1,
                _ => axis,
            };
            let times = new.floor_div(&old).as_const().filter(|&times| times > 0 && &old * times == new);
            match times.filter(|&times| scale.is_none_or(|scale| scale == times as f64)) {
                Some(1) if region == (0.0, 1.0) => {}
                Some(times) if self.repeats(times) => x = x.repeat(axis, times),
                _ => {
                    let (old, new) = (tracer.fixed(&old)? as f64, tracer.fixed(&new)? as f64);
                    require!(new >= 0.0 && (old > 0.0 || new == 0.0), "an axis of {old} cannot become one of {new}");
                    let stretch = Stretch { old, new, scale: scale.unwrap_or(new / old), region };
                    x = if new == 0.0 { x.slice(axis, 0, 0) } else { self.apply(x, axis, &stretch, outside)? };
                }
            }
        }
        let x = if x.dtype().is_float() && !input.dtype().is_float() { x.round() } else { x }.cast(input.dtype());
        Ok(if channels_last { x.channels_first() } else { x })
    }
}
