//! Attention, with a running softmax over blocks of keys, so that memory does not grow with the context.
//!
//! The queries that share a head's keys are its *rows*. Many rows go in the lanes of vectors, which makes both matmuls
//! ordinary tiles and the softmax elementwise. A few rows are taken one by one, with keys or features in the lanes.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Cut, parts};
use crate::expr::{Resident, Sink, Source};
use crate::kernels::ahead::Ahead;
use crate::kernels::dense::{self, Element, Segment, Sums};
use crate::kernels::softmax::{self, KEYS, Running};
use crate::memory::{LINE, Scratch, Writer};
use crate::pool::{Context, Phase};
use crate::simd::{LANES, Level};

/// From this many rows on, they go in the lanes.
pub(crate) const MANY_ROWS: usize = 10;

/// How tokens see a KV cache. The sources of indices give i64 that are in range.
pub(crate) struct Cache {
    pub(crate) scale: f32,
    pub(crate) window: usize,
    pub(crate) cap: f32,
    pub(crate) sequences: Source,
    pub(crate) positions: Source,
    pub(crate) firsts: Option<Source>,
    pub(crate) sinks: Option<Source>,
    /// The page table, and its entries for each sequence.
    pub(crate) pages: Option<(Source, usize)>,
    /// The features that a value has, of which fewer may be read.
    pub(crate) value_pitch: usize,
}

pub(crate) enum Scores {
    Cached(Box<Cache>),
    /// What the softmax takes, from the products: by head, key and token if there are many rows, or else by head, token and key.
    Plain {
        logits: Source,
        /// Whether a row whose softmax is NaN gives zeros.
        is_guarded: bool,
    },
}

pub(crate) struct Attention {
    pub(crate) queries: Source,
    pub(crate) keys: Source,
    pub(crate) values: Source,
    pub(crate) scores: Scores,
    pub(crate) sink: Sink,
    pub(crate) tokens: usize,
    /// Heads of keys, and the heads of queries for each.
    pub(crate) heads: usize,
    pub(crate) sharing: usize,
    /// Those of a sequence, or of a page.
    pub(crate) slots: usize,
    pub(crate) width: usize,
    pub(crate) value_width: usize,
    pub(crate) rows: Cut,
}

/// Rows of one head and one sequence.
struct Rows<'a> {
    head: usize,
    sequence: usize,
    first: usize,
    /// For each, its number among all queries, and the keys that it sees.
    numbers: &'a [usize],
    visible: &'a [[usize; 2]],
}

impl Attention {
    pub(crate) fn cut(rows: usize, heads: usize, threads: usize) -> Cut {
        Cut::by(
            rows,
            match rows {
                ..MANY_ROWS => rows.div_ceil((threads / heads).max(1)),
                _ if heads * rows < 1024 => 2 * LANES,
                _ => 4 * LANES,
            },
        )
    }

    fn cache(&self) -> Option<&Cache> {
        if let Scores::Cached(cache) = &self.scores { Some(cache) } else { None }
    }

    /// The keys that any of the rows sees. Blocks end at fixed slots, so a row's bits do not depend on the other rows.
    fn blocks(&self, rows: &Rows<'_>) -> impl Iterator<Item = Range<usize>> {
        let first = rows.visible.iter().map(|[first, _]| *first).min().unwrap_or(0);
        let end = rows.visible.iter().map(|[_, end]| *end).max().unwrap_or(0);
        parts(first / KEYS * KEYS..end, KEYS).map(move |block| block.start.max(first)..block.end)
    }

    fn cap(&self, level: Level, scores: &mut [f32]) {
        if let Some(&Cache { cap, .. }) = self.cache()
            && cap != 0.0
        {
            softmax::cap(level, cap, scores);
        }
    }

    /// Finds which line of the keys, and of the values, holds each of the slots for `rows`.
    fn locate<'a>(
        &self,
        rows: &Rows<'_>,
        slots: &Range<usize>,
        room: &'a mut [usize],
        cx: Context<'_>,
        mut scratch: Scratch<'_>,
    ) -> &'a [usize] {
        let lines = &mut room[..slots.len()];
        let Some(cache) = self.cache() else {
            lines.iter_mut().zip(slots.clone()).for_each(|(line, slot)| *line = rows.head * self.slots + slot);
            return lines;
        };
        let numbers = slots.start / self.slots..slots.end.div_ceil(self.slots);
        let pages = scratch.take::<u64>(numbers.len());
        match &cache.pages {
            Some((table, own)) => {
                table.read_all(cx, rows.sequence * own + numbers.start, cast_slice_mut(pages), scratch)
            }
            None => pages.fill(rows.sequence as u64),
        }
        let places = pages.iter().flat_map(|&page| page as usize * self.slots..(page as usize + 1) * self.slots);
        let places = places.skip(slots.start % self.slots);
        lines.iter_mut().zip(places).for_each(|(line, place)| *line = place * self.heads + rows.head);
        lines
    }

    /// Reads `width` features of some lines that are `pitch` apart.
    fn fetch<'a>(
        (source, pitch, width): (&Source, usize, usize),
        lines: &[usize],
        room: &'a mut [f32],
        cx: Context<'_>,
        mut scratch: Scratch<'_>,
    ) -> &'a mut [f32] {
        let (starts, out) = (scratch.take(lines.len()), &mut room[..lines.len() * width]);
        starts.iter_mut().zip(lines).for_each(|(start, line)| *start = line * pitch);
        source.read_rows(cx, (starts, width), &[], cast_slice_mut(out), scratch);
        out
    }

    /// The keys and the values, as [`Self::fetch`] takes them.
    fn entries(&self) -> [(&Source, usize, usize); 2] {
        let value_pitch = self.cache().map_or(self.value_width, |cache| cache.value_pitch);
        [(&self.keys, self.width, self.width), (&self.values, value_pitch, self.value_width)]
    }

    /// Adds the weight of each row's sink to its total.
    fn add_sinks(&self, rows: &Rows<'_>, peaks: &[f32], totals: &mut [f32], cx: Context<'_>, mut scratch: Scratch<'_>) {
        let Some(source) = self.cache().and_then(|cache| cache.sinks.as_ref()) else { return };
        let sinks = scratch.take::<f32>(self.sharing);
        source.read_all(cx, rows.head * self.sharing, cast_slice_mut(sinks), scratch);
        for ((total, peak), number) in totals.iter_mut().zip(peaks).zip(rows.numbers) {
            *total += (sinks[number % self.sharing] - peak).exp();
        }
    }

    fn one_by_one(&self, rows: &Rows<'_>, queries: &[f32], out: &mut [f32], cx: Context<'_>, mut scratch: Scratch<'_>) {
        let (width, count) = (self.width, rows.numbers.len());
        let (room, weights, logits) =
            (scratch.take(KEYS * width.max(self.value_width)), scratch.take::<f32>(count * KEYS), scratch.take(KEYS));
        let [peaks, totals] = [(); 2].map(|()| scratch.take(count));
        let ([all_keys, all_values], lines, keys) = (self.entries(), scratch.take(KEYS), scratch.take(width));
        let wanted = scratch.take(KEYS * self.value_width.div_ceil(LANES));
        keys.fill([0.0; KEYS]);
        let mut running = Running::new(peaks, totals, out);
        for slots in self.blocks(rows) {
            let lines = self.locate(rows, &slots, lines, cx, scratch.rest());
            let within = |slot: usize| slot.saturating_sub(slots.start).min(slots.len());
            let passed = |row: usize| within(rows.visible[row][0]);
            let seen = |row: usize| within(rows.visible[row][1]) - passed(row);
            let (mut ahead, (source, pitch, len)) = (Ahead::new(wanted), all_values);
            lines.iter().for_each(|line| source.want(line * pitch, len, cx, &mut ahead));
            softmax::transpose(cx.level, Self::fetch(all_keys, lines, room, cx, scratch.rest()), keys, ahead);
            for (row, (query, scores)) in queries.chunks(width).zip(weights.chunks_mut(KEYS)).enumerate() {
                let scores = &mut scores[..seen(row)];
                scores.copy_from_slice(&softmax::scores(cx.level, query, keys)[passed(row)..][..seen(row)]);
                self.cap(cx.level, scores);
                if let Scores::Plain { logits: source, .. } = &self.scores {
                    let start = (rows.head * self.tokens + rows.first + row) * self.slots + slots.start;
                    let (held, logits) = (Resident { bytes: cast_slice(scores), pitch: 0 }, &mut logits[..slots.len()]);
                    source.read_rows(cx, (&[start], slots.len()), &[held], cast_slice_mut(logits), scratch.rest());
                    scores.copy_from_slice(logits);
                }
            }
            let values = Self::fetch(all_values, lines, room, cx, scratch.rest());
            for (row, scores) in weights.chunks_mut(KEYS).enumerate() {
                running.add_to_row(cx.level, row, scores, seen(row), &values[passed(row) * self.value_width..]);
            }
        }
        self.add_sinks(rows, peaks, totals, cx, scratch);
        for (out, total) in out.chunks_mut(self.value_width).zip(totals) {
            let inverse = total.recip();
            out.iter_mut().for_each(|x| *x *= inverse);
            self.guard(*total, out);
        }
    }

    fn in_lanes(&self, rows: &Rows<'_>, queries: &[f32], out: &mut [f32], cx: Context<'_>, mut scratch: Scratch<'_>) {
        let (width, count, panels) = (self.width, rows.numbers.len(), rows.numbers.len().div_ceil(LANES));
        let (lanes, turned) = (panels * LANES, scratch.take::<[f32; LANES]>(panels * width));
        turned.fill([0.0; LANES]);
        for (row, query) in queries.chunks(width).enumerate() {
            turned[row / LANES * width..].iter_mut().zip(query).for_each(|(step, &x)| step[row % LANES] = x);
        }
        let (room, [key_starts, starts]) =
            (scratch.take(KEYS * width.max(self.value_width)), [(); 2].map(|()| scratch.take(KEYS)));
        key_starts.iter_mut().enumerate().for_each(|(key, start)| *start = key * width);
        let [scores, logits, peaks, totals, sums] =
            [KEYS, KEYS, 1, 1, self.value_width].map(|len| scratch.take::<f32>(len * lanes));
        let ([all_keys, all_values], lines) = (self.entries(), scratch.take(KEYS));
        let mut running = Running::new(peaks, totals, sums);
        for slots in self.blocks(rows) {
            let lines = self.locate(rows, &slots, lines, cx, scratch.rest());
            let block = dense::Block {
                left: cast_slice(Self::fetch(all_keys, lines, room, cx, scratch.rest())),
                rows: &key_starts[..slots.len()],
                segments: &[Segment { start: 0, len: width }],
                right: cast_slice(turned),
                panel_bytes: width * LINE,
            };
            let mut scores = &mut scores[..slots.len() * lanes];
            let mut products = Sums::new(cast_slice_mut(scores), panels, true);
            dense::multiply(cx.level, Element::F32, &block, &mut products);
            self.cap(cx.level, scores);
            if let Scores::Plain { logits: source, .. } = &self.scores {
                let (starts, logits) = (&mut starts[..slots.len()], &mut logits[..slots.len() * count]);
                for (start, slot) in starts.iter_mut().zip(slots.clone()) {
                    *start = (rows.head * self.slots + slot) * self.tokens + rows.first;
                }
                let held = Resident { bytes: cast_slice(scores), pitch: 4 * lanes };
                source.read_rows(cx, (starts, count), &[held], cast_slice_mut(logits), scratch.rest());
                if count == lanes {
                    scores = logits;
                } else {
                    scores
                        .chunks_mut(lanes)
                        .zip(logits.chunks(count))
                        .for_each(|(to, from)| to[..count].copy_from_slice(from));
                }
            }
            for (row, [first, end]) in rows.visible.iter().enumerate() {
                (0..first.saturating_sub(slots.start).min(slots.len()))
                    .chain(end.saturating_sub(slots.start)..slots.len())
                    .for_each(|key| scores[key * lanes + row] = f32::NEG_INFINITY);
            }
            running.add_to_lanes(cx.level, scores, Self::fetch(all_values, lines, room, cx, scratch.rest()));
        }
        self.add_sinks(rows, peaks, totals, cx, scratch);
        for (row, out) in out.chunks_mut(self.value_width).enumerate() {
            let inverse = totals[row].recip();
            out.iter_mut().zip(sums[row..].iter().step_by(lanes)).for_each(|(out, sum)| *out = sum * inverse);
            self.guard(totals[row], out);
        }
    }

    fn guard(&self, total: f32, row: &mut [f32]) {
        if matches!(self.scores, Scores::Plain { is_guarded: true, .. }) && (total.is_nan() || total == 0.0) {
            row.fill(0.0);
        }
    }

    fn attend(&self, rows: &Rows<'_>, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        let [queries, out] =
            [self.width, self.value_width].map(|width| scratch.take::<f32>(rows.numbers.len() * width));
        let queries = Self::fetch((&self.queries, self.width, self.width), rows.numbers, queries, cx, scratch.rest());
        if let Some(Cache { scale, .. }) = self.cache() {
            queries.iter_mut().for_each(|x| *x *= scale);
        }
        // A batch that decodes has many rows, but few for each sequence.
        let many = if self.cache().is_some() { rows.numbers.len() } else { self.rows.count } >= MANY_ROWS;
        if many {
            self.in_lanes(rows, queries, out, cx, scratch.rest());
        }
        // In a tile, a value that is not finite also spoils the rows that give it no weight because they do not see it.
        if !many || self.cache().is_some() && out.iter().fold(false, |any, x| any | !x.is_finite()) {
            self.one_by_one(rows, queries, out, cx, scratch.rest());
        }
        let (width, starts) = (self.value_width, scratch.take(rows.numbers.len()));
        starts.iter_mut().zip(rows.numbers).for_each(|(start, number)| *start = number * width);
        self.sink.finish(cx, writer, starts, width, &[Resident { bytes: cast_slice(out), pitch: 4 * width }], scratch);
    }
}

impl Phase for Attention {
    fn tasks(&self) -> usize {
        self.heads * self.rows.tasks()
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        let (head, rows) = (task / self.rows.tasks(), self.rows.range(task % self.rows.tasks()));
        let [numbers, owners] = [(); 2].map(|()| scratch.take::<usize>(rows.len()));
        let visible = scratch.take::<[usize; 2]>(rows.len());
        let tokens = rows.start / self.sharing..rows.end.div_ceil(self.sharing);
        let [sequences, positions, firsts] = [(); 3].map(|()| scratch.take::<u64>(tokens.len()));
        if let Some(cache) = self.cache() {
            cache.sequences.read_all(cx, tokens.start, cast_slice_mut(sequences), scratch.rest());
            cache.positions.read_all(cx, tokens.start, cast_slice_mut(positions), scratch.rest());
            match &cache.firsts {
                Some(source) => source.read_all(cx, tokens.start, cast_slice_mut(firsts), scratch.rest()),
                None => firsts.fill(0),
            }
        }
        for (i, row) in rows.clone().enumerate() {
            let Some(cache) = self.cache() else {
                (numbers[i], owners[i], visible[i]) = (head * self.tokens + row, 0, [0, self.slots]);
                continue;
            };
            let token = row / self.sharing;
            let [sequence, last, first] = [&sequences, &positions, &firsts].map(|of| of[token - tokens.start] as usize);
            let earliest = if cache.window == 0 { 0 } else { (last + 1).saturating_sub(cache.window) };
            numbers[i] = (token * self.heads + head) * self.sharing + row % self.sharing;
            (owners[i], visible[i]) = (sequence, [first.clamp(earliest, last), last + 1]);
        }
        let mut done = 0;
        for same in owners.chunk_by(|a, b| a == b) {
            let (numbers, visible) = (&numbers[done..][..same.len()], &visible[done..][..same.len()]);
            let rows = Rows { head, sequence: same[0], first: rows.start + done, numbers, visible };
            self.attend(&rows, cx, writer, scratch.rest());
            done += same.len();
        }
    }
}
