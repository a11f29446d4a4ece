//! Selections whose size the data decides.

use flowg_ir::ReduceOp::Sum;
use flowg_ir::{Combiner, DType};

use flowg_ir::trace::{Expr, Result};

/// The i32 indices at which a vector of booleans holds.
pub(crate) fn true_at(mask: Expr<'_>) -> Result<Expr<'_>> {
    let ones = mask.cast(DType::I32);
    let slot = mask.select(ones.scan(Sum, 0) - 1, -1);
    let count = mask.tracer.measure(ones.sum(0), &mask.dim(0))?;
    Ok(mask.tracer.zeros(DType::I32, [count]).scatter(Combiner::Replace, mask.positions(0), &[slot]))
}

/// The coordinates of flat indices into `x`.
pub(crate) fn unravel<'g>(flat: Expr<'g>, x: Expr<'g>) -> Vec<Expr<'g>> {
    (0..x.rank()).map(|axis| flat / x.split_shape(axis + 1).1.iter().product::<flowg_ir::Dim>() % x.dim(axis)).collect()
}
