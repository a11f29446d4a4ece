//! Turns values into JSON as they arrive. Models write them as JSON, as Python does, or with bare keys.

use super::marker::Unit;

/// Appends a character as it stands inside a JSON string.
pub(super) fn escape(c: char, out: &mut String) {
    match c {
        '"' | '\\' | '\n' | '\r' | '\t' => out.extend(c.escape_default()),
        ..' ' => *out += &format!("\\u{:04x}", u32::from(c)),
        _ => out.push(c),
    }
}

pub(super) fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// JSON passes through unchanged.
#[derive(Default)]
pub(super) struct Notation {
    /// A control token that stands for a quotation mark. Nothing is escaped between two of them.
    quote: Option<Unit>,
    /// The mark that has opened the string that it is in.
    string: Option<Unit>,
    is_escaped: bool,
    depth: usize,
    /// A key or a value without quotation marks. What follows it tells which.
    word: String,
}

impl Notation {
    pub(super) fn new(quote: Option<Unit>) -> Self {
        Self { quote, ..Self::default() }
    }

    /// The JSON of a whole value.
    pub(super) fn translate(text: &str) -> String {
        let (mut notation, mut out) = (Self::default(), String::new());
        text.chars().for_each(|c| notation.push(Unit::Char(c), &mut out));
        notation.end_word(false, &mut out);
        out
    }

    /// How many brackets are open, unless it is in a string.
    pub(super) fn depth(&self) -> Option<usize> {
        self.string.is_none().then_some(self.depth)
    }

    /// Whether `unit` can be no part of a value, so that the model has gone on without closing it.
    pub(super) fn is_left_by(&self, unit: Unit) -> bool {
        self.string.is_none() && Some(unit) != self.quote && matches!(unit, Unit::Control(_) | Unit::Char('<' | '`'))
    }

    fn end_word(&mut self, is_key: bool, out: &mut String) {
        match self.word.trim_end() {
            "" => {}
            key if is_key => *out += &quoted(key),
            "True" => *out += "true",
            "False" => *out += "false",
            "None" => *out += "null",
            _ => *out += &self.word,
        }
        self.word.clear();
    }

    fn push_in_string(&mut self, mark: Unit, unit: Unit, out: &mut String) {
        match (std::mem::take(&mut self.is_escaped), unit) {
            (true, Unit::Char('\'')) => out.push('\''),
            (true, Unit::Char(c)) => out.extend(['\\', c]),
            _ if unit == mark => {
                self.string = None;
                out.push('"');
            }
            (_, Unit::Char('\\')) if mark.char().is_some() => self.is_escaped = true,
            (_, Unit::Char(c)) => escape(c, out),
            (_, Unit::Control(_)) => {}
        }
    }

    pub(super) fn push(&mut self, unit: Unit, out: &mut String) {
        if let Some(mark) = self.string {
            return self.push_in_string(mark, unit, out);
        }
        let sign = match unit {
            _ if Some(unit) == self.quote => '"',
            Unit::Char('"' | '\'') => '"',
            Unit::Char(':' | '=') => ':',
            // The outermost parentheses hold Python's keyword arguments, and others a tuple.
            Unit::Char('(') => {
                if self.depth == 0 {
                    '{'
                } else {
                    '['
                }
            }
            Unit::Char(')') => {
                if self.depth == 1 {
                    '}'
                } else {
                    ']'
                }
            }
            Unit::Char(c @ ('{' | '}' | '[' | ']' | ',')) => c,
            Unit::Char(c) if c.is_whitespace() && self.word.is_empty() => c,
            Unit::Char(c) => return self.word.push(c),
            Unit::Control(_) => return,
        };
        self.end_word(sign == ':', out);
        out.push(sign);
        match sign {
            '"' => self.string = Some(unit),
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}
