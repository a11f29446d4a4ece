//! Numbered pieces of a device's state, which several sequences may hold at once.

/// Pages, or the rows of the state that each sequence has outside pages.
#[derive(Clone)]
pub(super) struct Pool {
    /// How many sequences hold each piece.
    holders: Vec<u32>,
    /// Those that nobody holds, the next one last.
    free: Vec<u32>,
    /// The size of each, and how many there are at the least and at the most.
    piece_bytes: u64,
    pub(super) least: usize,
    pub(super) most: usize,
}

impl Pool {
    pub(super) fn new(piece_bytes: u64, least: usize, most: usize) -> Self {
        let mut pool = Self { holders: Vec::new(), free: Vec::new(), piece_bytes, least, most };
        pool.grow(least);
        pool
    }

    pub(super) fn len(&self) -> usize {
        self.holders.len()
    }

    pub(super) fn free(&self) -> usize {
        self.free.len()
    }

    pub(super) fn bytes(&self, pieces: usize) -> u64 {
        self.piece_bytes.saturating_mul(pieces as u64)
    }

    pub(super) fn grow(&mut self, len: usize) {
        self.free.splice(..0, (self.len() as u32..len as u32).rev());
        self.holders.resize(len, 0);
    }

    /// An empty pool of this one's kind.
    pub(super) fn emptied(&self, len: usize) -> Self {
        Self { least: self.least, ..Self::new(self.piece_bytes, len, self.most) }
    }

    pub(super) fn take(&mut self) -> u32 {
        let piece = self.free.pop().expect("room has been made");
        self.holders[piece as usize] = 1;
        piece
    }

    pub(super) fn share(&mut self, piece: u32) {
        self.holders[piece as usize] += 1;
    }

    pub(super) fn is_shared(&self, piece: u32) -> bool {
        self.holders[piece as usize] > 1
    }

    pub(super) fn release(&mut self, piece: u32) {
        self.holders[piece as usize] -= 1;
        if self.holders[piece as usize] == 0 {
            self.free.push(piece);
        }
    }
}
