//! Sums of values weighted by a softmax whose scores come block by block.

use bytemuck::{cast, cast_slice, cast_slice_mut};

use super::dense::{Sums, multiply_crosswise};
use super::math::exp;
use crate::simd::{LANES, Level, Simd, vectorized};

/// The product of a query with each key.
pub(crate) fn products(level: Level, query: &[f32], keys: &[f32], out: &mut [f32]) {
    let (whole, rest) = query.as_chunks::<LANES>();
    vectorized!(level, |s| {
        for (out, key) in out.iter_mut().zip(keys.chunks_exact(query.len())) {
            let ((key, key_rest), mut sums) = (key.as_chunks::<LANES>(), s.zero());
            for (&a, &b) in whole.iter().zip(key) {
                sums = s.fma(cast(a), cast(b), sums);
            }
            *out = rest.iter().zip(key_rest).fold(s.sum(sums), |sum, (a, b)| sum + a * b);
        }
    })
}

/// For each row, the largest score so far, and its weights and weighted values summed up relative to that.
pub(crate) struct Running<'a> {
    peaks: &'a mut [f32],
    totals: &'a mut [f32],
    sums: &'a mut [f32],
}

/// A NaN may be lost here; its weight will show it.
#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// Scales `N` vectors of sums from feature `first` on, and adds those features of each value by its weight.
#[inline(always)]
fn weigh<S: Simd, const N: usize>(s: S, sums: &mut [f32], first: usize, scale: f32, weights: &[f32], values: &[f32]) {
    let (width, lines) = (sums.len(), &mut sums[first..].as_chunks_mut::<LANES>().0[..N]);
    let mut held = [s.zero(); N];
    for (held, line) in held.iter_mut().zip(&*lines) {
        *held = s.mul(cast(*line), s.float(scale));
    }
    for (&weight, value) in weights.iter().zip(values.chunks_exact(width)) {
        for (held, line) in held.iter_mut().zip(&value[first..].as_chunks::<LANES>().0[..N]) {
            *held = s.fma(s.float(weight), cast(*line), *held);
        }
    }
    for (line, held) in lines.iter_mut().zip(held) {
        *line = cast(held);
    }
}

impl<'a> Running<'a> {
    pub(crate) fn new(peaks: &'a mut [f32], totals: &'a mut [f32], sums: &'a mut [f32]) -> Self {
        // A finite start, so that a block of hidden keys takes no infinity from another.
        peaks.fill(f32::MIN);
        totals.fill(0.0);
        sums.fill(0.0);
        Self { peaks, totals, sums }
    }

    /// Takes a block for one row, where the sums lie row by row.
    pub(crate) fn add_to_row(&mut self, level: Level, row: usize, scores: &mut [f32], values: &[f32]) {
        let width = self.sums.len() / self.peaks.len();
        let (peak, total, sums) = (&mut self.peaks[row], &mut self.totals[row], &mut self.sums[row * width..][..width]);
        vectorized!(level, |s| {
            let ((whole, rest), mut peaks) = (scores.as_chunks::<LANES>(), [*peak; LANES]);
            for scores in whole {
                for (peak, &score) in peaks.iter_mut().zip(scores) {
                    *peak = larger(score, *peak);
                }
            }
            let new = peaks.iter().chain(rest).fold(*peak, |peak, &score| larger(score, peak));
            let scale = exp(s, std::mem::replace(peak, new) - new);
            for score in scores.iter_mut() {
                *score = exp(s, *score - new);
            }
            let ((whole, rest), mut totals) = (scores.as_chunks::<LANES>(), s.zero());
            for &weights in whole {
                totals = s.add(totals, cast(weights));
            }
            *total = rest.iter().fold(*total * scale + s.sum(totals), |total, weight| total + weight);

            let mut first = 0;
            while first + 4 * LANES <= width {
                weigh::<_, 4>(s, sums, first, scale, scores, values);
                first += 4 * LANES;
            }
            while first + LANES <= width {
                weigh::<_, 1>(s, sums, first, scale, scores, values);
                first += LANES;
            }
            for (feature, sum) in sums.iter_mut().enumerate().skip(first) {
                let terms = scores.iter().zip(values[feature..].iter().step_by(width));
                *sum = terms.fold(*sum * scale, |sum, (weight, value)| sum + weight * value);
            }
        })
    }

    /// Takes a block for all rows, which are the inner axis of the scores and of the sums.
    pub(crate) fn add_to_lanes(&mut self, level: Level, scores: &mut [f32], values: &[f32]) {
        const MOST: usize = 4 * LANES;
        let lanes = self.peaks.len();
        let (mut before, mut scales) = ([0.0; MOST], [0.0; MOST]);
        before[..lanes].copy_from_slice(self.peaks);
        vectorized!(level, |s| {
            let (peaks, totals) = (self.peaks.as_chunks_mut::<LANES>().0, self.totals.as_chunks_mut::<LANES>().0);
            for (panel, (peaks, totals)) in peaks.iter_mut().zip(totals).enumerate() {
                let (mut peak, mut total) = (*peaks, s.zero());
                let lines = &mut scores.as_chunks_mut::<LANES>().0[panel..];
                for line in lines.iter().step_by(lanes / LANES) {
                    for i in 0..LANES {
                        peak[i] = larger(line[i], peak[i]);
                    }
                }
                for line in lines.iter_mut().step_by(lanes / LANES) {
                    let mut weights = *line;
                    for i in 0..LANES {
                        weights[i] = exp(s, weights[i] - peak[i]);
                    }
                    (*line, total) = (weights, s.add(total, cast(weights)));
                }
                let scale = &mut scales.as_chunks_mut::<LANES>().0[panel];
                for i in 0..LANES {
                    scale[i] = exp(s, before[panel * LANES + i] - peak[i]);
                }
                (*peaks, *totals) = (peak, cast(s.fma(cast(*totals), cast(*scale), total)));
                for line in self.sums.as_chunks_mut::<LANES>().0[panel..].iter_mut().step_by(lanes / LANES) {
                    *line = cast(s.mul(cast(*line), cast(*scale)));
                }
            }
        });
        let (width, panels) = (self.sums.len() / lanes, lanes / LANES);
        let mut sums = Sums { lines: cast_slice_mut(self.sums), pitch: panels, panels, fresh: false };
        multiply_crosswise(level, values, width, cast_slice(scores), &mut sums);
    }
}
