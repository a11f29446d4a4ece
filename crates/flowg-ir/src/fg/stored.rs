//! The graph section of format version 1.
//!
//! Postcard does not describe itself, so these types are the format: fields keep their order, and a
//! new variant goes last. Types and operations are stored in their text spelling, so that adding
//! one changes nothing here.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::tables::{self, Declared, Definition, Tables, definitions};
use crate::text::op;
use crate::text::scan::Scanner;
use crate::{
    self as ir, Bindings, Builder, Bytes, DType, Error, ErrorKind, MetadataValue, Module, Result, Value, verify,
};

#[derive(Serialize, Deserialize)]
pub(super) struct Graph {
    metadata: Vec<(String, Entry)>,
    symbols: Vec<(String, i64, Option<i64>)>,
    codecs: Vec<Codec>,
    constants: Vec<Constant>,
    states: Vec<(String, String)>,
    shared: Vec<Shared>,
    functions: Vec<Function>,
}

#[derive(Serialize, Deserialize)]
enum Entry {
    Int(i64),
    Float(f64),
    Text(String),
    Bool(bool),
    Ints(Vec<i64>),
    Floats(Vec<f64>),
    Texts(Vec<String>),
    Bytes(Vec<u8>),
}

#[derive(Serialize, Deserialize)]
struct Codec {
    name: String,
    bytes: usize,
    code: Field,
    scale: Vec<Field>,
    offset: Vec<Field>,
    offset_sign: f32,
}

#[derive(Serialize, Deserialize)]
struct Field {
    kind: Kind,
    pieces: Vec<(u32, Vec<u32>)>,
}

#[derive(Serialize, Deserialize)]
enum Kind {
    Unsigned(i32),
    Signed,
    F16,
    BF16,
    F32,
    Table(Vec<f32>),
    Codebook { length: usize, values: Vec<f32>, order: Vec<u32> },
}

#[derive(Serialize, Deserialize)]
struct Constant {
    name: String,
    ty: String,
    codec: Option<usize>,
    offset: usize,
    len: usize,
}

#[derive(Serialize, Deserialize)]
enum Shared {
    Custom(Custom),
    Body(Function),
}

#[derive(Serialize, Deserialize)]
struct Custom {
    name: String,
    attributes: Vec<(String, Entry)>,
    operands: Vec<String>,
    results: Vec<String>,
    kernel: Option<Kernel>,
    body: Option<Function>,
}

#[derive(Serialize, Deserialize)]
enum Kernel {
    Wgsl(String),
    SpirV(Vec<u32>),
}

#[derive(Serialize, Deserialize)]
struct Function {
    name: String,
    steps: Vec<Step>,
    outputs: Vec<(String, u32)>,
}

#[derive(Serialize, Deserialize)]
enum Step {
    Input { name: String, ty: String },
    Node { op: String, attributes: String, operands: Vec<(u32, Wire)>, origin: String },
}

#[derive(Serialize, Deserialize)]
enum Wire {
    Read,
    Move,
    BorrowMut,
}

/// Converts between two enums whose listed variants have the same names and contents.
macro_rules! mirror {
    ($value:expr, $from:ident => $to:ident: $($variant:ident $(($inner:ident))?),+) => {
        match $value { $($from::$variant $(($inner))? => $to::$variant $(($inner))?,)+ }
    };
}

fn malformed(place: impl ToString, cause: &str) -> Error {
    Error::new(ErrorKind::Format, place, cause)
}

fn parse_all<T>(text: &str, parse: impl FnOnce(&mut Scanner<'_>) -> Result<T>) -> Result<T> {
    let value = crate::text::parse_all(text, parse);
    value.map_err(|error| malformed(format!("{:?}", text.chars().take(60).collect::<String>()), error.cause()))
}

fn parse_type(text: &str) -> Result<ir::Type> {
    parse_all(text, |scanner| scanner.ty())
}

fn store_entries(metadata: &ir::Metadata) -> Vec<(String, Entry)> {
    let store = |value| mirror!(value, MetadataValue => Entry: Int(v), Float(v), Text(v), Bool(v), Ints(v), Floats(v), Texts(v), Bytes(v));
    metadata.iter().map(|(key, value)| (key.into(), store(value.clone()))).collect()
}

fn restore_entries(entries: Vec<(String, Entry)>) -> ir::Metadata {
    let restore = |entry| mirror!(entry, Entry => MetadataValue: Int(v), Float(v), Text(v), Bool(v), Ints(v), Floats(v), Texts(v), Bytes(v));
    let mut metadata = ir::Metadata::new();
    entries.into_iter().for_each(|(key, entry)| metadata.set(key, restore(entry)));
    metadata
}

impl Graph {
    /// `offsets` places each constant in the weights.
    pub(super) fn new(module: &Module, offsets: &[usize]) -> Self {
        let tables = Tables::new(module);
        let constant = |(index, constant): (usize, &ir::Constant)| Constant {
            name: constant.name().into(),
            ty: constant.ty().to_string(),
            codec: tables.codec_of[index],
            offset: offsets[index],
            len: constant.data().len(),
        };
        let shared = |shared: &tables::Shared<'_>| match shared {
            tables::Shared::Custom(_, custom) => Shared::Custom(Custom::new(custom, &tables)),
            tables::Shared::Body(_, body) => Shared::Body(Function::new(body, &tables)),
        };
        Self {
            metadata: store_entries(module.metadata()),
            symbols: module.symbols().iter().map(|symbol| (symbol.name().into(), symbol.min(), symbol.max())).collect(),
            codecs: tables.codecs.iter().map(|codec| Codec::new(codec)).collect(),
            constants: module.constants().iter().enumerate().map(constant).collect(),
            states: module.states().iter().map(|state| (state.name().into(), state.ty().to_string())).collect(),
            shared: tables.shared.iter().map(shared).collect(),
            functions: module.functions().iter().map(|function| Function::new(function, &tables)).collect(),
        }
    }

    pub(super) fn restore(self, weights: &Bytes) -> Result<Module> {
        let mut module = Module::new();
        *module.metadata_mut() = restore_entries(self.metadata);
        for (name, min, max) in self.symbols {
            module.add_symbol(ir::Symbol::new(&name, min, max)?)?;
        }
        let codecs = self.codecs.into_iter().map(|codec| codec.restore().map(Arc::new)).collect::<Result<Vec<_>>>()?;
        for constant in self.constants {
            module.add_constant(constant.restore(&codecs, weights)?);
        }
        for (name, ty) in self.states {
            module.add_state(name, parse_type(&ty)?);
        }
        verify::states(&module)?;
        let mut declared = Declared::default();
        for shared in self.shared {
            match shared {
                Shared::Custom(custom) => declared.customs.push(Arc::new(custom.restore(&mut module, &declared)?)),
                Shared::Body(body) => declared.bodies.push(ir::Body::new(body.restore(&mut module, &declared)?)?),
            }
        }
        for function in self.functions {
            let function = function.restore(&mut module, &declared)?;
            module.add_function(function)?;
        }
        Ok(module)
    }
}

impl Codec {
    fn new(codec: &ir::Codec) -> Self {
        Self {
            name: codec.name().into(),
            bytes: codec.bytes(),
            code: Field::new(codec.code()),
            scale: codec.scale().iter().map(Field::new).collect(),
            offset: codec.offset().iter().map(Field::new).collect(),
            offset_sign: codec.offset_sign(),
        }
    }

    fn restore(self) -> Result<ir::Codec> {
        let fields = |fields: Vec<Field>| fields.into_iter().map(Field::restore).collect::<Result<Vec<_>>>();
        ir::Codec::new(self.name, self.bytes, self.code.restore()?, fields(self.scale)?)?
            .with_offset(self.offset_sign, fields(self.offset)?)
    }
}

impl Field {
    fn new(field: &ir::Field) -> Self {
        let kind = match field.kind() {
            ir::FieldKind::Unsigned { zero } => Kind::Unsigned(*zero),
            ir::FieldKind::Signed => Kind::Signed,
            ir::FieldKind::F16 => Kind::F16,
            ir::FieldKind::BF16 => Kind::BF16,
            ir::FieldKind::F32 => Kind::F32,
            ir::FieldKind::Table(values) => Kind::Table(values.to_vec()),
            ir::FieldKind::Codebook(book) => {
                Kind::Codebook { length: book.length(), values: book.values().to_vec(), order: book.order().to_vec() }
            }
        };
        Self { kind, pieces: field.pieces().iter().map(|piece| (piece.width(), piece.at().to_vec())).collect() }
    }

    fn restore(self) -> Result<ir::Field> {
        let kind = match self.kind {
            Kind::Unsigned(zero) => ir::FieldKind::Unsigned { zero },
            Kind::Signed => ir::FieldKind::Signed,
            Kind::F16 => ir::FieldKind::F16,
            Kind::BF16 => ir::FieldKind::BF16,
            Kind::F32 => ir::FieldKind::F32,
            Kind::Table(values) => ir::FieldKind::Table(values.into()),
            Kind::Codebook { length, values, order } => ir::Codebook::new(length, values).in_order(order).into(),
        };
        ir::Field::new(kind, self.pieces.into_iter().map(|(width, at)| ir::Piece::new(width, at)).collect::<Vec<_>>())
    }
}

impl Constant {
    fn restore(self, codecs: &[Arc<ir::Codec>], weights: &Bytes) -> Result<ir::Constant> {
        let fail = |cause| malformed(format!("constant {:?}", self.name), cause);
        let end = self.offset.checked_add(self.len).filter(|&end| end <= weights.len());
        let data = weights.slice(self.offset..end.ok_or_else(|| fail("its data lies past the end of the file"))?);
        let ty = parse_type(&self.ty)?;
        let shape = ty.eval(&Bindings::new())?;
        match self.codec.map(|index| codecs.get(index)) {
            None => Ok(ir::Constant::new(self.name, ir::Tensor::from_bytes(ty.dtype(), shape, data)?)),
            Some(Some(codec)) if ty.dtype() == DType::F32 => {
                ir::Constant::encoded(self.name, &shape, codec.clone(), data)
            }
            Some(_) => Err(fail("its codec is missing, or it is encoded but not f32")),
        }
    }
}

impl Custom {
    fn new(custom: &ir::CustomOp, tables: &Tables<'_>) -> Self {
        use ir::CustomKernel;
        Self {
            name: custom.name().into(),
            attributes: store_entries(custom.attributes()),
            operands: custom.operands().iter().map(ToString::to_string).collect(),
            results: custom.results().iter().map(ToString::to_string).collect(),
            kernel: custom.kernel().cloned().map(|kernel| mirror!(kernel, CustomKernel => Kernel: Wgsl(v), SpirV(v))),
            body: custom.body().map(|body| Function::new(body, tables)),
        }
    }

    fn restore(self, module: &mut Module, declared: &Declared) -> Result<ir::CustomOp> {
        use ir::CustomKernel;
        let types = |texts: &[String]| texts.iter().map(|text| parse_type(text)).collect::<Result<Vec<_>>>();
        let mut custom = ir::CustomOp::new(self.name, types(&self.operands)?, types(&self.results)?)
            .with_attributes(restore_entries(self.attributes));
        if let Some(kernel) = self.kernel {
            custom = custom.with_kernel(mirror!(kernel, Kernel => CustomKernel: Wgsl(v), SpirV(v)));
        }
        match self.body {
            Some(body) => custom.with_body(body.restore(module, declared)?),
            None => Ok(custom),
        }
    }
}

impl Function {
    fn new(function: &ir::FunctionGraph, tables: &Tables<'_>) -> Self {
        use ir::Wire as IrWire;
        let operand =
            |(value, wire): (&Value, &IrWire)| (value.0, mirror!(wire, IrWire => Wire: Read, Move, BorrowMut));
        let step = |definition| match definition {
            Definition::Input(name, value) => Step::Input { name: name.into(), ty: function.ty(value).to_string() },
            Definition::Node(node) => Step::Node {
                op: node.op().name().into(),
                attributes: op::attributes(node.op(), tables),
                operands: node.operands().iter().zip(node.wires()).map(operand).collect(),
                origin: node.origin().into(),
            },
        };
        Self {
            name: function.name().into(),
            steps: definitions(function).into_iter().map(step).collect(),
            outputs: function.outputs().iter().map(|(name, value)| (name.clone(), value.0)).collect(),
        }
    }

    fn restore(self, module: &mut Module, declared: &Declared) -> Result<ir::FunctionGraph> {
        use ir::Wire as IrWire;
        let mut b = Builder::new(module, self.name);
        for step in self.steps {
            match step {
                Step::Input { name, ty } => _ = b.input(name, parse_type(&ty)?),
                Step::Node { op: name, attributes, operands, origin } => {
                    let unknown = || malformed("", &format!("operation {name:?} is unknown to this version of flowg"));
                    let op =
                        parse_all(&attributes, |s| op::parse(&name, s, b.module(), declared)?.ok_or_else(unknown))?;
                    let operand = |(value, wire)| (Value(value), mirror!(wire, Wire => IrWire: Read, Move, BorrowMut));
                    let (operands, wires): (Vec<_>, Vec<_>) = operands.into_iter().map(operand).unzip();
                    b.set_origin(origin);
                    b.push_wired(op, &operands, &wires)?;
                }
            }
        }
        self.outputs.into_iter().for_each(|(name, value)| b.output(name, Value(value)));
        b.finish()
    }
}
