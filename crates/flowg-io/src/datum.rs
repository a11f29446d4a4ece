//! What a model may take or give: a tensor, or one of the few things that are built from tensors.

use std::fmt;

use flowg_ir::{DType, Tensor};

/// The bits of the float of type `dtype` that is nearest to `value`; `None` for other types.
pub fn float_bits(dtype: DType, value: f64) -> Option<u64> {
    match dtype {
        DType::F64 => Some(value.to_bits()),
        DType::F32 => Some((value as f32).to_bits().into()),
        DType::F16 => Some(half::f16::from_f64(value).to_bits().into()),
        DType::BF16 => Some(half::bf16::from_f64(value).to_bits().into()),
        _ => None,
    }
}

/// One input or output of a model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Datum {
    /// A tensor of one of the IR's types.
    Tensor(Tensor),
    /// A tensor of a narrow type, as a `u8` tensor with one code in each byte.
    Narrow(Narrow, Tensor),
    /// A list of tensors, whose shapes may differ.
    Sequence(Vec<Tensor>),
    /// A datum that may be absent.
    Optional(Option<Box<Datum>>),
}

impl Datum {
    /// The tensors in it, in order. Narrow codes become f32 values.
    pub fn tensors(&self) -> Vec<Tensor> {
        match self {
            Self::Tensor(tensor) => vec![tensor.clone()],
            Self::Narrow(narrow, codes) => {
                let values: Vec<_> = codes.to_i32().into_iter().map(|code| narrow.value(code as u8)).collect();
                Tensor::from_f32(codes.shape(), &values).into_iter().collect()
            }
            Self::Sequence(tensors) => tensors.clone(),
            Self::Optional(datum) => datum.iter().flat_map(|datum| datum.tensors()).collect(),
        }
    }
}

impl From<Tensor> for Datum {
    fn from(tensor: Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

/// Prints the type.
impl fmt::Display for Datum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(tensor) => tensor.ty().fmt(f),
            Self::Narrow(narrow, codes) => write!(f, "{narrow}{:?}", codes.shape()),
            Self::Sequence(tensors) => write!(f, "a sequence of {} tensors", tensors.len()),
            Self::Optional(Some(datum)) => datum.fmt(f),
            Self::Optional(None) => f.write_str("nothing"),
        }
    }
}

/// A number format of eight bits or fewer, which is stored and converted but not computed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Narrow {
    /// Four bits of exponent and three of fraction; no infinity.
    F8E4M3,
    /// The same with a bias of 8, and with NaN in place of negative zero.
    F8E4M3Uz,
    /// Five bits of exponent and two of fraction, as IEEE would have it.
    F8E5M2,
    /// The same with a bias of 16, no infinity, and NaN in place of negative zero.
    F8E5M2Uz,
    /// A power of two.
    F8E8M0,
    /// Two bits of exponent and one of fraction; no infinity and no NaN.
    F4E2M1,
    /// Signed, 4 bits.
    I4,
    /// Unsigned, 4 bits.
    U4,
    /// Signed, 2 bits.
    I2,
    /// Unsigned, 2 bits.
    U2,
}

impl Narrow {
    /// The width of a code.
    pub fn bits(self) -> u32 {
        match self {
            Self::I2 | Self::U2 => 2,
            Self::I4 | Self::U4 | Self::F4E2M1 => 4,
            _ => 8,
        }
    }

    /// The number that the low bits of `code` stand for.
    pub fn value(self, code: u8) -> f32 {
        let spare = 8 - self.bits();
        let (negative, magnitude) = (code << spare >= 0x80, code & (0x7f >> spare));
        let (fraction_bits, bias) = match self {
            Self::I4 | Self::I2 => return f32::from((code << spare).cast_signed() >> spare),
            Self::U4 | Self::U2 => return f32::from(code << spare >> spare),
            Self::F8E8M0 => return if code == 255 { f32::NAN } else { 2f64.powi(i32::from(code) - 127) as f32 },
            Self::F8E4M3 if magnitude == 0x7f => return f32::NAN,
            Self::F8E4M3Uz | Self::F8E5M2Uz if code == 0x80 => return f32::NAN,
            Self::F8E5M2 => return half::f16::from_bits(u16::from(code) << 8).to_f32(),
            Self::F8E4M3 => (3, 7),
            Self::F8E4M3Uz => (3, 8),
            Self::F8E5M2Uz => (2, 16),
            Self::F4E2M1 => (1, 1),
        };
        let exponent = i32::from(magnitude >> fraction_bits).max(1);
        let significand = i32::from(magnitude) - ((exponent - 1) << fraction_bits);
        let value = significand as f32 * 2f32.powi(exponent - bias - fraction_bits);
        if negative { -value } else { value }
    }
}

impl fmt::Display for Narrow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
