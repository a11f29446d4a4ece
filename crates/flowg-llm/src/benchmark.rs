//! The two tests of `llama-bench`: reading a prompt, and generating.

use std::time::{Duration, Instant};

use flowg_runtime::{Session, Timing, Workload};

use crate::entries::{GREEDY, PROMPT};
use crate::generation::Decoding;
use crate::model::{chosen, feed};
use crate::{Error, LanguageModel, Result};

/// Enough tokens for every queued run to have been recorded before the timing starts.
const WARM_UP_TOKENS: usize = 16;

/// What is timed. It prints as `pp512` or `tg128`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Test {
    /// Reading this many tokens, and choosing the one after the last.
    Prompt(usize),
    /// Generating this many tokens greedily.
    Generate(usize),
}

impl Test {
    /// How many tokens it handles.
    pub fn tokens(self) -> usize {
        let (Self::Prompt(tokens) | Self::Generate(tokens)) = self;
        tokens
    }
}

impl std::fmt::Display for Test {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", if matches!(self, Self::Prompt(_)) { "pp" } else { "tg" }, self.tokens())
    }
}

/// The job of timing a model on made-up tokens. It needs no tokenizer.
pub struct Benchmark {
    workload: Workload,
    tests: Vec<Test>,
    depth: usize,
    vocabulary: usize,
}

impl Benchmark {
    /// Tests of `prompt` and of `generate` tokens, each after `depth` untimed ones. A test of no tokens is left out.
    pub fn new(model: &LanguageModel, prompt: usize, generate: usize, depth: usize) -> Result<Self> {
        let needed = depth.saturating_add(prompt.max(generate));
        let context = model.context(needed);
        if needed > context {
            return Err(Error::Input(format!(
                "the tests need {needed} positions, more than the context of {context}; raise --ctx"
            )));
        }
        let runs: Vec<_> =
            [(PROMPT, prompt.max(depth)), (GREEDY, generate.min(1))].into_iter().filter(|run| run.1 > 0).collect();
        let tests =
            [Test::Prompt(prompt), Test::Generate(generate)].into_iter().filter(|test| test.tokens() > 0).collect();
        Ok(Self { workload: model.workload(context, &runs)?, tests, depth, vocabulary: model.vocabulary() })
    }

    /// What to load for it.
    pub fn workload(&self) -> &Workload {
        &self.workload
    }

    /// Its tests.
    pub fn tests(&self) -> &[Test] {
        &self.tests
    }

    /// Times one of its tests `repeats` times, after a warm-up.
    pub fn time(&self, session: &mut dyn Session, test: Test, repeats: usize) -> Result<Vec<Duration>> {
        self.read(session, 0, self.depth)?;
        self.rewind(session)?;
        self.once(
            session,
            if let Test::Generate(tokens) = test { Test::Generate(tokens.min(WARM_UP_TOKENS)) } else { test },
        )?;
        let sample = |_| {
            self.rewind(session)?;
            let start = Instant::now();
            self.once(session, test).map(|()| start.elapsed())
        };
        (0..repeats).map(sample).collect()
    }

    /// Runs a test that has just been timed once more, and times each dispatch.
    pub fn profile(&self, session: &mut dyn Session, test: Test) -> Result<Vec<Timing>> {
        self.rewind(session)?;
        session.start_profile()?;
        self.once(session, test)?;
        Ok(session.end_profile()?)
    }

    /// Goes back to the position after the untimed tokens, whose cache no test touches.
    fn rewind(&self, session: &mut dyn Session) -> Result<()> {
        if self.depth == 0 { Ok(session.reset()?) } else { self.read(session, self.depth - 1, 1) }
    }

    fn once(&self, session: &mut dyn Session, test: Test) -> Result<()> {
        match test {
            Test::Prompt(tokens) => self.read(session, self.depth, tokens),
            Test::Generate(tokens) => {
                let mut decoding = Decoding::new(tokens);
                (0..tokens).try_for_each(|_| decoding.next(session).map(drop))
            }
        }
    }

    fn read(&self, session: &mut dyn Session, start: usize, count: usize) -> Result<()> {
        if count > 0 {
            let scattered = (start..start + count)
                .map(|position| (position as u64 * 2_654_435_761 % self.vocabulary as u64) as u32);
            feed(session, PROMPT, &scattered.collect::<Vec<_>>(), start)?;
            chosen(session.drain()?)?;
        }
        Ok(())
    }
}
