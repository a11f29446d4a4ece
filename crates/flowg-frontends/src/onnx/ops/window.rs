//! The attributes that describe a sliding window.

use flowg_ir::Dim;

use super::{Node, Result};
use crate::error::require;
use crate::formula::window::Slide;

/// An attribute with `count` numbers, each at least `least`, which is also their default.
pub(super) fn per_axis(n: &Node<'_>, name: &str, count: usize, least: i64) -> Result<Vec<i64>> {
    let values = n.ints(name).filter(|values| !values.is_empty()).unwrap_or_else(|| vec![least; count]);
    let sound = values.len() == count && values.iter().all(|value| (least..=i32::MAX.into()).contains(value));
    require!(sound, "attribute {name:?} must hold {count} numbers from {least} to below 2^31, not {values:?}");
    Ok(values)
}

pub(super) fn auto_pad(n: &Node<'_>) -> Result<&'static str> {
    n.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""])
}

/// The slides that a node's attributes state, with no places yet.
pub(super) fn stated_slides(n: &Node<'_>, kernel: &[i64]) -> Result<Vec<Slide>> {
    let rank = kernel.len();
    let pads = if auto_pad(n)? == "VALID" { vec![0; 2 * rank] } else { per_axis(n, "pads", 2 * rank, 0)? };
    Slide::each(kernel, &per_axis(n, "strides", rank, 1)?, &per_axis(n, "dilations", rank, 1)?, &pads)
}

/// The slides of a node over axes of the given lengths.
pub(super) fn slides_over(n: &Node<'_>, kernel: &[i64], lengths: &[Dim]) -> Result<Vec<Slide>> {
    require!(kernel.len() == lengths.len(), "a window of {kernel:?} does not suit the axes {lengths:?}");
    let (mut slides, mode) = (stated_slides(n, kernel)?, auto_pad(n)?);
    for (slide, length) in slides.iter_mut().zip(lengths) {
        if mode.starts_with("SAME") {
            slide.places = length.ceil_div(&slide.stride.into());
            let total = n.tracer.larger(&((&slide.places - 1) * slide.stride + slide.reach() - length), &0.into());
            slide.share(&total, mode == "SAME_UPPER");
        } else {
            slide.place(n.tracer, length, n.flag("ceil_mode"))?;
        }
    }
    Ok(slides)
}
