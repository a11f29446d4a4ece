//! What an importer makes of a model before its inputs are known.

use std::path::Path;

use flowg_ir::{Bindings, Bytes, Module, Symbol, Tensor};

use crate::error::{Fault, InFile};

/// What a model is before its inputs are known.
pub enum General {
    /// A module whose function `main` takes the inputs that have no default, and gives the outputs.
    Graph(Module),
    /// Why no one graph serves all inputs.
    Undetermined(String),
}

impl General {
    pub(crate) fn of(imported: Result<Module, Fault>, path: &Path) -> crate::Result<Self> {
        match imported {
            Ok(module) => Ok(Self::Graph(module)),
            Err(Fault::Undetermined(reason)) => Ok(Self::Undetermined(reason)),
            Err(fault) => Err(fault.in_file(path)),
        }
    }
}

/// A model with its weights apart from the rest, as an `.fg` file keeps it for inputs that its graph does not serve.
pub struct Parts {
    /// All but the weights, in the importer's own format.
    pub skeleton: Bytes,
    /// In the skeleton's order.
    pub weights: Vec<Tensor>,
}

/// The symbols, with both bounds at the value of those that are fixed.
pub(crate) fn pinned(symbols: &[Symbol], fixed: &Bindings) -> flowg_ir::Result<Vec<Symbol>> {
    let pinned = |symbol: &Symbol| match fixed.get(symbol.name()) {
        Some(value) => symbol.check(value).and_then(|()| Symbol::new(symbol.name(), value, Some(value))),
        None => Ok(symbol.clone()),
    };
    symbols.iter().map(pinned).collect()
}
