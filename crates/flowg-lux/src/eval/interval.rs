//! What the compiler can tell of the values in an array of integers.
//!
//! A sure interval spares a check. Any interval decides whether the integers go into an f32 or need an f64: for that,
//! counts and sizes that only a run knows are taken to be small, and data is not.

use flowg_ir::trace::{Id, TracedNode};
use flowg_ir::{AtomicOp, BinaryOp, Combiner, DType, Dim, Op, ReduceOp, UnaryOp};

use super::Evaluator;
use crate::array_ops::ArrayOps;

/// What an unknown size is taken to be: the product of two still fits an f32.
const USUAL_SIZE: i64 = 1 << 11;
/// The same for a count, and for the step by which a loop's variable may grow and still be one.
const USUAL_COUNT: i128 = 1 << 16;
const USUAL_STEP: i128 = 1 << 8;

#[derive(Clone, Copy)]
pub(crate) struct Interval {
    pub(crate) low: i128,
    pub(crate) high: i128,
    is_sure: bool,
}

impl Interval {
    pub(crate) fn of_type(dtype: DType) -> Self {
        let span = if dtype == DType::Bool { 2 } else { 1i128 << (8 * dtype.bytes()) };
        let low = if dtype.is_signed() { -span / 2 } else { 0 };
        Self { low, high: low + span - 1, is_sure: true }
    }

    fn around(values: impl IntoIterator<Item = i128>) -> Self {
        let ends = values.into_iter().map(|value| Self { low: value, high: value, is_sure: true });
        ends.reduce(Self::hull).unwrap_or(Self { low: 0, high: 0, is_sure: true })
    }

    fn guess(self) -> Self {
        Self { is_sure: false, ..self }
    }

    pub(crate) fn hull(self, other: Self) -> Self {
        Self { low: self.low.min(other.low), high: self.high.max(other.high), is_sure: self.is_sure && other.is_sure }
    }

    pub(crate) fn magnitude(self) -> i128 {
        self.low.saturating_abs().max(self.high.saturating_abs())
    }

    /// Whether it is certain that all values lie from `low` to `high`.
    pub(crate) fn is_within(self, low: impl Into<i128>, high: impl Into<i128>) -> bool {
        self.is_sure && low.into() <= self.low && self.high <= high.into()
    }

    pub(crate) fn fits(self, dtype: DType) -> bool {
        self.is_within(Self::of_type(dtype).low, Self::of_type(dtype).high)
    }

    /// For a function that is greatest and least at the ends.
    fn corners(self, other: Self, f: impl Fn(i128, i128) -> i128) -> Self {
        let values = [self.low, self.high].map(|a| [other.low, other.high].map(|b| f(a, b)));
        Self { is_sure: self.is_sure && other.is_sure, ..Self::around(values.into_iter().flatten()) }
    }

    /// What a variable that starts so is taken to be at any iteration, or in any run.
    pub(crate) fn counting(self) -> Self {
        self.hull(Self::around([-USUAL_COUNT, USUAL_COUNT])).guess()
    }

    /// Whether a variable that began an iteration so, and ended it as `next`, was rightly taken for a count.
    pub(crate) fn is_settled(self, next: Self) -> bool {
        next.low >= self.low - USUAL_STEP && next.high <= self.high + USUAL_STEP
    }

    pub(crate) fn times(self, other: Self) -> Self {
        self.corners(other, i128::saturating_mul)
    }

    /// The sum of up to `count` such values.
    pub(crate) fn summed(self, count: Self) -> Self {
        self.corners(Self { low: 0, ..count }, i128::saturating_mul)
    }

    /// The same, but a count of true values is taken to be small, however many there could be.
    fn tallied(self, count: Self) -> Self {
        let is_count = self.magnitude() <= 1 && count.high > USUAL_COUNT;
        self.summed(if is_count { Self::around([USUAL_COUNT]).guess() } else { count })
    }

    fn binary(self, op: BinaryOp, other: Self, bits: usize) -> Option<Self> {
        let is_count = other.low >= 0 && other.high < bits as i128;
        let natural = |x: Self| (x.low >= 0).then_some(Self { low: 0, ..x });
        Some(match op {
            BinaryOp::Add => self.corners(other, i128::saturating_add),
            BinaryOp::Sub => self.corners(other, i128::saturating_sub),
            BinaryOp::Mul => self.times(other),
            BinaryOp::Min => self.corners(other, i128::min),
            BinaryOp::Max => self.corners(other, i128::max),
            BinaryOp::Div if other.low > 0 => self.corners(other, |a, b| a / b),
            BinaryOp::Div => self.corners(Self::around([-1, 1]), i128::saturating_mul),
            BinaryOp::Rem => self
                .corners(other, |a, _| a.signum() * self.magnitude().min(other.magnitude() - 1))
                .hull(Self::around([0])),
            BinaryOp::Shl if is_count => self.corners(other, |a, count| a.saturating_mul(1 << count)),
            BinaryOp::Shr if is_count => self.corners(other, |a, count| a >> count),
            BinaryOp::Shr => self.hull(Self::around([0])),
            BinaryOp::And => natural(self).into_iter().chain(natural(other)).min_by_key(|x| (x.high, !x.is_sure))?,
            BinaryOp::Or | BinaryOp::Xor => natural(self)?.corners(natural(other)?, i128::saturating_add),
            BinaryOp::Pow if is_count => {
                let most = self.magnitude().max(1).saturating_pow(other.high as u32);
                self.corners(other, |_, _| most).hull(Self::around([-most]))
            }
            _ => return None,
        })
    }
}

impl Evaluator {
    pub(crate) fn size_interval(&self, size: &Dim) -> Interval {
        let most = self.trace.most(size);
        let usual = most.substitute(|_| Some(USUAL_SIZE.into())).as_const().unwrap_or(i64::MAX).into();
        match size.as_const() {
            Some(size) => Interval::around([size.into()]),
            None => {
                let is_sure = most.as_const().is_some() && size.lower_bound() >= Some(0);
                Interval { is_sure, ..Interval::around([0, usual]) }
            }
        }
    }

    /// Says what a parameter of a body, or a result of one, holds.
    pub(crate) fn assume(&self, id: Id, interval: Interval) {
        self.intervals.borrow_mut().insert(id, interval);
    }

    /// For floats it means nothing.
    pub(crate) fn interval(&self, id: Id) -> Interval {
        let whole = Interval::of_type(self.trace.dtype(id));
        if let Some(end) = self.trace.below(id).map(|end| self.size_interval(end)) {
            return Interval { low: 0, high: (end.high - 1).max(0), ..end };
        } else if let Some(&known) = self.intervals.borrow().get(&id) {
            return known;
        }
        let node = self.trace.node(id).filter(|_| self.trace.dtype(id).is_integer());
        let found = node.and_then(|node| crate::with_stack(|| self.interval_of(node, id)));
        // What passes its type's range wraps.
        let interval = found.filter(|found| whole.low <= found.low && found.high <= whole.high).unwrap_or(whole);
        self.assume(id, interval);
        interval
    }

    fn interval_of(&self, node: &TracedNode, id: Id) -> Option<Interval> {
        let operand = |at: usize| self.interval(node.operands[at]);
        let hull = |places: std::ops::Range<usize>| places.map(operand).reduce(Interval::hull);
        let ty = |at: usize| self.trace.ty(node.operands[at]);
        Some(match &node.op {
            Op::Literal(value, _) => Interval::around([value.as_i64().into()]),
            Op::DimValue(size, _) => self.size_interval(size),
            Op::Measure { bound, .. } => self.size_interval(bound).hull(Interval::around([0])),
            Op::Constant(constant) => {
                let constant = self.trace.module().constant(*constant);
                let values =
                    flowg_ir::Tensor::from_bytes(self.trace.dtype(id), constant.shape(), constant.data().clone());
                Interval::around(values.ok().filter(|x| x.dtype() != DType::U64)?.to_i64().into_iter().map(i128::from))
            }
            // What came out of an f32 goes back into one.
            Op::Cast(_) if ty(0).dtype().is_float() => {
                (ty(0).dtype() != DType::F64).then(|| Interval::around([0]).counting())?
            }
            Op::Cast(_) | Op::Broadcast(_) | Op::Reshape(_) | Op::Transpose(_) | Op::Slice { .. } | Op::Gather => {
                operand(0)
            }
            Op::Sort { .. } if node.results[0] == id => operand(0),
            Op::Reduce { op: ReduceOp::Min | ReduceOp::Max, .. }
            | Op::Scan { op: ReduceOp::Min | ReduceOp::Max, .. } => operand(0).guess(),
            Op::Reduce { op: ReduceOp::Sum, axis } | Op::Scan { op: ReduceOp::Sum, axis } => {
                operand(0).tallied(self.size_interval(&ty(0).shape()[*axis]))
            }
            Op::Unary(UnaryOp::Neg) => Interval::around([0]).binary(BinaryOp::Sub, operand(0), 0)?,
            Op::Unary(UnaryOp::Not) => Interval::around([-1]).binary(BinaryOp::Sub, operand(0), 0)?,
            Op::Unary(UnaryOp::Abs) => Interval { low: 0, high: operand(0).magnitude(), ..operand(0) },
            Op::Binary(op) => operand(0).binary(*op, operand(1), 8 * ty(0).dtype().bytes())?,
            Op::Select => hull(1..3)?,
            Op::Concat { .. } | Op::Pad { .. } => hull(0..node.operands.len())?,
            Op::Scatter(Combiner::Replace | Combiner::Min | Combiner::Max) => hull(0..2)?,
            Op::Scatter(Combiner::Add) => {
                operand(0).binary(BinaryOp::Add, operand(1).tallied(self.size_interval(&ty(1).elements())), 0)?
            }
            Op::Atomic(AtomicOp::Add) => operand(0).binary(BinaryOp::Add, operand(1), 0)?.guess(),
            Op::Atomic(_) => hull(0..2)?.guess(),
            _ => return None,
        })
    }
}
