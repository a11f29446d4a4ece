//! Memory that both the host and a device touch. Borrows are checked at run time, as a `RefCell`'s are.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::{Mutex, PoisonError};

use super::{Block, Buffer, Span};

/// The ways to use a mapping. Each excludes the others, and `Write` also itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    Read,
    Write,
    /// A device may be at work on it, and the host takes single words atomically.
    Device,
}

pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// The present use, and how many have it.
    users: Mutex<(Use, usize)>,
}

// SAFETY: every way to the bytes goes through `users`.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// # Safety
    /// `start` is aligned to a word, and is the only way to `len` bytes that stay valid while the mapping lives.
    pub(crate) unsafe fn new(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, users: Mutex::new((Use::Read, 0)) }
    }

    /// For a driver, which may touch the bytes between a submit and its wait.
    pub(crate) fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    fn users(&self) -> std::sync::MutexGuard<'_, (Use, usize)> {
        self.users.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether a [`View`] of it lives.
    pub(crate) fn is_viewed(&self) -> bool {
        matches!(*self.users(), (Use::Read, 1..))
    }
}

/// One use of a mapped block, which ends when this is dropped.
pub(super) struct Borrow(Block);

impl Borrow {
    /// # Panics
    /// If the block is not mapped, or is in another use.
    pub(super) fn new(block: &Block, wanted: Use) -> Self {
        let mut users = block.mapping().expect("the block is mapped").users();
        assert!(users.1 == 0 || users.0 == wanted && wanted != Use::Write, "the mapped block is in another use");
        *users = (wanted, users.1 + 1);
        Self(block.clone())
    }

    fn mapping(&self) -> &Mapping {
        self.0.mapping().expect("the block is mapped")
    }
}

impl Drop for Borrow {
    fn drop(&mut self) {
        self.mapping().users().1 -= 1;
    }
}

/// The bytes of a mapped block, which nothing changes while this lives.
pub(crate) struct View(Borrow);

impl View {
    pub(crate) fn new(block: &Block) -> Self {
        Self(Borrow::new(block, Use::Read))
    }

    /// Lends `change` the bytes of a mapped block that is in no other use.
    pub(crate) fn write<T>(block: &Block, change: impl FnOnce(&mut [u8]) -> T) -> T {
        let borrow = Borrow::new(block, Use::Write);
        let mapping = borrow.mapping();
        // SAFETY: the bytes are valid, and the borrow is the only one until it is dropped, after the call.
        change(unsafe { std::slice::from_raw_parts_mut(mapping.start(), mapping.len) })
    }
}

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        let mapping = self.0.mapping();
        // SAFETY: the bytes are valid, and while the borrow lives there are only other readers.
        unsafe { std::slice::from_raw_parts(mapping.start(), mapping.len) }
    }
}

/// Lends `visit` the whole words of a mapped span, which a device may be writing.
pub(crate) fn words<T>(span: &Span, visit: impl FnOnce(&[AtomicU32]) -> T) -> T {
    let borrow = Borrow::new(&span.block, Use::Device);
    let (mapping, range) = (borrow.mapping(), span.range());
    assert!(range.start.is_multiple_of(4) && range.start <= range.end && range.end <= mapping.len);
    // SAFETY: the words lie aligned in the mapping, of which no plain slice exists while the borrow lives.
    visit(unsafe { std::slice::from_raw_parts(mapping.start().add(range.start).cast(), range.len() / 4) })
}

/// Host memory for a driver that has none of its own.
pub(crate) struct HeapBuffer {
    mapping: Mapping,
    /// It owns what the mapping points to, and is not touched again.
    _words: Vec<u32>,
}

impl HeapBuffer {
    #[cfg_attr(not(any(feature = "wasm", feature = "webgpu", test)), expect(dead_code))]
    pub(crate) fn new(bytes: u64) -> Self {
        let mut words = vec![0u32; bytes.div_ceil(4) as usize];
        let start = NonNull::new(words.as_mut_ptr()).expect("a vector's pointer is not null").cast();
        // SAFETY: the vector's elements do not move with it, and live as long as the mapping beside it.
        Self { mapping: unsafe { Mapping::new(start, bytes as usize) }, _words: words }
    }
}

impl Buffer for HeapBuffer {
    fn bytes(&self) -> u64 {
        self.mapping.len as u64
    }

    fn mapping(&self) -> Option<&Mapping> {
        Some(&self.mapping)
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::Arc;

    use super::*;

    #[test]
    fn a_view_excludes_writers_and_the_device() {
        let block: Block = Arc::new(HeapBuffer::new(8));
        View::write(&block, |bytes| bytes[4] = 7);
        let view = View::new(&block);
        assert!(catch_unwind(AssertUnwindSafe(|| View::write(&block, |_| ()))).is_err());
        assert!(catch_unwind(AssertUnwindSafe(|| words(&Span::whole(&block), |_| ()))).is_err());
        assert_eq!(view.as_ref()[4], 7);
        drop(view);
        assert_eq!(words(&Span::new(&block, 4, 4), |words| words.len()), 1);
    }
}
