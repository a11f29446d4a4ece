//! Passes that any compiler needs, and a manager that runs them in order.
//!
//! A pass takes a function and gives one that computes the same. Each result is verified.

mod constants;
mod effects;
mod manager;
mod quantized;

pub use constants::{FoldConstants, remove_unused_constants};
pub(crate) use constants::{MOST_COMPUTED, holds_quantized_weights, is_static, stored_elements};
pub use effects::{Exposed, expose_effects};
use foldhash::HashMap;
pub use manager::{Pass, PassManager, from_fn};
pub use quantized::sink_dequantization;

use crate::{FunctionGraph, Module, Node, Op, Result, Value, rewrite};

/// Dead-code elimination: removes the nodes that no output, no update of state and no effect depends on.
pub fn dce(module: &mut Module, function: &FunctionGraph) -> Result<FunctionGraph> {
    rewrite(module, function, |_| Ok(None))
}

/// Common-subexpression elimination: of nodes with equal operations and operands, only the first stays.
pub fn cse(module: &mut Module, function: &FunctionGraph) -> Result<FunctionGraph> {
    let mut seen = HashMap::<(Op, Vec<Value>), Vec<Value>>::default();
    rewrite(module, function, |r| {
        if r.node().names_state() || r.op().has_effect() {
            return Ok(None);
        }
        let key = (r.op().clone(), r.operands().to_vec());
        if let Some(results) = seen.get(&key) {
            return Ok(Some(results.clone()));
        }
        let results = r.keep(&key.1)?;
        seen.insert(key, results.clone());
        Ok(Some(results))
    })
}

/// Replaces the composites that `chosen` accepts by their decompositions, until it accepts none that is left.
pub fn decompose(
    module: &mut Module,
    function: &FunctionGraph,
    chosen: impl Fn(&FunctionGraph, &Node) -> bool,
) -> Result<FunctionGraph> {
    let is_chosen = |function: &FunctionGraph, node: &Node| !node.op().is_primitive() && chosen(function, node);
    let mut function = function.clone();
    while function.nodes().iter().any(|node| is_chosen(&function, node)) {
        function = rewrite(module, &function, |r| {
            let (op, operands) = (r.op(), r.operands().to_vec());
            is_chosen(&function, r.node()).then(|| r.decompose(op, &operands)).transpose()
        })?;
    }
    Ok(function)
}

/// Inlines the body of each custom operation that has one.
pub fn inline(module: &mut Module, function: &FunctionGraph) -> Result<FunctionGraph> {
    decompose(module, function, |_, node| matches!(node.op(), Op::Custom(custom) if custom.body().is_some()))
}
