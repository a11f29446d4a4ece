//! Text in which control tokens stand apart from characters, and the markers that are looked for in it.

use crate::Tokenizer;

/// The longest run of white space inside a marker. It bounds what a parser holds back.
const LONGEST_GAP: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unit {
    Char(char),
    Control(u32),
}

impl Unit {
    pub(super) fn char(self) -> Option<char> {
        if let Self::Char(c) = self { Some(c) } else { None }
    }

    pub(super) fn is_space(self) -> bool {
        self.char().is_some_and(char::is_whitespace)
    }

    fn is_letter(self) -> bool {
        self.char().is_some_and(|c| c.is_alphanumeric() || c == '_')
    }
}

/// What a template has written, in which the spelling of a control token is that token.
pub(super) fn units(tokenizer: &Tokenizer, text: &str) -> Vec<Unit> {
    let (mut units, mut done) = (Vec::new(), 0);
    for found in tokenizer.controls(text) {
        if let Some(id) = tokenizer.control_token(&text[found.clone()]).filter(|_| found.start >= done) {
            units.extend(text[done..found.start].chars().map(Unit::Char).chain([Unit::Control(id)]));
            done = found.end;
        }
    }
    units.extend(text[done..].chars().map(Unit::Char));
    units
}

/// The characters among `units`.
pub(super) fn text(units: &[Unit]) -> String {
    units.iter().filter_map(|unit| unit.char()).collect()
}

pub(super) enum Match {
    /// With its length.
    Whole(usize),
    /// The text ends before that is decided.
    Partial,
    None,
}

/// Fixed text of a template, in *words*: tags, runs of letters, and single other units. Markers are compared and cut only
/// between words, and a model may put any white space there.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Marker(Vec<Vec<Unit>>);

fn word_length(units: &[Unit]) -> usize {
    match units {
        [Unit::Char('<'), inside @ ..] => {
            match inside.iter().position(|unit| matches!(unit, Unit::Char('<' | '>' | '\n'))) {
                Some(end) => end + 1 + usize::from(inside[end] == Unit::Char('>')),
                None => units.len(),
            }
        }
        _ => units.iter().take_while(|unit| unit.is_letter()).count().max(1),
    }
}

impl Marker {
    pub(super) fn new(mut units: &[Unit]) -> Self {
        let mut words = Vec::new();
        while !units.is_empty() {
            let (word, rest) = units.split_at(word_length(units));
            words.push(word.to_vec());
            units = rest;
        }
        Self(words)
    }

    pub(super) fn words(&self) -> &[Vec<Unit>] {
        &self.0
    }

    pub(super) fn units(&self) -> Vec<Unit> {
        self.0.concat()
    }

    /// Its words but for white space.
    pub(super) fn solid(&self) -> impl DoubleEndedIterator<Item = &[Unit]> {
        self.0.iter().map(Vec::as_slice).filter(|word| !word[0].is_space())
    }

    pub(super) fn is_blank(&self) -> bool {
        self.solid().next().is_none()
    }

    /// Whether it is `text`, but for white space.
    pub(super) fn spells(&self, text: &str) -> bool {
        self.solid().flatten().copied().eq(text.chars().map(Unit::Char))
    }

    /// Its first so many words, and the others.
    pub(super) fn split_at(&self, words: usize) -> (Self, Self) {
        let (first, second) = self.0.split_at(words.min(self.0.len()));
        (Self(first.to_vec()), Self(second.to_vec()))
    }

    /// The numbers of the words that are this character.
    pub(super) fn places(&self, c: char) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.0.len()).filter(move |&place| self.0[place] == [Unit::Char(c)])
    }

    /// How many words both start with.
    pub(super) fn common_prefix(&self, other: &Self) -> usize {
        self.0.iter().zip(&other.0).take_while(|(a, b)| a == b).count()
    }

    /// Itself without the words that both end with, and those.
    pub(super) fn split_common_suffix(&self, other: &Self) -> (Self, Self) {
        let common = self.0.iter().rev().zip(other.0.iter().rev()).take_while(|(a, b)| a == b).count();
        self.split_at(self.0.len() - common)
    }

    pub(super) fn trim_start(&self) -> Self {
        self.split_at(self.leading_space().chars().count()).1
    }

    pub(super) fn trim_end(&self) -> Self {
        self.split_at(self.0.iter().rposition(|word| !word[0].is_space()).map_or(0, |last| last + 1)).0
    }

    pub(super) fn leading_space(&self) -> String {
        text(&Vec::from_iter(self.0.iter().map(|word| word[0]).take_while(|unit| unit.is_space())))
    }

    pub(super) fn trailing_space(&self) -> String {
        text(&self.split_at(self.trim_end().0.len()).1.units())
    }

    /// What follows `prefix` in it, or else all of it.
    pub(super) fn without_prefix(&self, prefix: &Self) -> Self {
        let units = self.units();
        match prefix.at_start(&units) {
            Match::Whole(length) => Self::new(&units[length..]),
            _ => self.clone(),
        }
    }

    /// Whether `units` start with it. A blank marker is never found.
    pub(super) fn at_start(&self, units: &[Unit]) -> Match {
        let mut done = 0;
        for word in self.solid() {
            done += units[done..].iter().take(LONGEST_GAP).take_while(|unit| unit.is_space()).count();
            let rest = &units[done..];
            if !rest.starts_with(word) {
                return if word.starts_with(rest) { Match::Partial } else { Match::None };
            }
            done += word.len();
        }
        if done == 0 { Match::None } else { Match::Whole(done) }
    }

    /// Where its last occurrence in `units` ends.
    pub(super) fn last_end(&self, units: &[Unit]) -> Option<usize> {
        (0..units.len()).rev().find_map(|start| match self.at_start(&units[start..]) {
            Match::Whole(length) => Some(start + length),
            _ => None,
        })
    }
}
