//! One file for each family of architectures.

mod gemma;
mod gpt2;
mod llama;
mod mamba2;
mod phi3;
mod qwen;

use flowg_ir::Value;

use super::blocks::{Built, Decoder, Norm, Traits};
use crate::contract::Memory;

pub(super) struct Architecture {
    /// Its `general.architecture`.
    pub(super) name: &'static str,
    pub(super) traits: Traits,
    /// From the tokens to the logits.
    pub(super) forward: fn(&mut Decoder<'_>) -> Built<Value>,
}

const USUAL: Traits = Traits { norm: Norm::Rms, memory: Memory::KvCache };

pub(super) const ARCHITECTURES: &[Architecture] = &[
    Architecture { name: "gemma2", traits: USUAL, forward: gemma::gemma2 },
    Architecture { name: "gemma3", traits: USUAL, forward: gemma::gemma3 },
    Architecture { name: "gpt2", traits: Traits { norm: Norm::Layer, ..USUAL }, forward: gpt2::forward },
    Architecture { name: "llama", traits: USUAL, forward: llama::forward },
    Architecture { name: "mamba2", traits: Traits { memory: Memory::Recurrent, ..USUAL }, forward: mamba2::forward },
    Architecture { name: "phi3", traits: USUAL, forward: phi3::forward },
    Architecture { name: "qwen2", traits: USUAL, forward: qwen::qwen2 },
    Architecture { name: "qwen3", traits: USUAL, forward: qwen::qwen3 },
    Architecture { name: "qwen3moe", traits: USUAL, forward: qwen::qwen3moe },
];
