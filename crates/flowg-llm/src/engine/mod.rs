//! Many sequences on one session: they are decoded together, and each starts from what the KV caches already hold.

mod choose;
mod draft;
mod pool;
mod request;
mod step;
mod store;

use std::time::Duration;

use flowg_frontends::contract::Size;
use flowg_ir::{Bindings, StateId};
use flowg_runtime::{Session, Workload};

use crate::cache::{PAGE, PAGES};
use crate::entries::sampler::Sampler;
use crate::entries::{Entry, WRITES};
use crate::grammar::NextMask;
use crate::images::longest_run;
use crate::model::{CHUNK, Graph};
use crate::{Error, LanguageModel, Result, Sampling};
pub use draft::DraftModel;
use pool::Pool;
pub use request::{Logprobs, Output, Request, Started};
use store::{Rewind, Sequence, Store};

/// The most sequences at once.
const MAX_SLOTS: usize = 256;
/// The slots that nobody asked for by number.
const USUAL_SLOTS: usize = 16;
/// The context that nobody asked for by size, where the KV cache cannot grow as it fills.
const UNPAGED_CONTEXT: usize = 4096;
/// The tokens for whose KV cache placement leaves room on a GPU, unless a context was asked for by size.
const RESERVED_CONTEXT: usize = 16384;
/// The pages that an engine starts with.
const FIRST_PAGES: usize = 4;
/// How far before the end of a prompt its state is kept. Templates write the start of an answer in one way to ask for it,
/// and in another once it is history.
const CHECKPOINT_MARGIN: usize = 16;
/// The rows of logits that last for one step: those after guesses and inside a prompt that is scored, and copies.
const SPARE_ROWS: usize = 64;

/// A running sequence.
#[derive(Clone)]
struct Job {
    sequence: Sequence,
    sampling: Sampling,
    prompt: usize,
    limit: usize,
    /// The positions at which its state is yet to be kept, the next one last.
    checkpoints: Vec<usize>,
    arrival: u64,
    bias: Vec<(u32, f32)>,
    withheld: (Vec<u32>, usize),
    mask: Option<NextMask>,
    logprobs: Option<usize>,
    /// Those so far, until its first token takes them along.
    prompt_logprobs: Option<Vec<Logprobs>>,
    /// Within a step, the last tokens of its text, which have yet to be checked.
    guesses: Vec<u32>,
    /// How many guesses held in its last step.
    last_run: usize,
}

impl Job {
    fn is_complete(&self) -> bool {
        self.sequence.text.tokens.len() == self.prompt + self.limit
    }
}

/// Generates for several prompts at once, or for one after another, as in a chat.
///
/// ```no_run
/// use flowg_llm::{Engine, LanguageModel, Sampling};
///
/// let model = LanguageModel::new(flowg_runtime::Model::load("model.gguf")?)?;
/// let mut engine = Engine::new(&model, Some(2))?;
/// let mut session = flowg_runtime::select("auto")?.load(engine.workload(), &mut |_, _| ())?;
/// for prompt in [[1, 2], [1, 3]] {
///     engine.start(&prompt, 10, Sampling::default())?;
/// }
/// while engine.running() > 0 {
///     for output in engine.step(&mut *session)? {
///         println!("sequence {}: token {}", output.slot, output.token?);
///     }
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Engine {
    model: LanguageModel,
    workload: Workload,
    context: usize,
    entries: Vec<Entry>,
    slots: Vec<Option<Job>>,
    store: Store,
    takes_checkpoints: bool,
    arrivals: u64,
    spare_rows: usize,
    /// The most guesses for one sequence in a step.
    speculation: usize,
    /// How long the last step took that only decoded.
    pace: Duration,
}

/// What an engine is made for.
#[derive(Clone, Copy)]
struct Demand {
    slots: usize,
    context: usize,
    /// The most tokens of all prompts together.
    longest: usize,
    /// Whether the work is known, so that all its memory is set aside at once.
    is_known: bool,
}

/// The pools for a demand, of the state that `graph` keeps. Of a compiled model, nothing can be copied or resized.
fn store(model: &LanguageModel, graph: Option<&Graph>, demand: Demand) -> Store {
    let bytes = |slots: &[StateId]| {
        let sizes = [(Size::Sequences.name(), 1), (PAGES, 1), (Size::Context.name(), demand.context as i64)];
        let types = graph.into_iter().flat_map(|graph| slots.iter().map(|&slot| graph.module.state(slot).ty()));
        let each = types.map(|ty| (ty.elements() * ty.dtype().bytes() as i64).eval(&Bindings::from_iter(sizes)));
        each.fold(0, |sum: u64, bytes| sum.saturating_add(bytes.map_or(u64::MAX, |bytes| bytes as u64)))
    };
    let (kept, (least, most)) = (graph.map(|graph| graph.kept.clone()), model.bounds(Size::Sequences));
    let is_open = kept.as_ref().is_some_and(|kept| !kept.has_others);
    let (kept, grows) = (kept.unwrap_or_default(), is_open && !demand.is_known);
    let rewind = match kept.ring {
        _ if model.is_recurrent() => Rewind::Never,
        Some(ring) => Rewind::Within { ring, room: longest_run(model.contract()) },
        None => Rewind::Freely,
    };
    let (has_state, most_retained) =
        (!is_open || !kept.own.is_empty(), if grows { 2 * demand.slots + 1 } else { demand.slots });
    let rows = if grows && has_state { (demand.slots + most_retained).min(most) } else { demand.slots }.max(least);
    let all_pages = demand.context.div_ceil(PAGE) * demand.slots;
    let pages = match grows {
        true => [FIRST_PAGES.min(all_pages), i32::MAX as usize / PAGE],
        false => [all_pages; 2],
    };
    Store {
        rows: Pool::new(bytes(&kept.own), if grows { least } else { rows }, rows),
        pages: kept.table.map(|_| Pool::new(bytes(&kept.paged), pages[0], pages[1])),
        rewind,
        has_state,
        copies_state: has_state && grows && rows > demand.slots,
        retained: Default::default(),
        most_retained,
    }
}

impl Engine {
    /// An engine for so many sequences at once, or by default for 16. Unless the model has been given a
    /// [context](LanguageModel::with_context), each may grow to the length that it was trained for: the KV cache grows as
    /// it fills. Where it cannot, as in a model that is compiled already, each gets 4,096 tokens, or a single one 8,192.
    pub fn new(model: &LanguageModel, slots: Option<usize>) -> Result<Self> {
        let slots = slots.unwrap_or(USUAL_SLOTS.min(model.bounds(Size::Sequences).1));
        let unpaged = if slots == 1 { 2 * UNPAGED_CONTEXT } else { UNPAGED_CONTEXT };
        let context = model.context(if model.has_plain_caches() { usize::MAX } else { unpaged });
        Self::with(model, Demand { slots, context, longest: CHUNK, is_known: false }, Entry::for_one_slot().collect())
    }

    /// An engine that loads no more than these sequences need. `longest` bounds the tokens of all their prompts.
    pub(crate) fn only_for(
        model: &LanguageModel,
        [slots, context, longest]: [usize; 3],
        sampling: &Sampling,
    ) -> Result<Self> {
        let mut entries = vec![Entry::Prefill, Entry::Decode(1), Entry::Sample(Sampler::of(sampling))];
        entries.extend(sampling.penalizes().then_some(Entry::Penalize));
        Self::with(model, Demand { slots, context, longest, is_known: true }, entries)
    }

    fn with(model: &LanguageModel, demand: Demand, mut entries: Vec<Entry>) -> Result<Self> {
        let Demand { slots, context, longest, is_known } = demand;
        if !(1..=MAX_SLOTS).contains(&slots) {
            return Err(Error::Input(format!("{slots} sequences at once are out of range: 1 to {MAX_SLOTS}")));
        }
        let mut graph = model.graph_for(context, slots > 1 || !is_known)?;
        let spare_rows = if graph.is_some() && !is_known { SPARE_ROWS } else { 0 };
        let speculation = if spare_rows > 0 && !model.is_recurrent() { model.speculation } else { 0 };
        if let Some(graph) = &mut graph {
            let widest = if speculation > 0 { slots.max(draft::CHECKED) } else { slots };
            entries.extend(Entry::BATCHES[1..].iter().copied().filter(|batch| batch / 2 < widest).map(Entry::Decode));
            entries.extend([Entry::Mask, Entry::CopyLogits, Entry::Score].into_iter().filter(|_| spare_rows > 0));
            graph.spare_rows = spare_rows;
        } else if !model.model().functions().iter().any(|name| *name == Entry::Prefill.name()) {
            return Err(model.refusal("it was compiled without the entries that sample; compile it again"));
        }
        let store = store(model, graph.as_ref(), demand);
        entries.extend(store.pages.iter().flat_map(|_| [Entry::MapPages, Entry::CopyPage]));
        entries.extend(store.copies_state.then_some(Entry::CopyState));

        let mut workload = model.workload_of(graph.as_ref(), &entries, context)?;
        workload = store.sizes().iter().fold(workload, |workload, (symbol, size)| workload.fix(symbol, size));
        let reserved = model.context(RESERVED_CONTEXT).min(context).div_ceil(PAGE);
        if store.pages.as_ref().is_some_and(|pages| pages.len() < reserved) {
            workload = workload.reserve(PAGES, reserved as i64);
        }
        let wanted = slots + speculation.min(draft::CHECKED);
        let sizes = [(Size::Tokens.name(), longest.min(CHUNK)), (Size::Wanted.name(), wanted), (WRITES, CHUNK)];
        let sizes = Bindings::from_iter(sizes.map(|(symbol, size)| (symbol, size as i64)));
        workload = entries.iter().fold(workload, |workload, entry| workload.expect(entry.name(), sizes.clone()));
        let (slots, takes_checkpoints) = (vec![None; slots], store.copies_state && store.rewind != Rewind::Freely);
        let (model, arrivals, pace) = (model.clone(), 0, Duration::ZERO);
        Ok(Self {
            model,
            workload,
            context,
            entries,
            slots,
            store,
            takes_checkpoints,
            arrivals,
            spare_rows,
            speculation,
            pace,
        })
    }

    /// What to load for it. It must then be the only user of that one session.
    pub fn workload(&self) -> &Workload {
        &self.workload
    }

    /// The most tokens of one sequence that the model sees.
    pub fn context(&self) -> usize {
        self.context
    }

    /// How many sequences it can run at once.
    pub fn slots(&self) -> usize {
        self.slots.len()
    }

    /// How many it is running.
    pub fn running(&self) -> usize {
        self.slots.iter().flatten().count()
    }

    /// Checks a prompt and gives it a free slot. At least one token and at most `limit` will follow it.
    pub fn start(&mut self, prompt: &[u32], limit: usize, sampling: Sampling) -> Result<Started> {
        self.submit(Request::new(prompt, limit, sampling))
    }

    /// Refuses what [`submit`](Self::submit) would refuse even if a slot were free. A clone gives the same verdict.
    pub fn check(&self, request: &Request) -> Result<()> {
        let Request { prompt, sampling, bias, constraint, logprobs, scores_prompt, .. } = request;
        prompt.check(&self.model, self.context)?;
        sampling.check()?;
        let fault = if let Some((token, _)) = bias.iter().find(|(token, _)| *token as usize >= self.model.vocabulary())
        {
            format!("there is no token {token} to bias: ids run from 0 to {}", self.model.vocabulary() - 1)
        } else if let Some((token, bias)) = bias.iter().find(|(_, bias)| bias.is_nan() || *bias > 1e6) {
            format!("a bias of {bias} for token {token} is out of range: up to 1000000")
        } else if *logprobs > Some(Logprobs::MOST) {
            format!("log probabilities are given for at most {} of the likeliest tokens", Logprobs::MOST)
        } else if *scores_prompt && prompt.has_images() {
            "a prompt with images has no log probabilities".into()
        } else if self.spare_rows == 0 && (constraint.is_some() || logprobs.is_some() || *scores_prompt) {
            "a compiled model has no grammars or log probabilities; load the file that it was made from".into()
        } else {
            return Ok(());
        };
        Err(Error::Input(fault))
    }

    /// Checks a request and gives it a free slot.
    pub fn submit(&mut self, request: Request) -> Result<Started> {
        self.check(&request)?;
        let Request { prompt, limit, sampling, salt, bias, withheld, constraint, logprobs, scores_prompt, generated } =
            request;
        let slot =
            self.slots.iter().position(Option::is_none).ok_or_else(|| Error::Input("every slot is in use".into()))?;
        let (length, running) = (prompt.tokens.len(), || self.slots.iter().flatten().map(|job| &job.sequence));
        let common = self.store.common(&prompt, &salt, running());
        let sequence =
            if scores_prompt { Sequence::new(prompt, salt) } else { self.store.start(prompt, &salt, running()) };
        let (reused, checkpoints) = (sequence.fed, self.checkpoints(&sequence, common, limit));
        // The last token is never fed back, so it needs no position.
        let limit = limit.clamp(1, self.context - length + 1);
        self.arrivals += 1;
        self.slots[slot] = Some(Job {
            sequence,
            sampling,
            prompt: length - generated,
            limit: limit + generated,
            checkpoints,
            arrival: self.arrivals,
            bias,
            withheld,
            mask: constraint.as_ref().map(NextMask::first),
            logprobs,
            prompt_logprobs: scores_prompt.then(Vec::new),
            guesses: Vec::new(),
            last_run: 0,
        });
        Ok(Started { slot, reused, limit })
    }

    /// Where to keep the state of a new sequence: shortly before the end of its prompt, and where it parts from a text
    /// whose `common` prefix it could not reuse, since others are likely to part there too.
    fn checkpoints(&self, sequence: &Sequence, common: usize, limit: usize) -> Vec<usize> {
        let length = sequence.text.tokens.len();
        // A ring that has not wrapped can be wound back to any place.
        let never_wraps =
            matches!(self.store.rewind, Rewind::Within { ring, .. } if length.saturating_add(limit) <= ring);
        let mut places = vec![sequence.text.boundary(length.saturating_sub(CHECKPOINT_MARGIN))];
        places.extend(Some(common).filter(|&common| common < places[0]));
        places.retain(|&place| self.takes_checkpoints && !never_wraps && place >= sequence.fed + CHECKPOINT_MARGIN);
        places
    }

    /// Frees a slot before its limit. Its tokens are kept to be reused.
    pub fn stop(&mut self, slot: usize) {
        if let Some(job) = self.slots.get_mut(slot).and_then(Option::take) {
            self.store.retain(job.sequence);
        }
    }

    /// If no sequence is running, forgets those that were kept, and gives their memory back to the device.
    pub fn release(&mut self, session: &mut dyn Session) -> Result<()> {
        if self.running() == 0 { self.store.shrink(session) } else { Ok(()) }
    }

    /// Stops every sequence, and forgets those that were kept.
    pub(crate) fn clear(&mut self) {
        self.slots.fill(None);
        self.store.clear();
    }
}
