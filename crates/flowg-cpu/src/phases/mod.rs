//! The loops of each kind of group, cut into tasks. All sizes are known here, and nothing is allocated in a task.

pub(crate) mod attention;
pub(crate) mod block;
pub(crate) mod experts;
pub(crate) mod fold;
pub(crate) mod line;
pub(crate) mod operand;
pub(crate) mod product;
pub(crate) mod recurrence;
pub(crate) mod write;

use std::ops::Range;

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

/// `range` in parts of at most `most`.
pub(crate) fn parts(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(most).map(move |start| start..range.end.min(start + most))
}
