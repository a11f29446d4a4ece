//! OLMo 2: norms after each block and none before it. In Olmo 3 three layers of four slide, with a rope that is not
//! stretched.

use crate::gguf::blocks::{Attention, Built, Decoder, Pairs, QkNorm};

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let global = Attention { norm: QkNorm::Whole, ..model.rotary_attention(Pairs::Halves)? };
    let mut local = global;
    if model.source.optional_count("attention.sliding_window")? > Some(0) {
        let base = model.source.optional_number("rope.freq_base_swa")?.unwrap_or(model.rope_base(1e4)?);
        (local.rope, local.window) = (Some(model.plain_rope(&local, Pairs::Halves, base, "")?), model.window(0)?);
    }
    let x = model.embed()?;
    let x = model.stack(x, |model, x| {
        let update = model.attend(x, if model.is_sliding(4)? { &local } else { &global })?;
        let h = model.add_normed(x, "post_attention_norm", update)?;
        let update = model.swiglu(h)?;
        model.add_normed(h, "post_ffw_norm", update)
    })?;
    model.logits(x)
}
