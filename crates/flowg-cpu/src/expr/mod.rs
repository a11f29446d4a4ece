//! Tensors as expressions of memory, and their evaluation a thousand elements at a time.
//!
//! An [`Expr`] knows no shape: it is a function of the row-major position, so a reshape is nothing. It compiles to a
//! [`Source`], which gives the elements at a list of [`Run`]s. A view turns runs into other runs, and elementwise
//! operations work on registers that stay in the first cache.

mod affine;
mod arithmetic;
mod convert;
mod decode;
mod fused;
mod program;
mod sink;
mod source;
mod window;

use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use flowg_ir::{BinaryOp, Codec, CompareOp, DType, Op, Scalar, UnaryOp};

pub(crate) use affine::{Affine, strides};
pub(crate) use arithmetic::{binary, select};
pub(crate) use convert::{load, range, register, store};
pub(crate) use program::apply;
pub(crate) use sink::Sink;
pub(crate) use source::{Reader, Resident, Source};

use crate::memory::Place;
use crate::simd::Level;
use crate::weights::Format;

/// The most elements in a register.
pub(crate) const CHUNK: usize = 1024;

/// Consecutive positions; never none.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Run {
    pub(crate) start: usize,
    pub(crate) len: usize,
}

/// The tables of a rope, as f32 in memory.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rotation {
    pub(crate) cos: Place,
    pub(crate) sin: Place,
    pub(crate) pairs: usize,
    pub(crate) heads: usize,
    pub(crate) width: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Function {
    Unary(UnaryOp),
    Binary(BinaryOp),
    Compare(CompareOp),
    Select,
    Cast,
    Bitcast,
    Silu,
    /// Turns neighbours, so it may be read only in runs of whole pairs, and through no view.
    Rotate(Rotation),
}

impl Function {
    /// Of an elementwise operation.
    pub(crate) fn of(op: &Op) -> Self {
        match *op {
            Op::Unary(op) => Self::Unary(op),
            Op::Binary(op) => Self::Binary(op),
            Op::Compare(op) => Self::Compare(op),
            Op::Select => Self::Select,
            Op::Cast(_) => Self::Cast,
            Op::Bitcast(_) => Self::Bitcast,
            _ => unreachable!("{} is not elementwise", op.name()),
        }
    }
}

pub(crate) enum Kind {
    Memory(Place),
    Encoded(Place, Arc<Codec>),
    /// Repacked weights, with so many columns.
    Coded(Place, Format, usize),
    /// The bits of a register's element.
    Constant(u64),
    /// The position itself.
    Position,
    /// What the kernel that reads the expression has just computed for the same positions, by its number.
    Resident(usize),
    Apply(Function, Vec<Expr>),
    View(Affine, Expr),
    /// Rows that take so many elements from each part in turn.
    Join(Vec<(usize, Expr)>),
    /// Rows of a table, of so many elements each, by their i64 numbers.
    Gather(Expr, usize, Expr),
    Window(window::Window),
}

#[derive(Clone)]
pub(crate) struct Expr {
    pub(crate) dtype: DType,
    pub(crate) len: usize,
    pub(crate) kind: Rc<Kind>,
}

impl Expr {
    pub(crate) fn new(dtype: DType, len: usize, kind: Kind) -> Self {
        Self { dtype, len, kind: Rc::new(kind) }
    }

    pub(crate) fn memory(dtype: DType, place: Place) -> Self {
        Self::new(dtype, place.len / dtype.bytes(), Kind::Memory(place))
    }

    pub(crate) fn constant(dtype: DType, len: usize, value: impl Into<Scalar>) -> Self {
        let mut bits = [match value.into() {
            Scalar::Int(value) => convert::from_integer(value.into(), dtype),
            value => convert::from_float(value.as_f64(), dtype),
        }];
        convert::narrow(Level::PORTABLE, dtype, &mut bytemuck::cast_slice_mut(&mut bits)[..register(dtype).bytes()]);
        Self::new(dtype, len, Kind::Constant(bits[0]))
    }

    /// A constant of the same type and length.
    pub(crate) fn like(&self, value: impl Into<Scalar>) -> Self {
        Self::constant(self.dtype, self.len, value)
    }

    pub(crate) fn apply(function: Function, dtype: DType, operands: &[&Self]) -> Self {
        Self::new(dtype, operands[0].len, Kind::Apply(function, operands.iter().copied().cloned().collect()))
    }

    pub(crate) fn binary(&self, op: BinaryOp, other: &Self) -> Self {
        let commutes = matches!(op, BinaryOp::Add | BinaryOp::Mul | BinaryOp::Min | BinaryOp::Max);
        let (op, operands) = match *other.kind {
            Kind::Constant(bits)
                if op == BinaryOp::Pow && self.dtype == DType::F32 && bits == 2f32.to_bits().into() =>
            {
                (BinaryOp::Mul, [self, self])
            }
            // The second operand need not be spread over a register.
            _ if commutes && self.is_uniform() => (op, [other, self]),
            _ => (op, [self, other]),
        };
        Self::apply(Function::Binary(op), self.dtype, &operands)
    }

    /// A division by a constant as the far cheaper product, where a smooth function follows and hides the last bit.
    pub(crate) fn without_division(&self) -> Self {
        match &*self.kind {
            Kind::Apply(Function::Binary(BinaryOp::Div), operands)
                if let (DType::F32, &Kind::Constant(bits)) = (self.dtype, &*operands[1].kind)
                    && f32::from_bits(bits as u32).recip().is_normal() =>
            {
                operands[0].binary(BinaryOp::Mul, &self.like(f32::from_bits(bits as u32).recip()))
            }
            _ => self.clone(),
        }
    }

    pub(crate) fn cast(&self, dtype: DType) -> Self {
        let keeps_bits = dtype == self.dtype || dtype == register(self.dtype);
        match &*self.kind {
            _ if dtype == self.dtype => self.clone(),
            Kind::Constant(_) if keeps_bits => Self { dtype, ..self.clone() },
            _ => Self::apply(Function::Cast, dtype, &[self]),
        }
    }

    /// The same without casts that change nothing in a register.
    fn in_register(&self) -> &Self {
        match &*self.kind {
            Kind::Apply(Function::Cast, from) if register(from[0].dtype) == self.dtype => from[0].in_register(),
            _ => self,
        }
    }

    /// Whether it is plain to see that all elements are the same.
    fn is_uniform(&self) -> bool {
        match &*self.kind {
            Kind::Constant(_) => true,
            Kind::View(map, _) => map.is_uniform(),
            _ => false,
        }
    }

    /// Whether it follows elementwise from a leaf that `is_it` accepts.
    pub(crate) fn follows(&self, is_it: impl Fn(&Kind) -> bool) -> bool {
        let (mut open, mut seen) = (vec![self], HashSet::new());
        while let Some(expr) = open.pop() {
            match &*expr.kind {
                kind if is_it(kind) => return true,
                Kind::Apply(_, operands) if seen.insert(Rc::as_ptr(&expr.kind)) => open.extend(operands),
                _ => {}
            }
        }
        false
    }

    /// The elements at the positions that `map` gives.
    pub(crate) fn view(&self, map: &Affine) -> Self {
        if *map == Affine::identity(self.len) { self.clone() } else { self.viewed(map, &mut HashMap::new()) }
    }

    /// Views move down to memory, where they cost least, unless elements would then be computed more than once.
    fn viewed(&self, map: &Affine, done: &mut HashMap<*const Kind, Self>) -> Self {
        if let Some(known) = done.get(&Rc::as_ptr(&self.kind)) {
            return Self { dtype: self.dtype, ..known.clone() };
        }
        let (dtype, len) = (self.dtype, map.len());
        let result = match &*self.kind {
            Kind::Constant(_) | Kind::Resident(_) => Self { len, ..self.clone() },
            Kind::View(inner, source) if let Some(both) = inner.after(map) => source.view(&both),
            Kind::Apply(function, operands) if len <= self.len => {
                Self::new(dtype, len, Kind::Apply(*function, operands.iter().map(|x| x.viewed(map, done)).collect()))
            }
            _ => Self::new(dtype, len, Kind::View(map.clone(), self.clone())),
        };
        done.insert(Rc::as_ptr(&self.kind), result.clone());
        result
    }

    /// The elements at some i64 positions. A gather moves down a chain of operations to memory, where it costs least.
    pub(crate) fn picked(&self, positions: &Self) -> Self {
        let varies = |x: &&Self| !matches!(*x.kind, Kind::Constant(_));
        let kind = match &*self.kind {
            Kind::Constant(_) => return Self { len: positions.len, ..self.clone() },
            Kind::Gather(table, 1, rows) => return table.picked(&rows.picked(positions)),
            Kind::Apply(function, operands)
                if !matches!(function, Function::Rotate(_)) && operands.iter().filter(varies).count() == 1 =>
            {
                Kind::Apply(*function, operands.iter().map(|x| x.picked(positions)).collect())
            }
            _ => Kind::Gather(self.clone(), 1, positions.clone()),
        };
        Self::new(self.dtype, positions.len, kind)
    }

    /// Axis `i` of the result is axis `order[i]` of `shape`.
    pub(crate) fn transpose(&self, shape: &[usize], order: &[usize]) -> Self {
        let strides = strides(shape);
        let (shape, strides): (Vec<_>, Vec<_>) = order.iter().map(|&axis| (shape[axis], strides[axis])).unzip();
        self.view(&Affine::new(0, &shape, &strides))
    }

    /// Each element so many times in a row.
    pub(crate) fn stretch(&self, times: usize) -> Self {
        self.view(&Affine::new(0, &[self.len, times], &[1, 0]))
    }

    /// Rows that take so many elements from each part in turn.
    pub(crate) fn join(parts: impl IntoIterator<Item = (usize, Self)>) -> Self {
        let mut parts: Vec<_> = parts.into_iter().collect();
        let (dtype, len) = (parts[0].1.dtype, parts.iter().map(|(_, part)| part.len).sum());
        parts.retain(|(span, _)| *span > 0);
        if let [(_, only)] = &parts[..] { only.clone() } else { Self::new(dtype, len, Kind::Join(parts)) }
    }

    /// Where its elements lie, if they do.
    pub(crate) fn in_memory(&self) -> Option<(Place, Affine)> {
        match &*self.kind {
            Kind::Memory(place) => Some((*place, Affine::identity(self.len))),
            Kind::View(map, source) if let Kind::Memory(place) = *source.kind => Some((place, map.clone())),
            _ => None,
        }
    }
}
