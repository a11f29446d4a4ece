//! A language model as an encoder: its last hidden states are pooled.

use flowg_ir::trace::{Fault, Result};
use flowg_ir::{DType, Module, Type};

use super::{Encoding, Head, Tensors, begin, end, traced};
use crate::contract::{Contract, Inputs};
use crate::gguf::Options;
use crate::layers::Weights;

/// The most tokens of a text unless more are asked for. A text is one run, and its KV cache is planned for the longest.
const USUAL_MOST_TOKENS: usize = 8192;

/// Whether a language model is to be an encoder too, given whether its files say so.
pub(crate) fn is_wanted(options: &Options, is_declared: bool) -> bool {
    options.pools || is_declared && !options.gives_hidden
}

/// The options with which the language model itself is read.
pub(crate) fn inner(options: &Options) -> Options {
    Options { pools: false, gives_hidden: true, ..options.clone() }
}

/// Adds the function of an encoder beside `forward`. Each text is a sequence, whose padding comes last and so is unseen.
pub(crate) fn add(module: &mut Module, head: &Head, tensors: Tensors) -> Result<()> {
    let contract = Contract::read(module.metadata()).map_err(|cause| Fault::Malformed(cause.to_string()))?;
    let forward = module.function(Contract::FORWARD).expect("a language model has it").clone();
    let (mut b, [tokens, _, starts, lengths]) = begin(module, None)?;
    let grid = b.ty(tokens).clone();
    let (sequences, positions) = (b.iota(grid.clone(), 0)?, b.iota(grid.clone(), 1)?);
    let [tokens, positions, sequences] = [tokens, positions, sequences].map(|x| b.reshape(x, [grid.elements()]));
    let all = b.iota(Type::new(DType::I32, [grid.elements()]), 0)?;
    let outputs = contract.call(&mut b, &forward, Inputs::new(tokens?, positions?, sequences?, all))?;
    let (w, hidden) = (Weights::new(tensors), outputs.hidden.expect("it was read with its hidden states"));
    let rows = traced(&mut b, [hidden, starts, lengths], |[hidden, starts, lengths]| {
        head.apply(&w, hidden.regroup(0..1, grid.shape().to_vec()), starts, lengths)
    })?;
    let function = end(b, rows)?;
    module.add_function(function)?;
    let most_tokens = head.encoding.most_tokens.min(contract.trained_context).min(USUAL_MOST_TOKENS);
    Encoding { vocabulary: contract.vocabulary, most_tokens, ..head.encoding.clone() }.write(module.metadata_mut());
    w.finish("the head of an encoder")
}
