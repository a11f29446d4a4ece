//! Chooses the pipeline and the tile for a matmul, from its sizes and the device's.

use super::search;
use super::shape::{PLAIN, Pipeline, Problem, Route, SUBGROUP_ROOM, Shape};
use crate::Target;
use crate::kernel::GROUP_ROWS;
use crate::weights::SPAN;

/// The most workgroups that share a tile.
const MOST_SPLITS: u32 = 8;

impl Problem {
    /// The fewest rows that are better off in a tile of [`GROUP_ROWS`] or more than in a direct one.
    fn fewest_grouped(self, target: &Target) -> u32 {
        match (target.group_matmul, self.routes == [Route::Copy; 2]) {
            (true, true) => GROUP_ROWS / 2 + 1,
            (true, false) => GROUP_ROWS,
            (false, _) => GROUP_ROWS + 1,
        }
    }
}

impl Shape {
    /// With as many workgroups to a tile as keep all within `workgroups`, and leave each `least` steps.
    fn split(self, problem: Problem, workgroups: u32, least: u32, target: &Target) -> Self {
        let steps = self.steps(problem);
        let most = (workgroups / self.workgroups(problem).max(1)).min(steps / least).clamp(1, MOST_SPLITS);
        let most = if problem.may_split { target.tuned("tile_matmul.splits", most) } else { 1 };
        Self { splits: steps.div_ceil(steps.div_ceil(most)), ..self }
    }

    pub(super) fn choose(problem: Problem, sides: [u32; 3], target: &Target) -> Self {
        let mut shape = search::swapped(problem, target)
            .or_else(|| Self::direct(problem, target))
            .or_else(|| Self::for_groups(problem, target))
            .or_else(|| Self::for_few_rows(problem, sides, target))
            .or_else(|| search::staged(problem, target))
            .unwrap_or_else(|| Self::for_subgroups(problem, sides, target));
        if shape.routes.contains(&Route::Registers) {
            shape.distance = target.tuned("tile_matmul.distance", shape.distance);
        }
        shape
    }

    /// The tile whose weights go straight to the matrix units, if the rows are few.
    fn direct(problem: Problem, target: &Target) -> Option<Self> {
        let suits = target.has_open_tiles()
            && problem.rows <= target.tuned("tile_matmul.direct_rows", problem.fewest_grouped(target) - 1)
            && problem.depth.next_multiple_of(SPAN) <= problem.depth + problem.depth / 8;
        let height = problem.rows.clamp(1, 64).next_multiple_of(16);
        // The wider the tile, the fewer workgroups read all of the left operand.
        let is_wide = height > 16 || problem.columns >= 64 * target.compute_units;
        let columns = target.tuned("tile_matmul.columns", if is_wide { 128 } else { 64 });
        let shape = |[across, slices]: [u32; 2]| {
            let across = target.tuned("tile_matmul.across", across).min(columns / (16 * problem.matmuls));
            let slices = target.tuned("tile_matmul.slices", slices).min(problem.depth.div_ceil(SPAN));
            let (grid, depth, pipeline) = ([1, across], slices * SPAN, Pipeline::Direct);
            let resident = if height <= 32 { 16 / (across * slices).max(1) } else { 0 };
            Self { height, columns, depth, grid, slices, pipeline, stages: 2, resident, ..PLAIN }
        };
        let fits =
            |s: &Self| 16 * s.len() <= problem.room && (1..=16).contains(&s.subgroups()) && columns <= 64 * s.grid[1];
        let shape = [[4, 2], [8, 1]].map(shape).into_iter().find(fits).filter(|_| suits)?;
        let shape = shape.split(problem, 2 * target.compute_units, 2, target);
        (2 * shape.workgroups(problem) >= target.compute_units || target.tuning.contains_key("tile_matmul.direct_rows"))
            .then_some(shape)
    }

    /// The tile for asynchronous matmuls, unless the problem is too small for them.
    fn for_groups(problem: Problem, target: &Target) -> Option<Self> {
        let is_forced = target.tuning.contains_key("tile_matmul.group_rows");
        // Copies hide their latency without the many small workgroups that loads need.
        let only_copies = problem.routes == [Route::Copy; 2];
        let is_large = problem.rows >= target.tuned("tile_matmul.group_rows", problem.fewest_grouped(target))
            && problem.depth >= if only_copies { 64 } else { 128 };
        let fills_device = |s: &Self| s.workgroups(problem) >= target.compute_units * 2 / 3;
        let shape = (target.group_matmul && is_large).then(|| search::grouped(problem, target)).flatten();
        shape.filter(|shape| only_copies || is_forced || fills_device(shape))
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
        let shape = Self { height, columns, depth, grid: [1, across], slices, distance: 2, ..PLAIN };
        let fits = 16 * shape.len() <= problem.room.min(SUBGROUP_ROOM)
            && (1..=target.max_threads).contains(&(shape.subgroups() * target.subgroup));
        let is_deep =
            problem.depth >= 2 * depth && problem.depth.next_multiple_of(depth) <= problem.depth + problem.depth / 8;
        (height <= 2 * m && is_deep && fits).then(|| shape.split(problem, target.compute_units, 2, target))
    }

    /// The largest tile that still gives most compute units work.
    fn for_subgroups(problem: Problem, [m, n, side]: [u32; 3], target: &Target) -> Self {
        let (Problem { rows, columns, depth, .. }, room) = (problem, problem.room.min(SUBGROUP_ROOM));
        let shape = |[down, across]: [u32; 2]| {
            let (height, columns) = (down * m, across * n);
            Self { height, columns, ..PLAIN }
        };
        let suits = |s: &Self| {
            let mostly_used = s.columns < 2 * columns && s.height < 2 * rows.max(2 * m);
            // The smallest tile of all reads so much that it is worth leaving half the units idle to avoid it.
            // A deep matmul leaves almost as many idle, since twice the workgroups would have to take turns.
            let enough = match target.compute_units {
                units if s.height == 2 * m => units / 2,
                units if depth >= 128 * side => units / 2 + 1,
                units => units * 2 / 3,
            };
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
        let is_crowded = target.few_tiles && roomy && shape.height * shape.columns > 16 * m * n * across;
        shape.grid[0] =
            target.tuned("tile_matmul.down", if activates || is_crowded { 4 } else { 2 }).min(shape.height / m);
        shape.grid[1] = target.tuned("tile_matmul.across", across).min(shape.columns / (problem.matmuls * n));
        let deepest = match workgroups <= 2 * target.compute_units {
            true if target.few_tiles => 4 * side,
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
        // Further slices pay for a network's small products. They were not seen to in a prefill.
        let is_network = problem.may_split && problem.routes[1] == Route::Copy;
        let is_latency_bound =
            is_network && alone && depth >= 32 * side && shape.height <= 4 * m && target.subgroup >= 32;
        shape.slices = target.tuned("tile_matmul.slices", 1 + u32::from(is_latency_bound)).min(most_slices).max(1);
        shape.split(problem, target.compute_units, 3, target)
    }
}
