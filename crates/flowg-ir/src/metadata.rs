//! Facts that travel with a module, such as its tokenizer.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// One entry of [`Metadata`]. Floats compare by their bits.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum MetadataValue {
    /// An integer.
    Int(i64),
    /// A float.
    Float(#[serde(serialize_with = "write_float", deserialize_with = "read_float")] f64),
    /// Text.
    Text(String),
    /// A flag.
    Bool(bool),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A list of floats.
    Floats(#[serde(serialize_with = "write_floats", deserialize_with = "read_floats")] Vec<f64>),
    /// A list of texts.
    Texts(Vec<String>),
    /// Raw bytes.
    Bytes(Vec<u8>),
}

// Floats are stored as their shortest spelling: JSON has no infinity, and its readers may round.
fn write_float<S: Serializer>(value: &f64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&format!("{value:?}"))
}

fn read_float<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
}

fn write_floats<S: Serializer>(values: &[f64], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(values.iter().map(|value| format!("{value:?}")))
}

fn read_floats<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<f64>, D::Error> {
    let texts = Vec::<String>::deserialize(deserializer)?;
    texts.iter().map(|text| text.parse().map_err(serde::de::Error::custom)).collect()
}

impl PartialEq for MetadataValue {
    fn eq(&self, other: &Self) -> bool {
        use MetadataValue::*;
        match (self, other) {
            (Int(a), Int(b)) => a == b,
            (Float(a), Float(b)) => a.to_bits() == b.to_bits(),
            (Text(a), Text(b)) => a == b,
            (Bool(a), Bool(b)) => a == b,
            (Ints(a), Ints(b)) => a == b,
            (Floats(a), Floats(b)) => a.iter().map(|x| x.to_bits()).eq(b.iter().map(|x| x.to_bits())),
            (Texts(a), Texts(b)) => a == b,
            (Bytes(a), Bytes(b)) => a == b,
            _ => false,
        }
    }
}

impl Eq for MetadataValue {}

impl Hash for MetadataValue {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self).hash(state);
    }
}

macro_rules! value_from {
    ($($source:ty => $variant:ident),+) => {$(
        impl From<$source> for MetadataValue {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )+};
}
value_from!(i64 => Int, i32 => Int, f64 => Float, String => Text, &str => Text, bool => Bool);
value_from!(Vec<i64> => Ints, Vec<f64> => Floats, Vec<String> => Texts, Vec<u8> => Bytes);

/// Values by key, cheap to clone. A typed getter gives `None` for an entry of another type.
///
/// ```
/// let mut metadata = flowg_ir::Metadata::new();
/// metadata.set("llm.layers", 30);
/// assert_eq!(metadata.int("llm.layers"), Some(30));
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Metadata(Arc<BTreeMap<String, MetadataValue>>);

macro_rules! getter {
    ($(#[$doc:meta])* $name:ident -> $result:ty, $pattern:pat => $value:expr) => {
        $(#[$doc])*
        pub fn $name(&self, key: &str) -> Option<$result> {
            match self.get(key)? {
                $pattern => Some($value),
                _ => None,
            }
        }
    };
}

impl Metadata {
    /// No entries.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds or replaces an entry.
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<MetadataValue>) {
        Arc::make_mut(&mut self.0).insert(key.into(), value.into());
    }

    /// Takes an entry out.
    pub fn remove(&mut self, key: &str) -> Option<MetadataValue> {
        Arc::make_mut(&mut self.0).remove(key)
    }

    /// An entry of any type.
    pub fn get(&self, key: &str) -> Option<&MetadataValue> {
        self.0.get(key)
    }

    /// Every entry, in order of key.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &MetadataValue)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    getter!(/** An integer. */ int -> i64, MetadataValue::Int(value) => *value);
    getter!(/** A float. */ float -> f64, MetadataValue::Float(value) => *value);
    getter!(/** A text. */ text -> &str, MetadataValue::Text(value) => value);
    getter!(/** A flag. */ bool -> bool, MetadataValue::Bool(value) => *value);
    getter!(/** A list of integers. */ ints -> &[i64], MetadataValue::Ints(values) => values);
    getter!(/** A list of floats. */ floats -> &[f64], MetadataValue::Floats(values) => values);
    getter!(/** A list of texts. */ texts -> &[String], MetadataValue::Texts(values) => values);
    getter!(/** Raw bytes. */ bytes -> &[u8], MetadataValue::Bytes(values) => values);
}
