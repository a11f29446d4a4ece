//! Empty tensors, and element types that a format has no such operation for.

use flowg_ir::{Builder, DType, Op, ReduceOp, Result, Value};

use super::Dialect;

/// Consumers disagree on empty tensors, so none is computed with.
pub(super) fn empties(b: &mut Builder<'_>, _: &Dialect, op: &Op, x: &[Value]) -> Result<Option<Vec<Value>>> {
    let types: Vec<_> = x.iter().map(|&x| b.ty(x)).collect();
    let results = op.result_types(b.module(), &types)?;
    let is_empty = |ty: &flowg_ir::Type| ty.elements().as_const() == Some(0);
    if !op.bodies().is_empty() || !(results.iter().any(is_empty) || types.iter().copied().any(is_empty)) {
        return Ok(None);
    }
    let fold = match *op {
        _ if is_empty(&results[0]) => ReduceOp::Sum,
        Op::Concat { axis } => {
            let parts: Vec<_> = x.iter().copied().filter(|&part| !is_empty(b.ty(part))).collect();
            return Ok(Some(vec![if let [only] = parts[..] { only } else { b.concat(&parts, axis)? }]));
        }
        Op::Scatter(_) => return Ok(Some(vec![x[0]])),
        Op::Reduce { op, .. } => op,
        Op::MatMul { .. } => ReduceOp::Sum,
        _ => return Ok(None),
    };
    let filled = results.iter().map(|ty| {
        let value = b.literal(fold.identity(ty.dtype()), ty.dtype())?;
        b.broadcast(value, ty.shape())
    });
    filled.collect::<Result<_>>().map(Some)
}

/// Computes in a type that holds the same values, and casts back. A u64 passes through i64 with its bits unchanged,
/// which is right for all that does not compare: earlier passes leave no other use to a dialect that lacks it.
pub(super) fn widen(b: &mut Builder<'_>, dialect: &Dialect, op: &Op, x: &[Value]) -> Result<Option<Vec<Value>>> {
    let data = match op {
        Op::Select => 1..3,
        Op::Scatter(_) => 0..2,
        Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Softmax => 0..x.len(),
        Op::Reduce { .. } | Op::Scan { .. } | Op::Sort { .. } | Op::MatMul { .. } => 0..x.len(),
        _ => return Ok(None),
    };
    let results = op.result_types(b.module(), &x.iter().map(|&x| b.ty(x)).collect::<Vec<_>>())?;
    let dtype = if let Op::MatMul { .. } = op { results[0].dtype() } else { b.ty(x[data.start]).dtype() };
    let wide = match dtype {
        _ if (dialect.has)(op, dtype) => dtype,
        DType::F16 | DType::BF16 => DType::F32,
        DType::F32 | DType::F64 => dtype,
        _ if dtype.bytes() < 4 && (dialect.has)(op, DType::I32) => DType::I32,
        _ => DType::I64,
    };
    let mut operands = x.to_vec();
    for operand in &mut operands[data] {
        *operand = b.cast(*operand, wide)?;
    }
    let computed = b.push(op.clone(), &operands)?;
    computed.into_iter().zip(results).map(|(value, ty)| b.cast(value, ty.dtype())).collect::<Result<_>>().map(Some)
}
