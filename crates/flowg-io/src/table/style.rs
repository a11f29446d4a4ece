//! How a file stored a column, so that a copy can store it alike.

use std::collections::BTreeMap;

use flowg_ir::DType;
use serde::{Deserialize, Serialize};

/// How a file stored a column: its decimals, its spelling of times, its Parquet type. It never changes a value. A
/// writer follows it where it fits the values, and otherwise takes the usual form for them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Style {
    /// The decimals that every number had at least.
    pub(super) decimals: Option<u8>,
    /// The numbers that were spelled otherwise, by their bits.
    #[serde(skip_serializing_if = "BTreeMap::is_empty", with = "pairs")]
    pub(super) spellings: BTreeMap<u64, Box<str>>,
    /// Whether the texts were ordered categories.
    pub(super) is_ordered: bool,
    pub(super) times: Option<TimeSpelling>,
    /// Whether the texts were JSON values other than strings.
    pub(super) is_json: bool,
    pub(super) parquet: Option<Box<Declared>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct TimeSpelling {
    /// A space in place of `T`.
    pub has_space: bool,
    /// `Z` in place of `+00:00`.
    pub has_zulu: bool,
}

/// What a Parquet file says of a column, beyond the type of its values.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Declared {
    /// The element type and the name of the kind that it was read as.
    pub read_as: (DType, String),
    pub annotation: Annotation,
    pub is_required: bool,
    /// Its field in the Arrow schema.
    pub arrow: Option<serde_json::Value>,
    /// Its entry in pandas's metadata, and whether it is an index.
    pub pandas: Option<(serde_json::Value, bool)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Annotation {
    Usual,
    Decimal { precision: u8, scale: u8 },
    Timestamp(Unit),
    TimeOfDay { unit: Unit, is_utc: bool },
    Binary,
    Json,
    Null,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Unit {
    Milli,
    Micro,
    Nano,
}

impl Unit {
    pub(super) fn nanoseconds(self) -> i64 {
        match self {
            Self::Milli => 1_000_000,
            Self::Micro => 1000,
            Self::Nano => 1,
        }
    }
}

#[cfg(feature = "media")]
impl Annotation {
    /// That in which times are stored.
    pub(super) fn unit(self) -> Unit {
        if let Self::Timestamp(unit) = self { unit } else { Unit::Micro }
    }
}

/// Spellings are stored as a list, since each tells its own value.
mod pairs {
    use super::{BTreeMap, Deserialize};

    pub(super) fn serialize<S: serde::Serializer>(all: &BTreeMap<u64, Box<str>>, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(all.values())
    }

    pub(super) fn deserialize<'a, D: serde::Deserializer<'a>>(from: D) -> Result<BTreeMap<u64, Box<str>>, D::Error> {
        let pair = |cell: Box<str>| Some((cell.parse::<f64>().ok()?.to_bits(), cell));
        Ok(Vec::<Box<str>>::deserialize(from)?.into_iter().filter_map(pair).collect())
    }
}

impl Style {
    /// The same for the column of another file: without the spellings of single cells.
    #[doc(hidden)]
    #[must_use]
    pub fn for_any_cells(self) -> Self {
        Self { spellings: BTreeMap::new(), ..self }
    }

    /// The same for texts that are ordered categories.
    #[doc(hidden)]
    #[must_use]
    pub fn ordered(self) -> Self {
        Self { is_ordered: true, ..self }
    }

    /// Whether the texts were ordered categories.
    #[doc(hidden)]
    pub fn is_ordered(&self) -> bool {
        self.is_ordered
    }

    pub(super) fn annotation(&self) -> Annotation {
        self.parquet.as_ref().map_or(Annotation::Usual, |declared| declared.annotation)
    }
}
