//! Tensors as nested JSON lists. Numbers that JSON lacks are the strings `"NaN"`, `"inf"` and `"-inf"`.

use std::io::{self, Write};
use std::path::Path;

use flowg_ir::Tensor;
use serde_json::Value;

use crate::elements::Elements;
use crate::text::spell;
use crate::{Contents, Datum, Error, Wanted, write_file};

fn fill(value: &Value, shape: &[usize], elements: &mut Elements) -> Result<(), String> {
    match (value, shape) {
        (Value::Array(items), [length, rest @ ..]) if items.len() == *length => (items.iter().enumerate())
            .try_for_each(|(index, item)| fill(item, rest, elements).map_err(|cause| format!("[{index}]{cause}"))),
        (_, [length, ..]) => Err(format!(": expected a list of {length}, as the first at this depth is")),
        (Value::Array(_) | Value::Object(_), []) => Err(": expected a number".into()),
        (Value::String(word), []) => elements.push(word).map_err(|cause| format!(": {cause}")),
        (_, []) => elements.push(&value.to_string()).map_err(|cause| format!(": {cause}")),
    }
}

fn tensor(value: &Value, name: Option<&str>, wanted: Wanted<'_>, notes: &mut Vec<String>) -> Result<Tensor, String> {
    let lists = std::iter::successors(value.as_array(), |items| items.first()?.as_array());
    let shape: Vec<_> = lists.map(Vec::len).collect();
    Elements::tensor(wanted(name).map(|ty| ty.dtype()), notes, |elements| {
        fill(value, &shape, elements).map_err(|cause| format!("at {}{cause}", name.unwrap_or("$")))?;
        Ok(shape.clone())
    })
}

pub(crate) fn parse(text: &str, wanted: Wanted<'_>, notes: &mut Vec<String>) -> Result<Contents, String> {
    match serde_json::from_str(text).map_err(|cause| format!("not valid JSON: {cause}"))? {
        Value::Object(mut members) => {
            // Their order must not depend on the features of `serde_json`.
            members.sort_keys();
            let member = |(name, value): (String, Value)| {
                tensor(&value, Some(&name), wanted, notes).map(|tensor| (name, tensor))
            };
            members.into_iter().map(member).collect::<Result<_, _>>().map(Contents::Named)
        }
        value => tensor(&value, None, wanted, notes).map(Contents::One),
    }
}

fn list(
    out: &mut dyn Write,
    count: usize,
    mut item: impl FnMut(&mut dyn Write, usize) -> io::Result<()>,
) -> io::Result<()> {
    write!(out, "[")?;
    (0..count)
        .try_for_each(|index| write!(out, "{}", if index > 0 { "," } else { "" }).and_then(|()| item(out, index)))?;
    write!(out, "]")
}

fn nest(out: &mut dyn Write, shape: &[usize], words: &mut dyn Iterator<Item = String>) -> io::Result<()> {
    match shape {
        [length, rest @ ..] => list(out, *length, |out, _| nest(out, rest, words)),
        [] => number(out, &words.next().unwrap_or_default()),
    }
}

pub(crate) fn number(out: &mut dyn Write, word: &str) -> io::Result<()> {
    if word.ends_with("inf") || word == "NaN" { write!(out, "{word:?}") } else { write!(out, "{word}") }
}

fn print(out: &mut dyn Write, datum: &Datum) -> io::Result<()> {
    let one = |out: &mut dyn Write, tensor: &Tensor| nest(out, tensor.shape(), &mut spell(tensor));
    match datum {
        Datum::Optional(None) => write!(out, "null"),
        Datum::Optional(Some(datum)) => print(out, datum),
        Datum::Sequence(tensors) => list(out, tensors.len(), |out, index| one(out, &tensors[index])),
        _ => datum.tensors().iter().try_for_each(|tensor| one(out, tensor)),
    }
}

/// Writes a tensor, a list for a sequence, or `null` for an empty optional.
pub fn write(path: &Path, datum: &Datum) -> Result<(), Error> {
    write_file(path, |out| print(out, datum).and_then(|()| writeln!(out)))
}
