//! How a workgroup's tile is cut, and where its operands lie in workgroup memory.

use super::ring::WIDTHS;
use crate::Target;
use crate::fuse::MAX_BRANCHES;
use crate::kernel::Index;
use crate::weights::UNIT;

/// More workgroup memory than this costs a subgroup's tiles more in occupancy than it gains in depth.
pub(super) const SUBGROUP_ROOM: u32 = 64 << 10;

/// How the operands reach the matrix units.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pipeline {
    /// Each subgroup loads its tiles from one stage. Two would save a barrier a step, but halve its depth, and ran at half
    /// the speed on an H100.
    Staged,
    /// Four subgroups multiply together, straight from one stage, while others are filled.
    Grouped,
    /// Only the left operand is staged, in two stages that take turns.
    Direct,
    /// Only the left operand is staged, as for `Grouped`, and is the right one of a transposed matmul.
    Swapped,
}

/// How one operand reaches its stage.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    /// It is loaded, decoded and stored.
    Registers,
    /// It is copied in the background to the [ring](super::ring), and decoded from there.
    Ring,
    /// It is copied there in the background.
    Copy,
}

/// What there is to know of a matmul before its kernel is written.
#[derive(Clone, Copy)]
pub(super) struct Problem {
    /// Of each expert, if there are several.
    pub(super) rows: u32,
    pub(super) experts: u32,
    /// Of all matmuls and experts together.
    pub(super) columns: u32,
    /// Of each branch, which has tiles of its own.
    pub(super) branches: [u32; MAX_BRANCHES],
    pub(super) depth: u32,
    /// The matmuls whose results meet in one epilogue.
    pub(super) matmuls: u32,
    /// Whether that epilogue has a transcendental function.
    pub(super) is_costly: bool,
    /// The bytes of workgroup memory that are left for the tile.
    pub(super) room: u32,
    /// Whether several workgroups may share a tile.
    pub(super) may_split: bool,
    /// Whether the left operand is [interleaved](crate::fuse::Order::Interleaved).
    pub(super) is_interleaved: bool,
    /// The best routes that the left operand and the weights allow.
    pub(super) routes: [Route; 2],
    /// The most vectors of each of [`WIDTHS`] in a unit of the weights.
    pub(super) entries: [u32; 3],
    /// The most [copies](super::spans::rounds) that a lane makes for a span of them.
    pub(super) span_rounds: u32,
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
    pub(super) pipeline: Pipeline,
    /// Copies of the staged tile.
    pub(super) stages: u32,
    /// Of the left operand and of the weights.
    pub(super) routes: [Route; 2],
    /// Workgroups that each take a part of the depth.
    pub(super) splits: u32,
    /// See [`Kernel::resident`](crate::Kernel::resident).
    pub(super) resident: u32,
}

pub(super) const PLAIN: Shape = Shape {
    height: 0,
    columns: 0,
    depth: UNIT,
    grid: [2, 2],
    slices: 1,
    batch: 8,
    distance: 1,
    pipeline: Pipeline::Staged,
    stages: 1,
    routes: [Route::Registers; 2],
    splits: 1,
    resident: 0,
};

impl Shape {
    pub(super) fn is_grouped(self) -> bool {
        matches!(self.pipeline, Pipeline::Grouped | Pipeline::Swapped)
    }

    /// Whether a step's matmuls may go on into the next step, which takes a stage from the copies.
    pub(super) fn overlaps(self) -> bool {
        self.stages > 3
    }

    /// How many steps ahead the copies start. They go to the stage that the matmuls have left last.
    pub(super) fn ahead(self) -> u32 {
        if self.is_grouped() { self.stages - 1 - u32::from(self.overlaps()) } else { 0 }
    }

    /// The vectors of each width that a thread has in the ring for a step.
    pub(super) fn ring_vectors(self, problem: Problem, threads: u32) -> [u32; 3] {
        if self.pipeline == Pipeline::Swapped {
            return [0, 0, self.columns / self.grid[1] / 16 * problem.span_rounds];
        }
        let left = (self.height * self.depth / 8).div_ceil(threads);
        let weights = problem.matmuls * (self.columns / problem.matmuls * self.depth / UNIT).div_ceil(threads);
        let [left, weights] =
            [(left, 0), (weights, 1)].map(|(tasks, i)| if self.routes[i] == Route::Ring { tasks } else { 0 });
        std::array::from_fn(|i| weights * problem.entries[i] + if WIDTHS[i] == 4 { 2 * left } else { 0 })
    }

    /// The workgroup memory of its stages and its ring.
    pub(super) fn bytes(self, problem: Problem, target: &Target) -> u32 {
        let threads = self.subgroups() * target.subgroup;
        let words: u32 =
            self.ring_vectors(problem, threads).iter().zip(WIDTHS).map(|(count, width)| count * width).sum();
        16 * self.len().max(self.outgoing_len(16)) + 4 * words * threads * self.ahead()
    }

    /// Vectors from one line to the next, of which the odd one spreads lines over the banks; or if it is grouped, from
    /// one block of the depth to the next.
    pub(super) fn stride(self) -> u32 {
        match self.pipeline {
            Pipeline::Grouped => 8 * (self.height + self.columns),
            Pipeline::Swapped => 8 * self.height,
            Pipeline::Staged | Pipeline::Direct => self.depth / 8 + 1,
        }
    }

    /// Where the `piece`-th eight elements of a column of the weights lie for a step. They follow the left operand.
    pub(super) fn weights_place<'k>(self, step: Index<'k>, column: Index<'k>, piece: Index<'k>) -> Index<'k> {
        if !self.is_grouped() {
            return self.place(step, column + self.height, piece);
        }
        let stage = step % self.stages * (self.len() / self.stages);
        stage + piece / 8 * self.stride() + piece % 8 * self.columns + column + 8 * self.height
    }

    /// The same for a line of the left operand.
    pub(super) fn place<'k>(self, step: Index<'k>, line: Index<'k>, piece: Index<'k>) -> Index<'k> {
        let stage = step % self.stages * (self.len() / self.stages);
        if !self.is_grouped() {
            return stage + line * self.stride() + piece;
        }
        let swizzled = ((piece % 8).val() ^ (line % 8).val()).below(8);
        stage + piece / 8 * self.stride() + line * 8 + swizzled
    }

    /// Vectors in all stages.
    pub(super) fn len(self) -> u32 {
        let strides = match self.pipeline {
            Pipeline::Staged => self.height + self.columns,
            Pipeline::Grouped | Pipeline::Swapped => self.depth / 64,
            Pipeline::Direct => self.height,
        };
        self.stages * strides * self.stride()
    }

    /// Vectors of sums that are on their way out at once, for matrix tiles of so many rows.
    pub(super) fn outgoing_len(self, rows: u32) -> u32 {
        match self.pipeline {
            Pipeline::Swapped => self.slices * self.height * (self.columns / 4 + 1),
            _ => self.subgroups() * rows * (self.columns / self.grid[1] / 4 + 1),
        }
    }

    pub(super) fn workgroups(self, problem: Problem) -> u32 {
        let across = problem.branches.iter().map(|columns| (columns * problem.matmuls).div_ceil(self.columns)).sum();
        problem.rows.div_ceil(self.height).saturating_mul(across).saturating_mul(self.splits * problem.experts)
    }

    /// The steps of each workgroup.
    pub(super) fn steps(self, problem: Problem) -> u32 {
        problem.depth.div_ceil(self.depth).div_ceil(self.splits)
    }

    /// The sums that each thread holds.
    pub(super) fn sums(self, target: &Target) -> u32 {
        self.height * self.columns / (self.grid[0] * self.grid[1] * target.subgroup)
    }

    pub(super) fn subgroups(self) -> u32 {
        self.grid[0] * self.grid[1] * self.slices
    }
}
