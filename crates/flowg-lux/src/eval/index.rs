//! Indexing and slicing, as NumPy does them.

use flowg_ir::trace::Id;
use flowg_ir::{BinaryOp, Combiner, CompareOp, DType, Dim, Op, ReduceOp};

use super::Evaluator;
use crate::array_ops::ArrayOps;
use crate::fault::{Fault, Result, fail};
use crate::syntax::tree::Subscript;
use crate::value::{Bracket, Val};

/// How deep the ends of a slice are looked into.
const LINEAR_DEPTH: usize = 8;

/// What is taken of one axis.
#[derive(Clone)]
pub(super) enum Pick {
    All,
    /// It adds an axis of one.
    New,
    One(Dim),
    /// Start, length and step.
    Slice(Dim, Dim, i64),
    /// These indices of rank 1, whatever other axes take.
    Window(Id),
    /// Indices that broadcast with those of other axes.
    Each(Id),
}

/// A position in a slice, which counts from the end if it is negative, brought into `low..=high`.
fn position(at: &Dim, len: &Dim, [low, high]: [Dim; 2]) -> Dim {
    let is_negative = at.as_const().is_some_and(|at| at < 0) || (Dim::from(0) - at).lower_bound() > Some(0);
    let at = if is_negative { at + len } else { at.clone() };
    let at = if (&at - &low).lower_bound() >= Some(0) { at } else { at.maximum(&low) };
    if (&high - &at).lower_bound() >= Some(0) { at } else { at.minimum(&high) }
}

/// The start and the length of a slice.
fn extent(len: &Dim, [start, stop]: [Option<Dim>; 2], step: i64) -> (Dim, Dim) {
    // So that `x[1:]` and `x[:-1]` are seen to be equally long.
    let offset = |end: &Option<Dim>, sign: i64| {
        end.as_ref().map_or(Some(0), |at| at.as_const().filter(|at| at.signum() == sign))
    };
    if let (1, Some(front), Some(back)) = (step, offset(&start, 1), offset(&stop, -1)) {
        let count = len - front + back;
        return (
            len.minimum(&front.into()),
            if count.lower_bound() >= Some(0) { count } else { count.maximum(&0.into()) },
        );
    }
    let ends = if step > 0 { [0.into(), len.clone()] } else { [(-1).into(), len - 1] };
    let place = |at: Option<Dim>, end: usize| at.map_or(ends[end].clone(), |at| position(&at, len, ends.clone()));
    let (start, stop) = (place(start, usize::from(step < 0)), place(stop, usize::from(step > 0)));
    let distance = if step > 0 { &stop - &start } else { &start - &stop };
    let distance = if distance.lower_bound() >= Some(0) { distance } else { distance.maximum(&0.into()) };
    (start, distance.ceil_div(&step.unsigned_abs().into()))
}

impl Evaluator {
    pub(crate) fn index(&mut self, x: &Val, subscripts: &[Subscript<Val>]) -> Result<Val> {
        let is_known = |part: &Option<Val>| part.as_ref().is_none_or(|part| matches!(part, Val::Int(_)));
        match (x, subscripts) {
            (Val::Group(_) | Val::Model(_), [Subscript::At(Val::Text(name))]) => self.field(x, name),
            (Val::Group(group), _) if matches!(group.bracket, Bracket::Record | Bracket::Complex) => {
                group.with(group.members.iter().map(|column| self.index(column, subscripts)).collect::<Result<_>>()?)
            }
            (Val::Group(group), [Subscript::At(Val::Int(at))]) if at.as_const().is_some() => {
                Ok(group.members[self.member(at, group.members.len())?].clone())
            }
            (Val::Group(group), [Subscript::Slice(parts)]) if parts.iter().all(is_known) => {
                let Pick::Slice(start, len, step) = self.slice(parts, &group.members.len().into())? else {
                    return Ok(x.clone());
                };
                let (start, len) = (self.known(&start)?, self.known(&len)?);
                group.with((0..len).map(|at| group.members[(start + at * step) as usize].clone()).collect())
            }
            _ if x.is_complex() => {
                let [real, imaginary] = self.parts(x)?;
                self.index(&Val::complex([real, imaginary])?, subscripts)
            }
            _ => {
                let (id, labels) = self.labelled_array(x)?;
                let picks = self.picks(id, subscripts)?;
                Ok(Val::Array(self.take(id, &picks)?, labels))
            }
        }
    }

    pub(super) fn member(&self, at: &Dim, count: usize) -> Result<usize> {
        match (self.known(at)?, count as i64) {
            (at, count) if (-count..count).contains(&at) => Ok(at.rem_euclid(count) as usize),
            (at, _) => fail!("there is no index {at} among {count}"),
        }
    }

    /// One for each axis of `x`, and one for each new axis.
    pub(super) fn picks(&mut self, x: Id, subscripts: &[Subscript<Val>]) -> Result<Vec<Pick>> {
        let shape = self.trace.shape(x);
        let mut indices = Vec::new();
        for subscript in subscripts {
            indices.push(match subscript {
                Subscript::At(index) if !matches!(index, Val::None | Val::Int(_)) => Some(self.integers(index)?),
                _ => None,
            });
        }
        let is_mask = |this: &Self, index: Id| this.trace.dtype(index) == DType::Bool;
        let axes = |(subscript, index): (&Subscript<Val>, &Option<Id>)| match (subscript, *index) {
            (Subscript::At(Val::None) | Subscript::Ellipsis, _) => 0,
            (_, Some(mask)) if is_mask(self, mask) => self.trace.rank(mask),
            _ => 1,
        };
        let Some(mut spare) = shape.len().checked_sub(subscripts.iter().zip(&indices).map(axes).sum()) else {
            fail!("these are too many indices for {}", self.trace.ty(x));
        };
        let mut picks = Vec::new();
        for (subscript, index) in subscripts.iter().zip(indices) {
            let rest = &shape[picks.iter().filter(|pick| !matches!(pick, Pick::New)).count()..];
            match (subscript, index) {
                (Subscript::Ellipsis, _) => picks.extend(vec![Pick::All; std::mem::take(&mut spare)]),
                (Subscript::Slice(parts), _) => picks.push(self.slice(parts, &rest[0])?),
                (Subscript::At(Val::Int(at)), _) => picks.push(Pick::One(self.single(at, &rest[0])?)),
                (_, None) => picks.push(Pick::New),
                (_, Some(mask)) if is_mask(self, mask) => {
                    if self.trace.rank(mask) == 0 || !rest.starts_with(self.trace.ty(mask).shape()) {
                        fail!("a mask of {} does not fit {}", self.trace.ty(mask), self.trace.ty(x));
                    }
                    picks.extend(self.nonzero(mask)?.into_iter().map(Pick::Each));
                }
                (_, Some(index)) => {
                    picks.push(Pick::Each(if self.is_trusted { index } else { self.inside(index, &rest[0])? }))
                }
            }
        }
        picks.extend(vec![Pick::All; spare]);
        Ok(picks)
    }

    fn single(&mut self, at: &Dim, len: &Dim) -> Result<Dim> {
        let place = if at.as_const().is_some_and(|at| at < 0) { at + len } else { at.clone() };
        let message = format!("there is no index {at} in an axis of {len}");
        // Every device refuses to gather from an empty axis, but ahead of all checks and whether or not that is reached.
        if len.as_const().is_none() && matches!(at.as_const(), Some(0 | -1)) {
            if len.lower_bound() < Some(1) && self.maps == 0 && (self.may_have_failed() || !self.trace.is_top()) {
                let has_any =
                    self.trace.size(len, DType::I32).and_then(|len| self.trace.compare(CompareOp::Gt, len, 0))?;
                self.require(has_any, &Val::Text(format!("there is no index {at} in an empty axis").into()))?;
            }
            return Ok(place);
        }
        self.require_size(&place, &message).and_then(|()| self.require_size(&(len - &place - 1), &message))?;
        Ok(place)
    }

    fn is_known_inside(&self, index: Id, len: &Dim) -> bool {
        self.trace.below(index).is_some_and(|end| (len - end).lower_bound() >= Some(0))
            || len.as_const().is_some_and(|len| self.interval(index).is_within(0, len - 1))
    }

    /// Fails the run unless all indices lie from 0 up to `len`.
    pub(crate) fn require_inside(&mut self, index: Id, len: &Dim, message: &str) -> Result<()> {
        if self.is_known_inside(index, len) {
            return Ok(());
        }
        let unsigned =
            self.trace.cast(index, if self.trace.dtype(index).bytes() == 8 { DType::U64 } else { DType::U32 })?;
        let is_inside = self.trace.compare(CompareOp::Lt, unsigned, len)?;
        self.require(is_inside, &Val::Text(message.into()))
    }

    /// Indices that count from the start, with a check that they lie in the axis.
    pub(crate) fn inside(&mut self, index: Id, len: &Dim) -> Result<Id> {
        if self.is_known_inside(index, len) {
            return Ok(index);
        }
        let (may_be_negative, dtype, trace) =
            (!self.interval(index).is_within(0, i128::MAX), self.trace.dtype(index), &mut self.trace);
        let mut index = trace.cast(index, if dtype.bytes() < 4 { DType::I32 } else { dtype })?;
        if may_be_negative {
            let (is_negative, wrapped) =
                (trace.compare(CompareOp::Lt, index, 0)?, trace.with(BinaryOp::Add, index, len)?);
            index = trace.select(is_negative, wrapped, index)?;
        }
        self.require_inside(index, len, &format!("an index lies outside an axis of {len}")).map(|()| index)
    }

    fn slice(&mut self, [start, stop, step]: &[Option<Val>; 3], len: &Dim) -> Result<Pick> {
        let step = step.as_ref().map_or(Ok(1), |step| self.integer(step))?;
        if step == 0 {
            fail!("the step of a slice cannot be 0");
        } else if let (None, None, 1) = (start, stop, step) {
            return Ok(Pick::All);
        } else if [start, stop].into_iter().flatten().any(|end| matches!(end, Val::Array(..))) {
            return self.window(start.clone().unwrap_or(Val::int(0)), stop.clone().unwrap_or(Val::int(len)), step, len);
        }
        let [start, stop] = [start, stop].map(|end| end.as_ref().map(|end| self.size(end)).transpose());
        let (start, count) = extent(len, [start?, stop?], step);
        Ok(Pick::Slice(start, count, step))
    }

    /// An integer as `factor * variable + offset`; with no variable if it is a size.
    fn linear(&self, id: Id, depth: usize) -> (Option<(Id, Dim)>, Dim) {
        let opaque = (Some((id, 1.into())), 0.into());
        let Some(node) = self.trace.node(id).filter(|_| depth < LINEAR_DEPTH) else { return opaque };
        let operand = |at: usize| self.linear(node.operands[at], depth + 1);
        let scaled = |term: Option<(Id, Dim)>, by: &Dim| term.map(|(variable, factor)| (variable, factor * by));
        match &node.op {
            Op::Literal(value, _) => (None, value.as_i64().into()),
            Op::DimValue(size, _) => (None, size.clone()),
            Op::Binary(op) => match (op, operand(0), operand(1)) {
                (BinaryOp::Add, (term, a), (None, b)) | (BinaryOp::Add, (None, b), (term, a)) => (term, a + b),
                (BinaryOp::Sub, (term, a), (None, b)) => (term, a - b),
                (BinaryOp::Mul, (term, a), (None, b)) | (BinaryOp::Mul, (None, b), (term, a)) => {
                    (scaled(term, &b), a * b)
                }
                _ => opaque,
            },
            _ => opaque,
        }
    }

    /// The length of a slice, if it is written `i:i + n`, or its ends move in step with a counter and stay in the axis.
    fn width(&self, [first, end]: [Id; 2], len: &Dim) -> Option<Dim> {
        if let Some(sum) = self.trace.node(end).filter(|x| x.op == Op::Binary(BinaryOp::Add) && x.operands[0] == first)
        {
            let (term, width) = self.linear(sum.operands[1], 0);
            return term.is_none().then(|| width.as_const().map_or(width, |width| width.max(0).into()));
        }
        let ((term, start), (other, stop)) = (self.linear(first, 0), self.linear(end, 0));
        let (counter, factor) = term.filter(|term| Some(term) == other.as_ref())?;
        let (width, last) = (&stop - &start, &factor * (self.trace.below(counter)? - 1) + stop);
        let is_natural = [&factor, &start, &width].iter().all(|size| size.lower_bound() >= Some(0));
        // One that may be cut short by the axis's end has a length that only the run knows.
        (is_natural && (len - last).as_const().is_none_or(|room| room >= 0)).then_some(width)
    }

    /// A slice whose ends the data gives.
    fn window(&mut self, start: Val, stop: Val, step: i64, len: &Dim) -> Result<Pick> {
        let [first, end] = [self.integers(&start)?, self.integers(&stop)?];
        if step != 1 || self.trace.rank(first) + self.trace.rank(end) > 0 {
            fail!("a slice whose ends are arrays takes single integers, and no step");
        }
        let width = self.width([first, end], len);
        let mut clamp = |at: Id| {
            let trace = &mut self.trace;
            let at = if trace.dtype(at).bytes() < 4 { trace.cast(at, DType::I32)? } else { at };
            let (is_negative, wrapped) = (trace.compare(CompareOp::Lt, at, 0)?, trace.with(BinaryOp::Add, at, len)?);
            let at = trace.select(is_negative, wrapped, at)?;
            let at = trace.with(BinaryOp::Max, at, 0).and_then(|at| trace.with(BinaryOp::Min, at, len))?;
            trace.cast(at, DType::I32)
        };
        let (first, count) = match width.clone() {
            Some(width) => (self.declared(&first.into(), DType::I32)?, width),
            None => {
                let (first, end) = (clamp(first)?, clamp(end)?);
                let count = self.trace.binary(BinaryOp::Sub, end, first)?;
                (first, self.measure(count, len)?)
            }
        };
        if width.is_some() && !self.is_trusted {
            let ends =
                [self.trace.compare(CompareOp::Ge, first, 0)?, self.trace.compare(CompareOp::Le, first, len - &count)?];
            let is_inside = self.trace.binary(BinaryOp::And, ends[0], ends[1])?;
            self.require(is_inside, &Val::Text(format!("a slice of {count} lies outside an axis of {len}").into()))?;
        }
        let steps = self.trace.iota(&[count], 0)?;
        Ok(Pick::Window(self.trace.binary(BinaryOp::Add, steps, first)?))
    }

    pub(crate) fn measure(&mut self, count: Id, bound: &Dim) -> Result<Dim> {
        if self.maps > 0 {
            return Err(Fault::new("in a map, no size may depend on the data").help("loop over the elements instead"));
        }
        Ok(self.trace.measure("n", count, bound)?)
    }

    /// The coordinates of the true elements, in order.
    pub(crate) fn nonzero(&mut self, mask: Id) -> Result<Vec<Id>> {
        let (shape, total) = (self.trace.shape(mask), self.trace.ty(mask).elements());
        let trace = &mut self.trace;
        let flat = trace.flat(mask)?;
        let ones = trace.cast(flat, DType::I32)?;
        let ranks = trace.one(Op::Scan { op: ReduceOp::Sum, axis: 0 }, &[ones])?;
        let count = trace.one(Op::Reduce { op: ReduceOp::Sum, axis: 0 }, &[ones])?;
        let count = self.measure(count, &total)?;
        let trace = &mut self.trace;
        let (places, nowhere) = (trace.with(BinaryOp::Sub, ranks, 1)?, trace.literal(-1, DType::I32)?);
        let (places, sources) = (trace.select(flat, places, nowhere)?, trace.iota(&[total], 0)?);
        let empty = trace.broadcast(nowhere, &[count])?;
        let (mut rest, mut coordinates) =
            (trace.one(Op::Scatter(Combiner::Replace), &[empty, sources, places])?, vec![]);
        for (axis, len) in shape.iter().enumerate().rev() {
            let coordinate = if axis == 0 { rest } else { trace.with(BinaryOp::Rem, rest, len)? };
            coordinates.insert(0, trace.known_below(coordinate, len.clone()));
            rest = trace.with(BinaryOp::Div, rest, len)?;
        }
        Ok(coordinates)
    }

    /// The indices of the picks that are to be gathered, with their axes.
    pub(super) fn gathered(&mut self, picks: &[Pick], always: bool) -> Result<Vec<(usize, Id)>> {
        let always = always || picks.iter().any(|pick| matches!(pick, Pick::Each(_)));
        let mut indices = Vec::new();
        for (axis, pick) in picks.iter().filter(|pick| !matches!(pick, Pick::New)).enumerate() {
            match pick {
                Pick::Each(index) => indices.push((axis, *index)),
                Pick::One(at) if always => indices.push((axis, self.trace.size(at, DType::I32)?)),
                _ => {}
            }
        }
        Ok(indices)
    }

    fn may_have_failed(&self) -> bool {
        self.trace.uniform(self.recorder.failure.id()).is_none()
    }

    /// `x` with an element on each empty axis whose index a check has refused, so that the run can tell of that check.
    fn gatherable(&mut self, mut x: Id, picks: &[Pick]) -> Result<Id> {
        let picks = picks.iter().filter(|pick| !matches!(pick, Pick::New));
        for (axis, (pick, len)) in picks.zip(self.trace.shape(x)).enumerate() {
            let is_checked = match pick {
                Pick::One(at) => !self.is_trusted || at.as_const() == Some(0) || (&len - at).as_const() == Some(1),
                Pick::Each(index) => !self.is_trusted && !self.is_known_inside(*index, &len),
                Pick::Window(index) => !self.is_trusted && !self.trace.is_measured(&self.trace.shape(*index)[0]),
                _ => false,
            };
            if is_checked && len.lower_bound() < Some(1) && self.maps == 0 && self.may_have_failed() {
                let (zero, after) =
                    (self.trace.literal(0, self.trace.dtype(x))?, (Dim::from(1) - len).maximum(&0.into()));
                x = self.trace.one(Op::Pad { axis, before: 0.into(), after }, &[x, zero])?;
            }
        }
        Ok(x)
    }

    pub(super) fn take(&mut self, mut x: Id, picks: &[Pick]) -> Result<Id> {
        // A slice must lie in its axis even where the check of an index has failed.
        let is_unsure =
            picks.iter().any(|pick| matches!(pick, Pick::One(_))) && self.trace.ty(x).elements().as_const().is_none();
        x = self.gatherable(x, picks)?;
        let (axes, indices): (Vec<_>, Vec<_>) = self.gathered(picks, self.maps > 0 || is_unsure)?.into_iter().unzip();
        let is_gathered = |pick: &Pick| !axes.is_empty() && matches!(pick, Pick::Each(_) | Pick::One(_));
        let mut front = 0;
        if !axes.is_empty() {
            let others = (0..self.trace.rank(x)).filter(|axis| !axes.contains(axis));
            x = self.trace.transpose(x, axes.iter().copied().chain(others).collect())?;
            front = self.trace.common_shape(&indices)?.len();
            x = self.trace.gather(x, &indices)?;
        }
        let mut axis = front;
        for pick in picks.iter().filter(|pick| !is_gathered(pick)) {
            let mut shape = self.trace.shape(x);
            x = match pick.clone() {
                Pick::All | Pick::Each(_) => x,
                Pick::New => (shape.insert(axis, 1.into()), self.trace.reshape(x, &shape)?).1,
                Pick::Slice(start, len, step) => self.trace.one(Op::Slice { axis, start, len, step }, &[x])?,
                Pick::One(start) => {
                    let one = self.trace.one(Op::Slice { axis, start, len: 1.into(), step: 1 }, &[x])?;
                    (shape.remove(axis), self.trace.reshape(one, &shape)?).1
                }
                Pick::Window(indices) => {
                    let first = self.trace.move_axis(x, axis, 0)?;
                    self.trace.gather(first, &[indices]).and_then(|taken| self.trace.move_axis(taken, 0, axis))?
                }
            };
            axis += usize::from(!matches!(pick, Pick::One(_)));
        }
        // Indices that stand together put their axes where they stood.
        match picks.iter().position(is_gathered) {
            Some(first) if picks[first..].iter().take_while(|pick| is_gathered(pick)).count() == axes.len() => {
                let order = (front..front + first).chain(0..front).chain(front + first..self.trace.rank(x));
                self.trace.transpose(x, order.collect())
            }
            _ => Ok(x),
        }
    }
}
