//! What an [`Engine`](super::Engine) is asked for, and what it gives.

use crate::{Constraint, Prompt, Result, Sampling};

/// A prompt, and how to continue it.
#[derive(Clone)]
#[non_exhaustive]
pub struct Request {
    /// What to continue.
    pub prompt: Prompt,
    /// At least one token and at most so many will follow it.
    pub limit: usize,
    /// How they are chosen.
    pub sampling: Sampling,
    /// It shares cached prefixes only with requests that have the same.
    pub salt: Vec<u8>,
    /// What is added to the logits of some tokens. Minus infinity bans one.
    pub bias: Vec<(u32, f32)>,
    /// Tokens that are banned until so many have been generated, such as those that end a text.
    pub withheld: (Vec<u32>, usize),
    /// What the generated text must match. A token that ends a text follows when that is complete.
    pub constraint: Option<Constraint>,
    /// Asks for each token's log probability, with so many of the likeliest beside it.
    pub logprobs: Option<usize>,
    /// Asks for those of the prompt's tokens too. No prefix is then reused.
    pub scores_prompt: bool,
    /// How many of the prompt's last tokens count as generated already.
    pub(crate) generated: usize,
}

impl Request {
    /// A request with nothing else set.
    pub fn new(prompt: impl Into<Prompt>, limit: usize, sampling: Sampling) -> Self {
        let (prompt, salt, bias) = (prompt.into(), Vec::new(), Vec::new());
        Self {
            prompt,
            limit,
            sampling,
            salt,
            bias,
            withheld: Default::default(),
            constraint: None,
            logprobs: None,
            scores_prompt: false,
            generated: 0,
        }
    }
}

/// A sequence that [`Engine::start`](super::Engine::start) took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Started {
    /// Its slot, by which its outputs name it.
    pub slot: usize,
    /// How many tokens of its prompt need no prefill.
    pub reused: usize,
    /// The most tokens that it gives: fewer than were asked for if the context is too short for them.
    pub limit: usize,
}

/// Natural logarithms of the model's own probabilities, before any penalty, bias, constraint, filter or temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// That of the token that came.
    pub chosen: f32,
    /// The likeliest tokens, in order.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    /// The most of the likeliest tokens that can be asked for.
    pub const MOST: usize = 20;
}

/// A token that a step gave one sequence.
#[derive(Debug)]
#[non_exhaustive]
pub struct Output {
    /// The sequence's slot.
    pub slot: usize,
    /// Its next token, or why it alone has failed.
    pub token: Result<u32>,
    /// Whether it has failed or reached its limit, so that the slot is free again.
    pub is_last: bool,
    /// The token's, if they were asked for.
    pub logprobs: Option<Logprobs>,
    /// With a sequence's first token, if they were asked for: those of each token of the prompt but its first.
    pub prompt_logprobs: Vec<Logprobs>,
    /// Whether it was drafted, and so took no step of its own.
    pub was_drafted: bool,
}

impl Output {
    pub(crate) fn failure(slot: usize, cause: crate::Error) -> Self {
        Self { slot, token: Err(cause), is_last: true, logprobs: None, prompt_logprobs: Vec::new(), was_drafted: false }
    }
}
