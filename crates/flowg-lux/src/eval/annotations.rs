//! Types as they are written. A name that means nothing yet takes the size, or the element type, that it first meets.

use flowg_ir::{DType, Dim, Type};

use super::Evaluator;
use super::complex::COMPLEX_TYPES;
use crate::array_ops::ArrayOps;
use crate::fault::{Fault, Result, fail};
use crate::syntax::tree::{Annotation, Expr, Form, Kind};
use crate::value::{Access, Val};

/// The types of what exists only at compile time.
const PLAIN: [&str; 3] = ["int", "number", "text"];

impl Evaluator {
    /// The name in a length that is still free to take a size.
    fn free_name<'e>(&self, length: &'e Expr) -> Option<&'e str> {
        let Kind::Name(name) = &length.kind else { return None };
        let is_size = |value: Val| matches!(value, Val::Int(_) | Val::Poison);
        (**name == *"_" || !self.scope.find(name).is_some_and(|variable| is_size(variable.get()))).then_some(name)
    }

    /// None for `_`, and for a capital that stands for no type yet.
    fn element_type(&self, name: &str) -> Result<Option<DType>> {
        match self.scope.find(name).map(|variable| variable.get()) {
            Some(Val::DType(dtype)) => {
                self.wants_f64.set(self.wants_f64.get() || name == "f64");
                Ok(Some(dtype))
            }
            _ if name == "_" || name.len() == 1 && name.starts_with(char::is_uppercase) => Ok(None),
            _ => {
                let names =
                    DType::ALL.iter().map(|dtype| dtype.name()).chain(COMPLEX_TYPES.map(|(name, _)| name)).chain(PLAIN);
                Err(Fault::new(format!("there is no type `{name}`"))
                    .help("the usual ones are f32 and i32")
                    .suggest(name, names))
            }
        }
    }

    /// If a value with this element type is to be complex: the type of its parts, unless the name leaves that open.
    fn type_of_parts(&self, name: &str, value: &Val) -> Option<Option<DType>> {
        if let Some(Val::ComplexType(dtype)) = self.scope.find(name).map(|variable| variable.get()) {
            self.wants_f64.set(self.wants_f64.get() || name == "c128");
            return Some(Some(dtype));
        }
        (value.is_complex() && matches!(self.element_type(name), Ok(None))).then_some(None)
    }

    /// A value as an array, of the wanted element type if it converts to that. Plain numbers do. Where that type is
    /// named outright, so do f64 to f32, and 64-bit integers to narrower ones.
    fn as_declared(&mut self, value: &Val, wanted: Option<DType>, is_named: bool) -> Result<Val> {
        let (natural, is_weak) = self.promote(std::slice::from_ref(value))?;
        let adapts = |dtype: DType| is_weak && (dtype.is_float() || !natural.is_float()) && dtype != DType::Bool;
        let narrows = |dtype: DType| {
            let is_wide = (natural, dtype) == (DType::F64, DType::F32) || natural == DType::I64 && dtype.is_integer();
            is_named && value.labels().are_numbers() && (is_wide || natural == dtype)
        };
        match wanted.filter(|&dtype| adapts(dtype) || narrows(dtype)) {
            Some(dtype) => Ok(self.declared(value, dtype)?.into()),
            None => Ok(Val::Array(self.raw(value)?, value.labels())),
        }
    }

    /// The value as the type says, with numbers made arrays.
    pub(super) fn conform(&mut self, value: Val, wanted: &Annotation, what: &str) -> Result<Val> {
        let mismatch = |this: &Self, value: &Val, detail: &str| {
            let (wanted, found) = (this.files.text(wanted.span), this.describe(value));
            Fault::new(format!("{what} must be {wanted}, but it is {found}{detail}"))
        };
        match (&wanted.form, &value) {
            (_, Val::Poison) => Err(Fault::echo()),
            (Form::Tuple(parts), _) if value.items().is_some_and(|items| items.len() == parts.len()) => {
                let members = self.members(&value)?.into_iter().zip(parts);
                Val::tuple(members.map(|(member, part)| self.conform(member, part, what)).collect::<Result<Vec<_>>>()?)
            }
            (Form::Record(fields), Val::Group(group)) if value.as_record().is_some() => {
                let mut members = group.members.clone();
                for (name, part) in fields {
                    let at = group.position(name).ok_or_else(|| mismatch(self, &value, ""))?;
                    members[at] = self.conform(members[at].clone(), part, &format!("`{name}` in {what}"))?;
                }
                group.with(members)
            }
            (Form::Array(name, false, lengths), _) if lengths.is_empty() && PLAIN.contains(&&**name) => {
                match (&**name, &value) {
                    ("int" | "number", Val::Int(_)) | ("number", Val::Float(_)) | ("text", Val::Text(_)) => Ok(value),
                    _ => Err(mismatch(self, &value, "")),
                }
            }
            (Form::Array(name, is_open, lengths), _)
                if let Some(of_parts) =
                    self.type_of_parts(name, &value).filter(|_| value.is_numeric() || value.is_complex()) =>
            {
                let parts = self.parts(&value)?;
                let value = match of_parts {
                    Some(dtype) => self.complex_of(&parts, dtype)?,
                    None => Val::complex(parts).and_then(|value| self.on_device(&value))?,
                };
                let real = value.arrays()[0];
                if of_parts.is_none() && **name != *"_" {
                    self.scope.declare(name, Val::ComplexType(self.trace.dtype(real)), Access::Fixed);
                }
                if let Some(detail) = self.misfit(&self.trace.shape(real), *is_open, lengths)? {
                    return Err(mismatch(self, &value, &detail));
                }
                Ok(value)
            }
            (Form::Array(name, is_open, lengths), _) if value.is_numeric() => {
                let wanted_type = self.element_type(name).map_err(|fault| fault.at(wanted.span))?;
                let value = self.as_declared(&value, wanted_type, name.parse::<DType>().is_ok())?;
                let id = self.raw(&value)?;
                let (dtype, shape) = (self.promote(std::slice::from_ref(&value))?.0, self.trace.shape(id));
                if wanted_type.is_some_and(|wanted| wanted != dtype) {
                    return Err(mismatch(self, &value, "").help(format!("convert it: `{name}(x)`")));
                } else if wanted_type.is_none() && **name != *"_" {
                    self.scope.declare(name, Val::DType(dtype), Access::Fixed);
                }
                if let Some(detail) = self.misfit(&shape, *is_open, lengths)? {
                    return Err(mismatch(self, &value, &detail));
                }
                Ok(value)
            }
            _ => Err(mismatch(self, &value, "")),
        }
    }

    /// Gives the free names in `lengths` their sizes. If the shape does not fit, it gives what more there is to say.
    fn misfit(&mut self, shape: &[Dim], is_open: bool, lengths: &[Expr]) -> Result<Option<String>> {
        if shape.len() < lengths.len() || !is_open && shape.len() > lengths.len() {
            return Ok(Some(String::new()));
        }
        let pairs = || lengths.iter().zip(&shape[shape.len() - lengths.len()..]);
        for (length, actual) in pairs() {
            if let Some(name) = self.free_name(length).filter(|&name| name != "_") {
                self.scope.declare(name, Val::int(actual), Access::Fixed);
            }
        }
        for (length, actual) in pairs() {
            if self.free_name(length).is_none() {
                let size = self.eval(length).and_then(|size| self.size(&size))?;
                let written = self.files.text(length.span);
                if size != *actual {
                    return Ok(Some(if written == size.to_string() {
                        String::new()
                    } else {
                        format!(", and {written} is {size}")
                    }));
                }
            }
        }
        Ok(None)
    }

    /// A value of the type, made of new parameters. `size` gives each free name its size.
    pub(super) fn instance(
        &mut self,
        wanted: &Annotation,
        size: &mut dyn FnMut(&mut Self, &str) -> Result<Dim>,
    ) -> Result<Val> {
        let value = match &wanted.form {
            Form::Tuple(parts) => {
                Val::tuple(parts.iter().map(|part| self.instance(part, size)).collect::<Result<Vec<_>>>()?)
            }
            Form::Record(fields) => {
                let fields = fields.iter().map(|(name, part)| Ok((name.clone(), self.instance(part, size)?)));
                Val::record(fields.collect::<Result<Vec<_>>>()?)
            }
            Form::Array(name, is_open, lengths) if let Some(Some(dtype)) = self.type_of_parts(name, &Val::None) => {
                let mut part = || self.parameter(dtype.name(), *is_open, lengths, size);
                part().and_then(|real| Val::complex([real, part()?]))
            }
            Form::Array(name, is_open, lengths) => self.parameter(name, *is_open, lengths, size),
        };
        value.map_err(|fault| fault.at(wanted.span))
    }

    fn parameter(
        &mut self,
        name: &str,
        is_open: bool,
        lengths: &[Expr],
        size: &mut dyn FnMut(&mut Self, &str) -> Result<Dim>,
    ) -> Result<Val> {
        let dtype = if PLAIN.contains(&name) { None } else { self.element_type(name)? };
        let Some(dtype) = dtype.filter(|_| !is_open) else {
            fail!("this needs an element type and all its axes, as in f32[N, 3]")
        };
        for length in lengths {
            match self.free_name(length) {
                Some("_") => fail!("each length needs a name here"),
                Some(name) => {
                    _ = size(self, name).map(|size| self.scope.declare(name, Val::Int(size), Access::Fixed))?
                }
                None => {}
            }
        }
        let lengths = lengths.iter().map(|length| self.eval(length)).collect::<Result<Vec<_>>>()?;
        let shape = self.shape(&Val::list(lengths)?)?;
        Ok(self.trace.given(Type::new(dtype, shape)).into())
    }
}
