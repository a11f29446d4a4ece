//! Resize and Upsample.

use flowg_ir::Dim;

use super::{Expr, Node, Operator, Result, one};
use crate::error::require;
use crate::formula::axes_of;
use crate::formula::resize::{Method, Target};

pub(super) const OPERATORS: &[Operator] = &[
    one(
        "Resize",
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value \
         keep_aspect_ratio_policy mode nearest_mode",
        resize,
    ),
    one("Upsample", "mode scales", resize),
];

const MAPPINGS: &[&str] = &[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
];

fn method(n: &Node<'_>, legacy: bool) -> Result<Method> {
    let rounding = n.choice("nearest_mode", &["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])?;
    Ok(Method {
        filter: n.choice("mode", &["nearest", "linear", "bilinear", "cubic"])?,
        mapping: if legacy { "asymmetric" } else { n.choice("coordinate_transformation_mode", MAPPINGS)? },
        rounding: if legacy { "legacy" } else { rounding },
        cubic: n.float("cubic_coeff_a", -0.75),
        antialias: n.flag("antialias"),
        exclude_outside: n.flag("exclude_outside"),
        single: false,
    })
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
    let crops = method.mapping == "tf_crop_and_resize";
    let regions = if crops { n.input(1).floats()? } else { [vec![0.0; axes.len()], vec![1.0; axes.len()]].concat() };
    require!(regions.len() == 2 * axes.len(), "its region needs {} numbers", 2 * axes.len());
    let target =
        |(i, (length, scale))| Target { axis: axes[i], length, scale, region: (regions[i], regions[axes.len() + i]) };
    let targets = targets(n, &old, legacy)?.into_iter().enumerate().map(target).collect();
    method.resize(input, targets, n.float("extrapolation_value", 0.0))
}
