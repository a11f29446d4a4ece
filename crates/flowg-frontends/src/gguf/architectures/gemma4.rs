//! Gemma 4: Gemma 3 with wider heads in its global layers and normed values. The small models have an embedding for each
//! layer, and their last layers share KV caches. One has experts beside each perceptron.

use flowg_ir::Value;

use super::gemma::{attention_block, perceptron};
use crate::gguf::blocks::{Activation, Attention, Built, Decoder, Experts, Pairs, QkNorm};

/// The attention of sliding layers, whose widths have keys that end in `suffix`, and that of global ones.
pub(super) fn attentions(model: &mut Decoder<'_>, suffix: &str) -> Built<[Attention; 2]> {
    let normed = |plain| Attention { scale: 1.0, norm: QkNorm::Head, norms_values: true, ..plain };
    let (mut local, mut global) = (normed(model.attention_with(suffix)?), normed(model.attention()?));
    let local_base = model.source.optional_number("rope.freq_base_swa")?.unwrap_or(1e4);
    local.rope = Some(model.plain_rope(&local, Pairs::Halves, local_base, suffix)?);
    // However long it is, the window tells apart the two kinds of cache that later layers share.
    local.window = model.source.size("attention.sliding_window")? as u32;
    global.rope = Some(model.scaled_rope(&global, Pairs::Halves, model.rope_base(1e6)?)?);
    Ok([local, global])
}

/// The router has a norm of its own.
fn experts(model: &mut Decoder<'_>, h: Value) -> Built {
    let width = model.width;
    let weight = model.floats("ffn_gate_inp.scale", &[width])?;
    let normed = model.rms_norm(h, weight)?;
    let scores = model.matmul("ffn_gate_inp", normed, model.source.size("expert_count")?)?;
    let scores = model.scale(scores, (width as f64).sqrt().recip())?;
    let x = model.norm("pre_ffw_norm_2", h)?;
    model.routed_experts(x, scores, &Experts { activation: Activation::Gelu, ..Experts::default() }, width)
}

fn feed_forward_block(model: &mut Decoder<'_>, h: Value) -> Built {
    let mut update = perceptron(model, h, Activation::Gelu)?;
    if model.has("ffn_gate_inp") {
        let (dense, routed) = (model.norm("post_ffw_norm_1", update)?, experts(model, h)?);
        update = model.add_normed(dense, "post_ffw_norm_2", routed)?;
    }
    model.add_normed(h, "post_ffw_norm", update)
}

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let [local, global] = attentions(model, "_swa")?;
    let local = Attention { sees_whole_images: true, ..local };
    model.share_caches(0)?;
    let x = model.embed_scaled((model.width as f64).sqrt())?;
    let size = model.source.optional_count("embedding_length_per_layer_input")?.unwrap_or(0);
    let inputs = (size > 0).then(|| model.per_layer_inputs(x, size)).transpose()?;
    let x = model.stack(x, |model, x| {
        let h = attention_block(model, x, if model.is_sliding(6)? { &local } else { &global })?;
        let mut x = feed_forward_block(model, h)?;
        if let Some(inputs) = inputs {
            let update = model.per_layer_update(x, inputs, size)?;
            x = model.add(x, update)?;
        }
        if model.has("layer_output_scale") {
            let factor = model.floats("layer_output_scale.weight", &[1])?;
            x = model.mul(x, factor)?;
        }
        Ok(x)
    })?;
    let logits = model.logits(x)?;
    model.soft_cap(logits, 30.0)
}
