//! Elementwise operations on an [`Expr`]. Operands broadcast, and plain numbers take the type of the other operand.

use std::ops;

use crate::{BinaryOp, CompareOp, DType, Dim, Op, UnaryOp};

use super::Expr;

/// What can meet an [`Expr`] in an elementwise operation.
pub trait Operand<'t> {
    /// This as a tensor that can meet `other`.
    fn beside(self, other: Expr<'t>) -> Expr<'t>;
}

impl<'t> Operand<'t> for Expr<'t> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

impl<'t> Operand<'t> for Dim {
    fn beside(self, other: Expr<'t>) -> Expr<'t> {
        other.tracer.size(&self, other.dtype())
    }
}

macro_rules! number_operands {
    ($($number:ty),+) => {$(
        impl<'t> Operand<'t> for $number {
            fn beside(self, other: Expr<'t>) -> Expr<'t> {
                other.tracer.literal(self, other.dtype())
            }
        }
    )+};
}
number_operands!(i32, i64, f64);

macro_rules! unary_methods {
    ($($method:ident = $op:ident),+) => {$(
        #[doc = concat!("[`UnaryOp::", stringify!($op), "`] of each element.")]
        pub fn $method(self) -> Self {
            self.apply(Op::Unary(UnaryOp::$op))
        }
    )+};
}

macro_rules! binary_methods {
    ($($method:ident = $op:expr),+) => {$(
        #[doc = concat!("The IR's `", stringify!($method), "`, element by element.")]
        pub fn $method(self, other: impl Operand<'t>) -> Self {
            self.combine($op, other)
        }
    )+};
}

impl<'t> Expr<'t> {
    fn combine(self, op: Op, other: impl Operand<'t>) -> Self {
        self.tracer.push(op, &self.tracer.broadcast_together(&[self, other.beside(self)]))
    }

    /// A number of this tensor's type.
    pub fn like(self, value: impl Operand<'t>) -> Self {
        value.beside(self)
    }

    /// The least value of this tensor's type.
    pub fn lowest(self) -> Self {
        match self.dtype() {
            dtype if dtype.is_float() => self.like(f64::NEG_INFINITY),
            dtype if dtype.is_signed() => self.like(-1i64 << (8 * dtype.bytes() - 1)),
            _ => self.like(0),
        }
    }

    unary_methods!(abs = Abs, exp = Exp, log = Log, sqrt = Sqrt, rsqrt = Rsqrt, sin = Sin, cos = Cos, tanh = Tanh);
    unary_methods!(erf = Erf, sigmoid = Sigmoid, floor = Floor, ceil = Ceil, round = Round);
    binary_methods!(min = Op::Binary(BinaryOp::Min), max = Op::Binary(BinaryOp::Max), pow = Op::Binary(BinaryOp::Pow));
    binary_methods!(eq = Op::Compare(CompareOp::Eq), ne = Op::Compare(CompareOp::Ne), lt = Op::Compare(CompareOp::Lt));
    binary_methods!(le = Op::Compare(CompareOp::Le), gt = Op::Compare(CompareOp::Gt), ge = Op::Compare(CompareOp::Ge));

    /// Brought into `low..=high`.
    pub fn clamp(self, low: impl Operand<'t>, high: impl Operand<'t>) -> Self {
        self.max(low).min(high)
    }

    /// `then` where this holds, `otherwise` elsewhere.
    pub fn select(self, then: Self, otherwise: impl Operand<'t>) -> Self {
        self.tracer.push(Op::Select, &self.tracer.broadcast_together(&[self, then, otherwise.beside(then)]))
    }

    /// The remainder with the divisor's sign.
    pub fn modulo(self, divisor: impl Operand<'t>) -> Self {
        let divisor = divisor.beside(self);
        if let Some(rest) = self.tracer.fold_modulo(self, divisor) {
            return rest;
        }
        let rest = self % divisor;
        (rest.ne(0) & (rest.lt(0) ^ divisor.lt(0))).select(rest + divisor, rest)
    }

    /// The value as an i32. What does not fit stays out of every axis's range, and does not wrap into it.
    pub fn index(self) -> Self {
        let fitted = match self.dtype() {
            _ if self.below().is_some() => self,
            DType::I64 => self.clamp(-i32::MAX, i32::MAX),
            DType::U32 | DType::U64 => self.min(i32::MAX),
            _ => self,
        };
        fitted.cast(DType::I32)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident = $op:ident),+) => {$(
        impl<'t, R: Operand<'t>> ops::$trait<R> for Expr<'t> {
            type Output = Self;
            fn $method(self, other: R) -> Self {
                self.combine(Op::Binary(BinaryOp::$op), other)
            }
        }

        impl<'t> ops::$trait<Expr<'t>> for f64 {
            type Output = Expr<'t>;
            fn $method(self, other: Expr<'t>) -> Expr<'t> {
                other.like(self).combine(Op::Binary(BinaryOp::$op), other)
            }
        }
    )+};
}
operators!(Add add = Add, Sub sub = Sub, Mul mul = Mul, Div div = Div, Rem rem = Rem);
operators!(BitAnd bitand = And, BitOr bitor = Or, BitXor bitxor = Xor, Shl shl = Shl, Shr shr = Shr);

impl ops::Neg for Expr<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.apply(Op::Unary(UnaryOp::Neg))
    }
}

impl ops::Not for Expr<'_> {
    type Output = Self;
    fn not(self) -> Self {
        self.apply(Op::Unary(UnaryOp::Not))
    }
}
