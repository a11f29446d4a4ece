//! Compiled expressions: all that moves elements. What computes them is in [`Program`].

use std::sync::Arc;

use bytemuck::cast_slice_mut;
use flowg_ir::{Codec, DType};

use super::fused::{Fused, Output};
use super::program::Program;
use super::window::Window;
use super::{Affine, CHUNK, Expr, Kind, Run, decode, load, register};
use crate::kernels::ahead::Ahead;
use crate::memory::{Place, Scratch, Span};
use crate::pool::Context;
use crate::simd::vectorized;
use crate::weights::Format;

/// Results that a kernel holds, as 32-bit elements: those of run `i` start at byte `i * pitch`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Resident<'a> {
    pub(crate) bytes: &'a [u8],
    pub(crate) pitch: usize,
}

/// What a source reads from.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub(crate) cx: Context<'a>,
    pub(crate) residents: &'a [Resident<'a>],
}

impl<'a> From<Context<'a>> for Reader<'a> {
    fn from(cx: Context<'a>) -> Self {
        Self { cx, residents: &[] }
    }
}

struct Part {
    /// Where its elements start in a row, and how many they are.
    start: usize,
    span: usize,
    source: Source,
}

enum How {
    Memory(DType, Place, Affine),
    Encoded(Place, Arc<Codec>),
    Coded(Place, Format, usize),
    Constant(u64),
    Position,
    Resident(usize),
    Fused(Fused),
    Program(Program),
    View(Affine, Box<Source>),
    Join(Vec<Part>),
    Gather(Box<Source>, usize, Box<Source>),
    /// A gather of single elements that lie one after another in memory, from this one on.
    Lookup(DType, Place, usize, Box<Source>),
    Window(Window),
}

pub(crate) struct Source {
    /// The bytes of an element in a register.
    pub(crate) size: usize,
    how: How,
}

/// A list of runs in the making.
struct Runs<'a> {
    room: &'a mut [Run],
    count: usize,
}

impl<'a> Runs<'a> {
    fn new(most: usize, scratch: &mut Scratch<'a>) -> Self {
        Self { room: scratch.take(most), count: 0 }
    }

    #[inline(always)]
    fn push(&mut self, start: usize, len: usize) {
        self.room[self.count] = Run { start, len };
        self.count += 1;
    }

    /// Joins the run to the one before if it can.
    #[inline(always)]
    fn extend(&mut self, start: usize, len: usize) {
        match self.room[..self.count].last_mut() {
            Some(last) if last.start + last.len == start => last.len += len,
            _ => self.push(start, len),
        }
    }

    fn all(&self) -> &[Run] {
        &self.room[..self.count]
    }
}

/// Cuts runs where rows of `width` end, and gives each piece's row, column and length.
#[inline(always)]
pub(super) fn by_rows(runs: &[Run], width: usize, mut visit: impl FnMut(usize, usize, usize)) {
    for &Run { start, mut len } in runs {
        let (mut row, mut column) = (start / width, start % width);
        while len > 0 {
            let taken = len.min(width - column);
            visit(row, column, taken);
            (row, column, len) = (row + 1, 0, len - taken);
        }
    }
}

#[inline(always)]
pub(super) fn advance<'a, T>(rest: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    rest.split_off_mut(..len).expect("the register is as long as the runs")
}

#[inline(always)]
fn strided<const N: usize>(span: Span<'_>, map: &Affine, runs: &[Run], out: &mut [u8]) {
    let (stride, mut out) = (map.inner().stride, out.as_chunks_mut::<N>().0);
    let element = |at: usize| bytemuck::pod_read_unaligned::<[u8; N]>(span.read(at * N, N));
    for run in runs {
        map.pieces(
            run.start,
            run.len,
            #[inline(always)]
            |mut at, len| match advance(&mut out, len) {
                out if stride == 0 => out.fill(element(at)),
                out => {
                    for out in out {
                        *out = element(at);
                        at = at.wrapping_add_signed(stride);
                    }
                }
            },
        );
    }
}

fn look_up<const N: usize>(table: &[u8], places: &[u64], out: &mut [u8]) {
    let table = table.as_chunks::<N>().0;
    out.as_chunks_mut::<N>().0.iter_mut().zip(places).for_each(|(out, &place)| *out = table[place as usize]);
}

impl Source {
    pub(crate) fn new(expr: &Expr) -> Self {
        let (expr, boxed) = (expr.in_register(), |expr| Box::new(Self::new(expr)));
        let how = match &*expr.kind {
            _ if let Some((place, map)) = expr.in_memory() => How::Memory(expr.dtype, place, map),
            Kind::Memory(_) => unreachable!("it is in memory"),
            Kind::Encoded(place, codec) => How::Encoded(*place, codec.clone()),
            Kind::Coded(place, format, columns) => How::Coded(*place, format.clone(), *columns),
            Kind::Constant(bits) => How::Constant(*bits),
            Kind::Position => How::Position,
            Kind::Resident(number) => How::Resident(*number),
            Kind::Apply(..) => Fused::new(expr).map_or_else(|| How::Program(Program::new(expr)), How::Fused),
            Kind::View(map, source) => How::View(map.clone(), boxed(source)),
            Kind::Gather(table, 1, rows)
                if let Some((place, map)) = table.in_memory()
                    && map.inner().stride == 1
                    && map.inner().len == table.len =>
            {
                How::Lookup(table.dtype, place, map.locate(0).0, boxed(rows))
            }
            Kind::Gather(table, width, rows) => How::Gather(boxed(table), *width, boxed(rows)),
            Kind::Window(window) => How::Window(window.clone()),
            Kind::Join(parts) => {
                let mut end = 0;
                let part = |(span, part): &(usize, Expr)| {
                    end += span;
                    Part { start: end - span, span: *span, source: Self::new(part) }
                };
                How::Join(parts.iter().map(part).collect())
            }
        };
        Self { size: register(expr.dtype).bytes(), how }
    }

    /// The elements of the runs as they already lie in a register's form, if they do.
    #[inline]
    pub(crate) fn borrow<'a>(&self, reader: Reader<'a>, runs: &[Run]) -> Option<&'a [u8]> {
        let bytes = match (&self.how, runs) {
            (How::Resident(number), [first, ..]) => {
                let Resident { bytes, pitch } = reader.residents[*number];
                (runs.len() == 1 || pitch == 4 * first.len).then(|| &bytes[..4 * first.len * runs.len()])?
            }
            (How::Memory(dtype, place, map), [run]) if *dtype == register(*dtype) && map.inner().stride == 1 => {
                let (at, room) = map.locate(run.start);
                (run.len <= room).then(|| reader.cx.memory.at(*place).read(at * self.size, run.len * self.size))?
            }
            _ => return None,
        };
        (bytes.as_ptr().addr() & (self.size - 1) == 0).then_some(bytes)
    }

    /// Adds the memory of `len` elements from `start` on, if they lie together.
    pub(crate) fn want(&self, start: usize, len: usize, cx: Context<'_>, ahead: &mut Ahead<'_>) {
        if let How::Memory(dtype, place, map) = &self.how {
            ahead.add(cx.memory.at(*place).address() + map.locate(start).0 * dtype.bytes(), len * dtype.bytes());
        }
    }

    pub(super) fn fused(&self) -> Option<&Fused> {
        if let How::Fused(fused) = &self.how { Some(fused) } else { None }
    }

    /// Reads any number of consecutive elements.
    pub(crate) fn read_all(&self, cx: Context<'_>, start: usize, out: &mut [u8], mut scratch: Scratch<'_>) {
        for (out, start) in out.chunks_mut(CHUNK * self.size).zip((start..).step_by(CHUNK)) {
            self.read(cx.into(), &[Run { start, len: out.len() / self.size }], out, scratch.rest());
        }
    }

    /// Fills a register with the elements of the runs, which are at most [`CHUNK`].
    pub(crate) fn read(&self, reader: Reader<'_>, runs: &[Run], mut out: &mut [u8], mut scratch: Scratch<'_>) {
        let (Context { level, memory }, size) = (reader.cx, self.size);
        let count = out.len() >> size.trailing_zeros();
        match &self.how {
            How::Fused(fused) => fused.run(reader, runs, Output::Register(out), scratch),
            How::Program(program) => program.run(reader, runs, out, scratch),
            How::Constant(bits) if size == 4 => vectorized!(level, |_s| cast_slice_mut(out).fill(*bits as u32)),
            How::Constant(bits) => cast_slice_mut(out).fill(*bits),
            How::Encoded(place, codec) => decode::encoded(codec, memory.at(*place), runs, cast_slice_mut(out)),
            How::Coded(place, format, columns) => {
                decode::repacked(level, (format, *columns), memory.at(*place), runs, cast_slice_mut(out), scratch)
            }
            How::Position => {
                let positions = runs.iter().flat_map(|run| run.start..run.start + run.len);
                cast_slice_mut(out).iter_mut().zip(positions).for_each(|(out, position)| *out = position as u64);
            }
            How::Resident(number) => {
                let Resident { bytes, pitch } = reader.residents[*number];
                for (i, run) in runs.iter().enumerate() {
                    advance(&mut out, 4 * run.len).copy_from_slice(&bytes[i * pitch..][..4 * run.len]);
                }
            }
            How::Memory(dtype, place, map) if map.inner().stride == 1 && map.inner().len >= 8 => {
                let (span, stored) = (memory.at(*place), dtype.bytes());
                for run in runs {
                    map.pieces(
                        run.start,
                        run.len,
                        #[inline(always)]
                        |at, len| {
                            load(level, *dtype, span.read(at * stored, len * stored), advance(&mut out, len * size))
                        },
                    );
                }
            }
            How::Memory(dtype, place, map) => {
                let gather = |out: &mut [u8]| match dtype.bytes() {
                    1 => strided::<1>(memory.at(*place), map, runs, out),
                    2 => strided::<2>(memory.at(*place), map, runs, out),
                    4 => vectorized!(level, |_s| strided::<4>(memory.at(*place), map, runs, out)),
                    _ => strided::<8>(memory.at(*place), map, runs, out),
                };
                if *dtype == register(*dtype) {
                    return gather(out);
                }
                let stored = scratch.take(count * dtype.bytes());
                gather(stored);
                load(level, *dtype, stored, out);
            }
            How::View(map, source) if map.inner().stride == 0 => source.repeat(reader, map, runs, out, scratch),
            How::View(map, source) => {
                let (mut images, stride) = (Runs::new(count, &mut scratch), map.inner().stride);
                for run in runs {
                    map.pieces(run.start, run.len, |at, len| match stride {
                        1 => images.extend(at, len),
                        _ => (0..len as isize).for_each(|i| images.push(at.wrapping_add_signed(i * stride), 1)),
                    });
                }
                source.read(reader, images.all(), out, scratch);
            }
            How::Window(window) => window.read(reader.cx, runs, out, scratch),
            How::Join(parts) => join(parts, reader, runs, out, scratch),
            How::Lookup(dtype, place, first, rows) => {
                let (places, stored) = (scratch.take::<u64>(count), dtype.bytes());
                rows.read(reader, runs, cast_slice_mut(places), scratch.rest());
                let table = memory.at(*place).read(first * stored, place.len - first * stored);
                let gather = |out: &mut [u8]| match stored {
                    1 => look_up::<1>(table, places, out),
                    2 => look_up::<2>(table, places, out),
                    4 => look_up::<4>(table, places, out),
                    _ => look_up::<8>(table, places, out),
                };
                if *dtype == register(*dtype) {
                    return gather(out);
                }
                let elements = scratch.take(count * stored);
                gather(elements);
                load(level, *dtype, elements, out);
            }
            How::Gather(table, width, rows) => {
                let (mut wanted, mut count) = (Runs::new(count, &mut scratch), 0);
                by_rows(runs, *width, |row, _, _| {
                    wanted.extend(row, 1);
                    count += 1;
                });
                let numbers: &mut [u64] = scratch.take(count);
                rows.read(reader, wanted.all(), cast_slice_mut(numbers), scratch.rest());
                wanted.count = 0;
                by_rows(runs, *width, |_, column, len| {
                    wanted.push(numbers[wanted.count] as usize * width + column, len)
                });
                table.read(reader, wanted.all(), out, scratch);
            }
        }
    }

    /// Reads through a view whose inner axis repeats one element, which is computed once.
    fn repeat(&self, reader: Reader<'_>, map: &Affine, runs: &[Run], out: &mut [u8], mut scratch: Scratch<'_>) {
        #[inline(always)]
        fn spread<T: bytemuck::Pod>(values: &[u8], lengths: &[usize], out: &mut [u8]) {
            let mut out = cast_slice_mut::<_, T>(out);
            for (&value, &len) in bytemuck::cast_slice(values).iter().zip(lengths) {
                advance(&mut out, len).fill(value);
            }
        }
        let most = out.len() / self.size;
        let (mut images, lengths, mut count) = (Runs::new(most, &mut scratch), scratch.take(most), 0);
        for run in runs {
            map.pieces(run.start, run.len, |at, len| {
                images.extend(at, 1);
                lengths[count] = len;
                count += 1;
            });
        }
        let values = scratch.take(count * self.size);
        self.read(reader, images.all(), values, scratch);
        match self.size {
            4 => vectorized!(reader.cx.level, |_s| spread::<u32>(values, lengths, out)),
            _ => spread::<u64>(values, lengths, out),
        }
    }
}

fn join(parts: &[Part], reader: Reader<'_>, runs: &[Run], mut out: &mut [u8], mut scratch: Scratch<'_>) {
    let last = &parts[parts.len() - 1];
    // Pieces of one part wait until one of another comes.
    let (mut waiting, mut current, mut total) = (Runs::new(out.len() / last.source.size, &mut scratch), 0, 0);
    let mut flush = |waiting: &mut Runs<'_>, Part { source, .. }: &Part, total: usize| {
        if total > 0 {
            source.read(reader, waiting.all(), advance(&mut out, total * source.size), scratch.rest());
        }
        waiting.count = 0;
    };
    by_rows(runs, last.start + last.span, |row, mut column, mut len| {
        while len > 0 {
            let number = parts.partition_point(|part| part.start <= column) - 1;
            if number != current {
                flush(&mut waiting, &parts[current], std::mem::take(&mut total));
                current = number;
            }
            let Part { start, span, .. } = parts[number];
            let taken = len.min(start + span - column);
            waiting.extend(row * span + column - start, taken);
            (column, len, total) = (column + taken, len - taken, total + taken);
        }
    });
    flush(&mut waiting, &parts[current], total);
}
