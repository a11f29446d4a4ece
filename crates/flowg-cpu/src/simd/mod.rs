//! One vector type of sixteen 32-bit lanes for every instruction set, so that kernels and layouts are written once.
//!
//! A kernel is an `#[inline(always)]` function of a [`Simd`] token. [`vectorized!`] compiles it once for each level.

#[cfg(target_arch = "x86_64")]
pub(crate) mod amx;
pub(crate) mod blas;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast};
use half::f16;

/// Lanes in a vector.
pub(crate) const LANES: usize = 16;

/// A vector in memory.
pub(crate) type Line = [u32; LANES];

/// What [`Simd::dot`] may assume of its weights: unsigned and below 16,
pub(crate) const NIBBLES: u8 = 0;
/// unsigned and below 128,
pub(crate) const SMALL: u8 = 1;
/// or signed bytes plus [`Simd::BYTE_BIAS`].
pub(crate) const BYTES: u8 = 2;

macro_rules! lanewise {
    ($($name:ident: $lane:ty = |$a:ident, $b:ident| $body:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, a: Self::V, b: Self::V) -> Self::V {
            let (a, b): ([$lane; LANES], [$lane; LANES]) = (cast(a), cast(b));
            cast(from_fn::<$lane, LANES, _>(|i| { let ($a, $b) = (a[i], b[i]); $body }))
        }
    )+};
}

/// Proof that the processor has an instruction set. The methods here define the operations, and are the portable path.
pub(crate) trait Simd: Copy {
    type V: Pod;
    /// Whether a vector is a single one of 32 registers.
    const WIDE: bool = false;
    /// What is added to a signed byte to make it a weight for [`Simd::dot`].
    const BYTE_BIAS: u8 = 0;
    /// How many integers share a lane in [`Simd::dot_exactly`].
    const PER_LANE: usize = 2;
    /// Whether [`Simd::dot_two_rows`] is faster than two rows apart.
    const PAIRS_ROWS: bool = false;

    /// Calls `kernel` where the instructions may be used.
    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    /// `a * b + c`, rounded once if that is as fast.
    #[inline(always)]
    fn mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        a * b + c
    }

    #[inline(always)]
    fn mul_add_doubles(self, a: f64, b: f64, c: f64) -> f64 {
        a * b + c
    }

    /// Asks for the cache line at an address, which need not be valid.
    #[inline(always)]
    fn prefetch(self, _address: usize) {}

    #[inline(always)]
    fn zero(self) -> Self::V {
        Self::V::zeroed()
    }

    #[inline(always)]
    fn splat(self, bits: u32) -> Self::V {
        cast([bits; LANES])
    }

    #[inline(always)]
    fn float(self, x: f32) -> Self::V {
        self.splat(x.to_bits())
    }

    lanewise! {
        add: f32 = |a, b| a + b;
        sub: f32 = |a, b| a - b;
        mul: f32 = |a, b| a * b;
        div: f32 = |a, b| a / b;
        smaller_or_second: f32 = |a, b| if a < b { a } else { b };
        larger_or_second: f32 = |a, b| if a > b { a } else { b };
        sub_ints: u32 = |a, b| a.wrapping_sub(b);
        xor: u32 = |a, b| a ^ b;
        add_ints: u32 = |a, b| a.wrapping_add(b);
        mul_ints: u32 = |a, b| a.wrapping_mul(b);
        and: u32 = |a, b| a & b;
        or: u32 = |a, b| a | b;
    }

    #[inline(always)]
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V {
        let (a, b, c): ([f32; LANES], [f32; LANES], [f32; LANES]) = (cast(a), cast(b), cast(c));
        cast(from_fn::<f32, LANES, _>(|i| self.mul_add(a[i], b[i], c[i])))
    }

    /// `then` where `a < b`, and `otherwise` elsewhere.
    #[inline(always)]
    fn if_less(self, a: Self::V, b: Self::V, then: Self::V, otherwise: Self::V) -> Self::V {
        let [a, b, then, otherwise]: [[f32; LANES]; 4] = cast([a, b, then, otherwise]);
        cast(from_fn::<f32, LANES, _>(|i| if a[i] < b[i] { then[i] } else { otherwise[i] }))
    }

    #[inline(always)]
    fn if_nan(self, x: Self::V, then: Self::V, otherwise: Self::V) -> Self::V {
        let [x, then, otherwise]: [[f32; LANES]; 3] = cast([x, then, otherwise]);
        cast(from_fn::<f32, LANES, _>(|i| if x[i].is_nan() { then[i] } else { otherwise[i] }))
    }

    #[inline(always)]
    fn sqrt(self, x: Self::V) -> Self::V {
        cast(cast::<_, [f32; LANES]>(x).map(f32::sqrt))
    }

    /// Halves go to even.
    #[inline(always)]
    fn round(self, x: Self::V) -> Self::V {
        cast(cast::<_, [f32; LANES]>(x).map(f32::round_ties_even))
    }

    /// Truncates numbers that are in range.
    #[inline(always)]
    fn floats_to_ints(self, x: Self::V) -> Self::V {
        cast(cast::<_, [f32; LANES]>(x).map(|x| x as i32))
    }

    /// The sum of the lanes, by halves.
    #[inline(always)]
    fn sum(self, x: Self::V) -> f32 {
        let mut x: [f32; LANES] = cast(x);
        for half in [8, 4, 2, 1] {
            (0..half).for_each(|i| x[i] += x[i + half]);
        }
        x[0]
    }

    /// The columns of a square.
    #[inline(always)]
    fn transpose(self, rows: [Self::V; LANES]) -> [Self::V; LANES] {
        let rows = rows.map(cast::<_, Line>);
        from_fn(|column| cast(rows.map(|row| row[column])))
    }

    /// Moves each lane's bits up by `by`, or down if that is negative.
    #[inline(always)]
    fn shift(self, x: Self::V, by: i32) -> Self::V {
        cast(cast::<_, Line>(x).map(|x| if by < 0 { x >> -by } else { x << by }))
    }

    #[inline(always)]
    fn ints_to_floats(self, x: Self::V) -> Self::V {
        cast(cast::<_, [i32; LANES]>(x).map(|x| x as f32))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8; 32]) -> Self::V {
        // Scaling by 2^112 moves the exponent, and turns a subnormal half into a normal float.
        let widen = |bits: u16| {
            let (sign, rest) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff) << 13);
            let special = if rest >= 0x0f80_0000 { 0x7f80_0000 } else { 0 };
            (f32::from_bits(rest) * f32::from_bits(0x7780_0000)).to_bits() | special | sign
        };
        cast(cast::<_, [u16; LANES]>(*bytes).map(widen))
    }

    #[inline(always)]
    fn to_f16(self, x: Self::V) -> [u8; 32] {
        cast(cast::<_, [f32; LANES]>(x).map(|x| f16::from_f32(x).to_bits()))
    }

    #[inline(always)]
    fn load_u16(self, bytes: &[u8; 32]) -> Self::V {
        cast(cast::<_, [u16; LANES]>(*bytes).map(u32::from))
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8; 16]) -> Self::V {
        cast(bytes.map(|x| i32::from(x as i8)))
    }

    /// Replaces each byte, which is below 16, by its entry in `table`.
    #[inline(always)]
    fn look_up(self, table: &[u8; 16], x: Self::V) -> Self::V {
        cast(cast::<_, [u8; 64]>(x).map(|x| table[usize::from(x & 15)]))
    }

    /// Adds, in each lane, four weights times the four signed bytes of `x`, none of which is -128.
    ///
    /// At most eight calls may follow one another before [`Simd::dot_total`] makes the sums plain integers.
    #[inline(always)]
    fn dot<const RANGE: u8>(self, sums: Self::V, weights: Self::V, x: Self::V) -> Self::V {
        let (w, x): ([i16; 32], [i16; 32]) = (cast(weights), cast(x));
        let pairs: [i16; 32] = from_fn(|i| (w[i] << 8 >> 8) * (x[i] << 8 >> 8) + (w[i] >> 8) * (x[i] >> 8));
        self.add_ints(sums, cast(cast::<_, [i32; LANES]>(pairs).map(|pair| (pair << 16 >> 16) + (pair >> 16))))
    }

    #[inline(always)]
    fn dot_total<const RANGE: u8>(self, sums: Self::V) -> Self::V {
        sums
    }

    /// The total of [`Simd::dot`] over up to eight lines of weights, each with a word of `row`.
    #[inline(always)]
    fn dot_row(self, weights: &[Line], row: &[u32]) -> Self::V {
        let mut sums = self.zero();
        for (&line, &x) in weights.iter().zip(row) {
            sums = self.dot::<BYTES>(sums, cast(line), self.splat(x));
        }
        self.dot_total::<BYTES>(sums)
    }

    /// The same for two rows, and an even number of lines.
    #[inline(always)]
    fn dot_two_rows(self, weights: &[Line], rows: [&[u32]; 2]) -> [Self::V; 2] {
        [self.dot_row(weights, rows[0]), self.dot_row(weights, rows[1])]
    }

    /// Adds, in each lane, [`Simd::PER_LANE`] products of a signed weight and an unsigned `x`, each of eight bits.
    #[inline(always)]
    fn dot_exactly(self, sums: Self::V, weights: Self::V, x: Self::V) -> Self::V {
        let (w, x): ([i16; 32], [i16; 32]) = (cast(weights), cast(x));
        let products: [i16; 32] = from_fn(|i| w[i].wrapping_mul(x[i]));
        self.add_ints(sums, cast(cast::<_, [i32; LANES]>(products).map(|pair| (pair << 16 >> 16) + (pair >> 16))))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

impl Simd for Portable {
    type V = Line;
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Level {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<false>),
    #[cfg(target_arch = "aarch64")]
    I8mm(neon::Neon<true>),
}

impl Level {
    pub(crate) const PORTABLE: Self = Self::Portable(Portable);

    /// The best comes first.
    pub(crate) fn available() -> Vec<Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect().and_then(x86::Avx512::with_tiles).map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            x86::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            blas::Blas::of_the_system().and_then(|blas| {
                neon::Neon::detect(Some(blas)).map(Self::I8mm).or(neon::Neon::detect(Some(blas)).map(Self::Neon))
            }),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect(None).map(Self::I8mm),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect(None).map(Self::Neon),
            Some(Self::PORTABLE),
        ];
        levels.into_iter().flatten().collect()
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            _ if self.blas().is_some() => "accelerate",
            Self::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(level) => {
                if level.tiles.is_some() {
                    "amx"
                } else {
                    "avx512"
                }
            }
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            #[cfg(target_arch = "aarch64")]
            Self::I8mm(_) => "i8mm",
        }
    }

    /// The library that takes large matmuls of f32, if this level has one.
    pub(crate) fn blas(self) -> Option<blas::Blas> {
        match self {
            #[cfg(target_arch = "aarch64")]
            Self::Neon(neon::Neon { blas }) | Self::I8mm(neon::Neon { blas }) => blas,
            _ => None,
        }
    }

    /// The matrix tiles, if this level has them.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn tiles(self) -> Option<amx::Amx> {
        if let Self::Avx512(level) = self { level.tiles } else { None }
    }

    /// [`Simd::WIDE`].
    pub(crate) fn is_wide(self) -> bool {
        fn of<S: Simd>(_: S) -> bool {
            S::WIDE
        }
        vectorized!(self, |s| of(s))
    }

    /// [`Simd::BYTE_BIAS`] and [`Simd::PER_LANE`], on which the layouts of weights depend.
    pub(crate) fn integers(self) -> (u8, usize) {
        fn of<S: Simd>(_: S) -> (u8, usize) {
            (S::BYTE_BIAS, S::PER_LANE)
        }
        vectorized!(self, |s| of(s))
    }
}

/// Evaluates an expression with a level's token. Only what is inlined into it is compiled for that level.
macro_rules! vectorized {
    ($level:expr, |$s:ident| $body:expr) => {
        match $level {
            $crate::simd::Level::Portable($s) => $crate::simd::Simd::enter(
                $s,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx2($s) => $crate::simd::Simd::enter(
                $s,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Level::Avx512($s) => $crate::simd::Simd::enter(
                $s,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Level::Neon($s) => $crate::simd::Simd::enter(
                $s,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Level::I8mm($s) => $crate::simd::Simd::enter(
                $s,
                #[inline(always)]
                || $body,
            ),
        }
    };
}
pub(crate) use vectorized;

#[cfg(test)]
mod tests;
