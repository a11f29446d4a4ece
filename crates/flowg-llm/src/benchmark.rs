//! The tests of `llama-bench` and `llama-batched-bench`: prefill and decoding.

use std::time::{Duration, Instant};

use flowg_runtime::{EnergyEstimate, Session, Timing, Workload};

use crate::entries::Entry;
use crate::generation::Decoding;
use crate::model::{chosen, feed};
use crate::{Engine, Error, LanguageModel, Request, Result, Sampling};

/// Enough tokens for every queued run to have been recorded before the timing starts.
const WARM_UP_TOKENS: usize = 16;

/// What is timed. It prints as `pp512` or `tg128`, or for 16 sequences as `tg128x16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Test {
    /// Prefilling this many tokens, and choosing the one after the last.
    Prompt(usize),
    /// Generating this many tokens greedily.
    Generate(usize),
    /// Prefilling this many tokens for each of so many sequences.
    Prompts(usize, usize),
    /// Then generating this many for each, all together.
    GenerateAll(usize, usize),
}

impl Test {
    /// How many tokens it handles.
    pub fn tokens(self) -> usize {
        match self {
            Self::Prompt(tokens) | Self::Generate(tokens) => tokens,
            Self::Prompts(tokens, sequences) | Self::GenerateAll(tokens, sequences) => tokens * sequences,
        }
    }
}

impl std::fmt::Display for Test {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Prompt(tokens) => write!(f, "pp{tokens}"),
            Self::Generate(tokens) => write!(f, "tg{tokens}"),
            Self::Prompts(tokens, sequences) => write!(f, "pp{tokens}x{sequences}"),
            Self::GenerateAll(tokens, sequences) => write!(f, "tg{tokens}x{sequences}"),
        }
    }
}

type Sample = (Duration, EnergyEstimate);

fn sample(session: &mut dyn Session, job: impl FnOnce(&mut dyn Session) -> Result<()>) -> Result<Sample> {
    let (before, start) = (session.energy(), Instant::now());
    job(session).map(|()| (start.elapsed(), session.energy().since(before)))
}

/// The job of timing a model on made-up tokens. It needs no tokenizer.
pub struct Benchmark {
    workload: Workload,
    tests: Vec<Test>,
    depth: usize,
    vocabulary: usize,
    /// For several sequences, whose prompts have `depth` tokens.
    engine: Option<Engine>,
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
        let runs: Vec<_> = [(Entry::Prompt, prompt.max(depth)), (Entry::Greedy, generate.min(1))]
            .into_iter()
            .filter(|run| run.1 > 0)
            .collect();
        let tests =
            [Test::Prompt(prompt), Test::Generate(generate)].into_iter().filter(|test| test.tokens() > 0).collect();
        Ok(Self {
            workload: model.workload(context, &runs)?,
            tests,
            depth,
            vocabulary: model.vocabulary(),
            engine: None,
        })
    }

    /// Tests of several sequences at once, as a server runs them: their prompts, and then `generate` tokens each.
    pub fn of_sequences(model: &LanguageModel, prompt: usize, generate: usize, sequences: usize) -> Result<Self> {
        let (single, longest) =
            (Self::new(model, 0, generate, prompt.max(1))?, prompt.max(1).saturating_mul(sequences));
        let engine = Engine::only_for(
            model,
            [sequences, model.context(single.depth + generate), longest],
            &Sampling::default(),
        )?;
        let tests = [Test::Prompts(prompt, sequences), Test::GenerateAll(generate, sequences)]
            .into_iter()
            .filter(|test| test.tokens() > 0)
            .collect();
        Ok(Self { workload: engine.workload().clone(), tests, engine: Some(engine), ..single })
    }

    /// Runs a test of several sequences, and calls `begin` where the part that counts does.
    fn all_at_once(
        &self,
        engine: &Engine,
        session: &mut dyn Session,
        test: Test,
        begin: impl Fn(&mut dyn Session) -> Result<()>,
    ) -> Result<Sample> {
        let (mut engine, mut texts) = (engine.clone(), Vec::new());
        let finish = |engine: &mut Engine, session: &mut dyn Session| {
            while engine.running() > 0 {
                engine.step(session)?.into_iter().try_for_each(|output| output.token.map(drop))?;
            }
            Result::Ok(())
        };
        for sequence in 0..engine.slots() {
            let text = texts.push_mut(self.made_up(sequence * (self.depth + 1), self.depth + 1));
            engine.start(&text[..self.depth], 1, Sampling::default())?;
        }
        if let Test::GenerateAll(tokens, _) = test {
            finish(&mut engine, session)?;
            // Each goes on from its slot with one more token, which is decoded too, so that all start together.
            for text in texts {
                engine.submit(Request { generated: 1, ..Request::new(text, tokens, Sampling::default()) })?;
            }
        }
        begin(session)?;
        sample(session, |session| finish(&mut engine, session))
    }

    fn made_up(&self, start: usize, count: usize) -> Vec<u32> {
        (start..start + count)
            .map(|position| (position as u64 * 2_654_435_761 % self.vocabulary as u64) as u32)
            .collect()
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
        Ok(self.measure(session, test, repeats)?.into_iter().map(|(time, _)| time).collect())
    }

    /// The same, with the energy beside each time.
    pub fn measure(
        &self,
        session: &mut dyn Session,
        test: Test,
        repeats: usize,
    ) -> Result<Vec<(Duration, EnergyEstimate)>> {
        if let Some(engine) = &self.engine {
            let samples = (0..=repeats).map(|_| self.all_at_once(engine, session, test, |_| Ok(())));
            return Ok(samples.collect::<Result<Vec<_>>>()?.split_off(1));
        }
        self.prefill(session, 0, self.depth)?;
        self.rewind(session)?;
        self.once(
            session,
            if let Test::Generate(tokens) = test { Test::Generate(tokens.min(WARM_UP_TOKENS)) } else { test },
        )?;
        (0..repeats)
            .map(|_| self.rewind(session).and_then(|()| sample(session, |session| self.once(session, test))))
            .collect()
    }

    /// Runs a test that has just been timed once more, and times each dispatch.
    pub fn profile(&self, session: &mut dyn Session, test: Test) -> Result<Vec<Timing>> {
        if let Some(engine) = &self.engine {
            self.all_at_once(engine, session, test, |session| Ok(session.start_profile()?))?;
            return Ok(session.end_profile()?);
        }
        self.rewind(session)?;
        session.start_profile()?;
        self.once(session, test)?;
        Ok(session.end_profile()?)
    }

    /// Goes back to the position after the untimed tokens, whose KV cache no test touches.
    fn rewind(&self, session: &mut dyn Session) -> Result<()> {
        if self.depth == 0 { Ok(session.reset()?) } else { self.prefill(session, self.depth - 1, 1) }
    }

    fn once(&self, session: &mut dyn Session, test: Test) -> Result<()> {
        match test {
            Test::Prompt(tokens) => self.prefill(session, self.depth, tokens),
            Test::Generate(tokens) => {
                let mut decoding = Decoding::new(tokens);
                (0..tokens).try_for_each(|_| decoding.next(session).map(drop))
            }
            _ => Err(Error::Input(format!("{test} is not a test of this benchmark"))),
        }
    }

    fn prefill(&self, session: &mut dyn Session, start: usize, count: usize) -> Result<()> {
        if count > 0 {
            feed(session, Entry::Prompt, &self.made_up(start, count), start)?;
            chosen(session.drain()?)?;
        }
        Ok(())
    }
}
