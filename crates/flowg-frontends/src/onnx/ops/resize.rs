//! Resize and Upsample.

use flowg_ir::{Coordinates, Dim, Interpolation, Resize, Rounding};

use super::{Expr, Node, Operator, Result, one};
use crate::error::require;
use crate::formula::axes_of;
use crate::formula::resize::{self, Target};

pub(super) const OPERATORS: &[Operator] = &[
    one(
        "Resize",
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value \
         keep_aspect_ratio_policy mode nearest_mode",
        resize,
    ),
    one("Upsample", "mode scales", resize),
];

/// The variant that an attribute names. The first is its default.
fn keyword<T: Copy + std::str::FromStr<Err = flowg_ir::Error>>(
    n: &Node<'_>,
    name: &str,
    all: &[T],
    spell: fn(T) -> &'static str,
) -> Result<T> {
    Ok(n.choice(name, &all.iter().map(|&variant| spell(variant)).collect::<Vec<_>>())?.parse()?)
}

fn method(n: &Node<'_>, legacy: bool) -> Result<Resize> {
    use Rounding::*;
    let interpolation = match n.choice("mode", &["nearest", "linear", "bilinear", "cubic"])? {
        "nearest" => Interpolation::Nearest,
        "cubic" => Interpolation::Cubic,
        _ => Interpolation::Linear,
    };
    let method = Resize::default().interpolation(interpolation);
    if legacy {
        return Ok(method.coordinates(Coordinates::Asymmetric).rounding(Simple));
    }
    Ok(method
        .coordinates(keyword(n, "coordinate_transformation_mode", Coordinates::ALL, Coordinates::name)?)
        .rounding(keyword(n, "nearest_mode", &[RoundPreferFloor, RoundPreferCeil, Floor, Ceil], Rounding::name)?)
        .cubic(n.float("cubic_coeff_a", -0.75) as f32)
        .antialias(n.flag("antialias"))
        .exclude_outside(n.flag("exclude_outside"))
        .outside(n.float("extrapolation_value", 0.0) as f32))
}

/// The new length and the scale of each axis. A scale of `None` follows from the lengths.
fn targets(n: &Node<'_>, old: &[Dim], legacy: bool) -> Result<Vec<(Dim, Option<f64>)>> {
    let fixed = |length: &Dim| n.tracer.fixed(length).map(|length| length as f64);
    let scales = n.filled(if legacy { 1 } else { 2 }).map(Expr::floats).transpose()?.or_else(|| n.floats("scales"));
    if let Some(scales) = scales {
        let sound = scales.len() == old.len() && scales.iter().all(|&scale| scale > 0.0);
        require!(sound, "it needs {} positive scales, not {scales:?}", old.len());
        let target = |(old, scale): (&Dim, f64)| {
            // The product is rounded to f32, as exporters and ONNX Runtime do: 10 times 0.7 is 7.
            let new =
                if scale.fract() == 0.0 { old * scale as i64 } else { Dim::from((fixed(old)? * scale) as f32 as i64) };
            Ok((new, Some(scale)))
        };
        return old.iter().zip(scales).map(target).collect();
    }
    let sizes = n.input(3).sizes()?;
    require!(sizes.len() == old.len(), "it needs {} sizes, not {sizes:?}", old.len());
    let pick = match n.choice("keep_aspect_ratio_policy", &["stretch", "not_larger", "not_smaller"])? {
        "stretch" => return Ok(sizes.into_iter().map(|size| (size, None)).collect()),
        "not_larger" => f64::min,
        _ => f64::max,
    };
    let scale = sizes
        .iter()
        .zip(old)
        .try_fold(f64::NAN, |scale, (new, old)| Result::Ok(pick(scale, fixed(new)? / fixed(old)?)))?;
    old.iter().map(|old| Ok((Dim::from((fixed(old)? * scale + 0.5) as i64), Some(scale)))).collect()
}

fn resize<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (input, legacy) = (n.input(0), n.version < 11 || n.proto.op_type == "Upsample");
    let (method, rank) = (method(n, legacy)?, input.rank());
    let axes = n.ints("axes").map_or_else(|| Ok((0..rank).collect()), |axes| axes_of(&axes, rank))?;
    let old: Vec<_> = axes.iter().map(|&axis| input.dim(axis)).collect();
    let crops = method.coordinates == Coordinates::TfCropAndResize;
    let regions = if crops { n.input(1).floats()? } else { [vec![0.0; axes.len()], vec![1.0; axes.len()]].concat() };
    require!(regions.len() == 2 * axes.len(), "its region needs {} numbers", 2 * axes.len());
    let target =
        |(i, (length, scale))| Target { axis: axes[i], length, scale, region: (regions[i], regions[axes.len() + i]) };
    let targets = targets(n, &old, legacy)?.into_iter().enumerate().map(target).collect();
    resize::resize(input, method, targets)
}
