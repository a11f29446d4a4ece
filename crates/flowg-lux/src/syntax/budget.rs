//! The annotation that gives a function an energy budget, which Lux and Joule spell alike.

use crate::fault::{Fault, Result};

const FORMS: [[&str; 2]; 3] = [["#[energy_budget(", ")]"], ["@energy_budget(", ")"], ["@energy(", ")"]];

/// Longer ones first.
const UNITS: [(&str, f64); 12] = [
    ("picojoules", 1e-12),
    ("nanojoules", 1e-9),
    ("microjoules", 1e-6),
    ("millijoules", 1e-3),
    ("joules", 1.0),
    ("pJ", 1e-12),
    ("nJ", 1e-9),
    ("uJ", 1e-6),
    ("\u{b5}J", 1e-6),
    ("\u{3bc}J", 1e-6),
    ("mJ", 1e-3),
    ("J", 1.0),
];

/// If `text` starts with the annotation, its length and its joules.
pub(super) fn scan(text: &str) -> Option<(usize, Result<f64>)> {
    let [open, close] = FORMS.into_iter().find(|[open, _]| text.starts_with(open))?;
    Some(match text[open.len()..].split_once(close) {
        Some((inside, _)) => (open.len() + inside.len() + close.len(), joules(inside)),
        None => (open.len(), Err(Fault::new(format!("this budget needs its `{close}`")))),
    })
}

fn joules(inside: &str) -> Result<f64> {
    if let Some(other) = ["max_watts", "max_temp_delta"].into_iter().find(|other| inside.contains(other)) {
        return Err(Fault::new(format!("flowg does not cover `{other}`")).help("a budget is `max_joules` alone"));
    }
    let inside = inside.trim().trim_end_matches(',');
    let (amount, has_key) = match inside.strip_prefix("max_joules").and_then(|rest| rest.trim().strip_prefix('=')) {
        Some(amount) => (amount, true),
        None => (inside.strip_prefix("<=").or(inside.strip_prefix('<')).unwrap_or(inside), false),
    };
    let with_unit = UNITS.iter().find_map(|(unit, scale)| Some((amount.strip_suffix(unit)?, *scale)));
    let value = with_unit.or(has_key.then_some((amount, 1.0))).and_then(|(digits, scale)| {
        Some(scale * digits.trim().trim_end_matches('.').replace('_', "").parse::<f64>().ok()?)
    });
    value.filter(|value| value.is_finite() && *value >= 0.0).ok_or_else(|| {
        Fault::new("this is no amount of energy")
            .help("write `@energy(< 50nJ)` or `#[energy_budget(max_joules = 0.001)]`")
    })
}
