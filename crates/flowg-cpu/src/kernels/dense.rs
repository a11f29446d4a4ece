//! A block of a matmul, in tiles that stay in registers.
//!
//! The left operand is read where it lies, one word at a time. The right one is in *panels* of sixteen columns, each
//! with one vector for every step of the depth. Every result is one chain of steps, however the tiles are cut.

use bytemuck::{Pod, cast};

use super::ahead::Ahead;
use crate::simd::{Level, Line, Simd, vectorized};

/// Steps between two requests for what lies ahead.
const STEPS_PER_ITERATION: usize = 16;

pub(crate) type Word = [u8; 4];

/// What the panels hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Element {
    F32,
    F16,
    BF16,
    /// Integers whose products and sums wrap.
    I32,
    /// Several small integers, for [`Simd::dot_exactly`].
    Bytes,
}

impl Element {
    /// The bytes of a panel for one step.
    pub(crate) fn step_bytes(self) -> usize {
        if matches!(self, Self::F16 | Self::BF16) { 32 } else { 64 }
    }
}

trait Arithmetic {
    type Step: Pod;
    /// Whether it is worth more code.
    const IS_COMMON: bool;

    fn load<S: Simd>(s: S, step: &Self::Step) -> S::V;

    fn add_product<S: Simd>(s: S, sums: S::V, left: S::V, right: S::V) -> S::V;
}

macro_rules! arithmetic {
    ($($name:ident: $bytes:literal, $common:literal, |$s:ident, $step:ident| $load:expr, |$sums:ident, $a:ident, $b:ident| $add:expr;)+) => {$(
        struct $name;

        impl Arithmetic for $name {
            type Step = [u8; $bytes];
            const IS_COMMON: bool = $common;

            #[inline(always)]
            fn load<S: Simd>($s: S, $step: &Self::Step) -> S::V {
                let _ = $s;
                $load
            }

            #[inline(always)]
            fn add_product<S: Simd>($s: S, $sums: S::V, $a: S::V, $b: S::V) -> S::V {
                $add
            }
        }
    )+};
}

arithmetic! {
    Floats: 64, true, |s, step| cast(*step), |sums, a, b| s.fma(a, b, sums);
    Halves: 32, false, |s, step| s.load_f16(step), |sums, a, b| s.fma(a, b, sums);
    UpperHalves: 32, false, |s, step| s.shift(s.load_u16(step), 16), |sums, a, b| s.fma(a, b, sums);
    Integers: 64, false, |s, step| cast(*step), |sums, a, b| s.add_ints(sums, s.mul_ints(a, b));
    Bytes: 64, false, |s, step| cast(*step), |sums, a, b| s.dot_exactly(sums, b, a);
}

/// Consecutive steps whose words lie together in a row of the left operand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub(crate) start: usize,
    pub(crate) len: usize,
}

/// The results: for each row, one vector for each panel.
pub(crate) struct Sums<'a, 'b> {
    pub(crate) lines: &'a mut [Line],
    /// Vectors from one row to the next.
    pub(crate) pitch: usize,
    pub(crate) panels: usize,
    /// Whether they start at zero, and not with what they hold.
    pub(crate) fresh: bool,
    pub(crate) ahead: Ahead<'b>,
}

impl<'a> Sums<'a, '_> {
    /// Rows with nothing between them.
    pub(crate) fn new(lines: &'a mut [Line], panels: usize, fresh: bool) -> Self {
        Self { lines, pitch: panels, panels, fresh, ahead: Ahead::default() }
    }

    #[inline(always)]
    pub(super) fn load<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        row: usize,
        panel: usize,
    ) -> [[S::V; P]; R] {
        let mut tile = [[s.zero(); P]; R];
        if !self.fresh {
            for (i, sums) in tile.iter_mut().enumerate() {
                let lines = &self.lines[(row + i) * self.pitch + panel..][..P];
                for j in 0..P {
                    sums[j] = cast(lines[j]);
                }
            }
        }
        tile
    }

    #[inline(always)]
    pub(super) fn store<V: Pod, const R: usize, const P: usize>(
        &mut self,
        row: usize,
        panel: usize,
        tile: [[V; P]; R],
    ) {
        for (i, sums) in tile.iter().enumerate() {
            let lines = &mut self.lines[(row + i) * self.pitch + panel..][..P];
            for j in 0..P {
                lines[j] = cast(sums[j]);
            }
        }
    }
}

pub(crate) struct Block<'a> {
    pub(crate) left: &'a [Word],
    /// Where each row starts in `left`.
    pub(crate) rows: &'a [usize],
    pub(crate) segments: &'a [Segment],
    /// From the first panel's first step on.
    pub(crate) right: &'a [u8],
    /// Bytes from one panel to the next.
    pub(crate) panel_bytes: usize,
}

/// What can compute `R` rows of `P` panels.
pub(super) trait Tiles {
    fn tile<S: Simd, const R: usize, const P: usize>(&self, s: S, row: usize, panel: usize, sums: &mut Sums<'_, '_>);
}

#[inline(always)]
pub(super) fn down<S: Simd, const TALL: bool, const P: usize>(
    s: S,
    tiles: &impl Tiles,
    rows: usize,
    panel: usize,
    sums: &mut Sums<'_, '_>,
) {
    let mut row = 0;
    macro_rules! rows {
        ($count:literal) => {
            while rows - row >= $count {
                // A function of its own for each shape, so that no tile takes registers from another.
                s.enter(
                    #[inline(always)]
                    || tiles.tile::<S, $count, P>(s, row, panel, sums),
                );
                row += $count;
            }
        };
    }
    if TALL {
        rows!(6);
    }
    rows!(4);
    rows!(2);
    rows!(1);
}

#[inline(always)]
fn cover<S: Simd>(s: S, tiles: &impl Tiles, rows: usize, sums: &mut Sums<'_, '_>) {
    let mut panel = 0;
    if S::WIDE {
        while panel + 4 <= sums.panels {
            down::<S, true, 4>(s, tiles, rows, panel, sums);
            panel += 4;
        }
        if panel + 2 <= sums.panels {
            down::<S, true, 2>(s, tiles, rows, panel, sums);
            panel += 2;
        }
    }
    for panel in panel..sums.panels {
        down::<S, true, 1>(s, tiles, rows, panel, sums);
    }
}

impl<A: Arithmetic> Tiles for (&Block<'_>, A) {
    #[inline(always)]
    fn tile<S: Simd, const R: usize, const P: usize>(&self, s: S, row: usize, panel: usize, sums: &mut Sums<'_, '_>) {
        let Block { left, rows, segments, right, panel_bytes } = *self.0;
        let (mut tile, size, mut done) = (sums.load::<S, R, P>(s, row, panel), size_of::<A::Step>(), 0);
        for &Segment { start, len } in segments {
            let (mut words, mut steps): ([&[Word]; R], [&[A::Step]; P]) = ([&[]; R], [&[]; P]);
            for i in 0..R {
                words[i] = &left[rows[row + i] + start..][..len];
            }
            for (j, steps) in steps.iter_mut().enumerate() {
                *steps = &bytemuck::cast_slice(&right[(panel + j) * panel_bytes + done * size..][..len * size])[..len];
            }
            // The largest tiles of floats take four steps at a time, which leaves the loop fewer instructions of its own.
            let fours = if R == 6 && (P == 4 || !S::WIDE) && A::IS_COMMON { len / 4 } else { 0 };
            let mut word_fours: [&[[Word; 4]]; R] = [&[]; R];
            let mut step_fours: [&[[A::Step; 4]]; P] = [&[]; P];
            for i in 0..R {
                word_fours[i] = &words[i].as_chunks().0[..fours];
            }
            for j in 0..P {
                step_fours[j] = &steps[j].as_chunks().0[..fours];
            }
            macro_rules! step {
                (|$i:ident, $j:ident| $word:expr, $step:expr) => {{
                    let mut columns = [s.zero(); P];
                    for $j in 0..P {
                        columns[$j] = A::load(s, &$step);
                        if R <= 2 {
                            s.prefetch(std::ptr::from_ref(&$step).addr() + 2048);
                        }
                    }
                    for $i in 0..R {
                        let word = s.splat(u32::from_ne_bytes($word));
                        for j in 0..P {
                            tile[$i][j] = A::add_product(s, tile[$i][j], word, columns[j]);
                        }
                    }
                }};
            }
            let mut k = 0;
            while k < fours {
                sums.ahead.ask(s);
                let end = fours.min(k + STEPS_PER_ITERATION / 4);
                while k < end {
                    step!(|i, j| word_fours[i][k][0], step_fours[j][k][0]);
                    step!(|i, j| word_fours[i][k][1], step_fours[j][k][1]);
                    step!(|i, j| word_fours[i][k][2], step_fours[j][k][2]);
                    step!(|i, j| word_fours[i][k][3], step_fours[j][k][3]);
                    k += 1;
                }
            }
            k = 4 * fours;
            while k < len {
                sums.ahead.ask(s);
                let end = len.min(k + STEPS_PER_ITERATION);
                while k < end {
                    step!(|i, j| words[i][k], steps[j][k]);
                    k += 1;
                }
            }
            done += len;
        }
        sums.store(row, panel, tile);
    }
}

/// About how often [`multiply`] asks for what lies ahead.
pub(crate) fn iterations(level: Level, rows: usize, panels: usize, steps: usize) -> usize {
    rows.div_ceil(6) * panels.div_ceil(if level.is_wide() { 4 } else { 1 }) * steps.div_ceil(STEPS_PER_ITERATION)
}

pub(crate) fn multiply(level: Level, element: Element, block: &Block<'_>, sums: &mut Sums<'_, '_>) {
    let rows = block.rows.len();
    vectorized!(level, |s| match element {
        Element::F32 => cover(s, &(block, Floats), rows, sums),
        Element::F16 => cover(s, &(block, Halves), rows, sums),
        Element::BF16 => cover(s, &(block, UpperHalves), rows, sums),
        Element::I32 => cover(s, &(block, Integers), rows, sums),
        Element::Bytes => cover(s, &(block, Bytes), rows, sums),
    })
}

/// The rows of bytes that are best taken together.
pub(crate) fn byte_rows(level: Level) -> usize {
    match level {
        #[cfg(target_arch = "x86_64")]
        _ if level.tiles().is_some() => 2 * crate::simd::amx::SIDE,
        _ => 6,
    }
}

/// Multiplies as many of the first dense rows of bytes as the level's matrix tiles take, and tells how many.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "only x86 has tiles"))]
pub(crate) fn multiply_in_tiles(
    level: Level,
    left: &[u8],
    steps: usize,
    (right, panel_bytes): (&[u8], usize),
    sums: &mut Sums<'_, '_>,
) -> usize {
    let rows = left.len() / (4 * steps) / byte_rows(level) * byte_rows(level);
    #[cfg(target_arch = "x86_64")]
    if let Some(amx) =
        level.tiles().filter(|_| rows > 0 && sums.panels >= 2 && steps.is_multiple_of(crate::simd::amx::SIDE))
    {
        // An odd last panel is paired with the one before it, which is then computed twice.
        for first in (0..sums.panels).step_by(2).map(|first| first.min(sums.panels - 2)) {
            let panels = [first, first + 1].map(|panel| &right[panel * panel_bytes..][..64 * steps]);
            let ahead = panels[1].as_ptr().wrapping_add(panel_bytes);
            amx.multiply(left, rows, panels, &mut sums.lines[first..], sums.pitch, ahead);
        }
        return rows;
    }
    0
}

/// Floats with the depth as the outer axis of both operands.
struct Crosswise<'a> {
    left: &'a [f32],
    rows: usize,
    right: &'a [Line],
}

impl Tiles for Crosswise<'_> {
    #[inline(always)]
    fn tile<S: Simd, const R: usize, const P: usize>(&self, s: S, row: usize, panel: usize, sums: &mut Sums<'_, '_>) {
        let mut tile = sums.load::<S, R, P>(s, row, panel);
        for (left, right) in self.left.chunks_exact(self.rows).zip(self.right.chunks_exact(sums.pitch)) {
            let (left, right) = (&left[row..][..R], &right[panel..][..P]);
            for i in 0..R {
                for j in 0..P {
                    tile[i][j] = s.fma(s.float(left[i]), cast(right[j]), tile[i][j]);
                }
            }
        }
        sums.store(row, panel, tile);
    }
}

/// The transpose of `left`, which has `rows` columns, times `right`, which has the pitch of the sums.
pub(crate) fn multiply_crosswise(level: Level, left: &[f32], rows: usize, right: &[Line], sums: &mut Sums<'_, '_>) {
    vectorized!(level, |s| cover(s, &Crosswise { left, rows, right }, rows, sums))
}
