//! The loops of each kind of group, cut into tasks. All sizes are known here, and nothing is allocated in a task.

pub(crate) mod attention;
pub(crate) mod block;
pub(crate) mod doubles;
pub(crate) mod each;
pub(crate) mod experts;
pub(crate) mod fold;
pub(crate) mod line;
pub(crate) mod matmul;
pub(crate) mod operand;
pub(crate) mod radix;
pub(crate) mod recurrence;
pub(crate) mod scan;
pub(crate) mod tally;
pub(crate) mod write;

use std::ops::Range;

use crate::expr::{CHUNK, Run};

/// The fewest elements that are worth handing to another thread.
const LEAST_WORK: usize = 4096;
/// Tasks for each thread, so that one that falls behind can be helped.
const TASKS_PER_THREAD: usize = 4;

/// Items in tasks of equal size.
#[derive(Clone, Copy)]
pub(crate) struct Cut {
    count: usize,
    each: usize,
}

impl Cut {
    pub(crate) fn by(count: usize, each: usize) -> Self {
        Self { count, each: each.max(1) }
    }

    /// For items of so many elements.
    pub(crate) fn new(count: usize, elements: usize, threads: usize) -> Self {
        Self::by(count, count.div_ceil(threads * TASKS_PER_THREAD).max(LEAST_WORK.div_ceil(elements.max(1))))
    }

    pub(crate) fn count(self) -> usize {
        self.count
    }

    pub(crate) fn tasks(self) -> usize {
        self.count.div_ceil(self.each)
    }

    pub(crate) fn range(self, task: usize) -> Range<usize> {
        task * self.each..self.count.min((task + 1) * self.each)
    }
}

/// Lines of one length, each in pieces that do not depend on the number of threads.
#[derive(Clone, Copy)]
pub(crate) struct Pieces {
    pub(crate) lines: usize,
    pub(crate) of_line: Cut,
}

impl Pieces {
    /// Pieces have at least `least` elements, and a line has at most `most` of them.
    pub(crate) fn new(lines: usize, len: usize, least: usize, most: usize) -> Self {
        Self { lines, of_line: Cut::by(len, len.div_ceil(most).max(least).next_multiple_of(CHUNK)) }
    }

    pub(crate) fn count(self) -> usize {
        self.lines * self.of_line.tasks()
    }

    /// The pieces of the same line as this one.
    pub(crate) fn beside(self, piece: usize) -> Range<usize> {
        let first = piece - piece % self.of_line.tasks();
        first..first + self.of_line.tasks()
    }

    pub(crate) fn line_start(self, piece: usize) -> usize {
        piece / self.of_line.tasks() * self.of_line.count
    }

    /// A piece's positions among all lines, a register at a time.
    pub(crate) fn runs(self, piece: usize) -> impl Iterator<Item = Run> {
        let within = self.of_line.range(piece % self.of_line.tasks());
        parts(within, CHUNK).map(move |part| Run { start: self.line_start(piece) + part.start, len: part.len() })
    }
}

/// `range` in parts of at most `most`.
pub(crate) fn parts(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(most).map(move |start| start..range.end.min(start + most))
}
