//! From text to tokens.

use std::fmt;

use super::tree::Name;
use crate::fault::{Fault, Result};
use crate::files::Span;
use crate::syntax::scan::Scan;

/// The deepest nesting of brackets.
const MAX_BRACKETS: usize = 200;
const RAW_QUOTES: &str = "\"\"\"";

pub(crate) const KEYWORDS: &[&str] = &[
    "break", "continue", "else", "false", "fn", "for", "if", "import", "in", "let", "map", "none", "return", "true",
    "var", "while",
];

/// Longer ones first.
const SIGNS: &[&str] = &[
    "...", "<<=", ">>=", "//=", "**", "//", "..", "->", "|>", "==", "!=", "<=", ">=", "<<", ">>", "&&", "||", "+=",
    "-=", "*=", "/=", "%=", "&=", "|=", "^=", "+", "-", "*", "/", "%", "@", "&", "|", "^", "!", "~", "<", ">", "=",
    ".", ",", ":", ";", "(", ")", "[", "]", "{", "}",
];

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Token {
    Int(i64),
    Float(f64),
    Imaginary(f64),
    Text(Vec<Chunk>),
    Name(Name),
    /// Punctuation or a keyword.
    Sign(&'static str),
    /// In joules.
    Budget(f64),
    Newline,
    End,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Chunk {
    Plain(String),
    /// The code between braces.
    Hole(Span),
}

impl Token {
    pub(super) fn is(&self, sign: &str) -> bool {
        matches!(self, Self::Sign(own) if *own == sign)
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(_) | Self::Float(_) | Self::Imaginary(_) => f.write_str("a number"),
            Self::Text(_) => f.write_str("text"),
            Self::Name(name) => write!(f, "`{name}`"),
            Self::Sign(sign) => write!(f, "`{sign}`"),
            Self::Budget(_) => f.write_str("a budget"),
            Self::Newline => f.write_str("the end of the line"),
            Self::End => f.write_str("the end"),
        }
    }
}

/// Whether text has a bracket or a raw text that a further line might close.
pub(crate) fn is_unfinished(text: &str) -> bool {
    let mut lexer = Lexer::new(text, Span { file: 0, start: 0, end: text.len() as u32 });
    lexer.scan().map_or(text.matches(RAW_QUOTES).count() % 2 == 1, |_| !lexer.open.is_empty())
}

pub(super) struct Lexer<'a> {
    /// Up to the end of what is read.
    text: &'a str,
    file: u32,
    at: usize,
    /// The brackets that are open, and where.
    open: Vec<(&'static str, Span)>,
}

impl<'a> Scan<'a> for Lexer<'a> {
    fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    fn advance(&mut self, bytes: usize) {
        self.at += bytes;
    }
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a str, span: Span) -> Self {
        Self { text: &text[..span.end as usize], file: span.file, at: span.start as usize, open: vec![] }
    }

    fn since(&self, start: usize) -> Span {
        Span { file: self.file, start: start as u32, end: self.at as u32 }
    }

    pub(super) fn tokens(mut self) -> Result<Vec<(Token, Span)>> {
        let tokens = self.scan()?;
        match self.open.last() {
            Some((bracket, span)) => Err(Fault::new(format!("this `{bracket}` is never closed")).at(*span)),
            None => Ok(tokens),
        }
    }

    fn scan(&mut self) -> Result<Vec<(Token, Span)>> {
        let mut tokens: Vec<(Token, Span)> = Vec::new();
        loop {
            self.run(|c| c.is_whitespace() && c != '\n');
            if self.open.is_empty()
                && tokens.last().is_none_or(|(last, _)| *last == Token::Newline)
                && let Some((len, joules)) = super::budget::scan(self.rest())
            {
                self.at += len;
                let span = self.since(self.at - len);
                tokens.push((Token::Budget(joules.map_err(|fault| fault.at(span))?), span));
                continue;
            } else if self.eat("#") {
                self.run(|c| c != '\n');
            }
            let start = self.at;
            let token = self.token().map_err(|fault| fault.at(self.since(start)))?;
            let is_idle = self.open.last().is_some_and(|(bracket, _)| *bracket != "{")
                || tokens.last().is_none_or(|(last, _)| *last == Token::Newline);
            match token {
                Token::Newline if is_idle => {}
                Token::Newline => tokens.push((token, Span { end: start as u32, ..self.since(start) })),
                Token::End => {
                    tokens.push((token, self.since(start)));
                    return Ok(tokens);
                }
                _ => tokens.push((token, self.since(start))),
            }
        }
    }

    fn token(&mut self) -> Result<Token> {
        let (start, Some(first)) = (self.at, self.rest().chars().next()) else { return Ok(Token::End) };
        if self.eat("\n") {
            Ok(Token::Newline)
        } else if first.is_ascii_digit() {
            self.number()
        } else if first.is_alphabetic() || first == '_' {
            let word = self.run(|c| c.is_alphanumeric() || c == '_');
            Ok(KEYWORDS.iter().find(|keyword| **keyword == word).map_or(Token::Name(word.into()), |k| Token::Sign(k)))
        } else if self.eat(RAW_QUOTES) {
            let (raw, _) = self.rest().split_once(RAW_QUOTES).ok_or_else(|| Fault::new("this text never ends"))?;
            self.at += raw.len() + RAW_QUOTES.len();
            Ok(Token::Text(vec![Chunk::Plain(raw.into())]))
        } else if self.eat("\"") {
            self.quoted()
        } else if let Some(&sign) = SIGNS.iter().find(|sign| self.eat(sign)) {
            self.bracket(sign, self.since(start))?;
            Ok(Token::Sign(sign))
        } else {
            self.char();
            let fault = Fault::new(format!("the character {first:?} has no meaning here"));
            Err(if "'“”‘’".contains(first) {
                fault.help("text stands between plain double quotes")
            } else {
                fault
            })
        }
    }

    fn bracket(&mut self, sign: &'static str, span: Span) -> Result<()> {
        let opener = match sign {
            "(" | "[" | "{" if self.open.len() == MAX_BRACKETS => {
                return Err(Fault::new(format!("brackets nest more than {MAX_BRACKETS} deep")));
            }
            "(" | "[" | "{" => {
                self.open.push((sign, span));
                return Ok(());
            }
            ")" => "(",
            "]" => "[",
            "}" => "{",
            _ => return Ok(()),
        };
        match self.open.pop() {
            Some((bracket, _)) if bracket == opener => Ok(()),
            Some((bracket, at)) => Err(Fault::new(format!("`{sign}` does not close `{bracket}`")).label(at, "opened")),
            None => Err(Fault::new(format!("this `{sign}` closes nothing"))),
        }
    }

    fn number(&mut self) -> Result<Token> {
        let (start, is_digit) = (self.at, |c: char| c.is_ascii_digit() || c == '_');
        let too_large = |_| Fault::new("this is no integer of 64 bits");
        if let Some(radix) = [("0x", 16), ("0b", 2)].into_iter().find(|(prefix, _)| self.eat(prefix)).map(|x| x.1) {
            let digits = self.run(|c| c.is_ascii_alphanumeric() || c == '_').replace('_', "");
            return u64::from_str_radix(&digits, radix).map(|bits| Token::Int(bits as i64)).map_err(too_large);
        }
        self.run(is_digit);
        // After a dot it names a member of a tuple.
        let is_member = self.text[..start].ends_with('.') && !self.text[..start].ends_with("..");
        let whole = self.at;
        let starts_fraction = |rest: &str| !rest.starts_with(|c: char| c == '.' || c == '_' || c.is_alphabetic());
        if !is_member && self.rest().strip_prefix('.').is_some_and(starts_fraction) {
            self.at += 1;
            self.run(is_digit);
        }
        if ["e+", "e-", "e", "E+", "E-", "E"].into_iter().any(|exponent| self.eat(exponent)) {
            self.run(is_digit);
        }
        let is_float = self.at > whole;
        if !is_member {
            self.run(|c| c.is_alphanumeric());
        }
        let digits = self.text[start..self.at].replace('_', "");
        if let Some(Ok(value)) = digits.strip_suffix(['i', 'j']).map(str::parse) {
            return Ok(Token::Imaginary(value));
        } else if is_float || !digits.chars().all(is_digit) {
            return digits.parse().map(Token::Float).map_err(|_| Fault::new("this is no number"));
        }
        digits.parse().map(Token::Int).map_err(too_large)
    }

    fn quoted(&mut self) -> Result<Token> {
        let (mut chunks, mut plain) = (Vec::new(), String::new());
        loop {
            match self.char() {
                None | Some('\n') => return Err(Fault::new("this text does not end on its line")),
                Some('"') => {
                    chunks.push(Chunk::Plain(plain));
                    return Ok(Token::Text(chunks));
                }
                Some('\\') => plain.push(match self.char() {
                    Some('n') => '\n',
                    Some('t') => '\t',
                    Some(c @ ('"' | '\\')) => c,
                    _ => return Err(Fault::new("the escapes are \\n, \\t, \\\" and \\\\")),
                }),
                Some('{') if !self.eat("{") => chunks.extend([Chunk::Plain(std::mem::take(&mut plain)), self.hole()?]),
                Some('}') if !self.eat("}") => return Err(Fault::new("a brace in text is written twice: `}}`")),
                Some(c) => plain.push(c),
            }
        }
    }

    fn hole(&mut self) -> Result<Chunk> {
        let (start, mut depth, mut in_quotes) = (self.at, 0, false);
        loop {
            let span = self.since(start);
            match self.char() {
                None | Some('\n') => {
                    return Err(Fault::new("a `{` in this text is never closed").help("a plain brace is `{{`"));
                }
                Some('"') => in_quotes = !in_quotes,
                Some('{') if !in_quotes => depth += 1,
                Some('}') if !in_quotes && depth == 0 => return Ok(Chunk::Hole(span)),
                Some('}') if !in_quotes => depth -= 1,
                _ => {}
            }
        }
    }
}
