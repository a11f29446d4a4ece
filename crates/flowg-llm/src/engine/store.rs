//! What the device remembers of sequences: the pages and the row that each holds, and the ended ones that are kept for
//! their prefixes. Sequences share both until one of them writes.

use std::collections::VecDeque;

use flowg_frontends::contract::Size;
use flowg_ir::{Bindings, Tensor};
use flowg_runtime::Session;

use super::pool::Pool;
use crate::cache::{PAGE, PAGES};
use crate::entries::Entry;
use crate::model::ints;
use crate::{Error, Prompt, Result};

/// The state grows past this only for running sequences.
const RETAINED_BYTES: u64 = 4 << 30;
/// A shorter prefix is prefilled again, unless it is most of a text that has ended.
const LEAST_SHARED: usize = 16;

#[derive(Clone, Default)]
pub(super) struct Sequence {
    pub(super) text: Prompt,
    /// How many of its tokens have gone through the model, and the most that ever had.
    pub(super) fed: usize,
    pub(super) furthest: usize,
    /// Only a prompt with the same salt may start from it.
    pub(super) salt: Vec<u8>,
    /// Its number on the device.
    pub(super) row: Option<u32>,
    pages: Vec<u32>,
    /// How many of those the page table has in its row.
    mapped: usize,
    /// Whether it is kept for a state that cannot be had by winding back.
    is_checkpoint: bool,
}

impl Sequence {
    pub(super) fn new(text: Prompt, salt: Vec<u8>) -> Self {
        Self { text, salt, ..Self::default() }
    }

    pub(super) fn holds_memory(&self) -> bool {
        self.row.is_some() || !self.pages.is_empty()
    }
}

/// How far a sequence can be wound back.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rewind {
    Freely,
    /// Freely while its shortest ring has not wrapped, and then by the room that rings have beside their windows.
    Within {
        ring: usize,
        room: usize,
    },
    Never,
}

pub(super) type Runs = Vec<(Entry, Vec<Tensor>)>;

#[derive(Clone)]
pub(super) struct Store {
    pub(super) rows: Pool,
    pub(super) pages: Option<Pool>,
    pub(super) rewind: Rewind,
    /// Whether a row holds anything of a text, and whether that can be copied.
    pub(super) has_state: bool,
    pub(super) copies_state: bool,
    /// The least recently used first.
    pub(super) retained: VecDeque<Sequence>,
    pub(super) most_retained: usize,
}

impl Store {
    pub(super) fn sizes(&self) -> Bindings {
        let pages = self.pages.as_ref().map(|pages| (PAGES, pages.len() as i64));
        [(Size::Sequences.name(), self.rows.len() as i64)].into_iter().chain(pages).collect()
    }

    /// How much of `prompt` a sequence holds. The last token is always run again, for its logits.
    fn known(&self, held: &Sequence, prompt: &Prompt, salt: &[u8]) -> usize {
        let common =
            if held.salt == salt { prompt.common(&held.text, held.fed.min(prompt.tokens.len() - 1)) } else { 0 };
        let is_reached = match self.rewind {
            Rewind::Freely => true,
            Rewind::Within { ring, room } => held.furthest <= ring || held.furthest - common <= room,
            Rewind::Never => common == held.fed,
        };
        if is_reached { common } else { 0 }
    }

    /// The longest prefix that a prompt has in common with any other text, even if that cannot be wound back to it.
    pub(super) fn common<'a>(
        &self,
        prompt: &Prompt,
        salt: &[u8],
        running: impl Iterator<Item = &'a Sequence>,
    ) -> usize {
        let with = |other: &Sequence| (other.salt == salt).then(|| prompt.common(&other.text, prompt.tokens.len() - 1));
        self.retained.iter().filter_map(with).chain(running.filter_map(with)).max().unwrap_or(0)
    }

    /// A second holder of what a sequence holds.
    fn fork(&mut self, held: &Sequence) -> Sequence {
        let row = held.row.filter(|_| self.has_state).inspect(|&row| self.rows.share(row));
        self.pages.iter_mut().for_each(|pool| held.pages.iter().for_each(|&page| pool.share(page)));
        Sequence { row, mapped: 0, is_checkpoint: false, ..held.clone() }
    }

    fn wind_back(&mut self, sequence: &mut Sequence, fed: usize) {
        let kept = fed.div_ceil(PAGE).min(sequence.pages.len());
        self.pages.iter_mut().for_each(|pool| sequence.pages.drain(kept..).rev().for_each(|page| pool.release(page)));
        (sequence.fed, sequence.mapped) = (fed, sequence.mapped.min(kept));
    }

    /// Takes back all that a sequence holds, so that it starts afresh.
    pub(super) fn release(&mut self, sequence: &mut Sequence) {
        self.wind_back(sequence, 0);
        sequence.row.take().into_iter().for_each(|row| self.rows.release(row));
        sequence.furthest = 0;
    }

    /// A sequence for a prompt, which starts from the longest prefix that a retained or `running` one holds.
    pub(super) fn start<'a>(
        &mut self,
        prompt: Prompt,
        salt: &[u8],
        running: impl Iterator<Item = &'a Sequence>,
    ) -> Sequence {
        let can_fork = !self.has_state || self.copies_state;
        let retained = self.retained.iter().enumerate().map(|(index, held)| (self.known(held, &prompt, salt), index));
        let retained =
            retained.filter(|&(known, index)| known >= LEAST_SHARED || 2 * known > self.retained[index].fed).max();
        let running = running.filter(|_| can_fork).map(|held| (self.known(held, &prompt, salt), held));
        let running = running.max_by_key(|(known, _)| *known).filter(|(known, _)| *known >= LEAST_SHARED);
        let (known, mut sequence) = match (retained, running) {
            (_, Some((known, held))) if retained.is_none_or(|(other, _)| other < known) => (known, self.fork(held)),
            (Some((known, index)), _) => {
                let held = self.retained.remove(index).expect("it was just found");
                // A text that this one continues is taken over.
                if !can_fork || held.fed < known + LEAST_SHARED && !held.is_checkpoint {
                    (known, Sequence { is_checkpoint: false, ..held })
                } else {
                    let fork = self.fork(&held);
                    self.retained.push_back(held);
                    (known, fork)
                }
            }
            _ => (0, Sequence::default()),
        };
        self.wind_back(&mut sequence, known);
        Sequence { text: prompt, salt: salt.into(), ..sequence }
    }

    /// Keeps a sequence that has ended, for as long as there is room.
    pub(super) fn retain(&mut self, mut sequence: Sequence) {
        let fed = sequence.fed;
        self.wind_back(&mut sequence, fed);
        if fed == 0 {
            return self.release(&mut sequence);
        } else if let Some(row) = sequence.row.take_if(|_| !self.has_state) {
            self.rows.release(row);
        }
        self.retained.push_back(sequence);
        while self.retained.len() > self.most_retained && self.evict() {}
    }

    /// Keeps a running sequence as it is now.
    pub(super) fn checkpoint(&mut self, sequence: &Sequence) {
        let fork = self.fork(sequence);
        self.retain(Sequence { is_checkpoint: true, ..fork });
    }

    fn evict(&mut self) -> bool {
        self.retained.pop_front().map(|mut oldest| self.release(&mut oldest)).is_some()
    }

    /// The rows and the pages that a sequence must take before its pending tokens run.
    fn needs(&self, sequence: &Sequence) -> [usize; 2] {
        let pages = self.pages.as_ref().map_or(0, |pool| {
            let last = sequence.pages.get(sequence.fed / PAGE).filter(|&&page| pool.is_shared(page));
            sequence.text.tokens.len().div_ceil(PAGE).saturating_sub(sequence.pages.len()) + usize::from(last.is_some())
        });
        [sequence.row.is_none_or(|row| self.rows.is_shared(row)).into(), pages]
    }

    fn pools(&self) -> impl Iterator<Item = &Pool> {
        [&self.rows].into_iter().chain(&self.pages)
    }

    fn grow(&mut self, session: &mut dyn Session, lengths: &[usize]) -> Result<()> {
        let sizes = [Size::Sequences.name(), PAGES].into_iter().zip(lengths.iter().map(|&len| len as i64));
        session.resize(&sizes.collect())?;
        [&mut self.rows].into_iter().chain(&mut self.pages).zip(lengths).for_each(|(pool, &len)| pool.grow(len));
        Ok(())
    }

    /// Grows the state or forgets retained sequences until there is room for a sequence's pending tokens.
    pub(super) fn make_room(&mut self, session: &mut dyn Session, sequence: &Sequence) -> Result<()> {
        let mut refusal = None;
        loop {
            let lacking: Vec<_> = self
                .pools()
                .zip(self.needs(sequence))
                .map(|(pool, needed)| needed.saturating_sub(pool.free()))
                .collect();
            if lacking.iter().all(|&lacking| lacking == 0) {
                return Ok(());
            }
            let exact: Vec<_> = self.pools().zip(&lacking).map(|(pool, lacking)| pool.len() + lacking).collect();
            // Growth by a half keeps the copying in proportion to the size.
            let roomy = |(pool, &exact): (&Pool, &usize)| {
                if exact > pool.len() { exact.max(pool.len() * 3 / 2).min(pool.most) } else { exact }
            };
            let roomy: Vec<_> = self.pools().zip(&exact).map(roomy).collect();
            let bytes = self.pools().zip(&roomy).fold(0, |sum: u64, (pool, &len)| sum.saturating_add(pool.bytes(len)));
            let is_allowed = self.pools().zip(&exact).all(|(pool, &len)| len <= pool.most);
            if is_allowed && (self.retained.is_empty() || bytes <= RETAINED_BYTES && refusal.is_none()) {
                refusal = self.grow(session, &roomy).or_else(|_| self.grow(session, &exact)).err();
                if refusal.is_none() {
                    continue;
                }
            }
            if !self.evict() {
                let cause = refusal.map_or_else(String::new, |cause| format!(": {cause}"));
                return Err(Error::Input(format!(
                    "there is no room for the KV cache of {} tokens{cause}",
                    sequence.text.tokens.len()
                )));
            }
        }
    }

    /// Gives a sequence what [`Self::make_room`] has freed. It adds the runs that copy what was shared, and what the
    /// page table lacks.
    pub(super) fn claim(&mut self, sequence: &mut Sequence, runs: &mut Runs, table: &mut Vec<[i32; 3]>) -> Result<()> {
        let mut own = |pool: &mut Pool, shared: &mut u32, copy: Entry| {
            let from = std::mem::replace(shared, pool.take());
            pool.release(from);
            runs.push((copy, vec![ints(&[1], &[from as i32])?, ints(&[1], &[*shared as i32])?]));
            Ok::<_, Error>(())
        };
        match &mut sequence.row {
            Some(row) if !self.rows.is_shared(*row) => {}
            Some(row) => own(&mut self.rows, row, Entry::CopyState).map(|()| sequence.mapped = 0)?,
            None => (sequence.row, sequence.mapped) = (Some(self.rows.take()), 0),
        }
        let (Some(pool), Some(row), last) = (&mut self.pages, sequence.row, sequence.fed / PAGE) else { return Ok(()) };
        if let Some(page) = sequence.pages.get_mut(last).filter(|page| pool.is_shared(**page)) {
            own(pool, page, Entry::CopyPage)?;
            sequence.mapped = sequence.mapped.min(last);
        }
        let lacking = sequence.text.tokens.len().div_ceil(PAGE).saturating_sub(sequence.pages.len());
        sequence.pages.extend((0..lacking).map(|_| pool.take()));
        let unmapped = std::mem::replace(&mut sequence.mapped, sequence.pages.len())..sequence.pages.len();
        table.extend(unmapped.map(|number| [row, number as u32, sequence.pages[number]].map(|index| index as i32)));
        Ok(())
    }

    /// Forgets every sequence. The caller drops those that it has.
    pub(super) fn clear(&mut self) {
        self.retained.clear();
        [&mut self.rows].into_iter().chain(&mut self.pages).for_each(|pool| *pool = pool.emptied(pool.len()));
    }

    /// The same, and gives the memory back.
    pub(super) fn shrink(&mut self, session: &mut dyn Session) -> Result<()> {
        self.clear();
        let mut least = self.clone();
        [&mut least.rows].into_iter().chain(&mut least.pages).for_each(|pool| *pool = pool.emptied(pool.least));
        if least.sizes() != self.sizes() {
            session.resize(&least.sizes())?;
        }
        *self = least;
        Ok(())
    }
}
