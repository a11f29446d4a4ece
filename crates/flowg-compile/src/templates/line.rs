//! Scans and sorts along one axis. The threads that share a line are all in one workgroup.

use flowg_ir::{CompareOp, Dim, Op};

use super::{Fused, Launch, scalar, threads};
use crate::Region;
use crate::kernel::{Access, Index, Scope, Ty, Val};

/// One thread's line of the anchor's operand.
struct Line<'f, 'k> {
    f: &'f Fused<'k>,
    axis: usize,
    len: Index<'k>,
    /// Which line it is. Threads past the last repeat that one, for they must reach every barrier, and write nothing.
    number: Index<'k>,
    exists: Val<'k>,
    outer: Vec<Index<'k>>,
    threads: u32,
    lanes: u32,
    lane: Index<'k>,
}

impl<'f, 'k> Line<'f, 'k> {
    /// About `share` elements go to each thread.
    fn new(f: &'f Fused<'k>, axis: usize, share: u32, most_threads: u32) -> (Self, Launch) {
        let mut others = f.shape(f.anchor().1.operands()[0]).to_vec();
        let len = others.remove(axis);
        let count: Dim = others.iter().product();
        let lanes = (f.target.guess(&len) / share)
            .clamp(1, threads(f.target, "reduce.threads", most_threads))
            .next_power_of_two();
        let threads = lanes.max(64);
        let (launch, group) = Launch::line(f.k, count.ceil_div(&(threads / lanes).into()));
        let (number, lane) = (group * threads + f.k.threads(threads)).div_rem(lanes);
        let (exists, outer) = (number.lt(f.dim(&count)), f.unflatten(&others, number.clamp(f.dim(&count))));
        (Self { f, axis, len: f.dim(&len), number, exists, outer, threads, lanes, lane }, launch)
    }

    fn place(&self, i: Index<'k>) -> Vec<Index<'k>> {
        [&self.outer[..self.axis], &[i], &self.outer[self.axis..]].concat()
    }

    fn element(&self, i: Index<'k>) -> Val<'k> {
        self.f.at(self.f.anchor().1.operands()[0], &self.place(i))
    }

    fn finish(&self, i: Index<'k>, result: Val<'k>) {
        let place = self.place(i);
        let (last, outer) = place.split_last().expect("there is an axis");
        self.f.finish(self.f.anchor().0, outer, *last, &[vec![result]]);
    }

    /// Calls `visit` with every `lanes`-th position, from this thread's on.
    fn each(&self, visit: impl Fn(Index<'k>)) {
        self.f.k.repeat(self.len.div_ceil(self.lanes), |round| {
            let i = round * self.lanes + self.lane;
            self.f.k.when(self.exists & i.lt(self.len), || visit(i));
        });
    }
}

/// Each thread totals a stretch of the line, then runs over it again from the total of those before.
pub(super) fn scan(f: &Fused<'_>) -> Launch {
    let (k, node) = (f.k, f.anchor().1);
    let &Op::Scan { op, axis } = node.op() else { unreachable!("the anchor is a scan") };
    let (line, launch) = Line::new(f, axis, 32, 256);
    let fold = scalar::Fold::new(k, op, f.graph.ty(node.operands()[0]).dtype());
    let (total, stretch) = (k.var(fold.identity), line.len.div_ceil(line.lanes));
    let run = |finishes: bool| {
        k.repeat(stretch, |i| {
            let i = line.lane * stretch + i;
            k.when(line.exists & i.lt(line.len), || {
                total.update(|total| fold.combine(total, fold.enter(line.element(i))));
                if finishes {
                    line.finish(i, fold.leave(total.get()));
                }
            });
        });
    };
    if line.lanes > 1 {
        let (totals, thread) = (k.shared(fold.identity.ty(), line.threads), k.threads(line.threads));
        run(false);
        totals.set(thread, total.get());
        k.barrier(Scope::Workgroup);
        total.set(fold.identity);
        k.repeat(line.lane, |i| {
            total.update(|total| fold.combine(total, totals.get(thread / line.lanes * line.lanes + i)))
        });
    }
    run(true);
    launch
}

/// A merge sort of indices. In each pass every element finds its rank in the neighbouring run by bisection.
pub(super) fn sort<'k>(f: &Fused<'k>) -> Launch {
    let (k, node) = (f.k, f.anchor().1);
    let &Op::Sort { axis, descending } = node.op() else { unreachable!("the anchor is a sort") };
    let (line, mut launch) = Line::new(f, axis, 1, 1024);
    let (orders, len) = (k.buffer(Access::Coherent), line.len.val());
    launch.scratch.push((Region::Registers, f.graph.ty(node.operands()[0]).elements() * 8));
    let slot = |side: Val<'k>, i: Val<'k>| (line.number * 2 + side.index()) * line.len + i.index();
    let precedes = |i: Val<'k>, j: Val<'k>| {
        let [a, b] = if descending { [j, i] } else { [i, j] }.map(|at| line.element(at.index()));
        let less = |a: Val<'k>, b: Val<'k>| match a.is_float() {
            true => a.lt(b) | b.is_nan() & !a.is_nan(),
            false => scalar::compare(CompareOp::Lt, a, b),
        };
        less(a, b) | !less(b, a) & i.lt(j)
    };

    line.each(|i| k.store(orders, slot(k.u32(0), i.val()), i.val()));
    k.barrier(Scope::Device);
    let (run, side) = (k.var(k.u32(1)), k.var(k.u32(0)));
    k.repeat_while(
        || run.get().lt(len),
        || {
            let (width, from) = (run.get(), side.get());
            line.each(|i| {
                let (own, start) = (k.load(orders, 1, slot(from, i.val())), i.val() & !(width - 1));
                let other = (start ^ width).min(len);
                let (low, high) = (k.var(other), k.var((other + width).min(len)));
                k.repeat_while(
                    || low.get().lt(high.get()),
                    || {
                        let middle = (low.get() + high.get()) >> 1;
                        let passed = precedes(k.load(orders, 1, slot(from, middle)), own);
                        low.update(|low| passed.select(middle + 1, low));
                        high.update(|high| passed.select(high, middle));
                    },
                );
                k.store(orders, slot(from ^ 1, (start & !width) + (i.val() - start) + (low.get() - other)), own);
            });
            k.barrier(Scope::Device);
            run.set(width << 1);
            side.set(from ^ 1);
        },
    );
    line.each(|i| line.finish(i, k.load(orders, 1, slot(side.get(), i.val())).bits(Ty::I32)));
    launch
}
