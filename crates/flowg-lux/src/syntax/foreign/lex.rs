//! From the text of JMax or Joule to tokens.

use std::fmt;

use super::Language;
use crate::fault::{Fault, Result};
use crate::files::Span;
use crate::syntax::budget;
use crate::syntax::scan::Scan;
use crate::syntax::tree::Name;

const TAB_WIDTH: u32 = 8;

/// Longer ones first.
const JMAX_SIGNS: &[&str] = &[
    "..", ".*", "./", ".^", ".+", ".-", "->", "|>", "==", "!=", "<=", ">=", "&&", "||", "+=", "-=", "*=", "/=", "+",
    "-", "*", "/", "%", "^", "\\", "'", "!", "<", ">", "=", ".", ",", ":", ";", "(", ")", "[", "]", "{", "}",
];
const JOULE_SIGNS: &[&str] = &[
    "..=", "<<=", "..", "::", "->", "=>", "|>", "==", "!=", "<=", "<<", "&&", "||", "+=", "-=", "*=", "/=", "%=", "&=",
    "|=", "^=", "+", "-", "*", "/", "%", "@", "#", "?", "$", "&", "|", "^", "!", "~", "<", ">", "=", ".", ",", ":",
    ";", "(", ")", "[", "]", "{", "}",
];

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Token {
    Int(u64),
    Float(f64),
    Text(Name),
    /// A name or a keyword.
    Word(Name),
    Sign(&'static str),
    /// In joules.
    Budget(f64),
    /// One of Joule's characters, lifetimes or labels.
    Quoted,
    End,
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(_) | Self::Float(_) => f.write_str("a number"),
            Self::Text(_) => f.write_str("text"),
            Self::Word(word) => write!(f, "`{word}`"),
            Self::Sign(sign) => write!(f, "`{sign}`"),
            Self::Budget(_) => f.write_str("a budget"),
            Self::Quoted => f.write_str("a character, a lifetime or a label, which flowg does not cover"),
            Self::End => f.write_str("the end"),
        }
    }
}

pub(super) struct Lexeme {
    pub(super) token: Token,
    pub(super) span: Span,
    /// That of its line.
    pub(super) indent: u32,
    pub(super) starts_line: bool,
}

struct Lexer<'a> {
    text: &'a str,
    at: usize,
    language: Language,
}

/// The tokens in a span of `text`. The last is [`Token::End`].
pub(super) fn lexemes(text: &str, span: Span, language: Language) -> Result<Vec<Lexeme>> {
    let mut lexer = Lexer { text: &text[..span.end as usize], at: span.start as usize, language };
    let mut all = Vec::<Lexeme>::new();
    while all.last().is_none_or(|last| last.token != Token::End) {
        let gap = lexer.gap();
        let (start, last) = (lexer.at, all.last());
        let token = lexer.token(last.is_some_and(|last| last.token == Token::Sign(".")));
        let span = Span { file: span.file, start: start as u32, end: lexer.at as u32 };
        let token = token.map_err(|fault| fault.at(span))?;
        let line = gap.rsplit_once('\n').map(|(_, line)| line).or(last.is_none().then_some(gap));
        let widen = |width, c| if c == '\t' { (width / TAB_WIDTH + 1) * TAB_WIDTH } else { width + 1 };
        let indent = line.map(|line| line.chars().take_while(|c| c.is_whitespace()).fold(0, widen));
        let (starts_line, indent) = (line.is_some(), indent.or(last.map(|last| last.indent)).unwrap_or(0));
        all.push(Lexeme { token, span, indent, starts_line });
    }
    Ok(all)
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
    /// Passes over spaces and comments.
    fn gap(&mut self) -> &'a str {
        let (start, is_joule) = (self.at, self.language == Language::Joule);
        loop {
            self.run(char::is_whitespace);
            if self.eat(if is_joule { "//" } else { "#" }) {
                self.run(|c| c != '\n');
            } else if let Some(len) = self.rest().strip_prefix("/*").filter(|_| is_joule).and_then(|x| x.find("*/")) {
                self.at += len + "/**/".len();
            } else {
                return &self.text[start..self.at];
            }
        }
    }

    fn token(&mut self, is_member: bool) -> Result<Token> {
        let (rest, is_joule) = (self.rest(), self.language == Language::Joule);
        let Some(first) = rest.chars().next() else { return Ok(Token::End) };
        let starts_number = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
        if starts_number(rest) || !is_joule && rest.strip_prefix('.').is_some_and(starts_number) {
            self.number(is_member)
        } else if first.is_alphabetic() || first == '_' {
            Ok(Token::Word(self.run(|c| c.is_alphanumeric() || c == '_').into()))
        } else if self.eat("\"") {
            self.quoted()
        } else if let Some((len, joules)) = budget::scan(rest) {
            self.at += len;
            joules.map(Token::Budget)
        } else if is_joule && self.eat("/*") {
            Err(Fault::new("this comment never ends"))
        } else if is_joule && self.eat("'") {
            (_, _) = (self.eat("\\"), self.char());
            self.run(char::is_alphanumeric);
            self.eat("'");
            Ok(Token::Quoted)
        } else if let Some(sign) = (if is_joule { JOULE_SIGNS } else { JMAX_SIGNS }).iter().find(|x| self.eat(x)) {
            Ok(Token::Sign(sign))
        } else {
            self.char();
            Err(Fault::new(format!("the character {first:?} has no meaning here")))
        }
    }

    /// Without a suffix, which is the next token.
    fn number(&mut self, is_member: bool) -> Result<Token> {
        let (start, is_digit) = (self.at, |c: char| c.is_ascii_digit() || c == '_');
        let too_large = |_| Fault::new("this is no integer of 64 bits");
        if let Some((_, radix)) = [("0x", 16), ("0o", 8), ("0b", 2)].into_iter().find(|(prefix, _)| self.eat(prefix)) {
            let digits = self.run(|c| c.is_ascii_hexdigit() || c == '_').replace('_', "");
            return u64::from_str_radix(&digits, radix).map(Token::Int).map_err(too_large);
        }
        self.run(is_digit);
        let (whole, signs) = (self.at, if self.language == Language::JMax { ".*/^" } else { "._" });
        let starts_fraction = |rest: &str| !rest.starts_with(|c: char| signs.contains(c) || c.is_alphabetic());
        if !is_member && self.rest().strip_prefix('.').is_some_and(starts_fraction) {
            self.at += 1;
            self.run(is_digit);
        }
        let exponent = self.rest().strip_prefix(['e', 'E']).map(|rest| rest.strip_prefix(['+', '-']).unwrap_or(rest));
        if let Some(digits) = exponent.filter(|digits| digits.starts_with(|c: char| c.is_ascii_digit())) {
            self.at = self.text.len() - digits.len();
            self.run(is_digit);
        }
        let digits = self.text[start..self.at].replace('_', "");
        if self.at > whole || self.language == Language::JMax {
            return digits.parse().map(Token::Float).map_err(|_| Fault::new("this is no number"));
        }
        digits.parse().map(Token::Int).map_err(too_large)
    }

    fn quoted(&mut self) -> Result<Token> {
        let mut text = String::new();
        loop {
            match self.char() {
                None => return Err(Fault::new("this text never ends")),
                Some('"') => return Ok(Token::Text(text.into())),
                Some('\\') if self.eat("\n") => _ = self.run(char::is_whitespace),
                Some('\\') => text.push(match self.char() {
                    Some('n') => '\n',
                    Some('t') => '\t',
                    Some('r') => '\r',
                    Some(c @ ('"' | '\'' | '\\')) => c,
                    _ => return Err(Fault::new("the escapes are \\n, \\t, \\r, \\', \\\" and \\\\")),
                }),
                Some(c) => text.push(c),
            }
        }
    }
}
