//! RMS norms and layer norms, over the last axis.

use flowg_ir::{DType, ReduceOp, UnaryOp, Value};

use super::{Built, Decoder};

impl Decoder<'_> {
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
    pub(super) fn inverse_rms(&mut self, x: Value) -> Built {
        let squares = self.b.mul(x, x)?;
        let (mean, epsilon) = (self.mean(squares)?, self.b.literal(self.epsilon, DType::F32)?);
        let padded = self.b.add(mean, epsilon)?;
        Ok(self.b.unary(UnaryOp::Rsqrt, padded)?)
    }

    /// `x` less its mean, if the architecture's norms take that off.
    pub(super) fn centred(&mut self, x: Value) -> Built {
        if !self.centres {
            return Ok(x);
        }
        let mean = self.mean(x)?;
        Ok(self.b.sub(x, mean)?)
    }

    /// The architecture's norm, with the weights of this name.
    pub(crate) fn norm(&mut self, name: &str, x: Value) -> Built {
        self.norm_with(name, x, self.epsilon)
    }

    /// The epsilon of the norms within a mixer, to which `transformers` does not pass the model's.
    pub(super) fn inner_epsilon(&self) -> f32 {
        if self.source.is_checkpoint() { 1e-6 } else { self.epsilon }
    }

    pub(super) fn norm_with(&mut self, name: &str, x: Value, epsilon: f32) -> Built {
        self.mark(name);
        let width = self.b.ty(x).shape().last().and_then(|width| width.as_const()).unwrap_or(0) as usize;
        let weight = self.b.constant(self.source.tensor(&self.named(&format!("{name}.weight")), &[width])?)?;
        let centred = self.centred(x)?;
        let normed = self.b.rms_norm(centred, weight, epsilon)?;
        if self.centres { self.bias(name, normed) } else { Ok(normed) }
    }

    /// An RMS norm with any weights.
    pub(crate) fn rms_norm(&mut self, x: Value, weight: Value) -> Built {
        Ok(self.b.rms_norm(x, weight, self.epsilon)?)
    }
}
