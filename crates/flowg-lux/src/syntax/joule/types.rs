//! Joule's types, and their unification. What cannot be told here is checked when the function is written out.

use std::collections::HashMap;

use crate::fault::{Fault, Result};
use crate::files::Span;
use crate::syntax::tree::Name;

pub(super) const INTEGERS: [&str; 10] = ["i8", "i16", "i32", "i64", "isize", "u8", "u16", "u32", "u64", "usize"];
pub(super) const FLOATS: [&str; 2] = ["f32", "f64"];
/// The names of the types that are written with brackets. A function's last part is its result.
pub(super) const TUPLE: &str = "()";
pub(super) const FUNCTION: &str = "fn";
/// Arrays and slices too.
pub(super) const VECTOR: &str = "Vec";
pub(super) const ITERATOR: &str = "Iter";

/// The most parts in a type, counting each at every use.
const MAX_PARTS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Ty(usize);

/// What a type that is still open may become.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Any,
    Integer,
    Float,
}

#[derive(Clone)]
pub(super) enum Shape {
    Open(Class),
    Same(Ty),
    Named(Name, Vec<Ty>),
    /// A generic parameter. In its own function it agrees with anything.
    Parameter(Name),
    /// Of code that jumps away.
    Never,
}

#[derive(Default)]
pub(super) struct Types(Vec<Shape>);

pub(super) fn is_number(name: &str) -> bool {
    INTEGERS.contains(&name) || FLOATS.contains(&name)
}

/// Lux's name for a type of numbers.
pub(super) fn dtype(name: &str) -> &str {
    match name {
        "isize" => "i64",
        "usize" => "u64",
        _ => name,
    }
}

impl Types {
    pub(super) fn add(&mut self, shape: Shape) -> Ty {
        self.0.push(shape);
        Ty(self.0.len() - 1)
    }

    pub(super) fn open(&mut self) -> Ty {
        self.add(Shape::Open(Class::Any))
    }

    pub(super) fn named(&mut self, name: &str, parts: impl Into<Vec<Ty>>) -> Ty {
        self.add(Shape::Named(name.into(), parts.into()))
    }

    pub(super) fn unit(&mut self) -> Ty {
        self.named(TUPLE, [])
    }

    fn root(&self, mut ty: Ty) -> Ty {
        while let Shape::Same(other) = self.0[ty.0] {
            ty = other;
        }
        ty
    }

    pub(super) fn shape(&self, ty: Ty) -> Shape {
        self.0[self.root(ty).0].clone()
    }

    /// Its parts, if it has this name.
    pub(super) fn parts(&self, ty: Ty, name: &str) -> Option<Vec<Ty>> {
        match self.shape(ty) {
            Shape::Named(own, parts) if *own == *name => Some(parts),
            _ => None,
        }
    }

    pub(super) fn is_never(&self, ty: Ty) -> bool {
        matches!(self.shape(ty), Shape::Never)
    }

    pub(super) fn is_unit(&self, ty: Ty) -> bool {
        self.parts(ty, TUPLE).is_some_and(|parts| parts.is_empty())
    }

    /// Lux's name for the type of a literal.
    pub(super) fn element(&self, ty: Ty) -> String {
        match self.shape(ty) {
            Shape::Named(name, _) if is_number(&name) => dtype(&name).into(),
            Shape::Open(Class::Float) => "f64".into(),
            _ => "i32".into(),
        }
    }

    /// It and all that is in it, unless that is too much.
    fn all_in(&self, ty: Ty) -> Result<Vec<Ty>> {
        let (mut all, mut next) = (vec![self.root(ty)], 0);
        while let Some(&ty) = all.get(next) {
            if let Shape::Named(_, parts) = &self.0[ty.0] {
                all.extend(parts.iter().map(|&part| self.root(part)));
            }
            if all.len() > MAX_PARTS {
                return Err(Fault::new(format!("this type has more than {MAX_PARTS} parts")));
            }
            next += 1;
        }
        Ok(all)
    }

    /// The type with its generic parameters replaced: by what `given` has, or else by open types, which it gets.
    pub(super) fn instance(&mut self, ty: Ty, given: &mut HashMap<Name, Ty>) -> Ty {
        match self.shape(ty) {
            Shape::Parameter(name) => *given.entry(name).or_insert_with(|| self.open()),
            Shape::Named(name, parts) if !parts.is_empty() => {
                let parts = parts.into_iter().map(|part| crate::with_stack(|| self.instance(part, given))).collect();
                self.add(Shape::Named(name, parts))
            }
            _ => ty,
        }
    }

    /// Refuses a type that has grown past the limit.
    pub(super) fn bounded(&self, ty: Ty, span: Span) -> Result<Ty> {
        self.all_in(ty).map(|_| ty).map_err(|fault| fault.at(span))
    }

    /// Makes two types one, if they can be.
    pub(super) fn agree(&mut self, a: Ty, b: Ty) -> bool {
        let (a, b) = (self.root(a), self.root(b));
        let admits = |class, name: &str| match class {
            Class::Any => true,
            Class::Integer => INTEGERS.contains(&name),
            Class::Float => FLOATS.contains(&name),
        };
        match (self.shape(a), self.shape(b)) {
            _ if a == b => true,
            (Shape::Never, _) | (_, Shape::Never) => true,
            (Shape::Open(x), Shape::Open(y)) if x == y => self.bind(Ty(a.0.max(b.0)), Ty(a.0.min(b.0))),
            (Shape::Open(Class::Any), _) => self.bind(a, b),
            (_, Shape::Open(Class::Any)) => self.bind(b, a),
            (Shape::Parameter(_), _) | (_, Shape::Parameter(_)) => true,
            (Shape::Open(class), Shape::Named(name, _)) => admits(class, &name) && self.bind(a, b),
            (Shape::Named(name, _), Shape::Open(class)) => admits(class, &name) && self.bind(b, a),
            (Shape::Named(x, these), Shape::Named(y, those)) if x == y && these.len() == those.len() => {
                these.into_iter().zip(those).all(|(a, b)| crate::with_stack(|| self.agree(a, b)))
            }
            _ => false,
        }
    }

    fn bind(&mut self, open: Ty, to: Ty) -> bool {
        let is_finite = self.all_in(to).is_ok_and(|all| !all.contains(&open));
        if is_finite {
            self.0[open.0] = Shape::Same(to);
        }
        is_finite
    }

    /// The type that both have, or the error at the second's place.
    pub(super) fn unify(&mut self, wanted: Ty, found: Ty, span: Span) -> Result<Ty> {
        if self.agree(self.bounded(wanted, span)?, self.bounded(found, span)?) {
            return Ok(if self.is_never(wanted) { found } else { wanted });
        }
        let [wanted, found] = [wanted, found].map(|ty| self.spell(ty, 0));
        let fault = Fault::new(format!("expected {wanted}, found {found}")).at(span);
        let are_numbers = [&wanted, &found].iter().all(|name| is_number(name) || name.starts_with('{'));
        Err(if are_numbers { fault.help("Joule converts numbers only with `as`") } else { fault })
    }

    pub(super) fn spell(&self, ty: Ty, depth: usize) -> String {
        match self.shape(ty) {
            Shape::Open(Class::Integer) => "{integer}".into(),
            Shape::Open(Class::Float) => "{float}".into(),
            Shape::Parameter(name) => name.to_string(),
            Shape::Named(name, parts) if depth < 3 => {
                let inside = parts.iter().map(|&part| self.spell(part, depth + 1)).collect::<Vec<_>>().join(", ");
                match &*name {
                    TUPLE => format!("({inside})"),
                    VECTOR => format!("[{inside}]"),
                    FUNCTION => "a function".into(),
                    _ if parts.is_empty() => name.to_string(),
                    _ => format!("{name}<{inside}>"),
                }
            }
            _ => "_".into(),
        }
    }
}
