//! A handle to a value of a [`Tracer`], and the operations that move its elements.

use crate::{Combiner, DType, Dim, Op, Precision, ReduceOp, Type};

use super::Result;
use super::fault::{Fault, refuse};
use super::{Id, Tracer};

/// A number or an expression that can stand for a length.
pub trait ToDim {
    /// The length.
    fn to_dim(&self) -> Dim;
}

macro_rules! to_dim {
    ($($source:ty),+) => {$(
        impl ToDim for $source {
            fn to_dim(&self) -> Dim {
                Dim::from(*self)
            }
        }
    )+};
}
to_dim!(i32, i64, usize);

impl ToDim for Dim {
    fn to_dim(&self) -> Dim {
        self.clone()
    }
}

impl<D: ToDim> ToDim for &D {
    fn to_dim(&self) -> Dim {
        (*self).to_dim()
    }
}

/// A shape from lengths of mixed types, as in `dims![1, x.dim(0), rank]`.
#[macro_export]
macro_rules! dims {
    ($($length:expr),* $(,)?) => { Vec::from([$($crate::trace::ToDim::to_dim(&$length)),*]) };
}

fn collect(shape: impl IntoIterator<Item = impl ToDim>) -> Vec<Dim> {
    shape.into_iter().map(|length| length.to_dim()).collect()
}

/// A tensor of a [`Tracer`]. No method panics on an axis that the tensor lacks.
#[derive(Clone, Copy)]
pub struct Expr<'t> {
    /// The tracer that it belongs to.
    pub tracer: &'t Tracer,
    pub(super) id: Id,
}

impl<'t> Expr<'t> {
    fn of_type<T>(self, read: impl FnOnce(&Type) -> T) -> T {
        read(self.tracer.trace.borrow().ty(self.id))
    }

    /// The operation that gives this value, and its operands. Sizes and constants have none to look into.
    pub(super) fn producer(self) -> Option<(Op, Vec<Self>)> {
        let (trace, facts) = (self.tracer.trace.borrow(), self.tracer.facts.borrow());
        let node = trace
            .node(self.id)
            .filter(|node| !facts.sizes.contains_key(&self.id) && !matches!(node.op, Op::Constant(_)))?;
        Some((node.op.clone(), node.operands.iter().map(|&id| Self { id, ..self }).collect()))
    }

    /// What tells this value from the others of its tracer.
    pub fn id(self) -> Id {
        self.id
    }

    /// The tracer that it belongs to.
    pub fn tracer(self) -> &'t Tracer {
        self.tracer
    }

    /// Whether no input and no symbol affects it.
    pub fn is_constant(self) -> bool {
        self.tracer.facts.borrow().stored.contains_key(&self.id)
    }

    /// An `n` such that all its elements are known to lie in `0..n`, as those of a count or an arg max are.
    pub fn below(self) -> Option<Dim> {
        self.tracer.trace.borrow().below(self.id).cloned()
    }

    /// The type.
    pub fn ty(self) -> Type {
        self.of_type(Type::clone)
    }

    /// The type of its elements.
    pub fn dtype(self) -> DType {
        self.of_type(Type::dtype)
    }

    /// The length of each axis.
    pub fn shape(self) -> Vec<Dim> {
        self.of_type(|ty| ty.shape().to_vec())
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.of_type(Type::rank)
    }

    /// The number of elements.
    pub fn elements(self) -> Dim {
        self.of_type(Type::elements)
    }

    /// The length of an axis; 1 past the last.
    pub fn dim(self, axis: usize) -> Dim {
        self.of_type(|ty| ty.shape().get(axis).cloned()).unwrap_or_else(|| 1.into())
    }

    /// The last axis.
    pub fn last(self) -> usize {
        self.rank().saturating_sub(1)
    }

    /// The shape, which must have `N` axes.
    pub fn dims<const N: usize>(self) -> Result<[Dim; N]> {
        match self.shape().try_into() {
            Ok(shape) => Ok(shape),
            Err(_) => refuse!(Malformed, "expected a tensor of rank {N}, not {}", self.ty()),
        }
    }

    /// The lengths of the axes before `axis`, and of those from it on.
    pub fn split_shape(self, axis: usize) -> (Vec<Dim>, Vec<Dim>) {
        let mut before = self.shape();
        let after = before.split_off(axis.min(before.len()));
        (before, after)
    }

    /// An operation of this one operand.
    pub fn apply(self, op: Op) -> Self {
        self.tracer.push(op, &[self])
    }

    /// Converts values.
    pub fn cast(self, dtype: DType) -> Self {
        self.apply(Op::Cast(dtype))
    }

    /// Reinterprets bits.
    pub fn bitcast(self, dtype: DType) -> Self {
        self.apply(Op::Bitcast(dtype))
    }

    /// The value as a float of at least 32 bits.
    pub fn wide(self) -> Self {
        if self.dtype() == DType::F64 { self } else { self.cast(DType::F32) }
    }

    /// The same for a float. Any other stays as it is.
    pub fn wide_if_float(self) -> Self {
        if self.dtype().is_float() { self.wide() } else { self }
    }

    /// The same elements under another shape.
    pub fn reshape(self, shape: impl IntoIterator<Item = impl ToDim>) -> Self {
        self.apply(Op::Reshape(collect(shape)))
    }

    /// Puts `lengths` in place of the axes in `axes`.
    pub fn regroup(self, axes: std::ops::Range<usize>, lengths: Vec<Dim>) -> Self {
        self.reshape([self.split_shape(axes.start).0, lengths, self.split_shape(axes.end).1].concat())
    }

    /// Makes one axis of those in `axes`.
    pub fn merge(self, axes: std::ops::Range<usize>) -> Self {
        self.regroup(axes.clone(), vec![axes.map(|axis| self.dim(axis)).product()])
    }

    /// Cuts an axis into `count` runs: the axis of the runs, then the axis within one.
    pub fn unmerge(self, axis: usize, count: impl ToDim) -> Self {
        let count = count.to_dim();
        if count.as_const().is_some_and(|count| count <= 0) {
            self.tracer
                .fail(Fault::Malformed(format!("axis {axis} of {} cannot be cut into {count} parts", self.ty())));
        }
        self.regroup(axis..axis + 1, dims![count, self.dim(axis).floor_div(&count)])
    }

    /// The same elements along one axis.
    pub fn flatten(self) -> Self {
        self.reshape([self.elements()])
    }

    /// The only element, at rank 0.
    pub fn scalar(self) -> Self {
        self.reshape([0; 0])
    }

    /// Adds an axis of length 1.
    pub fn unsqueeze(self, axis: usize) -> Self {
        self.regroup(axis..axis, dims![1])
    }

    /// Removes an axis of length 1.
    pub fn squeeze(self, axis: usize) -> Self {
        self.regroup(axis..axis + 1, vec![])
    }

    /// Adds axes of length 1 in front, up to `rank`.
    pub fn with_rank(self, rank: usize) -> Self {
        self.regroup(0..0, vec![1.into(); rank.saturating_sub(self.rank())])
    }

    /// Lays this tensor's axes from `axis` on, in a tensor of `rank` axes, for broadcasting.
    pub fn along(self, axis: usize, rank: usize) -> Self {
        let after = vec![1.into(); rank.saturating_sub(axis + self.rank())];
        self.regroup(self.rank()..self.rank(), after).with_rank(rank)
    }

    /// The same tensor under `shape`, whose lengths are taken to equal its own.
    pub fn fit(self, shape: &[Dim]) -> Self {
        let own = self.shape();
        if own.len() != shape.len() || !own.iter().zip(shape).all(|(a, b)| self.tracer.assume_equal(a, b)) {
            self.tracer.fail(Fault::Malformed(format!("expected the shape {shape:?}, not {own:?}")));
            return self;
        }
        (0..own.len()).filter(|&axis| own[axis] != shape[axis]).fold(self, |x, axis| x.slice(axis, 0, &shape[axis]))
    }

    /// Stretches to a shape by NumPy's rule.
    pub fn broadcast(self, shape: impl IntoIterator<Item = impl ToDim>) -> Self {
        let (shape, mut own) = (collect(shape), self.shape());
        for (own, wanted) in own.iter_mut().rev().zip(shape.iter().rev()).filter(|(own, _)| own.as_const() != Some(1)) {
            own.clone_from(wanted);
        }
        self.fit(&own).apply(Op::Broadcast(shape))
    }

    /// Result axis `i` is axis `order[i]` of this.
    pub fn transpose(self, order: impl IntoIterator<Item = usize>) -> Self {
        self.apply(Op::Transpose(order.into_iter().collect()))
    }

    /// Puts axis `from` at position `to`; the others keep their order.
    pub fn move_axis(self, from: usize, to: usize) -> Self {
        let mut order: Vec<_> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to.min(order.len()), from);
        self.transpose(order)
    }

    /// `[N, C, ...]` as `[N, ..., C]`.
    pub fn channels_last(self) -> Self {
        self.move_axis(1, self.last())
    }

    /// `[N, ..., C]` as `[N, C, ...]`.
    pub fn channels_first(self) -> Self {
        self.move_axis(self.last(), 1)
    }

    /// `len` consecutive indices of an axis.
    pub fn slice(self, axis: usize, start: impl ToDim, len: impl ToDim) -> Self {
        self.strided(axis, start, len, 1)
    }

    /// `len` indices of an axis, `step` apart.
    pub fn strided(self, axis: usize, start: impl ToDim, len: impl ToDim, step: i64) -> Self {
        self.apply(Op::Slice { axis, start: start.to_dim(), len: len.to_dim(), step })
    }

    /// One index of an axis, which is removed.
    pub fn at(self, axis: usize, index: impl ToDim) -> Self {
        self.slice(axis, index, 1).squeeze(axis)
    }

    /// An axis from its end.
    pub fn reverse(self, axis: usize) -> Self {
        self.strided(axis, self.dim(axis) - 1, self.dim(axis), -1)
    }

    /// Extends an axis with a rank-0 `fill`.
    pub fn pad(self, axis: usize, before: impl ToDim, after: impl ToDim, fill: Self) -> Self {
        self.tracer.push(Op::Pad { axis, before: before.to_dim(), after: after.to_dim() }, &[self, fill])
    }

    /// Each index of an axis `times` times in a row.
    pub fn repeat(self, axis: usize, times: impl ToDim) -> Self {
        let shape = [self.split_shape(axis + 1).0, dims![times], self.split_shape(axis + 1).1].concat();
        self.unsqueeze(axis + 1).broadcast(shape).merge(axis..axis + 2)
    }

    /// Each element's i32 index along an axis, ready to broadcast against this tensor.
    pub fn positions(self, axis: usize) -> Self {
        self.tracer.count(self.dim(axis), axis, self.rank())
    }

    /// Indexes the leading axes. The indices broadcast together, and are clamped.
    pub fn gather(self, indices: &[Self]) -> Self {
        self.tracer.push(Op::Gather, &[vec![self], self.tracer.broadcast_together(indices)].concat())
    }

    /// Puts the axes of `indices` in place of `axis`.
    pub fn take(self, axis: usize, indices: Self) -> Self {
        let (taken, added) = (self.move_axis(axis, 0).gather(&[indices]), indices.rank());
        taken.transpose((added..added + axis).chain(0..added).chain(added + axis..taken.rank()))
    }

    /// The coordinates of each element of `self`, with its value as the coordinate on `axis`.
    pub fn coordinates(self, axis: usize) -> Vec<Self> {
        (0..self.rank()).map(|other| if other == axis { self } else { self.positions(other) }).collect()
    }

    /// Merges updates in, dropping those out of range. The indices broadcast together.
    pub fn scatter(self, combiner: Combiner, updates: Self, indices: &[Self]) -> Self {
        let indices = self.tracer.broadcast_together(indices);
        let shape = [indices.first().map_or(vec![], |index| index.shape()), self.split_shape(indices.len()).1].concat();
        self.tracer.push(Op::Scatter(combiner), &[vec![self, updates.fit(&shape)], indices].concat())
    }

    /// Folds an axis away.
    pub fn reduce(self, op: ReduceOp, axis: usize) -> Self {
        self.apply(Op::Reduce { op, axis })
    }

    /// Sums an axis away.
    pub fn sum(self, axis: usize) -> Self {
        self.reduce(ReduceOp::Sum, axis)
    }

    /// Folds each of the ascending `axes` to length 1, in one reduction.
    pub fn fold(self, op: ReduceOp, axes: &[usize]) -> Self {
        let Some(&first) = axes.first() else { return self };
        let shape = (0..self.rank()).map(|axis| if axes.contains(&axis) { 1.into() } else { self.dim(axis) });
        let others = (first..self.rank()).filter(|axis| !axes.contains(axis));
        let adjacent = self.transpose((0..first).chain(axes.iter().copied()).chain(others));
        adjacent.merge(first..first + axes.len()).reduce(op, first).reshape(shape)
    }

    /// The mean over the ascending `axes`, each of which keeps length 1.
    pub fn mean(self, axes: &[usize]) -> Self {
        self.fold(ReduceOp::Sum, axes) / axes.iter().map(|&axis| self.dim(axis)).product::<Dim>()
    }

    /// An inclusive running fold.
    pub fn scan(self, op: ReduceOp, axis: usize) -> Self {
        self.apply(Op::Scan { op, axis })
    }

    /// The i32 indices that sort an axis; equal elements keep their order.
    pub fn argsort(self, axis: usize, descending: bool) -> Self {
        self.apply(Op::Sort { axis, descending })
    }

    /// Softmax over an axis.
    pub fn softmax(self, axis: usize) -> Self {
        self.move_axis(axis, self.last()).apply(Op::Softmax).move_axis(self.last(), axis)
    }

    /// `[.., M, K]` times `[.., N, K]`. The leading axes broadcast, and half-precision floats give f32.
    pub fn times_transposed(self, rows: Self) -> Self {
        self.times_transposed_at(rows, Precision::Exact)
    }

    /// The same at a precision.
    pub fn times_transposed_at(self, rows: Self, precision: Precision) -> Self {
        let inner = rows.dim(rows.last());
        let a = self.fit(&[self.split_shape(self.last()).0, vec![inner]].concat());
        let (a, rows) = if rows.rank() <= 2 {
            (a, rows)
        } else {
            let [(left, a_matrix), (right, b_matrix)] = [a, rows].map(|x| x.split_shape(x.rank().saturating_sub(2)));
            let batch = self.tracer.common_shape(&[left, right]);
            (a.broadcast([batch.clone(), a_matrix].concat()), rows.broadcast([batch, b_matrix].concat()))
        };
        // Weights are stored row by row for the packed kernels. Anything else is read as it lies.
        let crosswise =
            matches!(rows.producer(), Some((Op::Transpose(order), _)) if order.last() != Some(&rows.last()));
        let transpose_b = !crosswise || (rows.is_constant() && rows.rank() == 2);
        let b = if transpose_b { rows } else { rows.swap_last() };
        self.tracer.push(Op::MatMul { transpose_b, precision }, &[a, b])
    }

    /// `[.., M, K]` times `[.., K, N]`.
    pub fn matmul(self, other: Self) -> Self {
        self.times_transposed(other.swap_last())
    }

    /// Exchanges the last two axes.
    pub fn swap_last(self) -> Self {
        self.move_axis(self.last(), self.last().saturating_sub(1))
    }
}

impl Tracer {
    /// The shape that all of `shapes` broadcast to.
    pub fn common_shape(&self, shapes: &[Vec<Dim>]) -> Vec<Dim> {
        let mut common = vec![Dim::from(1); shapes.iter().map(Vec::len).max().unwrap_or(0)];
        for shape in shapes {
            for (common, length) in common.iter_mut().rev().zip(shape.iter().rev()) {
                match (common.as_const(), length.as_const()) {
                    (_, Some(1)) => {}
                    (Some(1), _) | (None, Some(_)) => common.clone_from(length),
                    (Some(a), Some(b)) if a != b => {
                        self.fail(Fault::Malformed(format!("the shapes {shapes:?} do not broadcast together")))
                    }
                    _ => {}
                }
            }
        }
        common
    }

    /// The operands, stretched to their common shape.
    pub fn broadcast_together<'t>(&self, operands: &[Expr<'t>]) -> Vec<Expr<'t>> {
        let shapes: Vec<_> = operands.iter().map(|operand| operand.shape()).collect();
        if shapes.windows(2).all(|pair| pair[0] == pair[1]) {
            return operands.to_vec();
        }
        let shape = self.common_shape(&shapes);
        operands.iter().map(|operand| operand.broadcast(&shape)).collect()
    }
}
