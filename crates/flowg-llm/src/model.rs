//! A model known to be a language model, and what all jobs on it share.

use flowg_frontends::contract::{Contract, ContractError, Memory, Size};
use flowg_ir::{Bindings, DType, FunctionGraph, Module, Tensor};
use flowg_runtime::{Model, Session, Workload};

use crate::cache::{CacheType, Caches, Storage};
use crate::entries::{self, Entry, Kept};
use crate::{Error, Json, Result};

/// The most tokens in one run. It bounds working memory, and how long one submit holds a GPU.
pub(crate) const CHUNK: usize = 512;
/// Contexts that nobody asked for by size are a multiple of this.
const CONTEXT_STEP: usize = 256;
/// Positions are 32-bit integers.
const LONGEST_CONTEXT: usize = i32::MAX as usize;

/// A model that predicts tokens. See the [crate's example](crate).
#[derive(Clone)]
pub struct LanguageModel {
    model: Model,
    contract: Contract,
    chosen_context: Option<usize>,
    cache_type: CacheType,
    pub(crate) speculation: usize,
    pub(crate) template_variables: crate::chat::Variables,
}

/// A model's `forward` with its KV caches as a job stores them, in the module that declares its state.
pub(crate) struct Graph {
    pub(crate) module: Module,
    pub(crate) forward: FunctionGraph,
    pub(crate) kept: Kept,
    /// The rows of logits that belong to no sequence.
    pub(crate) spare_rows: usize,
}

impl LanguageModel {
    /// Whether `model` says that it is one.
    pub fn recognizes(model: &Model) -> bool {
        Contract::is_claimed(model.metadata())
    }

    /// Checks that `model` keeps the [`Contract`] of a language model.
    pub fn new(model: Model) -> Result<Self> {
        // The graphs that are built around it have the rights of a model made in memory.
        model.check_rights()?;
        let refuse = |cause| Error::Model(format!("{}: not a language model: {cause}", model.name()));
        if !Self::recognizes(&model) && crate::Encoder::recognizes(&model) {
            return Err(Error::Model(format!("{}: not a language model: it is an encoder", model.name())));
        }
        let contract = Contract::read(model.metadata()).map_err(refuse)?;
        match model.module() {
            Some(module) => contract.check(module),
            None => check_compiled(&model, contract),
        }
        .map_err(refuse)?;
        Ok(Self {
            model,
            contract,
            chosen_context: None,
            cache_type: CacheType::F16,
            speculation: 0,
            template_variables: Default::default(),
        })
    }

    /// Sets the length of the context. Otherwise each job takes what it needs, up to what the model was trained for.
    #[must_use]
    pub fn with_context(mut self, tokens: usize) -> Self {
        self.chosen_context = Some(tokens.min(LONGEST_CONTEXT));
        self
    }

    /// Sets what the KV cache holds.
    #[must_use]
    pub fn with_cache_type(mut self, cache_type: CacheType) -> Self {
        self.cache_type = cache_type;
        self
    }

    /// Lets an [`Engine`](crate::Engine) guess up to so many tokens ahead, and at most 15, so that a step may give a sequence
    /// several. They are the tokens that it would have got anyway. A recurrent or compiled model never guesses.
    #[must_use]
    pub fn with_speculation(mut self, tokens: usize) -> Self {
        self.speculation = tokens;
        self
    }

    /// Sets a variable for the chat template, such as `enable_thinking`.
    #[must_use]
    pub fn with_template_flag(self, name: impl Into<String>, value: bool) -> Self {
        self.with_template_variable(name, value.into())
    }

    /// The same for a variable of any type, such as `tools`. The spelling of a control token in it stays text.
    #[must_use]
    pub fn with_template_variable(mut self, name: impl Into<String>, value: Json) -> Self {
        self.template_variables.insert(name.into(), value);
        self
    }

    /// The model itself.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// What it takes and gives.
    pub fn contract(&self) -> Contract {
        self.contract
    }

    /// How many tokens there are to choose from.
    pub fn vocabulary(&self) -> usize {
        self.contract.vocabulary
    }

    /// The graph with the entries that score, decode greedily and give logits to a host that samples, to be compiled ahead
    /// of time; `None` if it is already compiled.
    pub fn entries(&self) -> Result<Option<Module>> {
        self.described(&Entry::FOR_HOSTS)
    }

    /// The same with the entries that sample on the device too, which every job can then run on.
    #[doc(hidden)]
    pub fn entries_with_sampling(&self) -> Result<Option<Module>> {
        self.described(&Entry::FOR_HOSTS.into_iter().chain(Entry::for_one_slot()).collect::<Vec<_>>())
    }

    pub(crate) fn is_recurrent(&self) -> bool {
        self.contract.memory == Memory::Recurrent
    }

    fn described(&self, entries: &[Entry]) -> Result<Option<Module>> {
        // Nothing bounds the context or the runs of whoever runs it later, so each position has its slot.
        let graph = self.graph(Storage { context: 0, longest_run: 0, is_paged: false, cache_type: self.cache_type })?;
        let mut module = graph.map(|graph| self.derive(&graph, entries)).transpose()?;
        // A model whose tokenizer is missing or unknown still takes token ids.
        if let (Some(module), Ok(tokenizer)) = (&mut module, self.tokenizer()) {
            tokenizer.describe(module.metadata_mut());
            crate::frame::describe(&tokenizer, module.metadata_mut());
        }
        Ok(module)
    }

    /// Whether its KV caches, if it has any, can be paged.
    pub(crate) fn has_plain_caches(&self) -> bool {
        let module = self.model.module();
        module.and_then(|module| Caches::of(module, module.function(Contract::FORWARD)?)).is_some()
    }

    /// Its `forward` for a job, unless it is compiled.
    pub(crate) fn graph_for(&self, context: usize, is_paged: bool) -> Result<Option<Graph>> {
        let longest_run = crate::images::longest_run(self.contract);
        self.graph(Storage { context, longest_run, is_paged, cache_type: self.cache_type })
    }

    fn graph(&self, storage: Storage) -> Result<Option<Graph>> {
        let source = self.model.module().and_then(|module| Some((module, module.function(Contract::FORWARD)?)));
        let caches = source.and_then(|(module, forward)| Caches::of(module, forward));
        if caches.is_none() && self.cache_type != CacheType::F16 {
            return Err(self.refusal("the type of its KV cache is settled; load the file that it was made from"));
        }
        let Some((module, forward)) = source else { return Ok(None) };
        let mut module = module.clone();
        let (forward, table, ring) = match caches {
            Some(caches) => {
                let new = caches.rewrite(&mut module, forward, storage).map_err(|cause| self.refusal(cause))?;
                (new.forward, new.table, new.ring)
            }
            None => (forward.clone(), None, None),
        };
        Ok(Some(Graph { kept: Kept::of(&module, &forward, table, ring), module, forward, spare_rows: 0 }))
    }

    fn derive(&self, graph: &Graph, entries: &[Entry]) -> Result<Module> {
        entries::derive(graph, self.contract, entries).map_err(|cause| self.refusal(cause))
    }

    pub(crate) fn refusal(&self, cause: impl std::fmt::Display) -> Error {
        Error::Model(format!("{}: {cause}", self.model.name()))
    }

    /// The least and the greatest value that the model allows a symbol.
    pub(crate) fn bounds(&self, size: Size) -> (usize, usize) {
        let symbol = self.model.symbols().iter().find(|symbol| symbol.name() == size.name());
        let (min, max) = symbol.map_or((1, None), |symbol| (symbol.min().max(1), symbol.max()));
        (min as usize, max.map_or(usize::MAX, |max| max.max(min) as usize))
    }

    /// The context for a job that could use `wanted` positions.
    pub(crate) fn context(&self, wanted: usize) -> usize {
        let (min, max) = self.bounds(Size::Context);
        let needed = || {
            wanted
                .min(LONGEST_CONTEXT)
                .next_multiple_of(CONTEXT_STEP)
                .min(self.contract.trained_context)
                .min(LONGEST_CONTEXT)
                .clamp(min, max)
        };
        self.chosen_context.unwrap_or_else(needed)
    }

    /// Refuses a prompt that is empty, has tokens that the model lacks, or is longer than `context`.
    pub fn check(&self, tokens: &[u32], context: usize) -> Result<()> {
        self.check_ids(tokens, 0)?;
        Self::check_count(tokens.len(), context)
    }

    /// The first of `tokens` is at position `start`.
    pub(crate) fn check_ids(&self, tokens: &[u32], start: usize) -> Result<()> {
        let last = self.vocabulary() - 1;
        match tokens.iter().zip(start..).find(|&(&token, _)| token as usize > last) {
            Some((token, position)) => Err(Error::Input(format!(
                "token id {token} at position {position} is out of range: ids run from 0 to {last}"
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn check_count(tokens: usize, context: usize) -> Result<()> {
        match tokens {
            0 => Err(Error::Input("the prompt has no tokens".into())),
            _ if tokens > context => Err(Error::TooLong { tokens, context, is_exact: true }),
            _ => Ok(()),
        }
    }

    /// A workload of these entries, none of which is announced yet.
    pub(crate) fn workload_of(&self, graph: Option<&Graph>, entries: &[Entry], context: usize) -> Result<Workload> {
        let (_, longest) = self.bounds(Size::Context);
        if context > longest {
            return Err(
                self.refusal(format!("it has positions for {longest} tokens, fewer than a context of {context}"))
            );
        }
        let module = graph.map(|graph| self.derive(graph, entries)).transpose()?;
        let model = module.map_or_else(|| self.model.clone(), |module| Model::from_module(self.model.name(), module));
        let workload = Workload::new(model).fix(Size::Sequences.name(), self.bounds(Size::Sequences).0 as i64);
        Ok(workload.fix(Size::Context.name(), context as i64))
    }

    /// A workload of entries, each with the most tokens that it will be fed.
    pub(crate) fn workload(&self, context: usize, runs: &[(Entry, usize)]) -> Result<Workload> {
        let entries: Vec<_> = runs.iter().map(|&(entry, _)| entry).collect();
        let workload = self.workload_of(self.graph_for(context, false)?.as_ref(), &entries, context)?;
        Ok(runs.iter().fold(workload, |workload, &(entry, tokens)| {
            workload.expect(entry.name(), Bindings::from_iter([(Size::Tokens.name(), tokens.min(CHUNK) as i64)]))
        }))
    }
}

/// A compiled model has entries in place of `forward`.
fn check_compiled(model: &Model, contract: Contract) -> Result<(), ContractError> {
    let (name, vocabulary) = (Entry::Logits.name(), contract.vocabulary);
    let gives_logits = |outputs: &[(String, flowg_ir::Type)]| matches!(outputs, [(_, ty)] if ty.dtype() == DType::F32 && ty.shape().get(1..) == Some(&[vocabulary.into()]));
    if model.signatures().iter().any(|signature| signature.name == name && gives_logits(&signature.outputs)) {
        return Ok(());
    }
    Err(ContractError::Function(format!("{name:?} that gives rows of {vocabulary} logits")))
}

pub(crate) fn ints(shape: &[usize], values: &[i32]) -> Result<Tensor> {
    Ok(Tensor::from_i32(shape, values).map_err(flowg_runtime::Error::from)?)
}

pub(crate) fn floats(shape: &[usize], values: &[f32]) -> Result<Tensor> {
    Ok(Tensor::from_f32(shape, values).map_err(flowg_runtime::Error::from)?)
}

/// Queues `entry` on `tokens`, the first of which is at position `start`, in runs of at most [`CHUNK`].
pub(crate) fn feed(session: &mut dyn Session, entry: Entry, tokens: &[u32], start: usize) -> Result<()> {
    let tensor = |values: Vec<i32>| ints(&[values.len()], &values);
    for (chunk, start) in tokens.chunks(CHUNK).zip((start..).step_by(CHUNK)) {
        let (start, end) = (start as i32, (start + chunk.len()) as i32);
        let mut inputs =
            vec![tensor(chunk.iter().map(|&token| token as i32).collect())?, tensor((start..end).collect())?];
        if matches!(entry, Entry::LastLogits | Entry::Prompt) {
            inputs.push(tensor(vec![chunk.len() as i32 - 1])?);
        }
        if entry == Entry::Prompt {
            inputs.push(tensor(vec![end])?);
        }
        session.submit(entry.name(), &inputs)?;
    }
    Ok(())
}

/// The one output of an entry, from what a session gave.
pub(crate) fn only(outputs: Option<Vec<Tensor>>) -> Result<Tensor> {
    outputs
        .and_then(|mut outputs| outputs.pop())
        .ok_or_else(|| Error::Model("an entry of the model gave no output".into()))
}

/// `rows`, unless one of its numbers is not finite.
pub(crate) fn finite(rows: Tensor) -> Result<Tensor> {
    let is_finite = rows.bytes().as_chunks().0.iter().all(|&number| f32::from_le_bytes(number).is_finite());
    if is_finite { Ok(rows) } else { Err(Error::NotFinite) }
}

/// The token that `prompt` or `greedy` chose.
pub(crate) fn chosen(outputs: Option<Vec<Tensor>>) -> Result<u32> {
    only(outputs)?.to_i32().first().and_then(|&token| u32::try_from(token).ok()).ok_or(Error::NotFinite)
}
