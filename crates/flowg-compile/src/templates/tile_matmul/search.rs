//! Chooses among many tiles by an estimate of their time. Its factors were fitted on an H200, to matmuls of many sizes.

use super::shape::{PLAIN, Pipeline, Problem, Route, SUBGROUP_ROOM, Shape};
use crate::Target;
use crate::kernel::GROUP_ROWS;
use crate::weights::SPAN;

/// The registers of a compute unit, for each lane of a subgroup.
const REGISTERS: u32 = 2048;
/// What a driver keeps of each workgroup's share of workgroup memory.
const RESERVED_BYTES: u32 = 1024;

/// The name of a parameter, the values to try, and how a shape takes one.
type Axis<'a> = (&'a str, &'a [u32], fn(&mut Shape, u32));

/// `base` with every combination of the axes' values. An axis that is tuned has that one alone.
fn combinations(base: Shape, axes: &[Axis<'_>], target: &Target) -> Vec<Shape> {
    axes.iter().fold(vec![base], |shapes, &(name, values, set)| {
        let values = target.tuning.get(name).map_or(values, std::slice::from_ref);
        let with = |mut shape: Shape, value: u32| {
            set(&mut shape, value);
            shape
        };
        shapes.into_iter().flat_map(|shape| values.iter().map(move |&value| with(shape, value))).collect()
    })
}

fn heights(values: &[u32]) -> Axis<'_> {
    ("tile_matmul.height", values, |shape, height| shape.height = height)
}

fn columns(values: &[u32]) -> Axis<'_> {
    ("tile_matmul.columns", values, |shape, columns| shape.columns = columns)
}

fn depths(values: &[u32]) -> Axis<'_> {
    ("tile_matmul.depth", values, |shape, depth| shape.depth = depth)
}

fn across(values: &[u32]) -> Axis<'_> {
    ("tile_matmul.across", values, |shape, across| shape.grid[1] = across)
}

fn slices(values: &[u32]) -> Axis<'_> {
    ("tile_matmul.slices", values, |shape, slices| shape.slices = slices)
}

struct Search<'a> {
    problem: Problem,
    target: &'a Target,
}

/// How a device gets through a shape's workgroups.
struct Load {
    /// The workgroups of the busiest compute unit.
    turns: f32,
    /// How many times it takes as many of them as fit at once.
    waves: f32,
    steps: f32,
    /// Thousands of sums in a tile.
    sums: f32,
    /// The runs of four results that each thread writes.
    runs: f32,
}

impl Search<'_> {
    /// The shape with each way to share its tiles among workgroups.
    fn splits(&self, shape: Shape) -> Vec<Shape> {
        let mut all =
            combinations(shape, &[("tile_matmul.splits", &[1, 2, 3, 4, 6, 8], |s, n| s.splits = n)], self.target);
        let steps = shape.steps(self.problem);
        for shape in &mut all {
            let most = if self.problem.may_split { shape.splits.min(steps.div_ceil(2)) } else { 1 };
            shape.splits = steps.div_ceil(steps.div_ceil(most));
        }
        all.dedup_by_key(|shape| shape.splits);
        all
    }

    /// The shape with as many stages as leave room for `resident` workgroups, if a thread's sums and `spare` further
    /// registers do.
    fn with_stages(&self, shape: Shape, resident: u32, least: u32, spare: u32) -> Option<Shape> {
        let most = self.target.tuned("tile_matmul.stages", (shape.steps(self.problem) + 2).min(6)).max(least);
        let mut deepest_first = (least..=most).rev().map(|stages| Shape { stages, resident, ..shape });
        let has_registers = resident * shape.subgroups() * (shape.sums(self.target) + spare) <= REGISTERS;
        let fits = |s: &Shape| s.bytes(self.problem, self.target) + RESERVED_BYTES <= self.problem.room / resident;
        deepest_first.find(fits).filter(|_| has_registers)
    }

    /// Whether each subgroup gets whole tiles of each matmul, and no more sums than its registers hold.
    fn is_whole(&self, s: &Shape) -> bool {
        s.height.is_multiple_of(16 * s.grid[0])
            && s.columns.is_multiple_of(16 * s.grid[1] * self.problem.matmuls)
            && s.sums(self.target) <= 128
            && s.subgroups() * self.target.subgroup <= self.target.max_threads.min(512)
    }

    fn load(&self, s: &Shape, resident: u32) -> Load {
        let turns = s.workgroups(self.problem).div_ceil(self.target.compute_units);
        Load {
            turns: turns as f32,
            waves: turns.div_ceil(resident) as f32,
            steps: s.steps(self.problem) as f32,
            sums: (s.height * s.columns) as f32 / 1024.0,
            runs: s.sums(self.target) as f32 / 4.0,
        }
    }

    /// The first of the shapes that take the fewest nanoseconds.
    fn fastest(shapes: impl Iterator<Item = Shape>, time: impl Fn(&Shape) -> f32) -> Option<Shape> {
        shapes.map(|shape| (shape, time(&shape))).min_by(|a, b| a.1.total_cmp(&b.1)).map(|(shape, _)| shape)
    }
}

/// The transposed tile, if the left operand is interleaved.
pub(super) fn swapped(problem: Problem, target: &Target) -> Option<Shape> {
    if !problem.is_interleaved {
        return None;
    }
    let search = Search { problem, target };
    let base = Shape { grid: [1, 1], routes: [Route::Copy, Route::Ring], pipeline: Pipeline::Swapped, ..PLAIN };
    let axes = [heights(&[128, 64, 48, 32, 16]), columns(&[256, 128, 64]), across(&[8, 4]), slices(&[1, 2])];
    let suits = |s: &Shape| {
        search.is_whole(s) && s.grid[1].is_multiple_of(4) && s.columns <= 32 * s.grid[1] && s.depth <= problem.depth
    };
    let time = |s: &Shape| {
        let Load { turns, steps, sums, .. } = search.load(s, s.resident);
        // Decoding a block of 64 rows takes as long as multiplying it by about 100.
        let step = (s.slices * s.columns / GROUP_ROWS) as f32 * (190.0 + 1.7 * s.height as f32);
        // Four subgroups alone cannot hide their waits.
        let is_sparse = s.subgroups() * s.resident.min(turns as u32) < 8;
        let sharing = if s.splits > 1 { 2000.0 + 72.0 * sums * (s.splits + 1) as f32 } else { 0.0 };
        turns * (steps * step * if is_sparse { 1.3 } else { 1.0 } + 72.0 * sums * s.slices as f32 + 600.0) + sharing
    };
    let shapes = combinations(base, &axes, target).into_iter().map(|s| Shape { depth: s.slices * SPAN, ..s });
    let staged = |s: Shape| search.with_stages(s, 2, 4, 96).or_else(|| search.with_stages(s, 1, 4, 64));
    Search::fastest(shapes.filter(suits).filter_map(staged).flat_map(|s| search.splits(s)), time)
}

/// The tile for asynchronous matmuls of two staged operands.
pub(super) fn grouped(problem: Problem, target: &Target) -> Option<Shape> {
    let (search, has_loads) = (Search { problem, target }, problem.routes.contains(&Route::Registers));
    let distance = if has_loads { 2 } else { 1 };
    let base = Shape { routes: problem.routes, pipeline: Pipeline::Grouped, distance, batch: 4, ..PLAIN };
    let axes = [heights(&[128, 192, 64]), columns(&[256, 192, 128, 96, 64, 32]), across(&[1, 2]), depths(&[64, 128])];
    let suits = |s: &Shape| {
        let is_deep_enough = s.depth == 64 || s.height + s.columns <= 256 && problem.depth.is_multiple_of(s.depth);
        s.height.is_multiple_of(GROUP_ROWS)
            && s.depth >= 64
            && is_deep_enough
            && s.subgroups() <= 12
            && search.is_whole(s)
    };
    let time = |s: &Shape| {
        let Load { turns, waves, steps, sums, runs } = search.load(s, s.resident);
        // The matrix units read lines of workgroup memory, and an operand that is not copied there costs more of them.
        let [left, weights] = s.routes.map(|route| match route {
            Route::Registers => 2.5,
            Route::Ring => 1.25,
            Route::Copy => 0.0,
        });
        let [height, columns] = [s.height, s.columns].map(|side| side as f32);
        let lines = height * (s.grid[1] as f32 + left) + columns * ((s.height / GROUP_ROWS) as f32 + weights);
        let step = 122.0 * waves + 13.4 * turns * lines * s.depth as f32 / 1024.0;
        let sharing = if s.splits > 1 { 800.0 * waves + 230.0 * turns * sums } else { 0.0 };
        steps * step + 90.0 * waves * runs + sharing
    };
    let (search, most_resident) = (&search, if has_loads { 1 } else { 3 });
    let staged = |s: Shape| (1..=most_resident).filter_map(move |n| search.with_stages(s, n, 3, 56));
    let shapes = combinations(base, &axes, target).into_iter().map(|s| Shape { grid: [s.height / 16, s.grid[1]], ..s });
    Search::fastest(shapes.filter(suits).flat_map(staged).flat_map(|s| search.splits(s)), time)
}

/// The tile for subgroups that each load their own from one stage, if the weights are halves and the device is of
/// the kind that was measured.
pub(super) fn staged(problem: Problem, target: &Target) -> Option<Shape> {
    if problem.routes[1] != Route::Copy || !target.has_open_tiles() {
        return None;
    }
    let search = Search { problem, target };
    let down: Axis<'_> = ("tile_matmul.down", &[2, 4], |shape, down| shape.grid[0] = down);
    let axes = [
        heights(&[128, 64, 32]),
        columns(&[128, 64, 32, 16]),
        down,
        across(&[2, 4, 1]),
        depths(&[32, 64, 128, 256]),
        slices(&[1, 2]),
    ];
    // What each thread has on its way from the buffers.
    let words = |s: &Shape| (s.height + s.columns) * s.depth / 2 / (s.subgroups() * target.subgroup);
    let suits = |s: &Shape| {
        let (height, width) = (s.height / s.grid[0], s.columns / s.grid[1]);
        search.is_whole(s)
            && (4..=8).contains(&(s.grid[0] * s.grid[1]))
            && height.max(width) <= 2 * height.min(width)
            && (12..=48).contains(&words(s))
            && s.sums(target) + words(s) <= 168
            && (s.slices == 1 || s.sums(target) <= 32 && s.depth >= 64 * s.slices)
            && s.bytes(problem, target) <= problem.room.min(SUBGROUP_ROOM)
    };
    let time = |s: &Shape| {
        let resident = (REGISTERS / (s.subgroups() * (s.sums(target) + words(s) + 56))).clamp(1, 8);
        let Load { turns, waves, steps, sums, runs } = search.load(s, resident);
        let fetched = ((s.height + s.columns) * s.depth) as f32 / 1024.0;
        // No step is shorter than a load takes.
        let work = turns * (12.0 * sums * s.depth as f32 / 64.0 + 57.0 * fetched);
        let step = work.max(660.0 * waves) + 3.4 * waves * words(s) as f32;
        let sharing = 1940.0 * waves + 225.0 * turns * sums + 45.0 * s.splits as f32 * runs;
        let activation = if problem.is_costly { 260.0 * turns * sums } else { 0.0 };
        steps * step + 64.0 * waves * runs + activation + if s.splits > 1 { sharing } else { 0.0 }
    };
    let shapes = combinations(PLAIN, &axes, target).into_iter().filter(suits).flat_map(|s| search.splits(s));
    Search::fastest(shapes, time).map(|s| Shape { batch: if s.sums(target) <= 32 { 8 } else { 4 }, ..s })
}
