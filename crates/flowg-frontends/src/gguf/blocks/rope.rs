//! Rotary positions, and the ways of stretching them: linear, by a table of divisors, YaRN and LongRoPE.

use std::f64::consts::TAU;

use flowg_ir::{CompareOp, Constant, DType, Dim, MetadataValue, Tensor, UnaryOp, Value};

use super::{Attention, Built, Decoder};
use crate::contract::Size;
use crate::error::refuse;
use crate::gguf::header::quoted;

/// Which elements of a head turn together.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::gguf) enum Pairs {
    Neighbours,
    Halves,
}

/// The rotation of each token.
#[derive(Clone, Copy)]
pub(in crate::gguf) struct Rope {
    pub(super) cos: Value,
    pub(super) sin: Value,
    pub(super) interleaved: bool,
}

impl Decoder<'_> {
    /// The rope that the file describes, for all layers to share.
    pub(crate) fn rope(&mut self, attention: &Attention, pairs: Pairs) -> Built<Rope> {
        let base = self.source.optional_number("rope.freq_base")?.unwrap_or(10_000.0);
        self.scaled_rope(attention, pairs, base)
    }

    /// The same with another base.
    pub(crate) fn scaled_rope(&mut self, attention: &Attention, pairs: Pairs, base: f64) -> Built<Rope> {
        let (mut frequencies, source) = (self.plain_frequencies(attention, base)?, &self.source);
        let factor = source.optional_number("rope.scaling.factor")?.or(source.optional_number("rope.scale_linear")?);
        // Writers use 0 for a factor that is not set.
        let factor = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
        let original = source.optional_size("rope.scaling.original_context_length")?.unwrap_or(self.context);
        let mut magnitude = source.optional_number("rope.scaling.attn_factor")?.unwrap_or(1.0);
        match source.get("rope.scaling.type") {
            Some(MetadataValue::Text(kind)) if kind == "none" => {}
            Some(MetadataValue::Text(kind)) if kind == "yarn" => {
                let turns = |key, usual| Built::Ok(source.optional_number(key)?.unwrap_or(usual));
                let turns = [turns("rope.scaling.yarn_beta_fast", 32.0)?, turns("rope.scaling.yarn_beta_slow", 1.0)?];
                let truncates = source.optional_flag("rope.scaling.yarn_truncate")?.unwrap_or(true);
                yarn(&mut frequencies, base, factor, turns.map(|turns| original as f64 / turns), truncates);
                magnitude *= 1.0 + 0.1 * factor.max(1.0).ln();
            }
            Some(MetadataValue::Text(kind)) if kind != "linear" && kind != "longrope" => {
                refuse!(Unsupported, "rope scaling {} is not supported", quoted(kind))
            }
            None | Some(MetadataValue::Text(_)) => frequencies.iter_mut().for_each(|frequency| *frequency /= factor),
            Some(_) => refuse!(Malformed, "{} is not text", source.name("rope.scaling.type")),
        }

        self.b.set_origin("rope");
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
        self.rotation(frequencies, magnitude, pairs)
    }

    /// A rope that ignores the file's scaling.
    pub(crate) fn plain_rope(&mut self, attention: &Attention, pairs: Pairs, base: f64) -> Built<Rope> {
        self.b.set_origin("rope");
        let frequencies = self.divided(&self.plain_frequencies(attention, base)?, None)?;
        self.rotation(frequencies, 1.0, pairs)
    }

    fn plain_frequencies(&self, &Attention { head_width, .. }: &Attention, base: f64) -> Built<Vec<f64>> {
        let rotated = self.source.optional_size("rope.dimension_count")?.unwrap_or(head_width);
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

    fn rotation(&mut self, frequencies: Value, magnitude: f64, pairs: Pairs) -> Built<Rope> {
        let positions = self.b.cast(self.inputs.positions, DType::F32)?;
        let column = self.b.reshape(positions, [self.rows(positions), Dim::from(1)])?;
        let angles = self.b.mul(column, frequencies)?;
        let mut table = |op| {
            let unit = self.b.unary(op, angles)?;
            if magnitude == 1.0 { Ok(unit) } else { self.scale(unit, magnitude) }
        };
        Ok(Rope { cos: table(UnaryOp::Cos)?, sin: table(UnaryOp::Sin)?, interleaved: pairs == Pairs::Neighbours })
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
