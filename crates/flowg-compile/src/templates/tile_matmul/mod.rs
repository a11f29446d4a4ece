//! A matrix times packed weights on matrix tiles: the kernel that decides the speed of a prefill.
//!
//! Both operands pass through workgroup memory as halves, and the weights are decoded on the way. Their loads run some
//! steps ahead of the multiplication.
//!
//! Where each subgroup multiplies by itself there is one copy of the tile. Two would save a barrier a step, but halve its
//! depth, and ran at half the speed on an H100. Asynchronous matmuls have three, and run while the next is staged.

mod bands;
mod shape;
mod staging;

use flowg_ir::{Dim, Op, UnaryOp, Value};

use shape::{Problem, Shape};
use staging::{Operands, Queue};

use super::packed::LEVEL_PAIRS;
use super::routing::{self, Routed};
use super::{Fused, Launch, known};
use crate::fuse::Branch;
use crate::kernel::{Builtin, GROUP_ROWS, Index, Role, Scope, Shared, Ty, Val, Var};
use crate::weights::UNIT;

#[derive(Clone, Copy)]
struct TileMatmul<'f, 'k> {
    f: &'f Fused<'k>,
    shape: Shape,
    /// The sides of one cooperative matmul.
    sides: [u32; 3],
    threads: u32,
    left: Value,
    rows: &'k [Dim],
    /// The left operand's lines, then the weights'. At the end, the sums on their way out.
    tile: Shared<'k>,
    /// In an expert matmul, the rows that the tile takes.
    routed: Option<Routed<'k>>,
}

/// A subgroup's part of the workgroup's tile.
struct Share<'k> {
    subgroup: Index<'k>,
    /// Which part of each step's depth it takes.
    slice: Index<'k>,
    /// The staged line at which its left operand starts.
    top: Index<'k>,
    /// The staged line at which each of its tiles of weights starts, matmul after matmul.
    lines: Vec<Index<'k>>,
    /// Strips of tiles, one below the other.
    sums: Vec<Vec<Var<'k>>>,
    /// The runs of neighbours among `lines`.
    runs: usize,
}

pub(super) fn write<'k>(f: &Fused<'k>) -> Launch {
    let (k, (first, node)) = (f.k, f.anchor());
    let left = node.operands()[0];
    let (depth, rows) = f.shape(left).split_last().expect("a matrix has a last axis");
    let row_count: Dim = rows.iter().cloned().product();
    let columns = f.group.branches.iter().flat_map(|branch| f.weights(branch)).map(|matrix| matrix.layout.rows).sum();
    let sides = f.target.matrix.expect("chosen only for targets with matrices");
    let experts = matches!(node.op(), Op::ExpertMatMul(_)).then(|| known(&f.shape(node.operands()[1])[0]));
    let reserved = 64 + 4 * LEVEL_PAIRS * f.level_tables().len() as u32 + experts.map_or(0, |_| routing::SHARED_BYTES);
    let problem = Problem {
        rows: f.target.guess(&row_count).div_ceil(experts.unwrap_or(1)),
        columns,
        depth: known(depth).next_multiple_of(UNIT),
        matmuls: first.anchors.len() as u32,
        is_costly: has_costly_epilogue(f, first),
        room: f.target.shared_bytes - reserved,
    };
    let shape = Shape::choose(problem, sides, f.target);
    let subgroups = shape.subgroups();
    let outgoing = subgroups * sides[0] * (shape.columns / shape.grid[1] / 4 + 1);
    let tile = k.shared(Ty::U32X4, outgoing.max(shape.len()));
    let matmul = TileMatmul { f, shape, sides, threads: subgroups * f.target.subgroup, left, rows, tile, routed: None };
    k.threads(matmul.threads);
    f.stage_levels();
    let count = |branch| f.columns(branch).div_ceil(shape.columns / first.anchors.len() as u32);
    let multiply = |routed| {
        let mut start = 0;
        for branch in &f.group.branches {
            let group = k.group(1).val() - start;
            k.when(group.lt(count(branch)), || TileMatmul { routed, ..matmul }.branch(branch, group.index()));
            start += count(branch);
        }
    };
    let [down, batches] = match experts {
        Some(_) => routing::each_tile(f, matmul.threads, shape.height, |routed| multiply(Some(routed))),
        None => {
            multiply(None);
            [row_count.ceil_div(&shape.height.into()), 1.into()]
        }
    };
    // Workgroups that start together share weights.
    Launch::of(down, f.group.branches.iter().map(count).sum::<u32>(), batches)
}

/// Whether a transcendental function follows a branch's matmuls.
fn has_costly_epilogue(f: &Fused<'_>, branch: &Branch) -> bool {
    use UnaryOp::{Erf, Exp, Sigmoid, Tanh};
    let (mut values, mut seen) = (vec![branch.sink.source(f.graph)], vec![]);
    while let Some(value) = values.pop() {
        let follows = |node: &usize| !branch.anchors.contains(node) && !seen.contains(node);
        let Some(number) = f.graph.producer_index(value).filter(follows).filter(|_| !f.is_read(value)) else {
            continue;
        };
        if matches!(f.node(number).op(), Op::Unary(Erf | Exp | Sigmoid | Tanh) | Op::Silu) {
            return true;
        }
        seen.push(number);
        values.extend(f.node(number).operands());
    }
    false
}

impl<'k> TileMatmul<'_, 'k> {
    /// The coordinates of the row in a line of the tile, or of another if it has none, and whether it has one.
    fn row(&self, line: Index<'k>) -> (Vec<Index<'k>>, Val<'k>) {
        let (row, exists) = match self.routed {
            Some(routed) => (routed.row(line), routed.has(line)),
            None => {
                let (row, count) =
                    (self.f.k.group(0) * self.shape.height + line, self.f.dim(&self.rows.iter().product()));
                (row.clamp(count), row.lt(count))
            }
        };
        (self.f.unflatten(self.rows, row), exists)
    }

    /// Vectors from one row of a strip of sums to the next, on their way out.
    fn outgoing_stride(&self, strip: &[Var<'k>]) -> u32 {
        strip.len() as u32 * self.sides[1] / 4 + 1
    }

    /// Adds a staged step's products to a subgroup's sums, or starts to.
    fn multiply(&self, share: &Share<'k>, step: Index<'k>) {
        let (Share { top, lines, sums, .. }, shape, [m, n, side]) = (share, self.shape, self.sides);
        if shape.is_grouped {
            let start = |line| shape.place(step, line, self.f.k.index(0));
            for (sums, lines) in sums[0].chunks(lines.len() / share.runs).zip(lines.chunks(lines.len() / share.runs)) {
                let operands = [start(*top / GROUP_ROWS * GROUP_ROWS), start(lines[0])];
                self.tile.start_matmul(sums, operands, shape.stride(), shape.depth);
            }
            return;
        }
        let pieces = shape.depth / 8 / shape.slices;
        for piece in (0..pieces).step_by(side as usize / 8) {
            let at = |line: Index<'k>| shape.place(step, line, share.slice * pieces + piece);
            let b = lines.iter().map(|&line| self.tile.columns(Ty::Matrix(Role::B, side, n), at(line), shape.stride()));
            let b: Vec<_> = b.collect();
            for (sums, i) in sums.iter().zip(0u32..) {
                let a = self.tile.rows(Ty::Matrix(Role::A, m, side), at(*top + i * m), shape.stride());
                sums.iter().zip(&b).for_each(|(sum, &b)| sum.update(|sum| a.mul_add(b, sum)));
            }
        }
    }

    /// Returns once no subgroup multiplies any more.
    fn await_all(&self) {
        if self.shape.is_grouped {
            self.f.k.await_matmuls(0);
        }
        self.f.k.barrier(Scope::Workgroup);
    }

    /// Goes through the depth. Each step multiplies what is staged, stages the next, and requests a later one.
    fn steps(&self, operands: &Operands<'_, 'k>, share: &Share<'k>) {
        let (k, shape, steps) = (self.f.k, self.shape, operands.steps());
        let fetch = |step: Index<'k>| operands.fetch(step.clamp(steps));
        let first = fetch(k.index(0));
        let mut queue = Queue::new(&first, shape.distance);
        (1..shape.distance).for_each(|step| queue.push(fetch(k.index(step))));
        operands.stage(k.index(0), &first);
        k.barrier(Scope::Workgroup);

        let mut step = |step: Index<'k>| {
            if shape.is_grouped {
                // The loads go early, since the barrier waits for them. The branch keeps the assembler from moving them.
                self.multiply(share, step);
                queue.push(fetch(step + shape.distance));
                let next = queue.pop();
                k.when((step + 1).lt(steps), || operands.stage(step + 1, &next));
                k.await_matmuls(share.runs as u32);
            } else {
                queue.push(fetch(step + shape.distance));
                self.multiply(share, step);
                k.barrier(Scope::Workgroup);
                operands.stage(step + 1, &queue.pop());
            }
            k.barrier(Scope::Workgroup);
        };
        // The queue's registers take turns, so a round has a step for each set of them.
        let (rounds, rest) = (steps / shape.distance, steps % shape.distance);
        k.repeat(rounds, |round| (0..shape.distance).for_each(|i| step(round * shape.distance + i)));
        (0..rest).for_each(|i| step(k.index(rounds * shape.distance + i)));
        if shape.is_grouped {
            self.await_all();
        }
    }

    /// Adds the sums of the other slices to those of the first.
    fn join_slices(&self, share: &Share<'k>) {
        let (k, [m, n, _], others) = (self.f.k, self.sides, 1..self.shape.slices);
        for strip in share.sums.iter().filter(|_| !others.is_empty()) {
            let stride = self.outgoing_stride(strip);
            let place = |subgroup: Index<'k>, j: u32| subgroup * (m * stride) + j * n / 4;
            strip.iter().zip(0..).for_each(|(sum, j)| self.tile.set_rows(place(share.subgroup, j), stride, sum.get()));
            k.barrier(Scope::Workgroup);
            k.when(share.slice.lt(1), || {
                for (sum, j) in strip.iter().zip(0..) {
                    let of_slice =
                        |slice: u32| place(share.subgroup + slice * self.shape.grid[0] * self.shape.grid[1], j);
                    let parts = others
                        .clone()
                        .map(|slice| self.tile.rows(Ty::Matrix(Role::Sum, m, n), of_slice(slice), stride));
                    sum.update(|own| parts.fold(own, |sum, part| sum + part));
                }
            });
            k.barrier(Scope::Workgroup);
        }
    }

    fn branch(&self, branch: &Branch, group: Index<'k>) {
        let (f, k, shape, [m, n, _]) = (self.f, self.f.k, self.shape, self.sides);
        let weights = f.weights(branch);
        let width = shape.columns / weights.len() as u32;
        let subgroup = k.builtin(Builtin::Subgroup).below(shape.subgroups());
        let (slice, position) = subgroup.div_rem(shape.grid[0] * shape.grid[1]);
        // The subgroups that multiply together are neighbours, and lie one above the other.
        let (down, across) = match shape.is_grouped {
            true => (position % shape.grid[0], position / shape.grid[0]),
            false => position.div_rem(shape.grid[1]),
        };
        let (own_height, own_width) = (shape.height / shape.grid[0], width / shape.grid[1]);
        let lines_of =
            |matmul: u32| (0..own_width / n).map(move |j| across * own_width + (shape.height + matmul * width + j * n));
        let lines: Vec<_> = (0..weights.len() as u32).flat_map(lines_of).collect();
        let zero = k.constant(Ty::Matrix(Role::Sum, m, n), 0);
        let sums = (0..own_height / m).map(|_| lines.iter().map(|_| k.var(zero)).collect()).collect();
        let runs = if shape.grid[1] == 1 { 1 } else { weights.len() };
        let share = Share { subgroup, slice, top: down * own_height, lines, sums, runs };

        let first_row = group * width + self.routed.map_or(k.index(0), |routed| routed.expert * f.columns(branch));
        let operands = Operands { matmul: self, weights, first_row };
        self.steps(&operands, &share);
        self.redo_in_bands(&operands, &share);
        self.join_slices(&share);
        k.when(slice.lt(1), || {
            for (sums, i) in share.sums.iter().zip(0u32..) {
                self.finish(branch, subgroup, sums, share.top + i * m, group * width + across * own_width);
            }
        });
    }

    /// Writes a subgroup's strip of tiles. Which lane holds which sum is the driver's secret, so they go through memory.
    fn finish(&self, branch: &Branch, subgroup: Index<'k>, sums: &[Var<'k>], top: Index<'k>, left: Index<'k>) {
        let (f, k, [m, n, _]) = (self.f, self.f.k, self.sides);
        let (matmuls, lanes) = (branch.anchors.len() as u32, f.target.subgroup);
        let (vectors, stride) = (sums.len() as u32 * n / 4 / matmuls, self.outgoing_stride(sums));
        let origin = subgroup * (m * stride);
        sums.iter().zip(0u32..).for_each(|(sum, j)| self.tile.set_rows(origin + j * n / 4, stride, sum.get()));
        k.barrier(Scope::Subgroup);
        let rounds = (m * vectors).div_ceil(lanes);
        let batch = rounds.min(f.target.tuned("tile_matmul.batch", if lanes < 32 { 1 } else { self.shape.batch }));
        k.repeat(rounds / batch, |i| {
            let prepare = |j: u32| {
                let task = (i * batch + j) * lanes + k.builtin(Builtin::Lane).below(lanes);
                let (line, vector) = task.clamp(m * vectors).div_rem(vectors);
                let read =
                    |matmul: u32| self.tile.get(origin + line * stride + vector + matmul * vectors).bits(Ty::F32X4);
                let results: Vec<Vec<Val<'k>>> = (0..matmuls).map(|matmul| read(matmul).lanes().collect()).collect();
                let (outer, exists) = self.row(top + line);
                (task.lt(m * vectors) & exists, f.prepare(branch, &outer, left + vector * 4, &results))
            };
            (0..batch).map(prepare).collect::<Vec<_>>().into_iter().for_each(|(exists, write)| k.when(exists, write));
        });
        k.barrier(Scope::Subgroup);
    }
}
