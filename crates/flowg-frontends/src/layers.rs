//! The layers of a network that is written on the tracer, over weights that must all be used.

use std::cell::RefCell;
use std::collections::BTreeMap;

use flowg_ir::trace::{Expr, Fault, Result, Tracer};
use flowg_ir::{Constant, DType, Op};

use crate::error::refuse;
use crate::formula::{activation, norm};

/// The most layers in a stack, and the largest of any other size.
pub(crate) const MAX_LAYERS: usize = 1 << 10;
pub(crate) const MAX_SIZE: usize = 1 << 20;

/// An elementwise function.
pub(crate) type Activation = for<'t> fn(Expr<'t>) -> Expr<'t>;

/// The activation that `transformers` knows by this name.
pub(crate) fn activation(name: &str) -> Option<Activation> {
    Some(match name {
        "gelu" => activation::gelu,
        "gelu_new" | "gelu_pytorch_tanh" => activation::tanh_gelu,
        "quick_gelu" => |x| activation::swish(x, 1.702),
        "relu" => |x| x.max(0),
        "silu" | "swish" => |x| x.apply(Op::Silu),
        "tanh" => |x| x.tanh(),
        _ => return None,
    })
}

/// Attention of `[.., N, H, D]` to all of `[.., M, H, D]`, or to the keys that `visible [.., 1, 1, M]` marks. It gives
/// `[.., N, H * D]`.
pub(crate) fn attention<'t>(parts: [Expr<'t>; 3], scale: f64, visible: Option<Expr<'t>>) -> Expr<'t> {
    let tokens = parts[0].rank().saturating_sub(3);
    let [q, k, v] = parts.map(|x| x.move_axis(tokens + 1, tokens));
    let scores = q.times_transposed(k) * scale;
    let scores = visible.map_or(scores, |visible| visible.select(scores, f64::NEG_INFINITY));
    scores.apply(Op::Softmax).matmul(v).move_axis(tokens, tokens + 1).merge(tokens + 1..tokens + 3)
}

/// Tensors by name. One that is missing or misshapen is the tracer's fault, and [`Weights::finish`] refuses those left.
pub(crate) struct Weights(RefCell<BTreeMap<String, Constant>>);

impl Weights {
    pub(crate) fn new(tensors: BTreeMap<String, Constant>) -> Self {
        Self(tensors.into())
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.0.borrow().contains_key(name)
    }

    /// The length of a tensor's axis. It is 1 where there is none, since taking the tensor then tells what is wrong.
    pub(crate) fn length(&self, name: &str, axis: usize) -> usize {
        let length = self.0.borrow().get(name).and_then(|tensor| tensor.shape().get(axis).copied());
        length.unwrap_or(1).clamp(1, MAX_SIZE)
    }

    /// Takes a tensor of floats that must have this shape.
    pub(crate) fn take(&self, name: &str, shape: &[usize]) -> Result<Constant> {
        let Some(tensor) = self.0.borrow_mut().remove(name) else { refuse!(Malformed, "tensor {name:?} is missing") };
        match tensor.ty().dtype() {
            _ if tensor.shape() != shape => {
                refuse!(Malformed, "tensor {name:?} has shape {:?}, but the settings imply {shape:?}", tensor.shape())
            }
            DType::F32 | DType::F16 | DType::BF16 => Ok(tensor),
            other => refuse!(Unsupported, "tensor {name:?} holds {other}, which is not supported for weights"),
        }
    }

    /// A tensor as it is stored, for a matmul or a gather.
    pub(crate) fn stored<'t>(&self, tracer: &'t Tracer, name: &str, shape: &[usize]) -> Expr<'t> {
        tracer.set_origin(name.trim_end_matches(".weight").trim_end_matches(".bias"));
        self.take(name, shape).map_or_else(|fault| failed(tracer, fault), |tensor| tracer.opaque(tensor))
    }

    /// A tensor in f32.
    pub(crate) fn floats<'t>(&self, tracer: &'t Tracer, name: &str, shape: &[usize]) -> Expr<'t> {
        self.stored(tracer, name, shape).cast(DType::F32)
    }

    /// A single number. GGUF has no tensors without axes.
    pub(crate) fn number<'t>(&self, tracer: &'t Tracer, name: &str) -> Expr<'t> {
        let has_axis = self.0.borrow().get(name).is_some_and(|tensor| tensor.ty().rank() > 0);
        self.floats(tracer, name, if has_axis { &[1] } else { &[] }).scalar()
    }

    /// A number for each of the features of `x`.
    pub(crate) fn beside<'t>(&self, name: &str, x: Expr<'t>) -> Expr<'t> {
        self.floats(x.tracer, name, &[width(x)])
    }

    /// A linear layer without a bias.
    pub(crate) fn linear<'t>(&self, name: &str, x: Expr<'t>, outputs: usize) -> Expr<'t> {
        x.times_transposed(self.stored(x.tracer, &format!("{name}.weight"), &[outputs, width(x)]))
    }

    /// One with a bias.
    pub(crate) fn affine<'t>(&self, name: &str, x: Expr<'t>, outputs: usize) -> Expr<'t> {
        let product = self.linear(name, x, outputs);
        product + self.beside(&format!("{name}.bias"), product)
    }

    pub(crate) fn layer_norm<'t>(&self, name: &str, x: Expr<'t>, epsilon: f64) -> Expr<'t> {
        let [weight, bias] = ["weight", "bias"].map(|kind| self.beside(&format!("{name}.{kind}"), x));
        norm::layer_norm(x, x.last(), epsilon, weight, Some(bias))
    }

    /// Refuses the tensors that are left, which would have had a part in the result of `model`.
    pub(crate) fn finish(self, model: &str) -> Result<()> {
        match self.0.into_inner().keys().next() {
            Some(name) => refuse!(Unsupported, "tensor {:?} has no place in {model}", format!("{name:.200}")),
            None => Ok(()),
        }
    }
}

/// The length of the last axis, which is never symbolic.
pub(crate) fn width(x: Expr<'_>) -> usize {
    x.dim(x.last()).as_const().unwrap_or(0) as usize
}

fn failed(tracer: &Tracer, fault: Fault) -> Expr<'_> {
    tracer.fail(fault);
    tracer.placeholder()
}
