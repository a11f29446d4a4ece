//! Branches, loops and measured sizes on a GPU.
//!
//! Every block but the first starts with a kernel of one thread. It decides whether the block that ran last leads
//! here, and writes the group counts of this block's steps, or zeros. Steps of sizes that were measured take their
//! scalars from it too. [`crate::Steering`] describes the words that the host reads.

use std::cell::RefCell;

use flowg_ir::{Dim, DimOp};

use crate::Steering;
use crate::kernel::{Access, Builder, Kernel, Ty, Val};
use crate::outline::{Exit, Routine};

/// The words that one block's steps read, which follow the position and the measured symbols.
pub(crate) struct Arguments {
    first: usize,
    words: Vec<Dim>,
}

impl Arguments {
    pub(crate) fn new(routine: &Routine) -> Self {
        Self { first: 1 + routine.measured.len(), words: vec![] }
    }

    /// The number of the first of some words that have these values.
    pub(crate) fn find_or_add(&mut self, values: &[Dim]) -> usize {
        self.first
            + self.words.windows(values.len()).position(|words| words == values).unwrap_or_else(|| {
                self.words.extend_from_slice(values);
                self.words.len() - values.len()
            })
    }

    pub(crate) fn end(&self) -> usize {
        self.first + self.words.len()
    }
}

/// A way into a block.
pub(crate) type Entrance<'a> = (usize, &'a Exit);

/// For each block, the blocks that may run just before it, with their exits.
pub(crate) fn entrances(routine: &Routine) -> Vec<Vec<Entrance<'_>>> {
    let mut entrances = vec![vec![]; routine.blocks.len()];
    for (number, block) in routine.blocks.iter().enumerate() {
        let next = match block.exit {
            Exit::End => vec![],
            Exit::Jump(next) | Exit::Measure { next, .. } => vec![next],
            Exit::Branch { then, otherwise, .. } => vec![then, otherwise],
        };
        next.into_iter().for_each(|next| entrances[next].push((number, &block.exit)));
    }
    entrances
}

/// The kernel that starts a block, with its buffers after the steering buffer, and its scalars.
///
/// The faults of the block's conditions are numbered from `first_fault`.
pub(crate) fn steer(
    routine: &Routine,
    block: usize,
    entrances: &[Entrance<'_>],
    arguments: &Arguments,
    first_fault: usize,
) -> (Kernel, Vec<usize>, Vec<Dim>) {
    let k = Builder::new(vec![Access::Write], 1);
    let (sizes, mut buffers) = (Sizes { k: &k, routine, scalars: RefCell::default() }, Vec::new());
    k.threads(1);
    // Numbers that differ from block to block are scalars, so that blocks of one form share the kernel.
    let number = |number: usize| sizes.scalar(number.into());
    let mut first_word = |buffer: usize| {
        let position = buffers.iter().position(|&known| known == buffer).unwrap_or_else(|| {
            buffers.push(buffer);
            k.buffer(Access::Read) - 1
        });
        k.load(1 + position, 1, k.index(0))
    };

    let (position, mut entered) = (k.load(0, 1, k.index(0)), k.constant(Ty::BOOL, 0));
    for &(before, exit) in entrances {
        let ran = position.eq(number(before));
        entered = entered
            | match exit {
                Exit::Branch { flag, then, .. } if *then == block => ran & (first_word(*flag) & 0xFF).ne(0),
                Exit::Branch { flag, .. } => ran & (first_word(*flag) & 0xFF).eq(0),
                Exit::Measure { count, symbol, .. } => {
                    let (count, word) = (first_word(*count), sizes.word_of(symbol).expect("it is measured"));
                    k.when(ran, || k.store(0, k.index(word), count));
                    ran
                }
                _ => ran,
            };
    }
    let outcome = k.var(position);
    k.when(entered, || {
        outcome.set(number(block));
        for (index, condition) in routine.blocks[block].conditions.iter().enumerate().rev() {
            let fault = k.u32(Steering::FIRST_FAULT + (first_fault + index) as u32);
            outcome.update(|outcome| sizes.wide(&condition.value).lt(0).select(fault, outcome));
        }
    });
    k.store(0, k.index(0), outcome.get());
    let runs = entered & outcome.get().lt(Steering::FIRST_FAULT);
    for (word, value) in (arguments.first as u32..).zip(&arguments.words) {
        let value = if routine.is_measured(value) { sizes.wide(value).words()[0] } else { sizes.scalar(value.clone()) };
        k.store(0, k.index(word), runs.select(value, 0));
    }
    let scalars = sizes.scalars.take();
    (k.finish(), buffers, scalars)
}

/// Dimensions as values of the kernel.
struct Sizes<'k> {
    k: &'k Builder,
    routine: &'k Routine,
    scalars: RefCell<Vec<Dim>>,
}

impl<'k> Sizes<'k> {
    /// What the host works out.
    fn scalar(&self, dim: Dim) -> Val<'k> {
        self.scalars.borrow_mut().push(dim);
        self.k.argument(self.scalars.borrow().len() - 1)
    }

    fn word_of(&self, symbol: &str) -> Option<u32> {
        self.routine.measured.iter().position(|(name, _)| name == symbol).map(|index| 1 + index as u32)
    }

    /// A 64-bit value, from the symbols as they stand. A division by zero gives 0.
    fn wide(&self, dim: &Dim) -> Val<'k> {
        let k = self.k;
        let symbol = |name: &str| {
            let key = name.bytes().map(usize::from).collect();
            let value = || match self.word_of(name) {
                Some(word) => k.load(0, 1, k.index(word)),
                None => self.scalar(Dim::symbol(name)),
            };
            k.remember(key, || Val::join(Ty::I64, value(), k.u32(0)))
        };
        dim.fold(&|&number| k.integer(Ty::I64, number), &symbol, &|op, a: Val<'k>, b| match op {
            DimOp::Add => a + b,
            DimOp::Mul => a * b,
            DimOp::Min => a.min(b),
            DimOp::Max => a.max(b),
            _ => {
                let (top, bottom) = (a.abs().bits(Ty::U64), b.abs().bits(Ty::U64).max(1));
                let negative = a.lt(0).ne(b.lt(0));
                let quotient = (negative.select(top + bottom - 1, top) / bottom).bits(Ty::I64);
                b.eq(0).select(b, negative.select(-quotient, quotient))
            }
        })
    }
}
