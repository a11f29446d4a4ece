//! A model known to be a language model, and what all jobs on it share.

use flowg_ir::{Bindings, DType, Module, Tensor};
use flowg_runtime::{Model, Session, Workload};

use crate::entries::{self, CONTEXT, FORWARD, LOGITS, PROMPT, SEQUENCES, STEP, TOKENS};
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
    vocabulary: usize,
    trained_context: usize,
    chosen_context: Option<usize>,
    pub(crate) template_variables: crate::chat::Variables,
}

impl LanguageModel {
    /// Whether `model` says that it is one.
    pub fn recognizes(model: &Model) -> bool {
        model.metadata().get("llm.vocabulary").is_some()
    }

    /// Checks that `model` has the functions and metadata of a language model.
    pub fn new(model: Model) -> Result<Self> {
        // The graphs that are built around it have the rights of a model made in memory.
        model.check_rights()?;
        let refuse = |cause: String| Error::Model(format!("{}: not a language model: {cause}", model.name()));
        let size = |key: &str| {
            let size = model.metadata().int(key).and_then(|size| usize::try_from(size).ok()).filter(|&size| size > 0);
            size.ok_or_else(|| refuse(format!("its metadata has no positive {key}")))
        };
        let (vocabulary, trained_context) = (size("llm.vocabulary")?, size("llm.context_length")?.min(LONGEST_CONTEXT));
        let name = if model.module().is_some() { FORWARD } else { LOGITS };
        let fits = model.signatures().iter().any(|signature| match &signature.outputs[..] {
            [(_, ty)] => {
                signature.name == name && ty.dtype() == DType::F32 && ty.shape().get(1..) == Some(&[vocabulary.into()])
            }
            _ => false,
        });
        if !fits {
            return Err(refuse(format!("it has no function {name:?} that gives rows of {vocabulary} logits")));
        }
        Ok(Self { model, vocabulary, trained_context, chosen_context: None, template_variables: Default::default() })
    }

    /// Sets the length of the context. Otherwise each job takes what it needs, up to what the model was trained for.
    #[must_use]
    pub fn with_context(mut self, tokens: usize) -> Self {
        self.chosen_context = Some(tokens.min(LONGEST_CONTEXT));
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

    /// How many tokens there are to choose from.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The graph with the entries that score, decode greedily and give logits to a host that samples, to be compiled ahead
    /// of time; `None` if it is already compiled.
    pub fn entries(&self) -> Result<Option<Module>> {
        self.described(&entries::ALL)
    }

    /// The same with the entries that sample on the device too, which every job can then run on.
    #[doc(hidden)]
    pub fn entries_with_sampling(&self) -> Result<Option<Module>> {
        self.described(&entries::ALL.into_iter().chain(crate::engine::entries::for_one()).collect::<Vec<_>>())
    }

    pub(crate) fn is_recurrent(&self) -> bool {
        self.model.metadata().bool("llm.recurrent") == Some(true)
    }

    fn described(&self, names: &[&str]) -> Result<Option<Module>> {
        let mut module = self.derive(names)?;
        // A model whose tokenizer is missing or unknown still takes token ids.
        if let (Some(module), Ok(tokenizer)) = (&mut module, self.tokenizer()) {
            tokenizer.describe(module.metadata_mut());
            crate::frame::describe(&tokenizer, module.metadata_mut());
        }
        Ok(module)
    }

    fn derive(&self, names: &[&str]) -> Result<Option<Module>> {
        let graph = self.model.module().and_then(|module| Some((module, module.function(FORWARD)?)));
        let derived = graph.map(|(module, forward)| entries::derive(module, forward, names)).transpose();
        derived.map_err(|cause| self.refusal(cause))
    }

    pub(crate) fn refusal(&self, cause: impl std::fmt::Display) -> Error {
        Error::Model(format!("{}: {cause}", self.model.name()))
    }

    /// The least and the greatest value that the model allows a symbol.
    pub(crate) fn bounds(&self, name: &str) -> (usize, usize) {
        let symbol = self.model.symbols().iter().find(|symbol| symbol.name() == name);
        let (min, max) = symbol.map_or((1, None), |symbol| (symbol.min().max(1), symbol.max()));
        (min as usize, max.map_or(usize::MAX, |max| max.max(min) as usize))
    }

    /// The context for a job that could use `wanted` positions.
    pub(crate) fn context(&self, wanted: usize) -> usize {
        let (min, max) = self.bounds(CONTEXT);
        let needed =
            || wanted.min(LONGEST_CONTEXT).next_multiple_of(CONTEXT_STEP).min(self.trained_context).clamp(min, max);
        self.chosen_context.unwrap_or_else(needed)
    }

    /// Refuses a prompt that is empty, has tokens that the model lacks, or is longer than `context`.
    pub fn check(&self, tokens: &[u32], context: usize) -> Result<()> {
        if tokens.is_empty() {
            return Err(Error::Input("the prompt has no tokens".into()));
        }
        if let Some((index, token)) = tokens.iter().enumerate().find(|&(_, &token)| token as usize >= self.vocabulary) {
            let last = self.vocabulary - 1;
            return Err(Error::Input(format!(
                "token id {token} at position {index} is out of range: ids run from 0 to {last}"
            )));
        }
        if tokens.len() > context {
            return Err(too_long(&tokens.len().to_string(), context));
        }
        Ok(())
    }

    /// A workload of these entries, none of which is announced yet.
    pub(crate) fn workload_of(&self, names: &[&str], sequences: usize, context: usize) -> Result<Workload> {
        let (_, longest) = self.bounds(CONTEXT);
        if context > longest {
            return Err(
                self.refusal(format!("it has positions for {longest} tokens, fewer than a context of {context}"))
            );
        }
        let model = self
            .derive(names)?
            .map_or_else(|| self.model.clone(), |module| Model::from_module(self.model.name(), module));
        Ok(Workload::new(model)
            .fix(SEQUENCES, sequences.max(self.bounds(SEQUENCES).0) as i64)
            .fix(CONTEXT, context as i64))
    }

    /// A workload of entries, each with the most tokens that it will be fed.
    pub(crate) fn workload(&self, context: usize, runs: &[(&str, usize)]) -> Result<Workload> {
        let names: Vec<_> = runs.iter().map(|&(name, _)| name).collect();
        let workload = self.workload_of(&names, 1, context)?;
        Ok(runs.iter().fold(workload, |workload, &(name, tokens)| {
            workload.expect(name, Bindings::from_iter([(TOKENS, tokens.min(CHUNK) as i64)]))
        }))
    }
}

pub(crate) fn too_long(tokens: &str, context: usize) -> Error {
    Error::Input(format!(
        "the prompt has {tokens} tokens, more than the context of {context}; shorten it, or raise --ctx"
    ))
}

/// Queues `entry` on `tokens`, the first of which is at position `start`, in runs of at most [`CHUNK`].
pub(crate) fn feed(session: &mut dyn Session, entry: &str, tokens: &[u32], start: usize) -> Result<()> {
    let tensor = |values: Vec<i32>| Tensor::from_i32([values.len()], &values).map_err(flowg_runtime::Error::from);
    for (chunk, start) in tokens.chunks(CHUNK).zip((start..).step_by(CHUNK)) {
        let (start, end) = (start as i32, (start + chunk.len()) as i32);
        let mut inputs =
            vec![tensor(chunk.iter().map(|&token| token as i32).collect())?, tensor((start..end).collect())?];
        if ![LOGITS, STEP].contains(&entry) {
            inputs.push(tensor(vec![chunk.len() as i32 - 1])?);
        }
        if entry == PROMPT {
            inputs.push(tensor(vec![end])?);
        }
        session.submit(entry, &inputs)?;
    }
    Ok(())
}

/// The one output of an entry, from what a session gave.
pub(crate) fn only(outputs: Option<Vec<Tensor>>) -> Result<Tensor> {
    outputs
        .and_then(|mut outputs| outputs.pop())
        .ok_or_else(|| Error::Model("an entry of the model gave no output".into()))
}

/// The token that `prompt` or `greedy` chose.
pub(crate) fn chosen(outputs: Option<Vec<Tensor>>) -> Result<u32> {
    only(outputs)?.to_i32().first().and_then(|&token| u32::try_from(token).ok()).ok_or(Error::NotFinite)
}
