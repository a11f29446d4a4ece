//! GPT-2.

use super::{Defaults, Family, Fault, Translation, family};
use crate::checkpoint::layers::Sliding;

const GPT2: Defaults = &[
    ("hidden_size", 768.0),
    ("num_hidden_layers", 12.0),
    ("num_attention_heads", 12.0),
    ("max_position_embeddings", 1024.0),
    ("layer_norm_epsilon", 1e-5),
];

fn gpt2(t: &mut Translation<'_>) -> Result<(), Fault> {
    let usual = t.size("embedding_length").saturating_mul(4);
    t.set("feed_forward_length", t.int("feed_forward_length").unwrap_or(usual));
    t.config.default_to("tie_word_embeddings", true);
    t.sliding_window(Sliding::Never)
}

pub(super) const FAMILIES: &[Family] = &[Family {
    activations: &["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
    biases: &[],
    ..family("gpt2", "gpt2", &[GPT2], gpt2)
}];
