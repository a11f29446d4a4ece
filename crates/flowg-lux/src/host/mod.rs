//! What happens on the host after a run: printing, writing, drawing, and reporting a failed check.

mod columns;
mod deliver;
mod files;
mod fit;
mod format;
mod live;
mod metrics;
mod spec;

use std::collections::HashMap;
use std::io::Write;

use flowg_ir::{DType, Metadata, Tensor};

pub(crate) use columns::{cells, rounded, tensor, words};
pub(crate) use deliver::extension;
pub(crate) use files::{digest, is_same_file, shape_of};
pub(crate) use format::{element, spell_float, text};
pub use live::Progress;
pub(crate) use metrics::METRIC_WORDS;
pub use metrics::{Header, Status};
pub(crate) use spec::{FORMATTED, Spec, TAG};

use crate::effects::{Action, Effects, LOG_WORDS, NO_FAILURE};
use crate::{Error, ErrorKind, Window};

/// How a run ended, if no check failed.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// What `main` gave.
    pub results: Vec<Tensor>,
    /// What the program asks for, if `ask` ended it.
    pub request: Option<String>,
}

/// Does a program's input and output.
pub struct Host {
    effects: Effects,
    may_write: bool,
    has_window: bool,
    videos: HashMap<std::path::PathBuf, flowg_io::video::Writer>,
}

pub(crate) fn malformed() -> Error {
    Error::new(ErrorKind::Malformed, "the program's list of effects does not fit its outputs")
}

fn integer(outputs: &[Tensor], output: usize) -> Result<usize, Error> {
    let value = outputs.get(output).and_then(|tensor| tensor.to_i64().first().copied());
    value.and_then(|value| value.try_into().ok()).ok_or_else(malformed)
}

/// Takes an array off logged words: the low word of each element, and then for 64 bits the high ones.
fn take_array(words: &mut &[i32], dtype: DType, shape: &[usize]) -> Option<Tensor> {
    let count = shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len))?;
    let (low, high) = (words.split_off(..count)?, words.split_off(..count * (dtype.bytes() / 8))?);
    let bits = |at: usize| u64::from(low[at] as u32) | high.get(at).map_or(0, |&high| (high as u64) << 32);
    tensor(dtype, shape, (0..count).map(bits)).ok()
}

impl Host {
    /// The host of the module that has this metadata, if Lux made it. It writes no files until it is allowed to.
    pub fn of(metadata: &Metadata) -> Result<Option<Self>, Error> {
        let effects = Effects::load(metadata)?;
        Ok(effects.map(|effects| Self { effects, may_write: false, has_window: false, videos: HashMap::new() }))
    }

    /// Lets it write the files that the program names.
    #[must_use]
    pub fn allow_writing(mut self) -> Self {
        self.may_write = true;
        self
    }

    /// Makes it leave the widgets to a window.
    #[must_use]
    pub fn windowed(mut self) -> Self {
        self.has_window = true;
        self
    }

    /// The program's widgets and stages.
    pub fn window(&self) -> &Window {
        &self.effects.window
    }

    /// Lets it add its frames to the videos that another host has begun.
    #[must_use]
    pub fn following(self, earlier: Self) -> Self {
        Self { videos: earlier.videos, ..self }
    }

    /// Makes it only report failed checks, and neither print nor write.
    #[must_use]
    pub fn silent(mut self) -> Self {
        self.effects.effects.clear();
        self
    }

    /// How many of the module's first outputs are the results of `main`.
    pub fn results(&self) -> usize {
        self.effects.results
    }

    /// Each line in the words of the log from `first` on: where it starts, its number and its text.
    fn lines(&self, words: &[i32], first: usize) -> Result<Vec<(usize, usize, String)>, Error> {
        let (mut lines, mut rest) = (Vec::new(), words);
        while let Some(&[number]) = rest.split_off(..1) {
            let (start, number) = (first + words.len() - rest.len() - 1, number as usize);
            let line = self.effects.lines.get(number).ok_or_else(malformed)?;
            let arrays = line.arrays.iter().map(|(dtype, shape)| take_array(&mut rest, *dtype, shape));
            let Some(arrays) = arrays.collect::<Option<Vec<_>>>() else { break };
            lines.push((start, number, format::line(&line.text, &arrays)?));
        }
        Ok(lines)
    }

    /// The lines that a run has logged from the word `first` on.
    fn logged(&self, outputs: &[Tensor], first: usize) -> Result<Vec<(usize, usize, String)>, Error> {
        let Some([log, count]) = self.effects.log else { return Ok(vec![]) };
        let (words, end) = (outputs.get(log).ok_or_else(malformed)?.to_i32(), integer(outputs, count)?);
        self.lines(words.get(first..end.min(words.len())).ok_or_else(malformed)?, first)
    }

    fn is_message(&self, line: usize) -> bool {
        self.effects.checks.iter().any(|check| check.line == Some(line))
    }

    /// Whether a file goes to the standard output, which text must then keep out of.
    fn takes_stdout(&self) -> bool {
        let takes_stdout =
            |action: &Action| matches!(action, Action::Frame { path, .. } | Action::Write { path, .. } if path == "-");
        self.effects.effects.iter().any(|effect| takes_stdout(&effect.action))
    }

    /// Acts on the outputs of one run. What the program prints goes to `console`.
    ///
    /// A failed check is an error, and what the program would have done after it is left out.
    pub fn perform(&mut self, results: Vec<Tensor>, console: &mut dyn Write) -> Result<Outcome, Error> {
        self.conclude((results, Progress::default()), console)
    }

    /// The same for a run of which some has been [printed](Self::poll).
    pub fn conclude(
        &mut self,
        (mut results, printed): (Vec<Tensor>, Progress),
        console: &mut dyn Write,
    ) -> Result<Outcome, Error> {
        let outputs = results.split_off(self.effects.results.min(results.len()));
        let failure = self.effects.failure.map(|output| integer(&outputs, output)).transpose()?;
        let failure = failure.filter(|&number| number != NO_FAILURE as usize);
        let (messages, lines): (Vec<_>, Vec<_>) =
            self.logged(&outputs, printed.words)?.into_iter().partition(|line| self.is_message(line.1));
        let mut lines = lines.into_iter().peekable();
        let mut errors = std::io::stderr();
        let console = if self.takes_stdout() { &mut errors } else { console };
        for (at, effect) in self.effects.effects.clone().into_iter().enumerate() {
            if failure.is_some_and(|failed| failed < effect.checks) {
                break;
            } else if at < printed.effects && matches!(effect.action, Action::Print(_))
                || effect.is_widget && self.has_window
            {
                continue;
            }
            let before = effect.logged.map_or(Ok(0), |output| integer(&outputs, output))?;
            while let Some((.., text)) = lines.next_if(|line| line.0 < before) {
                write!(console, "{text}")?;
            }
            self.deliver(&effect.action, &outputs, console)?;
        }
        lines.try_for_each(|(.., text)| write!(console, "{text}"))?;
        let Some(failure) = failure else {
            if self.effects.log.map(|[_, count]| integer(&outputs, count)).transpose()? > Some(LOG_WORDS) {
                let cause =
                    format!("branches and loops printed more than {LOG_WORDS} numbers, and the later ones are lost");
                return Err(Error::new(ErrorKind::Check, cause));
            }
            return Ok(Outcome { results, request: None });
        };
        let check = self.effects.checks.get(failure).ok_or_else(malformed)?;
        let logged = messages.into_iter().find(|line| check.line == Some(line.1)).map(|line| line.2.trim_end().into());
        let message = logged.map_or_else(|| format::text(&check.message, &outputs, None), Ok)?;
        if check.is_request {
            Ok(Outcome { results, request: Some(message) })
        } else {
            Err(Error::new(ErrorKind::Check, format!("{}: {message}", check.place)))
        }
    }

    /// Completes the videos that runs have written to. Later runs add their frames.
    pub fn finish(&mut self) -> Result<(), Error> {
        Ok(self.videos.values_mut().try_for_each(flowg_io::video::Writer::finish)?)
    }
}
