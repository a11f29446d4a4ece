//! Shows the host what a loop has printed, while the run goes on. [`crate::host::Progress`] reads it.

use flowg_ir::trace::{Id, Trace};
use flowg_ir::{BinaryOp, CompareOp, DType, Op, ReduceOp, State};

use super::Evaluator;
use crate::array_ops::ArrayOps;
use crate::effects::{Action, LOG_SLOT, LOG_WORDS, MIXERS, Section, WINDOW_WORDS};
use crate::fault::Result;
use crate::value::Val;

/// The most elements that may have been printed before a loop, if its own lines are not to wait for the run's end.
const EARLIER_ELEMENTS: i64 = 1 << 12;

/// By which the host knows a reading that a write has torn.
fn checksum(trace: &mut Trace, words: Id) -> Result<Id> {
    let [first, second] = MIXERS.map(i64::from);
    let salts = trace.iota(&trace.shape(words), 0).and_then(|places| trace.with(BinaryOp::Mul, places, first))?;
    let mut mixed = trace.binary(BinaryOp::Xor, words, salts)?;
    for factor in [second, first] {
        let folded = trace.with(BinaryOp::Shr, mixed, 16).and_then(|high| trace.binary(BinaryOp::Xor, mixed, high))?;
        mixed = trace.with(BinaryOp::Mul, folded, factor)?;
    }
    trace.one(Op::Reduce { op: ReduceOp::Sum, axis: 0 }, &[mixed])
}

impl Evaluator {
    /// Publishes some vectors, one after another, and their checksum. It gives the first word.
    fn publish_words(&mut self, name: &str, mut parts: Vec<Id>) -> Result<Id> {
        let trace = &mut self.trace;
        let words = trace.one(Op::Concat { axis: 0 }, &parts)?;
        parts.push(checksum(trace, words).and_then(|sum| trace.flat(sum))?);
        let record = trace.one(Op::Concat { axis: 0 }, &parts)?;
        let (name, ty) = (format!("{}{name}", State::METRICS), trace.ty(record).clone());
        let known = trace.module().state_ids().find(|&id| trace.module().state(id).name() == name);
        let slot = known.unwrap_or_else(|| trace.module_mut().add_state(name, ty));
        let (record, first) = (trace.one(Op::Publish(slot), &[record])?, trace.literal(0, DType::I32)?);
        trace.gather(record, &[first])
    }

    /// The outputs that it takes to print all that comes before this place, if those are few enough to publish.
    fn printed_so_far(&self) -> Option<Vec<usize>> {
        let mut outputs = Vec::new();
        for effect in &self.recorder.effects.effects {
            match &effect.action {
                Action::Print(text) => text.add_outputs(&mut outputs),
                Action::Show { path: None, .. } | Action::Plot { path: None, .. } => return None,
                _ => continue,
            }
            outputs.extend(effect.logged);
        }
        outputs.sort_unstable();
        outputs.dedup();
        let elements = |&output: &usize| self.trace.ty(self.recorder.outputs[output]).elements().as_const();
        let total = outputs.iter().try_fold(0i64, |total, output| total.checked_add(elements(output)?))?;
        (total <= EARLIER_ELEMENTS).then_some(outputs)
    }

    /// Follows a line that a loop has logged from the word `start` on. Each line publishes the log's latest words. One
    /// that passes a multiple of their number publishes all of it, for a host that has fallen behind.
    pub(super) fn publish_log(&mut self, start: Id, is_sound: Id) -> Result<()> {
        let is_wanted = self.recorder.loops > 0 && self.derivatives.is_empty();
        let is_wanted = is_wanted && !self.is_interactive && !self.sources.openness.defers_prints;
        let Some(earlier) = self.printed_so_far().filter(|_| is_wanted) else { return Ok(()) };
        let (log, end) = (self.recorder.log.id(), self.recorder.logged.id());
        let [before, after] = [start, end].map(|count| self.trace.with(BinaryOp::Div, count, WINDOW_WORDS));
        let has_passed = self.trace.elementwise(Op::Compare(CompareOp::Ne), &[before?, after?])?;
        let mut whole = |e: &mut Self| {
            let count = e.trace.flat(end)?;
            e.publish_words(LOG_SLOT, vec![count, log]).map(Val::from)
        };
        let count = self.choose(&has_passed.into(), &Default::default(), &mut whole, &mut |_| Ok(end.into()))?;
        // After a failed check, the host must not take the prints before the loop for due.
        let (count, none) = (self.array(&count)?, self.trace.literal(0, DType::I32)?);
        let count = self.trace.select(is_sound, count, none)?;
        let (mut parts, mut outputs) = (vec![self.trace.flat(count)?], Vec::new());
        for output in earlier {
            let (dtype, shape) = self.logged_words(self.recorder.outputs[output], &mut parts)?;
            outputs.push((output, dtype, shape));
        }
        let trace = &mut self.trace;
        let first = trace.with(BinaryOp::Sub, end, WINDOW_WORDS)?;
        let places =
            trace.iota(&[WINDOW_WORDS.into()], 0).and_then(|steps| trace.binary(BinaryOp::Add, steps, first))?;
        let places = trace.with(BinaryOp::Max, places, 0).and_then(|x| trace.with(BinaryOp::Min, x, LOG_WORDS - 1))?;
        parts.push(trace.gather(log, &[places])?);
        let section = Section { effects: self.recorder.effects.effects.len(), outputs };
        self.publish_words(&section.slot(), parts)?;
        let sections = &mut self.recorder.effects.sections;
        if sections.iter().all(|known| known.effects != section.effects) {
            sections.push(section);
        }
        Ok(())
    }
}
