//! One forward pass over a sequence of tokens and embeddings.

use flowg_ir::Tensor;
use flowg_runtime::{Session, Workload};

use crate::entries::{Entry, Rows};
use crate::model::{CHUNK, finite, floats, ints, only};
use crate::{Error, LanguageModel, Result};

/// Stands among token ids for a row of the embeddings.
const EMBEDDED: i32 = -1;

/// A stretch of a sequence.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Segment<'a> {
    /// Token ids.
    Tokens(&'a [u32]),
    /// Rows of [`Contract::embedding_width`](crate::Contract::embedding_width) numbers, each in place of a token.
    Embeddings(&'a [f32]),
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
    tokens: Vec<i32>,
    width: Option<usize>,
    /// A row for each [`EMBEDDED`] among the tokens.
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
        let (mut tokens, mut embeddings) = (Vec::new(), Vec::new());
        for segment in segments {
            match *segment {
                Segment::Tokens(ids) => {
                    model.check_ids(ids, tokens.len())?;
                    tokens.extend(ids.iter().map(|&id| id as i32));
                }
                Segment::Embeddings(numbers) => {
                    tokens.resize(tokens.len() + row_count(model, numbers)?, EMBEDDED);
                    embeddings.extend(numbers);
                }
            }
        }
        let context = model.context(tokens.len());
        LanguageModel::check_count(tokens.len(), context)?;
        let workload = model.workload(context, &[(entry, tokens.len())])?;
        Ok(Self { workload, entry, tokens, width: contract.embedding_width, embeddings })
    }

    /// What to load for it.
    pub fn workload(&self) -> &Workload {
        &self.workload
    }

    /// Runs it on a session of its workload, giving one f32 tensor of rows for each 512 positions.
    pub fn run<'a>(&'a self, session: &'a mut dyn Session) -> impl Iterator<Item = Result<Tensor>> + 'a {
        let mut given = self.embeddings.chunks(self.width.unwrap_or(1));
        self.tokens.chunks(CHUNK).zip((0..).step_by(CHUNK)).map(move |(tokens, start): (_, i32)| {
            let (count, positions) = (tokens.len(), Vec::from_iter(start..start + tokens.len() as i32));
            let mut inputs = vec![ints(&[count], tokens)?, ints(&[count], &positions)?];
            if let Some(width) = self.width {
                let mut all = vec![0.0; count * width];
                let places = all.chunks_mut(width).zip(tokens).filter(|&(_, &token)| token == EMBEDDED);
                places.zip(&mut given).for_each(|((place, _), row)| place.copy_from_slice(row));
                inputs.push(floats(&[count, width], &all)?);
            }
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
