//! Sorts a short line in one pass: each element counts those that come before it. The work is quadratic, but it is spread
//! over the whole device and has a single barrier, which is what the choice of experts or of a token waits for.

use flowg_ir::{Dim, Op};

use super::reduce::rank;
use super::{Fused, Launch, known, threads};
use crate::kernel::{Scope, Ty, Val};

/// The longest line.
const LONGEST: u32 = 4096;
/// The most comparisons, in all lines together, that beat merging.
const MOST_WORK: u64 = 1 << 28;

/// The axis that is sorted, its length, and the other axes.
fn sizes(f: &Fused<'_>) -> (usize, Dim, Vec<Dim>) {
    let node = f.anchor().1;
    let &Op::Sort { axis, .. } = node.op() else { unreachable!("the anchor is a sort") };
    let mut others = f.shape(node.operands()[0]).to_vec();
    (axis, others.remove(axis), others)
}

pub(super) fn applies(f: &Fused<'_>) -> bool {
    let (_, len, others) = sizes(f);
    let lines = u64::from(f.target.guess(&others.iter().product()));
    let fits = |len: i64| {
        (2..=LONGEST.min(f.target.shared_bytes / 4).into()).contains(&len) && lines * (len * len) as u64 <= MOST_WORK
    };
    len.as_const().is_some_and(fits)
        && lines < 1 << 16
        && f.graph.ty(f.anchor().1.operands()[0]).dtype().bytes() <= 4
        && f.target.subgroup > 1
}

pub(super) fn write(f: &Fused<'_>) -> Launch {
    let (k, (branch, node), (axis, len, others)) = (f.k, f.anchor(), sizes(f));
    let (len, descending) = (known(&len), matches!(node.op(), Op::Sort { descending: true, .. }));
    let (threads, lanes) =
        (threads(f.target, "reduce.threads", 256), (len / 16).next_power_of_two().min(f.target.subgroup));
    let (parts, lines) = (len.div_ceil(threads / lanes), others.iter().product::<Dim>());
    let (launch, group) = Launch::line(k, &lines * i64::from(parts));
    let (line, part) = group.div_rem(parts);
    let (own, lane) = (part * threads + k.threads(threads)).div_rem(lanes);
    let outer = f.unflatten(&others, line.clamp(f.dim(&lines)));
    let place = |i| [&outer[..axis], &[i], &outer[axis..]].concat();

    let keys = k.shared(Ty::U32, len);
    k.share(len, |i| {
        let key = rank(f.at(node.operands()[0], &place(i)));
        keys.set(i, if descending { !key } else { key });
    });
    k.barrier(Scope::Workgroup);

    let (key, before) = (keys.get(own.clamp(len)), k.var(k.u32(0)));
    k.repeat(len.div_ceil(4 * lanes), |round| {
        let precedes = |i: u32| {
            let other = (round * 4 + i) * lanes + lane;
            let theirs = keys.get(other.clamp(len));
            (other.lt(len) & (theirs.lt(key) | theirs.eq(key) & other.lt(own))).select(k.u32(1), 0)
        };
        before.update(|before| before + Val::sum((0..4).map(precedes)));
    });
    let place = place(k.sum_across(lanes, before.get()).index());
    let (last, outer) = place.split_last().expect("there is an axis");
    let writes = line.lt(f.dim(&lines)) & own.lt(len) & lane.lt(1);
    k.when(writes, || f.finish(branch, outer, *last, &[vec![own.val().bits(Ty::I32)]]));
    launch
}
