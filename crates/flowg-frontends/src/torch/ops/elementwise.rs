//! Arithmetic, logic, comparisons and activations.

use std::f64::consts::{LN_2, LOG2_E, LOG10_E, PI};

use flowg_ir::DType;

use super::{Call, Expr, Item, Operator, Result, many, one};
use crate::error::refuse;
use crate::formula::activation::{below_zero, celu, gelu, hard_sigmoid, sign, small_power, softplus, swish, tanh_gelu};
use crate::formula::index::divisor;
use crate::formula::linear::scaled;
use crate::formula::transcendental::{acos, acosh, asin, asinh, atan, atanh, cosh, expm1, log1p, sinh};
use crate::torch::call::wide;

pub(super) const OPERATORS: &[Operator] = &[
    one("add", |c| Ok(number(c, 0) + times_alpha(c, 1))),
    one("sub subtract", |c| Ok(number(c, 0) - times_alpha(c, 1))),
    one("rsub", |c| Ok(number(c, 1) - times_alpha(c, 0))),
    one("mul multiply", |c| Ok(number(c, 0) * number(c, 1))),
    one("div divide true_divide", divide),
    one("floor_divide", |c| Ok(floor_divided(number(c, 0), divisor(number(c, 1))))),
    one("remainder", |c| Ok(number(c, 0).modulo(divisor(number(c, 1))))),
    one("fmod", |c| Ok(number(c, 0) % divisor(number(c, 1)))),
    one("pow", power),
    one("square", |c| Ok(c.input() * c.input())),
    one("addcmul", |c| Ok(c.input() + scaled(number(c, 1) * number(c, 2), c.float("value", 1.0)))),
    one("addcdiv", |c| Ok(c.input() + scaled(number(c, 1) / number(c, 2), c.float("value", 1.0)))),
    one("lerp", |c| Ok(c.input() + number(c, 2) * (number(c, 1) - c.input()))),
    one("neg negative", |c| Ok(-c.input())),
    one("abs absolute", |c| Ok(c.input().abs())),
    one("sign sgn", |c| Ok(c.input().ne(c.input()).select(number(c, 0).like(0), sign(number(c, 0))))),
    one("reciprocal", |c| Ok(1.0 / c.input())),
    one("sqrt", |c| Ok(c.input().sqrt())),
    one("rsqrt", |c| Ok(c.input().rsqrt())),
    one("floor", |c| Ok(of_floats(c.input(), Expr::floor))),
    one("ceil", |c| Ok(of_floats(c.input(), Expr::ceil))),
    one("round", |c| Ok(of_floats(c.input(), Expr::round))),
    one("trunc fix", |c| Ok(truncated(c.input()))),
    one("frac", |c| Ok(c.input() - truncated(c.input()))),
    one("maximum", |c| Ok(number(c, 0).max(number(c, 1)))),
    one("minimum", |c| Ok(number(c, 0).min(number(c, 1)))),
    one("clamp clip clamp_min clamp_max", clamp),
    one("exp", |c| Ok(c.input().exp())),
    one("exp2", |c| Ok((c.input() * LN_2).exp())),
    one("expm1", |c| Ok(expm1(c.input()))),
    one("log", |c| Ok(c.input().log())),
    one("log2", |c| Ok(c.input().log() * LOG2_E)),
    one("log10", |c| Ok(c.input().log() * LOG10_E)),
    one("log1p", |c| Ok(log1p(c.input()))),
    one("erf", |c| Ok(c.input().erf())),
    one("sin", |c| Ok(c.input().sin())),
    one("cos", |c| Ok(c.input().cos())),
    one("tan", |c| Ok(c.input().sin() / c.input().cos())),
    one("asin", |c| Ok(asin(c.input()))),
    one("acos", |c| Ok(acos(c.input()))),
    one("atan", |c| Ok(atan(c.input()))),
    one("atan2", |c| Ok(angle(number(c, 0), number(c, 1)))),
    one("sinh", |c| Ok(sinh(c.input()))),
    one("cosh", |c| Ok(cosh(c.input()))),
    one("tanh", |c| Ok(c.input().tanh())),
    one("asinh", |c| Ok(asinh(c.input()))),
    one("acosh", |c| Ok(acosh(c.input()))),
    one("atanh", |c| Ok(atanh(c.input()))),
    one("eq ne lt le gt ge", compared),
    one("isnan", |c| Ok(c.x().ne(c.x()))),
    one("isinf", |c| Ok(c.x().wide().abs().eq(f64::INFINITY))),
    one("isfinite", |c| Ok(c.x().wide().abs().lt(f64::INFINITY))),
    one("nan_to_num", nan_to_num),
    one("logical_not", |c| Ok(!truth(c, 0))),
    one("logical_and", |c| Ok(truth(c, 0) & truth(c, 1))),
    one("logical_or", |c| Ok(truth(c, 0) | truth(c, 1))),
    one("logical_xor", |c| Ok(truth(c, 0) ^ truth(c, 1))),
    one("bitwise_not", |c| Ok(!c.x())),
    one("bitwise_and __and__ __iand__", |c| Ok(c.input() & c.promote(c.nth(1)))),
    one("bitwise_or __or__ __ior__", |c| Ok(c.input() | c.promote(c.nth(1)))),
    one("bitwise_xor __xor__ __ixor__", |c| Ok(c.input() ^ c.promote(c.nth(1)))),
    one("bitwise_left_shift __lshift__", |c| Ok(c.input() << number(c, 1))),
    one("bitwise_right_shift __rshift__", |c| Ok(c.input() >> number(c, 1))),
    one("where", |c| Ok(truth(c, 0).select(c.nth(1).cast(c.dtype()), c.nth(2).cast(c.dtype())))),
    one("masked_fill", |c| Ok(truth(c, 1).select(c.tensor("value").cast(c.dtype()), c.x()))),
    one("relu", |c| Ok(c.x().max(0))),
    one("relu6", |c| Ok(c.x().clamp(0, 6))),
    one("hardtanh", |c| Ok(c.input().clamp(c.float("min_val", -1.0), c.float("max_val", 1.0)))),
    one("threshold", |c| Ok(c.input().le(c.operand("threshold")).select(c.operand("value"), c.input()))),
    one("leaky_relu", |c| Ok(below_zero(c.input(), c.input() * c.float("negative_slope", 0.01)))),
    one("prelu", |c| {
        Ok(below_zero(c.input(), c.input() * c.operand("weight").along(c.x().last().min(1), c.x().rank())))
    }),
    one("elu", |c| Ok(elu(c.input(), c.float("alpha", 1.0), c.float("scale", 1.0), c.float("input_scale", 1.0)))),
    one("selu", |c| Ok(elu(c.input(), 1.673_263_242_354_377, 1.050_700_987_355_480_5, 1.0))),
    one("celu", |c| Ok(celu(c.input(), c.float("alpha", 1.0)))),
    one("sigmoid", |c| Ok(c.input().sigmoid())),
    one("log_sigmoid", |c| Ok(-softplus(-c.input()))),
    one("hardsigmoid", |c| Ok(hard_sigmoid(c.input(), 1.0 / 6.0, 0.5))),
    one("hardswish", |c| Ok(c.input() * hard_sigmoid(c.input(), 1.0 / 6.0, 0.5))),
    one("silu", |c| Ok(swish(c.input(), 1.0))),
    one("mish", |c| Ok(c.input() * softplus(c.input()).tanh())),
    one("softplus", bounded_softplus),
    one("gelu", |c| Ok(if c.text("approximate", "none") == "tanh" { tanh_gelu(c.input()) } else { gelu(c.input()) })),
    one("glu", glu),
    one("dropout feature_dropout alpha_dropout feature_alpha_dropout", dropout).views(),
    many("native_dropout", |c| Ok(vec![dropout(c)?, c.tracer.literal(1, DType::Bool).broadcast(c.x().shape())])),
];

/// An argument in the type that the result is computed in. Booleans count as 0 and 1.
fn number<'g>(c: &Call<'_, 'g>, index: usize) -> Expr<'g> {
    if c.dtype() == DType::Bool { c.nth(index).cast(DType::I32) } else { c.promote(c.nth(index)) }
}

fn truth<'g>(c: &Call<'_, 'g>, index: usize) -> Expr<'g> {
    c.nth(index).cast(DType::Bool)
}

fn times_alpha<'g>(c: &Call<'_, 'g>, index: usize) -> Expr<'g> {
    c.optional("alpha").map_or(number(c, index), |alpha| number(c, index) * alpha.cast(number(c, index).dtype()))
}

fn of_floats<'g>(x: Expr<'g>, function: fn(Expr<'g>) -> Expr<'g>) -> Expr<'g> {
    if x.dtype().is_float() { function(x) } else { x }
}

pub(super) fn truncated(x: Expr<'_>) -> Expr<'_> {
    of_floats(x, |x| below_zero(x.floor(), x.ceil()))
}

/// As in Python, the quotient that leaves the remainder: `1 // 0.1` is 9.
pub(super) fn floor_divided<'g>(a: Expr<'g>, b: Expr<'g>) -> Expr<'g> {
    let rest = a % b;
    let quotient = of_floats((a - rest) / b, Expr::round) - (rest.ne(0) & (rest.lt(0) ^ b.lt(0))).cast(a.dtype());
    if a.dtype().is_float() { b.eq(0).select(a / b, quotient) } else { quotient }
}

fn divide<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (a, b) = (number(c, 0), divisor(number(c, 1)));
    match c.text("rounding_mode", "") {
        "" => Ok(a / b),
        "trunc" => Ok(truncated(a / b)),
        "floor" => Ok(floor_divided(a, b)),
        other => refuse!(Malformed, "{other:?} is no rounding mode"),
    }
}

fn power<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let base = number(c, 0);
    Ok(match c.at(1) {
        Item::Number(exponent) if exponent.is_constant() => match exponent.float()? {
            0.5 => base.sqrt(),
            -0.5 => base.rsqrt(),
            exponent => small_power(base, exponent).unwrap_or_else(|| base.pow(number(c, 1))),
        },
        _ => base.pow(number(c, 1)),
    })
}

fn clamp<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let raised = c.maybe_operand("min").map_or(c.input(), |low| c.input().max(low));
    Ok(c.maybe_operand("max").map_or(raised, |high| raised.min(high)))
}

/// Compares in the type that PyTorch promotes to. Floats outrank integers; within a kind, tensors with axes outrank
/// those without, and those outrank numbers.
pub(super) fn compared<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let standing = |index: usize| {
        let (x, is_tensor) = (c.nth(index), matches!(c.at(index), Item::Tensor(_)));
        (x.dtype().is_float(), x.dtype() != DType::Bool, is_tensor, x.rank() > 0)
    };
    let (a, b) = (c.nth(0).dtype(), c.nth(1).dtype());
    let dtype = match standing(0).cmp(&standing(1)) {
        std::cmp::Ordering::Equal if a != b && a.bytes() == b.bytes() && a.is_float() => DType::F32,
        std::cmp::Ordering::Equal if a != b && a.bytes() == b.bytes() => DType::I64,
        std::cmp::Ordering::Equal => std::cmp::max_by_key(a, b, |dtype| dtype.bytes()),
        std::cmp::Ordering::Greater => a,
        std::cmp::Ordering::Less => b,
    };
    let has_f64 = (0..2).any(|index| standing(index).2 && c.nth(index).dtype() == DType::F64);
    let is_exact = |index| c.scope.import.has_f64 || c.nth(index).is_constant();
    let are_exact_numbers = (0..2).all(|index| !standing(index).2 && is_exact(index));
    let dtype = match dtype {
        DType::F64 if !(has_f64 || are_exact_numbers) => DType::F32,
        DType::Bool => DType::I32,
        dtype => dtype,
    };
    let [a, b] = [0, 1].map(|index| c.nth(index).cast(dtype).cast(wide(dtype)));
    Ok(match c.name.trim_start_matches("_operator.") {
        "eq" => a.eq(b),
        "ne" => a.ne(b),
        "lt" => a.lt(b),
        "le" => a.le(b),
        "gt" => a.gt(b),
        _ => a.ge(b),
    })
}

pub(super) fn angle<'g>(y: Expr<'g>, x: Expr<'g>) -> Expr<'g> {
    // The inverse tells the sign of a zero.
    let is_negative = |x: Expr<'g>| x.lt(0) | (1.0 / x).lt(0);
    let slope = y.abs().eq(x.abs()).select(y.ne(0).cast(y.dtype()), (y / x).abs());
    let size = is_negative(x).select(PI - atan(slope), atan(slope));
    is_negative(y).select(-size, size)
}

fn nan_to_num<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let greatest = match c.dtype() {
        DType::F16 => half::f16::MAX.to_f64(),
        DType::BF16 => half::bf16::MAX.to_f64(),
        DType::F32 => f32::MAX.into(),
        _ => f64::MAX,
    };
    let (x, high, low) = (c.x(), c.float("posinf", greatest), c.float("neginf", -greatest));
    let finite = x.eq(f64::INFINITY).select(x.like(high), x.eq(f64::NEG_INFINITY).select(x.like(low), x));
    let number = x.ne(x).select(x.like(c.float("nan", 0.0)), finite);
    Ok(if x.dtype().is_float() { number } else { x })
}

fn elu(x: Expr<'_>, alpha: f64, scale: f64, input_scale: f64) -> Expr<'_> {
    scaled(below_zero(x, alpha * expm1(scaled(x, input_scale))), scale)
}

fn bounded_softplus<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (x, beta) = (c.input(), c.float("beta", 1.0));
    Ok(scaled(x, beta).gt(c.float("threshold", 20.0)).select(x, scaled(softplus(scaled(x, beta)), beta.recip())))
}

fn glu<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let axis = c.axis("dim", -1, c.x())?;
    let halves = c.input().unmerge(axis, 2);
    Ok(halves.at(axis, 0) * halves.at(axis, 1).sigmoid())
}

fn dropout<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    c.inference(c.flag("train", true) & (c.float("p", 0.0) > 0.0)).map(|()| c.x())
}
