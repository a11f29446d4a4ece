//! Matmuls of 8-bit activations with weights in the layout of [`Format`], which stay integers.
//!
//! Each result is one chain over the units, so a row has the same bits whichever kernel takes it.

use std::hint::black_box;

use bytemuck::{Pod, Zeroable, cast, pod_read_unaligned};

use super::dense::{Sums, Tiles, down};
use super::lookup::{look_up_block, signed_vectors};
use crate::simd::{BYTES, LANES, Level, Line, NIBBLES, Portable, SMALL, Simd, vectorized};
use crate::weights::{Fine, Format, LONGEST_BLOCK, QUADS, UNIT, slices};

const PAGE: usize = 4096;
/// How many pages are fetched side by side.
const STREAMS: usize = 4;

/// What to ask for while reading at `address`: a line among the next few pages, which take turns. A processor runs ahead
/// within each page that it sees being read, and one page at a time does not keep the memory busy.
#[inline(always)]
fn ahead_of(address: usize) -> usize {
    let (window, line) = (address / (STREAMS * PAGE), address % (STREAMS * PAGE) / 64);
    ((window + 1) * STREAMS + line % STREAMS) * PAGE + line / STREAMS * 64
}

/// A unit of activations.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Quantized {
    quads: [u32; QUADS],
    /// Of each half.
    scales: [f32; 2],
    /// What the first half adds up to, the second, and both.
    sums: [f32; 3],
}

/// Only weights of a split format take units that are rounded `by_halves`: their halves are scaled apart anyway.
pub(crate) fn quantize(level: Level, values: &[f32], by_halves: bool, units: &mut [Quantized]) {
    vectorized!(level, |s| {
        for (halves, unit) in bytemuck::cast_slice::<_, [[f32; LANES]; 2]>(values).iter().zip(units.iter_mut()) {
            // Compared as integers, a NaN is the largest, and so reaches the result through the scale.
            let mut peaks = [0; 2];
            for (peak, half) in peaks.iter_mut().zip(halves) {
                *peak = half.iter().fold(0, |peak, x| x.abs().to_bits().max(peak));
            }
            let (peaks, mut codes) = (if by_halves { peaks } else { [peaks[0].max(peaks[1]); 2] }, [[0i32; LANES]; 2]);
            for half in 0..2 {
                let peak = f32::from_bits(peaks[half]);
                let rounded =
                    s.round(s.mul(cast(halves[half]), s.float(if peak > 1e-36 { 127.0 / peak } else { 0.0 })));
                (codes[half], unit.scales[half]) = (cast(s.floats_to_ints(rounded)), peak / 127.0);
                unit.sums[half] = s.sum(rounded) * unit.scales[half];
            }
            unit.sums[2] = unit.sums[0] + unit.sums[1];
            for (byte, &code) in bytemuck::bytes_of_mut(&mut unit.quads).iter_mut().zip(codes.as_flattened()) {
                *byte = code as u8;
            }
        }
    })
}

/// A unit of a panel, with a byte for each code. A weight is `code * scale + offset`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Unpacked {
    quads: [Line; QUADS],
    /// The scale and the offset of each half; only the first unless the format is split.
    factors: [[Line; 2]; 2],
}

impl Unpacked {
    #[inline]
    pub(crate) fn weight(&self, format: &Format, signed: bool, lane: usize, column: usize) -> f32 {
        let [scale, offset] = &self.factors[usize::from(format.split && column >= UNIT / 2)];
        let byte = (self.quads[column / 4][lane] >> (column % 4 * 8)) as u8;
        let code = match (format.floats, signed) {
            (true, _) => f32::from_bits(e4m3(Portable, [u32::from(byte) << 24; LANES])[0]),
            (_, true) => f32::from(byte as i8),
            _ => f32::from(byte),
        };
        code * f32::from_bits(scale[lane]) + f32::from_bits(offset[lane])
    }
}

#[inline(always)]
pub(super) fn take<'a, const N: usize>(bytes: &mut &'a [u8]) -> &'a [u8; N] {
    let (taken, rest) = bytes.split_first_chunk().expect("a panel holds whole blocks");
    *bytes = rest;
    taken
}

/// The E4M3 float in the highest byte of each lane.
#[inline(always)]
fn e4m3<S: Simd>(s: S, word: S::V) -> S::V {
    let normal = s.add_ints(s.shift(s.and(word, s.splat(0x7f00_0000)), -4), s.splat(120 << 23));
    // Only for a subnormal number is the second smaller, and then it is right.
    let magnitude = s.smaller_or_second(normal, s.fma(normal, s.float(2.0), s.float(-1.0 / 64.0)));
    s.or(s.if_less(magnitude, s.float(480.0), magnitude, s.float(f32::NAN)), s.and(word, s.splat(1 << 31)))
}

#[inline(always)]
fn quad<S: Simd, const WIDTH: usize>(s: S, format: &Format, lines: &[[u8; 64]], quad: usize) -> S::V {
    if WIDTH == 0 {
        let nibbles = s.and(s.shift(cast(lines[quad / 2]), -4 * (quad % 2) as i32), s.splat(0x0f0f_0f0f));
        return s.look_up(format.table.as_ref().expect("a codebook has levels"), nibbles);
    }
    let (mut codes, mut low) = (s.zero(), 0);
    for width in slices(WIDTH.max(1)) {
        if width == 0 {
            break;
        }
        let moved = s.shift(cast(lines[low + quad % width]), low as i32 - (quad / width * width) as i32);
        codes = s.or(codes, s.and(moved, s.splat((0x0101_0101 * ((1 << width) - 1)) << low)));
        low += width;
    }
    match &format.table {
        Some(table) if WIDTH == 4 => s.look_up(table, codes),
        _ => codes,
    }
}

#[inline(always)]
fn fine_factor<S: Simd>(s: S, format: &Format, bytes: &mut &[u8]) -> S::V {
    if format.fine == Fine::Halves { s.load_f16(take(bytes)) } else { s.ints_to_floats(s.load_i8(take(bytes))) }
}

/// Calls `visit` with the number, the codes and the factors of each unit in some blocks of a panel. It asks for
/// what follows them, up to the address `limit`.
#[inline(always)]
fn walk<S: Simd, const WIDTH: usize, const PARTS: usize>(
    s: S,
    format: &Format,
    mut bytes: &[u8],
    limit: usize,
    mut visit: impl FnMut(usize, &[[u8; 64]], [[S::V; 2]; PARTS]),
) {
    let (mut unit, less_zero) = (0, s.float(-format.zero));
    let mut asked = bytes.as_ptr().addr();
    let (lookup, mut vectors) = (format.lookup.as_deref().filter(|_| WIDTH == 0), [[0; LANES]; LONGEST_BLOCK / 4]);
    while !bytes.is_empty() {
        let mut coarse = [s.zero(); 2];
        for (term, coarse) in coarse.iter_mut().enumerate() {
            if term < format.terms {
                *coarse = if format.wide[term] { cast(*take::<64>(&mut bytes)) } else { s.load_f16(take(&mut bytes)) };
            }
        }
        if WIDTH <= 1 {
            coarse[0] = s.mul(coarse[0], s.float(format.step));
        }
        if let Some(lookup) = lookup {
            look_up_block(s, lookup, &mut bytes, &mut vectors[..format.units * UNIT / lookup.vectors.length]);
        }
        for within in 0..format.units {
            let mut factors = [coarse; PARTS];
            for [scale, offset] in &mut factors {
                if format.fine != Fine::None {
                    *scale = s.mul(*scale, fine_factor(s, format, &mut bytes));
                    if format.terms == 2 {
                        *offset = s.mul(*offset, fine_factor(s, format, &mut bytes));
                    }
                }
                *offset = s.fma(*scale, less_zero, *offset);
            }
            let end = bytes.as_ptr().addr() + 64 * WIDTH;
            while asked < end {
                s.prefetch(ahead_of(asked).min(limit));
                asked += 64;
            }
            if let Some(lookup) = lookup {
                visit(unit, &signed_vectors(s, lookup, &mut bytes, &vectors, within), factors);
            } else if WIDTH > 0 {
                let (codes, rest) = bytes.split_at(64 * WIDTH);
                visit(unit, &codes.as_chunks().0[..WIDTH], factors);
                bytes = rest;
            }
            unit += 1;
        }
    }
}

#[inline(always)]
fn scaled<S: Simd, const PARTS: usize>(
    s: S,
    total: S::V,
    dots: S::V,
    factors: [S::V; 2],
    x: &Quantized,
    part: usize,
) -> S::V {
    let total = s.fma(factors[1], s.float(x.sums[if PARTS == 1 { 2 } else { part }]), total);
    s.fma(s.ints_to_floats(dots), s.mul(factors[0], s.float(x.scales[part])), total)
}

#[inline(always)]
fn row_by_panel<S: Simd, const WIDTH: usize, const RANGE: u8, const PARTS: usize>(
    s: S,
    format: &Format,
    row: &[Quantized],
    panel: &[u8],
    limit: usize,
) -> Line {
    let mut total = s.zero();
    walk::<S, WIDTH, PARTS>(
        s,
        format,
        panel,
        limit,
        #[inline(always)]
        |unit, codes, factors| {
            // Two chains, so that no product waits long for the one before.
            let (x, mut dots) = (&row[unit], [s.zero(); 2]);
            macro_rules! quads {
            ($($i:literal)+) => {$(
                dots[$i / 4] = s.dot::<RANGE>(dots[$i / 4], quad::<S, WIDTH>(s, format, codes, $i), s.splat(x.quads[$i]));
            )+};
        }
            quads!(0 4 1 5 2 6 3 7);
            let halves = [s.dot_total::<RANGE>(dots[0]), s.dot_total::<RANGE>(dots[1])];
            for part in 0..PARTS {
                let dots = if PARTS == 1 { s.add_ints(halves[0], halves[1]) } else { halves[part] };
                total = scaled::<S, PARTS>(s, total, dots, factors[part], x, part);
            }
        },
    );
    cast(total)
}

/// Evaluates an expression with constants for a format's width, the range of its codes, and the parts of its units.
macro_rules! specialized {
    ($format:expr, |$width:ident, $range:ident, $parts:ident| $body:expr) => {{
        macro_rules! with {
            ($w:expr, $r:expr) => {{
                #[allow(dead_code, reason = "not every kernel needs both")]
                const $width: usize = $w;
                #[allow(dead_code, reason = "not every kernel needs both")]
                const $range: u8 = $r;
                if $format.split {
                    const $parts: usize = 2;
                    $body
                } else {
                    const $parts: usize = 1;
                    $body
                }
            }};
        }
        match $format.width {
            4 if $format.table.is_some() => with!(4, BYTES),
            0 => with!(0, SMALL),
            1 => with!(1, NIBBLES),
            2 => with!(2, NIBBLES),
            3 => with!(3, NIBBLES),
            4 => with!(4, NIBBLES),
            5 => with!(5, SMALL),
            6 => with!(6, SMALL),
            _ => with!(8, BYTES),
        }
    }};
}

/// One row times one panel, which is read once and as it lies. What lies from the address `limit` on is another thread's.
pub(crate) fn multiply_row(level: Level, format: &Format, row: &[Quantized], panel: &[u8], limit: usize) -> Line {
    specialized!(format, |W, R, P| vectorized!(level, |s| row_by_panel::<_, W, R, P>(s, format, row, panel, limit)))
}

#[inline(always)]
fn unpack_with<S: Simd, const WIDTH: usize, const PARTS: usize>(
    s: S,
    format: &Format,
    blocks: &[u8],
    out: &mut [Unpacked],
) {
    walk::<S, WIDTH, PARTS>(
        s,
        format,
        blocks,
        blocks.as_ptr().addr(),
        #[inline(always)]
        |unit, codes, factors| {
            let out = &mut out[unit];
            macro_rules! quads {
            ($($i:literal)+) => {$( out.quads[$i] = cast(quad::<S, WIDTH>(s, format, codes, $i)); )+};
        }
            quads!(0 1 2 3 4 5 6 7);
            for (out, factors) in out.factors.iter_mut().zip(factors) {
                *out = [cast(factors[0]), cast(factors[1])];
            }
        },
    );
}

/// Unpacks some blocks of a panel, for many rows to use.
pub(crate) fn unpack(level: Level, format: &Format, blocks: &[u8], out: &mut [Unpacked]) {
    specialized!(format, |W, R, P| vectorized!(level, |s| unpack_with::<_, W, P>(s, format, blocks, out)))
}

/// The weights as a panel of floats.
pub(crate) fn decode(level: Level, format: &Format, units: &[Unpacked], out: &mut [Line]) {
    let signed = level.integers().0 == 0;
    vectorized!(level, |s| {
        for (unit, out) in units.iter().zip(out.chunks_exact_mut(UNIT)) {
            if format.floats {
                for (quad, out) in out.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                    let [scale, offset] = unit.factors[if format.split { 2 * quad / QUADS } else { 0 }];
                    for (byte, out) in out.iter_mut().enumerate() {
                        let code = e4m3(s, s.shift(cast(unit.quads[quad]), 24 - 8 * byte as i32));
                        *out = cast(s.fma(code, cast(scale), cast(offset)));
                    }
                }
                continue;
            }
            for (k, out) in out.iter_mut().enumerate() {
                let [scale, offset] = unit.factors[if format.split { 2 * k / UNIT } else { 0 }];
                let byte = s.and(s.shift(cast(unit.quads[k / 4]), -8 * (k % 4) as i32), s.splat(0xff));
                // Flipping the top bit and taking 128 off extends the sign.
                let half = if signed { 128u32 } else { 0 };
                let code =
                    s.add_ints(s.and(s.add_ints(byte, s.splat(half)), s.splat(0xff)), s.splat(half.wrapping_neg()));
                *out = cast(s.fma(s.ints_to_floats(code), cast(scale), cast(offset)));
            }
        }
    })
}

/// Rows of activations, and the same units of one or two panels.
pub(crate) struct Block<'a> {
    /// From the first row's first unit on.
    pub(crate) left: &'a [Quantized],
    /// Units from one row to the next.
    pub(crate) pitch: usize,
    pub(crate) rows: usize,
    /// The units of the first panel, then those of the second.
    pub(crate) right: &'a [Unpacked],
    pub(crate) units: usize,
}

struct Specialized<'a, const RANGE: u8, const PARTS: usize>(&'a Block<'a>);

impl<const RANGE: u8, const PARTS: usize> Tiles for Specialized<'_, RANGE, PARTS> {
    #[inline(always)]
    fn tile<S: Simd, const R: usize, const P: usize>(&self, s: S, row: usize, panel: usize, sums: &mut Sums<'_, '_>) {
        let Block { left, pitch, right, units, .. } = *self.0;
        let mut tile = sums.load::<S, R, P>(s, row, panel);
        let (mut rows, mut panels): ([&[Quantized]; R], [&[Unpacked]; P]) = ([&[]; R], [&[]; P]);
        for (i, units_of_row) in rows.iter_mut().enumerate() {
            *units_of_row = &left[(row + i) * pitch..][..units];
        }
        for (j, units_of_panel) in panels.iter_mut().enumerate() {
            *units_of_panel = &right[(panel + j) * units..][..units];
        }
        for unit in 0..units {
            sums.ahead.ask(s);
            for part in 0..PARTS {
                let mut dots = [[s.zero(); P]; R];
                let (start, end) = (part * QUADS / PARTS, (part + 1) * QUADS / PARTS);
                let paired = if S::PAIRS_ROWS { R / 2 * 2 } else { 0 };
                for i in (0..paired).step_by(2) {
                    let both = [&rows[i][unit].quads[start..end], &rows[i + 1][unit].quads[start..end]];
                    for j in 0..P {
                        [dots[i][j], dots[i + 1][j]] = s.dot_two_rows(&panels[j][unit].quads[start..end], both);
                    }
                }
                // With few registers this loop must not be unrolled: its products would all be made first, and spilled.
                for quad in start..if S::WIDE { end } else { black_box(end).min(QUADS) } {
                    for i in paired..R {
                        let x = s.splat(rows[i][unit].quads[quad]);
                        for j in 0..P {
                            dots[i][j] = s.dot::<RANGE>(dots[i][j], cast(panels[j][unit].quads[quad]), x);
                        }
                    }
                }
                for i in 0..R {
                    for j in 0..P {
                        let factors = pod_read_unaligned(bytemuck::bytes_of(&panels[j][unit].factors[part]));
                        let dots = s.dot_total::<RANGE>(dots[i][j]);
                        tile[i][j] = scaled::<S, PARTS>(s, tile[i][j], dots, factors, &rows[i][unit], part);
                    }
                }
            }
        }
        sums.store(row, panel, tile);
    }
}

#[inline(always)]
fn cover<S: Simd, const RANGE: u8, const PARTS: usize>(s: S, block: &Block<'_>, sums: &mut Sums<'_, '_>) {
    if !S::WIDE {
        for panel in 0..sums.panels {
            down::<S, false, 1>(s, &Specialized::<RANGE, PARTS>(block), block.rows, panel, sums);
        }
    } else if sums.panels == 2 {
        down::<S, true, 2>(s, &Specialized::<BYTES, PARTS>(block), block.rows, 0, sums);
    } else {
        down::<S, true, 1>(s, &Specialized::<BYTES, PARTS>(block), block.rows, 0, sums);
    }
}

pub(crate) fn multiply(level: Level, format: &Format, block: &Block<'_>, sums: &mut Sums<'_, '_>) {
    fn with<const RANGE: u8, const PARTS: usize>(level: Level, block: &Block<'_>, sums: &mut Sums<'_, '_>) {
        vectorized!(level, |s| cover::<_, RANGE, PARTS>(s, block, sums))
    }
    specialized!(format, |W, R, P| with::<R, P>(level, block, sums))
}
