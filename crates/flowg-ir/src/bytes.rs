//! Shared immutable bytes, in memory or mapped from a file.
#![allow(unsafe_code)]

use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use crate::Result;
use crate::mapping::{self, Contents, Mapping};

enum Storage {
    Owned(Vec<u8>),
    Lent(Arc<dyn AsRef<[u8]> + Send + Sync>),
    Mapped(Mapping),
}

/// A view of a vector or of a mapped file. Cloning and slicing copy nothing.
#[derive(Clone)]
pub struct Bytes {
    storage: Arc<Storage>,
    range: Range<usize>,
}

impl Bytes {
    /// Maps a whole file, read-only, or reads a small one. If a mapped file is then rewritten in place or cut short, its
    /// views stay readable but hold other bytes, and flowg's loaders and sessions fail with its name.
    pub fn map(path: impl AsRef<Path>) -> Result<Self> {
        crate::files::note_input(path.as_ref());
        Ok(match mapping::open(path.as_ref())? {
            Contents::Read(bytes) => bytes.into(),
            Contents::Mapped(file) => Self { range: 0..file.map.len(), storage: Arc::new(Storage::Mapped(file)) },
        })
    }

    pub(crate) fn mapping(&self) -> Option<&Mapping> {
        if let Storage::Mapped(file) = &*self.storage { Some(file) } else { None }
    }

    /// A view of memory that `owner` holds, and does not change while the view lives.
    #[doc(hidden)]
    pub fn lent(owner: Arc<dyn AsRef<[u8]> + Send + Sync>) -> Self {
        Self { range: 0..(*owner).as_ref().len(), storage: Arc::new(Storage::Lent(owner)) }
    }

    /// The bytes, which are copied unless this is the only view of a whole vector.
    pub(crate) fn into_vec(mut self) -> Vec<u8> {
        match Arc::get_mut(&mut self.storage) {
            Some(Storage::Owned(bytes)) if bytes.len() == self.range.len() => std::mem::take(bytes),
            _ => self.to_vec(),
        }
    }

    /// A part of this view.
    ///
    /// # Panics
    /// If the range is out of bounds, as indexing a slice does.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let len = self[range.clone()].len();
        let start = self.range.start + range.start;
        Self { storage: self.storage.clone(), range: start..start + len }
    }

    /// Advises the system that a range of a mapped file need not stay resident. It stays readable.
    #[doc(hidden)]
    #[cfg_attr(not(unix), expect(unused_variables))]
    pub fn release(&self, range: Range<usize>) {
        #[cfg(unix)]
        if let Some(Mapping { map, .. }) = self.mapping().filter(|_| range.start < range.end.min(self.len())) {
            let (start, len) = (self.range.start + range.start, range.end.min(self.len()) - range.start);
            // SAFETY: the range lies inside a shared read-only file mapping, whose dropped pages are
            // read again from the file, so no borrower sees a change.
            let _ = unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, len) };
        }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), storage: Arc::new(Storage::Owned(bytes)) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.storage {
            Storage::Owned(bytes) => &bytes[self.range.clone()],
            Storage::Lent(owner) => &(**owner).as_ref()[self.range.clone()],
            Storage::Mapped(file) => &file.map[self.range.clone()],
        }
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl PartialEq for Bytes {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Bytes {}

impl std::fmt::Debug for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "<{} bytes>", self.len())
    }
}
