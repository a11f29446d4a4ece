//! Building functions.

mod attention;
mod conv;
mod decompose;
mod fft;
mod norm;
mod ops;
mod pool;
mod recurrence;
pub(crate) mod resize;

use std::sync::Arc;

use crate::graph::place;
use crate::infer::{bound, infer, unify};
use crate::verify::{self, Ownership};
use crate::{Error, FunctionGraph, Module, Node, Op, Result, Type, Value, Wire};

/// Builds one function of a module, checking types and wires at each step.
///
/// The short methods broadcast their operands by NumPy's rule and skip a reshape, cast, broadcast or
/// transpose that would change nothing. [`Builder::push`] adds exactly the node that it is given.
///
/// ```
/// use flowg_ir::{Builder, DType, Module, Type};
///
/// let mut module = Module::new();
/// let total = module.add_state("total", Type::new(DType::F32, [3]));
/// let mut b = Builder::new(&mut module, "accumulate");
/// let step = b.input("step", Type::scalar(DType::F32));
/// let before = b.state(total)?;
/// let sum = b.add(before, step)?;
/// let after = b.assign(total, sum)?;
/// assert!(b.add(before, step).is_err(), "the old version is stale");
/// b.output("total", after);
/// let function = b.finish()?;
/// module.add_function(function)?;
/// # Ok::<(), flowg_ir::Error>(())
/// ```
pub struct Builder<'m> {
    module: &'m mut Module,
    graph: FunctionGraph,
    ownership: Ownership,
    origin: Arc<str>,
}

/// A [`Builder`] without its module, for an owner that cannot hold a borrow.
#[doc(hidden)]
pub struct Suspended(FunctionGraph, Ownership, Arc<str>);

impl<'m> Builder<'m> {
    #[doc(hidden)]
    pub fn suspend(self) -> Suspended {
        Suspended(self.graph, self.ownership, self.origin)
    }

    /// Goes on in the same module, which may have grown meanwhile.
    #[doc(hidden)]
    pub fn resume(module: &'m mut Module, Suspended(graph, ownership, origin): Suspended) -> Self {
        Self { module, graph, ownership, origin }
    }

    /// Starts an empty function.
    pub fn new(module: &'m mut Module, name: impl Into<String>) -> Self {
        let graph = FunctionGraph { name: name.into(), ..FunctionGraph::default() };
        Self { module, graph, ownership: Ownership::default(), origin: "".into() }
    }

    /// The module.
    pub fn module(&self) -> &Module {
        self.module
    }

    /// The module, to add symbols, constants or state to it.
    pub fn module_mut(&mut self) -> &mut Module {
        self.module
    }

    /// The function as far as it is built.
    pub fn graph(&self) -> &FunctionGraph {
        &self.graph
    }

    pub(crate) fn graph_mut(&mut self) -> &mut FunctionGraph {
        &mut self.graph
    }

    /// The type of one of this function's values.
    pub fn ty(&self, value: Value) -> &Type {
        self.graph.ty(value)
    }

    /// Sets the origin of the nodes that follow.
    pub fn set_origin(&mut self, origin: impl AsRef<str>) {
        if *self.origin != *origin.as_ref() {
            self.origin = origin.as_ref().into();
        }
    }

    /// Adds a parameter.
    pub fn input(&mut self, name: impl Into<String>, ty: Type) -> Value {
        let value = Value(self.graph.values.len() as u32);
        self.graph.values.push((ty, None));
        self.graph.inputs.push((name.into(), value));
        self.ownership.define(value);
        value
    }

    /// Adds a result.
    pub fn output(&mut self, name: impl Into<String>, value: Value) {
        self.graph.outputs.push((name.into(), value));
    }

    /// Adds a node that reads its operands; `Assign` mutably borrows its target.
    pub fn push(&mut self, op: Op, operands: &[Value]) -> Result<Vec<Value>> {
        let mut wires = vec![Wire::Read; operands.len()];
        if let (Op::Assign, Some(target)) = (&op, wires.first_mut()) {
            *target = Wire::BorrowMut;
        }
        self.push_wired(op, operands, &wires)
    }

    /// Adds a node with one wire for each operand. A failure leaves the function as it was.
    pub fn push_wired(&mut self, op: Op, operands: &[Value], wires: &[Wire]) -> Result<Vec<Value>> {
        let types = self.infer(&op, operands)?;
        let first = self.graph.values.len() as u32;
        let results: Vec<_> = (first..).take(types.len()).map(Value).collect();
        let origin = self.origin.clone();
        let node = Node { op, operands: operands.to_vec(), wires: wires.to_vec(), results: results.clone(), origin };
        self.ownership.step(&node).map_err(|cause| self.error(&node.op, cause))?;
        let index = self.graph.nodes.len();
        self.graph.values.extend(types.into_iter().map(|ty| (ty, Some(index))));
        self.graph.nodes.push(node);
        Ok(results)
    }

    /// Copies in the nodes of another function of this module, and returns its outputs.
    ///
    /// Each bare symbol in the callee's input types is bound to the matching length of an argument.
    /// The callee sees the current version of each state slot, and never moves an argument.
    pub fn inline(&mut self, callee: &FunctionGraph, arguments: &[Value]) -> Result<Vec<Value>> {
        let origin = self.origin.clone();
        let results = self.copy_nodes(callee, arguments, &origin);
        self.origin = origin;
        results
    }

    fn copy_nodes(&mut self, callee: &FunctionGraph, arguments: &[Value], origin: &Arc<str>) -> Result<Vec<Value>> {
        let call = || format!("function {:?}: call of {:?}", self.graph.name, callee.name);
        let symbols = self
            .types(arguments)
            .and_then(|given| unify(&callee.types_of(&callee.inputs), &given))
            .map_err(|cause| Error::invalid(call(), cause))?;
        for (name, dim) in &symbols {
            if let (Some(symbol), Some(value)) = (self.module.symbol(name), dim.as_const()) {
                symbol.check(value).map_err(|error| error.within(call()))?;
            }
        }
        let mut copies = vec![Value(u32::MAX); callee.value_count()];
        for ((_, input), &argument) in callee.inputs.iter().zip(arguments) {
            copies[input.index()] = argument;
        }
        for node in &callee.nodes {
            self.origin = if node.origin.is_empty() { origin } else { &node.origin }.clone();
            let operands: Vec<_> = node.operands.iter().map(|operand| copies[operand.index()]).collect();
            let wire = |(&operand, &wire)| if callee.producer(operand).is_some() { wire } else { Wire::Read };
            let wires: Vec<_> = node.operands.iter().zip(&node.wires).map(wire).collect();
            let results = match node.op {
                Op::State(slot) => vec![self.state(slot)?],
                _ => self.push_wired(node.op.map_dims(|dim| bound(dim, &symbols)), &operands, &wires)?,
            };
            for (original, copy) in node.results.iter().zip(results) {
                copies[original.index()] = copy;
            }
        }
        Ok(callee.outputs.iter().map(|(_, output)| copies[output.index()]).collect())
    }

    /// Verifies the function and returns it, for [`Module::add_function`].
    pub fn finish(self) -> Result<FunctionGraph> {
        verify::function(self.module, &self.graph)?;
        Ok(self.graph)
    }

    fn types(&self, values: &[Value]) -> Result<Vec<&Type>, String> {
        let ty = |value: &Value| self.graph.values.get(value.index()).map(|(ty, _)| ty);
        values.iter().map(ty).collect::<Option<_>>().ok_or_else(|| "an operand belongs to another function".into())
    }

    fn infer(&self, op: &Op, operands: &[Value]) -> Result<Vec<Type>> {
        self.types(operands).and_then(|types| infer(self.module, op, &types)).map_err(|cause| self.error(op, cause))
    }

    fn error(&self, op: &Op, cause: impl ToString) -> Error {
        Error::invalid(place(&self.graph.name, &self.origin, op), cause)
    }
}
