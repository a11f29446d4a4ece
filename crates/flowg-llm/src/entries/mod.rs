//! The functions that get compiled, each derived from the model's one `forward`.
//!
//! They differ in what is constant. One token makes every matmul a matrix-vector product, and one wanted row does so for
//! the output matrix. Compiled folders hold them under their [names](Entry::name), so none of those may change.

mod adjust;
mod batched;
pub(crate) mod sampler;
mod single;

use flowg_frontends::contract::{Contract, Inputs, Outputs, Size};
use flowg_ir::{Builder, CompareOp, DType, Dim, FunctionGraph, Module, Result, StateId, Type, UnaryOp, Value};

use crate::model::Graph;
pub(crate) use batched::Kept;
use sampler::Sampler;

/// The symbol for the number of penalties, or of writes to the page table, in a run.
pub(crate) const WRITES: &str = "W";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Entry {
    /// `(tokens[T], positions[T]) -> logits[T, V]`
    Logits,
    /// `(tokens[1], positions[1]) -> logits[1, V]`
    Step,
    /// `(tokens[T], positions[T], last[1]) -> logits[1, V]`
    LastLogits,
    /// `(tokens[T], positions[T], last[1], next[1]) -> token[1]`, which it leaves for `Greedy` at position `next`.
    Prompt,
    /// `() -> token[1]`, which it leaves for itself.
    Greedy,
    /// `(tokens[T], positions[T], ...) -> rows[T, _]`, with the further inputs of the model's contract.
    Pass(Rows),
    /// `(tokens[T], positions[T], sequences[T], wanted[O])`, and those further inputs if it takes images. Where there are
    /// spare rows of logits, this and `Decode` end with the row for each wanted token. Otherwise it is the sequence's.
    Prefill,
    /// `(tokens[N], positions[N], sequences[N])`, and coordinates if it takes images. A sequence of -1 fills a place.
    Decode(usize),
    /// `(sequences[W], numbers[W], pages[W])`: writes the page table.
    MapPages,
    /// `(from[1], to[1])`: copies a page.
    CopyPage,
    /// `(from[1], to[1])`: copies all that a sequence keeps outside pages.
    CopyState,
    /// `(sequences[W], tokens[W], factors[W], offsets[W])`
    Penalize,
    /// `(rows[O], masks[O, V / 32])`
    Mask,
    /// `(from[1], to[1])`: copies a row of logits.
    CopyLogits,
    Sample(Sampler),
    /// `(rows[O], tokens[O]) -> (chosen[O], tokens[O, 20], logprobs[O, 20])`
    Score,
}

/// What a [`ForwardPass`](crate::ForwardPass) gives for each position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rows {
    /// The logits of the next token.
    Logits,
    /// The hidden state after the last norm.
    Hidden,
}

impl Entry {
    /// Those for a host that samples by itself.
    pub(crate) const FOR_HOSTS: [Self; 5] = [Self::Logits, Self::Step, Self::LastLogits, Self::Prompt, Self::Greedy];
    /// The sizes of batch that have a `Decode`.
    pub(crate) const BATCHES: [usize; 7] = [1, 2, 4, 8, 16, 32, 64];

    /// Those with which an engine serves one sequence at a time.
    pub(crate) fn for_one_slot() -> impl Iterator<Item = Self> {
        [Self::Prefill, Self::Decode(1), Self::Penalize].into_iter().chain(Sampler::ALL.map(Self::Sample))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Logits => "logits",
            Self::Step => "step",
            Self::LastLogits => "last_logits",
            Self::Prompt => "prompt",
            Self::Greedy => "greedy",
            Self::Pass(Rows::Logits) => "pass_logits",
            Self::Pass(Rows::Hidden) => "pass_hidden",
            Self::Prefill => "read",
            Self::Decode(batch) => {
                ["decode_1", "decode_2", "decode_4", "decode_8", "decode_16", "decode_32", "decode_64"]
                    [batch.ilog2() as usize]
            }
            Self::MapPages => "map_pages",
            Self::CopyPage => "copy_page",
            Self::CopyState => "copy_state",
            Self::Penalize => "penalize",
            Self::Mask => "mask",
            Self::CopyLogits => "copy_logits",
            Self::Sample(sampler) => sampler.name(),
            Self::Score => "score",
        }
    }
}

/// A model's `forward`, and the state through which its entries pass things on, so that the host need not.
struct Source<'a> {
    contract: Contract,
    forward: &'a FunctionGraph,
    next_token: StateId,
    next_position: StateId,
    spare_rows: usize,
}

impl Source<'_> {
    fn call(&self, b: &mut Builder, inputs: Inputs) -> Result<Outputs> {
        self.contract.call(b, self.forward, inputs)
    }
}

/// The module of `graph` with `entries` in place of its functions.
pub(crate) fn derive(graph: &Graph, contract: Contract, entries: &[Entry]) -> Result<Module> {
    let (mut module, &Graph { ref forward, ref kept, spare_rows, .. }) = (graph.module.clone(), graph);
    module.retain_functions(|_| false);
    let [next_token, next_position] = ["next_token", "next_position"].map(|name| module.add_state(name, ids(1)));
    let source = Source { contract, forward, next_token, next_position, spare_rows };
    let logits = entries.contains(&Entry::Prefill).then(|| batched::declare(&mut module, &source)).transpose()?;
    let logits = || logits.expect("an engine always prefills");
    for &entry in entries {
        let mut b = Builder::new(&mut module, entry.name());
        match entry {
            Entry::Logits | Entry::Step | Entry::LastLogits => single::logits(&mut b, &source, entry),
            Entry::Prompt => single::prompt(&mut b, &source),
            Entry::Greedy => single::greedy(&mut b, &source),
            Entry::Pass(rows) => single::pass(&mut b, &source, rows),
            Entry::Prefill => batched::advance(&mut b, &source, logits(), None),
            Entry::Decode(batch) => batched::advance(&mut b, &source, logits(), Some(batch)),
            Entry::MapPages => batched::map_pages(&mut b, kept.table.expect("only an engine with pages maps them")),
            Entry::CopyPage => batched::copy(&mut b, &kept.paged, &Dim::symbol(crate::cache::PAGES)),
            Entry::CopyState => batched::copy(&mut b, &kept.own, &Size::Sequences.dim()),
            Entry::Penalize => adjust::penalize(&mut b, logits()),
            Entry::Mask => adjust::mask(&mut b, logits(), contract.vocabulary),
            Entry::CopyLogits => adjust::copy(&mut b, logits()),
            Entry::Score => adjust::score(&mut b, logits(), contract.vocabulary),
            Entry::Sample(sampler) => sampler::choose(&mut b, sampler, logits()),
        }?;
        let function = b.finish()?;
        module.add_function(function)?;
    }
    Ok(module)
}

fn ids(count: impl Into<Dim>) -> Type {
    Type::new(DType::I32, [count])
}

fn id_inputs<const N: usize>(b: &mut Builder, names: [&str; N], count: &Dim) -> [Value; N] {
    names.map(|name| b.input(name, ids(count)))
}

/// Adds the inputs that a contract has after the token ids.
fn further_inputs(b: &mut Builder, contract: Contract, inputs: &mut Inputs) {
    let rows = |dtype, width: usize| Type::new(dtype, [Size::Tokens.dim(), width.into()]);
    inputs.embeddings = contract.embedding_width.map(|width| b.input("embeddings", rows(DType::F32, width)));
    if contract.takes_images {
        inputs.coordinates = Some(b.input("coordinates", rows(DType::I32, 3)));
        inputs.horizons = Some(b.input("horizons", ids(Size::Tokens.dim())));
    }
}

/// Each token, or -1 if the logit beside it is not finite.
fn finite_or_none(b: &mut Builder, tokens: Value, logits: Value) -> Result<Value> {
    let (magnitude, limit) = (b.unary(UnaryOp::Abs, logits)?, b.literal(f32::MAX, DType::F32)?);
    let (finite, failed) = (b.compare(CompareOp::Le, magnitude, limit)?, b.literal(-1, DType::I32)?);
    b.select(finite, tokens, failed)
}
