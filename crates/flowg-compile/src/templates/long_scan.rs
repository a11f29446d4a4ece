//! A scan in two passes: each workgroup totals its stretch, and then runs over it from the total of those before.

use flowg_ir::Op;

use super::stretch::{Stretch, Stretches};
use super::{Fused, Launch, run_length, scalar, threads};
use crate::Region;
use crate::kernel::{Access, Elem, Index, Ty, Val};

pub(super) const PASSES: usize = 2;
/// Neighbours that a thread takes together.
const RUN: u32 = 4;

pub(super) fn write<'k>(f: &Fused<'k>) -> Launch {
    let (k, node) = (f.k, f.anchor().1);
    let &Op::Scan { op, axis } = node.op() else { unreachable!("the anchor is a scan") };
    let fold = scalar::Fold::new(k, op, f.graph.ty(node.operands()[0]).dtype());
    let (threads, rows) = (threads(f.target, "long_scan.threads", 256), f.target.tuned("long_scan.rows", 4));
    let (thread, all) = (k.threads(threads), Stretches::new(f, axis, threads * rows * RUN));
    let (ty, combine) = (fold.identity.ty(), |a, b| fold.combine(a, b));
    let totals = k.buffer(if f.pass == 0 { Access::Write } else { Access::Read });
    let slot = |stretch: &Stretch<'_, 'k>, number: Index<'k>| stretch.line * f.dim(&all.count) + number;

    let start = |tile: Index<'k>, row: u32| tile + (thread + row * threads) * RUN;
    // The running folds within one of this thread's runs.
    let running = |stretch: &Stretch<'_, 'k>, first: Index<'k>| {
        let whole = run_length(&all.len, RUN);
        let (mut folds, count) = (Vec::<Val<'k>>::new(), f.dim(&all.len) / whole);
        for i in 0..RUN {
            let number = (first + i) / whole;
            let element = fold.enter(stretch.element(number.clamp(count) * whole + i % whole));
            let element = number.lt(count).select(element, fold.identity);
            folds.push(folds.last().map_or(element, |&before| combine(before, element)));
        }
        folds
    };
    let mut launch = all.each(|stretch| {
        let total = k.var(fold.identity);
        let of_workgroup = || k.across(threads, [total.get()], |[a], [b]| [combine(a, b)])[0];
        if f.pass == 0 {
            stretch.tiles(|tile| {
                let runs = (0..rows).map(|row| running(&stretch, start(tile, row))[RUN as usize - 1]);
                total.set(combine(total.get(), runs.reduce(combine).expect("a tile has a row")));
            });
            let words = of_workgroup().bits(Ty::Vector(Elem::U32, ty.bytes() / 4));
            return k.when(thread.lt(1), || k.store(totals, slot(&stretch, stretch.number), words));
        }
        k.repeat(stretch.number.div_ceil(threads), |round| {
            let earlier = round * threads + thread;
            let add =
                || total.update(|sum| combine(sum, k.load(totals, ty.bytes() / 4, slot(&stretch, earlier)).bits(ty)));
            k.when(earlier.lt(stretch.number), add);
        });
        total.set(of_workgroup());
        stretch.tiles(|tile| {
            let runs: Vec<_> = (0..rows).map(|row| running(&stretch, start(tile, row))).collect();
            let lasts: Vec<_> = runs.iter().map(|run| run[RUN as usize - 1]).collect();
            for ((run, [before, whole]), row) in runs.iter().zip(k.before(&lasts, fold.identity, combine)).zip(0..) {
                let before = combine(total.get(), before);
                stretch.finish(start(tile, row), run.iter().map(|&own| fold.leave(combine(before, own))).collect());
                total.update(|total| combine(total, whole));
            }
        });
    });
    launch.scratch.push((Region::Registers, &all.lines * &all.count * i64::from(ty.bytes())));
    launch
}
