//! Indices and divisors that a model's data gives. The IR clamps and gives zeros where the frameworks raise errors, so
//! each is guarded by an assertion.

use flowg_ir::trace::{Expr, Result};
use flowg_ir::{DType, Dim};

use crate::error::require;

/// The most constant indices that are checked at import.
const MOST_CHECKED: i64 = 1 << 16;

/// Indices from 0 to below `length`, as i32. Any other fails the import or the run.
pub(crate) fn checked(indices: Expr<'_>, length: Dim) -> Result<Expr<'_>> {
    guarded(indices, length, false)
}

/// The same for indices that may count from the end. They come back counted from the start.
pub(crate) fn resolved(indices: Expr<'_>, length: Dim) -> Result<Expr<'_>> {
    guarded(indices, length, true)
}

fn guarded(indices: Expr<'_>, length: Dim, from_the_end: bool) -> Result<Expr<'_>> {
    require!(indices.dtype().is_integer(), "indices must be integers, not {}", indices.ty());
    let (tracer, narrow) = (indices.tracer, indices.index());
    let from_start = || if from_the_end { narrow.lt(0).select(narrow + length.clone(), narrow) } else { narrow };
    if indices.is_constant() && indices.elements().as_const().is_some_and(|count| count <= MOST_CHECKED) {
        let values = indices.ints()?;
        let reach = |index: i64| {
            if index >= 0 {
                index
            } else if from_the_end {
                !index
            } else {
                i64::MAX
            }
        };
        if let Some(furthest) = values.iter().copied().max_by_key(|&index| reach(index)) {
            let is_inside = reach(furthest) < i64::from(i32::MAX) && tracer.assume(&(&length - 1 - reach(furthest)));
            require!(is_inside, "index {furthest} lies outside an axis of length {length}");
        }
        return Ok(if values.iter().all(|&index| index >= 0) { narrow } else { from_start() });
    }
    if indices.below().is_some_and(|end| tracer.proves(&(&length - end))) {
        return Ok(narrow);
    }
    let indices = from_start();
    // As an unsigned number, a negative index lies past the end.
    let is_inside = indices.cast(DType::U32).lt(length.clone());
    tracer.require(is_inside, &format!("an index lies outside an axis of length {length}"));
    Ok(indices)
}

/// Counts from 0 to `most`, as i32. Any other fails the run; the message calls one `what`.
pub(crate) fn counts<'g>(counts: Expr<'g>, most: Dim, what: &str) -> Expr<'g> {
    let is_inside = counts.index().cast(DType::U32).le(most.clone());
    counts.tracer.require(is_inside, &format!("{what} lies outside the range from 0 to {most}"));
    counts.index()
}

/// A divisor. An integer that is zero fails the run.
pub(crate) fn divisor(x: Expr<'_>) -> Expr<'_> {
    if x.dtype().is_integer() && !x.holds_sizes() {
        x.tracer.require(x.ne(0), "an integer is divided by zero");
    }
    x
}
