//! Grouped-query attention over a KV cache.

use flowg_ir::{CachedAttention, Combiner, DType, MetadataValue, Op, Precision, Type, Value};

use super::rope::Rope;
use super::{Built, Decoder};
use crate::contract::Size;
use crate::error::refuse;

/// The widest head. It bounds the table of rope frequencies, which is made before any weight is checked.
const MAX_HEAD_WIDTH: usize = 1 << 16;

/// A flag for each layer that slides, or a period in which all but the last do.
pub(in crate::gguf) const SLIDING_PATTERN: &str = "attention.sliding_window_pattern";

/// How a layer attends.
#[derive(Clone, Copy)]
pub(in crate::gguf) struct Attention {
    pub heads: usize,
    kv_heads: usize,
    pub head_width: usize,
    pub rope: Option<Rope>,
    /// Whether each head of the queries and the keys has an RMS norm.
    pub norms: bool,
    pub scale: f64,
    /// These two are 0 for none.
    pub window: u32,
    pub cap: f64,
}

impl Decoder<'_> {
    /// The file's heads, with no rope, norms, window or cap.
    pub(crate) fn attention(&self) -> Built<Attention> {
        let source = &self.source;
        let heads = source.size("attention.head_count")?;
        let kv_heads = source.optional_size("attention.head_count_kv")?.unwrap_or(heads);
        let head_width = source.optional_size("attention.key_length")?.unwrap_or(self.width / heads);
        if !heads.is_multiple_of(kv_heads) {
            refuse!(Malformed, "{heads} attention heads are not a multiple of {kv_heads} key-value heads");
        }
        if !(1..=MAX_HEAD_WIDTH).contains(&head_width) {
            refuse!(Malformed, "attention heads are {head_width} wide, expected 1 to {MAX_HEAD_WIDTH}");
        }
        if source.optional_size("attention.value_length")?.is_some_and(|length| length != head_width) {
            refuse!(Unsupported, "keys and values of different widths are not supported");
        }
        let scale = (head_width as f64).sqrt().recip();
        Ok(Attention { heads, kv_heads, head_width, rope: None, norms: false, scale, window: 0, cap: 0.0 })
    }

    /// The file's sliding window, or `usual` if it states none. One that spans the whole context is none.
    pub(crate) fn window(&self, usual: usize) -> Built<u32> {
        let window = self.source.optional_count("attention.sliding_window")?.unwrap_or(usual);
        Ok(if window < self.context { window as u32 } else { 0 })
    }

    /// Whether a layer has the window. Unless the file says, all do but the last of each `period`, or for 0 all.
    pub(crate) fn is_sliding(&self, layer: usize, period: usize) -> Built<bool> {
        Ok(match self.source.get(SLIDING_PATTERN) {
            Some(MetadataValue::Ints(flags)) if flags.len() == self.layers => flags[layer] != 0,
            Some(MetadataValue::Ints(_)) => {
                refuse!(Malformed, "{} does not have one flag for each layer", self.source.name(SLIDING_PATTERN))
            }
            _ => !(layer + 1).is_multiple_of(self.source.optional_count(SLIDING_PATTERN)?.unwrap_or(period)),
        })
    }

    /// `attention`, without its window if the file denies that to this layer.
    pub(super) fn attention_of(&self, layer: usize, attention: &Attention) -> Built<Attention> {
        Ok(Attention { window: if self.is_sliding(layer, 0)? { attention.window } else { 0 }, ..*attention })
    }

    /// Attention over this layer's KV cache, up to but without the output projection.
    pub(crate) fn attend(&mut self, layer: &str, x: Value, attention: &Attention) -> Built {
        let &Attention { heads, kv_heads, head_width, .. } = attention;
        let (tokens, parts) = (self.rows(x), [("attn_q", heads), ("attn_k", kv_heads), ("attn_v", kv_heads)]);
        self.source.split(layer, "attn_qkv", &parts.map(|(name, heads)| (name, heads * head_width)))?;
        let mut projected = Vec::new();
        for (name, heads) in parts {
            let flat = self.linear(&format!("{layer}.{name}"), x, [heads * head_width, self.width])?;
            projected.push(self.b.reshape(flat, [tokens.clone(), heads.into(), head_width.into()])?);
        }
        // Nothing reads the queries or the keys before the values are stored, so the three matmuls are one dispatch.
        let values = self.remember(format!("{layer}.values"), projected[2])?;
        let q = self.place(&format!("{layer}.attn_q"), projected[0], attention)?;
        let k = self.place(&format!("{layer}.attn_k"), projected[1], attention)?;
        let keys = self.remember(format!("{layer}.keys"), k)?;

        self.b.set_origin(format!("{layer}.attention"));
        let [scale, cap] = [attention.scale, attention.cap].map(|factor| factor as f32);
        let op = Op::CachedAttention(
            CachedAttention::default().scale(scale).precision(Precision::Reduced).window(attention.window).cap(cap),
        );
        let mixed = self.b.push(op, &[q, keys, values, self.inputs.sequences, self.inputs.positions])?[0];
        Ok(self.b.reshape(mixed, [tokens, (heads * head_width).into()])?)
    }

    /// The norm and the rotation of queries or keys. The norm's factor is one number a head, so it can come last, which
    /// makes all of it one pass.
    fn place(&mut self, name: &str, x: Value, attention: &Attention) -> Built {
        self.b.set_origin(format!("{name}_rope"));
        let mut placed = x;
        if attention.norms {
            let weight = self.floats(&format!("{name}_norm.weight"), &[attention.head_width])?;
            placed = self.b.mul(placed, weight)?;
        }
        if let Some(rope) = attention.rope {
            placed = self.b.rope(placed, rope.cos, rope.sin, rope.interleaved)?;
        }
        if attention.norms {
            let factor = self.inverse_rms(x)?;
            placed = self.b.mul(placed, factor)?;
        }
        Ok(placed)
    }

    /// Writes each token's entry to a new KV cache, and gives all of that.
    fn remember(&mut self, name: String, x: Value) -> Built {
        self.b.set_origin(&name);
        let shape = [&[Size::Sequences, Size::Context].map(Size::dim), &self.b.ty(x).shape()[1..]].concat();
        let slot = self.b.module_mut().add_state(name, Type::new(DType::F16, shape));
        let x = self.b.cast(x, DType::F16)?;
        Ok(self.b.scatter_state(Combiner::Replace, slot, x, &[self.inputs.sequences, self.inputs.positions])?)
    }

    /// The projection that follows [`Decoder::attend`].
    pub(crate) fn attention_output(&mut self, layer: &str, x: Value, attention: &Attention) -> Built {
        self.linear(&format!("{layer}.attn_output"), x, [self.width, attention.heads * attention.head_width])
    }
}
