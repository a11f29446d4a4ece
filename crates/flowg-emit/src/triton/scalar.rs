//! Elementwise operations on tiles. f16 and bf16 are held as f32, and rounded after each operation.

use flowg_ir::{BinaryOp, CompareOp, DType, Op, Scalar, UnaryOp};

use super::kernel::Kernel;
use crate::legal::literal_bytes;

/// As both Triton and PyTorch spell it, but for `bool`.
pub(super) fn type_name(dtype: DType) -> String {
    let kind = match dtype {
        DType::Bool => return "int1".into(),
        DType::BF16 => "bfloat",
        _ if dtype.is_float() => "float",
        _ if dtype.is_signed() => "int",
        _ => "uint",
    };
    format!("{kind}{}", 8 * dtype.bytes())
}

/// The type that tiles of `dtype` have.
pub(super) fn register(dtype: DType) -> String {
    format!("tl.{}", type_name(if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }))
}

/// The type in memory. Triton's interpreter gets bf16 wrong, so that is handled as bits.
pub(super) fn stored(dtype: DType) -> String {
    type_name(match dtype {
        DType::Bool => DType::U8,
        DType::BF16 => DType::U16,
        _ => dtype,
    })
}

impl Kernel<'_> {
    pub(super) fn decode(&mut self, x: &str, dtype: DType) -> String {
        match dtype {
            DType::Bool => self.val(format!("{x} != 0")),
            DType::F16 => self.val(format!("{x}.to(tl.float32)")),
            DType::BF16 => self.val(format!("({x}.to(tl.uint32) << 16).to(tl.float32, bitcast=True)")),
            _ => x.into(),
        }
    }

    pub(super) fn encode(&mut self, x: &str, dtype: DType) -> String {
        if dtype != DType::BF16 {
            return self.val(format!("{x}.to(tl.{})", stored(dtype)));
        }
        let bits = self.val(format!("{x}.to(tl.uint32, bitcast=True)"));
        self.val(format!("tl.where({x} != {x}, 0x7FC0, ({bits} + 0x7FFF + (({bits} >> 16) & 1)) >> 16).to(tl.uint16)"))
    }

    /// Rounds or wraps a tile of any numeric type to `dtype`.
    pub(super) fn narrow(&mut self, x: &str, dtype: DType) -> String {
        let x = self.val(format!("tl.cast({x}, {})", register(dtype)));
        if !matches!(dtype, DType::F16 | DType::BF16) {
            return x;
        }
        let bits = self.encode(&x, dtype);
        self.decode(&bits, dtype)
    }

    /// Floats are written as their bits, which keeps infinities and the sign of a zero.
    pub(super) fn literal(&mut self, value: Scalar, dtype: DType) -> String {
        let bits = literal_bytes(value, dtype).iter().rev().fold(0u64, |bits, &byte| bits << 8 | u64::from(byte));
        let word = format!("tl.full([1], {bits:#x}, tl.uint{})", 8 * dtype.bytes());
        let word = self.val(format!("{word}.to(tl.{}, bitcast=True)", stored(dtype)));
        self.decode(&word, dtype)
    }

    fn unary(&mut self, op: UnaryOp, x: &str, dtype: DType) -> String {
        match op {
            UnaryOp::Not if dtype == DType::Bool => format!("{x}.to(tl.int32) == 0"),
            UnaryOp::Not => format!("{x} ^ {}", self.literal((-1).into(), dtype)),
            UnaryOp::Neg => format!("{x} * -1"),
            UnaryOp::Sqrt if dtype != DType::F64 => format!("tl.sqrt_rn({x})"),
            UnaryOp::Round => {
                let floor = self.val(format!("tl.floor({x})"));
                let is_odd = format!("({floor} - 2 * tl.floor({floor} * 0.5) == 1)");
                format!("tl.where(({x} - {floor} > 0.5) | (({x} - {floor} == 0.5) & {is_odd}), {floor} + 1, {floor})")
            }
            // Near zero the formula with an exponential cancels to noise, and the series serves.
            UnaryOp::Tanh => {
                let (s, near) = (self.val(format!("{x} * {x}")), if dtype == DType::F64 { 0.04 } else { 0.25 });
                let series =
                    format!("{x} + {x} * {s} * (-1 / 3 + {s} * (2 / 15 + {s} * (-17 / 315 + {s} * (62 / 2835))))");
                format!("tl.where(tl.abs({x}) < {near}, {series}, 1 - 2 / (tl.exp(2 * {x}) + 1))")
            }
            _ => format!("tl.{op}({x})"),
        }
    }

    /// Not yet rounded to `dtype`. The legalizer has taken care of zero divisors, wide shifts and negative bases.
    pub(super) fn binary(op: BinaryOp, a: &str, b: &str, dtype: DType) -> String {
        let symbol = match op {
            BinaryOp::Min if dtype == DType::Bool => "&",
            BinaryOp::Max if dtype == DType::Bool => "|",
            BinaryOp::Min => return format!("tl.where(({a} < {b}) | ({a} != {a}), {a}, {b})"),
            BinaryOp::Max => return format!("tl.where(({a} > {b}) | ({a} != {a}), {a}, {b})"),
            BinaryOp::Pow => return format!("tl.exp({b}.to(tl.float64) * tl.log({a}.to(tl.float64)))"),
            BinaryOp::Div if dtype == DType::F64 => "/",
            BinaryOp::Div if dtype.is_float() => return format!("tl.div_rn({a}, {b})"),
            BinaryOp::Div => "//",
            BinaryOp::Rem => return format!("remainder({a}, {b})"),
            BinaryOp::Sub => "-",
            BinaryOp::Mul => "*",
            BinaryOp::And => "&",
            BinaryOp::Or => "|",
            BinaryOp::Xor => "^",
            BinaryOp::Shl => "<<",
            BinaryOp::Shr => ">>",
            _ => "+",
        };
        format!("{a} {symbol} {b}")
    }

    /// `op` on tiles, the first of which has the type `from`.
    pub(super) fn elementwise(&mut self, op: &Op, x: &[String], from: DType, to: DType) -> String {
        let expression = match *op {
            Op::Unary(op) => self.unary(op, &x[0], from),
            Op::Binary(op) => Self::binary(op, &x[0], &x[1], from),
            Op::Compare(op) => {
                let symbol = match op {
                    CompareOp::Eq => "==",
                    CompareOp::Ne => "!=",
                    CompareOp::Lt => "<",
                    CompareOp::Le => "<=",
                    CompareOp::Gt => ">",
                    _ => ">=",
                };
                let widened = if from == DType::Bool { ".to(tl.int32)" } else { "" };
                return self.val(format!("{}{widened} {symbol} {}{widened}", x[0], x[1]));
            }
            Op::Cast(DType::Bool) if from != DType::Bool => return self.val(format!("{} != 0", x[0])),
            Op::Cast(_) => x[0].clone(),
            Op::Bitcast(_) => {
                let bits = self.encode(&x[0], from);
                let bits = self.val(format!("{bits}.to(tl.{}, bitcast=True)", stored(to)));
                return self.decode(&bits, to);
            }
            _ => return self.val(format!("tl.where({}, {}, {})", x[0], x[1], x[2])),
        };
        if from == to && to.bytes() >= 4 && *op != Op::Binary(BinaryOp::Pow) {
            self.val(expression)
        } else {
            self.narrow(&expression, to)
        }
    }
}
