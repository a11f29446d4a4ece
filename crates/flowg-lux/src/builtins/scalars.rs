//! What the preludes of JMax and Joule are built on: typed numbers that the compiler knows, and checks.

use flowg_ir::{BinaryOp, DType, Op};

use super::{Builtin, builtin};
use crate::array_ops::ArrayOps;
use crate::eval::{Evaluator, Interval};
use crate::fault::{Result, fail};
use crate::labels::Labels;
use crate::value::Val;

pub(super) const ALL: &[Builtin] = &[
    builtin("_known(x)", |e, x| Ok(known(e, &x[0]).unwrap_or_else(|| x[0].clone()))),
    builtin("_folded(sign, a, b)", |e, x| Ok(folded(e, x)?.inspect(|_| e.folded += 1).unwrap_or(Val::None))),
    builtin("_truncated(sign, a, b)", |e, x| {
        let op = if &*e.string(&x[0])? == "%" { BinaryOp::Rem } else { BinaryOp::Div };
        let (a, b) = (e.array(&x[1])?, e.array(&x[2])?);
        Ok(e.trace.binary(op, a, b)?.into())
    }),
    // Unlike `assert`, it leaves even a certain failure to the run, which may never get there.
    builtin("_require(condition, message)", |e, x| match x[0] {
        Val::Bool(true) => Ok(Val::None),
        _ => e.array_of(&x[0], DType::Bool).and_then(|holds| e.require(holds, &x[1])).map(|()| Val::None),
    }),
    builtin("_unset()", |_, _| Ok(Val::Unset)),
    builtin("_is_unset(x)", |_, x| Ok(Val::Bool(matches!(x[0], Val::Unset)))),
    builtin("_in_map()", |e, _| Ok(Val::Bool(e.maps > 0))),
    builtin("_arity(function)", |e, x| match &x[0] {
        Val::Function(closure) => Ok(Val::int(closure.function.parameters.len())),
        other => Err(e.expected("a function", other)),
    }),
    builtin("_apply(function, arguments)", |e, x| e.members(&x[1]).and_then(|arguments| e.apply(&x[0], arguments))),
];

/// A single number as a plain one, if the compiler knows it.
fn known(e: &Evaluator, value: &Val) -> Option<Val> {
    let &Val::Array(id, Labels::None) = value else { return None };
    match e.trace.node(id)?.op {
        Op::Literal(number, DType::Bool) => Some(Val::Bool(number.as_i64() != 0)),
        Op::Literal(number, DType::F32) => Some(Val::Float((number.as_f64() as f32).into())),
        Op::Literal(number, DType::F64) => Some(Val::Float(number.as_f64())),
        Op::Literal(number, dtype) if dtype.is_integer() && (dtype.is_signed() || number.as_i64() >= 0) => {
            Some(Val::int(number.as_i64()))
        }
        Op::DimValue(ref size, _) => Some(Val::int(size)),
        _ => None,
    }
}

/// An operator of Joule on two numbers that the compiler knows, unless the run has to fail.
fn folded(e: &mut Evaluator, x: &[Val]) -> Result<Option<Val>> {
    let (sign, (Val::Array(a, Labels::None), Val::Array(b, Labels::None))) = (e.string(&x[0])?, (&x[1], &x[2])) else {
        return Ok(None);
    };
    let dtype = e.trace.dtype(*a);
    if dtype != e.trace.dtype(*b) && !["<<", ">>"].contains(&&*sign) {
        fail!("`{sign}` takes numbers of one type, not {dtype} and {}; `as` converts", e.trace.dtype(*b));
    }
    let Some((a, b)) = known(e, &x[1]).zip(known(e, &x[2])) else { return Ok(None) };
    let value = match (&*sign, &a, &b) {
        ("==" | "!=" | "<" | "<=" | ">" | ">=", ..) => return Ok(Some(e.binary(&sign, &a, &b)?).filter(Val::is_weak)),
        ("%", Val::Float(a), Val::Float(b)) => Some(Val::Float(a % b)),
        (_, Val::Float(_), Val::Float(_)) => Some(e.binary(&sign, &a, &b)?),
        (_, Val::Int(a), Val::Int(b)) if let Some((a, b)) = a.as_const().zip(b.as_const()) => {
            let range = Interval::of_type(dtype);
            let whole = on_integers(&sign, a.into(), b.into(), 8 * dtype.bytes() as i128);
            whole.filter(|x| (range.low..=range.high).contains(x)).and_then(|x| i64::try_from(x).ok()).map(Val::int)
        }
        _ => None,
    };
    value.map(|value| e.array_of(&value, dtype).map(Val::from)).transpose()
}

fn on_integers(sign: &str, a: i128, b: i128, bits: i128) -> Option<i128> {
    match sign {
        "+" => Some(a + b),
        "-" => Some(a - b),
        "*" => Some(a * b),
        "/" => a.checked_div(b),
        "%" => a.checked_rem(b),
        "&" => Some(a & b),
        "|" => Some(a | b),
        "^" => Some(a ^ b),
        "<<" if (0..bits).contains(&b) => Some(a << b),
        ">>" if (0..bits).contains(&b) => Some(a >> b),
        _ => None,
    }
}
