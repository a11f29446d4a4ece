//! 64-bit integers as pairs of words, low first, so that they need no device feature.

use super::{Binary, Builder, Elem, Ty, Unary, Val};

const WORD: f64 = 4_294_967_296.0;

impl Ty {
    pub(crate) const I64: Self = Self::Vector(Elem::I32, 2);
    pub(crate) const U64: Self = Self::Vector(Elem::U32, 2);

    pub(crate) fn is_wide(self) -> bool {
        self == Self::I64 || self == Self::U64
    }

    pub(crate) fn is_unsigned(self) -> bool {
        self.elem() == Elem::U32
    }
}

impl Builder {
    /// An integer of any register type, wrapped to fit.
    pub(crate) fn integer(&self, ty: Ty, number: i64) -> Val<'_> {
        match ty.is_wide() {
            true => Val::join(ty, self.u32(number as u32), self.u32((number >> 32) as u32)),
            false => self.constant(ty, number as u32),
        }
    }
}

fn one_if(condition: Val<'_>) -> Val<'_> {
    condition.select(condition.k.u32(1), 0)
}

/// The high word of the product of two words.
fn product_high<'k>(a: Val<'k>, b: Val<'k>) -> Val<'k> {
    let (a_low, a_high, b_low, b_high) = (a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16);
    let first = a_high * b_low + ((a_low * b_low) >> 16);
    let second = a_low * b_high + (first & 0xFFFF);
    a_high * b_high + (first >> 16) + (second >> 16)
}

impl<'k> Val<'k> {
    pub(crate) fn join(ty: Ty, low: Self, high: Self) -> Self {
        low.k.vector(&[low, high].map(|word| word.bits(Ty::Vector(ty.elem(), 1))))
    }

    pub(crate) fn words(self) -> [Self; 2] {
        [0, 1].map(|lane| self.lane(lane).bits(Ty::U32))
    }

    pub(super) fn wide_unary(self, op: Unary) -> Self {
        match op {
            Unary::Neg => self.splat(0) - self,
            Unary::Abs => self.lt(0).select(-self, self),
            _ => Self::join(self.ty(), !self.lane(0), !self.lane(1)),
        }
    }

    pub(super) fn wide_binary(self, op: Binary, other: Self) -> Self {
        let ([a, a_high], [b, b_high]) = (self.words(), other.words());
        let join = |low, high| Self::join(self.ty(), low, high);
        // The bits that a shift carries into the other word; in two steps, since a shift by 32 is undefined.
        let (count, back, far) = (b & 31, !b & 31, (b & 32).ne(0));
        match op {
            Binary::Add => join(a + b, a_high + b_high + one_if((a + b).lt(a))),
            Binary::Sub => join(a - b, a_high - b_high - one_if(a.lt(b))),
            Binary::Mul => join(a * b, product_high(a, b) + a * b_high + a_high * b),
            Binary::Div => self.wide_quotient(other),
            Binary::Min => self.lt(other).select(self, other),
            Binary::Max => self.lt(other).select(other, self),
            Binary::Eq => a.eq(b) & a_high.eq(b_high),
            Binary::Ne => !self.eq(other),
            Binary::Lt | Binary::Le => self.lane(1).lt(other.lane(1)) | a_high.eq(b_high) & a.binary(op, b),
            Binary::Shl if let Some(count @ 1..32) = b.as_constant() => {
                join(a << count, a_high << count | a >> (32 - count))
            }
            Binary::Shr if let Some(count @ 1..32) = b.as_constant() => {
                join(a >> count | a_high << (32 - count), self.lane(1) >> count)
            }
            Binary::Shl => far.select(join(a.splat(0), a << count), join(a << count, a_high << count | a >> 1 >> back)),
            Binary::Shr => {
                let high = self.lane(1) >> count.bits(self.lane(1).ty());
                far.select(join(high, self.lane(1) >> 31 >> 1), join(a >> count | a_high << 1 << back, high))
            }
            _ => join(a.binary(op, b), a_high.binary(op, b_high)),
        }
    }

    /// Of unsigned numbers, by long division unless both fit a word. The divisor is not zero.
    fn wide_quotient(self, divisor: Self) -> Self {
        let (k, [a, a_high], [b, b_high]) = (self.k, self.words(), divisor.words());
        let quotient = k.var(Self::join(Ty::U64, a / b.max(1), k.u32(0)));
        k.when((a_high | b_high).ne(0), || {
            // The dividend's bits leave at the top as the quotient's enter at the bottom.
            quotient.set(self);
            let rest = k.var(self.splat(0));
            k.repeat(64, |_| {
                let (bits, before) = (quotient.get(), rest.get());
                let shifted = before << 1 | bits >> 63;
                let fits = (before >> 63).ne(0) | divisor.le(shifted);
                rest.set(fits.select(shifted - divisor, shifted));
                quotient.set(fits.select(bits << 1 | 1, bits << 1));
            });
        });
        quotient.get()
    }

    /// To or from a 64-bit integer. A float must be within the range of the result.
    pub(super) fn wide_convert(self, to: Ty) -> Self {
        let from = self.ty();
        if to.is_float() {
            let [low, high] = if from.is_unsigned() { self.words() } else { self.abs().words() };
            let magnitude = high.convert(to).mul_add(WORD, low.convert(to));
            self.lt(0).select(-magnitude, magnitude)
        } else if from.is_float() {
            let high = (self.abs() * (1.0 / WORD)).unary(Unary::Floor);
            let magnitude = Self::join(to, high.mul_add(-WORD, self.abs()).convert(Ty::U32), high.convert(Ty::U32));
            self.lt(0.0).select(-magnitude, magnitude)
        } else if !from.is_wide() {
            Self::join(to, self, self >> 31 >> 1)
        } else if to.is_wide() {
            self.bits(to)
        } else {
            self.lane(0).bits(to)
        }
    }

    /// This integer as an unsigned word. Those that are negative or do not fit read as 2³¹ or more.
    pub(crate) fn position(self) -> Self {
        if self.ty().is_wide() { self.words()[1].eq(0).select(self.words()[0], u32::MAX) } else { self.bits(Ty::U32) }
    }
}
