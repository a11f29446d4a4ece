//! Choosing tokens, as graphs.
//!
//! The filters come down to a floor for each row of logits. Among the tokens that reach it, the one whose scaled logit is
//! largest after Gumbel noise is added is a draw from their softmax. The noise is a hash of the token and a key, so the
//! draw depends neither on the other rows nor on which entry found the floor.

use flowg_frontends::contract::Size;
use flowg_ir::BinaryOp::{Add, And, Max, Min, Mul, Or, Shr, Sub, Xor};
use flowg_ir::CompareOp::{Eq, Le, Lt};
use flowg_ir::DType::{F32, I32, U32};
use flowg_ir::{
    BinaryOp, Builder, CompareOp, Constant, Dim, ReduceOp, Result, Scalar, StateId, Tensor, Type, UnaryOp, Value,
};

use super::{finite_or_none, ids};
use crate::Sampling;

/// The ids of the tokens that a model must never choose.
pub(crate) const SUPPRESSED: &str = "tokenizer.ggml.suppress_tokens";

/// The largest top-k that needs no sort of the whole vocabulary.
const FEW: usize = 64;

/// An entry `(sequences[O], keys[O, 2], settings[O, 4]) -> tokens[O]`, where -1 stands for logits that are not finite.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Sampler {
    /// It takes only the sequences.
    Best,
    Unsorted,
    AmongFew,
    Sorted,
}

impl Sampler {
    pub(super) const ALL: [Self; 4] = [Self::Best, Self::Unsorted, Self::AmongFew, Self::Sorted];

    pub(super) fn name(self) -> &'static str {
        ["best", "draw", "draw_among_few", "draw_sorted"][self as usize]
    }

    /// The cheapest that serves.
    pub(crate) fn of(sampling: &Sampling) -> Self {
        match sampling.top_k {
            _ if sampling.is_greedy() => Self::Best,
            0 if sampling.top_p == 1.0 => Self::Unsorted,
            1..=FEW => Self::AmongFew,
            _ => Self::Sorted,
        }
    }
}

/// A row of the input `settings`.
pub(crate) fn settings(sampling: &Sampling) -> [f32; 4] {
    let top_k = if sampling.top_k == 0 { f32::MAX } else { sampling.top_k as f32 };
    // Rounding must not let a share of 1 drop anything.
    let top_p = if sampling.top_p == 1.0 { 2.0 } else { sampling.top_p };
    [sampling.temperature.recip().clamp(1e-30, 1e30), top_k, top_p, sampling.min_p.ln()]
}

fn with(b: &mut Builder, op: BinaryOp, x: Value, number: impl Into<Scalar>) -> Result<Value> {
    let number = b.literal(number, b.ty(x).dtype())?;
    b.binary(op, x, number)
}

fn test(b: &mut Builder, op: CompareOp, x: Value, number: impl Into<Scalar>) -> Result<Value> {
    let number = b.literal(number, b.ty(x).dtype())?;
    b.compare(op, x, number)
}

fn or_else(b: &mut Builder, condition: Value, x: Value, number: f32) -> Result<Value> {
    let number = b.literal(number, F32)?;
    b.select(condition, x, number)
}

/// Folds each row into a column.
fn fold(b: &mut Builder, op: ReduceOp, x: Value) -> Result<Value> {
    let folded = b.reduce(op, x, 1)?;
    b.reshape(folded, [Size::Wanted.dim(), 1.into()])
}

fn scramble(b: &mut Builder, mut x: Value) -> Result<Value> {
    for (shift, factor) in [(16u32, 0x7feb_352d_u32), (15, 0x846c_a68b), (16, 1)] {
        let high = with(b, Shr, x, shift)?;
        let mixed = b.binary(Xor, x, high)?;
        x = with(b, Mul, mixed, factor)?;
    }
    Ok(x)
}

/// For each row and token, the logarithm of an exponential variable: Gumbel noise, negated.
fn noise(b: &mut Builder, keys: Value, vocabulary: &Dim) -> Result<Value> {
    let mut bits = b.iota(Type::new(U32, [vocabulary]), 0)?;
    for word in 0..2 {
        let key = b.slice(keys, 1, word, 1)?;
        let key = b.bitcast(key, U32)?;
        let keyed = b.add(bits, key)?;
        bits = scramble(b, keyed)?;
    }
    let mut uniform = b.cast(bits, F32)?;
    for (op, number) in [(Add, 0.5), (Mul, 0.5f32.powi(32)), (Min, 1.0 - f32::EPSILON)] {
        uniform = with(b, op, uniform, number)?;
    }
    // The winners have the smallest numbers, for which a device's logarithm of 1 - u is too coarse.
    let mut series = with(b, Mul, uniform, 1.0 / 3.0)?;
    for coefficient in [0.5, 1.0] {
        series = with(b, Add, series, coefficient)?;
        series = b.mul(series, uniform)?;
    }
    let one = b.literal(1, F32)?;
    let rest = b.sub(one, uniform)?;
    let logarithm = b.unary(UnaryOp::Log, rest)?;
    let (direct, is_small) = (b.unary(UnaryOp::Neg, logarithm)?, test(b, Lt, uniform, 0.02)?);
    let exponential = b.select(is_small, series, direct)?;
    b.unary(UnaryOp::Log, exponential)
}

/// The [`FEW`] largest of each row in order, and their tokens. They all lie in the groups that have the largest maxima.
pub(super) fn few_largest(b: &mut Builder, logits: Value, vocabulary: usize) -> Result<[Value; 2]> {
    let (rows, groups, lowest) = (Size::Wanted.dim(), vocabulary.div_ceil(FEW), b.literal(f32::NEG_INFINITY, F32)?);
    let padded = b.pad(logits, lowest, 1, 0, groups * FEW - vocabulary)?;
    let grouped = b.reshape(padded, [rows.clone(), groups.into(), FEW.into()])?;
    let peaks = b.reduce(ReduceOp::Max, grouped, 2)?;
    let (_, order) = b.sort(peaks, 1, true)?;
    let best = b.slice(order, 1, 0, groups.min(FEW))?;
    let row = b.iota(b.ty(best).clone(), 0)?;
    let candidates = b.gather(grouped, &[row, best])?;
    let candidates = b.reshape(candidates, [rows, (groups.min(FEW) * FEW).into()])?;
    let (sorted, places) = b.sort(candidates, 1, true)?;
    let places = b.slice(places, 1, 0, FEW)?;
    let (row, width) = (b.iota(b.ty(places).clone(), 0)?, FEW as i32);
    let tokens = b.traced(&[best, row, places], |x| vec![x[0].gather(&[x[1], x[2] / width]) * width + x[2] % width])?;
    Ok([b.slice(sorted, 1, 0, FEW)?, tokens[0]])
}

/// The least of the `sorted` logits that top-k and then top-p keep.
fn floor(b: &mut Builder, sorted: Value, peak: Value, [top_k, top_p]: [Value; 2]) -> Result<Value> {
    let rank = b.iota(b.ty(sorted).clone(), 1)?;
    let (is_within, below) = (b.compare(Lt, rank, top_k)?, b.sub(sorted, peak)?);
    let weights = b.unary(UnaryOp::Exp, below)?;
    let weights = or_else(b, is_within, weights, 0.0)?;
    let (running, total) = (b.scan(ReduceOp::Sum, weights, 1)?, fold(b, ReduceOp::Sum, weights)?);
    let (before, goal) = (b.binary(Sub, running, weights)?, b.mul(total, top_p)?);
    let (is_needed, is_first) = (b.compare(Lt, before, goal)?, test(b, Eq, rank, 0)?);
    let is_needed = b.binary(Or, is_needed, is_first)?;
    let is_kept = b.binary(And, is_within, is_needed)?;
    let kept = or_else(b, is_kept, sorted, f32::INFINITY)?;
    fold(b, ReduceOp::Min, kept)
}

/// Rows of logits, with minus infinity for the tokens that are [`SUPPRESSED`].
pub(super) fn without_suppressed(b: &mut Builder, logits: Value) -> Result<Value> {
    let Some(ids @ [_, ..]) = b.module().metadata().ints(SUPPRESSED) else { return Ok(logits) };
    let mut offsets = vec![0.0; b.ty(logits).shape()[1].as_const().unwrap_or(0) as usize];
    for &id in ids {
        offsets.get_mut(id as usize).into_iter().for_each(|offset| *offset = f32::NEG_INFINITY);
    }
    let offsets = b.constant(Constant::new("suppressed", Tensor::from_f32([offsets.len()], &offsets)?))?;
    b.add(logits, offsets)
}

pub(super) fn choose(b: &mut Builder, sampler: Sampler, slot: StateId) -> Result<()> {
    let (rows, all) = (Size::Wanted.dim(), b.state(slot)?);
    let (sequences, vocabulary) = (b.input("sequences", ids(&rows)), b.ty(all).shape()[1].clone());
    b.set_origin(sampler.name());
    let logits = b.gather(all, &[sequences])?;
    let logits = without_suppressed(b, logits)?;
    let (best, peak) = if sampler == Sampler::Best {
        let best = b.argmax(logits)?;
        (best, b.gather(all, &[sequences, best])?)
    } else {
        let keys = b.input("keys", Type::new(I32, [rows.clone(), 2.into()]));
        let settings = b.input("settings", Type::new(F32, [rows, 4.into()]));
        let mut setting = |column: usize| b.slice(settings, 1, column, 1);
        let (coldness, filters, log_min_p) = (setting(0)?, [setting(1)?, setting(2)?], setting(3)?);
        let sorted = match sampler {
            Sampler::AmongFew => Some(few_largest(b, logits, vocabulary.as_const().unwrap_or(0) as usize)?[0]),
            Sampler::Sorted => Some(b.sort(logits, 1, true)?.0),
            _ => None,
        };
        let peak = match sorted {
            Some(sorted) => b.slice(sorted, 1, 0, 1)?,
            None => fold(b, ReduceOp::Max, logits)?,
        };
        let mut least = b.add(peak, log_min_p)?;
        if let Some(sorted) = sorted {
            let floor = floor(b, sorted, peak, filters)?;
            least = b.binary(Max, least, floor)?;
        }
        let (below, noise) = (b.sub(logits, peak)?, noise(b, keys, &vocabulary)?);
        let scaled = b.mul(below, coldness)?;
        let (noisy, is_kept) = (b.sub(scaled, noise)?, b.compare(Le, least, logits)?);
        // A NaN reaches the peak, and so leaves no token. The peak is then what tells of it.
        let scores = or_else(b, is_kept, noisy, f32::NEG_INFINITY)?;
        (b.argmax(scores)?, b.reshape(peak, [Size::Wanted.dim()])?)
    };
    let tokens = finite_or_none(b, best, peak)?;
    b.output("tokens", tokens);
    Ok(())
}
