//! Arithmetic on a kernel's values.

use std::ops;

use super::{Binary, Builder, Expr, Id, Index, Role, Ty, Unary};

/// A value in the kernel being written.
#[derive(Clone, Copy)]
pub(crate) struct Val<'k> {
    pub(crate) k: &'k Builder,
    pub(crate) id: Id,
}

/// A value, or a number that takes the type of the value it is combined with.
pub(crate) trait Operand<'k> {
    fn like(self, other: Val<'k>) -> Val<'k>;
}

impl<'k> Operand<'k> for Val<'k> {
    fn like(self, _: Val<'k>) -> Val<'k> {
        self
    }
}

impl<'k> Operand<'k> for u32 {
    fn like(self, other: Val<'k>) -> Val<'k> {
        debug_assert!(!other.is_float() || self == 0);
        if other.is_float() { other.k.float(other.ty(), 0.0) } else { other.k.integer(other.ty(), self.into()) }
    }
}

impl<'k> Operand<'k> for f64 {
    fn like(self, other: Val<'k>) -> Val<'k> {
        other.k.float(other.ty(), self)
    }
}

impl<'k> Operand<'k> for f32 {
    fn like(self, other: Val<'k>) -> Val<'k> {
        other.k.float(other.ty(), self.into())
    }
}

impl<'k> Val<'k> {
    pub(super) fn new(k: &'k Builder, id: Id) -> Self {
        Self { k, id }
    }

    pub(crate) fn ty(self) -> Ty {
        self.k.ty(self.id)
    }

    pub(crate) fn is_float(self) -> bool {
        self.ty().is_float()
    }

    pub(super) fn definition(self) -> Expr {
        self.k.definition(self.id)
    }

    pub(crate) fn as_constant(self) -> Option<u32> {
        match self.definition() {
            Expr::Constant(bits) => Some(bits),
            _ => None,
        }
    }

    /// `number`, in this value's type.
    pub(crate) fn splat(self, number: impl Operand<'k>) -> Self {
        number.like(self)
    }

    pub(crate) fn unary(self, op: Unary) -> Self {
        if self.ty().is_wide() {
            return self.wide_unary(op);
        }
        let ty = if op == Unary::IsNan { Ty::BOOL } else { self.ty() };
        self.folded_unary(op, ty).unwrap_or_else(|| self.k.pure(ty, Expr::Unary(op, self.id)))
    }

    pub(crate) fn binary(self, op: Binary, other: impl Operand<'k>) -> Self {
        use Binary::*;
        let other = other.like(self);
        debug_assert_eq!(self.ty(), other.ty(), "{op:?}");
        if self.ty().is_wide() {
            return self.wide_binary(op, other);
        }
        if let Some(folded) = self.folded_binary(op, other) {
            return folded;
        }
        let ty = match op {
            Eq | Ne | Lt | Le => Ty::BOOL,
            DotBytes => Ty::I32,
            _ => self.ty(),
        };
        self.k.pure(ty, Expr::Binary(op, self.id, other.id))
    }

    /// See [`Binary::PickBytes`], of which this is the selector.
    pub(crate) fn pick_bytes(self, words: [Self; 2]) -> Self {
        self.k.pure(Ty::U32, Expr::Binary(Binary::PickBytes, self.k.vector(&words).id, self.id))
    }

    pub(crate) fn min(self, other: impl Operand<'k>) -> Self {
        self.binary(Binary::Min, other)
    }

    pub(crate) fn max(self, other: impl Operand<'k>) -> Self {
        self.binary(Binary::Max, other)
    }

    pub(crate) fn eq(self, other: impl Operand<'k>) -> Self {
        self.binary(Binary::Eq, other)
    }

    pub(crate) fn ne(self, other: impl Operand<'k>) -> Self {
        self.binary(Binary::Ne, other)
    }

    pub(crate) fn lt(self, other: impl Operand<'k>) -> Self {
        self.binary(Binary::Lt, other)
    }

    pub(crate) fn le(self, other: impl Operand<'k>) -> Self {
        self.binary(Binary::Le, other)
    }

    pub(crate) fn gt(self, other: impl Operand<'k>) -> Self {
        other.like(self).lt(self)
    }

    pub(crate) fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    pub(crate) fn exp2(self) -> Self {
        self.unary(Unary::Exp2)
    }

    pub(crate) fn is_nan(self) -> Self {
        self.unary(Unary::IsNan)
    }

    /// `self × factor + addend`; for tiles, the matmul.
    pub(crate) fn mul_add(self, factor: impl Operand<'k>, addend: impl Operand<'k>) -> Self {
        let (factor, addend) = (factor.like(self), addend.like(self));
        if !self.is_float() {
            return self * factor + addend;
        }
        self.k.pure(addend.ty(), Expr::MulAdd(self.id, factor.id, addend.id))
    }

    /// `if self { yes } else { no }`, with both evaluated.
    pub(crate) fn select(self, yes: Self, no: impl Operand<'k>) -> Self {
        let no = no.like(yes);
        match self.as_constant() {
            Some(0) => no,
            Some(_) => yes,
            None if yes.id == no.id => yes,
            None => self.k.pure(yes.ty(), Expr::Select(self.id, yes.id, no.id)),
        }
    }

    /// The same number in another type.
    pub(crate) fn convert(self, ty: Ty) -> Self {
        match self.ty() {
            from if from == ty => self,
            from if from.is_wide() || ty.is_wide() => self.wide_convert(ty),
            _ if let Some(folded) = self.folded_unary(Unary::Convert, ty) => folded,
            _ => self.k.pure(ty, Expr::Unary(Unary::Convert, self.id)),
        }
    }

    /// The same bits in another type.
    pub(crate) fn bits(self, ty: Ty) -> Self {
        match self.definition() {
            _ if self.ty() == ty => self,
            Expr::Constant(bits) if [self.ty(), ty].iter().all(|ty| matches!(*ty, Ty::U32 | Ty::I32 | Ty::F32)) => {
                self.k.constant(ty, bits)
            }
            Expr::Unary(Unary::Bitcast, source) => Self::new(self.k, source).bits(ty),
            _ => self.k.pure(ty, Expr::Unary(Unary::Bitcast, self.id)),
        }
    }

    pub(crate) fn lane(self, lane: u32) -> Self {
        match self.definition() {
            _ if self.ty().lanes() == 1 => self,
            Expr::Constant(bits) => self.k.constant(Ty::Vector(self.ty().elem(), 1), bits),
            Expr::Compose(parts) => Self::new(self.k, parts[lane as usize]),
            _ => self.k.pure(Ty::Vector(self.ty().elem(), 1), Expr::Extract(self.id, lane)),
        }
    }

    pub(crate) fn lanes(self) -> impl Iterator<Item = Self> {
        (0..self.ty().lanes()).map(move |lane| self.lane(lane))
    }

    /// This lane's sums of a tile. See [`Ty::Matrix`].
    pub(crate) fn sums(self) -> [Self; 8] {
        std::array::from_fn(|i| self.k.pure(Ty::F32, Expr::Extract(self.id, i as u32)))
    }

    /// The tile of which this lane has these sums, or words of two halves.
    pub(crate) fn tile(role: Role, parts: &[Self]) -> Self {
        parts[0].k.pure(Ty::Matrix(role, 16, 16), Expr::Compose(parts.iter().map(|part| part.id).collect()))
    }

    /// A word of two halves, this one low.
    pub(crate) fn pack_halves(self, high: Self) -> Self {
        if let (Expr::Select(condition, a, b), Expr::Select(same, c, d)) = (self.definition(), high.definition())
            && condition == same
        {
            let [condition, a, b, c, d] = [condition, a, b, c, d].map(|id| Self::new(self.k, id));
            return condition.select(a.pack_halves(c), b.pack_halves(d));
        }
        if [self, high].iter().all(|half| half.as_constant() == Some(0)) {
            return self.k.u32(0);
        }
        let pair = self.k.vector(&[self.before_rounding(), high.before_rounding()]);
        match pair.definition() {
            Expr::Unary(Unary::UnpackHalves, word) => Self::new(self.k, word),
            _ => self.k.pure(Ty::U32, Expr::Unary(Unary::PackHalves, pair.id)),
        }
    }

    /// A vector of words, each of two of these floats as halves.
    pub(crate) fn halves(floats: &[Self]) -> Self {
        floats[0].k.vector(&floats.chunks(2).map(|pair| pair[0].pack_halves(pair[1])).collect::<Vec<_>>())
    }

    /// This float rounded to a half. NVIDIA's driver drops a plain round trip, so one NaN becomes another on the way.
    pub(crate) fn through_a_half(self) -> Self {
        let word = self.pack_halves(self.k.f32(0.0));
        word.eq(0xFFFF).select(self.k.u32(0x7FFF), word).unpack_halves().lane(0)
    }

    /// The float that this one was rounded from on its way through a half, if it was: rounding twice is rounding once.
    fn before_rounding(self) -> Self {
        if let Expr::Extract(floats, lane) = self.definition()
            && let Expr::Unary(Unary::UnpackHalves, word) = self.k.definition(floats)
            && let Expr::Select(_, nan, word) = self.k.definition(word)
            && self.k.definition(nan) == Expr::Constant(0x7FFF)
            && let Expr::Unary(Unary::PackHalves, source) = self.k.definition(word)
        {
            return Self::new(self.k, source).lane(lane);
        }
        self
    }

    /// The two halves in this word, as floats.
    pub(crate) fn unpack_halves(self) -> Self {
        self.k.pure(Ty::F32X2, Expr::Unary(Unary::UnpackHalves, self.id))
    }

    pub(crate) fn shuffle_xor(self, mask: u32) -> Self {
        self.k.fresh(self.ty(), Expr::ShuffleXor(self.id, mask))
    }

    /// `values[index]`.
    pub(crate) fn pick(values: &[Self], index: Index<'k>) -> Self {
        if let Some(index) = index.as_constant() {
            return values[index as usize];
        }
        values.iter().zip(0u32..).skip(1).fold(values[0], |chosen, (&value, i)| index.val().eq(i).select(value, chosen))
    }

    /// Combines `values` pairwise, which keeps the chain of dependent operations short.
    pub(crate) fn tree(values: &[Self], combine: fn(Self, Self) -> Self) -> Self {
        match values.split_at(values.len() / 2) {
            ([], only) => only[0],
            (left, right) => combine(Self::tree(left, combine), Self::tree(right, combine)),
        }
    }

    pub(crate) fn sum(values: impl IntoIterator<Item = Self>) -> Self {
        Self::tree(&values.into_iter().collect::<Vec<_>>(), |a, b| a + b)
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident),*) => {$(
        impl<'k, T: Operand<'k>> ops::$name<T> for Val<'k> {
            type Output = Self;
            fn $method(self, other: T) -> Self {
                self.binary(Binary::$op, other)
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr Shr);

impl ops::Neg for Val<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl ops::Not for Val<'_> {
    type Output = Self;
    fn not(self) -> Self {
        match self.as_constant() {
            Some(bits) if self.ty() == Ty::BOOL => self.k.constant(Ty::BOOL, bits ^ 1),
            _ => self.unary(Unary::Not),
        }
    }
}
