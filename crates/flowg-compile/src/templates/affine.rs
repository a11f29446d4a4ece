//! Indices that are sums of multiples of their own coordinates, as those of a sliding window are.
//!
//! As an [`Index`], such a sum needs no clamp, and windows that overlap share their loads.

use flowg_ir::{BinaryOp, Dim, Op, Scalar, Value};

use super::Fused;
use crate::kernel::Index;

/// The most sums and products from an index down to a coordinate, which bounds the search.
const DEPTH: u32 = 5;

impl<'k> Fused<'k> {
    /// An element of an integer tensor, and the most that any of its elements is, if all are such sums.
    pub(super) fn affine(&self, value: Value, at: &[Index<'k>]) -> Option<(Index<'k>, Dim)> {
        self.affine_within(value, at, DEPTH)
    }

    fn affine_within(&self, value: Value, at: &[Index<'k>], depth: u32) -> Option<(Index<'k>, Dim)> {
        let dtype = self.graph.ty(value).dtype();
        let node =
            self.graph.producer(value).filter(|_| !dtype.is_float() && dtype.bytes() >= 4 && !self.is_read(value))?;
        let operand = |number: usize| node.operands()[number];
        let (index, most) = match *node.op() {
            Op::Literal(Scalar::Int(number @ 0..), _) => (self.k.index(u32::try_from(number).ok()?), number.into()),
            Op::Iota { axis, .. } => (at[axis], &self.shape(value)[axis] - 1),
            Op::Cast(_) => self.affine_within(operand(0), at, depth)?,
            Op::Reshape(ref to) => {
                self.affine_within(operand(0), &self.reshape(to, self.shape(operand(0)), at), depth)?
            }
            Op::Broadcast(_) => self.affine_within(operand(0), &self.unbroadcast(self.shape(operand(0)), at), depth)?,
            Op::Binary(op @ (BinaryOp::Add | BinaryOp::Mul)) => {
                let below = depth.checked_sub(1)?;
                let ((a, most_a), (b, most_b)) =
                    (self.affine_within(operand(0), at, below)?, self.affine_within(operand(1), at, below)?);
                if op == BinaryOp::Add { (a + b, most_a + most_b) } else { (a * b, most_a * most_b) }
            }
            _ => return None,
        };
        most.as_const().is_none_or(|most| most <= i32::MAX.into()).then_some((index, most))
    }
}
