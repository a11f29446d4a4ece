//! The expression of each value that needs no loop of its own.

use flowg_ir::{BinaryOp, DType, Dim, Node, Op, Rope, UnaryOp, Value};

use super::Preparer;
use super::lines::identity;
use crate::expr::{Affine, Expr, Function, Kind, Rotation, register, strides};
use crate::memory::Place;
use crate::simd::LANES;
use crate::weights::{Layout, Panels};

/// An index as an i64 within `0..len`.
pub(super) fn clamped(index: &Expr, len: usize) -> Expr {
    let index = if index.dtype == DType::U64 { index.clone() } else { index.cast(DType::I64) };
    index.binary(BinaryOp::Max, &index.like(0)).binary(BinaryOp::Min, &index.like(len as i64 - 1)).cast(DType::I64)
}

/// `x`, whose axis has `len` indices with `inner` elements each, with more indices of `fill` at both ends.
pub(super) fn padded(x: &Expr, [outer, len, inner]: [usize; 3], ends: [usize; 2], fill: &Expr) -> Expr {
    let [before, after] = ends.map(|end| (end * inner, fill.view(&Affine::new(0, &[outer * end * inner], &[0]))));
    Expr::join([before, (len * inner, x.clone()), after])
}

impl Preparer<'_> {
    pub(super) fn eval(&self, dim: &Dim) -> i64 {
        dim.eval(self.bindings).expect("every dimension was evaluated at the start")
    }

    pub(super) fn value(&mut self, value: Value) -> Expr {
        if let Some(known) = self.known.get(&value) {
            return known.clone();
        }
        let (producer, dtype) = (self.block.graph.producer(value), self.dtype(value));
        let expr = match (self.place(value), producer.map(Node::op)) {
            _ if let Some(weights) = self.repacked(value) => weights,
            (Some(place), Some(Op::Constant(id))) if let Some(codec) = self.setting.module.constant(*id).codec() => {
                let place = Place { len: self.setting.module.constant(*id).data().len(), ..place };
                Expr::new(dtype, self.len(value), Kind::Encoded(place, codec.clone()))
            }
            (Some(place), _) => Expr::memory(dtype, place),
            _ => self.compute(producer.expect("inputs have buffers")),
        };
        self.known.insert(value, expr.clone());
        expr
    }

    /// A matrix of floats from its panels, if it has them.
    fn repacked(&self, value: Value) -> Option<Expr> {
        let (Panels { layout, place, .. }, dtype) = (self.packed(value)?, self.dtype(value));
        let (len, columns) = (self.len(value), *self.shape(value).last()?);
        match layout {
            Layout::Coded(format) => Some(Expr::new(dtype, len, Kind::Coded(*place, format.clone(), columns))),
            Layout::Dense(_) => dtype.is_float().then(|| {
                let panels = Expr::memory(dtype, *place);
                let rows = panels.transpose(&[panels.len / columns / LANES, columns, LANES], &[0, 2, 1]);
                rows.view(&Affine::identity(len))
            }),
        }
    }

    pub(super) fn compute(&mut self, node: &Node) -> Expr {
        let (result, operands) = (node.results()[0], node.operands());
        let (dtype, shape, len) = (self.dtype(result), self.shape(result), self.len(result));
        if len == 0 {
            return Expr::constant(dtype, 0, 0);
        } else if *node.op() == Op::Gather {
            return self.gather(operands[0], &operands[1..]);
        }
        let x: Vec<_> = operands.iter().map(|&operand| self.value(operand)).collect();
        let apply = |function| Expr::apply(function, dtype, &x.iter().collect::<Vec<_>>());
        match *node.op() {
            Op::Literal(value, _) => Expr::constant(dtype, 1, value),
            Op::DimValue(ref dim, _) => Expr::constant(dtype, 1, self.eval(dim)),
            Op::Iota { axis, .. } => {
                let counted = Expr::new(DType::I64, shape[axis], Kind::Position).cast(dtype);
                counted.view(&Affine::new(0, &self.around(result, axis), &[0, 1, 0]))
            }
            Op::Unary(UnaryOp::Erf) => Expr::apply(Function::Unary(UnaryOp::Erf), dtype, &[&x[0].without_division()]),
            Op::Unary(_) | Op::Compare(_) | Op::Select | Op::Bitcast(_) => apply(Function::of(node.op())),
            Op::Binary(op) => x[0].binary(op, &x[1]),
            Op::Cast(_) => x[0].cast(dtype),
            Op::Silu if dtype == DType::F64 => x[0].binary(BinaryOp::Mul, &apply(Function::Unary(UnaryOp::Sigmoid))),
            Op::Silu => apply(Function::Silu),
            Op::Reshape(_) => x[0].clone(),
            // A window's fold is done a vector of channels at a time, however few of them are read.
            Op::Transpose(ref order) if x[0].follows(|kind| matches!(kind, Kind::Window(_))) => {
                Expr::memory(dtype, self.stage(&x[0])).transpose(&self.shape(operands[0]), order)
            }
            Op::Transpose(ref order) => x[0].transpose(&self.shape(operands[0]), order),
            Op::Broadcast(_) => {
                let (from, mut steps) = (self.shape(operands[0]), vec![0; shape.len()]);
                for ((step, stride), len) in
                    steps.iter_mut().rev().zip(strides(&from).iter().rev()).zip(from.iter().rev())
                {
                    *step = if *len == 1 { 0 } else { *stride };
                }
                match Affine::new(0, &shape, &steps) {
                    map if map == Affine::new(0, &[x[0].len, len / x[0].len], &[1, 0]) => {
                        self.stretch(&x[0], len / x[0].len)
                    }
                    map => x[0].view(&map),
                }
            }
            Op::Slice { axis, ref start, step, .. } => {
                let mut steps = strides(&self.shape(operands[0]));
                let offset = self.eval(start) as isize * steps[axis];
                steps[axis] *= if shape[axis] > 1 { step as isize } else { 1 };
                x[0].view(&Affine::new(offset, &shape, &steps))
            }
            Op::Concat { axis } => {
                let outer = self.around(result, axis)[0];
                Expr::join(x.into_iter().map(|part| (part.len / outer, part)))
            }
            Op::Pad { axis, ref before, .. } => {
                let (around, before) = (self.around(operands[0], axis), self.eval(before) as usize);
                padded(&x[0], around, [before, shape[axis] - around[1] - before], &x[1])
            }
            Op::Reduce { op, axis }
                if let Some(folded) = x[0].fold_windows(op.step(), self.around(operands[0], axis)) =>
            {
                folded
            }
            Op::Reduce { op, axis } => {
                let ([outer, count, inner], wide) = (self.around(operands[0], axis), x[0].cast(register(dtype)));
                let term =
                    |i| wide.view(&Affine::new((i * inner) as isize, &[outer, inner], &[(count * inner) as isize, 1]));
                let total = (0..count).map(term).reduce(|total, term| total.binary(op.step(), &term));
                total.unwrap_or_else(|| identity(op, dtype, len)).cast(dtype)
            }
            Op::Rope(Rope { interleaved, .. }) => self.rope(node, &x, interleaved),
            ref op => unreachable!("{} anchors a group", op.name()),
        }
    }

    fn gather(&mut self, table: Value, indices: &[Value]) -> Expr {
        let (mut x, shape) = (self.value(table), self.shape(table));
        let (count, width) = (self.len(indices[0]), shape[indices.len()..].iter().product::<usize>());
        if let Some(map) = self.affine_gather(&shape, indices) {
            // Windows overlap, so what they slide over is worth writing out once, padding and all.
            if map.len() > x.len && x.in_memory().is_none_or(|(_, map)| map.inner().stride != 1) {
                x = Expr::memory(x.dtype, self.stage(&x));
            }
            return x.view(&map);
        }
        let mut rows = clamped(&self.value(indices[0]), shape[0]);
        for (&index, &len) in indices.iter().zip(&shape).skip(1) {
            rows = rows
                .binary(BinaryOp::Mul, &rows.like(len as i64))
                .binary(BinaryOp::Add, &clamped(&self.value(index), len));
        }
        if width == 1 { x.picked(&rows) } else { Expr::new(x.dtype, count * width, Kind::Gather(x, width, rows)) }
    }

    /// An expression as dense f32 in memory.
    fn floats(&mut self, expr: &Expr) -> Place {
        match *expr.kind {
            Kind::Memory(place) if expr.dtype == DType::F32 => place,
            _ => self.stage(&expr.cast(DType::F32)),
        }
    }

    fn rope(&mut self, node: &Node, operands: &[Expr], interleaved: bool) -> Expr {
        let ([x, cos, sin], &[tokens, heads, width]) = (operands, &self.shape(node.operands()[0])[..]) else {
            unreachable!("the verifier checks operands and ranks")
        };
        let (pairs, wide) = (cos.len / tokens, register(x.dtype));
        if pairs == 0 {
            return x.clone();
        } else if interleaved && wide == DType::F32 && width % 2 == 0 {
            let rotation = Rotation { cos: self.floats(cos), sin: self.floats(sin), pairs, heads, width };
            let turned = Expr::apply(Function::Rotate(rotation), x.dtype, &[x]);
            // An epilogue and a fill both read whole pairs.
            return if x.follows(|kind| matches!(kind, Kind::Resident(_))) {
                turned
            } else {
                Expr::memory(x.dtype, self.stage(&turned))
            };
        }
        let features = |first: usize, len: usize, stride: isize| {
            x.cast(wide).view(&Affine::new(first as isize, &[tokens * heads, len], &[width as isize, stride]))
        };
        let (second, stride, span) = if interleaved { (1, 2, 1) } else { (pairs, 1, pairs) };
        let [a, b] = [0, second].map(|first| features(first, pairs, stride));
        let per_head = Affine::new(0, &[tokens, heads, pairs], &[pairs as isize, 0, 1]);
        let [cos, sin] = [cos, sin].map(|table| table.cast(wide).view(&per_head));
        let mix = |op, of_a, of_b| (span, a.binary(BinaryOp::Mul, of_a).binary(op, &b.binary(BinaryOp::Mul, of_b)));
        let turned = Expr::join([mix(BinaryOp::Sub, &cos, &sin), mix(BinaryOp::Add, &sin, &cos)]);
        let rest = width - 2 * pairs;
        Expr::join([(2 * pairs, turned), (rest, features(2 * pairs, rest, 1))]).cast(x.dtype)
    }
}
