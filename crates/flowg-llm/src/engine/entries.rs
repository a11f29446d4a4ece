//! The functions that an [`Engine`](super::Engine) runs. Those that read tokens leave each sequence's logits in a state
//! slot, where those of `sampler.rs` find them, so the logits never leave the device.

use flowg_ir::{Builder, Combiner, DType, Dim, FunctionGraph, Module, Result, StateId, Symbol, Type, Value};

use super::sampler::{self, Sampler};
use crate::entries::{CONTEXT, SEQUENCES, TOKENS, ids};

/// `(tokens[T], positions[T], sequences[T], wanted[O])`
pub(crate) const READ: &str = "read";
/// `(tokens[N], positions[N], sequences[N])`, for each `N` that the name ends in. A sequence of -1 fills a place.
pub(super) const DECODE: [(&str, usize); 6] =
    [("decode_1", 1), ("decode_2", 2), ("decode_4", 4), ("decode_8", 8), ("decode_16", 16), ("decode_32", 32)];
/// `(from[T], to[T], positions[T])`: copies entries of the cache from one sequence to another.
pub(super) const SHARE: &str = "share";
/// `(sequences[W], tokens[W], factors[W], offsets[W])`
pub(super) const PENALIZE: &str = "penalize";
pub(super) const ROWS: &str = "O";
pub(super) const PENALTIES: &str = "W";

/// The entries that serve one sequence at a time.
pub(crate) fn for_one() -> impl Iterator<Item = &'static str> {
    [READ, DECODE[0].0, PENALIZE].into_iter().chain(Sampler::ALL.map(Sampler::name))
}

/// The state slots that hold something for each position of each sequence.
pub(super) fn caches(module: &Module) -> Vec<StateId> {
    let leading = [SEQUENCES, CONTEXT].map(Dim::symbol);
    module.state_ids().filter(|&id| module.state(id).ty().shape().starts_with(&leading)).collect()
}

/// Adds the state slot of the logits, and the symbol that the entries need.
pub(crate) fn declare(module: &mut Module, forward: &FunctionGraph) -> Result<StateId> {
    let vocabulary = forward.ty(forward.outputs()[0].1).shape()[1].clone();
    module.add_symbol(Symbol::new(PENALTIES, 1, None)?)?;
    Ok(module.add_state("logits", Type::new(DType::F32, [Dim::symbol(SEQUENCES), vocabulary])))
}

fn inputs<const N: usize>(b: &mut Builder, names: [&str; N], count: &Dim) -> [Value; N] {
    names.map(|name| b.input(name, ids(count)))
}

pub(crate) fn build(b: &mut Builder, name: &str, forward: &FunctionGraph, logits: StateId) -> Result<()> {
    if let Some(sampler) = Sampler::ALL.into_iter().find(|sampler| sampler.name() == name) {
        return sampler::choose(b, sampler, logits);
    } else if name == PENALIZE {
        return sampler::penalize(b, logits);
    } else if name == SHARE {
        let [from, to, positions] = inputs(b, ["from", "to", "positions"], &Dim::symbol(TOKENS));
        return caches(b.module()).into_iter().try_for_each(|slot| {
            let cache = b.state(slot)?;
            let entries = b.gather(cache, &[from, positions])?;
            b.scatter_state(Combiner::Replace, slot, entries, &[to, positions]).map(drop)
        });
    }
    let count = DECODE.iter().find(|(known, _)| *known == name).map_or(Dim::symbol(TOKENS), |&(_, count)| count.into());
    let [tokens, positions, sequences] = inputs(b, ["tokens", "positions", "sequences"], &count);
    let wanted = if name == READ { b.input("wanted", ids(Dim::symbol(ROWS))) } else { b.iota(ids(&count), 0)? };
    let rows = b.gather(sequences, &[wanted])?;
    let new = b.inline(forward, &[tokens, positions, sequences, wanted])?[0];
    b.scatter_state(Combiner::Replace, logits, new, &[rows]).map(drop)
}
