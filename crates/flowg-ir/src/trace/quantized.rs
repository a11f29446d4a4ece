//! Keeps quantized weights as bytes.
//!
//! Constant folding does not widen them, so it could not fold a transpose that follows their dequantization. Such a
//! transpose is therefore applied to the bytes.

use super::{Expr, Tracer};
use crate::passes::holds_quantized_weights;
use crate::{BinaryOp, Op};

/// The most operations between the bytes and their value: casts, a zero point, a scale and a folded batch norm.
const MAX_STEPS: usize = 6;

impl Expr<'_> {
    /// Whether this is constant bytes that are only widened, shifted and scaled.
    pub fn is_dequantized(self) -> bool {
        let is_spread = |x: Self| matches!(x.producer(), Some((Op::Broadcast(_), source)) if source[0].is_constant());
        let before = |x: &Self| match x.producer()? {
            (Op::Cast(_), operands) => Some(operands[0]),
            (Op::Binary(BinaryOp::Sub | BinaryOp::Mul), operands) if is_spread(operands[1]) => Some(operands[0]),
            _ => None,
        };
        let mut sources = std::iter::successors(before(&self), before).take(MAX_STEPS);
        sources.any(|x| x.is_constant() && holds_quantized_weights(&x.ty()))
    }
}

impl Tracer {
    pub(super) fn transpose_bytes<'t>(&'t self, op: &Op, operands: &[Expr<'t>]) -> Option<Expr<'t>> {
        let (Op::Transpose(order), &[x]) = (op, operands) else { return None };
        let (step, operands) = x.is_dequantized().then(|| x.producer())??;
        let transposed = |operand: Expr<'t>| match operand.producer() {
            Some((Op::Broadcast(shape), source)) => {
                let source = source[0];
                let source = if source.rank() == 0 { source } else { source.with_rank(x.rank()).apply(op.clone()) };
                source.broadcast(order.iter().map(|&axis| &shape[axis]))
            }
            _ => operand.apply(op.clone()),
        };
        Some(self.push(step, &Vec::from_iter(operands.into_iter().map(transposed))))
    }
}
