//! Lets a matmul read quantized weights as they are stored.

use std::sync::Arc;

use crate::{
    BinaryOp, Codec, ConstId, Constant, DType, Field, FieldKind, FunctionGraph, Module, Op, Piece, Result, Rewriter,
    Value, rewrite,
};

/// The lengths of blocks that kernels decode, the best first.
const BLOCKS: [usize; 4] = [256, 128, 64, 32];

/// A matrix `(codes - zero) * scales`. The zero point and each scale have one number, or one for each row.
struct Dequantized {
    codes: ConstId,
    zero: Option<Value>,
    scales: Vec<Value>,
}

impl Dequantized {
    fn find(r: &Rewriter<'_>, matrix: Value) -> Option<Self> {
        let operand_of = |x: Value, is_wanted: fn(&Op) -> bool| {
            r.producer(x).filter(|node| is_wanted(node.op())).map(|node| node.operands()[0])
        };
        let mut x = operand_of(matrix, |op| matches!(op, Op::Reshape(_))).unwrap_or(matrix);
        let (rows, rank) = (r.ty(matrix).shape().first(), r.ty(x).rank());
        if r.ty(x).shape().first() != rows {
            return None;
        }
        let mut peel = |op: BinaryOp| {
            let node = r.producer(x).filter(|node| *node.op() == Op::Binary(op))?;
            let source = operand_of(node.operands()[1], |op| matches!(op, Op::Broadcast(_)))?;
            let (ty, count) = (r.ty(source), r.ty(source).elements());
            let is_per_row = count == 1.into() || ty.rank() == rank && ty.shape()[0] == count;
            is_per_row.then(|| (source, x = node.operands()[0]).0)
        };
        let scales = std::iter::from_fn(|| peel(BinaryOp::Mul)).collect();
        let zero = peel(BinaryOp::Sub);
        let bytes = operand_of(x, |op| matches!(op, Op::Cast(_)))?;
        let &Op::Constant(codes) = r.producer(bytes)?.op() else { return None };
        let are_bytes = matches!(r.ty(bytes).dtype(), DType::I8 | DType::U8) && r.ty(bytes).elements() != 0.into();
        are_bytes.then_some(Self { codes, zero, scales })
    }
}

/// The bytes of `codes`, less `zero`, as an encoded matrix. All its readers share one constant.
fn encoded(module: &mut Module, codes: ConstId, shape: [usize; 2], block: usize, zero: i32) -> Result<ConstId> {
    let source = module.constant(codes);
    let kind = if source.ty().dtype() == DType::I8 { FieldKind::Signed } else { FieldKind::Unsigned { zero } };
    let code = Field::new(kind, [Piece::new(8, (0..8 * block as u32).step_by(8))])?;
    let codec = Arc::new(Codec::new(source.ty().dtype().name(), block, code, [])?);
    let matrix = Constant::encoded(source.name(), &shape, codec, source.data().clone())?;
    let is_same = |other: &Constant| {
        other.data().as_ptr() == matrix.data().as_ptr() && (other.ty(), other.codec()) == (matrix.ty(), matrix.codec())
    };
    let known = module.constant_ids().find(|&id| is_same(module.constant(id)));
    Ok(known.unwrap_or_else(|| module.add_constant(matrix)))
}

/// Moves the zero point and the scales of constant bytes from before a matmul to behind it.
///
/// A matmul of floats then takes the bytes as encoded weights, and one of integers through a cast. No weight is read.
pub fn sink_dequantization(module: &mut Module, function: &FunctionGraph) -> Result<FunctionGraph> {
    rewrite(module, function, |r| {
        let (&Op::MatMul { transpose_b: true, .. }, &[x, matrix]) = (r.op(), r.operands()) else { return Ok(None) };
        let (dtype, shape) = (r.ty(matrix).dtype(), r.ty(matrix).static_shape());
        let (Some(&[rows, depth]), Some(mut weights)) = (shape.as_deref(), Dequantized::find(r, matrix)) else {
            return Ok(None);
        };
        let codes = match (dtype, BLOCKS.into_iter().find(|&block| depth.is_multiple_of(block))) {
            (DType::I32, _) => {
                let codes = r.push(Op::Constant(weights.codes), &[])?[0];
                let codes = r.reshape(codes, [rows, depth])?;
                r.cast(codes, dtype)?
            }
            (DType::F32, Some(block)) if r.ty(x).dtype() != DType::F64 => {
                // A codec has one zero point, and only for unsigned codes.
                let is_unsigned = r.module().constant(weights.codes).ty().dtype() == DType::U8;
                let zero = weights.zero.and_then(|zero| r.graph().uniform(zero)).map(|zero| zero.as_f64());
                let zero = zero.filter(|&zero| is_unsigned && zero == f64::from(zero as u8));
                weights.zero.take_if(|_| zero.is_some());
                let id = encoded(r.module_mut(), weights.codes, [rows, depth], block, zero.unwrap_or(0.0) as i32)?;
                r.push(Op::Constant(id), &[])?[0]
            }
            _ => return Ok(None),
        };
        let mut y = r.keep(&[x, codes])?[0];
        if let Some(zero) = weights.zero {
            let shifted = r.traced(&[y, x, zero], |operands| {
                let (y, x, zero) = (operands[0], operands[1].cast(dtype), operands[2].flatten());
                vec![y - x.sum(x.last()).unsqueeze(x.last()) * zero]
            });
            y = shifted?[0];
        }
        for scale in weights.scales {
            y = r.traced(&[y, scale], |operands| vec![operands[0] * operands[1].flatten()])?[0];
        }
        Ok(Some(vec![y]))
    })
}
