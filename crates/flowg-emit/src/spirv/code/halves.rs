//! Conversions between two floats and a word of two halves, in each of the target's ways.

use flowg_compile::HalfConversion;
use flowg_compile::kernel::{Elem, Ty};
use rspirv::spirv::{GlslStd450Op as Glsl, Op, Word};

use super::Printer;

const FLOATS: Ty = Ty::Vector(Elem::F32, 2);
const HALVES: Ty = Ty::Vector(Elem::F16, 2);
const WORDS: Ty = Ty::Vector(Elem::U32, 2);
const TRUTHS: Ty = Ty::Vector(Elem::Bool, 2);
/// The subnormal halves in a unit.
const STEPS: f32 = 16_777_216.0;

impl Printer<'_> {
    /// An operation on two words and a constant.
    fn by(&mut self, op: Op, words: Word, constant: u32) -> Word {
        let ty = if matches!(op, Op::ULessThan | Op::IEqual) { TRUTHS } else { WORDS };
        let constant = self.d.constant(WORDS, constant);
        self.op(op, ty, &[words, constant])
    }

    fn scaled(&mut self, floats: Word, factor: f32) -> Word {
        let factor = self.d.constant(FLOATS, factor.to_bits());
        self.op(Op::FMul, FLOATS, &[floats, factor])
    }

    pub(super) fn pack_halves(&mut self, floats: Word) -> Word {
        match self.target.half_conversion {
            HalfConversion::Packing => self.glsl(Glsl::PackHalf2x16, Ty::U32, &[floats]),
            HalfConversion::Rounding | HalfConversion::Preserving => {
                let halves = self.op(Op::FConvert, HALVES, &[floats]);
                self.op(Op::Bitcast, Ty::U32, &[halves])
            }
            HalfConversion::Emulated => {
                let halves = self.half_bits(floats);
                let [low, high] =
                    [0u32, 1].map(|i| self.with(Op::CompositeExtract, Ty::U32, &[halves], vec![i.into()]));
                let sixteen = self.d.u32(16);
                let high = self.op(Op::ShiftLeftLogical, Ty::U32, &[high, sixteen]);
                self.op(Op::BitwiseOr, Ty::U32, &[low, high])
            }
        }
    }

    /// The bits of the nearest half to each of two floats.
    fn half_bits(&mut self, floats: Word) -> Word {
        let bits = self.op(Op::Bitcast, WORDS, &[floats]);
        let size = self.by(Op::BitwiseAnd, bits, 0x7FFF_FFFF);

        // The exponent moves to its new bias. Half a last place is added, less one unless that place is odd.
        let kept = self.by(Op::ShiftRightLogical, size, 13);
        let (odd, moved) = (self.by(Op::BitwiseAnd, kept, 1), self.by(Op::ISub, size, 0x37FF_F001));
        let rounded = self.op(Op::IAdd, WORDS, &[moved, odd]);
        let normal = self.by(Op::ShiftRightLogical, rounded, 13);

        let magnitude = self.op(Op::Bitcast, FLOATS, &[size]);
        let steps = self.scaled(magnitude, STEPS);
        let steps = self.glsl(Glsl::RoundEven, FLOATS, &[steps]);
        let subnormal = self.op(Op::ConvertFToU, WORDS, &[steps]);

        let [infinity, nan] = [0x7C00, 0x7E00].map(|bits| self.d.constant(WORDS, bits));
        let ranges = [(0x7F80_0001, infinity), (0x477F_F000, normal), (0x3880_0000, subnormal)];
        let half = ranges.into_iter().fold(nan, |above, (end, below)| {
            let is_below = self.by(Op::ULessThan, size, end);
            self.op(Op::Select, WORDS, &[is_below, below, above])
        });
        let top = self.by(Op::ShiftRightLogical, bits, 16);
        let sign = self.by(Op::BitwiseAnd, top, 0x8000);
        self.op(Op::BitwiseOr, WORDS, &[half, sign])
    }

    pub(super) fn unpack_halves(&mut self, word: Word) -> Word {
        match self.target.half_conversion {
            HalfConversion::Packing => self.glsl(Glsl::UnpackHalf2x16, FLOATS, &[word]),
            HalfConversion::Rounding | HalfConversion::Preserving => {
                let halves = self.op(Op::Bitcast, HALVES, &[word]);
                self.op(Op::FConvert, FLOATS, &[halves])
            }
            HalfConversion::Emulated => self.with_subnormals(word),
        }
    }

    /// The instruction may flush subnormal halves, as the scales of many quantized weights are.
    fn with_subnormals(&mut self, word: Word) -> Word {
        let (unpacked, sixteen) = (self.glsl(Glsl::UnpackHalf2x16, FLOATS, &[word]), self.d.u32(16));
        let high = self.op(Op::ShiftRightLogical, Ty::U32, &[word, sixteen]);
        let halves = self.op(Op::CompositeConstruct, WORDS, &[word, high]);
        let [steps, exponent, sign] = [0x3FF, 0x7C00, 0x8000].map(|mask| self.by(Op::BitwiseAnd, halves, mask));
        let steps = self.op(Op::ConvertUToF, FLOATS, &[steps]);
        let magnitude = self.scaled(steps, 1.0 / STEPS);
        let (magnitude, sign) = (self.op(Op::Bitcast, WORDS, &[magnitude]), self.by(Op::ShiftLeftLogical, sign, 16));
        let subnormal = self.op(Op::BitwiseOr, WORDS, &[magnitude, sign]);
        let (subnormal, is_subnormal) = (self.op(Op::Bitcast, FLOATS, &[subnormal]), self.by(Op::IEqual, exponent, 0));
        self.op(Op::Select, FLOATS, &[is_subnormal, subnormal, unpacked])
    }
}
