//! Finds the gathers whose indices are sums of multiples of their own coordinates, as those of windows are.

use flowg_ir::{BinaryOp, Op, Value};

use super::Preparer;
use crate::expr::{Affine, range, strides};

/// The most nodes from an index down to an iota, which bounds the cost of the search.
const MAX_DEPTH: usize = 16;

/// A constant, and a multiple of each coordinate.
struct Linear {
    constant: i128,
    slopes: Vec<i128>,
}

impl Linear {
    /// Whether all its values over a shape lie from `low` to `high`.
    fn is_within(&self, shape: &[usize], (low, high): (i128, i128)) -> bool {
        let reach = |side: fn(i128, i128) -> i128| {
            let ends =
                self.slopes.iter().zip(shape).map(|(slope, &len)| side(slope.saturating_mul(len as i128 - 1), 0));
            ends.fold(self.constant, i128::saturating_add)
        };
        low <= reach(i128::min) && reach(i128::max) <= high
    }
}

impl Preparer<'_> {
    fn linear(&self, value: Value, depth: usize) -> Option<Linear> {
        let (node, shape, dtype) = (self.block.graph.producer(value)?, self.shape(value), self.dtype(value));
        if !dtype.is_integer() || depth == MAX_DEPTH || self.place(value).is_some() {
            return None;
        }
        let operand = |index: usize| self.linear(node.operands()[index], depth + 1);
        let (mut constant, mut slopes) = (0, vec![0; shape.len()]);
        match node.op() {
            Op::Literal(flowg_ir::Scalar::Int(number), _) => constant = (*number).into(),
            Op::DimValue(dim, _) => constant = self.eval(dim).into(),
            Op::Iota { axis, .. } => slopes[*axis] = (shape[*axis] > 1).into(),
            Op::Cast(_) => Linear { constant, slopes } = operand(0)?,
            Op::Broadcast(_) | Op::Transpose(_) | Op::Reshape(_) => {
                let (from, inner) = (self.shape(node.operands()[0]), operand(0)?);
                let long = |shape: &[usize]| (0..shape.len()).filter(|&axis| shape[axis] != 1).collect::<Vec<_>>();
                let moves: Vec<_> = match node.op() {
                    Op::Broadcast(_) => (0..from.len()).zip(shape.len() - from.len()..).collect(),
                    Op::Transpose(order) => order.iter().copied().zip(0..).collect(),
                    _ if from.iter().filter(|&&len| len != 1).ne(shape.iter().filter(|&&len| len != 1)) => return None,
                    _ => long(&from).into_iter().zip(long(&shape)).collect(),
                };
                moves.into_iter().for_each(|(from, to)| slopes[to] = inner.slopes[from]);
                constant = inner.constant;
            }
            Op::Binary(op @ (BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul)) => {
                let (a, b) = (operand(0)?, operand(1)?);
                let (of_a, of_b) = match op {
                    BinaryOp::Add => (1, 1),
                    BinaryOp::Sub => (1, -1),
                    _ if b.slopes == slopes => (b.constant, 0),
                    _ if a.slopes == slopes => (0, a.constant),
                    _ => return None,
                };
                let mix = |a: i128, b: i128| a.checked_mul(of_a)?.checked_add(b.checked_mul(of_b)?);
                constant = mix(a.constant, b.constant)?;
                slopes = a.slopes.iter().zip(&b.slopes).map(|(&a, &b)| mix(a, b)).collect::<Option<_>>()?;
            }
            _ => return None,
        }
        Some(Linear { constant, slopes }).filter(|linear| linear.is_within(&shape, range(dtype)))
    }

    /// The gather from a table of this shape as a view, if it is one and no index needs clamping.
    pub(super) fn affine_gather(&self, table: &[usize], indices: &[Value]) -> Option<Affine> {
        let (mut shape, mut offset) = (self.shape(indices[0]), 0);
        let mut steps = vec![0; shape.len()];
        for ((&index, &len), stride) in indices.iter().zip(table).zip(strides(table)) {
            let linear = self.linear(index, 0).filter(|linear| linear.is_within(&shape, (0, len as i128 - 1)))?;
            offset += linear.constant as isize * stride;
            steps.iter_mut().zip(linear.slopes).for_each(|(step, slope)| *step += slope as isize * stride);
        }
        shape.push(table[indices.len()..].iter().product());
        steps.push(1);
        Some(Affine::new(offset, &shape, &steps))
    }
}
