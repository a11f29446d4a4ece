//! Running an encoder on texts of like lengths at once.

use std::cmp::Reverse;

use flowg_frontends::contract::Size;
use flowg_frontends::encoder::Encoding;
use flowg_ir::Bindings;
use flowg_runtime::{Session, Workload};

use super::{Encoder, EncoderInput};
use crate::model::{ints, only};
use crate::{Error, Result};

/// The most tokens in one run, with their padding, unless one text has more.
const RUN_TOKENS: usize = 8192;
/// The most texts in one run.
const RUN_TEXTS: usize = 64;
/// Texts are padded to a multiple of this, so that few sizes are recorded.
const LENGTH_STEP: usize = 8;

/// The job of encoding texts. One session of its workload serves any number of calls; see [`Encoder`].
pub struct EncoderJob {
    workload: Workload,
    longest: usize,
    /// The most texts in a run.
    texts: usize,
    width: usize,
}

impl EncoderJob {
    /// A job for texts of up to `longest` tokens.
    pub fn new(encoder: &Encoder, longest: usize) -> Self {
        let longest = longest.clamp(1, encoder.most_tokens());
        let (fitting, model) = ((RUN_TOKENS / longest).clamp(1, RUN_TEXTS), &encoder.model);
        let largest = Bindings::from_iter([(Encoding::TEXTS, fitting as i64), (Encoding::LENGTH, longest as i64)]);
        let mut workload = Workload::new(model.clone()).expect(Encoding::FUNCTION, largest);
        // A language model keeps a sequence for each text, however short.
        let has_sequences = model.symbols().iter().any(|symbol| symbol.name() == Size::Sequences.name());
        if has_sequences {
            workload = workload.fix(Size::Sequences.name(), fitting as i64).fix(Size::Context.name(), longest as i64);
        }
        Self { workload, longest, texts: if has_sequences { fitting } else { RUN_TEXTS }, width: encoder.width }
    }

    /// What to load for it.
    pub fn workload(&self) -> &Workload {
        &self.workload
    }

    /// The row of each input, in their order. The others in a run change only its rounding.
    pub fn run(&self, session: &mut dyn Session, inputs: &[EncoderInput]) -> Result<Vec<Vec<f32>>> {
        let mut order: Vec<_> = (0..inputs.len()).collect();
        order.sort_by_key(|&index| Reverse(inputs[index].tokens()));
        let (mut rows, mut rest) = (vec![Vec::new(); inputs.len()], &order[..]);
        while let Some(tokens) = rest.first().map(|&index| inputs[index].tokens()) {
            if tokens > self.longest {
                return Err(Error::TooLong { tokens, is_exact: true, context: self.longest });
            }
            let length = tokens.next_multiple_of(LENGTH_STEP).min(self.longest);
            let is_mostly_text = |index: &&usize| inputs[**index].tokens() + LENGTH_STEP > length * 3 / 4;
            let count = rest.iter().take((RUN_TOKENS / length).clamp(1, self.texts)).take_while(is_mostly_text).count();
            let (batch, later) = rest.split_at(count);
            let numbers = run_padded(session, &Vec::from_iter(batch.iter().map(|&index| &inputs[index])), length)?;
            batch.iter().zip(numbers.chunks(self.width)).for_each(|(&index, row)| rows[index] = row.into());
            rest = later;
        }
        Ok(rows)
    }
}

fn run_padded(session: &mut dyn Session, batch: &[&EncoderInput], length: usize) -> Result<Vec<f32>> {
    let padded =
        batch.iter().flat_map(|input| input.tokens.iter().copied().chain(std::iter::repeat((0, 0))).take(length));
    let (tokens, types): (Vec<_>, Vec<_>) = padded.map(|(id, kind)| (id as i32, i32::from(kind))).unzip();
    let (starts, lengths): (Vec<_>, Vec<_>) =
        batch.iter().map(|input| (input.start as i32, input.tokens() as i32)).unzip();
    let (grid, column) = (&[batch.len(), length], &[batch.len()]);
    let inputs = [ints(grid, &tokens)?, ints(grid, &types)?, ints(column, &starts)?, ints(column, &lengths)?];
    let numbers = only(Some(session.run(Encoding::FUNCTION, &inputs)?))?.to_f32();
    if !numbers.iter().all(|number| number.is_finite()) {
        return Err(Error::Model("the model's rows are not finite: its weights are damaged, or it overflows".into()));
    }
    Ok(numbers)
}
