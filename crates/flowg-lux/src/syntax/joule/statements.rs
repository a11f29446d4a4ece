//! Joule's blocks, statements and loops.

use super::Parser;
use super::places::{Local, Place, Typed};
use super::types::{ITERATOR, Shape, Ty, VECTOR};
use crate::fault::{Fault, Result};
use crate::files::Span;
use crate::syntax::foreign::build::{
    assign, binary, block, branch, constant, count, evaluate, field, int, jump, name, none, not, prelude, text, truth,
    unset, variable,
};
use crate::syntax::foreign::{Reader, Token, uncovered};
use crate::syntax::tree::{Action, Block, Expr, Kind, Statement};

/// What a `break` gives its loop.
const OUTCOME: &str = "%outcome";

#[derive(Default)]
pub(super) struct Body {
    statements: Block,
    /// The last statement, if it is an expression without a semicolon.
    tail: Option<Typed>,
    /// Whether a statement always jumps away.
    diverges: bool,
}

impl Parser {
    fn flush(&mut self, body: &mut Body) {
        if let Some(tail) = body.tail.take() {
            body.diverges |= self.types.is_never(tail.ty);
            body.statements.push(evaluate(tail.into_expr()));
        }
    }

    /// The statements of a body whose value nobody takes.
    pub(super) fn unit_block(&mut self, mut body: Body) -> Result<Block> {
        self.flush(&mut body);
        body.statements.push(evaluate(none(self.span())));
        Ok(body.statements)
    }

    pub(super) fn block(&mut self, indent: u32) -> Result<Typed> {
        let (start, mut body) = (self.span(), Body::default());
        self.nested(|parser| parser.scoped(|parser| parser.group(indent, |parser| parser.statement(&mut body))))?;
        let last = match body.tail {
            Some(tail) => tail,
            None if body.diverges => Typed::new(unset(start), self.types.add(Shape::Never)),
            None => Typed::new(none(start), self.types.unit()),
        };
        let (ty, span) = (last.ty, last.span);
        body.statements.push(evaluate(last.into_expr()));
        Ok(Typed::new(block(span, body.statements), ty))
    }

    pub(super) fn statement(&mut self, body: &mut Body) -> Result<()> {
        if self.item()? {
            return Ok(());
        }
        self.flush(body);
        let ends_in_block = self.is_any(&["if", "match", "while", "for", "loop", "{"]);
        if self.eat("let") || self.eat("const") {
            self.declaration(&mut body.statements)?;
        } else if !self.is(";") {
            body.tail = Some(if ends_in_block { self.primary()? } else { self.expr()? });
        }
        if self.eat(";") {
            self.flush(body);
        } else if !(ends_in_block || self.has_ended() || self.is_done() || self.is_any(&["}", "else"])) {
            return Err(self.unexpected("`;`"));
        }
        Ok(())
    }

    /// What follows `let`.
    fn declaration(&mut self, statements: &mut Block) -> Result<()> {
        let (start, indent, pattern) = (self.span(), self.indent(), self.pattern()?);
        let declared = self.eat(":").then(|| (self.eat_borrow(), self.ty()).1).transpose()?;
        if !self.eat("=") {
            return Err(uncovered("a variable without a first value", start));
        }
        self.closure_type = declared;
        let value = self.argument()?;
        let ty = declared.map_or(Ok(value.ty), |declared| self.types.unify(declared, value.ty, value.span))?;
        self.types.bounded(ty, start)?;
        match pattern.as_name() {
            Some((own, _)) if value.is_reference => {
                let place = self.pin(value, statements)?;
                self.name_place(own, Local { place, ty, is_reference: true });
            }
            Some((own, is_mutable)) => {
                let own = self.declare(own, ty, is_mutable, false);
                statements.push(Statement { span: self.since(start), ..variable(&own, value.into_expr()) });
            }
            None => {
                let subject = Place::of(self.remember(value.into_expr(), statements));
                let otherwise = self.eat("else").then(|| self.block(indent)).transpose()?;
                let found = self.matched(pattern, &subject, ty)?;
                match (found.test, otherwise) {
                    (Some(test), Some(otherwise)) if self.types.is_never(otherwise.ty) => {
                        statements.push(evaluate(branch(
                            start,
                            not(test),
                            vec![evaluate(otherwise.into_expr())],
                            vec![],
                        )));
                    }
                    (None, _) => {}
                    _ => {
                        return Err(
                            Fault::new("this pattern may fail, so it needs an `else` that jumps away").at(start)
                        );
                    }
                }
                statements.extend(found.bindings.statements(start));
            }
        }
        Ok(())
    }

    /// `return` of a value that is not inside the jump, since it may hold jumps itself.
    pub(super) fn returning(&mut self, span: Span, value: Expr) -> Expr {
        block(span, [constant("%given", value), jump(span, "return", Some(name(span, "%given")))])
    }

    /// What follows `return`, `break` or `continue`.
    pub(super) fn jump(&mut self, span: Span, sign: &'static str) -> Result<Typed> {
        let has_value = sign != "continue" && !self.has_ended() && !self.is_any(&[";", "}", ",", ")", "else"]);
        let value = if has_value { self.expr()? } else { Typed::new(none(span), self.types.unit()) };
        let never = self.types.add(Shape::Never);
        let mut steps = Vec::new();
        match (sign, self.context.loops.last_mut(), self.context.result) {
            ("return", _, Some(result)) => {
                self.types.unify(result, value.ty, value.span)?;
                return Ok(Typed::new(self.returning(span, value.into_expr()), never));
            }
            ("break", Some(outcome), _) => {
                self.types.unify(*outcome.get_or_insert(value.ty), value.ty, value.span)?;
                if has_value {
                    steps.extend([
                        constant("%given", value.into_expr()),
                        assign(name(span, OUTCOME), name(span, "%given")),
                    ]);
                }
            }
            _ => {}
        }
        steps.push(jump(span, sign, None));
        Ok(Typed::new(block(span, steps), never))
    }

    /// Reads a loop. It also gives the type of its `break`s, and whether it changes the length of an outer vector.
    fn in_loop<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, Option<Ty>, bool)> {
        let (outer, scopes) = (self.context.resized.take(), self.context.scopes.len());
        self.context.loops.push(None);
        let found = self.scoped(parse)?;
        let own = self.context.resized;
        self.context.resized = outer.into_iter().chain(own).min();
        Ok((found, self.context.loops.pop().flatten(), own.is_some_and(|scope| scope < scopes)))
    }

    /// What follows `while`, or `loop`.
    pub(super) fn while_loop(&mut self, span: Span, indent: u32, has_condition: bool) -> Result<Typed> {
        let ((condition, body), outcome, resizes) = self.in_loop(|parser| {
            if has_condition && parser.eat("let") {
                let leave = |parser: &mut Self| {
                    let unit = parser.types.unit();
                    parser.context.loops.last_mut().map(|outcome| outcome.replace(unit));
                    Ok(Typed::new(block(span, [jump(span, "break", None)]), parser.types.add(Shape::Never)))
                };
                return Ok((truth(span, true), parser.if_let(indent, leave)?));
            }
            Ok((if has_condition { parser.condition()? } else { truth(span, true) }, parser.block(indent)?))
        })?;
        let (is_endless, body) = (matches!(condition.kind, Kind::Bool(true)), evaluate(body.into_expr()));
        let repeated =
            Statement { span, action: (if resizes { Action::Peeled } else { Action::While })(condition, vec![body]) };
        Ok(match outcome {
            Some(ty) if !self.types.is_unit(ty) && !has_condition => {
                Typed::new(block(span, [variable(OUTCOME, unset(span)), repeated, evaluate(name(span, OUTCOME))]), ty)
            }
            None if is_endless => {
                Typed::new(block(span, [repeated, evaluate(unset(span))]), self.types.add(Shape::Never))
            }
            _ => Typed::new(block(span, [repeated]), self.types.unit()),
        })
    }

    /// If a loop's source is `&mut x`, `x.iter_mut()` or that with `.enumerate()`: `x`, and whether it is the last.
    fn borrowed_source(&mut self) -> Result<(Typed, Option<bool>)> {
        let source = self.argument()?;
        let mut eat_method = |method: &str| {
            let is_next = [".", method, "(", ")"].iter().enumerate().all(|(at, sign)| self.is_at(at, sign));
            is_next.then(|| self.next += 4).is_some()
        };
        let is_borrowed = eat_method("iter_mut") || source.is_reference;
        Ok((source, is_borrowed.then(|| eat_method("enumerate"))))
    }

    pub(super) fn item_type(&mut self, source: Ty) -> Ty {
        let parts = [VECTOR, ITERATOR].into_iter().find_map(|kind| self.types.parts(source, kind));
        parts.and_then(|parts| parts.first().copied()).unwrap_or_else(|| self.types.open())
    }

    /// What follows `for`. Each source is an iterator: a count, and what lies at each place.
    pub(super) fn for_loop(&mut self, span: Span, indent: u32) -> Result<Typed> {
        let (pattern, mut steps) = (self.pattern()?, Vec::new());
        self.expect("in")?;
        let ((source, enumerates), counter) = (self.borrowed_source()?, self.fresh("%"));
        let ty = self.item_type(source.ty);
        let (array, source) = match enumerates {
            Some(_) => self.pin(source, &mut steps).map(|array| (Some(array.clone()), array.read(span)))?,
            None => (None, source.into_expr()),
        };
        let source = self.remember(prelude(span, "_iterator", [source]), &mut steps);
        let at = |function| prelude(span, function, [name(span, &source), name(span, &counter)]);
        let (body, _, resizes) = self.in_loop(|parser| {
            let mut body = Vec::new();
            if let Some((mut place, enumerates)) = array.zip(enumerates) {
                let (number, own) = pattern.as_borrowed(enumerates)?;
                let index = parser.remember(prelude(span, "u64", [name(span, &counter)]), &mut body);
                place.indices.push(index.clone());
                parser.name_place(own, Local { place, ty, is_reference: true });
                if let Some(number) = number {
                    let ty = parser.types.named("usize", []);
                    parser.name_place(number, Local { place: Place::of(index), ty, is_reference: false });
                }
            } else {
                parser.bind(pattern, at("_item"), ty, &mut body)?;
            }
            body.push(evaluate(parser.block(indent)?.into_expr()));
            Ok(body)
        })?;
        let (end, body) = (field(name(span, &source), "count"), evaluate(branch(span, at("_keeps"), body, vec![])));
        if resizes {
            let own = self.fresh("%");
            let next = || name(span, &own);
            let advance = assign(next(), binary(span, "+", next(), int(span, 1)));
            let action =
                Action::Peeled(binary(span, "<", next(), end), vec![constant(&counter, next()), advance, body]);
            steps.extend([variable(&own, int(span, 0)), Statement { span, action }]);
        } else {
            steps.push(count(span, &counter, binary(span, "..", int(span, 0), end), vec![body]));
        }
        Ok(Typed::new(block(span, steps), self.types.unit()))
    }

    pub(super) fn condition(&mut self) -> Result<Expr> {
        let (value, truth) = (self.expr()?, self.types.named("bool", []));
        self.types.unify(truth, value.ty, value.span).map(|_| value.into_expr())
    }

    /// What follows `if`.
    pub(super) fn branches(&mut self, span: Span, indent: u32) -> Result<Typed> {
        let otherwise = |parser: &mut Self| {
            let is_own = !parser.has_ended() || parser.indent() == indent;
            if is_own && (parser.eat("elif") || parser.is("else") && parser.is_at(1, "if")) {
                parser.next += if parser.is("else") { 2 } else { 0 };
                parser.nested(|parser| parser.branches(span, indent))
            } else if is_own && parser.eat("else") {
                parser.block(indent)
            } else {
                Ok(Typed::new(none(span), parser.types.unit()))
            }
        };
        if self.eat("let") {
            return self.if_let(indent, otherwise);
        }
        let (condition, then, otherwise) = (self.condition()?, self.block(indent)?, otherwise(self)?);
        self.choice(span, condition, then, otherwise)
    }

    pub(super) fn choice(&mut self, span: Span, condition: Expr, then: Typed, otherwise: Typed) -> Result<Typed> {
        let ty = self.types.unify(then.ty, otherwise.ty, otherwise.span)?;
        let [then, otherwise] = [then, otherwise].map(|side| vec![evaluate(side.into_expr())]);
        Ok(Typed::new(branch(span, condition, then, otherwise), ty))
    }

    /// `x?`.
    pub(super) fn tried(&mut self, value: Typed) -> Result<Typed> {
        let (span, mut steps) = (value.span, Vec::new());
        let is_option = self.types.parts(value.ty, "Option").is_some();
        let parts = self.types.parts(value.ty, if is_option { "Option" } else { "Result" });
        let (Some(&ty), Token::Sign("?")) = (parts.iter().flatten().next(), self.take()) else {
            return Err(Fault::new("`?` takes an `Option` or a `Result`").at(span));
        };
        let (own, success) = (self.remember(value.into_expr(), &mut steps), if is_option { "Some" } else { "Ok" });
        let with = |function| prelude(span, function, [name(span, &own), text(span, success)]);
        let [found, left] = [field(field(name(span, &own), success), "0"), self.returning(span, with("_without"))];
        steps.push(evaluate(branch(span, with("_is"), vec![evaluate(found)], vec![evaluate(left)])));
        Ok(Typed::new(block(span, steps), ty))
    }
}
