//! Each instruction set against the portable operations, which define them.

use super::*;

/// Every operation, on floats that no rounding touches and on bytes at the ends of their ranges.
#[inline(always)]
fn results<S: Simd>(s: S, floats: [[f32; LANES]; 3], bytes: [[u8; 64]; 2]) -> Vec<Line> {
    let ([a, b, c], [w, x]): ([S::V; 3], [S::V; 2]) = (cast(floats), cast(bytes));
    let (nibbles, half) = (s.and(w, s.splat(0x0f0f_0f0f)), bytes[0].first_chunk().unwrap());
    let (signed, table) = (cast(bytes[1].map(|x| (x as i8).max(-127))), bytes[1].first_chunk().unwrap());
    let (mut narrow, mut small, mut full) = (s.zero(), s.zero(), s.zero());
    for _ in 0..8 {
        narrow = s.dot::<NIBBLES>(narrow, nibbles, signed);
        small = s.dot::<SMALL>(small, s.and(w, s.splat(0x7f7f_7f7f)), signed);
        full = s.dot::<BYTES>(full, cast(bytes[0].map(|w| w ^ S::BYTE_BIAS)), signed);
        full = s.sub_ints(full, s.dot::<BYTES>(s.zero(), cast([S::BYTE_BIAS; 64]), signed));
    }
    let (even, odd) = (|x| s.and(x, s.splat(0x00ff_00ff)), |x| s.and(s.shift(x, -8), s.splat(0x00ff_00ff)));
    let extended = |w: S::V| cast(cast::<_, [i16; 32]>(w).map(|w| i16::from(w as i8)));
    let exact = match S::PER_LANE {
        4 => s.dot_exactly(s.zero(), w, x),
        _ => s.dot_exactly(s.dot_exactly(s.zero(), extended(even(w)), even(x)), extended(odd(w)), odd(x)),
    };
    let (halves, nan) = (s.load_f16(half), s.float(f32::NAN));
    let all = [
        [s.fma(a, b, c), s.div(a, s.float(3.0)), s.sqrt(s.mul(a, a)), s.round(s.sub(a, b)), s.float(s.sum(a))],
        [
            s.smaller_or_second(nan, a),
            s.larger_or_second(a, b),
            s.if_less(a, b, c, a),
            s.if_nan(halves, a, halves),
            s.floats_to_ints(a),
        ],
        [
            s.load_u16(&s.to_f16(s.div(a, s.float(7.0)))),
            s.load_i8(table),
            s.look_up(table, nibbles),
            s.ints_to_floats(w),
            s.mul_ints(w, x),
        ],
        [s.dot_total::<NIBBLES>(narrow), s.dot_total::<SMALL>(small), s.dot_total::<BYTES>(full), exact, s.shift(w, 5)],
    ];
    let (lines, words): ([Line; 2], Line) = (cast(bytes.map(|bytes| bytes.map(|w| w & 0x7f))), cast(signed));
    let two_rows = s.dot_two_rows(&lines, [&words[..2], &words[5..7]]);
    let columns = s.transpose(*all.as_flattened().first_chunk().unwrap());
    all.as_flattened().iter().chain(&columns).chain(&two_rows).map(|&line| cast(line)).collect()
}

#[test]
fn every_level_agrees_with_the_portable_one() {
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..300 {
        let floats = from_fn(|_| from_fn(|_| f32::from(rng.i8(..)) / 4.0));
        let bytes = from_fn(|_| from_fn(|_| [rng.u8(..), 0x7f, 0x80, 0xff][rng.usize(..4)]));
        for level in Level::available() {
            assert_eq!(
                vectorized!(level, |s| results(s, floats, bytes)),
                results(Portable, floats, bytes),
                "{level:?}"
            );
        }
    }
}
