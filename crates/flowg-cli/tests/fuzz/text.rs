//! Mutations of any text that is made of words, numbers, strings and brackets: IR text, Lux and JSON.

use std::ops::Range;

use fastrand::Rng;

use crate::{edge, pick};

const FLOATS: [&str; 8] = ["0.0", "-1.5", "0.5", "1e38", "1e308", "-1e-320", "1e19", "99999999999999999999"];
const SIGNS: [&str; 16] = ["+", "-", "*", "/", "%", "//", "**", "@", "<<", ">>", "&", "==", "<", ",", ":", ".."];

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Word,
    Number,
    Quoted,
    Open,
    Close,
    Sign,
}

struct Tokens<'a> {
    text: &'a str,
    all: Vec<(Class, Range<usize>)>,
}

impl<'a> Tokens<'a> {
    fn new(text: &'a str) -> Self {
        let (bytes, mut all, mut start) = (text.as_bytes(), Vec::new(), 0);
        let past = |from: usize, goes_on: &dyn Fn(usize) -> bool| {
            (from..bytes.len()).find(|&at| !goes_on(at)).unwrap_or(bytes.len())
        };
        let is_letter = |at: usize| bytes[at].is_ascii_alphanumeric() || bytes[at] == b'_' || bytes[at] >= 0x80;
        let is_point = |at: usize| bytes[at] == b'.' && bytes.get(at + 1).is_some_and(u8::is_ascii_digit);
        while start < bytes.len() {
            let (class, end) = match bytes[start] {
                b' ' | b'\n' | b'\r' | b'\t' => (None, start + 1),
                b'#' => (None, past(start, &|at| bytes[at] != b'\n')),
                b'0'..=b'9' => (Some(Class::Number), past(start, &|at| is_letter(at) || is_point(at))),
                b'"' => {
                    let end = past(start + 1, &|at| bytes[at] != b'"' || bytes[at - 1] == b'\\');
                    (Some(Class::Quoted), bytes.len().min(end + 1))
                }
                b'(' | b'[' | b'{' => (Some(Class::Open), start + 1),
                b')' | b']' | b'}' => (Some(Class::Close), start + 1),
                b'%' if start + 1 < bytes.len() && is_letter(start + 1) => {
                    (Some(Class::Word), past(start + 1, &is_letter))
                }
                _ if is_letter(start) => (Some(Class::Word), past(start, &is_letter)),
                _ => (Some(Class::Sign), start + 1),
            };
            all.extend(class.map(|class| (class, start..end)));
            start = end;
        }
        Self { text, all }
    }

    fn spelling(&self, index: usize) -> &'a str {
        self.all.get(index).map_or("", |(_, range)| &self.text[range.clone()])
    }

    fn choose(&self, rng: &mut Rng, wanted: impl Fn(usize, Class) -> bool) -> Option<usize> {
        rng.choice((0..self.all.len()).filter(|&index| wanted(index, self.all[index].0)).collect::<Vec<_>>())
    }

    /// A token with the brackets that it opens, or that follow it at once.
    fn phrase(&self, index: usize) -> Range<usize> {
        let (mut depth, mut phrase) = (0, self.all[index].1.clone());
        for (class, range) in &self.all[index..] {
            if depth == 0 && range.start > phrase.start && (*class != Class::Open || range.start > phrase.end) {
                break;
            }
            depth += i32::from(*class == Class::Open) - i32::from(*class == Class::Close);
            phrase.end = range.end;
        }
        phrase
    }

    fn line(&self, index: usize) -> Range<usize> {
        let at = self.all[index].1.start;
        let end = self.text[at..].find('\n').map_or(self.text.len(), |length| at + length + 1);
        self.text[..at].rfind('\n').map_or(0, |start| start + 1)..end
    }

    /// A phrase that stands behind the same `context` tokens as `index` does in `like`.
    fn phrase_like(&self, rng: &mut Rng, like: &Tokens, index: usize, context: usize) -> Option<&'a str> {
        let same = |own: usize, back| self.spelling(own.wrapping_sub(back)) == like.spelling(index.wrapping_sub(back));
        let found = self.choose(rng, |own, class| is_value(class) && (1..=context).all(|back| same(own, back)))?;
        Some(&self.text[self.phrase(found)])
    }

    fn with(&self, range: Range<usize>, new: &str) -> String {
        [&self.text[..range.start], new, &self.text[range.end..]].concat()
    }
}

fn is_value(class: Class) -> bool {
    !matches!(class, Class::Close | Class::Sign)
}

fn number(rng: &mut Rng, old: &str) -> String {
    match old.parse() {
        Ok(old) if rng.u8(..16) > 0 => edge(rng, old).to_string(),
        _ => pick(rng, &FLOATS).to_string(),
    }
}

/// Mostly a few, and now and then enough to overflow a stack or to show a quadratic cost.
fn repeats(rng: &mut Rng, length: usize) -> usize {
    (*pick(rng, &[1, 1, 1, 2, 2, 3, 8, 40, 300, 20_000])).min(100_000 / length.max(1) + 1)
}

fn once(rng: &mut Rng, text: &str, other: &str, values: &[&str]) -> Option<String> {
    let own = Tokens::new(text);
    let of = |rng: &mut Rng, wanted| own.choose(rng, |_, class| class == wanted);
    let value = own.choose(rng, |_, class| is_value(class))?;
    let (phrase, range) = (own.phrase(value), |index: usize| own.all[index].1.clone());
    Some(match rng.u8(..28) {
        0..5 => of(rng, Class::Number).map(|at| own.with(range(at), &number(rng, own.spelling(at))))?,
        // The same change in every place keeps shapes in agreement.
        5..9 => {
            let (class, first) =
                if rng.u8(..3) > 0 { (Class::Number, 0) } else { (Class::Word, rng.usize(..2) * value) };
            let old = own.spelling(of(rng, class)?);
            let new = match class {
                Class::Number => number(rng, old),
                _ if rng.bool() => pick(rng, values).to_string(),
                _ => own.spelling(of(rng, class)?).into(),
            };
            let mut text = text.to_owned();
            let places = (first..own.all.len()).rev().filter(|&at| own.spelling(at) == old).take(2000);
            places.for_each(|at| text.replace_range(range(at), &new));
            text
        }
        9..15 => {
            let (other, context) = (Tokens::new(if rng.bool() { text } else { other }), rng.usize(1..4));
            own.with(phrase, other.phrase_like(rng, &own, value, context)?)
        }
        15 | 16 => own.with(range(value), own.spelling(of(rng, own.all[value].0)?)),
        17..20 => own.with(phrase, values[rng.usize(..values.len())]),
        20 => own.with(range(of(rng, Class::Sign)?), SIGNS[rng.usize(..SIGNS.len())]),
        21 => {
            let at = of(rng, Class::Quoted)?;
            let inner = own.spelling(at).trim_matches('"');
            own.with(range(at), &format!("\"{}\"", once(rng, inner, inner, values)?))
        }
        // An item of a list, or a term, goes or is repeated.
        22 | 23 => {
            let sign = own.choose(rng, |at, class| class == Class::Sign && at + 1 < own.all.len())?;
            let item = range(sign).start..own.phrase(sign + 1).end;
            own.with(item.clone(), &text[item.clone()].repeat(usize::from(rng.bool()) * (1 + repeats(rng, item.len()))))
        }
        // A phrase takes the place of a part of itself, over and over.
        24 => {
            let inner = own.phrase(own.choose(rng, |at, class| is_value(class) && phrase.contains(&range(at).start))?);
            let (before, after) = (&text[phrase.start..inner.start], text.get(inner.end..phrase.end)?);
            let times = 1 + repeats(rng, before.len() + after.len());
            own.with(phrase, &[&before.repeat(times), &text[inner], &after.repeat(times)].concat())
        }
        25 => {
            let line = own.line(value);
            own.with(line.clone(), &text[line.clone()].repeat(usize::from(rng.bool()) * (1 + repeats(rng, line.len()))))
        }
        26 => {
            let (other, start) = (Tokens::new(if rng.bool() { text } else { other }), own.line(value).start);
            own.with(start..start, &other.text[other.line(other.choose(rng, |_, _| true)?)])
        }
        _ => String::from_utf8_lossy(&crate::bytes::mutate(rng, text.as_bytes())).into(),
    })
}

/// Makes a change or a few, with parts of `other` and with `values`.
pub(crate) fn mutate(rng: &mut Rng, text: &[u8], other: &[u8], values: &[&str]) -> Vec<u8> {
    let (mut text, other) = (String::from_utf8_lossy(text).into_owned(), String::from_utf8_lossy(other));
    for _ in 0..*pick(rng, &[1, 1, 1, 1, 2, 3]) {
        text = once(rng, &text, &other, values).filter(|new| new.len() < text.len() + 200_000).unwrap_or(text);
    }
    text.into()
}
