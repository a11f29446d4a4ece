//! Whisper (Radford et al., 2022): an encoder over a window of a log-mel spectrogram, and a decoder of text.
//!
//! Its module has the functions that [`Speech`] describes.

mod spectrogram;
mod speech;

use flowg_ir::trace::{Expr, Result};
use flowg_ir::{
    Builder, CachedAttention, Combiner, DType, Metadata, Module, Op, ReduceOp, StateId, Type, Value, Window,
};

use crate::formula::activation::gelu;
use crate::formula::conv::Convolution;
use crate::layers::{Activation, Weights, attention, width};
pub(crate) use spectrogram::Spectrogram;
pub use speech::Speech;

const EPSILON: f64 = 1e-5;
/// The powers of ten below a recording's peak that are told apart.
const DYNAMIC_RANGE: f64 = 8.0;
const EMBEDDING: &str = "decoder.embed_tokens.weight";
const HEAD: &str = "proj_out.weight";

/// The sizes of the encoder or of the decoder.
#[derive(Clone, Copy)]
pub(crate) struct Stack {
    pub layers: usize,
    pub heads: usize,
    pub hidden: usize,
    pub positions: usize,
}

pub(crate) struct Whisper {
    pub spectrogram: Spectrogram,
    pub width: usize,
    pub vocabulary: usize,
    pub encoder: Stack,
    pub decoder: Stack,
    pub activation: Activation,
    pub is_tied: bool,
}

/// Adds a formula to a function.
fn traced<const N: usize>(
    b: &mut Builder<'_>,
    operands: [Value; N],
    formula: impl for<'t> FnOnce([Expr<'t>; N]) -> Vec<Expr<'t>>,
) -> Result<Vec<Value>> {
    let mut outcome = Ok(());
    let results = b.traced(&operands, |x| {
        let results = formula(std::array::from_fn(|index| x[index]));
        outcome = x[0].tracer.check();
        results
    });
    outcome.and_then(|()| Ok(results?))
}

/// The queries, the keys or the values of an attention, as `[tokens, heads, features]`.
fn project<'t>(w: &Weights, attention: &str, part: char, x: Expr<'t>, stack: Stack) -> Expr<'t> {
    let name = format!("{attention}.{part}_proj");
    if part == 'k' { w.linear(&name, x, width(x)) } else { w.affine(&name, x, width(x)) }.unmerge(1, stack.heads)
}

/// One token's attention to a KV cache, up to position `last`.
fn attend<'t>(q: Expr<'t>, keys: Expr<'t>, values: Expr<'t>, last: Expr<'t>) -> Expr<'t> {
    let op = Op::CachedAttention(CachedAttention::default().scale((width(q) as f32).powf(-0.5)));
    q.tracer.push(op, &[q, keys, values, q.tracer.zeros(DType::I32, [1]), last]).merge(1..3)
}

impl Whisper {
    pub(crate) fn frames(&self) -> usize {
        Speech::FRAMES_OF_TIMESTAMP * self.encoder.positions
    }

    /// A window's spectrogram, and which of its frames lie within the recording.
    fn hear<'t>(&self, samples: Expr<'t>, frames: Expr<'t>) -> (Expr<'t>, Expr<'t>) {
        let log_mel = self.spectrogram.log_mel(samples, self.frames());
        (log_mel, log_mel.positions(0).lt(frames))
    }

    fn feed_forward<'t>(&self, w: &Weights, layer: &str, x: Expr<'t>, stack: Stack) -> Expr<'t> {
        let normed = w.layer_norm(&format!("{layer}.final_layer_norm"), x, EPSILON);
        let hidden = (self.activation)(w.affine(&format!("{layer}.fc1"), normed, stack.hidden));
        x + w.affine(&format!("{layer}.fc2"), hidden, self.width)
    }

    fn convolve<'t>(&self, w: &Weights, name: &str, x: Expr<'t>, stride: u32) -> Expr<'t> {
        let weights = w.floats(x.tracer, &format!("{name}.weight"), &[self.width, width(x), 3]);
        let bias = Some(w.floats(x.tracer, &format!("{name}.bias"), &[self.width]));
        let window = Window::default().kernel(vec![3]).strides(vec![stride]).pads(vec![1, 1]);
        let convolved = Convolution { x: x.unsqueeze(0).channels_first(), weights, bias, window, groups: 1 }.lower();
        gelu(convolved.map_err(|fault| x.tracer.fail(fault)).map_or(x, |y| y.channels_last().squeeze(0)))
    }

    fn encoder<'t>(&self, w: &Weights, features: Expr<'t>) -> Expr<'t> {
        let stack = self.encoder;
        let mut x = self.convolve(w, "encoder.conv2", self.convolve(w, "encoder.conv1", features, 1), 2);
        x = x + w.floats(x.tracer, "encoder.embed_positions.weight", &[stack.positions, self.width]);
        for layer in (0..stack.layers).map(|index| format!("encoder.layers.{index}")) {
            let normed = w.layer_norm(&format!("{layer}.self_attn_layer_norm"), x, EPSILON);
            let parts = ['q', 'k', 'v'].map(|part| project(w, &format!("{layer}.self_attn"), part, normed, stack));
            let mixed = attention(parts, (width(parts[0]) as f64).powf(-0.5), None);
            x = x + w.affine(&format!("{layer}.self_attn.out_proj"), mixed, self.width);
            x = self.feed_forward(w, &layer, x, stack);
        }
        w.layer_norm("encoder.layer_norm", x, EPSILON)
    }

    /// The keys and the values of one attention, for so many positions.
    fn cache(&self, module: &mut Module, attention: &str, positions: usize, dtype: DType) -> [StateId; 2] {
        let ty = Type::new(dtype, [1, positions, self.decoder.heads, self.width / self.decoder.heads]);
        ["keys", "values"].map(|kind| module.add_state(format!("{attention}.{kind}"), ty.clone()))
    }

    fn window_inputs(&self, b: &mut Builder<'_>) -> [Value; 2] {
        let samples = (self.frames() - 1) * self.spectrogram.hop + self.spectrogram.frame;
        [b.input("samples", Type::new(DType::F32, [samples])), b.input("frames", Type::scalar(DType::I32))]
    }

    fn add_peak(&self, module: &mut Module) -> Result<()> {
        let mut b = Builder::new(module, Speech::PEAK);
        let inputs = self.window_inputs(&mut b);
        let peak = traced(&mut b, inputs, |[samples, frames]| {
            let (log_mel, is_heard) = self.hear(samples, frames);
            vec![is_heard.select(log_mel, log_mel.lowest()).reduce(ReduceOp::Max, 1).reduce(ReduceOp::Max, 0)]
        })?;
        b.output("peak", peak[0]);
        let function = b.finish()?;
        Ok(module.add_function(function).map(drop)?)
    }

    /// Gives each decoder layer's cache of what was heard.
    fn add_encode(&self, w: &Weights, module: &mut Module, dtype: DType) -> Result<Vec<[StateId; 2]>> {
        let attentions = Vec::from_iter((0..self.decoder.layers).map(|i| format!("decoder.layers.{i}.encoder_attn")));
        let caches =
            Vec::from_iter(attentions.iter().map(|name| self.cache(module, name, self.encoder.positions, dtype)));
        let mut b = Builder::new(module, Speech::ENCODE);
        let ([samples, frames], peak) = (self.window_inputs(&mut b), b.input("peak", Type::scalar(DType::F32)));
        let encoded = traced(&mut b, [samples, frames, peak], |[samples, frames, peak]| {
            let (log_mel, is_heard) = self.hear(samples, frames);
            vec![self.encoder(w, is_heard.select((log_mel.max(peak - DYNAMIC_RANGE) + 4) / 4, 0))]
        })?;
        for (name, slots) in attentions.iter().zip(&caches) {
            for (part, &slot) in ['k', 'v'].into_iter().zip(slots) {
                let entries = traced(&mut b, [encoded[0]], |[x]| {
                    vec![project(w, name, part, x, self.decoder).cast(dtype).unsqueeze(0)]
                })?;
                b.assign(slot, entries[0])?;
            }
        }
        let function = b.finish()?;
        module.add_function(function)?;
        Ok(caches)
    }

    fn decoder_layer(
        &self,
        w: &Weights,
        b: &mut Builder<'_>,
        layer: &str,
        [x, position]: [Value; 2],
        heard: [StateId; 2],
    ) -> Result<Value> {
        let (stack, own, cross) = (self.decoder, format!("{layer}.self_attn"), format!("{layer}.encoder_attn"));
        let dtype = b.module().state(heard[0]).ty().dtype();
        let parts = traced(b, [x], |[x]| {
            let normed = w.layer_norm(&format!("{own}_layer_norm"), x, EPSILON);
            let [q, k, v] = ['q', 'k', 'v'].map(|part| project(w, &own, part, normed, stack));
            vec![q, k.cast(dtype), v.cast(dtype), x.tracer.zeros(DType::I32, [1])]
        })?;
        let (said, place) = (self.cache(b.module_mut(), &own, stack.positions, dtype), [parts[3], position]);
        let keys = b.scatter_state(Combiner::Replace, said[0], parts[1], &place)?;
        let values = b.scatter_state(Combiner::Replace, said[1], parts[2], &place)?;

        let operands = [x, position, parts[0], keys, values, b.state(heard[0])?, b.state(heard[1])?];
        let result = traced(b, operands, |[x, position, q, keys, values, heard_keys, heard_values]| {
            let x = x + w.affine(&format!("{own}.out_proj"), attend(q, keys, values, position), self.width);
            let q = project(w, &cross, 'q', w.layer_norm(&format!("{cross}_layer_norm"), x, EPSILON), stack);
            let last = position.like(self.encoder.positions as i64 - 1).broadcast([1]);
            let x = x + w.affine(&format!("{cross}.out_proj"), attend(q, heard_keys, heard_values, last), self.width);
            vec![self.feed_forward(w, layer, x, stack)]
        })?;
        Ok(result[0])
    }

    pub(crate) fn build(&self, w: Weights, metadata: Metadata) -> Result<Module> {
        let mut module = Module::new();
        *module.metadata_mut() = metadata;
        // Of two tied matrices, either may be the one that is stored.
        let shape = [self.vocabulary, self.width];
        let embedding =
            w.take(if self.is_tied && !w.has(EMBEDDING) && w.has(HEAD) { HEAD } else { EMBEDDING }, &shape)?;
        let head = (!self.is_tied || w.has(HEAD)).then(|| w.take(HEAD, &shape)).transpose()?;
        // The KV caches are as precise as the weights.
        let dtype = if embedding.ty().dtype() == DType::F32 { DType::F32 } else { DType::F16 };
        self.add_peak(&mut module)?;
        let heard = self.add_encode(&w, &mut module, dtype)?;

        let mut b = Builder::new(&mut module, Speech::DECODE);
        let [token, position] = ["token", "position"].map(|name| b.input(name, Type::new(DType::I32, [1])));
        let embedding = b.constant(embedding)?;
        let mut x = traced(&mut b, [embedding, token, position], |[embedding, token, position]| {
            let positions =
                w.stored(token.tracer, "decoder.embed_positions.weight", &[self.decoder.positions, self.width]);
            vec![embedding.gather(&[token]).wide() + positions.gather(&[position]).wide()]
        })?[0];
        for (index, heard) in heard.into_iter().enumerate() {
            x = self.decoder_layer(&w, &mut b, &format!("decoder.layers.{index}"), [x, position], heard)?;
        }
        let head = head.map_or(Ok(embedding), |head| b.constant(head))?;
        let logits = traced(&mut b, [x, head], |[x, head]| {
            vec![w.layer_norm("decoder.layer_norm", x, EPSILON).times_transposed(head)]
        })?;
        b.output("logits", logits[0]);
        let function = b.finish()?;
        module.add_function(function)?;
        w.finish("Whisper").map(|()| module)
    }
}
