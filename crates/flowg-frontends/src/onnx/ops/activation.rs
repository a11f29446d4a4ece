//! Activations that an attribute names.

use super::{Expr, Result};
use crate::error::refuse;
use crate::formula::activation::{Activation, below_zero, elu, hard_sigmoid, softplus, swish};

fn with(alpha: f64, beta: f64, function: for<'g> fn(Expr<'g>, f64, f64) -> Expr<'g>) -> Activation {
    Box::new(move |x| function(x, alpha, beta))
}

/// `parameter` gives alpha for 0, beta for 1 and gamma for 2, and is asked only for those that the activation has.
pub(super) fn named(name: &str, mut parameter: impl FnMut(usize) -> Option<f64>) -> Result<Activation> {
    let mut or = |index, default: f64| parameter(index).unwrap_or(default);
    Ok(match &*name.to_lowercase() {
        "relu" => Box::new(|x| x.max(0)),
        "tanh" => Box::new(|x| x.tanh()),
        "sigmoid" => Box::new(|x| x.sigmoid()),
        "silu" => Box::new(|x| swish(x, 1.0)),
        "softsign" => Box::new(|x| x / (x.abs() + 1)),
        "softplus" => Box::new(softplus),
        "hardswish" => Box::new(|x| x * hard_sigmoid(x, 1.0 / 6.0, 0.5)),
        "affine" => with(or(0, 1.0), or(1, 0.0), |x, alpha, beta| alpha * x + beta),
        "scaledtanh" => with(or(0, 1.0), or(1, 1.0), |x, alpha, beta| alpha * (beta * x).tanh()),
        "parametricsoftplus" => with(or(0, 1.0), or(1, 1.0), |x, alpha, beta| alpha * softplus(beta * x)),
        "hardsigmoid" => with(or(0, 0.2), or(1, 0.5), hard_sigmoid),
        "clip" => with(or(0, f64::NEG_INFINITY), or(1, f64::INFINITY), |x, low, high| x.clamp(low, high)),
        "selu" => with(or(0, 1.673_263_2), or(2, 1.050_701), |x, alpha, gamma| elu(x, alpha) * gamma),
        "leakyrelu" => with(or(0, 0.01), 0.0, |x, alpha, _| below_zero(x, alpha * x)),
        "thresholdedrelu" => with(or(0, 1.0), 0.0, |x, alpha, _| x.gt(alpha).select(x, 0)),
        "elu" => with(or(0, 1.0), 0.0, |x, alpha, _| elu(x, alpha)),
        _ => refuse!(Malformed, "there is no activation {name:?}"),
    })
}
