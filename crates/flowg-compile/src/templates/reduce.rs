//! Reductions along one axis, and normalisation by one. A power of two of threads shares each line.
//!
//! A few long lines are also split among workgroups, and the last of those to end combines their parts.

use flowg_ir::{DType, Dim, Op, ReduceOp, RmsNorm, Value};

use super::{Fused, Launch, run_length, scalar, threads};
use crate::Region;
use crate::claims::likely_length;
use crate::fuse::Branch;
use crate::kernel::{Access, Elem, Index, Ty, Unary, Val, Var};

/// Runs that a thread loads before it uses the first.
const BATCH: u32 = 4;
/// Words in one workgroup's part of a split line.
const PART_WORDS: u32 = 2;
/// Elements that a lone thread sums before it starts afresh.
const PIECE: u32 = 4096;

/// The elements that one result depends on.
struct Line<'f, 'k> {
    f: &'f Fused<'k>,
    input: Value,
    axis: usize,
    /// The coordinates along the other axes.
    outer: Vec<Index<'k>>,
    len: Index<'k>,
    /// Neighbours that a thread takes together.
    run: u32,
    lanes: u32,
    lane: Index<'k>,
    split: Option<Split<'k>>,
}

/// The workgroups that share a line.
struct Split<'k> {
    count: u32,
    /// Which line it is, and which of its workgroups this is.
    line: Index<'k>,
    part: Index<'k>,
    /// The buffers of their results and of their arrivals.
    parts: usize,
    counters: usize,
    /// Whether this workgroup has the line's total.
    has_total: Var<'k>,
}

impl<'k> Line<'_, 'k> {
    fn element(&self, i: Index<'k>) -> Val<'k> {
        self.f.at(self.input, &[&self.outer[..self.axis], &[i], &self.outer[self.axis..]].concat())
    }

    /// Calls `visit` with the start and the length of each run of this thread, moved inside the line if it lies past
    /// the end, and whether it did not.
    fn runs(&self, visit: impl Fn(Index<'k>, u32, Val<'k>)) {
        let (k, (runs, left_over)) = (self.f.k, self.len.div_rem(self.run));
        if left_over.as_constant() != Some(0) {
            assert!(!self.f.target.workgroup_barriers, "threads share only whole runs");
            k.repeat(runs, |run| visit(run * self.run, self.run, k.constant(Ty::BOOL, 1)));
            return k.repeat(left_over, |i| visit(runs * self.run + i, 1, k.constant(Ty::BOOL, 1)));
        }
        let batch = runs.bound().div_ceil(self.lanes).clamp(1, BATCH);
        let (splits, part) = self.split.as_ref().map_or((1, k.index(0)), |split| (split.count, split.part));
        k.repeat(runs.div_ceil(self.lanes * batch * splits), |round| {
            let round = round * splits + part;
            for run in (0..batch).map(|i| (round * batch + i) * self.lanes + self.lane) {
                visit(run.clamp(runs) * self.run, self.run, run.lt(runs));
            }
        });
    }

    fn fold<const N: usize>(
        &self,
        identity: [Val<'k>; N],
        item: impl Fn(Index<'k>) -> [Val<'k>; N],
        combine: impl Fn([Val<'k>; N], [Val<'k>; N]) -> [Val<'k>; N],
    ) -> [Val<'k>; N] {
        let totals = identity.map(|value| self.f.k.var(value));
        // A float stops growing once it dwarfs what is added, so a lone thread sums a long line piece by piece.
        let is_long = self.lanes == 1 && identity[0].ty() == Ty::F32 && self.len.bound() > PIECE;
        let pieces = is_long.then(|| identity.map(|value| self.f.k.var(value)));
        let with_pieces = |pieces: [Var<'k>; N]| combine(pieces.map(Var::get), totals.map(Var::get));
        self.runs(|first, run, inside| {
            if let Some(pieces) = pieces {
                self.f.k.when((first % PIECE).lt(1), || {
                    pieces.iter().zip(with_pieces(pieces)).for_each(|(piece, value)| piece.set(value));
                    totals.iter().zip(identity).for_each(|(total, value)| total.set(value));
                });
            }
            let before = totals.map(|total| total.get());
            let mut items: Vec<_> = (0..run).map(|i| item(first + i)).collect();
            let firsts = self.f.k.together(items.iter().map(|item| item[0]).collect());
            items.iter_mut().zip(firsts).for_each(|(item, first)| item[0] = first);
            let after = combine(before, items[1..].iter().copied().fold(items[0], &combine));
            (0..N).for_each(|i| totals[i].set(inside.select(after[i], before[i])));
        });
        let k = self.f.k;
        let own = k.across(self.lanes, pieces.map_or_else(|| totals.map(Var::get), with_pieces), &combine);
        let Some(split) = &self.split else { return own };
        let words = identity[0].ty().bytes() / 4;
        let place = |part: Index<'k>, i: usize| (split.line * split.count + part) * (PART_WORDS / words) + i as u32;
        k.when(self.lane.lt(1), || {
            (0..N).for_each(|i| k.store(split.parts, place(split.part, i), own[i].bits(Ty::Vector(Elem::U32, words))))
        });
        split.has_total.set(k.arrives_last(split.counters, split.line, k.index(split.count)));
        k.when(split.has_total.get(), || {
            let round = |first: u32| {
                let number = self.lane + first;
                std::array::from_fn(|i| {
                    let part = k.load(split.parts, words, place(number.clamp(split.count), i)).bits(identity[i].ty());
                    number.lt(split.count).select(part, identity[i])
                })
            };
            let parts = (0..split.count).step_by(self.lanes as usize).map(round).reduce(&combine).unwrap_or(identity);
            totals.iter().zip(k.across(self.lanes, parts, &combine)).for_each(|(total, value)| total.set(value));
        });
        totals.map(|total| total.get())
    }

    fn reduce(&self, op: ReduceOp, dtype: DType) -> Val<'k> {
        let fold = scalar::Fold::new(self.f.k, op, dtype);
        fold.leave(self.fold([fold.identity], |i| [fold.enter(self.element(i))], |[a], [b]| [fold.combine(a, b)])[0])
    }

    /// One pass for each of a branch's reductions, and one more if it writes the whole line.
    fn passes(&mut self, branch: &Branch, exists: Val<'k>) {
        let (f, full) = (self.f, self.f.shape(self.input));
        for node in branch.anchors.iter().map(|&anchor| f.node(anchor)) {
            let Op::Reduce { op, .. } = *node.op() else { unreachable!("only reductions share a line") };
            self.input = node.operands()[0];
            f.hold(node.results()[0], vec![self.reduce(op, f.graph.ty(self.input).dtype())]);
        }
        if f.graph.ty(branch.sink.source(f.graph)).elements() != full.iter().product() {
            let write = || f.sink(&branch.sink, &full[..self.axis], std::slice::from_ref(&self.outer));
            return f.k.when(exists & self.lane.lt(1), write);
        }
        self.runs(|first, run, inside| {
            let places: Vec<_> = (0..run).map(|i| [&self.outer[..], &[first + i]].concat()).collect();
            f.k.when(exists & inside, || f.sink(&branch.sink, full, &places));
        });
    }

    fn arg_max(&self) -> Val<'k> {
        let k = self.f.k;
        let better = |[a, i]: [Val<'k>; 2], [b, j]: [Val<'k>; 2]| {
            let first = a.gt(b) | a.eq(b) & i.lt(j);
            [first.select(a, b), first.select(i, j)]
        };
        let [_, index] = self.fold([k.u32(0), k.u32(u32::MAX)], |i| [rank(self.element(i)), i.val()], better);
        index.bits(Ty::I32)
    }
}

/// An unsigned word that orders as the number does, with NaN above all.
pub(super) fn rank(x: Val<'_>) -> Val<'_> {
    const SIGN: u32 = 1 << 31;
    match x.ty() {
        Ty::BOOL => x.select(x.k.u32(1), 0),
        Ty::I32 => x.bits(Ty::U32) ^ SIGN,
        Ty::F32 => x.is_nan().select(x.k.u32(u32::MAX), x.lt(0.0).select(!x.bits(Ty::U32), x.bits(Ty::U32) | SIGN)),
        _ => x,
    }
}

pub(super) fn write(f: &Fused<'_>) -> Launch {
    let (k, (branch, node)) = (f.k, f.anchor());
    let input = node.operands()[0];
    let mut others = f.shape(input).to_vec();
    let axis = if let Op::Reduce { axis, .. } = node.op() { *axis } else { others.len() - 1 };
    let len = others.remove(axis);
    let count: Dim = others.iter().cloned().product();

    // Whether the results go back over the line, to be written or reduced again.
    let spreads = branch.anchors.len() > 1
        || f.graph.ty(branch.sink.source(f.graph)).elements() != f.graph.ty(node.results()[0]).elements();
    let contiguous = axis == others.len();
    let run = match (contiguous, f.target.workgroup_barriers) {
        (false, _) => 1,
        (true, true) => run_length(&len, 4),
        // The one thread takes what is left over one by one.
        (true, false) => 4,
    };
    let likely = likely_length(f.shape(input), axis, f.target);
    let is_long =
        likely >= 16 << 10 && !spreads && f.target.coherent_workgroups && !matches!(node.op(), Op::RmsNorm(_));
    let lines = count
        .as_const()
        .filter(|&lines| is_long && (1..f.target.compute_units.into()).contains(&lines))
        .map(|n| n as u32);
    let most = threads(
        f.target,
        "reduce.threads",
        if lines.is_none() && f.target.guess(&count) < f.target.compute_units { 1024 } else { 256 },
    );
    // Along another axis, neighbouring lines are what lies together in memory.
    let lanes = if contiguous || f.target.guess(&count) < 32 * f.target.compute_units {
        lines.map_or(f.target.guess(&len), |_| likely).div_ceil(run * BATCH)
    } else {
        1
    };
    let lanes = lanes.clamp(1, most).next_power_of_two();
    let threads = lanes.max(most.min(128));
    let (mut launch, group) = Launch::line(k, count.ceil_div(&(threads / lanes).into()));
    let split = lines.map(|lines| {
        let count = likely.div_ceil(lanes * run * BATCH).min(8 * f.target.compute_units / lines);
        launch.groups[2] = count.into();
        launch.scratch =
            vec![(Region::Registers, (4 * PART_WORDS * lines * count).into()), (Region::Globals, (4 * lines).into())];
        let (parts, counters) = (k.buffer(Access::Coherent), k.buffer(Access::Write));
        Split { count, line: group, part: k.group(2), parts, counters, has_total: k.var(k.constant(Ty::BOOL, 0)) }
    });

    let (number, lane) = (group * threads + k.threads(threads)).div_rem(lanes);
    let (exists, outer) = (number.lt(f.dim(&count)), f.unflatten(&others, number.clamp(f.dim(&count))));
    let mut line = Line { f, input, axis, outer, len: f.dim(&len), run, lanes, lane, split };
    if spreads {
        line.passes(branch, exists);
        return launch;
    }
    let result = match node.op() {
        Op::Reduce { op, .. } => line.reduce(*op, f.graph.ty(input).dtype()),
        Op::RmsNorm(RmsNorm { epsilon, .. }) => {
            let [squares] = line.fold([k.f32(0.0)], |i| [line.element(i) * line.element(i)], |[a], [b]| [a + b]);
            let scale = inverse_rms(squares, line.len, epsilon.get());
            line.runs(|first, run, inside| {
                let normalised = |i| line.element(first + i) * scale * f.at(node.operands()[1], &[first + i]);
                k.when(exists & inside, || f.finish(branch, &line.outer, first, &[(0..run).map(normalised).collect()]));
            });
            return launch;
        }
        _ => line.arg_max(),
    };
    let (last, outer) = line.outer.split_last().map_or((k.index(0), &[][..]), |(last, outer)| (*last, outer));
    let exists = line.split.map_or(exists, |split| split.has_total.get());
    k.when(exists & lane.lt(1), || f.finish(branch, outer, last, &[vec![result]]));
    launch
}

pub(super) fn inverse_rms<'k>(squares: Val<'k>, len: Index<'k>, epsilon: f32) -> Val<'k> {
    (squares / len.val().convert(Ty::F32) + epsilon).unary(Unary::Rsqrt)
}
