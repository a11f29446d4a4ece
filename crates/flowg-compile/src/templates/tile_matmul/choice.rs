//! Chooses the pipeline and the tile for a matmul, from its sizes and the device's.

use super::direct::SPAN;
use super::shape::{PLAIN, Pipeline, Problem, Route, Shape};
use crate::Target;
use crate::kernel::GROUP_ROWS;

/// More workgroup memory than this costs a subgroup's tiles more in occupancy than it gains in depth.
const SUBGROUP_ROOM: u32 = 64 << 10;
/// The most workgroups that share a tile.
const MOST_SPLITS: u32 = 8;

impl Shape {
    fn workgroups(self, problem: Problem) -> u32 {
        let tiles = problem.rows.div_ceil(self.height).saturating_mul(problem.columns.div_ceil(self.columns));
        tiles.saturating_mul(self.splits)
    }

    /// The steps of each workgroup.
    fn steps(self, problem: Problem) -> u32 {
        problem.depth.div_ceil(self.depth).div_ceil(self.splits)
    }

    /// With as many workgroups to a tile as keep all within `workgroups`, and leave each `least` steps.
    fn split(self, problem: Problem, workgroups: u32, least: u32, target: &Target) -> Self {
        let steps = self.steps(problem);
        let most = (workgroups / self.workgroups(problem).max(1)).min(steps / least).clamp(1, MOST_SPLITS);
        let most = if problem.may_split { target.tuned("tile_matmul.splits", most) } else { 1 };
        Self { splits: steps.div_ceil(steps.div_ceil(most)), ..self }
    }

    pub(super) fn choose(problem: Problem, sides: [u32; 3], target: &Target) -> Self {
        let mut shape = Self::direct(problem, target)
            .or_else(|| target.group_matmul.then(|| Self::for_groups(problem, sides, target)).flatten())
            .or_else(|| Self::for_few_rows(problem, sides, target))
            .unwrap_or_else(|| Self::for_subgroups(problem, sides, target));
        if shape.routes.contains(&Route::Registers) {
            shape.distance = target.tuned("tile_matmul.distance", shape.distance);
        }
        shape
    }

    /// The tile whose weights go straight to the matrix units, if the rows are few.
    fn direct(problem: Problem, target: &Target) -> Option<Self> {
        let suits = target.has_open_tiles()
            && problem.rows <= target.tuned("tile_matmul.direct_rows", if target.group_matmul { 63 } else { 64 })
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

    /// The tile for asynchronous matmuls that should take the least time, unless the problem is too small for them.
    fn for_groups(problem: Problem, [m, ..]: [u32; 3], target: &Target) -> Option<Self> {
        let routes = problem.routes;
        let shape = |([height, columns], is_split): ([u32; 2], bool)| {
            let (height, columns) =
                (target.tuned("tile_matmul.height", height), target.tuned("tile_matmul.columns", columns));
            let across = target.tuned("tile_matmul.across", if height == GROUP_ROWS && columns >= 128 { 2 } else { 1 });
            // A longer step hides more of the loads' latency, if there is room for it.
            let is_deep = height + columns <= 256 && problem.depth >= 2048 && problem.depth.is_multiple_of(128);
            let has_loads = routes.contains(&Route::Registers);
            let depth = target.tuned("tile_matmul.depth", if is_deep && has_loads { 128 } else { 64 });
            let (grid, distance) = ([height / m, across], if has_loads { 2 } else { 1 });
            let shape = Self { height, columns, depth, grid, distance, pipeline: Pipeline::Grouped, routes, ..PLAIN };
            let shape = shape.split(problem, if is_split { target.compute_units } else { 0 }, 8, target);
            let within = |room: u32| {
                (3..=6).rev().map(|stages| Self { stages, ..shape }).find(|s| s.bytes(problem, target) <= room)
            };
            // Where workgroups take turns, a second one multiplies during the epilogue of the first.
            let may_pair =
                !has_loads && height * columns <= 128 * 128 && shape.workgroups(problem) > target.compute_units;
            let paired =
                within(problem.room / 2 - 1024).filter(|_| may_pair).map(|shape| Self { resident: 2, ..shape });
            let shape = paired.or_else(|| within(problem.room)).unwrap_or(Self {
                stages: 3,
                routes: PLAIN.routes,
                distance: 2,
                ..shape
            });
            Self { stages: target.tuned("tile_matmul.stages", shape.stages), batch: 4, ..shape }
        };
        let fits = |s: &Self| {
            let sums = s.height * s.columns / (s.subgroups() * target.subgroup);
            s.height >= GROUP_ROWS
                && s.depth >= 64
                && s.columns >= 16 * s.grid[1] * problem.matmuls
                && s.bytes(problem, target) <= problem.room
                && s.subgroups() * target.subgroup * (sums + 64) * s.resident.max(1) <= 1 << 16
                && sums <= 128
        };
        // A step takes as long as its sums and its staging do together, and a compute unit takes its tiles in turn.
        let time = |s: &Self| {
            let [left, weights] = s.routes.map(|route| match route {
                Route::Registers => 96,
                Route::Ring => 64,
                Route::Copy => 32,
            });
            let step = (s.height * s.columns + left * s.height + weights * s.columns) * (s.depth / 64);
            let sharing = if s.splits > 1 { 300_000 + 6 * s.height * s.columns * (s.splits + 1) } else { 0 };
            let epilogue = s.height * s.columns * if s.resident > 1 { 3 } else { 6 };
            let tile = u64::from(step) * u64::from(s.steps(problem)) + u64::from(sharing + epilogue);
            u64::from(s.workgroups(problem).div_ceil(target.compute_units)) * tile
        };
        let is_large = problem.rows >= target.tuned("tile_matmul.group_rows", GROUP_ROWS) && problem.depth >= 128;
        let fills_device = |s: &Self| {
            // Copies hide their latency without the many small workgroups that loads need.
            let share = if s.routes.contains(&Route::Registers) || problem.depth < 512 { 4 } else { 3 };
            6 * s.workgroups(problem) >= share * target.compute_units
                || target.tuning.contains_key("tile_matmul.group_rows")
        };
        let tiles = [[128, 256], [128, 128], [64, 256], [64, 128], [128, 64], [64, 64]];
        let shapes = tiles.into_iter().flat_map(|tile| [(tile, false), (tile, true)]).map(shape);
        shapes.filter(|shape| is_large && fits(shape)).min_by_key(time).filter(fills_device)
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
        // Further slices pay for a network's small products. They were not seen to in a prefill.
        let is_network = problem.may_split && problem.routes[1] == Route::Copy;
        let is_latency_bound =
            is_network && alone && depth >= 32 * side && shape.height <= 4 * m && target.subgroup >= 32;
        shape.slices = target.tuned("tile_matmul.slices", 1 + u32::from(is_latency_bound)).min(most_slices).max(1);
        shape.split(problem, target.compute_units, 3, target)
    }
}
