//! What an importer makes of a model before its inputs are known.

use std::path::Path;

use flowg_ir::Module;

use crate::error::Fault;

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
