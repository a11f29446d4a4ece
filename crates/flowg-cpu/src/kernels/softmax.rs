//! Sums of values weighted by a softmax whose scores come block by block.
//!
//! A row gets the same bits whether it is taken alone or in a lane: each sum is one chain, over the features or the keys in order.

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::ahead::Ahead;
use super::dense::{Sums, multiply_crosswise};
use super::math::{exp, tanh};
use crate::simd::{LANES, Level, Simd, vectorized};

/// Keys in a block.
pub(crate) const KEYS: usize = 96;
const PANELS: usize = KEYS / LANES;

/// Puts a block's keys in the lanes: `out` gets, for each feature, that of all keys.
pub(crate) fn transpose(level: Level, keys: &[f32], out: &mut [[f32; KEYS]], ahead: Ahead<'_>) {
    let (width, mut ahead) = (out.len(), ahead.over(keys.len().div_ceil(LANES * LANES)));
    vectorized!(level, |s| {
        for (panel, keys) in keys.chunks(LANES * width).enumerate() {
            let (last, (squares, rest)) = (keys.len() - width, out.as_chunks_mut::<LANES>());
            for (number, square) in squares.iter_mut().enumerate() {
                ahead.ask(s);
                let mut rows = [s.zero(); LANES];
                for (key, row) in rows.iter_mut().enumerate() {
                    *row = cast(keys[last.min(key * width) + number * LANES..].as_chunks::<LANES>().0[0]);
                }
                for (feature, column) in square.iter_mut().zip(&s.transpose(rows)) {
                    feature.as_chunks_mut::<LANES>().0[panel] = cast(*column);
                }
            }
            for (feature, out) in (width / LANES * LANES..).zip(rest) {
                out[panel * LANES..]
                    .iter_mut()
                    .zip(keys[feature..].iter().step_by(width))
                    .for_each(|(out, x)| *out = *x);
            }
        }
    })
}

/// The product of a query with each of the keys that have been [transposed](transpose).
pub(crate) fn scores(level: Level, query: &[f32], keys: &[[f32; KEYS]]) -> [f32; KEYS] {
    vectorized!(level, |s| {
        let mut sums = [s.zero(); PANELS];
        for (&x, feature) in query.iter().zip(keys) {
            for (sum, &line) in sums.iter_mut().zip(feature.as_chunks::<LANES>().0) {
                *sum = s.fma(cast(line), s.float(x), *sum);
            }
        }
        bytemuck::pod_read_unaligned(cast_slice(&sums))
    })
}

/// Bends each score towards `±cap`.
pub(crate) fn cap(level: Level, cap: f32, scores: &mut [f32]) {
    vectorized!(level, |s| {
        for scores in scores.chunks_mut(LANES) {
            let mut line = [0.0; LANES];
            line[..scores.len()].copy_from_slice(scores);
            line = cast(s.mul(tanh(s, s.mul(cast(line), s.float(cap.recip()))), s.float(cap)));
            scores.copy_from_slice(&line[..scores.len()]);
        }
    })
}

/// For each row, the largest score so far, and its weights and weighted values summed up relative to that.
pub(crate) struct Running<'a> {
    peaks: &'a mut [f32],
    totals: &'a mut [f32],
    sums: &'a mut [f32],
}

/// Scales `N` vectors of sums from feature `first` on, and adds those features of each value by its weight. It gives the
/// sum of the weights, whose chain of additions takes no time beside the others.
#[inline(always)]
fn weigh<S: Simd, const N: usize>(
    s: S,
    sums: &mut [f32],
    first: usize,
    scale: f32,
    weights: &[f32],
    values: &[f32],
) -> f32 {
    let (width, lines) = (sums.len(), &mut sums[first..].as_chunks_mut::<LANES>().0[..N]);
    let (mut held, mut total) = ([s.zero(); N], 0.0);
    for (held, line) in held.iter_mut().zip(&*lines) {
        *held = s.mul(cast(*line), s.float(scale));
    }
    for (&weight, value) in weights.iter().zip(values.chunks_exact(width)) {
        total += weight;
        for (held, line) in held.iter_mut().zip(&value[first..].as_chunks::<LANES>().0[..N]) {
            *held = s.fma(s.float(weight), cast(*line), *held);
        }
    }
    for (line, held) in lines.iter_mut().zip(held) {
        *line = cast(held);
    }
    total
}

impl<'a> Running<'a> {
    pub(crate) fn new(peaks: &'a mut [f32], totals: &'a mut [f32], sums: &'a mut [f32]) -> Self {
        // A finite start, so that a block of hidden keys takes no infinity from another.
        peaks.fill(f32::MIN);
        totals.fill(0.0);
        sums.fill(0.0);
        Self { peaks, totals, sums }
    }

    /// Takes the first `seen` scores of a block for one row, where the sums lie row by row.
    pub(crate) fn add_to_row(&mut self, level: Level, row: usize, scores: &mut [f32], seen: usize, values: &[f32]) {
        if seen == 0 {
            return;
        }
        let scores = &mut scores[..seen.next_multiple_of(LANES)];
        scores[seen..].fill(f32::NEG_INFINITY);
        let width = self.sums.len() / self.peaks.len();
        let (peak, total, sums) = (&mut self.peaks[row], &mut self.totals[row], &mut self.sums[row * width..][..width]);
        vectorized!(level, |s| {
            // A NaN is lost here, but its weight shows it.
            let (lines, mut peaks) = (scores.as_chunks_mut::<LANES>().0, s.float(*peak));
            for &line in &*lines {
                peaks = s.larger_or_second(cast(line), peaks);
            }
            let new = cast::<_, [f32; LANES]>(peaks).into_iter().fold(*peak, |a, b| if a > b { a } else { b });
            let [scale, ..]: [f32; LANES] = cast(exp(s, s.float(std::mem::replace(peak, new) - new)));
            for line in lines {
                *line = cast(exp(s, s.sub(cast(*line), s.float(new))));
            }

            let (weights, mut first, mut added) = (&scores[..seen], 0, None);
            while first + 4 * LANES <= width {
                added = Some(weigh::<_, 4>(s, sums, first, scale, weights, values));
                first += 4 * LANES;
            }
            while first + LANES <= width {
                added = Some(weigh::<_, 1>(s, sums, first, scale, weights, values));
                first += LANES;
            }
            for (feature, sum) in sums.iter_mut().enumerate().skip(first) {
                *sum *= scale;
                for (&weight, &value) in weights.iter().zip(values[feature..].iter().step_by(width)) {
                    *sum = s.mul_add(weight, value, *sum);
                }
            }
            *total = s.mul_add(*total, scale, added.unwrap_or_else(|| weights.iter().sum()));
        })
    }

    /// Takes a block for all rows, which are the inner axis of the scores and of the sums.
    pub(crate) fn add_to_lanes(&mut self, level: Level, scores: &mut [f32], values: &[f32]) {
        let lanes = self.peaks.len();
        vectorized!(level, |s| {
            let (peaks, totals) = (self.peaks.as_chunks_mut::<LANES>().0, self.totals.as_chunks_mut::<LANES>().0);
            for (panel, (peaks, totals)) in peaks.iter_mut().zip(totals).enumerate() {
                let (lines, mut peak, mut total) = (scores.as_chunks_mut::<LANES>().0, cast(*peaks), s.zero());
                for key in lines.chunks_exact(lanes / LANES) {
                    peak = s.larger_or_second(cast(key[panel]), peak);
                }
                for key in lines.chunks_exact_mut(lanes / LANES) {
                    let weights = exp(s, s.sub(cast(key[panel]), peak));
                    (key[panel], total) = (cast(weights), s.add(total, weights));
                }
                let scale = exp(s, s.sub(cast(*peaks), peak));
                (*peaks, *totals) = (cast(peak), cast(s.fma(cast(*totals), scale, total)));
                for feature in self.sums.as_chunks_mut::<LANES>().0.chunks_exact_mut(lanes / LANES) {
                    feature[panel] = cast(s.mul(cast(feature[panel]), scale));
                }
            }
        });
        let (width, panels) = (self.sums.len() / lanes, lanes / LANES);
        let mut sums = Sums::new(cast_slice_mut(self.sums), panels, false);
        multiply_crosswise(level, values, width, cast_slice(scores), &mut sums);
    }
}
