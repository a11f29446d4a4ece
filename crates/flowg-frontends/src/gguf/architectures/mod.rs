//! One file for each family of architectures.

mod gemma;
mod gpt2;
mod llama;
mod mamba2;
mod phi3;
mod qwen;

use flowg_ir::Value;

use super::blocks::{Built, Decoder, Norm};

/// From the tokens to the logits.
pub(super) type Forward = fn(&mut Decoder<'_>) -> Built<Value>;

pub(super) const ARCHITECTURES: &[(&str, Norm, Forward)] = &[
    ("gemma2", Norm::Rms, gemma::gemma2),
    ("gemma3", Norm::Rms, gemma::gemma3),
    ("gpt2", Norm::Layer, gpt2::forward),
    ("llama", Norm::Rms, llama::forward),
    ("mamba2", Norm::Rms, mamba2::forward),
    ("phi3", Norm::Rms, phi3::forward),
    ("qwen2", Norm::Rms, qwen::qwen2),
    ("qwen3", Norm::Rms, qwen::qwen3),
    ("qwen3moe", Norm::Rms, qwen::qwen3moe),
];
