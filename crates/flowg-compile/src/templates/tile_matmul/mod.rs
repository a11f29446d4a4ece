//! A matrix times packed weights on cooperative matrices: the kernel that decides the speed of a prompt.
//!
//! Both operands pass through workgroup memory as halves, and the weights are decoded on the way. Each step first
//! requests the next step's data, then multiplies, and only then stages what has arrived.
//!
//! There is one copy of the tile. Two would save a barrier a step, but halve its depth, and ran at half the speed on an
//! H100.
//!
//! An element of the left operand may be too large for an f16, which shows as sums that are not finite. The workgroup
//! then starts again, and takes the elements in two [`Band`]s.

use flowg_ir::{DType, Dim, Op, UnaryOp, Value};

use super::packed::{LEVEL_PAIRS, Packed};
use super::routing::{self, Routed};
use super::{Fused, Launch, known};
use crate::Target;
use crate::fuse::Branch;
use crate::kernel::{Builtin, Index, Role, Scope, Shared, Ty, Val, Var};
use crate::weights::UNIT;

/// Which elements of the left operand a pass over the depth takes.
enum Band {
    All,
    /// Those from [`LARGE`] up, divided by [`SCALE`]. An f16 then holds all up to 3.5e13 with its full precision.
    Large,
    Small,
    None,
}

const LARGE: f32 = 32_768.0;
const SCALE: f32 = (1 << 29) as f32;

/// How a workgroup's tile is cut.
#[derive(Clone, Copy)]
struct Shape {
    height: u32,
    /// Columns of all of a branch's products together.
    columns: u32,
    /// Elements of the depth that one step takes.
    depth: u32,
    /// Subgroups down and across.
    grid: [u32; 2],
    /// Runs of results that a lane has under way together.
    batch: u32,
}

impl Shape {
    /// Vectors from one line to the next; the odd one spreads lines over the banks.
    fn stride(self) -> u32 {
        self.depth / 8 + 1
    }

    /// Vectors in the staged tile.
    fn len(self) -> u32 {
        (self.height + self.columns) * self.stride()
    }

    /// The largest tile that still gives most compute units work.
    fn choose(
        [rows, columns, depth]: [u32; 3],
        products: u32,
        is_costly: bool,
        room: u32,
        [m, n, side]: [u32; 3],
        target: &Target,
    ) -> Self {
        let shape = |[down, across]: [u32; 2]| Self {
            height: down * m,
            columns: across * n,
            depth: UNIT,
            grid: [2, 2],
            batch: 8,
        };
        let groups = |s: &Self| rows.div_ceil(s.height).saturating_mul(columns.div_ceil(s.columns));
        let suits = |s: &Self| {
            let mostly_used = s.columns < 2 * columns && s.height < 2 * rows.max(2 * m);
            // The smallest tile of all reads so much that it is worth leaving half the units idle to avoid it.
            let enough = if s.height == 2 * m { target.compute_units / 2 } else { target.compute_units * 2 / 3 };
            16 * s.len() <= room && mostly_used && groups(s) >= enough
        };
        // A shallow product is mostly epilogue, which wants many threads rather than many sums in each.
        let largest = if depth <= 16 * side { 1 } else { 0 };
        let shapes = [[8, 8], [4, 8], [8, 4], [4, 4], [2, 4]].map(shape);
        let usual = shapes.into_iter().skip(largest).find(suits).unwrap_or(shape([2, 2]));
        let mut shape = Self {
            height: target.tuned("tile_matmul.height", usual.height),
            columns: target.tuned("tile_matmul.columns", usual.columns),
            ..usual
        };
        // A workgroup that has a compute unit to itself hides its latency with more subgroups and deeper steps.
        let (alone, roomy) = (groups(&shape) <= target.compute_units, 8 * target.subgroup <= target.max_threads);
        let across = if alone && roomy { 4 } else { 2 };
        // So does one that spends as long on an activation as on its sums.
        let activates = is_costly && depth <= 32 * side && roomy && !alone;
        // More loads under way in the epilogue take the registers that a second workgroup would need.
        shape.batch = if alone || depth >= 64 * side { 8 } else { 4 };
        shape.grid[0] = target.tuned("tile_matmul.down", if activates { 4 } else { 2 }).min(shape.height / m);
        shape.grid[1] = target.tuned("tile_matmul.across", across).min(shape.columns / (products * n));
        let deepest = match groups(&shape) <= 2 * target.compute_units {
            true => 16 * side,
            false if depth < 64 * side && !activates => 2 * side,
            false => 4 * side,
        };
        while shape.depth < target.tuned("tile_matmul.depth", deepest) {
            let deeper = Self { depth: 2 * shape.depth, ..shape };
            if depth.next_multiple_of(deeper.depth) > depth + depth / 8 || 16 * deeper.len() > room {
                break;
            }
            shape = deeper;
        }
        shape
    }
}

#[derive(Clone, Copy)]
struct TileMatmul<'f, 'k> {
    f: &'f Fused<'k>,
    shape: Shape,
    /// The sides of one cooperative product.
    sides: [u32; 3],
    threads: u32,
    left: Value,
    rows: &'k [Dim],
    /// The left operand's lines, then the weights'. At the end, the sums on their way out.
    tile: Shared<'k>,
    /// In an expert product, the rows that the tile takes.
    routed: Option<Routed<'k>>,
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
    let shape = Shape::choose(
        [f.target.guess(&row_count).div_ceil(experts.unwrap_or(1)), columns, known(depth).next_multiple_of(UNIT)],
        first.anchors.len() as u32,
        has_costly_epilogue(f, first),
        f.target.shared_bytes - reserved,
        sides,
        f.target,
    );
    let subgroups = shape.grid[0] * shape.grid[1];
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

/// Whether a transcendental function follows a branch's products.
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

/// Stages what was fetched.
type Stage<'a> = Box<dyn Fn() + 'a>;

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

    /// Eight elements of the left operand, where in the tile they go, and whether there is such a task.
    fn left_task(&self, step: Index<'k>, round: Index<'k>) -> (Vec<Val<'k>>, Index<'k>, Val<'k>) {
        let (f, shape) = (self.f, self.shape);
        let task = f.k.threads(self.threads) + round * self.threads;
        let (line, piece) = task.div_rem(shape.depth / 8);
        let (outer, _) = self.row(line);
        let depth = f.shape(self.left).last().expect("a matrix has a last axis");
        let floats = f.padded(depth, step * shape.depth + piece * 8, 8, |i| f.along(self.left, &outer, i));
        (floats, line * shape.stride() + piece, task.lt(shape.height * shape.depth / 8))
    }

    fn left_rounds(&self) -> u32 {
        (self.shape.height * self.shape.depth / 8).div_ceil(self.threads)
    }

    fn fetch_left(&self, step: Index<'k>) -> Vec<Stage<'_>> {
        let (f, k) = (self.f, self.f.k);
        let fetch = |round: u32| -> Stage<'_> {
            let (floats, place, exists) = f.rounding(|| self.left_task(step, k.index(round)));
            Box::new(move || k.when(exists, || self.tile.set(place, Val::halves(&floats))))
        };
        (0..self.left_rounds()).map(fetch).collect()
    }

    /// Replaces what this thread has staged of the left operand by its part in a band.
    fn stage_band(&self, step: Index<'k>, band: Val<'k>) {
        let (k, takes_large) = (self.f.k, band.eq(Band::Large as u32));
        k.when(band.ne(Band::All as u32), || {
            k.repeat(self.left_rounds(), |round| {
                let (floats, place, exists) = self.left_task(step, round);
                let part = |&x: &Val<'k>| {
                    x.abs().lt(LARGE).ne(takes_large).select(takes_large.select(x * (1.0 / SCALE), x), 0.0)
                };
                k.when(exists, || self.tile.set(place, Val::halves(&floats.iter().map(part).collect::<Vec<_>>())));
            });
        });
    }

    /// Whether any row of the workgroup has sums that are not finite. Such an element spoils its whole row.
    fn has_overflowed(&self, subgroup: Index<'k>, sums: &[Vec<Var<'k>>]) -> Val<'k> {
        let (k, [m, n, _]) = (self.f.k, self.sides);
        let (origin, stride) = (subgroup * (m * self.outgoing_stride(&sums[0])), n / 4 + 1);
        self.tile.set_rows(origin, stride, Val::sum(sums.iter().map(|strip| strip[0].get())));
        k.barrier(Scope::Subgroup);
        let lanes = self.f.target.subgroup;
        let row = |i: u32| (k.builtin(Builtin::Lane).below(lanes) + i * lanes) % m;
        let is_finite = |i| self.tile.get(origin + row(i) * stride).lane(0).bits(Ty::F32).is_finite();
        let are_finite = (0..m.div_ceil(lanes)).map(is_finite).reduce(|a, b| a & b).expect("a tile has a row");
        k.max_across(self.threads, are_finite.select(k.u32(0), 1)).ne(0)
    }

    /// Runs `multiply` on all elements and, if that overflows, on each band in turn.
    fn in_bands(&self, subgroup: Index<'k>, sums: &[Vec<Var<'k>>], multiply: impl Fn(Val<'k>)) {
        let k = self.f.k;
        if self.f.graph.ty(self.left).dtype() == DType::F16 {
            return multiply(k.u32(Band::All as u32));
        }
        let band = k.var(k.u32(Band::All as u32));
        let pass = || {
            let done = band.get();
            multiply(done);
            band.set(done + 1);
            k.when(done.eq(Band::All as u32), || {
                let has_overflowed = self.has_overflowed(subgroup, sums);
                band.set(has_overflowed.select(k.u32(Band::Large as u32), Band::None as u32));
            });
            let next = band.get();
            k.when(next.eq(Band::Large as u32), || sums.concat().iter().for_each(|sum| sum.update(|s| s.splat(0.0))));
            k.when(next.eq(Band::Small as u32), || sums.concat().iter().for_each(|sum| sum.update(|s| s * SCALE)));
            next.ne(Band::None as u32)
        };
        k.repeat_while(pass, || {});
    }

    /// Vectors from one row of a strip of sums to the next, on their way out.
    fn outgoing_stride(&self, strip: &[Var<'k>]) -> u32 {
        strip.len() as u32 * self.sides[1] / 4 + 1
    }

    /// A thread takes one unit of one line. The products of a branch start at different threads, to share the work.
    fn fetch_weights(&self, weights: &[Packed<'k>], first_row: Index<'k>, step: Index<'k>) -> Vec<Stage<'_>> {
        let (k, shape) = (self.f.k, self.shape);
        let (width, units) = (shape.columns / weights.len() as u32, shape.depth / UNIT);
        let tasks = width * units;
        let mut stages: Vec<Stage<'_>> = Vec::new();
        for (&matrix, product) in weights.iter().zip(0u32..) {
            for round in 0..tasks.div_ceil(self.threads) {
                let task = (k.threads(self.threads) + product * tasks) % self.threads + round * self.threads;
                // Threads with no task fetch another's, which costs less than a branch around the loads.
                let (unit, column) = (task % tasks).div_rem(width);
                // Units past the end of a row meet zeros, so any will do for them.
                let source = (step * units + unit).clamp(matrix.layout.units());
                let fetched = matrix.fetch(matrix.safe_row(first_row + column), source);
                let place = (column + (shape.height + product * width)) * shape.stride() + unit * 4;
                stages.push(Box::new(move || {
                    k.when(task.lt(tasks), || {
                        for i in 0..4 {
                            self.tile.set(place + i, k.vector(&[0, 1, 2, 3].map(|j| fetched.halves(4 * i + j))));
                        }
                    });
                }));
            }
        }
        stages
    }

    fn branch(&self, branch: &Branch, group: Index<'k>) {
        let (f, k, shape, [m, n, side]) = (self.f, self.f.k, self.shape, self.sides);
        let weights = f.weights(branch);
        let width = shape.columns / weights.len() as u32;
        let subgroup = k.builtin(Builtin::Subgroup).below(shape.grid[0] * shape.grid[1]);
        let (down, across) = subgroup.div_rem(shape.grid[1]);
        let (own_height, own_width) = (shape.height / shape.grid[0], width / shape.grid[1]);
        // The staged line at which each of this subgroup's tiles of weights starts, product after product.
        let lines: Vec<_> = (0..weights.len() as u32)
            .flat_map(|product| {
                (0..own_width / n).map(move |j| across * own_width + (shape.height + product * width + j * n))
            })
            .collect();
        let zero = k.constant(Ty::Matrix(Role::Sum, m, n), 0);
        let sums: Vec<Vec<_>> = (0..own_height / m).map(|_| lines.iter().map(|_| k.var(zero)).collect()).collect();

        let first_row = group * width + self.routed.map_or(k.index(0), |routed| routed.expert * f.columns(branch));
        let fetch = |step| [self.fetch_left(step), self.fetch_weights(&weights, first_row, step)].into_iter().flatten();
        let steps = weights[0].layout.columns.div_ceil(shape.depth);
        let multiply_staged = || {
            for piece in (0..shape.depth / 8).step_by(side as usize / 8) {
                let at = |line: Index<'k>| line * shape.stride() + piece;
                let b =
                    lines.iter().map(|&line| self.tile.columns(Ty::Matrix(Role::B, side, n), at(line), shape.stride()));
                let b: Vec<_> = b.collect();
                for (sums, i) in sums.iter().zip(0u32..) {
                    let a = self.tile.rows(Ty::Matrix(Role::A, m, side), at(down * own_height + i * m), shape.stride());
                    sums.iter().zip(&b).for_each(|(sum, &b)| sum.update(|sum| a.mul_add(b, sum)));
                }
            }
        };
        self.in_bands(subgroup, &sums, |band| {
            fetch(k.index(0)).for_each(|stage| stage());
            self.stage_band(k.index(0), band);
            k.barrier(Scope::Workgroup);
            k.repeat(steps, |step| {
                let next = fetch((step + 1).clamp(steps));
                multiply_staged();
                k.barrier(Scope::Workgroup);
                next.for_each(|stage| stage());
                self.stage_band((step + 1).clamp(steps), band);
                k.barrier(Scope::Workgroup);
            });
        });

        for (sums, i) in sums.iter().zip(0u32..) {
            let top = down * own_height + i * m;
            self.finish(branch, subgroup, sums, top, group * width + across * own_width);
        }
    }

    /// Writes a subgroup's strip of tiles. Which lane holds which sum is the driver's secret, so they go through memory.
    fn finish(&self, branch: &Branch, subgroup: Index<'k>, sums: &[Var<'k>], top: Index<'k>, left: Index<'k>) {
        let (f, k, [m, n, _]) = (self.f, self.f.k, self.sides);
        let (products, lanes) = (branch.anchors.len() as u32, f.target.subgroup);
        let (vectors, stride) = (sums.len() as u32 * n / 4 / products, self.outgoing_stride(sums));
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
                    |product: u32| self.tile.get(origin + line * stride + vector + product * vectors).bits(Ty::F32X4);
                let results: Vec<Vec<Val<'k>>> = (0..products).map(|product| read(product).lanes().collect()).collect();
                let (outer, exists) = self.row(top + line);
                (task.lt(m * vectors) & exists, f.prepare(branch, &outer, left + vector * 4, &results))
            };
            (0..batch).map(prepare).collect::<Vec<_>>().into_iter().for_each(|(exists, write)| k.when(exists, write));
        });
        k.barrier(Scope::Subgroup);
    }
}
