//! Joins many operands in several steps, so that no kernel grows with their number.

use flowg_ir::{FunctionGraph, Module, Node, Op, Result, Value, rewrite};

use crate::claims::MOST_PARTS;

fn is_long(node: &Node) -> bool {
    matches!(node.op(), Op::Concat { .. }) && node.operands().len() > MOST_PARTS
}

pub(super) fn split(module: &mut Module, graph: &FunctionGraph) -> Result<FunctionGraph> {
    if !graph.nodes().iter().any(is_long) {
        return Ok(graph.clone());
    }
    rewrite(module, graph, |r| {
        if !is_long(r.node()) {
            return Ok(None);
        }
        let (op, mut parts) = (r.op().clone(), r.operands().to_vec());
        while parts.len() > 1 {
            let join = |parts: &[Value]| if let [only] = parts { Ok(*only) } else { Ok(r.push(op.clone(), parts)?[0]) };
            parts = parts.chunks(MOST_PARTS).map(join).collect::<Result<_>>()?;
        }
        Ok(Some(parts))
    })
}
