//! A configuration's rotary positions, as GGUF metadata.

use std::f64::consts::TAU;

use flowg_ir::{Constant, Tensor};
use serde_json::Value;

use super::config::Translation;
use super::json::Object;
use crate::error::{Fault, refuse};

/// The widest head, as for GGUF.
const MAX_HEAD_WIDTH: i64 = 1 << 16;
const ORIGINAL: &str = "original_max_position_embeddings";
const PARTIAL: &str = "partial_rotary_factor";

fn required(rope: &mut Object<'_>, key: &str) -> Result<f64, Fault> {
    rope.number(key)?.ok_or_else(|| rope.missing(key))
}

/// YaRN's growth of a magnitude for a context that is `factor` times as long.
pub(super) fn growth(factor: f64, rate: f64) -> f64 {
    1.0 + 0.1 * rate * factor.max(1.0).ln()
}

impl<'a> Translation<'a> {
    pub(super) fn head_width(&self) -> i64 {
        let usual = self.size("embedding_length").checked_div(self.size("attention.head_count"));
        self.int("attention.key_length").or(usual).unwrap_or(0)
    }

    /// How many features of a head turn.
    pub(super) fn rotated(&self) -> i64 {
        self.int("rope.dimension_count").unwrap_or(self.head_width()).clamp(0, MAX_HEAD_WIDTH)
    }

    fn add_divisors(&mut self, name: &str, divisors: impl IntoIterator<Item = f64>) -> Result<(), Fault> {
        let divisors: Vec<_> = divisors.into_iter().map(|divisor| divisor as f32).collect();
        self.container.tensors.insert(name.into(), Constant::new(name, Tensor::from_f32([divisors.len()], &divisors)?));
        Ok(())
    }

    fn stretch(&self, rope: &mut Object<'_>, original: i64) -> Result<f64, Fault> {
        Ok(rope.number("factor")?.unwrap_or(self.size("context_length") as f64 / original as f64))
    }

    fn yarn(&mut self, rope: &mut Object<'_>, original: i64) -> Result<(), Fault> {
        let factor = self.stretch(rope, original)?;
        self.set("rope.scaling.type", "yarn");
        self.set("rope.scaling.factor", factor);
        self.set_some("rope.scaling.yarn_truncate", rope.flag("truncate")?);
        let mut given = |key| rope.number(key).map(|number| number.filter(|&number| number != 0.0));
        self.set_some("rope.scaling.yarn_beta_fast", given("beta_fast")?);
        self.set_some("rope.scaling.yarn_beta_slow", given("beta_slow")?);

        let rates = given("mscale")?.zip(given("mscale_all_dim")?);
        let whole =
            rope.number("attention_factor")?.or(rates.map(|(own, all)| growth(factor, own) / growth(factor, all)));
        self.set_some("rope.scaling.attn_factor", whole.map(|whole| whole / growth(factor, 1.0)));
        ["attn_factor", "extrapolation_factor"].into_iter().for_each(|key| rope.allow(key, 1));
        rope.pass(&["finetuned"]);
        Ok(())
    }

    /// A pair keeps its frequency if it turns often in the original context, and is slowed if seldom.
    fn llama3(&mut self, rope: &mut Object<'_>, base: f64, original: i64) -> Result<(), Fault> {
        let (pairs, factor) = (self.rotated() / 2, required(rope, "factor")?);
        let (slow, fast) = (required(rope, "low_freq_factor")?, required(rope, "high_freq_factor")?);
        let divisor = |pair: i64| {
            let turns = original as f64 * base.powf(-(pair as f64) / pairs as f64) / TAU;
            let kept = ((turns - slow) / (fast - slow)).clamp(0.0, 1.0);
            ((1.0 - kept) / factor + kept).recip()
        };
        self.add_divisors("rope_freqs.weight", (0..pairs).map(divisor))
    }

    fn long_rope(&mut self, rope: &mut Object<'_>, original: i64) -> Result<(), Fault> {
        for (key, name) in [("long_factor", "rope_factors_long.weight"), ("short_factor", "rope_factors_short.weight")]
        {
            self.add_divisors(name, rope.numbers(key)?.ok_or_else(|| rope.missing(key))?)?;
        }
        let usual = (1.0 + self.stretch(rope, original)?.max(1.0).ln() / (original as f64).ln()).sqrt();
        self.set("rope.scaling.attn_factor", rope.number("attention_factor")?.unwrap_or(usual));
        Ok(())
    }

    /// The first pairs turn as they would in a whole head, and the others stand still.
    fn proportional(&mut self, rope: &mut Object<'_>) -> Result<(), Fault> {
        let turning = (rope.number(PARTIAL)?.unwrap_or(1.0) * self.rotated() as f64 / 2.0) as i64;
        let factor = rope.number("factor")?.unwrap_or(1.0);
        let divisor = |pair| if pair < turning { factor } else { f64::INFINITY };
        self.add_divisors("rope_freqs.weight", (0..self.rotated() / 2).map(divisor))
    }

    /// What `rope_parameters` is in this family if it is omitted.
    pub(super) fn default_rope(&mut self, parameters: Value) {
        if self.config.peek("rope_parameters").is_null() && !self.has_older_rope() {
            self.config.set("rope_parameters", parameters);
        }
    }

    fn has_older_rope(&self) -> bool {
        self.config.peek("rope_scaling").as_object().is_some_and(|entries| !entries.is_empty())
    }

    /// Where both stand, the older key wins in `transformers`. The newer is then left, unless it says the same.
    pub(super) fn rope_parameters(&mut self) -> Result<Object<'a>, Fault> {
        if !self.has_older_rope() {
            return self.config.object("rope_parameters");
        }
        self.config.allow("rope_parameters", self.config.peek("rope_scaling").clone());
        self.config.object("rope_scaling")
    }

    /// For a family that may turn a part of each head.
    pub(super) fn partial_rope(&mut self, rope: &mut Object<'_>) -> Result<(), Fault> {
        let part = rope.number(PARTIAL)?.or(self.config.number(PARTIAL)?).unwrap_or(1.0);
        self.set("rope.dimension_count", (self.head_width() as f64 * part) as i64);
        Ok(())
    }

    /// Takes what the family has left of a rope's parameters.
    pub(super) fn rope(&mut self, mut rope: Object<'_>) -> Result<(), Fault> {
        let base = rope.number("rope_theta")?.or(self.config.number("rope_theta")?);
        let base = base.ok_or_else(|| self.config.missing("rope_theta"))?;
        self.set("rope.freq_base", base);
        let original =
            self.config.integer(ORIGINAL)?.or(rope.integer(ORIGINAL)?).unwrap_or(self.size("context_length"));
        self.set("rope.scaling.original_context_length", original);
        match rope.text("rope_type")?.or(rope.text("type")?).as_deref().unwrap_or("default") {
            "default" => rope.allow("factor", 1),
            "linear" => self.set("rope.scaling.factor", required(&mut rope, "factor")?),
            "yarn" => self.yarn(&mut rope, original)?,
            "llama3" => self.llama3(&mut rope, base, original)?,
            "longrope" => self.long_rope(&mut rope, original)?,
            "proportional" => self.proportional(&mut rope)?,
            other => {
                let key = if rope.place() == "rope_scaling." {
                    "rope_scaling".into()
                } else {
                    format!("{}rope_type", rope.place())
                };
                refuse!(
                    Unsupported,
                    "rope scaling {other:?} is not supported; --ignore-key {key} reads the model without it"
                )
            }
        }
        self.config.allow(PARTIAL, 1);
        rope.allow(PARTIAL, 1);
        rope.finish()
    }

    pub(super) fn usual_rope(&mut self) -> Result<(), Fault> {
        let rope = self.rope_parameters()?;
        self.rope(rope)
    }

    /// One rope for the global layers, to which the older keys belong, and a plain one for those that slide.
    pub(super) fn ropes_by_layer_type(&mut self, usual_local_base: f64) -> Result<(), Fault> {
        let mut both = self.config.object("rope_parameters")?;
        let (global, mut local) = (both.object("full_attention")?, both.object("sliding_attention")?);
        both.finish()?;
        self.set("rope.freq_base_swa", local.number("rope_theta")?.unwrap_or(usual_local_base));
        ["rope_type", "type"].into_iter().for_each(|key| local.allow(key, "default"));
        local.allow(PARTIAL, 1);
        local.finish()?;
        let global = if global.keys().is_empty() { self.config.object("rope_scaling")? } else { global };
        self.rope(global)
    }
}
