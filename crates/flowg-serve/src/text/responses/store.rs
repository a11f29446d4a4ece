//! The latest responses, which a later request of the same party may go on from. They are kept in memory alone.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde_json::value::RawValue;

const MAX_RESPONSES: usize = 4096;
const MAX_BYTES: usize = 128 << 20;

/// An item of a chat, as the input of a request would have it.
pub(super) type Item = Arc<RawValue>;

pub(super) struct Stored {
    pub(super) party: blake3::Hash,
    pub(super) id: String,
    /// As it was answered.
    pub(super) response: String,
    /// All that came before its output, so that it does not depend on older responses being kept.
    pub(super) input: Vec<Item>,
    /// By their ids.
    pub(super) output: Vec<(String, Item)>,
}

impl Stored {
    pub(super) fn items(&self) -> impl Iterator<Item = &Item> {
        self.input.iter().chain(self.output.iter().map(|(_, item)| item))
    }
}

/// Each with its bytes, the oldest first. Items that responses share count for each.
#[derive(Default)]
pub(in crate::text) struct Store(Mutex<VecDeque<(Arc<Stored>, usize)>>);

impl Store {
    fn all(&self) -> MutexGuard<'_, VecDeque<(Arc<Stored>, usize)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn keep(&self, stored: Stored) {
        let size = stored.response.len() + stored.items().map(|item| item.get().len()).sum::<usize>();
        let mut all = self.all();
        all.push_back((stored.into(), size));
        let mut total: usize = all.iter().map(|(_, size)| size).sum();
        while total > MAX_BYTES || all.len() > MAX_RESPONSES {
            total -= all.pop_front().map_or(total, |(_, size)| size);
        }
    }

    /// The responses of a party, the newest first.
    pub(super) fn of(&self, party: &blake3::Hash) -> Vec<Arc<Stored>> {
        self.all().iter().rev().map(|(stored, _)| stored).filter(|stored| stored.party == *party).cloned().collect()
    }

    pub(super) fn find(&self, party: &blake3::Hash, id: &str) -> Option<Arc<Stored>> {
        self.of(party).into_iter().find(|stored| stored.id == id)
    }

    pub(super) fn forget(&self, id: &str) {
        self.all().retain(|(stored, _)| stored.id != id);
    }
}
