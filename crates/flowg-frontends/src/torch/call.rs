//! One call of an operator as its lowering sees it: arguments by name, and the types that PyTorch found for its results.
//!
//! The JSON leaves out an argument that has its default. A missing or ill-typed one is a fault that the tracer keeps.

use std::cell::Cell;

use flowg_ir::{DType, Dim};

use super::schema::{Graph, TensorMeta};
use super::walk::Scope;
use crate::error::{Fault, require};
use crate::formula::{axes_of, axis_of};
use flowg_ir::trace::{Expr, Result, Tracer};

#[derive(Clone)]
pub(super) enum Item<'g> {
    None,
    Tensor(Expr<'g>),
    /// A tensor of complex numbers, with their two parts along one more axis.
    Complex(Expr<'g>),
    /// One of Python's, at rank 0.
    Number(Expr<'g>),
    List(Vec<Item<'g>>),
    Text(&'g str),
    Graph(&'g Graph),
    Other,
}

impl<'g> Item<'g> {
    pub(super) fn value(&self) -> Option<Expr<'g>> {
        if let Self::Tensor(x) | Self::Number(x) = self { Some(*x) } else { None }
    }

    pub(super) fn is_complex(&self) -> bool {
        matches!(self, Self::Complex(_)) || matches!(self, Self::List(items) if items.iter().any(Self::is_complex))
    }
}

#[derive(Clone)]
pub(super) struct Given<'g> {
    pub name: &'g str,
    pub item: Item<'g>,
    pub meta: Option<&'g TensorMeta>,
    pub was_read: Cell<bool>,
}

#[derive(Clone)]
pub(super) struct Call<'a, 'g> {
    pub tracer: &'g Tracer,
    pub scope: &'a Scope<'g>,
    /// The operator's name, without its overload.
    pub name: &'g str,
    pub arguments: Vec<Given<'g>>,
    /// Each is `None` if the result is no tensor, or is not used.
    pub results: Vec<Option<&'g TensorMeta>>,
}

pub(super) fn wide(dtype: DType) -> DType {
    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
}

impl<'g> Call<'_, 'g> {
    fn fault(&self, name: &str, wanted: &str) {
        self.tracer.fail(Fault::Malformed(format!("argument {name:?} must be {wanted}")));
    }

    pub(super) fn item(&self, name: &str) -> Item<'g> {
        let given = self.arguments.iter().find(|given| given.name == name);
        given.inspect(|given| given.was_read.set(true)).map_or(Item::None, |given| given.item.clone())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        !matches!(self.item(name), Item::None)
    }

    /// The argument at a place, whatever its name.
    pub(super) fn at(&self, index: usize) -> Item<'g> {
        let given = self.arguments.get(index).inspect(|given| given.was_read.set(true));
        given.map_or(Item::None, |given| given.item.clone())
    }

    fn value(&self, name: &str, item: &Item<'g>) -> Expr<'g> {
        item.value().unwrap_or_else(|| {
            self.fault(name, if item.is_complex() { "real" } else { "a tensor or a number" });
            self.tracer.placeholder()
        })
    }

    pub(super) fn nth(&self, index: usize) -> Expr<'g> {
        self.value(self.arguments.get(index).map_or("self", |given| given.name), &self.at(index))
    }

    /// The first argument, as it is.
    pub(super) fn x(&self) -> Expr<'g> {
        self.nth(0)
    }

    /// The first argument as it lies, if it is complex too.
    pub(super) fn stored(&self) -> Expr<'g> {
        if let Item::Complex(z) = self.at(0) { z } else { self.x() }
    }

    /// Whether only one of the first argument and the first result is complex.
    pub(super) fn changes_kind(&self) -> bool {
        self.results.iter().flatten().next().is_some_and(|meta| meta.is_complex() != self.at(0).is_complex())
    }

    pub(super) fn tensor(&self, name: &str) -> Expr<'g> {
        self.value(name, &self.item(name))
    }

    pub(super) fn optional(&self, name: &str) -> Option<Expr<'g>> {
        self.has(name).then(|| self.tensor(name))
    }

    /// A list; one value is a list of one, and none is an empty one.
    pub(super) fn items(&self, name: &str) -> Vec<Item<'g>> {
        match self.item(name) {
            Item::None => vec![],
            Item::List(items) => items,
            item => vec![item],
        }
    }

    pub(super) fn tensors(&self, name: &str) -> Vec<Expr<'g>> {
        self.items(name).iter().map(|item| self.value(name, item)).collect()
    }

    /// The element type of the first result or of its parts, which settles PyTorch's promotions.
    pub(super) fn dtype(&self) -> DType {
        let dtype =
            self.results.first().copied().flatten().map_or_else(|| Ok(self.stored().dtype()), TensorMeta::dtype);
        dtype.map_err(|fault| self.tracer.fail(fault)).unwrap_or(DType::F32)
    }

    /// A value in the type that the first result is computed in, which for a half-precision float is f32.
    pub(super) fn promote(&self, x: Expr<'g>) -> Expr<'g> {
        x.cast(wide(self.dtype()))
    }

    /// The first argument, promoted.
    pub(super) fn input(&self) -> Expr<'g> {
        self.promote(self.x())
    }

    pub(super) fn operand(&self, name: &str) -> Expr<'g> {
        self.promote(self.tensor(name))
    }

    pub(super) fn maybe_operand(&self, name: &str) -> Option<Expr<'g>> {
        self.optional(name).map(|x| self.promote(x))
    }

    fn known<T: Default>(&self, name: &str, value: Result<T>) -> T {
        value.map_err(|fault| self.tracer.fail(fault.within(format_args!("argument {name:?}")))).unwrap_or_default()
    }

    /// An integer that the program must give.
    pub(super) fn count(&self, name: &str) -> i64 {
        self.known(name, self.tensor(name).int())
    }

    pub(super) fn int(&self, name: &str, default: i64) -> i64 {
        if self.has(name) { self.count(name) } else { default }
    }

    pub(super) fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name, default.into()) != 0
    }

    pub(super) fn float(&self, name: &str, default: f64) -> f64 {
        self.optional(name).map_or(default, |x| self.known(name, x.float()))
    }

    pub(super) fn size(&self, name: &str) -> Dim {
        self.known(name, self.tensor(name).size())
    }

    pub(super) fn maybe_size(&self, name: &str) -> Option<Dim> {
        self.has(name).then(|| self.size(name))
    }

    pub(super) fn ints(&self, name: &str) -> Vec<i64> {
        self.tensors(name).into_iter().map(|x| self.known(name, x.int())).collect()
    }

    pub(super) fn sizes(&self, name: &str) -> Vec<Dim> {
        self.tensors(name).into_iter().map(|x| self.known(name, x.size())).collect()
    }

    /// One number for each of `count` axes. One number stands for all, and none for `default`.
    pub(super) fn per_axis(&self, name: &str, count: usize, default: i64) -> Vec<i64> {
        match self.ints(name)[..] {
            [] => vec![default; count],
            [each] => vec![each; count],
            ref all => all.into(),
        }
    }

    pub(super) fn text(&self, name: &str, default: &'g str) -> &'g str {
        match self.item(name) {
            Item::Text(text) => text,
            Item::None => default,
            _ => {
                self.fault(name, "a string");
                default
            }
        }
    }

    /// An axis of `x`. A tensor of rank 0 counts as having one.
    pub(super) fn axis(&self, name: &str, default: i64, x: Expr<'g>) -> Result<usize> {
        axis_of(self.int(name, default), x.rank().max(1))
    }

    /// The ascending axes that a reduction folds: those listed, or else all.
    pub(super) fn axes(&self, name: &str, x: Expr<'g>) -> Result<Vec<usize>> {
        let listed = axes_of(&self.ints(name), x.rank().max(1))?;
        Ok((0..x.rank()).filter(|axis| listed.is_empty() || listed.contains(axis)).collect())
    }

    /// Refuses what only training does.
    pub(super) fn inference(&self, is_training: bool) -> Result<()> {
        require!(!is_training, "it was exported in training mode; call eval() on the model first");
        Ok(())
    }
}
