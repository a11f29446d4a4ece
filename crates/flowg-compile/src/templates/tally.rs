//! Many updates of few elements, as in a histogram. Each workgroup combines its own first, in workgroup memory.

use flowg_ir::{Combiner, ReduceOp};

use super::{Fused, Launch, run_length, scalar, threads};
use crate::fuse::Sink;
use crate::kernel::{Atomic, Elem, Scope, Ty};

/// The fewest updates, in all and for each element of the target, that repay the workgroups' merging.
const LEAST_UPDATES: u32 = 1 << 14;
const LEAST_EACH: u32 = 16;
/// As many copies as workgroup memory has banks keep any two neighbouring threads apart.
const MOST_COPIES: u32 = 32;
const MOST_BYTES: u32 = 32 << 10;

/// The launch, unless the group is no such scatter.
pub(super) fn write(f: &Fused<'_>) -> Option<Launch> {
    let (k, sink) = (f.k, &f.group.branches[0].sink);
    let &Sink::Scatter(_, combiner) = sink else { return None };
    let op = match combiner {
        Combiner::Add => ReduceOp::Sum,
        Combiner::Mul => ReduceOp::Product,
        Combiner::Min => ReduceOp::Min,
        Combiner::Max => ReduceOp::Max,
        _ => return None,
    };
    let (updates, target) = (f.graph.ty(sink.source(f.graph)), f.graph.ty(sink.destination(f.graph)));
    let (dtype, cell) = match target.dtype() {
        dtype if dtype.bytes() == 4 => (dtype, Ty::U32),
        dtype if dtype.bytes() == 8 && f.target.atomics64 => (dtype, Ty::LONG),
        _ => return None,
    };
    let (cells, bits) = (MOST_BYTES.min(f.target.shared_bytes) / cell.bytes(), Ty::Vector(Elem::U32, cell.bytes() / 4));
    let (bins, count) = (f.target.guess(&target.elements()).max(1), f.target.guess_large(&updates.elements()));
    if !f.target.workgroup_barriers || bins > cells || count < LEAST_UPDATES.max(LEAST_EACH * bins) {
        return None;
    }
    let copies = 1 << (cells / bins).min(MOST_COPIES).ilog2();
    // A target that is larger than expected gets the rest of its updates directly.
    let bins = if target.elements().as_const().is_some() { bins } else { cells / copies };
    let (threads, fold) = (threads(f.target, "map.threads", 1024), scalar::Fold::new(k, op, dtype));
    let (thread, own, empty) = (k.threads(threads), k.shared(cell, bins * copies), fold.identity.bits(cell));
    k.share(bins * copies, |slot| own.set(slot, empty));
    k.barrier(Scope::Workgroup);

    let run = updates.shape().last().map_or(1, |last| run_length(last, 4));
    let rounds = updates.elements().ceil_div(&(threads * run).into());
    let groups = rounds.minimum(&(2048 / threads * f.target.compute_units).into());
    let (round, ty) = (k.var(k.group(0).val()), fold.identity.ty());
    k.repeat_while(
        || round.get().lt(f.dim(&rounds).val()),
        || {
            let first = (round.get().index() * threads + thread) * run;
            k.when(first.lt(f.dim(&updates.elements())), || {
                let places: Vec<_> = (0..run).map(|i| f.unflatten(updates.shape(), first + i)).collect();
                f.scatter(sink, &places, |updates| {
                    for &(bin, new) in updates {
                        let is_own =
                            if target.elements().as_const().is_some() { k.constant(Ty::BOOL, 1) } else { bin.lt(bins) };
                        k.when(!is_own, || f.combine(sink, bin, new));
                        k.when(is_own, || match (op, new.is_float()) {
                            (ReduceOp::Sum, false) => _ = own.atomic(Atomic::Add, bin * copies + thread % copies, new),
                            _ => own.update(bin * copies + thread % copies, |old| fold.combine(old.bits(ty), new)),
                        });
                    }
                });
            });
            round.update(|round| round + f.dim(&groups).val());
        },
    );
    k.barrier(Scope::Workgroup);
    k.share(bins, |bin| {
        let parts = (0..copies).map(|copy| own.get(bin * copies + (bin + copy) % copies).bits(ty));
        let total = parts.reduce(|a, b| fold.combine(a, b)).expect("there is a copy");
        k.when(bin.lt(f.dim(&target.elements())) & total.bits(bits).ne(empty.bits(bits)), || {
            f.combine(sink, bin, total)
        });
    });
    Some(Launch::of(groups, 1, 1))
}
