//! From the states of a text's tokens to its one row.

use flowg_ir::trace::Expr;
use flowg_ir::{DType, Precision, ReduceOp};

use super::Encoding;
use super::blocks::{layer_norm, linear};
use crate::layers::{Activation, Weights, width};

#[derive(Clone, Copy)]
pub(crate) enum Pooling {
    First,
    Last,
    Max,
    Mean,
    /// The sum over the root of the length.
    RootMean,
    /// The mean in which a token counts as much as its place.
    WeightedMean,
}

pub(crate) enum Step {
    /// A linear layer. With `residual` its input is added, through `NAME.residual` if it has another width.
    Dense {
        name: String,
        outputs: usize,
        activation: Activation,
        residual: bool,
    },
    LayerNorm {
        name: String,
        epsilon: f64,
    },
    Apply(Activation),
    /// To a length of 1.
    Normalize,
    /// Keeps so many features at most.
    Truncate(usize),
}

impl Step {
    pub(crate) fn dense(name: &str, outputs: usize, activation: Activation) -> Self {
        Self::Dense { name: name.into(), outputs, activation, residual: false }
    }
}

pub(crate) struct Head {
    /// Their results stand side by side.
    pub poolings: Vec<Pooling>,
    pub steps: Vec<Step>,
    pub encoding: Encoding,
}

impl Pooling {
    fn apply<'t>(self, hidden: Expr<'t>, starts: Expr<'t>, lengths: Expr<'t>) -> Expr<'t> {
        let (places, texts) = (hidden.positions(1), hidden.tracer.count(hidden.dim(0), 0, 1));
        let is_pooled = places.ge(starts.along(0, 3)) & places.lt(lengths.along(0, 3));
        let sum = |x: Expr<'t>| is_pooled.select(x, 0).sum(1);
        let count = (lengths - starts).max(1).cast(DType::F32).unsqueeze(1);
        match self {
            Self::First => hidden.gather(&[texts, starts]),
            Self::Last => hidden.gather(&[texts, lengths - 1]),
            Self::Max => is_pooled.select(hidden, f64::NEG_INFINITY).reduce(ReduceOp::Max, 1),
            Self::Mean => sum(hidden) / count,
            Self::RootMean => sum(hidden) * count.rsqrt(),
            Self::WeightedMean => {
                let weights = (places + 1).cast(DType::F32);
                sum(hidden * weights) / sum(weights).max(1)
            }
        }
    }
}

impl Head {
    /// `hidden` is `[B, L, W]`.
    pub(super) fn apply<'t>(&self, w: &Weights, hidden: Expr<'t>, starts: Expr<'t>, lengths: Expr<'t>) -> Expr<'t> {
        hidden.tracer.set_origin("pooling");
        let pooled: Vec<_> = self.poolings.iter().map(|pooling| pooling.apply(hidden, starts, lengths)).collect();
        self.steps.iter().fold(hidden.tracer.concat(&pooled, 1), |x, step| match *step {
            Step::Dense { ref name, outputs, activation, residual } => {
                let y = activation(linear(w, name, x, outputs, Precision::Exact));
                match residual {
                    true if outputs == width(x) => y + x,
                    true => y + w.linear(&format!("{name}.residual"), x, outputs),
                    false => y,
                }
            }
            Step::LayerNorm { ref name, epsilon } => layer_norm(w, name, x, epsilon),
            Step::Apply(activation) => activation(x),
            Step::Normalize => x / (x * x).fold(ReduceOp::Sum, &[1]).sqrt().max(1e-12),
            Step::Truncate(most) => x.slice(1, 0, most.min(width(x))),
        })
    }
}
