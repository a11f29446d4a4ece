//! How a workgroup's tile is cut, and where its operands lie in workgroup memory.

use crate::Target;
use crate::kernel::{GROUP_ROWS, Index};
use crate::weights::UNIT;

/// More workgroup memory than this costs a subgroup's tiles more in occupancy than it gains in depth.
const SUBGROUP_ROOM: u32 = 64 << 10;
/// Copies of the staged tile under asynchronous matmuls: one is written while two may still be read.
const STAGES: u32 = 3;

/// What there is to know of a matmul before its kernel is written.
#[derive(Clone, Copy)]
pub(super) struct Problem {
    pub(super) rows: u32,
    /// Of all matmuls together.
    pub(super) columns: u32,
    pub(super) depth: u32,
    /// The matmuls whose results meet in one epilogue.
    pub(super) matmuls: u32,
    /// Whether that epilogue has a transcendental function.
    pub(super) is_costly: bool,
    /// The bytes of workgroup memory that are left for the tile.
    pub(super) room: u32,
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) height: u32,
    /// Columns of all of a branch's matmuls together.
    pub(super) columns: u32,
    /// Elements of the depth that one step takes.
    pub(super) depth: u32,
    /// Subgroups down and across.
    pub(super) grid: [u32; 2],
    /// Copies of that grid, which each take a part of a step's depth.
    pub(super) slices: u32,
    /// Runs of results that a lane has under way together.
    pub(super) batch: u32,
    /// How many steps ahead of the one that is multiplied the operands are requested.
    pub(super) distance: u32,
    /// Whether four subgroups multiply together, straight from workgroup memory.
    pub(super) is_grouped: bool,
}

impl Shape {
    /// Vectors from one line to the next, of which the odd one spreads lines over the banks; or if it is grouped, from
    /// one block of the depth to the next.
    pub(super) fn stride(self) -> u32 {
        if self.is_grouped { 8 * (self.height + self.columns) } else { self.depth / 8 + 1 }
    }

    /// Where a line's `piece`-th eight elements lie for a step. The left operand's lines come before the weights'.
    pub(super) fn place<'k>(self, step: Index<'k>, line: Index<'k>, piece: Index<'k>) -> Index<'k> {
        if !self.is_grouped {
            return line * self.stride() + piece;
        }
        let swizzled = ((piece % 8).val() ^ (line % 8).val()).below(8);
        step % STAGES * (self.len() / STAGES) + piece / 8 * self.stride() + line * 8 + swizzled
    }

    /// Vectors in the staged tile.
    pub(super) fn len(self) -> u32 {
        self.stride() * if self.is_grouped { STAGES * self.depth / 64 } else { self.height + self.columns }
    }

    pub(super) fn subgroups(self) -> u32 {
        self.grid[0] * self.grid[1] * self.slices
    }

    pub(super) fn workgroups(self, problem: Problem) -> u32 {
        problem.rows.div_ceil(self.height).saturating_mul(problem.columns.div_ceil(self.columns))
    }

    pub(super) fn choose(problem: Problem, sides: [u32; 3], target: &Target) -> Self {
        let grouped = target.group_matmul.then(|| Self::for_groups(problem, sides, target)).flatten();
        let mut shape = grouped
            .or_else(|| Self::for_few_rows(problem, sides, target))
            .unwrap_or_else(|| Self::for_subgroups(problem, sides, target));
        shape.distance = target.tuned("tile_matmul.distance", shape.distance);
        shape
    }

    /// The tile for asynchronous matmuls that should take the least time, unless the problem is too small for them.
    fn for_groups(problem: Problem, [m, ..]: [u32; 3], target: &Target) -> Option<Self> {
        let shape = |[height, columns]: [u32; 2]| {
            let (height, columns) =
                (target.tuned("tile_matmul.height", height), target.tuned("tile_matmul.columns", columns));
            let across = target.tuned("tile_matmul.across", if height == GROUP_ROWS && columns >= 128 { 2 } else { 1 });
            let depth = target.tuned("tile_matmul.depth", 64);
            Self {
                height,
                columns,
                depth,
                grid: [height / m, across],
                batch: 4,
                slices: 1,
                distance: 2,
                is_grouped: true,
            }
        };
        let fits = |s: &Self| {
            let sums = s.height * s.columns / (s.subgroups() * target.subgroup);
            s.height >= GROUP_ROWS
                && s.depth >= 64
                && s.columns >= 16 * s.grid[1] * problem.matmuls
                && 16 * s.len() <= problem.room
                && s.subgroups() * target.subgroup * (sums + 64) <= 1 << 16
                && sums <= 128
        };
        // A step takes as long as its sums and its staging do together, and a compute unit takes its tiles in turn.
        let time = |s: &Self| {
            let step = s.height * s.columns + 96 * s.height + 48 * s.columns;
            u64::from(s.workgroups(problem).div_ceil(target.compute_units)) * u64::from(step)
        };
        let is_large = problem.rows >= target.tuned("tile_matmul.group_rows", GROUP_ROWS) && problem.depth >= 128;
        let shapes = [[128, 256], [128, 128], [64, 256], [64, 128], [128, 64], [64, 64]].map(shape);
        shapes.into_iter().filter(|shape| is_large && fits(shape)).min_by_key(time)
    }

    /// With few rows, as when several sequences decode, the time goes into reading the weights. Narrow, deep tiles whose
    /// subgroups share out the depth keep many loads under way.
    fn for_few_rows(problem: Problem, [m, n, side]: [u32; 3], target: &Target) -> Option<Self> {
        let height = problem.rows.max(1).next_multiple_of(m);
        let is_wide = problem.columns > 2 * n * target.compute_units;
        let columns = target.tuned("tile_matmul.columns", if is_wide { 4 * n } else { 2 * n });
        let across = target.tuned("tile_matmul.across", 2).min(columns / (problem.matmuls * n));
        let depth = target.tuned("tile_matmul.depth", 16 * side);
        let slices = target.tuned("tile_matmul.slices", 4).min(depth / side);
        let shape =
            Self { height, columns, depth, grid: [1, across], slices, batch: 8, distance: 2, is_grouped: false };
        let fits = 16 * shape.len() <= problem.room.min(SUBGROUP_ROOM)
            && (1..=target.max_threads).contains(&(shape.subgroups() * target.subgroup));
        let is_deep =
            problem.depth >= 2 * depth && problem.depth.next_multiple_of(depth) <= problem.depth + problem.depth / 8;
        (height <= 2 * m && is_deep && fits).then_some(shape)
    }

    /// The largest tile that still gives most compute units work.
    fn for_subgroups(problem: Problem, [m, n, side]: [u32; 3], target: &Target) -> Self {
        let (Problem { rows, columns, depth, .. }, room) = (problem, problem.room.min(SUBGROUP_ROOM));
        let shape = |[down, across]: [u32; 2]| {
            let (height, columns) = (down * m, across * n);
            Self { height, columns, depth: UNIT, grid: [2, 2], batch: 8, slices: 1, distance: 1, is_grouped: false }
        };
        let suits = |s: &Self| {
            let mostly_used = s.columns < 2 * columns && s.height < 2 * rows.max(2 * m);
            // The smallest tile of all reads so much that it is worth leaving half the units idle to avoid it.
            let enough = if s.height == 2 * m { target.compute_units / 2 } else { target.compute_units * 2 / 3 };
            16 * s.len() <= room && mostly_used && s.workgroups(problem) >= enough
        };
        // A shallow matmul is mostly epilogue, which wants many threads rather than many sums in each.
        let largest = if depth <= 16 * side { 1 } else { 0 };
        let shapes = [[8, 8], [4, 8], [8, 4], [4, 4], [2, 4]].map(shape);
        let usual = shapes.into_iter().skip(largest).find(suits).unwrap_or(shape([2, 2]));
        let mut shape = Self {
            height: target.tuned("tile_matmul.height", usual.height),
            columns: target.tuned("tile_matmul.columns", usual.columns),
            ..usual
        };
        // A workgroup that has a compute unit to itself hides its latency with more subgroups and deeper steps.
        let workgroups = shape.workgroups(problem);
        let (alone, roomy) = (workgroups <= target.compute_units, 8 * target.subgroup <= target.max_threads);
        let across = if alone && roomy { 4 } else { 2 };
        // So does one that spends as long on an activation as on its sums.
        let activates = problem.is_costly && depth <= 32 * side && roomy && !alone;
        // More loads under way in the epilogue take the registers that a second workgroup would need.
        shape.batch = if alone || depth >= 64 * side { 8 } else { 4 };
        shape.grid[0] = target.tuned("tile_matmul.down", if activates { 4 } else { 2 }).min(shape.height / m);
        shape.grid[1] = target.tuned("tile_matmul.across", across).min(shape.columns / (problem.matmuls * n));
        let deepest = match workgroups <= 2 * target.compute_units {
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
        let most_slices = (shape.depth / side).min(target.max_threads / target.subgroup / shape.subgroups());
        shape.slices = target.tuned("tile_matmul.slices", 1).min(most_slices).max(1);
        shape
    }
}
