//! Tables as JSON: a list of records, a record on each line, or an object of columns.

use std::borrow::Cow;
use std::fmt;
use std::io::{self, Write};

use foldhash::HashMap;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::infer::{self, Cells};
use super::survey::Cell;
use super::{Column, Options, Table};

/// A string, which is copied only if it has escapes.
#[derive(serde::Deserialize, PartialEq)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// An object's members, in order and unparsed.
struct Members<'a>(Vec<(Text<'a>, &'a RawValue)>);

impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(member) = map.next_entry()? {
            self.0.push(member);
        }
        Ok(self)
    }
}

fn parse<'a, T: Deserialize<'a>>(value: &'a RawValue) -> Option<T> {
    serde_json::from_str(value.get()).ok()
}

/// A header may start with a bracket too, as in `[id],[name]`.
pub(super) fn is_json(text: &str) -> bool {
    let rest = text.trim_start().strip_prefix(['[', '{']);
    rest.is_some_and(|rest| text.trim_start().starts_with('{') || !rest.starts_with(char::is_alphabetic))
}

enum Layout<'a> {
    Records(Vec<&'a RawValue>),
    Columns(Vec<(Text<'a>, Vec<&'a RawValue>)>),
}

impl<'a> Layout<'a> {
    fn of_object(object: &'a RawValue) -> Result<Self, String> {
        let Members(members) = parse(object).ok_or("it holds neither records nor columns")?;
        let is_records =
            |value: &&RawValue| value.get().strip_prefix('[').is_some_and(|r| r.trim_start().starts_with('{'));
        match members.iter().map(|member| member.1).filter(is_records).collect::<Vec<_>>()[..] {
            [] => {}
            [records] => return Ok(Self::Records(parse(records).unwrap_or_default())),
            _ => return Err("it holds several lists of records; save each in a file of its own".into()),
        }
        if members.iter().any(|(_, value)| !value.get().starts_with(['[', '{'])) {
            return Ok(Self::Records(vec![object]));
        }
        // A column may be an object too, whose keys name the rows.
        let (mut columns, mut rows) = (Vec::new(), None);
        for (name, value) in members {
            let (keys, cells): (Vec<_>, Vec<_>) = match parse(value) {
                Some(Members(cells)) => cells.into_iter().unzip(),
                None => (Vec::new(), parse(value).unwrap_or_default()),
            };
            match &rows {
                None => rows = Some((cells.len(), keys)),
                Some((count, first)) if *count == cells.len() && *first == keys => {}
                Some(_) => return Err(format!("column {:?} does not have the rows of the first column", name.0)),
            }
            columns.push((name, cells));
        }
        Ok(Self::Columns(columns))
    }
}

struct Document<'a> {
    layout: Layout<'a>,
    places: HashMap<String, usize>,
    bytes: usize,
}

impl Cells for Document<'_> {
    const UNIT: &'static str = "record";
    const HAS_STRINGS: bool = true;

    fn walk(&mut self, mut visit: impl FnMut(Cell<'_>)) -> Result<usize, String> {
        let mut last_rows = Vec::new();
        let mut column = |name: &str, row: usize| {
            let next = self.places.len();
            let column =
                self.places.get(name).copied().unwrap_or_else(|| *self.places.entry(name.into()).or_insert(next));
            last_rows.resize(last_rows.len().max(column + 1), None);
            let repeated = last_rows[column].replace(row) == Some(row);
            if repeated { Err(format!("record {} has the key {name:?} twice", row + 1)) } else { Ok(column) }
        };
        let mut cell = |row: usize, column, value: &RawValue| {
            let string = value.get().starts_with('"').then(|| parse::<Text<'_>>(value)).flatten();
            if value.get() != "null" {
                let text = string.as_ref().map_or(value.get(), |string| &string.0);
                visit(Cell { row, line: row + 1, column, text, is_string: string.is_some() });
            }
        };
        match &self.layout {
            Layout::Records(records) => {
                for (row, record) in records.iter().enumerate() {
                    let Members(members) = parse(record).ok_or_else(|| format!("record {} is no object", row + 1))?;
                    for (name, value) in members {
                        cell(row, column(name.0.trim(), row)?, value);
                    }
                }
                Ok(records.len())
            }
            Layout::Columns(columns) => {
                for (name, values) in columns {
                    let column = column(name.0.trim(), 0)?;
                    values.iter().enumerate().for_each(|(row, value)| cell(row, column, value));
                }
                Ok(columns.first().map_or(0, |(_, values)| values.len()))
            }
        }
    }

    fn names(&self) -> Vec<String> {
        let mut names = vec![String::new(); self.places.len()];
        self.places.iter().for_each(|(name, &place)| names[place].clone_from(name));
        names
    }

    fn favours_points(&self) -> bool {
        true
    }

    fn bytes(&self) -> usize {
        self.bytes
    }
}

pub(super) fn read(text: &str, options: &Options, notes: &mut Vec<String>) -> Result<Vec<Column>, String> {
    let values = serde_json::Deserializer::from_str(text).into_iter().collect::<Result<Vec<&RawValue>, _>>();
    let values = values.map_err(|cause| format!("not valid JSON: {cause}"))?;
    let layout = match values[..] {
        [] => return Err("it is empty".into()),
        [list] if list.get().starts_with('[') => Layout::Records(parse(list).unwrap_or_default()),
        [object] => Layout::of_object(object)?,
        _ => Layout::Records(values),
    };
    // JSON's own numbers have decimal points, whatever its strings have.
    let options = options.clone().decimal_comma(false);
    infer::columns(&mut Document { layout, places: HashMap::default(), bytes: text.len() }, &options, notes)
}

/// Writes records: one on each line, in a list unless `lines`.
pub(super) fn write(out: &mut dyn Write, table: &Table, lines: bool) -> io::Result<()> {
    let names =
        table.columns.iter().map(|column| serde_json::to_string(&column.name)).collect::<Result<Vec<_>, _>>()?;
    write!(out, "{}", if lines { "" } else { "[\n" })?;
    for row in 0..table.rows() {
        for (index, (column, name)) in table.columns.iter().zip(&names).enumerate() {
            write!(out, "{}{name}:", if index == 0 { '{' } else { ',' })?;
            match column.cell(row) {
                None => write!(out, "null")?,
                Some(word) if column.is_number(row) => crate::json::number(out, &word)?,
                Some(word) if column.style.is_json && serde_json::from_str::<&RawValue>(&word).is_ok() => {
                    write!(out, "{}", word.replace(['\n', '\r'], " "))?
                }
                Some(word) => serde_json::to_writer(&mut *out, &word)?,
            }
        }
        writeln!(out, "}}{}", if lines || row + 1 == table.rows() { "" } else { "," })?;
    }
    write!(out, "{}", if lines { "" } else { "]\n" })
}
