//! Resize and Upsample.

use flowg_ir::{Coordinates, DType, Dim, Interpolation, Resize, Rounding};

use super::{Expr, Node, Operator, Result, one};
use crate::error::{refuse, require};
use crate::formula::axes_of;
use crate::formula::resize::{self, Target, scaled_length};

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
        // The product is rounded to f32, as exporters and ONNX Runtime do: 10 times 0.7 is 7.
        let target = |(old, scale)| Ok((scaled_length(n.tracer, old, scale, DType::F32)?, Some(scale)));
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

/// ONNX Runtime and PyTorch align the last corner at the whole length. From version 19, the standard's tests align it
/// at the length with its fraction.
fn whole_length(n: &Node<'_>, target: &Target, old: &Dim) -> Result<()> {
    let Some(scale) = target.scale.filter(|scale| scale.fract() != 0.0) else { return Ok(()) };
    let is_whole = match (old.as_const(), target.length.as_const()) {
        (Some(old), Some(new)) => new == 0 || (old as f64 * scale - new as f64).abs() <= 1e-6 * new as f64,
        _ => {
            let ceiling = (n.tracer.size(old, DType::F32) * scale).ceil().cast(DType::I64).size()?;
            n.tracer.assume(&(&target.length - ceiling))
        }
    };
    if !is_whole {
        refuse!(
            Unsupported,
            "from opset 19, corners at a fractional length have no agreed place; give sizes, not scales"
        );
    }
    Ok(())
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
    let targets: Vec<_> = targets(n, &old, legacy)?.into_iter().enumerate().map(target).collect();
    if method.coordinates == Coordinates::AlignCorners && n.version >= 19 && !n.scope.import.is_from_pytorch {
        targets.iter().zip(&old).try_for_each(|(target, old)| whole_length(n, target, old))?;
    }
    resize::resize(input, method, targets)
}
