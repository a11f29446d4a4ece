//! Running an encoder on texts of like lengths at once.

use std::cmp::Reverse;
use std::sync::OnceLock;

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

/// What decides, for a kind of device, whether texts of unlike lengths share a run.
#[derive(Clone, Copy)]
struct Costs {
    /// A run of its own takes as long as so many tokens of padding.
    run: usize,
    /// Texts are padded to a multiple of this.
    length_step: usize,
}

impl Costs {
    /// Each token costs its arithmetic, and a run little more than a pass over the weights.
    const CPU: Self = Self { run: 32, length_step: 1 };
    /// A run must be large to fill the device, and each new size is recorded.
    const GPU: Self = Self { run: 1024, length_step: 8 };
}

/// The job of encoding texts. One session of its workload serves any number of calls; see [`Encoder`].
pub struct EncoderJob {
    workload: Workload,
    longest: usize,
    /// The most texts in a run.
    texts: usize,
    width: usize,
    /// Those of its session's device, from the first run on.
    costs: OnceLock<Costs>,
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
        let texts = if has_sequences { fitting } else { RUN_TEXTS };
        Self { workload, longest, texts, width: encoder.width, costs: OnceLock::new() }
    }

    /// What to load for it.
    pub fn workload(&self) -> &Workload {
        &self.workload
    }

    fn padded(&self, tokens: usize, costs: Costs) -> usize {
        tokens.next_multiple_of(costs.length_step).min(self.longest)
    }

    /// How many texts go in each run, for the least cost of padding and of runs. `lengths` descend.
    fn partition(&self, lengths: &[usize], costs: Costs) -> Vec<usize> {
        // For the texts from each on: their least cost, and the size of their first run.
        let mut best = vec![(0, 0); lengths.len() + 1];
        for (start, &tokens) in lengths.iter().enumerate().rev() {
            let length = self.padded(tokens, costs);
            let most = (RUN_TOKENS / length).clamp(1, self.texts).min(lengths.len() - start);
            let options = (1..=most).map(|count| (costs.run + count * length + best[start + count].0, count));
            best[start] = options.min_by_key(|&(cost, count)| (cost, Reverse(count))).unwrap_or_default();
        }
        let starts = std::iter::successors(Some(0), |&start| (start < lengths.len()).then(|| start + best[start].1));
        starts.map(|start| best[start].1).filter(|&count| count > 0).collect()
    }

    /// The row of each input, in their order. The others in a run change only its rounding.
    pub fn run(&self, session: &mut dyn Session, inputs: &[EncoderInput]) -> Result<Vec<Vec<f32>>> {
        let mut order: Vec<_> = (0..inputs.len()).collect();
        order.sort_by_key(|&index| Reverse(inputs[index].tokens()));
        let lengths = Vec::from_iter(order.iter().map(|&index| inputs[index].tokens()));
        if let Some(&tokens) = lengths.first().filter(|&&tokens| tokens > self.longest) {
            return Err(Error::TooLong { tokens, is_exact: true, context: self.longest });
        }
        let costs = *self.costs.get_or_init(|| if session.receipt().device == "cpu" { Costs::CPU } else { Costs::GPU });
        let (mut rows, mut rest) = (vec![Vec::new(); inputs.len()], &order[..]);
        for count in self.partition(&lengths, costs) {
            let (batch, later) = rest.split_at(count);
            let texts = Vec::from_iter(batch.iter().map(|&index| &inputs[index]));
            let numbers = run_padded(session, &texts, self.padded(texts[0].tokens(), costs))?;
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
