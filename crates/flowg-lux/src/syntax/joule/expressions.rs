//! Joule's operands: literals, arrays, closures, and what follows them.

use super::patterns::Pattern;
use super::places::{Operand, Typed};
use super::types::{Class, FUNCTION, Shape, TUPLE, Ty, VECTOR, is_number};
use super::{Context, Parser, literal_type};
use crate::fault::{Fault, Result};
use crate::files::Span;
use crate::syntax::foreign::build::{
    call, evaluate, field, int, lambda, list, name, none, parameter, prelude, record, text, truth,
};
use crate::syntax::foreign::{Reader, Token, exits, uncovered};
use crate::syntax::tree::{Block, Expr, Kind, Name, Parameter};

/// A struct or a tuple. Its first field, which is empty, has its name for `{:?}`.
pub(super) fn structure(span: Span, own: &str, fields: impl IntoIterator<Item = (Name, Expr)>) -> Expr {
    record(span, [(format!("%{own}").into(), record(span, []))].into_iter().chain(fields))
}

#[derive(Default)]
struct Lambda {
    parameters: Vec<Parameter>,
    types: Vec<Ty>,
    body: Block,
}

impl Parser {
    /// A number of a type that its uses decide.
    pub(super) fn literal(&mut self, value: Expr, ty: Ty) -> Typed {
        let span = value.span;
        self.literals.push((span, ty));
        Typed::new(call(span, name(span, &literal_type(self.literals.len() - 1)), [value]), ty)
    }

    /// With its sign and its suffix.
    pub(super) fn number(&mut self) -> Result<Typed> {
        let (start, sign, token) = (self.span(), if self.eat("-") { -1 } else { 1 }, self.take());
        let suffix = (self.touches() && matches!(self.peek(), Token::Word(_))).then(|| self.word()).transpose()?;
        let span = self.since(start);
        let is_float = matches!(token, Token::Float(_)) || suffix.as_ref().is_some_and(|x| x.starts_with('f'));
        let ty = self.types.add(Shape::Open(if is_float { Class::Float } else { Class::Integer }));
        if let Some(suffix) = suffix {
            if !is_number(&suffix) {
                return Err(uncovered(format!("numbers that end in `{suffix}`"), span));
            }
            let own = self.types.named(&suffix, []);
            self.types.unify(own, ty, span)?;
        }
        let kind = match token {
            Token::Float(value) => Kind::Float(f64::from(sign) * value),
            Token::Int(value) if let Ok(value) = i64::try_from(i128::from(sign) * i128::from(value)) => {
                Kind::Int(value)
            }
            Token::Int(bits) if sign == 1 && !is_float => {
                let wrapped = prelude(span, "u64", [prelude(span, "i64", [int(span, bits as i64)])]);
                return Ok(Typed::new(wrapped, self.types.named("u64", [])));
            }
            _ => return Err(Fault::new("this is no integer of 64 bits").at(span)),
        };
        Ok(self.literal(Expr { span, kind }, ty))
    }

    pub(super) fn primary(&mut self) -> Result<Typed> {
        let (span, indent, first, closure_type) = (self.span(), self.indent(), self.next, self.closure_type.take());
        match self.peek() {
            Token::Int(_) | Token::Float(_) => return self.number(),
            Token::Sign("{") => return self.block(indent),
            _ => {}
        }
        match self.take() {
            Token::Text(own) => Ok(Typed::new(text(span, &own), self.types.named("String", []))),
            Token::Sign("(") => self.tuple(span),
            Token::Sign("[") => self.array(span),
            Token::Sign("|" | "||") => (self.next = first, self.closure(closure_type)).1,
            Token::Word(word) => match &*word {
                "true" | "false" => Ok(Typed::new(truth(span, *word == *"true"), self.types.named("bool", []))),
                "if" => self.branches(span, indent),
                "match" => self.arms(span, indent),
                "while" | "loop" => self.while_loop(span, indent, *word == *"while"),
                "for" => self.for_loop(span, indent),
                "parallel" if self.eat("for") => self.parallel(span, indent),
                "move" => self.closure(closure_type),
                _ if let Some(sign) = ["return", "break", "continue"].into_iter().find(|sign| **sign == *word) => {
                    self.jump(span, sign)
                }
                _ if self.touches() && self.eat("!") => self.expanded(span, &word),
                _ => (self.next = first, self.named()).1,
            },
            _ => (self.next = first, Err(self.unexpected("an expression"))).1,
        }
    }

    fn tuple(&mut self, start: Span) -> Result<Typed> {
        let mut has_comma = false;
        let mut parts = self.list(")", |parser| parser.expr().inspect(|_| has_comma |= parser.is(",")))?;
        let span = self.since(start);
        if parts.len() == 1 && !has_comma {
            return Ok(Typed { span, ..parts.swap_remove(0) });
        }
        let ty = self.types.named(TUPLE, parts.iter().map(|part| part.ty).collect::<Vec<_>>());
        let fields: Vec<_> =
            parts.into_iter().enumerate().map(|(at, x)| (at.to_string().into(), x.into_expr())).collect();
        Ok(Typed::new(if fields.is_empty() { none(span) } else { structure(span, "", fields) }, ty))
    }

    /// What follows `[`.
    pub(super) fn array(&mut self, start: Span) -> Result<Typed> {
        let (element, mut count) = (self.types.open(), None);
        let mut items = self.list("]", |parser| {
            let item = parser.expr()?;
            parser.types.unify(element, item.ty, item.span)?;
            count = parser.eat(";").then(|| parser.index()).transpose()?;
            Ok(item.into_expr())
        })?;
        let span = self.since(start);
        let array = match count {
            Some(count) if items.len() == 1 => prelude(span, "_repeated", [items.swap_remove(0), count]),
            Some(count) => return Err(Fault::new("a count follows one element alone").at(count.span)),
            None => prelude(span, "_stacked", [list(span, items)]),
        };
        Ok(Typed::new(array, self.types.named(VECTOR, [element])))
    }

    /// An index or a length. It is a `usize` unless it is known to be another integer.
    fn index(&mut self) -> Result<Expr> {
        let value = self.nested(|parser| parser.binary(0))?;
        let [usual, any] = [self.types.named("usize", []), self.types.add(Shape::Open(Class::Integer))];
        self.types.agree(usual, value.ty);
        self.types.unify(any, value.ty, value.span).map(|_| value.into_expr())
    }

    /// What follows `[` after an array.
    fn indexed(&mut self, array: Typed) -> Result<Typed> {
        let element = self.types.open();
        let ty = self.types.named(VECTOR, [element]);
        self.types.unify(ty, array.ty, array.span)?;
        let first = if self.is_any(&["..", "..="]) { none(array.span) } else { self.index()? };
        if let Some(sign) = self.eat_on_line(&["..=", ".."]) {
            let end = if self.is("]") { none(array.span) } else { self.index()? };
            let span = self.expect("]").map(|()| self.since(array.span))?;
            return Ok(Typed::new(
                prelude(span, "_slice", [array.into_expr(), first, end, truth(span, sign == "..=")]),
                ty,
            ));
        }
        let span = self.expect("]").map(|()| self.since(array.span))?;
        let operand = match array.operand {
            Operand::Value(value) => Operand::Value(prelude(span, "_at", [value, first])),
            Operand::Place(mut place) => (place.indices.push(first), Operand::Place(place)).1,
        };
        Ok(Typed { operand, ty: element, span, is_reference: false })
    }

    fn field_type(&mut self, owner: Ty, own: &Name) -> Option<Ty> {
        match self.types.shape(owner) {
            Shape::Named(kind, parts) if *kind == *TUPLE => parts.get(own.parse::<usize>().ok()?).copied(),
            Shape::Named(kind, parts) => {
                let definition = self.definitions.get(&kind).filter(|definition| !definition.is_enum)?;
                let &(_, ty) = definition.variants[0].fields.iter().find(|(name, _)| name == own)?;
                Some(self.types.instance(ty, &mut definition.generics.iter().cloned().zip(parts).collect()))
            }
            _ => Some(self.types.open()),
        }
    }

    /// What follows a dot.
    fn member(&mut self, owner: Typed) -> Result<Typed> {
        let (at, own) = match (self.span(), self.peek()) {
            (at, &Token::Int(place)) => (at, (self.take(), place.to_string().into()).1),
            (at, _) => (at, self.word()?),
        };
        if !self.has_ended() && self.is_any(&["(", "::"]) {
            return self.method(owner, &own, at);
        }
        let Some(ty) = self.field_type(owner.ty, &own) else {
            return Err(Fault::new(format!("{} has no field `{own}`", self.types.spell(owner.ty, 0))).at(at));
        };
        let operand = match owner.operand {
            Operand::Value(value) => Operand::Value(field(value, &own)),
            Operand::Place(mut place) => (place.fields.push(own), Operand::Place(place)).1,
        };
        Ok(Typed { operand, ty, span: self.since(owner.span), is_reference: false })
    }

    pub(super) fn postfix(&mut self) -> Result<Typed> {
        let (depth, mut value) = (self.depth, self.primary()?);
        // A loop takes `iter_mut` itself.
        while !(self.is(".") && self.is_at(1, "iter_mut")) {
            value = if self.eat(".") {
                self.member(value)?
            } else if self.has_ended() || !self.is_any(&["[", "(", "?"]) {
                self.depth = depth;
                return Ok(value);
            } else if self.is("?") {
                self.tried(value)?
            } else if self.eat("[") {
                self.with_lines(false, |parser| parser.indexed(value))?
            } else {
                self.call_value(value, None)?
            };
            self.deepen(3)?;
        }
        self.depth = depth;
        Ok(value)
    }

    /// A function that sees the variables around it. `parse` adds its parameters, and gives its value.
    fn lambda(&mut self, parse: impl FnOnce(&mut Self, &mut Lambda) -> Result<Typed>) -> Result<Typed> {
        let (span, result, scopes) = (self.span(), self.types.open(), std::mem::take(&mut self.context.scopes));
        let own = Context { first_scope: scopes.len(), scopes, result: Some(result), ..Context::default() };
        let (outer, mut parts) = (std::mem::replace(&mut self.context, own), Lambda::default());
        let value = self.scoped(|parser| parse(parser, &mut parts))?;
        self.context = Context { scopes: std::mem::take(&mut self.context.scopes), ..outer };
        let Lambda { parameters, mut types, mut body } = parts;
        types.push(self.types.unify(result, value.ty, value.span)?);
        body.push(evaluate(value.into_expr()));
        Ok(Typed::new(lambda(span, parameters, exits::of_function(body, span)?), self.types.named(FUNCTION, types)))
    }

    fn add_parameter(&mut self, parts: &mut Lambda, pattern: Pattern, ty: Ty) -> Result<()> {
        let (span, own) = (self.span(), self.fresh("%"));
        parts.types.push(ty);
        parts.parameters.push(parameter(span, own.clone()));
        self.bind(pattern, name(span, &own), ty, &mut parts.body)
    }

    fn closure(&mut self, wanted: Option<Ty>) -> Result<Typed> {
        let (indent, wanted) =
            (self.indent(), wanted.and_then(|ty| self.types.parts(ty, FUNCTION)).unwrap_or_default());
        self.lambda(|parser, parts| {
            if !parser.eat("||") {
                parser.expect("|")?;
                parser.list("|", |parser| {
                    let pattern = parser.single_pattern()?;
                    let ty = if parser.eat(":") { parser.ty()? } else { parser.types.open() };
                    wanted.get(parts.types.len()).map(|&wanted| parser.types.agree(wanted, ty));
                    parser.add_parameter(parts, pattern, ty)
                })?;
            }
            let Some(result) = parser.context.result.filter(|_| parser.eat("->")) else { return parser.expr() };
            parser.ty().map(|declared| parser.types.agree(result, declared))?;
            parser.block(indent)
        })
    }

    /// What follows `parallel for`: a map.
    fn parallel(&mut self, span: Span, indent: u32) -> Result<Typed> {
        let (pattern, source) = (self.pattern()?, self.expect("in").and_then(|()| self.expr())?);
        let ty = self.item_type(source.ty);
        let function = self.lambda(|parser, parts| {
            parser.add_parameter(parts, pattern, ty)?;
            parser.block(indent)
        })?;
        let results = self.types.parts(function.ty, FUNCTION).unwrap_or_default().split_off(1);
        let items =
            prelude(span, "_Iter_map", [prelude(span, "_iterator", [source.into_expr()]), function.into_expr()]);
        Ok(Typed::new(prelude(span, "_Iter_collect", [items]), self.types.named(VECTOR, results)))
    }
}
