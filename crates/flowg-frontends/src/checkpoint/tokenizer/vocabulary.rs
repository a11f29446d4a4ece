//! The tokens of `tokenizer.json`, and those that are added to them.

use std::collections::{BTreeMap, HashMap};

use flowg_ir::Metadata;
use serde_json::Value;

use super::set;
use crate::checkpoint::json::Object;
use crate::error::{Fault, refuse};

/// The most ids that may lie unused among the tokens.
const MAX_GAPS: usize = 1 << 16;
// GGUF's types of tokens.
const NORMAL: i64 = 1;
const CONTROL: i64 = 3;
const ADDED: i64 = 4;
const UNUSED: i64 = 5;
const BYTE: i64 = 6;
/// The rules by which an added token is found in a text.
const RULES: [&str; 4] = ["lstrip", "rstrip", "single_word", "normalized"];

/// A token that is matched whole, before the model sees the text.
#[derive(Clone)]
pub(super) struct AddedToken {
    pub(super) text: String,
    pub(super) is_special: bool,
    rules: [bool; RULES.len()],
}

impl AddedToken {
    pub(super) fn new(text: String, is_special: bool) -> Self {
        Self { text, is_special, rules: [false, false, false, !is_special] }
    }

    /// `value`, which `parent` has under `key`: a spelling, or an object with the rules too.
    pub(super) fn read(parent: &Object<'_>, key: &str, value: Value, is_special: bool) -> Result<Self, Fault> {
        if let Value::String(text) = value {
            return Ok(Self::new(text, is_special));
        }
        let mut object = parent.child(key, value)?;
        let text = object.text("content")?.ok_or_else(|| object.missing("content"))?;
        let mut token = Self::new(text, object.flag("special")?.unwrap_or(is_special));
        for (name, rule) in RULES.iter().zip(&mut token.rules) {
            *rule = object.flag(name)?.unwrap_or(*rule);
        }
        object.pass(&["id"]);
        object.allow("control", false);
        object.finish().map(|()| token)
    }
}

pub(super) struct Vocabulary {
    texts: Vec<String>,
    kinds: Vec<i64>,
    /// Of a Unigram model's own tokens.
    scores: Vec<f64>,
    ids: HashMap<String, usize>,
    rules: BTreeMap<usize, [bool; RULES.len()]>,
}

impl Vocabulary {
    pub(super) fn read(model: &mut Object<'_>, has_byte_tokens: bool) -> Result<Self, Fault> {
        let (own, scores): (Vec<_>, _) = match model.take("vocab") {
            Value::Object(own) => (own.into_iter().collect(), Vec::new()),
            Value::Array(scored) => {
                let piece =
                    |(id, piece): (usize, &Value)| Some(((piece[0].as_str()?.into(), id.into()), piece[1].as_f64()?));
                let pieces: Option<_> = scored.iter().enumerate().map(piece).collect();
                pieces.ok_or_else(|| model.wrong("vocab", "a list of tokens with scores"))?
            }
            _ => return Err(model.wrong("vocab", "an object or a list")),
        };
        let (ids, most) = (HashMap::with_capacity(own.len()), own.len() + MAX_GAPS);
        let mut vocabulary = Self { texts: Vec::new(), kinds: Vec::new(), scores, ids, rules: BTreeMap::new() };
        for (text, id) in own {
            let is_byte = has_byte_tokens && text.len() == 6 && text.starts_with("<0x") && text.ends_with('>');
            vocabulary.put(checked_id(&text, &id, most)?, text, if is_byte { BYTE } else { NORMAL });
        }
        Ok(vocabulary)
    }

    fn put(&mut self, id: usize, text: String, kind: i64) {
        self.texts.resize(self.texts.len().max(id + 1), String::new());
        self.kinds.resize(self.texts.len(), UNUSED);
        (self.texts[id], self.kinds[id]) = (text.clone(), kind);
        self.ids.insert(text, id);
    }

    /// Adds the tokens that the file lists beside its model.
    pub(super) fn add_listed(&mut self, file: &mut Object<'_>) -> Result<(), Fault> {
        let listed = file.list("added_tokens")?.unwrap_or_default();
        let most = self.len() + listed.len() + MAX_GAPS;
        for value in listed {
            let id = value["id"].clone();
            let token = AddedToken::read(file, "added_tokens", value, false)?;
            self.add(&token, Some(checked_id(&token.text, &id, most)?));
        }
        Ok(())
    }

    /// A spelling that has an id keeps it. Any other takes `id`, or the next one.
    pub(super) fn add(&mut self, token: &AddedToken, id: Option<usize>) {
        if !token.text.is_empty() {
            let id = self.ids.get(&token.text).copied().or(id).unwrap_or(self.len());
            self.put(id, token.text.clone(), if token.is_special { CONTROL } else { ADDED });
            self.rules.insert(id, token.rules);
        }
    }

    /// Makes a control token of it. One that was added before keeps its rules.
    pub(super) fn make_special(&mut self, token: &AddedToken) {
        match self.ids.get(&token.text).filter(|id| self.rules.contains_key(id)) {
            Some(&id) => self.kinds[id] = CONTROL,
            None => self.add(&AddedToken { is_special: true, ..token.clone() }, None),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.texts.len()
    }

    pub(super) fn find(&self, text: &str) -> Option<i64> {
        self.ids.get(text).map(|&id| id as i64)
    }

    /// The added tokens that follow a rule.
    fn with_rule(&self, name: &str) -> Vec<i64> {
        let follows = |rules: &[bool]| RULES.iter().zip(rules).any(|(known, &is_set)| is_set && *known == name);
        self.rules.iter().filter(|(_, rules)| follows(*rules)).map(|(&id, _)| id as i64).collect()
    }

    pub(super) fn write(mut self, metadata: &mut Metadata) {
        RULES.iter().for_each(|name| set(metadata, &format!("{name}_token_ids"), self.with_rule(name)));
        if let Some(lowest) = self.scores.iter().copied().reduce(f64::min) {
            // The lowest score sets that of the unknown token, so an added token must not change it.
            self.scores.resize(self.texts.len(), lowest);
            set(metadata, "scores", self.scores);
        }
        set(metadata, "tokens", self.texts);
        set(metadata, "token_type", self.kinds);
    }
}

fn checked_id(text: &str, id: &Value, most: usize) -> Result<usize, Fault> {
    match id.as_u64().filter(|&id| id < most as u64) {
        Some(id) => Ok(id as usize),
        None => refuse!(Malformed, "token {text:?} has no id, or one far past all others"),
    }
}
