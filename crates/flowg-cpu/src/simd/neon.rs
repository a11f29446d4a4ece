//! NEON with the dot product extension, with a vector in four registers. The portable operations serve for the rest.
#![allow(unsafe_code)]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::Simd;

type Four = [int32x4_t; 4];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

/// Stable Rust has no intrinsic for this instruction.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn signed_dot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the function requires the extension, and the instruction touches only these registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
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

impl Simd for Neon {
    type V = Four;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon,dotprod")]
        fn call<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: a token exists only where `detect` found these features.
        unsafe { call(kernel) }
    }

    #[inline(always)]
    fn mul_add(self, a: f32, b: f32, c: f32) -> f32 {
        a.mul_add(b, c)
    }

    #[inline(always)]
    fn fma(self, a: Four, b: Four, c: Four) -> Four {
        each!(|i| vfmaq_f32(cast(c[i]), cast(a[i]), cast(b[i])))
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
    fn dot_exactly(self, sums: Four, weights: Four, x: Four) -> Four {
        each!(|i| vpadalq_s16(sums[i], vmulq_s16(cast(weights[i]), cast(x[i]))))
    }
}
