//! A vector times packed weights: the kernel that decides the speed of decoding.
//!
//! A workgroup takes some rows of the weights. Neighbouring threads take neighbouring rows, and the threads of one row
//! take its units in turn. The vector is staged in workgroup memory, as 8-bit blocks where the weights have byte codes
//! and the precision allows it. A norm of the vector is folded in: its weights apply while staging, and its scale to
//! the finished sums. The first weights are requested before all that, so their latency hides it.
//!
//! In an expert matmul each vector starts at the rows of its own expert.

use flowg_ir::{Dim, ExpertMatMul, Op, Precision, RmsNorm, Value};

use super::blocks::{self, BLOCK};
use super::packed::{LEVEL_PAIRS, Packed, Unit};
use super::reduce::inverse_rms;
use super::{Fused, Launch, routing, run_length, threads};
use crate::fuse::Branch;
use crate::kernel::{Index, Scope, Shared, Ty, Val, Var};
use crate::weights::{TILE, UNIT};

/// The staged part of the vector.
#[derive(Clone, Copy)]
enum Staged<'k> {
    /// For each block its codes, and its scale with the sum of its elements.
    Bytes {
        codes: Shared<'k>,
        scales: Shared<'k>,
    },
    Floats(Shared<'k>),
}

impl<'k> Staged<'k> {
    fn put(self, block: Index<'k>, x: &[Val<'k>]) {
        match self {
            Self::Floats(floats) => {
                x.chunks(4).zip(0u32..).for_each(|(x, i)| floats.set(block * 4 + i, x[0].k.vector(x)))
            }
            Self::Bytes { codes, scales } => {
                let [quads, scale_and_sum] = blocks::bytes(x);
                codes.set(block, quads);
                scales.set(block, scale_and_sum);
            }
        }
    }

    /// Adds to each sum the dot product of its weights with the `unit`-th staged unit.
    fn accumulate(self, unit: Index<'k>, weights: &[Unit<'k>], sums: &[Var<'k>]) {
        for half in 0..2 {
            let block = unit * 2 + half;
            match self {
                Self::Floats(floats) => {
                    let x: Vec<_> = (0..4).flat_map(|i| floats.get(block * 4 + i).lanes()).collect();
                    for (weights, sum) in weights.iter().zip(sums) {
                        let terms = x.iter().zip(BLOCK * half..);
                        sum.update(|sum| terms.fold(sum, |sum, (&x, e)| weights.element(e).mul_add(x, sum)));
                    }
                }
                Self::Bytes { codes, scales } => {
                    let (x, pair) = (codes.get(block), scales.get(block));
                    let (x_scale, x_sum) = (pair.lane(0), pair.lane(1));
                    for (weights, sum) in weights.iter().zip(sums) {
                        let (quads, affine) = weights.bytes(half);
                        let dot = blocks::dot(quads, x) * x_scale;
                        let dot = if affine.zero == 0.0 { dot } else { x_sum.mul_add(-affine.zero, dot) };
                        let scaled = dot.mul_add(affine.scale, sum.get());
                        sum.set(affine.offset.map_or(scaled, |offset| x_sum.mul_add(offset, scaled)));
                    }
                }
            }
        }
    }
}

struct Matvec<'f, 'k> {
    f: &'f Fused<'k>,
    threads: u32,
    /// Rows of the weights that a workgroup takes.
    rows: u32,
    /// Units that each thread takes from one staging of the vector.
    steps: u32,
    /// Stagings that the vector needs.
    phases: u32,
    depth: u32,
    vector: Value,
    /// Which row of the input the vector is.
    outer: Vec<Index<'k>>,
    /// The weights and epsilon of a folded norm.
    norm: Option<(Value, f32)>,
    staged: Staged<'k>,
    /// Each matmul's partial sums, one per thread, then the norm's.
    partials: Shared<'k>,
}

pub(super) fn write(f: &Fused<'_>) -> Launch {
    let (k, target, (_, node)) = (f.k, f.target, f.anchor());
    let weights: Vec<_> = f.group.branches.iter().map(|branch| f.weights(branch)).collect();
    let (depth, units) = (weights[0][0].layout.columns, weights[0][0].layout.units());
    let as_bytes = target.integer_dot
        && matches!(
            node.op(),
            Op::MatMul { precision: Precision::Reduced, .. }
                | Op::ExpertMatMul(ExpertMatMul { precision: Precision::Reduced, .. })
        )
        && weights.iter().flatten().all(|matrix| matrix.layout.has_byte_codes());

    // Every workgroup stages the whole vector, so there should be no more of them than the device runs at once.
    let threads =
        threads(target, "matvec.threads", 512).min(units.next_power_of_two().max(4) * TILE).max(target.subgroup);
    let groups = |rows: u32| f.group.branches.iter().map(move |branch| f.columns(branch).div_ceil(rows));
    let vectors = node.operands().get(2).map_or(1, |&experts| target.guess(&f.graph.ty(experts).elements()).max(1));
    let room = target.compute_units * target.tuned("matvec.resident", 1024) / threads / vectors;
    let mut rows = TILE;
    while rows < threads.min(target.tuned("matvec.rows", 128)) && groups(rows).sum::<u32>() > room {
        rows *= 2;
    }
    let slices = threads / rows;
    k.expect_resident(target.tuned("matvec.resident", 1024).max(1024) / threads);

    let partials = threads * (weights.iter().map(Vec::len).max().unwrap_or(1) as u32 + 1);
    let unit_bytes = if as_bytes { 2 * (BLOCK + 8) } else { 4 * UNIT };
    let tables = if as_bytes { f.level_tables().len() as u32 * LEVEL_PAIRS } else { 0 };
    let (books, book_bytes) = f.books_within(target.shared_bytes / 2);
    let tables = tables + book_bytes / 4;
    f.reserve_books(books);
    let most_steps = (target.shared_bytes.saturating_sub(4 * (partials + tables)) / (unit_bytes * slices)).max(1);
    let phases = units.div_ceil(slices * most_steps);
    let steps = units.div_ceil(slices * phases);
    let blocks = 2 * steps * slices;
    let staged = match as_bytes {
        true => Staged::Bytes { codes: k.shared(Ty::U32X4, blocks), scales: k.shared(Ty::F32X2, blocks) },
        false => Staged::Floats(k.shared(Ty::F32X4, 4 * blocks)),
    };

    let norm = f.group.norm.map(|norm| f.node(norm));
    let vector = norm.unwrap_or(node).operands()[0];
    let norm = norm.and_then(|norm| match norm.op() {
        Op::RmsNorm(RmsNorm { epsilon, .. }) => Some((norm.operands()[1], epsilon.get())),
        _ => None,
    });
    let (_, input_rows) = f.shape(vector).split_last().expect("a matrix has a last axis");
    let outer = f.unflatten(input_rows, k.group(1));
    let partials = k.shared(Ty::F32, partials);
    let matvec = Matvec { f, threads, rows, steps, phases, depth, vector, outer, norm, staged, partials };

    if as_bytes {
        k.threads(threads);
        f.stage_levels();
    }
    let mut start = 0;
    for (branch, count) in f.group.branches.iter().zip(groups(rows)) {
        let group = k.group(0).val() - start;
        k.when(group.lt(count), || matvec.branch(branch, group.index()));
        start += count;
    }
    Launch::of(start, input_rows.iter().cloned().product::<Dim>(), 1)
}

impl<'k> Matvec<'_, 'k> {
    fn branch(&self, branch: &Branch, group: Index<'k>) {
        let (f, k) = (self.f, self.f.k);
        let weights = f.weights(branch);
        let (thread, slices, units) = (k.threads(self.threads), self.threads / self.rows, weights[0].layout.units());
        let (slice, row) = thread.div_rem(self.rows);
        let own_row = |(matrix, &anchor): (&Packed<'k>, &usize)| {
            let first = match f.node(anchor) {
                node if matches!(node.op(), Op::ExpertMatMul(_)) => {
                    routing::expert(f, node, &self.outer) * f.columns(branch)
                }
                _ => k.index(0),
            };
            matrix.safe_row(first + group * self.rows + row)
        };
        let rows: Vec<_> = weights.iter().zip(&branch.anchors).map(own_row).collect();
        let sums: Vec<_> = weights.iter().map(|_| k.var(k.f32(0.0))).collect();
        let squares = k.var(k.f32(0.0));

        let words: u32 = weights.iter().map(|matrix| matrix.layout.unit_words()).sum();
        let batch = (f.target.tuned("matvec.words", 32) / words).clamp(1, self.steps);
        k.repeat(self.phases, |phase| {
            let origin = phase * (self.steps * slices);
            // Units past the end meet zeros in the vector, so any weights will do for them.
            let fetch = |first: Index<'k>, count: u32| -> Vec<(Index<'k>, Vec<Unit<'k>>)> {
                let fetch = |unit| {
                    (
                        unit,
                        weights.iter().zip(&rows).map(|(w, &row)| w.fetch(row, (origin + unit).clamp(units))).collect(),
                    )
                };
                (0..count).map(|i| fetch((first + i) * slices + slice)).collect()
            };
            let consume = |fetched: Vec<(Index<'k>, Vec<Unit<'k>>)>| {
                fetched.iter().for_each(|(unit, weights)| self.staged.accumulate(*unit, weights, &sums));
            };
            let early = fetch(k.index(0), batch);
            f.stage_books(branch);
            k.share(2 * self.steps * slices, |block| self.stage(block, origin * 2 + block, squares));
            k.barrier(Scope::Workgroup);
            consume(early);
            k.repeat(self.steps / batch - 1, |round| consume(fetch(round * batch + batch, batch)));
            consume(fetch(k.index(self.steps / batch * batch), self.steps % batch));
            if self.phases > 1 {
                k.barrier(Scope::Workgroup);
            }
        });

        // Threads of one subgroup add up first, so that few partial sums are left for the few threads that finish.
        let width = f.target.subgroup.max(self.rows);
        let (parts, squares_at) = (self.threads / width, self.threads * sums.len() as u32);
        for (sum, matmul) in sums.iter().zip(0..) {
            let sum = k.across_strides(self.rows, sum.get(), |a, b| a + b);
            let place = thread / width * self.rows + thread % self.rows + matmul * self.threads;
            k.when((thread % width).lt(self.rows), || self.partials.set(place, sum));
        }
        if self.norm.is_some() {
            let (part, lane) = thread.div_rem(f.target.subgroup);
            let squares = k.sum_across(f.target.subgroup, squares.get());
            k.when(lane.lt(1), || self.partials.set(part + squares_at, squares));
        }
        k.barrier(Scope::Workgroup);

        let run = run_length(&f.columns(branch).into(), 2);
        k.when(thread.lt(self.rows / run), || {
            let scale =
                self.norm.map(|(_, epsilon)| inverse_rms(self.squares(squares_at), k.index(self.depth), epsilon));
            let total = |matmul: u32, i: u32| {
                let first = thread * run + i + matmul * self.threads;
                let sum = Val::sum((0..parts).map(|part| self.partials.get(first + part * self.rows)));
                scale.map_or(sum, |scale| sum * scale)
            };
            let results: Vec<_> = (0..sums.len() as u32).map(|p| (0..run).map(|i| total(p, i)).collect()).collect();
            f.finish(branch, &self.outer, group * self.rows + thread * run, &results);
        });
    }

    /// The sum of the subgroups' partial sums that start at `first`. Many at once would spill.
    fn squares(&self, first: u32) -> Val<'k> {
        const RUN: u32 = 32;
        let (k, parts) = (self.f.k, self.threads / self.f.target.subgroup);
        let run =
            |start: Index<'k>| Val::sum((0..parts.min(RUN)).map(|part| self.partials.get(start + (first + part))));
        if parts <= RUN {
            return run(k.index(0));
        }
        let total = k.var(k.f32(0.0));
        k.repeat(parts / RUN, |i| total.update(|total| total + run(i * RUN)));
        total.get()
    }

    /// Stages the vector's `source`-th block as the `block`-th.
    fn stage(&self, block: Index<'k>, source: Index<'k>, squares: Var<'k>) {
        let (f, depth) = (self.f, self.depth.into());
        let mut x = f.padded(&depth, source * BLOCK, BLOCK, |i| f.along(self.vector, &self.outer, i));
        if let Some((weights, _)) = self.norm {
            squares.update(|squares| x.iter().fold(squares, |squares, &x| x.mul_add(x, squares)));
            x = x
                .into_iter()
                .zip(f.padded(&depth, source * BLOCK, BLOCK, |i| f.at(weights, &[i])))
                .map(|(x, w)| x * w)
                .collect();
        }
        self.staged.put(block, &x);
    }
}
