//! The blocks that decoder architectures share.

use flowg_ir::{
    Builder, Combiner, Constant, DType, Dim, MetadataValue, Module, Precision, Symbol, Tensor, Type, UnaryOp, Value,
};

use super::header::quoted;
use super::source::Source;
use crate::error::{Fault, refuse};

type Built<T = Value> = Result<T, Fault>;

/// The widest head. It bounds the table of rope frequencies, which is made before any weight is checked.
const MAX_HEAD_WIDTH: usize = 1 << 16;

/// The sizes that every decoder declares.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub layers: usize,
    pub context: usize,
    width: usize,
    heads: usize,
    kv_heads: usize,
    head_width: usize,
    vocabulary: usize,
}

impl Sizes {
    pub fn read(source: &Source) -> Built<Self> {
        let (width, heads) = (source.size("embedding_length")?, source.size("attention.head_count")?);
        let kv_heads = source.optional_size("attention.head_count_kv")?.unwrap_or(heads);
        let head_width = source.optional_size("attention.key_length")?.unwrap_or(width / heads);
        if !heads.is_multiple_of(kv_heads) {
            refuse!(Malformed, "{heads} attention heads are not a multiple of {kv_heads} key-value heads");
        }
        if !(1..=MAX_HEAD_WIDTH).contains(&head_width) {
            refuse!(Malformed, "attention heads are {head_width} wide, expected 1 to {MAX_HEAD_WIDTH}");
        }
        if source.optional_size("attention.value_length")?.is_some_and(|length| length != head_width) {
            refuse!(Unsupported, "keys and values of different widths are not supported");
        }
        let vocabulary = source.rows("token_embd.weight")?;
        if let Some(tokens) = source.token_count().filter(|&tokens| tokens > vocabulary) {
            refuse!(Malformed, "the tokenizer has {tokens} tokens, but the embedding only {vocabulary} rows");
        }
        let (layers, context) = (source.size("block_count")?, source.size("context_length")?);
        Ok(Self { layers, context, width, heads, kv_heads, head_width, vocabulary })
    }
}

/// The rotation of each token.
#[derive(Clone, Copy)]
pub(super) struct Rope {
    cos: Value,
    sin: Value,
    interleaved: bool,
}

/// Builds `forward`, taking each weight from the file where it is first used.
pub(super) struct Decoder<'a> {
    b: Builder<'a>,
    source: &'a mut Source,
    sizes: Sizes,
    cache: Type,
    tokens: Value,
    positions: Value,
    sequences: Value,
    wanted: Value,
    embedding: Option<(Value, Precision)>,
}

/// A file that keeps f32 weights is taken to want f32 arithmetic.
fn precision(weight: &Constant) -> Precision {
    if weight.codec().is_none() && weight.ty().dtype() == DType::F32 { Precision::Exact } else { Precision::Reduced }
}

impl<'a> Decoder<'a> {
    pub fn new(source: &'a mut Source, module: &'a mut Module, sizes: Sizes) -> Built<Self> {
        let metadata = module.metadata_mut();
        metadata.set("llm.context_length", sizes.context as i64);
        metadata.set("llm.vocabulary", sizes.vocabulary as i64);
        metadata.set("llm.layers", sizes.layers as i64);
        let mut symbol = |name| module.add_symbol(Symbol::new(name, 1, None)?);
        let (t, o, s, c) = (symbol("T")?, symbol("O")?, symbol("S")?, symbol("C")?);
        let cache = Type::new(DType::F16, [s, c, sizes.kv_heads.into(), sizes.head_width.into()]);
        let mut b = Builder::new(module, "forward");
        let [tokens, positions, sequences] =
            ["tokens", "positions", "sequences"].map(|name| b.input(name, Type::new(DType::I32, [&t])));
        let wanted = b.input("wanted", Type::new(DType::I32, [o]));
        Ok(Self { b, source, sizes, cache, tokens, positions, sequences, wanted, embedding: None })
    }

    fn rows(&self, x: Value) -> Dim {
        self.b.ty(x).shape()[0].clone()
    }

    /// Each token's row of the embedding.
    pub fn embed(&mut self) -> Built {
        self.b.set_origin("token_embd");
        let weight = self.source.tensor("token_embd.weight", &[self.sizes.vocabulary, self.sizes.width])?;
        let precision = precision(&weight);
        let table = self.b.constant(weight)?;
        self.embedding = Some((table, precision));
        let rows = self.b.gather(table, &[self.tokens])?;
        Ok(self.b.cast(rows, DType::F32)?)
    }

    /// The cosine and sine of each position times each frequency, for all layers to share.
    pub fn rope(&mut self, interleaved: bool) -> Built<Rope> {
        let frequencies = self.frequencies()?;
        let count = self.rows(self.positions);
        let b = &mut self.b;
        b.set_origin("rope");
        let frequencies =
            b.constant(Constant::new("rope.frequencies", Tensor::from_f32([frequencies.len()], &frequencies)?))?;
        let positions = b.cast(self.positions, DType::F32)?;
        let column = b.reshape(positions, [count, Dim::from(1)])?;
        let angles = b.mul(column, frequencies)?;
        Ok(Rope { cos: b.unary(UnaryOp::Cos, angles)?, sin: b.unary(UnaryOp::Sin, angles)?, interleaved })
    }

    fn frequencies(&mut self) -> Built<Vec<f32>> {
        let (source, head_width) = (&mut *self.source, self.sizes.head_width);
        let rotated = source.optional_size("rope.dimension_count")?.unwrap_or(head_width);
        if rotated > head_width || !rotated.is_multiple_of(2) {
            refuse!(Malformed, "rope cannot rotate {rotated} elements of a head of {head_width} in pairs");
        }
        let base = source.optional_number("rope.freq_base")?.unwrap_or(10_000.0);
        let factor = source.optional_number("rope.scaling.factor")?.or(source.optional_number("rope.scale_linear")?);
        // Writers use 0 for a factor that is not set.
        let linear = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
        let stretch = match source.get("rope.scaling.type") {
            None => linear,
            Some(MetadataValue::Text(kind)) if kind == "linear" => linear,
            Some(MetadataValue::Text(kind)) if kind == "none" => 1.0,
            Some(MetadataValue::Text(kind)) => refuse!(Unsupported, "rope scaling {} is not supported", quoted(kind)),
            Some(_) => refuse!(Malformed, "{} is not text", source.name("rope.scaling.type")),
        };
        source.require_neutral("rope.scaling.attn_factor", &[1.0])?;
        let divisors = source.optional_tensor("rope_freqs.weight", &[rotated / 2])?;
        let divisors = divisors.map_or_else(|| vec![1.0; rotated / 2], |tensor| tensor.to_tensor().to_f64());
        let frequency = |(pair, divisor)| (base.powf(-2.0 * pair as f64 / rotated as f64) / divisor / stretch) as f32;
        let frequencies: Vec<_> = divisors.into_iter().enumerate().map(frequency).collect();
        if !frequencies.iter().all(|frequency| frequency.is_finite()) {
            refuse!(
                Malformed,
                "the rope base, scaling factor and \"rope_freqs.weight\" give a frequency that is not finite"
            );
        }
        Ok(frequencies)
    }

    pub fn rms_norm(&mut self, name: &str, x: Value, epsilon: f32) -> Built {
        self.b.set_origin(name);
        let weight = self.b.constant(self.source.tensor(&format!("{name}.weight"), &[self.sizes.width])?)?;
        Ok(self.b.rms_norm(x, weight, epsilon)?)
    }

    /// `x · weightᵀ`, plus a bias if the file has one.
    fn linear(&mut self, name: &str, x: Value, [outputs, inputs]: [usize; 2]) -> Built {
        self.b.set_origin(name);
        let weight = self.source.tensor(&format!("{name}.weight"), &[outputs, inputs])?;
        let precision = precision(&weight);
        let weight = self.b.constant(weight)?;
        let product = self.b.matmul(x, weight, true, precision)?;
        self.bias(name, product, outputs)
    }

    fn bias(&mut self, name: &str, x: Value, width: usize) -> Built {
        let Some(bias) = self.source.optional_tensor(&format!("{name}.bias"), &[width])? else { return Ok(x) };
        let bias = self.b.constant(bias)?;
        let bias = self.b.cast(bias, DType::F32)?;
        Ok(self.b.add(x, bias)?)
    }

    /// Grouped-query attention over this layer's cache, up to but without the output projection.
    pub fn attend(&mut self, layer: &str, x: Value, rope: Rope) -> Built {
        let Sizes { width, heads, kv_heads, head_width, .. } = self.sizes;
        let tokens = self.rows(x);
        let split = |heads: usize| [tokens.clone(), heads.into(), head_width.into()];
        let q = self.linear(&format!("{layer}.attn_q"), x, [heads * head_width, width])?;
        let k = self.linear(&format!("{layer}.attn_k"), x, [kv_heads * head_width, width])?;
        let v = self.linear(&format!("{layer}.attn_v"), x, [kv_heads * head_width, width])?;

        self.b.set_origin(format!("{layer}.rope"));
        let q = self.b.reshape(q, split(heads))?;
        let q = self.b.rope(q, rope.cos, rope.sin, rope.interleaved)?;
        let k = self.b.reshape(k, split(kv_heads))?;
        let k = self.b.rope(k, rope.cos, rope.sin, rope.interleaved)?;
        let keys = self.remember(format!("{layer}.keys"), k)?;
        let v = self.b.reshape(v, split(kv_heads))?;
        let values = self.remember(format!("{layer}.values"), v)?;

        self.b.set_origin(format!("{layer}.attention"));
        let scale = (head_width as f64).sqrt().recip() as f32;
        let mixed =
            self.b.cached_attention([q, keys, values, self.sequences, self.positions], scale, Precision::Reduced)?;
        Ok(self.b.reshape(mixed, [tokens, (heads * head_width).into()])?)
    }

    /// Writes each token's entry to a new cache, and gives the whole cache.
    fn remember(&mut self, name: String, x: Value) -> Built {
        self.b.set_origin(&name);
        let slot = self.b.module_mut().add_state(name, self.cache.clone());
        let x = self.b.cast(x, self.cache.dtype())?;
        Ok(self.b.scatter_state(Combiner::Replace, slot, x, &[self.sequences, self.positions])?)
    }

    /// The projection that follows [`Decoder::attend`].
    pub fn attention_output(&mut self, layer: &str, x: Value) -> Built {
        let Sizes { width, heads, head_width, .. } = self.sizes;
        self.linear(&format!("{layer}.attn_output"), x, [width, heads * head_width])
    }

    /// `down(silu(gate(x)) * up(x))`.
    pub fn swiglu(&mut self, layer: &str, x: Value) -> Built {
        let (width, hidden) = (self.sizes.width, self.source.size("feed_forward_length")?);
        let gate = self.linear(&format!("{layer}.ffn_gate"), x, [hidden, width])?;
        let up = self.linear(&format!("{layer}.ffn_up"), x, [hidden, width])?;
        self.b.set_origin(format!("{layer}.ffn_activation"));
        let gate = self.b.silu(gate)?;
        let active = self.b.mul(gate, up)?;
        self.linear(&format!("{layer}.ffn_down"), active, [width, hidden])
    }

    pub fn add(&mut self, residual: Value, update: Value) -> Built {
        Ok(self.b.add(residual, update)?)
    }

    /// The rows whose logits are asked for.
    pub fn wanted(&mut self, x: Value) -> Built {
        self.b.set_origin("wanted");
        Ok(self.b.gather(x, &[self.wanted])?)
    }

    /// Projects onto the vocabulary, with the embedding if there is no output matrix, and ends the function.
    pub fn finish(mut self, x: Value) -> Built<flowg_ir::FunctionGraph> {
        let Sizes { vocabulary, width, .. } = self.sizes;
        self.b.set_origin("output");
        let (weight, precision) =
            match (self.source.optional_tensor("output.weight", &[vocabulary, width])?, self.embedding) {
                (Some(weight), _) => {
                    let precision = precision(&weight);
                    (self.b.constant(weight)?, precision)
                }
                (None, Some(tied)) => tied,
                (None, None) => refuse!(Malformed, "tensor \"output.weight\" is missing"),
            };
        let logits = self.b.matmul(x, weight, true, precision)?;
        let logits = self.bias("output", logits, vocabulary)?;
        self.b.output("logits", logits);
        Ok(self.b.finish()?)
    }
}
