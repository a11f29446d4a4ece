//! Which files a piece of work has read. A model's shards, external data and imports are known only to its reader.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

thread_local! {
    static RECORDED: RefCell<Option<BTreeSet<PathBuf>>> = const { RefCell::new(None) };
}

pub(crate) fn note_input(path: &Path) {
    RECORDED.with_borrow_mut(|recorded| {
        if let Some(recorded) = recorded {
            recorded.extend(path.canonicalize());
        }
    });
}

/// Runs `work`, and gives the canonical path of each file that it has mapped on this thread. Calls may nest.
pub fn recording_inputs<T>(work: impl FnOnce() -> T) -> (T, BTreeSet<PathBuf>) {
    let outer = RECORDED.replace(Some(BTreeSet::new()));
    let result = work();
    let own = RECORDED.take().unwrap_or_default();
    RECORDED.set(outer.map(|outer| &outer | &own));
    (result, own)
}

/// What the innermost [`recording_inputs`] has recorded so far.
pub fn inputs() -> BTreeSet<PathBuf> {
    RECORDED.with_borrow(|recorded| recorded.clone().unwrap_or_default())
}
