//! The one decomposition of each composite.

use super::{Builder, attention, conv, norm, pool, recurrence, resize};
use crate::trace::{self, Expr, Tracer};
use crate::{AtomicOp, BinaryOp, Combiner, CompareOp, DType, Dim, Error, Op, ReduceOp, Result, Type, UnaryOp, Value};

impl Builder<'_> {
    /// Adds the nodes that a composite stands for. A primitive is added as it is.
    ///
    /// They are primitives, but for the body of a custom operation, and the `RmsNorm` in a layer norm or a group norm.
    pub fn decompose(&mut self, op: &Op, operands: &[Value]) -> Result<Vec<Value>> {
        let types = self.infer(op, operands)?;
        let result = match (op, operands) {
            (Op::RmsNorm(norm), &[x, weight]) => self.expand_rms_norm(x, weight, norm.epsilon.get())?,
            (Op::LayerNorm(norm), _) => self.formula(operands, |x| norm::layer_norm(x, norm))?,
            (Op::GroupNorm(norm), _) => self.formula(operands, |x| norm::group_norm(x, norm))?,
            (Op::Conv(conv), _) => self.formula(operands, |x| conv::convolve(x, conv))?,
            (Op::ConvTranspose(conv), _) => self.formula(operands, |x| conv::transposed(x, conv))?,
            (Op::Pool(pool), _) => self.formula(operands, |x| pool::pool(x[0], pool))?,
            (Op::Resize(resize), _) => self.formula(operands, |x| Ok(resize::resize(x[0], resize)))?,
            (Op::Softmax, &[x]) => self.expand_softmax(x)?,
            (Op::Silu, &[x]) => {
                let x = self.widen(x)?;
                let gate = self.unary(UnaryOp::Sigmoid, x)?;
                self.mul(x, gate)?
            }
            (&Op::Sorted { axis, descending }, _) => self.push(Op::Sort { axis, descending }, operands)?[0],
            (Op::ArgMax, &[x]) => self.expand_argmax(x)?,
            (Op::Rope(rope), &[x, cos, sin]) => self.expand_rope(x, cos, sin, rope.interleaved)?,
            (Op::CachedAttention(cached), _) => self.formula(operands, |x| Ok(attention::attend(x, cached)))?,
            (Op::ExpertMatMul(matmul), &[x, weights, experts]) => {
                let (chosen, mut shape) = (self.gather(weights, &[experts])?, self.ty(x).shape().to_vec());
                shape.insert(shape.len() - 1, Dim::from(1));
                let rows = self.reshape(x, shape)?;
                let products = self.matmul(rows, chosen, true, matmul.precision)?;
                self.reshape(products, types[0].shape())?
            }
            (Op::SelectiveScan, &[state, x, decay, b, c, sequences]) => {
                return self.expand_selective_scan([state, x, decay, b, c, sequences]);
            }
            (Op::DeltaRule, _) => return self.traced(operands, recurrence::delta_rule),
            (&Op::Atomic(op), [target, rest @ ..]) => return self.expand_atomic(op, *target, rest),
            (Op::Fft(fft), _) => return self.traced(operands, |x| super::fft::transform([x[0], x[1]], fft).into()),
            (Op::Clock, _) => self.literal(0, DType::U32)?,
            (Op::Publish(_), _) => self.push(Op::Reshape(types[0].shape().into()), operands)?[0],
            (Op::Custom(custom), _) => {
                let missing = || self.error(op, "this custom op has no body, and its kernel cannot run here");
                return self.inline(custom.body().ok_or_else(missing)?, operands);
            }
            _ => return self.push(op.clone(), operands),
        };
        Ok(vec![self.cast(result, types[0].dtype())?])
    }

    /// Adds what `formula` makes of the operands, which it gets as [expressions](crate::trace) with operators.
    pub fn traced(
        &mut self,
        operands: &[Value],
        formula: impl for<'t> FnOnce(&[Expr<'t>]) -> Vec<Expr<'t>>,
    ) -> Result<Vec<Value>> {
        let (origin, tracer) = (self.origin.clone(), Tracer::on(self.module.only_symbols()));
        tracer.set_origin(&origin);
        let parameters: Vec<_> = operands.iter().map(|&operand| tracer.parameter(self.ty(operand).clone())).collect();
        let results =
            tracer.splice(self, parameters.iter().copied().zip(operands.iter().copied()), &formula(&parameters));
        results.map_err(|fault| Error::invalid(format!("function {:?}: node {origin:?}", self.graph.name), fault))
    }

    /// The nodes of a formula with one result.
    fn formula(
        &mut self,
        operands: &[Value],
        formula: impl for<'t> FnOnce(&[Expr<'t>]) -> trace::Result<Expr<'t>>,
    ) -> Result<Value> {
        let results = self.traced(operands, |x| {
            let tracer = x[0].tracer;
            vec![formula(x).map_err(|fault| tracer.fail(fault)).unwrap_or_else(|()| tracer.placeholder())]
        });
        Ok(results?[0])
    }

    fn expand_atomic(&mut self, op: AtomicOp, target: Value, operands: &[Value]) -> Result<Vec<Value>> {
        let (values, indices) = operands.split_at(op.values());
        let old = self.gather(target, indices)?;
        let new = match op {
            AtomicOp::Add => self.add(old, values[0])?,
            AtomicOp::Min => self.binary(BinaryOp::Min, old, values[0])?,
            AtomicOp::Max => self.binary(BinaryOp::Max, old, values[0])?,
            AtomicOp::Swap => values[0],
            AtomicOp::CompareSwap => {
                let is_expected = self.compare(CompareOp::Eq, old, values[1])?;
                self.select(is_expected, values[0], old)?
            }
        };
        // A scatter does not clamp, so a gather tells it the place.
        let mut place = Vec::new();
        for (&index, len) in indices.iter().zip(self.ty(target).shape().to_vec()) {
            let all = self.iota(Type::new(DType::I32, [len]), 0)?;
            place.push(self.gather(all, &[index])?);
        }
        Ok(vec![self.scatter(Combiner::Replace, target, new, &place)?, old])
    }

    /// Composites compute in at least f32, and round once at the end.
    fn widen(&mut self, x: Value) -> Result<Value> {
        if self.ty(x).dtype() == DType::F64 { Ok(x) } else { self.cast(x, DType::F32) }
    }

    pub(super) fn axes<const N: usize>(&self, x: Value) -> [Dim; N] {
        std::array::from_fn(|axis| self.ty(x).shape()[axis].clone())
    }

    /// Reduces the last axis to length 1.
    fn fold_last(&mut self, op: ReduceOp, x: Value) -> Result<Value> {
        let mut shape = self.ty(x).shape().to_vec();
        let axis = shape.len() - 1;
        shape[axis] = Dim::from(1);
        let folded = self.reduce(op, x, axis)?;
        self.reshape(folded, shape)
    }

    fn expand_rms_norm(&mut self, x: Value, weight: Value, epsilon: f32) -> Result<Value> {
        let x = self.widen(x)?;
        let dtype = self.ty(x).dtype();
        let squares = self.mul(x, x)?;
        let sum = self.fold_last(ReduceOp::Sum, squares)?;
        let count = self.dim_value(self.ty(weight).elements(), dtype)?;
        let mean = self.div(sum, count)?;
        let epsilon = self.literal(epsilon, dtype)?;
        let padded = self.add(mean, epsilon)?;
        let scale = self.unary(UnaryOp::Rsqrt, padded)?;
        let unit = self.mul(x, scale)?;
        let weight = self.cast(weight, dtype)?;
        self.mul(unit, weight)
    }

    fn expand_softmax(&mut self, x: Value) -> Result<Value> {
        let x = self.widen(x)?;
        let peak = self.fold_last(ReduceOp::Max, x)?;
        let shifted = self.sub(x, peak)?;
        let weights = self.unary(UnaryOp::Exp, shifted)?;
        let total = self.fold_last(ReduceOp::Sum, weights)?;
        self.div(weights, total)
    }

    fn expand_argmax(&mut self, x: Value) -> Result<Value> {
        let ty = self.ty(x).clone();
        let axis = ty.rank() - 1;
        let peak = self.fold_last(ReduceOp::Max, x)?;
        let mut hit = self.compare(CompareOp::Eq, x, peak)?;
        if ty.dtype().is_float() {
            // A NaN makes the peak NaN, which equals nothing: then only the NaNs are hits.
            let nan = self.compare(CompareOp::Ne, x, x)?;
            hit = self.binary(BinaryOp::Or, hit, nan)?;
        }
        let index = self.iota(ty.with_dtype(DType::I32), axis)?;
        let miss = self.literal(i32::MAX, DType::I32)?;
        let candidates = self.select(hit, index, miss)?;
        self.reduce(ReduceOp::Min, candidates, axis)
    }

    fn expand_rope(&mut self, x: Value, cos: Value, sin: Value, interleaved: bool) -> Result<Value> {
        let x = self.widen(x)?;
        let ([tokens, heads, width], [_, pairs]) = (self.axes(x), self.axes(cos));
        let (one, rotated) = (Dim::from(1), &pairs * 2);
        let mut per_head = |table| {
            let table = self.cast(table, self.ty(x).dtype())?;
            self.reshape(table, [&tokens, &one, &pairs])
        };
        let (cos, sin) = (per_head(cos)?, per_head(sin)?);
        let (second, step) = if interleaved { (one.clone(), 2) } else { (pairs.clone(), 1) };
        let mut half = |start| self.push(Op::Slice { axis: 2, start, len: pairs.clone(), step }, &[x]);
        let (re, im) = (half(Dim::from(0))?[0], half(second)?[0]);
        let (re_cos, im_sin) = (self.mul(re, cos)?, self.mul(im, sin)?);
        let (re_sin, im_cos) = (self.mul(re, sin)?, self.mul(im, cos)?);
        let mut parts = vec![self.sub(re_cos, im_sin)?, self.add(re_sin, im_cos)?];
        if interleaved {
            let column = [&tokens, &heads, &pairs, &one];
            let columns = [self.reshape(parts[0], column)?, self.reshape(parts[1], column)?];
            let zipped = self.concat(&columns, 3)?;
            parts = vec![self.reshape(zipped, [&tokens, &heads, &rotated])?];
        }
        if rotated != width {
            parts.push(self.slice(x, 2, &rotated, &width - &rotated)?);
        }
        if let [whole] = parts[..] { Ok(whole) } else { self.concat(&parts, 2) }
    }
}
