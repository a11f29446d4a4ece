//! The sizes at which one template gives way to another.

use flowg_ir::Dim;

use crate::Target;

/// The most rows for which a matmul with weights is done row by row.
pub(super) const MATVEC_ROWS: i64 = 4;
/// The most tokens that are taken to be of different sequences, and so attend one by one.
pub(crate) const BATCH_TOKENS: i64 = 64;
/// The most lines that are taken for long when nothing is known of their length.
const FEW_LINES: i64 = 64;
/// The longest line that one workgroup scans sooner than two passes do.
const SHORT_SCAN: u32 = 1 << 13;
/// The longest line that one workgroup sorts sooner than the passes of a radix sort do.
const SHORT_SORT: u32 = 1 << 12;

pub(crate) fn is_batch(tokens: &Dim) -> bool {
    tokens.as_const().is_some_and(|tokens| tokens <= BATCH_TOKENS)
}

pub(crate) fn few(rows: &Dim) -> bool {
    rows.as_const().is_some_and(|rows| rows <= MATVEC_ROWS)
}

/// A dimension that a template takes only when it is a constant.
pub(crate) fn known(dim: &Dim) -> u32 {
    dim.as_const().expect("checked when the template was chosen") as u32
}

/// The length of an axis, and the number of lines along it.
pub(crate) fn lines_of(shape: &[Dim], axis: usize) -> (Dim, Dim) {
    (shape[axis].clone(), shape[..axis].iter().chain(&shape[axis + 1..]).product())
}

/// What to take the length of an axis for. That of a few lines, if the data decides it, may be anything.
pub(crate) fn likely_length(shape: &[Dim], axis: usize, target: &Target) -> u32 {
    let (len, lines) = lines_of(shape, axis);
    if lines.as_const().is_some_and(|lines| lines <= FEW_LINES) { target.guess_large(&len) } else { target.guess(&len) }
}

/// Along any axis but the last, many lines are better scanned side by side.
pub(super) fn is_long_scan(shape: &[Dim], axis: usize, target: &Target) -> bool {
    let side_by_side = axis + 1 < shape.len() && target.guess(&lines_of(shape, axis).1) >= target.compute_units;
    target.multi_dispatch && !side_by_side && likely_length(shape, axis, target) > SHORT_SCAN
}

pub(crate) fn is_long_sort(shape: &[Dim], axis: usize, target: &Target) -> bool {
    likely_length(shape, axis, target) > SHORT_SORT
}
