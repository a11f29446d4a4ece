//! Elementwise operations on an [`Expr`]. Operands broadcast, and plain numbers take the type of the other operand.

use std::ops;

use flowg_ir::{BinaryOp, CompareOp, DType, Dim, Op, UnaryOp};

use super::Expr;

/// What can meet an [`Expr`] in an elementwise operation.
pub(crate) trait Operand<'g> {
    fn beside(self, other: Expr<'g>) -> Expr<'g>;
}

impl<'g> Operand<'g> for Expr<'g> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

impl<'g> Operand<'g> for Dim {
    fn beside(self, other: Expr<'g>) -> Expr<'g> {
        other.draft.size(&self, other.dtype())
    }
}

macro_rules! number_operands {
    ($($number:ty),+) => {$(
        impl<'g> Operand<'g> for $number {
            fn beside(self, other: Expr<'g>) -> Expr<'g> {
                other.draft.literal(self, other.dtype())
            }
        }
    )+};
}
number_operands!(i32, i64, f64);

macro_rules! unary_methods {
    ($($method:ident = $op:ident),+) => {$(
        pub(crate) fn $method(self) -> Self {
            self.apply(Op::Unary(UnaryOp::$op))
        }
    )+};
}

macro_rules! binary_methods {
    ($($method:ident = $op:expr),+) => {$(
        pub(crate) fn $method(self, other: impl Operand<'g>) -> Self {
            self.combine($op, other)
        }
    )+};
}

impl<'g> Expr<'g> {
    fn combine(self, op: Op, other: impl Operand<'g>) -> Self {
        self.draft.push(op, &self.draft.broadcast_together(&[self, other.beside(self)]))
    }

    /// A number of this tensor's type.
    pub(crate) fn like(self, value: impl Operand<'g>) -> Self {
        value.beside(self)
    }

    /// The least value of this tensor's type.
    pub(crate) fn lowest(self) -> Self {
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

    pub(crate) fn clamp(self, low: impl Operand<'g>, high: impl Operand<'g>) -> Self {
        self.max(low).min(high)
    }

    /// `then` where this holds, `otherwise` elsewhere.
    pub(crate) fn select(self, then: Self, otherwise: impl Operand<'g>) -> Self {
        self.draft.push(Op::Select, &self.draft.broadcast_together(&[self, then, otherwise.beside(then)]))
    }

    /// The remainder with the divisor's sign.
    pub(crate) fn modulo(self, divisor: impl Operand<'g>) -> Self {
        let divisor = divisor.beside(self);
        let rest = self % divisor;
        (rest.ne(0) & (rest.lt(0) ^ divisor.lt(0))).select(rest + divisor, rest)
    }

    /// The value as an i32. What does not fit stays out of every axis's range, and does not wrap into it.
    pub(crate) fn index(self) -> Self {
        if self.dtype() == DType::I64 { self.clamp(-i32::MAX, i32::MAX) } else { self }.cast(DType::I32)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident = $op:ident),+) => {$(
        impl<'g, R: Operand<'g>> ops::$trait<R> for Expr<'g> {
            type Output = Self;
            fn $method(self, other: R) -> Self {
                self.combine(Op::Binary(BinaryOp::$op), other)
            }
        }

        impl<'g> ops::$trait<Expr<'g>> for f64 {
            type Output = Expr<'g>;
            fn $method(self, other: Expr<'g>) -> Expr<'g> {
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
