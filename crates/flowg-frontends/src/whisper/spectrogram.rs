//! The log-mel spectrogram.

use std::f64::consts::{LOG10_E, TAU};

use flowg_ir::DType;
use flowg_ir::trace::Expr;

use crate::formula::signal;

/// The top of the highest filter, in hertz, whatever the rate.
const HIGHEST: f64 = 8000.0;
/// Slaney's mel scale is linear up to this frequency and mel, and logarithmic from there on.
const KNEE: (f64, f64) = (1000.0, 15.0);
/// The mels in which the frequency then grows 6.4 times.
const MELS_OF_STEP: f64 = 27.0;

/// How a recording is cut into frames, and a frame into bands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spectrogram {
    pub rate: usize,
    /// The samples in a frame, and from one frame to the next.
    pub frame: usize,
    pub hop: usize,
    pub mels: usize,
}

impl Spectrogram {
    /// The triangular filters, each of area 1: its first bin, and its weights from there on.
    fn filters(self) -> Vec<(usize, Vec<f64>)> {
        let hertz = |mel: f64| match mel - KNEE.1 {
            ..0.0 => KNEE.0 * mel / KNEE.1,
            above => KNEE.0 * 6.4f64.powf(above / MELS_OF_STEP),
        };
        let top = KNEE.1 + MELS_OF_STEP * (HIGHEST / KNEE.0).log(6.4);
        let (last, corner) = (self.frame / 2, |index: usize| hertz(top * index as f64 / (self.mels + 1) as f64));
        let spacing = (self.rate / 2) as f64 / last as f64;
        let filter = |mel: usize| {
            let [low, middle, high] = [mel, mel + 1, mel + 2].map(corner);
            let height = |at: f64| ((at - low) / (middle - low)).min((high - at) / (high - middle)).max(0.0);
            let bins = (low / spacing) as usize..=last.min((high / spacing) as usize);
            (*bins.start(), bins.map(|bin| height(bin as f64 * spacing) * 2.0 / (high - low)).collect())
        };
        (0..self.mels).map(filter).collect()
    }

    /// From samples to `[frames, mels]`: the logarithm of the power in each band.
    pub(super) fn log_mel(self, samples: Expr<'_>, frames: usize) -> Expr<'_> {
        let tracer = samples.tracer;
        tracer.set_origin("spectrogram");
        let hann = (0..self.frame).map(|index| 0.5 - 0.5 * (TAU * index as f64 / self.frame as f64).cos());
        let places = tracer.count(frames, 0, 2) * self.hop as i64 + tracer.count(self.frame, 1, 2);
        let windowed = samples.take(0, places) * tracer.floats(hann, DType::F32);
        let zeros = tracer.zeros(DType::F32, windowed.shape());
        let [real, imaginary] = signal::one_sided(signal::transform([windowed, zeros], &self.frame.into(), false));
        let power = real * real + imaginary * imaginary;

        // A filter spans few bins, so this is no matmul. Nor can a reduced precision then round the quiet bands away.
        let filters = self.filters();
        let span = filters.iter().map(|(_, weights)| weights.len()).max().unwrap_or(0).max(1);
        let bins = filters.iter().flat_map(|&(first, _)| (first..first + span).map(|bin| bin as i64));
        let weights = filters.iter().flat_map(|(_, weights)| (0..span).map(|bin| *weights.get(bin).unwrap_or(&0.0)));
        let [bins, weights] =
            [tracer.ints(bins, DType::I32), tracer.floats(weights, DType::F32)].map(|x| x.reshape([self.mels, span]));
        let bands = (power.swap_last().take(0, bins) * weights.unsqueeze(2)).sum(1).swap_last();
        bands.max(1e-10).log() * LOG10_E
    }
}
