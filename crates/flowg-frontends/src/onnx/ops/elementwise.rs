//! Arithmetic, logic, comparisons and activations.

use flowg_ir::DType;

use super::{Expr, Node, Operator, Result, one};
use crate::formula::activation::{
    below_zero, celu, elu, gelu, hard_sigmoid, sign, small_power, softplus, swish, tanh_gelu,
};
use crate::formula::index::divisor;

pub(super) const OPERATORS: &[Operator] = &[
    one("Add", "", |n| Ok(n.input(0) + n.input(1))).wide(),
    one("Sub", "", |n| Ok(n.input(0) - n.input(1))).wide(),
    one("Mul", "", |n| Ok(n.input(0) * n.input(1))).wide(),
    one("Div", "", |n| Ok(n.input(0) / divisor(n.input(1)))).wide(),
    one("Mod", "fmod", |n| {
        Ok(if n.flag("fmod") { n.input(0) % divisor(n.input(1)) } else { n.input(0).modulo(divisor(n.input(1))) })
    }),
    one("Pow", "", pow).wide(),
    one("Neg", "", |n| Ok(-n.input(0))),
    one("Abs", "", |n| Ok(n.input(0).abs())),
    one("Sign", "", |n| Ok(sign(n.input(0)))),
    one("Reciprocal", "", |n| Ok(1.0 / n.input(0))).wide(),
    one("Sqrt", "", |n| Ok(n.input(0).sqrt())).wide(),
    one("Floor", "", |n| Ok(n.input(0).floor())),
    one("Ceil", "", |n| Ok(n.input(0).ceil())),
    one("Round", "", |n| Ok(n.input(0).round())),
    one("Min", "", |n| Ok(fold(n, |a, b| a.min(b)))),
    one("Max", "", |n| Ok(fold(n, |a, b| a.max(b)))),
    one("Sum", "", |n| Ok(fold(n, |a, b| a + b))).wide(),
    one("Mean", "", |n| Ok(fold(n, |a, b| a + b) / n.items.len() as f64)).wide(),
    one("Clip", "min max", clip),
    one("Not", "", |n| Ok(!n.input(0))),
    one("And", "", |n| Ok(n.input(0) & n.input(1))),
    one("Or", "", |n| Ok(n.input(0) | n.input(1))),
    one("Xor", "", |n| Ok(n.input(0) ^ n.input(1))),
    one("BitwiseNot", "", |n| Ok(!n.input(0))),
    one("BitwiseAnd", "", |n| Ok(n.input(0) & n.input(1))),
    one("BitwiseOr", "", |n| Ok(n.input(0) | n.input(1))),
    one("BitwiseXor", "", |n| Ok(n.input(0) ^ n.input(1))),
    one("BitShift", "direction", bit_shift),
    one("Equal", "", |n| Ok(n.input(0).eq(n.input(1)))),
    one("Less", "", |n| Ok(n.input(0).lt(n.input(1)))),
    one("LessOrEqual", "", |n| Ok(n.input(0).le(n.input(1)))),
    one("Greater", "", |n| Ok(n.input(0).gt(n.input(1)))),
    one("GreaterOrEqual", "", |n| Ok(n.input(0).ge(n.input(1)))),
    one("Where", "", |n| Ok(n.input(0).select(n.input(1), n.input(2)))),
    one("IsNaN", "", |n| Ok(n.input(0).ne(n.input(0)))),
    one("IsInf", "detect_negative detect_positive", is_inf),
    one("Relu", "", |n| Ok(n.input(0).max(0))),
    one("LeakyRelu", "alpha", |n| Ok(below_zero(n.input(0), n.input(0) * n.float("alpha", 0.01)))).wide(),
    one("PRelu", "", |n| Ok(below_zero(n.input(0), n.input(0) * n.input(1)))).wide(),
    one("ThresholdedRelu", "alpha", |n| Ok(n.input(0).gt(n.float("alpha", 1.0)).select(n.input(0), 0))).wide(),
    one("Elu", "alpha", |n| Ok(elu(n.input(0), n.float("alpha", 1.0)))).wide(),
    one("Selu", "alpha gamma", |n| Ok(elu(n.input(0), n.float("alpha", 1.673_263_2)) * n.float("gamma", 1.050_701)))
        .wide(),
    one("Celu", "alpha", |n| Ok(celu(n.input(0), n.float("alpha", 1.0)))).wide(),
    one("Sigmoid", "", |n| Ok(n.input(0).sigmoid())).wide(),
    one("HardSigmoid", "alpha beta", |n| Ok(hard_sigmoid(n.input(0), n.float("alpha", 0.2), n.float("beta", 0.5))))
        .wide(),
    one("HardSwish", "", |n| Ok(n.input(0) * hard_sigmoid(n.input(0), 1.0 / 6.0, 0.5))).wide(),
    one("Swish", "alpha", |n| Ok(swish(n.input(0), n.float("alpha", 1.0)))).wide(),
    one("SwiGLU", "alpha", |n| Ok(swish(n.input(0), n.float("alpha", 1.0)) * n.input(1))).wide(),
    one("Softplus", "", |n| Ok(softplus(n.input(0)))).wide(),
    one("Softsign", "", |n| Ok(n.input(0) / (n.input(0).abs() + 1))).wide(),
    one("Mish", "", |n| Ok(n.input(0) * softplus(n.input(0)).tanh())).wide(),
    one("Gelu", "approximate", chosen_gelu).wide(),
    one("GeGLU", "approximate", |n| Ok(chosen_gelu(n)? * n.input(1))).wide(),
    one("Shrink", "bias lambd", shrink),
];

fn fold<'g>(n: &Node<'g>, combine: fn(Expr<'g>, Expr<'g>) -> Expr<'g>) -> Expr<'g> {
    n.inputs().into_iter().skip(1).fold(n.input(0), combine)
}

fn pow<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (base, exponent) = (n.input(0), n.input(1));
    if exponent.is_constant()
        && exponent.rank() <= base.rank()
        && exponent.elements() == 1.into()
        && let Some(power) = small_power(base, exponent.float()?)
    {
        return Ok(power);
    }
    let common = if base.dtype().is_integer() && exponent.dtype().is_float() { DType::F64 } else { base.dtype() };
    Ok(base.cast(common).pow(exponent.cast(common)).cast(base.dtype()))
}

fn clip<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    let bound = |name, index| n.optional(index).map(Expr::scalar).or_else(|| n.maybe_float(name).map(|v| x.like(v)));
    let raised = bound("min", 1).map_or(x, |low| x.max(low));
    Ok(bound("max", 2).map_or(raised, |high| raised.min(high)))
}

fn bit_shift<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, count) = (n.input(0), n.input(1));
    let top = 8 * x.dtype().bytes() as i64 - 1;
    let inside = count.ge(0) & count.le(top);
    Ok(match n.choice("direction", &["LEFT", "RIGHT"])? {
        "LEFT" => inside.select(x << count, 0),
        _ if x.dtype().is_signed() => x >> inside.select(count, top),
        _ => inside.select(x >> count, 0),
    })
}

fn is_inf<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let detect = |name, end| n.input(0).eq(end) & i32::from(n.int(name, 1) != 0);
    Ok(detect("detect_positive", f64::INFINITY) | detect("detect_negative", f64::NEG_INFINITY))
}

fn chosen_gelu<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    Ok(if n.choice("approximate", &["none", "tanh"])? == "tanh" { tanh_gelu(n.input(0)) } else { gelu(n.input(0)) })
}

fn shrink<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, bias, limit) = (n.input(0).wide(), n.float("bias", 0.0), n.float("lambd", 0.5));
    Ok(x.lt(-limit).select(x + bias, x.gt(limit).select(x - bias, 0)).cast(n.input(0).dtype()))
}
