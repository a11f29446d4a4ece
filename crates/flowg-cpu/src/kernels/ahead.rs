//! Memory that will be needed soon. A kernel asks for it a little at a time, while its arithmetic hides the wait.

use crate::memory::LINE;
use crate::simd::Simd;

/// The most lines in an iteration: about as many as a core can wait for at once.
const MOST_AT_ONCE: usize = 16;

/// The addresses of cache lines.
#[derive(Default)]
pub(crate) struct Ahead<'a> {
    lines: &'a mut [usize],
    count: usize,
    asked: usize,
    /// Sixteenths of a line: for each iteration, and so far.
    rate: usize,
    due: usize,
}

impl<'a> Ahead<'a> {
    /// What does not fit in `room` is left out.
    pub(crate) fn new(room: &'a mut [usize]) -> Self {
        Self { lines: room, ..Self::default() }
    }

    #[inline]
    pub(crate) fn add(&mut self, address: usize, bytes: usize) {
        let room = &mut self.lines[self.count..];
        let len = (address % LINE + bytes).div_ceil(LINE).min(room.len());
        room[..len].iter_mut().enumerate().for_each(|(i, line)| *line = address + i * LINE);
        self.count += len;
    }

    /// Spreads the lines evenly over so many calls of [`Ahead::ask`].
    pub(crate) fn over(self, iterations: usize) -> Self {
        Self { rate: (16 * self.count).div_ceil(iterations.max(1)).min(16 * MOST_AT_ONCE), ..self }
    }

    #[inline(always)]
    pub(super) fn ask<S: Simd>(&mut self, s: S) {
        self.due += self.rate;
        let end = (self.due / 16).min(self.count);
        for &line in self.lines.get(self.asked..end).unwrap_or_default() {
            s.prefetch(line);
        }
        self.asked = end;
    }
}
