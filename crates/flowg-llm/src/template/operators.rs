//! Operators and attributes that mean something else in Python. MiniJinja has no hook for them, so their instructions
//! become calls of functions whose names no template can spell.

use std::sync::Arc;

use minijinja::formatting::{FormatStyle, format};
use minijinja::machinery::{Instruction, Instructions};
use minijinja::value::{Object, ObjectRepr, ValueKind};
use minijinja::{Environment, Error, State, Value, context};

use super::python;

/// A dictionary's methods that Jinja2 finds before its keys of the same name, each with the filter that stands for the dot.
const METHODS: [(&str, &str); 5] =
    [("copy", ".copy"), ("get", ".get"), ("items", ".items"), ("keys", ".keys"), ("values", ".values")];
/// Tells MiniJinja to look a filter up at each use.
const UNCACHED: u8 = !0;

/// A method that is named, and not called.
#[derive(Debug)]
pub(super) struct Method(Value, &'static str);

impl Object for Method {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn call(self: &Arc<Self>, state: &mut State<'_, '_>, arguments: &[Value]) -> Result<Value, Error> {
        self.0.call_method(state, self.1, arguments)
    }
}

fn builtin(state: &State, expression: &'static str, a: &Value, b: &Value) -> Result<Value, Error> {
    state.env().compile_expression(expression)?.eval(context! { a => a.clone(), b => b.clone() })
}

/// Beside a text that is marked as safe, the other is escaped.
pub(super) fn add(state: &State, a: &Value, b: &Value) -> Result<Value, Error> {
    let (Some(left), Some(right)) = (a.as_str(), b.as_str()) else {
        state.consume_fuel(a.len().unwrap_or(0).saturating_add(b.len().unwrap_or(0)) as u64)?;
        return builtin(state, "a + b", a, b);
    };
    python::charge(state, left.len() + right.len())?;
    Ok(match a.is_safe() || b.is_safe() {
        true => Value::from_safe_string(python::escaped(a)? + &python::escaped(b)?),
        false => [left, right].concat().into(),
    })
}

fn concat(state: &State, a: &Value, b: &Value) -> Result<String, Error> {
    let (left, right) = (python::str(a)?, python::str(b)?);
    python::charge(state, left.len() + right.len()).map(|()| [left, right].concat())
}

fn remainder(state: &State, a: &Value, b: &Value) -> Result<Value, Error> {
    let Some(pattern) = a.as_str() else { return builtin(state, "a % b", a, b) };
    let arguments = if b.is_tuple() { b.try_iter()?.collect() } else { vec![b.clone()] };
    let text = format(FormatStyle::Printf, pattern, &arguments)?;
    python::charge(state, text.len()).map(|()| text.into())
}

pub(super) fn add_to(jinja: &mut Environment<'static>) {
    jinja.add_function("+", add);
    jinja.add_function("~", concat);
    jinja.add_function("%", remainder);
    for (name, filter) in METHODS {
        jinja.add_filter(filter, move |value: &Value| match value.kind() {
            ValueKind::Map if super::filters::is_dictionary(value) => {
                Ok(Value::from_object(Method(value.clone(), name)))
            }
            _ => value.get_attr(name),
        });
    }
}

pub(super) fn redirect(instructions: &mut Instructions<'_>) {
    let marks_as_safe =
        |one: &Instruction| matches!(one, Instruction::ApplyFilter("safe" | "e" | "escape" | "forceescape", ..));
    let has_safe_texts = (0..).map_while(|index| instructions.get(index)).any(marks_as_safe);
    let mut index = 0;
    while let Some(instruction) = instructions.get_mut(index) {
        index += 1;
        *instruction = match *instruction {
            Instruction::Add if has_safe_texts => Instruction::CallFunction("+", Some(2)),
            Instruction::StringConcat => Instruction::CallFunction("~", Some(2)),
            Instruction::Rem => Instruction::CallFunction("%", Some(2)),
            Instruction::GetAttr(name) if let Some((_, filter)) = METHODS.iter().find(|(known, _)| *known == name) => {
                Instruction::ApplyFilter(filter, Some(1), UNCACHED)
            }
            _ => continue,
        };
    }
}
