//! The entries for many sequences. They leave each sequence's logits in a state slot, where those of `sampler.rs` find
//! them, so the logits never leave the device.

use flowg_frontends::contract::{Inputs, Size};
use flowg_ir::{Builder, Combiner, DType, Dim, FunctionGraph, Module, Op, Result, StateId, Symbol, Type};

use super::{Source, WRITES, further_inputs, id_inputs, ids};
use crate::cache::PAGES;

/// The state slots in which a `forward` keeps what it knows of sequences.
#[derive(Clone, Default)]
pub(crate) struct Kept {
    /// Those whose first axis is the pages, and the table of those.
    pub(crate) paged: Vec<StateId>,
    pub(crate) table: Option<StateId>,
    /// Those whose first axis has some rows for each sequence.
    pub(crate) own: Vec<StateId>,
    /// Whether any other has a size that depends on the number of sequences.
    pub(crate) has_others: bool,
    /// The length of the shortest ring.
    pub(crate) ring: Option<usize>,
}

impl Kept {
    pub(crate) fn of(module: &Module, forward: &FunctionGraph, table: Option<StateId>, ring: Option<usize>) -> Self {
        let (mut kept, sequences) = (Self { table, ring, ..Self::default() }, Size::Sequences.dim());
        let slots =
            forward.nodes().iter().filter_map(|node| if let Op::State(slot) = node.op() { Some(*slot) } else { None });
        for slot in slots.filter(|&slot| Some(slot) != table) {
            let Some((first, rest)) = module.state(slot).ty().shape().split_first() else { continue };
            let depends = |dim: &Dim| dim.symbols().contains(Size::Sequences.name());
            let rows = first.substitute(|name| (name == Size::Sequences.name()).then(|| 1.into()));
            if *first == Dim::symbol(PAGES) {
                kept.paged.push(slot);
            } else if rows.as_const().is_some() && *first == &sequences * &rows && !rest.iter().any(depends) {
                kept.own.push(slot);
            } else {
                kept.has_others |= depends(first) || rest.iter().any(depends);
            }
        }
        kept
    }
}

/// Adds the state slot of the logits, with a row for each sequence and then the spare ones, and the symbol that the entries need.
pub(super) fn declare(module: &mut Module, source: &Source) -> Result<StateId> {
    module.add_symbol(Symbol::new(WRITES, 1, None)?)?;
    let rows = &Size::Sequences.dim() + &Dim::from(source.spare_rows);
    Ok(module.add_state("logits", Type::new(DType::F32, [rows, source.contract.vocabulary.into()])))
}

/// Decodes one token for each of `batch` sequences or, without that, prefills any number of tokens.
pub(super) fn advance(b: &mut Builder, source: &Source, logits: StateId, batch: Option<usize>) -> Result<()> {
    let count = batch.map_or(Size::Tokens.dim(), Dim::from);
    let [tokens, positions, sequences] = id_inputs(b, ["tokens", "positions", "sequences"], &count);
    let wanted = if batch.is_some() { b.iota(ids(&count), 0)? } else { b.input("wanted", ids(Size::Wanted.dim())) };
    let mut inputs = Inputs::new(tokens, positions, sequences, wanted);
    match batch {
        _ if !source.contract.takes_images => {}
        Some(_) => inputs.coordinates = Some(b.input("coordinates", Type::new(DType::I32, [count, 3.into()]))),
        None => further_inputs(b, source.contract, &mut inputs),
    }
    let rows =
        if source.spare_rows > 0 { b.input("rows", b.ty(wanted).clone()) } else { b.gather(sequences, &[wanted])? };
    let new = source.call(b, inputs)?.logits;
    b.scatter_state(Combiner::Replace, logits, new, &[rows]).map(drop)
}

pub(super) fn map_pages(b: &mut Builder, table: StateId) -> Result<()> {
    let [sequences, numbers, pages] = id_inputs(b, ["sequences", "numbers", "pages"], &Dim::symbol(WRITES));
    b.scatter_state(Combiner::Replace, table, pages, &[sequences, numbers]).map(drop)
}

/// Copies one of the `parts` of each slot's first axis over another.
pub(super) fn copy(b: &mut Builder, slots: &[StateId], parts: &Dim) -> Result<()> {
    let ends = id_inputs(b, ["from", "to"], &1.into());
    for &slot in slots {
        let name = b.module().state(slot).name().to_owned();
        b.set_origin(name);
        let count =
            b.module().state(slot).ty().shape()[0].substitute(|name| parts.symbols().contains(name).then(|| 1.into()));
        let rows = b.traced(&ends, |ends| {
            Vec::from_iter(ends.iter().map(|&end| end * count.clone() + end.tracer().count(&count, 0, 1)))
        })?;
        let state = b.state(slot)?;
        let copied = b.gather(state, &[rows[0]])?;
        b.scatter_state(Combiner::Replace, slot, copied, &[rows[1]])?;
    }
    Ok(())
}
