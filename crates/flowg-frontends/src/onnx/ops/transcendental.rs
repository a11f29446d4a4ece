//! Exponential and trigonometric functions.

use super::{Operator, one};
use crate::formula::transcendental::{acos, acosh, asin, asinh, atan, atanh, cosh, expm1, log1p, sinh};

pub(super) const OPERATORS: &[Operator] = &[
    one("Exp", "", |n| Ok(n.input(0).exp())),
    one("Log", "", |n| Ok(n.input(0).log())),
    one("Expm1", "", |n| Ok(expm1(n.input(0)))).wide(),
    one("Log1p", "", |n| Ok(log1p(n.input(0)))).wide(),
    one("Erf", "", |n| Ok(n.input(0).wide().erf().cast(n.input(0).dtype()))),
    one("Sin", "", |n| Ok(n.input(0).sin())),
    one("Cos", "", |n| Ok(n.input(0).cos())),
    one("Tan", "", |n| Ok(n.input(0).sin() / n.input(0).cos())).wide(),
    one("Atan", "", |n| Ok(atan(n.input(0)))).wide(),
    one("Asin", "", |n| Ok(asin(n.input(0)))).wide(),
    one("Acos", "", |n| Ok(acos(n.input(0)))).wide(),
    one("Tanh", "", |n| Ok(n.input(0).tanh())),
    one("Sinh", "", |n| Ok(sinh(n.input(0)))).wide(),
    one("Cosh", "", |n| Ok(cosh(n.input(0)))).wide(),
    one("Asinh", "", |n| Ok(asinh(n.input(0)))).wide(),
    one("Acosh", "", |n| Ok(acosh(n.input(0)))).wide(),
    one("Atanh", "", |n| Ok(atanh(n.input(0)))).wide(),
];
