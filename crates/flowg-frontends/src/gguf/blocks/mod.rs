//! The blocks that decoder architectures share. Within [`Decoder::stack`], tensors are named without their `blk.N`.

mod attention;
mod convolution;
mod delta_net;
mod embedding;
mod experts;
mod feed_forward;
mod latent_attention;
mod linear;
mod norm;
mod rope;
mod state_space;

use flowg_ir::trace::Expr;
use flowg_ir::{Builder, DType, Dim, Module, Precision, Symbol, Value};

use super::Options;
use super::source::{IDLE_LAYERS, Source};
use crate::contract::{Contract, Inputs, Outputs, Size};
use crate::error::{Fault, refuse};
pub(super) use attention::{Attention, QkNorm, SLIDING_PATTERN, Temperature};
pub(super) use delta_net::KeyHeads;
pub(super) use experts::{Experts, Gating};
pub(super) use feed_forward::Activation;
pub(super) use rope::{Pairs, Sections};

pub(super) type Built<T = Value> = Result<T, Fault>;

/// Builds `forward`, taking each weight from the file where it is first used.
pub(super) struct Decoder<'a> {
    b: Builder<'a>,
    pub source: &'a mut Source,
    pub layers: usize,
    pub context: usize,
    pub width: usize,
    /// Multiplies each update of the residual stream.
    pub residual_scale: f64,
    /// The last layer that stores anything. After its mixing of tokens, only the wanted ones go on.
    pub last_stateful: usize,
    /// The layer that is being built.
    layer: Option<usize>,
    contract: Contract,
    epsilon: f32,
    /// Whether norms take off the mean, and add a bias.
    centres: bool,
    /// Of all tokens, or once `is_narrowed` of the wanted ones.
    inputs: Inputs,
    is_narrowed: bool,
    embedding: Option<(Value, Precision)>,
    /// The result of the last norm.
    hidden: Option<Value>,
    /// What layers share, once one of them has needed it.
    rotations: Vec<(rope::Rope, [Value; 2])>,
    taps: Option<convolution::Taps>,
    caches: Vec<attention::Cache>,
}

/// What must be known of an architecture before its first block.
#[derive(Clone, Copy)]
pub(super) struct Traits {
    pub(super) norm: Norm,
    /// Whether its files may end in layers for multi-token prediction.
    pub(super) predicts_ahead: bool,
}

/// The norm that an architecture uses throughout.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Norm {
    Rms,
    Layer,
}

/// The layers that take part. The tensors of the others are left out.
fn active_layers(source: &mut Source, traits: Traits) -> Built<usize> {
    let blocks = source.size("block_count")?;
    let idle = if traits.predicts_ahead { source.optional_count(IDLE_LAYERS)?.unwrap_or(0) } else { 0 };
    if idle >= blocks || idle > usize::from(u8::MAX) {
        refuse!(Malformed, "{} is {idle}, and there are {blocks} layers in all", source.name(IDLE_LAYERS));
    }
    (blocks - idle..blocks).for_each(|layer| source.discard(&format!("blk.{layer}")));
    Ok(blocks - idle)
}

fn epsilon(source: &Source, norm: Norm) -> Built<f64> {
    let [rms, layer] = ["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"];
    // Some files of Nemotron have only the other key.
    source.number(if norm == Norm::Layer || source.get(rms).is_none() && source.get(layer).is_some() {
        layer
    } else {
        rms
    })
}

impl<'a> Decoder<'a> {
    pub(super) fn new(
        source: &'a mut Source,
        module: &'a mut Module,
        traits: Traits,
        options: &Options,
    ) -> Built<Self> {
        let (width, vocabulary) = (source.size("embedding_length")?, source.rows("token_embd.weight")?);
        let (layers, context) = (active_layers(source, traits)?, source.size("context_length")?);
        let epsilon = epsilon(source, traits.norm)? as f32;
        let deeper = if options.takes_images { embedding::deepstack_layers(source)? } else { 0 };
        let contract = Contract {
            layers: Some(layers),
            embedding_width: (options.takes_embeddings || options.takes_images).then_some(width * (1 + deeper)),
            hidden_width: options.gives_hidden.then_some(width),
            takes_images: options.takes_images,
            ..Contract::new(vocabulary, context)
        };
        if source.has("position_embd.weight") {
            module.add_symbol(Symbol::new(Size::Context.name(), 1, Some(context as i64))?)?;
        }
        let (b, inputs) = contract.begin(module)?;
        Ok(Self {
            b,
            source,
            layers,
            context,
            width,
            residual_scale: 1.0,
            last_stateful: layers - 1,
            layer: None,
            contract,
            epsilon,
            centres: traits.norm == Norm::Layer,
            inputs,
            is_narrowed: false,
            embedding: None,
            hidden: None,
            rotations: Vec::new(),
            taps: None,
            caches: Vec::new(),
        })
    }

    /// Passes `x` through each layer in turn.
    pub(super) fn stack(&mut self, mut x: Value, mut block: impl FnMut(&mut Self, Value) -> Built) -> Built {
        for layer in 0..self.layers {
            self.layer = Some(layer);
            x = block(self, x)?;
        }
        self.layer = None;
        Ok(x)
    }

    /// The usual stack: in each layer `h = x + mix(norm(x))`, then `x = h + feed_forward(norm(h))`.
    pub(super) fn transformer(
        &mut self,
        x: Value,
        mix: impl Fn(&mut Self, Value) -> Built,
        feed_forward: impl Fn(&mut Self, Value) -> Built,
    ) -> Built {
        self.stack(x, |model, x| {
            let h = model.residual("attn_norm", x, &mix)?;
            model.residual(model.second_norm(), h, &feed_forward)
        })
    }

    /// The norm between the two blocks of a layer, which files name in two ways.
    pub(super) fn second_norm(&self) -> &'static str {
        if self.has("ffn_norm") || !self.has("post_attention_norm") { "ffn_norm" } else { "post_attention_norm" }
    }

    /// A stack whose layers are `x + mix(norm(x)) + feed_forward(norm(x))`, with one norm.
    pub(super) fn parallel(
        &mut self,
        x: Value,
        mix: impl Fn(&mut Self, Value) -> Built,
        feed_forward: impl Fn(&mut Self, Value) -> Built,
    ) -> Built {
        self.stack(x, |model, x| {
            let normed = model.norm("attn_norm", x)?;
            let mixed = mix(model, normed)?;
            let (h, normed) = (model.add(x, mixed)?, model.wanted(normed)?);
            let update = feed_forward(model, normed)?;
            model.add(h, update)
        })
    }

    /// `x + block(norm(x))`.
    pub(super) fn residual(&mut self, norm: &str, x: Value, block: impl FnOnce(&mut Self, Value) -> Built) -> Built {
        let normed = self.norm(norm, x)?;
        let update = block(self, normed)?;
        self.add(x, update)
    }

    /// `x + norm(update)`.
    pub(super) fn add_normed(&mut self, x: Value, norm: &str, update: Value) -> Built {
        let update = self.norm(norm, update)?;
        self.add(x, update)
    }

    /// Adds an update to the residual stream.
    pub(super) fn add(&mut self, residual: Value, update: Value) -> Built {
        let (residual, update) = (self.wanted(residual)?, self.scale(update, self.residual_scale)?);
        Ok(self.b.add(residual, update)?)
    }

    /// The number of the layer that is being built.
    pub(super) fn layer(&self) -> usize {
        self.layer.unwrap_or(0)
    }

    fn named(&self, name: &str) -> String {
        self.layer.map_or_else(|| name.into(), |layer| format!("blk.{layer}.{name}"))
    }

    /// Whether the file has weights of this name.
    pub(super) fn has(&self, name: &str) -> bool {
        self.source.has(&self.named(&format!("{name}.weight")))
    }

    /// This layer's size.
    pub(super) fn size(&self, key: &str) -> Built<usize> {
        self.source.size_of(key, self.layer())
    }

    /// Whether this layer's size is stated as 0.
    pub(super) fn lacks(&self, key: &str) -> Built<bool> {
        Ok(self.source.count_of(key, self.layer())? == Some(0))
    }

    /// Whether this layer is not the last of its `period`. For a period of 0 none is the last.
    pub(super) fn is_within(&self, period: usize) -> bool {
        !(self.layer() + 1).is_multiple_of(period)
    }

    /// Names the nodes that follow.
    pub(super) fn mark(&mut self, name: &str) {
        self.b.set_origin(self.named(name));
    }

    fn rows(&self, x: Value) -> Dim {
        self.b.ty(x).shape()[0].clone()
    }

    /// `x` with each token's elements in this shape.
    pub(super) fn shaped<const N: usize>(&mut self, x: Value, shape: [usize; N]) -> Built {
        Ok(self.b.reshape(x, [self.rows(x)].into_iter().chain(shape.map(Dim::from)))?)
    }

    /// Cuts the last axis into parts of these lengths.
    pub(super) fn cut<const N: usize>(&mut self, x: Value, lengths: [usize; N]) -> Built<[Value; N]> {
        let (axis, mut parts, mut start) = (self.b.ty(x).rank() - 1, [x; N], 0);
        for (part, length) in parts.iter_mut().zip(lengths) {
            *part = self.b.slice(x, axis, start, length)?;
            start += length;
        }
        Ok(parts)
    }

    /// What a formula makes of some values.
    pub(super) fn formula<const N: usize>(
        &mut self,
        operands: [Value; N],
        formula: impl for<'t> FnOnce([Expr<'t>; N]) -> Expr<'t>,
    ) -> Built {
        Ok(self.b.traced(&operands, |given| vec![formula(std::array::from_fn(|i| given[i]))])?[0])
    }

    pub(super) fn mul(&mut self, x: Value, factor: Value) -> Built {
        Ok(self.b.mul(x, factor)?)
    }

    pub(super) fn scale(&mut self, x: Value, factor: f64) -> Built {
        if factor == 1.0 {
            return Ok(x);
        }
        let factor = self.b.literal(factor, DType::F32)?;
        self.mul(x, factor)
    }

    /// From here on, only the tokens whose outputs are asked for go on.
    fn narrow(&mut self) -> Built<()> {
        if !std::mem::replace(&mut self.is_narrowed, true) {
            let Inputs { positions, sequences, coordinates, horizons, .. } = self.inputs;
            (self.inputs.positions, self.inputs.sequences) = (self.wanted(positions)?, self.wanted(sequences)?);
            self.inputs.coordinates = coordinates.map(|coordinates| self.wanted(coordinates)).transpose()?;
            self.inputs.horizons = horizons.map(|horizons| self.wanted(horizons)).transpose()?;
            self.rotations.clear();
        }
        Ok(())
    }

    /// The rows of the tokens that still go on.
    pub(super) fn wanted(&mut self, x: Value) -> Built {
        if !self.is_narrowed || self.rows(x) != Size::Tokens.dim() {
            return Ok(x);
        }
        self.b.set_origin("wanted");
        Ok(self.b.gather(x, &[self.inputs.wanted])?)
    }

    /// Ends a layer's mixing of tokens, whose result is `x`.
    fn mixed(&mut self, x: Value) -> Built {
        if self.layer() >= self.last_stateful {
            self.narrow()?;
        }
        self.wanted(x)
    }

    pub(super) fn finish(mut self, logits: Value) -> Built<flowg_ir::FunctionGraph> {
        // Only the layers have shown how the model remembers.
        self.contract.write(self.b.module_mut().metadata_mut());
        Ok(Contract::end(self.b, Outputs { logits, hidden: self.hidden })?)
    }
}
