//! A handle to a value of a [`Draft`], and the operations that move its elements.

use std::rc::Rc;

use flowg_ir::{Combiner, DType, Dim, Op, Precision, ReduceOp, Type};

use super::Result;
use super::{Draft, Entry, Id, Source};
use crate::error::{Fault, refuse};

/// A number or an expression that can stand for a length.
pub(crate) trait ToDim {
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

/// A shape from lengths of mixed types.
macro_rules! dims {
    ($($length:expr),* $(,)?) => { Vec::from([$($crate::draft::ToDim::to_dim(&$length)),*]) };
}
pub(crate) use dims;

fn collect(shape: impl IntoIterator<Item = impl ToDim>) -> Vec<Dim> {
    shape.into_iter().map(|length| length.to_dim()).collect()
}

/// A tensor of a [`Draft`]. No method panics on an axis that the tensor lacks.
#[derive(Clone, Copy)]
pub(crate) struct Expr<'g> {
    pub draft: &'g Draft,
    pub(super) id: Id,
}

impl<'g> Expr<'g> {
    pub(super) fn entry(self) -> Rc<Entry> {
        self.draft.entry(self.id)
    }

    /// The operation that gives this value, and its operands.
    pub(super) fn producer(self) -> Option<(Op, Vec<Self>)> {
        let Source::Node(op, operands) = &self.entry().source else { return None };
        Some((op.clone(), operands.iter().map(|&id| Self { id, ..self }).collect()))
    }

    /// What tells this value from the others of its draft.
    pub(crate) fn id(self) -> usize {
        self.id
    }

    /// Whether no input and no symbol affects it.
    pub(crate) fn is_constant(self) -> bool {
        self.entry().stored.is_some()
    }

    pub(crate) fn ty(self) -> Type {
        self.entry().ty.clone()
    }

    pub(crate) fn dtype(self) -> DType {
        self.entry().ty.dtype()
    }

    pub(crate) fn shape(self) -> Vec<Dim> {
        self.entry().ty.shape().to_vec()
    }

    pub(crate) fn rank(self) -> usize {
        self.entry().ty.rank()
    }

    pub(crate) fn elements(self) -> Dim {
        self.entry().ty.elements()
    }

    /// The length of an axis; 1 past the last.
    pub(crate) fn dim(self, axis: usize) -> Dim {
        self.entry().ty.shape().get(axis).cloned().unwrap_or_else(|| 1.into())
    }

    /// The last axis.
    pub(crate) fn last(self) -> usize {
        self.rank().saturating_sub(1)
    }

    /// The shape, which must have `N` axes.
    pub(crate) fn dims<const N: usize>(self) -> Result<[Dim; N]> {
        match self.shape().try_into() {
            Ok(shape) => Ok(shape),
            Err(_) => refuse!(Malformed, "expected a tensor of rank {N}, not {}", self.ty()),
        }
    }

    /// The lengths of the axes before `axis`, and of those from it on.
    pub(crate) fn split_shape(self, axis: usize) -> (Vec<Dim>, Vec<Dim>) {
        let mut before = self.shape();
        let after = before.split_off(axis.min(before.len()));
        (before, after)
    }

    pub(crate) fn apply(self, op: Op) -> Self {
        self.draft.push(op, &[self])
    }

    pub(crate) fn cast(self, dtype: DType) -> Self {
        self.apply(Op::Cast(dtype))
    }

    pub(crate) fn bitcast(self, dtype: DType) -> Self {
        self.apply(Op::Bitcast(dtype))
    }

    /// The value as a float of at least 32 bits.
    pub(crate) fn wide(self) -> Self {
        if self.dtype() == DType::F64 { self } else { self.cast(DType::F32) }
    }

    pub(crate) fn reshape(self, shape: impl IntoIterator<Item = impl ToDim>) -> Self {
        self.apply(Op::Reshape(collect(shape)))
    }

    /// Puts `lengths` in place of the axes in `axes`.
    pub(crate) fn regroup(self, axes: std::ops::Range<usize>, lengths: Vec<Dim>) -> Self {
        self.reshape([self.split_shape(axes.start).0, lengths, self.split_shape(axes.end).1].concat())
    }

    /// Makes one axis of those in `axes`.
    pub(crate) fn merge(self, axes: std::ops::Range<usize>) -> Self {
        self.regroup(axes.clone(), vec![axes.map(|axis| self.dim(axis)).product()])
    }

    /// Cuts an axis into `count` runs: the axis of the runs, then the axis within one.
    pub(crate) fn unmerge(self, axis: usize, count: impl ToDim) -> Self {
        let count = count.to_dim();
        if count.as_const().is_some_and(|count| count <= 0) {
            self.draft.fail(Fault::Malformed(format!("axis {axis} of {} cannot be cut into {count} parts", self.ty())));
        }
        self.regroup(axis..axis + 1, dims![count, self.dim(axis).floor_div(&count)])
    }

    pub(crate) fn flatten(self) -> Self {
        self.reshape([self.elements()])
    }

    /// The only element, at rank 0.
    pub(crate) fn scalar(self) -> Self {
        self.reshape([0; 0])
    }

    pub(crate) fn unsqueeze(self, axis: usize) -> Self {
        self.regroup(axis..axis, dims![1])
    }

    pub(crate) fn squeeze(self, axis: usize) -> Self {
        self.regroup(axis..axis + 1, vec![])
    }

    /// Adds axes of length 1 in front, up to `rank`.
    pub(crate) fn with_rank(self, rank: usize) -> Self {
        self.regroup(0..0, vec![1.into(); rank.saturating_sub(self.rank())])
    }

    /// Lays this tensor's axes from `axis` on, in a tensor of `rank` axes, for broadcasting.
    pub(crate) fn along(self, axis: usize, rank: usize) -> Self {
        let after = vec![1.into(); rank.saturating_sub(axis + self.rank())];
        self.regroup(self.rank()..self.rank(), after).with_rank(rank)
    }

    /// The same tensor under `shape`, whose lengths are taken to equal its own.
    pub(crate) fn fit(self, shape: &[Dim]) -> Self {
        let own = self.shape();
        if own.len() != shape.len() || !own.iter().zip(shape).all(|(a, b)| self.draft.assume_equal(a, b)) {
            self.draft.fail(Fault::Malformed(format!("expected the shape {shape:?}, not {own:?}")));
            return self;
        }
        (0..own.len()).filter(|&axis| own[axis] != shape[axis]).fold(self, |x, axis| x.slice(axis, 0, &shape[axis]))
    }

    /// Stretches to a shape by NumPy's rule.
    pub(crate) fn broadcast(self, shape: impl IntoIterator<Item = impl ToDim>) -> Self {
        let (shape, mut own) = (collect(shape), self.shape());
        for (own, wanted) in own.iter_mut().rev().zip(shape.iter().rev()).filter(|(own, _)| own.as_const() != Some(1)) {
            own.clone_from(wanted);
        }
        self.fit(&own).apply(Op::Broadcast(shape))
    }

    pub(crate) fn transpose(self, order: impl IntoIterator<Item = usize>) -> Self {
        self.apply(Op::Transpose(order.into_iter().collect()))
    }

    /// Puts axis `from` at position `to`; the others keep their order.
    pub(crate) fn move_axis(self, from: usize, to: usize) -> Self {
        let mut order: Vec<_> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to.min(order.len()), from);
        self.transpose(order)
    }

    /// `[N, C, ...]` as `[N, ..., C]`.
    pub(crate) fn channels_last(self) -> Self {
        self.move_axis(1, self.last())
    }

    /// `[N, ..., C]` as `[N, C, ...]`.
    pub(crate) fn channels_first(self) -> Self {
        self.move_axis(self.last(), 1)
    }

    pub(crate) fn slice(self, axis: usize, start: impl ToDim, len: impl ToDim) -> Self {
        self.strided(axis, start, len, 1)
    }

    pub(crate) fn strided(self, axis: usize, start: impl ToDim, len: impl ToDim, step: i64) -> Self {
        self.apply(Op::Slice { axis, start: start.to_dim(), len: len.to_dim(), step })
    }

    /// One index of an axis, which is removed.
    pub(crate) fn at(self, axis: usize, index: impl ToDim) -> Self {
        self.slice(axis, index, 1).squeeze(axis)
    }

    pub(crate) fn reverse(self, axis: usize) -> Self {
        self.strided(axis, self.dim(axis) - 1, self.dim(axis), -1)
    }

    pub(crate) fn pad(self, axis: usize, before: impl ToDim, after: impl ToDim, fill: Self) -> Self {
        self.draft.push(Op::Pad { axis, before: before.to_dim(), after: after.to_dim() }, &[self, fill])
    }

    /// Each index of an axis `times` times in a row.
    pub(crate) fn repeat(self, axis: usize, times: impl ToDim) -> Self {
        let shape = [self.split_shape(axis + 1).0, dims![times], self.split_shape(axis + 1).1].concat();
        self.unsqueeze(axis + 1).broadcast(shape).merge(axis..axis + 2)
    }

    /// Each element's i32 index along an axis, ready to broadcast against this tensor.
    pub(crate) fn positions(self, axis: usize) -> Self {
        self.draft.count(self.dim(axis), axis, self.rank())
    }

    /// Indexes the leading axes. The indices broadcast together, and are clamped.
    pub(crate) fn gather(self, indices: &[Self]) -> Self {
        self.draft.push(Op::Gather, &[vec![self], self.draft.broadcast_together(indices)].concat())
    }

    /// Puts the axes of `indices` in place of `axis`.
    pub(crate) fn take(self, axis: usize, indices: Self) -> Self {
        let (taken, added) = (self.move_axis(axis, 0).gather(&[indices]), indices.rank());
        taken.transpose((added..added + axis).chain(0..added).chain(added + axis..taken.rank()))
    }

    /// The coordinates of each element of `self`, with its value as the coordinate on `axis`.
    pub(crate) fn coordinates(self, axis: usize) -> Vec<Self> {
        (0..self.rank()).map(|other| if other == axis { self } else { self.positions(other) }).collect()
    }

    /// Merges updates in, dropping those out of range. The indices broadcast together.
    pub(crate) fn scatter(self, combiner: Combiner, updates: Self, indices: &[Self]) -> Self {
        let indices = self.draft.broadcast_together(indices);
        let shape = [indices.first().map_or(vec![], |index| index.shape()), self.split_shape(indices.len()).1].concat();
        self.draft.push(Op::Scatter(combiner), &[vec![self, updates.fit(&shape)], indices].concat())
    }

    /// Folds an axis away.
    pub(crate) fn reduce(self, op: ReduceOp, axis: usize) -> Self {
        self.apply(Op::Reduce { op, axis })
    }

    pub(crate) fn sum(self, axis: usize) -> Self {
        self.reduce(ReduceOp::Sum, axis)
    }

    /// Folds each of the ascending `axes` to length 1, in one reduction.
    pub(crate) fn fold(self, op: ReduceOp, axes: &[usize]) -> Self {
        let Some(&first) = axes.first() else { return self };
        let shape = (0..self.rank()).map(|axis| if axes.contains(&axis) { 1.into() } else { self.dim(axis) });
        let others = (first..self.rank()).filter(|axis| !axes.contains(axis));
        let adjacent = self.transpose((0..first).chain(axes.iter().copied()).chain(others));
        adjacent.merge(first..first + axes.len()).reduce(op, first).reshape(shape)
    }

    /// The mean over the ascending `axes`, each of which keeps length 1.
    pub(crate) fn mean(self, axes: &[usize]) -> Self {
        self.fold(ReduceOp::Sum, axes) / axes.iter().map(|&axis| self.dim(axis)).product::<Dim>()
    }

    pub(crate) fn scan(self, op: ReduceOp, axis: usize) -> Self {
        self.apply(Op::Scan { op, axis })
    }

    /// The i32 indices that sort an axis; equal elements keep their order.
    pub(crate) fn argsort(self, axis: usize, descending: bool) -> Self {
        self.apply(Op::Sort { axis, descending })
    }

    pub(crate) fn softmax(self, axis: usize) -> Self {
        self.move_axis(axis, self.last()).apply(Op::Softmax).move_axis(self.last(), axis)
    }

    /// `[.., M, K]` times `[.., N, K]`. The leading axes broadcast, and half-precision floats give f32.
    pub(crate) fn times_transposed(self, rows: Self) -> Self {
        let inner = rows.dim(rows.last());
        let a = self.fit(&[self.split_shape(self.last()).0, vec![inner]].concat());
        let (a, rows) = if rows.rank() <= 2 {
            (a, rows)
        } else {
            let [(left, a_matrix), (right, b_matrix)] = [a, rows].map(|x| x.split_shape(x.rank().saturating_sub(2)));
            let batch = self.draft.common_shape(&[left, right]);
            (a.broadcast([batch.clone(), a_matrix].concat()), rows.broadcast([batch, b_matrix].concat()))
        };
        // Weights are stored row by row for the packed kernels. Anything else is read as it lies.
        let crosswise =
            matches!(rows.producer(), Some((Op::Transpose(order), _)) if order.last() != Some(&rows.last()));
        let transpose_b = !crosswise || (rows.is_constant() && rows.rank() == 2);
        let b = if transpose_b { rows } else { rows.swap_last() };
        self.draft.push(Op::MatMul { transpose_b, precision: Precision::Exact }, &[a, b])
    }

    /// `[.., M, K]` times `[.., K, N]`.
    pub(crate) fn matmul(self, other: Self) -> Self {
        self.times_transposed(other.swap_last())
    }

    /// Exchanges the last two axes.
    pub(crate) fn swap_last(self) -> Self {
        self.move_axis(self.last(), self.last().saturating_sub(1))
    }
}

impl Draft {
    /// The shape that all of `shapes` broadcast to.
    pub(crate) fn common_shape(&self, shapes: &[Vec<Dim>]) -> Vec<Dim> {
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

    pub(crate) fn broadcast_together<'g>(&self, operands: &[Expr<'g>]) -> Vec<Expr<'g>> {
        let shapes: Vec<_> = operands.iter().map(|operand| operand.shape()).collect();
        if shapes.windows(2).all(|pair| pair[0] == pair[1]) {
            return operands.to_vec();
        }
        let shape = self.common_shape(&shapes);
        operands.iter().map(|operand| operand.broadcast(&shape)).collect()
    }
}
