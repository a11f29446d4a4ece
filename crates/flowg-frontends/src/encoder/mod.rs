//! Models that give one row for each text: its embedding, or the scores of a pair of texts.
//!
//! Each has the function [`Encoding::FUNCTION`], and an [`Encoding`] in its metadata. Tensors have their names in GGUF.

mod bert;
mod blocks;
pub(crate) mod decoder;
mod encoding;
mod head;
mod modern_bert;
mod nomic;

use std::collections::BTreeMap;

use flowg_ir::trace::{Expr, Result};
use flowg_ir::{Builder, Constant, DType, Dim, Metadata, Module, Precision, Symbol, Type, Value};

use crate::error::{refuse, require};
use crate::gguf::{Container, Options};
use crate::layers::{Activation, Weights};
use blocks::Blocks;
pub use encoding::Encoding;
pub(crate) use head::{Head, Pooling, Step};

pub(crate) type Tensors = BTreeMap<String, Constant>;

/// The widest head. It bounds the table of rope frequencies, which is made before any weight is checked.
const MAX_HEAD_WIDTH: usize = 1 << 12;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Family {
    /// With RoBERTa and XLM-RoBERTa.
    Bert,
    ModernBert,
    Nomic,
}

/// A mixture of experts in the second of each `period` layers.
#[derive(Clone, Copy)]
pub(crate) struct Experts {
    pub count: usize,
    pub used: usize,
    pub period: usize,
}

/// A bidirectional transformer.
pub(crate) struct Network {
    pub family: Family,
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub head_width: usize,
    pub hidden: usize,
    pub positions: usize,
    pub epsilon: f64,
    pub activation: Activation,
    /// RoBERTa's padding token, from whose id on it counts positions.
    pub padding: Option<usize>,
    /// Whether the second text of a pair has a token type of its own.
    pub has_types: bool,
    /// The bases of rope in layers that see the whole text, and in those that slide.
    pub rope_bases: [f64; 2],
    /// Whether each layer slides, and how far it then sees to either side.
    pub slides: Vec<bool>,
    pub reach: usize,
    pub experts: Option<Experts>,
}

impl Network {
    pub(crate) fn build(&self, tensors: Tensors, head: &Head, metadata: Metadata) -> Result<Module> {
        require!(
            (1..=MAX_HEAD_WIDTH).contains(&self.head_width),
            "attention heads are {} wide, expected 1 to {MAX_HEAD_WIDTH}",
            self.head_width
        );
        require!(self.family == Family::Bert || self.head_width.is_multiple_of(2), "rope needs heads of an even width");
        let is_packed = tensors.values().any(|tensor| tensor.codec().is_some());
        let precision = if is_packed { Precision::Reduced } else { Precision::Exact };
        let (vocabulary, types) = (rows(&tensors, "token_embd.weight"), rows(&tensors, "token_types.weight"));

        let (mut module, w) = (Module::new(), Weights::new(tensors));
        *module.metadata_mut() = metadata;
        let most = (self.family == Family::Bert).then_some(self.longest());
        let (mut b, inputs) = begin(&mut module, most)?;
        let rows = traced(&mut b, inputs, |[tokens, token_types, starts, lengths]| {
            let blocks = Blocks { network: self, w: &w, precision, vocabulary, types, tokens, token_types, lengths };
            let hidden = match self.family {
                Family::Bert => bert::forward(&blocks),
                Family::ModernBert => modern_bert::forward(&blocks),
                Family::Nomic => nomic::forward(&blocks),
            };
            head.apply(&w, hidden, starts, lengths)
        })?;
        let function = end(b, rows)?;
        module.add_function(function)?;
        w.finish("this encoder")?;
        Encoding { vocabulary, ..head.encoding.clone() }.write(module.metadata_mut());
        Ok(module)
    }

    /// The most tokens that it has positions for.
    pub(crate) fn longest(&self) -> usize {
        self.positions.saturating_sub(self.padding.map_or(0, |padding| padding + 1)).max(1)
    }
}

/// Packs an encoder's matrices if that is asked for.
pub(crate) fn apply_options(container: &mut Container, options: &Options) -> Result<()> {
    if !options.adapters.is_empty() {
        refuse!(Unsupported, "it is an encoder, and LoRA adapters are supported only for language models");
    }
    options.quantization.map_or(Ok(()), |quantization| quantization.apply(container))
}

/// The length of a tensor's first axis. It is 1 where there is none, since taking the tensor then tells what is wrong.
pub(crate) fn rows(tensors: &Tensors, name: &str) -> usize {
    tensors.get(name).and_then(|tensor| tensor.shape().first().copied()).unwrap_or(1).max(1)
}

/// Starts the function, for texts of up to `most` tokens.
fn begin(module: &mut Module, most: Option<usize>) -> Result<(Builder<'_>, [Value; 4])> {
    let texts = module.add_symbol(Symbol::new(Encoding::TEXTS, 1, None)?)?;
    let length = module.add_symbol(Symbol::new(Encoding::LENGTH, 1, most.map(|most| most as i64))?)?;
    let mut b = Builder::new(module, Encoding::FUNCTION);
    let mut input = |name, shape: &[&Dim]| b.input(name, Type::new(DType::I32, shape.iter().copied()));
    let (grid, column) = ([&texts, &length], [&texts]);
    let inputs = [input("tokens", &grid), input("types", &grid), input("starts", &column), input("lengths", &column)];
    Ok((b, inputs))
}

fn end(mut b: Builder<'_>, rows: Value) -> Result<flowg_ir::FunctionGraph> {
    b.output("rows", rows);
    Ok(b.finish()?)
}

/// Adds a formula to the function. Its fault keeps its own words.
fn traced<const N: usize>(
    b: &mut Builder<'_>,
    operands: [Value; N],
    formula: impl for<'t> FnOnce([Expr<'t>; N]) -> Expr<'t>,
) -> Result<Value> {
    let mut outcome = Ok(());
    let results = b.traced(&operands, |x| {
        let result = formula(std::array::from_fn(|index| x[index]));
        outcome = result.tracer.check();
        vec![result]
    });
    outcome.and_then(|()| Ok(results?[0]))
}
