//! Index arithmetic that simplifies itself.
//!
//! An index is a sum of multiples of bounded values, and never wraps. Knowing the multiples and bounds cancels the
//! divisions that reshapes bring, and tells a [`View`](super::View) which accesses are aligned neighbours.

use std::collections::BTreeMap;
use std::ops;

use foldhash::HashMap;

use super::{Builder, Id, Ty, Val};

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Form {
    /// The factor of each value; never zero.
    terms: BTreeMap<Id, u32>,
    constant: u32,
}

/// What a builder knows of its indices.
#[derive(Default)]
pub(super) struct Forms {
    forms: Vec<Form>,
    numbers: HashMap<Form, usize>,
    /// The largest value of those that have one.
    bounds: HashMap<Id, u32>,
    /// For a remainder: the matching quotient, the divisor and what was divided.
    divisions: HashMap<Id, (Id, u32, Form)>,
}

/// A non-negative integer that says where something is.
#[derive(Clone, Copy)]
pub(crate) struct Index<'k> {
    k: &'k Builder,
    number: usize,
}

pub(crate) trait IntoIndex<'k> {
    fn into_index(self, k: &'k Builder) -> Index<'k>;
}

impl<'k> IntoIndex<'k> for Index<'k> {
    fn into_index(self, _: &'k Builder) -> Self {
        self
    }
}

impl<'k> IntoIndex<'k> for u32 {
    fn into_index(self, k: &'k Builder) -> Index<'k> {
        k.index(self)
    }
}

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Form {
    fn add(&mut self, other: &Self, factor: u32) {
        // Code that a guard skips may hold indices past the end of anything, so overflow is no error here.
        for (&id, &multiple) in other.terms.iter().filter(|_| factor != 0) {
            let sum = self.terms.entry(id).or_default();
            *sum = sum.saturating_add(multiple.saturating_mul(factor));
        }
        self.constant = self.constant.saturating_add(other.constant.saturating_mul(factor));
    }

    /// `(whole, rest)` with `self = whole × unit + rest`.
    fn split(&self, unit: u32) -> (Self, Self) {
        let (whole, rest): (BTreeMap<_, _>, _) = self.terms.iter().partition(|(_, factor)| factor.is_multiple_of(unit));
        let whole = whole.into_iter().map(|(id, factor): (Id, u32)| (id, factor / unit)).collect();
        (Self { terms: whole, constant: self.constant / unit }, Self { terms: rest, constant: self.constant % unit })
    }
}

impl Builder {
    pub(crate) fn index(&self, constant: u32) -> Index<'_> {
        self.intern(Form { constant, ..Form::default() })
    }

    fn intern(&self, mut form: Form) -> Index<'_> {
        let known = &mut *self.forms.borrow_mut();
        while let Some((remainder, factor, (quotient, _, dividend))) = form.terms.iter().find_map(|(id, &factor)| {
            let division = known.divisions.get(id)?;
            (*form.terms.get(&division.0)? == factor.checked_mul(division.1)?).then_some((*id, factor, division))
        }) {
            form.terms.remove(&remainder);
            form.terms.remove(quotient);
            form.add(dividend, factor);
        }
        let number = *known.numbers.entry(form).or_insert_with_key(|form| {
            known.forms.push(form.clone());
            known.forms.len() - 1
        });
        Index { k: self, number }
    }
}

impl<'k> Val<'k> {
    /// This unsigned word as an index.
    pub(crate) fn index(self) -> Index<'k> {
        debug_assert_eq!(self.ty(), Ty::U32);
        match self.as_constant() {
            Some(constant) => self.k.index(constant),
            None => self.k.intern(Form { terms: [(self.id, 1)].into(), constant: 0 }),
        }
    }

    /// This unsigned word as an index, which the caller knows to be less than `end` wherever it is in scope.
    pub(crate) fn below(self, end: u32) -> Index<'k> {
        if end <= 1 {
            return self.k.index(0);
        }
        self.k.forms.borrow_mut().bounds.insert(self.id, end - 1);
        self.index()
    }
}

impl<'k> Index<'k> {
    fn form(self) -> Form {
        self.k.forms.borrow().forms[self.number].clone()
    }

    /// Equal for indices that are known to be equal.
    pub(crate) fn key(self) -> usize {
        self.number
    }

    pub(crate) fn as_constant(self) -> Option<u32> {
        let form = self.form();
        form.terms.is_empty().then_some(form.constant)
    }

    /// A value that the index never exceeds.
    pub(crate) fn bound(self) -> u32 {
        let (form, known) = (self.form(), self.k.forms.borrow());
        let most = |(id, factor): (&Id, &u32)| known.bounds.get(id).unwrap_or(&u32::MAX).saturating_mul(*factor);
        form.terms.iter().map(most).fold(form.constant, u32::saturating_add)
    }

    /// The largest power of two, up to `limit`, modulo which the index is a constant.
    pub(crate) fn alignment(self, limit: u32) -> u32 {
        self.form().terms.values().fold(limit, |common, &factor| gcd(common, factor))
    }

    pub(crate) fn val(self) -> Val<'k> {
        let form = self.form();
        if form.terms.is_empty() {
            return self.k.u32(form.constant);
        }
        form.terms.iter().fold(self.k.u32(0), |sum, (&id, &factor)| sum + Val::new(self.k, id) * factor) + form.constant
    }

    pub(crate) fn lt(self, other: impl IntoIndex<'k>) -> Val<'k> {
        let other = other.into_index(self.k);
        if self.bound() < other.form().constant {
            self.k.constant(Ty::BOOL, 1)
        } else if self.form().constant >= other.bound() {
            self.k.constant(Ty::BOOL, 0)
        } else {
            self.val().lt(other.val())
        }
    }

    /// The index if it is less than `end`, which is positive, and otherwise the last one that is.
    pub(crate) fn clamp(self, end: impl IntoIndex<'k>) -> Self {
        let end = end.into_index(self.k);
        match (self.lt(end).as_constant(), end.as_constant()) {
            (Some(1), _) => self,
            (_, Some(end)) => self.val().min(end.saturating_sub(1)).below(end),
            _ => self.val().min(end.val() - 1).index(),
        }
    }

    pub(crate) fn div_ceil(self, divisor: u32) -> Self {
        (self + (divisor - 1)) / divisor
    }

    pub(crate) fn div_rem(self, divisor: impl IntoIndex<'k>) -> (Self, Self) {
        let (k, divisor) = (self.k, divisor.into_index(self.k));
        let Some(divisor) = divisor.as_constant() else {
            return ((self.val() / divisor.val()).index(), (self.val() % divisor.val()).index());
        };
        // An empty tensor has no element to find.
        let divisor = divisor.max(1);
        let (whole, rest) = self.form().split(divisor);
        let (whole, low) = (k.intern(whole), k.intern(rest.clone()));
        if low.bound() < divisor {
            return (whole, low);
        }
        // Parts below a common factor of the divisor and the other parts pass straight into the remainder.
        let mut units: Vec<u32> = rest.terms.values().map(|&factor| gcd(factor, divisor)).collect();
        units.sort_unstable();
        for unit in units.into_iter().rev().filter(|&unit| unit > 1) {
            let (coarse, fine) = rest.split(unit);
            let fine = k.intern(fine);
            if fine.bound() < unit {
                let (quotient, remainder) = k.intern(coarse).div_rem(divisor / unit);
                return (whole + quotient, remainder * unit + fine);
            }
        }
        let (quotient, remainder) = (low.val() / divisor, low.val() % divisor);
        k.forms.borrow_mut().divisions.insert(remainder.id, (quotient.id, divisor, rest));
        let quotient =
            if low.bound() == u32::MAX { quotient.index() } else { quotient.below(low.bound() / divisor + 1) };
        (whole + quotient, remainder.below(divisor))
    }
}

impl<'k, T: IntoIndex<'k>> ops::Add<T> for Index<'k> {
    type Output = Self;
    fn add(self, other: T) -> Self {
        let mut sum = self.form();
        sum.add(&other.into_index(self.k).form(), 1);
        self.k.intern(sum)
    }
}

impl<'k, T: IntoIndex<'k>> ops::Mul<T> for Index<'k> {
    type Output = Self;
    fn mul(self, other: T) -> Self {
        let other = other.into_index(self.k);
        let (index, factor) = match (self.as_constant(), other.as_constant()) {
            (_, Some(factor)) => (self, factor),
            (Some(factor), _) => (other, factor),
            _ => return (self.val() * other.val()).index(),
        };
        let mut product = Form::default();
        product.add(&index.form(), factor);
        self.k.intern(product)
    }
}

impl<'k, T: IntoIndex<'k>> ops::Div<T> for Index<'k> {
    type Output = Self;
    fn div(self, divisor: T) -> Self {
        self.div_rem(divisor).0
    }
}

impl<'k, T: IntoIndex<'k>> ops::Rem<T> for Index<'k> {
    type Output = Self;
    fn rem(self, divisor: T) -> Self {
        self.div_rem(divisor).1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_index_joins_again() {
        let k = Builder::new(vec![], 1);
        let flat = k.group(0) * 16 + k.threads(8) * 2 + 1;
        let (head, within) = flat.div_rem(48);
        assert_eq!((head * 48 + within).key(), flat.key());
        assert_eq!((within % 2).as_constant(), Some(1));
    }

    #[test]
    fn bounds_decide_comparisons() {
        let k = Builder::new(vec![], 1);
        let task = k.threads(64) + 64;
        assert_eq!(task.lt(128).as_constant(), Some(1));
        assert_eq!(task.lt(127).as_constant(), None);
        assert_eq!(task.lt(64).as_constant(), Some(0));
    }
}
