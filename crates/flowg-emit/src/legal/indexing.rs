//! Operations that move elements, in the forms that every format has.

use flowg_ir::{BinaryOp, Builder, Combiner, CompareOp, DType, Dim, Op, Result, Type, Value};

use super::{Dialect, number};

pub(super) fn rule(b: &mut Builder<'_>, dialect: &Dialect, op: &Op, x: &[Value]) -> Result<Option<Vec<Value>>> {
    Ok(Some(vec![match op {
        Op::DimValue(dim, dtype) => {
            let value = match dim.as_const() {
                Some(value) => b.literal(value, DType::I64)?,
                None => b.dim_value(dim, DType::I64)?,
            };
            b.cast(value, *dtype)?
        }
        Op::Iota { ty, axis } => {
            let length = &ty.shape()[*axis];
            let line = b.iota(Type::new(index_type(length), [length]), 0)?;
            let line = b.cast(line, ty.dtype())?;
            let column =
                b.reshape(line, (*axis..ty.rank()).map(|i| if i == *axis { length.clone() } else { 1.into() }))?;
            b.broadcast(column, ty.shape())?
        }
        Op::Pad { axis, before, after } => pad(b, x[0], x[1], *axis, [before, after])?,
        &Op::Slice { axis, ref start, ref len, step } if step < 0 => {
            let length = b.ty(x[0]).shape()[axis].clone();
            let reversed = b.push(Op::Slice { axis, start: &length - 1, len: length.clone(), step: -1 }, x)?;
            b.push(
                Op::Slice { axis, start: length - 1 - start, len: len.clone(), step: step.saturating_neg() },
                &reversed,
            )?[0]
        }
        Op::Gather => {
            let (rows, index, _) = flatten(b, x[0], &x[1..])?;
            b.gather(rows, &[index])?
        }
        Op::Scatter(combiner) => scatter(b, dialect, *combiner, x)?,
        _ => return Ok(None),
    }]))
}

fn index_type(length: &Dim) -> DType {
    if length.as_const().is_some_and(|length| length < i32::MAX.into()) { DType::I32 } else { DType::I64 }
}

fn pad(b: &mut Builder<'_>, x: Value, fill: Value, axis: usize, lengths: [&Dim; 2]) -> Result<Value> {
    let mut shape = b.ty(x).shape().to_vec();
    let [before, after] = lengths.map(|length| {
        shape[axis] = length.clone();
        b.broadcast(fill, &shape)
    });
    b.concat(&[before?, x, after?], axis)
}

/// `x` with its indexed axes as one, the clamped indices into that axis, and where no clamping was needed.
fn flatten(b: &mut Builder<'_>, x: Value, indices: &[Value]) -> Result<(Value, Value, Value)> {
    let shape = b.ty(x).shape().to_vec();
    let (leading, rest) = shape.split_at(indices.len());
    let rows: Dim = leading.iter().product();
    let size = |b: &mut Builder<'_>, dim: Dim, dtype| match dim.as_const() {
        Some(value) => b.literal(value, dtype),
        None => b.dim_value(dim, dtype),
    };
    let (dtype, mut flat) = (index_type(&rows), None);
    for (&index, length) in indices.iter().zip(leading) {
        let index = match b.ty(index).dtype() {
            DType::U64 => {
                let most = number(b, index, i64::MAX)?;
                let fitting = b.binary(BinaryOp::Min, index, most)?;
                b.cast(fitting, DType::I64)?
            }
            DType::U32 | DType::I64 => b.cast(index, DType::I64)?,
            _ => b.cast(index, dtype)?,
        };
        let (first, last) = (number(b, index, 0)?, size(b, length - 1, b.ty(index).dtype())?);
        let clamped = b.binary(BinaryOp::Min, index, last)?;
        let clamped = b.binary(BinaryOp::Max, clamped, first)?;
        let mut inside = b.compare(CompareOp::Eq, index, clamped)?;
        let mut row = b.cast(clamped, dtype)?;
        if let Some((outer, outer_inside)) = flat {
            let stride = size(b, length.clone(), dtype)?;
            let start = b.mul(outer, stride)?;
            (row, inside) = (b.add(start, row)?, b.binary(BinaryOp::And, outer_inside, inside)?);
        }
        flat = Some((row, inside));
    }
    let (row, inside) = flat.expect("there is an index operand");
    Ok((b.reshape(x, [&rows].into_iter().chain(rest))?, row, inside))
}

/// Updates that are out of range go to one row past the end.
fn scatter(b: &mut Builder<'_>, dialect: &Dialect, combiner: Combiner, x: &[Value]) -> Result<Value> {
    let (mut target, row, inside) = flatten(b, x[0], &x[2..])?;
    let (mut shape, count, dtype) = (b.ty(target).shape().to_vec(), b.ty(row).elements(), b.ty(row).dtype());
    let rows = std::mem::replace(&mut shape[0], count.clone());
    let end = rows.as_const().map_or(Op::DimValue(rows.clone(), dtype), |rows| Op::Literal(rows.into(), dtype));
    let end = b.push(end, &[])?[0];
    let row = b.select(inside, row, end)?;
    let (row, updates) = (b.reshape(row, [count])?, b.reshape(x[1], shape)?);
    if !dialect.drops_updates {
        let zero = number(b, target, 0)?;
        target = pad(b, target, zero, 0, [&0.into(), &1.into()])?;
    }
    let mut merged = b.scatter(combiner, target, updates, &[row])?;
    if !dialect.drops_updates {
        merged = b.slice(merged, 0, 0, rows)?;
    }
    b.reshape(merged, b.ty(x[0]).shape().to_vec())
}
