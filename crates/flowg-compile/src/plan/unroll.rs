//! How often the steps of loops are copied, and where a run is cut into submits.
//!
//! A copy that a run does not need costs its launches and does nothing, and one that it lacks costs a further submit.

use std::ops::Range;

use flowg_ir::{Bindings, Dim};

use super::{Entry, Repeat};

/// The most steps that copies add to one submit, and to all. They bound the time to record and to run.
const IN_A_SUBMIT: usize = 1 << 14;
const IN_ALL: usize = 1 << 18;
/// A loop may end early, so its copies take only about this many times the steps of the loop around it, or a few.
const INNER_SHARE: usize = 4;
const FEW: usize = 64;

/// The steps of a submit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Submit {
    /// Indices into [`Entry::steps`].
    pub steps: Vec<usize>,
    /// The positions at which it must go again. From any other, a run goes on with the next submit.
    pub unfinished: Vec<Range<u32>>,
}

impl Repeat {
    /// How often a step of one of these loops is expected to run.
    #[doc(hidden)]
    pub fn iterations(repeats: &[Self], step: usize) -> Option<Dim> {
        let own = repeats.iter().find(|repeat| repeat.steps.contains(&step))?;
        Some(Self::iterations(&own.inner, step).map_or(own.times.clone(), |inner| inner * &own.times))
    }

    /// Whether these loops lie in order within some steps, and each one's inner loops within it.
    #[doc(hidden)]
    pub fn are_nested(repeats: &[Self], within: &Range<usize>) -> bool {
        let ends = repeats.iter().flat_map(|repeat| [repeat.steps.start, repeat.steps.end]);
        [within.start].into_iter().chain(ends).chain([within.end]).is_sorted()
            && repeats.iter().all(|repeat| Self::are_nested(&repeat.inner, &repeat.steps))
    }

    /// The steps of one copy, and how many copies a run is expected to need.
    fn copy(&self, bindings: &Bindings) -> (Vec<usize>, usize) {
        let own = self.steps.len() - self.inner.iter().map(|inner| inner.steps.len()).sum::<usize>();
        let (mut steps, mut done, mut passes) = (Vec::new(), self.steps.start, 1usize);
        for inner in &self.inner {
            let (copy, needed) = inner.copy(bindings);
            let room = (INNER_SHARE * own).max(FEW).min(IN_A_SUBMIT / self.inner.len()) / copy.len().max(1);
            let copies = if needed <= 2 * room { needed } else { room.max(1) };
            steps.extend((done..inner.steps.start).chain(copy.repeat(copies)));
            (done, passes) = (inner.steps.end, passes.saturating_add(needed.div_ceil(copies) - 1));
        }
        steps.extend(done..self.steps.end);
        (steps, passes.saturating_mul(self.times.eval(bindings).map_or(1, |times| times.max(1) as usize)))
    }
}

impl Entry {
    /// The submits of a run that goes as expected, or at least one for each long loop.
    #[doc(hidden)]
    pub fn submits(&self, bindings: &Bindings) -> Vec<Submit> {
        let repeats = self.steering.as_ref().map_or(&[][..], |steering| &steering.repeats);
        // A run can be cut only if its position tells which loop it is in.
        let may_cut = repeats.iter().all(|repeat| !repeat.positions.is_empty());
        let room = (if may_cut { IN_ALL } else { IN_A_SUBMIT } / repeats.len().max(1)).min(IN_A_SUBMIT);
        let (mut submits, mut open, mut done, mut added) = (Vec::new(), Submit::default(), 0, 0);
        for repeat in repeats {
            let (copy, needed) = repeat.copy(bindings);
            let rounds = needed.div_ceil((room / copy.len().max(1)).max(1));
            let copies = needed.div_ceil(rounds);
            // One that is short of copies takes a submit of its own, so that no other goes again with it.
            let size = if copies < needed { IN_A_SUBMIT } else { copies * copy.len() };
            open.steps.extend(done..repeat.steps.start);
            if may_cut && added > 0 && added + size > IN_A_SUBMIT {
                submits.push(std::mem::take(&mut open));
                added = 0;
            }
            open.steps.extend(copy.repeat(copies));
            open.unfinished.push(repeat.positions.clone());
            (done, added) = (repeat.steps.end, added + size);
        }
        open.steps.extend(done..self.steps.len());
        submits.push(open);
        submits
    }
}
