//! One forward pass over a sequence of tokens and embeddings.

use flowg_ir::Tensor;
use flowg_runtime::{Session, Workload};

use crate::entries::{Entry, Rows};
use crate::images::{EMBEDDED, Token};
use crate::model::{CHUNK, finite, only};
use crate::{Contract, Error, Image, LanguageModel, Prompt, Result};

/// A stretch of a sequence.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Segment<'a> {
    /// Token ids.
    Tokens(&'a [u32]),
    /// Rows of [`Contract::embedding_width`](crate::Contract::embedding_width) numbers, each in place of a token.
    Embeddings(&'a [f32]),
    /// An image, for a model that [takes them](crate::Contract::takes_images).
    Image(&'a Image),
}

/// The job of computing the logits or the hidden state at each position of a sequence.
///
/// ```no_run
/// use flowg_llm::{ForwardPass, LanguageModel, Rows, Segment};
/// use flowg_runtime::{LoadOptions, Model};
///
/// let options = LoadOptions::new().take_embeddings().give_hidden_states();
/// let model = LanguageModel::new(Model::load_with("model.gguf", &options)?)?;
/// let soft_prompt = vec![0.5; 3 * model.contract().embedding_width.unwrap()];
/// let job = ForwardPass::new(&model, &[Segment::Embeddings(&soft_prompt), Segment::Tokens(&[7, 8])], Rows::Hidden)?;
/// let mut session = flowg_runtime::select("auto")?.load(job.workload(), &mut |_, _| ())?;
/// for states in job.run(&mut *session) {
///     println!("{}", states?.ty());
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct ForwardPass {
    workload: Workload,
    entry: Entry,
    contract: Contract,
    prompt: Prompt,
    /// The positions of the embeddings that are not those of images, in order, and a row for each.
    embedded: Vec<usize>,
    embeddings: Vec<f32>,
}

impl ForwardPass {
    /// Checks the sequence, and that the model's [contract](LanguageModel::contract) has the ports for it.
    pub fn new(model: &LanguageModel, segments: &[Segment<'_>], rows: Rows) -> Result<Self> {
        let (contract, entry) = (model.contract(), Entry::Pass(rows));
        if model.model().module().is_none() {
            return Err(model.refusal("it holds no graph; load the model that it was compiled from"));
        } else if rows == Rows::Hidden && contract.hidden_width.is_none() {
            return Err(
                model.refusal("it gives no hidden states; load its source with LoadOptions::give_hidden_states")
            );
        }
        let (mut prompt, mut embedded, mut embeddings) = (Prompt::default(), Vec::new(), Vec::new());
        for segment in segments {
            let start = prompt.tokens.len();
            match *segment {
                Segment::Tokens(ids) => prompt.tokens.extend(ids),
                Segment::Embeddings(numbers) => {
                    prompt.tokens.resize(start + row_count(model, numbers)?, 0);
                    embedded.extend(start..prompt.tokens.len());
                    embeddings.extend(numbers);
                }
                Segment::Image(image) => {
                    LanguageModel::check_count(image.tokens(), model.context(image.tokens()))?;
                    prompt.tokens.resize(start + image.tokens(), 0);
                    prompt = prompt.with_image(start, image.clone());
                }
            }
        }
        let context = model.context(prompt.tokens.len());
        prompt.check(model, context)?;
        let workload = model.workload(context, &[(entry, prompt.tokens.len())])?;
        Ok(Self { workload, entry, contract, prompt, embedded, embeddings })
    }

    /// What to load for it.
    pub fn workload(&self) -> &Workload {
        &self.workload
    }

    fn token(&self, position: usize) -> Token<'_> {
        let (token, width) = (self.prompt.token(position), self.contract.embedding_width.unwrap_or(0));
        let embedded =
            |row: usize| Token { id: EMBEDDED, embedding: &self.embeddings[row * width..][..width], ..token };
        self.embedded.binary_search(&position).map_or(token, embedded)
    }

    /// Runs it on a session of its workload, giving one f32 tensor of rows for each run: 512 positions, unless that would
    /// cut an image.
    pub fn run<'a>(&'a self, session: &'a mut dyn Session) -> impl Iterator<Item = Result<Tensor>> + 'a {
        let length = self.prompt.tokens.len();
        let run = move |start: usize| {
            (start < length).then(|| start..self.prompt.end_of_run(start, length.min(start + CHUNK), true))
        };
        std::iter::successors(run(0), move |last| run(last.end)).map(move |positions| {
            let tokens: Vec<_> = positions.map(|position| self.token(position)).collect();
            let mut inputs = vec![Token::column(&tokens, |it| it.id)?, Token::column(&tokens, |it| it.position)?];
            inputs.extend(Token::further_inputs(&tokens, self.contract)?);
            finite(only(Some(session.run(self.entry.name(), &inputs)?))?)
        })
    }
}

fn row_count(model: &LanguageModel, numbers: &[f32]) -> Result<usize> {
    let Some(width) = model.contract().embedding_width else {
        return Err(model.refusal("it takes no embeddings; load its source with LoadOptions::take_embeddings"));
    };
    if !numbers.len().is_multiple_of(width) {
        return Err(Error::Input(format!("{} numbers are no whole embeddings of {width}", numbers.len())));
    } else if let Some(index) = numbers.iter().position(|number| !number.is_finite()) {
        return Err(Error::Input(format!("embedding {} of its segment is not finite", index / width)));
    }
    Ok(numbers.len() / width)
}
