//! The initial bytes of a Heap buffer, produced on demand so that the host never holds a second copy.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use flowg_ir::Bytes;

use super::Layout;
use super::repack::Repacker;

/// What a Heap buffer holds.
#[derive(Clone)]
pub struct Contents {
    source: Bytes,
    repacker: Option<Arc<Repacker>>,
    /// The part of the whole image that it stands for.
    window: Range<u64>,
}

/// Equal contents have the same bytes on the device.
impl PartialEq for Contents {
    fn eq(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|contents| contents.repacker.as_deref().map(Repacker::layout));
        (own, &self.window) == (others, &other.window)
            && (std::ptr::eq(&*self.source, &*other.source) || self.source == other.source)
    }
}

impl Contents {
    /// Bytes that go to the device as they are.
    pub fn raw(source: Bytes) -> Self {
        Self { window: 0..source.len() as u64, source, repacker: None }
    }

    pub(crate) fn packed(source: Bytes, layout: Layout) -> Self {
        Self { source, window: 0..layout.bytes(), repacker: Some(Arc::new(Repacker::new(layout))) }
    }

    /// The size on the device.
    pub fn len(&self) -> u64 {
        self.window.end - self.window.start
    }

    /// A part of it, for a device that cannot hold it in one buffer.
    ///
    /// # Panics
    /// If the range passes the end.
    #[must_use]
    pub fn slice(&self, range: Range<u64>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len());
        Self { window: self.window.start + range.start..self.window.start + range.end, ..self.clone() }
    }

    /// Whether there is nothing to upload.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// [`fill`](Self::fill) is fastest in multiples of this many bytes.
    pub fn granule(&self) -> u64 {
        self.repacker.as_ref().map_or(1, |repacker| repacker.layout().tile_bytes.max(1).into())
    }

    /// Writes the device's bytes from `offset` on. Separate ranges may be filled from several threads.
    ///
    /// # Panics
    /// If the range passes the end.
    pub fn fill(&self, offset: u64, out: &mut [u8]) {
        assert!(offset + out.len() as u64 <= self.len());
        let (start, granule) = (self.window.start + offset, self.granule());
        let (skipped, whole) = ((start % granule) as usize, |bytes: usize| bytes.next_multiple_of(granule as usize));
        if skipped == 0 && whole(out.len()) == out.len() {
            return self.fill_granules(start, out);
        }
        let mut granules = vec![0; whole(skipped + out.len())];
        self.fill_granules(start - skipped as u64, &mut granules);
        out.copy_from_slice(&granules[skipped..][..out.len()]);
    }

    fn fill_granules(&self, offset: u64, out: &mut [u8]) {
        let granule = self.granule() as usize;
        let out = match &self.repacker {
            Some(repacker) => repacker.book(offset, out),
            None => out,
        };
        if out.is_empty() {
            return;
        }
        let per_granule = self.repacker.as_ref().map_or(1, |repacker| repacker.source_bytes());
        let start = offset as usize / granule * per_granule;
        let range = start..self.source.len().min(start + out.len() / granule * per_granule);
        let source = &self.source[range.clone()];
        match &self.repacker {
            None => out.copy_from_slice(source),
            Some(repacker) => {
                source
                    .chunks(per_granule)
                    .zip(out.chunks_mut(granule))
                    .for_each(|(rows, tile)| repacker.tile(rows, tile));
            }
        }
        self.source.release(range);
    }
}

impl fmt::Debug for Contents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Contents").field("len", &self.len()).finish_non_exhaustive()
    }
}
