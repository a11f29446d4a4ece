//! Parsing a module. Functions go through the builder, so what is parsed is verified.

use std::collections::HashMap;
use std::sync::Arc;

use super::scan::Scanner;
use super::{VERSION, op};
use crate::interpret::element::{int_range, write_float, write_int};
use crate::tables::Declared;
use crate::{
    Bindings, Body, Builder, Codebook, Codec, Constant, CustomKernel, CustomOp, DType, Error, Field, FieldKind,
    FunctionGraph, Metadata, MetadataValue, Module, Piece, Result, Symbol, Tensor, Value, Wire, verify,
};

const PARENTHESES: [&str; 2] = ["(", ")"];

pub(super) fn module(text: &str) -> Result<Module> {
    let mut parser =
        Parser { s: Scanner::new(text), module: Module::new(), codecs: Vec::new(), declared: Declared::default() };
    if !parser.s.eat("flowg") {
        return Err(parser.s.expected(&format!("`flowg {VERSION}`, the first line of the text form")));
    }
    let version: u32 = parser.s.integer()?;
    if version != VERSION {
        return Err(parser.s.error(format!("this is version {version} of the text form; this flowg reads {VERSION}")));
    }
    while !parser.s.at_end() {
        let start = parser.s.position();
        parser.declaration().map_err(|error| placed(&parser.s, start, error))?;
    }
    verify::states(&parser.module)?;
    Ok(parser.module)
}

/// Gives a line to an error that comes from the IR's own checks.
fn placed(s: &Scanner<'_>, offset: usize, error: Error) -> Error {
    if error.place().starts_with("line ") { error } else { error.within(s.line(offset)) }
}

fn refuse_omitted(s: &mut Scanner<'_>, name: &str) -> Result<()> {
    if s.eat("omitted") {
        return Err(
            s.error(format!("the data of {name:?} was left out of this text; load the model itself or its .fg"))
        );
    }
    Ok(())
}

/// Reads `@N "name"`, where declarations of one kind count up from 0.
fn numbered(s: &mut Scanner<'_>, next: usize) -> Result<String> {
    s.expect("@")?;
    s.expect(&next.to_string())?;
    s.string()
}

struct Parser<'t> {
    s: Scanner<'t>,
    module: Module,
    codecs: Vec<Arc<Codec>>,
    declared: Declared,
}

impl Parser<'_> {
    fn declaration(&mut self) -> Result<()> {
        const WHAT: &str = "metadata, symbol, codec, constant, state, custom, body or function";
        let s = &mut self.s;
        match s.word(WHAT)? {
            "metadata" => entry(s, self.module.metadata_mut())?,
            "symbol" => {
                let (name, min) = (s.word("a name")?, s.key("min")?.integer()?);
                let max = if s.eat("max") { Some(s.expect("=").and_then(|()| s.integer())?) } else { None };
                self.module.add_symbol(Symbol::new(name, min, max)?)?;
            }
            "codec" => self.codecs.push(Arc::new(codec(s, self.codecs.len())?)),
            "constant" => self.constant()?,
            "state" => {
                let name = numbered(s, self.module.states().len())?;
                s.expect(":")?;
                self.module.add_state(name, s.ty()?);
            }
            "custom" => self.custom()?,
            "body" => {
                ["@", &self.declared.bodies.len().to_string(), "function"]
                    .iter()
                    .try_for_each(|part| s.expect(part))?;
                let body = Body::new(self.function()?)?;
                self.declared.bodies.push(body);
            }
            "function" => {
                let function = self.function()?;
                self.module.add_function(function)?;
            }
            _ => return Err(s.expected(WHAT)),
        }
        Ok(())
    }

    fn constant(&mut self) -> Result<()> {
        let s = &mut self.s;
        let name = numbered(s, self.module.constants().len())?;
        s.expect(":")?;
        let ty = s.ty()?;
        let (dtype, shape) = (ty.dtype(), ty.eval(&Bindings::new())?);
        let codec = if s.eat("codec") { Some(s.reference("codec", self.codecs.len())?) } else { None };
        if codec.is_some() && dtype != DType::F32 {
            return Err(s.error("an encoded constant is f32"));
        }
        s.expect("=")?;
        refuse_omitted(s, &name)?;
        let data = match s.eat("bytes") {
            true => s.hex()?,
            false if codec.is_some() => return Err(s.expected("`bytes`")),
            false => s.list(|s| element(s, dtype))?.concat(),
        };
        self.module.add_constant(match codec {
            Some(codec) => Constant::encoded(name, &shape, self.codecs[codec].clone(), data)?,
            None => Constant::new(name, Tensor::from_bytes(dtype, shape, data)?),
        });
        Ok(())
    }

    fn custom(&mut self) -> Result<()> {
        let s = &mut self.s;
        let name = numbered(s, self.declared.customs.len())?;
        let operands = s.delimited(PARENTHESES, Scanner::ty)?;
        s.expect("->")?;
        let results = s.delimited(PARENTHESES, Scanner::ty)?;
        s.expect("{")?;
        let mut attributes = Metadata::new();
        while s.eat("attribute") {
            entry(s, &mut attributes)?;
        }
        let mut custom = CustomOp::new(name, operands, results).with_attributes(attributes);
        if s.eat("wgsl") {
            custom = custom.with_kernel(CustomKernel::Wgsl(s.string()?));
        } else if s.eat("spirv") {
            custom = custom.with_kernel(CustomKernel::SpirV(s.list(Scanner::integer)?));
        }
        if s.eat("function") {
            custom = custom.with_body(self.function()?)?;
        }
        self.declared.customs.push(Arc::new(custom));
        self.s.expect("}")
    }

    fn function(&mut self) -> Result<FunctionGraph> {
        let s = &mut self.s;
        let mut body = Statements {
            b: Builder::new(&mut self.module, s.string()?),
            values: HashMap::new(),
            declared: &self.declared,
        };
        s.expect("{")?;
        while !s.eat("}") {
            let start = s.position();
            body.statement(s).map_err(|error| placed(s, start, error))?;
        }
        body.b.finish()
    }
}

struct Statements<'a, 't> {
    b: Builder<'a>,
    values: HashMap<&'t str, Value>,
    declared: &'a Declared,
}

impl<'t> Statements<'_, 't> {
    fn value(&self, s: &mut Scanner<'t>) -> Result<Value> {
        s.expect("%")?;
        let name = s.word("the name of a value")?;
        self.values.get(name).copied().ok_or_else(|| s.error(format!("%{name} is not defined before its use")))
    }

    fn statement(&mut self, s: &mut Scanner<'t>) -> Result<()> {
        let start = s.position();
        if s.eat("output") {
            let (name, value) = (s.string()?, self.value(s)?);
            self.b.output(name, value);
            return Ok(());
        }
        let mut names = Vec::new();
        while s.eat("%") {
            names.push(s.word("the name of a value")?);
            if !s.eat(",") {
                s.expect("=")?;
                break;
            }
        }
        let results = if s.eat("input") {
            let name = s.string()?;
            s.expect(":")?;
            vec![self.b.input(name, s.ty()?)]
        } else {
            self.node(s)?
        };
        if names.len() != results.len() {
            return Err(s.error_at(start, format!("{} names are given to {} results", names.len(), results.len())));
        }
        for (name, value) in names.into_iter().zip(results) {
            if self.values.insert(name, value).is_some() {
                return Err(s.error_at(start, format!("%{name} is defined twice")));
            }
        }
        Ok(())
    }

    fn node(&mut self, s: &mut Scanner<'t>) -> Result<Vec<Value>> {
        let (start, name) = (s.position(), s.word("an operation")?);
        let operand = |s: &mut Scanner<'t>| {
            let wire = Wire::ALL.iter().find(|wire| s.eat(wire.name())).copied().unwrap_or(Wire::Read);
            Ok((self.value(s)?, wire))
        };
        let (operands, wires): (Vec<_>, Vec<_>) = s.delimited(PARENTHESES, operand)?.into_iter().unzip();
        let op = op::parse(name, s, self.b.module(), self.declared)?;
        let op = op.ok_or_else(|| s.error_at(start, format!("unknown operation {name:?}")))?;
        let mut stated = Vec::new();
        while s.eat(if stated.is_empty() { ":" } else { "," }) {
            stated.push(s.ty()?);
        }
        self.b.set_origin(if s.eat("from") { s.string()? } else { String::new() });
        let results = self.b.push_wired(op, &operands, &wires)?;
        let inferred: Vec<_> = results.iter().map(|&value| self.b.ty(value).clone()).collect();
        if !stated.is_empty() && stated != inferred {
            return Err(s.error_at(start, format!("{name} gives {inferred:?}, not {stated:?}")));
        }
        Ok(results)
    }
}

fn entry(s: &mut Scanner<'_>, metadata: &mut Metadata) -> Result<()> {
    const WHAT: &str = "int, float, bool, text, ints, floats, texts or bytes";
    let key = s.string()?;
    if metadata.get(&key).is_some() {
        return Err(s.error(format!("{key:?} is defined twice")));
    }
    s.expect("=")?;
    refuse_omitted(s, &key)?;
    let value = match s.word(WHAT)? {
        "int" => MetadataValue::Int(s.integer()?),
        "float" => MetadataValue::Float(s.f64()?),
        "bool" => MetadataValue::Bool(s.flag()?),
        "text" => MetadataValue::Text(s.string()?),
        "ints" => MetadataValue::Ints(s.list(Scanner::integer)?),
        "floats" => MetadataValue::Floats(s.list(Scanner::f64)?),
        "texts" => MetadataValue::Texts(s.list(Scanner::string)?),
        "bytes" => MetadataValue::Bytes(s.hex()?),
        _ => return Err(s.expected(WHAT)),
    };
    metadata.set(key, value);
    Ok(())
}

fn element(s: &mut Scanner<'_>, dtype: DType) -> Result<Vec<u8>> {
    let mut bytes = vec![0; dtype.bytes()];
    if dtype.is_float() {
        write_float(dtype, if dtype == DType::F64 { s.f64()? } else { s.f32()?.into() }, &mut bytes);
    } else {
        let (value, (low, high)) = (s.integer()?, int_range(dtype));
        if !(low..=high).contains(&value) {
            return Err(s.error(format!("{value} is not a value of {dtype}")));
        }
        write_int(dtype, value, &mut bytes);
    }
    Ok(bytes)
}

fn codec(s: &mut Scanner<'_>, index: usize) -> Result<Codec> {
    let (name, bytes) = (numbered(s, index)?, s.key("bytes")?.integer()?);
    s.expect("{")?;
    s.expect("code")?;
    let (code, scale) = (field(s)?, fields(s, "scale")?);
    let (sign, offset) = match fields(s, "plus")? {
        none if none.is_empty() => (-1.0, fields(s, "minus")?),
        offset => (1.0, offset),
    };
    s.expect("}")?;
    Codec::new(name, bytes, code, scale)?.with_offset(sign, offset)
}

fn fields(s: &mut Scanner<'_>, role: &str) -> Result<Vec<Field>> {
    std::iter::from_fn(|| s.eat(role).then(|| field(s))).collect()
}

fn field(s: &mut Scanner<'_>) -> Result<Field> {
    const WHAT: &str = "unsigned, signed, f16, bf16, f32, table or codebook";
    let kind = match s.word(WHAT)? {
        "unsigned" => FieldKind::Unsigned { zero: s.key("zero")?.integer()? },
        "signed" => FieldKind::Signed,
        "f16" => FieldKind::F16,
        "bf16" => FieldKind::BF16,
        "f32" => FieldKind::F32,
        "table" => FieldKind::Table(s.list(Scanner::f32)?.into()),
        "codebook" => {
            let book = Codebook::new(s.key("length")?.integer()?, s.list(Scanner::f32)?);
            let order = if s.eat("order") { s.expect("=").and_then(|_| s.list(Scanner::integer))? } else { Vec::new() };
            book.in_order(order).into()
        }
        _ => return Err(s.expected(WHAT)),
    };
    let piece = |s: &mut Scanner<'_>| {
        let width = s.integer()?;
        s.expect("at")?;
        Ok(Piece::new(width, s.list(Scanner::integer)?))
    };
    Field::new(kind, s.delimited(PARENTHESES, piece)?)
}
