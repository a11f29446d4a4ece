//! The families of checkpoints, as `transformers` configures them: one file for each.

mod deepseek;
mod gemma;
mod gpt2;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod olmo;
mod phi;
mod qwen;
mod qwen35;

use super::config::Translation;
use crate::error::Fault;

/// What omitted settings are.
type Defaults = &'static [(&'static str, f64)];

pub(super) struct Family {
    pub(super) model_type: &'static str,
    pub(super) architecture: &'static str,
    /// Its own names for settings, and the usual ones.
    pub(super) aliases: &'static [(&'static str, &'static str)],
    /// An earlier entry wins.
    pub(super) defaults: &'static [Defaults],
    /// The names of its activation.
    pub(super) activations: &'static [&'static str],
    /// The settings that give projections a bias, each with the start of those tensors' names in GGUF.
    pub(super) biases: &'static [(&'static str, &'static str)],
    /// Takes the settings that are not those of every family.
    pub(super) translate: fn(&mut Translation<'_>) -> Result<(), Fault>,
}

const ATTENTION_BIAS: (&str, &str) = ("attention_bias", "attn_");
const MLP_BIAS: (&str, &str) = ("mlp_bias", "ffn_");

const fn family(
    model_type: &'static str,
    architecture: &'static str,
    defaults: &'static [Defaults],
    translate: fn(&mut Translation<'_>) -> Result<(), Fault>,
) -> Family {
    let (activations, biases) = (&["silu", "swish"], &[ATTENTION_BIAS]);
    Family { model_type, architecture, aliases: &[], defaults, activations, biases, translate }
}

pub(super) fn all() -> impl Iterator<Item = &'static Family> {
    let files = [
        deepseek::FAMILIES,
        gemma::FAMILIES,
        gpt2::FAMILIES,
        gpt_oss::FAMILIES,
        granite::FAMILIES,
        lfm2::FAMILIES,
        llama::FAMILIES,
        olmo::FAMILIES,
        phi::FAMILIES,
        qwen::FAMILIES,
        qwen35::FAMILIES,
    ];
    files.into_iter().flatten()
}
