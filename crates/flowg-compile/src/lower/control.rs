//! Branches, loops and measured sizes on a GPU.
//!
//! Every block but the first starts with a control kernel of one thread. It decides whether the block that ran last
//! leads here, checks the block's conditions, and writes the group counts of its indirect dispatches, or zeros. Steps
//! of sizes that were measured take their scalars from it too. Where that is much work, several kernels share it, so
//! that none grows with the program. [`Steering`] describes the words that the host reads.

use std::cell::RefCell;

use flowg_ir::{Dim, DimOp};

use crate::Steering;
use crate::kernel::{Access, Builder, Kernel, Ty, Val};
use crate::schedule::{Exit, Routine};

/// The operations on sizes that one control kernel takes, unless a single size has more.
const BUDGET: usize = 96;

/// The words that one block's steps read, which follow the position, the measured symbols and [`runs_word`].
pub(crate) struct Arguments {
    first: usize,
    words: Vec<Dim>,
}

impl Arguments {
    pub(crate) fn new(routine: &Routine) -> Self {
        Self { first: runs_word(routine) as usize + 1, words: vec![] }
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

/// The word in which one of a block's control kernels tells the next whether the block runs.
fn runs_word(routine: &Routine) -> u32 {
    1 + routine.measured.len() as u32
}

/// A dispatch of a control kernel.
pub(super) struct ControlStep {
    pub(super) kernel: Kernel,
    /// Its buffers after the control buffer.
    pub(super) buffers: Vec<usize>,
    pub(super) scalars: Vec<Dim>,
    pub(super) barrier: bool,
}

#[derive(Clone, Copy)]
enum Job<'a> {
    /// Fails the run, with the fault of this number, if the size is negative.
    Check(&'a Dim, usize),
    /// Puts the size in this word, or zero unless the block runs.
    Write(&'a Dim, usize),
}

/// Cuts jobs, in order, into lists that each stay within the budget. There is at least one.
fn batches<'a>(routine: &Routine, jobs: impl Iterator<Item = Job<'a>>) -> Vec<Vec<Job<'a>>> {
    let (mut batches, mut spent) = (vec![vec![]], 0);
    for job @ (Job::Check(size, _) | Job::Write(size, _)) in jobs {
        let of_op = |op, a: usize, b: usize| a + b + if let DimOp::Add | DimOp::Min | DimOp::Max = op { 1 } else { 3 };
        let is_computed = matches!(job, Job::Check(..)) || routine.is_measured(size);
        let cost = 1 + if is_computed { size.fold(&|_| 0, &|_| 0, &of_op) } else { 0 };
        if spent > 0 && spent + cost > BUDGET {
            batches.push(vec![]);
            spent = 0;
        }
        batches.last_mut().expect("there is one").push(job);
        spent += cost;
    }
    batches
}

/// The dispatches that start a block. The faults of its conditions are numbered from `first_fault`.
pub(super) fn control_steps(
    routine: &Routine,
    block: usize,
    entrances: &[Entrance<'_>],
    arguments: &Arguments,
    first_fault: usize,
) -> Vec<ControlStep> {
    let checks =
        routine.blocks[block].conditions.iter().zip(first_fault..).map(|(c, fault)| Job::Check(&c.value, fault));
    let writes = arguments.words.iter().zip(arguments.first..).map(|(size, word)| Job::Write(size, word));
    let (batches, mut steps, mut waits) = (batches(routine, checks.chain(writes)), Vec::new(), true);
    for (number, jobs) in batches.iter().enumerate() {
        let k = Builder::new(vec![Access::Write], 1);
        let (sizes, mut buffers) = (Sizes { k: &k, routine, scalars: RefCell::default() }, Vec::new());
        k.threads(1);
        let entered = match number {
            0 => enter(&sizes, block, entrances, &mut buffers),
            _ => k.load(0, 1, k.index(runs_word(routine))).ne(0),
        };
        let runs = perform(&sizes, jobs, entered);
        let decides = number == 0 || matches!(jobs[0], Job::Check(..));
        if decides && batches.len() > 1 {
            k.store(0, k.index(runs_word(routine)), runs.select(k.u32(1), 0));
        }
        let (scalars, barrier) = (sizes.scalars.take(), std::mem::replace(&mut waits, decides));
        steps.push(ControlStep { kernel: k.finish(), buffers, scalars, barrier });
    }
    steps
}

/// Whether the block that ran last leads to this one, which then becomes the position. Adds the buffers that it reads.
fn enter<'k>(sizes: &Sizes<'k>, block: usize, entrances: &[Entrance<'_>], buffers: &mut Vec<usize>) -> Val<'k> {
    let k = sizes.k;
    let mut first_word = |buffer: usize| {
        let position = buffers.iter().position(|&known| known == buffer).unwrap_or_else(|| {
            buffers.push(buffer);
            k.buffer(Access::Read) - 1
        });
        k.load(1 + position, 1, k.index(0))
    };
    let (position, mut entered) = (k.load(0, 1, k.index(0)), k.constant(Ty::BOOL, 0));
    for &(before, exit) in entrances {
        let ran = position.eq(sizes.number(before));
        entered = entered
            | match exit {
                Exit::Branch { flag, then, .. } if *then == block => ran & (first_word(*flag) & 0xFF).ne(0),
                Exit::Branch { flag, .. } => ran & (first_word(*flag) & 0xFF).eq(0),
                Exit::Measure { count, symbol, .. } => {
                    let (count, word) = (first_word(*count), sizes.word_of(symbol).expect("it is measured"));
                    k.when(ran, || k.store(0, sizes.number(word).index(), count));
                    ran
                }
                _ => ran,
            };
    }
    k.store(0, k.index(0), entered.select(sizes.number(block), position));
    entered
}

/// Does the jobs of a block that `runs` so far, and gives whether it still does.
fn perform<'k>(sizes: &Sizes<'k>, jobs: &[Job<'_>], mut runs: Val<'k>) -> Val<'k> {
    let k = sizes.k;
    for &job in jobs {
        match job {
            Job::Check(size, fault) => {
                let fails = runs & sizes.wide(size).lt(0);
                k.when(fails, || k.store(0, k.index(0), sizes.number(Steering::FIRST_FAULT as usize + fault)));
                runs = runs & !fails;
            }
            Job::Write(size, word) => {
                let is_measured = sizes.routine.is_measured(size);
                let value = if is_measured { sizes.wide(size).words()[0] } else { sizes.scalar(size.clone()) };
                k.store(0, k.index(word as u32), runs.select(value, 0));
            }
        }
    }
    runs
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

    /// Numbers that differ from block to block are scalars, so that blocks of one form share their kernel.
    fn number(&self, number: usize) -> Val<'k> {
        self.scalar(number.into())
    }

    fn word_of(&self, symbol: &str) -> Option<usize> {
        self.routine.measured.iter().position(|(name, _)| name == symbol).map(|index| 1 + index)
    }

    /// A 64-bit value, from the symbols as they stand. A division by zero gives 0.
    fn wide(&self, dim: &Dim) -> Val<'k> {
        let k = self.k;
        let symbol = |name: &str| {
            let key = name.bytes().map(usize::from).collect();
            let value = || match self.word_of(name) {
                Some(word) => k.load(0, 1, self.number(word).index()),
                None => self.scalar(Dim::symbol(name)),
            };
            k.remember(key, || Val::join(Ty::I64, value(), k.u32(0)))
        };
        dim.fold(&|&number| k.integer(Ty::I64, number), &symbol, &|op, a: Val<'k>, b| match op {
            DimOp::Add => a + b,
            DimOp::Mul => a * b,
            DimOp::Min => a.min(b),
            DimOp::Max => a.max(b),
            _ if let Some(divisor) = b.as_wide_constant().filter(|divisor| divisor.is_power_of_two()) => {
                a >> divisor.ilog2()
            }
            _ => {
                let (top, bottom) = (a.abs().bits(Ty::U64), b.abs().bits(Ty::U64).max(1));
                let negative = a.lt(0).ne(b.lt(0));
                let quotient = (negative.select(top + bottom - 1, top) / bottom).bits(Ty::I64);
                b.eq(0).select(b, negative.select(-quotient, quotient))
            }
        })
    }
}
