//! Replacing symbols with numbers, and exact matmuls with faster ones.

use std::collections::HashMap;

use flowg_ir::{Bindings, Body, Builder, Dim, FunctionGraph, Module, Op, Precision, Symbol};

use crate::{Error, Result};

/// `module` with the bound symbols made constant. They stay declared, with both bounds at their value.
pub fn specialize(module: &Module, bindings: &Bindings) -> Result<Module> {
    let mut measured = module.functions().iter().flat_map(FunctionGraph::measured);
    if let Some((name, _)) = measured.find(|(name, _)| bindings.get(name).is_some()) {
        return Err(Error::Input(format!("dimension {name:?} depends on the data, so it cannot be fixed")));
    }
    for (name, value) in bindings.iter() {
        module
            .symbol(name)
            .ok_or_else(|| Error::Input(format!("the model has no dimension {name:?}")))?
            .check(value)?;
    }
    rebuild(module, bindings, |op| op)
}

/// `module` with every matmul and convolution allowed to round its operands.
pub(crate) fn reduce_precision(module: &Module) -> Result<Module> {
    rebuild(module, &Bindings::new(), |op| op.with_precision(Precision::Reduced))
}

fn rebuild(module: &Module, bindings: &Bindings, change: impl Fn(Op) -> Op) -> Result<Module> {
    let fix = |dim: &Dim| dim.substitute(|symbol| bindings.get(symbol).map(Dim::from));
    let mut fixed = Module::new();
    *fixed.metadata_mut() = module.metadata().clone();
    for symbol in module.symbols() {
        let value = bindings.get(symbol.name());
        fixed.add_symbol(Symbol::new(symbol.name(), value.unwrap_or(symbol.min()), value.or(symbol.max()))?)?;
    }
    // Added in order, so that the handles in the nodes still hold.
    for constant in module.constants() {
        fixed.add_constant(constant.clone());
    }
    for state in module.states() {
        fixed.add_state(state.name(), state.ty().map_dims(fix));
    }
    for function in module.functions() {
        let function = rebuild_function(&mut fixed, function, &fix, &change)?;
        fixed.add_function(function)?;
    }
    Ok(fixed)
}

fn rebuild_function(
    module: &mut Module,
    function: &FunctionGraph,
    fix: &impl Fn(&Dim) -> Dim,
    change: &impl Fn(Op) -> Op,
) -> flowg_ir::Result<FunctionGraph> {
    let mut b = Builder::new(module, function.name());
    let inputs =
        function.inputs().iter().map(|(name, value)| (*value, b.input(name, function.ty(*value).map_dims(fix))));
    let mut values: HashMap<_, _> = inputs.collect();
    for node in function.nodes() {
        b.set_origin(node.origin());
        let operands: Vec<_> = node.operands().iter().map(|operand| values[operand]).collect();
        let op = node.op().map_bodies(|body| Body::new(rebuild_function(b.module_mut(), body, fix, change)?))?;
        let results = b.push_wired(change(op.map_dims(fix)), &operands, node.wires())?;
        values.extend(node.results().iter().copied().zip(results));
    }
    function.outputs().iter().for_each(|(name, value)| b.output(name, values[value]));
    b.finish()
}
