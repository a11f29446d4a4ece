//! One short method for each operation.

use super::Builder;
use crate::{
    BinaryOp, CachedAttention, Combiner, CompareOp, Constant, DType, Dim, ExpertMatMul, Op, Precision, ReduceOp,
    Result, RmsNorm, Rope, Scalar, StateId, Type, UnaryOp, Value, Wire,
};

fn dims<D: Into<Dim>>(shape: impl IntoIterator<Item = D>) -> Vec<Dim> {
    shape.into_iter().map(Into::into).collect()
}

impl Builder<'_> {
    fn one(&mut self, op: Op, operands: &[Value]) -> Result<Value> {
        Ok(self.push(op, operands)?[0])
    }

    /// Adds an operation of one operand, unless it would leave the type as it is.
    fn convert(&mut self, op: Op, x: Value) -> Result<Value> {
        if self.infer(&op, &[x])?[0] == *self.ty(x) { Ok(x) } else { self.one(op, &[x]) }
    }

    /// Broadcasts the operands to their common shape, then applies `op`.
    fn elementwise(&mut self, op: Op, operands: &[Value]) -> Result<Value> {
        let types = self.types(operands).map_err(|cause| self.error(&op, cause))?;
        let mut shape = vec![Dim::from(1); types.iter().map(|ty| ty.rank()).max().unwrap_or(0)];
        for ty in &types {
            for (common, dim) in shape.iter_mut().rev().zip(ty.shape().iter().rev()) {
                if common.as_const() == Some(1) {
                    *common = dim.clone();
                } else if common != dim && dim.as_const() != Some(1) {
                    return Err(self.error(&op, format!("operands {types:?} do not broadcast together")));
                }
            }
        }
        let stretched = operands.iter().map(|&x| self.broadcast(x, &shape)).collect::<Result<Vec<_>>>()?;
        self.one(op, &stretched)
    }

    /// Adds a constant to the module, and gives its value.
    pub fn constant(&mut self, constant: Constant) -> Result<Value> {
        let id = self.module.add_constant(constant);
        self.one(Op::Constant(id), &[])
    }

    /// A rank-0 number. An integer may stand for a float.
    pub fn literal(&mut self, value: impl Into<Scalar>, dtype: DType) -> Result<Value> {
        let value = value.into();
        self.one(Op::Literal(if dtype.is_float() { Scalar::Float(value.as_f64()) } else { value }, dtype), &[])
    }

    /// The value of a dimension.
    pub fn dim_value(&mut self, dim: impl Into<Dim>, dtype: DType) -> Result<Value> {
        self.one(Op::DimValue(dim.into(), dtype), &[])
    }

    /// The current version of a state slot.
    pub fn state(&mut self, slot: StateId) -> Result<Value> {
        self.ownership.version(slot).map_or_else(|| self.one(Op::State(slot), &[]), Ok)
    }

    /// Overwrites a state slot, and gives its next version.
    pub fn assign(&mut self, slot: StateId, value: Value) -> Result<Value> {
        let version = self.state(slot)?;
        self.one(Op::Assign, &[version, value])
    }

    /// Each element's index along `axis`.
    pub fn iota(&mut self, ty: Type, axis: usize) -> Result<Value> {
        self.one(Op::Iota { ty, axis }, &[])
    }

    /// An elementwise function of one operand.
    pub fn unary(&mut self, op: UnaryOp, x: Value) -> Result<Value> {
        self.one(Op::Unary(op), &[x])
    }

    /// An elementwise function of two operands.
    pub fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Result<Value> {
        self.elementwise(Op::Binary(op), &[a, b])
    }

    /// `a + b`.
    pub fn add(&mut self, a: Value, b: Value) -> Result<Value> {
        self.binary(BinaryOp::Add, a, b)
    }

    /// `a - b`.
    pub fn sub(&mut self, a: Value, b: Value) -> Result<Value> {
        self.binary(BinaryOp::Sub, a, b)
    }

    /// `a * b`.
    pub fn mul(&mut self, a: Value, b: Value) -> Result<Value> {
        self.binary(BinaryOp::Mul, a, b)
    }

    /// `a / b`.
    pub fn div(&mut self, a: Value, b: Value) -> Result<Value> {
        self.binary(BinaryOp::Div, a, b)
    }

    /// An elementwise comparison.
    pub fn compare(&mut self, op: CompareOp, a: Value, b: Value) -> Result<Value> {
        self.elementwise(Op::Compare(op), &[a, b])
    }

    /// `then` where the condition holds, `otherwise` elsewhere.
    pub fn select(&mut self, condition: Value, then: Value, otherwise: Value) -> Result<Value> {
        self.elementwise(Op::Select, &[condition, then, otherwise])
    }

    /// Converts values.
    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        self.convert(Op::Cast(dtype), x)
    }

    /// Reinterprets bits.
    pub fn bitcast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        self.convert(Op::Bitcast(dtype), x)
    }

    /// Stretches to a shape.
    pub fn broadcast<D: Into<Dim>>(&mut self, x: Value, shape: impl IntoIterator<Item = D>) -> Result<Value> {
        self.convert(Op::Broadcast(dims(shape)), x)
    }

    /// The same elements under another shape.
    pub fn reshape<D: Into<Dim>>(&mut self, x: Value, shape: impl IntoIterator<Item = D>) -> Result<Value> {
        self.convert(Op::Reshape(dims(shape)), x)
    }

    /// A value of its own with the same elements. It stays as it is when state changes.
    pub fn copy(&mut self, x: Value) -> Result<Value> {
        let shape = self.types(&[x]).map_err(|cause| self.error(&Op::Reshape(vec![]), cause))?[0].shape().to_vec();
        self.one(Op::Reshape(shape), &[x])
    }

    /// Makes a run fail with `message` unless every element of `condition` holds.
    pub fn assert(&mut self, condition: Value, message: &str) -> Result<()> {
        let mut holds = condition;
        if self.ty(condition).rank() > 0 {
            let flat = self.reshape(condition, [self.ty(condition).elements()])?;
            holds = self.reduce(ReduceOp::Min, flat, 0)?;
        }
        self.one(Op::Assert(message.into()), &[holds]).map(drop)
    }

    /// Reorders axes.
    pub fn transpose(&mut self, x: Value, permutation: &[usize]) -> Result<Value> {
        let op = Op::Transpose(permutation.to_vec());
        if permutation.is_sorted() { self.convert(op, x) } else { self.one(op, &[x]) }
    }

    /// `len` consecutive indices of an axis.
    pub fn slice(&mut self, x: Value, axis: usize, start: impl Into<Dim>, len: impl Into<Dim>) -> Result<Value> {
        self.one(Op::Slice { axis, start: start.into(), len: len.into(), step: 1 }, &[x])
    }

    /// Joins tensors along an axis.
    pub fn concat(&mut self, parts: &[Value], axis: usize) -> Result<Value> {
        self.one(Op::Concat { axis }, parts)
    }

    /// Extends an axis with a rank-0 `fill`.
    pub fn pad(
        &mut self,
        x: Value,
        fill: Value,
        axis: usize,
        before: impl Into<Dim>,
        after: impl Into<Dim>,
    ) -> Result<Value> {
        self.one(Op::Pad { axis, before: before.into(), after: after.into() }, &[x, fill])
    }

    /// Indexes the leading axes of `x`.
    pub fn gather(&mut self, x: Value, indices: &[Value]) -> Result<Value> {
        self.one(Op::Gather, &[&[x], indices].concat())
    }

    /// A copy of `target` with the updates merged in.
    pub fn scatter(&mut self, combiner: Combiner, target: Value, updates: Value, indices: &[Value]) -> Result<Value> {
        self.one(Op::Scatter(combiner), &[&[target, updates], indices].concat())
    }

    /// Merges the updates into a state slot in place, and gives its next version.
    pub fn scatter_state(
        &mut self,
        combiner: Combiner,
        slot: StateId,
        updates: Value,
        indices: &[Value],
    ) -> Result<Value> {
        let operands = [&[self.state(slot)?, updates], indices].concat();
        let mut wires = vec![Wire::Read; operands.len()];
        wires[0] = Wire::BorrowMut;
        Ok(self.push_wired(Op::Scatter(combiner), &operands, &wires)?[0])
    }

    /// Folds an axis away.
    pub fn reduce(&mut self, op: ReduceOp, x: Value, axis: usize) -> Result<Value> {
        self.one(Op::Reduce { op, axis }, &[x])
    }

    /// An inclusive running fold.
    pub fn scan(&mut self, op: ReduceOp, x: Value, axis: usize) -> Result<Value> {
        self.one(Op::Scan { op, axis }, &[x])
    }

    /// The sorted values and the indices that they had.
    pub fn sort(&mut self, x: Value, axis: usize, descending: bool) -> Result<(Value, Value)> {
        let results = self.push(Op::Sort { axis, descending }, &[x])?;
        Ok((results[0], results[1]))
    }

    /// See [`Op::MatMul`].
    pub fn matmul(&mut self, a: Value, b: Value, transpose_b: bool, precision: Precision) -> Result<Value> {
        self.one(Op::MatMul { transpose_b, precision }, &[a, b])
    }

    /// See [`Op::RmsNorm`].
    pub fn rms_norm(&mut self, x: Value, weight: Value, epsilon: f32) -> Result<Value> {
        self.one(Op::RmsNorm(RmsNorm::default().epsilon(epsilon)), &[x, weight])
    }

    /// Softmax over the last axis.
    pub fn softmax(&mut self, x: Value) -> Result<Value> {
        self.one(Op::Softmax, &[x])
    }

    /// `x * sigmoid(x)`.
    pub fn silu(&mut self, x: Value) -> Result<Value> {
        self.one(Op::Silu, &[x])
    }

    /// The index of the first maximum on the last axis.
    pub fn argmax(&mut self, x: Value) -> Result<Value> {
        self.one(Op::ArgMax, &[x])
    }

    /// See [`Op::Rope`].
    pub fn rope(&mut self, x: Value, cos: Value, sin: Value, interleaved: bool) -> Result<Value> {
        self.one(Op::Rope(Rope::default().interleaved(interleaved)), &[x, cos, sin])
    }

    /// See [`Op::CachedAttention`]. The operands are queries, keys, values, sequences and positions.
    pub fn cached_attention(&mut self, operands: [Value; 5], scale: f32, precision: Precision) -> Result<Value> {
        self.one(Op::CachedAttention(CachedAttention::default().scale(scale).precision(precision)), &operands)
    }

    /// See [`Op::ExpertMatMul`].
    pub fn expert_matmul(&mut self, x: Value, weights: Value, experts: Value, precision: Precision) -> Result<Value> {
        self.one(Op::ExpertMatMul(ExpertMatMul::default().precision(precision)), &[x, weights, experts])
    }

    /// Advances a state slot by [`Op::SelectiveScan`], and gives `y`. The operands are `x`, `decay`, `b`, `c` and the
    /// sequences.
    pub fn selective_scan(&mut self, slot: StateId, operands: [Value; 5]) -> Result<Value> {
        self.advance(Op::SelectiveScan, slot, &operands)
    }

    /// The same by [`Op::DeltaRule`], whose last operand is the rate.
    pub fn delta_rule(&mut self, slot: StateId, operands: [Value; 6]) -> Result<Value> {
        self.advance(Op::DeltaRule, slot, &operands)
    }

    fn advance(&mut self, op: Op, slot: StateId, operands: &[Value]) -> Result<Value> {
        let operands = [&[self.state(slot)?], operands].concat();
        let results = self.push(op, &operands)?;
        self.assign(slot, results[0]).map(|_| results[1])
    }
}
