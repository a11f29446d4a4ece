//! Choosing a token from logits, on the host.

use crate::{Error, Result};

/// How tokens are chosen. The filters apply in the order of the fields, before the temperature. The default is greedy.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest tokens that hold this share of the probability.
    pub top_p: f32,
    /// Drops tokens less likely than this share of the likeliest.
    pub min_p: f32,
    /// Divides the logits; 0 always takes the likeliest token.
    pub temperature: f32,
    /// The same seed and logits give the same tokens.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { top_k: 0, top_p: 1.0, min_p: 0.0, temperature: 0.0, seed: 0 }
    }
}

impl Sampling {
    pub(crate) fn check(&self) -> Result<()> {
        let ranges =
            [("temperature", self.temperature, f32::MAX), ("top-p", self.top_p, 1.0), ("min-p", self.min_p, 1.0)];
        match ranges.into_iter().find(|&(_, value, most)| !(0.0..=most).contains(&value)) {
            Some((name, value, _)) => Err(Error::Input(format!("a {name} of {value} is out of range"))),
            None => Ok(()),
        }
    }

    pub(crate) fn is_greedy(&self) -> bool {
        self.temperature == 0.0 || self.top_k == 1
    }

    /// The `index`th number in [0, 1) of the seed's SplitMix64 sequence, which no library update can change.
    fn uniform(&self, index: usize) -> f64 {
        let mut bits = self.seed.wrapping_add((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((bits ^ bits >> 31) >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Draws the `index`th token of a text, at a temperature above 0.
    pub(crate) fn draw(&self, logits: &[f32], index: usize) -> Result<u32> {
        let best = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        if !best.is_finite() || logits.iter().any(|logit| logit.is_nan()) {
            return Err(Error::NotFinite);
        }
        let mut kept: Vec<(f32, u32)> = logits.iter().map(|logit| logit - best).zip(0..).collect();
        let likeliest_first = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let cuts = (1..kept.len()).contains(&self.top_k);
        if cuts {
            kept.select_nth_unstable_by(self.top_k, likeliest_first);
            kept.truncate(self.top_k);
        }
        if cuts || self.top_p < 1.0 {
            kept.sort_unstable_by(likeliest_first);
        }
        if self.top_p < 1.0 {
            kept.truncate(quantile(&kept, 1.0, self.top_p.into()) + 1);
        }
        let floor = self.min_p.ln();
        kept.retain(|&(logit, _)| logit >= floor);
        Ok(kept[quantile(&kept, self.temperature.into(), self.uniform(index))].1)
    }
}

/// The index at which the running sum of the tokens' probabilities reaches `share`.
fn quantile(tokens: &[(f32, u32)], temperature: f64, share: f64) -> usize {
    let running = tokens.iter().scan(0.0, |sum, &(logit, _)| {
        *sum += (f64::from(logit) / temperature).exp();
        Some(*sum)
    });
    let running: Vec<f64> = running.collect();
    let goal = share * running[running.len() - 1];
    running.partition_point(|&sum| sum < goal || sum == 0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_shares(sampling: Sampling, weights: [f64; 4]) {
        let logits = [0.1f32, 0.4, 0.2, 0.3].map(f32::ln);
        let mut counts = [0.0; 4];
        (0..20_000).for_each(|index| counts[sampling.draw(&logits, index).unwrap() as usize] += 1.0 / 20_000.0);
        for (count, weight) in counts.into_iter().zip(weights) {
            let share = weight / weights.iter().sum::<f64>();
            // Four standard deviations of a binomial share.
            assert!(
                (count - share).abs() <= 4.0 * (share * (1.0 - share) / 20_000.0).sqrt() + 1e-9,
                "{sampling:?}: {counts:?}"
            );
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let plain = Sampling { temperature: 1.0, ..Sampling::default() };
        assert_shares(plain, [1.0, 4.0, 2.0, 3.0]);
        assert_shares(Sampling { temperature: 0.5, ..plain }, [1.0, 16.0, 4.0, 9.0]);
        assert_shares(Sampling { top_k: 2, ..plain }, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(Sampling { top_p: 0.8, ..plain }, [0.0, 4.0, 2.0, 3.0]);
        assert_shares(Sampling { top_p: 0.0, ..plain }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Sampling { min_p: 0.6, ..plain }, [0.0, 4.0, 0.0, 3.0]);
    }

    #[test]
    fn broken_logits_are_refused() {
        let plain = Sampling { temperature: 1.0, ..Sampling::default() };
        for logits in [&[0.0, f32::NAN][..], &[0.0, f32::INFINITY], &[f32::NEG_INFINITY], &[]] {
            assert!(plain.draw(logits, 0).is_err());
        }
    }
}
