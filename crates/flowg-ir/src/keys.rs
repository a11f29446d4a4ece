//! A reader owns its keys: it remembers what it was asked for, and what is left at the end is refused.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;

use crate::{Metadata, MetadataValue};

/// The most keys that one message lists, and the most characters of each and of its value.
const MAX_LISTED: usize = 8;
const MAX_SHOWN: usize = 80;

/// Metadata that remembers which keys were asked for.
pub struct Reader {
    metadata: Metadata,
    asked: RefCell<BTreeSet<String>>,
}

impl Reader {
    /// A reader that has been asked for nothing.
    pub fn new(metadata: Metadata) -> Self {
        Self { metadata, asked: RefCell::default() }
    }

    /// An entry, which the caller thereby answers for.
    pub fn get(&self, key: &str) -> Option<&MetadataValue> {
        self.asked.borrow_mut().insert(key.into());
        self.metadata.get(key)
    }

    /// Answers for a setting that is not implemented, if it has a value that does nothing. A flag counts as 0 or 1, and
    /// a list by each of its items.
    pub fn allow(&self, key: &str, neutral: &[f64]) {
        let is_neutral = match self.metadata.get(key) {
            Some(&MetadataValue::Bool(flag)) => neutral.contains(&f64::from(flag)),
            Some(&MetadataValue::Int(value)) => neutral.contains(&(value as f64)),
            Some(MetadataValue::Float(value)) => neutral.contains(value),
            Some(MetadataValue::Ints(values)) => values.iter().all(|&value| neutral.contains(&(value as f64))),
            Some(MetadataValue::Floats(values)) => values.iter().all(|value| neutral.contains(value)),
            _ => false,
        };
        if is_neutral {
            self.get(key);
        }
    }

    /// All entries, to look at without answering for them.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Gives the entries up.
    pub fn into_metadata(self) -> Metadata {
        self.metadata
    }

    /// Refuses the keys that nobody asked for, and that `matters` says could bear on the result.
    pub fn finish(&self, matters: impl Fn(&str) -> bool) -> Result<(), String> {
        let asked = self.asked.borrow();
        let left = self.metadata.iter().filter(|(key, _)| !asked.contains(*key) && matters(key));
        refuse(left.map(|(key, value)| (key, shown(value)))).map_err(|cause| format!("metadata {cause}"))
    }
}

fn shown(value: &MetadataValue) -> String {
    match value {
        MetadataValue::Bool(flag) => flag.to_string(),
        MetadataValue::Int(number) => number.to_string(),
        MetadataValue::Float(number) => (*number as f32).to_string(),
        MetadataValue::Text(text) => format!("{text:?}"),
        _ => "a list".into(),
    }
}

/// The refusal of these keys with their values, if there are any.
pub fn refuse(left: impl IntoIterator<Item = (impl Display, impl Display)>) -> Result<(), String> {
    let cut = |text: &dyn Display| format!("{:.MAX_SHOWN$}", text.to_string());
    let left: Vec<_> = left.into_iter().map(|(key, value)| (cut(&key), cut(&value))).collect();
    let Some((first, _)) = left.first() else { return Ok(()) };
    let listed = left.iter().take(MAX_LISTED).map(|(key, value)| format!("{key:?} is {value}"));
    let more = (left.len() > MAX_LISTED).then(|| format!("and there are {} more", left.len() - MAX_LISTED));
    Err(format!(
        "{}, which flowg does not implement and which could change the result; --ignore-key {} reads the model as if \
         that key were absent",
        listed.chain(more).collect::<Vec<_>>().join(", "),
        first.escape_debug(),
    ))
}

/// Whether one of `patterns` names `key`: in full, as a group that a dot follows, or as a start and `*`.
pub fn is_named(key: &str, patterns: &[impl AsRef<str>]) -> bool {
    patterns.iter().map(AsRef::as_ref).any(|pattern| match pattern.strip_suffix('*') {
        Some(start) => key.starts_with(start),
        None => key.strip_prefix(pattern).is_some_and(|rest| rest.is_empty() || rest.starts_with('.')),
    })
}

/// Takes out the entries that `patterns` [name](is_named).
pub fn remove(metadata: &mut Metadata, patterns: &[impl AsRef<str>]) {
    let named = metadata.iter().map(|(key, _)| key).filter(|key| is_named(key, patterns));
    for key in named.map(String::from).collect::<Vec<_>>() {
        metadata.remove(&key);
    }
}
