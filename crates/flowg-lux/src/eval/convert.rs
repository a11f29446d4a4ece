//! Values as what an operation needs, or the reason why they are not.

use flowg_ir::trace::Id;
use flowg_ir::{BinaryOp, Constant, DType, Dim, Op, Scalar, Tensor, Type};

use super::Evaluator;
use super::complex::type_name;
use crate::array_ops::ArrayOps;
use crate::fault::{Fault, Result, Severity, fail};
use crate::labels::{Labels, nullable};
use crate::syntax::tree::{Name, Subscript};
use crate::value::{Bracket, Val};

/// The most iterations that the compiler writes out.
const MAX_UNROLLED: i64 = 1 << 16;
/// The most members that a description lists.
const DESCRIBED: usize = 12;
/// The longest list of numbers that is spelled out in a kernel, not kept in memory.
const SPELLED: usize = 4;

fn fits(value: i64, dtype: DType) -> bool {
    let bits = 8 * dtype.bytes() as u32;
    dtype.is_float()
        || bits == 64 && (value >= 0 || dtype.is_signed())
        || bits < 64
            && matches!(value >> (bits - u32::from(dtype.is_signed())), 0 | -1)
            && (value >= 0 || dtype.is_signed())
}

/// The narrowest type that holds both, except that integers never widen a float.
pub(crate) fn join(a: DType, b: DType) -> Result<DType> {
    let [narrow, wide] = if a.bytes() <= b.bytes() { [a, b] } else { [b, a] };
    Ok(match (a.is_float(), b.is_float()) {
        _ if a == b || b == DType::Bool => a,
        _ if a == DType::Bool => b,
        (true, false) => a,
        (false, true) => b,
        (true, true) if a.bytes() == b.bytes() => DType::F32,
        _ if a.is_signed() == b.is_signed() || wide.is_signed() && wide.bytes() > narrow.bytes() => wide,
        _ => match wide.bytes() {
            1 => DType::I16,
            2 => DType::I32,
            4 => DType::I64,
            _ => return Err(Fault::new(format!("no type holds both {a} and {b}")).help("convert one, as in `i64(x)`")),
        },
    })
}

impl Evaluator {
    /// The type of a value, as a message names it.
    pub(crate) fn describe(&self, value: &Val) -> String {
        match value {
            Val::None | Val::Unset | Val::Poison => "none".into(),
            Val::Bool(value) => value.to_string(),
            Val::Int(dim) => format!("the integer {dim}"),
            Val::Float(value) => format!("the number {value:?}"),
            Val::Text(_) | Val::Message(_) => "text".into(),
            Val::Array(id, Labels::None) => self.trace.ty(*id).to_string().replace("[]", ""),
            Val::Array(id, Labels::Integers(own)) => {
                format!("{own}{:?} with nulls", self.trace.shape(*id)).replace("[]", "")
            }
            Val::Array(id, Labels::Texts(_) | Labels::OpenTexts) => format!("text{:?}", self.trace.shape(*id)),
            Val::Array(id, Labels::Dates) => format!("date{:?}", self.trace.shape(*id)),
            Val::Array(id, Labels::Times(_)) => format!("time{:?}", self.trace.shape(*id)),
            _ if let Some([Val::Array(id, _), _]) = value.as_complex() => {
                format!("{}{:?}", type_name(self.trace.dtype(*id)), self.trace.shape(*id)).replace("[]", "")
            }
            Val::Group(group) => {
                let member = |(at, member): (usize, &Val)| {
                    let text = self.describe(member).replace("the integer ", "").replace("the number ", "");
                    group.names.get(at).map_or(text.clone(), |name| format!("{name}: {text}"))
                };
                let mut members: Vec<_> = group.members.iter().enumerate().take(DESCRIBED).map(member).collect();
                members.extend((group.members.len() > DESCRIBED).then(|| "...".into()));
                match group.bracket {
                    Bracket::List => format!("[{}]", members.join(", ")),
                    Bracket::Tuple => format!("({})", members.join(", ")),
                    Bracket::Record => format!("{{{}}}", members.join(", ")),
                    Bracket::Complex => "a complex number".into(),
                }
            }
            Val::Range(_) => "a range".into(),
            Val::DType(dtype) => format!("the type {dtype}"),
            Val::ComplexType(parts) => format!("the type {}", type_name(*parts)),
            Val::Function(closure) => self.signature(&closure.function),
            Val::Builtin(builtin) => format!("fn {}", builtin.signature),
            Val::Derived(derived) => format!("a function made of {}", self.describe(&derived.function)),
            Val::Module(_) => "the module".into(),
            Val::Model(model) => model.signature(),
            Val::Codec(_) => "a codec".into(),
            Val::Bits(_) => "bits".into(),
        }
    }

    pub(crate) fn expected(&self, wanted: &str, found: &Val) -> Fault {
        if found.is_complex() && wanted.contains("an array") {
            let fault = Fault::new(format!("expected real numbers, found {}", self.describe(found)));
            return fault.help("`real`, `imag`, `abs` and `angle` give real ones");
        }
        Fault::new(format!("expected {wanted}, found {}", self.describe(found)))
    }

    /// Its element type, and whether only numbers with no type went into it.
    fn natural(&self, value: &Val) -> Result<(DType, bool)> {
        Ok(match value {
            Val::Bool(_) => (DType::Bool, true),
            Val::Int(dim) => {
                (if dim.as_const().is_none_or(|n| fits(n, DType::I32)) { DType::I32 } else { DType::I64 }, true)
            }
            Val::Float(_) => (self.float, true),
            Val::Array(_, Labels::Integers(_)) => (DType::F64, false),
            Val::Array(id, _) => (self.trace.dtype(*id), false),
            Val::Range(_) => (DType::I32, false),
            Val::Group(group) if group.bracket == Bracket::List => self.promote(&group.members)?,
            _ => return Err(self.expected("an array or a number", value)),
        })
    }

    /// The element type in which values meet, and whether none of them has a type.
    pub(crate) fn promote(&self, values: &[Val]) -> Result<(DType, bool)> {
        let mut found = [None, None];
        for value in values {
            let (dtype, is_weak) = self.natural(value)?;
            let slot = &mut found[usize::from(is_weak)];
            *slot = Some(slot.map_or(Ok(dtype), |earlier| join(earlier, dtype))?);
        }
        let (dtype, is_weak) = match found {
            [None, weak] => (weak.unwrap_or(self.float), true),
            [Some(strong), Some(weak)] if strong == DType::Bool || weak.is_float() && !strong.is_float() => {
                (weak, false)
            }
            [Some(strong), _] => (strong, false),
        };
        let has_typed_float = found[0].is_some_and(DType::is_float);
        Ok((if dtype.is_float() { self.float_for(values, dtype, has_typed_float) } else { dtype }, is_weak))
    }

    pub(crate) fn array(&mut self, value: &Val) -> Result<Id> {
        self.array_of(value, self.natural(value)?.0)
    }

    /// An array of any type but floats.
    pub(crate) fn integers(&mut self, value: &Val) -> Result<Id> {
        let dtype = match value.labels() {
            Labels::Integers(own) if own == DType::Bool => own,
            Labels::Integers(own) => nullable(own),
            _ if value.items().is_some_and(<[Val]>::is_empty) => DType::I32,
            _ => self.natural(value)?.0,
        };
        if dtype.is_float() { Err(self.expected("integers", value)) } else { self.array_of(value, dtype) }
    }

    pub(crate) fn floats(&mut self, value: &Val) -> Result<Id> {
        let value = self.numbers(value)?;
        let (dtype, _) = self.promote(&[value.clone(), Val::Float(0.0)])?;
        self.array_of(&value, dtype)
    }

    /// Converts as a cast does, but an integer with no type must fit.
    pub(crate) fn array_of(&mut self, value: &Val, dtype: DType) -> Result<Id> {
        if let Some(number) = self.number(value, dtype)? {
            return self.trace.literal(number, dtype);
        }
        let id = match value {
            Val::Int(dim) if dtype != DType::Bool => self.trace.size(dim, dtype)?,
            Val::Int(dim) => self.trace.size(dim, DType::I32)?,
            // Without nulls they would stay integers here, and keep all their digits.
            Val::Array(_, Labels::Integers(_)) if dtype.is_float() && self.sources.openness.nulls => {
                fail!("integers with empty cells would become floats")
            }
            Val::Array(id, labels @ Labels::Integers(_)) => return self.unlabelled(*id, labels, dtype),
            Val::Array(id, _) => *id,
            Val::Range(ends) => {
                let (start, count) = (self.integers(&ends[0])?, self.range_len(ends)?);
                let (start, steps) = (self.trace.cast(start, DType::I32)?, self.trace.iota(&[count], 0)?);
                if self.trace.uniform(start) == Some(Scalar::Int(0)) {
                    steps
                } else {
                    self.trace.binary(BinaryOp::Add, steps, start)?
                }
            }
            Val::Group(group) if group.bracket == Bracket::List => self.stack(value, &group.members, dtype)?,
            _ => return Err(self.expected("an array or a number", value)),
        };
        self.cast(id, dtype)
    }

    fn number(&self, value: &Val, dtype: DType) -> Result<Option<Scalar>> {
        let whole = match *value {
            Val::Float(value) if dtype.is_float() => return Ok(Some(value.into())),
            Val::Float(value) if dtype == DType::Bool => (value != 0.0).into(),
            Val::Float(value) => value as i64,
            Val::Bool(value) => value.into(),
            Val::Int(ref dim) if let Some(value) = dim.as_const() => value,
            _ => return Ok(None),
        };
        if dtype != DType::Bool && !fits(whole, dtype) {
            fail!("{whole} does not fit in {dtype}");
        }
        Ok(Some(if dtype == DType::Bool { (whole != 0).into() } else { whole.into() }))
    }

    /// The shape and the elements of nested lists of plain numbers.
    fn listed(&self, value: &Val, dtype: DType, out: &mut Vec<Scalar>) -> Result<Option<Vec<usize>>> {
        let Some(items) = value.items() else { return Ok(self.number(value, dtype)?.map(|x| (out.push(x), vec![]).1)) };
        let shapes = items.iter().map(|item| self.listed(item, dtype, out)).collect::<Result<Option<Vec<_>>>>()?;
        let shapes = shapes.filter(|shapes| shapes.iter().all(|shape| *shape == shapes[0]));
        Ok(shapes.map(|shapes| [vec![items.len()], shapes.first().cloned().unwrap_or_default()].concat()))
    }

    fn stack(&mut self, list: &Val, members: &[Val], dtype: DType) -> Result<Id> {
        let mut numbers = Vec::new();
        if let Some(shape) = self.listed(list, dtype, &mut numbers)?.filter(|_| !(1..=SPELLED).contains(&numbers.len()))
        {
            let stored = if dtype.is_float() && dtype.bytes() < 4 { DType::F32 } else { dtype };
            let bytes = numbers.iter().flat_map(|number| {
                let bits = match stored {
                    DType::F32 => (number.as_f64() as f32).to_bits().into(),
                    DType::F64 => number.as_f64().to_bits(),
                    _ => number.as_i64() as u64,
                };
                bits.to_le_bytes().into_iter().take(stored.bytes())
            });
            let tensor = Tensor::from_bytes(stored, shape, bytes.collect::<Vec<_>>())?;
            return Ok(self.trace.constant(Constant::new("list", tensor))?);
        }
        let rows = members.iter().map(|member| self.array_of(member, dtype)).collect::<Result<Vec<_>>>()?;
        let ty: Type = self.trace.ty(rows[0]).clone();
        if let Some(&other) = rows.iter().find(|&&row| *self.trace.ty(row) != ty) {
            fail!("the members of a list must have one shape to be an array, not {ty} and {}", self.trace.ty(other));
        }
        let shape = [&[1.into()], ty.shape()].concat();
        let rows = rows.into_iter().map(|row| self.trace.reshape(row, &shape)).collect::<Result<Vec<_>>>()?;
        self.trace.one(Op::Concat { axis: 0 }, &rows)
    }

    /// How many numbers a range has.
    pub(super) fn range_len(&mut self, ends: &[Val; 2]) -> Result<Dim> {
        let count = self.size(&ends[1])? - self.size(&ends[0])?;
        Ok(if count.lower_bound() >= Some(0) { count } else { count.maximum(&0.into()) })
    }

    pub(crate) fn size(&self, value: &Val) -> Result<Dim> {
        match value {
            Val::Int(dim) => Ok(dim.clone()),
            Val::Array(id, _) if self.trace.rank(*id) == 0 && self.trace.dtype(*id).is_integer() => {
                let fault = Fault::new("this size is known only during a run");
                Err(fault.help("give it a bound: `bounded(n, 1000)` is a size"))
            }
            Val::Float(_) => Err(self.expected("an integer", value).help("`//` divides integers")),
            _ => Err(self.expected("an integer", value)),
        }
    }

    pub(crate) fn known(&self, dim: &Dim) -> Result<i64> {
        dim.as_const().ok_or_else(|| {
            let fault = Fault::new(format!("the size {dim} must be known at compile time here"));
            if self.trace.is_measured(dim) { fault } else { fault.with(Severity::NeedsSizes) }
        })
    }

    pub(crate) fn integer(&self, value: &Val) -> Result<i64> {
        self.known(&self.size(value)?)
    }

    /// A list of sizes, or one alone.
    pub(crate) fn sizes(&self, value: &Val) -> Result<Vec<Dim>> {
        value.items().unwrap_or(std::slice::from_ref(value)).iter().map(|item| self.size(item)).collect()
    }

    pub(crate) fn shape(&self, value: &Val) -> Result<Vec<Dim>> {
        let shape = self.sizes(value)?;
        if shape.iter().any(|dim| dim.as_const().is_some_and(|len| len < 0)) {
            fail!("the shape {shape:?} has a negative length");
        }
        Ok(shape)
    }

    /// A negative axis counts from the last.
    pub(crate) fn axis(&self, value: &Val, x: Id) -> Result<usize> {
        let (axis, rank) = (self.integer(value)?, self.trace.rank(x) as i64);
        if !(-rank..rank).contains(&axis) {
            fail!("{} has no axis {axis}", self.trace.ty(x));
        }
        Ok(axis.rem_euclid(rank) as usize)
    }

    pub(crate) fn flag(&self, value: &Val) -> Result<bool> {
        match value {
            Val::Bool(value) => Ok(*value),
            _ => Err(self.expected("`true` or `false`", value)),
        }
    }

    pub(crate) fn string(&self, value: &Val) -> Result<Name> {
        match value {
            Val::Text(text) => Ok(text.clone()),
            Val::Message(_) => fail!("this text must be known at compile time, so it cannot show an array"),
            _ => Err(self.expected("text", value)),
        }
    }

    pub(crate) fn dtype(&self, value: &Val) -> Result<DType> {
        if let Val::DType(dtype) = value { Ok(*dtype) } else { Err(self.expected("a type such as f32", value)) }
    }

    /// The members of a list or a tuple, or the numbers of a range or the rows of an array, one by one.
    pub(crate) fn members(&mut self, value: &Val) -> Result<Vec<Val>> {
        let (first, count) = match value {
            _ if let Some(items) = value.items() => return Ok(items.into()),
            Val::Range(ends) => (self.size(&ends[0])?, self.range_len(ends)?),
            Val::Array(id, _) if self.trace.rank(*id) > 0 => (0.into(), self.trace.shape(*id).swap_remove(0)),
            _ if let Some([Val::Array(id, _), _]) = value.as_complex()
                && self.trace.rank(*id) > 0 =>
            {
                (0.into(), self.trace.shape(*id).swap_remove(0))
            }
            _ => return Err(self.expected("a list, a range or an array", value)),
        };
        let count = self.known(&count)?;
        if count > MAX_UNROLLED {
            fail!("{count} members are too many to take one by one; the limit is {MAX_UNROLLED}");
        }
        self.steps += count as usize;
        let member = |at: i64| match value {
            Val::Range(_) => Ok(Val::Int(&first + at)),
            _ => self.index(value, &[Subscript::At(Val::int(at))]),
        };
        (0..count).map(member).collect()
    }

    /// A value with arrays in place of all its numbers and lists of numbers.
    pub(crate) fn on_device(&mut self, value: &Val) -> Result<Val> {
        match value {
            Val::Array(..) => Ok(value.clone()),
            // Texts and dates stay what they are.
            _ if let Some(items) = value
                .items()
                .filter(|items| value.is_numeric() && items.iter().any(|x| x.labels() != Labels::None)) =>
            {
                let (ids, labels) = self.alike(items)?;
                Ok(Val::Array(self.array(&Val::list(ids.into_iter().map(Val::from))?)?, labels))
            }
            _ if value.items().is_some()
                && value.is_complex()
                && let Ok(parts) = self.parts(value) =>
            {
                Val::complex(parts)
            }
            _ if value.is_numeric() && self.array(value).is_ok() => Ok(self.array(value)?.into()),
            Val::Group(group) => group.with(group.members.iter().map(|x| self.on_device(x)).collect::<Result<_>>()?),
            _ => Ok(value.clone()),
        }
    }
}
