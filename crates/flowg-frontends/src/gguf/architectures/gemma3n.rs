//! Gemma 3n: the small Gemma 4 with several residual streams `[T, streams, width]`. A layer predicts all of them, computes
//! the first, and corrects the others by it (AltUp). Attention has a residual of low rank beside it (LAuReL).

use flowg_ir::trace::Expr;
use flowg_ir::{MetadataValue, Value};

use super::gemma::perceptron;
use crate::error::refuse;
use crate::gguf::blocks::{Activation, Attention, Built, Decoder};

/// What files that do not say have: the layers with a KV cache, and the first ones, which keep 5% of their activations.
const CACHED_LAYERS: usize = 20;
const SPARSE_LAYERS: usize = 10;
const DEVIATIONS: f64 = 1.644_853_6;

fn activation(model: &Decoder<'_>) -> Built<Activation> {
    const KEY: &str = "activation_sparsity_scale";
    let deviations = match model.source.get(KEY) {
        Some(MetadataValue::Floats(list)) => model.source.item(KEY, list, model.layer())?,
        Some(_) => refuse!(Malformed, "{} is not a list of numbers", model.source.name(KEY)),
        None if model.layer() < SPARSE_LAYERS => DEVIATIONS,
        None => f64::NEG_INFINITY,
    };
    Ok(if deviations.is_finite() { Activation::SparseGelu(deviations) } else { Activation::Gelu })
}

/// The first stream beside projections of the `others`, each brought to its length.
fn beside(model: &mut Decoder<'_>, name: &str, first: Value, others: Value, streams: usize) -> Built {
    fn length(x: Expr<'_>) -> Expr<'_> {
        (x * x).sum(2).sqrt().unsqueeze(2)
    }
    let others = model.linear_by_head(name, others, [streams - 1, model.width])?;
    model.formula([first, others], |[first, others]| {
        let first = first.unsqueeze(1);
        first.tracer().concat(&[first, others * (length(first) / length(others))], 1)
    })
}

/// So many coefficients for each token, from the active stream.
fn coefficients(model: &mut Decoder<'_>, name: &str, active: Value, [streams, count]: [usize; 2]) -> Built {
    let (normed, width) = (model.norm("altup_router_norm", active)?, model.width as f64);
    let routed = model.linear("altup_router", normed, streams)?;
    let modalities = model.formula([routed], |[routed]| (routed / width).tanh())?;
    model.linear(name, modalities, count)
}

fn first(model: &mut Decoder<'_>, streams: Value) -> Built {
    model.formula([streams], |[streams]| streams.at(1, 0))
}

fn block(model: &mut Decoder<'_>, x: Value, attention: &Attention) -> Built {
    let normed = model.norm("attn_norm", x)?;
    let attended = model.attend(normed, attention)?;
    let (h, normed) = (model.add_normed(x, "post_attention_norm", attended)?, model.wanted(normed)?);
    let narrow = model.linear("laurel_l", normed, model.outputs_of("laurel_l")?)?;
    let wide = model.linear("laurel_r", narrow, model.width)?;
    let laurel = model.add_normed(normed, "laurel_post_norm", wide)?;
    let h = model.formula([h, laurel], |[h, laurel]| (h + laurel) * 0.5f64.sqrt())?;
    let update = perceptron(model, h, activation(model)?)?;
    model.add_normed(h, "post_ffw_norm", update)
}

pub(super) fn forward(model: &mut Decoder<'_>) -> Built {
    let [local, global] = super::gemma4::attentions(model, "")?;
    model.share_caches(model.layers.saturating_sub(CACHED_LAYERS))?;
    let (streams, width) = (model.source.optional_size("altup.num_inputs")?.unwrap_or(4), model.width);
    let size = model.source.optional_size("embedding_length_per_layer_input")?.unwrap_or(256);
    if model.source.optional_count("altup.active_idx")? > Some(0) || streams < 2 {
        refuse!(Unsupported, "{} must name the first of several streams", model.source.name("altup.active_idx"));
    }

    let x = model.embed_scaled((width as f64).sqrt())?;
    let inputs = model.per_layer_inputs(x, size)?;
    let copies = model.formula([x], |[x]| x.unsqueeze(1).repeat(1, streams - 1))?;
    let x = beside(model, "altup_proj", x, copies, streams)?;
    let x = model.stack(x, |model, x| {
        let active = first(model, x)?;
        let mixing = coefficients(model, "altup_predict_coef", active, [streams, streams * streams])?;
        let predicted = model.formula([x, mixing], |[x, mixing]| {
            x + (mixing.unmerge(1, streams).unsqueeze(3) * x.unsqueeze(1)).sum(2)
        })?;

        let active = first(model, predicted)?;
        let computed = block(model, active, if model.is_sliding(5)? { &local } else { &global })?;

        let (gains, predicted) =
            (coefficients(model, "altup_correct_coef", computed, [streams; 2])?, model.wanted(predicted)?);
        let corrected = model.formula([predicted, computed, gains], |[predicted, computed, gains]| {
            predicted + (computed - predicted.at(1, 0)).unsqueeze(1) * (gains + 1.0).unsqueeze(2)
        })?;
        let (active, factors) = (first(model, corrected)?, model.floats("altup_correct_scale.weight", &[width])?);
        let active = model.mul(active, factors)?;
        let update = model.per_layer_update(active, inputs, size)?;
        model.formula([corrected, update], |[x, update]| x.positions(1).gt(0).select(x + update.unsqueeze(1), x))
    })?;

    let (active, others) = (first(model, x)?, model.formula([x], |[x]| x.slice(1, 1, streams - 1))?);
    let all = beside(model, "altup_unembd_proj", active, others, streams)?;
    let x = model.formula([all], |[all]| all.sum(1) / streams as f64)?;
    let logits = model.logits(x)?;
    model.soft_cap(logits, 30.0)
}
