//! Modules: functions with the symbols, constants and state that they share.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{Constant, Dim, Error, FunctionGraph, Metadata, Result, Symbol, Type, verify};

/// A constant of one [`Module`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConstId(pub(crate) u32);

impl ConstId {
    /// The position in [`Module::constants`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A state slot of one [`Module`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StateId(pub(crate) u32);

impl StateId {
    /// The position in [`Module::states`].
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A tensor that is zero at load, outlives a run and is shared by all functions.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct State {
    name: String,
    ty: Type,
}

impl State {
    /// Starts the name of a slot that [`Op::Publish`](crate::Op::Publish) writes, for the host to read.
    pub const METRICS: &str = "metrics:";
    /// Starts the name of a small slot that the host often writes between runs.
    pub const CONTROL: &str = "control:";
    /// Starts the name of a slot that has memory even if no function uses it.
    #[doc(hidden)]
    pub const KEPT: &str = "kept:";

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type.
    pub fn ty(&self) -> &Type {
        &self.ty
    }
}

/// A whole program. Clones share their contents until one is changed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Module {
    symbols: Arc<Vec<Symbol>>,
    symbol_index: Arc<BTreeMap<String, usize>>,
    constants: Arc<Vec<Constant>>,
    states: Arc<Vec<State>>,
    functions: Arc<Vec<FunctionGraph>>,
    function_index: Arc<BTreeMap<String, usize>>,
    metadata: Metadata,
}

impl Module {
    /// An empty module.
    pub fn new() -> Self {
        Self::default()
    }

    /// The declared symbols.
    pub fn symbols(&self) -> &[Symbol] {
        &self.symbols
    }

    /// The symbol of that name.
    pub fn symbol(&self, name: &str) -> Option<&Symbol> {
        self.symbol_index.get(name).map(|&index| &self.symbols[index])
    }

    /// Declares a symbol and returns it as a dimension. Declaring it again with other bounds fails.
    pub fn add_symbol(&mut self, symbol: Symbol) -> Result<Dim> {
        let dim = symbol.dim();
        match self.symbol(symbol.name()) {
            Some(known) if *known == symbol => {}
            Some(_) => return Err(Error::invalid(format!("symbol {dim}"), "it is already declared with other bounds")),
            None => {
                Arc::make_mut(&mut self.symbol_index).insert(symbol.name().into(), self.symbols.len());
                Arc::make_mut(&mut self.symbols).push(symbol);
            }
        }
        Ok(dim)
    }

    /// The constants, in order of [`ConstId::index`].
    pub fn constants(&self) -> &[Constant] {
        &self.constants
    }

    /// The handle of each constant.
    pub fn constant_ids(&self) -> impl Iterator<Item = ConstId> + use<> {
        (0..self.constants.len() as u32).map(ConstId)
    }

    /// One of this module's constants.
    pub fn constant(&self, id: ConstId) -> &Constant {
        &self.constants[id.index()]
    }

    /// Adds a constant.
    pub fn add_constant(&mut self, constant: Constant) -> ConstId {
        Arc::make_mut(&mut self.constants).push(constant);
        ConstId(self.constants.len() as u32 - 1)
    }

    /// The state slots, in order of [`StateId::index`].
    pub fn states(&self) -> &[State] {
        &self.states
    }

    /// The handle of each state slot.
    pub fn state_ids(&self) -> impl Iterator<Item = StateId> + use<> {
        (0..self.states.len() as u32).map(StateId)
    }

    /// One of this module's state slots.
    pub fn state(&self, id: StateId) -> &State {
        &self.states[id.index()]
    }

    /// Adds a state slot.
    pub fn add_state(&mut self, name: impl Into<String>, ty: Type) -> StateId {
        Arc::make_mut(&mut self.states).push(State { name: name.into(), ty });
        StateId(self.states.len() as u32 - 1)
    }

    /// The functions.
    pub fn functions(&self) -> &[FunctionGraph] {
        &self.functions
    }

    /// The function of that name.
    pub fn function(&self, name: &str) -> Option<&FunctionGraph> {
        self.function_index.get(name).map(|&index| &self.functions[index])
    }

    /// Adds a function that was built on this module, under a name that is still free.
    pub fn add_function(&mut self, function: FunctionGraph) -> Result<()> {
        if self.function(function.name()).is_some() {
            return Err(Error::invalid(format!("function {:?}", function.name()), "the name is already taken"));
        }
        self.replace_function(function)
    }

    /// Adds a function that was built on this module, in place of any with the same name.
    pub fn replace_function(&mut self, function: FunctionGraph) -> Result<()> {
        verify::function(self, &function)?;
        let functions = Arc::make_mut(&mut self.functions);
        let index = *Arc::make_mut(&mut self.function_index).entry(function.name().into()).or_insert(functions.len());
        match functions.get_mut(index) {
            Some(slot) => *slot = function,
            None => functions.push(function),
        }
        Ok(())
    }

    /// Drops the functions for which `keep` is false.
    pub fn retain_functions(&mut self, keep: impl FnMut(&FunctionGraph) -> bool) {
        Arc::make_mut(&mut self.functions).retain(keep);
        self.function_index = Arc::new(self.functions.iter().map(|function| function.name().into()).zip(0..).collect());
    }

    /// Its symbols and constants, for a function that is run and dropped.
    pub(crate) fn without_functions(&self) -> Self {
        Self { constants: self.constants.clone(), ..self.only_symbols() }
    }

    pub(crate) fn only_symbols(&self) -> Self {
        Self { symbols: self.symbols.clone(), symbol_index: self.symbol_index.clone(), ..Self::default() }
    }

    /// Keeps the constants that `kept` marks. `ids` has their new places.
    pub(crate) fn renumber_constants(&mut self, kept: &[bool], ids: &[ConstId]) {
        let mut kept = kept.iter();
        Arc::make_mut(&mut self.constants).retain(|_| kept.next() == Some(&true));
        self.functions = Arc::new(self.functions.iter().map(|function| function.with_constants(ids)).collect());
    }

    /// Facts that travel with the module.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The same, to be changed.
    pub fn metadata_mut(&mut self) -> &mut Metadata {
        &mut self.metadata
    }

    /// Checks every state slot and function: types, order of definition, and wires.
    pub fn verify(&self) -> Result<()> {
        verify::states(self)?;
        self.functions.iter().try_for_each(|function| verify::function(self, function))
    }
}
