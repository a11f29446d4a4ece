//! All that a job has generated so far, in the terms that every API shares.

use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use flowg_llm::Logprobs;
use flowg_llm::reply::Piece;

use super::job::{Finish, Update, Usage};

/// So many letters and digits that nobody can guess.
pub(super) fn random_id(length: usize) -> String {
    const DIGITS: &[u8] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let key = RandomState::new();
    (0..length).map(|place| char::from(DIGITS[(key.hash_one(place) % DIGITS.len() as u64) as usize])).collect()
}

#[derive(PartialEq)]
pub(super) enum Kind {
    Reasoning,
    Content,
    /// With the tool's name.
    Call(String),
}

/// A run of reasoning or of content, or one call, whose text is its arguments.
pub(super) struct Block {
    pub(super) kind: Kind,
    /// Each API puts a prefix of its own before it.
    pub(super) id: String,
    pub(super) text: String,
    /// Which of the choice's tokens have come with it.
    pub(super) tokens: Range<usize>,
}

/// What has happened to the block with this number. One block is open at a time.
pub(super) enum Change {
    Open(usize),
    Grow(usize, String),
    Close(usize),
}

#[derive(Default)]
pub(super) struct Choice {
    pub(super) blocks: Vec<Block>,
    pub(super) tokens: Vec<(u32, Logprobs)>,
    pub(super) prompt_logprobs: Vec<Logprobs>,
    pub(super) usage: Usage,
    pub(super) finish: Option<Finish>,
    has_begun: bool,
}

/// What an update has changed in a choice.
pub(super) struct Progress<'a> {
    pub(super) index: usize,
    pub(super) choice: &'a Choice,
    pub(super) is_first: bool,
    pub(super) changes: Vec<Change>,
    pub(super) tokens: &'a [(u32, Logprobs)],
}

impl Choice {
    fn add(&mut self, piece: Piece, changes: &mut Vec<Change>) {
        let (kind, text) = match piece {
            Piece::Reasoning(text) => (Some(Kind::Reasoning), text),
            Piece::Content(text) => (Some(Kind::Content), text),
            Piece::Call(name) => (Some(Kind::Call(name)), String::new()),
            Piece::Arguments(text) => (None, text),
        };
        let is_new =
            |kind: &Kind| matches!(kind, Kind::Call(_)) || self.blocks.last().is_none_or(|last| last.kind != *kind);
        if let Some(kind) = kind.filter(is_new) {
            changes.extend(self.blocks.len().checked_sub(1).map(Change::Close));
            changes.push(Change::Open(self.blocks.len()));
            self.blocks.push(Block {
                kind,
                id: random_id(24),
                text: String::new(),
                tokens: self.tokens.len()..self.tokens.len(),
            });
        }
        if let Some(last) = self.blocks.last_mut().filter(|_| !text.is_empty()) {
            last.text += &text;
            changes.push(Change::Grow(self.blocks.len() - 1, text));
        }
    }

    /// All of its text of one kind.
    pub(super) fn text(&self, kind: Kind) -> String {
        self.blocks.iter().filter(|block| block.kind == kind).map(|block| block.text.as_str()).collect()
    }

    pub(super) fn has_calls(&self) -> bool {
        self.blocks.iter().any(|block| matches!(block.kind, Kind::Call(_)))
    }

    /// Whether a limit has ended it.
    pub(super) fn is_cut(&self) -> bool {
        matches!(self.finish, Some(Finish::Length | Finish::Context))
    }
}

pub(super) struct Transcript {
    /// The name of the model.
    pub(super) model: String,
    pub(super) id: String,
    pub(super) created: u64,
    pub(super) choices: Vec<Choice>,
    copies: usize,
    unfinished: usize,
}

impl Transcript {
    pub(super) fn new(model: &str, choices: usize, copies: usize) -> Self {
        let (model, id, created) = (model.into(), random_id(32), crate::now());
        Self {
            model,
            id,
            created,
            choices: (0..choices).map(|_| Choice::default()).collect(),
            copies,
            unfinished: choices,
        }
    }

    /// Takes an update, and shows `look` what it has changed.
    pub(super) fn apply(&mut self, update: Update, look: impl FnOnce(&Self, Progress<'_>)) {
        let (index, mut changes) = (update.choice, Vec::new());
        let choice = &mut self.choices[index];
        update.pieces.into_iter().for_each(|piece| choice.add(piece, &mut changes));
        if update.finish.is_some() {
            changes.extend(choice.blocks.len().checked_sub(1).map(Change::Close));
            self.unfinished -= 1;
        }
        let (known, is_first) = (choice.tokens.len(), !std::mem::replace(&mut choice.has_begun, true));
        choice.tokens.extend(update.tokens);
        if let Some(last) = choice.blocks.last_mut() {
            last.tokens.end = choice.tokens.len();
        }
        choice.prompt_logprobs.extend(update.prompt_logprobs);
        (choice.usage, choice.finish) = (update.usage, update.finish);
        let choice = &self.choices[index];
        look(self, Progress { index, choice, is_first, changes, tokens: &choice.tokens[known..] });
    }

    pub(super) fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    /// Of all choices. A prompt counts once, however many copies it has, and the times are the longest.
    pub(super) fn usage(&self) -> Usage {
        let mut total = Usage::default();
        for (index, Choice { usage, .. }) in self.choices.iter().enumerate() {
            if index.is_multiple_of(self.copies) {
                (total.prompt, total.cached) = (total.prompt + usage.prompt, total.cached + usage.cached);
            }
            (total.generated, total.reasoning) = (total.generated + usage.generated, total.reasoning + usage.reasoning);
            (total.prefill, total.decode) = (total.prefill.max(usage.prefill), total.decode.max(usage.decode));
        }
        total
    }
}
