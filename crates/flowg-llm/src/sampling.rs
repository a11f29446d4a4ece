//! How a token is chosen from logits.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use crate::{Error, Result};

/// How tokens are chosen. The fields apply in their order, and tokens that tie pass a filter together. The default is greedy.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits of the last tokens, or multiplies those that are negative; 1 changes nothing.
    pub repetition_penalty: f32,
    /// How many of the last tokens that looks at, the prompt's included: 64 by default.
    pub repetition_window: usize,
    /// Is taken off a token's logit for each time that it has been generated.
    pub frequency_penalty: f32,
    /// Is taken off a token's logit if it has been generated.
    pub presence_penalty: f32,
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
        Self {
            repetition_penalty: 1.0,
            repetition_window: 64,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            temperature: 0.0,
            seed: 0,
        }
    }
}

impl Sampling {
    /// The seed that a user means by `number`. Nothing and -1 mean a random one, and so does 2³² - 1, which is how
    /// llama.cpp spells -1.
    pub fn seed_of(number: Option<i128>) -> u64 {
        match number {
            None | Some(-1 | 0xffff_ffff) => RandomState::new().hash_one(0),
            Some(number) => number as u64,
        }
    }

    /// These settings, with those that a user has named in their place. Greedy decoding would make nothing of a filter, so
    /// one that comes without a temperature brings a temperature of 1.
    #[must_use]
    pub fn overridden(self, temperature: Option<f32>, top_k: Option<usize>, [top_p, min_p]: [Option<f32>; 2]) -> Self {
        let filters = top_k.is_some() || top_p.is_some() || min_p.is_some();
        Self {
            temperature: temperature.unwrap_or(if filters && self.temperature == 0.0 { 1.0 } else { self.temperature }),
            top_k: top_k.unwrap_or(self.top_k),
            top_p: top_p.unwrap_or(self.top_p),
            min_p: min_p.unwrap_or(self.min_p),
            ..self
        }
    }

    /// Refuses settings that are out of range.
    pub fn check(&self) -> Result<()> {
        let ranges = [
            ("repetition penalty", self.repetition_penalty, 0.01..=100.0),
            ("frequency penalty", self.frequency_penalty, -100.0..=100.0),
            ("presence penalty", self.presence_penalty, -100.0..=100.0),
            ("top-p", self.top_p, 0.0..=1.0),
            ("min-p", self.min_p, 0.0..=1.0),
            ("temperature", self.temperature, 0.0..=1e6),
        ];
        match ranges.into_iter().find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, range)) => {
                Err(Error::Input(format!("a {name} of {value} is out of range: {} to {}", range.start(), range.end())))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn is_greedy(&self) -> bool {
        self.temperature == 0.0 || self.top_k == 1
    }

    pub(crate) fn penalizes(&self) -> bool {
        (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1.0, 0.0, 0.0)
    }

    /// The factor and the offset of each token that is penalized after `tokens`, of which so many are the prompt.
    pub(crate) fn penalties(&self, tokens: &[u32], prompt: usize) -> BTreeMap<u32, [f32; 2]> {
        let mut penalties = BTreeMap::new();
        if (self.frequency_penalty, self.presence_penalty) != (0.0, 0.0) {
            for &token in &tokens[prompt..] {
                penalties.entry(token).or_insert([1.0, self.presence_penalty])[1] += self.frequency_penalty;
            }
        }
        for &token in tokens.iter().rev().take(if self.repetition_penalty == 1.0 { 0 } else { self.repetition_window })
        {
            penalties.entry(token).or_insert([1.0, 0.0])[0] = self.repetition_penalty;
        }
        penalties
    }

    /// The `index`th number of the seed's SplitMix64 sequence, which no library update can change, as two words.
    pub(crate) fn key(&self, index: usize) -> [i32; 2] {
        let mut bits = self.seed.wrapping_add((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^= bits >> 31;
        [bits as i32, (bits >> 32) as i32]
    }
}
