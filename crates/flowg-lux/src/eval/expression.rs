//! Expressions, each kind handed to where it belongs.

use std::rc::Rc;

use flowg_ir::DType;

use super::Evaluator;
use crate::fault::{Fault, Result, fail};
use crate::host::spell_float;
use crate::syntax::Language;
use crate::syntax::tree::{Argument, Expr, Function, Kind, Part, Subscript};
use crate::syntax::walk::mentioned;
use crate::value::{Access, Closure, Val};

impl Evaluator {
    /// Never gives poison.
    pub(crate) fn eval(&mut self, expr: &Expr) -> Result<Val> {
        match self.step().and_then(|()| crate::with_stack(|| self.kind(expr))) {
            Ok(Val::Poison) => Err(Fault::echo()),
            result => result.map_err(|fault| fault.at(expr.span)),
        }
    }

    fn each(&mut self, exprs: &[Expr]) -> Result<Vec<Val>> {
        exprs.iter().map(|expr| self.eval(expr)).collect()
    }

    fn kind(&mut self, expr: &Expr) -> Result<Val> {
        match &expr.kind {
            Kind::None => Ok(Val::None),
            Kind::Bool(value) => Ok(Val::Bool(*value)),
            Kind::Int(value) => Ok(Val::int(*value)),
            Kind::Float(value) => Ok(Val::Float(*value)),
            Kind::Imaginary(value) => Val::complex([Val::Float(0.0), Val::Float(*value)]),
            Kind::Text(parts) => self.interpolate(parts),
            Kind::Name(name) => self.read(name).inspect(|value| self.note_type(value, expr.span)),
            Kind::List(items) => Val::list(self.each(items)?),
            Kind::Tuple(items) => Val::tuple(self.each(items)?),
            Kind::Record(fields) => self.record(fields),
            Kind::Unary(sign, x) => self.eval(x).and_then(|x| self.unary(sign, &x)),
            Kind::Binary(sign @ ("&&" | "||"), a, b) => self.logical(sign, a, b),
            Kind::Binary(sign, a, b) => {
                let operands = [(self.eval(a)?, a.span), (self.eval(b)?, b.span)];
                self.placed(expr.span, |e| e.binary(sign, &operands[0].0, &operands[1].0)).map_err(|fault| {
                    operands.iter().fold(fault, |fault, (value, span)| fault.label(*span, self.describe(value)))
                })
            }
            Kind::Call(callee, arguments) => self.call_expression(callee, arguments, expr.span),
            Kind::Field(owner, name, span) => {
                let owner = self.eval(owner)?;
                self.field(&owner, name).map_err(|fault| fault.at(*span))
            }
            Kind::Index(x, subscripts) => {
                let (x, subscripts) = (self.eval(x)?, self.subscripts(subscripts)?);
                self.placed(expr.span, |evaluator| evaluator.index(&x, &subscripts))
            }
            Kind::Block(block) => self.block(block),
            Kind::If(condition, then, otherwise) => self.if_else(condition, then, otherwise),
            Kind::Lambda(function) => Ok(self.closure(function)),
            Kind::Map(sources, body) => self.map(sources, body),
        }
    }

    /// Runs code whose checks are to name this place, if it is the user's.
    pub(crate) fn placed<T>(&mut self, span: crate::files::Span, run: impl FnOnce(&mut Self) -> T) -> T {
        let outer = (self.here, self.is_trusted);
        self.is_trusted = self.files.is_library(span);
        self.here = if self.is_trusted { self.here } else { span };
        let result = run(self);
        (self.here, self.is_trusted) = outer;
        result
    }

    /// Notes whether the user's code names f64 here.
    pub(super) fn note_type(&self, value: &Val, span: crate::files::Span) {
        if matches!(value, Val::DType(DType::F64) | Val::ComplexType(DType::F64)) && !self.files.is_library(span) {
            self.wants_f64.set(true);
        }
    }

    pub(super) fn unknown(&self, name: &str) -> Fault {
        let fault = Fault::new(format!("there is no `{name}`"));
        match super::modules::home_of(name).filter(|_| self.source.language == Language::Lux) {
            Some(module) if module == name => fault.help(format!("add `import {name}`")),
            Some(module) => fault.help(format!("did you mean `{module}.{name}`, after `import {module}`?")),
            None => fault.suggest(name, self.scope.names()),
        }
    }

    fn read(&mut self, name: &str) -> Result<Val> {
        let variable = self.scope.find(name).ok_or_else(|| self.unknown(name))?;
        if variable.access() == (Access::Shared { is_scalar: true }) {
            fail!("all elements of this map update `{name}`, so it has no value until the map ends");
        }
        Ok(variable.get())
    }

    pub(super) fn subscripts(&mut self, subscripts: &[Subscript<Expr>]) -> Result<Vec<Subscript<Val>>> {
        let one = |subscript: &Subscript<Expr>| match subscript {
            Subscript::Ellipsis => Ok(Subscript::Ellipsis),
            Subscript::At(index) => Ok(match self.eval(index)? {
                Val::Range(ends) => Subscript::Slice([Some(ends[0].clone()), Some(ends[1].clone()), None]),
                index => Subscript::At(index),
            }),
            Subscript::Slice(parts) => {
                let [a, b, c] = parts.each_ref().map(|part| part.as_ref().map(|part| self.eval(part)).transpose());
                Ok(Subscript::Slice([a?, b?, c?].map(|part| part.filter(|part| !part.is_none()))))
            }
        };
        subscripts.iter().map(one).collect()
    }

    fn record(&mut self, fields: &[Argument]) -> Result<Val> {
        let mut members = Vec::new();
        for Argument { name, value: expr } in fields {
            let value = self.eval(expr)?;
            match (name, value.as_record()) {
                (Some((name, _)), _) => members.push((name.clone(), value)),
                (None, Some(record)) => members.extend(record.names.iter().cloned().zip(record.members.clone())),
                (None, None) => return Err(self.expected("a record", &value).at(expr.span)),
            }
        }
        Val::record(members)
    }

    pub(crate) fn field(&mut self, owner: &Val, name: &str) -> Result<Val> {
        let (found, names) = match owner {
            Val::Group(group) => (group.position(name).map(|at| group.members[at].clone()), group.names.clone()),
            Val::Module(scope) => {
                (scope.own(name).filter(|_| !name.starts_with('_')).map(|x| x.get()), scope.own_names())
            }
            Val::Model(model) => return self.weight_of(model, name),
            Val::Codec(codec) => (codec.size(name), vec!["block".into(), "bytes".into()]),
            _ => (None, ["T", "shape", "dtype"].map(Into::into).into()),
        };
        match (found, name) {
            (Some(value), _) => Ok(value),
            (None, "T" | "shape" | "dtype") if owner.is_numeric() || owner.is_complex() => {
                self.call_library(if name == "T" { "transpose" } else { name }, [owner.clone()])
            }
            (None, "real" | "imag") if owner.is_numeric() || owner.is_complex() => {
                self.call_library(name, [owner.clone()])
            }
            _ => Err(Fault::new(format!("{} has no `{name}`", self.describe(owner))).suggest(name, names)),
        }
    }

    /// A lambda takes the values that local variables have now.
    fn closure(&self, function: &Rc<Function>) -> Val {
        let scope = self.scope.of_file().inner();
        for variable in mentioned(function).iter().filter_map(|name| self.scope.local(name)) {
            scope.declare(&variable.name(), variable.get(), Access::Fixed);
        }
        Val::Function(Rc::new(Closure { function: function.clone(), scope }))
    }

    fn interpolate(&mut self, parts: &[Part]) -> Result<Val> {
        let mut pieces = Vec::new();
        for part in parts {
            pieces.push(match part {
                Part::Plain(text) => (Val::Text(text.as_str().into()), None),
                Part::Hole(expr, decimals) => (self.eval(expr)?, *decimals),
            });
        }
        match pieces.iter().map(|(value, decimals)| known_text(value, *decimals)).collect::<Option<String>>() {
            Some(text) => self.text(text),
            None => Ok(Val::Message(pieces.into())),
        }
    }

    pub(super) fn text(&mut self, text: String) -> Result<Val> {
        // Text that doubles at each call must not outgrow memory before the steps run out.
        self.steps += text.len() / 16;
        self.step().map(|()| Val::Text(text.into()))
    }
}

/// How a value prints, if that is known before a run.
pub(crate) fn known_text(value: &Val, decimals: Option<u8>) -> Option<String> {
    Some(match value {
        Val::None => "none".into(),
        Val::Bool(value) => value.to_string(),
        Val::Int(dim) => dim.as_const()?.to_string(),
        Val::Float(value) => spell_float(*value, false, decimals),
        Val::Text(text) => text.to_string(),
        Val::DType(dtype) => dtype.to_string(),
        Val::ComplexType(parts) => super::complex::type_name(*parts).into(),
        _ => return None,
    })
}
