//! Printing a module.

use std::fmt::{self, Display, Formatter, Write};

use super::VERSION;
use super::op::{attributes, spell_f32, spell_f64};
use crate::tables::{Definition, Shared, Tables, definitions};
use crate::tensor::{read_float, read_int};
use crate::{
    Codec, Constant, CustomKernel, CustomOp, DType, Field, FieldKind, FunctionGraph, Metadata, MetadataValue, Module,
    Node, Wire,
};

/// Constants and lists up to this length are always printed, and constants as numbers.
const SMALL: usize = 64;

pub(super) struct Printer<'m> {
    module: &'m Module,
    tables: Tables<'m>,
    with_bulk: bool,
}

fn joined<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn hex(f: &mut Formatter<'_>, bytes: &[u8]) -> fmt::Result {
    f.write_char('"')?;
    bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))?;
    f.write_char('"')
}

impl Display for Printer<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "flowg {VERSION}")?;
        self.entries(f, "metadata", self.module.metadata())?;
        for symbol in self.module.symbols() {
            let max = symbol.max().map(|max| format!(" max={max}")).unwrap_or_default();
            writeln!(f, "symbol {} min={}{max}", symbol.name(), symbol.min())?;
        }
        for (index, layout) in self.tables.codecs.iter().enumerate() {
            codec(f, index, layout)?;
        }
        for (index, constant) in self.module.constants().iter().enumerate() {
            self.constant(f, index, constant)?;
        }
        for (index, state) in self.module.states().iter().enumerate() {
            writeln!(f, "state @{index} {:?} : {}", state.name(), state.ty())?;
        }
        for &shared in &self.tables.shared {
            match shared {
                Shared::Custom(index, custom) => self.custom(f, index, custom)?,
                Shared::Body(index, body) => write!(f, "\nbody @{index} ").and_then(|()| self.function(f, "", body))?,
            }
        }
        self.module
            .functions()
            .iter()
            .try_for_each(|function| writeln!(f).and_then(|()| self.function(f, "", function)))
    }
}

impl<'m> Printer<'m> {
    pub(super) fn new(module: &'m Module, with_bulk: bool) -> Self {
        Self { module, tables: Tables::new(module), with_bulk }
    }

    fn omits(&self, len: usize) -> bool {
        !self.with_bulk && len > SMALL
    }

    fn entries(&self, f: &mut Formatter<'_>, keyword: &str, metadata: &Metadata) -> fmt::Result {
        for (key, value) in metadata.iter() {
            write!(f, "{keyword} {key:?} = ")?;
            match value {
                MetadataValue::Int(value) => write!(f, "int {value}"),
                MetadataValue::Float(value) => write!(f, "float {}", spell_f64(*value)),
                MetadataValue::Bool(value) => write!(f, "bool {value}"),
                MetadataValue::Text(text) if !self.omits(text.len() / SMALL) => write!(f, "text {text:?}"),
                MetadataValue::Ints(list) if !self.omits(list.len()) => write!(f, "ints {list:?}"),
                MetadataValue::Floats(list) if !self.omits(list.len()) => {
                    write!(f, "floats [{}]", joined(list.iter().copied().map(spell_f64)))
                }
                MetadataValue::Texts(list) if !self.omits(list.len()) => write!(f, "texts {list:?}"),
                MetadataValue::Bytes(list) if !self.omits(list.len()) => {
                    write!(f, "bytes ").and_then(|()| hex(f, list))
                }
                _ => write!(f, "omitted"),
            }?;
            writeln!(f)?;
        }
        Ok(())
    }

    fn constant(&self, f: &mut Formatter<'_>, index: usize, constant: &Constant) -> fmt::Result {
        write!(f, "constant @{index} {:?} : {}", constant.name(), constant.ty())?;
        if let Some(codec) = self.tables.codec_of[index] {
            write!(f, " codec @{codec}")?;
        }
        let (dtype, elements) = (constant.ty().dtype(), constant.shape().iter().product());
        if self.omits(elements) {
            return writeln!(f, " = omitted");
        }
        let number = |bytes: &[u8]| match dtype {
            DType::Bool if bytes[0] > 1 => None,
            _ if !dtype.is_float() => Some(read_int(dtype, bytes).to_string()),
            _ if read_float(dtype, bytes).is_nan() => None,
            DType::F64 => Some(spell_f64(read_float(dtype, bytes))),
            _ => Some(spell_f32(read_float(dtype, bytes) as f32)),
        };
        let numbers = (constant.codec().is_none() && elements <= SMALL)
            .then(|| constant.data().chunks_exact(dtype.bytes()).map(number).collect::<Option<Vec<_>>>());
        match numbers.flatten() {
            Some(numbers) => writeln!(f, " = [{}]", joined(numbers)),
            None => write!(f, " = bytes ").and_then(|()| hex(f, constant.data())).and_then(|()| writeln!(f)),
        }
    }

    fn custom(&self, f: &mut Formatter<'_>, index: usize, custom: &CustomOp) -> fmt::Result {
        let (operands, results) = (joined(custom.operands()), joined(custom.results()));
        writeln!(f, "\ncustom @{index} {:?} ({operands}) -> ({results}) {{", custom.name())?;
        self.entries(f, "  attribute", custom.attributes())?;
        match custom.kernel() {
            Some(CustomKernel::Wgsl(source)) => writeln!(f, "  wgsl {source:?}")?,
            Some(CustomKernel::SpirV(words)) => writeln!(f, "  spirv {words:?}")?,
            None => {}
        }
        custom.body().into_iter().try_for_each(|body| self.function(f, "  ", body))?;
        writeln!(f, "}}")
    }

    fn function(&self, f: &mut Formatter<'_>, indent: &str, function: &FunctionGraph) -> fmt::Result {
        writeln!(f, "{indent}function {:?} {{", function.name())?;
        for definition in definitions(function) {
            write!(f, "{indent}  ")?;
            match definition {
                Definition::Input(name, value) => {
                    writeln!(f, "%{} = input {name:?} : {}", value.index(), function.ty(value))
                }
                Definition::Node(node) => self.node(f, function, node),
            }?;
        }
        for (name, value) in function.outputs() {
            writeln!(f, "{indent}  output {name:?} %{}", value.index())?;
        }
        writeln!(f, "{indent}}}")
    }

    fn node(&self, f: &mut Formatter<'_>, function: &FunctionGraph, node: &Node) -> fmt::Result {
        let results = joined(node.results().iter().map(|value| format!("%{}", value.index())));
        let operands = joined(node.operands().iter().zip(node.wires()).map(|(value, wire)| match wire {
            Wire::Read => format!("%{}", value.index()),
            _ => format!("{wire} %{}", value.index()),
        }));
        write!(f, "{results}{}{}({operands})", if results.is_empty() { "" } else { " = " }, node.op().name())?;
        let types = joined(node.results().iter().map(|&value| function.ty(value)));
        for (prefix, part) in [(" ", attributes(node.op(), &self.tables)), (" : ", types)] {
            if !part.is_empty() {
                write!(f, "{prefix}{part}")?;
            }
        }
        if node.origin().is_empty() { writeln!(f) } else { writeln!(f, " from {:?}", node.origin()) }
    }
}

fn codec(f: &mut Formatter<'_>, index: usize, codec: &Codec) -> fmt::Result {
    writeln!(f, "codec @{index} {:?} bytes={} {{", codec.name(), codec.bytes())?;
    field(f, "code", codec.code())?;
    codec.scale().iter().try_for_each(|factor| field(f, "scale", factor))?;
    let role = if codec.offset_sign() < 0.0 { "minus" } else { "plus" };
    codec.offset().iter().try_for_each(|factor| field(f, role, factor))?;
    writeln!(f, "}}")
}

fn field(f: &mut Formatter<'_>, role: &str, field: &Field) -> fmt::Result {
    let kind = match field.kind() {
        FieldKind::Unsigned { zero } => format!("unsigned zero={zero}"),
        FieldKind::Signed => "signed".into(),
        FieldKind::F16 => "f16".into(),
        FieldKind::BF16 => "bf16".into(),
        FieldKind::F32 => "f32".into(),
        FieldKind::Table(values) => format!("table [{}]", joined(values.iter().copied().map(spell_f32))),
        FieldKind::Codebook(book) => {
            let values = joined(book.values().iter().copied().map(spell_f32));
            let order = if book.order().is_empty() { String::new() } else { format!(" order={:?}", book.order()) };
            format!("codebook length={} [{values}]{order}", book.length())
        }
    };
    let pieces = joined(field.pieces().iter().map(|piece| format!("{} at {:?}", piece.width(), piece.at())));
    writeln!(f, "  {role} {kind} ({pieces})")
}
