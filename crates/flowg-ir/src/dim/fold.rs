//! Evaluating a dimension in other arithmetic, such as a back end's.

use super::{Atom, Dim, Function};

/// An operation in a [`Dim`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DimOp {
    /// Sum.
    Add,
    /// Product.
    Mul,
    /// Quotient, rounded down.
    FloorDiv,
    /// The smaller.
    Min,
    /// The larger.
    Max,
}

impl Dim {
    /// Computes the expression from its numbers and symbols up. An overflowed dimension counts as `i64::MAX`.
    ///
    /// ```
    /// let dim: flowg_ir::Dim = "max(2*T, 5)".parse()?;
    /// let text = dim.fold(&i64::to_string, &str::to_string, &|op, a, b| format!("{op:?}({a}, {b})"));
    /// assert_eq!(text, "Max(Mul(T, 2), 5)");
    /// # Ok::<(), flowg_ir::Error>(())
    /// ```
    #[doc(hidden)]
    pub fn fold<T>(
        &self,
        number: &impl Fn(&i64) -> T,
        symbol: &impl Fn(&str) -> T,
        apply: &impl Fn(DimOp, T, T) -> T,
    ) -> T {
        let atom = |atom: &Atom| match atom {
            Atom::Symbol(name) => symbol(name),
            Atom::Call(function, arguments) => {
                let op = match function {
                    Function::FloorDiv => DimOp::FloorDiv,
                    Function::Min => DimOp::Min,
                    Function::Max => DimOp::Max,
                };
                apply(op, arguments[0].fold(number, symbol, apply), arguments[1].fold(number, symbol, apply))
            }
            Atom::Overflow => number(&i64::MAX),
        };
        let terms = self.terms.iter().filter_map(|term| {
            let coefficient = (term.coefficient != 1).then(|| number(&term.coefficient));
            term.atoms.iter().map(atom).chain(coefficient).reduce(|a, b| apply(DimOp::Mul, a, b))
        });
        let constant = (self.constant != 0).then(|| number(&self.constant));
        terms.chain(constant).reduce(|a, b| apply(DimOp::Add, a, b)).unwrap_or_else(|| number(&0))
    }

    /// The least and the greatest value that it can have while each symbol for which `most` gives a bound runs from 0
    /// to that bound. Both are expressions over the other symbols, and may be wider than the true range.
    #[doc(hidden)]
    pub fn range(&self, most: &impl Fn(&str) -> Option<Dim>) -> [Dim; 2] {
        if self.symbols().into_iter().all(|name| most(name).is_none()) {
            return [self.clone(), self.clone()];
        }
        let symbol = |name: &str| most(name).map_or_else(|| [name; 2].map(Dim::symbol), |most| [0.into(), most]);
        self.fold(&|&number| [number.into(), number.into()], &symbol, &range_of)
    }
}

fn range_of(op: DimOp, [a, b]: [Dim; 2], [c, d]: [Dim; 2]) -> [Dim; 2] {
    let natural = |dim: &Dim| dim.lower_bound() >= Some(0);
    match op {
        DimOp::Add => [a + c, b + d],
        DimOp::Min => [a.minimum(&c), b.minimum(&d)],
        DimOp::Max => [a.maximum(&c), b.maximum(&d)],
        DimOp::Mul if natural(&c) && (c == d || natural(&a)) => [a * c, b * d],
        DimOp::Mul if c == d && c.as_const().is_some() => [b * c, a * d],
        DimOp::Mul => {
            let corners = [&a * &c, a * &d, &b * c, b * d];
            [Dim::minimum, Dim::maximum].map(|pick| corners[1..].iter().fold(corners[0].clone(), |x, y| pick(&x, y)))
        }
        DimOp::FloorDiv if c == d && natural(&c) => [a.floor_div(&c), b.floor_div(&c)],
        DimOp::FloorDiv if natural(&a) && natural(&c) => [0.into(), b.floor_div(&c.maximum(&1.into()))],
        DimOp::FloorDiv => {
            let largest = b.maximum(&(a * -1));
            [&largest * -1, largest]
        }
    }
}
