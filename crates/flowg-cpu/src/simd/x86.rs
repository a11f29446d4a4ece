//! AVX2, with a vector in two registers, and AVX-512.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::amx::Amx;
use super::{BYTES, NIBBLES, Simd};

/// Methods whose bodies call intrinsics.
macro_rules! methods {
    ($(fn $name:ident $(<const $c:ident>)? ($($argument:ident: $ty:ty),*) -> $result:ty $body:block)+) => {$(
        #[inline(always)]
        fn $name $(<const $c: u8>)? (self, $($argument: $ty),*) -> $result {
            // SAFETY: a token exists only where `detect` found the instructions. None of these accesses memory.
            unsafe { $body }
        }
    )+};
}

/// What both levels do alike.
macro_rules! common {
    ($features:literal) => {
        #[inline(always)]
        fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
            #[target_feature(enable = $features)]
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
        fn mul_add_doubles(self, a: f64, b: f64, c: f64) -> f64 {
            a.mul_add(b, c)
        }

        methods! {
            fn prefetch(address: usize) -> () { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address)) }
        }
    };
}

/// An intrinsic on both halves of vectors.
macro_rules! both {
    ($intrinsic:ident($($x:expr),+)) => { [cast($intrinsic($(cast($x[0])),+)), cast($intrinsic($(cast($x[1])),+))] };
}

macro_rules! whole {
    ($intrinsic:ident($($x:expr),+)) => { cast($intrinsic($(cast($x)),+)) };
}

const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;

type Pair = [__m256i; 2];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        (found && is_x86_feature_detected!("f16c")).then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type V = Pair;

    common!("avx2,fma,f16c");

    methods! {
        fn splat(bits: u32) -> Pair { [_mm256_set1_epi32(bits as i32); 2] }
        fn add(a: Pair, b: Pair) -> Pair { both!(_mm256_add_ps(a, b)) }
        fn sub(a: Pair, b: Pair) -> Pair { both!(_mm256_sub_ps(a, b)) }
        fn div(a: Pair, b: Pair) -> Pair { both!(_mm256_div_ps(a, b)) }
        fn smaller_or_second(a: Pair, b: Pair) -> Pair { both!(_mm256_min_ps(a, b)) }
        fn larger_or_second(a: Pair, b: Pair) -> Pair { both!(_mm256_max_ps(a, b)) }
        fn sub_ints(a: Pair, b: Pair) -> Pair { both!(_mm256_sub_epi32(a, b)) }
        fn xor(a: Pair, b: Pair) -> Pair { both!(_mm256_xor_si256(a, b)) }
        fn sqrt(x: Pair) -> Pair { both!(_mm256_sqrt_ps(x)) }
        fn floats_to_ints(x: Pair) -> Pair { both!(_mm256_cvttps_epi32(x)) }
        fn mul(a: Pair, b: Pair) -> Pair { both!(_mm256_mul_ps(a, b)) }
        fn fma(a: Pair, b: Pair, c: Pair) -> Pair { both!(_mm256_fmadd_ps(a, b, c)) }
        fn add_ints(a: Pair, b: Pair) -> Pair { both!(_mm256_add_epi32(a, b)) }
        fn mul_ints(a: Pair, b: Pair) -> Pair { both!(_mm256_mullo_epi32(a, b)) }
        fn and(a: Pair, b: Pair) -> Pair { both!(_mm256_and_si256(a, b)) }
        fn or(a: Pair, b: Pair) -> Pair { both!(_mm256_or_si256(a, b)) }
        fn ints_to_floats(x: Pair) -> Pair { both!(_mm256_cvtepi32_ps(x)) }
        fn load_f16(bytes: &[u8; 32]) -> Pair { both!(_mm256_cvtph_ps(cast::<_, [__m128i; 2]>(*bytes))) }
        fn load_u16(bytes: &[u8; 32]) -> Pair { both!(_mm256_cvtepu16_epi32(cast::<_, [__m128i; 2]>(*bytes))) }
        fn look_up(table: &[u8; 16], x: Pair) -> Pair { both!(_mm256_shuffle_epi8([[*table; 2]; 2], x)) }

        fn round(x: Pair) -> Pair {
            cast([_mm256_round_ps::<NEAREST>(cast(x[0])), _mm256_round_ps::<NEAREST>(cast(x[1]))])
        }

        fn if_less(a: Pair, b: Pair, then: Pair, otherwise: Pair) -> Pair {
            let (a, b): ([__m256; 2], [__m256; 2]) = (cast(a), cast(b));
            let less = [_mm256_cmp_ps::<_CMP_LT_OQ>(a[0], b[0]), _mm256_cmp_ps::<_CMP_LT_OQ>(a[1], b[1])];
            both!(_mm256_blendv_ps(otherwise, then, less))
        }

        fn if_nan(x: Pair, then: Pair, otherwise: Pair) -> Pair {
            let x: [__m256; 2] = cast(x);
            let nan = [_mm256_cmp_ps::<_CMP_UNORD_Q>(x[0], x[0]), _mm256_cmp_ps::<_CMP_UNORD_Q>(x[1], x[1])];
            both!(_mm256_blendv_ps(otherwise, then, nan))
        }

        fn load_i8(bytes: &[u8; 16]) -> Pair {
            let [low, high]: [i64; 2] = cast(*bytes);
            both!(_mm256_cvtepi8_epi32([_mm_cvtsi64_si128(low), _mm_cvtsi64_si128(high)]))
        }

        fn to_f16(x: Pair) -> [u8; 32] {
            cast([_mm256_cvtps_ph::<NEAREST>(cast(x[0])), _mm256_cvtps_ph::<NEAREST>(cast(x[1]))])
        }

        fn sum(x: Pair) -> f32 {
            let eight = _mm256_add_ps(cast(x[0]), cast(x[1]));
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }

        // Four squares of eight: pairs of rows are zipped by lanes, by pairs of lanes, and by halves.
        fn transpose(rows: [Pair; 16]) -> [Pair; 16] {
            let mut columns = rows;
            for (down, across) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                let mut fours = [[_mm256_setzero_si256(); 4]; 2];
                for (four, rows) in fours.iter_mut().zip(rows[8 * down..].as_chunks::<4>().0) {
                    let [a, b, c, d] = [rows[0][across], rows[1][across], rows[2][across], rows[3][across]];
                    let [ab, cd] = [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)];
                    [four[0], four[1]] = [_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd)];
                    let [ab, cd] = [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)];
                    [four[2], four[3]] = [_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd)];
                }
                for i in 0..4 {
                    columns[8 * across + i][down] = _mm256_permute2x128_si256::<0x20>(fours[0][i], fours[1][i]);
                    columns[8 * across + 4 + i][down] = _mm256_permute2x128_si256::<0x31>(fours[0][i], fours[1][i]);
                }
            }
            columns
        }

        fn shift(x: Pair, by: i32) -> Pair {
            let count = [_mm_cvtsi32_si128(by.abs()); 2];
            if by < 0 { both!(_mm256_srl_epi32(x, count)) } else { both!(_mm256_sll_epi32(x, count)) }
        }

        // The sums of pairs saturate at 16 bits, which only unsigned weights above 128 could reach.
        fn dot<const RANGE>(sums: Pair, weights: Pair, x: Pair) -> Pair {
            let pairs: Pair = if RANGE == BYTES {
                let (magnitudes, signed): (Pair, Pair) =
                    (both!(_mm256_abs_epi8(weights)), both!(_mm256_sign_epi8(x, weights)));
                both!(_mm256_maddubs_epi16(magnitudes, signed))
            } else {
                both!(_mm256_maddubs_epi16(weights, x))
            };
            if RANGE == NIBBLES {
                both!(_mm256_add_epi16(sums, pairs))
            } else {
                let quads: Pair = both!(_mm256_madd_epi16(pairs, [_mm256_set1_epi16(1); 2]));
                both!(_mm256_add_epi32(sums, quads))
            }
        }

        fn dot_total<const RANGE>(sums: Pair) -> Pair {
            if RANGE == NIBBLES { both!(_mm256_madd_epi16(sums, [_mm256_set1_epi16(1); 2])) } else { sums }
        }

        fn dot_exactly(sums: Pair, weights: Pair, x: Pair) -> Pair {
            let pairs: Pair = both!(_mm256_madd_epi16(weights, x));
            both!(_mm256_add_epi32(sums, pairs))
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512 {
    pub(super) tiles: Option<Amx>,
}

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let found = [
            Avx2::detect().is_some(),
            is_x86_feature_detected!("avx512f"),
            is_x86_feature_detected!("avx512bw"),
            is_x86_feature_detected!("avx512dq"),
            is_x86_feature_detected!("avx512vl"),
            is_x86_feature_detected!("avx512vnni"),
        ];
        (!found.contains(&false)).then_some(Self { tiles: None })
    }

    pub(super) fn with_tiles(self) -> Option<Self> {
        Amx::detect().map(|tiles| Self { tiles: Some(tiles) })
    }
}

impl Simd for Avx512 {
    type V = __m512i;
    const WIDE: bool = true;
    const BYTE_BIAS: u8 = 128;
    const PER_LANE: usize = 4;

    common!("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni");

    methods! {
        fn splat(bits: u32) -> __m512i { _mm512_set1_epi32(bits as i32) }
        fn add(a: __m512i, b: __m512i) -> __m512i { whole!(_mm512_add_ps(a, b)) }
        fn sub(a: __m512i, b: __m512i) -> __m512i { whole!(_mm512_sub_ps(a, b)) }
        fn div(a: __m512i, b: __m512i) -> __m512i { whole!(_mm512_div_ps(a, b)) }
        fn smaller_or_second(a: __m512i, b: __m512i) -> __m512i { whole!(_mm512_min_ps(a, b)) }
        fn larger_or_second(a: __m512i, b: __m512i) -> __m512i { whole!(_mm512_max_ps(a, b)) }
        fn sub_ints(a: __m512i, b: __m512i) -> __m512i { whole!(_mm512_sub_epi32(a, b)) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { whole!(_mm512_xor_si512(a, b)) }
        fn sqrt(x: __m512i) -> __m512i { whole!(_mm512_sqrt_ps(x)) }
        fn floats_to_ints(x: __m512i) -> __m512i { whole!(_mm512_cvttps_epi32(x)) }
        fn mul(a: __m512i, b: __m512i) -> __m512i { whole!(_mm512_mul_ps(a, b)) }
        fn fma(a: __m512i, b: __m512i, c: __m512i) -> __m512i { whole!(_mm512_fmadd_ps(a, b, c)) }
        fn add_ints(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn mul_ints(a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi32(a, b) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn ints_to_floats(x: __m512i) -> __m512i { whole!(_mm512_cvtepi32_ps(x)) }
        fn load_f16(bytes: &[u8; 32]) -> __m512i { whole!(_mm512_cvtph_ps(*bytes)) }
        fn load_u16(bytes: &[u8; 32]) -> __m512i { whole!(_mm512_cvtepu16_epi32(*bytes)) }
        fn load_i8(bytes: &[u8; 16]) -> __m512i { whole!(_mm512_cvtepi8_epi32(*bytes)) }
        fn look_up(table: &[u8; 16], x: __m512i) -> __m512i { whole!(_mm512_shuffle_epi8([*table; 4], x)) }
        fn to_f16(x: __m512i) -> [u8; 32] { cast(_mm512_cvtps_ph::<NEAREST>(cast(x))) }
        fn sum(x: __m512i) -> f32 { _mm512_reduce_add_ps(cast(x)) }

        fn round(x: __m512i) -> __m512i { cast(_mm512_roundscale_ps::<NEAREST>(cast(x))) }

        fn if_less(a: __m512i, b: __m512i, then: __m512i, otherwise: __m512i) -> __m512i {
            _mm512_mask_blend_epi32(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(cast(a), cast(b)), otherwise, then)
        }

        fn if_nan(x: __m512i, then: __m512i, otherwise: __m512i) -> __m512i {
            _mm512_mask_blend_epi32(_mm512_cmp_ps_mask::<_CMP_UNORD_Q>(cast(x), cast(x)), otherwise, then)
        }

        // Four perfect shuffles.
        fn transpose(rows: [__m512i; 16]) -> [__m512i; 16] {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let (high, mut lines) = (_mm512_add_epi32(low, _mm512_set1_epi32(8)), rows);
            for _ in 0..4 {
                let before = lines;
                for i in 0..8 {
                    lines[2 * i] = _mm512_permutex2var_epi32(before[i], low, before[i + 8]);
                    lines[2 * i + 1] = _mm512_permutex2var_epi32(before[i], high, before[i + 8]);
                }
            }
            lines
        }

        fn shift(x: __m512i, by: i32) -> __m512i {
            let count = _mm_cvtsi32_si128(by.abs());
            if by < 0 { _mm512_srl_epi32(x, count) } else { _mm512_sll_epi32(x, count) }
        }

        fn dot<const RANGE>(sums: __m512i, weights: __m512i, x: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sums, weights, x)
        }

        fn dot_exactly(sums: __m512i, weights: __m512i, x: __m512i) -> __m512i { _mm512_dpbusd_epi32(sums, x, weights) }
    }
}
