//! The inputs and outputs of the main graph.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use flowg_io::Datum;
use flowg_ir::{Bindings, DType, Dim, Symbol, Tensor, Type};
use onnx_protobuf::tensor_shape_proto::dimension::Value::{DimParam, DimValue};
use onnx_protobuf::type_proto::Value::{OptionalType, SequenceType, TensorType};
use onnx_protobuf::{TypeProto, ValueInfoProto};

use super::Result;
use super::node::Item;
use super::ops::{decode, exact_codes};
use super::tensors::Element;
use crate::error::{Fault, refuse, require};
use flowg_ir::trace::{Expr, Tracer};

/// An input or an output, as the model declares it.
#[derive(Clone, Debug)]
pub struct Port {
    name: String,
    pub(super) declared: TypeProto,
    /// The declared shape, if the port is a tensor and has one.
    shape: Option<Vec<Dim>>,
    has_default: bool,
}

impl Port {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its type, if it is a tensor of known rank with one of the IR's element types.
    pub fn ty(&self) -> Option<Type> {
        match self.element()? {
            Element::Plain(dtype) => Some(Type::new(dtype, self.shape.as_ref()?)),
            Element::Narrow(_) => None,
        }
    }

    /// Whether an initializer gives its value when a run does not.
    pub fn has_default(&self) -> bool {
        self.has_default
    }

    fn element(&self) -> Option<Element> {
        Element::from_code(self.declared.tensor_type().elem_type.into()).ok()
    }

    /// Whether it is neither a sequence, an optional nor of a narrow type.
    pub(super) fn is_plain(&self) -> bool {
        self.declared.value.is_none() || matches!(self.element(), Some(Element::Plain(_)))
    }

    /// The standard's code of its element type, if that is narrow.
    pub(super) fn narrow_code(&self) -> Option<i64> {
        matches!(self.element()?, Element::Narrow(_)).then(|| self.declared.tensor_type().elem_type.into())
    }

    /// The input for any value, with the symbols in `fixed` replaced. If `widened`, narrow values come as f32.
    pub(super) fn dynamic<'g>(&self, tracer: &'g Tracer, fixed: &Bindings, widened: bool) -> Result<Item<'g>> {
        let input = |ty: Type| {
            tracer.input(&self.name, ty.map_dims(|dim| dim.substitute(|symbol| fixed.get(symbol).map(Dim::from))), None)
        };
        match (self.element(), &self.shape) {
            (Some(Element::Plain(dtype)), Some(shape)) => Ok(Item::Tensor(input(Type::new(dtype, shape)))),
            (Some(Element::Narrow(narrow)), Some(shape)) if widened => {
                Ok(Item::Narrow(narrow, exact_codes(input(Type::new(DType::F32, shape)), narrow)))
            }
            _ => refuse!(Undetermined, "input {self} is no plain tensor of known rank"),
        }
    }

    /// The input for any value of the declared shape or, if it `is_fixed`, of its default's.
    pub(super) fn with_default<'g>(
        &self,
        tracer: &'g Tracer,
        fixed: &Bindings,
        default: &Tensor,
        is_fixed: bool,
    ) -> Item<'g> {
        let declared = self.ty().map(|ty| ty.map_dims(|dim| dim.substitute(|symbol| fixed.get(symbol).map(Dim::from))));
        let ty = declared.filter(|_| !is_fixed).unwrap_or_else(|| default.ty());
        let value = (ty == default.ty()).then(|| default.clone());
        Item::Tensor(tracer.input(&self.name, ty, value))
    }

    /// The input for one value, whose tensors are added to `tensors`.
    pub(super) fn specialized<'g>(
        &self,
        tracer: &'g Tracer,
        datum: &Datum,
        tensors: &mut Vec<Tensor>,
    ) -> Result<Item<'g>> {
        require!(
            accepts(&self.declared, datum),
            "input {:?} must be {}, but {datum} was given",
            self.name,
            self.describe()
        );
        let mut input = |name: &str, tensor: &Tensor| {
            tensors.push(tensor.clone());
            tracer.input(name, tensor.ty(), Some(tensor.clone()))
        };
        Ok(match contents(datum) {
            Some(Datum::Tensor(tensor)) => Item::Tensor(input(&self.name, tensor)),
            Some(Datum::Narrow(narrow, codes)) => Item::Narrow(*narrow, input(&self.name, codes)),
            Some(Datum::Sequence(members)) => {
                let member = |(index, tensor)| input(&format!("{}[{index}]", self.name), tensor);
                Item::Sequence(Rc::new(members.iter().enumerate().map(member).collect()))
            }
            _ => Item::Absent,
        })
    }

    /// Adds the tensors of an output to `results`, and tells how to put them together again.
    pub(super) fn output<'g>(
        &self,
        item: Item<'g>,
        widened: bool,
        results: &mut Vec<(String, Expr<'g>)>,
    ) -> Result<Layout> {
        let optional = self.declared.has_optional_type();
        let form = match item {
            Item::Absent if optional => Form::Absent,
            Item::Sequence(members) => {
                results.extend(members.iter().enumerate().map(|(index, x)| (format!("{}[{index}]", self.name), *x)));
                Form::Sequence(members.len())
            }
            item => {
                let (element, x) = item.stored()?;
                let declared = self.element().unwrap_or(element);
                require!(declared == element, "it is declared as {declared}, but the graph gives {element}");
                let widened = widened && self.narrow_code().is_some();
                results.push((self.name.clone(), if widened { decode(&item)? } else { x }));
                Form::Tensor(if widened { Element::Plain(DType::F32) } else { element })
            }
        };
        Ok(Layout { form, optional })
    }

    fn describe(&self) -> String {
        match (self.element(), &self.shape) {
            (Some(element), Some(shape)) => format!("{element}{shape:?}"),
            _ => describe(&self.declared),
        }
    }
}

/// Prints the name and the type.
impl std::fmt::Display for Port {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.name.escape_debug(), self.describe())
    }
}

fn describe(ty: &TypeProto) -> String {
    match &ty.value {
        Some(TensorType(tensor)) => {
            Element::from_code(tensor.elem_type.into()).map_or("?".into(), |e| format!("{e}[...]"))
        }
        Some(SequenceType(sequence)) => format!("sequence of {}", describe(&sequence.elem_type)),
        Some(OptionalType(optional)) => format!("optional {}", describe(&optional.elem_type)),
        _ => "?".into(),
    }
}

fn check_supported(ty: &TypeProto) -> Result<()> {
    match &ty.value {
        None => Ok(()),
        Some(TensorType(tensor)) if tensor.elem_type == 0 => Ok(()),
        Some(TensorType(tensor)) => Element::from_code(tensor.elem_type.into()).map(drop),
        Some(SequenceType(sequence)) => check_supported(&sequence.elem_type),
        Some(OptionalType(optional)) => check_supported(&optional.elem_type),
        _ => refuse!(Unsupported, "maps and sparse tensors are not supported as inputs or outputs"),
    }
}

fn contents(datum: &Datum) -> Option<&Datum> {
    if let Datum::Optional(inner) = datum { inner.as_deref() } else { Some(datum) }
}

fn accepts(ty: &TypeProto, datum: &Datum) -> bool {
    let fits = |ty: &TypeProto, element: Element, tensor: &Tensor| {
        let declared = ty.tensor_type();
        let lengths = declared.shape.as_ref().is_none_or(|shape| {
            let mut axes = shape.dim.iter().zip(tensor.shape());
            shape.dim.len() == tensor.shape().len()
                && axes.all(|(dim, &length)| {
                    !dim.has_dim_value() || dim.dim_value() < 0 || dim.dim_value() == length as i64
                })
        });
        lengths && Element::from_code(declared.elem_type.into()).map_or(true, |wanted| wanted == element)
    };
    match (&ty.value, datum) {
        (Some(OptionalType(optional)), _) => contents(datum).is_none_or(|datum| accepts(&optional.elem_type, datum)),
        (Some(SequenceType(sequence)), Datum::Sequence(members)) => {
            members.iter().all(|member| fits(&sequence.elem_type, Element::Plain(member.dtype()), member))
        }
        (Some(TensorType(_)) | None, Datum::Tensor(tensor)) => fits(ty, Element::Plain(tensor.dtype()), tensor),
        (Some(TensorType(_)) | None, Datum::Narrow(narrow, codes)) => fits(ty, Element::Narrow(*narrow), codes),
        _ => false,
    }
}

#[derive(Clone, Copy)]
enum Form {
    Tensor(Element),
    Sequence(usize),
    Absent,
}

/// How an output is made from the results of the function.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    form: Form,
    optional: bool,
}

impl Layout {
    pub(super) fn is_plain(self) -> bool {
        matches!(self.form, Form::Tensor(Element::Plain(_))) && !self.optional
    }

    pub(super) fn assemble(self, results: &mut impl Iterator<Item = Tensor>) -> Datum {
        let datum = match self.form {
            Form::Tensor(element) => results.next().map(|tensor| element.datum(tensor)),
            Form::Sequence(length) => Some(Datum::Sequence(results.take(length).collect())),
            Form::Absent => None,
        };
        match datum {
            Some(datum) if !self.optional => datum,
            datum => Datum::Optional(datum.map(Box::new)),
        }
    }
}

/// Gives the named and unnamed dimensions of ports their symbols.
#[derive(Default)]
pub(super) struct Namer {
    pub symbols: Vec<Symbol>,
    by_text: HashMap<String, Dim>,
    taken: HashSet<String>,
}

impl Namer {
    /// A new symbol, spelled as much like `text` as the IR allows.
    fn fresh(&mut self, text: &str) -> Result<Dim> {
        let words: Vec<_> =
            text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|w| !w.is_empty()).collect();
        let mut name = words.join("_");
        if !name.starts_with(|c: char| c.is_ascii_alphabetic()) || name == "min" || name == "max" {
            name.insert_str(0, "dim_");
        }
        while !self.taken.insert(name.clone()) {
            name = format!("{name}_{}", self.symbols.len());
        }
        self.symbols.push(Symbol::new(&name, 0, None)?);
        Ok(Dim::symbol(&name))
    }

    pub(super) fn port(&mut self, what: &str, info: &ValueInfoProto, has_default: bool) -> Result<Port> {
        let declared = info.type_.get_or_default().clone();
        check_supported(&declared).map_err(|fault: Fault| fault.within(format_args!("{what} {:?}", info.name)))?;
        let mut shape = declared.tensor_type().shape.as_ref().map(|_| Vec::new());
        for (axis, dim) in declared.tensor_type().shape.dim.iter().enumerate() {
            let length = match &dim.value {
                Some(DimValue(length @ 0..)) => Dim::from(*length),
                Some(DimParam(text)) if self.by_text.contains_key(text) => self.by_text[text].clone(),
                Some(DimParam(text)) if !text.is_empty() => {
                    let symbol = self.fresh(text)?;
                    self.by_text.entry(text.clone()).or_insert(symbol).clone()
                }
                _ => self.fresh(&format!("{}_{axis}", info.name))?,
            };
            shape.get_or_insert_default().push(length);
        }
        Ok(Port { name: info.name.clone(), declared, shape, has_default })
    }
}
