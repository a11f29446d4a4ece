//! A configuration's rotary positions, as GGUF metadata.

use std::f64::consts::TAU;

use flowg_ir::{Constant, Tensor};

use super::config::Settings;
use super::json::Object;
use crate::error::{Fault, refuse};

/// The widest head, as for GGUF.
const MAX_HEAD_WIDTH: i64 = 1 << 16;
const ORIGINAL: &str = "original_max_position_embeddings";

fn required(rope: &mut Object<'_>, key: &str) -> Result<f64, Fault> {
    rope.number(key)?.ok_or_else(|| rope.missing(key))
}

fn yarn(rope: &mut Object<'_>, original: i64, settings: &mut Settings<'_>) -> Result<(), Fault> {
    let stretch = settings.int("context_length").unwrap_or(0) as f64 / original as f64;
    let factor = rope.number("factor")?.unwrap_or(stretch);
    settings.set("rope.scaling.type", "yarn");
    settings.set("rope.scaling.factor", factor);
    settings.set("rope.scaling.original_context_length", original);
    settings.set_some("rope.scaling.yarn_truncate", rope.flag("truncate")?);
    let mut given = |key| rope.number(key).map(|number| number.filter(|&number| number != 0.0));
    settings.set_some("rope.scaling.yarn_beta_fast", given("beta_fast")?);
    settings.set_some("rope.scaling.yarn_beta_slow", given("beta_slow")?);

    let magnitude = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let ratio = given("mscale")?.zip(given("mscale_all_dim")?).map(|(own, all)| magnitude(own) / magnitude(all));
    let whole = rope.number("attention_factor")?.or(ratio);
    settings.set_some("rope.scaling.attn_factor", whole.map(|whole| whole / magnitude(1.0)));
    ["attn_factor", "extrapolation_factor"].into_iter().for_each(|key| rope.allow(key, 1));
    rope.pass(&["finetuned"]);
    Ok(())
}

/// A pair keeps its frequency if it turns often in the original context, and is slowed if seldom.
fn llama3(rope: &mut Object<'_>, base: f64, original: i64, settings: &mut Settings<'_>) -> Result<(), Fault> {
    let usual = || settings.int("embedding_length")?.checked_div(settings.int("attention.head_count")?);
    let width = settings.int("attention.key_length").or_else(usual).unwrap_or(0);
    let (pairs, factor) = (width.clamp(0, MAX_HEAD_WIDTH) as usize / 2, required(rope, "factor")?);
    let (slow, fast) = (required(rope, "low_freq_factor")?, required(rope, "high_freq_factor")?);
    let divisor = |pair: usize| {
        let turns = original as f64 * base.powf(-(pair as f64) / pairs as f64) / TAU;
        let kept = ((turns - slow) / (fast - slow)).clamp(0.0, 1.0);
        ((1.0 - kept) / factor + kept).recip() as f32
    };
    let (name, divisors) = ("rope_freqs.weight", (0..pairs).map(divisor).collect::<Vec<_>>());
    settings.container.tensors.insert(name.into(), Constant::new(name, Tensor::from_f32([pairs], &divisors)?));
    Ok(())
}

pub(super) fn translate(config: &mut Object<'_>, settings: &mut Settings<'_>) -> Result<(), Fault> {
    // Where both stand, the older one wins in `transformers`. The newer is then left, unless it says the same.
    let is_older = config.peek("rope_scaling").as_object().is_some_and(|entries| !entries.is_empty());
    if is_older {
        config.allow("rope_parameters", config.peek("rope_scaling").clone());
    }
    let mut rope = config.object(if is_older { "rope_scaling" } else { "rope_parameters" })?;
    let base =
        rope.number("rope_theta")?.or(config.number("rope_theta")?).ok_or_else(|| config.missing("rope_theta"))?;
    settings.set("rope.freq_base", base);
    let original =
        config.integer(ORIGINAL)?.or(rope.integer(ORIGINAL)?).or(settings.int("context_length")).unwrap_or(0);
    match rope.text("rope_type")?.or(rope.text("type")?).as_deref().unwrap_or("default") {
        "default" => rope.allow("factor", 1),
        "linear" => settings.set("rope.scaling.factor", required(&mut rope, "factor")?),
        "yarn" => yarn(&mut rope, original, settings)?,
        "llama3" => llama3(&mut rope, base, original, settings)?,
        other => refuse!(
            Unsupported,
            "rope scaling {other:?} is not supported; --ignore-key {} reads the model without it",
            if is_older { "rope_scaling" } else { "rope_parameters.rope_type" }
        ),
    }
    // These families turn whole heads.
    config.allow("partial_rotary_factor", 1);
    rope.allow("partial_rotary_factor", 1);
    rope.finish()
}
