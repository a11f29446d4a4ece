//! One ONNX node as its lowering sees it: inputs, attributes and version.
//!
//! A missing input or an attribute of the wrong type is a fault that the tracer keeps, like any other.

use std::rc::Rc;

use flowg_io::Narrow;
use flowg_ir::{DType, Tensor};
use onnx_protobuf::attribute_proto::AttributeType;
use onnx_protobuf::{AttributeProto, GraphProto, NodeProto};

use super::Result;
use super::tensors::Element;
use super::walk::Scope;
use crate::error::{Fault, refuse, require};
use crate::formula::axis_of;
use flowg_ir::trace::{Expr, Tracer};

/// What a name in a graph stands for.
#[derive(Clone)]
pub(super) enum Item<'g> {
    Tensor(Expr<'g>),
    /// Codes, one in each `u8`.
    Narrow(Narrow, Expr<'g>),
    Sequence(Rc<Vec<Expr<'g>>>),
    /// An input that is left out, or an empty optional. A full optional is its contents.
    Absent,
}

impl<'g> Item<'g> {
    pub(super) fn new(element: Element, x: Expr<'g>) -> Self {
        if let Element::Narrow(narrow) = element { Self::Narrow(narrow, x) } else { Self::Tensor(x) }
    }

    pub(super) fn constant(tracer: &'g Tracer, name: &str, (element, tensor): (Element, Tensor)) -> Self {
        Self::new(element, tracer.constant(name, tensor))
    }

    /// The element type and the storage of a tensor of any type.
    pub(super) fn stored(&self) -> Result<(Element, Expr<'g>)> {
        match self {
            Self::Tensor(x) => Ok((Element::Plain(x.dtype()), *x)),
            Self::Narrow(narrow, codes) => Ok((Element::Narrow(*narrow), *codes)),
            Self::Sequence(_) => refuse!(Malformed, "a sequence stands where a tensor must"),
            Self::Absent => refuse!(Malformed, "a tensor is missing"),
        }
    }

    pub(super) fn tensor(&self) -> Result<Expr<'g>> {
        match self.stored()? {
            (Element::Plain(_), x) => Ok(x),
            (element, _) => refuse!(Unsupported, "{element} cannot be computed with; cast or dequantize it first"),
        }
    }
}

#[derive(Clone)]
pub(super) struct Node<'g> {
    pub tracer: &'g Tracer,
    pub scope: Rc<Scope<'g>>,
    pub proto: &'g NodeProto,
    /// The version of the operator set that the node's domain is imported at.
    pub version: i64,
    pub items: Vec<Item<'g>>,
    pub attributes: Vec<(&'g str, &'g AttributeProto)>,
}

impl<'g> Node<'g> {
    pub(super) fn item(&self, index: usize) -> Item<'g> {
        self.items.get(index).cloned().unwrap_or(Item::Absent)
    }

    /// The same node with other items as some of its inputs.
    pub(super) fn with_inputs(&self, others: impl IntoIterator<Item = (usize, Item<'g>)>) -> Self {
        let mut node = self.clone();
        for (index, other) in others {
            node.items.resize(node.items.len().max(index + 1), Item::Absent);
            node.items[index] = other;
        }
        node
    }

    /// `x` as `dtype`. The nodes that follow can still have an f16 value as it was before.
    pub(super) fn rounded(&self, x: Expr<'g>, dtype: DType) -> Expr<'g> {
        let rounded = x.cast(dtype);
        if (x.dtype(), dtype) == (DType::F32, DType::F16) && (!x.is_constant() || x.is_dequantized()) {
            self.scope.import.unrounded.borrow_mut().insert(rounded.id(), x);
        }
        rounded
    }

    /// What `x` was [rounded](Self::rounded) from, or else `x`.
    pub(super) fn unrounded(&self, x: Expr<'g>) -> Expr<'g> {
        self.scope.import.unrounded.borrow().get(&x.id()).copied().unwrap_or(x)
    }

    pub(super) fn has(&self, index: usize) -> bool {
        !matches!(self.item(index), Item::Absent)
    }

    pub(super) fn input(&self, index: usize) -> Expr<'g> {
        self.item(index).tensor().unwrap_or_else(|fault| {
            self.tracer.fail(fault.within(format_args!("input {index}")));
            self.tracer.placeholder()
        })
    }

    pub(super) fn optional(&self, index: usize) -> Option<Expr<'g>> {
        self.has(index).then(|| self.input(index))
    }

    /// An optional input, for which an empty tensor also means none.
    pub(super) fn filled(&self, index: usize) -> Option<Expr<'g>> {
        self.optional(index).filter(|x| x.elements().as_const() != Some(0))
    }

    /// An input that lists axes or sizes, if only a run can tell them and that is left to the device.
    pub(super) fn computed(&self, index: usize) -> Option<Expr<'g>> {
        let list = self.optional(index).filter(|_| self.scope.import.computes_axes)?;
        let is_short = list.elements().as_const().is_some_and(|count| count <= 32);
        (is_short && list.is_undetermined()).then_some(list)
    }

    pub(super) fn inputs(&self) -> Vec<Expr<'g>> {
        (0..self.items.len().max(1)).map(|index| self.input(index)).collect()
    }

    pub(super) fn sequence(&self, index: usize) -> Result<Rc<Vec<Expr<'g>>>> {
        match self.item(index) {
            Item::Sequence(tensors) => Ok(tensors),
            _ => refuse!(Malformed, "input {index} must be a sequence"),
        }
    }

    /// Whether the node names output `index`.
    pub(super) fn wants(&self, index: usize) -> bool {
        self.proto.output.get(index).is_some_and(|name| !name.is_empty())
    }

    pub(super) fn attribute(&self, name: &str, kind: AttributeType) -> Option<&'g AttributeProto> {
        let (_, attribute) = self.attributes.iter().find(|(known, _)| *known == name)?;
        let found = attribute.type_.enum_value_or_default();
        if found != kind && found != AttributeType::UNDEFINED {
            self.tracer.fail(Fault::Malformed(format!("attribute {name:?} must be {kind:?}, not {found:?}")));
        }
        Some(attribute)
    }

    pub(super) fn maybe_int(&self, name: &str) -> Option<i64> {
        self.attribute(name, AttributeType::INT).map(|attribute| attribute.i)
    }

    pub(super) fn int(&self, name: &str, default: i64) -> i64 {
        self.maybe_int(name).unwrap_or(default)
    }

    pub(super) fn required_int(&self, name: &str) -> Result<i64> {
        self.maybe_int(name).ok_or_else(|| Fault::Malformed(format!("attribute {name:?} is missing")))
    }

    /// A count, from 1 to below 2^31.
    pub(super) fn positive(&self, name: &str, default: Option<i64>) -> Result<i64> {
        let value = default.map_or_else(|| self.required_int(name), |default| Ok(self.int(name, default)))?;
        require!(
            (1..=i32::MAX.into()).contains(&value),
            "attribute {name:?} must be positive and below 2^31, not {value}"
        );
        Ok(value)
    }

    pub(super) fn flag(&self, name: &str) -> bool {
        self.int(name, 0) != 0
    }

    pub(super) fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        axis_of(self.int("axis", default), rank)
    }

    pub(super) fn maybe_float(&self, name: &str) -> Option<f64> {
        self.attribute(name, AttributeType::FLOAT).map(|attribute| attribute.f.into())
    }

    pub(super) fn float(&self, name: &str, default: f32) -> f64 {
        self.maybe_float(name).unwrap_or(default.into())
    }

    pub(super) fn ints(&self, name: &str) -> Option<Vec<i64>> {
        self.attribute(name, AttributeType::INTS).map(|attribute| attribute.ints.clone())
    }

    pub(super) fn floats(&self, name: &str) -> Option<Vec<f64>> {
        self.attribute(name, AttributeType::FLOATS).map(|list| list.floats.iter().map(|&value| value.into()).collect())
    }

    /// A list that older versions hold in an attribute, and newer ones take as an input.
    pub(super) fn list(&self, name: &str, index: usize) -> Result<Option<Vec<i64>>> {
        self.optional(index).map_or_else(|| Ok(self.ints(name)), |x| x.ints().map(Some))
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        self.attribute(name, AttributeType::STRING).map(|attribute| String::from_utf8_lossy(&attribute.s).into())
    }

    pub(super) fn required_text(&self, name: &str) -> Result<String> {
        self.text(name).ok_or_else(|| Fault::Malformed(format!("attribute {name:?} is missing")))
    }

    /// One of the words in `choices`, of which the first is the default.
    pub(super) fn choice(&self, name: &str, choices: &[&'static str]) -> Result<&'static str> {
        let Some(text) = self.text(name) else { return Ok(choices[0]) };
        match choices.iter().find(|choice| **choice == text) {
            Some(choice) => Ok(choice),
            None => refuse!(Malformed, "attribute {name:?} is {text:?}, but must be one of {}", choices.join(", ")),
        }
    }

    /// An attribute that names one of the IR's element types.
    pub(super) fn dtype(&self, name: &str, default: DType) -> Result<DType> {
        match self.maybe_int(name).filter(|&code| code != 0).map(Element::from_code).transpose()? {
            None => Ok(default),
            Some(Element::Plain(dtype)) => Ok(dtype),
            Some(element) => refuse!(Unsupported, "attribute {name:?} cannot be {element}"),
        }
    }

    pub(super) fn graph(&self, name: &str) -> Result<&'g GraphProto> {
        let graph = self.attribute(name, AttributeType::GRAPH).and_then(|attribute| attribute.g.as_ref());
        graph.ok_or_else(|| Fault::Malformed(format!("attribute {name:?} is missing")))
    }

    /// Lowers a subgraph, which sees the names around this node.
    pub(super) fn run(&self, graph: &'g GraphProto, arguments: Vec<Item<'g>>) -> Result<Vec<Item<'g>>> {
        self.tracer.check()?;
        let results = self.scope.subgraph(graph, arguments);
        self.tracer.set_origin(super::walk::name_of(self.proto));
        results
    }
}
