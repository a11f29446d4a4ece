//! The spelling of dimensions: integers, names, `+ - * /` (floor division), `min(a, b)`, `max(a, b)`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::symbol::is_name_char;
use super::{Atom, Dim, Function, MAX_DEPTH, MAX_SIZE};
use crate::error::ensure;
use crate::{Error, ErrorKind, Result};

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(value) = self.as_const() {
            return write!(f, "{value}");
        }
        for (position, (atoms, coefficient)) in self.monomials().enumerate() {
            f.write_str(match (position, coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let mut separator = "";
            if coefficient.abs() != 1 || atoms.is_empty() {
                write!(f, "{}", coefficient.abs())?;
                separator = "*";
            }
            for atom in atoms {
                f.write_str(std::mem::replace(&mut separator, "*"))?;
                match atom {
                    Atom::Symbol(name) => f.write_str(name)?,
                    Atom::Overflow => f.write_str("<overflow>")?,
                    Atom::Call(Function::Min, of) => write!(f, "min({}, {})", of[0], of[1])?,
                    Atom::Call(Function::Max, of) => write!(f, "max({}, {})", of[0], of[1])?,
                    Atom::Call(Function::FloorDiv, of) if coefficient == 1 && atoms.len() == 1 => {
                        write!(f, "{} / {}", Operand(&of[0]), Operand(&of[1]))?
                    }
                    Atom::Call(Function::FloorDiv, of) => write!(f, "({} / {})", Operand(&of[0]), Operand(&of[1]))?,
                }
            }
        }
        Ok(())
    }
}

/// A side of a division, in parentheses unless it is one word.
struct Operand<'a>(&'a Dim);

impl fmt::Display for Operand<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bare = self.0.as_symbol().is_some() || self.0.as_const().is_some_and(|value| value >= 0);
        if bare { write!(f, "{}", self.0) } else { write!(f, "({})", self.0) }
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

struct Parser<'a> {
    rest: &'a str,
    depth: usize,
    /// What is left of the parts that products and quotients may build on the way.
    fuel: usize,
}

impl Parser<'_> {
    fn eat(&mut self, token: char) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, token: char) -> Result<(), String> {
        ensure!(self.eat(token), "expected `{token}`");
        Ok(())
    }

    fn sum(&mut self) -> Result<Dim, String> {
        self.depth += 1;
        ensure!(self.depth <= 2 * MAX_DEPTH + 1, "it nests more than {MAX_DEPTH} levels deep");
        let mut terms = Vec::new();
        loop {
            if self.eat('-') {
                terms.push(self.product(!terms.is_empty(), -1)?);
            } else if terms.is_empty() || self.eat('+') {
                terms.push(self.product(false, 1)?);
            } else {
                self.depth -= 1;
                return Ok(terms.iter().sum());
            }
        }
    }

    /// A leading minus belongs to the first factor, but a subtraction to the whole product. The two
    /// differ only if the product divides.
    fn product(&mut self, subtracted: bool, sign: i64) -> Result<Dim, String> {
        let mut product = self.factor(sign)?;
        let mut signed = true;
        loop {
            if self.eat('*') {
                product = product * self.factor(1)?;
            } else if self.eat('/') {
                if subtracted && std::mem::take(&mut signed) {
                    product = product * -1;
                }
                product = product.floor_div(&self.factor(1)?);
            } else {
                return Ok(if signed { product } else { product * -1 });
            }
            self.fuel = self.fuel.checked_sub(product.size).ok_or("it is too large")?;
        }
    }

    fn factor(&mut self, sign: i64) -> Result<Dim, String> {
        if self.eat('(') {
            let inner = self.sum()?;
            self.expect(')')?;
            return Ok(inner * sign);
        }
        let (word, rest) = self.rest.split_at(self.rest.find(|c| !is_name_char(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        ensure!(!word.is_empty(), "expected a number, a name or `(`");
        if word.starts_with(|c: char| c.is_ascii_digit()) {
            let value = word.parse::<u64>().ok().and_then(|n| i64::try_from(i128::from(n) * i128::from(sign)).ok());
            return value.map(Dim::from).ok_or_else(|| "a number is malformed or overflows 64 bits".into());
        }
        let function = match word {
            "min" if self.eat('(') => Function::Min,
            "max" if self.eat('(') => Function::Max,
            _ => return Ok(Dim::symbol(word) * sign),
        };
        let a = self.sum()?;
        self.expect(',')?;
        let b = self.sum()?;
        self.expect(')')?;
        Ok(function.apply(&a, &b) * sign)
    }
}

impl Dim {
    /// Parses the expression at the start of `text`, and returns it with what follows.
    pub(crate) fn parse_prefix(text: &str) -> Result<(Dim, &str), String> {
        let mut parser = Parser { rest: text, depth: 0, fuel: 64 * MAX_SIZE };
        let dim = parser.sum()?;
        ensure!(!dim.is_overflow(), "it overflows 64 bits or is too large");
        Ok((dim, parser.rest))
    }
}

impl FromStr for Dim {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let cause = match Self::parse_prefix(text) {
            Ok((dim, "")) => return Ok(dim),
            Ok(_) => "expected an operator".into(),
            Err(cause) => cause,
        };
        let excerpt: String = text.chars().take(60).collect();
        Err(Error::new(ErrorKind::Format, format!("dimension {excerpt:?}"), cause))
    }
}

impl Serialize for Dim {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.as_const() {
            Some(value) if serializer.is_human_readable() => serializer.serialize_i64(value),
            _ => serializer.collect_str(self),
        }
    }
}

impl<'de> Deserialize<'de> for Dim {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl de::Visitor<'_> for Visitor {
            type Value = Dim;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an integer or an expression over symbols")
            }

            fn visit_i64<E: de::Error>(self, value: i64) -> Result<Dim, E> {
                Ok(value.into())
            }

            fn visit_u64<E: de::Error>(self, value: u64) -> Result<Dim, E> {
                i64::try_from(value).map(Dim::from).map_err(E::custom)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Dim, E> {
                text.parse().map_err(E::custom)
            }
        }

        if deserializer.is_human_readable() {
            deserializer.deserialize_any(Visitor)
        } else {
            deserializer.deserialize_str(Visitor)
        }
    }
}
