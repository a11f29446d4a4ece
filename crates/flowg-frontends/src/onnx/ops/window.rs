//! The attributes that describe a sliding window.

use flowg_ir::{Padding, Window};

use super::{Node, Result};
use crate::error::require;
use crate::formula::window;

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

/// The window that a node's attributes state, whatever its `auto_pad` adds.
pub(super) fn stated_window(n: &Node<'_>, kernel: &[i64]) -> Result<Window> {
    let rank = kernel.len();
    let pads = if auto_pad(n)? == "VALID" { vec![0; 2 * rank] } else { per_axis(n, "pads", 2 * rank, 0)? };
    window::window(kernel, &per_axis(n, "strides", rank, 1)?, &per_axis(n, "dilations", rank, 1)?, &pads)
}

/// A node's window, with its padding.
pub(super) fn padded_window(n: &Node<'_>, kernel: &[i64]) -> Result<Window> {
    let window = stated_window(n, kernel)?;
    Ok(match auto_pad(n)? {
        "SAME_UPPER" => window.pads([]).padding(Padding::SameUpper),
        "SAME_LOWER" => window.pads([]).padding(Padding::SameLower),
        _ => window.ceil(n.flag("ceil_mode")),
    })
}
