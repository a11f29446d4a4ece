//! The entries for many sequences. They leave each sequence's logits in a state slot, where those of `sampler.rs` find
//! them, so the logits never leave the device.

use flowg_frontends::contract::{Contract, Inputs, Size};
use flowg_ir::{Builder, Combiner, DType, Dim, Module, Result, StateId, Symbol, Type};

use super::{PENALTIES, Source, id_inputs, ids};

/// The state slots that hold something for each position of each sequence.
pub(crate) fn kv_caches(module: &Module) -> Vec<StateId> {
    let leading = [Size::Sequences, Size::Context].map(Size::dim);
    module.state_ids().filter(|&id| module.state(id).ty().shape().starts_with(&leading)).collect()
}

/// Adds the state slot of the logits, and the symbol that the entries need.
pub(super) fn declare(module: &mut Module, contract: Contract) -> Result<StateId> {
    module.add_symbol(Symbol::new(PENALTIES, 1, None)?)?;
    Ok(module.add_state("logits", Type::new(DType::F32, [Size::Sequences.dim(), contract.vocabulary.into()])))
}

/// Decodes one token for each of `batch` sequences or, without that, prefills any number of tokens.
pub(super) fn advance(b: &mut Builder, source: &Source, logits: StateId, batch: Option<usize>) -> Result<()> {
    let count = batch.map_or(Size::Tokens.dim(), Dim::from);
    let [tokens, positions, sequences] = id_inputs(b, ["tokens", "positions", "sequences"], &count);
    let wanted = if batch.is_some() { b.iota(ids(&count), 0)? } else { b.input("wanted", ids(Size::Wanted.dim())) };
    let rows = b.gather(sequences, &[wanted])?;
    let new = source.call(b, Inputs::new(tokens, positions, sequences, wanted))?.logits;
    b.scatter_state(Combiner::Replace, logits, new, &[rows]).map(drop)
}

pub(super) fn share(b: &mut Builder) -> Result<()> {
    let [from, to, positions] = id_inputs(b, ["from", "to", "positions"], &Size::Tokens.dim());
    for slot in kv_caches(b.module()) {
        let cache = b.state(slot)?;
        let entries = b.gather(cache, &[from, positions])?;
        b.scatter_state(Combiner::Replace, slot, entries, &[to, positions])?;
    }
    Ok(())
}
