//! Why a module does not compile.

use flowg_ir::{FunctionGraph, Op};

/// A reason to refuse a module.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The module breaks a rule of the IR.
    #[error(transparent)]
    Ir(#[from] flowg_ir::Error),
    /// What the target cannot run: a place and a cause for each.
    #[error("{}", .0.join("\n"))]
    Unsupported(Vec<String>),
}

/// Names a node by its origin or, if it has none, by what it gives.
pub(crate) fn place(graph: &FunctionGraph, number: usize) -> String {
    let (function, node) = (graph.name(), &graph.nodes()[number]);
    let op =
        if let Op::Custom(custom) = node.op() { &format!("custom op {:?}", custom.name()) } else { node.op().name() };
    match node.origin() {
        "" => format!("function {function:?}: the {op} that gives {}", graph.ty(node.results()[0])),
        origin => format!("function {function:?}: node {origin:?} ({op})"),
    }
}
