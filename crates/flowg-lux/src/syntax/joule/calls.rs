//! What Joule's paths name, and calls: of functions, methods, closures and constructors.

use std::collections::HashMap;
use std::f64::consts;
use std::rc::Rc;

use super::Parser;
use super::expressions::structure;
use super::items::{Definition, Passing, Signature};
use super::places::Typed;
use super::types::{Class, FUNCTION, ITERATOR, Shape, Ty, VECTOR, dtype, is_number};
use crate::fault::{Fault, Result};
use crate::files::Span;
use crate::host::TAG;
use crate::syntax::foreign::build::{block, call, evaluate, field, int, name, prelude, record, text, unset};
use crate::syntax::foreign::{Reader, uncovered};
use crate::syntax::tree::{Expr, Kind, Name};

/// The methods that leave the rest of an iterator for later calls. Ours are values, which would start over.
const ADVANCING: [&str; 4] = ["all", "any", "find", "position"];

/// The owner of the methods of all numbers, in the library.
const NUMBER: &str = "Number";
/// The library's functions that change the length of a vector.
const RESIZING: [&str; 4] = ["%_Vec_push", "%_Vec_shorten", "%_Vec_clear", "%_Vec_extend"];
const CONSTANTS: [(&str, f64); 8] = [
    ("PI", consts::PI),
    ("E", consts::E),
    ("TAU", consts::TAU),
    ("SQRT_2", consts::SQRT_2),
    ("LN_2", consts::LN_2),
    ("LN_10", consts::LN_10),
    ("FRAC_PI_2", consts::FRAC_PI_2),
    ("FRAC_PI_4", consts::FRAC_PI_4),
];
const LIMITS: [&str; 7] = ["MAX", "MIN", "EPSILON", "MIN_POSITIVE", "INFINITY", "NEG_INFINITY", "NAN"];

impl Parser {
    /// The owners in which a path's last name is looked for, in order. The empty one is the file.
    fn homes(&self, path: &[Name]) -> Vec<Name> {
        let [.., owner, _] = path else {
            let modules = self.owners.iter().rev().filter(|owner| owner.ty.is_none()).map(|owner| owner.name.clone());
            let usual = ["math", NUMBER, "Option", "Result"].map(Name::from);
            return modules.chain(["".into()]).chain(self.opened.iter().cloned()).chain(usual).collect();
        };
        let aliased = self.aliases.get(owner).map(|&(_, ty)| self.types.shape(ty));
        match (&**owner, aliased) {
            ("Self" | "self", _) => self.owners.last().map(|owner| owner.name.clone()).into_iter().collect(),
            ("crate" | "super", _) => vec!["".into()],
            ("math" | "cmp", _) => vec![owner.clone(), NUMBER.into()],
            (_, Some(Shape::Named(own, _))) => vec![own],
            _ if is_number(owner) => vec![NUMBER.into()],
            _ => vec![owner.clone()],
        }
    }

    fn find<T: Clone>(&self, table: &HashMap<Name, T>, path: &[Name]) -> Option<(Name, T)> {
        let own = path.last()?;
        let keys = self
            .homes(path)
            .into_iter()
            .map(|home| if home.is_empty() { own.clone() } else { format!("{home}::{own}").into() });
        keys.into_iter().find_map(|key: Name| table.get(&key).cloned().map(|found| (key, found)))
    }

    pub(super) fn constant(&self, path: &[Name]) -> Option<(Name, Ty)> {
        self.find(&self.constants, path)
    }

    /// A struct, or an enum with the number of a variant.
    pub(super) fn variant(&self, path: &[Name]) -> Option<(Rc<Definition>, usize)> {
        let own = path.last()?;
        let in_enum = self.homes(path).into_iter().find_map(|home| {
            let definition = self.definitions.get(&home).filter(|definition| definition.is_enum)?;
            Some((definition.clone(), definition.variants.iter().position(|variant| variant.name == *own)?))
        });
        let own = self.owners.last().filter(|_| **own == *"Self").map_or(own, |owner| &owner.name);
        let as_struct = self.definitions.get(own).filter(|definition| !definition.is_enum).map(|own| (own.clone(), 0));
        if path.len() == 1 { as_struct.or(in_enum) } else { in_enum.or(as_struct) }
    }

    /// The type of one use of a struct or an enum, and those of a variant's fields in it.
    pub(super) fn instance(&mut self, definition: &Definition, number: usize) -> (Ty, Vec<(Name, Ty)>) {
        let parts: Vec<_> = definition.generics.iter().map(|_| self.types.open()).collect();
        let mut given = definition.generics.iter().cloned().zip(parts.clone()).collect();
        let fields = definition.variants[number].fields.iter();
        let fields = fields.map(|(own, ty)| (own.clone(), self.types.instance(*ty, &mut given))).collect();
        (self.types.named(&definition.name, parts), fields)
    }

    /// The types in `::<...>`, if that comes next.
    fn explicit_types(&mut self) -> Result<Vec<Ty>> {
        if self.eat("::") { self.expect("<").and_then(|()| self.list(">", Self::ty)) } else { Ok(vec![]) }
    }

    /// What starts with a path.
    pub(super) fn named(&mut self) -> Result<Typed> {
        let (start, path) = (self.span(), self.path()?);
        let (span, own) = (self.since(start), &path[path.len() - 1]);
        let number = path.iter().find(|part| is_number(part)).map(|part| (part, self.types.named(part, [])));
        if let Some(local) = self.local(own, span).filter(|_| path.len() == 1 && !self.calls_past_variable(own)) {
            Ok(local)
        } else if let Some((key, ty)) = self.constant(&path) {
            Ok(Typed::new(name(span, &key), ty))
        } else if let Some((definition, number)) = self.variant(&path) {
            self.constructed(span, &definition, number)
        } else if let Some((_, signature)) = self.find(&self.functions, &path) {
            if !self.explicit_types()?.is_empty() {
                return Err(uncovered("`::<>` after a function", span).help("give the arguments their types"));
            }
            if self.is("(") { self.call(span, &signature, None) } else { self.function_value(span, &signature) }
        } else if let Some(&(_, value)) = CONSTANTS.iter().find(|(known, _)| **known == **own) {
            let ty = number.map_or_else(|| self.types.add(Shape::Open(Class::Float)), |(_, ty)| ty);
            Ok(self.literal(Expr { span, kind: Kind::Float(value) }, ty))
        } else if let Some((kind, ty)) = number.filter(|_| LIMITS.contains(&&**own)) {
            Ok(Typed::new(prelude(span, "_limit", [name(span, &format!("%{}", dtype(kind))), text(span, own)]), ty))
        } else if let Some((_, ty)) = number.filter(|_| **own == *"from" && self.eat("(")) {
            let value = self.with_lines(false, Self::expr)?;
            self.expect(")").and_then(|()| self.converted(span, value, ty))
        } else if path.len() == 1 && ["println", "print"].contains(&&**own) && self.eat("(") {
            self.print_call(span, own)
        } else if path.len() > 1 && !self.definitions.contains_key(&path[path.len() - 2]) {
            Err(uncovered(format!("`{}`", path.join("::")), span))
        } else {
            let names = self.context.scopes.iter().flat_map(HashMap::keys).chain(self.functions.keys());
            Err(Fault::new(format!("there is no `{}`", path.join("::"))).at(span).suggest(own, names))
        }
    }

    /// Whether a call of this name must mean a function, since its variable holds data.
    fn calls_past_variable(&self, own: &str) -> bool {
        let is_data = |local: Typed| matches!(self.types.shape(local.ty), Shape::Named(kind, _) if *kind != *FUNCTION);
        self.is("(") && !self.has_ended() && self.local(own, self.span()).is_some_and(is_data)
    }

    fn constructed(&mut self, start: Span, definition: &Definition, number: usize) -> Result<Typed> {
        let ((ty, fields), own) = (self.instance(definition, number), &definition.variants[number].name);
        let (mut steps, mut given, mut base) = (Vec::new(), HashMap::new(), None);
        let is_tuple = fields.first().is_some_and(|(first, _)| **first == *"0");
        if !fields.is_empty() || self.is("{") && self.is_at(1, "}") && !definition.is_enum {
            self.expect(if is_tuple { "(" } else { "{" })?;
            self.list(if is_tuple { ")" } else { "}" }, |parser| {
                if parser.eat("..") {
                    let value = parser.expr()?;
                    parser.types.unify(ty, value.ty, value.span)?;
                    base = Some(parser.remember(value.into_expr(), &mut steps));
                    return Ok(());
                }
                let (at, first) = (parser.span(), parser.next);
                let key = if is_tuple { given.len().to_string().into() } else { parser.word()? };
                if !parser.eat(":") {
                    parser.next = first;
                }
                let unknown = || Fault::new(format!("`{own}` has no further field `{key}`")).at(at);
                let &(_, wanted) =
                    fields.iter().find(|(x, _)| *x == key && !given.contains_key(x)).ok_or_else(unknown)?;
                let value = parser.expr()?;
                parser.types.unify(wanted, value.ty, value.span)?;
                given.insert(key, parser.remember(value.into_expr(), &mut steps));
                Ok(())
            })?;
        }
        let span = self.since(start);
        let members = fields.into_iter().map(|(key, _)| match (given.get(&key), &base) {
            (Some(value), _) => Ok((key, name(span, value))),
            (None, Some(base)) => Ok((key.clone(), field(name(span, base), &key))),
            (None, None) => Err(Fault::new(format!("`{own}` needs its field `{key}`")).at(span)),
        });
        let mut value = structure(span, own, members.collect::<Result<Vec<_>>>()?);
        if definition.is_enum {
            // The other variants are unset until a branch or a loop joins this value with one of theirs.
            let mut all: Vec<_> =
                definition.variants.iter().map(|variant| (variant.name.clone(), unset(span))).collect();
            all[number].1 = value;
            all.insert(0, (TAG.into(), prelude(span, "i32", [int(span, number as i64)])));
            value = record(span, all);
        }
        steps.push(evaluate(value));
        Ok(Typed::new(block(span, steps), ty))
    }

    fn function_value(&mut self, span: Span, signature: &Signature) -> Result<Typed> {
        if signature.parameters.iter().any(|&(_, passing)| passing != Passing::Value) {
            return Err(uncovered("a function with `&mut` parameters as a value", span));
        }
        let (parts, mut given) = (signature.parameters.iter().map(|x| x.0).chain([signature.result]), HashMap::new());
        let parts: Vec<_> = parts.map(|ty| self.types.instance(ty, &mut given)).collect();
        Ok(Typed::new(name(span, &signature.name), self.types.named(FUNCTION, parts)))
    }

    /// `first`, and the arguments in parentheses if those come next.
    fn arguments(&mut self, start: Span, first: Option<Typed>, wanted: Option<&[Ty]>) -> Result<Vec<Typed>> {
        let mut all = Vec::new();
        let mut add = |parser: &mut Self, value: Option<Typed>| {
            let ty = wanted.and_then(|wanted| wanted.get(all.len())).copied();
            parser.closure_type = ty.filter(|_| value.is_none());
            let value = value.map_or_else(|| parser.argument(), Ok)?;
            let value = parser.as_wanted(value, ty)?;
            all.push(value);
            Ok(())
        };
        first.map(|first| add(self, Some(first))).transpose()?;
        if self.eat_on_line(&["("]).is_some() {
            self.list(")", |parser| add(parser, None))?;
        }
        match wanted.map(<[Ty]>::len) {
            Some(count) if count != all.len() => {
                Err(Fault::new(format!("expected {count} arguments, found {}", all.len())).at(self.since(start)))
            }
            _ => Ok(all),
        }
    }

    /// An array stands for its iterator.
    fn as_wanted(&mut self, mut value: Typed, wanted: Option<Ty>) -> Result<Typed> {
        let Some(wanted) = wanted else { return Ok(value) };
        if let Some(parts) = self.types.parts(wanted, ITERATOR).and(self.types.parts(value.ty, VECTOR)) {
            value =
                Typed::new(prelude(value.span, "_iterator", [value.into_expr()]), self.types.named(ITERATOR, parts));
        }
        self.types.unify(wanted, value.ty, value.span).map(|_| value)
    }

    pub(super) fn call_value(&mut self, callee: Typed, first: Option<Typed>) -> Result<Typed> {
        let mut parts = self.types.parts(callee.ty, FUNCTION);
        let result = parts.as_mut().and_then(Vec::pop).unwrap_or_else(|| self.types.open());
        let arguments = self.arguments(callee.span, first, parts.as_deref())?.into_iter().map(Typed::into_expr);
        let (span, mut steps) = (self.since(callee.span), Vec::new());
        let callee = name(span, &self.remember(callee.into_expr(), &mut steps));
        steps.push(evaluate(call(span, callee, arguments)));
        Ok(Typed::new(block(span, steps), result))
    }

    /// What a `&mut` parameter has become is written back after the call.
    fn call(&mut self, start: Span, signature: &Signature, first: Option<Typed>) -> Result<Typed> {
        let mut given = HashMap::new();
        let wanted: Vec<_> = signature.parameters.iter().map(|&(ty, _)| self.types.instance(ty, &mut given)).collect();
        let result = self.types.instance(signature.result, &mut given);
        let (arguments, span) = (self.arguments(start, first, Some(&wanted))?, self.since(start));
        let callee = name(span, &signature.name);
        if signature.parameters.iter().all(|&(_, passing)| passing == Passing::Value) {
            return Ok(Typed::new(call(span, callee, arguments.into_iter().map(Typed::into_expr)), result));
        }
        let (mut steps, mut values, mut places) = (Vec::new(), Vec::new(), Vec::new());
        for (argument, &(_, passing)) in arguments.into_iter().zip(&signature.parameters) {
            let is_given_away = passing == Passing::Receiver
                && !self.types.is_unit(result)
                && (!argument.is_mutable() || self.types.spell(result, 0) == self.types.spell(argument.ty, 0));
            if passing == Passing::Value || is_given_away {
                values.push(name(argument.span, &self.remember(argument.into_expr(), &mut steps)));
                places.extend(is_given_away.then_some(None));
                continue;
            }
            let place = self.pin(argument, &mut steps)?;
            if RESIZING.contains(&&*signature.name) || self.resizing.contains(&signature.name) {
                self.context.resized = self.context.resized.into_iter().chain([place.scope]).min();
            }
            values.push(place.read(span));
            places.push(Some(place));
        }
        let outcome = self.remember(call(span, callee, values), &mut steps);
        let part = |at: usize| field(name(span, &outcome), &at.to_string());
        steps.extend(places.iter().zip(1..).filter_map(|(place, at)| Some(place.as_ref()?.write(span, part(at)))));
        steps.push(evaluate(part(0)));
        Ok(Typed::new(block(span, steps), result))
    }

    fn method_of(&self, ty: Ty, own: &str) -> Option<Rc<Signature>> {
        let suffix = format!("::{own}");
        let owners = match self.types.shape(ty) {
            Shape::Named(kind, _) if *kind == *VECTOR => vec![kind, ITERATOR.into()],
            Shape::Named(kind, _) if !is_number(&kind) => vec![kind],
            Shape::Named(..) | Shape::Open(Class::Integer | Class::Float) => vec![NUMBER.into()],
            // Of a type that is not known here, the name must tell.
            _ => {
                let mut users = self.functions.iter().filter(|(path, x)| path.ends_with(&suffix) && **path == x.name);
                match [users.next(), users.next()] {
                    [None, _] => vec![NUMBER.into(), VECTOR.into(), ITERATOR.into()],
                    [Some((_, only)), None] => return Some(only.clone()),
                    _ => return None,
                }
            }
        };
        let mut all = owners.into_iter().chain(["Any".into()]);
        all.find_map(|owner| self.functions.get(&*format!("{owner}{suffix}"))).filter(|found| found.has_self).cloned()
    }

    pub(super) fn method(&mut self, receiver: Typed, own: &str, at: Span) -> Result<Typed> {
        let Some(signature) = self.method_of(receiver.ty, own) else {
            if ["sum", "product"].contains(&own) {
                return self.total(receiver, own);
            }
            let kind = self.types.spell(receiver.ty, 0);
            return Err(match self.types.shape(receiver.ty) {
                Shape::Named(name, _) if self.definitions.contains_key(&name) => {
                    Fault::new(format!("{kind} has no method `{own}`")).at(at)
                }
                _ => uncovered(format!("the method `{own}` of {kind}"), at),
            });
        };
        let is_iterator = matches!(self.types.shape(receiver.ty), Shape::Named(kind, _) if *kind == *ITERATOR);
        if is_iterator && receiver.is_mutable() && ADVANCING.contains(&own) {
            return Err(uncovered(format!("`{own}` on an iterator that a `mut` variable holds"), at));
        }
        let (explicit, start) = (self.explicit_types()?, receiver.span);
        let value = self.call(start, &signature, Some(receiver))?;
        explicit.first().map(|&ty| self.types.unify(ty, value.ty, at)).transpose()?;
        Ok(value)
    }

    /// `sum()` or `product()`, which start from a literal of the items' type.
    fn total(&mut self, items: Typed, own: &str) -> Result<Typed> {
        let (start, ty) = (items.span, self.explicit_types()?.first().copied().unwrap_or_else(|| self.types.open()));
        let wanted = self.types.named(ITERATOR, [ty]);
        let (mut arguments, span) = (self.arguments(start, Some(items), Some(&[wanted]))?, self.since(start));
        arguments.push(self.literal(int(span, (own == "product").into()), ty));
        Ok(Typed::new(prelude(span, &format!("_Iter_{own}"), arguments.into_iter().map(Typed::into_expr)), ty))
    }

    /// What follows `|>`: a function, or else a method.
    pub(super) fn piped(&mut self, value: Typed) -> Result<Typed> {
        let (span, path) = (self.span(), self.path()?);
        let local = self.local(&path[0], span).filter(|_| path.len() == 1);
        match (local, self.find(&self.functions, &path)) {
            (Some(closure), _) => self.call_value(closure, Some(value)),
            (_, Some((_, signature))) if !signature.has_self || path.len() > 1 => {
                self.call(span, &signature, Some(value))
            }
            _ => self.method(value, &path[0], span),
        }
    }
}
