//! What the host does around a run. It travels in the module's metadata, and names the outputs that carry its data.

use std::sync::Arc;

use flowg_ir::{DType, Metadata};
use serde::{Deserialize, Serialize};

const KEY: &str = "lux.effects";
/// What the output that names a failed check holds if none failed.
pub(crate) const NO_FAILURE: i32 = i32::MAX;
/// The 32-bit words that `print` may write from branches and loops in one run.
pub(crate) const LOG_WORDS: usize = 1 << 16;

/// What the integers of an array stand for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Labels {
    #[default]
    None,
    /// Positions in this sorted list, or -1 for an empty cell.
    Texts(Arc<[String]>),
    /// Days since 1970.
    Dates,
    /// Microseconds since 1970, as i64.
    Times,
}

impl Labels {
    /// A hash, which tells them from others without holding their texts.
    pub(crate) fn fingerprint(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        serde_json::to_writer(std::io::BufWriter::new(&mut hasher), self).expect("all of it is plain data");
        hasher.finalize().to_hex()[..32].into()
    }

    /// What stands for an empty cell.
    pub(crate) fn empty(&self) -> i64 {
        match self {
            Self::Dates => i32::MIN.into(),
            Self::Times => i64::MIN,
            _ => -1,
        }
    }
}

/// A value, with each array as the number of an output. In a logged line that is the number of an array of the line.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Datum {
    Text(String),
    Number(f64),
    Array(usize, Labels),
    /// Pieces of text, each with its decimals.
    Message(Vec<(Datum, Option<u8>)>),
    List(Vec<Datum>),
    Tuple(Vec<Datum>),
    Record(Vec<(String, Datum)>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Action {
    Print(Datum),
    Write {
        path: String,
        value: Datum,
        rate: Option<f64>,
    },
    /// The next frame of a video.
    Frame {
        path: String,
        image: usize,
        rate: Option<f64>,
    },
    Show {
        image: usize,
        path: Option<String>,
    },
    Plot {
        x: usize,
        lines: usize,
        path: Option<String>,
        points: bool,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Effect {
    pub(crate) action: Action,
    /// How many checks come before it. If one of those fails, it is left out.
    pub(crate) checks: usize,
    /// The output that tells how many words were logged before it.
    pub(crate) logged: Option<usize>,
}

/// A `print` in a branch or a loop. Each time it runs it logs its own number, then a word for each element.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Line {
    pub(crate) text: Datum,
    pub(crate) arrays: Vec<(DType, Vec<usize>)>,
}

/// Something that must hold in a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Check {
    pub(crate) place: String,
    pub(crate) message: Datum,
    /// The logged line that stands for the message, in a branch or a loop.
    pub(crate) line: Option<usize>,
    /// Whether it asks the host for data, and is no error.
    pub(crate) is_request: bool,
}

/// An input that a file fills.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Read {
    pub(crate) input: String,
    pub(crate) source: String,
    /// The column or the array in it, if it has several.
    pub(crate) part: String,
    pub(crate) decoder: Decoder,
    /// The [fingerprint](Labels::fingerprint) of what its integers stand for.
    pub(crate) labels: String,
}

/// Which function read a file, and with what options.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Decoder {
    /// `doubles`, `decimal_comma`, `day_first` and `header`.
    Table([Option<bool>; 4]),
    Array {
        doubles: bool,
    },
    Image,
    Gif,
    Sound,
    Frame,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Effects {
    /// How many of the first outputs are the results of `main`.
    pub(crate) results: usize,
    pub(crate) reads: Vec<Read>,
    pub(crate) effects: Vec<Effect>,
    pub(crate) checks: Vec<Check>,
    /// The output that holds the number of the first check that failed.
    pub(crate) failure: Option<usize>,
    pub(crate) lines: Vec<Line>,
    /// The outputs that hold the log, and how many words were meant for it.
    pub(crate) log: Option<[usize; 2]>,
    /// The stages that have regulators.
    pub(crate) stages: Vec<String>,
    pub(crate) controls: Vec<(String, DType)>,
}

impl Effects {
    pub(crate) fn store(&self, metadata: &mut Metadata) {
        metadata.set(KEY, serde_json::to_string(self).expect("all of it is plain data"));
    }

    pub(crate) fn load(metadata: &Metadata) -> Option<Result<Self, String>> {
        Some(serde_json::from_str(metadata.text(KEY)?).map_err(|cause| format!("metadata {KEY:?}: {cause}")))
    }
}
