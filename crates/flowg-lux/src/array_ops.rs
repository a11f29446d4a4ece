//! Operations on a [`Trace`] by Lux's rules: shapes broadcast only where that is certain, and each fault is told at once.

use std::borrow::BorrowMut;

use flowg_ir::trace::{Id, Trace};
use flowg_ir::{BinaryOp, CompareOp, DType, Dim, Op, Scalar, Type};

use crate::fault::{Fault, Result};

impl ArrayOps for Trace {}

pub(crate) trait ArrayOps: BorrowMut<Trace> {
    fn dtype(&self, id: Id) -> DType {
        self.borrow().ty(id).dtype()
    }

    fn shape(&self, id: Id) -> Vec<Dim> {
        self.borrow().ty(id).shape().to_vec()
    }

    fn rank(&self, id: Id) -> usize {
        self.borrow().ty(id).rank()
    }

    /// An input, or a parameter of a body.
    fn given(&mut self, ty: Type) -> Id {
        self.borrow_mut().parameter("", ty)
    }

    /// A parameter of the type of another value.
    fn given_like(&mut self, id: Id) -> Id {
        self.given(self.borrow().ty(id).clone())
    }

    fn one(&mut self, op: Op, operands: &[Id]) -> Result<Id> {
        Ok(self.borrow_mut().push(op, operands)?[0])
    }

    fn literal(&mut self, value: impl Into<Scalar>, dtype: DType) -> Result<Id> {
        let value = value.into();
        self.one(Op::Literal(if dtype.is_float() { value.as_f64().into() } else { value }, dtype), &[])
    }

    fn size(&mut self, dim: &Dim, dtype: DType) -> Result<Id> {
        match dim.as_const() {
            Some(value) => self.literal(value, dtype),
            None => self.one(Op::DimValue(dim.clone(), dtype), &[]),
        }
    }

    fn iota(&mut self, shape: &[Dim], axis: usize) -> Result<Id> {
        self.one(Op::Iota { ty: Type::new(DType::I32, shape), axis }, &[])
    }

    fn cast(&mut self, x: Id, dtype: DType) -> Result<Id> {
        if self.dtype(x) == dtype { Ok(x) } else { self.one(Op::Cast(dtype), &[x]) }
    }

    fn reshape(&mut self, x: Id, shape: &[Dim]) -> Result<Id> {
        if self.borrow().ty(x).shape() == shape { Ok(x) } else { self.one(Op::Reshape(shape.into()), &[x]) }
    }

    fn flat(&mut self, x: Id) -> Result<Id> {
        self.reshape(x, &[self.borrow().ty(x).elements()])
    }

    fn broadcast(&mut self, x: Id, shape: &[Dim]) -> Result<Id> {
        if self.borrow().ty(x).shape() == shape { Ok(x) } else { self.one(Op::Broadcast(shape.into()), &[x]) }
    }

    fn transpose(&mut self, x: Id, order: Vec<usize>) -> Result<Id> {
        if order.iter().copied().eq(0..self.rank(x)) { Ok(x) } else { self.one(Op::Transpose(order), &[x]) }
    }

    /// Puts one axis in another place, and keeps the others in order.
    fn move_axis(&mut self, x: Id, from: usize, to: usize) -> Result<Id> {
        let mut order: Vec<_> = (0..self.rank(x)).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.transpose(x, order)
    }

    /// The shape that these values broadcast to.
    fn common_shape(&self, values: &[Id]) -> Result<Vec<Dim>> {
        let mut shape = vec![Dim::from(1); values.iter().map(|&x| self.rank(x)).max().unwrap_or(0)];
        for &x in values {
            for (common, dim) in shape.iter_mut().rev().zip(self.borrow().ty(x).shape().iter().rev()) {
                if common.as_const() == Some(1) {
                    *common = dim.clone();
                } else if common != dim && dim.as_const() != Some(1) {
                    let types: Vec<_> = values.iter().map(|&x| self.borrow().ty(x).to_string()).collect();
                    let types = types.join(" and ");
                    let fault = Fault::new(format!("{types} do not broadcast: {common} is not {dim}"));
                    let is_measured = self.borrow().is_measured(common) || self.borrow().is_measured(dim);
                    return Err(if is_measured {
                        fault.help("each mask gives a length of its own: use one for both")
                    } else {
                        fault
                    });
                }
            }
        }
        Ok(shape)
    }

    fn broadcast_together(&mut self, values: &[Id]) -> Result<Vec<Id>> {
        let shape = self.common_shape(values)?;
        values.iter().map(|&x| self.broadcast(x, &shape)).collect()
    }

    fn elementwise(&mut self, op: Op, operands: &[Id]) -> Result<Id> {
        let operands = self.broadcast_together(operands)?;
        self.one(op, &operands)
    }

    fn binary(&mut self, op: BinaryOp, a: Id, b: Id) -> Result<Id> {
        self.elementwise(Op::Binary(op), &[a, b])
    }

    /// `a` and a number of its type.
    fn with(&mut self, op: BinaryOp, a: Id, b: impl Into<Dim>) -> Result<Id> {
        let b = self.size(&b.into(), self.dtype(a))?;
        self.binary(op, a, b)
    }

    fn compare(&mut self, op: CompareOp, a: Id, b: impl Into<Dim>) -> Result<Id> {
        let b = self.size(&b.into(), self.dtype(a))?;
        self.elementwise(Op::Compare(op), &[a, b])
    }

    fn select(&mut self, condition: Id, then: Id, otherwise: Id) -> Result<Id> {
        self.elementwise(Op::Select, &[condition, then, otherwise])
    }

    fn gather(&mut self, x: Id, indices: &[Id]) -> Result<Id> {
        let indices = self.broadcast_together(indices)?;
        self.one(Op::Gather, &[&[x], &indices[..]].concat())
    }
}
