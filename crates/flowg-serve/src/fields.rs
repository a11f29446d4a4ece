//! A JSON object whose fields are taken as they are read, so that those which are left can be refused.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use flowg_ir::keys::is_named;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::refusal::{Checked, Refusal};

/// A field that is null is absent.
pub(crate) struct Fields<'a> {
    /// The fields that lead to it, each with a dot behind.
    place: String,
    entries: BTreeMap<String, &'a RawValue>,
}

impl<'a> Fields<'a> {
    fn new(place: String, json: &'a [u8]) -> serde_json::Result<Self> {
        let mut entries: BTreeMap<_, &RawValue> = serde_json::from_slice(json)?;
        entries.retain(|_, value| value.get() != "null");
        Ok(Self { place, entries })
    }

    pub(crate) fn of_body(body: &'a [u8]) -> Checked<Self> {
        Self::new(String::new(), body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)).map_err(|cause| match cause
            .is_data()
        {
            true => Refusal::bad("the body must be a JSON object"),
            false => Refusal::bad(format!("the body is not JSON: {cause}")),
        })
    }

    /// `value`, which was found under `name`, as an object.
    pub(crate) fn child(&self, name: &str, value: &'a RawValue) -> Checked<Self> {
        Self::new(format!("{}{name}.", self.place), value.get().as_bytes())
            .map_err(|_| self.refusal(name, "must be an object"))
    }

    pub(crate) fn refusal(&self, name: &str, fault: impl std::fmt::Display) -> Refusal {
        Refusal::of_field(&format!("{}{name}", self.place), fault)
    }

    /// The names that are left.
    pub(crate) fn names(&self) -> Vec<String> {
        self.entries.keys().cloned().collect()
    }

    /// A field that `read` accepts. `kind` says what that is.
    pub(crate) fn checked<T: Deserialize<'a>, U>(
        &mut self,
        name: &str,
        kind: &str,
        read: impl FnOnce(T) -> Option<U>,
    ) -> Checked<Option<U>> {
        let Some(value) = self.entries.remove(name) else { return Ok(None) };
        let value = serde_json::from_str(value.get()).ok().and_then(read);
        value.map(Some).ok_or_else(|| self.refusal(name, format!("must be {kind}")))
    }

    pub(crate) fn take<T: Deserialize<'a>>(&mut self, name: &str, kind: &str) -> Checked<Option<T>> {
        self.checked(name, kind, Some)
    }

    pub(crate) fn flag(&mut self, name: &str) -> Checked<Option<bool>> {
        self.take(name, "true or false")
    }

    pub(crate) fn text(&mut self, name: &str) -> Checked<Option<String>> {
        self.take(name, "text")
    }

    /// Some clients write every number with a fraction.
    pub(crate) fn integer(&mut self, name: &str) -> Checked<Option<i128>> {
        self.checked(name, "a whole number", |number: serde_json::Number| {
            number.as_i128().or(number.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128))
        })
    }

    /// A whole number in `range`.
    pub(crate) fn count(&mut self, name: &str, range: RangeInclusive<usize>) -> Checked<Option<usize>> {
        let Some(number) = self.integer(name)? else { return Ok(None) };
        let count = usize::try_from(number).ok().filter(|count| range.contains(count));
        count.map(Some).ok_or_else(|| self.refusal(name, format!("must be from {} to {}", range.start(), range.end())))
    }

    /// A text that must be there.
    pub(crate) fn required_text(&mut self, name: &str) -> Checked<String> {
        self.text(name)?.ok_or_else(|| self.refusal(name, "is missing"))
    }

    /// A field, without taking it.
    pub(crate) fn peek(&self, name: &str) -> Option<Value> {
        serde_json::from_str(self.entries.get(name)?.get()).ok()
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// The field's full name, for a refusal that comes later.
    pub(crate) fn place_of(&self, name: &str) -> String {
        format!("{}{name}", self.place)
    }

    /// Takes the field only if it is text.
    pub(crate) fn if_text(&mut self, name: &str) -> Checked<Option<String>> {
        if self.entries.get(name).is_some_and(|value| value.get().starts_with('"')) {
            self.text(name)
        } else {
            Ok(None)
        }
    }

    /// A list of at most so many objects, which is empty if it is absent.
    pub(crate) fn objects(&mut self, name: &str, most: usize) -> Checked<Vec<Self>> {
        let kind = format!("a list of up to {most} objects");
        let listed = self.checked(name, &kind, |all: Vec<&RawValue>| (all.len() <= most).then_some(all))?;
        listed
            .into_iter()
            .flatten()
            .enumerate()
            .map(|(index, one)| self.child(&format!("{name}[{index}]"), one))
            .collect()
    }

    /// An empty one if it is absent.
    pub(crate) fn object(&mut self, name: &str) -> Checked<Self> {
        match self.entries.remove(name) {
            Some(value) => self.child(name, value),
            None => Ok(Self { place: format!("{}{name}.", self.place), entries: BTreeMap::new() }),
        }
    }

    /// Takes the fields that `names` [name](is_named), which do not bear on the answer.
    pub(crate) fn pass(&mut self, names: &[&str]) {
        self.entries.retain(|name, _| !is_named(name, names));
    }

    /// Refuses a field that is left, unless it is empty or has one of the values, in JSON, that `idle` gives it.
    pub(crate) fn finish(self, idle: &[(&str, &[&str])]) -> Checked<()> {
        for (name, value) in &self.entries {
            let parse = |json: &str| serde_json::from_str::<Value>(json).ok();
            let (value, allowed) =
                (parse(value.get()), idle.iter().find(|(known, _)| known == name).map_or(&[][..], |idle| idle.1));
            let is_same = |json: &&str| {
                parse(json)
                    .zip(value.as_ref())
                    .is_some_and(|(a, b)| a == *b || a.is_number() && a.as_f64() == b.as_f64())
            };
            if !allowed.iter().chain(&["[]", "{}", "\"\""]).any(is_same) {
                return Err(match allowed {
                    [] => self.refusal(name, "is not supported, and could change the answer; leave it out"),
                    _ => self.refusal(name, format!("is not supported, other than as {}", allowed.join(" or "))),
                });
            }
        }
        Ok(())
    }
}
