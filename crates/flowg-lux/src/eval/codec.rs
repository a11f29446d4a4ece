//! Codecs: a block's layout and the formula that decodes it.
//!
//! Constant data whose formula is `code * scales ± offsets` becomes an encoded constant of the IR, like a GGUF weight.
//! Any other is decoded by shifts and masks, which fuse into whatever reads them.

use std::rc::Rc;
use std::sync::Arc;

use flowg_ir::trace::Id;
use flowg_ir::{BinaryOp, Codec, CompareOp, Constant, DType, Dim, Field, FieldKind, Op, Piece, ReduceOp, Tensor};

use super::Evaluator;
use crate::array_ops::ArrayOps;
use crate::fault::{Fault, Result, fail};
use crate::syntax::tree::{Expr, Form, Function, Kind, Layout, Name, Role, Subscript};
use crate::value::{Access, Closure, Val};

/// The most elements, and the most bytes, in a block.
const MAX_BLOCK: i64 = 1 << 16;

/// Some bits of each of a field's values: their width, and the first offset or a function that gives each.
pub(crate) struct Bits(pub(crate) i64, pub(crate) Val);

struct Part {
    name: Name,
    dtype: DType,
    field: Field,
}

pub(crate) struct Coding {
    /// The declaration, in the scope of its arguments.
    pub(crate) closure: Closure,
    block: usize,
    bytes: usize,
    parts: Vec<Part>,
}

impl Coding {
    pub(super) fn size(&self, name: &str) -> Option<Val> {
        [("block", self.block), ("bytes", self.bytes)]
            .into_iter()
            .find(|size| size.0 == name)
            .map(|size| Val::int(size.1))
    }

    fn formula(&self) -> &Expr {
        let Role::Codec(layout) = &self.closure.function.role else { unreachable!("a codec made it") };
        &layout.decode
    }

    fn part(&self, expr: &Expr) -> Option<&Part> {
        self.parts.iter().find(|part| matches!(&expr.kind, Kind::Name(name) if *name == part.name))
    }
}

impl Evaluator {
    pub(super) fn codec(&mut self, function: &Function, layout: &Layout) -> Result<Val> {
        let size = |e: &mut Self, expr: &Expr| match e.eval(expr).and_then(|size| e.integer(&size)) {
            Ok(size @ 1..=MAX_BLOCK) => Ok(size as usize),
            other => {
                Err(other.err().unwrap_or_else(|| Fault::new(format!("this must be 1 to {MAX_BLOCK}"))).at(expr.span))
            }
        };
        let (block, bytes, mut parts) = (size(self, &layout.block)?, size(self, &layout.bytes)?, Vec::new());
        for (name, annotation, bits) in &layout.fields {
            let Form::Array(dtype, false, lengths) = &annotation.form else {
                fail!("a field's type is like u32[32], or f16")
            };
            let count =
                lengths.iter().try_fold(1, |count, length| size(self, length).map(|len| (count * len).min(1 << 20)))?;
            let (dtype, kind) = match dtype.parse() {
                Ok(dtype @ DType::U32) => (dtype, FieldKind::Unsigned { zero: 0 }),
                Ok(dtype @ DType::I32) => (dtype, FieldKind::Signed),
                Ok(dtype @ DType::F16) => (dtype, FieldKind::F16),
                Ok(dtype @ DType::BF16) => (dtype, FieldKind::BF16),
                Ok(dtype @ DType::F32) => (dtype, FieldKind::F32),
                _ => return Err(Fault::new("a field is u32, i32, f16, bf16 or f32").at(annotation.span)),
            };
            if block % count != 0 {
                return Err(Fault::new(format!("{count} values do not divide a block of {block}")).at(annotation.span));
            }
            let field = self.eval(bits).and_then(|bits| Ok(Field::new(kind, self.pieces(&bits, count, bytes)?)?));
            parts.push(Part { name: name.clone(), dtype, field: field.map_err(|fault| fault.at(bits.span))? });
        }
        let Some(Val::Function(own)) = self.scope.of_file().find(&function.name).map(|own| own.get()) else {
            fail!("the name of the codec `{}` has been given to something else", function.name);
        };
        let closure = Closure { function: own.function.clone(), scope: self.scope.clone() };
        Ok(Val::Codec(Rc::new(Coding { closure, block, bytes, parts })))
    }

    fn pieces(&mut self, value: &Val, count: usize, bytes: usize) -> Result<Vec<Piece>> {
        let piece = |item: &Val| {
            let Val::Bits(bits) = item else { return Err(self.expected("`bits(width, at)`", item)) };
            let Bits(width, at) = &**bits;
            let offset = |index: i64| {
                let offset = match at {
                    Val::Int(first) => self.known(&(first + index * width))?,
                    _ => self.apply(at, [Val::int(index)]).and_then(|offset| self.integer(&offset))?,
                };
                if offset < 0 || offset > 8 * bytes as i64 - width {
                    fail!("value {index} lies at bit {offset}, outside the block's {bytes} bytes");
                }
                Ok(offset as u32)
            };
            Ok(Piece::new(*width as u32, (0..count as i64).map(offset).collect::<Result<Vec<_>>>()?))
        };
        value.items().unwrap_or(std::slice::from_ref(value)).iter().map(piece).collect()
    }

    /// The fields of a product such as `(code - 8) * levels[scale]`.
    fn factors(&mut self, coding: &Coding, expr: &Expr) -> Option<Vec<Field>> {
        let (part, kind) = match &expr.kind {
            Kind::Binary("*", a, b) => return Some([self.factors(coding, a)?, self.factors(coding, b)?].concat()),
            Kind::Binary("-", field, zero) if let Kind::Int(zero) = zero.kind => {
                (coding.part(field)?, FieldKind::Unsigned { zero: zero.try_into().ok()? })
            }
            Kind::Index(table, index) if let [Subscript::At(field)] = &index[..] => {
                let table = self.within(coding.closure.scope.clone(), |evaluator| evaluator.eval(table)).ok()?;
                (
                    coding.part(field)?,
                    FieldKind::Table(table.items()?.iter().map(|x| Some(x.as_f64()? as f32)).collect::<Option<_>>()?),
                )
            }
            _ => return Some(vec![coding.part(expr)?.field.clone()]),
        };
        Field::new(kind, part.field.pieces()).ok().filter(|_| part.dtype == DType::U32).map(|field| vec![field])
    }

    fn as_ir(&mut self, coding: &Coding) -> Option<Codec> {
        let (mut scale, sign, offset) = match &coding.formula().kind {
            Kind::Binary(sign @ ("+" | "-"), a, b) if let Some(offset) = self.factors(coding, b) => {
                (self.factors(coding, a)?, if *sign == "+" { 1.0 } else { -1.0 }, offset)
            }
            _ => (self.factors(coding, coding.formula())?, 1.0, vec![]),
        };
        let is_integer = |field: &Field| matches!(field.kind(), FieldKind::Unsigned { .. } | FieldKind::Signed);
        let is_float = !scale.iter().all(is_integer);
        let code = scale.remove(scale.iter().position(|field| field.count() == coding.block)?);
        // These are the layouts that every device can repack.
        let spans = scale
            .iter()
            .chain(&offset)
            .all(|field| matches!(coding.block / field.count(), span if span == 16 || span % 32 == 0));
        let is_usual = is_float && spans && code.width() <= 8 && coding.block.is_multiple_of(32);
        let codec = Codec::new(&*coding.closure.function.name, coding.bytes, code, scale).ok().filter(|_| is_usual)?;
        codec.with_offset(sign, offset).ok()
    }

    /// The leading axes of an array, and how many groups of `size` its last axis has.
    fn groups(&mut self, x: Id, size: usize, what: &str) -> Result<(Vec<Dim>, Dim)> {
        let mut shape = self.trace.shape(x);
        match shape.pop().map(|last| (last.floor_div(&size.into()), last)) {
            Some((count, last)) if &count * size as i64 == last => Ok((shape, count)),
            _ => {
                self.known(&self.trace.ty(x).elements())?;
                fail!("the last axis of {} is not a multiple of {what}, {size}", self.trace.ty(x))
            }
        }
    }

    /// A list of small numbers as an array: a formula if they rise evenly, and else a table.
    fn numbers_of(&mut self, numbers: &[u32]) -> Result<Id> {
        let step = numbers.get(1).map_or(0, |second| i64::from(*second) - i64::from(numbers[0]));
        if numbers.iter().zip(0..).all(|(&number, at)| i64::from(number) == i64::from(numbers[0]) + at * step) {
            let places = self.trace.iota(&[numbers.len().into()], 0)?;
            return self
                .trace
                .with(BinaryOp::Mul, places, step)
                .and_then(|x| self.trace.with(BinaryOp::Add, x, numbers[0]));
        }
        let numbers: Vec<_> = numbers.iter().map(|&number| number as i32).collect();
        Ok(self.trace.constant(Constant::new("layout", Tensor::from_i32([numbers.len()], &numbers)?))?)
    }

    /// A field's values for each element of each block in `units`.
    fn unpack(&mut self, coding: &Coding, part: &Part, units: Id) -> Result<Id> {
        let (unit, rows) = (8 * self.trace.dtype(units).bytes() as u32, self.trace.shape(units).swap_remove(0));
        let (count, mut low, mut bits) = (part.field.count(), 0, self.trace.literal(0, DType::U32)?);
        let block = self.trace.iota(&[rows.clone(), count.into()], 0)?;
        for piece in part.field.pieces() {
            let at = self.numbers_of(piece.at())?;
            let trace = &mut self.trace;
            let (first, shift) =
                (trace.with(BinaryOp::Shr, at, unit.ilog2())?, trace.with(BinaryOp::And, at, unit - 1)?);
            let (shift, mut value) = (trace.cast(shift, DType::U32)?, trace.literal(0, DType::U32)?);
            for step in 0..piece.at().iter().map(|at| (at % unit + piece.width()).div_ceil(unit)).max().unwrap_or(1) {
                let word =
                    trace.with(BinaryOp::Add, first, step).and_then(|column| trace.gather(units, &[block, column]))?;
                let word = trace.cast(word, DType::U32)?;
                let moved = if step == 0 {
                    trace.binary(BinaryOp::Shr, word, shift)?
                } else {
                    // In two steps, since a shift by 32 is none.
                    let (most, once) =
                        (trace.literal(step * unit - 1, DType::U32)?, trace.with(BinaryOp::Shl, word, 1)?);
                    trace.binary(BinaryOp::Sub, most, shift).and_then(|rest| trace.binary(BinaryOp::Shl, once, rest))?
                };
                value = if step == 0 { moved } else { trace.binary(BinaryOp::Or, value, moved)? };
            }
            value = trace.with(BinaryOp::And, value, u32::MAX >> (32 - piece.width()))?;
            bits = if low == 0 {
                value
            } else {
                trace.with(BinaryOp::Shl, value, low).and_then(|x| trace.binary(BinaryOp::Or, bits, x))?
            };
            low += piece.width();
        }
        let trace = &mut self.trace;
        let value = match part.dtype {
            DType::U32 => trace.cast(bits, DType::I32)?,
            DType::I32 => {
                let raised = trace.with(BinaryOp::Shl, bits, 32 - low).and_then(|x| trace.cast(x, DType::I32))?;
                trace.with(BinaryOp::Shr, raised, 32 - low)?
            }
            float => {
                let bits = trace.cast(bits, if float == DType::F32 { DType::U32 } else { DType::U16 })?;
                trace.one(Op::Bitcast(float), &[bits]).and_then(|x| trace.cast(x, DType::F32))?
            }
        };
        let value = trace.reshape(value, &[rows.clone(), count.into(), 1.into()])?;
        let value = trace.broadcast(value, &[rows.clone(), count.into(), (coding.block / count).into()])?;
        trace.reshape(value, &[rows, coding.block.into()])
    }

    pub(crate) fn decode(&mut self, coding: &Coding, data: &Val) -> Result<Val> {
        let id = self.array(data)?;
        let unit = match self.trace.dtype(id) {
            DType::U8 => 1,
            DType::U32 if coding.bytes.is_multiple_of(4) => 4,
            _ => return Err(self.expected("u8, or u32 for blocks of whole words", data)),
        };
        let (mut shape, blocks) = self.groups(id, coding.bytes / unit, "a block's length")?;
        let rows = shape.iter().product::<Dim>() * &blocks;
        shape.push(blocks * coding.block as i64);
        if let Some(Op::Constant(constant)) = self.trace.node(id).map(|node| node.op.clone())
            && let Some(codec) = self.as_ir(coding)
        {
            let (plain, shape) = (
                self.trace.module().constant(constant),
                shape.iter().map(|len| self.known(len).map(|len| len as usize)),
            );
            let encoded = Constant::encoded(
                plain.name(),
                &shape.collect::<Result<Vec<_>>>()?,
                Arc::new(codec),
                plain.data().clone(),
            )?;
            return Ok(self.trace.constant(encoded)?.into());
        }
        let (units, scope) =
            (self.trace.reshape(id, &[rows.clone(), (coding.bytes / unit).into()])?, coding.closure.scope.inner());
        for part in &coding.parts {
            scope.declare(&part.name, self.unpack(coding, part, units)?.into(), Access::Fixed);
        }
        let value = self.within(scope, |evaluator| evaluator.eval(coding.formula()))?;
        let blocks = self.array(&value).and_then(|id| self.trace.broadcast(id, &[rows, coding.block.into()]))?;
        Ok(Val::Array(self.trace.reshape(blocks, &shape)?, value.labels()))
    }

    /// The blocks that hold a record of fields: words if a block is whole words, and else bytes.
    pub(crate) fn pack(&mut self, coding: &Coding, fields: &Val) -> Result<Val> {
        let (dtype, unit) = if coding.bytes.is_multiple_of(4) { (DType::U32, 32) } else { (DType::U8, 8) };
        let (units, mut sum, mut leading) =
            (8 * coding.bytes / unit as usize, self.trace.literal(0, DType::U32)?, None);
        for part in &coding.parts {
            let value = self.field(fields, &part.name)?;
            let bits = self.bits_of(part, &value)?;
            let (outer, blocks) = self.groups(bits, part.field.count(), "the field's count")?;
            if *leading.get_or_insert((outer.clone(), blocks.clone())) != (outer.clone(), blocks.clone()) {
                fail!(
                    "`{}` is {}, which is not as many blocks as the fields before it",
                    part.name,
                    self.trace.ty(bits)
                );
            }
            let rows = outer.iter().product::<Dim>() * &blocks;
            let mut bits = self.trace.reshape(bits, &[rows.clone(), part.field.count().into()])?;
            for piece in part.field.pieces() {
                // For each unit, the values that reach into it, as their index and their shifts down and up.
                let mut sources = vec![vec![]; units];
                for (&at, index) in piece.at().iter().zip(0..) {
                    for place in at / unit..(at + piece.width()).div_ceil(unit) {
                        sources[place as usize].push([
                            index,
                            (place * unit).saturating_sub(at),
                            at.saturating_sub(place * unit),
                            1,
                        ]);
                    }
                }
                let most = sources.iter().map(Vec::len).max().unwrap_or(0);
                sources.iter_mut().for_each(|own| own.resize(most, [0; 4]));
                let mut tables = Vec::new();
                for column in 0..4 {
                    let table =
                        self.numbers_of(&sources.iter().flatten().map(|row| row[column]).collect::<Vec<_>>())?;
                    tables.push(
                        self.trace
                            .reshape(table, &[units.into(), most.into()])
                            .and_then(|x| self.trace.cast(x, DType::U32))?,
                    );
                }
                let trace = &mut self.trace;
                let (own, block) = (
                    trace.with(BinaryOp::And, bits, u32::MAX >> (32 - piece.width()))?,
                    trace.iota(&[rows.clone(), 1.into(), 1.into()], 0)?,
                );
                let mut terms = trace.gather(own, &[block, tables[0]])?;
                for (op, &table) in [BinaryOp::Shr, BinaryOp::Shl, BinaryOp::Mul].into_iter().zip(&tables[1..]) {
                    terms = trace.binary(op, terms, table)?;
                }
                sum = trace
                    .one(Op::Reduce { op: ReduceOp::Sum, axis: 2 }, &[terms])
                    .and_then(|own| trace.binary(BinaryOp::Or, sum, own))?;
                bits = trace.with(BinaryOp::Shr, bits, piece.width())?;
            }
        }
        let Some((outer, blocks)) = leading else { fail!("this codec has no fields") };
        let packed = self.trace.cast(sum, dtype)?;
        Ok(self.trace.reshape(packed, &[outer, vec![blocks * units as i64]].concat())?.into())
    }

    /// A field's values as u32. Integers are checked to fit.
    fn bits_of(&mut self, part: &Part, value: &Val) -> Result<Id> {
        if part.dtype.is_float() {
            let (float, whole) =
                (self.array_of(value, part.dtype)?, if part.dtype == DType::F32 { DType::U32 } else { DType::U16 });
            return self.trace.one(Op::Bitcast(whole), &[float]).and_then(|bits| self.trace.cast(bits, DType::U32));
        }
        let (id, width) = (self.integers(value)?, part.field.width());
        if width < 32 || self.trace.dtype(id).bytes() > 4 {
            let least = if part.dtype == DType::I32 { -1i64 << (width - 1) } else { 0 };
            let wide = self.trace.cast(id, DType::I64)?;
            let ends = [
                self.trace.compare(CompareOp::Ge, wide, least)?,
                self.trace.compare(CompareOp::Lt, wide, least + (1 << width))?,
            ];
            let fits = self.trace.binary(BinaryOp::And, ends[0], ends[1])?;
            self.require(fits, &Val::Text(format!("a value does not fit the {width} bits of `{}`", part.name).into()))?;
        }
        self.trace.cast(id, DType::U32)
    }
}
