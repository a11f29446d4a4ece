//! Qwen3-Next and Qwen3.5: three layers of Gated DeltaNet to each one of gated attention.

use crate::gguf::blocks::{Attention, Built, Decoder, Experts, KeyHeads, Pairs, QkNorm, Sections};

fn is_recurrent(model: &Decoder<'_>) -> Built<bool> {
    let interval = model.source.optional_size("full_attention_interval")?.unwrap_or(4);
    Ok(model.source.flag_of("attention.recurrent_layers", model.layer())?.unwrap_or(model.is_within(interval)))
}

fn forward(model: &mut Decoder<'_>, key_heads: KeyHeads) -> Built {
    let attention = Attention { norm: QkNorm::Head, is_gated: true, ..model.rotary_attention(Pairs::Halves)? };
    let attention = model.on_axes(attention, Sections::InTurn)?;
    model.accept_state_space();
    let x = model.embed()?;
    let x = model.transformer(
        x,
        |model, x| if is_recurrent(model)? { model.delta_net(x, key_heads) } else { model.attend(x, &attention) },
        |model, x| match model.has_experts()? && !model.has("ffn_up") {
            true => model.experts(x, &Experts::default()),
            false => model.swiglu(x),
        },
    )?;
    model.logits(x)
}

pub(super) fn qwen3next(model: &mut Decoder<'_>) -> Built {
    forward(model, KeyHeads::Grouped)
}

/// Converting a checkpoint to GGUF reorders the heads of its values.
pub(super) fn qwen35(model: &mut Decoder<'_>) -> Built {
    forward(model, if model.source.is_checkpoint() { KeyHeads::Grouped } else { KeyHeads::Tiled })
}
