//! Expressions.

use super::lex::{Chunk, Token};
use super::tree::{Action, Argument, Expr, Function, Kind, Part, Role, Statement, Subscript};
use super::{Parser, jumps};
use crate::fault::{Fault, Result};
use crate::files::Span;

/// Binary operators, loosest first. `**` binds tighter than all of them, and than a sign before it.
const LEVELS: &[&[&str]] = &[
    &["|>"],
    &[".."],
    &["||"],
    &["&&"],
    &["==", "!=", "<", "<=", ">", ">="],
    &["|"],
    &["^"],
    &["&"],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "//", "%", "@"],
];
const COMPARISONS: usize = 4;
const MOST_DECIMALS: i64 = 30;

impl Parser<'_> {
    pub(super) fn expr(&mut self) -> Result<Expr> {
        self.binary(0)
    }

    pub(super) fn operand_on_any_line(&mut self) -> Result<Expr> {
        self.skip_newlines();
        self.expr()
    }

    fn operator(&mut self, least: usize) -> Option<(usize, &'static str)> {
        if least == 0 && self.eat_across_lines("|>") {
            return Some((0, "|>"));
        }
        let &Token::Sign(sign) = self.peek() else { return None };
        let level = LEVELS.iter().position(|signs| signs.contains(&sign)).filter(|&level| level >= least)?;
        self.take();
        Some((level, sign))
    }

    fn binary(&mut self, least: usize) -> Result<Expr> {
        self.nested(|parser| {
            let (start, mut last) = (parser.span(), None);
            let mut left = parser.unary()?;
            while let Some((level, sign)) = parser.operator(least) {
                parser.deepen()?;
                parser.skip_newlines();
                let right = parser.binary(level + 1)?;
                let span = parser.since(start);
                if level == COMPARISONS && last.replace(level) == Some(level) {
                    return Err(Fault::new("comparisons do not chain").at(span).help("join them with `&&`"));
                }
                let first = |value| Argument { name: None, value };
                let kind = match (sign, right.kind) {
                    ("|>", Kind::Call(callee, rest)) => {
                        Kind::Call(callee, [first(left)].into_iter().chain(rest).collect())
                    }
                    ("|>", kind) => Kind::Call(Expr { kind, ..right }.into(), vec![first(left)]),
                    (_, kind) => Kind::Binary(sign, left.into(), Expr { kind, ..right }.into()),
                };
                left = Expr { span, kind };
            }
            Ok(left)
        })
    }

    fn unary(&mut self) -> Result<Expr> {
        let start = self.span();
        let kind = if let Some(sign) = ["-", "!", "~"].into_iter().find(|sign| self.eat(sign)) {
            Kind::Unary(sign, self.nested(Self::unary)?.into())
        } else {
            let base = self.nested(Self::postfix)?;
            if !self.eat("**") {
                return Ok(base);
            }
            Kind::Binary("**", base.into(), self.nested(Self::unary)?.into())
        };
        Ok(Expr { span: self.since(start), kind })
    }

    fn postfix(&mut self) -> Result<Expr> {
        let start = self.span();
        let mut expr = Expr { kind: self.primary()?, span: self.since(start) };
        loop {
            let kind = if self.eat("(") {
                Kind::Call(expr.into(), self.arguments()?)
            } else if self.eat("[") {
                Kind::Index(expr.into(), self.list("]", Self::subscript)?)
            } else if !self.eat_across_lines(".") {
                return Ok(expr);
            } else if let (span, &Token::Int(member)) = (self.span(), self.peek()) {
                self.take();
                Kind::Field(expr.into(), member.to_string().into(), span)
            } else {
                let (name, span) = self.name()?;
                Kind::Field(expr.into(), name, span)
            };
            self.deepen()?;
            expr = Expr { span: self.since(start), kind };
        }
    }

    /// Up to and with the closing parenthesis.
    pub(super) fn arguments(&mut self) -> Result<Vec<Argument>> {
        self.list(")", |parser| {
            let name = parser.ahead(1).is("=").then(|| parser.name()).transpose()?;
            parser.next += usize::from(name.is_some());
            Ok(Argument { name, value: parser.expr()? })
        })
    }

    fn subscript(&mut self) -> Result<Subscript<Expr>> {
        if self.eat("...") {
            return Ok(Subscript::Ellipsis);
        }
        let part = |parser: &mut Self| {
            (![":", ",", "]"].iter().any(|sign| parser.is(sign))).then(|| parser.expr()).transpose()
        };
        let start = part(self)?;
        if !self.eat(":") {
            return start.map(Subscript::At).ok_or_else(|| self.unexpected("an index"));
        }
        Ok(Subscript::Slice([start, part(self)?, if self.eat(":") { part(self)? } else { None }]))
    }

    fn primary(&mut self) -> Result<Kind> {
        let (start, first) = (self.span(), self.next);
        let is_record = self.is_record();
        Ok(match self.take() {
            Token::Int(value) => Kind::Int(value),
            Token::Float(value) => Kind::Float(value),
            Token::Imaginary(value) => Kind::Imaginary(value),
            Token::Name(name) => Kind::Name(name),
            Token::Text(chunks) => Kind::Text(chunks.into_iter().map(|chunk| self.part(chunk)).collect::<Result<_>>()?),
            Token::Sign("none") => Kind::None,
            Token::Sign(word @ ("true" | "false")) => Kind::Bool(word == "true"),
            Token::Sign("[") => Kind::List(self.list("]", Self::expr)?),
            Token::Sign("(") => match self.list(")", Self::expr)? {
                mut one if one.len() == 1 && !self.tokens[self.next - 2].0.is(",") => one.swap_remove(0).kind,
                items => Kind::Tuple(items),
            },
            Token::Sign("{") if is_record => Kind::Record(self.list("}", Self::field)?),
            Token::Sign("{") => {
                self.next = first;
                Kind::Block(self.block()?)
            }
            Token::Sign("if") => self.branch()?,
            Token::Sign("map") => self.map()?,
            Token::Sign(sign @ ("|" | "||")) => self.lambda(sign == "|", start)?,
            _ => {
                self.next = first;
                return Err(self.unexpected("an expression"));
            }
        })
    }

    /// Whether a brace opens a record, and not a block.
    fn is_record(&self) -> bool {
        let first = 1 + usize::from(*self.ahead(1) == Token::Newline);
        self.ahead(first).is("...")
            || matches!(self.ahead(first), Token::Name(_) | Token::Text(_))
                && (self.ahead(first + 1).is(":") || self.ahead(first + 1).is(","))
    }

    fn field(&mut self) -> Result<Argument> {
        if self.eat("...") {
            return Ok(Argument { name: None, value: self.expr()? });
        }
        let (name, span) = match &(self.span(), self.peek().clone()) {
            (span, Token::Text(chunks)) if let [Chunk::Plain(name)] = &chunks[..] => {
                self.take();
                (name.as_str().into(), *span)
            }
            _ => self.name()?,
        };
        let value = if self.eat(":") { self.expr()? } else { Expr { span, kind: Kind::Name(name.clone()) } };
        Ok(Argument { name: Some((name, span)), value })
    }

    fn branch(&mut self) -> Result<Kind> {
        let (condition, then) = (self.expr()?, self.block()?);
        let (has_else, start) = (self.eat_across_lines("else"), self.span());
        let otherwise = if !has_else {
            vec![]
        } else if self.eat("if") {
            let (kind, span) = (self.nested(Self::branch)?, self.since(start));
            vec![Statement { span, action: Action::Expr(Expr { span, kind }) }]
        } else {
            self.block()?
        };
        Ok(Kind::If(condition.into(), then, otherwise))
    }

    fn map(&mut self) -> Result<Kind> {
        let mut sources = Vec::new();
        while sources.is_empty() || self.eat(",") {
            let pattern = self.pattern()?;
            self.expect("in")?;
            sources.push((pattern, self.expr()?));
        }
        let mut body = self.block()?;
        jumps::of_function(&mut body).map(|()| Kind::Map(sources, body))
    }

    fn lambda(&mut self, has_parameters: bool, span: Span) -> Result<Kind> {
        let parameters = if has_parameters { self.parameters("|")? } else { vec![] };
        let value = self.expr()?;
        let mut body = vec![Statement { span: value.span, action: Action::Expr(value) }];
        jumps::of_function(&mut body)?;
        let name = "the function".into();
        Ok(Kind::Lambda(
            Function { name, span, parameters, result: None, body, role: Role::Plain, budget: None }.into(),
        ))
    }

    fn part(&mut self, chunk: Chunk) -> Result<Part> {
        let span = match chunk {
            Chunk::Plain(text) => return Ok(Part::Plain(text)),
            Chunk::Hole(span) => span,
        };
        let mut inner = Parser::new(self.text, span, self.depth)?;
        let (value, mut decimals) = (inner.expr()?, None);
        if inner.eat(":") {
            let (true, Token::Int(count @ 0..=MOST_DECIMALS)) = (inner.eat("."), inner.take()) else {
                return Err(Fault::new("the only format is a number of decimals, as in {x:.3}").at(span));
            };
            decimals = Some(count as u8);
            inner.eat_word("f");
        }
        self.faults.append(&mut inner.faults);
        if *inner.peek() == Token::End { Ok(Part::Hole(value, decimals)) } else { Err(inner.unexpected("`}`")) }
    }
}
