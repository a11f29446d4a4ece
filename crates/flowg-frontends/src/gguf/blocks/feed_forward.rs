//! What follows attention in a layer: a perceptron, with or without a gate.

use std::f64::consts::FRAC_2_PI;

use flowg_ir::Value;

use super::{Built, Decoder};

#[derive(Clone, Copy)]
pub(in crate::gguf) enum Activation {
    Silu,
    /// In the approximation by `tanh` that these models were trained with.
    Gelu,
    /// GELU of what lies more than so many standard deviations above the mean.
    SparseGelu(f64),
    SquaredRelu,
    /// gpt-oss's: a steeper SiLU, with the gate and what it gates kept within a limit.
    ClampedSilu(f64),
}

impl Decoder<'_> {
    pub(super) fn activate(&mut self, x: Value, activation: Activation) -> Built {
        self.mark("ffn_activation");
        // (1 + tanh u) / 2 is the sigmoid of 2u.
        let slope = 2.0 * FRAC_2_PI.sqrt();
        match activation {
            Activation::Silu => Ok(self.b.silu(x)?),
            Activation::Gelu => self.formula([x], |[x]| x * (x * (x * x * (0.044715 * slope) + slope)).sigmoid()),
            Activation::SparseGelu(deviations) => {
                let above = self.formula([x], |[x]| {
                    let centred = x - x.mean(&[1]);
                    // llama.cpp takes the deviation of a sample here, and the model's makers that of a population.
                    let variance = (centred * centred).sum(1).unsqueeze(1) / (x.dim(1) - 1);
                    (centred - variance.sqrt() * deviations).max(0.0)
                })?;
                self.activate(above, Activation::Gelu)
            }
            Activation::SquaredRelu => self.formula([x], |[x]| x.max(0.0) * x.max(0.0)),
            Activation::ClampedSilu(limit) => self.formula([x], |[x]| x.min(limit) * (x.min(limit) * 1.702).sigmoid()),
        }
    }

    /// `activation(gate) * up`.
    pub(super) fn gate(&mut self, gate: Value, up: Value, activation: Activation) -> Built {
        let gate = self.activate(gate, activation)?;
        match activation {
            Activation::ClampedSilu(limit) => {
                self.formula([gate, up], |[gate, up]| gate * (up.clamp(-limit, limit) + 1.0))
            }
            _ => self.mul(gate, up),
        }
    }

    /// The perceptron whose tensors end in `suffix`.
    pub(super) fn feed_forward(
        &mut self,
        suffix: &str,
        x: Value,
        hidden: usize,
        activation: Activation,
        is_gated: bool,
    ) -> Built {
        let gate = is_gated.then(|| self.linear(&format!("ffn_gate{suffix}"), x, hidden)).transpose()?;
        let up = self.linear(&format!("ffn_up{suffix}"), x, hidden)?;
        let active = match gate {
            Some(gate) => self.gate(gate, up, activation)?,
            None => self.activate(up, activation)?,
        };
        self.linear(&format!("ffn_down{suffix}"), active, self.width)
    }

    /// `down(activation(up(x)))`.
    pub(crate) fn perceptron(&mut self, x: Value, activation: Activation) -> Built {
        self.feed_forward("", x, self.size("feed_forward_length")?, activation, false)
    }

    /// `down(activation(gate(x)) * up(x))`.
    pub(crate) fn gated(&mut self, x: Value, activation: Activation) -> Built {
        self.feed_forward("", x, self.size("feed_forward_length")?, activation, true)
    }

    /// The gated perceptron that most models have.
    pub(crate) fn swiglu(&mut self, x: Value) -> Built {
        self.gated(x, Activation::Silu)
    }
}
