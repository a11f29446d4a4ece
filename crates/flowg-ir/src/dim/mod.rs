//! Symbolic dimensions.

mod fold;
mod symbol;
mod text;

use std::collections::{BTreeMap, BTreeSet};
use std::iter::{Product, Sum};
use std::ops::{Add, Mul, Sub};
use std::sync::Arc;

pub use fold::DimOp;
pub use symbol::{Bindings, Symbol};

use crate::{Error, ErrorKind, Result};

/// The most terms and atoms in one expression, counted as it would be printed.
const MAX_SIZE: usize = 1 << 14;
/// The deepest nesting of division, minimum and maximum.
const MAX_DEPTH: usize = 128;

/// An integer expression over named symbols, kept in a canonical form: a polynomial whose atoms are
/// symbols, floor divisions, minima and maxima.
///
/// Arithmetic never panics. A coefficient past `i64`, or an expression of more than 16,384 parts or
/// 128 levels, gives an overflowed dimension, which [`Dim::eval`] and the verifier refuse.
///
/// ```
/// use flowg_ir::{Bindings, Dim};
///
/// let t = Dim::symbol("T");
/// assert_eq!((&t * 64 + 128).floor_div(&Dim::from(64)), &t + 2);
/// let groups: Dim = "(T + 31) / 32".parse()?;
/// assert_eq!(groups.eval(&Bindings::from_iter([("T", 33)]))?, 2);
/// # Ok::<(), flowg_ir::Error>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Dim {
    constant: i64,
    /// Sorted by their atoms, with no coefficient of zero.
    terms: Vec<Term>,
    size: usize,
    depth: usize,
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Term {
    /// Sorted, and never empty.
    atoms: Vec<Atom>,
    coefficient: i64,
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Atom {
    Symbol(Arc<str>),
    Call(Function, Arc<[Dim; 2]>),
    Overflow,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Function {
    FloorDiv,
    Min,
    Max,
}

impl Function {
    fn apply(self, a: &Dim, b: &Dim) -> Dim {
        match self {
            Self::FloorDiv => a.floor_div(b),
            Self::Min => a.minimum(b),
            Self::Max => a.maximum(b),
        }
    }
}

fn floor_div(a: i64, b: i64) -> Option<i64> {
    let quotient = a.checked_div(b)?;
    Some(quotient - i64::from(a % b != 0 && (a < 0) != (b < 0)))
}

impl Dim {
    /// The symbol of that name.
    pub fn symbol(name: &str) -> Self {
        Self::atom(Atom::Symbol(name.into()))
    }

    fn overflow() -> Self {
        Self { constant: 0, terms: vec![Term { atoms: vec![Atom::Overflow], coefficient: 1 }], size: 2, depth: 0 }
    }

    fn atom(atom: Atom) -> Self {
        Self::collect([(vec![atom], 1)])
    }

    fn call(function: Function, a: Dim, b: Dim) -> Self {
        if a.is_overflow() || b.is_overflow() {
            return Self::overflow();
        }
        Self::atom(Atom::Call(function, Arc::new([a, b])))
    }

    /// Every term, the constant last and with no atoms.
    fn monomials(&self) -> impl Iterator<Item = (&[Atom], i128)> {
        let terms = self.terms.iter().map(|term| (&term.atoms[..], i128::from(term.coefficient)));
        terms.chain((self.constant != 0).then_some((&[][..], self.constant.into())))
    }

    /// Sums monomials into the canonical form.
    fn collect(monomials: impl IntoIterator<Item = (Vec<Atom>, i128)>) -> Self {
        let mut sums = BTreeMap::<Vec<Atom>, i128>::new();
        for (mut atoms, coefficient) in monomials {
            if atoms.contains(&Atom::Overflow) {
                return Self::overflow();
            }
            atoms.sort();
            let sum = sums.entry(atoms).or_default();
            let Some(next) = sum.checked_add(coefficient) else { return Self::overflow() };
            *sum = next;
        }
        let mut dim = Self::default();
        for (atoms, coefficient) in sums {
            let Ok(coefficient) = i64::try_from(coefficient) else { return Self::overflow() };
            if atoms.is_empty() {
                dim.constant = coefficient;
            } else if coefficient != 0 {
                dim.size += 1 + atoms.len();
                for atom in &atoms {
                    if let Atom::Call(_, arguments) = atom {
                        dim.size += arguments[0].size + arguments[1].size;
                        dim.depth = dim.depth.max(1 + arguments[0].depth.max(arguments[1].depth));
                    }
                }
                dim.terms.push(Term { atoms, coefficient });
            }
        }
        if dim.size > MAX_SIZE || dim.depth > MAX_DEPTH { Self::overflow() } else { dim }
    }

    pub(crate) fn is_overflow(&self) -> bool {
        self.terms.first().is_some_and(|term| term.atoms[0] == Atom::Overflow)
    }

    /// The value, if no symbol is involved.
    pub fn as_const(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.constant)
    }

    /// The name, if this is one bare symbol.
    pub fn as_symbol(&self) -> Option<&str> {
        match (&self.terms[..], self.constant) {
            ([Term { atoms, coefficient: 1 }], 0) => match &atoms[..] {
                [Atom::Symbol(name)] => Some(name),
                _ => None,
            },
            _ => None,
        }
    }

    /// The names of the symbols involved.
    pub fn symbols(&self) -> BTreeSet<&str> {
        let mut names = BTreeSet::new();
        for atom in self.terms.iter().flat_map(|term| &term.atoms) {
            match atom {
                Atom::Symbol(name) => names.extend([&**name]),
                Atom::Call(_, arguments) => names.extend(arguments.iter().flat_map(Dim::symbols)),
                Atom::Overflow => {}
            }
        }
        names
    }

    /// A number that the value is never below while no symbol is negative, if one is evident.
    #[doc(hidden)]
    pub fn lower_bound(&self) -> Option<i64> {
        // x - min(a, b) is at least x - a, and at least x - b.
        let lessened = self.terms.iter().find_map(|term| match &term.atoms[..] {
            [atom @ Atom::Call(Function::Min, both)] if term.coefficient < 0 && self.size <= 32 => {
                let bound = |one: &Dim| (self + (one - Self::atom(atom.clone())) * term.coefficient).lower_bound();
                bound(&both[0]).max(bound(&both[1]))
            }
            _ => None,
        });
        lessened.or_else(|| self.least_of_terms())
    }

    fn least_of_terms(&self) -> Option<i64> {
        let of_atom = |atom: &Atom| match atom {
            Atom::Symbol(_) => Some(0),
            Atom::Call(function, arguments) => match (function, arguments[0].lower_bound(), arguments[1].lower_bound())
            {
                (Function::Max, a, b) => a.max(b),
                (Function::Min, a, b) => a.min(b),
                (Function::FloorDiv, Some(a), Some(b)) if b > 0 && arguments[1].terms.is_empty() => floor_div(a, b),
                (Function::FloorDiv, Some(0..), Some(0..)) => Some(0),
                _ => None,
            },
            Atom::Overflow => None,
        };
        self.terms.iter().try_fold(self.constant, |sum, term| {
            let factor = |atom| of_atom(atom).filter(|&low| low >= 0 || term.atoms.len() == 1);
            let scale = Some(term.coefficient).filter(|&coefficient| coefficient > 0)?;
            sum.checked_add(term.atoms.iter().try_fold(scale, |product, atom| product.checked_mul(factor(atom)?))?)
        })
    }

    /// The quotient, rounded down.
    pub fn floor_div(&self, divisor: &Dim) -> Dim {
        if self.is_overflow() || divisor.is_overflow() {
            return Self::overflow();
        }
        match (self.as_const(), divisor.as_const()) {
            (_, Some(0)) => Self::call(Function::FloorDiv, self.clone(), divisor.clone()),
            (Some(a), Some(b)) => floor_div(a, b).map_or_else(Self::overflow, Self::from),
            (None, Some(b)) => {
                let b = i128::from(b);
                let (whole, rest): (Vec<_>, Vec<_>) =
                    self.monomials().map(|(atoms, c)| (atoms.to_vec(), c)).partition(|(_, c)| c % b == 0);
                let whole = Self::collect(whole.into_iter().map(|(atoms, c)| (atoms, c / b)));
                let rest = Self::collect(rest);
                match rest.as_const() {
                    Some(_) => whole + rest.floor_div(divisor),
                    None => whole + Self::call(Function::FloorDiv, rest, divisor.clone()),
                }
            }
            (_, None) => self
                .exact_quotient(divisor)
                .unwrap_or_else(|| Self::call(Function::FloorDiv, self.clone(), divisor.clone())),
        }
    }

    /// Guesses the quotient from the terms that one of the divisor's terms divides, and checks the guess.
    fn exact_quotient(&self, divisor: &Dim) -> Option<Dim> {
        let lead = divisor.terms.iter().max_by_key(|term| term.atoms.len())?;
        let scale = i128::from(lead.coefficient);
        let quotient = Self::collect(self.monomials().filter_map(|(atoms, coefficient)| {
            let mut rest = atoms.to_vec();
            for atom in &lead.atoms {
                rest.remove(rest.iter().position(|other| other == atom)?);
            }
            (coefficient % scale == 0).then_some((rest, coefficient / scale))
        }));
        (&quotient * divisor == *self).then_some(quotient)
    }

    /// The quotient by a positive divisor, rounded up.
    pub fn ceil_div(&self, divisor: &Dim) -> Dim {
        self.exact_quotient(divisor).unwrap_or_else(|| (self + &(divisor - 1)).floor_div(divisor))
    }

    /// The smaller of the two.
    pub fn minimum(&self, other: &Dim) -> Dim {
        self.extremum(Function::Min, other)
    }

    /// The larger of the two.
    pub fn maximum(&self, other: &Dim) -> Dim {
        self.extremum(Function::Max, other)
    }

    fn extremum(&self, function: Function, other: &Dim) -> Dim {
        let (low, high) = if self <= other { (self, other) } else { (other, self) };
        if low.terms == high.terms {
            // They differ in the constant alone, which is what orders them.
            return if function == Function::Min { low } else { high }.clone();
        }
        Self::call(function, low.clone(), high.clone())
    }

    /// Replaces each symbol for which `lookup` gives an expression, all at once.
    pub fn substitute(&self, lookup: impl Fn(&str) -> Option<Dim>) -> Dim {
        self.substitute_with(&lookup)
    }

    fn substitute_with(&self, lookup: &dyn Fn(&str) -> Option<Dim>) -> Dim {
        let replace = |atom: &Atom| match atom {
            Atom::Symbol(name) => lookup(name).unwrap_or_else(|| Self::atom(atom.clone())),
            Atom::Call(function, arguments) => {
                function.apply(&arguments[0].substitute_with(lookup), &arguments[1].substitute_with(lookup))
            }
            Atom::Overflow => Self::overflow(),
        };
        let terms = self.terms.iter().map(|term| term.atoms.iter().map(replace).product::<Dim>() * term.coefficient);
        terms.chain([Self::from(self.constant)]).sum()
    }

    /// The value. An unbound symbol, a division by zero and an overflow are errors.
    pub fn eval(&self, bindings: &Bindings) -> Result<i64> {
        self.value(bindings).map_err(|cause| Error::new(ErrorKind::Dimension, format!("dimension {self}"), cause))
    }

    fn value(&self, bindings: &Bindings) -> Result<i64, String> {
        const OVERFLOW: &str = "the value overflows 64 bits";
        let mut sum = self.constant;
        for term in &self.terms {
            let mut product = term.coefficient;
            for atom in &term.atoms {
                let factor = match atom {
                    Atom::Symbol(name) => bindings.get(name).ok_or_else(|| format!("symbol {name} has no value"))?,
                    Atom::Call(function, arguments) => {
                        let (a, b) = (arguments[0].value(bindings)?, arguments[1].value(bindings)?);
                        match function {
                            Function::FloorDiv if b == 0 => return Err("division by zero".into()),
                            Function::FloorDiv => floor_div(a, b).ok_or(OVERFLOW)?,
                            Function::Min => a.min(b),
                            Function::Max => a.max(b),
                        }
                    }
                    Atom::Overflow => return Err("the expression overflows 64 bits or is too large".into()),
                };
                product = product.checked_mul(factor).ok_or(OVERFLOW)?;
            }
            sum = sum.checked_add(product).ok_or(OVERFLOW)?;
        }
        Ok(sum)
    }

    fn plus(&self, other: &Dim, sign: i128) -> Dim {
        let other = other.monomials().map(|(atoms, c)| (atoms, c * sign));
        Self::collect(self.monomials().chain(other).map(|(atoms, c)| (atoms.to_vec(), c)))
    }

    fn times(&self, other: &Dim) -> Dim {
        let expanded = self.size * other.monomials().count() + other.size * self.monomials().count();
        if self.is_overflow() || other.is_overflow() || expanded > 4 * MAX_SIZE {
            return Self::overflow();
        }
        Self::collect(self.monomials().flat_map(|(a, x)| other.monomials().map(move |(b, y)| ([a, b].concat(), x * y))))
    }
}

macro_rules! from_integer {
    ($($source:ty),+) => {$(
        impl From<$source> for Dim {
            fn from(value: $source) -> Self {
                i64::try_from(value as i128).map_or_else(|_| Self::overflow(), |constant| Self { constant, ..Self::default() })
            }
        }
    )+};
}
from_integer!(i64, usize, u64, u32, i32);

impl From<&Dim> for Dim {
    fn from(dim: &Dim) -> Self {
        dim.clone()
    }
}

macro_rules! operator {
    ($trait:ident, $method:ident, $apply:expr) => {
        operator!($trait, $method, $apply, Dim);
        operator!($trait, $method, $apply, &Dim);
    };
    ($trait:ident, $method:ident, $apply:expr, $left:ty) => {
        impl $trait<&Dim> for $left {
            type Output = Dim;
            fn $method(self, other: &Dim) -> Dim {
                $apply(&self, other)
            }
        }
        impl $trait<Dim> for $left {
            type Output = Dim;
            fn $method(self, other: Dim) -> Dim {
                $apply(&self, &other)
            }
        }
        impl $trait<i64> for $left {
            type Output = Dim;
            fn $method(self, other: i64) -> Dim {
                $apply(&self, &Dim::from(other))
            }
        }
    };
}
operator!(Add, add, |a: &Dim, b: &Dim| a.plus(b, 1));
operator!(Sub, sub, |a: &Dim, b: &Dim| a.plus(b, -1));
operator!(Mul, mul, Dim::times);

impl<D: std::borrow::Borrow<Dim>> Product<D> for Dim {
    fn product<I: Iterator<Item = D>>(factors: I) -> Dim {
        factors.fold(Dim::from(1), |product, factor| product.times(factor.borrow()))
    }
}

impl<D: std::borrow::Borrow<Dim>> Sum<D> for Dim {
    fn sum<I: Iterator<Item = D>>(terms: I) -> Dim {
        let owned = |dim: &Dim| dim.monomials().map(|(atoms, c)| (atoms.to_vec(), c)).collect::<Vec<_>>();
        Dim::collect(terms.flat_map(|term| owned(term.borrow())))
    }
}
