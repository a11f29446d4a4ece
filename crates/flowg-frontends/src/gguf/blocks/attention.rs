//! Grouped-query attention over a KV cache.

use flowg_ir::{AttentionOperands, CachedAttention, Combiner, DType, MetadataValue, Precision, Type, Value};

use super::rope::Rope;
use super::{Built, Decoder};
use crate::contract::{Contract, Size};
use crate::error::refuse;
use crate::gguf::source::SHARED_KV_LAYERS;

/// The widest head. It bounds the table of rope frequencies, which is made before any weight is checked.
const MAX_HEAD_WIDTH: usize = 1 << 16;

/// A flag for each layer that slides, or a period in which all but the last do.
pub(in crate::gguf) const SLIDING_PATTERN: &str = "attention.sliding_window_pattern";

/// The norm of queries and keys.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::gguf) enum QkNorm {
    None,
    /// Of each head, with weights that the heads share.
    Head,
    /// Of each head, with no weights.
    Unweighted,
    /// Of each head, with its own weights.
    OwnWeights,
    /// Of all heads together.
    Whole,
}

/// Queries grow by `scale * ln(1 + n)`, where `n` counts the multiples of `length` up to the position plus `offset`.
#[derive(Clone, Copy)]
pub(in crate::gguf) struct Temperature {
    pub scale: f64,
    pub length: usize,
    pub offset: i32,
}

/// How a layer attends.
#[derive(Clone, Copy)]
pub(in crate::gguf) struct Attention {
    pub head_width: usize,
    pub value_width: usize,
    pub rope: Option<Rope>,
    pub norm: QkNorm,
    /// Whether each head of the values has a norm without weights. A layer may then take its values from `attn_k`.
    pub norms_values: bool,
    pub scale: f64,
    pub temperature: Option<Temperature>,
    /// These two are 0 for none.
    pub window: u32,
    pub cap: f64,
    /// Whether the window does not slide, but starts at each multiple of its length.
    pub is_chunked: bool,
    /// Whether each head of the queries is followed by a gate for its result.
    pub is_gated: bool,
    pub has_sinks: bool,
    /// Whether the tokens of an image see each other in both directions.
    pub sees_whole_images: bool,
}

/// The keys and values of a layer, which later ones with the same window may share.
#[derive(Clone, Copy)]
pub(super) struct Cache {
    window: u32,
    entries: [Value; 2],
}

impl Attention {
    /// The same without its window.
    pub(in crate::gguf) fn global(self) -> Self {
        Self { window: 0, ..self }
    }
}

impl Decoder<'_> {
    /// The file's heads, with no rope, norms, window or cap.
    pub(crate) fn attention(&self) -> Built<Attention> {
        self.attention_with("")
    }

    /// The same with the widths whose keys end in `suffix`.
    pub(crate) fn attention_with(&self, suffix: &str) -> Built<Attention> {
        let width = |key: &str| self.source.optional_size(&format!("attention.{key}_length{suffix}"));
        let heads = match self.source.counts("attention.head_count")?.into_iter().max() {
            Some(heads @ 1..) => heads,
            _ => self.source.size("attention.head_count")?,
        };
        let head_width = width("key")?.unwrap_or(self.width / heads);
        let value_width = width("value")?.unwrap_or(head_width);
        if let Some(width) = [head_width, value_width].iter().find(|width| !(1..=MAX_HEAD_WIDTH).contains(width)) {
            refuse!(Malformed, "attention heads are {width} wide, expected 1 to {MAX_HEAD_WIDTH}");
        }
        Ok(Attention {
            head_width,
            value_width,
            rope: None,
            norm: QkNorm::None,
            norms_values: false,
            scale: (head_width as f64).sqrt().recip(),
            temperature: None,
            window: 0,
            cap: 0.0,
            is_chunked: false,
            is_gated: false,
            has_sinks: false,
            sees_whole_images: false,
        })
    }

    /// This layer's heads of queries, and of keys and values.
    pub(super) fn heads(&self) -> Built<[usize; 2]> {
        const KV_HEADS: &str = "attention.head_count_kv";
        let heads = self.size("attention.head_count")?;
        let kv_heads = if self.source.get(KV_HEADS).is_some() { self.size(KV_HEADS)? } else { heads };
        if !heads.is_multiple_of(kv_heads) {
            refuse!(Malformed, "{heads} attention heads are not a multiple of {kv_heads} key-value heads");
        }
        Ok([heads, kv_heads])
    }

    /// The file's sliding window, or `usual` if it states none. One that spans the whole context is none.
    pub(crate) fn window(&self, usual: usize) -> Built<u32> {
        let window = self.source.optional_count("attention.sliding_window")?.unwrap_or(usual);
        Ok(if window < self.context { window as u32 } else { 0 })
    }

    /// Whether this layer has the window. Unless the file says, all do but the last of each `period`, or for 0 all.
    pub(crate) fn is_sliding(&self, period: usize) -> Built<bool> {
        Ok(match self.source.get(SLIDING_PATTERN) {
            Some(MetadataValue::Ints(flags)) => self.source.item(SLIDING_PATTERN, flags, self.layer())? != 0,
            _ => self.is_within(self.source.optional_count(SLIDING_PATTERN)?.unwrap_or(period)),
        })
    }

    /// `attention`, without its window if this layer does not slide.
    pub(crate) fn by_layer(&self, attention: &Attention, period: usize) -> Built<Attention> {
        Ok(if self.is_sliding(period)? { *attention } else { attention.global() })
    }

    /// Lets the last layers share the KV caches of earlier ones: as many as the file says, or else `usual`.
    pub(crate) fn share_caches(&mut self, usual: usize) -> Built<()> {
        let shared = self.source.optional_count(SHARED_KV_LAYERS)?.unwrap_or(usual);
        if shared >= self.layers {
            refuse!(Malformed, "{} is {shared}, which leaves no layer a cache", self.source.name(SHARED_KV_LAYERS));
        }
        self.last_stateful = self.layers - shared - 1;
        Ok(())
    }

    /// The cache of the last layer that has one with this window and these widths.
    fn shared_cache(&mut self, attention: &Attention) -> Built<[Value; 2]> {
        ["attn_k", "attn_v", "attn_k_norm"].iter().for_each(|unused| self.discard(unused));
        let suits = |cache: &&Cache| {
            cache.window == attention.window && self.b.ty(cache.entries[0]).shape()[3] == attention.head_width.into()
        };
        match self.caches.iter().rfind(suits) {
            Some(cache) => Ok(cache.entries),
            None => refuse!(Malformed, "layer {} shares a KV cache, but no earlier layer is of its kind", self.layer()),
        }
    }

    /// Attention over this layer's KV cache, with its projections.
    pub(crate) fn attend(&mut self, x: Value, attention: &Attention) -> Built {
        let (&Attention { head_width, value_width, .. }, [heads, kv_heads]) = (attention, self.heads()?);
        let asked = head_width + if attention.is_gated { value_width } else { 0 };
        let widths = [heads * asked, kv_heads * head_width, kv_heads * value_width];
        self.split("attn_qkv", &[("attn_q", widths[0]), ("attn_k", widths[1]), ("attn_v", widths[2])])?;
        // Nothing reads the queries or the keys before the values are there, so the three matmuls are one dispatch.
        let q = self.project("attn_q", x, [heads, asked])?;
        let (k, cache) = if self.layer() > self.last_stateful {
            (None, self.shared_cache(attention)?)
        } else {
            let k = self.project("attn_k", x, [kv_heads, head_width])?;
            let is_own = self.has("attn_v") || !attention.norms_values;
            let mut v = if is_own { self.project("attn_v", x, [kv_heads, value_width])? } else { k };
            if attention.norms_values {
                let factor = self.inverse_rms(v)?;
                v = self.mul(v, factor)?;
            }
            (Some(k), [self.remember("values", v)?; 2])
        };

        let [q, gate] = self.placed("attn_q", q, [heads, asked], attention)?;
        let q = self.warmed(q, attention)?;
        let cache = match k {
            None => cache,
            Some(k) => {
                let [k, _] = self.placed("attn_k", k, [kv_heads, head_width], attention)?;
                let entries = [self.remember("keys", k)?, cache[1]];
                self.caches.push_mut(Cache { window: attention.window, entries }).entries
            }
        };
        let mut mixed = self.recall(q, cache, attention, 0)?;
        if attention.is_gated {
            mixed = self.formula([mixed, gate], |[mixed, gate]| mixed * gate.sigmoid())?;
        }
        let mixed = self.shaped(mixed, [heads * value_width])?;
        let mixed = self.mixed(mixed)?;
        self.linear("attn_output", mixed, self.width)
    }

    fn project(&mut self, name: &str, x: Value, shape: [usize; 2]) -> Built {
        let flat = self.linear(name, x, shape[0] * shape[1])?;
        self.shaped(flat, shape)
    }

    /// The heads of queries or keys after their norm and rotation, and the rest of each head's projection. The norm's
    /// factor is one number a head, so it can come last, which makes all of it one pass.
    fn placed(&mut self, name: &str, mut heads: Value, shape: [usize; 2], attention: &Attention) -> Built<[Value; 2]> {
        let (&Attention { head_width, norm, .. }, weights) = (attention, format!("{name}_norm.weight"));
        if norm == QkNorm::Whole {
            let flat = self.shaped(heads, [shape[0] * shape[1]])?;
            let normed = self.norm(&format!("{name}_norm"), flat)?;
            heads = self.shaped(normed, shape)?;
        }
        self.mark(&format!("{name}_rope"));
        let [x, rest] =
            if shape[1] > head_width { self.cut(heads, [head_width, shape[1] - head_width])? } else { [heads; 2] };
        let by_head = !matches!(norm, QkNorm::None | QkNorm::Whole);
        let x = if by_head { self.centred(x)? } else { x };
        let weight = match norm {
            QkNorm::Head => Some(self.floats(&weights, &[head_width])?),
            QkNorm::OwnWeights => Some(self.floats(&weights, &[shape[0], head_width])?),
            _ => None,
        };
        let mut placed = weight.map_or(Ok(x), |weight| self.mul(x, weight))?;
        placed = self.rotated(placed, attention.rope)?;
        if by_head {
            let factor = self.inverse_rms(x)?;
            placed = self.mul(placed, factor)?;
        }
        Ok([placed, rest])
    }

    pub(super) fn warmed(&mut self, q: Value, attention: &Attention) -> Built {
        let Some(Temperature { scale, length, offset }) = attention.temperature else { return Ok(q) };
        self.formula([q, self.inputs.positions], |[q, positions]| {
            let passed = ((positions + offset) / length as i32).cast(DType::F32);
            q * ((passed + 1.0).log() * scale + 1.0).along(0, 3)
        })
    }

    /// Writes each token's entry to a new KV cache, and gives all of that.
    pub(super) fn remember(&mut self, name: &str, x: Value) -> Built {
        self.mark(name);
        let shape = [&[Size::Sequences, Size::Context].map(Size::dim), &self.b.ty(x).shape()[1..]].concat();
        let name = self.named(name);
        let slot = self.b.module_mut().add_state(name, Type::new(DType::F16, shape));
        let x = self.b.cast(x, DType::F16)?;
        Ok(self.b.scatter_state(Combiner::Replace, slot, x, &[self.inputs.sequences, self.inputs.positions])?)
    }

    /// What queries find in a cache: so many leading features of its values, or for 0 all.
    pub(super) fn recall(
        &mut self,
        q: Value,
        [keys, values]: [Value; 2],
        attention: &Attention,
        features: usize,
    ) -> Built {
        self.mark("attention");
        let (positions, mut window) = (self.inputs.positions, attention.window);
        let mut operands = AttentionOperands::new([q, keys, values, self.inputs.sequences, positions]);
        let horizons = self.inputs.horizons.filter(|_| attention.sees_whole_images);
        operands.positions = horizons.unwrap_or(positions);
        if window > 0 && attention.is_chunked {
            operands.firsts = Some(self.formula([positions], |[own]| own - own % window as i32)?);
        } else if window > 0 && horizons.is_some() {
            operands.firsts = Some(self.formula([positions], |[own]| own - (window - 1) as i32)?);
            window += Contract::LONGEST_IMAGE as u32;
        }
        if attention.has_sinks {
            operands.sinks = Some(self.floats("attn_sinks.weight", &[self.heads()?[0]])?);
        }
        let [scale, cap] = [attention.scale, attention.cap].map(|factor| factor as f32);
        let cached = CachedAttention::default().scale(scale).precision(Precision::Reduced).window(window).cap(cap);
        let (op, operands) = cached.value_width(features as u32).over(operands);
        Ok(self.b.push(op, &operands)?[0])
    }
}
