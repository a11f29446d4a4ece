//! The `com.microsoft` operators that ONNX Runtime's optimizers write, other than attention.

use flowg_ir::DType;

use super::conv::convolution;
use super::linear::gemm;
use super::norm::rms_norm;
use super::{Expr, Node, Operator, Result, activation, many, one, plus};
use crate::formula::activation::{gelu, swish, tanh_gelu};
use crate::formula::index::checked;
use crate::formula::linear::{matmul, scaled};
use crate::formula::norm;

pub(super) const OPERATORS: &[Operator] = &[
    one("Gelu", "", |n| Ok(gelu(n.input(0)))).wide(),
    one("BiasGelu", "", |n| Ok(gelu(n.input(0) + n.input(1)))).wide(),
    one("FastGelu", "", |n| Ok(tanh_gelu(plus(n.input(0), n.optional(1))))).wide(),
    one("QuickGelu", "alpha", |n| Ok(swish(n.input(0), n.float("alpha", 1.702)))).wide(),
    many("SkipLayerNormalization", "epsilon", |n| skip_norm(n, true)),
    many("SkipSimplifiedLayerNormalization", "epsilon", |n| skip_norm(n, false)),
    many("EmbedLayerNormalization", "epsilon mask_index_type", embed_and_norm),
    one("FusedMatMul", "alpha transA transB transBatchA transBatchB", fused_matmul),
    one("FusedConv", "activation activation_params auto_pad dilations group kernel_shape pads strides", fused_conv)
        .wide(),
    one(
        "FusedGemm",
        "activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
        fused_gemm,
    )
    .wide(),
];

/// What ONNX Runtime writes into the standard's domain.
pub(super) const WITHOUT_DOMAIN: &[Operator] =
    &[one("SimplifiedLayerNormalization", "axis epsilon stash_type", |n| Ok(rms_norm(n)?.cast(n.input(1).dtype())))];

fn skip_norm<'g>(n: &Node<'g>, full: bool) -> Result<Vec<Expr<'g>>> {
    let (dtype, epsilon, wide) =
        (n.input(0).dtype(), n.float("epsilon", 1e-12), |index| n.optional(index).map(Expr::wide));
    let sum = plus(n.input(0).wide() + n.input(1).wide(), wide(if full { 4 } else { 3 }));
    let axis = sum.last();
    let (y, inverse_deviation) = if full {
        (norm::layer_norm(sum, axis, epsilon, n.input(2), wide(3)), norm::moments(sum, axis, epsilon)[1])
    } else {
        (norm::rms_norm(sum, axis, epsilon, n.input(2)), ((sum * sum).mean(&[axis]) + epsilon).rsqrt())
    };
    Ok(vec![y.cast(dtype), sum.mean(&[axis]), inverse_deviation, sum.cast(dtype)])
}

pub(super) fn embed_and_norm<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (ids, [batch, _]) = (n.input(0), n.input(0).dims()?);
    let rows = |table, indices: Expr<'g>| {
        Result::Ok(n.input(table).gather(&[checked(indices, n.input(table).dim(0))?]).wide())
    };
    let placed = rows(2, ids)? + rows(3, n.optional(8).unwrap_or_else(|| ids.positions(1)))?;
    let sum = plus(placed, n.optional(1).map(|segments| rows(4, segments)).transpose()?);
    let y = norm::layer_norm(sum, 2, n.float("epsilon", 1e-12), n.input(5), Some(n.input(6)));
    let lengths =
        n.optional(7).map_or_else(|| n.tracer.zeros(DType::I32, [batch]), |mask| mask.eq(1).cast(DType::I32).sum(1));
    Ok(vec![y.cast(n.input(2).dtype()), lengths, sum.cast(n.input(2).dtype())])
}

fn fused_matmul<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let [a, b] = [(n.input(0), "A"), (n.input(1), "B")].map(|(x, name)| {
        let x = if n.flag(&format!("transBatch{name}")) { x.move_axis(0, x.rank().saturating_sub(2)) } else { x };
        if n.flag(&format!("trans{name}")) { x.swap_last() } else { x }
    });
    Ok(scaled(matmul(a, b)?, n.float("alpha", 1.0)).cast(a.dtype()))
}

/// `x` under the node's activation, if it has one.
fn activated<'g>(n: &Node<'g>, x: Expr<'g>, parameter: impl Fn(usize) -> Option<f64>) -> Result<Expr<'g>> {
    n.text("activation").map_or(Ok(x), |name| Ok(activation::named(&name, parameter)?(x)))
}

fn fused_conv<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let y = convolution(n, n.input(0), n.input(1), n.optional(2))?.lower()?;
    let parameters = n.floats("activation_params").unwrap_or_default();
    activated(n, plus(y, n.optional(3).map(|z| z.fit(&y.shape()))), |index| parameters.get(index).copied())
}

fn fused_gemm<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    activated(n, gemm(n)?, |index| n.maybe_float(["activation_alpha", "activation_beta", "activation_gamma"][index]))
}
