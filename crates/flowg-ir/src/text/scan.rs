//! The words, numbers, strings and types of the text form.

use std::str::FromStr;

use crate::infer::well_formed;
use crate::{Dim, Error, ErrorKind, Result, Type};

/// A position in text. Whitespace and `#` comments separate tokens, and mean nothing else.
pub(crate) struct Scanner<'t> {
    text: &'t str,
    rest: &'t str,
    /// The offset of the token that was looked at last, for errors.
    token: usize,
}

fn in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '.' | '-' | '+')
}

impl<'t> Scanner<'t> {
    pub(crate) fn new(text: &'t str) -> Self {
        Self { text, rest: text, token: 0 }
    }

    /// Moves to the next token, and gives its offset.
    pub(crate) fn position(&mut self) -> usize {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.trim_start_matches(|c| c != '\n').trim_start();
        }
        self.token = self.text.len() - self.rest.len();
        self.token
    }

    pub(crate) fn at_end(&mut self) -> bool {
        self.position() == self.text.len()
    }

    pub(crate) fn line(&self, offset: usize) -> String {
        format!("line {}", 1 + self.text[..offset].matches('\n').count())
    }

    pub(crate) fn error_at(&self, offset: usize, cause: impl ToString) -> Error {
        let column = 1 + self.text[..offset].chars().rev().take_while(|&c| c != '\n').count();
        Error::new(ErrorKind::Format, format!("{}, column {column}", self.line(offset)), cause)
    }

    pub(crate) fn error(&self, cause: impl ToString) -> Error {
        self.error_at(self.token, cause)
    }

    pub(crate) fn expected(&self, what: &str) -> Error {
        match self.text[self.token..].split_whitespace().next() {
            Some(found) => {
                self.error(format!("expected {what}, found {:?}", found.chars().take(30).collect::<String>()))
            }
            None => self.error(format!("expected {what}, but the text ends")),
        }
    }

    /// Takes a keyword or a punctuation mark if it is next.
    pub(crate) fn eat(&mut self, token: &str) -> bool {
        self.position();
        let whole = |rest: &&str| !(token.ends_with(in_word) && rest.starts_with(in_word));
        self.rest.strip_prefix(token).filter(whole).map(|rest| self.rest = rest).is_some()
    }

    pub(crate) fn expect(&mut self, token: &str) -> Result<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    /// Takes `name=`.
    pub(crate) fn key(&mut self, name: &str) -> Result<&mut Self> {
        self.expect(name)?;
        self.expect("=")?;
        Ok(self)
    }

    /// Refuses a `name=`, which would be an attribute that `owner` does not have.
    pub(crate) fn no_key(&mut self, owner: &str) -> Result<()> {
        self.position();
        let (word, rest) = self.rest.split_at(self.rest.find(|c| !in_word(c)).unwrap_or(self.rest.len()));
        if !word.is_empty() && rest.starts_with('=') {
            return Err(self.error(format!("attribute {word:?} of {owner} is unknown to this version of flowg")));
        }
        Ok(())
    }

    pub(crate) fn word(&mut self, what: &str) -> Result<&'t str> {
        self.position();
        let (word, rest) = self.rest.split_at(self.rest.find(|c| !in_word(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        if word.is_empty() { Err(self.expected(what)) } else { Ok(word) }
    }

    pub(crate) fn parse<T: FromStr>(&mut self, what: &str) -> Result<T> {
        self.word(what)?.parse().map_err(|_| self.expected(what))
    }

    pub(crate) fn integer<T: FromStr>(&mut self) -> Result<T> {
        self.parse("an integer in range")
    }

    pub(crate) fn flag(&mut self) -> Result<bool> {
        self.parse("`true` or `false`")
    }

    /// A variant of one of the IR's enums.
    pub(crate) fn keyword<T: FromStr<Err = Error>>(&mut self) -> Result<T> {
        self.word("a keyword")?.parse().map_err(|error: Error| self.error(error.cause()))
    }

    fn float<F: FromStr>(&mut self, from_bits: impl Fn(u64) -> Option<F>) -> Result<F> {
        let word = self.word("a number")?;
        let value = match word.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok().and_then(from_bits),
            None => word.parse().ok(),
        };
        value.ok_or_else(|| self.expected("a number"))
    }

    pub(crate) fn f32(&mut self) -> Result<f32> {
        self.float(|bits| u32::try_from(bits).ok().map(f32::from_bits))
    }

    pub(crate) fn f64(&mut self) -> Result<f64> {
        self.float(|bits| Some(f64::from_bits(bits)))
    }

    pub(crate) fn string(&mut self) -> Result<String> {
        if !self.eat("\"") {
            return Err(self.expected("a string in double quotes"));
        }
        let (mut chars, mut string) = (self.rest.chars(), String::new());
        loop {
            string.push(match chars.next() {
                None | Some('\n') => return Err(self.error("the string is not closed on its line")),
                Some('"') => break,
                Some('\\') => unescape(&mut chars).ok_or_else(|| self.error("the string has a malformed escape"))?,
                Some(c) => c,
            });
        }
        self.rest = chars.as_str();
        Ok(string)
    }

    /// A string of hexadecimal digit pairs.
    pub(crate) fn hex(&mut self) -> Result<Vec<u8>> {
        let digit = |byte: &u8| char::from(*byte).to_digit(16);
        let pair = |pair: &[u8]| Some((digit(&pair[0])? * 16 + digit(pair.get(1)?)?) as u8);
        let bytes = self.string()?.as_bytes().chunks(2).map(pair).collect::<Option<_>>();
        bytes.ok_or_else(|| self.error("expected pairs of hexadecimal digits"))
    }

    /// Items between brackets, separated by commas.
    pub(crate) fn delimited<T>(
        &mut self,
        [open, close]: [&str; 2],
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.expect(open)?;
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") {
                return self.expect(close).map(|()| items);
            }
        }
        Ok(items)
    }

    pub(crate) fn list<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.delimited(["[", "]"], item)
    }

    /// `@N`, which must be the number of one of `count` earlier things.
    pub(crate) fn reference(&mut self, what: &str, count: usize) -> Result<usize> {
        self.expect("@")?;
        let index = self.integer()?;
        if index < count {
            Ok(index)
        } else {
            Err(self.error(format!("{what} @{index} is not defined before its use")))
        }
    }

    pub(crate) fn dim(&mut self) -> Result<Dim> {
        self.position();
        let (dim, rest) =
            Dim::parse_prefix(self.rest).map_err(|cause| self.error(format!("in a dimension: {cause}")))?;
        self.rest = rest;
        Ok(dim)
    }

    pub(crate) fn ty(&mut self) -> Result<Type> {
        let ty = Type::new(self.keyword()?, self.list(Self::dim)?);
        well_formed(&ty).map_err(|cause| self.error(cause))?;
        Ok(ty)
    }
}

fn unescape(chars: &mut std::str::Chars<'_>) -> Option<char> {
    match chars.next()? {
        'n' => Some('\n'),
        'r' => Some('\r'),
        't' => Some('\t'),
        '0' => Some('\0'),
        c @ ('\\' | '"' | '\'') => Some(c),
        'u' => {
            let (digits, rest) = chars.as_str().strip_prefix('{')?.split_once('}')?;
            *chars = rest.chars();
            char::from_u32(u32::from_str_radix(digits, 16).ok()?)
        }
        _ => None,
    }
}
