//! Joule's macros, most of which take a format.

use super::Parser;
use super::places::Typed;
use super::types::{Shape, Ty, VECTOR, is_number};
use crate::fault::{Fault, Result};
use crate::files::Span;
use crate::host::Spec;
use crate::syntax::foreign::build::{block, branch, evaluate, name, not, prelude, text};
use crate::syntax::foreign::{Reader, Token, uncovered};
use crate::syntax::tree::{Block, Expr, Kind, Name, Part};

/// An argument of a format: its label, the name of its value, and its type.
type Shown = (Option<Name>, Name, Ty);

impl Parser {
    /// What follows a macro's `!`.
    pub(super) fn expanded(&mut self, start: Span, own: &str) -> Result<Typed> {
        if own == "vec" {
            return self.expect("[").and_then(|()| self.array(start));
        }
        self.expect("(")?;
        let mut steps = Vec::new();
        let (value, ty) = self.with_lines(false, |parser| {
            Ok(match own {
                "println" | "print" => {
                    let message = parser.formatted("", &mut steps)?;
                    (prelude(parser.since(start), &format!("_{own}"), [message]), parser.types.unit())
                }
                "format" => (parser.formatted("", &mut steps)?, parser.types.named("String", [])),
                "panic" | "unreachable" | "todo" | "unimplemented" => {
                    let message = parser.formatted(&format!("`{own}!` was reached"), &mut steps)?;
                    (prelude(parser.since(start), "_panic", [message]), parser.types.add(Shape::Never))
                }
                "assert" | "assert_eq" | "assert_ne" => (parser.assertion(start, own)?, parser.types.unit()),
                _ => return Err(uncovered(format!("the macro `{own}!`"), start)),
            })
        })?;
        steps.push(evaluate(value));
        Ok(Typed::new(block(self.since(start), steps), ty))
    }

    fn assertion(&mut self, start: Span, own: &str) -> Result<Expr> {
        let holds = if own == "assert" {
            self.condition()?
        } else {
            let (a, b) = (self.expr()?, self.expect(",").and_then(|()| self.expr())?);
            self.operate(start, if own == "assert_eq" { "==" } else { "!=" }, a, b)?.into_expr()
        };
        self.eat(",");
        let mut steps = Vec::new();
        let (message, span) = (self.formatted("the assertion does not hold", &mut steps)?, self.since(start));
        if steps.is_empty() {
            return Ok(prelude(span, "_require", [holds, message]));
        }
        steps.push(evaluate(prelude(span, "_panic", [message])));
        Ok(branch(span, not(holds), steps, vec![]))
    }

    /// `println` as a function. Unless it starts with a format, it puts spaces between its arguments.
    pub(super) fn print_call(&mut self, start: Span, own: &str) -> Result<Typed> {
        if matches!(self.peek(), Token::Text(format) if format.contains('{')) {
            self.next -= 1;
            return self.expanded(start, own);
        }
        let mut steps = Vec::new();
        let arguments = self.shown(&mut steps)?;
        let (span, format) = (self.since(start), vec!["{}"; arguments.len()].join(" "));
        steps.push(evaluate(prelude(span, &format!("_{own}"), [self.filled(span, &format, &arguments)?])));
        Ok(Typed::new(block(span, steps), self.types.unit()))
    }

    /// Up to and with the closing parenthesis.
    fn shown(&mut self, steps: &mut Block) -> Result<Vec<Shown>> {
        self.list(")", |parser| {
            let label = parser.is_at(1, "=").then(|| parser.word().inspect(|_| _ = parser.take())).transpose()?;
            let value = parser.expr()?;
            let ty = value.ty;
            Ok((label, parser.remember(value.into_expr(), steps), ty))
        })
    }

    /// A format and its arguments, or `usual` if there is none.
    fn formatted(&mut self, usual: &str, steps: &mut Block) -> Result<Expr> {
        let span = self.span();
        let format = match self.peek().clone() {
            Token::Sign(")") => return Ok((self.take(), text(span, usual)).1),
            Token::Text(format) => format,
            _ => return Err(self.unexpected("a format in quotes")),
        };
        self.take();
        if !self.is(")") {
            self.expect(",")?;
        }
        self.shown(steps).and_then(|arguments| self.filled(span, &format, &arguments))
    }

    /// The host cannot tell an array of structs from a struct of arrays.
    fn has_array_of_records(&self, ty: Ty, is_in_array: bool, seen: &mut Vec<Name>) -> bool {
        let Shape::Named(own, mut parts) = self.types.shape(ty) else { return false };
        let is_plain = is_number(&own) || ["bool", "String", VECTOR].contains(&&*own);
        if let Some(definition) = self.definitions.get(&own).filter(|_| !is_plain && !seen.contains(&own)) {
            seen.push(own.clone());
            parts.extend(definition.variants.iter().flat_map(|variant| &variant.fields).map(|field| field.1));
        }
        is_in_array && !is_plain
            || parts
                .into_iter()
                .any(|part| crate::with_stack(|| self.has_array_of_records(part, *own == *VECTOR, seen)))
    }

    fn filled(&self, span: Span, mut format: &str, arguments: &[Shown]) -> Result<Expr> {
        let (mut parts, mut is_used, mut places) = (Vec::new(), vec![false; arguments.len()], 0..);
        while let Some(at) = format.find(['{', '}']) {
            let (plain, rest) = format.split_at(at);
            let is_doubled = rest.starts_with("{{") || rest.starts_with("}}");
            parts.push(Part::Plain(if is_doubled { format[..=at].into() } else { plain.into() }));
            if is_doubled {
                format = &rest[2..];
                continue;
            }
            let unpaired =
                || Fault::new("a brace in this format has no partner").at(span).help("a plain one is doubled");
            let (hole, rest) = rest.strip_prefix('{').and_then(|rest| rest.split_once('}')).ok_or_else(unpaired)?;
            let (label, spec) = hole.split_once(':').unwrap_or((hole, ""));
            Spec::parse(spec).ok_or_else(|| uncovered(format!("the format `{{{hole}}}`"), span))?;
            let labelled = || arguments.iter().position(|(own, ..)| own.as_deref() == Some(label));
            let place = if label.is_empty() { places.next() } else { label.parse().ok().or_else(labelled) };
            let value = match place.and_then(|place| Some((place, arguments.get(place)?))) {
                Some((place, (_, own, ty))) => (is_used[place] = true, Typed::new(name(span, own), *ty)).1,
                None if let Some((key, ty)) = self.constant(&[label.into()]) => Typed::new(name(span, &key), ty),
                None => self
                    .local(label, span)
                    .ok_or_else(|| Fault::new(format!("`{{{hole}}}` has no argument")).at(span))?,
            };
            if self.has_array_of_records(value.ty, false, &mut vec![]) {
                return Err(uncovered("printing a whole array of structs, tuples or enums", span));
            }
            parts.push(Part::Hole(prelude(span, "_shown", [value.into_expr(), text(span, spec)]), None));
            format = rest;
        }
        if is_used.contains(&false) {
            return Err(Fault::new("this format has more arguments than it uses").at(span));
        }
        parts.push(Part::Plain(format.into()));
        Ok(Expr { span, kind: Kind::Text(parts) })
    }
}
