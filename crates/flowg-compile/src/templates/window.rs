//! A short reduction with many results, along an axis that is not the last: a depthwise convolution or a pool.
//!
//! A thread takes a run of channels at some neighbouring places, whose windows share most of their loads.

use flowg_ir::{Dim, Op};

use super::{Fused, Launch, independent_threads, known, run_length, scalar};
use crate::kernel::{Index, Var};

/// The most elements in a window.
const LONGEST: i64 = 1024;
/// The most of them that one iteration of the loop takes.
const UNROLLED: u32 = 24;
/// The most places that a thread takes.
const PLACES: u32 = 7;

/// The largest divisor of `number` up to `most`.
fn divisor(number: u32, most: u32) -> u32 {
    (1..=most.max(1)).rfind(|&divisor| number.is_multiple_of(divisor)).expect("one divides all")
}

pub(super) fn applies(f: &Fused<'_>) -> bool {
    let node = f.anchor().1;
    let (&Op::Reduce { axis, .. }, shape) = (node.op(), f.shape(node.operands()[0])) else { return false };
    let results = f.target.guess(&f.graph.ty(node.results()[0]).elements());
    axis + 1 < shape.len()
        && shape[axis].as_const().is_some_and(|len| (1..=LONGEST).contains(&len))
        && (results >= 128 * f.target.compute_units
            || shape[axis].as_const() <= Some(UNROLLED.into())
            || !f.target.workgroup_barriers)
}

pub(super) fn write<'k>(f: &Fused<'k>) -> Launch {
    let (k, (branch, node)) = (f.k, f.anchor());
    let (&Op::Reduce { op, axis }, &[input]) = (node.op(), node.operands()) else { unreachable!("it is a reduction") };
    let (len, shape) = (known(&f.shape(input)[axis]), f.shape(node.results()[0]));
    let (channels, outer) = shape.split_last().expect("the reduced axis is not the last");
    let run = run_length(channels, 4);
    // More places to a thread save loads, as long as there are threads enough.
    let spare = f.target.guess(&shape.iter().product()) / run / (256 * f.target.compute_units);
    let most = f.target.tuned("reduce.places", if f.target.workgroup_barriers { spare.min(PLACES) } else { 2 });
    let places = outer.last().and_then(Dim::as_const).map_or(1, |width| divisor(width as u32, most));

    let runs = channels.floor_div(&run.into());
    let tasks = outer.iter().product::<Dim>().floor_div(&places.into()) * &runs;
    let threads = independent_threads(f.target);
    let (launch, group) = Launch::line(k, tasks.ceil_div(&threads.into()));
    let task = group * threads + k.threads(threads);
    k.when(task.lt(f.dim(&tasks)), || {
        let (first, channel) = task.div_rem(f.dim(&runs));
        let rows: Vec<_> = (0..places).map(|place| f.unflatten(outer, first * places + place)).collect();
        let fold = scalar::Fold::new(k, op, f.graph.ty(input).dtype());
        let totals: Vec<Vec<_>> = rows.iter().map(|_| (0..run).map(|_| k.var(fold.identity)).collect()).collect();
        let element = |row: &[Index<'k>], lane: u32, tap: Index<'k>| {
            let mut at = [row, &[channel * run + lane]].concat();
            at.insert(axis, tap);
            fold.enter(f.at(input, &at))
        };
        // Whole vectors of a group's channels, or else a row of the window.
        let divisors = (1..=UNROLLED).filter(|&divisor| len.is_multiple_of(divisor));
        let unrolled = divisors.max_by_key(|divisor| (divisor.is_multiple_of(4), *divisor)).expect("one divides all");
        k.repeat(len / unrolled, |round| {
            for (row, totals) in rows.iter().zip(&totals) {
                let folded = |(total, lane): (&Var<'k>, u32)| {
                    let elements = (0..unrolled).map(|tap| element(row, lane, round * unrolled + tap));
                    elements.fold(total.get(), |total, element| fold.combine(total, element))
                };
                let values = k.together(totals.iter().zip(0..).map(folded).collect());
                totals.iter().zip(values).for_each(|(total, value)| total.set(value));
            }
        });
        for (row, totals) in rows.iter().zip(&totals) {
            f.finish(branch, row, channel * run, &[totals.iter().map(|total| fold.leave(total.get())).collect()]);
        }
    });
    launch
}
