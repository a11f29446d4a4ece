//! Operations on numbers, register by register.
//!
//! As in SPIR-V, a sum or a product of f32 may be contracted, and the transcendental functions are the hardware's.

use std::f32::consts::{LN_2, LOG2_E};

use flowg_compile::kernel::{Binary, Elem, Id, Ty, Unary};

use super::Generation;
use super::writer::{Class, Register, Writer, list};

fn suffix(elem: Elem) -> &'static str {
    match elem {
        Elem::Bool => "pred",
        Elem::U32 => "u32",
        Elem::I32 => "s32",
        Elem::F32 => "f32",
        Elem::F16 => "f16x2",
        Elem::F64 => "f64",
        Elem::Long => "u64",
    }
}

fn float(value: f32) -> String {
    format!("0f{:08X}", value.to_bits())
}

fn conversion(from: Elem, to: Elem) -> String {
    let rounding = match (from, to) {
        (Elem::F32 | Elem::F64, Elem::U32 | Elem::I32) => ".rzi",
        (Elem::F32, Elem::F64) | (Elem::U32 | Elem::I32, Elem::U32 | Elem::I32) => "",
        _ => ".rn",
    };
    format!("cvt{rounding}.{}.{}", suffix(to), suffix(from))
}

/// The low word of the 33-bit multiplier that Granlund and Montgomery divide by. `divisor` is no power of two.
fn reciprocal(divisor: u32) -> u32 {
    ((1u128 << (33 + divisor.ilog2())) / u128::from(divisor) + 1) as u32
}

impl Writer<'_> {
    pub(super) fn unary(&mut self, op: Unary, ty: Ty, a: Id) -> Vec<Register> {
        let (from, parts) = (self.ty(a).elem(), self.value(a));
        match op {
            Unary::Bitcast => match (parts[0].0, Class::of(ty).0) {
                (Class::Word, Class::Long) => {
                    parts.chunks(2).map(|it| self.op(Class::Long, "mov.b64", &[&list(it)])).collect()
                }
                (Class::Long, Class::Word) => parts.into_iter().flat_map(|long| self.split(long)).collect(),
                _ => parts,
            },
            Unary::PackHalves if self.generation >= Generation::Ampere => {
                vec![self.word("cvt.rn.f16x2.f32", &[&parts[1], &parts[0]])]
            }
            Unary::PackHalves => {
                let halves = [0, 1].map(|lane| self.op(Class::Half, "cvt.rn.f16.f32", &[&parts[lane]]));
                vec![self.word("mov.b32", &[&list(&halves)])]
            }
            Unary::UnpackHalves => self.split(parts[0]).map(|half| self.word("cvt.f32.f16", &[&half])).into(),
            _ => parts.into_iter().map(|part| self.scalar_unary(op, [from, ty.elem()], part)).collect(),
        }
    }

    fn scalar_unary(&mut self, op: Unary, [from, to]: [Elem; 2], a: Register) -> Register {
        let (ty, signed) = (suffix(from), suffix(if from == Elem::U32 { Elem::I32 } else { from }));
        let opcode = match op {
            Unary::Neg => format!("neg.{signed}"),
            Unary::Abs => format!("abs.{signed}"),
            Unary::Not => format!("not.{}", a.0.name()),
            Unary::Exp2 => "ex2.approx.ftz.f32".into(),
            Unary::Exp => return self.exp(a, 1.0),
            Unary::Log => {
                let log2 = self.word("lg2.approx.f32", &[&a]);
                return self.word("mul.f32", &[&log2, &float(LN_2)]);
            }
            // The hardware's own has only eleven bits.
            Unary::Tanh => {
                let power = self.exp(a, 2.0);
                let sum = self.word("add.f32", &[&power, &float(1.0)]);
                let inverse = self.word("rcp.approx.ftz.f32", &[&sum]);
                return self.word("fma.rn.f32", &[&inverse, &float(-2.0), &float(1.0)]);
            }
            Unary::Sqrt if from == Elem::F64 => "sqrt.rn.f64".into(),
            Unary::Sqrt => "sqrt.approx.f32".into(),
            Unary::Rsqrt => "rsqrt.approx.f32".into(),
            Unary::Floor => format!("cvt.rmi.{ty}.{ty}"),
            Unary::Ceil => format!("cvt.rpi.{ty}.{ty}"),
            Unary::Trunc => format!("cvt.rzi.{ty}.{ty}"),
            Unary::RoundEven => format!("cvt.rni.{ty}.{ty}"),
            Unary::IsNan => return self.op(Class::Predicate, &format!("setp.nan.{ty}"), &[&a, &a]),
            Unary::CountOnes => "popc.b32".into(),
            Unary::Convert if from == to => return a,
            Unary::Convert => conversion(from, to),
            Unary::Bitcast | Unary::PackHalves | Unary::UnpackHalves => unreachable!("they change the lanes"),
        };
        self.op(Class::of(Ty::Vector(to, 1)).0, &opcode, &[&a])
    }

    /// `exp(factor × a)`.
    fn exp(&mut self, a: Register, factor: f32) -> Register {
        let exponent = self.word("mul.f32", &[&a, &float(factor * LOG2_E)]);
        self.word("ex2.approx.ftz.f32", &[&exponent])
    }

    pub(super) fn binary(&mut self, op: Binary, a: Id, b: Id) -> Vec<Register> {
        let (elem, constant) = (self.ty(a).elem(), self.constants[b.0 as usize]);
        if let (Binary::Div | Binary::Rem, Elem::U32, Some(divisor @ 1..)) = (op, elem, constant) {
            return self.value(a).into_iter().map(|a| self.divide(op, a, divisor)).collect();
        }
        let pairs = self.value(a).into_iter().zip(self.value(b).into_iter().cycle());
        pairs.map(|(a, b)| self.scalar_binary(op, elem, a, b)).collect()
    }

    /// The assembler divides by a constant as slowly as by any number, so this shifts, or multiplies by a reciprocal.
    fn divide(&mut self, op: Binary, a: Register, divisor: u32) -> Register {
        if divisor.is_power_of_two() {
            let (opcode, operand) =
                if op == Binary::Div { ("shr.u32", divisor.ilog2()) } else { ("and.b32", divisor - 1) };
            return self.word(opcode, &[&a, &operand]);
        }
        let high = self.word("mul.hi.u32", &[&a, &reciprocal(divisor)]);
        let rest = self.word("sub.u32", &[&a, &high]);
        let half = self.word("shr.u32", &[&rest, &1]);
        let mean = self.word("add.u32", &[&half, &high]);
        let quotient = self.word("shr.u32", &[&mean, &divisor.ilog2()]);
        if op == Binary::Div { quotient } else { self.word("mad.lo.u32", &[&quotient, &divisor.wrapping_neg(), &a]) }
    }

    fn scalar_binary(&mut self, op: Binary, elem: Elem, a: Register, b: Register) -> Register {
        let (ty, bits, is_float) = (suffix(elem), a.0.name(), Ty::Vector(elem, 1).is_float());
        let exactly = if elem == Elem::F64 || is_float && op == Binary::Sub { ".rn" } else { "" };
        let mut compare = |how: &str| self.op(Class::Predicate, &format!("setp.{how}.{ty}"), &[&a, &b]);
        let opcode = match op {
            Binary::Add => format!("add{exactly}.{ty}"),
            Binary::Sub => format!("sub{exactly}.{ty}"),
            Binary::Mul => format!("mul{}.{ty}", if is_float { exactly } else { ".lo" }),
            Binary::Div => format!("div{}.{ty}", if elem == Elem::F32 { ".full" } else { exactly }),
            Binary::Rem => "rem.u32".into(),
            Binary::Min => format!("min.{ty}"),
            Binary::Max => format!("max.{ty}"),
            Binary::And => format!("and.{bits}"),
            Binary::Or => format!("or.{bits}"),
            Binary::Xor => format!("xor.{bits}"),
            Binary::Shl => "shl.b32".into(),
            Binary::Shr => format!("shr.{ty}"),
            Binary::Ne if elem == Elem::Bool => "xor.pred".into(),
            Binary::Eq if elem == Elem::Bool => {
                let differ = self.op(Class::Predicate, "xor.pred", &[&a, &b]);
                return self.op(Class::Predicate, "not.pred", &[&differ]);
            }
            Binary::Eq => return compare("eq"),
            Binary::Ne => return compare(if is_float { "neu" } else { "ne" }),
            Binary::Lt => return compare("lt"),
            Binary::Le => return compare("le"),
            Binary::DotBytes => return self.word("dp4a.s32.s32", &[&a, &b, &0]),
            Binary::PickBytes => unreachable!("it does not work lane by lane"),
            Binary::Pow => {
                let log2 = self.word("lg2.approx.f32", &[&a]);
                let exponent = self.word("mul.f32", &[&log2, &b]);
                return self.word("ex2.approx.f32", &[&exponent]);
            }
        };
        self.op(a.0, &opcode, &[&a, &b])
    }

    pub(super) fn mul_add(&mut self, operands: [Id; 3]) -> Vec<Register> {
        let (opcode, [a, b, c]) =
            (format!("fma.rn.{}", suffix(self.ty(operands[0]).elem())), operands.map(|it| self.value(it)));
        (0..a.len()).map(|lane| self.op(a[lane].0, &opcode, &[&a[lane], &b[lane], &c[lane]])).collect()
    }

    pub(super) fn select(&mut self, condition: Id, a: Id, b: Id) -> Vec<Register> {
        let lanes = self.value(a).into_iter().zip(self.value(b)).zip(self.value(condition).into_iter().cycle());
        let one = |((a, b), condition): ((Register, Register), Register)| {
            if a.0 != Class::Predicate {
                return self.op(a.0, &format!("selp.{}", a.0.name()), &[&a, &b, &condition]);
            }
            let chosen = self.op(Class::Predicate, "mov.pred", &[&b]);
            self.line(format_args!("@{condition} mov.pred {chosen}, {a}"));
            chosen
        };
        lanes.map(one).collect()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_reciprocal_gives_every_quotient() {
        for divisor in (3..3000).chain([65_537, (1 << 31) + 1, u32::MAX]).filter(|it: &u32| !it.is_power_of_two()) {
            let last = u32::MAX / divisor * divisor;
            for a in [0, 1, divisor - 1, divisor, 1 << 31, last - 1, last, u32::MAX] {
                let high = ((u64::from(a) * u64::from(super::reciprocal(divisor))) >> 32) as u32;
                assert_eq!(((a - high) / 2 + high) >> divisor.ilog2(), a / divisor, "{a} / {divisor}");
            }
        }
    }
}
