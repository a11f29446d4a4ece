//! Types as Joule writes them.

use super::Parser;
use super::types::{FUNCTION, Shape, TUPLE, Ty, VECTOR, dtype, is_number};
use crate::fault::{Fault, Result};
use crate::syntax::foreign::build::{int, name, prelude};
use crate::syntax::foreign::{Reader, Token, uncovered};
use crate::syntax::tree::{Annotation, Expr, Form, Name};

impl Parser {
    /// Takes `&mut`, if it comes next.
    pub(super) fn eat_borrow(&mut self) -> bool {
        (self.is("&") && self.is_at(1, "mut")).then(|| self.next += 2).is_some()
    }

    /// Lifetimes change no result.
    fn eat_lifetime(&mut self) -> bool {
        (*self.peek() == Token::Quoted).then(|| self.take()).is_some()
    }

    /// The parameters in angle brackets after a name. A bound matters only if it says how one is called.
    pub(super) fn generic_parameters(&mut self) -> Result<Vec<Name>> {
        if !self.eat("<") {
            return Ok(vec![]);
        }
        while self.eat_lifetime() {
            self.eat(",");
        }
        self.list(">", |parser| {
            if parser.is("const") {
                return Err(uncovered("const generics", parser.span()));
            }
            let own = parser.word()?;
            let mut ty = parser.types.add(Shape::Parameter(own.clone()));
            parser.generics.insert(own.clone(), ty);
            let mut is_bounded = parser.eat(":");
            while is_bounded {
                if parser.is_any(&["Fn", "FnMut", "FnOnce"]) {
                    ty = parser.ty()?;
                } else {
                    parser.path()?;
                    parser.pass_angles();
                }
                is_bounded = parser.eat("+");
            }
            parser.generics.insert(own.clone(), ty);
            Ok(own)
        })
    }

    fn pass_angles(&mut self) {
        let mut open = 0;
        while (open > 0 || self.is("<")) && !self.is_done() {
            open += i32::from(self.is("<")) - i32::from(self.is(">"));
            self.take();
        }
    }

    /// Names with `::` between them.
    pub(super) fn path(&mut self) -> Result<Vec<Name>> {
        let mut path = vec![self.word()?];
        while self.is("::") && matches!(self.ahead(1), Token::Word(_)) {
            self.take();
            path.push(self.word()?);
        }
        Ok(path)
    }

    /// A shared reference has the type of what it refers to.
    pub(super) fn ty(&mut self) -> Result<Ty> {
        let span = self.span();
        let ty = self.nested(|parser| {
            if parser.eat_borrow() {
                Err(uncovered("a `&mut` that is no parameter or variable", span))
            } else if parser.eat("&") || parser.eat("&&") || parser.eat("impl") || parser.eat("dyn") {
                parser.eat_lifetime();
                parser.ty()
            } else if parser.eat("!") {
                Ok(parser.types.add(Shape::Never))
            } else if parser.eat("(") {
                parser.list(")", Self::ty).map(|parts| parser.types.named(TUPLE, parts))
            } else if parser.eat("[") {
                // A value has its own length.
                let element = parser.ty()?;
                if parser.eat(";") {
                    parser.pass_brackets()
                } else {
                    parser.expect("]")?
                }
                Ok(parser.types.named(VECTOR, [element]))
            } else if ["fn", "Fn", "FnMut", "FnOnce"].into_iter().any(|word| parser.eat(word)) {
                parser.expect("(")?;
                let mut parts = parser.list(")", Self::ty)?;
                parts.push(if parser.eat("->") { parser.ty()? } else { parser.types.unit() });
                Ok(parser.types.named(FUNCTION, parts))
            } else {
                parser.named_type()
            }
        })?;
        self.types.bounded(ty, span)
    }

    fn named_type(&mut self) -> Result<Ty> {
        let (span, own) = (self.span(), self.path()?.pop().unwrap_or_default());
        match &*own {
            "_" => return Ok(self.types.open()),
            "Self" if let Some(ty) = self.owners.last().and_then(|owner| owner.ty) => return Ok(ty),
            "str" | "String" => return Ok(self.types.named("String", [])),
            _ if is_number(&own) || *own == *"bool" => return Ok(self.types.named(&own, [])),
            _ if let Some(&ty) = self.generics.get(&own) => return Ok(ty),
            _ if !self.type_names.contains(&own) => return Err(uncovered(format!("the type `{own}`"), span)),
            _ => {}
        }
        let parts = if self.eat("<") { self.list(">", Self::ty)? } else { vec![] };
        match self.aliases.get(&own).cloned() {
            Some((generics, ty)) => Ok(self.types.instance(ty, &mut generics.into_iter().zip(parts).collect())),
            None if *own == *VECTOR && parts.len() != 1 => Err(Fault::new("`Vec` takes one type").at(span)),
            None => Ok(self.types.named(&own, parts)),
        }
    }

    /// The type ahead as Lux writes it, if it is a number or an array of them. A slice's length is named after `owner`.
    pub(super) fn annotation(&mut self, owner: &str) -> Option<Annotation> {
        let (first, span) = (self.next, self.span());
        let found = self.array_type(owner);
        let annotation = found
            .map(|(dtype, lengths)| Annotation { span: self.since(span), form: Form::Array(dtype, false, lengths) });
        self.next = first;
        annotation
    }

    fn array_type(&mut self, owner: &str) -> Option<(Name, Vec<Expr>)> {
        let (span, mut closers, mut lengths) = (self.span(), Vec::new(), Vec::new());
        self.eat("&");
        while self.is_any(&["[", VECTOR]) {
            closers.push(if self.eat("[") { "]" } else { (self.next += 2, ">").1 });
        }
        let element = self.word().ok().filter(|word| is_number(word) || **word == *"bool")?;
        for (axis, close) in closers.into_iter().enumerate().rev() {
            lengths.push(match self.eat(";").then(|| self.take()) {
                Some(Token::Int(length)) => int(span, length.try_into().ok()?),
                Some(Token::Word(constant)) if self.constants.contains_key(&constant) => {
                    prelude(span, "_size", [name(span, &constant)])
                }
                Some(_) => return None,
                None if axis == 0 => name(span, &format!("{owner}_length")),
                None => name(span, &format!("{owner}_length{axis}")),
            });
            self.expect(close).ok()?;
        }
        lengths.reverse();
        Some((format!("%{}", dtype(&element)).into(), lengths))
    }
}
