//! Printing while a run is under way, from what its loops publish.

use std::io::Write;

use flowg_ir::{State, Tensor};

use super::{Host, format, malformed, take_array};
use crate::Error;
use crate::effects::{Action, LOG_SLOT, LOG_WORDS, MIXERS, Section, WINDOW_WORDS};

/// How much of a run has been printed.
#[derive(Default)]
pub struct Progress {
    /// The prints among so many effects, and the lines in so many words of the log.
    pub(super) effects: usize,
    pub(super) words: usize,
}

/// The words of a record before its checksum, unless a write has torn them.
fn verified(record: &[u32]) -> Option<Vec<i32>> {
    let (sum, words) = record.split_last()?;
    let words: Vec<_> = words.iter().map(|word| word.cast_signed()).collect();
    let mix = |mixed: i32, factor: i32| (mixed ^ mixed >> 16).wrapping_mul(factor);
    let [first, second] = MIXERS;
    let mixed = words.iter().zip(0i32..).map(|(word, place)| mix(mix(word ^ place.wrapping_mul(first), second), first));
    (mixed.fold(0, i32::wrapping_add) == sum.cast_signed()).then_some(words)
}

impl Section {
    /// Its record has the count of the log, the outputs, the latest words of the log, and a checksum.
    fn words(&self) -> usize {
        let words = |(_, dtype, shape): &(_, flowg_ir::DType, Vec<usize>)| {
            shape.iter().fold(dtype.bytes().div_ceil(4), |words, &len| words.saturating_mul(len)).min(LOG_WORDS)
        };
        1 + self.outputs.iter().map(words).sum::<usize>() + WINDOW_WORDS + 1
    }
}

impl Host {
    /// The state slots in which loops publish their lines, each with its number of words. They must be zero when a run
    /// starts.
    pub fn live_slots(&self) -> Vec<(String, usize)> {
        let sections = self.effects.sections.iter().map(|section| (section.slot(), section.words()));
        let whole = self.effects.sections.first().map(|_| (LOG_SLOT.into(), LOG_WORDS + 2));
        sections.chain(whole).map(|(name, words)| (format!("{}{name}", State::METRICS), words)).collect()
    }

    /// The words of the log from `start` up to `end`, of which `window` has the last.
    fn unread(&self, [start, end]: [usize; 2], window: &[i32], read: &dyn Fn(usize) -> Vec<u32>) -> Option<Vec<i32>> {
        let Some(skipped) = (start + WINDOW_WORDS).checked_sub(end) else {
            let whole = verified(&read(self.effects.sections.len()))?;
            let (count, log) = (usize::try_from(whole[0]).ok()?.min(end), &whole[1..]);
            return Some([log.get(start..count)?, window.get((count + WINDOW_WORDS).checked_sub(end)?..)?].concat());
        };
        Some(window[skipped..].to_vec())
    }

    /// Prints what a run under way has published. `read` copies one of the [slots](Self::live_slots), by its place.
    pub fn poll(
        &self,
        progress: &mut Progress,
        read: &dyn Fn(usize) -> Vec<u32>,
        console: &mut dyn Write,
    ) -> Result<(), Error> {
        let records = self.effects.sections.iter().enumerate().filter_map(|(at, x)| Some((x, verified(&read(at))?)));
        let latest = records.max_by_key(|(_, record)| record[0]);
        let Some((section, record)) = latest else { return Ok(()) };
        let (end, mut rest) = (usize::try_from(record[0]).map_err(|_| malformed())?, &record[1..]);
        if end <= progress.words || end > LOG_WORDS {
            return Ok(());
        }
        let count = section.outputs.iter().map(|(output, ..)| output.saturating_add(1)).max().unwrap_or(0);
        let mut outputs = vec![Tensor::from_i32([0], &[])?; count.min(1 << 22)];
        for (output, dtype, shape) in &section.outputs {
            *outputs.get_mut(*output).ok_or_else(malformed)? =
                take_array(&mut rest, *dtype, shape).ok_or_else(malformed)?;
        }
        let Some(words) = self.unread([progress.words, end], rest, read) else { return Ok(()) };
        let mut lines = self.lines(&words, progress.words)?;
        let mut errors = std::io::stderr();
        let console = if self.takes_stdout() { &mut errors } else { console };
        for effect in self.effects.effects.iter().take(section.effects).skip(progress.effects) {
            let Action::Print(text) = &effect.action else { continue };
            if effect.is_widget && self.has_window {
                continue;
            }
            let before = effect.logged.map_or(Ok(0), |output| super::integer(&outputs, output))?;
            let earlier = lines.partition_point(|line| line.0 < before);
            lines.drain(..earlier).try_for_each(|(.., text)| write!(console, "{text}"))?;
            write!(console, "{}", format::line(text, &outputs)?)?;
        }
        lines.iter().try_for_each(|(.., text)| write!(console, "{text}"))?;
        *progress = Progress { effects: section.effects.max(progress.effects), words: end };
        Ok(console.flush()?)
    }
}
