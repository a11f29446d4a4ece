//! Mapped memory, and the parts of it that tasks read and write.
//!
//! Anything may read. Only a [`Writer`] writes, each running task has exactly one, and what it lends is borrowed from it,
//! so a task never holds two mutable slices of the same bytes. What keeps tasks apart from each other is the promise of
//! [`Disjoint`], which each kind of phase makes in `disjoint.rs`.
#![allow(unsafe_code)]

mod disjoint;

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::Pod;
use flowg_ir::Bytes;
use memmap2::{MmapMut, MmapRaw};

use crate::Error;
pub(crate) use disjoint::Disjoint;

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

    /// Its first bytes.
    pub(crate) fn start(&self, len: usize) -> &[u8] {
        self.span().read(0, len)
    }

    #[inline]
    fn span(&self) -> Span<'_> {
        let (first, len) = match self {
            Self::Constant(bytes) => (bytes.as_ptr().cast_mut(), bytes.len()),
            Self::Mapped { map, start, len } => (map.as_mut_ptr().wrapping_add(*start), *len),
        };
        Span { first, len, buffer: PhantomData }
    }
}

/// Bytes of a buffer that may be read, not yet borrowed.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    first: *mut u8,
    len: usize,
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
        // SAFETY: the bytes lie in a live buffer, and `Disjoint` promises that no task writes them meanwhile.
        // The host writes only while it has borrowed the whole pool.
        unsafe { std::slice::from_raw_parts(self.first.add(start), len) }
    }

    pub(crate) fn address(self) -> usize {
        self.first.addr()
    }

    /// All of it, for a phase that writes none of it.
    pub(crate) fn whole(self) -> &'a [u8] {
        self.read(0, self.len)
    }
}

/// Bytes of a buffer that may be written, one part at a time.
pub(crate) struct Target<'a>(Span<'a>);

impl<'a> Target<'a> {
    #[inline(always)]
    pub(crate) fn bytes(&mut self, start: usize, len: usize) -> &mut [u8] {
        Target(self.0).into_bytes(start, len)
    }

    #[inline(always)]
    fn into_bytes(self, start: usize, len: usize) -> &'a mut [u8] {
        let Self(span) = self;
        assert!(len <= span.len && start <= span.len - len);
        // SAFETY: the bytes lie in a live, writable mapping. They are borrowed from a task's only `Writer`, and
        // `Disjoint` promises that nothing else reads or writes them meanwhile.
        unsafe { std::slice::from_raw_parts_mut(span.first.add(start), len) }
    }
}

/// The right of one task, or of the host between runs, to write.
pub(crate) struct Writer<'a>(&'a Memory);

impl<'a> Writer<'a> {
    #[inline]
    fn writable(&self, place: Place) -> Target<'a> {
        assert!(matches!(*self.0.buffers[place.buffer], Buffer::Mapped { .. }));
        Target(self.0.at(place))
    }

    #[inline]
    pub(crate) fn target(&mut self, place: Place) -> Target<'_> {
        self.writable(place)
    }

    /// Several places at once, which must not overlap.
    pub(crate) fn targets<const N: usize>(&mut self, places: [Option<Place>; N]) -> [Option<Target<'_>>; N] {
        for (index, place) in places.iter().flatten().enumerate() {
            assert!(places.iter().flatten().take(index).all(|earlier| !earlier.overlaps(*place)));
        }
        places.map(|place| place.map(|place| self.writable(place)))
    }

    #[inline]
    pub(crate) fn bytes(&mut self, place: Place, start: usize, len: usize) -> &mut [u8] {
        self.target(place).into_bytes(start, len)
    }

    /// All of a buffer, for as long as this writer would have lasted.
    pub(crate) fn into_buffer(self, buffer: usize) -> &'a mut [u8] {
        let len = self.0.buffers[buffer].len();
        self.writable(Place { buffer, start: 0, len }).into_bytes(0, len)
    }
}

/// Where a value lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) buffer: usize,
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Place {
    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.buffer == other.buffer
            && self.start.max(other.start) < (self.start + self.len).min(other.start + other.len)
    }
}

/// All the buffers of a machine. No buffer that has bytes is in two places.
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

    /// What one task on `thread` may write.
    ///
    /// # Safety
    /// Nothing else may use that thread's scratch memory meanwhile. All other writers that are alive, and all that reads,
    /// must belong to other tasks of the same [`Disjoint`] phase.
    pub(crate) unsafe fn lend(&self, thread: usize) -> (Writer<'_>, Scratch<'_>) {
        let own = &*self.scratch[thread];
        assert!(matches!(own, Buffer::Mapped { .. }));
        (Writer(self), Scratch(Target(own.span()).into_bytes(0, own.len())))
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
