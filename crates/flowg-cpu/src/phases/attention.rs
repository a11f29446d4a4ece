//! Attention, with a running softmax over blocks of keys, so that memory does not grow with the context.
//!
//! The queries that share a head's keys are its *rows*. Many rows go in the lanes of vectors, which makes both matmuls
//! ordinary tiles and the softmax elementwise. A few rows are taken one by one, with their features in the lanes.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{Cut, parts};
use crate::expr::{Resident, Sink, Source};
use crate::kernels::dense::{self, Element, Segment, Sums};
use crate::kernels::softmax::{self, Running};
use crate::memory::{LINE, Scratch, Writer};
use crate::pool::{Context, Phase};
use crate::simd::{LANES, Level};

/// From this many rows on, they go in the lanes.
pub(crate) const MANY_ROWS: usize = 10;
/// Keys in a block.
const KEYS: usize = 96;

pub(crate) enum Scores {
    /// Each token sees the KV cache up to its position. The sources give i64 that are in range.
    Cached { scale: f32, window: usize, cap: f32, sequences: Source, positions: Source },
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
    pub(crate) slots: usize,
    pub(crate) width: usize,
    pub(crate) rows: Cut,
}

/// Rows of one head and one sequence.
struct Rows<'a> {
    head: usize,
    sequence: usize,
    first: usize,
    /// For each, where its query starts, and how many keys it sees.
    starts: &'a [usize],
    visible: &'a [usize],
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

    /// The first key that a row sees, given the end of those.
    fn first(&self, visible: usize) -> usize {
        match self.scores {
            Scores::Cached { window: window @ 1.., .. } => visible.saturating_sub(window),
            _ => 0,
        }
    }

    /// The keys that any of the rows sees. Blocks end at fixed slots, so a row's bits do not depend on the other rows.
    fn blocks(&self, rows: &Rows<'_>) -> impl Iterator<Item = Range<usize>> {
        let ends = || rows.visible.iter().copied();
        let (first, end) = (self.first(ends().min().unwrap_or(0)), ends().max().unwrap_or(0));
        parts(first / KEYS * KEYS..end, KEYS).map(move |block| block.start.max(first)..block.end)
    }

    fn cap(&self, level: Level, scores: &mut [f32]) {
        if let Scores::Cached { cap, .. } = self.scores
            && cap != 0.0
        {
            softmax::cap(level, cap, scores);
        }
    }

    /// Reads some of the keys or of the values that `rows` see.
    fn fetch<'a>(
        &self,
        source: &Source,
        rows: &Rows<'_>,
        slots: &Range<usize>,
        room: &'a mut [f32],
        cx: Context<'_>,
        mut scratch: Scratch<'_>,
    ) -> &'a [f32] {
        let (starts, out) = (scratch.take(slots.len()), &mut room[..slots.len() * self.width]);
        for (start, slot) in starts.iter_mut().zip(slots.clone()) {
            *start = self.width
                * match self.scores {
                    Scores::Cached { .. } => (rows.sequence * self.slots + slot) * self.heads + rows.head,
                    Scores::Plain { .. } => rows.head * self.slots + slot,
                };
        }
        source.read_rows(cx, (starts, self.width), &[], cast_slice_mut(out), scratch);
        out
    }

    fn one_by_one(&self, rows: &Rows<'_>, queries: &[f32], out: &mut [f32], cx: Context<'_>, mut scratch: Scratch<'_>) {
        let (width, count) = (self.width, rows.starts.len());
        let (room, weights, logits) =
            (scratch.take(KEYS * width), scratch.take::<f32>(count * KEYS), scratch.take(KEYS));
        let [peaks, totals] = [(); 2].map(|()| scratch.take(count));
        let mut running = Running::new(peaks, totals, out);
        for slots in self.blocks(rows) {
            let within = |slot: usize| slot.saturating_sub(slots.start).min(slots.len());
            let passed = |row: usize| within(self.first(rows.visible[row]));
            let seen = |row: usize| within(rows.visible[row]) - passed(row);
            let keys = self.fetch(&self.keys, rows, &slots, room, cx, scratch.rest());
            for (row, (query, scores)) in queries.chunks(width).zip(weights.chunks_mut(KEYS)).enumerate() {
                let scores = &mut scores[..seen(row)];
                softmax::products(cx.level, query, &keys[passed(row) * width..], scores);
                self.cap(cx.level, scores);
                if let Scores::Plain { logits: source, .. } = &self.scores {
                    let start = (rows.head * self.tokens + rows.first + row) * self.slots + slots.start;
                    let (held, logits) = (Resident { bytes: cast_slice(scores), pitch: 0 }, &mut logits[..slots.len()]);
                    source.read_rows(cx, (&[start], slots.len()), &[held], cast_slice_mut(logits), scratch.rest());
                    scores.copy_from_slice(logits);
                }
            }
            let values = self.fetch(&self.values, rows, &slots, room, cx, scratch.rest());
            for (row, scores) in weights.chunks_mut(KEYS).enumerate() {
                running.add_to_row(cx.level, row, scores, seen(row), &values[passed(row) * width..]);
            }
        }
        for (out, total) in out.chunks_mut(width).zip(totals) {
            out.iter_mut().for_each(|x| *x /= *total);
            self.guard(*total, out);
        }
    }

    fn in_lanes(&self, rows: &Rows<'_>, queries: &[f32], out: &mut [f32], cx: Context<'_>, mut scratch: Scratch<'_>) {
        let (width, count, panels) = (self.width, rows.starts.len(), rows.starts.len().div_ceil(LANES));
        let (lanes, turned) = (panels * LANES, scratch.take::<[f32; LANES]>(panels * width));
        turned.fill([0.0; LANES]);
        for (row, query) in queries.chunks(width).enumerate() {
            turned[row / LANES * width..].iter_mut().zip(query).for_each(|(step, &x)| step[row % LANES] = x);
        }
        let (room, [key_starts, starts]) = (scratch.take(KEYS * width), [(); 2].map(|()| scratch.take(KEYS)));
        key_starts.iter_mut().enumerate().for_each(|(key, start)| *start = key * width);
        let [scores, logits, peaks, totals, sums] =
            [KEYS, KEYS, 1, 1, width].map(|len| scratch.take::<f32>(len * lanes));
        let mut running = Running::new(peaks, totals, sums);
        for slots in self.blocks(rows) {
            let block = dense::Block {
                left: cast_slice(self.fetch(&self.keys, rows, &slots, room, cx, scratch.rest())),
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
            for (row, visible) in rows.visible.iter().enumerate() {
                (0..self.first(*visible).saturating_sub(slots.start).min(slots.len()))
                    .chain(visible.saturating_sub(slots.start)..slots.len())
                    .for_each(|key| scores[key * lanes + row] = f32::NEG_INFINITY);
            }
            running.add_to_lanes(cx.level, scores, self.fetch(&self.values, rows, &slots, room, cx, scratch.rest()));
        }
        for (row, out) in out.chunks_mut(width).enumerate() {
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
        let [queries, out] = [(); 2].map(|()| scratch.take::<f32>(rows.starts.len() * self.width));
        self.queries.read_rows(cx, (rows.starts, self.width), &[], cast_slice_mut(queries), scratch.rest());
        if let Scores::Cached { scale, .. } = self.scores {
            queries.iter_mut().for_each(|x| *x *= scale);
        }
        let many = self.rows.count >= MANY_ROWS;
        if many {
            self.in_lanes(rows, queries, out, cx, scratch.rest());
        }
        // In a tile, a value that is not finite also spoils the rows that give it no weight because they do not see it.
        if !many
            || matches!(self.scores, Scores::Cached { .. }) && out.iter().fold(false, |any, x| any | !x.is_finite())
        {
            self.one_by_one(rows, queries, out, cx, scratch.rest());
        }
        self.sink.finish(
            cx,
            writer,
            rows.starts,
            self.width,
            &[Resident { bytes: cast_slice(out), pitch: 4 * self.width }],
            scratch,
        );
    }
}

impl Phase for Attention {
    fn tasks(&self) -> usize {
        self.heads * self.rows.tasks()
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        let (head, rows) = (task / self.rows.tasks(), self.rows.range(task % self.rows.tasks()));
        let [starts, visible, owners] = [(); 3].map(|()| scratch.take::<usize>(rows.len()));
        let tokens = rows.start / self.sharing..rows.end.div_ceil(self.sharing);
        let [of_sequence, of_position] = [(); 2].map(|()| scratch.take::<u64>(tokens.len()));
        if let Scores::Cached { sequences, positions, .. } = &self.scores {
            sequences.read_all(cx, tokens.start, cast_slice_mut(of_sequence), scratch.rest());
            positions.read_all(cx, tokens.start, cast_slice_mut(of_position), scratch.rest());
        }
        for (i, row) in rows.clone().enumerate() {
            let token = row / self.sharing;
            (starts[i], owners[i], visible[i]) = match self.scores {
                Scores::Plain { .. } => ((head * self.tokens + row) * self.width, 0, self.slots),
                Scores::Cached { .. } => (
                    ((token * self.heads + head) * self.sharing + row % self.sharing) * self.width,
                    of_sequence[token - tokens.start] as usize,
                    of_position[token - tokens.start] as usize + 1,
                ),
            };
        }
        let mut done = 0;
        for same in owners.chunk_by(|a, b| a == b) {
            let (starts, visible) = (&starts[done..][..same.len()], &visible[done..][..same.len()]);
            self.attend(
                &Rows { head, sequence: same[0], first: rows.start + done, starts, visible },
                cx,
                writer,
                scratch.rest(),
            );
            done += same.len();
        }
    }
}
