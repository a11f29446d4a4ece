//! A matrix times packed weights on matrix tiles: the kernel that decides the speed of a prefill.
//!
//! The operands pass through workgroup memory as halves, and the weights are decoded on the way. Their loads run some steps
//! ahead of the multiplication. [`Pipeline`] has the ways of doing that.

mod bands;
mod choice;
mod direct;
mod queue;
mod results;
mod ring;
mod search;
mod shape;
mod spans;
mod staging;
mod swapped;

use flowg_ir::{DType, Dim, Op, UnaryOp, Value};

use direct::Direct;
use queue::Queue;
use results::Split;
use ring::{Ring, WIDTHS};
use shape::{Pipeline, Problem, Route, Shape};
use staging::Operands;
use swapped::Swapped;

use super::packed::{LEVEL_PAIRS, Packed};
use super::routing::{self, Routed};
use super::{Fused, Launch, known};
use crate::fuse::{Branch, Order};
use crate::kernel::{Builtin, GROUP_ROWS, Index, Role, Scope, Shared, Ty, Val, Var};
use crate::weights::{Format, UNIT};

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
    ring: Ring<'k>,
    split: Option<Split>,
}

/// A subgroup's part of the workgroup's tile.
struct Share<'k> {
    subgroup: Index<'k>,
    /// Which part of each step's depth it takes.
    slice: Index<'k>,
    /// The staged line at which its left operand starts.
    top: Index<'k>,
    /// The column of each matmul's part of the tile at which it starts.
    left: Index<'k>,
    /// The staged column at which each of its tiles of weights starts, matmul after matmul.
    lines: Vec<Index<'k>>,
    /// Strips of tiles, one below the other. [Swapped](Pipeline::Swapped), each tile is transposed.
    sums: Vec<Vec<Var<'k>>>,
    /// The runs of neighbours among `lines`.
    runs: usize,
}

pub(super) fn write<'k>(f: &Fused<'k>) -> Launch {
    let (k, (first, node)) = (f.k, f.anchor());
    let left = node.operands()[0];
    let (depth, rows) = f.shape(left).split_last().expect("a matrix has a last axis");
    let row_count: Dim = rows.iter().cloned().product();
    let all_weights = || f.group.branches.iter().flat_map(|branch| f.weights(branch));
    let columns = all_weights().map(|matrix| matrix.layout.rows).sum();
    let sides = f.target.matrix.expect("chosen only for targets with matrices");
    let experts = matches!(node.op(), Op::ExpertMatMul(_)).then(|| known(&f.shape(node.operands()[1])[0]));
    // The first part is for the workgroup's votes.
    let reserved = 320 + 4 * LEVEL_PAIRS * f.level_tables().len() as u32 + experts.map_or(0, |_| routing::SHARED_BYTES);
    let (books, book_bytes) = f.books_within(f.target.shared_bytes / 4);
    let is_halves = |matrix: Packed<'_>| matrix.layout.format == Format::Dense(DType::F16);
    let entries = |matrix: Packed<'_>, width| {
        matrix.layout.planes.iter().filter(|plane| plane.bytes.div_ceil(4) == width).count() as u32
    };
    let problem = Problem {
        rows: f.target.guess(&row_count).div_ceil(experts.unwrap_or(1)),
        experts: experts.unwrap_or(1),
        columns,
        branches: std::array::from_fn(|i| f.group.branches.get(i).map_or(0, |branch| f.columns(branch))),
        depth: known(depth).next_multiple_of(UNIT),
        matmuls: first.anchors.len() as u32,
        is_costly: has_costly_epilogue(f, first),
        room: f.target.shared_bytes - reserved - book_bytes,
        may_split: experts.is_none() && row_count.as_const().is_some() && f.target.coherent_workgroups,
        is_interleaved: f.order(left) == Order::Interleaved,
        routes: [left_route(f, left), if all_weights().all(is_halves) { Route::Copy } else { Route::Ring }],
        span_rounds: all_weights().map(|matrix| spans::rounds(matrix.layout)).max().unwrap_or(0),
        entries: WIDTHS.map(|width| all_weights().map(|matrix| entries(matrix, width)).max().unwrap_or(0)),
    };
    let shape = Shape::choose(problem, sides, f.target);
    let subgroups = shape.subgroups();
    let tile = k.shared(Ty::U32X4, shape.outgoing_len(sides[0]).max(shape.len()));
    let count = |branch| f.columns(branch).div_ceil(shape.columns / first.anchors.len() as u32);
    let across = f.group.branches.iter().map(count).sum::<u32>();
    let (threads, split) = (subgroups * f.target.subgroup, (shape.splits > 1).then(|| Split::new(k, across)));
    let ring = Ring::new(k, shape.ring_vectors(problem, threads), shape.ahead(), threads);
    let matmul = TileMatmul { f, shape, sides, threads, left, rows, tile, routed: None, ring, split };
    k.threads(threads);
    k.expect_resident(shape.resident);
    f.stage_levels();
    // Not earlier: a group matmul's operands must be in the first array.
    f.reserve_books(books);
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
            [row_count.ceil_div(&shape.height.into()), shape.splits.into()]
        }
    };
    let scratch = split.map_or(vec![], |split| split.scratch(&down, shape.splits * shape.height * shape.columns));
    // Workgroups that start together share weights.
    Launch { scratch, ..Launch::of(down, across, batches) }
}

/// The best route that the way in which the left operand lies in memory allows.
fn left_route(f: &Fused<'_>, left: Value) -> Route {
    let (depth, rows) = f.shape(left).split_last().expect("a matrix has a last axis");
    let outer = f.unflatten(rows, f.k.group(0).clamp(f.dim(&rows.iter().product())));
    let eight = || f.rounding(|| f.padded(depth, f.k.group(1) * 8, 8, |i| f.along(left, &outer, i)));
    let are_copies = || (Val::halves(&eight()).is_copy(), eight().chunks(4).all(|four| Val::words_of(four).is_copy()));
    match f.target.group_matmul.then(|| f.k.aside(are_copies)) {
        Some((true, _)) => Route::Copy,
        Some((_, true)) => Route::Ring,
        _ => Route::Registers,
    }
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

    /// Adds a staged step's products to a subgroup's sums, or starts to.
    fn multiply(&self, share: &Share<'k>, step: Index<'k>) {
        let (Share { top, lines, sums, .. }, shape, [m, n, side]) = (share, self.shape, self.sides);
        if shape.is_grouped() {
            let first = self.f.k.index(0);
            for (sums, lines) in sums[0].chunks(lines.len() / share.runs).zip(lines.chunks(lines.len() / share.runs)) {
                let operands = [
                    shape.place(step, *top / GROUP_ROWS * GROUP_ROWS, first),
                    shape.weights_place(step, lines[0], first),
                ];
                self.tile.start_matmul(sums, operands, [shape.stride(), shape.columns], shape.depth);
            }
            return;
        }
        let pieces = shape.depth / 8 / shape.slices;
        for piece in (0..pieces).step_by(side as usize / 8) {
            let at = |line: Index<'k>| shape.place(step, line, share.slice * pieces + piece);
            let b = lines
                .iter()
                .map(|&line| self.tile.columns(Ty::Matrix(Role::B, side, n), at(line + shape.height), shape.stride()));
            let b: Vec<_> = b.collect();
            for (sums, i) in sums.iter().zip(0u32..) {
                let a = self.tile.rows(Ty::Matrix(Role::A, m, side), at(*top + i * m), shape.stride());
                sums.iter().zip(&b).for_each(|(sum, &b)| sum.update(|sum| a.mul_add(b, sum)));
            }
        }
    }

    /// Returns once no subgroup multiplies any more.
    fn await_all(&self) {
        if self.shape.is_grouped() {
            self.f.k.await_matmuls(0);
        }
        self.f.k.barrier(Scope::Workgroup);
    }

    /// Goes through the depth. Each step multiplies what is staged, stages the next, and requests a later one.
    fn steps(&self, operands: &Operands<'_, 'k>, share: &Share<'k>) {
        let (k, shape, steps, ahead) = (self.f.k, self.shape, operands.steps, self.shape.ahead());
        let fetch = |step: Index<'k>| operands.fetch(step.clamp(steps), Route::Registers);
        let first = fetch(k.index(0));
        let mut queue = Queue::new(&first, shape.distance);
        (1..shape.distance).for_each(|step| queue.push(fetch(k.index(step))));
        operands.start_first_copies(ahead);
        operands.stage(k.index(0), first);
        k.barrier(Scope::Workgroup);

        // The queue's registers take turns, so an iteration has a step for each set of them.
        k.repeat_unrolled(steps, shape.distance, |step| {
            let goes_on = (step + 1).lt(steps);
            if shape.is_grouped() {
                let decodes = shape.routes != [Route::Copy; 2];
                if !decodes {
                    self.multiply(share, step);
                }
                queue.push(fetch(step + shape.distance));
                k.when((step + ahead).lt(steps), || operands.start_copies(step + ahead));
                k.await_copies(ahead - 1);
                // Half of the subgroups decode first, while the others keep the matrix units busy.
                let (next, decodes_first) = (queue.pop(), !share.subgroup.lt(4));
                k.when(goes_on & decodes_first, || operands.stage(step + 1, next.clone()));
                if decodes {
                    self.multiply(share, step);
                }
                k.when(goes_on & !decodes_first, || operands.stage(step + 1, next));
                k.await_matmuls(if shape.overlaps() { share.runs as u32 } else { 0 });
            } else {
                queue.push(fetch(step + shape.distance));
                self.multiply(share, step);
                k.barrier(Scope::Workgroup);
                // A branch keeps an assembler from waiting for this step's loads before it multiplies.
                let (next, stages) = (queue.pop(), if shape.distance > 1 { k.constant(Ty::BOOL, 1) } else { goes_on });
                k.when(stages, || operands.stage(step + 1, next));
            }
            k.barrier(Scope::Workgroup);
        });
        if shape.is_grouped() {
            self.await_all();
        }
    }

    fn branch(&self, branch: &Branch, group: Index<'k>) {
        let (f, k, shape, [m, n, _]) = (self.f, self.f.k, self.shape, self.sides);
        let weights = f.weights(branch);
        if weights.iter().any(|matrix| matrix.book.is_some()) {
            f.stage_books(branch);
            k.barrier(Scope::Workgroup);
        }
        let width = shape.columns / weights.len() as u32;
        let subgroup = k.builtin(Builtin::Subgroup).below(shape.subgroups());
        let (slice, position) = subgroup.div_rem(shape.grid[0] * shape.grid[1]);
        // The subgroups that multiply together are neighbours, and lie one above the other.
        let (down, across) = match shape.is_grouped() {
            true => (position % shape.grid[0], position / shape.grid[0]),
            false => position.div_rem(shape.grid[1]),
        };
        let (own_height, own_width) = (shape.height / shape.grid[0], width / shape.grid[1]);
        let lines_of = |matmul: u32| (0..own_width / n).map(move |j| across * own_width + (matmul * width + j * n));
        let lines: Vec<_> = (0..weights.len() as u32).flat_map(lines_of).collect();
        let zero = k.constant(Ty::Matrix(Role::Sum, m, n), 0);
        let sums = (0..own_height / m).map(|_| lines.iter().map(|_| k.var(zero)).collect()).collect();
        let runs = if shape.grid[1] == 1 { 1 } else { weights.len() };
        let share = Share { subgroup, slice, top: down * own_height, left: across * own_width, lines, sums, runs };

        let first_row = group * width + self.routed.map_or(k.index(0), |routed| routed.expert * f.columns(branch));
        let steps = weights[0].layout.columns.div_ceil(shape.depth).div_ceil(shape.splits);
        let first_step = if shape.splits > 1 { k.group(2).val().below(shape.splits) * steps } else { k.index(0) };
        let operands = Operands { matmul: self, weights, first_row, first_step, steps };
        match shape.pipeline {
            Pipeline::Direct => Direct { operands: &operands, share: &share }.steps(),
            Pipeline::Swapped => Swapped(Direct { operands: &operands, share: &share }).steps(),
            Pipeline::Staged | Pipeline::Grouped => self.steps(&operands, &share),
        }
        self.redo_in_bands(&operands, &share);
        self.finish(branch, &share, group * width);
    }
}
