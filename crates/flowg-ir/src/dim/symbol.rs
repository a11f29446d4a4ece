//! Declared symbols and their values.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Dim, Error, ErrorKind, Result};

/// A named size with inclusive bounds.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "UncheckedSymbol")]
pub struct Symbol {
    name: String,
    min: i64,
    max: Option<i64>,
}

#[derive(Deserialize)]
struct UncheckedSymbol {
    name: String,
    min: i64,
    max: Option<i64>,
}

impl TryFrom<UncheckedSymbol> for Symbol {
    type Error = Error;

    fn try_from(symbol: UncheckedSymbol) -> Result<Self> {
        Self::new(&symbol.name, symbol.min, symbol.max)
    }
}

impl Symbol {
    /// A symbol. Its name is ASCII letters, digits and `_`, and does not start with a digit.
    pub fn new(name: &str, min: i64, max: Option<i64>) -> Result<Self> {
        let fail = |cause| Err(Error::invalid(format!("symbol {name:?}"), cause));
        if name.starts_with(|c: char| c.is_ascii_digit()) || name.is_empty() || !name.chars().all(is_name_char) {
            return fail("a name is ASCII letters, digits and `_`, and does not start with a digit");
        }
        if min < 0 || max.is_some_and(|max| max < min) {
            return fail("its bounds must satisfy 0 <= min <= max");
        }
        Ok(Self { name: name.into(), min, max })
    }

    /// The name that dimensions use.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The least value.
    pub fn min(&self) -> i64 {
        self.min
    }

    /// The greatest value, if there is one.
    pub fn max(&self) -> Option<i64> {
        self.max
    }

    /// The symbol as a dimension.
    pub fn dim(&self) -> Dim {
        Dim::symbol(&self.name)
    }

    /// Refuses a value outside the bounds.
    pub fn check(&self, value: i64) -> Result<()> {
        let cause = match self.max {
            _ if value < self.min => format!("{value} is below its minimum of {}", self.min),
            Some(max) if value > max => format!("{value} is above its maximum of {max}"),
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Dimension, format!("symbol {}", self.name), cause))
    }
}

pub(super) fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// Values for symbols.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Bindings(BTreeMap<String, i64>);

impl Bindings {
    /// No values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives a symbol a value, replacing any that it had.
    pub fn set(&mut self, name: &str, value: i64) {
        self.0.insert(name.into(), value);
    }

    /// A symbol's value.
    pub fn get(&self, name: &str) -> Option<i64> {
        self.0.get(name).copied()
    }

    /// Every name and value, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = (&str, i64)> {
        self.0.iter().map(|(name, value)| (name.as_str(), *value))
    }
}

impl<S: Into<String>> FromIterator<(S, i64)> for Bindings {
    fn from_iter<I: IntoIterator<Item = (S, i64)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value)).collect())
    }
}
