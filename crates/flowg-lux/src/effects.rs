//! What the host does around a run. It travels in the module's metadata, and names the outputs that carry its data.
//!
//! Compiled programs store it, so a field that is added needs a default, and nothing is taken away.

use flowg_io::table::{Options, Style};
use flowg_ir::passes::Exposed;
use flowg_ir::{DType, Metadata};
use serde::{Deserialize, Serialize};

use crate::labels::Labels;
use crate::text::Step;
use crate::{Error, ErrorKind, Window};

const KEY: &str = "lux.effects";
/// What the output that names a failed check holds if none failed.
pub(crate) const NO_FAILURE: i32 = Exposed::NONE_FAILED;
/// The 32-bit words that `print` may write from branches and loops in one run.
pub(crate) const LOG_WORDS: usize = 1 << 16;
/// How many of the latest of those a loop publishes with each line.
pub(crate) const WINDOW_WORDS: usize = 1 << 10;
/// The slot of metrics in which it publishes all of them, now and then.
pub(crate) const LOG_SLOT: &str = "#log";
/// The odd factors in the checksum of what is published.
pub(crate) const MIXERS: [i32; 2] = [0x7feb_352d, 0x2c1b_3c6d];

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
    /// A real and an imaginary part.
    Complex(Vec<Datum>),
    /// A value in one of Joule's formats.
    Formatted(String, Box<Datum>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Action {
    Print(Datum),
    Write {
        path: String,
        value: Datum,
        rate: Option<f64>,
        /// How a file stored each field of a record.
        #[serde(default)]
        styles: Vec<Style>,
        /// The bits of a sound's integers.
        #[serde(default)]
        bits: Option<u16>,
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

impl Action {
    /// The path that it writes.
    pub(crate) fn destination(&self) -> Option<&str> {
        match self {
            Self::Print(_) => None,
            Self::Write { path, .. } | Self::Frame { path, .. } => Some(path),
            Self::Show { path, .. } | Self::Plot { path, .. } => path.as_deref(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Effect {
    pub(crate) action: Action,
    /// How many checks come before it. If one of those fails, it is left out.
    pub(crate) checks: usize,
    /// The output that tells how many words were logged before it.
    pub(crate) logged: Option<usize>,
    /// Whether it stands for a widget in the terminal, so that a window leaves it out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_widget: bool,
}

/// A `print` in a branch or a loop. Each time it runs it logs its own number, then a word for each element.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Line {
    pub(crate) text: Datum,
    pub(crate) arrays: Vec<(DType, Vec<usize>)>,
}

/// The loops between two effects, which publish their lines in one slot of metrics.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Section {
    /// How many effects come before it.
    pub(crate) effects: usize,
    /// The outputs that those print, which it publishes too, in the form of a line's arrays.
    pub(crate) outputs: Vec<(usize, DType, Vec<usize>)>,
}

impl Section {
    pub(crate) fn slot(&self) -> String {
        format!("{LOG_SLOT}.{}", self.effects)
    }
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
    /// A path, or a URL without its secrets.
    pub(crate) source: String,
    /// Whether the URL had secrets, so that a run has to be given it.
    #[serde(default)]
    pub(crate) is_withheld: bool,
    #[serde(default)]
    pub(crate) encoding: Option<String>,
    /// The column or the array in it, if it has several.
    pub(crate) part: String,
    pub(crate) decoder: Decoder,
    /// The [fingerprint](crate::labels::fingerprint) of what its integers stand for.
    pub(crate) labels: String,
    /// What they stand for, unless that is a list of texts.
    #[serde(default)]
    pub(crate) meaning: Option<Labels>,
    /// Whether the program asks for its floats in a narrower type, to which the host rounds them.
    #[serde(default)]
    pub(crate) is_cast: bool,
    /// How many effects come before it.
    #[serde(default)]
    pub(crate) after: usize,
    /// The rate of a sound or an animation, which the graph holds as a number.
    #[serde(default)]
    pub(crate) rate: Option<f64>,
    /// The hash of the file, if the graph holds constants that were computed from it.
    #[serde(default)]
    pub(crate) digest: Option<String>,
    /// The names of the file's columns, if the program uses all of them or asks for their names.
    #[serde(default)]
    pub(crate) columns: Option<Vec<String>>,
    /// Whether the program uses only the shape. The input then has that and a further axis of 0, so no elements.
    #[serde(default)]
    pub(crate) is_shape: bool,
}

/// Which function read a file, and with what options.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Decoder {
    Columns(Options),
    /// A table in the first compiled programs, with `doubles`, `decimal_comma`, `day_first` and `header`.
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
    /// The inputs that take the codes of texts in the program, among the [open](Labels::OpenTexts) texts of a run.
    #[serde(default)]
    pub(crate) codes: Vec<(String, Vec<String>)>,
    /// The input that takes that list of texts, as JSON, for the host to print and write by.
    #[serde(default)]
    pub(crate) dictionary: Option<String>,
    /// What each size that a file decides was when the program was compiled.
    #[serde(default)]
    pub(crate) sizes: Vec<(String, i64)>,
    /// The inputs that take what functions make of the open texts, in the order in which that is computed.
    #[serde(default)]
    pub(crate) steps: Vec<(String, Step)>,
    #[serde(default)]
    pub(crate) sections: Vec<Section>,
    #[serde(default, skip_serializing_if = "Window::is_empty")]
    pub(crate) window: Window,
}

impl Datum {
    /// Its text, with `_` for what only a run can tell.
    fn sketch(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Number(number) => number.to_string(),
            Self::Message(pieces) => pieces.iter().map(|(piece, _)| piece.sketch()).collect(),
            Self::Formatted(_, shown) => shown.sketch(),
            Self::Array(..) | Self::List(_) | Self::Tuple(_) | Self::Record(_) | Self::Complex(_) => "_".into(),
        }
    }

    pub(crate) fn add_outputs(&self, outputs: &mut Vec<usize>) {
        match self {
            Self::Array(output, _) => outputs.push(*output),
            Self::Message(pieces) => pieces.iter().for_each(|(piece, _)| piece.add_outputs(outputs)),
            Self::List(members) | Self::Tuple(members) | Self::Complex(members) => {
                members.iter().for_each(|x| x.add_outputs(outputs))
            }
            Self::Record(fields) => fields.iter().for_each(|(_, field)| field.add_outputs(outputs)),
            Self::Formatted(_, shown) => shown.add_outputs(outputs),
            Self::Text(_) | Self::Number(_) => {}
        }
    }

    fn fix_texts(&mut self, texts: &Labels) {
        match self {
            Self::Array(_, labels @ Labels::OpenTexts) => labels.clone_from(texts),
            Self::Message(pieces) => pieces.iter_mut().for_each(|(piece, _)| piece.fix_texts(texts)),
            Self::List(members) | Self::Tuple(members) | Self::Complex(members) => {
                members.iter_mut().for_each(|member| member.fix_texts(texts))
            }
            Self::Record(fields) => fields.iter_mut().for_each(|(_, field)| field.fix_texts(texts)),
            Self::Formatted(_, shown) => shown.fix_texts(texts),
            Self::Text(_) | Self::Number(_) | Self::Array(..) => {}
        }
    }
}

impl Effects {
    /// A check's place and message, for whoever has none of the run's values.
    pub(crate) fn describe(&self, check: &Check) -> String {
        let logged = check.line.and_then(|line| self.lines.get(line)).map(|line| &line.text);
        format!("{}: {}", check.place, logged.unwrap_or(&check.message).sketch())
    }

    /// Says which texts the open ones are.
    pub(crate) fn fix_texts(&mut self, texts: &Labels) {
        let of_actions = self.effects.iter_mut().filter_map(|effect| match &mut effect.action {
            Action::Print(value) | Action::Write { value, .. } => Some(value),
            _ => None,
        });
        let of_checks = self.checks.iter_mut().map(|check| &mut check.message);
        let of_lines = self.lines.iter_mut().map(|line| &mut line.text);
        let of_widgets = self.window.widgets.iter_mut().flat_map(|widget| &mut widget.texts);
        of_actions.chain(of_checks).chain(of_lines).chain(of_widgets).for_each(|datum| datum.fix_texts(texts));
    }

    pub(crate) fn store(&self, metadata: &mut Metadata) {
        metadata.set(KEY, serde_json::to_string(self).expect("all of it is plain data"));
    }

    pub(crate) fn load(metadata: &Metadata) -> Result<Option<Self>, Error> {
        let damaged = |cause| Error::new(ErrorKind::Malformed, format!("metadata {KEY:?}: {cause}"));
        metadata.text(KEY).map(serde_json::from_str).transpose().map_err(damaged)
    }
}
