//! Whatever reads a state slot must share its device. A small slot, such as a position that every layer reads, would so
//! tie a whole graph together, and is therefore read through a copy, which can travel.

use std::collections::HashMap;

use flowg_ir::{Builder, FunctionGraph, Module, Op, Result, Type, Wire};

const SMALL_ELEMENTS: i64 = 1024;

fn function(module: &mut Module, graph: &FunctionGraph) -> Result<FunctionGraph> {
    let mut b = Builder::new(module, graph.name());
    let inputs = graph.inputs().iter().map(|(name, input)| (*input, b.input(name, graph.ty(*input).clone())));
    let (mut values, mut copies): (HashMap<_, _>, _) = (inputs.collect(), HashMap::new());
    let is_small = |ty: &Type| ty.elements().as_const().is_some_and(|elements| elements <= SMALL_ELEMENTS);
    for node in graph.nodes() {
        b.set_origin(node.origin());
        let mut operands = Vec::new();
        for (operand, &wire) in node.operands().iter().zip(node.wires()) {
            let names_state = |source: &flowg_ir::Node| {
                matches!(source.op(), Op::State(_)) || source.wires().first() == Some(&Wire::BorrowMut)
            };
            let (ty, is_read) = (graph.ty(*operand), wire == Wire::Read);
            if is_read
                && graph.producer(*operand).is_some_and(names_state)
                && is_small(ty)
                && !copies.contains_key(operand)
            {
                copies.insert(*operand, b.push(Op::Reshape(ty.shape().into()), &[values[operand]])?[0]);
            }
            operands.push(*copies.get(operand).filter(|_| is_read).unwrap_or(&values[operand]));
        }
        let results = b.push_wired(node.op().clone(), &operands, node.wires())?;
        values.extend(node.results().iter().copied().zip(results));
    }
    graph.outputs().iter().for_each(|(name, output)| b.output(name, values[output]));
    b.finish()
}

pub(super) fn detach_small_state(module: &Module) -> Result<Module> {
    let mut detached = module.clone();
    for graph in module.functions().iter().filter(|_| !module.states().is_empty()) {
        let function = function(&mut detached, graph)?;
        detached.replace_function(function)?;
    }
    Ok(detached)
}
