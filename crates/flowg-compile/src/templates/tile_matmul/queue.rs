//! Steps that were fetched and are not yet staged, in registers that last from one iteration of a loop to the next.

use crate::kernel::{Val, Var};

pub(super) struct Queue<'k> {
    /// None if only one step ever waits, which it then does within an iteration.
    registers: Vec<Vec<Var<'k>>>,
    only: Vec<Val<'k>>,
    pushed: usize,
    popped: usize,
}

impl<'k> Queue<'k> {
    /// With room for `len` steps that are like `like`.
    pub(super) fn new(like: &[Val<'k>], len: u32) -> Self {
        let room = |words: &Val<'k>| words.k.var(words.k.constant(words.ty(), 0));
        let registers = (0..len).filter(|_| len > 1).map(|_| like.iter().map(room).collect()).collect();
        Self { registers, only: Vec::new(), pushed: 0, popped: 0 }
    }

    pub(super) fn push(&mut self, fetched: Vec<Val<'k>>) {
        match self.pushed.checked_rem(self.registers.len()) {
            Some(at) => self.registers[at].iter().zip(fetched).for_each(|(var, words)| var.set(words)),
            None => self.only = fetched,
        }
        self.pushed += 1;
    }

    pub(super) fn pop(&mut self) -> Vec<Val<'k>> {
        self.popped += 1;
        match (self.popped - 1).checked_rem(self.registers.len()) {
            Some(at) => self.registers[at].iter().map(|var| var.get()).collect(),
            None => std::mem::take(&mut self.only),
        }
    }
}
