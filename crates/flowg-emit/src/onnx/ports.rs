//! The boundary of the main graph: its inputs with their defaults, its outputs, and the ways in which a run fails.

use flowg_ir::{DType, FunctionGraph, Module, Tensor};
use onnx_protobuf::GraphProto;

use super::graph::{LATER_OPSET, Printer, names};
use super::proto::{self, float, int, ints};
use crate::Error;
use crate::legal::{Legal, unique_names};

/// The last element type of the usual operator set.
const LAST_TYPE: i64 = 22;
const FLOAT8_TYPES: [i64; 5] = [17, 18, 19, 20, 24];
/// The metadata key of a list of the narrow type that each input and output has in ONNX, or 0. The graph has f32 there.
const PORT_TYPES_KEY: &str = "onnx.port_types";
/// The metadata key of the inputs that have defaults, which are the constants of the same names.
const DEFAULTS_KEY: &str = "onnx.defaults";

pub(super) struct Printed {
    /// Without its initializers.
    pub(super) graph: GraphProto,
    pub(super) tensors: Vec<(String, Tensor)>,
    pub(super) opset: i64,
}

pub(super) fn print(Legal { module, graph, takes_entropy, assertions }: &Legal) -> Result<Printed, Error> {
    let [mut inputs, mut outputs] = port_names(graph);
    inputs.pop_if(|_| *takes_entropy);
    outputs.pop_if(|_| !assertions.is_empty());
    let mut p = Printer::new(module, inputs.iter().chain(&outputs));
    let declared = module.metadata().ints(PORT_TYPES_KEY).filter(|codes| codes.len() == inputs.len() + outputs.len());
    let narrow = |port: usize| declared.map(|codes| codes[port]).filter(|&code| code != 0);

    let widened = |(port, name): (usize, &String)| narrow(port).map_or(name.clone(), |_| p.cast(name, DType::F32));
    let mut arguments: Vec<_> = inputs.iter().enumerate().map(widened).collect();
    let checks = p.bind_symbols(graph, &arguments);
    arguments.extend(takes_entropy.then(|| p.entropy()));
    let mut results = p.nodes(graph, &arguments)?;
    let mut faults = Vec::from_iter(p.fault(checks));
    if let Some(failed) = results.pop_if(|_| !assertions.is_empty()) {
        faults.extend(assertions.iter().zip(0..).map(|(message, index)| p.assertion(&failed, index, message)));
    }

    p.origin.clear();
    for (index, (result, name)) in results.iter().zip(&outputs).enumerate() {
        if inputs.contains(name) || outputs[..index].contains(name) {
            continue;
        }
        let result = p.after(result, std::mem::take(&mut faults));
        match narrow(inputs.len() + index) {
            Some(code) => {
                let saturate = FLOAT8_TYPES.contains(&code).then(|| int("saturate", 0));
                p.named(name.clone(), "Cast", &result, [int("to", code)].into_iter().chain(saturate).collect());
            }
            None => p.named(name.clone(), "Identity", &result, vec![]),
        }
    }
    let input = inputs.iter().zip(graph.inputs()).map(|(name, (_, value))| proto::port(name, graph.ty(*value)));
    let mut graph = GraphProto { input: input.collect(), ..p.close(graph, &outputs, outputs.clone()) };
    for (info, code) in graph.input.iter_mut().chain(&mut graph.output).zip((0..).map(narrow)) {
        let Some(code) = code else { continue };
        info.type_.mut_or_insert_default().mut_tensor_type().elem_type = code as i32;
        p.opset = if code > LAST_TYPE { LATER_OPSET } else { p.opset };
    }
    Ok(Printed { graph, tensors: p.tensors, opset: p.opset })
}

/// Names are distinct, but for two cases that ONNX allows: an output that is the input of its name, and one that is
/// listed twice, which an importer has marked with its position.
fn port_names(graph: &FunctionGraph) -> [Vec<String>; 2] {
    let [inputs, mut outputs] = unique_names(graph);
    for (index, (name, value)) in graph.outputs().iter().enumerate() {
        let first = name.strip_suffix(&format!("#{index}")).unwrap_or(name);
        let earlier = graph.inputs().iter().chain(&graph.outputs()[..index]);
        let mut known = earlier.zip(inputs.iter().chain(&outputs));
        if let Some((_, same)) = known.find(|((name, other), _)| name == first && other == value) {
            outputs[index] = same.clone();
        }
    }
    [inputs, outputs]
}

pub(super) fn defaults(module: &Module) -> impl Iterator<Item = (String, Tensor)> {
    module.metadata().texts(DEFAULTS_KEY).unwrap_or_default().iter().filter_map(|name| {
        let constant = module.constants().iter().rfind(|constant| constant.name() == name)?;
        Some((name.clone(), constant.to_tensor()))
    })
}

impl Printer<'_> {
    /// A `u32[]` that differs from run to run.
    fn entropy(&mut self) -> String {
        let [high, low] = [(); 2].map(|()| {
            let drawn = self.node("RandomUniform", &[], [ints("shape", [1]), float("high", 65_536.0)]);
            self.cast(&drawn, DType::I64)
        });
        let factor = self.numbers(&[1 << 16]);
        let high = self.node("Mul", &[&high, &factor], []);
        let bits = self.node("Add", &[&high, &low], []);
        let bits = self.reshape(&bits, &[]);
        self.cast(&bits, DType::U32)
    }

    /// A zero that cannot be computed if `failed` is `index`. The node that fails has the message for its name.
    fn assertion(&mut self, failed: &str, index: i32, message: &str) -> String {
        self.origin = message.into();
        let (own, zero) = (self.literal(DType::I32, &[1], index.to_le_bytes().into()), self.numbers(&[0]));
        let has_failed = self.node("Equal", &[failed, &own], []);
        let position = self.cast(&has_failed, DType::I64);
        self.node("Gather", &[&zero, &position], [])
    }

    /// `x`, in a form that no runtime can compute without these zeros.
    fn after(&mut self, x: &str, mut zeros: Vec<String>) -> String {
        if zeros.is_empty() {
            return x.into();
        }
        zeros.push(self.node("Shape", &[x], []));
        let shape = self.node("Max", &names(&zeros), []);
        self.node("Reshape", &[x, &shape], [int("allowzero", 1)])
    }
}
