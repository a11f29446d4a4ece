//! The JSON of an exported program, as far as it is read. It follows version 8 of PyTorch's serialization schema.

use std::collections::HashMap;

use flowg_ir::DType;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::error::refuse;
use flowg_ir::trace::Result;

#[derive(Deserialize)]
pub(super) struct Program {
    pub graph_module: GraphModule,
    pub range_constraints: HashMap<String, Range>,
    /// Conditions on the inputs, in Python.
    #[serde(default)]
    pub guards_code: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct Versioned {
    pub schema_version: Version,
}

#[derive(Deserialize)]
pub(super) struct Version {
    pub major: u32,
}

#[derive(Deserialize)]
pub(super) struct Range {
    pub min_val: Option<i64>,
    pub max_val: Option<i64>,
}

#[derive(Deserialize)]
pub(super) struct GraphModule {
    pub graph: Graph,
    pub signature: Signature,
    #[serde(default)]
    pub module_call_graph: Vec<ModuleCall>,
    /// By the name of their type.
    #[serde(default)]
    pub treespec_namedtuple_fields: HashMap<String, NamedTuple>,
}

#[derive(Deserialize)]
pub(super) struct NamedTuple {
    pub field_names: Vec<String>,
}

#[derive(Deserialize)]
pub(super) struct ModuleCall {
    pub signature: Option<CallSignature>,
}

#[derive(Deserialize)]
pub(super) struct CallSignature {
    /// How the outputs nest, as JSON.
    pub out_spec: String,
}

#[derive(Deserialize)]
pub(super) struct Signature {
    pub input_specs: Vec<InputSpec>,
    pub output_specs: Vec<OutputSpec>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum InputSpec {
    UserInput(IgnoredAny),
    ConstantInput(IgnoredAny),
    #[serde(alias = "buffer", alias = "tensor_constant")]
    Parameter(Stored),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum OutputSpec {
    UserOutput(IgnoredAny),
    UserInputMutation(IgnoredAny),
    #[serde(alias = "parameter_mutation")]
    BufferMutation(Stored),
}

/// A tensor in the archive.
#[derive(Deserialize)]
pub(super) struct Stored {
    #[serde(alias = "parameter_name", alias = "buffer_name", alias = "tensor_constant_name")]
    pub key: String,
}

#[derive(Deserialize)]
pub(super) struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: HashMap<String, TensorMeta>,
    #[serde(default)]
    pub sym_bool_values: HashMap<String, Condition>,
}

#[derive(Deserialize)]
pub(super) struct Node {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
}

#[derive(Deserialize)]
pub(super) struct NamedArgument {
    pub name: String,
    pub arg: Argument,
}

#[derive(Deserialize)]
pub(super) struct Named {
    pub name: String,
}

#[derive(Deserialize)]
pub(super) struct Subgraph {
    pub graph: Graph,
}

/// JSON has no infinities, so they are words.
#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Float {
    Number(f64),
    Word(String),
}

impl Float {
    pub(super) fn value(&self) -> Result<f64> {
        match self {
            Self::Number(value) => Ok(*value),
            Self::Word(word) if let Ok(value) = word.parse() => Ok(value),
            Self::Word(word) => refuse!(Malformed, "{word:?} is no number"),
        }
    }
}

#[derive(Deserialize)]
pub(super) enum Argument {
    #[serde(rename = "as_none")]
    None(IgnoredAny),
    #[serde(rename = "as_tensor")]
    Tensor(Named),
    #[serde(rename = "as_tensors")]
    Tensors(Vec<Named>),
    /// A number that a node gave.
    #[serde(rename = "as_name")]
    Name(String),
    #[serde(rename = "as_int", alias = "as_scalar_type")]
    Int(i64),
    #[serde(rename = "as_ints")]
    Ints(Vec<i64>),
    #[serde(rename = "as_float")]
    Float(Float),
    #[serde(rename = "as_floats")]
    Floats(Vec<Float>),
    #[serde(rename = "as_bool")]
    Bool(bool),
    #[serde(rename = "as_string")]
    Text(String),
    #[serde(rename = "as_graph")]
    Graph(Box<Subgraph>),
    #[serde(rename = "as_sym_int", alias = "as_sym_float", alias = "as_sym_bool", alias = "as_optional_tensor")]
    One(Box<Argument>),
    #[serde(rename = "as_sym_ints", alias = "as_sym_floats", alias = "as_sym_bools", alias = "as_optional_tensors")]
    List(Vec<Argument>),
    /// What no lowering reads.
    #[serde(rename = "as_device", alias = "as_layout", alias = "as_memory_format", alias = "as_bools")]
    #[serde(alias = "as_strings", alias = "as_operator", alias = "as_custom_obj", alias = "as_complex")]
    #[serde(alias = "as_int_lists", alias = "as_string_to_argument")]
    Other(IgnoredAny),
}

impl Argument {
    /// The name of each value that it stands for, or `None` for one that has no name.
    pub(super) fn names(&self) -> Vec<Option<&str>> {
        match self {
            Self::Tensor(Named { name }) | Self::Name(name) => vec![Some(name)],
            Self::Tensors(list) => list.iter().map(|tensor| Some(&*tensor.name)).collect(),
            Self::One(inner) => inner.names(),
            Self::List(list) => list.iter().flat_map(Self::names).collect(),
            _ => vec![None],
        }
    }

    pub(super) fn is_float(&self) -> bool {
        matches!(self, Self::Float(_)) || matches!(self, Self::One(inner) if inner.is_float())
    }

    pub(super) fn name(&self) -> Option<&str> {
        self.names().into_iter().next()?
    }
}

#[derive(Deserialize, PartialEq, Eq, Hash)]
pub(super) struct Expression {
    /// As SymPy's `srepr` prints it.
    pub expr_str: String,
    /// Its value for the example inputs.
    pub hint: Option<Hint>,
}

#[derive(Deserialize, PartialEq, Eq, Hash)]
pub(super) struct Hint {
    pub as_int: Option<i64>,
}

#[derive(Deserialize)]
pub(super) struct Condition {
    pub as_expr: Option<Expression>,
}

#[derive(Deserialize, PartialEq, Eq, Hash)]
pub(super) enum Size {
    #[serde(rename = "as_int")]
    Fixed(i64),
    #[serde(rename = "as_expr")]
    Free(Expression),
}

impl Size {
    pub(super) fn fixed(&self) -> Option<i64> {
        if let Self::Fixed(value) = self { Some(*value) } else { None }
    }

    /// Its value for the example inputs.
    pub(super) fn example(&self) -> Option<i64> {
        match self {
            Self::Fixed(value) => Some(*value),
            Self::Free(expression) => expression.hint.as_ref()?.as_int,
        }
    }
}

#[derive(Deserialize, PartialEq, Eq, Hash)]
pub(super) struct TensorMeta {
    dtype: i64,
    pub sizes: Vec<Size>,
    pub strides: Vec<Size>,
    pub storage_offset: Size,
    layout: i64,
}

impl TensorMeta {
    /// The type of its elements or, if they are complex, of their parts.
    pub(super) fn dtype(&self) -> Result<DType> {
        use DType::*;
        const STRIDED: i64 = 7;
        Ok(match self.dtype {
            _ if self.layout != STRIDED => refuse!(Unsupported, "sparse tensors are not supported"),
            code @ 1..=8 => [U8, I8, I16, I32, I64, F16, F32, F64][code as usize - 1],
            code @ 9..=11 => [F16, F32, F64][code as usize - 9],
            12 => Bool,
            13 => BF16,
            28 => U16,
            code => refuse!(Unsupported, "element type {code} is not supported"),
        })
    }

    pub(super) fn is_complex(&self) -> bool {
        (9..=11).contains(&self.dtype)
    }

    /// Whether, for the example inputs, the elements lie in row-major order with no gaps when the axes are so ordered.
    pub(super) fn is_dense_in(&self, order: impl DoubleEndedIterator<Item = usize>) -> bool {
        let next = |stride: i64, axis: usize| match self.sizes.get(axis)?.example()? {
            1 => Some(stride),
            length => {
                stride.checked_mul(length).filter(|_| self.strides.get(axis).and_then(Size::example) == Some(stride))
            }
        };
        order.rev().try_fold(1, next).is_some()
    }

    pub(super) fn is_contiguous(&self) -> bool {
        self.is_dense_in(0..self.sizes.len())
    }
}

/// The list of an archive's weights, or of its constants.
#[derive(Deserialize)]
pub(super) struct Payloads {
    pub config: HashMap<String, Payload>,
}

#[derive(Deserialize, PartialEq, Eq, Hash)]
pub(super) struct Payload {
    pub path_name: String,
    pub use_pickle: bool,
    pub tensor_meta: Option<TensorMeta>,
}
