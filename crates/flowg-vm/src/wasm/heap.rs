//! First-fit allocation in a range of addresses.

use std::collections::BTreeMap;
use std::ops::Range;

/// The end of each free range, by its start. No two touch.
pub(super) struct Heap(BTreeMap<u64, u64>);

impl Heap {
    pub(super) fn new(range: Range<u64>) -> Self {
        Self([(range.start, range.end)].into())
    }

    /// The start of `bytes` that are now taken.
    pub(super) fn take(&mut self, bytes: u64) -> Option<u64> {
        let (&start, &end) = self.0.iter().find(|&(start, end)| end - start >= bytes)?;
        self.0.remove(&start);
        if start + bytes < end {
            self.0.insert(start + bytes, end);
        }
        Some(start)
    }

    pub(super) fn give(&mut self, range: Range<u64>) {
        let end = self.0.remove(&range.end).unwrap_or(range.end);
        let before = self.0.range(..range.start).next_back().filter(|&(_, &end)| end == range.start);
        self.0.insert(before.map_or(range.start, |(&start, _)| start), end);
    }

    pub(super) fn free_bytes(&self) -> u64 {
        self.0.iter().map(|(start, end)| end - start).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_join() {
        let mut heap = Heap::new(10..40);
        assert_eq!([10, 10, 10, 1].map(|bytes| heap.take(bytes)), [Some(10), Some(20), Some(30), None]);
        [10..20, 30..40].into_iter().for_each(|range| heap.give(range));
        assert_eq!((heap.take(20), heap.free_bytes()), (None, 20));
        heap.give(20..30);
        assert_eq!(heap.take(30), Some(10));
    }
}
