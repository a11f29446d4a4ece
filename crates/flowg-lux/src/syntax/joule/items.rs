//! Joule's items. A file is read three times: for the names of its types, for its declarations, and for its code.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::types::{Shape, Ty};
use super::{Context, Parser};
use crate::fault::{Fault, Result};
use crate::files::Span;
use crate::syntax::foreign::build::{block, constant, evaluate, function, name, parameter, prelude, variable};
use crate::syntax::foreign::{Reader, Token, exits, uncovered};
use crate::syntax::tree::{Action, Budget, Expr, Function, Kind, Name, Parameter, Statement};

/// The words that start what lies outside the numeric core.
const UNCOVERED: [(&str, &str); 12] = [
    ("trait", "traits"),
    ("actor", "actors"),
    ("supervisor", "supervisors"),
    ("effect", "effects"),
    ("handle", "effects"),
    ("async", "`async`"),
    ("spawn", "`spawn`"),
    ("unsafe", "`unsafe`"),
    ("extern", "`extern`"),
    ("comptime", "`comptime`"),
    ("query", "computation builders"),
    ("union", "unions"),
];
/// The attributes that change no result.
const IDLE: [&str; 9] = ["derive", "inline", "allow", "must_use", "cold", "repr", "test", "bench", "thermal_aware"];
const MAX_MODULES: usize = 64;
const STANDARD_MODULES: [&str; 7] = ["math", "statistics", "cmp", "mem", "f32", "f64", "ops"];

pub(super) struct Variant {
    pub(super) name: Name,
    /// Those in parentheses are named by their places.
    pub(super) fields: Vec<(Name, Ty)>,
    pub(super) discriminant: i64,
}

/// An enum, or a struct as its only variant.
pub(super) struct Definition {
    pub(super) name: Name,
    pub(super) generics: Vec<Name>,
    pub(super) variants: Vec<Variant>,
    pub(super) is_enum: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Passing {
    Value,
    /// `&mut`.
    Borrowed,
    /// `mut self`, which changes its receiver if that can change.
    Receiver,
}

pub(super) struct Signature {
    /// What Lux calls it.
    pub(super) name: Name,
    pub(super) parameters: Vec<(Ty, Passing)>,
    pub(super) result: Ty,
    pub(super) has_self: bool,
}

/// An `impl` or a `mod`.
pub(super) struct Owner {
    pub(super) name: Name,
    pub(super) ty: Option<Ty>,
    generics: HashMap<Name, Ty>,
    /// The token after its block.
    end: usize,
}

struct Header {
    path: Name,
    span: Span,
    signature: Rc<Signature>,
    /// Each with whether it can change.
    parameters: Vec<(Parameter, bool)>,
}

impl Parser {
    fn is_item(&self, word: &str) -> bool {
        self.is(word) && matches!(self.ahead(1), Token::Word(next) if !["as", "in"].contains(&&**next))
    }

    fn is_constant(&self) -> bool {
        (self.is_item("const") || self.is_item("static")) && self.is_at(2, ":")
    }

    /// Notes the names of types, and refuses what is not covered.
    pub(super) fn survey(&mut self) -> Result<()> {
        let (mut own, mut has_semicolons, mut may_start) = (HashSet::new(), false, true);
        while !self.is_done() {
            let is_first = may_start || self.starts_line(0);
            let starts = |word: &str| self.is_item(word) || self.is(word) && self.is_at(1, "{");
            if let Some((_, what)) = UNCOVERED.iter().find(|(word, _)| is_first && starts(word) && !self.starts_line(1))
            {
                return Err(uncovered(what, self.span()));
            } else if let (true, Token::Word(name)) = (self.is_any(&["struct", "enum", "type"]), self.ahead(1).clone())
            {
                if !own.insert(name.clone()) {
                    return Err(Fault::new(format!("there are two types `{name}`")).at(self.span()));
                }
                // It hides the library's type of that name.
                if !self.type_names.insert(name.clone()) {
                    self.functions.retain(|path, _| path.split_once("::").is_none_or(|(owner, _)| *owner != *name));
                }
            }
            has_semicolons |= self.is(";") && self.starts_line(1);
            may_start = self.is_any(&["pub", "=", ";", "{", "}"]);
            self.take();
        }
        (self.next, self.has_lines) = (0, !has_semicolons);
        Ok(())
    }

    /// Notes each declaration, so that code may use those that follow it.
    pub(super) fn declare_items(&mut self) -> Result<()> {
        while !self.is_done() {
            if self.is_item("type") { self.alias()? } else { _ = self.take() }
        }
        self.next = 0;
        while !self.is_done() {
            let next = self.next;
            self.owners.retain(|owner| next < owner.end);
            self.enter_owner();
            if self.is_item("fn") {
                let header = self.header(false)?;
                self.functions.insert(header.path, header.signature);
            } else if self.is_item("struct") || self.is_item("enum") {
                self.definition()?;
            } else if self.is("impl") || self.is_item("mod") {
                self.owner().map(|owner| self.owners.push(owner))?;
            } else if self.is_constant() && (self.indent() == 0 || !self.owners.is_empty()) {
                self.constant_header().map(|(path, ty)| self.constants.insert(path, ty))?;
            } else {
                // An `impl` after one of these starts a type.
                self.next +=
                    usize::from(self.is_any(&[":", "->", "&"]) && self.is_at(1, "impl") && !self.starts_line(1));
                self.take();
            }
        }
        (self.next, self.owners) = (0, vec![]);
        Ok(())
    }

    /// Leaves only the generic parameters of the innermost `impl` in scope.
    fn enter_owner(&mut self) {
        self.generics = self.owners.last().map(|owner| owner.generics.clone()).unwrap_or_default();
    }

    fn qualified(&self, own: &str) -> Name {
        self.owners.last().map_or(own.into(), |owner| format!("{}::{own}", owner.name).into())
    }

    /// The budget among the attributes ahead.
    fn attributes(&mut self) -> Result<Option<Budget>> {
        let mut budget = None::<Budget>;
        loop {
            if let (span, &Token::Budget(joules)) = (self.span(), self.peek()) {
                self.take();
                budget = budget.filter(|earlier| earlier.joules < joules).or(Some(Budget { joules, span }));
                continue;
            } else if !self.is_any(&["#", "@"]) {
                return Ok(budget);
            }
            self.take();
            self.eat("!");
            let (has_brackets, span, word) = (self.eat("["), self.span(), self.word()?);
            if !IDLE.contains(&&*word) {
                return Err(uncovered(format!("the attribute `{word}` in this form"), span));
            } else if has_brackets || self.eat("(") {
                self.pass_brackets();
            }
        }
    }

    fn visibility(&mut self) {
        if self.eat("pub") && self.is("(") && self.is_at(1, "crate") {
            self.next += 3;
        }
    }

    /// Reads an item, if one comes next.
    pub(super) fn item(&mut self) -> Result<bool> {
        let (first, indent, outer) = (self.next, self.indent(), self.generics.clone());
        let budget = self.attributes()?;
        self.visibility();
        self.next += usize::from(self.is("const") && self.is_at(1, "fn"));
        if self.is_item("fn") {
            self.function(indent, budget)?;
        } else if let Some(budget) = budget {
            return Err(Fault::new("a budget belongs before a function").at(budget.span));
        } else if self.is_item("struct") || self.is_item("enum") {
            self.definition()?;
        } else if self.is_item("type") {
            self.alias()?;
        } else if self.is_item("use") {
            self.imports()?;
        } else if self.is("impl") || self.is_item("mod") {
            self.owner().map(|owner| self.owners.push(owner))?;
            self.nested(|parser| {
                parser.group(indent, |parser| if parser.item()? { Ok(()) } else { Err(parser.unexpected("an item")) })
            })?;
            self.owners.pop();
        } else if self.is_constant() && self.context.result.is_none() {
            let ((path, ty), value) = (self.constant_header()?, self.expect("=").and_then(|()| self.expr())?);
            self.types.unify(ty, value.ty, value.span)?;
            self.constants.insert(path.clone(), ty);
            self.hoisted.push(constant(&path, value.into_expr()));
        } else if self.is_item("static") {
            return Err(uncovered("`static mut`, or a `static` in a function", self.span()));
        } else {
            return Ok(self.next > first);
        }
        self.generics = outer;
        self.eat(";");
        Ok(true)
    }

    /// What stands in braces, or after a colon.
    pub(super) fn group(&mut self, indent: u32, mut member: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        if self.is(":") {
            return self.indented(indent, member);
        }
        let open = self.span();
        self.expect("{")?;
        self.with_lines(false, |parser| {
            while !parser.eat("}") {
                if parser.is_done() {
                    return Err(Fault::new("this `{` is never closed").at(open));
                }
                member(parser)?;
            }
            Ok(())
        })
    }

    fn constant_header(&mut self) -> Result<(Name, Ty)> {
        self.take();
        let own = self.word()?;
        self.expect(":")?;
        Ok((self.qualified(&own), self.ty()?))
    }

    fn alias(&mut self) -> Result<()> {
        self.take();
        let (own, generics) = (self.word()?, self.generic_parameters()?);
        let ty = self.expect("=").and_then(|()| self.ty())?;
        if self.is("|") {
            return Err(uncovered("union types", self.span()));
        }
        self.aliases.insert(own, (generics, ty));
        Ok(())
    }

    /// A `use`. It opens all of each module or enum that it names.
    fn imports(&mut self) -> Result<()> {
        self.take();
        let (span, path) = (self.span(), self.path()?);
        if *path[0] == *"std" && path.get(1).is_some_and(|module| !STANDARD_MODULES.contains(&&**module)) {
            return Err(uncovered(format!("`{}`", path.join("::")), self.since(span)));
        } else if self.eat("::") && !self.eat("*") {
            self.expect("{").and_then(|()| self.list("}", Self::path))?;
        } else if self.is("as") {
            return Err(uncovered("`use` with `as`", self.span()));
        }
        for module in path.into_iter().rev().take(2) {
            self.opened.retain(|own| *own != module);
            self.opened.insert(0, module);
        }
        Ok(())
    }

    /// Up to its block.
    fn owner(&mut self) -> Result<Owner> {
        let (start, indent) = (self.span(), self.indent());
        if self.owners.len() == MAX_MODULES {
            return Err(Fault::new(format!("modules nest more than {MAX_MODULES} deep")).at(start));
        }
        let (name, ty) = if self.eat("mod") {
            (self.word()?, None)
        } else {
            self.take();
            self.generic_parameters()?;
            let is_for = |at: &usize| self.is_at(*at, "for") || self.is_at(*at, "{") || self.starts_line(*at);
            if (1..).find(is_for).is_some_and(|at| self.is_at(at, "for")) {
                return Err(uncovered("traits", start));
            }
            let ty = self.ty()?;
            let Shape::Named(name, _) = self.types.shape(ty) else { return Err(uncovered("traits", start)) };
            (name, Some(ty))
        };
        let first = self.next;
        if self.eat("{") {
            self.pass_brackets();
        } else if self.is(":") {
            while !(self.is_done() || self.starts_line(0) && self.indent() <= indent) {
                self.take();
            }
        } else {
            return Err(uncovered("modules in other files", self.since(start)));
        }
        let end = std::mem::replace(&mut self.next, first);
        Ok(Owner { name, ty, generics: self.generics.clone(), end })
    }

    fn fields(&mut self, indent: u32) -> Result<Vec<(Name, Ty)>> {
        let mut fields = Vec::new();
        if self.eat("(") {
            let types = self.list(")", |parser| (parser.visibility(), parser.ty()).1)?;
            fields.extend(types.into_iter().enumerate().map(|(place, ty)| (place.to_string().into(), ty)));
        } else if self.is_any(&["{", ":"]) {
            self.group(indent, |parser| {
                parser.visibility();
                fields.push((parser.word()?, parser.expect(":").and_then(|()| parser.ty())?));
                parser.eat(",");
                Ok(())
            })?;
        }
        Ok(fields)
    }

    fn definition(&mut self) -> Result<()> {
        let (indent, is_enum) = (self.indent(), self.is("enum"));
        self.take();
        let (name, generics, mut variants) = (self.word()?, self.generic_parameters()?, Vec::<Variant>::new());
        if is_enum {
            self.group(indent, |parser| {
                let (indent, name) = (parser.indent(), parser.word()?);
                let fields = parser.fields(indent)?;
                let discriminant =
                    match parser.eat("=").then(|| (parser.eat("-"), parser.take())) {
                        Some((is_negative, Token::Int(value))) if let Ok(value) = i64::try_from(value) => {
                            if is_negative { -value } else { value }
                        }
                        Some(_) => return Err(uncovered("a discriminant that is no literal", parser.span())),
                        None => variants.last().map_or(0, |last| last.discriminant.wrapping_add(1)),
                    };
                variants.push(Variant { name, fields, discriminant });
                parser.eat(",");
                Ok(())
            })?;
        } else {
            variants.push(Variant { name: name.clone(), fields: self.fields(indent)?, discriminant: 0 });
        }
        self.definitions.insert(name.clone(), Rc::new(Definition { name, generics, variants, is_enum }));
        Ok(())
    }

    fn parameter(&mut self, is_annotated: bool) -> Result<((Parameter, bool), (Ty, Passing))> {
        let is_borrowed = self.eat_borrow();
        self.eat("&");
        let (is_mutable, span, own) = (self.eat("mut"), self.span(), self.word()?);
        if let (true, Some(ty)) = (*own == *"self" && !self.is(":"), self.owners.last().and_then(|owner| owner.ty)) {
            let passing = match (is_borrowed, is_mutable) {
                (true, _) => Passing::Borrowed,
                (_, true) => Passing::Receiver,
                _ => Passing::Value,
            };
            return Ok(((parameter(span, own), passing != Passing::Value), (ty, passing)));
        }
        self.expect(":")?;
        let passing = if self.eat_borrow() { Passing::Borrowed } else { Passing::Value };
        let annotation = if is_annotated { self.annotation(&own) } else { None };
        let is_mutable = is_mutable || passing == Passing::Borrowed;
        Ok(((Parameter { annotation, ..parameter(span, own) }, is_mutable), (self.ty()?, passing)))
    }

    /// Lux is told the types of the inputs, and those of a function that must be priced even if nothing calls it.
    fn header(&mut self, has_budget: bool) -> Result<Header> {
        self.take();
        let (span, own) = (self.span(), self.word()?);
        let path = self.qualified(&own);
        self.generic_parameters()?;
        self.expect("(")?;
        let is_annotated = has_budget || *path == *"main";
        let (parameters, types): (Vec<_>, _) =
            self.list(")", |parser| parser.parameter(is_annotated))?.into_iter().unzip();
        let result = if self.eat("->") { self.ty()? } else { self.types.unit() };
        if self.is_any(&["with", "where"]) {
            return Err(uncovered(if self.is("with") { "effects" } else { "`where` clauses" }, self.span()));
        }
        let name = match (self.is_library, self.is(";")) {
            (true, true) => format!("%_{}", path.replace("::", "_")).into(),
            (true, false) => format!("%{path}").into(),
            (false, _) => path.clone(),
        };
        let has_self = parameters.first().is_some_and(|(first, _)| *first.name == *"self");
        Ok(Header {
            path,
            span,
            signature: Rc::new(Signature { name, parameters: types, result, has_self }),
            parameters,
        })
    }

    /// One with `&mut` parameters gives a tuple of its value and of them.
    fn function(&mut self, indent: u32, budget: Option<Budget>) -> Result<()> {
        self.enter_owner();
        let Header { path, span, signature, parameters } = self.header(budget.is_some())?;
        if self.is_library && self.is(";") {
            return Ok(());
        }
        let context = Context { scopes: vec![HashMap::new()], result: Some(signature.result), ..Context::default() };
        let (outer, mut body, mut changed) = (std::mem::replace(&mut self.context, context), vec![], vec![]);
        for ((own, is_mutable), &(ty, passing)) in parameters.iter().zip(&signature.parameters) {
            let local = self.declare(&own.name, ty, *is_mutable, passing == Passing::Borrowed);
            body.push(variable(&local, name(own.span, &own.name)));
            changed.extend((passing != Passing::Value).then(|| name(own.span, &local)));
        }
        let code = self.block(indent)?;
        self.types.unify(signature.result, code.ty, code.span)?;
        if std::mem::replace(&mut self.context, outer).resized == Some(0) && !changed.is_empty() {
            self.resizing.insert(signature.name.clone());
        }
        let mut value = block(span, exits::of_function(vec![evaluate(code.into_expr())], span)?);
        if !changed.is_empty() {
            body.push(constant("%value", value));
            value = Expr { span, kind: Kind::Tuple([name(span, "%value")].into_iter().chain(changed).collect()) };
        } else if *path == *"main" && parameters.is_empty() && self.types.parts(signature.result, "i32").is_some() {
            value = prelude(span, "_exit", [value]);
        } else if *path == *"main" {
            value = prelude(span, "_outputs", [value]);
        }
        body.push(evaluate(value));
        let parameters = parameters.into_iter().map(|(parameter, _)| parameter).collect();
        let function = Function { budget, ..function(span, signature.name.clone(), parameters, body) };
        self.hoisted.push(Statement { span, action: Action::Function(function.into()) });
        Ok(())
    }
}
