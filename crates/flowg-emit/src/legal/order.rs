//! Reductions, scans and sorts, for formats that lack them or that order NaN in their own way.

use flowg_ir::BinaryOp::{And, Or, Shl, Shr, Xor};
use flowg_ir::CompareOp::{Eq, Gt, Lt, Ne};
use flowg_ir::{Body, Builder, DType, Dim, Op, ReduceOp, Result, Type, UnaryOp, Value};

use super::{Dialect, number};

/// No tensor in memory has an axis of 2^40 elements.
const MOST_DOUBLINGS: u32 = 40;

pub(super) fn rule(b: &mut Builder<'_>, dialect: &Dialect, op: &Op, x: &[Value]) -> Result<Option<Vec<Value>>> {
    Ok(Some(match *op {
        Op::Reduce { op: fold @ (ReduceOp::Min | ReduceOp::Max), axis } => {
            vec![extremum(b, dialect, fold, x[0], axis)?]
        }
        Op::Reduce { op: fold, axis } if b.ty(x[0]).dtype().is_integer() && !(dialect.has)(op, DType::I64) => {
            let (mut shape, fill) = (b.ty(x[0]).shape().to_vec(), number(b, x[0], fold.identity(DType::I64))?);
            let padded = b.pad(x[0], fill, axis, 1, 0)?;
            let running = scan(b, dialect, fold, padded, axis)?;
            let last = b.slice(running, axis, shape.remove(axis), 1)?;
            vec![b.reshape(last, shape)?]
        }
        Op::Scan { op: fold, axis } => vec![scan(b, dialect, fold, x[0], axis)?],
        Op::Sort { axis, descending } => {
            let order = match b.ty(x[0]).dtype() {
                _ if !(dialect.has)(op, DType::F32) => bitonic(b, x[0], axis, descending)?,
                dtype if dtype.is_float() && !dialect.orders_nan => nan_last(b, x[0], axis, descending)?,
                DType::U64 if !(dialect.has)(op, DType::U64) => {
                    let keys = flip_sign(b, x[0], DType::I64)?;
                    b.sort(keys, axis, descending)?.1
                }
                _ => return Ok(None),
            };
            vec![along(b, x[0], axis, order)?, order]
        }
        _ => return Ok(None),
    }))
}

/// Between u64 and i64, keeping the order.
fn flip_sign(b: &mut Builder<'_>, x: Value, to: DType) -> Result<Value> {
    let sign = number(b, x, i64::MIN)?;
    let flipped = b.binary(Xor, x, sign)?;
    b.cast(flipped, to)
}

fn extremum(b: &mut Builder<'_>, dialect: &Dialect, op: ReduceOp, mut x: Value, axis: usize) -> Result<Value> {
    let dtype = b.ty(x).dtype();
    if b.ty(x).shape()[axis].as_const().is_none() {
        // The axis may be empty, and a wider type has another identity.
        let fill = b.literal(op.identity(dtype), dtype)?;
        x = b.pad(x, fill, axis, 0, 1)?;
    }
    if dtype == DType::U64 && !(dialect.has)(&Op::Reduce { op, axis }, dtype) {
        let keys = flip_sign(b, x, DType::I64)?;
        let best = b.reduce(op, keys, axis)?;
        return flip_sign(b, best, dtype);
    }
    let best = b.reduce(op, x, axis)?;
    if !dtype.is_float() || dialect.orders_nan {
        return Ok(best);
    }
    let is_nan = b.compare(Ne, x, x)?;
    let (any_nan, nan) = (b.reduce(ReduceOp::Max, is_nan, axis)?, number(b, x, f64::NAN)?);
    b.select(any_nan, nan, best)
}

/// Where the dialect has no scan, each step doubles the run of elements that every position has folded.
fn scan(b: &mut Builder<'_>, dialect: &Dialect, op: ReduceOp, x: Value, axis: usize) -> Result<Value> {
    if (dialect.has)(&Op::Scan { op, axis }, DType::F32) {
        return b.scan(op, x, axis);
    }
    let (dtype, length) = (b.ty(x).dtype(), b.ty(x).shape()[axis].clone());
    let wide = if dtype.is_float() && dtype.bytes() < 4 { DType::F32 } else { dtype };
    let (mut folded, fill) = (b.cast(x, wide)?, b.literal(op.identity(wide), wide)?);
    let most = length.as_const().or_else(|| b.module().symbol(length.as_symbol()?)?.max()).unwrap_or(i64::MAX);
    for run in (0..MOST_DOUBLINGS).map(|doubling| 1i64 << doubling).take_while(|&run| run < most) {
        let run = length.minimum(&run.into());
        let kept = b.slice(folded, axis, 0, &length - &run)?;
        let earlier = b.pad(kept, fill, axis, run, 0)?;
        folded = b.binary(op.step(), earlier, folded)?;
    }
    b.cast(folded, dtype)
}

/// The elements of `x` at the positions along `axis` that `order` gives.
fn along(b: &mut Builder<'_>, x: Value, axis: usize, order: Value) -> Result<Value> {
    let ty = b.ty(order).clone();
    let indices = (0..ty.rank()).map(|i| if i == axis { Ok(order) } else { b.iota(ty.clone(), i) });
    let indices = indices.collect::<Result<Vec<_>>>()?;
    b.gather(x, &indices)
}

/// Two stable sorts with no NaN in their keys: by value, then by whether the value is NaN.
fn nan_last(b: &mut Builder<'_>, x: Value, axis: usize, descending: bool) -> Result<Value> {
    let (is_nan, zero) = (b.compare(Ne, x, x)?, number(b, x, 0)?);
    let keys = b.select(is_nan, zero, x)?;
    let by_value = b.sort(keys, axis, descending)?.1;
    let is_nan = along(b, is_nan, axis, by_value)?;
    let by_kind = b.sort(is_nan, axis, descending)?.1;
    along(b, by_value, axis, by_kind)
}

/// Whether `x` is below `y`, where NaN is the largest value.
fn below(b: &mut Builder<'_>, x: Value, y: Value) -> Result<Value> {
    let less = b.compare(Lt, x, y)?;
    if !b.ty(x).dtype().is_float() {
        return Ok(less);
    }
    let (is_number, is_nan) = (b.compare(Eq, x, x)?, b.compare(Ne, y, y)?);
    let only_nan = b.binary(And, is_number, is_nan)?;
    b.binary(Or, less, only_nan)
}

/// The order of a stable sort, by a bitonic network in which every exchange puts the earlier element first. Partners
/// past the end can then be left out, so the length need not be a power of two.
fn bitonic(b: &mut Builder<'_>, x: Value, axis: usize, descending: bool) -> Result<Value> {
    let mut swap: Vec<_> = (0..b.ty(x).rank()).collect();
    swap.swap(0, axis);
    let keys = b.transpose(x, &swap)?;
    let ty = b.ty(keys).clone();
    let (order, one) = (b.iota(ty.with_dtype(DType::I32), 0)?, b.literal(1, DType::I32)?);

    let mut step = Builder::new(b.module_mut(), "exchange");
    exchange(&mut step, &ty, descending)?;
    let (body, start) = (Body::new(step.finish()?)?, b.literal(true, DType::Bool)?);
    let sorted = b.push(Op::While { body, turns: 0.into() }, &[start, keys, order, one, one])?;
    b.transpose(sorted[1], &swap)
}

/// One stage of the network, which merges sorted runs of `run` elements and has come down to partners `gap` apart.
fn exchange(b: &mut Builder<'_>, ty: &Type, descending: bool) -> Result<()> {
    let (keys, order) = (b.input("keys", ty.clone()), b.input("order", ty.with_dtype(DType::I32)));
    let [run, gap] = ["run", "gap"].map(|name| b.input(name, Type::scalar(DType::I32)));
    let (one, length) = (b.literal(1, DType::I32)?, b.dim_value(&ty.shape()[0], DType::I32)?);
    let (mirrors, twice) = (b.compare(Eq, gap, run)?, b.binary(Shl, run, one)?);
    let mirror = b.sub(twice, one)?;
    let mask = b.select(mirrors, mirror, gap)?;
    let own = b.iota(Type::new(DType::I32, &ty.shape()[..1]), 0)?;
    let partner = b.binary(Xor, own, mask)?;
    let exists = b.compare(Lt, partner, length)?;
    let partner = b.select(exists, partner, own)?;
    let (other_keys, other_order) = (b.gather(keys, &[partner])?, b.gather(order, &[partner])?);

    let (first, second) = if descending { (keys, other_keys) } else { (other_keys, keys) };
    let (ahead, behind) = (below(b, first, second)?, below(b, second, first)?);
    let (not_behind, was_earlier) = (b.unary(UnaryOp::Not, behind)?, b.compare(Lt, other_order, order)?);
    let wins_tie = b.binary(And, not_behind, was_earlier)?;
    let precedes = b.binary(Or, ahead, wins_tie)?;
    let holds_later = b.compare(Gt, own, partner)?;
    let column = (0..ty.rank()).map(|axis| if axis == 0 { ty.shape()[0].clone() } else { Dim::from(1) });
    let holds_later = b.reshape(holds_later, column)?;
    let takes = b.binary(Xor, precedes, holds_later)?;

    let (merged, halved) = (b.compare(Eq, gap, one)?, b.binary(Shr, gap, one)?);
    let run = b.select(merged, twice, run)?;
    let next = [
        ("again", b.compare(Lt, run, length)?),
        ("keys", b.select(takes, other_keys, keys)?),
        ("order", b.select(takes, other_order, order)?),
        ("run", run),
        ("gap", b.select(merged, twice, halved)?),
    ];
    next.into_iter().for_each(|(name, value)| b.output(name, value));
    Ok(())
}
