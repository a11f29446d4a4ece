//! Attention over a KV cache, which reads only the slots that a token sees.

use rayon::prelude::*;

use super::element::{View, write_float};
use super::matmul::dot;
use crate::error::ensure;
use crate::{AttentionOperands, CachedAttention, DType};

fn clamped(indices: &View<'_>, at: usize, len: usize) -> usize {
    indices.int(at).clamp(0, len as i128 - 1) as usize
}

/// The slots that a token sees, counted through the whole cache.
fn visible(x: &AttentionOperands<&View<'_>>, token: usize, window: usize) -> Vec<usize> {
    let (all_pages, page_len) = (x.keys.shape[0], x.keys.shape[1]);
    let (streams, own_pages) = x.pages.map_or((all_pages, 1), |pages| (pages.shape[0], pages.shape[1]));
    let (sequence, latest) = (clamped(x.sequences, token, streams), clamped(x.positions, token, own_pages * page_len));
    let earliest = if window == 0 { 0 } else { (latest + 1).saturating_sub(window) };
    let earliest = x.firsts.map_or(earliest, |firsts| earliest.max(clamped(firsts, token, latest + 1)));
    let page = |number| x.pages.map_or(sequence, |pages| clamped(pages, sequence * own_pages + number, all_pages));
    (earliest..=latest).map(|slot| page(slot / page_len) * page_len + slot % page_len).collect()
}

/// The features of one head in one slot.
fn entry(cache: &View<'_>, scales: Option<&View<'_>>, row: usize) -> Vec<f64> {
    let width = cache.shape[3];
    let Some(scales) = scales else { return cache.read(row * width..(row + 1) * width) };
    let scales = scales.read(row * scales.shape[3]..(row + 1) * scales.shape[3]);
    (0..width).map(|i| cache.int(row * width + i) as f64 * scales[i * scales.len() / width]).collect()
}

pub(super) fn attend(operands: &[&View<'_>], attention: &CachedAttention, out: &mut [u8]) -> Result<(), String> {
    let x = attention.operands(operands).expect("the graph is verified");
    ensure!(!x.keys.bytes.is_empty() && x.pages.is_none_or(|pages| !pages.bytes.is_empty()), "the cache is empty");
    let [scale, cap] = [attention.scale, attention.cap].map(|factor| f64::from(factor.get()));
    let (kv_heads, width) = (x.keys.shape[2], x.keys.shape[3]);
    let (group, sinks) = (x.queries.shape[1] / kv_heads, x.sinks.map(|sinks| sinks.read(0..sinks.shape[0])));
    let value_width = if attention.value_width == 0 { x.values.shape[3] } else { attention.value_width as usize };
    out.par_chunks_mut(group * value_width * 4).enumerate().for_each(|(index, out)| {
        let (token, kv_head) = (index / kv_heads, index % kv_heads);
        let slots = visible(&x, token, attention.window as usize);
        let [keys, values] = [(x.keys, 0), (x.values, 1)].map(|(cache, which)| {
            let scales = x.scales.map(|scales| scales[which]);
            Vec::from_iter(slots.iter().map(|slot| entry(cache, scales, slot * kv_heads + kv_head)))
        });
        let capped = |score: f64| if cap == 0.0 { score } else { cap * (score / cap).tanh() };
        let queries = x.queries.read(index * group * width..(index + 1) * group * width);
        let heads = queries.chunks_exact(width).zip(out.chunks_exact_mut(value_width * 4));
        for ((query, out), head) in heads.zip(kv_head * group..) {
            let scores: Vec<_> = keys.iter().map(|key| capped(dot(query, key) * scale)).collect();
            let peak = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
            let mut total = sinks.as_ref().map_or(0.0, |sinks| (sinks[head] - peak).exp());
            let mut mixed = vec![0.0; value_width];
            for (score, value) in scores.iter().zip(&values) {
                let weight = (score - peak).exp();
                total += weight;
                mixed.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
            }
            out.chunks_exact_mut(4).zip(mixed).for_each(|(out, sum)| write_float(DType::F32, sum / total, out));
        }
    });
    Ok(())
}
