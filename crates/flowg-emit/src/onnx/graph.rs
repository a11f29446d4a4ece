//! The frame of an ONNX graph: names, initializers, sizes, and the graphs of branches and loops.

use std::cell::RefCell;
use std::collections::HashMap;

use flowg_ir::{ConstId, DType, Dim, DimOp, FunctionGraph, Module, Tensor, Type};
use onnx_protobuf::{AttributeProto, GraphProto, NodeProto};

use super::proto::{self, int};
use crate::Error;
use crate::legal::assumptions;

/// The operator set, unless a node needs a later one.
pub(super) const OPSET: i64 = 21;
/// The operator set for `BitCast`, and for the latest element types.
pub(super) const LATER_OPSET: i64 = 26;

/// What a subgraph adds to, and must leave as it found it.
#[derive(Default)]
struct Scope {
    nodes: Vec<NodeProto>,
    /// Each as an `i64[1]`.
    sizes: HashMap<Dim, String>,
}

pub(super) struct Printer<'a> {
    module: &'a Module,
    /// No input or output has a name that starts with this.
    prefix: String,
    count: usize,
    scope: Scope,
    pub(super) tensors: Vec<(String, Tensor)>,
    constants: HashMap<ConstId, String>,
    literals: HashMap<(DType, Vec<usize>, Vec<u8>), String>,
    pub(super) origin: String,
    pub(super) opset: i64,
}

impl<'a> Printer<'a> {
    /// A printer whose own names differ from all of `ports`.
    pub(super) fn new<'n>(module: &'a Module, ports: impl Iterator<Item = &'n String>) -> Self {
        let underscores = ports.map(|name| name.len() - name.trim_start_matches('_').len()).max();
        let (scope, tensors, constants, literals, origin) = Default::default();
        let prefix = "_".repeat(underscores.unwrap_or(0) + 1);
        Self { module, prefix, count: 0, scope, tensors, constants, literals, origin, opset: OPSET }
    }
}

impl Printer<'_> {
    fn fresh(&mut self) -> String {
        self.count += 1;
        format!("{}{}", self.prefix, self.count)
    }

    pub(super) fn node_with(
        &mut self,
        op: &str,
        inputs: &[&str],
        attributes: impl Into<Vec<AttributeProto>>,
        results: usize,
    ) -> Vec<String> {
        let output: Vec<_> = (0..results).map(|_| self.fresh()).collect();
        self.scope.nodes.push(NodeProto {
            name: format!("{}#{}", self.origin, self.count),
            op_type: op.into(),
            input: inputs.iter().map(|&input| input.into()).collect(),
            output: output.clone(),
            attribute: attributes.into(),
            ..Default::default()
        });
        output
    }

    pub(super) fn node(&mut self, op: &str, inputs: &[&str], attributes: impl Into<Vec<AttributeProto>>) -> String {
        self.node_with(op, inputs, attributes, 1).remove(0)
    }

    /// A node of one input whose result has this name.
    pub(super) fn named(&mut self, name: String, op: &str, x: &str, attributes: Vec<AttributeProto>) {
        self.node(op, &[x], attributes);
        self.scope.nodes.last_mut().expect("a node was just added").output = vec![name];
    }

    pub(super) fn cast(&mut self, x: &str, dtype: DType) -> String {
        self.node("Cast", &[x], [int("to", proto::element(dtype).into())])
    }

    pub(super) fn reshape(&mut self, x: &str, shape: &[Dim]) -> String {
        let shape = self.shape(shape);
        self.node("Reshape", &[x, &shape], [int("allowzero", 1)])
    }

    pub(super) fn constant(&mut self, id: ConstId) -> String {
        if !self.constants.contains_key(&id) {
            let constant = self.module.constant(id);
            let name = format!("{}:{}", self.fresh(), constant.name());
            self.tensors.push((name.clone(), constant.to_tensor()));
            self.constants.insert(id, name);
        }
        self.constants[&id].clone()
    }

    pub(super) fn literal(&mut self, dtype: DType, shape: &[usize], bytes: Vec<u8>) -> String {
        let key = (dtype, shape.to_vec(), bytes);
        if !self.literals.contains_key(&key) {
            let (name, tensor) = (self.fresh(), Tensor::from_bytes(dtype, shape, key.2.clone()));
            self.tensors.push((name.clone(), tensor.expect("the bytes are those of the shape")));
            self.literals.insert(key.clone(), name);
        }
        self.literals[&key].clone()
    }

    /// An `i64` of rank 1.
    pub(super) fn numbers(&mut self, values: &[i64]) -> String {
        self.literal(DType::I64, &[values.len()], values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    /// An `i64` of rank 0.
    pub(super) fn number(&mut self, dim: &Dim) -> String {
        match dim.as_const() {
            Some(value) => self.literal(DType::I64, &[], value.to_le_bytes().into()),
            None => {
                let size = self.size(dim);
                self.reshape(&size, &[])
            }
        }
    }

    pub(super) fn shape(&mut self, dims: &[Dim]) -> String {
        if let Some(lengths) = dims.iter().map(Dim::as_const).collect::<Option<Vec<_>>>() {
            return self.numbers(&lengths);
        }
        let sizes: Vec<_> = dims.iter().map(|dim| self.size(dim)).collect();
        match &sizes[..] {
            [only] => only.clone(),
            _ => self.node("Concat", &names(&sizes), [int("axis", 0)]),
        }
    }

    pub(super) fn define(&mut self, symbol: &str, size: String) {
        self.scope.sizes.insert(Dim::symbol(symbol), size);
    }

    /// An `i64[1]`. The legalizer has checked that every symbol has a source.
    pub(super) fn size(&mut self, dim: &Dim) -> String {
        if let Some(known) = self.scope.sizes.get(dim) {
            return known.clone();
        }
        let this = RefCell::new(&mut *self);
        let size = dim.fold(
            &|&number| this.borrow_mut().numbers(&[number]),
            &|symbol| this.borrow().scope.sizes[&Dim::symbol(symbol)].clone(),
            &|op, a, b| this.borrow_mut().size_arithmetic(op, &a, &b),
        );
        self.scope.sizes.insert(dim.clone(), size.clone());
        size
    }

    fn size_arithmetic(&mut self, op: DimOp, a: &str, b: &str) -> String {
        let name = match op {
            DimOp::Add => "Add",
            DimOp::Mul => "Mul",
            DimOp::Min => "Min",
            DimOp::Max => "Max",
            _ => {
                // Div truncates, and Mod has the divisor's sign.
                let rest = self.node("Mod", &[a, b], []);
                let multiple = self.node("Sub", &[a, &rest], []);
                return self.node("Div", &[&multiple, b], []);
            }
        };
        self.node(name, &[a, b], [])
    }

    /// Takes each symbol from the first axis that it is. Gives what must not be negative for the other axes to agree.
    pub(super) fn bind_symbols(&mut self, graph: &FunctionGraph, inputs: &[String]) -> Vec<String> {
        let mut others = Vec::new();
        for (name, (_, value)) in inputs.iter().zip(graph.inputs()) {
            for (dim, axis) in graph.ty(*value).shape().iter().zip(0..).filter(|(dim, _)| dim.as_const().is_none()) {
                let length = self.node("Shape", &[name], [int("start", axis), int("end", axis + 1)]);
                match dim.as_symbol() {
                    Some(symbol) if !self.scope.sizes.contains_key(dim) => self.define(symbol, length),
                    _ => others.push((dim, length)),
                }
            }
        }
        let mut checks = Vec::new();
        for (dim, length) in others {
            let expected = self.size(dim);
            checks.extend([self.node("Sub", &[&length, &expected], []), self.node("Sub", &[&expected, &length], [])]);
        }
        checks
    }

    /// A zero that cannot be computed at sizes for which the graph does not hold. ONNX has no assertion, but a gather
    /// out of range is an error.
    pub(super) fn fault(&mut self, mut checks: Vec<String>) -> Option<String> {
        let bounds = self.module.symbols().iter().filter_map(|symbol| Some(Dim::from(symbol.max()?) - symbol.dim()));
        let mut assumed: Vec<_> = bounds.chain(assumptions(self.module)).collect();
        assumed.retain(|dim| dim.symbols().iter().all(|name| self.scope.sizes.contains_key(&Dim::symbol(name))));
        let stated: String = assumed.iter().map(|dim| format!(", {dim} >= 0")).collect();
        self.origin = format!("the graph holds only where the inputs have their declared shapes{stated}");
        checks.extend(assumed.iter().map(|dim| self.size(dim)));
        if checks.is_empty() {
            return None;
        }
        let zero = self.numbers(&[0]);
        checks.push(zero.clone());
        let least = self.node("Min", &names(&checks), []);
        let index = self.node("Neg", &[&least], []);
        Some(self.node("Gather", &[&zero, &index], []))
    }

    /// The scope's nodes as a graph whose outputs, typed as those of `graph`, are `results` under these names.
    pub(super) fn close(&mut self, graph: &FunctionGraph, results: &[String], outputs: Vec<String>) -> GraphProto {
        self.origin.clear();
        let mut output = Vec::new();
        for ((result, name), (_, value)) in results.iter().zip(outputs).zip(graph.outputs()) {
            output.push(proto::port(&name, graph.ty(*value)));
            if *result != name {
                self.named(name, "Identity", result, vec![]);
            }
        }
        let name = if graph.name().is_empty() { "main" } else { graph.name() }.into();
        GraphProto { name, node: std::mem::take(&mut self.scope.nodes), output, ..Default::default() }
    }

    /// `body` as a subgraph with inputs of the types `own`. It is given those from `skipped` on, then `captured`.
    pub(super) fn subgraph(
        &mut self,
        body: &FunctionGraph,
        own: &[Type],
        skipped: usize,
        captured: &[&str],
    ) -> Result<GraphProto, Error> {
        let inner = Scope { nodes: Vec::new(), sizes: self.scope.sizes.clone() };
        let (outer, origin) = (std::mem::replace(&mut self.scope, inner), self.origin.clone());
        let inputs: Vec<_> = own.iter().map(|_| self.fresh()).collect();
        let arguments: Vec<_> =
            inputs[skipped..].iter().cloned().chain(captured.iter().map(|&name| name.into())).collect();
        let results = self.nodes(body, &arguments)?;
        let outputs = results.iter().map(|_| self.fresh()).collect();
        let input = inputs.iter().zip(own).map(|(name, ty)| proto::port(name, ty)).collect();
        let graph = GraphProto { input, ..self.close(body, &results, outputs) };
        (self.scope, self.origin) = (outer, origin);
        Ok(graph)
    }
}

pub(super) fn names(owned: &[String]) -> Vec<&str> {
    owned.iter().map(String::as_str).collect()
}
