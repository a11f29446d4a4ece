//! The operator `@`.

use flowg_ir::trace::Id;
use flowg_ir::{BinaryOp, CompareOp, DType, Dim, Op, Precision, UnaryOp};

use super::Evaluator;
use crate::array_ops::ArrayOps;
use crate::fault::{Result, fail};
use crate::value::Val;

impl Evaluator {
    /// What `x` is the transpose of, if it is one.
    fn untransposed(&self, x: Id) -> Option<Id> {
        let (node, rank) = (self.trace.node(x)?, self.trace.rank(x));
        let swaps_last = |order: &[usize]| order.iter().copied().eq((0..rank - 2).chain([rank - 1, rank - 2]));
        matches!(&node.op, Op::Transpose(order) if swaps_last(order)).then(|| node.operands[0])
    }

    /// As NumPy's `matmul`: a vector is a row on the left and a column on the right, and leading axes broadcast.
    pub(super) fn matmul(&mut self, a: &Val, b: &Val) -> Result<Val> {
        let (a, b) = (&self.numbers(a)?, &self.numbers(b)?);
        let dtype = self.promote(&[a.clone(), b.clone()])?.0;
        if !dtype.is_float() {
            return self.matmul_of_integers(a, b, if dtype == DType::U64 { dtype } else { DType::I64 });
        }
        let mut operand = |value: &Val| match value {
            Val::Array(id, _) if self.trace.dtype(*id).is_float() && dtype != DType::F64 => Ok(*id),
            _ => self.array_of(value, dtype),
        };
        let (a, b) = (operand(a)?, operand(b)?);
        self.contracted(a, b).map(Val::from)
    }

    /// The result has 64 bits, as a sum's has. It is computed in 32 where those are known to be enough.
    fn matmul_of_integers(&mut self, a: &Val, b: &Val, wide: DType) -> Result<Val> {
        let (a, b) = (self.array(a)?, self.array(b)?);
        let terms = self.size_interval(&self.trace.shape(a).pop().unwrap_or_default());
        let each = self.interval(a).times(self.interval(b));
        let dtype = if each.summed(terms).fits(DType::I32) { DType::I32 } else { wide };
        let (a, b) = (self.cast(a, dtype)?, self.cast(b, dtype)?);
        let result = self.contracted(a, b)?;
        if !(each.fits(DType::I32) || each.fits(DType::U32) || each.summed(terms).fits(wide)) {
            let is_true = self.is_true_product(a, b, result)?;
            self.require(
                is_true,
                &Val::Text(format!("a sum of products does not fit in {wide}; take it of `f64(x)`").into()),
            )?;
        }
        Ok(self.trace.cast(result, wide)?.into())
    }

    /// Where `result` has not wrapped, which would put it 2^64 or more away from the product of floats. That tells
    /// nothing if terms far past 64 bits cancel, so those fail too.
    fn is_true_product(&mut self, a: Id, b: Id, result: Id) -> Result<Id> {
        let abs = |e: &mut Self, x| e.trace.one(Op::Unary(UnaryOp::Abs), &[x]);
        let (a, b) = (self.trace.cast(a, DType::F32)?, self.trace.cast(b, DType::F32)?);
        let (rough, found) = (self.contracted(a, b)?, self.trace.cast(result, DType::F32)?);
        let error = self.trace.binary(BinaryOp::Sub, rough, found)?;
        let (error, a, b) = (abs(self, error)?, abs(self, a)?, abs(self, b)?);
        let noise = self.contracted(a, b)?;
        let noise = self.trace.with(BinaryOp::Div, noise, 1 << 10)?;
        let doubt = self.trace.binary(BinaryOp::Max, error, noise)?;
        self.trace.compare(CompareOp::Le, doubt, 1i64 << 62)
    }

    fn contracted(&mut self, a: Id, b: Id) -> Result<Id> {
        let (left, right) = (self.trace.shape(a), self.trace.shape(b));
        let (Some(inner), Some(other)) = (left.last(), right.get(right.len().saturating_sub(2))) else {
            fail!("`@` takes vectors and matrices, not {} and {}", self.trace.ty(a), self.trace.ty(b));
        };
        if inner != other {
            fail!("cannot multiply {} by {}: {inner} is not {other}", self.trace.ty(a), self.trace.ty(b));
        }
        let (one, precision) = (Dim::from(1), Precision::Exact);
        let result = match (&left[..], &right[..]) {
            ([_], [_]) => {
                let is_half = |x: Id| matches!(self.trace.dtype(x), DType::F16 | DType::BF16);
                let a = if is_half(a) { self.trace.cast(a, DType::F32)? } else { a };
                let terms = self.binary("*", &a.into(), &b.into())?;
                let terms = self.array(&terms)?;
                self.trace.one(Op::Reduce { op: flowg_ir::ReduceOp::Sum, axis: 0 }, &[terms])?
            }
            // With the matrix on the right, one that is constant is packed.
            ([rows, _], [_]) => {
                let row = self.trace.reshape(b, &[one, inner.clone()])?;
                let result = self.trace.one(Op::MatMul { transpose_b: true, precision }, &[row, a])?;
                self.trace.reshape(result, std::slice::from_ref(rows))?
            }
            _ => {
                let a = if left.len() == 1 { self.trace.reshape(a, &[one.clone(), inner.clone()])? } else { a };
                let b = if right.len() == 1 { self.trace.reshape(b, &[inner.clone(), one])? } else { b };
                let result = self.matrices(a, b)?;
                let mut shape = self.trace.shape(result);
                let (columns, rows) = (shape.pop(), shape.pop());
                shape.extend(rows.filter(|_| left.len() > 1).into_iter().chain(columns.filter(|_| right.len() > 1)));
                self.trace.reshape(result, &shape)?
            }
        };
        Ok(result)
    }

    fn matrices(&mut self, mut a: Id, b: Id) -> Result<Id> {
        let (transpose_b, mut b) = self.untransposed(b).map_or((false, b), |plain| (true, plain));
        if self.trace.rank(b) > 2 {
            let shapes = [a, b].map(|x| self.trace.shape(x));
            let zero = self.trace.literal(0, DType::I32)?;
            let [left, right] = shapes.each_ref().map(|shape| self.trace.broadcast(zero, &shape[..shape.len() - 2]));
            let Ok(batch) = self.trace.common_shape(&[left?, right?]) else {
                fail!("the leading axes of {} and {} do not broadcast", self.trace.ty(a), self.trace.ty(b));
            };
            for (x, shape) in [&mut a, &mut b].into_iter().zip(shapes) {
                *x = self.trace.broadcast(*x, &[&batch, &shape[shape.len() - 2..]].concat())?;
            }
        }
        self.trace.one(Op::MatMul { transpose_b, precision: Precision::Exact }, &[a, b])
    }
}
