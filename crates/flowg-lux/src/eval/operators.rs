//! Operators: on numbers at compile time, and else on arrays, with NumPy's rules.

use std::sync::Arc;

use flowg_ir::{BinaryOp, CompareOp, Constant, DType, Dim, Op, Tensor, UnaryOp};

use super::Evaluator;
use crate::draft::Id;
use crate::effects::Labels;
use crate::fault::{Fault, Result, fail};
use crate::value::Val;

fn comparison(sign: &str) -> Option<CompareOp> {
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
        (Val::DType(a), Val::DType(b)) => Some(a == b),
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
            _ => {
                self.without_labels(x)?;
                let id = self.array(x)?;
                match (sign, self.d.dtype(id)) {
                    ("-", DType::Bool) => Err(self.expected("numbers", x).help("`!` turns truth values round")),
                    ("-", _) => Ok(self.d.one(Op::Unary(UnaryOp::Neg), &[id])?.into()),
                    (_, dtype) if dtype == DType::Bool || sign == "~" && dtype.is_integer() => {
                        Ok(self.d.one(Op::Unary(UnaryOp::Not), &[id])?.into())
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
            ("@", ..) => return self.product(a, b),
            ("+", Val::Text(a), Val::Text(b)) => return self.text(format!("{a}{b}")),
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
        let (mut dtype, _) = self.promote(&[a.clone(), b.clone()])?;
        if sign == "/" && !dtype.is_float() {
            dtype = DType::F32;
        } else if dtype == DType::Bool && ["+", "-", "*", "//", "%", "**", "<<", ">>"].contains(&sign) {
            dtype = DType::I32;
        } else if dtype.is_float() && ["&", "|", "^", "<<", ">>"].contains(&sign) {
            return Err(Fault::new(format!("`{sign}` takes integers or truth values")).help("`**` raises to a power"));
        }
        let (x, y) = (self.array_of(a, dtype)?, self.array_of(b, dtype)?);
        Ok(match sign {
            _ if let Some(op) = comparison(sign) => self.d.elementwise(Op::Compare(op), &[x, y])?,
            "//" | "%" => self.floored(sign, x, y)?,
            "**" if b.as_f64() == Some(2.0) => self.d.binary(BinaryOp::Mul, x, x)?,
            _ => {
                use BinaryOp::*;
                let signs = ["+", "-", "*", "/", "**", "min", "max", "&", "|", "^", "<<", ">>"];
                let at = signs.iter().position(|known| *known == sign).expect("the parser has no other operator");
                self.d.binary([Add, Sub, Mul, Div, Pow, Min, Max, And, Or, Xor, Shl, Shr][at], x, y)?
            }
        }
        .into())
    }

    /// The quotient rounded down, or the remainder with the divisor's sign.
    fn floored(&mut self, sign: &str, a: Id, b: Id) -> Result<Id> {
        let (d, op) = (&mut self.d, if sign == "%" { BinaryOp::Rem } else { BinaryOp::Div });
        let (dtype, divisor) =
            (d.dtype(a), d.uniform(b).map(|divisor| divisor.as_i64()).filter(|&divisor| divisor > 0));
        let result = match divisor {
            Some(divisor) if dtype.is_integer() && divisor.count_ones() == 1 && d.rank(b) == 0 => match sign {
                "%" => d.with(BinaryOp::And, a, divisor - 1)?,
                _ => d.with(BinaryOp::Shr, a, divisor.ilog2())?,
            },
            _ if !dtype.is_signed() || divisor.is_some() && d.below(a).is_some() => d.binary(op, a, b)?,
            _ => {
                let rest = d.binary(BinaryOp::Rem, a, b)?;
                let signs = [d.compare(CompareOp::Lt, rest, 0)?, d.compare(CompareOp::Lt, b, 0)?];
                let (differ, inexact) =
                    (d.binary(BinaryOp::Xor, signs[0], signs[1])?, d.compare(CompareOp::Ne, rest, 0)?);
                let overshoots = d.binary(BinaryOp::And, differ, inexact)?;
                let (truncated, moved) = if sign == "%" {
                    (rest, d.binary(BinaryOp::Add, rest, b)?)
                } else {
                    let multiple = d.binary(BinaryOp::Sub, a, rest)?;
                    let quotient = d.binary(BinaryOp::Div, multiple, b)?;
                    let quotient =
                        if dtype.is_float() { d.one(Op::Unary(UnaryOp::Round), &[quotient])? } else { quotient };
                    (quotient, d.with(BinaryOp::Sub, quotient, 1)?)
                };
                d.select(overshoots, moved, truncated)?
            }
        };
        Ok(divisor
            .filter(|_| sign == "%" && dtype.is_integer())
            .map_or(result, |end| d.known_below(result, end.into())))
    }

    /// Columns of text or dates, and plain texts, as arrays whose integers mean the same.
    pub(crate) fn with_common_labels(&mut self, values: &[Val]) -> Result<(Vec<Id>, Labels)> {
        let mut texts = Vec::new();
        let calendar = values.iter().map(Val::labels).find(|labels| matches!(labels, Labels::Dates | Labels::Times));
        for value in values {
            match (value, value.labels()) {
                (Val::Text(text), _) => texts.push(text.to_string()),
                (_, Labels::Texts(own)) if calendar.is_none() => texts.extend_from_slice(&own),
                (_, own) if calendar.as_ref() == Some(&own) => {}
                _ => return Err(self.expected(if calendar.is_some() { "dates of one kind" } else { "text" }, value)),
            }
        }
        texts.sort_unstable();
        texts.dedup();
        let code = |text: &str| texts.partition_point(|other| other.as_str() < text) as i32;
        let recode = |value: &Val| match value {
            Val::Text(text) if let Some(labels) = &calendar => self.moment(text, labels),
            Val::Text(text) => self.d.literal(code(text), DType::I32),
            Val::Array(id, Labels::Texts(own)) if **own != texts => {
                let table: Vec<_> = [-1].into_iter().chain(own.iter().map(|text| code(text))).collect();
                let table = self.d.constant(Constant::new("codes", Tensor::from_i32([table.len()], &table)?))?;
                let places = self.d.with(BinaryOp::Add, *id, 1)?;
                self.d.gather(table, &[places])
            }
            _ => self.array(value),
        };
        let ids = values.iter().map(recode).collect::<Result<_>>()?;
        Ok((ids, calendar.unwrap_or(Labels::Texts(Arc::from(texts)))))
    }

    /// Values as arrays of one type.
    pub(crate) fn alike(&mut self, values: &[Val]) -> Result<(Vec<Id>, Labels)> {
        if values.iter().any(|value| value.labels() != Labels::None || matches!(value, Val::Text(_))) {
            return self.with_common_labels(values);
        }
        let (dtype, _) = self.promote(values)?;
        Ok((values.iter().map(|value| self.array_of(value, dtype)).collect::<Result<_>>()?, Labels::None))
    }

    /// Where a column of text or dates has no empty cell.
    pub(crate) fn is_present(&mut self, id: Id, labels: &Labels) -> Result<Id> {
        self.d.compare(CompareOp::Ne, id, labels.empty())
    }

    /// Empty cells compare as NaN does.
    fn labelled(&mut self, sign: &str, a: &Val, b: &Val) -> Result<Val> {
        if let (Val::Array(days, Labels::Dates), "+" | "-", Labels::None) = (a, sign, b.labels()) {
            let (step, present) = (self.integers(b)?, self.is_present(*days, &Labels::Dates)?);
            let step = self.d.cast(step, DType::I32)?;
            let moved = self.d.binary(if sign == "+" { BinaryOp::Add } else { BinaryOp::Sub }, *days, step)?;
            return Ok(Val::Array(self.d.select(present, moved, *days)?, Labels::Dates));
        }
        let (ids, labels) = self.with_common_labels(&[a.clone(), b.clone()]).map_err(|fault| {
            let is_number = |x: &Val| x.is_numeric() && x.labels() == Labels::None;
            self.without_labels(a)
                .and(self.without_labels(b))
                .err()
                .filter(|_| is_number(a) || is_number(b))
                .unwrap_or(fault)
        })?;
        let present = [self.is_present(ids[0], &labels)?, self.is_present(ids[1], &labels)?];
        let (d, op) = (&mut self.d, comparison(sign));
        let present = d.binary(BinaryOp::And, present[0], present[1])?;
        let (result, missing) = match op {
            Some(op) => (d.elementwise(Op::Compare(op), &ids)?, d.literal(op == CompareOp::Ne, DType::Bool)?),
            None if sign == "-" && labels == Labels::Dates => {
                let days = d.binary(BinaryOp::Sub, ids[0], ids[1])?;
                (d.cast(days, DType::F32)?, d.literal(f32::NAN, DType::F32)?)
            }
            None => return self.without_labels(a).and(self.without_labels(b)).map(|()| Val::None),
        };
        Ok(d.select(present, result, missing)?.into())
    }
}
