//! Operators: on numbers at compile time, and else on arrays, with NumPy's rules.

use flowg_ir::trace::Id;
use flowg_ir::{BinaryOp, CompareOp, DType, Dim, Op, UnaryOp};

use super::Evaluator;
use crate::array_ops::ArrayOps;
use crate::fault::{Fault, Result, fail};
use crate::labels::Labels;
use crate::value::Val;

pub(super) fn comparison(sign: &str) -> Option<CompareOp> {
    use CompareOp::*;
    [("==", Eq), ("!=", Ne), ("<", Lt), ("<=", Le), (">", Gt), (">=", Ge)]
        .into_iter()
        .find(|x| x.0 == sign)
        .map(|x| x.1)
}

fn holds<T: PartialOrd>(op: CompareOp, a: T, b: T) -> bool {
    match op {
        CompareOp::Eq => a == b,
        CompareOp::Ne => a != b,
        CompareOp::Lt => a < b,
        CompareOp::Le => a <= b,
        CompareOp::Gt => a > b,
        _ => a >= b,
    }
}

/// Whether two values are equal, if that is known at compile time.
pub(crate) fn same(a: &Val, b: &Val) -> Option<bool> {
    match (a, b) {
        (Val::None, _) | (_, Val::None) => Some(a.is_none() && b.is_none()),
        (Val::Bool(a), Val::Bool(b)) => Some(a == b),
        (Val::Text(a), Val::Text(b)) => Some(a == b),
        (Val::DType(a), Val::DType(b)) | (Val::ComplexType(a), Val::ComplexType(b)) => Some(a == b),
        (Val::DType(_), Val::ComplexType(_)) | (Val::ComplexType(_), Val::DType(_)) => Some(false),
        (Val::Int(a), Val::Int(b)) => (a - b).as_const().map(|difference| difference == 0),
        (Val::Float(a), Val::Float(b)) => Some(a == b),
        (Val::Group(a), Val::Group(b)) if a.names != b.names || a.members.len() != b.members.len() => Some(false),
        (Val::Group(a), Val::Group(b)) => {
            // Shapes with different symbols differ.
            let pair =
                |(a, b): (&Val, &Val)| if let (Val::Int(a), Val::Int(b)) = (a, b) { Some(a == b) } else { same(a, b) };
            a.members.iter().zip(&b.members).try_fold(true, |all, members| Some(all && pair(members)?))
        }
        _ => None,
    }
}

fn on_sizes(sign: &str, a: &Dim, b: &Dim) -> Result<Option<Val>> {
    let result = match (sign, a.as_const(), b.as_const()) {
        ("+", ..) => a + b,
        ("-", ..) => a - b,
        ("*", ..) => a * b,
        ("//" | "%", _, Some(0)) => fail!("this divides by zero"),
        ("//", ..) => a.floor_div(b),
        ("%", ..) => a - a.floor_div(b) * b,
        ("min", ..) => a.minimum(b),
        ("max", ..) => a.maximum(b),
        ("**", _, Some(exponent @ 0..64)) => (0..exponent).map(|_| a).product(),
        ("<<", _, Some(count @ 0..63)) => a * (1 << count),
        (">>", Some(a), Some(count @ 0..64)) => (a >> count).into(),
        ("<<" | ">>", Some(_), Some(_)) => fail!("this shifts past the 64 bits of an integer"),
        ("&", Some(a), Some(b)) => (a & b).into(),
        ("|", Some(a), Some(b)) => (a | b).into(),
        ("^", Some(a), Some(b)) => (a ^ b).into(),
        _ => {
            // The difference, or a number that compares with 0 as it does.
            let (above, below) = ((a - b).lower_bound(), (b - a).lower_bound());
            let stand_in = match (comparison(sign), a.as_const().zip(b.as_const())) {
                (_, Some((a, b))) => Some(a.cmp(&b) as i64),
                _ if a == b => Some(0),
                (Some(CompareOp::Ge | CompareOp::Lt), _) if above == Some(0) => Some(0),
                (Some(CompareOp::Le | CompareOp::Gt), _) if below == Some(0) => Some(0),
                _ => (above > Some(0)).then_some(1).or((below > Some(0)).then_some(-1)),
            };
            return Ok(comparison(sign).zip(stand_in).map(|(op, difference)| Val::Bool(holds(op, difference, 0))));
        }
    };
    if result.lower_bound().is_none() && result.symbols().is_empty() {
        fail!("this passes the 64 bits of an integer");
    }
    Ok(Some(Val::Int(result)))
}

fn on_floats(sign: &str, a: f64, b: f64) -> Option<Val> {
    let rest = a % b;
    let overshoots = rest != 0.0 && (rest < 0.0) != (b < 0.0);
    Some(Val::Float(match sign {
        "+" => a + b,
        "-" => a - b,
        "*" => a * b,
        "/" => a / b,
        "//" if b == 0.0 => a / b,
        "//" => ((a - rest) / b).round() - f64::from(overshoots),
        "%" if overshoots => rest + b,
        "%" => rest,
        "min" | "max" if a.is_nan() || b.is_nan() => f64::NAN,
        "**" => a.powf(b),
        "min" => a.min(b),
        "max" => a.max(b),
        _ => return comparison(sign).map(|op| Val::Bool(holds(op, a, b))),
    }))
}

impl Evaluator {
    pub(crate) fn unary(&mut self, sign: &str, x: &Val) -> Result<Val> {
        match (sign, x) {
            ("-", Val::Int(dim)) => self.binary("-", &Val::int(0), &Val::int(dim)),
            ("-", Val::Float(value)) => Ok(Val::Float(-value)),
            ("~", Val::Int(dim)) => self.binary("-", &Val::int(-1), &Val::int(dim)),
            ("!" | "~", Val::Bool(value)) => Ok(Val::Bool(!value)),
            ("-", _) if x.is_complex() => {
                let [real, imaginary] = self.parts(x)?;
                Val::complex([self.unary(sign, &real)?, self.unary(sign, &imaginary)?])
            }
            _ => {
                let x = &self.numbers(x)?;
                match (sign, x.labels()) {
                    ("-", Labels::Integers(_)) => return self.binary("-", &Val::int(0), x),
                    (_, Labels::Integers(DType::Bool)) => return self.binary("^", x, &Val::Bool(true)),
                    _ => {}
                }
                let id = self.array(x)?;
                match (sign, self.trace.dtype(id)) {
                    ("-", DType::Bool) => Err(self.expected("numbers", x).help("`!` turns truth values round")),
                    ("-", _) => Ok(self.trace.one(Op::Unary(UnaryOp::Neg), &[id])?.into()),
                    (_, dtype) if dtype == DType::Bool || sign == "~" && dtype.is_integer() => {
                        Ok(self.trace.one(Op::Unary(UnaryOp::Not), &[id])?.into())
                    }
                    _ => Err(self.expected(if sign == "!" { "truth values" } else { "integers" }, x)),
                }
            }
        }
    }

    /// `sign` may also be `min` or `max`.
    pub(crate) fn binary(&mut self, sign: &str, a: &Val, b: &Val) -> Result<Val> {
        // Lists of numbers stand for arrays.
        let are_lists = [a, b].iter().all(|x| x.items().is_some() && x.is_numeric());
        match (sign, a, b) {
            ("..", ..) => return Ok(Val::Range([a.clone(), b.clone()].into())),
            _ if (a.is_complex() || b.is_complex()) && !a.is_none() && !b.is_none() => {
                return self.complex_operator(sign, [a.clone(), b.clone()]);
            }
            ("@", ..) => return self.matmul(a, b),
            ("+", Val::Text(a), Val::Text(b)) => return self.text(format!("{a}{b}")),
            ("==" | "!=", ..) if let Some(equal) = self.same_shapes(a, b)? => {
                return if sign == "==" { Ok(equal) } else { self.unary("!", &equal) };
            }
            ("==" | "!=", ..) if let Some(equal) = same(a, b).filter(|_| !are_lists) => {
                return Ok(Val::Bool(equal == (sign == "==")));
            }
            ("&", &Val::Bool(a), &Val::Bool(b)) => return Ok(Val::Bool(a & b)),
            ("|", &Val::Bool(a), &Val::Bool(b)) => return Ok(Val::Bool(a | b)),
            (_, Val::Int(a), Val::Int(b)) if let Some(value) = on_sizes(sign, a, b)? => return Ok(value),
            _ => {}
        }
        if let Some(value) = a.as_f64().zip(b.as_f64()).and_then(|(a, b)| on_floats(sign, a, b)) {
            return Ok(value);
        } else if a.labels() != Labels::None || b.labels() != Labels::None {
            return self.labelled(sign, a, b);
        }
        let operands = [a.clone(), b.clone()];
        let (mut dtype, _) = self.promote(&operands)?;
        if sign == "/" && !dtype.is_float() {
            dtype = self.float_for(&operands, self.float, false);
        } else if comparison(sign).is_some() && (self.compares_in_f32(a, b) || self.compares_in_f32(b, a)) {
            dtype = DType::F32;
        } else if dtype == DType::Bool && ["+", "-", "*", "//", "%", "**", "<<", ">>"].contains(&sign) {
            dtype = DType::I32;
        } else if dtype.is_float() && ["&", "|", "^", "<<", ">>"].contains(&sign) {
            return Err(Fault::new(format!("`{sign}` takes integers or truth values")).help("`**` raises to a power"));
        }
        let (x, y) = (self.array_of(a, dtype)?, self.array_of(b, dtype)?);
        Ok(match sign {
            _ if let Some(op) = comparison(sign) => self.trace.elementwise(Op::Compare(op), &[x, y])?,
            "//" | "%" => self.check_divisor(x, y).and_then(|()| self.floored(sign, x, y))?,
            "**" if b.as_f64() == Some(2.0) => self.trace.binary(BinaryOp::Mul, x, x)?,
            "**" => self.check_exponent(y).and_then(|()| self.trace.binary(BinaryOp::Pow, x, y))?,
            "<<" => self.shifted(BinaryOp::Shl, x, y)?,
            ">>" => self.shifted(BinaryOp::Shr, x, y)?,
            _ => {
                use BinaryOp::*;
                let signs = ["+", "-", "*", "/", "min", "max", "&", "|", "^"];
                let at = signs.iter().position(|known| *known == sign).expect("the parser has no other operator");
                self.trace.binary([Add, Sub, Mul, Div, Min, Max, And, Or, Xor][at], x, y)?
            }
        }
        .into())
    }

    /// Whether two shapes are equal, if only a run can tell. The library asks only whether they are written alike.
    fn same_shapes(&mut self, a: &Val, b: &Val) -> Result<Option<Val>> {
        let is_shape = |x: &&[Val]| x.iter().all(|length| matches!(length, Val::Int(_)));
        let shapes = a.items().filter(is_shape).zip(b.items().filter(is_shape));
        let shapes =
            shapes.filter(|(x, y)| x.len() == y.len() && !(a.is_numeric() && b.is_numeric()) && !self.is_trusted);
        let Some((a, b)) = shapes else { return Ok(None) };
        let mut equal = Val::Bool(true);
        for (x, y) in a.iter().zip(b) {
            match self.binary("==", x, y)? {
                Val::Bool(true) => {}
                Val::Bool(false) => return Ok(Some(Val::Bool(false))),
                own => equal = self.binary("&", &equal, &own)?,
            }
        }
        Ok(Some(equal))
    }

    /// Rounding keeps the order, so integers of any size compare rightly with a small plain number as f32.
    fn compares_in_f32(&self, integers: &Val, number: &Val) -> bool {
        let (Val::Array(id, _), &Val::Float(number)) = (integers, number) else { return false };
        let rounded = f64::from(number as f32);
        let keeps_place = rounded.floor() == number.floor() && rounded.ceil() == number.ceil();
        self.trace.dtype(*id).is_integer() && (!number.is_finite() || number.abs() < 8e6 && keeps_place)
    }

    fn check_divisor(&mut self, dividend: Id, divisor: Id) -> Result<()> {
        let is_positive_size = matches!(self.trace.node(divisor).map(|node| &node.op), Some(Op::DimValue(size, _)) if size.lower_bound() > Some(0));
        let known = self.interval(divisor);
        let is_sound = is_positive_size || known.is_within(1, i128::MAX) || known.is_within(i128::MIN, -1);
        if is_sound || self.is_trusted || self.trace.dtype(divisor).is_float() {
            return Ok(());
        }
        let (count, trace) = (self.trace.ty(dividend).elements(), &mut self.trace);
        let mut holds = trace.compare(CompareOp::Ne, divisor, 0)?;
        if count.lower_bound() <= Some(0) {
            let is_empty = trace.size(&count, DType::I64).and_then(|count| trace.compare(CompareOp::Eq, count, 0))?;
            holds = trace.binary(BinaryOp::Or, holds, is_empty)?;
        }
        self.require(holds, &Val::Text("an integer is divided by zero".into()))
    }

    fn check_exponent(&mut self, exponent: Id) -> Result<()> {
        if self.trace.dtype(exponent).is_float() || self.interval(exponent).is_within(0, i128::MAX) {
            return Ok(());
        }
        let holds = self.trace.compare(CompareOp::Ge, exponent, 0)?;
        self.require(holds, &Val::Text("an integer is raised to a negative power; make it a float first".into()))
    }

    /// A count that is negative, or the width or more, shifts all bits out.
    fn shifted(&mut self, op: BinaryOp, x: Id, count: Id) -> Result<Id> {
        let (dtype, last) = (self.trace.dtype(x), 8 * self.trace.dtype(x).bytes() as i64 - 1);
        if self.interval(count).is_within(0, last) {
            return self.trace.binary(op, x, count);
        }
        let trace = &mut self.trace;
        let ends = [trace.compare(CompareOp::Ge, count, 0)?, trace.compare(CompareOp::Le, count, last)?];
        let (is_inside, shifted) = (trace.binary(BinaryOp::And, ends[0], ends[1])?, trace.binary(op, x, count)?);
        let rest = if op == BinaryOp::Shr && dtype.is_signed() {
            trace.with(op, x, last)?
        } else {
            trace.literal(0, dtype)?
        };
        trace.select(is_inside, shifted, rest)
    }

    /// The quotient rounded down, or the remainder with the divisor's sign.
    fn floored(&mut self, sign: &str, a: Id, b: Id) -> Result<Id> {
        let (trace, op) = (&mut self.trace, if sign == "%" { BinaryOp::Rem } else { BinaryOp::Div });
        let (dtype, divisor) =
            (trace.dtype(a), trace.uniform(b).map(|divisor| divisor.as_i64()).filter(|&divisor| divisor > 0));
        let result = match divisor {
            Some(divisor) if dtype.is_integer() && divisor.count_ones() == 1 && trace.rank(b) == 0 => match sign {
                "%" => trace.with(BinaryOp::And, a, divisor - 1)?,
                _ => trace.with(BinaryOp::Shr, a, divisor.ilog2())?,
            },
            _ if !dtype.is_signed() || divisor.is_some() && trace.below(a).is_some() => trace.binary(op, a, b)?,
            _ => {
                let rest = trace.binary(BinaryOp::Rem, a, b)?;
                let mut overshoots = trace.compare(CompareOp::Lt, rest, 0)?;
                if divisor.is_none() {
                    let is_negative = trace.compare(CompareOp::Lt, b, 0)?;
                    let differ = trace.binary(BinaryOp::Xor, overshoots, is_negative)?;
                    let inexact = trace.compare(CompareOp::Ne, rest, 0)?;
                    overshoots = trace.binary(BinaryOp::And, differ, inexact)?;
                }
                let (truncated, moved) = if sign == "%" {
                    (rest, trace.binary(BinaryOp::Add, rest, b)?)
                } else {
                    let multiple = trace.binary(BinaryOp::Sub, a, rest)?;
                    let quotient = trace.binary(BinaryOp::Div, multiple, b)?;
                    let quotient =
                        if dtype.is_float() { trace.one(Op::Unary(UnaryOp::Round), &[quotient])? } else { quotient };
                    (quotient, trace.with(BinaryOp::Sub, quotient, 1)?)
                };
                trace.select(overshoots, moved, truncated)?
            }
        };
        Ok(divisor
            .filter(|_| sign == "%" && dtype.is_integer())
            .map_or(result, |end| trace.known_below(result, end.into())))
    }
}
