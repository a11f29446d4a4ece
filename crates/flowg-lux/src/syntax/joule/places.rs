//! Joule's variables, and the parts of them that can be assigned to.

use super::Parser;
use super::types::Ty;
use crate::fault::{Fault, Result};
use crate::files::Span;
use crate::syntax::foreign::build::{assign, constant, field, name, prelude};
use crate::syntax::foreign::uncovered;
use crate::syntax::tree::{Block, Expr, Kind, Name, Statement};

/// An array of structs is a record of arrays, so the fields of a place come first and its indices last.
#[derive(Clone)]
pub(super) struct Place<Index> {
    pub(super) root: Name,
    pub(super) fields: Vec<Name>,
    pub(super) indices: Vec<Index>,
    pub(super) is_mutable: bool,
    /// The scope of its variable.
    pub(super) scope: usize,
}

/// A place whose indices have been computed, so that it can be named again.
pub(super) type Pinned = Place<Name>;

/// What a name means. A `&mut` variable is another name for its place.
#[derive(Clone)]
pub(super) struct Local {
    pub(super) place: Pinned,
    pub(super) ty: Ty,
    pub(super) is_reference: bool,
}

pub(super) enum Operand {
    Value(Expr),
    Place(Place<Expr>),
}

/// An expression with its type.
pub(super) struct Typed {
    pub(super) operand: Operand,
    pub(super) ty: Ty,
    pub(super) span: Span,
    /// Whether it is a `&mut` to its place.
    pub(super) is_reference: bool,
}

impl Typed {
    pub(super) fn new(value: Expr, ty: Ty) -> Self {
        Self { span: value.span, operand: Operand::Value(value), ty, is_reference: false }
    }

    pub(super) fn into_expr(self) -> Expr {
        match self.operand {
            Operand::Value(value) => value,
            Operand::Place(place) => place.into_expr(self.span),
        }
    }

    pub(super) fn is_mutable(&self) -> bool {
        matches!(&self.operand, Operand::Place(place) if place.is_mutable)
    }
}

impl<Index> Place<Index> {
    pub(super) fn of(root: Name) -> Self {
        Self { root, fields: vec![], indices: vec![], is_mutable: false, scope: 0 }
    }

    fn with_indices<T>(&self, indices: Vec<T>) -> Place<T> {
        let Self { root, fields, is_mutable, scope, .. } = self;
        Place { root: root.clone(), fields: fields.clone(), indices, is_mutable: *is_mutable, scope: *scope }
    }

    fn whole(&self, span: Span) -> Expr {
        self.fields.iter().fold(name(span, &self.root), |owner, own| field(owner, own))
    }
}

impl Place<Expr> {
    fn into_expr(self, span: Span) -> Expr {
        let whole = self.whole(span);
        self.indices.into_iter().fold(whole, |array, index| prelude(span, "_at", [array, index]))
    }
}

impl Pinned {
    fn named_again(&self, span: Span) -> Place<Expr> {
        self.with_indices(self.indices.iter().map(|index| name(span, index)).collect())
    }

    pub(super) fn field(&self, own: &Name) -> Self {
        let mut place = self.clone();
        place.fields.push(own.clone());
        place
    }

    pub(super) fn read(&self, span: Span) -> Expr {
        self.named_again(span).into_expr(span)
    }

    pub(super) fn write(&self, span: Span, mut value: Expr) -> Statement {
        if !self.indices.is_empty() {
            let indices = Expr { span, kind: Kind::Tuple(self.named_again(span).indices) };
            value = prelude(span, "_put", [self.whole(span), indices, value]);
        }
        assign(self.whole(span), value)
    }
}

impl Parser {
    pub(super) fn local(&self, own: &str, span: Span) -> Option<Typed> {
        let Local { place, ty, is_reference } = self.context.scopes.iter().rev().find_map(|scope| scope.get(own))?;
        Some(Typed { operand: Operand::Place(place.named_again(span)), ty: *ty, span, is_reference: *is_reference })
    }

    pub(super) fn name_place(&mut self, own: &Name, local: Local) {
        self.context.scopes.last_mut().expect("all code is in a scope").insert(own.clone(), local);
    }

    /// Gives Lux's name for a new variable. That hides no other, which a `&mut` variable may still name.
    pub(super) fn declare(&mut self, own: &Name, ty: Ty, is_mutable: bool, is_reference: bool) -> Name {
        let hides = self.local(own, Span::default()).is_some()
            || self.functions.contains_key(own)
            || self.constants.contains_key(own);
        let root = if hides { self.fresh(own) } else { own.clone() };
        let place = Place { is_mutable, scope: self.context.scopes.len() - 1, ..Place::of(root.clone()) };
        self.name_place(own, Local { place, ty, is_reference });
        root
    }

    /// Computes a value once, and gives its name.
    pub(super) fn remember(&mut self, value: Expr, steps: &mut Block) -> Name {
        let own = self.fresh("%");
        steps.push(constant(&own, value));
        own
    }

    /// A place that is to change, with the steps that compute its indices.
    pub(super) fn pin(&mut self, target: Typed, steps: &mut Block) -> Result<Pinned> {
        let Operand::Place(mut place) = target.operand else {
            return Err(uncovered("changing what is no variable, field or element", target.span));
        };
        if !place.is_mutable {
            let own = place.root.split('#').next().unwrap_or_default();
            return Err(Fault::new(format!("`{own}` cannot change")).at(target.span).help("declare it with `mut`"));
        } else if place.scope < self.context.first_scope {
            return Err(uncovered("a closure that changes what it captures", target.span));
        }
        let indices = std::mem::take(&mut place.indices).into_iter().map(|index| self.remember(index, steps));
        Ok(place.with_indices(indices.collect()))
    }

    pub(super) fn scoped<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.context.scopes.push(Default::default());
        let result = parse(self);
        self.context.scopes.pop();
        result
    }
}
