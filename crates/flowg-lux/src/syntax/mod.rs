//! From text to a tree.

mod budget;
mod declarations;
mod expressions;
mod foreign;
pub(crate) mod jmax;
pub(crate) mod joule;
mod jumps;
mod lex;
mod scan;
mod statements;
pub(crate) mod tree;
pub(crate) mod walk;

pub(crate) use foreign::Language;
pub(crate) use lex::{KEYWORDS, is_unfinished};
use lex::{Lexer, Token};
use tree::{Name, Statement};

use crate::fault::{Fault, Result, Severity};
use crate::files::Span;

/// The deepest tree. A chain of operators counts one level for each.
const MAX_DEPTH: usize = 1000;
/// After this many faults the rest of a program is not looked at.
pub(crate) const MOST_FAULTS: usize = 20;

/// The statements of a file, or all that is wrong with its syntax.
pub(crate) fn parse(file: u32, text: &str) -> Result<Vec<Statement>, Vec<Fault>> {
    let whole = Span { file, start: 0, end: text.len() as u32 };
    let mut parser = Parser::new(text, whole, 0).map_err(|fault| vec![fault])?;
    let statements = parser.statements(true);
    if parser.faults.is_empty() { Ok(statements) } else { Err(parser.faults) }
}

struct Parser<'a> {
    text: &'a str,
    /// The last is [`Token::End`].
    tokens: Vec<(Token, Span)>,
    next: usize,
    depth: usize,
    faults: Vec<Fault>,
}

impl<'a> Parser<'a> {
    fn new(text: &'a str, span: Span, depth: usize) -> Result<Self> {
        Ok(Self { text, tokens: Lexer::new(text, span).tokens()?, next: 0, depth, faults: vec![] })
    }

    fn ahead(&self, distance: usize) -> &Token {
        &self.tokens[(self.next + distance).min(self.tokens.len() - 1)].0
    }

    fn peek(&self) -> &Token {
        self.ahead(0)
    }

    fn span(&self) -> Span {
        self.tokens[self.next].1
    }

    /// From `start` to the last token taken.
    fn since(&self, start: Span) -> Span {
        start.to(self.tokens[self.next.saturating_sub(1)].1)
    }

    fn take(&mut self) -> Token {
        let token = self.peek().clone();
        self.next = (self.next + 1).min(self.tokens.len() - 1);
        token
    }

    fn is(&self, sign: &str) -> bool {
        self.peek().is(sign)
    }

    fn eat(&mut self, sign: &str) -> bool {
        self.is(sign).then(|| self.take()).is_some()
    }

    /// Takes a word that is special only here.
    fn eat_word(&mut self, word: &str) -> bool {
        matches!(self.peek(), Token::Name(name) if **name == *word).then(|| self.take()).is_some()
    }

    /// Takes `sign` even if it starts the next line.
    fn eat_across_lines(&mut self, sign: &str) -> bool {
        let found = *self.peek() == Token::Newline && self.ahead(1).is(sign);
        self.next += usize::from(found);
        self.eat(sign)
    }

    fn skip_newlines(&mut self) {
        while *self.peek() == Token::Newline {
            self.take();
        }
    }

    fn unexpected(&self, wanted: &str) -> Fault {
        let fault = Fault::new(format!("expected {wanted}, found {}", self.peek())).at(self.span());
        if self.is("//") { fault.help("a comment starts with `#`") } else { fault }
    }

    fn expect(&mut self, sign: &str) -> Result<()> {
        if self.eat(sign) { Ok(()) } else { Err(self.unexpected(&format!("`{sign}`"))) }
    }

    fn name(&mut self) -> Result<(Name, Span)> {
        let Token::Name(name) = self.peek().clone() else { return Err(self.unexpected("a name")) };
        let span = self.span();
        self.take();
        Ok((name, span))
    }

    /// Items with commas between them, up to and with `close`.
    fn list<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        loop {
            self.skip_newlines();
            if self.eat(close) {
                return Ok(items);
            }
            items.push(item(self)?);
            self.skip_newlines();
            if !self.eat(",") && !self.is(close) {
                return Err(self.unexpected(&format!("`,` or `{close}`")));
            }
        }
    }

    fn deepen(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth <= MAX_DEPTH {
            return Ok(());
        }
        let fault = Fault::new(format!("an expression has more than {MAX_DEPTH} levels"));
        Err(fault.at(self.span()).help("name its parts with `let`").with(Severity::Fatal))
    }

    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let depth = self.depth;
        let result = self.deepen().and_then(|()| crate::with_stack(|| parse(self)));
        self.depth = depth;
        result
    }
}
