//! What follows attention in a layer: a perceptron, a gated one, or a mixture of gated experts.

use std::f64::consts::FRAC_2_PI;

use flowg_ir::{DType, Dim, ReduceOp, Type, UnaryOp, Value};

use super::{Built, Decoder};
use crate::error::refuse;

#[derive(Clone, Copy)]
pub(in crate::gguf) enum Activation {
    Silu,
    /// In the approximation by `tanh` that these models were trained with.
    Gelu,
}

impl Decoder<'_> {
    fn activate(&mut self, layer: &str, x: Value, activation: Activation) -> Built {
        self.b.set_origin(format!("{layer}.ffn_activation"));
        if let Activation::Silu = activation {
            return Ok(self.b.silu(x)?);
        }
        // (1 + tanh u) / 2 is the sigmoid of 2u.
        let slope = 2.0 * FRAC_2_PI.sqrt();
        let square = self.b.mul(x, x)?;
        let bend = self.scale(square, 0.044715 * slope)?;
        let slope = self.shift(bend, slope)?;
        let inner = self.b.mul(x, slope)?;
        let gate = self.b.unary(UnaryOp::Sigmoid, inner)?;
        Ok(self.b.mul(x, gate)?)
    }

    /// `down(activation(up(x)))`.
    pub(crate) fn perceptron(&mut self, layer: &str, x: Value, activation: Activation) -> Built {
        let hidden = self.source.size("feed_forward_length")?;
        let up = self.linear(&format!("{layer}.ffn_up"), x, [hidden, self.width])?;
        let active = self.activate(layer, up, activation)?;
        self.linear(&format!("{layer}.ffn_down"), active, [self.width, hidden])
    }

    /// `down(activation(gate(x)) * up(x))`.
    pub(crate) fn gated(&mut self, layer: &str, x: Value, activation: Activation) -> Built {
        let hidden = self.source.size("feed_forward_length")?;
        let gate = self.linear(&format!("{layer}.ffn_gate"), x, [hidden, self.width])?;
        let up = self.linear(&format!("{layer}.ffn_up"), x, [hidden, self.width])?;
        let gate = self.activate(layer, gate, activation)?;
        let active = self.b.mul(gate, up)?;
        self.linear(&format!("{layer}.ffn_down"), active, [self.width, hidden])
    }

    /// The gated perceptrons that a router scores highest for each token, weighted by the softmax of their scores, or
    /// by their part in the softmax of all.
    pub(crate) fn experts(&mut self, layer: &str, x: Value, hidden: usize) -> Built {
        let (count, used) = (self.source.size("expert_count")?, self.source.size("expert_used_count")?);
        if used > count {
            refuse!(
                Malformed,
                "{} is {used}, but there are only {count} experts",
                self.source.name("expert_used_count")
            );
        }
        let (tokens, width, one, used) = (self.rows(x), Dim::from(self.width), Dim::from(1), Dim::from(used));
        let scores = self.linear(&format!("{layer}.ffn_gate_inp"), x, [count, self.width])?;
        let (_, order) = self.b.sort(scores, 1, true)?;
        let chosen = self.b.slice(order, 1, 0, &used)?;
        let token = self.b.iota(Type::new(DType::I32, [&tokens, &used]), 0)?;
        let shares = if self.source.optional_flag("expert_weights_norm")?.unwrap_or(true) {
            let best = self.b.gather(scores, &[token, chosen])?;
            self.b.softmax(best)?
        } else {
            let all = self.b.softmax(scores)?;
            self.b.gather(all, &[token, chosen])?
        };
        let shares = self.b.reshape(shares, [&tokens, &used, &one])?;

        let x = self.b.reshape(x, [&tokens, &one, &width])?;
        let x = self.b.broadcast(x, [&tokens, &used, &width])?;
        let matmul = |model: &mut Self, name: &str, x, [outputs, inputs]: [usize; 2]| {
            let (weights, precision) = model.matrix(&format!("{layer}.{name}_exps"), &[count, outputs, inputs])?;
            Built::Ok(model.b.expert_matmul(x, weights, chosen, precision)?)
        };
        let gate = matmul(self, "ffn_gate", x, [hidden, self.width])?;
        let up = matmul(self, "ffn_up", x, [hidden, self.width])?;
        let gate = self.activate(layer, gate, Activation::Silu)?;
        let active = self.b.mul(gate, up)?;
        let down = matmul(self, "ffn_down", active, [self.width, hidden])?;
        let weighted = self.b.mul(down, shares)?;
        Ok(self.b.reduce(ReduceOp::Sum, weighted, 1)?)
    }
}
