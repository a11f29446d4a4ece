//! The functions that branches and loops own.

use std::ops::Deref;
use std::sync::Arc;

use crate::graph::Effects;
use crate::{ConstId, Dim, Error, FunctionGraph, Node, Op, Result};

/// The deepest nesting of bodies and custom operations in a body.
const MAX_NESTING: usize = 32;
/// The most nodes in the bodies that a function's operations own, counted at each use.
const MAX_NODES: usize = 1 << 22;

/// The nodes of a function with all its bodies written out, as the compiler does.
pub(crate) fn written_out(graph: &FunctionGraph) -> Result<usize> {
    let inside = |node: &Node| match node.op() {
        Op::Custom(custom) => custom.nodes,
        op => op.bodies().iter().map(|body| body.nodes).sum(),
    };
    let inner = graph.nodes().iter().map(inside).fold(0, usize::saturating_add);
    if inner > MAX_NODES {
        let cause = format!("its branches, loops and custom ops have more than {MAX_NODES} nodes, counted at each use");
        return Err(Error::invalid(format!("function {:?}", graph.name()), cause));
    }
    Ok(graph.nodes().len() + inner)
}

/// A branch of [`Op::If`], an iteration of [`Op::While`] or an element of [`Op::Map`]. Clones share the function.
///
/// It sees its arguments and the module's symbols and constants, and no other value of the function around it.
///
/// ```
/// use flowg_ir::{Body, Builder, CompareOp, DType, Module, Op, Type};
///
/// let mut module = Module::new();
/// let mut b = Builder::new(&mut module, "double");
/// let x = b.input("x", Type::scalar(DType::I32));
/// let (twice, limit) = (b.add(x, x)?, b.literal(100, DType::I32)?);
/// let again = b.compare(CompareOp::Lt, twice, limit)?;
/// b.output("again", again);
/// b.output("x", twice);
/// let body = Body::new(b.finish()?)?;
///
/// let mut b = Builder::new(&mut module, "main");
/// let (start, x) = (b.literal(1, DType::Bool)?, b.literal(3, DType::I32)?);
/// let results = b.push(Op::While { body, turns: 0.into() }, &[start, x])?;
/// assert_eq!(*b.ty(results[0]), Type::scalar(DType::I32));
/// # Ok::<(), flowg_ir::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Body {
    graph: Arc<FunctionGraph>,
    pub(crate) nesting: usize,
    nodes: usize,
    pub(crate) effects: Effects,
}

impl Body {
    /// Takes a function that touches no state.
    pub fn new(graph: FunctionGraph) -> Result<Self> {
        let fail = |cause: String| Err(Error::invalid(format!("function {:?}", graph.name()), cause));
        let (mut nesting, nodes) = (1, written_out(&graph)?);
        for node in graph.nodes() {
            match node.op() {
                Op::State(_) => return fail("a branch or a loop cannot use a state slot".into()),
                Op::Custom(custom) => nesting = nesting.max(custom.nesting + 1),
                _ => {}
            }
            nesting = node.op().bodies().iter().map(|inner| inner.nesting + 1).fold(nesting, usize::max);
        }
        if nesting > MAX_NESTING {
            return fail(format!("branches and loops nest more than {MAX_NESTING} deep"));
        }
        let effects = graph.effects();
        Ok(Self { graph: Arc::new(graph), nesting, nodes, effects })
    }

    pub(crate) fn with_constants(&self, ids: &[ConstId]) -> Self {
        Self { graph: Arc::new(self.graph.with_constants(ids)), ..*self }
    }

    pub(crate) fn map_dims(&self, f: &mut dyn FnMut(&Dim) -> Dim) -> Self {
        let node = |node: &Node| Node { op: node.op.map_dims(&mut *f), ..node.clone() };
        let nodes = self.nodes().iter().map(node).collect();
        let values = self.values.iter().map(|(ty, producer)| (ty.map_dims(&mut *f), *producer)).collect();
        let (name, inputs, outputs) = (self.name.clone(), self.inputs.clone(), self.outputs.clone());
        Self { graph: Arc::new(FunctionGraph { name, inputs, outputs, nodes, values }), ..*self }
    }
}

impl Deref for Body {
    type Target = FunctionGraph;

    fn deref(&self) -> &FunctionGraph {
        &self.graph
    }
}
