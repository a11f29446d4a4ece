//! Phi-3 and Phi-4.

use super::llama::LLAMA;
use super::{Defaults, Family, Fault, Translation, family};
use crate::checkpoint::layers::Sliding;

const PHI3: Defaults = &[
    ("hidden_size", 3072.0),
    ("intermediate_size", 8192.0),
    ("max_position_embeddings", 4096.0),
    ("original_max_position_embeddings", 4096.0),
    ("rms_norm_eps", 1e-5),
];

fn phi3(t: &mut Translation<'_>) -> Result<(), Fault> {
    t.sliding_window(Sliding::All)?;
    t.allow_own_code("modeling_phi3.Phi3ForCausalLM");
    ["full_attn_mod", "interpolate_factor"].into_iter().for_each(|key| t.config.allow(key, 1));
    t.config.allow("lm_head_bias", false);
    let mut rope = t.rope_parameters()?;
    // The first files have other names for LongRoPE.
    for key in ["rope_type", "type"] {
        if matches!(rope.peek(key).as_str(), Some("su" | "yarn")) {
            rope.set(key, "longrope");
        }
    }
    t.partial_rope(&mut rope)?;
    t.rope(rope)
}

pub(super) const FAMILIES: &[Family] = &[Family { biases: &[], ..family("phi3", "phi3", &[PHI3, LLAMA], phi3) }];
