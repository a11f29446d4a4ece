//! The `llama` architecture: Llama 1 to 3, Mistral, SmolLM and their kin.

use flowg_ir::{MetadataValue, Module};

use super::blocks::{Decoder, Sizes};
use super::source::Source;
use crate::error::Fault;

/// Settings that would change the result, each with the values that mean "off".
const NOT_IMPLEMENTED: &[(&str, &[f64])] = &[
    ("expert_count", &[0.0]),
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.scale", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    ("final_logit_softcapping", &[0.0]),
    ("embedding_scale", &[0.0, 1.0]),
    ("residual_scale", &[0.0, 1.0]),
    ("logit_scale", &[0.0, 1.0]),
    ("use_parallel_residual", &[0.0]),
];

pub(super) fn build(source: &mut Source, module: &mut Module) -> Result<(), Fault> {
    NOT_IMPLEMENTED.iter().try_for_each(|(key, neutral)| source.require_neutral(key, neutral))?;
    let sizes = Sizes::read(source)?;
    // A window that spans the whole context hides nothing.
    if !matches!(source.get("attention.sliding_window"), Some(&MetadataValue::Int(window)) if window >= sizes.context as i64)
    {
        source.require_neutral("attention.sliding_window", &[0.0])?;
    }
    let epsilon = source.number("attention.layer_norm_rms_epsilon")? as f32;

    let mut model = Decoder::new(source, module, sizes)?;
    let rope = model.rope(true)?;
    let mut x = model.embed()?;
    for index in 0..sizes.layers {
        let layer = format!("blk.{index}");
        let normed = model.rms_norm(&format!("{layer}.attn_norm"), x, epsilon)?;
        let mut attended = model.attend(&layer, normed, rope)?;
        if index + 1 == sizes.layers {
            // The cache is complete, and from here on no token reads another.
            (attended, x) = (model.wanted(attended)?, model.wanted(x)?);
        }
        let update = model.attention_output(&layer, attended)?;
        let h = model.add(x, update)?;
        let normed = model.rms_norm(&format!("{layer}.ffn_norm"), h, epsilon)?;
        let update = model.swiglu(&layer, normed)?;
        x = model.add(h, update)?;
    }
    let normed = model.rms_norm("output_norm", x, epsilon)?;
    let forward = model.finish(normed)?;
    Ok(module.add_function(forward)?)
}
