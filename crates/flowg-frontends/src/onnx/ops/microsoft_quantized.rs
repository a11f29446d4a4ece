//! The `com.microsoft` operators on tensors of 8-bit integers, each of which has a scale and a zero point.

use flowg_ir::DType;

use super::microsoft::embed_and_norm;
use super::microsoft_attention::{PROJECTED, attend_to_projections, without};
use super::quantize::{DEQUANTIZE, QUANTIZE, dequantized, integer_matmul, quantize_dynamically, quantized_conv};
use super::{Expr, Item, Node, Operator, Result, many, one, plus, pool};
use crate::error::require;
use crate::formula::activation::below_zero;
use crate::formula::linear::scaled;
use crate::formula::pool::{average_pool, max_pool};

pub(super) const OPERATORS: &[Operator] = &[
    QUANTIZE,
    DEQUANTIZE,
    one("QLinearAdd", "", |n| Ok(codes(n, real(n, 0) + real(n, 3), 6, 0))),
    one("QLinearMul", "", |n| Ok(codes(n, real(n, 0) * real(n, 3), 6, 0))),
    one("QLinearWhere", "", |n| Ok(codes(n, n.input(0).select(real(n, 1), real(n, 4)), 7, 1))),
    one("QLinearSigmoid", "", |n| unary(n, |x| Ok(x.sigmoid()))),
    one("QLinearLeakyRelu", "alpha", |n| unary(n, |x| Ok(below_zero(x, x * n.float("alpha", 0.01))))),
    one("QLinearSoftmax", "axis opset", softmax),
    one("QLinearConcat", "axis", concat),
    one("QLinearGlobalAveragePool", "channels_last", |n| {
        in_its_layout(n, |n| unary(n, |x| Ok(x.mean(&Vec::from_iter(2..x.rank())))))
    }),
    one("QLinearAveragePool", "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides", |n| {
        in_its_layout(n, |n| unary(n, |x| average_pool(x, pool::window(n)?, n.flag("count_include_pad"))))
    }),
    one("QLinearConv", "auto_pad channels_last dilations group kernel_shape pads strides", |n| {
        in_its_layout(n, quantized_conv)
    }),
    one("NhwcMaxPool", "auto_pad ceil_mode dilations kernel_shape pads strides", |n| {
        Ok(max_pool(n.input(0).channels_first(), pool::window(n)?)?.channels_last())
    }),
    one("QGemm", "alpha transA transB", gemm),
    one("MatMulIntegerToFloat", "", |n| {
        let sums = integer_matmul(n.input(0), n.optional(4), n.input(1), n.optional(5))?;
        Ok(plus((sums.wide() * (n.input(2).wide() * n.input(3).wide())).cast(n.input(2).dtype()), n.optional(6)))
    }),
    one("DynamicQuantizeMatMul", "", |n| {
        let [codes, scale, zero] = quantize_dynamically(n.input(0));
        let sums = integer_matmul(codes, Some(zero), n.input(1), n.optional(3))?;
        Ok(plus(sums.wide() * (scale * n.input(2)), n.optional(4)))
    }),
    many("QAttention", PROJECTED, attention).wide(),
    many("QEmbedLayerNormalization", "epsilon", embed),
];

/// The value of input `first`, whose scale and zero point follow it.
fn real<'g>(n: &Node<'g>, first: usize) -> Expr<'g> {
    dequantized(n.input(first), n.input(first + 1).scalar(), n.optional(first + 2).map(Expr::scalar))
}

/// `y` in the type of input `like`, at the scale of input `scale` and the zero point that follows that.
fn codes<'g>(n: &Node<'g>, y: Expr<'g>, scale: usize, like: usize) -> Expr<'g> {
    shifted(y / n.input(scale).scalar(), n.optional(scale + 1), n.input(like).dtype())
}

/// The nearest codes to so many steps from a zero point. The cast saturates.
fn shifted<'g>(steps: Expr<'g>, zero: Option<Expr<'g>>, dtype: DType) -> Expr<'g> {
    plus(steps.round(), zero.map(|zero| zero.scalar().wide())).cast(dtype)
}

fn unary<'g>(n: &Node<'g>, function: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>) -> Result<Expr<'g>> {
    Ok(codes(n, function(real(n, 0))?, 3, 0))
}

/// Runs a lowering for channels-first images on a node that may have them last.
fn in_its_layout<'g>(n: &Node<'g>, lower: fn(&Node<'g>) -> Result<Expr<'g>>) -> Result<Expr<'g>> {
    if !n.flag("channels_last") {
        return lower(n);
    }
    Ok(lower(&n.with_inputs([(0, Item::Tensor(n.input(0).channels_first()))]))?.channels_last())
}

fn softmax<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let x = n.input(0).wide() * n.input(1).scalar();
    let shares = if n.required_int("opset")? >= 13 {
        x.softmax(n.axis(-1, x.rank())?)
    } else {
        let axis = n.axis(1, x.rank())?;
        x.merge(axis..x.rank()).softmax(axis).reshape(x.shape())
    };
    // ONNX Runtime counts only the whole steps that fit into 1.
    Ok(shifted(shares * (1.0 / n.input(3).scalar()).floor(), n.optional(4), n.input(0).dtype()))
}

fn concat<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let count = n.items.len();
    require!(count >= 5 && count % 3 == 2, "it needs a scale and a zero point for its result and for each tensor");
    let parts: Vec<_> = (2..count).step_by(3).map(|first| codes(n, real(n, first), 0, first)).collect();
    Ok(n.tracer.concat(&parts, n.axis(n.required_int("axis")?, parts[0].rank())?))
}

fn gemm<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let matrix = |index, flag| if n.flag(flag) { n.input(index).swap_last() } else { n.input(index) };
    let (a, b) = (matrix(0, "transA"), matrix(3, "transB"));
    require!(a.rank() == 2 && b.rank() == 2, "it cannot multiply {} by {}", a.ty(), b.ty());
    let products = integer_matmul(a, n.optional(2).map(Expr::scalar), b, n.optional(5))?;
    let sums = plus(products, n.optional(6).map(|bias| bias.broadcast(products.shape()))).wide();
    let scale = scaled(n.input(1).scalar(), n.float("alpha", 1.0)) * n.input(4).flatten();
    Ok(match n.optional(7) {
        Some(step) => shifted(sums * (scale / step.scalar()), Some(n.input(8)), n.input(8).dtype()),
        None => sums * scale,
    })
}

fn attention<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    without(n, &["do_rotary", "past_present_share_buffer"], 9)?;
    let sums = integer_matmul(n.input(0), n.optional(6).map(Expr::scalar), n.input(1), n.optional(7))?;
    let projections = sums.wide() * (n.input(3).scalar() * n.input(4).flatten()) + n.input(2);
    attend_to_projections(n, projections, [5, 8].map(|index| n.optional(index)), None)
}

/// Inputs 2 to 6 are those of EmbedLayerNormalization. Their scales start at input 8, and their zero points at 13.
fn embed<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let table = |index| dequantized(n.input(index), n.input(index + 6).scalar(), Some(n.input(index + 11).scalar()));
    let tables = (2..7).filter(|&index| n.has(index)).map(|index| (index, Item::Tensor(table(index))));
    embed_and_norm(&n.with_inputs(tables.chain([(8, Item::Absent)])))
}
