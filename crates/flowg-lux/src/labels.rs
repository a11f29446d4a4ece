//! What the integers of an array stand for.

use std::sync::Arc;

use flowg_io::table::{Clock, are_ranked, is_numeral};
use flowg_ir::DType;
use serde::{Deserialize, Serialize};

/// What stands for an empty cell among integers. Real data often holds the ends of a type's range, so it is neither.
const NULL_INTEGER: i64 = 0x7fff_ffff_4e55_4c4c;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Stored")]
pub(crate) enum Labels {
    #[default]
    None,
    /// Positions in this list, which is in their order, or -1 for an empty cell.
    Texts(Arc<[String]>),
    /// The same in a compiled program, for a list that each run makes of all the texts that it meets.
    OpenTexts,
    /// Days since 1970.
    Dates,
    /// Counts of a clock, as i64.
    #[serde(rename = "Clock")]
    Times(Clock),
    /// Integers or truth values of this type, of which some may be null. They are held in 64 bits.
    Integers(DType),
}

/// Labels as compiled programs hold them. The first had times of one kind only.
#[derive(Deserialize)]
enum Stored {
    None,
    Texts(Arc<[String]>),
    OpenTexts,
    Dates,
    Times,
    Clock(Clock),
    Integers(DType),
}

impl From<Stored> for Labels {
    fn from(stored: Stored) -> Self {
        match stored {
            Stored::None => Self::None,
            Stored::Texts(texts) => Self::Texts(texts),
            Stored::OpenTexts => Self::OpenTexts,
            Stored::Dates => Self::Dates,
            Stored::Times => Self::Times(Clock::default()),
            Stored::Clock(clock) => Self::Times(clock),
            Stored::Integers(dtype) => Self::Integers(dtype),
        }
    }
}

/// A hash of a value's JSON, which tells labels apart without holding their texts.
pub(crate) fn fingerprint(value: &impl Serialize) -> String {
    let mut hasher = blake3::Hasher::new();
    serde_json::to_writer(std::io::BufWriter::new(&mut hasher), value).expect("all of it is plain data");
    hasher.finalize().to_hex()[..32].into()
}

/// The type that holds integers of type `own` and their nulls.
pub(crate) fn nullable(own: DType) -> DType {
    if own == DType::U64 { own } else { DType::I64 }
}

impl Labels {
    /// What stands for an empty cell.
    pub(crate) fn empty(&self) -> i64 {
        match self {
            Self::Dates => i32::MIN.into(),
            Self::Times(_) => i64::MIN,
            Self::Integers(_) => NULL_INTEGER,
            Self::None | Self::Texts(_) | Self::OpenTexts => -1,
        }
    }

    pub(crate) fn are_numbers(&self) -> bool {
        matches!(self, Self::None | Self::Integers(_))
    }

    pub(crate) fn are_texts(&self) -> bool {
        matches!(self, Self::Texts(_) | Self::OpenTexts)
    }

    /// Its texts if they have an order of their own.
    pub(crate) fn categories(&self) -> Option<Arc<[String]>> {
        match self {
            Self::Texts(texts) if are_ranked(texts) => Some(texts.clone()),
            _ => None,
        }
    }

    /// Its texts if all spell numbers, as postal codes do.
    pub(crate) fn numerals(&self) -> Option<&[String]> {
        match self {
            Self::Texts(texts) if !texts.is_empty() && texts.iter().all(|text| is_numeral(text)) => Some(texts),
            _ => None,
        }
    }
}
