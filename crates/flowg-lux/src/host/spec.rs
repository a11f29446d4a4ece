//! Joule's formats, such as `{:>8.2}` and `{:?}`.

use flowg_ir::{DType, Tensor};

use super::{format, malformed};
use crate::Error;
use crate::effects::Datum;
use crate::labels::Labels;

/// The fields of a record that prints as a value in a format.
pub(crate) const FORMATTED: [&str; 2] = ["%format", "%value"];
/// The format of text that does not end its line.
pub(crate) const UNENDED: &str = "unended";
/// The field of an enum that holds the number of its variant. A field for each variant follows.
pub(crate) const TAG: &str = "%tag";
/// The greatest width, and the most decimals.
const MAX_WIDTH: usize = 1000;

/// What follows the colon in a hole.
pub(crate) struct Spec {
    fill: char,
    align: Option<char>,
    has_plus: bool,
    has_prefix: bool,
    has_zeros: bool,
    width: usize,
    decimals: Option<usize>,
    style: Option<char>,
}

fn eat(text: &mut &str, sign: char) -> bool {
    text.strip_prefix(sign).map(|rest| *text = rest).is_some()
}

fn count(text: &mut &str) -> Option<usize> {
    let (digits, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    *text = rest;
    if digits.is_empty() { Some(0) } else { digits.parse().ok().filter(|&count| count <= MAX_WIDTH) }
}

impl Spec {
    pub(crate) fn parse(mut text: &str) -> Option<Self> {
        let fill = text.chars().next().filter(|_| text.chars().nth(1).is_some_and(|second| "<^>".contains(second)));
        text = &text[fill.map_or(0, char::len_utf8)..];
        let align = "<^>".chars().find(|&sign| eat(&mut text, sign));
        let [has_plus, has_prefix, has_zeros] = ['+', '#', '0'].map(|sign| eat(&mut text, sign));
        let width = count(&mut text)?;
        let decimals = if eat(&mut text, '.') { Some(count(&mut text)?) } else { None };
        let style = "?eExXbo".chars().find(|&sign| eat(&mut text, sign));
        let is_covered = text.is_empty() && !(has_prefix && style == Some('?'));
        let fill = fill.unwrap_or(' ');
        is_covered.then_some(Self { fill, align, has_plus, has_prefix, has_zeros, width, decimals, style })
    }

    fn padded(&self, text: &str, usual: char) -> String {
        let room = self.width.saturating_sub(text.chars().count());
        let before = match self.align.unwrap_or(usual) {
            '<' => 0,
            '^' => room / 2,
            _ => room,
        };
        let fill = |count| self.fill.to_string().repeat(count);
        format!("{}{text}{}", fill(before), fill(room - before))
    }

    fn number(&self, text: &str, prefix: &str) -> String {
        let (sign, digits) = match text.strip_prefix('-') {
            Some(digits) => ("-", digits),
            None => (if self.has_plus && text != "NaN" { "+" } else { "" }, text),
        };
        let width = if self.has_zeros { self.width.saturating_sub(sign.len() + prefix.len()) } else { 0 };
        self.padded(&format!("{sign}{prefix}{digits:0>width$}"), '>')
    }

    fn float<T: std::fmt::Display + std::fmt::Debug + std::fmt::LowerExp>(&self, value: T) -> String {
        let text = match (self.style, self.decimals) {
            (Some('e' | 'E'), Some(decimals)) => format!("{value:.decimals$e}"),
            (Some('e' | 'E'), None) => format!("{value:e}"),
            (_, Some(decimals)) => format!("{value:.decimals$}"),
            (Some('?'), None) => format!("{value:?}"),
            _ => value.to_string(),
        };
        self.number(&if self.style == Some('E') { text.replace('e', "E") } else { text }, "")
    }

    fn word(&self, text: &str) -> String {
        match self.style {
            Some('?') => format!("{text:?}"),
            _ => self.padded(&text.chars().take(self.decimals.unwrap_or(usize::MAX)).collect::<String>(), '<'),
        }
    }

    fn element(&self, array: &Tensor, at: usize, labels: &Labels) -> Result<String, Error> {
        let (plain, size) = (format::element(array, at, labels, None)?, array.dtype().bytes());
        let bits =
            array.bytes()[at * size..][..size].iter().rev().fold(0u64, |bits, &byte| bits << 8 | u64::from(byte));
        let prefix = |prefix| if self.has_prefix { prefix } else { "" };
        Ok(match (array.dtype(), self.style) {
            _ if *labels != Labels::None => self.word(&plain),
            (DType::Bool, _) => self.padded(&plain, '<'),
            (DType::F64, _) => self.float(f64::from_bits(bits)),
            (DType::F32, _) => self.float(f32::from_bits(bits as u32)),
            (_, Some('x')) => self.number(&format!("{bits:x}"), prefix("0x")),
            (_, Some('X')) => self.number(&format!("{bits:X}"), prefix("0x")),
            (_, Some('b')) => self.number(&format!("{bits:b}"), prefix("0b")),
            (_, Some('o')) => self.number(&format!("{bits:o}"), prefix("0o")),
            (_, Some('e' | 'E')) => self.float(plain.parse::<i128>().map_err(|_| malformed())?),
            _ => self.number(&plain, ""),
        })
    }

    /// The part of an array that starts at element `first` and has this shape.
    fn part(&self, array: &Tensor, first: usize, shape: &[usize], labels: &Labels) -> Result<String, Error> {
        let Some((&len, inner)) = shape.split_first() else { return self.element(array, first, labels) };
        let rows = (0..len).map(|at| self.part(array, first + at * inner.iter().product::<usize>(), inner, labels));
        Ok(format!("[{}]", rows.collect::<Result<Vec<_>, _>>()?.join(", ")))
    }

    /// A struct, a tuple or a variant, whose first field is its name behind a `%`.
    fn record(&self, fields: &[(String, Datum)], outputs: &[Tensor]) -> Result<String, Error> {
        let ((marker, first), fields) = fields.split_first().ok_or_else(malformed)?;
        if let (TAG, Datum::Array(tag, _)) = (&**marker, first) {
            return self.text(&fields.get(super::integer(outputs, *tag)?).ok_or_else(malformed)?.1, outputs);
        }
        let (name, is_tuple) = (marker.trim_start_matches('%'), fields.first().is_some_and(|(name, _)| name == "0"));
        let field = |(name, value): &(String, Datum)| {
            self.text(value, outputs).map(|value| if is_tuple { value } else { format!("{name}: {value}") })
        };
        let inside = fields.iter().map(field).collect::<Result<Vec<_>, _>>()?.join(", ");
        Ok(match fields.len() {
            0 => name.into(),
            1 if name.is_empty() => format!("({inside},)"),
            _ if is_tuple => format!("{name}({inside})"),
            _ => format!("{name} {{ {inside} }}"),
        })
    }

    pub(super) fn text(&self, datum: &Datum, outputs: &[Tensor]) -> Result<String, Error> {
        match datum {
            Datum::Array(output, labels) => {
                let array = outputs.get(*output).ok_or_else(malformed)?;
                self.part(array, 0, array.shape(), labels)
            }
            Datum::Record(fields) => self.record(fields, outputs),
            Datum::List(_) => format::text(datum, outputs, None),
            _ => Ok(self.word(&format::text(datum, outputs, None)?)),
        }
    }
}
