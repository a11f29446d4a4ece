//! Many sequences on one session: they are decoded together, and each starts from what the KV caches already hold.

mod pool;
mod step;
mod store;

use flowg_frontends::contract::Size;
use flowg_ir::{Bindings, StateId};
use flowg_runtime::{Session, Workload};

use crate::cache::{PAGE, PAGES};
use crate::entries::sampler::Sampler;
use crate::entries::{Entry, WRITES};
use crate::images::longest_run;
use crate::model::{CHUNK, Graph};
use crate::{Error, LanguageModel, Prompt, Result, Sampling};
use pool::Pool;
pub use step::Output;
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
}

/// A sequence that [`Engine::start`] took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Started {
    /// Its slot, by which its outputs name it.
    pub slot: usize,
    /// How many tokens of its prompt need no prefill.
    pub reused: usize,
    /// The most tokens that it gives: fewer than were asked for if the context is too short for them.
    pub limit: usize,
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
        let graph = model.graph_for(context, slots > 1 || !is_known)?;
        if graph.is_some() {
            entries.extend(Entry::BATCHES[1..].iter().copied().filter(|batch| batch / 2 < slots).map(Entry::Decode));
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
        let sizes = [(Size::Tokens.name(), longest.min(CHUNK)), (Size::Wanted.name(), slots), (WRITES, CHUNK)];
        let sizes = Bindings::from_iter(sizes.map(|(symbol, size)| (symbol, size as i64)));
        workload = entries.iter().fold(workload, |workload, entry| workload.expect(entry.name(), sizes.clone()));
        let (slots, takes_checkpoints) = (vec![None; slots], store.copies_state && store.rewind != Rewind::Freely);
        Ok(Self { model: model.clone(), workload, context, entries, slots, store, takes_checkpoints, arrivals: 0 })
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
        self.start_salted(prompt, limit, sampling, &[])
    }

    /// The same for one of several parties. It shares cached prefixes only with prompts that have the same `salt`.
    pub fn start_salted(&mut self, prompt: &[u32], limit: usize, sampling: Sampling, salt: &[u8]) -> Result<Started> {
        self.start_prompt(prompt.into(), limit, sampling, salt)
    }

    /// The same for a prompt that may hold images.
    pub fn start_prompt(&mut self, prompt: Prompt, limit: usize, sampling: Sampling, salt: &[u8]) -> Result<Started> {
        prompt.check(&self.model, self.context)?;
        sampling.check()?;
        let slot =
            self.slots.iter().position(Option::is_none).ok_or_else(|| Error::Input("every slot is in use".into()))?;
        let (length, running) = (prompt.tokens.len(), || self.slots.iter().flatten().map(|job| &job.sequence));
        let common = self.store.common(&prompt, salt, running());
        let sequence = self.store.start(prompt, salt, running());
        let (reused, checkpoints) = (sequence.fed, self.checkpoints(&sequence, common, limit));
        // The last token is never fed back, so it needs no position.
        let limit = limit.clamp(1, self.context - length + 1);
        self.arrivals += 1;
        self.slots[slot] = Some(Job { sequence, sampling, prompt: length, limit, checkpoints, arrival: self.arrivals });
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
