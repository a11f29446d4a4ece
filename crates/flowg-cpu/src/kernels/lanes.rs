//! A machine with one accumulator of a few vectors, which takes a whole elementwise expression in one pass.

use bytemuck::cast;

use super::math;
use crate::simd::{Level, Line, Simd, vectorized};

/// The most vectors in the accumulator.
const BLOCK: usize = 8;

pub(crate) type Slot = [Line; BLOCK];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Argument {
    Input(usize),
    Slot(usize),
    Constant(u32),
}

/// What becomes of the accumulator and an argument.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Binary {
    Load,
    Add,
    Sub,
    SubFrom,
    Mul,
    Div,
    DivInto,
    Min,
    Max,
    AddInts,
    SubInts,
    SubIntsFrom,
    MulInts,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Unary {
    Neg,
    Abs,
    Sqrt,
    Rsqrt,
    Round,
    Exp,
    Sigmoid,
    Silu,
    Tanh,
    Erf,
    IntsToFloats,
    /// Truncates into this range, with NaN giving zero.
    FloatsToInts(f32, f32),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Instruction {
    Binary(Binary, Argument),
    Unary(Unary),
    Save(usize),
}

/// `N` vectors from byte `at` on. One vector may reach past the end.
#[inline(always)]
fn fetch<S: Simd, const N: usize>(s: S, input: &[u8], at: usize) -> [S::V; N] {
    let mut vectors = [s.zero(); N];
    if let Ok(&only) = <&[u8; 4]>::try_from(input) {
        vectors = [s.splat(u32::from_ne_bytes(only)); N];
    } else if N == 1 && input.len() < at + 64 {
        let mut padded = [0; 64];
        padded[..input.len() - at].copy_from_slice(&input[at..]);
        vectors[0] = cast(padded);
    } else {
        let lines = &input[at..at + 64 * N].as_chunks::<64>().0[..N];
        for i in 0..N {
            vectors[i] = cast(lines[i]);
        }
    }
    vectors
}

#[inline(always)]
fn block<S: Simd, const N: usize>(
    s: S,
    code: &[Instruction],
    inputs: &[&[u8]],
    slots: &mut [Slot],
    at: usize,
) -> [S::V; N] {
    let mut all = [s.zero(); N];
    // Written out, since the accumulator stays in registers only if no loop indexes it.
    macro_rules! each {
        (|$i:ident| $body:expr) => { each!(|$i| $body, 0 1 2 3 4 5 6 7) };
        (|$i:ident| $body:expr, $($n:literal)+) => {{ $( if $n < N { let $i = $n % N; all[$i] = $body; } )+ }};
    }
    for instruction in code {
        match *instruction {
            Instruction::Save(slot) => {
                for (line, &vector) in slots[slot].iter_mut().zip(&all) {
                    *line = cast(vector);
                }
            }
            Instruction::Binary(op, argument) => {
                let other = match argument {
                    Argument::Input(input) => fetch::<S, N>(s, inputs[input], at),
                    Argument::Slot(slot) => fetch::<S, N>(s, bytemuck::bytes_of(&slots[slot]), 0),
                    Argument::Constant(bits) => [s.splat(bits); N],
                };
                match op {
                    Binary::Load => all = other,
                    Binary::Add => each!(|i| s.add(all[i], other[i])),
                    Binary::Sub => each!(|i| s.sub(all[i], other[i])),
                    Binary::SubFrom => each!(|i| s.sub(other[i], all[i])),
                    Binary::Mul => each!(|i| s.mul(all[i], other[i])),
                    Binary::Div => each!(|i| s.div(all[i], other[i])),
                    Binary::DivInto => each!(|i| s.div(other[i], all[i])),
                    Binary::Min => each!(|i| math::min(s, all[i], other[i])),
                    Binary::Max => each!(|i| math::max(s, all[i], other[i])),
                    Binary::AddInts => each!(|i| s.add_ints(all[i], other[i])),
                    Binary::SubInts => each!(|i| s.sub_ints(all[i], other[i])),
                    Binary::SubIntsFrom => each!(|i| s.sub_ints(other[i], all[i])),
                    Binary::MulInts => each!(|i| s.mul_ints(all[i], other[i])),
                }
            }
            Instruction::Unary(op) => match op {
                Unary::Neg => each!(|i| s.xor(all[i], s.float(-0.0))),
                Unary::Abs => each!(|i| math::abs(s, all[i])),
                Unary::Sqrt => each!(|i| s.sqrt(all[i])),
                Unary::Rsqrt => each!(|i| s.div(s.float(1.0), s.sqrt(all[i]))),
                Unary::Round => each!(|i| s.round(all[i])),
                Unary::Exp => each!(|i| math::gradual_exp(s, all[i])),
                Unary::Sigmoid => each!(|i| math::gated(s, s.float(1.0), all[i])),
                Unary::Silu => each!(|i| math::gated(s, all[i], all[i])),
                Unary::Tanh => each!(|i| math::tanh(s, all[i])),
                Unary::Erf => each!(|i| math::erf(s, all[i])),
                Unary::IntsToFloats => each!(|i| s.ints_to_floats(all[i])),
                Unary::FloatsToInts(low, high) => {
                    each!(|i| s.floats_to_ints(s.if_nan(all[i], s.zero(), math::clamp(s, all[i], low, high))))
                }
            },
        }
    }
    all
}

/// Fills `out` with whole blocks, and gives what is left and where that starts.
#[inline(always)]
fn blocks<'a, S: Simd>(
    s: S,
    code: &[Instruction],
    inputs: &[&[u8]],
    slots: &mut [Slot],
    mut out: &'a mut [u8],
) -> (&'a mut [u8], usize) {
    let mut at = 0;
    macro_rules! by {
        ($count:expr) => {
            let (whole, rest) = out.as_chunks_mut::<{ 64 * $count }>();
            for out in whole {
                *out = cast(block::<S, { $count }>(s, code, inputs, slots, at));
                at += out.len();
            }
            out = rest;
        };
    }
    if S::WIDE {
        by!(BLOCK);
    }
    by!(BLOCK / 2);
    (out, at)
}

/// Each input is at least as long as `out`, or is one element for all.
pub(crate) fn run(level: Level, code: &[Instruction], inputs: &[&[u8]], slots: &mut [Slot], out: &mut [u8]) {
    vectorized!(level, |s| {
        let (rest, mut at) = blocks(s, code, inputs, slots, out);
        for out in rest.chunks_mut(64) {
            let line: [u8; 64] = cast(block::<_, 1>(s, code, inputs, slots, at));
            match out.first_chunk_mut() {
                Some(whole) => *whole = line,
                None => out.copy_from_slice(&line[..out.len()]),
            }
            at += 64;
        }
    })
}
