//! The blocks that decoder architectures share.

mod attention;
mod feed_forward;
mod rope;
mod state_space;

use flowg_ir::{Builder, CompareOp, Constant, DType, Dim, Module, Precision, ReduceOp, Symbol, UnaryOp, Value};

use super::Options;
use super::source::Source;
use crate::contract::{Contract, Inputs, Memory, Outputs, Size};
use crate::error::Fault;
pub(super) use attention::{Attention, SLIDING_PATTERN};
pub(super) use feed_forward::Activation;
pub(super) use rope::Pairs;

pub(super) type Built<T = Value> = Result<T, Fault>;

/// Builds `forward`, taking each weight from the file where it is first used.
pub(super) struct Decoder<'a> {
    b: Builder<'a>,
    pub source: &'a mut Source,
    pub layers: usize,
    pub context: usize,
    pub width: usize,
    vocabulary: usize,
    epsilon: f32,
    /// Whether norms take off the mean, and add a bias.
    centres: bool,
    inputs: Inputs,
    embedding: Option<(Value, Precision)>,
    gives_hidden: bool,
    /// The result of the last norm.
    hidden: Option<Value>,
}

/// What must be known of an architecture before its first block.
#[derive(Clone, Copy)]
pub(super) struct Traits {
    pub(super) norm: Norm,
    pub(super) memory: Memory,
}

/// The norm that an architecture uses throughout.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Norm {
    Rms,
    Layer,
}

/// A file that keeps f32 weights is taken to want f32 arithmetic.
fn precision(weight: &Constant) -> Precision {
    if weight.codec().is_none() && weight.ty().dtype() == DType::F32 { Precision::Exact } else { Precision::Reduced }
}

impl<'a> Decoder<'a> {
    pub(super) fn new(
        source: &'a mut Source,
        module: &'a mut Module,
        traits: Traits,
        options: &Options,
    ) -> Built<Self> {
        let (width, vocabulary) = (source.size("embedding_length")?, source.rows("token_embd.weight")?);
        let (layers, context, centres) =
            (source.size("block_count")?, source.size("context_length")?, traits.norm == Norm::Layer);
        let epsilon =
            source.number(if centres { "attention.layer_norm_epsilon" } else { "attention.layer_norm_rms_epsilon" })?
                as f32;
        let contract = Contract {
            layers: Some(layers),
            memory: traits.memory,
            embedding_width: options.takes_embeddings.then_some(width),
            hidden_width: options.gives_hidden.then_some(width),
            ..Contract::new(vocabulary, context)
        };
        if source.has("position_embd.weight") {
            module.add_symbol(Symbol::new(Size::Context.name(), 1, Some(context as i64))?)?;
        }
        let ((b, inputs), gives_hidden) = (contract.begin(module)?, options.gives_hidden);
        let (embedding, hidden) = (None, None);
        Ok(Self {
            b,
            source,
            layers,
            context,
            width,
            vocabulary,
            epsilon,
            centres,
            inputs,
            embedding,
            gives_hidden,
            hidden,
        })
    }

    fn rows(&self, x: Value) -> Dim {
        self.b.ty(x).shape()[0].clone()
    }

    /// A tensor of the file, as f32.
    fn floats(&mut self, name: &str, shape: &[usize]) -> Built {
        let tensor = self.b.constant(self.source.tensor(name, shape)?)?;
        Ok(self.b.cast(tensor, DType::F32)?)
    }

    fn matrix(&mut self, name: &str, shape: &[usize]) -> Built<(Value, Precision)> {
        self.b.set_origin(name);
        let weight = self.source.tensor(&format!("{name}.weight"), shape)?;
        let precision = precision(&weight);
        Ok((self.b.constant(weight)?, precision))
    }

    /// Each token's row of the embedding, or the row that is given in its place.
    pub(super) fn embed(&mut self) -> Built {
        self.embed_scaled(1.0)
    }

    /// The same, with the embedding multiplied by `factor`. A given row is not, as in `transformers` and llama.cpp.
    pub(super) fn embed_scaled(&mut self, factor: f64) -> Built {
        let (embedding, tokens) = (self.matrix("token_embd", &[self.vocabulary, self.width])?, self.inputs.tokens);
        let rows = self.b.gather(self.embedding.insert(embedding).0, &[tokens])?;
        let rows = self.b.cast(rows, DType::F32)?;
        let rows = if factor == 1.0 { rows } else { self.scale(rows, factor)? };
        let Some(given) = self.inputs.embeddings else { return Ok(rows) };
        let (column, zero) = (self.b.reshape(tokens, [self.rows(tokens), 1.into()])?, self.b.literal(0, DType::I32)?);
        let is_given = self.b.compare(CompareOp::Lt, column, zero)?;
        Ok(self.b.select(is_given, given, rows)?)
    }

    /// Each token's row of the learned positions.
    pub(super) fn embed_positions(&mut self) -> Built {
        let (table, _) = self.matrix("position_embd", &[self.context, self.width])?;
        let rows = self.b.gather(table, &[self.inputs.positions])?;
        Ok(self.b.cast(rows, DType::F32)?)
    }

    pub(super) fn add(&mut self, residual: Value, update: Value) -> Built {
        Ok(self.b.add(residual, update)?)
    }

    pub(super) fn scale(&mut self, x: Value, factor: f64) -> Built {
        let factor = self.b.literal(factor, DType::F32)?;
        Ok(self.b.mul(x, factor)?)
    }

    fn shift(&mut self, x: Value, offset: f64) -> Built {
        let offset = self.b.literal(offset, DType::F32)?;
        self.add(x, offset)
    }

    /// The mean along the last axis, which stays with a length of one.
    fn mean(&mut self, x: Value) -> Built {
        let mut shape = self.b.ty(x).shape().to_vec();
        let axis = shape.len() - 1;
        let count = self.b.dim_value(std::mem::replace(&mut shape[axis], 1.into()), DType::F32)?;
        let sum = self.b.reduce(ReduceOp::Sum, x, axis)?;
        let sum = self.b.reshape(sum, shape)?;
        Ok(self.b.div(sum, count)?)
    }

    /// What an RMS norm multiplies each line by.
    fn inverse_rms(&mut self, x: Value) -> Built {
        let squares = self.b.mul(x, x)?;
        let mean = self.mean(squares)?;
        let padded = self.shift(mean, self.epsilon.into())?;
        Ok(self.b.unary(UnaryOp::Rsqrt, padded)?)
    }

    pub(super) fn norm(&mut self, name: &str, x: Value) -> Built {
        self.b.set_origin(name);
        let weight = self.b.constant(self.source.tensor(&format!("{name}.weight"), &[self.width])?)?;
        if !self.centres {
            return Ok(self.b.rms_norm(x, weight, self.epsilon)?);
        }
        let mean = self.mean(x)?;
        let centred = self.b.sub(x, mean)?;
        let normed = self.b.rms_norm(centred, weight, self.epsilon)?;
        self.bias(name, normed, self.width)
    }

    /// `x · weightᵀ`, plus a bias if the file has one.
    fn linear(&mut self, name: &str, x: Value, shape: [usize; 2]) -> Built {
        let (weight, precision) = self.matrix(name, &shape)?;
        let matmul = self.b.matmul(x, weight, true, precision)?;
        self.bias(name, matmul, shape[0])
    }

    fn bias(&mut self, name: &str, x: Value, width: usize) -> Built {
        let name = format!("{name}.bias");
        if !self.source.has(&name) {
            return Ok(x);
        }
        let bias = self.floats(&name, &[width])?;
        self.add(x, bias)
    }

    /// The values as they are, but in the last layer only the rows whose logits are asked for. It follows the mixing of
    /// tokens, after which the state is complete and no token reads another.
    pub(super) fn wanted(&mut self, layer: usize, values: [Value; 2]) -> Built<[Value; 2]> {
        if layer + 1 < self.layers {
            return Ok(values);
        }
        self.b.set_origin("wanted");
        Ok([self.b.gather(values[0], &[self.inputs.wanted])?, self.b.gather(values[1], &[self.inputs.wanted])?])
    }

    /// The usual stack: in each layer `h = x + attention(norm(x))`, then `x = h + feed_forward(norm(h))`.
    pub(super) fn transformer(
        &mut self,
        mut x: Value,
        attention: &Attention,
        feed_forward: impl Fn(&mut Self, &str, Value) -> Built,
    ) -> Built {
        for index in 0..self.layers {
            let (layer, attention) = (format!("blk.{index}"), &self.attention_of(index, attention)?);
            let normed = self.norm(&format!("{layer}.attn_norm"), x)?;
            let attended = self.attend(&layer, normed, attention)?;
            let [attended, residual] = self.wanted(index, [attended, x])?;
            let update = self.attention_output(&layer, attended, attention)?;
            let h = self.add(residual, update)?;
            let normed = self.norm(&format!("{layer}.ffn_norm"), h)?;
            let update = feed_forward(self, &layer, normed)?;
            x = self.add(h, update)?;
        }
        Ok(x)
    }

    /// Applies the last norm and projects onto the vocabulary, with the embedding if there is no output matrix.
    pub(super) fn logits(&mut self, x: Value) -> Built {
        let x = self.norm("output_norm", x)?;
        self.hidden = self.gives_hidden.then_some(x);
        self.b.set_origin("output");
        let (weight, precision) = match self.embedding.filter(|_| !self.source.has("output.weight")) {
            Some(tied) => tied,
            None => self.matrix("output", &[self.vocabulary, self.width])?,
        };
        let logits = self.b.matmul(x, weight, true, precision)?;
        self.bias("output", logits, self.vocabulary)
    }

    /// `cap * tanh(x / cap)`, or `x` for a cap of 0.
    pub(super) fn soft_cap(&mut self, x: Value, cap: f64) -> Built {
        if cap == 0.0 {
            return Ok(x);
        }
        let shrunk = self.scale(x, cap.recip())?;
        let bounded = self.b.unary(UnaryOp::Tanh, shrunk)?;
        self.scale(bounded, cap)
    }

    pub(super) fn finish(self, logits: Value) -> Built<flowg_ir::FunctionGraph> {
        Ok(Contract::end(self.b, Outputs { logits, hidden: self.hidden })?)
    }
}
