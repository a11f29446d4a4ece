//! Resizing images for a model, level for level as torchvision does it on the CPU.
//!
//! Another library's resizing is a level off in some pixels, and a model's logits show that.

use flowg_ir::{DType, Tensor};

use crate::image::{Pixels, check_size};

/// The most fractional bits of a weight. There are fewer if the greatest would not fit 16 bits.
const MOST_BITS: i32 = 22;

/// Keys' cubic kernel with `a = -1/2`, or the linear one.
fn kernel(distance: f64, is_cubic: bool) -> f64 {
    match (distance.abs(), is_cubic) {
        (t, false) => (1.0 - t).max(0.0),
        (t @ ..1.0, true) => (1.5 * t - 2.5) * t * t + 1.0,
        (t @ ..2.0, true) => ((2.5 - 0.5 * t) * t - 4.0) * t + 2.0,
        _ => 0.0,
    }
}

/// For each new pixel of a line, the first old pixel that it takes and the weights from there on.
fn taps(old: usize, new: usize, is_cubic: bool) -> Vec<(usize, Vec<f64>)> {
    let scale = old as f64 / new as f64;
    // Where a line shrinks the kernel widens, so that nothing aliases.
    let widening = scale.max(1.0);
    let reach = if is_cubic { 2.0 * widening } else { widening };
    let tap = |index: usize| {
        let centre = scale * (index as f64 + 0.5);
        let (first, end) = ((centre - reach + 0.5) as usize, old.min((centre + reach + 0.5) as usize));
        let weights = Vec::from_iter((first..end).map(|at| kernel((at as f64 + 0.5 - centre) / widening, is_cubic)));
        let total: f64 = weights.iter().sum();
        (first, weights.iter().map(|weight| weight / total).collect())
    };
    (0..new).map(tap).collect()
}

/// Stretches each line of `old` pixels to `new`, and gives the result with its lines as columns.
fn stretched(pixels: &[[u8; 3]], old: usize, new: usize, is_cubic: bool) -> Vec<[u8; 3]> {
    let (taps, lines) = (taps(old, new, is_cubic), pixels.len() / old);
    let greatest = taps.iter().flat_map(|(_, weights)| weights).fold(0.0, |most: f64, &weight| most.max(weight));
    let fixed = |weight: f64, bits: i32| (weight * 2f64.powi(bits)).round() as i32;
    let bits = (1..MOST_BITS).find(|&bits| fixed(greatest, bits + 1) > i16::MAX.into()).unwrap_or(MOST_BITS);
    let taps =
        Vec::from_iter(taps.iter().map(|(first, all)| (*first, Vec::from_iter(all.iter().map(|&w| fixed(w, bits))))));

    let mut turned = vec![[0; 3]; new * lines];
    for (number, line) in pixels.chunks(old).enumerate() {
        for (column, (first, weights)) in turned.chunks_mut(lines).zip(&taps) {
            let mut sums = [1i64 << (bits - 1); 3];
            for (pixel, &weight) in line[*first..].iter().zip(weights) {
                (0..3).for_each(|channel| sums[channel] += i64::from(pixel[channel]) * i64::from(weight));
            }
            column[number] = sums.map(|sum| (sum >> bits).clamp(0, 255) as u8);
        }
    }
    turned
}

/// An image `[H, W, C]` in front of white, and stretched to `[height, width]`, as `u8[height, width, 3]`.
pub fn resized(image: &Tensor, [height, width]: [usize; 2], is_cubic: bool) -> Result<Tensor, String> {
    check_size(height, width)?;
    let old = Pixels::of(image)?;
    let levels = stretched(&stretched(&old.rgb(), old.width, width, is_cubic), old.height, height, is_cubic);
    Tensor::from_bytes(DType::U8, [height, width, 3], levels.into_flattened()).map_err(|cause| cause.to_string())
}
