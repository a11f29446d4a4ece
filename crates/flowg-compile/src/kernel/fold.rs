//! What is known of an operation when its kernel is written.
//!
//! Drivers take `x × 0` and `x - x` for zero, `x / x` for one and `x / 0` for anything, even when told to keep NaN. So constants are folded
//! here first, and those cases become arithmetic on bits, in which a driver sees no such pattern.

use super::{Binary, Expr, Ty, Unary, Val};

impl<'k> Val<'k> {
    pub(crate) fn as_wide_constant(self) -> Option<u64> {
        let [low, high] = self.words().map(Self::as_constant);
        Some(u64::from(high?) << 32 | u64::from(low?))
    }

    fn as_float(self) -> Option<f64> {
        match (self.ty(), self.definition()) {
            (Ty::F32, Expr::Constant(bits)) => Some(f32::from_bits(bits).into()),
            (Ty::F64, Expr::Unary(Unary::Bitcast, bits)) => {
                Self::new(self.k, bits).as_wide_constant().map(f64::from_bits)
            }
            _ => None,
        }
    }

    /// The word of a float that holds its sign and its exponent.
    fn top_word(self) -> Self {
        if self.ty() == Ty::F64 { self.bits(Ty::U64).words()[1] } else { self.bits(Ty::U32) }
    }

    /// Whether a float's sign bit is set.
    pub(crate) fn has_sign(self) -> Self {
        self.top_word().bits(Ty::I32).lt(0)
    }

    pub(crate) fn is_finite(self) -> Self {
        let exponent = if self.ty() == Ty::F64 { 0x7FF0_0000 } else { 0x7F80_0000 };
        (self.top_word() & exponent).ne(exponent)
    }

    pub(super) fn folded_unary(self, op: Unary, to: Ty) -> Option<Self> {
        let number = match self.ty() {
            Ty::U32 => f64::from(self.as_constant()?),
            Ty::I32 => f64::from(self.as_constant()? as i32),
            _ => self.as_float()?,
        };
        let result = match op {
            Unary::Convert => number,
            Unary::Neg => -number,
            Unary::Abs => number.abs(),
            _ => return None,
        };
        matches!(to, Ty::F32 | Ty::F64).then(|| self.k.float(to, result))
    }

    pub(super) fn folded_binary(self, op: Binary, other: Self) -> Option<Self> {
        match self.ty() {
            Ty::F32 | Ty::F64 => self.folded_floats(op, other),
            Ty::U32 | Ty::I32 | Ty::BOOL => self.folded_integers(op, other),
            _ => None,
        }
    }

    fn folded_floats(self, op: Binary, other: Self) -> Option<Self> {
        let signed =
            |size: f64| (self.top_word() ^ other.top_word()).bits(Ty::I32).lt(0).select(self.splat(-size), size);
        let (defined, result) = match (op, self.as_float(), other.as_float()) {
            (Binary::Add, Some(a), Some(b)) => return Some(self.splat(a + b)),
            (Binary::Sub, Some(a), Some(b)) => return Some(self.splat(a - b)),
            (Binary::Mul, Some(a), Some(b)) => return Some(self.splat(a * b)),
            (Binary::Div, Some(a), Some(b)) => return Some(self.splat(a / b)),
            (Binary::Mul, Some(0.0), _) => (other.is_finite(), signed(0.0)),
            (Binary::Mul, _, Some(0.0)) => (self.is_finite(), signed(0.0)),
            (Binary::Div, Some(0.0), _) => (!other.is_nan() & other.ne(0.0), signed(0.0)),
            (Binary::Div, _, Some(0.0)) => (!self.is_nan() & self.ne(0.0), signed(f64::INFINITY)),
            (Binary::Sub, ..) if self.id == other.id => (self.is_finite(), self.splat(0.0)),
            (Binary::Div, ..) if self.id == other.id => (self.is_finite() & self.ne(0.0), self.splat(1.0)),
            _ => return None,
        };
        Some(defined.select(result, f64::NAN))
    }

    fn folded_integers(self, op: Binary, other: Self) -> Option<Self> {
        use Binary::*;
        let (all, truth) =
            (if self.ty() == Ty::BOOL { 1 } else { u32::MAX }, |x: bool| self.k.constant(Ty::BOOL, x.into()));
        let number = |bits: u32| if self.ty() == Ty::I32 { i64::from(bits as i32) } else { bits.into() };
        Some(match (op, self.as_constant(), other.as_constant()) {
            (Add | Sub | Or | Xor | Shl | Shr, _, Some(0)) | (Mul | Div, _, Some(1)) | (Mul | And, Some(0), _) => self,
            (Add | Or | Xor, Some(0), _) | (Mul | And, _, Some(0)) => other,
            (And, _, Some(bits)) if bits == all => self,
            (And, Some(bits), _) if bits == all => other,
            (Add, Some(a), Some(b)) => self.k.constant(self.ty(), a.wrapping_add(b)),
            (Sub, Some(a), Some(b)) => self.k.constant(self.ty(), a.wrapping_sub(b)),
            (Eq, Some(a), Some(b)) => truth(a == b),
            (Ne, Some(a), Some(b)) => truth(a != b),
            (Lt, Some(a), Some(b)) => truth(number(a) < number(b)),
            (Le, Some(a), Some(b)) => truth(number(a) <= number(b)),
            _ => return None,
        })
    }
}
