//! The selective scan and the delta rule, token by token.

use super::element::{View, write_float};
use crate::DType;

pub(super) fn advance(operands: [&View<'_>; 6], rate: Option<&View<'_>>, next: &mut [u8], y: &mut [u8]) {
    let [state, x, decay, b, c, sequences] = operands;
    let &[streams, heads, width, depth] = &state.shape[..] else { unreachable!("the graph is verified") };
    let (tokens, groups) = (b.shape[0], b.shape[1]);
    next.copy_from_slice(state.bytes);
    let [x, decay, b, c] = [x, decay, b, c].map(|view| view.read(0..view.shape.iter().product()));
    let rate = rate.map(|rate| rate.read(0..tokens * heads));
    for token in 0..tokens {
        let Some(sequence) = usize::try_from(sequences.int(token)).ok().filter(|&s| s < streams) else { continue };
        for line in 0..heads * width {
            let (head, place) = (line / width, token * heads * width + line);
            let (decay, group) = (decay[token * heads + head], (token * groups + head / (heads / groups)) * depth);
            let elements = next[4 * (sequence * heads * width + line) * depth..][..4 * depth].as_chunks_mut().0;
            let faded = |old: &[u8; 4]| if decay == 0.0 { 0.0 } else { decay * f64::from(f32::from_le_bytes(*old)) };
            let stored = rate.as_ref().map_or(x[place], |rate| {
                let recalled: f64 = elements.iter().zip(&b[group..]).map(|(old, b)| faded(old) * b).sum();
                rate[token * heads + head] * (x[place] - recalled)
            });
            let mut sum = 0.0;
            for (n, element) in elements.iter_mut().enumerate() {
                let new = (faded(element) + stored * b[group + n]) as f32;
                *element = new.to_le_bytes();
                sum += f64::from(new) * c[group + n];
            }
            write_float(DType::F32, sum, &mut y[4 * place..][..4]);
        }
    }
}
