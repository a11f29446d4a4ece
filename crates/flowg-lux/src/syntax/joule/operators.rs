//! Joule's operators, from assignment down to the signs before an operand.

use super::Parser;
use super::places::Typed;
use super::types::{Class, ITERATOR, Shape, dtype, is_number};
use crate::fault::{Fault, Result};
use crate::files::Span;
use crate::syntax::foreign::build::{binary, block, int, list, name, prelude, text, truth};
use crate::syntax::foreign::{Reader, Token, uncovered};

/// Binary operators, loosest first.
const LEVELS: &[&[&str]] = &[
    &["||"],
    &["&&"],
    &["==", "!=", "<", "<=", ">", ">="],
    &["|"],
    &["^"],
    &["&"],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];
const COMPARISONS: usize = 2;
const ASSIGNMENTS: [&str; 11] = ["=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="];

impl Parser {
    pub(super) fn expr(&mut self) -> Result<Typed> {
        self.nested(|parser| {
            let mut value = parser.range()?;
            while parser.eat("|>") {
                value = parser.deepen(3).and_then(|()| parser.piped(value))?;
            }
            match ASSIGNMENTS.into_iter().find(|sign| parser.eat_operator(sign)) {
                Some(sign) => parser.assignment(value, &sign[..sign.len() - 1]),
                None => Ok(value),
            }
        })
    }

    /// An expression where `&mut` may come first.
    pub(super) fn argument(&mut self) -> Result<Typed> {
        let is_borrowed = self.eat_borrow();
        self.expr().map(|value| Typed { is_reference: is_borrowed || value.is_reference, ..value })
    }

    fn assignment(&mut self, target: Typed, sign: &'static str) -> Result<Typed> {
        if target.is_reference && sign.is_empty() {
            return Err(
                uncovered("pointing a `&mut` elsewhere", target.span).help("`*` comes before what it refers to")
            );
        }
        let (value, span, mut steps) = (self.expr()?, self.since(target.span), Vec::new());
        let (ty, given, at) = (target.ty, value.ty, value.span);
        let mut value = Typed::new(name(at, &self.remember(value.into_expr(), &mut steps)), given);
        let place = self.pin(target, &mut steps)?;
        if !sign.is_empty() {
            value = self.operate(span, sign, Typed::new(place.read(span), ty), value)?;
        }
        self.types.unify(ty, value.ty, at)?;
        steps.push(place.write(span, value.into_expr()));
        Ok(Typed::new(block(span, steps), self.types.unit()))
    }

    fn range(&mut self) -> Result<Typed> {
        let start = self.binary(0)?;
        let Some(sign) = self.eat_on_line(&["..=", ".."]) else { return Ok(start) };
        if self.is_any(&["{", ")", ":"]) {
            return Err(uncovered("a range without an end", self.since(start.span)));
        }
        let (end, span) = (self.binary(0)?, self.since(start.span));
        let integer = self.types.add(Shape::Open(Class::Integer));
        let ty = [&start, &end].iter().try_fold(integer, |ty, side| self.types.unify(ty, side.ty, side.span))?;
        let range = prelude(span, "_range", [start.into_expr(), end.into_expr(), truth(span, sign == "..=")]);
        Ok(Typed::new(range, self.types.named(ITERATOR, [ty])))
    }

    fn operator(&mut self, least: usize) -> Option<(usize, &'static str)> {
        let mut all = (least..LEVELS.len()).flat_map(|level| LEVELS[level].iter().map(move |&sign| (level, sign)));
        all.find(|(_, sign)| self.eat_operator(sign))
    }

    pub(super) fn binary(&mut self, least: usize) -> Result<Typed> {
        let (start, depth, mut last) = (self.span(), self.depth, None);
        let mut left = self.cast()?;
        while let Some((level, sign)) = self.operator(least) {
            self.deepen(1)?;
            let (right, span) = (self.binary(level + 1)?, self.since(start));
            if last.replace(level) == Some(COMPARISONS) && level == COMPARISONS {
                return Err(Fault::new("comparisons do not chain").at(span).help("join them with `&&`"));
            }
            left = self.operate(span, sign, left, right)?;
        }
        self.depth = depth;
        Ok(left)
    }

    pub(super) fn operate(&mut self, span: Span, sign: &'static str, a: Typed, b: Typed) -> Result<Typed> {
        let ty = if ["<<", ">>"].contains(&sign) { a.ty } else { self.types.unify(a.ty, b.ty, b.span)? };
        let (truth, a, b) = (self.types.named("bool", []), a.into_expr(), b.into_expr());
        Ok(match sign {
            "&&" | "||" => Typed::new(binary(span, sign, a, b), self.types.unify(truth, ty, span)?),
            _ if LEVELS[COMPARISONS].contains(&sign) => {
                Typed::new(prelude(span, "_compare", [text(span, sign), a, b]), truth)
            }
            _ => Typed::new(prelude(span, "_operate", [text(span, sign), a, b]), ty),
        })
    }

    fn cast(&mut self) -> Result<Typed> {
        let (start, is_literal) = (self.span(), matches!(self.peek(), Token::Int(_)) && self.is_at(1, "as"));
        let mut value = self.unary()?;
        while self.eat_on_line(&["as"]).is_some() {
            self.deepen(2)?;
            let ty = self.ty()?;
            if is_literal && self.types.element(ty).ends_with("64") {
                self.types.agree(value.ty, ty);
            }
            value = self.converted(self.since(start), value, ty)?;
        }
        Ok(value)
    }

    pub(super) fn converted(&mut self, span: Span, value: Typed, ty: super::Ty) -> Result<Typed> {
        let Shape::Named(target, _) = self.types.shape(ty) else { return Err(uncovered("`as` with this type", span)) };
        if !is_number(&target) {
            return Err(Fault::new(format!("`as` converts to numbers, not to {target}")).at(span));
        }
        let definition = match self.types.shape(value.ty) {
            Shape::Named(own, _) => self.definitions.get(&own).filter(|definition| definition.is_enum),
            _ => None,
        };
        let mut value = value.into_expr();
        if let Some(definition) = definition {
            let values = definition.variants.iter().map(|variant| int(span, variant.discriminant));
            value = prelude(span, "_discriminant", [value, list(span, values)]);
        }
        Ok(Typed::new(prelude(span, "_convert", [value, name(span, &format!("%{}", dtype(&target)))]), ty))
    }

    pub(super) fn unary(&mut self) -> Result<Typed> {
        let start = self.span();
        if self.eat_borrow() {
            return Err(uncovered("`&mut` outside an argument, a `let` or a `for`", start));
        } else if self.is("-")
            && matches!(self.ahead(1), Token::Int(_) | Token::Float(_))
            && !self.is_at(2, ".")
            && !self.is_at(3, ".")
        {
            return self.number();
        }
        let Some(sign) = ["-", "!", "~", "*", "&", "&&"].into_iter().find(|sign| self.eat(sign)) else {
            return self.postfix();
        };
        let (value, span) = (self.nested(Self::unary)?, self.since(start));
        let ty = value.ty;
        Ok(match sign {
            "-" => Typed::new(prelude(span, "_negative", [value.into_expr()]), ty),
            "!" | "~" => Typed::new(prelude(span, "_inverted", [value.into_expr()]), ty),
            _ => Typed { is_reference: false, span, ..value },
        })
    }
}
