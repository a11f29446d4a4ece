//! Calls: arguments meet parameters, and the callee is written out.

use std::rc::Rc;

use super::Evaluator;
use super::complex::type_name;
use crate::fault::{Fault, Result, Severity, fail};
use crate::files::Span;
use crate::syntax::tree::{Argument, Expr, Function, Kind, Name, Role};
use crate::syntax::walk::ATOMICS;
use crate::value::{Access, Closure, Val};

/// The deepest nesting of calls.
const MAX_CALLS: usize = 256;

#[derive(Clone)]
pub(super) struct Given {
    pub(super) name: Option<Name>,
    pub(super) value: Val,
    pub(super) span: Option<Span>,
}

fn at(fault: Fault, span: Option<Span>) -> Fault {
    if let Some(span) = span { fault.at(span) } else { fault }
}

/// The argument for each of these parameters, if it has one.
pub(super) fn arrange(callee: &str, parameters: &[&str], arguments: Vec<Given>) -> Result<Vec<Option<Given>>> {
    let (mut slots, mut follows_name) = (parameters.iter().map(|_| None).collect::<Vec<_>>(), false);
    for (position, argument) in arguments.into_iter().enumerate() {
        let fault = |cause: String| at(Fault::new(cause), argument.span);
        let slot = match &argument.name {
            None if follows_name => {
                return Err(fault("an argument with no name must come before those with one".into()));
            }
            None if position < slots.len() => position,
            None => return Err(fault(format!("`{callee}({})` takes no further argument", parameters.join(", ")))),
            Some(name) => parameters.iter().position(|parameter| *parameter == &**name).ok_or_else(|| {
                fault(format!("`{callee}({})` has no parameter `{name}`", parameters.join(", ")))
                    .suggest(name, parameters)
            })?,
        };
        if slots[slot].is_some() {
            return Err(fault(format!("`{}` is given twice", parameters[slot])));
        }
        follows_name |= argument.name.is_some();
        slots[slot] = Some(argument);
    }
    Ok(slots)
}

impl Evaluator {
    pub(crate) fn signature(&self, function: &Function) -> String {
        let names: Vec<_> = function.parameters.iter().map(|parameter| &*parameter.name).collect();
        format!("fn {}({})", function.name.trim_start_matches("the function"), names.join(", "))
    }

    pub(super) fn arguments(&mut self, arguments: &[Argument]) -> Result<Vec<Given>> {
        let given = |Argument { name, value }: &Argument| {
            let span = Some(name.as_ref().map_or(value.span, |(_, span)| span.to(value.span)));
            Ok(Given { name: name.as_ref().map(|(name, _)| name.clone()), value: self.eval(value)?, span })
        };
        arguments.iter().map(given).collect()
    }

    /// `x.f(y)` is `f(x, y)`, unless `x` has an `f` of its own.
    pub(super) fn call_expression(&mut self, callee: &Expr, arguments: &[Argument], span: Span) -> Result<Val> {
        let mut given = Vec::new();
        let function = match &callee.kind {
            Kind::Name(name) if ATOMICS.contains(&&**name) => return self.placed(span, |e| e.atomic(name, arguments)),
            Kind::Field(owner, name, at) => match (self.eval(owner)?, self.callable(name)) {
                (value, Some(function)) if !matches!(value, Val::Module(_)) && value.field(name).is_none() => {
                    given.push(Given { name: None, value, span: Some(owner.span) });
                    function
                }
                (value @ (Val::Module(_) | Val::Group(_)), _) => {
                    self.field(&value, name).map_err(|fault| fault.at(*at))?
                }
                _ => return Err(self.unknown(name).at(*at)),
            },
            Kind::Name(name) if let Some(function) = self.callable(name) => function,
            _ => self.eval(callee)?,
        };
        self.note_type(&function, span);
        given.extend(self.arguments(arguments)?);
        self.placed(span, |evaluator| evaluator.call(&function, given, span))
    }

    /// A variable that holds data does not hide a function of its name from a call.
    fn callable(&self, name: &str) -> Option<Val> {
        let is_callable = |value: &Val| {
            matches!(value, Val::Function(_) | Val::Builtin(_) | Val::Derived(_) | Val::Model(_) | Val::Poison)
                || matches!(value, Val::DType(_) | Val::ComplexType(_))
        };
        [&self.scope, &self.scope.of_file(), &self.scope.of_prelude()]
            .into_iter()
            .filter_map(|scope| scope.find(name))
            .map(|x| x.get())
            .find(is_callable)
    }

    pub(crate) fn apply(&mut self, function: &Val, arguments: impl IntoIterator<Item = Val>) -> Result<Val> {
        let given = arguments.into_iter().map(|value| Given { name: None, value, span: None });
        self.call(function, given.collect(), self.here)
    }

    /// Calls a function that needs no import, whatever the program has given that name to.
    pub(super) fn call_library(&mut self, name: &str, arguments: impl IntoIterator<Item = Val>) -> Result<Val> {
        self.apply(&self.prelude.find(name).expect("it is built in").get(), arguments)
    }

    pub(super) fn call(&mut self, function: &Val, given: Vec<Given>, span: Span) -> Result<Val> {
        match function {
            Val::Poison => Err(Fault::echo()),
            Val::Function(closure) => self.call_closure(closure, given, span),
            Val::Derived(derived) => self.call_derived(derived, given, span),
            Val::Model(model) => self.call_model(model, given),
            Val::DType(dtype) => match &arrange(dtype.name(), &["x"], given)?[0] {
                Some(x) => Ok(self.converted(&x.value, *dtype)?.into()),
                None => fail!("`{dtype}(x)` needs something to convert"),
            },
            &Val::ComplexType(dtype) => match &arrange(type_name(dtype), &["x"], given)?[0] {
                Some(x) => self.parts(&x.value).and_then(|parts| self.complex_of(&parts, dtype)),
                None => fail!("`{}(x)` needs something to convert", type_name(dtype)),
            },
            Val::Builtin(builtin) => {
                let values = match builtin.parameters() {
                    None if let Some(named) = given.iter().find(|argument| argument.name.is_some()) => {
                        return Err(at(Fault::new(format!("`{}` takes no names", builtin.signature)), named.span));
                    }
                    None => given.into_iter().map(|argument| argument.value).collect(),
                    Some(parameters) => {
                        let names: Vec<_> = parameters.iter().map(|(name, _)| *name).collect();
                        let value = |(slot, (name, default)): (Option<Given>, &(&str, Option<Val>))| {
                            let missing = || Fault::new(format!("`{}` needs `{name}`", builtin.signature));
                            slot.map(|argument| argument.value).or(default.clone()).ok_or_else(missing)
                        };
                        arrange(builtin.name(), &names, given)?
                            .into_iter()
                            .zip(&parameters)
                            .map(value)
                            .collect::<Result<Vec<_>>>()?
                    }
                };
                self.on_complex(builtin.name(), &values)?.map_or_else(|| (builtin.run)(self, &values), Ok)
            }
            _ => Err(self.expected("a function", function)),
        }
    }

    fn call_closure(&mut self, closure: &Rc<Closure>, given: Vec<Given>, span: Span) -> Result<Val> {
        let function = &*closure.function;
        let names: Vec<_> = function.parameters.iter().map(|parameter| &*parameter.name).collect();
        let slots = arrange(&function.name, &names, given)?;
        if self.calls == MAX_CALLS {
            let fault =
                Fault::new(format!("calls nest more than {MAX_CALLS} deep, the last being of `{}`", function.name));
            return Err(fault.help("recursion must end at compile time; write a loop").with(Severity::Fatal));
        }
        self.called.insert(function.span);
        self.calls += 1;
        let earlier = self.faults.len();
        let result = self.within(closure.scope.inner(), |evaluator| {
            evaluator.parameters(function, slots)?;
            evaluator.enter(function).map_err(|fault| fault.called_from(span))
        });
        self.calls -= 1;
        let inner = self.faults.split_off(earlier);
        self.faults.extend(inner.into_iter().map(|fault| fault.called_from(span)));
        result
    }

    fn parameters(&mut self, function: &Function, slots: Vec<Option<Given>>) -> Result<()> {
        for (parameter, slot) in function.parameters.iter().zip(slots) {
            let (mut value, span) = match (slot, &parameter.default) {
                (Some(argument), _) => (argument.value, argument.span),
                (None, Some(default)) => (self.eval(default)?, None),
                (None, None) => fail!("`{}` needs `{}`", &self.signature(function)[3..], parameter.name),
            };
            self.check_real(function, &value).map_err(|fault| at(fault, span))?;
            if let Some(wanted) =
                parameter.annotation.as_ref().filter(|_| !value.is_none() || parameter.default.is_none())
            {
                let what = format!("`{}` of `{}`", parameter.name, function.name);
                value = self.conform(value, wanted, &what).map_err(|fault| at(fault, span))?;
            }
            self.scope.declare(&parameter.name, value, Access::Fixed);
        }
        Ok(())
    }

    /// Runs a function whose parameters are in scope.
    pub(super) fn enter(&mut self, function: &Function) -> Result<Val> {
        if let Some(budget) = function.budget { self.budgeted(function, budget) } else { self.body_of(function) }
    }

    pub(super) fn body_of(&mut self, function: &Function) -> Result<Val> {
        let value = match &function.role {
            Role::Plain => self.block(&function.body)?,
            Role::Stage { dormant, rule } => self.stage(function, *dormant, rule.as_deref())?,
            Role::Kernel { source, threads } => return self.kernel(function, source, threads.as_ref()),
            Role::Codec(layout) => return self.codec(function, layout),
        };
        self.returned(function, value)
    }

    pub(super) fn returned(&mut self, function: &Function, value: Val) -> Result<Val> {
        let Some(wanted) = &function.result else { return Ok(value) };
        let place = function.body.last().map_or(function.span, |last| last.span);
        let result = self.conform(value, wanted, &format!("the result of `{}`", function.name));
        result.map_err(|fault| fault.at(place).label(wanted.span, "declared here"))
    }
}
