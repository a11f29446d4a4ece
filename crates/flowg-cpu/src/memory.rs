//! Mapped memory, and the parts of it that tasks read and write.
//!
//! The borrow checker cannot see what keeps those parts apart, so every [`Phase`](crate::pool::Phase) must: what one of
//! its tasks writes, no other of them reads or writes. The pool orders phases, and the host waits for all of them.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use flowg_ir::Bytes;
use memmap2::{MmapMut, MmapRaw};

use crate::Error;

/// A cache line, and the size of a vector.
pub(crate) const LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

pub(crate) enum Buffer {
    Constant(Bytes),
    Mapped { map: MmapRaw, start: usize, len: usize },
}

impl Buffer {
    /// Zeros, which cost nothing until they are touched. If all of them will be, they come in huge pages.
    pub(crate) fn zeroed(name: &str, len: usize, fully_used: bool) -> Result<Arc<Self>, Error> {
        let is_huge = fully_used && len >= HUGE_PAGE;
        let map = MmapMut::map_anon(len.saturating_add(if is_huge { HUGE_PAGE } else { LINE }))
            .map_err(|_| Error::Memory { name: name.into(), bytes: len as u64 })?;
        #[cfg(target_os = "linux")]
        let _ = map.advise(if is_huge { memmap2::Advice::HugePage } else { memmap2::Advice::NoHugePage });
        let start = if is_huge { map.as_ptr().addr().wrapping_neg() % HUGE_PAGE } else { 0 };
        Ok(Arc::new(Self::Mapped { map: map.into(), start, len }))
    }

    pub(crate) fn len(&self) -> usize {
        self.span().len
    }

    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        let (first, len, writable) = match self {
            Self::Constant(bytes) => (bytes.as_ptr().cast_mut(), bytes.len(), false),
            Self::Mapped { map, start, len } => (map.as_mut_ptr().wrapping_add(*start), *len, true),
        };
        Span { first, len, writable, buffer: PhantomData }
    }
}

/// Bytes of a buffer, not yet borrowed.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    first: *mut u8,
    len: usize,
    writable: bool,
    buffer: PhantomData<&'a Buffer>,
}

impl<'a> Span<'a> {
    #[inline]
    fn from(self, start: usize) -> Self {
        assert!(start <= self.len);
        Self { first: self.first.wrapping_add(start), len: self.len - start, ..self }
    }

    #[inline(always)]
    pub(crate) fn read(self, start: usize, len: usize) -> &'a [u8] {
        assert!(len <= self.len && start <= self.len - len);
        // SAFETY: the bytes lie in a live buffer, and by this module's rule nothing writes them meanwhile.
        unsafe { std::slice::from_raw_parts(self.first.add(start), len) }
    }

    pub(crate) fn address(self) -> usize {
        self.first.addr()
    }

    /// All of it, for a phase that writes none of it.
    pub(crate) fn whole(self) -> &'a [u8] {
        self.read(0, self.len)
    }

    #[inline(always)]
    pub(crate) fn write(self, start: usize, len: usize) -> &'a mut [u8] {
        assert!(self.writable && len <= self.len && start <= self.len - len);
        // SAFETY: the bytes lie in a live, writable mapping, and by this module's rule they are this task's alone.
        unsafe { std::slice::from_raw_parts_mut(self.first.add(start), len) }
    }
}

/// Where a value lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) buffer: usize,
    pub(crate) start: usize,
    pub(crate) len: usize,
}

/// All the buffers of a machine.
#[derive(Clone)]
pub(crate) struct Memory {
    pub(crate) buffers: Vec<Arc<Buffer>>,
    /// One for each thread.
    pub(crate) scratch: Vec<Arc<Buffer>>,
}

impl Memory {
    #[inline]
    pub(crate) fn at(&self, place: Place) -> Span<'_> {
        let rest = self.buffers[place.buffer].span().from(place.start);
        assert!(place.len <= rest.len);
        Span { len: place.len, ..rest }
    }

    pub(crate) fn scratch(&self, thread: usize) -> Scratch<'_> {
        let span = self.scratch[thread].span();
        Scratch(span.write(0, span.len))
    }
}

/// A thread's own memory, used as a stack. It holds what its last user left.
pub(crate) struct Scratch<'a>(&'a mut [u8]);

impl<'a> Scratch<'a> {
    #[inline]
    pub(crate) fn take<T: Pod>(&mut self, count: usize) -> &'a mut [T] {
        let bytes = count * size_of::<T>();
        let (taken, rest) = std::mem::take(&mut self.0).split_at_mut(bytes.next_multiple_of(LINE));
        self.0 = rest;
        bytemuck::cast_slice_mut(&mut taken[..bytes])
    }

    /// What is left, for as long as the borrow lasts.
    #[inline]
    pub(crate) fn rest(&mut self) -> Scratch<'_> {
        Scratch(self.0)
    }
}
