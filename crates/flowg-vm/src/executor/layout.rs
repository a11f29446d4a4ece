//! Packing the buffers of a region into allocations.

use flowg_compile::BUFFER_ALIGNMENT;

/// The room that a buffer takes: kernels may read up to the next aligned address past its end.
pub(crate) fn padded(bytes: u64) -> u64 {
    (bytes - bytes % BUFFER_ALIGNMENT).saturating_add(BUFFER_ALIGNMENT)
}

/// Where a buffer of the plan lies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Place {
    pub(crate) buffer: usize,
    pub(crate) block: usize,
    pub(crate) offset: u64,
    pub(crate) bytes: u64,
}

#[derive(Default)]
pub(crate) struct Layout {
    /// The size of each allocation.
    pub(crate) blocks: Vec<u64>,
    pub(crate) places: Vec<Place>,
}

impl Layout {
    /// Packs `(buffer, bytes)` in order. A block passes `block_bytes` only to hold a single larger buffer.
    pub(crate) fn new(buffers: impl IntoIterator<Item = (usize, u64)>, block_bytes: u64) -> Self {
        let mut layout = Self::default();
        layout.extend(buffers, block_bytes);
        layout
    }

    /// Packs more buffers.
    pub(crate) fn extend(&mut self, buffers: impl IntoIterator<Item = (usize, u64)>, block_bytes: u64) {
        for (buffer, bytes) in buffers {
            if self.blocks.last().is_none_or(|used| used.saturating_add(padded(bytes)) > block_bytes) {
                self.blocks.push(0);
            }
            let block = self.blocks.len() - 1;
            self.places.push(Place { buffer, block, offset: self.blocks[block], bytes });
            self.blocks[block] += padded(bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_are_aligned_padded_and_disjoint_past_4_gib() {
        let mut seed = 1u64;
        let sizes = std::iter::repeat_with(|| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) >> (seed >> 20 & 31)
        });
        let layout = Layout::new(sizes.take(500).enumerate(), 1 << 30);
        assert!(layout.blocks.iter().sum::<u64>() > 4 << 30);
        for (index, place) in layout.places.iter().enumerate() {
            let next = layout.places.get(index + 1).filter(|next| next.block == place.block);
            let end = next.map_or(layout.blocks[place.block], |next| next.offset);
            assert_eq!((place.offset % BUFFER_ALIGNMENT, end % BUFFER_ALIGNMENT), (0, 0));
            assert!(place.offset + place.bytes < end);
            assert!(end <= 1 << 30 || place.offset == 0);
        }
    }
}
