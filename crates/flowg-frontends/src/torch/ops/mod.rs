//! The lowering of each operator. A family of operators is one file with one table.
//!
//! A row serves all overloads of its names, and their forms in place. An argument that the lowering does not read is
//! refused, so an overload that it was not written for cannot pass unnoticed.

mod complex;
mod control;
mod create;
mod detection;
mod elementwise;
mod fourier;
mod image;
mod index;
mod join;
mod layers;
mod norm;
mod numbers;
mod recurrent;
mod reduce;
mod view;

use std::collections::HashMap;
use std::sync::LazyLock;

use super::call::{Call, Item};
use flowg_ir::dims;
use flowg_ir::trace::{Expr, Result};

const TABLES: &[&[Operator]] = &[
    control::OPERATORS,
    create::OPERATORS,
    detection::OPERATORS,
    elementwise::OPERATORS,
    fourier::ANY,
    fourier::REAL,
    image::OPERATORS,
    index::OPERATORS,
    join::OPERATORS,
    layers::OPERATORS,
    norm::OPERATORS,
    numbers::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    view::OPERATORS,
];

const COMPLEX_TABLES: &[&[Operator]] = &[complex::OPERATORS, fourier::ANY, fourier::COMPLEX];

type One = for<'a, 'g> fn(&Call<'a, 'g>) -> Result<Expr<'g>>;
type Many = for<'a, 'g> fn(&Call<'a, 'g>) -> Result<Vec<Expr<'g>>>;

#[derive(Clone, Copy)]
enum Lowering {
    One(One),
    Many(Many),
}

/// Whether results share the storage of the first argument.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sharing {
    Copies,
    Views,
    /// Only if strides allow it.
    Perhaps,
    /// Yes, but they read it through a function, so no write can be followed.
    Lazily,
    /// Each shares that of the tensor in its place in the first argument, in a way that no write is followed through.
    Opaquely,
}

/// One row of a table.
#[derive(Clone, Copy)]
pub(super) struct Operator {
    /// Between spaces.
    names: &'static str,
    lowering: Lowering,
    sharing: Sharing,
}

const fn one(names: &'static str, lower: One) -> Operator {
    Operator { names, lowering: Lowering::One(lower), sharing: Sharing::Copies }
}

const fn many(names: &'static str, lower: Many) -> Operator {
    Operator { names, lowering: Lowering::Many(lower), sharing: Sharing::Copies }
}

impl Operator {
    /// It only rearranges its first argument, whose storage it shares. Its name with `_copy` behind it does not.
    const fn views(self) -> Self {
        Self { sharing: Sharing::Views, ..self }
    }

    /// It does so where that argument is contiguous, and may copy elsewhere.
    const fn may_view(self) -> Self {
        Self { sharing: Sharing::Perhaps, ..self }
    }

    const fn lazy_view(self) -> Self {
        Self { sharing: Sharing::Lazily, ..self }
    }

    const fn opaque_view(self) -> Self {
        Self { sharing: Sharing::Opaquely, ..self }
    }

    pub(super) fn sharing(&self, c: &Call<'_, '_>) -> Sharing {
        match c.name {
            "einsum" if !layers::only_rearranges(c.text("equation", "")) => return Sharing::Copies,
            "view" if !c.has("size") => return Sharing::Opaquely,
            _ if self.sharing == Sharing::Opaquely => return self.sharing,
            _ => {}
        }
        if self.sharing == Sharing::Copies
            || c.name.ends_with("_copy")
            || c.flag("copy", false)
            || c.dtype() != c.stored().dtype()
            || self.sharing == Sharing::Perhaps && c.changes_kind()
        {
            return Sharing::Copies;
        }
        let is_contiguous = |meta: Option<&super::schema::TensorMeta>| meta.is_some_and(|meta| meta.is_contiguous());
        let both = is_contiguous(c.arguments.first().and_then(|given| given.meta))
            && c.results.iter().all(|meta| is_contiguous(*meta));
        if both && self.sharing != Sharing::Lazily { Sharing::Views } else { self.sharing }
    }

    pub(super) fn lower<'g>(&self, call: &Call<'_, 'g>) -> Result<Vec<Expr<'g>>> {
        match self.lowering {
            Lowering::One(lower) => Ok(vec![lower(call)?]),
            Lowering::Many(lower) => lower(call),
        }
    }
}

fn by_name(tables: &[&[Operator]]) -> HashMap<&'static str, Operator> {
    tables.concat().into_iter().flat_map(|row| row.names.split_whitespace().map(move |name| (name, row))).collect()
}

pub(super) fn find(name: &str) -> Option<Operator> {
    static BY_NAME: LazyLock<HashMap<&str, Operator>> = LazyLock::new(|| by_name(TABLES));
    let copying = || BY_NAME.get(name.strip_suffix("_copy")?).filter(|row| row.sharing != Sharing::Copies);
    BY_NAME.get(name).or_else(copying).copied()
}

/// The lowering of a call that takes or gives complex numbers.
pub(super) fn find_complex(name: &str) -> Option<Operator> {
    static BY_NAME: LazyLock<HashMap<&str, Operator>> = LazyLock::new(|| by_name(COMPLEX_TABLES));
    BY_NAME.get(name).copied().or_else(|| complex::from_real(name, find(name)?))
}
