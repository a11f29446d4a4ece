//! DeepSeek V2 and V3, and their kin such as Kimi K2 and GLM-4.7-Flash: latent attention, and after some dense layers
//! experts with shared ones.

use crate::gguf::blocks::{Attention, Built, Decoder, Experts, Gating, Pairs, Temperature};

/// The widths are those of a head after its projection from the latent vector.
fn attention(model: &mut Decoder<'_>) -> Built<Attention> {
    let is_absorbed = model.source.get("attention.key_length_mla").is_some();
    let mut attention = model.attention_with(if is_absorbed { "_mla" } else { "" })?;
    model.source.accept(&["attention.key_length", "attention.value_length"]);

    let is_interleaved = model.source.optional_flag("rope.interleaved")?.unwrap_or(true);
    let pairs = if is_interleaved { Pairs::Neighbours } else { Pairs::Halves };
    // With a rate of its own, YaRN's growth goes to the whole head, and not to its rotated part.
    let mut rope = model.scaled_rope(&attention, pairs, model.rope_base(1e4)?)?;
    if let Some(growth) = model.own_growth(0.1)? {
        rope.magnitude /= model.usual_growth()?;
        attention.scale *= growth * growth;
    }
    if model.source.is_checkpoint() {
        attention.scale = model.source.number("attention.scale")?;
    } else {
        // llama.cpp also scales the scores by what is left of the magnitude.
        attention.scale *= rope.magnitude * rope.magnitude;
    }
    if let Some(scale) = model.source.factor("attention.temperature_scale")? {
        let length = model.source.size("attention.temperature_length")?;
        attention.temperature = Some(Temperature { scale, length, offset: 0 });
    }
    Ok(Attention { rope: Some(rope), ..attention })
}

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let attention = attention(model)?;
    // Only a sigmoid router has a bias, and the first files of GLM-4.7-Flash have no other sign of it.
    let has_bias = model.source.has(&format!("blk.{}.exp_probs_b.bias", model.layers - 1));
    let gating = if has_bias { Gating::Sigmoid } else { Gating::Softmax };
    let experts = Experts { gating, normalizes: false, ..Experts::default() };
    let x = model.embed()?;
    let x = model.transformer(
        x,
        |model, x| model.attend_latent(x, &attention),
        |model, x| if model.is_dense()? { model.swiglu(x) } else { model.experts(x, &experts) },
    )?;
    model.logits(x)
}
