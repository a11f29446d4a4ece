//! The functions of one text. Lengths and positions count Unicode's code points, as Python's do.

use flowg_io::table::{self, Clock, DateSpelling, Zone};
use flowg_ir::DType;
use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::labels::Labels;

/// The widest that a text is padded.
const MAX_WIDTH: usize = 1 << 12;

/// `std/strings.lux` names these, and compiled programs store them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Function {
    Lower {},
    Upper {},
    Length {},
    /// Without `characters`, it takes off white space.
    Strip {
        characters: Option<String>,
        start: bool,
        end: bool,
    },
    Count {
        pattern: String,
        regex: bool,
    },
    Contains {
        pattern: String,
        regex: bool,
    },
    Find {
        part: String,
    },
    StartsWith {
        part: String,
    },
    EndsWith {
        part: String,
    },
    Replace {
        pattern: String,
        regex: bool,
        with: String,
        count: Option<usize>,
    },
    Extract {
        pattern: String,
        group: usize,
    },
    Slice {
        start: Option<i64>,
        stop: Option<i64>,
    },
    SplitPart {
        separator: Option<String>,
        index: i64,
    },
    Pad {
        width: usize,
        fill: char,
        start: bool,
    },
    Affix {
        before: String,
        after: String,
    },
    /// Whether it is empty, or a mark for a missing value.
    IsMissing {},
    Float {
        decimal_comma: bool,
    },
    Integer {
        decimal_comma: bool,
    },
    Date {
        spelling: DateSpelling,
    },
    Time {
        spelling: DateSpelling,
        zone: Option<String>,
    },
}

/// What a function gives for a text.
#[derive(Clone)]
pub(crate) enum Answer {
    Null,
    Text(String),
    /// Also a truth value, a date or a time.
    Whole(i64),
    Float(f64),
}

impl Answer {
    pub(crate) fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

fn zone_named(name: &Option<String>) -> Result<Option<Zone>, String> {
    let zone = |name: &String| Zone::named(name).ok_or(format!("there is no time zone {name:?}"));
    name.as_ref().map(zone).transpose()
}

/// A position that counts from the end if it is negative, brought into a text of `len` characters.
fn position(at: i64, len: usize) -> usize {
    (if at < 0 { at + len as i64 } else { at }).clamp(0, len as i64) as usize
}

fn part(mut parts: Vec<&str>, index: i64) -> Option<&str> {
    let at = usize::try_from(if index < 0 { index + parts.len() as i64 } else { index }).ok()?;
    (at < parts.len()).then(|| parts.swap_remove(at))
}

/// A function with what it needs only once.
pub(crate) struct Prepared<'a> {
    function: &'a Function,
    regex: Option<Regex>,
    zone: Option<Zone>,
}

/// Refuses a replacement that names a group which the pattern lacks. That would stand for nothing.
fn check_groups(regex: &Regex, with: &str) -> Result<(), String> {
    let references = Regex::new(r"\$(?:\$|\{([^}]*)\}|([0-9A-Za-z_]+))").expect("it is well formed");
    let is_group = |name: &str| match name.parse::<usize>() {
        Ok(number) => number < regex.captures_len(),
        Err(_) => regex.capture_names().flatten().any(|own| own == name),
    };
    let mut names = references.captures_iter(with).filter_map(|found| Some(found.get(1).or(found.get(2))?.as_str()));
    match names.find(|name| !is_group(name)) {
        Some(name) => {
            Err(format!("the pattern has no group {name:?}; write ${{1}} before a letter, and $$ for a dollar"))
        }
        None => Ok(()),
    }
}

impl Function {
    /// Checks its arguments.
    pub(crate) fn prepared(&self) -> Result<Prepared<'_>, String> {
        let pattern = match self {
            Self::Count { pattern, regex: true } | Self::Contains { pattern, regex: true } => Some(pattern),
            Self::Replace { pattern, regex: true, .. } | Self::Extract { pattern, .. } => Some(pattern),
            _ => None,
        };
        let regex = pattern.map(|pattern| Regex::new(pattern)).transpose().map_err(|cause| cause.to_string())?;
        let mut zone = None;
        match (self, &regex) {
            (Self::Extract { group, .. }, Some(regex)) if *group >= regex.captures_len() => {
                return Err(format!("the pattern has no group {group}"));
            }
            (Self::Replace { with, .. }, Some(regex)) => check_groups(regex, with)?,
            (Self::Pad { width, .. }, _) if *width > MAX_WIDTH => {
                return Err(format!("a text is padded to at most {MAX_WIDTH} characters, not {width}"));
            }
            (Self::SplitPart { separator: Some(separator), .. }, _) if separator.is_empty() => {
                return Err("the separator is empty".into());
            }
            (Self::Time { zone: name, .. }, _) => zone = zone_named(name)?,
            _ => {}
        }
        Ok(Prepared { function: self, regex, zone })
    }
}

impl Prepared<'_> {
    /// The type of its answers in an array. Texts are open, until it is known which they are.
    pub(crate) fn result(&self) -> (DType, Labels) {
        use Function::*;
        match self.function {
            Contains { .. } | StartsWith { .. } | EndsWith { .. } | IsMissing {} => (DType::Bool, Labels::None),
            Length {} | Count { .. } | Find { .. } => (DType::I64, Labels::Integers(DType::I32)),
            Integer { .. } => (DType::I64, Labels::Integers(DType::I64)),
            Float { .. } => (DType::F64, Labels::None),
            Date { .. } => (DType::I32, Labels::Dates),
            Time { .. } => (DType::I64, Labels::Times(Clock { nanoseconds: false, zone: self.zone.clone() })),
            _ => (DType::I32, Labels::OpenTexts),
        }
    }

    /// Gives the bits of answers in such an array. No test holds of an empty cell.
    pub(crate) fn bits(&self, code: impl Fn(&str) -> i32) -> impl Fn(&Answer) -> u64 {
        let null = match self.result() {
            (DType::Bool, _) => 0,
            (DType::F64, _) => f64::NAN.to_bits(),
            (_, labels) => labels.empty().cast_unsigned(),
        };
        move |answer| match answer {
            Answer::Null => null,
            Answer::Text(text) => code(text) as u64,
            Answer::Whole(whole) => whole.cast_unsigned(),
            Answer::Float(value) => value.to_bits(),
        }
    }

    pub(crate) fn apply(&self, text: &str) -> Answer {
        let owned = |text: Option<&str>| text.map_or(Answer::Null, |text| Answer::Text(text.into()));
        let (flag, whole) =
            (|flag: bool| Answer::Whole(flag.into()), |x: Option<_>| x.map_or(Answer::Null, Answer::Whole));
        match (self.function, &self.regex) {
            (Function::Lower {}, _) => Answer::Text(text.to_lowercase()),
            (Function::Upper {}, _) => Answer::Text(text.to_uppercase()),
            (Function::Length {}, _) => Answer::Whole(text.chars().count() as i64),
            (Function::Strip { characters, start, end }, _) => {
                let goes = |c: char| characters.as_ref().map_or(c.is_whitespace(), |all| all.contains(c));
                let text = if *start { text.trim_start_matches(goes) } else { text };
                owned(Some(if *end { text.trim_end_matches(goes) } else { text }))
            }
            (Function::Count { .. }, Some(regex)) => Answer::Whole(regex.find_iter(text).count() as i64),
            (Function::Count { pattern, .. }, None) => Answer::Whole(text.matches(pattern).count() as i64),
            (Function::Contains { .. }, Some(regex)) => flag(regex.is_match(text)),
            (Function::Contains { pattern, .. }, None) => flag(text.contains(pattern)),
            (Function::Find { part }, _) => {
                Answer::Whole(text.find(part).map_or(-1, |at| text[..at].chars().count() as i64))
            }
            (Function::StartsWith { part }, _) => flag(text.starts_with(part)),
            (Function::EndsWith { part }, _) => flag(text.ends_with(part)),
            (Function::Replace { count: Some(0), .. }, _) => owned(Some(text)),
            (Function::Replace { with, count, .. }, Some(regex)) => {
                Answer::Text(regex.replacen(text, count.unwrap_or(0), with).into())
            }
            (Function::Replace { pattern, with, count, .. }, None) => {
                Answer::Text(text.replacen(pattern, with, count.unwrap_or(usize::MAX)))
            }
            (Function::Extract { group, .. }, regex) => {
                owned(regex.as_ref().and_then(|regex| Some(regex.captures(text)?.get(*group)?.as_str())))
            }
            (Function::Slice { start, stop }, _) => {
                let len = text.chars().count();
                let (start, stop) = (start.map_or(0, |at| position(at, len)), stop.map_or(len, |at| position(at, len)));
                Answer::Text(text.chars().take(stop).skip(start).collect())
            }
            (Function::SplitPart { separator: Some(by), index }, _) => owned(part(text.split(by).collect(), *index)),
            (Function::SplitPart { index, .. }, _) => owned(part(text.split_whitespace().collect(), *index)),
            (Function::Pad { width, fill, start }, _) => {
                let filler = fill.to_string().repeat(width.saturating_sub(text.chars().count()));
                Answer::Text(if *start { [&filler, text] } else { [text, &filler] }.concat())
            }
            (Function::Affix { before, after }, _) => Answer::Text([before, text, after].concat()),
            (Function::IsMissing {}, _) => {
                let word = text.trim();
                flag(word.is_empty() || table::is_missing(word) || word.eq_ignore_ascii_case("nan"))
            }
            (Function::Float { decimal_comma }, _) => {
                table::parse_float(text, *decimal_comma).map_or(Answer::Null, Answer::Float)
            }
            (Function::Integer { decimal_comma }, _) => whole(table::parse_integer(text, *decimal_comma)),
            (Function::Date { spelling }, _) => whole(spelling.date(text)),
            (Function::Time { spelling, .. }, _) => whole(spelling.time(text, self.zone.as_ref())),
        }
    }
}
