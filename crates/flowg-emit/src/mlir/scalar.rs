//! Arithmetic on single numbers, in the `arith` and `math` dialects, whose integer types have no sign.

use std::cmp::Ordering;

use flowg_ir::{BinaryOp, CompareOp, DType, Op, Scalar, UnaryOp};

use super::text::{Text, Typed, list};
use crate::legal::literal_bytes;

/// The spelling for floats, for signed integers, or for the rest.
fn by_type(dtype: DType, [float, signed, unsigned]: [&str; 3]) -> &str {
    match dtype {
        _ if dtype.is_float() => float,
        _ if dtype.is_signed() => signed,
        _ => unsigned,
    }
}

impl Text {
    fn scalar(&mut self, dtype: DType, operation: &str) -> Typed {
        let result = self.number(dtype);
        self.line(&format!("{result} = {operation}"));
        result
    }

    /// Written as its bits, which serves for an infinity and for an unsigned number alike.
    pub(super) fn scalar_constant(&mut self, value: Scalar, dtype: DType) -> Typed {
        let bits: String = literal_bytes(value, dtype).iter().rev().map(|byte| format!("{byte:02X}")).collect();
        self.scalar(dtype, &format!("arith.constant 0x{bits} : {}", self.element(dtype)))
    }

    pub(super) fn binary(&mut self, op: BinaryOp, x: &[Typed]) -> Typed {
        let dtype = x[0].ty.dtype();
        let name = match op {
            BinaryOp::Pow => return self.scalar(dtype, &format!("math.powf {} : {}", list(x), x[0].text)),
            BinaryOp::Min => by_type(dtype, ["minimumf", "minsi", "minui"]).into(),
            BinaryOp::Max => by_type(dtype, ["maximumf", "maxsi", "maxui"]).into(),
            BinaryOp::Div | BinaryOp::Shr => format!("{op}{}", by_type(dtype, ["f", "si", "ui"])),
            _ => format!("{op}{}", by_type(dtype, ["f", "i", "i"])),
        };
        self.scalar(dtype, &format!("arith.{name} {} : {}", list(x), x[0].text))
    }

    fn unary(&mut self, op: UnaryOp, x: &Typed) -> Typed {
        let dtype = x.ty.dtype();
        let name = match op {
            UnaryOp::Not => {
                let ones = self.scalar_constant(if dtype == DType::Bool { 1 } else { -1 }.into(), dtype);
                return self.binary(BinaryOp::Xor, &[x.clone(), ones]);
            }
            UnaryOp::Neg => "arith.negf".into(),
            UnaryOp::Abs => by_type(dtype, ["math.absf", "math.absi", "math.absi"]).into(),
            UnaryOp::Round => "math.roundeven".into(),
            _ => format!("math.{op}"),
        };
        self.scalar(dtype, &format!("{name} {x} : {}", x.text))
    }

    fn compare(&mut self, op: CompareOp, x: &[Typed]) -> Typed {
        let prefixes = match op {
            CompareOp::Eq => ["f o", "i ", "i "],
            CompareOp::Ne => ["f u", "i ", "i "],
            _ => ["f o", "i s", "i u"],
        };
        self.scalar(
            DType::Bool,
            &format!("arith.cmp{}{op}, {} : {}", by_type(x[0].ty.dtype(), prefixes), list(x), x[0].text),
        )
    }

    fn convert(&mut self, name: &str, x: &Typed, to: DType) -> Typed {
        self.scalar(to, &format!("arith.{name} {x} : {} to {}", x.text, self.element(to)))
    }

    fn cast(&mut self, x: &Typed, to: DType) -> Typed {
        let from = x.ty.dtype();
        let growth = if from == DType::Bool { Ordering::Greater } else { to.bytes().cmp(&from.bytes()) };
        let name = match (from.is_float(), to.is_float(), growth) {
            _ if to == DType::Bool => {
                let zero = self.scalar_constant(0.into(), from);
                return self.compare(CompareOp::Ne, &[x.clone(), zero]);
            }
            (true, false, _) => by_type(to, ["", "fptosi", "fptoui"]),
            (false, true, _) => by_type(from, ["", "sitofp", "uitofp"]),
            (_, _, Ordering::Less) => by_type(from, ["truncf", "trunci", "trunci"]),
            (_, _, Ordering::Greater) => by_type(from, ["extf", "extsi", "extui"]),
            (_, _, Ordering::Equal) => return Typed { ty: x.ty.with_dtype(to), ..x.clone() },
        };
        self.convert(name, x, to)
    }

    /// One element of an elementwise operation.
    pub(super) fn elementwise(&mut self, op: &Op, x: &[Typed]) -> Typed {
        match *op {
            Op::Unary(op) => self.unary(op, &x[0]),
            Op::Binary(op) => self.binary(op, x),
            Op::Compare(op) => self.compare(op, x),
            Op::Cast(to) => self.cast(&x[0], to),
            Op::Bitcast(to) => self.convert("bitcast", &x[0], to),
            _ => self.scalar(x[1].ty.dtype(), &format!("arith.select {} : {}", list(x), x[1].text)),
        }
    }

    pub(super) fn index_of(&mut self, x: &Typed) -> String {
        self.let_be(&format!("arith.index_cast {x} : {} to index", x.text))
    }

    pub(super) fn index_as(&mut self, index: &str, dtype: DType) -> Typed {
        self.scalar(dtype, &format!("arith.index_cast {index} : index to {}", self.element(dtype)))
    }

    pub(super) fn extract(&mut self, tensor: &Typed, indices: &[String]) -> Typed {
        self.scalar(tensor.ty.dtype(), &format!("tensor.extract {tensor}[{}] : {}", list(indices), tensor.text))
    }
}
