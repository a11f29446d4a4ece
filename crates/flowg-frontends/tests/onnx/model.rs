//! Small ONNX models, written in memory.

use flowg_frontends::onnx::{General, Source};
use flowg_io::Datum;
use flowg_ir::{Bindings, Interpreter, Module, Tensor};
use onnx_protobuf::attribute_proto::AttributeType;
use onnx_protobuf::tensor_shape_proto::Dimension;
use onnx_protobuf::{
    AttributeProto, GraphProto, Message, ModelProto, NodeProto, OperatorSetIdProto, TensorProto, ValueInfoProto,
};

pub(crate) const FLOAT: i32 = 1;
pub(crate) const INT64: i32 = 7;

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(Into::into).collect()
}

/// A node from `outputs = Operator inputs`.
pub(crate) fn node(line: &str, attribute: Vec<AttributeProto>) -> NodeProto {
    let (outputs, rest) = line.split_once(" = ").unwrap();
    let mut input = words(rest);
    NodeProto { op_type: input.remove(0), input, output: words(outputs), attribute, ..Default::default() }
}

pub(crate) fn attribute(name: &str, kind: AttributeType) -> AttributeProto {
    AttributeProto { name: name.into(), type_: kind.into(), ..Default::default() }
}

pub(crate) fn int(name: &str, i: i64) -> AttributeProto {
    AttributeProto { i, ..attribute(name, AttributeType::INT) }
}

pub(crate) fn subgraph(name: &str, graph: Graph) -> AttributeProto {
    AttributeProto { g: Some(graph.0).into(), ..attribute(name, AttributeType::GRAPH) }
}

pub(crate) fn opset(version: i64) -> Vec<OperatorSetIdProto> {
    vec![OperatorSetIdProto { version, ..Default::default() }]
}

#[derive(Clone, Default)]
pub(crate) struct Graph(pub GraphProto);

impl Graph {
    pub(crate) fn giving(outputs: &str) -> Self {
        let output = words(outputs).into_iter().map(|name| ValueInfoProto { name, ..Default::default() }).collect();
        Self(GraphProto { output, ..Default::default() })
    }

    /// `shape` holds numbers and names.
    pub(crate) fn input(mut self, name: &str, element: i32, shape: &str) -> Self {
        let mut info = ValueInfoProto { name: name.into(), ..Default::default() };
        let tensor = info.type_.mut_or_insert_default().mut_tensor_type();
        tensor.elem_type = element;
        let dims = &mut tensor.shape.mut_or_insert_default().dim;
        for word in words(shape) {
            let mut dim = Dimension::default();
            match word.parse() {
                Ok(length) => dim.set_dim_value(length),
                Err(_) => dim.set_dim_param(word),
            }
            dims.push(dim);
        }
        self.0.input.push(info);
        self
    }

    fn stored(mut self, name: &str, dims: &[i64], tensor: TensorProto) -> Self {
        self.0.initializer.push(TensorProto { name: name.into(), dims: dims.into(), ..tensor });
        self
    }

    pub(crate) fn floats(self, name: &str, dims: &[i64], values: &[f32]) -> Self {
        self.stored(name, dims, TensorProto { data_type: FLOAT, float_data: values.into(), ..Default::default() })
    }

    pub(crate) fn ints(self, name: &str, dims: &[i64], values: &[i64]) -> Self {
        self.stored(name, dims, TensorProto { data_type: INT64, int64_data: values.into(), ..Default::default() })
    }

    pub(crate) fn with(mut self, line: &str, attributes: Vec<AttributeProto>) -> Self {
        self.0.node.push(node(line, attributes));
        self
    }

    /// Nodes without attributes, between semicolons.
    pub(crate) fn nodes(self, lines: &str) -> Self {
        lines.split(';').fold(self, |graph, line| graph.with(line, vec![]))
    }

    pub(crate) fn model(self) -> ModelProto {
        ModelProto { ir_version: 10, opset_import: opset(21), graph: Some(self.0).into(), ..Default::default() }
    }
}

pub(crate) fn open(model: &ModelProto) -> flowg_frontends::Result<Source> {
    Source::from_bytes("test.onnx", model.write_to_bytes().unwrap().into())
}

pub(crate) fn dynamic(model: &ModelProto) -> Module {
    match open(model).unwrap().general(&Bindings::new()).unwrap() {
        General::Graph(module) => module,
        General::Undetermined(reason) => panic!("{reason}"),
    }
}

pub(crate) fn refusal(model: &ModelProto) -> String {
    open(model).and_then(|source| source.general(&Bindings::new())).err().expect("it is refused").to_string()
}

pub(crate) fn run(module: &Module, inputs: &[Tensor]) -> Vec<Tensor> {
    Interpreter::new(module, &Bindings::new()).unwrap().run("main", inputs).unwrap()
}

/// The values of the outputs, through the graph for these inputs.
pub(crate) fn run_specialized(model: &ModelProto, given: &[(&str, Tensor)]) -> Vec<Vec<f32>> {
    let given: Vec<_> = given.iter().map(|(name, tensor)| (name.to_string(), Datum::from(tensor.clone()))).collect();
    let particular = open(model).unwrap().particular(&given).unwrap();
    let outputs = particular.outputs(run(particular.module(), particular.inputs()));
    outputs.iter().flat_map(Datum::tensors).map(|tensor| tensor.to_f32()).collect()
}

pub(crate) fn vector(values: &[f32]) -> Tensor {
    Tensor::from_f32([values.len()], values).unwrap()
}
