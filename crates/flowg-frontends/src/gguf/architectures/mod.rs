//! One file for each family of architectures.

mod cohere;
mod deepseek;
mod gemma;
mod gemma3n;
mod gemma4;
mod glm;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod llama4;
mod mamba2;
mod nemotron;
mod olmo;
mod phi;
mod qwen;
mod qwen35;
mod starcoder2;

use flowg_ir::Value;

use super::blocks::{Built, Decoder, Norm, Traits};

pub(super) struct Architecture {
    /// Its `general.architecture`.
    pub(super) name: &'static str,
    pub(super) traits: Traits,
    /// From the tokens to the logits.
    pub(super) forward: fn(&mut Decoder<'_>) -> Built<Value>,
}

const USUAL: Traits = Traits { norm: Norm::Rms, predicts_ahead: false };
const LAYER_NORM: Traits = Traits { norm: Norm::Layer, ..USUAL };
const PREDICTS_AHEAD: Traits = Traits { predicts_ahead: true, ..USUAL };

pub(super) const ARCHITECTURES: &[Architecture] = &[
    Architecture { name: "cohere2", traits: LAYER_NORM, forward: cohere::cohere2 },
    Architecture { name: "command-r", traits: LAYER_NORM, forward: cohere::command_r },
    Architecture { name: "deepseek2", traits: PREDICTS_AHEAD, forward: deepseek::forward },
    Architecture { name: "gemma2", traits: USUAL, forward: gemma::gemma2 },
    Architecture { name: "gemma3", traits: USUAL, forward: gemma::gemma3 },
    Architecture { name: "gemma3n", traits: USUAL, forward: gemma3n::forward },
    Architecture { name: "gemma4", traits: USUAL, forward: gemma4::forward },
    Architecture { name: "glm4moe", traits: PREDICTS_AHEAD, forward: glm::forward },
    Architecture { name: "gpt-oss", traits: USUAL, forward: gpt_oss::forward },
    Architecture { name: "gpt2", traits: LAYER_NORM, forward: gpt2::forward },
    Architecture { name: "granite", traits: USUAL, forward: granite::forward },
    Architecture { name: "granitehybrid", traits: USUAL, forward: granite::forward },
    Architecture { name: "granitemoe", traits: USUAL, forward: granite::forward },
    Architecture { name: "lfm2", traits: USUAL, forward: lfm2::forward },
    Architecture { name: "lfm2moe", traits: USUAL, forward: lfm2::forward },
    Architecture { name: "llama", traits: USUAL, forward: llama::llama },
    Architecture { name: "llama4", traits: USUAL, forward: llama4::forward },
    Architecture { name: "mamba2", traits: USUAL, forward: mamba2::forward },
    Architecture { name: "mistral3", traits: USUAL, forward: llama::mistral3 },
    Architecture { name: "nemotron_h", traits: PREDICTS_AHEAD, forward: nemotron::forward },
    Architecture { name: "nemotron_h_moe", traits: PREDICTS_AHEAD, forward: nemotron::forward },
    Architecture { name: "olmo2", traits: USUAL, forward: olmo::forward },
    Architecture { name: "phi2", traits: LAYER_NORM, forward: phi::phi2 },
    Architecture { name: "phi3", traits: USUAL, forward: phi::phi3 },
    Architecture { name: "qwen2", traits: USUAL, forward: qwen::qwen2 },
    Architecture { name: "qwen2moe", traits: USUAL, forward: qwen::qwen2 },
    Architecture { name: "qwen2vl", traits: USUAL, forward: qwen::qwen2 },
    Architecture { name: "qwen3", traits: USUAL, forward: qwen::qwen3 },
    Architecture { name: "qwen35", traits: PREDICTS_AHEAD, forward: qwen35::qwen35 },
    Architecture { name: "qwen35moe", traits: PREDICTS_AHEAD, forward: qwen35::qwen35 },
    Architecture { name: "qwen3moe", traits: USUAL, forward: qwen::qwen3 },
    Architecture { name: "qwen3next", traits: PREDICTS_AHEAD, forward: qwen35::qwen3next },
    Architecture { name: "qwen3vl", traits: USUAL, forward: qwen::qwen3 },
    Architecture { name: "qwen3vlmoe", traits: USUAL, forward: qwen::qwen3 },
    Architecture { name: "smollm3", traits: USUAL, forward: llama::smollm3 },
    Architecture { name: "starcoder2", traits: LAYER_NORM, forward: starcoder2::forward },
];
