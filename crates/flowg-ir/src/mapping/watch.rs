//! The files that a piece of work depends on.

use std::cell::RefCell;
use std::sync::Arc;

use super::Status;
use crate::{Bytes, Error, Result};

thread_local! {
    /// One for each call of [`Watch::during`] that this thread is in.
    static OPEN: RefCell<Vec<Watch>> = const { RefCell::new(Vec::new()) };
}

pub(super) fn enter(file: &Arc<Status>) {
    OPEN.with_borrow_mut(|open| open.iter_mut().for_each(|watch| watch.0.push(file.clone())));
}

/// Closes the innermost scope, even if its work panics.
struct Scope;

impl Drop for Scope {
    fn drop(&mut self) {
        OPEN.with_borrow_mut(Vec::pop);
    }
}

/// Some mapped files. What was computed from them is right if a check made afterwards passes.
#[derive(Clone, Default)]
pub struct Watch(Vec<Arc<Status>>);

impl Watch {
    /// The files behind these bytes.
    pub fn of<'a>(views: impl IntoIterator<Item = &'a Bytes>) -> Self {
        let mut files: Vec<_> = views.into_iter().filter_map(|view| Some(view.mapping()?.status.clone())).collect();
        files.sort_unstable_by_key(Arc::as_ptr);
        files.dedup_by_key(|file| Arc::as_ptr(file));
        Self(files)
    }

    /// Fails with the name of a file that has changed while it was mapped. It costs a system call for each that still is.
    pub fn check(&self) -> Result<()> {
        self.0.iter().try_for_each(|file| file.check())
    }

    /// Does `work`, and gives its result with these files and those that this thread mapped meanwhile. If one of them has
    /// changed, that is the error, since it explains any other.
    pub fn during<T, E: From<Error>>(&self, work: impl FnOnce() -> Result<T, E>) -> Result<(T, Self), E> {
        OPEN.with_borrow_mut(|open| open.push(self.clone()));
        let _scope = Scope;
        let outcome = work();
        let all = Self::current();
        all.check()?;
        Ok((outcome?, all))
    }

    /// The files so far of the innermost [`Watch::during`] on this thread, for work that publishes a result before it ends.
    pub fn current() -> Self {
        OPEN.with_borrow(|open| open.last().cloned().unwrap_or_default())
    }
}
