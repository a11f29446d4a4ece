//! A last row that sums up those above it.

use flowg_ir::DType;

use crate::table::{Column, Kind};

const LABELS: [&str; 4] = ["total", "totals", "grand total", "sum"];

pub(super) enum LastRow {
    Data,
    /// It is labelled as a total, but only some of its numbers are sums.
    Doubtful,
    Total,
}

/// Whether the last number is the sum of those above. Shown fractions may each be rounded.
fn ends_in_sum(column: &Column, last: usize) -> bool {
    let values = column.values.to_f64();
    let above = || values[..last].iter().filter(|value| !value.is_nan());
    let rounding = match column.style.decimals {
        Some(decimals @ 2..) => 0.5 * 0.1f64.powi(decimals.into()) * (last as f64).sqrt(),
        _ => 0.0,
    };
    let noise = if column.values.dtype() == DType::F32 { 1e-6 } else { 1e-12 };
    (above().sum::<f64>() - values[last]).abs() <= rounding + noise * above().map(|value| value.abs()).sum::<f64>()
}

pub(super) fn judge(columns: &[Column]) -> LastRow {
    let rows = columns.first().map_or(0, |column| column.values.elements());
    let Some(last) = rows.checked_sub(1).filter(|&above| above > 1) else { return LastRow::Data };
    let is_label = |cell: String| LABELS.contains(&cell.to_lowercase().trim_end_matches(':'));
    let labels = columns.iter().filter(|column| column.dictionary().is_some()).filter_map(|column| column.cell(last));
    if !labels.into_iter().any(is_label) {
        return LastRow::Data;
    }
    let numbers = || columns.iter().filter(|column| column.kind == Kind::Plain && column.holds(last));
    let sums: Vec<_> = numbers().filter(|column| ends_in_sum(column, last)).collect();
    // Zeros sum up to zero whatever the row is.
    match sums.iter().any(|column| column.values.to_f64()[last] != 0.0) {
        true if sums.len() == numbers().count() => LastRow::Total,
        true => LastRow::Doubtful,
        false => LastRow::Data,
    }
}
