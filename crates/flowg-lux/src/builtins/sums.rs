//! Sums and products that do not wrap: integers are folded in 64 bits, and a result past those fails the run.

use flowg_ir::trace::{Id, Trace};
use flowg_ir::{BinaryOp, CompareOp, DType, Dim, Op, ReduceOp, UnaryOp};

use crate::array_ops::ArrayOps;
use crate::eval::Evaluator;
use crate::fault::Result;
use crate::value::Val;

/// Adds up or multiplies an array of any type.
pub(super) type Fold<'a> = &'a dyn Fn(&mut Trace, Id) -> Result<Id>;

/// Where `total` is the true sum. Then its upper half is the sum of the upper halves, and what the lower ones carry.
fn sum_is_true(trace: &mut Trace, terms: Id, total: Id, fold: Fold<'_>) -> Result<Id> {
    let of_halves = trace.with(BinaryOp::Shr, terms, 32).and_then(|halves| fold(trace, halves))?;
    let carried = trace.with(BinaryOp::Shr, total, 32).and_then(|half| trace.binary(BinaryOp::Sub, half, of_halves))?;
    trace.cast(carried, DType::U64).and_then(|carried| trace.compare(CompareOp::Lt, carried, 1i64 << 32))
}

/// The same for a product. One that has wrapped is 2^64 or more away from that of floats, which is NaN if a zero
/// follows an overflow.
fn product_is_true(trace: &mut Trace, terms: Id, total: Id, fold: Fold<'_>) -> Result<Id> {
    let rough = trace.cast(terms, DType::F32).and_then(|floats| fold(trace, floats))?;
    let error = trace.cast(total, DType::F32).and_then(|total| trace.binary(BinaryOp::Sub, rough, total))?;
    let error = trace.one(Op::Unary(UnaryOp::Abs), &[error])?;
    trace.compare(CompareOp::Gt, error, 1i64 << 62).and_then(|is_far| trace.one(Op::Unary(UnaryOp::Not), &[is_far]))
}

/// The sums or the products that `fold` makes of up to `count` terms each.
pub(super) fn exact(e: &mut Evaluator, terms: Id, op: ReduceOp, count: &Dim, fold: Fold<'_>) -> Result<Id> {
    let own = e.trace.dtype(terms);
    if own.is_float() {
        let terms = e.trace.cast(terms, if own == DType::F64 { own } else { DType::F32 })?;
        return fold(&mut e.trace, terms);
    }
    let (wide, each) = (if own == DType::U64 { own } else { DType::I64 }, e.interval(terms));
    if op == ReduceOp::Sum && own != DType::U64 && each.summed(e.size_interval(count)).fits(DType::I32) {
        let total = e.cast(terms, DType::I32).and_then(|terms| fold(&mut e.trace, terms))?;
        return e.trace.cast(total, wide);
    }
    let is_widened = matches!(e.trace.node(terms), Some(x) if matches!(x.op, Op::Cast(_)) && e.trace.dtype(x.operands[0]).is_integer() && e.trace.dtype(x.operands[0]).bytes() < 8);
    let is_narrow = own.bytes() < 8 || is_widened && own.is_signed() || each.fits(DType::I32);
    let terms = e.trace.cast(terms, wide)?;
    let total = fold(&mut e.trace, terms)?;
    let is_true = match op {
        ReduceOp::Sum if is_narrow => return Ok(total),
        ReduceOp::Sum => sum_is_true(&mut e.trace, terms, total, fold)?,
        _ => product_is_true(&mut e.trace, terms, total, fold)?,
    };
    e.require(is_true, &Val::Text(format!("a {op} does not fit in {wide}; take it of `f64(x)`").into()))?;
    Ok(total)
}
