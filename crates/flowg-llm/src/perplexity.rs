//! How well a model predicts a text.

use std::ops::Range;

use flowg_runtime::{Session, Workload};
use rayon::prelude::*;

use crate::entries::Entry;
use crate::model::{CHUNK, feed, finite, only};
use crate::prompt::encoded;
use crate::{Error, LanguageModel, Result, Tokenizer};

/// The window, unless the model has a context set or a shorter one.
const USUAL_WINDOW: usize = 2048;

/// The job of measuring the perplexity of a text: e to the mean negative log-likelihood of its tokens.
///
/// Each token is scored once, but for the first of a model without a BOS. A text that is longer than the context goes
/// through windows, each of which starts afresh with half a window of the text before.
///
/// ```no_run
/// use flowg_llm::{LanguageModel, Perplexity};
///
/// let model = LanguageModel::new(flowg_runtime::Model::load("model.gguf")?)?;
/// let job = Perplexity::new(&model, &model.tokenizer()?, "The cat sat on the mat.")?;
/// let mut session = flowg_runtime::select("auto")?.load(job.workload(), &mut |_, _| ())?;
/// println!("{}", job.run(&mut *session, &mut |_, _| ())?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Perplexity {
    workload: Workload,
    /// What goes in front of each window.
    leading: Vec<u32>,
    tokens: Vec<u32>,
    /// The tokens of the text in a window.
    window: usize,
    vocabulary: usize,
}

/// `-log softmax(logits)[token]`.
fn surprise(logits: &[f32], token: u32) -> f64 {
    let most = logits.iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - most).exp())).sum();
    sum.ln() + f64::from(most) - f64::from(logits[token as usize])
}

impl Perplexity {
    /// Tokenizes the text, in which the spelling of a control token stays text.
    pub fn new(model: &LanguageModel, tokenizer: &Tokenizer, text: &str) -> Result<Self> {
        let (leading, tokens) = (tokenizer.leading.clone(), encoded(tokenizer, text, false)?);
        model.check_ids(&leading, 0)?;
        model.check_ids(&tokens, leading.len())?;
        let length = leading.len() + tokens.len();
        let context = model.context(length.min(USUAL_WINDOW)).min(length);
        if tokens.is_empty() || length < 2 {
            return Err(Error::Input("the text is too short to predict any of it".into()));
        } else if context < length.min(leading.len() + 2) {
            return Err(Error::Input(format!("a context of {context} is too short to predict anything")));
        }
        let workload = model.workload(context, &[(Entry::Logits, context)])?;
        Ok(Self { workload, window: context - leading.len(), leading, tokens, vocabulary: model.vocabulary() })
    }

    /// What to load for it.
    pub fn workload(&self) -> &Workload {
        &self.workload
    }

    fn scored(&self) -> Range<usize> {
        usize::from(self.leading.is_empty())..self.tokens.len()
    }

    /// The number of tokens that are scored.
    pub fn tokens(&self) -> usize {
        self.scored().len()
    }

    /// The summed surprise at the tokens from `first` on, in a window of the text.
    fn score(&self, session: &mut dyn Session, window: Range<usize>, first: usize) -> Result<f64> {
        let tokens = [&self.leading[..], &self.tokens[window.clone()]].concat();
        let (first, mut sum) = (first - window.start + self.leading.len(), 0.0);
        for (chunk, start) in tokens[..tokens.len() - 1].chunks(CHUNK).zip((0..).step_by(CHUNK)) {
            feed(session, Entry::Logits, chunk, start)?;
            let logits = finite(only(session.drain()?)?)?.to_f32();
            let rows =
                logits.par_chunks(self.vocabulary).zip(&tokens[start + 1..]).skip(first.saturating_sub(start + 1));
            // They are added in order, so that no result depends on the threads.
            sum += rows.map(|(row, &next)| surprise(row, next)).collect::<Vec<_>>().iter().sum::<f64>();
        }
        Ok(sum)
    }

    /// Runs it on a session of its workload, while `progress` is told the tokens done and their total.
    pub fn run(&self, session: &mut dyn Session, progress: &mut dyn FnMut(u64, u64)) -> Result<f64> {
        let (Range { start: mut first, end: all }, mut start, mut sum) = (self.scored(), 0, 0.0);
        while first < all {
            let end = all.min(start + self.window);
            sum += self.score(session, start..end, first)?;
            progress(end as u64, all as u64);
            (first, start) = (end, start + self.window.div_ceil(2));
        }
        Ok((sum / self.tokens() as f64).exp())
    }
}
