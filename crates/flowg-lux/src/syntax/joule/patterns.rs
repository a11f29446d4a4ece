//! Joule's patterns, as a test and the variables that it gives.

use std::rc::Rc;

use super::Parser;
use super::items::Definition;
use super::places::{Pinned, Place, Typed};
use super::types::{Shape, TUPLE, Ty};
use crate::fault::{Fault, Result};
use crate::files::Span;
use crate::syntax::foreign::build::{
    assign, binary, block, branch, constant, evaluate, name, prelude, text, truth, unset, variable,
};
use crate::syntax::foreign::{Reader, Token, uncovered};
use crate::syntax::tree::{Block, Expr, Name};

/// A longer `match` is no chain of `else`, since a graph's branches nest only so deep.
const MOST_NESTED_ARMS: usize = 12;

pub(super) struct Pattern {
    span: Span,
    form: Form,
}

enum Form {
    Any,
    /// With whether it can change.
    Name(Name, bool),
    /// What the subject must be, each by an operator.
    Compared(Vec<(&'static str, Typed)>),
    Tuple(Vec<Pattern>),
    Variant(Rc<Definition>, usize, Vec<(Name, Pattern)>),
    Either(Vec<Pattern>),
}

#[derive(Default)]
pub(super) struct Bindings(Vec<(Name, Pinned)>);

#[derive(Default)]
pub(super) struct Matched {
    /// None if it always matches.
    pub(super) test: Option<Expr>,
    pub(super) bindings: Bindings,
}

impl Bindings {
    pub(super) fn statements(&self, span: Span) -> Block {
        self.0.iter().map(|(own, place)| variable(own, place.read(span))).collect()
    }
}

impl Matched {
    fn require(&mut self, test: Expr) {
        self.test = Some(match self.test.take() {
            Some(earlier) => binary(test.span, "&&", earlier, test),
            None => test,
        });
    }
}

impl Pattern {
    pub(super) fn as_name(&self) -> Option<(&Name, bool)> {
        if let Form::Name(own, is_mutable) = &self.form { Some((own, *is_mutable)) } else { None }
    }

    /// The names in a loop that changes elements: of the index if it enumerates them, and of the element.
    pub(super) fn as_borrowed(&self, enumerates: bool) -> Result<(Option<&Name>, &Name)> {
        let found = match &self.form {
            Form::Tuple(parts) if enumerates && parts.len() == 2 => {
                parts[1].as_name().map(|(own, _)| (parts[0].as_name().map(|(index, _)| index), own))
            }
            _ => self.as_name().filter(|_| !enumerates).map(|(own, _)| (None, own)),
        };
        found.ok_or_else(|| uncovered("this pattern for a `&mut` element", self.span))
    }
}

impl Parser {
    pub(super) fn pattern(&mut self) -> Result<Pattern> {
        self.nested(|parser| {
            let (span, mut all) = (parser.span(), vec![parser.single_pattern()?]);
            while parser.eat("|") {
                all.push(parser.deepen(1).and_then(|()| parser.single_pattern())?);
            }
            Ok(if all.len() == 1 { all.swap_remove(0) } else { Pattern { span, form: Form::Either(all) } })
        })
    }

    pub(super) fn single_pattern(&mut self) -> Result<Pattern> {
        while self.eat("&") || self.eat("&&") {}
        let (span, first) = (self.span(), self.next);
        let form = if self.eat("_") {
            Form::Any
        } else if self.is_any(&["[", "ref"]) || self.is_at(1, "@") {
            return Err(uncovered("patterns with `[`, `ref` or `@`", span));
        } else if self.eat("mut") {
            Form::Name(self.word()?, true)
        } else if self.eat("(") {
            Form::Tuple(self.list(")", Self::pattern)?)
        } else if matches!(self.peek(), Token::Word(_)) && !self.is_any(&["true", "false"]) {
            let path = self.path()?;
            match self.variant(&path) {
                Some((definition, number)) => Form::Variant(definition, number, self.field_patterns()?),
                None if path.len() == 1 && self.constant(&path).is_none() => Form::Name(path[0].clone(), false),
                None => (self.next = first, self.compared()?).1,
            }
        } else {
            self.compared()?
        };
        Ok(Pattern { span: self.since(span), form })
    }

    /// A constant, or a range of them.
    fn compared(&mut self) -> Result<Form> {
        let first = self.unary()?;
        Ok(Form::Compared(match self.eat_on_line(&["..=", ".."]) {
            None => vec![("==", first)],
            Some(_) if self.is_any(&["=>", "|", ",", ")", "if"]) => vec![(">=", first)],
            Some(sign) => vec![(">=", first), (if sign == ".." { "<" } else { "<=" }, self.unary()?)],
        }))
    }

    fn field_patterns(&mut self) -> Result<Vec<(Name, Pattern)>> {
        if self.eat("(") {
            let has_rest =
                |parser: &mut Self| (parser.is("..") && parser.is_at(1, ")")).then(|| parser.take()).is_some();
            let parts = self.list(")", |parser| (!has_rest(parser)).then(|| parser.pattern()).transpose())?;
            return Ok(parts
                .into_iter()
                .flatten()
                .enumerate()
                .map(|(at, part)| (at.to_string().into(), part))
                .collect());
        } else if !self.eat("{") {
            return Ok(vec![]);
        }
        let fields = self.list("}", |parser| {
            if parser.eat("..") {
                return Ok(None);
            }
            let (is_mutable, span, own) = (parser.eat("mut"), parser.span(), parser.word()?);
            let short = Pattern { span, form: Form::Name(own.clone(), is_mutable) };
            Ok(Some((own, if parser.eat(":") { parser.pattern()? } else { short })))
        })?;
        Ok(fields.into_iter().flatten().collect())
    }

    /// Declares a pattern's variables in the present scope.
    pub(super) fn matched(&mut self, pattern: Pattern, subject: &Pinned, ty: Ty) -> Result<Matched> {
        let mut found = Matched::default();
        self.match_part(pattern, subject, ty, &mut found).map(|()| found)
    }

    fn match_part(
        &mut self,
        Pattern { span, form }: Pattern,
        subject: &Pinned,
        ty: Ty,
        found: &mut Matched,
    ) -> Result<()> {
        match form {
            Form::Any => {}
            Form::Name(own, is_mutable) => {
                found.bindings.0.push((self.declare(&own, ty, is_mutable, false), subject.clone()))
            }
            Form::Compared(bounds) => {
                for (sign, bound) in bounds {
                    found.require(self.operate(span, sign, Typed::new(subject.read(span), ty), bound)?.into_expr());
                }
            }
            Form::Tuple(mut parts) if parts.len() == 1 => self.match_part(parts.swap_remove(0), subject, ty, found)?,
            Form::Tuple(parts) => {
                let types: Vec<_> = parts.iter().map(|_| self.types.open()).collect();
                let own = self.types.named(TUPLE, types.clone());
                self.types.unify(ty, own, span)?;
                for (at, (part, ty)) in parts.into_iter().zip(types).enumerate() {
                    self.match_part(part, &subject.field(&at.to_string().into()), ty, found)?;
                }
            }
            Form::Variant(definition, number, parts) => {
                let ((own, fields), variant) = (self.instance(&definition, number), &definition.variants[number].name);
                self.types.unify(ty, own, span)?;
                let payload = if definition.is_enum { subject.field(variant) } else { subject.clone() };
                if definition.is_enum {
                    found.require(prelude(span, "_is", [subject.read(span), text(span, variant)]));
                }
                for (name, part) in parts {
                    let missing = || Fault::new(format!("`{variant}` has no field `{name}`")).at(part.span);
                    let &(_, ty) = fields.iter().find(|(own, _)| *own == name).ok_or_else(missing)?;
                    self.match_part(part, &payload.field(&name), ty, found)?;
                }
            }
            Form::Either(all) => {
                let mut any = truth(span, false);
                for one in all {
                    let Matched { test, bindings } = self.matched(one, subject, ty)?;
                    if !bindings.0.is_empty() {
                        return Err(uncovered("variables in a pattern with `|`", span));
                    }
                    any = binary(span, "||", any, test.unwrap_or(truth(span, true)));
                }
                found.require(any);
            }
        }
        Ok(())
    }

    /// Takes a value apart by a pattern that cannot fail.
    pub(super) fn bind(&mut self, pattern: Pattern, value: Expr, ty: Ty, steps: &mut Block) -> Result<()> {
        let (span, subject) = (pattern.span, Place::of(self.remember(value, steps)));
        match self.matched(pattern, &subject, ty)? {
            Matched { test: None, bindings } => steps.extend(bindings.statements(span)),
            _ => return Err(Fault::new("this pattern may fail").at(span)),
        }
        Ok(())
    }

    /// The test of an arm, with its guard, and what it gives.
    fn arm(
        &mut self,
        pattern: Pattern,
        (subject, ty): (&Pinned, Ty),
        body: impl FnOnce(&mut Self) -> Result<Typed>,
    ) -> Result<(Expr, Typed)> {
        self.scoped(|parser| {
            let span = pattern.span;
            let mut found = parser.matched(pattern, subject, ty)?;
            let with_bindings = |found: &Matched, value| {
                block(span, found.bindings.statements(span).into_iter().chain([evaluate(value)]))
            };
            if parser.eat("if") {
                found.require(with_bindings(&found, parser.condition()?));
            }
            let value = body(parser)?;
            let (ty, span_of_value) = (value.ty, value.span);
            let value = Typed { span: span_of_value, ..Typed::new(with_bindings(&found, value.into_expr()), ty) };
            Ok((found.test.unwrap_or(truth(span, true)), value))
        })
    }

    fn subject(&mut self, steps: &mut Block) -> Result<(Pinned, Ty)> {
        let value = self.expr()?;
        let ty = value.ty;
        Ok((Place::of(self.remember(value.into_expr(), steps)), ty))
    }

    fn chosen(&mut self, span: Span, mut steps: Block, arms: Vec<(Expr, Typed)>, mut rest: Typed) -> Result<Typed> {
        arms.iter().try_fold(rest.ty, |ty, (_, value)| self.types.unify(ty, value.ty, value.span))?;
        if arms.len() > MOST_NESTED_ARMS {
            return Ok(self.in_turn(span, steps, arms, rest));
        }
        for (test, value) in arms.into_iter().rev() {
            rest = self.choice(span, test, value, rest)?;
        }
        let ty = rest.ty;
        steps.push(evaluate(rest.into_expr()));
        Ok(Typed::new(block(span, steps), ty))
    }

    /// The arms as one branch after another.
    fn in_turn(&mut self, span: Span, mut steps: Block, arms: Vec<(Expr, Typed)>, rest: Typed) -> Typed {
        let ty = arms.iter().map(|(_, value)| value.ty).find(|&ty| !self.types.is_never(ty)).unwrap_or(rest.ty);
        let own = |variable| name(span, variable);
        steps.extend([variable("%open", truth(span, true)), variable("%chosen", unset(span))]);
        for (test, value) in arms.into_iter().chain([(truth(span, true), rest)]) {
            let close = assign(own("%open"), truth(span, false));
            let taken = vec![close, constant("%given", value.into_expr()), assign(own("%chosen"), own("%given"))];
            steps.push(evaluate(branch(span, binary(span, "&&", own("%open"), test), taken, vec![])));
        }
        steps.push(evaluate(own("%chosen")));
        Typed::new(block(span, steps), ty)
    }

    /// What follows `if let`.
    pub(super) fn if_let(&mut self, indent: u32, otherwise: impl FnOnce(&mut Self) -> Result<Typed>) -> Result<Typed> {
        let (pattern, mut steps) = (self.pattern()?, Vec::new());
        let (span, (subject, ty)) = (pattern.span, self.expect("=").and_then(|()| self.subject(&mut steps))?);
        let (arm, rest) = (self.arm(pattern, (&subject, ty), |parser| parser.block(indent))?, otherwise(self)?);
        self.chosen(span, steps, vec![arm], rest)
    }

    /// What follows `match`. A value that no arm takes fails the run.
    pub(super) fn arms(&mut self, span: Span, indent: u32) -> Result<Typed> {
        let (mut steps, mut arms) = (Vec::new(), Vec::new());
        let (subject, ty) = self.subject(&mut steps)?;
        self.group(indent, |parser| {
            let (indent, pattern) = (parser.indent(), parser.pattern()?);
            arms.push(parser.arm(pattern, (&subject, ty), |parser| {
                parser.expect("=>")?;
                if parser.is("{") { parser.block(indent) } else { parser.expr() }
            })?);
            parser.eat(",");
            Ok(())
        })?;
        let failure = prelude(span, "_panic", [text(span, "no arm of this `match` takes the value")]);
        let never = self.types.add(Shape::Never);
        self.chosen(span, steps, arms, Typed::new(failure, never))
    }
}
