//! Rotary positions, on one axis or several, and the ways of stretching them: linear, by a table of divisors, YaRN and
//! LongRoPE.

use std::f64::consts::TAU;

use flowg_ir::{CompareOp, Constant, DType, MetadataValue, Tensor, UnaryOp, Value};

use super::{Attention, Built, Decoder};
use crate::contract::Size;
use crate::error::refuse;
use crate::gguf::header::quoted;

const LOG_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";
const SECTIONS: &str = "rope.dimension_sections";

/// Which elements of a head turn together.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::gguf) enum Pairs {
    Neighbours,
    Halves,
}

/// How the pairs are dealt to the axes of time, row and column.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::gguf) enum Sections {
    InRuns,
    InTurn,
}

#[derive(Clone, Copy, PartialEq)]
pub(in crate::gguf) struct Rope {
    frequencies: Value,
    count: usize,
    /// Multiplies the rotated features.
    pub magnitude: f64,
    pairs: Pairs,
    /// For each pair, the coordinate that turns it in place of the position.
    axes: Option<Value>,
}

/// YaRN's growth of a magnitude for a context that is `factor` times as long.
fn growth(factor: f64, rate: f64) -> f64 {
    1.0 + 0.1 * rate * factor.max(1.0).ln()
}

impl Decoder<'_> {
    /// The pairs of a family whose queries and keys a converter reorders for GGUF.
    pub(crate) fn converted_pairs(&self) -> Pairs {
        if self.source.is_checkpoint() { Pairs::Halves } else { Pairs::Neighbours }
    }

    /// The file's attention with the file's rope.
    pub(crate) fn rotary_attention(&mut self, pairs: Pairs) -> Built<Attention> {
        let attention = self.attention()?;
        Ok(Attention { rope: Some(self.scaled_rope(&attention, pairs, self.rope_base(1e4)?)?), ..attention })
    }

    pub(crate) fn rope_base(&self, usual: f64) -> Built<f64> {
        Ok(self.source.optional_number("rope.freq_base")?.unwrap_or(usual))
    }

    /// `global` with the file's window, and with the base that the file gives the rope of sliding layers, if any.
    pub(crate) fn sliding_attention(&mut self, global: &Attention, usual_window: usize) -> Built<Attention> {
        let mut local = Attention { window: self.window(usual_window)?, ..*global };
        if let Some((base, rope)) = self.source.optional_number("rope.freq_base_swa")?.zip(global.rope) {
            local.rope = Some(self.scaled_rope(global, rope.pairs, base)?);
        }
        Ok(local)
    }

    /// Whether this layer has a rope: as the file says, or else as is `usual`.
    pub(crate) fn has_rope(&self, usual: bool) -> Built<bool> {
        Ok(self.source.flag_of("attention.rope_pattern", self.layer())?.unwrap_or(usual))
    }

    /// By how much the context is stretched.
    fn stretch(&self) -> Built<f64> {
        Ok(self.source.factor("rope.scaling.factor")?.or(self.source.factor("rope.scale_linear")?).unwrap_or(1.0))
    }

    pub(crate) fn original_context(&self) -> Built<usize> {
        Ok(self.source.optional_size("rope.scaling.original_context_length")?.unwrap_or(self.context))
    }

    fn is_yarn(&self) -> bool {
        matches!(self.source.get("rope.scaling.type"), Some(MetadataValue::Text(kind)) if kind == "yarn")
    }

    /// YaRN's growth at the file's own rate, which is stored as a multiple of `unit`; or none if it states no rate.
    pub(crate) fn own_growth(&self, unit: f64) -> Built<Option<f64>> {
        let (rate, stretch) = (self.source.factor(LOG_MULTIPLIER)?, self.stretch()?);
        Ok(rate.filter(|_| self.is_yarn()).map(|rate| growth(stretch, rate / unit)))
    }

    /// YaRN's usual growth, or 1 without YaRN.
    pub(crate) fn usual_growth(&self) -> Built<f64> {
        Ok(if self.is_yarn() { growth(self.stretch()?, 1.0) } else { 1.0 })
    }

    /// A rope with the file's scaling.
    pub(crate) fn scaled_rope(&mut self, attention: &Attention, pairs: Pairs, base: f64) -> Built<Rope> {
        let (mut frequencies, source) = (self.plain_frequencies(attention, base, "")?, &self.source);
        let (factor, original, growth) = (self.stretch()?, self.original_context()?, self.usual_growth()?);
        let magnitude = source.optional_number("rope.scaling.attn_factor")?.unwrap_or(1.0) * growth;
        // Some files spell the usual growth out.
        source.allow_near("rope.scaling.yarn_attn_factor", growth);
        match source.get("rope.scaling.type") {
            Some(MetadataValue::Text(kind)) if kind == "none" => {}
            Some(MetadataValue::Text(kind)) if kind == "yarn" => {
                let turns = |key, usual| Built::Ok(source.optional_number(key)?.unwrap_or(usual));
                let turns = [turns("rope.scaling.yarn_beta_fast", 32.0)?, turns("rope.scaling.yarn_beta_slow", 1.0)?];
                let truncates = source.optional_flag("rope.scaling.yarn_truncate")?.unwrap_or(true);
                yarn(&mut frequencies, base, factor, turns.map(|turns| original as f64 / turns), truncates);
            }
            Some(MetadataValue::Text(kind)) if kind != "linear" && kind != "longrope" => {
                refuse!(Unsupported, "rope scaling {} is not supported", quoted(kind))
            }
            None | Some(MetadataValue::Text(_)) => frequencies.iter_mut().for_each(|frequency| *frequency /= factor),
            Some(_) => refuse!(Malformed, "{} is not text", source.name("rope.scaling.type")),
        }

        self.b.set_origin("rope");
        let count = frequencies.len();
        let frequencies = if self.source.has("rope_factors_long.weight") {
            // Keys in the KV cache cannot be turned again, so its size decides, and not the position.
            let long = self.divided(&frequencies, Some("rope_factors_long.weight"))?;
            let short = self.divided(&frequencies, Some("rope_factors_short.weight"))?;
            let (context, original) =
                (self.b.dim_value(Size::Context.dim(), DType::I32)?, self.b.literal(original as i32, DType::I32)?);
            let is_long = self.b.compare(CompareOp::Gt, context, original)?;
            self.b.select(is_long, long, short)?
        } else {
            self.divided(&frequencies, Some("rope_freqs.weight").filter(|name| self.source.has(name)))?
        };
        Ok(Rope { frequencies, count, magnitude, pairs, axes: None })
    }

    /// A rope that ignores the file's scaling, for sliding layers.
    pub(crate) fn plain_rope(&mut self, attention: &Attention, pairs: Pairs, base: f64, suffix: &str) -> Built<Rope> {
        self.b.set_origin("rope");
        let frequencies = self.plain_frequencies(attention, base, suffix)?;
        let count = frequencies.len();
        Ok(Rope { frequencies: self.divided(&frequencies, None)?, count, magnitude: 1.0, pairs, axes: None })
    }

    /// The key of the number of rotated features ends in `suffix`.
    fn plain_frequencies(&self, &Attention { head_width, .. }: &Attention, base: f64, suffix: &str) -> Built<Vec<f64>> {
        let rotated = self.source.optional_size(&format!("rope.dimension_count{suffix}"))?.unwrap_or(head_width);
        if rotated > head_width || !rotated.is_multiple_of(2) {
            refuse!(Malformed, "rope cannot rotate {rotated} elements of a head of {head_width} in pairs");
        }
        Ok((0..rotated / 2).map(|pair| base.powf(-2.0 * pair as f64 / rotated as f64)).collect())
    }

    /// A constant of the frequencies, each over its element of a tensor.
    fn divided(&mut self, frequencies: &[f64], divisors: Option<&str>) -> Built {
        let divisors = divisors.map(|name| self.source.tensor(name, &[frequencies.len()])).transpose()?;
        let divisors = divisors.map_or_else(|| vec![1.0; frequencies.len()], |tensor| tensor.to_tensor().to_f64());
        let frequencies: Vec<_> =
            frequencies.iter().zip(divisors).map(|(frequency, divisor)| (frequency / divisor) as f32).collect();
        if !frequencies.iter().all(|frequency| frequency.is_finite()) {
            refuse!(Malformed, "the rope base, scaling factor and divisors give a frequency that is not finite");
        }
        Ok(self.b.constant(Constant::new("rope.frequencies", Tensor::from_f32([frequencies.len()], &frequencies)?))?)
    }

    /// Deals the pairs of an attention's rope to the axes of an image, if the file has sections for that.
    pub(crate) fn on_axes(&mut self, attention: Attention, order: Sections) -> Built<Attention> {
        let sections = self.source.counts(SECTIONS)?;
        let (Some(mut rope), all @ 1..) = (attention.rope, sections.iter().sum::<usize>()) else {
            return Ok(attention);
        };
        let ([times, rows, columns] | [times, rows, columns, _]) = sections[..] else {
            refuse!(Malformed, "{} does not have three or four sizes", self.source.name(SECTIONS));
        };
        let axis = |pair: usize| match (order, pair % all) {
            (Sections::InTurn, place) => Some(place % 3).filter(|&axis| place < 3 * sections[axis]),
            (Sections::InRuns, place) => {
                [times, times + rows, times + rows + columns].iter().position(|&end| place < end)
            }
        };
        let axes: Vec<_> = (0..rope.count).map(axis).collect();
        // A pair on no axis follows time in `transformers`, and stands still in llama.cpp.
        if axes.contains(&None) && !self.source.is_checkpoint() {
            let turns = axes.iter().map(|axis| f64::from(u8::from(axis.is_some())));
            rope.frequencies =
                self.formula([rope.frequencies], |[all]| all * all.tracer().floats(turns, DType::F32))?;
        }
        if self.inputs.coordinates.is_some() {
            let axes: Vec<_> = axes.iter().map(|axis| axis.unwrap_or(0) as i32).collect();
            rope.axes = Some(self.b.constant(Constant::new("rope.axes", Tensor::from_i32([rope.count], &axes)?))?);
        }
        Ok(Attention { rope: Some(rope), ..attention })
    }

    /// The cosines and sines of each token's angles.
    fn rotation(&mut self, rope: Rope) -> Built<[Value; 2]> {
        if let Some((_, known)) = self.rotations.iter().find(|(known, _)| *known == rope) {
            return Ok(*known);
        }
        self.b.set_origin("rope");
        let places = match rope.axes.zip(self.inputs.coordinates) {
            Some((axes, coordinates)) => self.formula([coordinates, axes], |[all, axes]| all.take(1, axes))?,
            None => self.shaped(self.inputs.positions, [1])?,
        };
        let places = self.b.cast(places, DType::F32)?;
        let angles = self.b.mul(places, rope.frequencies)?;
        let (cos, sin) = (self.b.unary(UnaryOp::Cos, angles)?, self.b.unary(UnaryOp::Sin, angles)?);
        let rotation = [self.scale(cos, rope.magnitude)?, self.scale(sin, rope.magnitude)?];
        Ok(self.rotations.push_mut((rope, rotation)).1)
    }

    pub(super) fn rotated(&mut self, x: Value, rope: Option<Rope>) -> Built {
        let Some(rope) = rope else { return Ok(x) };
        let origin = self.b.graph().nodes().last().map_or_else(String::new, |node| node.origin().into());
        let [cos, sin] = self.rotation(rope)?;
        self.b.set_origin(origin);
        Ok(self.b.rope(x, cos, sin, rope.pairs == Pairs::Neighbours)?)
    }
}

/// Keeps the pairs whose wavelength is below the first of `wavelengths`, slows those above the second by `factor`, and
/// blends in between. `truncates` widens the blend to whole pairs.
fn yarn(frequencies: &mut [f64], base: f64, factor: f64, wavelengths: [f64; 2], truncates: bool) {
    let pairs = frequencies.len() as f64;
    let [fast, slow] = wavelengths.map(|wavelength| pairs * (wavelength / TAU).ln() / base.ln());
    let (fast, slow) = if truncates { (fast.floor(), slow.ceil()) } else { (fast, slow) };
    let (fast, slow) = (fast.max(0.0), slow.min(2.0 * pairs - 1.0));
    for (frequency, pair) in frequencies.iter_mut().zip(0..) {
        let slowed = ((f64::from(pair) - fast) / (slow - fast).max(0.001)).clamp(0.0, 1.0);
        *frequency *= 1.0 - slowed + slowed / factor;
    }
}
