//! Sizes that a model computes by way of floats or truth values, such as `int(ceil(width / 32.0))`.
//!
//! Such a value is followed only when a lowering demands it as a size. A float is then a fraction whose numerator is an
//! expression. Whatever must hold for the rounded floats to give the same integer as the fractions is assumed.

use super::sizes::{MAX_SIZES, rearranged};
use super::{Expr, Tracer};
use crate::{BinaryOp, CompareOp, DType, Dim, Op, UnaryOp};

/// Up to this numerator, two roundings to f32 cannot carry a fraction to a whole number that it is not.
const MAX_NUMERATOR: i64 = 1 << 22;
/// The largest term of a fraction that stands for a float.
const MAX_TERM: f64 = (1 << 24) as f64;
/// The most values that are looked at for one size.
const MAX_VISITS: usize = 200;

/// The numerator and the denominator of the simplest fraction that f32 can hardly tell from `value`: 7 and 10 for 0.7.
pub(crate) fn simplest_fraction(value: f64) -> Option<[i64; 2]> {
    let (mut earlier, mut last, mut rest) = ([0.0, 1.0], [1.0, 0.0], value.abs());
    loop {
        let [above, below] = [0, 1].map(|term| rest.floor() * last[term] + earlier[term]);
        if !(above <= MAX_TERM && below <= MAX_TERM) {
            return None;
        } else if (above / below - value.abs()).abs() <= value.abs() * f64::from(f32::EPSILON / 2.0) {
            return Some([above.copysign(value) as i64, below as i64]);
        }
        (earlier, last, rest) = (last, [above, below], rest.fract().recip());
    }
}

/// How a float differs from its fraction.
#[derive(Clone, Copy, PartialEq)]
enum Error {
    /// Not at all, so the denominator is a power of two.
    None,
    /// It is a constant, and larger by this share.
    Stored(f64),
    /// It was larger by this share, and then rounded.
    Rounded(f64),
}

#[derive(Clone)]
struct Fraction {
    above: Dim,
    below: i64,
    error: Error,
}

impl Fraction {
    fn whole(above: Dim) -> Self {
        Self { above, below: 1, error: Error::None }
    }

    fn constant(value: f64) -> Option<Self> {
        let [above, below] = simplest_fraction(value)?;
        let excess = value.mul_add(below as f64, -above as f64);
        let error = if excess == 0.0 { Error::None } else { Error::Stored(excess / above as f64) };
        Some(Self { above: above.into(), below, error })
    }

    fn combined(op: BinaryOp, a: &Self, b: &Self) -> Option<Self> {
        let below = a.below.max(b.below);
        let [left, right] = [a, b].map(|x| &x.above * (below / x.below));
        let exact = |above| Some(Self { above, below, error: Error::None });
        let product = |error| Some(Self { above: &a.above * &b.above, below: a.below.checked_mul(b.below)?, error });
        let quotient = |share: f64| {
            let divisor = b.above.as_const().filter(|&divisor| divisor != 0)?;
            let below = a.below.checked_mul(divisor.checked_abs()?)?;
            let error = if share == 0.0 && below.count_ones() == 1 { Error::None } else { Error::Rounded(-share) };
            Some(Self { above: &a.above * (b.below * divisor.signum()), below, error })
        };
        match (op, a.error, b.error) {
            (BinaryOp::Add, Error::None, Error::None) => exact(left + right),
            (BinaryOp::Sub, Error::None, Error::None) => exact(left - right),
            (BinaryOp::Min, Error::None, Error::None) => exact(left.minimum(&right)),
            (BinaryOp::Max, Error::None, Error::None) => exact(left.maximum(&right)),
            (BinaryOp::Mul, Error::None, Error::None) => product(Error::None),
            (BinaryOp::Mul, Error::None, Error::Stored(share)) | (BinaryOp::Mul, Error::Stored(share), Error::None) => {
                product(Error::Rounded(share))
            }
            (BinaryOp::Div, Error::None, Error::None) => quotient(0.0),
            (BinaryOp::Div, Error::None, Error::Stored(share)) => quotient(share),
            _ => None,
        }
    }
}

struct Follower<'t> {
    tracer: &'t Tracer,
    visits: usize,
    /// What must not be negative for the result to hold.
    margins: Vec<Dim>,
}

impl<'t> Follower<'t> {
    fn elements(&mut self, x: Expr<'t>) -> Option<Vec<Fraction>> {
        self.visits += 1;
        if self.visits > MAX_VISITS || x.ty().static_elements()? > MAX_SIZES {
            return None;
        }
        match x.dtype() {
            DType::F32 | DType::F64 => self.floats(x),
            dtype if dtype.is_float() => None,
            _ => Some(self.integers(x)?.into_iter().map(Fraction::whole).collect()),
        }
    }

    fn floats(&mut self, x: Expr<'t>) -> Option<Vec<Fraction>> {
        if x.is_constant() {
            return x.floats().ok()?.into_iter().map(Fraction::constant).collect();
        }
        let (op, operands) = x.producer()?;
        let lists = operands.iter().map(|&operand| self.elements(operand)).collect::<Option<Vec<_>>>()?;
        let exact = || lists[0].iter().map(|x| (x.error == Error::None).then(|| x.clone()));
        let results = match op {
            Op::DimValue(dim, _) => vec![Fraction::whole(dim)],
            Op::Cast(_) => exact().collect::<Option<_>>()?,
            Op::Unary(UnaryOp::Neg) => {
                exact().map(|x| x.map(|x| Fraction { above: x.above * -1, ..x })).collect::<Option<_>>()?
            }
            Op::Unary(way @ (UnaryOp::Floor | UnaryOp::Ceil)) => {
                lists[0].iter().map(|y| self.rounded(y, way, x.dtype()).map(Fraction::whole)).collect::<Option<_>>()?
            }
            Op::Binary(op) => {
                lists[0].iter().zip(&lists[1]).map(|(a, b)| Fraction::combined(op, a, b)).collect::<Option<_>>()?
            }
            _ => rearranged(&op, &operands, &lists)?,
        };
        for Fraction { above, .. } in &results {
            if self.tracer.is_measured(above) {
                return None;
            }
            self.margins.extend([above * -1 + MAX_NUMERATOR, above + MAX_NUMERATOR]);
        }
        Some(results)
    }

    /// The floor or the ceiling of a float of type `dtype`.
    fn rounded(&mut self, x: &Fraction, way: UnaryOp, dtype: DType) -> Option<Dim> {
        let (below, is_floor) = (Dim::from(x.below), way == UnaryOp::Floor);
        let floor = x.above.floor_div(&below);
        match x.error {
            Error::None => {}
            Error::Stored(_) => return None,
            Error::Rounded(share) => {
                self.margins.push(x.above.clone());
                // Rounding takes a smaller error back to a whole number. With a larger one, that depends on the number.
                let absorbed = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() } / 4.0;
                if (if is_floor { -share } else { share }) > absorbed {
                    self.margins.push(&x.above - &floor * x.below - 1);
                }
            }
        }
        Some(if is_floor { floor } else { x.above.ceil_div(&below) })
    }

    /// Truth values are 0 and 1.
    fn integers(&mut self, x: Expr<'t>) -> Option<Vec<Dim>> {
        if x.is_constant() || x.holds_sizes() {
            return x.sizes().ok();
        } else if !matches!(x.dtype(), DType::I32 | DType::I64 | DType::Bool) {
            return None;
        }
        let (op, operands) = x.producer()?;
        let lists = operands.iter().map(|&operand| self.elements(operand)).collect::<Option<Vec<_>>>()?;
        if let Some(float) = operands.iter().map(|x| x.dtype()).find(|dtype| dtype.is_float()) {
            let truncated = |y: &Fraction| {
                self.margins.extend((y.below > 1).then(|| y.above.clone()));
                self.rounded(y, UnaryOp::Floor, float)
            };
            let truncates = matches!(op, Op::Cast(DType::I32 | DType::I64));
            return truncates.then(|| lists[0].iter().map(truncated).collect())?;
        }
        let lists: Vec<Vec<_>> = lists.into_iter().map(|list| list.into_iter().map(|x| x.above).collect()).collect();
        let logical = |index: usize| {
            let each = lists.iter().map(|list| list.get(index).cloned()).collect::<Option<Vec<_>>>()?;
            self.logical(&op, x.dtype(), &each)
        };
        let results: Option<Vec<_>> = (0..x.ty().static_elements()?).map(logical).collect();
        results.or_else(|| self.tracer.folded(&op, &operands, &lists, &x.ty()))
    }

    /// A comparison, or an operation on truth values, as arithmetic.
    fn logical(&self, op: &Op, dtype: DType, operands: &[Dim]) -> Option<Dim> {
        let (zero, one) = (Dim::from(0), Dim::from(1));
        let less = |a: &Dim, b: &Dim| match self.tracer.compare(CompareOp::Lt, a, b) {
            Some(holds) => i64::from(holds).into(),
            None => (b - a).maximum(&zero).minimum(&one),
        };
        Some(match (op, operands) {
            (Op::Compare(CompareOp::Lt), [a, b]) | (Op::Compare(CompareOp::Gt), [b, a]) => less(a, b),
            (Op::Compare(CompareOp::Ge), [a, b]) | (Op::Compare(CompareOp::Le), [b, a]) => &one - less(a, b),
            (Op::Compare(CompareOp::Ne), [a, b]) => less(a, b) + less(b, a),
            (Op::Compare(CompareOp::Eq), [a, b]) => &one - less(a, b) - less(b, a),
            (Op::Select, [holds, a, b]) => b + holds * (a - b),
            _ if dtype != DType::Bool => return None,
            (Op::Cast(_), [a]) => less(a, &zero) + less(&zero, a),
            (Op::Unary(UnaryOp::Not), [a]) => one - a,
            (Op::Binary(BinaryOp::And), [a, b]) => a * b,
            (Op::Binary(BinaryOp::Or), [a, b]) => a + b - a * b,
            (Op::Binary(BinaryOp::Xor), [a, b]) => a + b - a * b * 2,
            _ => return None,
        })
    }
}

impl Expr<'_> {
    /// The elements of a tensor of integers, if only sizes and constants lead to them.
    pub(super) fn derived_sizes(self) -> Option<Vec<Dim>> {
        let mut follower = Follower { tracer: self.tracer, visits: 0, margins: vec![] };
        let elements = self.dtype().is_integer().then(|| follower.elements(self))??;
        let holds = follower.margins.iter().all(|margin| self.tracer.prefers(margin));
        holds.then(|| elements.into_iter().map(|x| x.above).collect())
    }
}
