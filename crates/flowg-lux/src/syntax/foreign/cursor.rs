//! A place among the tokens of JMax or Joule, and the forms that both have: lists, and blocks by indentation.

use std::ops::DerefMut;

use super::Language;
use super::lex::{Lexeme, Token, lexemes};
use crate::fault::{Fault, Result};
use crate::files::Span;
use crate::syntax::MAX_DEPTH;
use crate::syntax::tree::Name;

/// The levels of Lux's tree that one bracket or block may turn into.
const LEVELS_OF_A_BRACKET: usize = 5;

pub(crate) struct Cursor {
    lexemes: Vec<Lexeme>,
    pub(crate) next: usize,
    pub(crate) depth: usize,
    /// Whether the end of a line ends an expression, as it does outside brackets.
    pub(crate) has_lines: bool,
}

impl Cursor {
    pub(crate) fn new(text: &str, span: Span, language: Language) -> Result<Self> {
        Ok(Self { lexemes: lexemes(text, span, language)?, next: 0, depth: 0, has_lines: true })
    }

    fn lexeme(&self, distance: usize) -> &Lexeme {
        &self.lexemes[(self.next + distance).min(self.lexemes.len() - 1)]
    }

    pub(crate) fn ahead(&self, distance: usize) -> &Token {
        &self.lexeme(distance).token
    }

    pub(crate) fn peek(&self) -> &Token {
        self.ahead(0)
    }

    pub(crate) fn span(&self) -> Span {
        self.lexeme(0).span
    }

    /// From `start` to the last token taken.
    pub(crate) fn since(&self, start: Span) -> Span {
        Span { end: self.lexemes[self.next.saturating_sub(1)].span.end.max(start.start), ..start }
    }

    /// Whether nothing stands between the last token and the next.
    pub(crate) fn touches(&self) -> bool {
        self.since(Span::default()).end == self.span().start
    }

    /// That of the line of the next token.
    pub(crate) fn indent(&self) -> u32 {
        self.lexeme(0).indent
    }

    pub(crate) fn starts_line(&self, distance: usize) -> bool {
        self.lexeme(distance).starts_line || *self.ahead(distance) == Token::End
    }

    /// Whether a line has ended, where that counts.
    pub(crate) fn has_ended(&self) -> bool {
        self.has_lines && self.starts_line(0)
    }

    pub(crate) fn is_done(&self) -> bool {
        *self.peek() == Token::End
    }

    pub(crate) fn take(&mut self) -> Token {
        let token = self.peek().clone();
        self.next = (self.next + 1).min(self.lexemes.len() - 1);
        token
    }

    /// Whether a token is this sign or word.
    pub(crate) fn is_at(&self, distance: usize, spelling: &str) -> bool {
        match self.ahead(distance) {
            Token::Sign(sign) => *sign == spelling,
            Token::Word(word) => **word == *spelling,
            _ => false,
        }
    }

    pub(crate) fn is(&self, spelling: &str) -> bool {
        self.is_at(0, spelling)
    }

    pub(crate) fn is_any(&self, spellings: &[&str]) -> bool {
        spellings.iter().any(|spelling| self.is(spelling))
    }

    pub(crate) fn eat(&mut self, spelling: &str) -> bool {
        self.is(spelling).then(|| self.take()).is_some()
    }

    /// Takes one of these, unless it starts the next statement.
    pub(crate) fn eat_on_line(&mut self, spellings: &[&'static str]) -> Option<&'static str> {
        if self.has_ended() { None } else { spellings.iter().copied().find(|spelling| self.eat(spelling)) }
    }

    /// Takes an operator of Joule. One that starts with `>` is a token for each character, since types end in those.
    pub(crate) fn eat_operator(&mut self, sign: &str) -> bool {
        if self.has_ended() || !self.is(">") {
            return !self.has_ended() && self.eat(sign);
        }
        let touches = |at: usize| self.lexeme(at - 1).span.end == self.lexeme(at).span.start;
        let len = (1..3).take_while(|&at| touches(at) && (self.is_at(at, ">") || self.is_at(at, "="))).count() + 1;
        let is_spelled = sign.len() == len && (0..len).all(|at| self.is_at(at, &sign[at..=at]));
        is_spelled.then(|| self.next += len).is_some()
    }

    pub(crate) fn unexpected(&self, wanted: &str) -> Fault {
        Fault::new(format!("expected {wanted}, found {}", self.peek())).at(self.span())
    }

    pub(crate) fn expect(&mut self, spelling: &str) -> Result<()> {
        if self.eat(spelling) { Ok(()) } else { Err(self.unexpected(&format!("`{spelling}`"))) }
    }

    pub(crate) fn word(&mut self) -> Result<Name> {
        let Token::Word(word) = self.peek().clone() else { return Err(self.unexpected("a name")) };
        self.take();
        Ok(word)
    }

    /// Passes over tokens up to and with the bracket that closes one which is open.
    pub(crate) fn pass_brackets(&mut self) {
        let mut open = 1;
        while open > 0 && !self.is_done() {
            open += i32::from(self.is_any(&["(", "[", "{"])) - i32::from(self.is_any(&[")", "]", "}"]));
            self.take();
        }
    }

    pub(crate) fn deepen(&mut self, levels: usize) -> Result<()> {
        self.depth += levels;
        if self.depth <= MAX_DEPTH {
            return Ok(());
        }
        let brackets = MAX_DEPTH / LEVELS_OF_A_BRACKET;
        let cause =
            format!("this nests too deep: the limit is {brackets} brackets and blocks, or {MAX_DEPTH} operators");
        Err(Fault::new(cause).at(self.span()).help("name its parts with `let`"))
    }
}

/// A parser.
pub(crate) trait Reader: DerefMut<Target = Cursor> + Sized {
    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let depth = self.depth;
        let result = self.deepen(LEVELS_OF_A_BRACKET).and_then(|()| crate::with_stack(|| parse(self)));
        self.depth = depth;
        result
    }

    fn with_lines<T>(&mut self, has_lines: bool, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outer = std::mem::replace(&mut self.has_lines, has_lines);
        let result = parse(self);
        self.has_lines = outer;
        result
    }

    /// Items with commas between them, up to and with `close`.
    fn list<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.with_lines(false, |parser| {
            let mut items = Vec::new();
            while !parser.eat(close) {
                items.push(item(parser)?);
                if !parser.eat(",") && !parser.is(close) {
                    return Err(parser.unexpected(&format!("`,` or `{close}`")));
                }
            }
            Ok(items)
        })
    }

    /// A colon, and what follows on its line or else on the lines that are indented by more than `outer`.
    fn indented(&mut self, outer: u32, mut line: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.expect(":")?;
        let (is_inline, indent) = (!self.starts_line(0), self.indent());
        if !is_inline && (indent <= outer || self.is_done()) {
            return Err(self.unexpected("an indented block"));
        }
        self.with_lines(true, |parser| {
            loop {
                line(parser)?;
                let has_left = parser.starts_line(0) && (is_inline || parser.indent() <= outer);
                if has_left || parser.is_done() || parser.is_any(&["else", "elif", ")", "]", "}"]) {
                    return Ok(());
                } else if parser.starts_line(0) && parser.indent() != indent {
                    return Err(Fault::new("this line is not indented like those before it").at(parser.span()));
                }
            }
        })
    }
}
