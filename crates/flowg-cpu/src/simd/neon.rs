//! NEON with the dot product extension, and with i8mm. A vector is four registers, and the portable operations serve for
//! the rest.
#![allow(unsafe_code)]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::blas::Blas;
use super::{BYTES, Line, Simd};

type Four = [int32x4_t; 4];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon<const I8MM: bool> {
    /// What takes large matmuls of f32.
    pub(super) blas: Option<Blas>,
}

impl<const I8MM: bool> Neon<I8MM> {
    pub(super) fn detect(blas: Option<Blas>) -> Option<Self> {
        let is_there = is_aarch64_feature_detected!("dotprod") && (!I8MM || is_aarch64_feature_detected!("i8mm"));
        is_there.then_some(Self { blas })
    }
}

/// Instructions that add products of bytes to sums, for which stable Rust has no intrinsics.
macro_rules! accumulating {
    ($($name:ident: $features:literal, $instruction:literal;)+) => {$(
        #[inline]
        #[target_feature(enable = $features)]
        fn $name(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
            // SAFETY: the function requires the extension, and the instruction touches only these registers.
            unsafe {
                asm!(
                    concat!($instruction, " {0:v}.4s, {1:v}.16b, {2:v}.16b"),
                    inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack)
                );
            }
            sums
        }
    )+};
}

accumulating! {
    signed_dot: "neon,dotprod", "sdot";
    unsigned_by_signed_dot: "neon,i8mm", "usdot";
    // Each operand is two lines of eight bytes. The sums are those of `a`'s first line, then of its second.
    two_by_two: "neon,i8mm", "smmla";
}

#[inline(always)]
fn widened(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: every processor of this architecture has the instruction, which touches only these registers.
    unsafe { asm!("fcvtl {0:v}.4s, {1:v}.4h", out(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

#[inline(always)]
fn narrowed(floats: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: as above.
    unsafe { asm!("fcvtn {0:v}.4h, {1:v}.4s", out(vreg) halves, in(vreg) floats, options(pure, nomem, nostack)) };
    halves
}

/// A vector of four registers, each from an expression of its number.
macro_rules! each {
    (|$i:ident| $body:expr) => {{
        let mut all: Four = bytemuck::Zeroable::zeroed();
        for ($i, one) in all.iter_mut().enumerate() {
            // SAFETY: a token exists only where `detect` found the instructions. None of these accesses memory.
            *one = cast(unsafe { $body });
        }
        all
    }};
}

impl<const I8MM: bool> Simd for Neon<I8MM> {
    type V = Four;
    const PER_LANE: usize = 4;
    const PAIRS_ROWS: bool = I8MM;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon,dotprod")]
        fn call<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "neon,dotprod,i8mm")]
        fn call_with_i8mm<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: a token exists only where `detect` found these features.
        unsafe { if I8MM { call_with_i8mm(kernel) } else { call(kernel) } }
    }

    #[inline(always)]
    fn mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    #[inline(always)]
    fn mul_add_doubles(self, a: f64, b: f64, c: f64) -> f64 {
        a.mul_add(b, c)
    }

    #[inline(always)]
    fn fma(self, a: Four, b: Four, c: Four) -> Four {
        each!(|i| vfmaq_f32(cast(c[i]), cast(a[i]), cast(b[i])))
    }

    #[inline(always)]
    fn prefetch(self, address: usize) {
        // SAFETY: a hint, which neither reads nor faults.
        unsafe { asm!("prfm pldl1keep, [{0}]", in(reg) address, options(nomem, nostack, preserves_flags)) };
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8; 32]) -> Four {
        let [a, b, c, d]: [uint16x4_t; 4] = cast(*bytes);
        cast([widened(a), widened(b), widened(c), widened(d)])
    }

    #[inline(always)]
    fn to_f16(self, x: Four) -> [u8; 32] {
        let [a, b, c, d]: [float32x4_t; 4] = cast(x);
        cast([narrowed(a), narrowed(b), narrowed(c), narrowed(d)])
    }

    #[inline(always)]
    fn look_up(self, table: &[u8; 16], x: Four) -> Four {
        each!(|i| vqtbl1q_u8(cast(*table), cast(x[i])))
    }

    #[inline(always)]
    fn dot<const RANGE: u8>(self, sums: Four, weights: Four, x: Four) -> Four {
        each!(|i| signed_dot(sums[i], weights[i], x[i]))
    }

    #[inline(always)]
    fn dot_two_rows(self, weights: &[Line], rows: [&[u32]; 2]) -> [Four; 2] {
        if !I8MM {
            return rows.map(|row| self.dot_row(weights, row));
        }
        // For each two columns, their sums with the first row and then with the second.
        let (mut low, mut high) = (self.zero(), self.zero());
        for (quads, q) in weights.as_chunks::<2>().0.iter().zip((0..).step_by(2)) {
            let ([a, b], x): ([Four; 2], _) =
                (cast(*quads), cast([rows[0][q], rows[0][q + 1], rows[1][q], rows[1][q + 1]]));
            low = each!(|i| two_by_two(low[i], x, vzip1q_s32(a[i], b[i])));
            high = each!(|i| two_by_two(high[i], x, vzip2q_s32(a[i], b[i])));
        }
        [each!(|i| vzip1q_s64(cast(low[i]), cast(high[i]))), each!(|i| vzip2q_s64(cast(low[i]), cast(high[i])))]
    }

    #[inline(always)]
    fn dot_exactly(self, sums: Four, weights: Four, x: Four) -> Four {
        if I8MM {
            return each!(|i| unsigned_by_signed_dot(sums[i], x[i], weights[i]));
        }
        // Flipping the top bit takes 128 off. What that loses is the same for every row.
        let tops = self.splat(0x8080_8080);
        let lost = self.dot::<BYTES>(self.zero(), weights, tops);
        self.sub_ints(self.dot::<BYTES>(sums, weights, self.xor(x, tops)), lost)
    }
}
