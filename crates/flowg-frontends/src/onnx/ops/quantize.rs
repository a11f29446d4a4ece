//! Quantization, and matmuls of quantized integers, which are exact in i32.

use flowg_io::Narrow;
use flowg_ir::DType;
use flowg_ir::ReduceOp::{Max, Min};

use super::blocks::dequantized_matrix;
use super::cast::{decode, encode, integer_range};
use super::conv::{self, convolution};
use super::{Expr, Item, Node, Operator, Result, items, many, one};
use crate::error::require;
use crate::formula::linear::matmul;
use crate::onnx::tensors::Element;

pub(super) const QUANTIZE: Operator =
    items("QuantizeLinear", "axis block_size output_dtype precision saturate", quantize);
pub(super) const DEQUANTIZE: Operator = one("DequantizeLinear", "axis block_size output_dtype", dequantize);

pub(super) const OPERATORS: &[Operator] = &[
    QUANTIZE,
    DEQUANTIZE,
    many("DynamicQuantizeLinear", "", |n| Ok(quantize_dynamically(n.input(0)).to_vec())),
    one("MatMulInteger", "", |n| integer_matmul(n.input(0), n.optional(2), n.input(1), n.optional(3))),
    one("ConvInteger", conv::ATTRIBUTES, |n| integer_conv(n, [0, 2, 1, 3], None)),
    one("QLinearMatMul", "", quantized_matmul),
    one("QLinearConv", conv::ATTRIBUTES, quantized_conv),
];

/// A scale or a zero point for the whole of `x`, for each index of an axis, or for each block of an axis.
fn spread<'g>(n: &Node<'g>, index: usize, x: Expr<'g>) -> Result<Expr<'g>> {
    let values = decode(&n.item(index))?;
    if values.elements() == 1.into() {
        return Ok(values.scalar());
    }
    let axis = n.axis(1, x.rank())?;
    if n.int("block_size", 0) == 0 {
        return Ok(values.fit(&[x.dim(axis)]).along(axis, x.rank()));
    }
    let (size, mut blocks) = (n.positive("block_size", None)?, x.shape());
    blocks[axis] = blocks[axis].ceil_div(&size.into());
    Ok(values.fit(&blocks).repeat(axis, size).slice(axis, 0, x.dim(axis)))
}

fn quantize<'g>(n: &Node<'g>) -> Result<Vec<Item<'g>>> {
    let (x, scale) = (n.input(0), spread(n, 1, n.input(0))?);
    let to = match n.int("output_dtype", 0) {
        _ if n.has(2) => n.item(2).stored()?.0,
        0 => Element::Plain(DType::U8),
        code => Element::from_code(code)?,
    };
    let precision = n.dtype("precision", if scale.dtype().is_float() { scale.dtype() } else { DType::F32 })?;
    let steps = (x.cast(precision) / scale.cast(precision)).wide();
    let zero = n.has(2).then(|| spread(n, 2, x)).transpose()?.map(|zero| zero.cast(steps.dtype()));
    let codes = match integer_range(to) {
        Some((low, high)) => super::plus(steps.round(), zero).clamp(low, high),
        None if to == Element::Narrow(Narrow::F4E2M1) => super::plus(steps, zero),
        None => steps,
    };
    Ok(vec![encode(n, codes, to)?])
}

fn dequantize<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let dtype = n.dtype("output_dtype", decode(&n.item(1))?.dtype())?;
    if let Some(matrix) = dequantized_matrix(n)? {
        return Ok(n.rounded(matrix, dtype));
    }
    let (x, element) = (decode(&n.item(0))?, n.item(0).stored()?.0);
    // As bytes, narrow integers go the way of 8-bit weights.
    let is_narrow_integer = matches!(element, Element::Narrow(_)) && integer_range(element).is_some();
    let codes = if is_narrow_integer && x.is_constant() { x.cast(DType::I8) } else { x };
    let y = dequantized(codes, spread(n, 1, x)?, n.has(2).then(|| spread(n, 2, x)).transpose()?);
    Ok(if y.is_dequantized() { n.rounded(y, dtype) } else { y.cast(dtype) })
}

/// A zero point as one number if it is the same throughout, and none if that is 0.
fn simplified(zero: Option<Expr<'_>>) -> Option<Expr<'_>> {
    let zero = zero?;
    match zero.is_constant().then(|| zero.tensor().map_err(|fault| zero.tracer.fail(fault))) {
        Some(Ok(values)) => match values.to_f64()[..] {
            [first, ref rest @ ..] if rest.iter().all(|&other| other == first) => {
                (first != 0.0).then(|| zero.like(first))
            }
            _ => Some(zero),
        },
        _ => Some(zero),
    }
}

/// The floats that codes stand for.
pub(super) fn dequantized<'g>(codes: Expr<'g>, scale: Expr<'g>, zero: Option<Expr<'g>>) -> Expr<'g> {
    simplified(zero).map_or(codes.wide(), |zero| codes.wide() - zero.wide()) * scale.wide()
}

/// The u8 codes, the scale and the zero point.
pub(super) fn quantize_dynamically(x: Expr<'_>) -> [Expr<'_>; 3] {
    let (low, high) = (x.flatten().reduce(Min, 0).min(0), x.flatten().reduce(Max, 0).max(0));
    let scale = high.eq(low).select(x.like(1), (high - low) / 255);
    let zero = (-low / scale).clamp(0, 255).round();
    [((x / scale).round() + zero).clamp(0, 255).cast(DType::U8), scale, zero.cast(DType::U8)]
}

/// Quantized values less their zero point: floats for the 8-bit float types, and otherwise i32.
fn centered<'g>(x: Expr<'g>, zero: Option<Expr<'g>>) -> Expr<'g> {
    let dtype = if x.dtype().is_float() { x.dtype() } else { DType::I32 };
    simplified(zero).map_or(x.cast(dtype), |zero| x.cast(dtype) - zero.cast(dtype))
}

/// One number for all, or one for each row.
fn per_row(values: Expr<'_>) -> Expr<'_> {
    if values.elements() == 1.into() { values.scalar() } else { values.along(0, 2) }
}

fn per_column(values: Expr<'_>) -> Expr<'_> {
    if values.elements() == 1.into() { values.scalar() } else { values }
}

pub(super) fn integer_matmul<'g>(
    a: Expr<'g>,
    a_zero: Option<Expr<'g>>,
    b: Expr<'g>,
    b_zero: Option<Expr<'g>>,
) -> Result<Expr<'g>> {
    matmul(centered(a, a_zero.map(per_row)), centered(b, b_zero.map(per_column)))
}

/// `inputs` numbers the image, its zero point, the weights and theirs.
fn integer_conv<'g>(n: &Node<'g>, inputs: [usize; 4], bias: Option<Expr<'g>>) -> Result<Expr<'g>> {
    let (x, weights) = (centered(n.input(inputs[0]), n.optional(inputs[1]).map(Expr::scalar)), n.input(inputs[2]));
    let weights = centered(weights, n.optional(inputs[3]).map(|zero| zero.along(0, weights.rank())));
    convolution(n, x, weights, bias)?.lower()
}

/// Brings sums to the scale and the zero point of inputs 6 and 7.
fn requantize<'g>(n: &Node<'g>, sums: Expr<'g>, scale: Expr<'g>) -> Result<Expr<'g>> {
    let (steps, zero) = (sums.wide() * (scale / per_row(n.input(6).wide())), per_row(n.input(7)));
    require!(zero.dtype().is_integer(), "the zero point must be an integer, not {}", zero.ty());
    Ok((steps.round() + zero.wide()).cast(zero.dtype()))
}

fn quantized_matmul<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let sums = integer_matmul(n.input(0), n.optional(2), n.input(3), n.optional(5))?;
    requantize(n, sums, per_row(n.input(1).wide()) * per_column(n.input(4).wide()))
}

pub(super) fn quantized_conv<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let sums = integer_conv(n, [0, 2, 3, 5], n.optional(8))?;
    requantize(n, sums, n.input(1).scalar() * n.input(4).along(1, sums.rank()))
}
