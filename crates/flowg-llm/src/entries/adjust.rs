//! The entries that work on rows of logits before a token is chosen, and that score one afterwards.

use flowg_frontends::contract::Size;
use flowg_ir::DType::{F32, I32};
use flowg_ir::{BinaryOp, Builder, Combiner, Dim, ReduceOp, Result, StateId, Type, UnaryOp};

use super::sampler::few_largest;
use super::{WRITES, id_inputs};
use crate::Logprobs;

/// Divides each named logit by its factor if it is positive and multiplies it otherwise, then takes off its offset.
pub(super) fn penalize(b: &mut Builder, slot: StateId) -> Result<()> {
    let mut input = |name, dtype| b.input(name, Type::new(dtype, [Dim::symbol(WRITES)]));
    let (places, factors, offsets) =
        ([input("sequences", I32), input("tokens", I32)], input("factors", F32), input("offsets", F32));
    let all = b.state(slot)?;
    let logits = b.gather(all, &places)?;
    let lowered =
        b.traced(&[logits, factors, offsets], |x| vec![x[0].le(0.0).select(x[0] * x[1], x[0] / x[1]) - x[2]])?;
    b.scatter_state(Combiner::Replace, slot, lowered[0], &places).map(drop)
}

/// Makes the logit of each token whose bit is not set minus infinity.
pub(super) fn mask(b: &mut Builder, slot: StateId, vocabulary: usize) -> Result<()> {
    let (count, words) = (Size::Wanted.dim(), vocabulary.div_ceil(32));
    let [rows] = id_inputs(b, ["rows"], &count);
    let (masks, all) = (b.input("masks", Type::new(I32, [count.clone(), words.into()])), b.state(slot)?);
    let (masks, places) =
        (b.reshape(masks, [count.clone(), words.into(), 1.into()])?, b.iota(Type::new(I32, [32]), 0)?);
    let shifted = b.binary(BinaryOp::Shr, masks, places)?;
    let shifted = b.reshape(shifted, [count, (32 * words).into()])?;
    let (shifted, logits) = (b.slice(shifted, 1, 0, vocabulary)?, b.gather(all, &[rows])?);
    let kept = b.traced(&[shifted, logits], |x| vec![(x[0] & 1).ne(0).select(x[1], f64::NEG_INFINITY)])?;
    b.scatter_state(Combiner::Replace, slot, kept[0], &[rows]).map(drop)
}

pub(super) fn copy(b: &mut Builder, slot: StateId) -> Result<()> {
    let ([from, to], all) = (id_inputs(b, ["from", "to"], &1.into()), b.state(slot)?);
    let row = b.gather(all, &[from])?;
    b.scatter_state(Combiner::Replace, slot, row, &[to]).map(drop)
}

/// Gives each token's log probability under its row, and the row's likeliest tokens with theirs.
pub(super) fn score(b: &mut Builder, slot: StateId, vocabulary: usize) -> Result<()> {
    let ([rows, tokens], all) = (id_inputs(b, ["rows", "tokens"], &Size::Wanted.dim()), b.state(slot)?);
    let (logits, chosen) = (b.gather(all, &[rows])?, b.gather(all, &[rows, tokens])?);
    let [largest, likeliest] = few_largest(b, logits, vocabulary)?;
    let count = Logprobs::MOST.min(vocabulary);
    let (peak, largest) = (b.slice(largest, 1, 0, 1)?, b.slice(largest, 1, 0, count)?);
    let likeliest = b.slice(likeliest, 1, 0, count)?;
    let below = b.sub(logits, peak)?;
    let weights = b.unary(UnaryOp::Exp, below)?;
    let total = b.reduce(ReduceOp::Sum, weights, 1)?;
    let log_total = b.unary(UnaryOp::Log, total)?;
    let scores = b.traced(&[chosen, largest, peak, log_total], |x| {
        vec![x[0] - x[2].flatten() - x[3], x[1] - x[2] - x[3].unsqueeze(1)]
    })?;
    b.output("chosen", scores[0]);
    b.output("tokens", likeliest);
    b.output("logprobs", scores[1]);
    Ok(())
}
