//! How a workgroup's tile is cut, and where its operands lie in workgroup memory.

use super::ring::WIDTHS;
use crate::Target;
use crate::kernel::Index;
use crate::weights::UNIT;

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
    /// Whether several workgroups may share a tile.
    pub(super) may_split: bool,
    /// The best routes that the left operand and the weights allow.
    pub(super) routes: [Route; 2],
    /// The most vectors of each of [`WIDTHS`] in a unit of the weights.
    pub(super) entries: [u32; 3],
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
        self.pipeline == Pipeline::Grouped
    }

    /// Whether a step's matmuls may go on into the next step, which takes a stage from the copies.
    pub(super) fn overlaps(self) -> bool {
        self.stages > 3 || self.routes == PLAIN.routes
    }

    /// How many steps ahead the copies start. They go to the stage that the matmuls have left last.
    pub(super) fn ahead(self) -> u32 {
        if self.routes == PLAIN.routes { 0 } else { self.stages - 1 - u32::from(self.overlaps()) }
    }

    /// The vectors of each width that a thread has in the ring for a step.
    pub(super) fn ring_vectors(self, problem: Problem, threads: u32) -> [u32; 3] {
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
        16 * self.len() + 4 * words * threads * self.ahead()
    }

    /// Vectors from one line to the next, of which the odd one spreads lines over the banks; or if it is grouped, from
    /// one block of the depth to the next.
    pub(super) fn stride(self) -> u32 {
        if self.is_grouped() { 8 * (self.height + self.columns) } else { self.depth / 8 + 1 }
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
            Pipeline::Grouped => self.depth / 64,
            Pipeline::Direct => self.height,
        };
        self.stages * strides * self.stride()
    }

    pub(super) fn subgroups(self) -> u32 {
        self.grid[0] * self.grid[1] * self.slices
    }
}
