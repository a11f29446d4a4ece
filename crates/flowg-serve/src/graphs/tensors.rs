//! Tensors as the Open Inference Protocol writes them: its types, and elements as JSON.

use std::fmt;

use flowg_ir::{DType, Tensor};
use serde::de::{self, Deserialize, DeserializeSeed, Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;

const DATATYPES: [(DType, &str); 13] = [
    (DType::Bool, "BOOL"),
    (DType::U8, "UINT8"),
    (DType::U16, "UINT16"),
    (DType::U32, "UINT32"),
    (DType::U64, "UINT64"),
    (DType::I8, "INT8"),
    (DType::I16, "INT16"),
    (DType::I32, "INT32"),
    (DType::I64, "INT64"),
    (DType::F16, "FP16"),
    (DType::BF16, "BF16"),
    (DType::F32, "FP32"),
    (DType::F64, "FP64"),
];

pub(super) fn datatype(dtype: DType) -> &'static str {
    DATATYPES.iter().find(|(known, _)| *known == dtype).map_or(dtype.name(), |(_, name)| name)
}

pub(super) fn dtype(datatype: &str) -> Option<DType> {
    DATATYPES.iter().find(|(_, name)| *name == datatype).map(|&(dtype, _)| dtype)
}

pub(super) fn all_datatypes() -> String {
    DATATYPES.map(|(_, name)| name).join(", ")
}

/// Appends the elements of lists that are nested as `shape` says.
struct Elements<'a> {
    dtype: DType,
    shape: &'a [usize],
    bytes: &'a mut Vec<u8>,
}

impl Elements<'_> {
    fn push<E: de::Error>(self, bits: Option<u64>, value: impl fmt::Display) -> Result<(), E> {
        if !self.shape.is_empty() {
            return Err(E::custom(format!("{value} stands where a list of {} must", self.shape[0])));
        }
        let bits = bits.ok_or_else(|| E::custom(format!("{value} is no {}", datatype(self.dtype))))?;
        self.bytes.extend_from_slice(&bits.to_le_bytes()[..self.dtype.bytes()]);
        Ok(())
    }

    /// The bits of the nearest float, unless that is infinite.
    fn float_bits(&self, value: f64) -> Option<u64> {
        let infinity = flowg_io::float_bits(self.dtype, f64::INFINITY.copysign(value));
        flowg_io::float_bits(self.dtype, value).filter(|&bits| Some(bits) != infinity)
    }

    fn push_whole<E: de::Error>(self, value: i128) -> Result<(), E> {
        let bits = match self.dtype.is_float() {
            true => self.float_bits(value as f64),
            false => self.dtype.range().contains(&value).then_some(value as u64),
        };
        self.push(bits, value)
    }
}

impl<'de> DeserializeSeed<'de> for Elements<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        if self.dtype != DType::F64 || !self.shape.is_empty() {
            return deserializer.deserialize_any(self);
        }
        // The JSON reader's own doubles may be off in their last bit.
        let text = <&RawValue>::deserialize(deserializer)?.get();
        let bits = text.parse().ok().and_then(|value| self.float_bits(value));
        self.push(bits, format_args!("{text:.40}"))
    }
}

impl<'de> Visitor<'de> for Elements<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "elements of {}", datatype(self.dtype))
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        let bits = (self.dtype == DType::Bool).then_some(value.into());
        self.push(bits, value)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.push_whole(value.into())
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.push_whole(value.into())
    }

    /// Some clients write every number with a fraction. Past 2^53 that may have rounded a whole one.
    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        if !self.dtype.is_float() && value.fract() == 0.0 && value.abs() < 2f64.powi(53) {
            return self.push_whole(value as i128);
        }
        let bits = self.float_bits(value);
        self.push(bits, format_args!("{value:?}"))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let (&wanted, shape) =
            self.shape.split_first().ok_or_else(|| de::Error::custom("a list stands for an element"))?;
        let mut count = 0;
        while count <= wanted
            && list.next_element_seed(Elements { dtype: self.dtype, shape, bytes: self.bytes })?.is_some()
        {
            count += 1;
        }
        let found = if count > wanted { "more" } else { "fewer" };
        (count == wanted)
            .then_some(())
            .ok_or_else(|| de::Error::custom(format!("a list has {found} than {wanted} members")))
    }
}

/// The bytes of a list of elements, which is flat or nested as the shape is. That shape's product must not overflow.
pub(super) fn from_json(dtype: DType, shape: &[usize], json: &str) -> serde_json::Result<Vec<u8>> {
    let is_flat = json.strip_prefix('[').is_some_and(|rest| !rest.trim_start().starts_with('['));
    let (flat, mut bytes) = ([shape.iter().product()], Vec::new());
    let elements = Elements { dtype, shape: if is_flat { &flat } else { shape }, bytes: &mut bytes };
    elements.deserialize(&mut serde_json::Deserializer::from_str(json)).map(|()| bytes)
}

/// A flat list of the elements, unless one is NaN or infinite, which JSON cannot say.
pub(super) fn to_json(tensor: &Tensor) -> Option<String> {
    let json = match tensor.dtype() {
        DType::Bool => serde_json::to_string(&Vec::from_iter(tensor.bytes().iter().map(|&byte| byte != 0))),
        DType::U64 => {
            let words = tensor.bytes().as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
            serde_json::to_string(&Vec::from_iter(words))
        }
        DType::F64 => serde_json::to_string(&Some(tensor.to_f64()).filter(|all| all.iter().all(|x| x.is_finite()))?),
        dtype if dtype.is_float() => {
            serde_json::to_string(&Some(tensor.to_f32()).filter(|all| all.iter().all(|x| x.is_finite()))?)
        }
        _ => serde_json::to_string(&tensor.to_i64()),
    };
    json.ok()
}
