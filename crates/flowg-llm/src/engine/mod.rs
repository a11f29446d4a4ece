//! Many sequences on one session: they are decoded together, and each starts from what the KV caches already hold.

mod step;

use flowg_frontends::contract::Size;
use flowg_ir::Bindings;
use flowg_runtime::Workload;

use crate::entries::sampler::Sampler;
use crate::entries::{Entry, PENALTIES, kv_caches};
use crate::model::CHUNK;
use crate::{Error, LanguageModel, Result, Sampling};
pub use step::Output;

/// The most sequences at once.
const MAX_SLOTS: usize = 256;
/// The slots and the context that nobody asked for by size. A lone sequence gets twice that context.
const USUAL_SLOTS: usize = 16;
const USUAL_CONTEXT: usize = 4096;
/// What the KV caches of the usual slots may take.
const USUAL_CACHE_BYTES: i64 = 4 << 30;
/// A shorter prefix is prefilled again rather than copied.
const LEAST_SHARED: usize = 16;

/// A place for one sequence. It keeps the last one's tokens, for as long as the KV cache does.
#[derive(Clone, Default)]
struct Slot {
    tokens: Vec<u32>,
    /// How many of them have gone through the model.
    fed: usize,
    job: Option<Job>,
    /// Only a prompt with the same salt may start from these tokens.
    salt: Vec<u8>,
    /// When it was last started.
    arrival: u64,
}

#[derive(Clone, Copy)]
struct Job {
    sampling: Sampling,
    prompt: usize,
    limit: usize,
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
    slots: Vec<Slot>,
    /// Prefixes that the next step copies first: from which slot, to which, and the positions.
    copies: Vec<(usize, usize, std::ops::Range<usize>)>,
    arrivals: u64,
}

impl Engine {
    /// An engine for so many sequences at once, or by default for up to 16, as far as their KV caches fit in 4 GiB. Unless
    /// the model has a [context](LanguageModel::with_context), each gets 4,096 tokens, or a single one 8,192.
    pub fn new(model: &LanguageModel, slots: Option<usize>) -> Result<Self> {
        let context = model.context(if slots == Some(1) { 2 * USUAL_CONTEXT } else { USUAL_CONTEXT });
        let slots = slots.unwrap_or_else(|| {
            let sizes = Bindings::from_iter([(Size::Sequences.name(), 1), (Size::Context.name(), context as i64)]);
            let states = model.model().module().into_iter().flat_map(|module| module.states());
            let bytes = states.map(|state| (state.ty().elements() * state.ty().dtype().bytes() as i64).eval(&sizes));
            let each = bytes.fold(1, |sum: i64, bytes| sum.saturating_add(bytes.unwrap_or(i64::MAX)));
            ((USUAL_CACHE_BYTES / each) as usize).clamp(1, USUAL_SLOTS.min(model.bounds(Size::Sequences).1))
        });
        Self::with(model, [slots, context, CHUNK], Entry::for_one_slot().collect())
    }

    /// An engine that loads no more than these sequences need. `longest` bounds the tokens of all their prompts.
    pub(crate) fn only_for(
        model: &LanguageModel,
        [slots, context, longest]: [usize; 3],
        sampling: &Sampling,
    ) -> Result<Self> {
        let penalize = sampling.penalizes().then_some(Entry::Penalize);
        Self::with(
            model,
            [slots, context, longest],
            [Entry::Prefill, Entry::Decode(1), Entry::Sample(Sampler::of(sampling))]
                .into_iter()
                .chain(penalize)
                .collect(),
        )
    }

    fn with(model: &LanguageModel, [slots, context, longest]: [usize; 3], mut entries: Vec<Entry>) -> Result<Self> {
        if !(1..=MAX_SLOTS).contains(&slots) {
            return Err(Error::Input(format!("{slots} sequences at once are out of range: 1 to {MAX_SLOTS}")));
        }
        match model.model().module() {
            Some(module) if slots > 1 => {
                entries
                    .extend(Entry::BATCHES[1..].iter().copied().filter(|batch| batch / 2 < slots).map(Entry::Decode));
                entries.extend((!model.is_recurrent() && !kv_caches(module).is_empty()).then_some(Entry::Share));
            }
            None if !model.model().functions().iter().any(|name| *name == Entry::Prefill.name()) => {
                return Err(model.refusal("it was compiled without the entries that sample; compile it again"));
            }
            _ => {}
        }
        let workload = entries.iter().fold(model.workload_of(&entries, slots, context)?, |workload, entry| {
            let sizes = [(Size::Tokens.name(), longest.min(CHUNK)), (Size::Wanted.name(), slots), (PENALTIES, CHUNK)];
            workload.expect(entry.name(), Bindings::from_iter(sizes.map(|(symbol, size)| (symbol, size as i64))))
        });
        let slots = vec![Slot::default(); slots];
        Ok(Self { model: model.clone(), workload, context, entries, slots, copies: vec![], arrivals: 0 })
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
        self.slots.iter().filter(|slot| slot.job.is_some()).count()
    }

    /// How much of `prompt` a slot holds. The last token is always run again, for its logits.
    fn known(&self, slot: &Slot, prompt: &[u32]) -> usize {
        let common =
            slot.tokens[..slot.fed].iter().zip(&prompt[..prompt.len() - 1]).take_while(|(a, b)| a == b).count();
        // A state cannot be wound back.
        if self.model.is_recurrent() && common < slot.fed { 0 } else { common }
    }

    /// Checks a prompt and gives it a free slot. At least one token and at most `limit` will follow it.
    pub fn start(&mut self, prompt: &[u32], limit: usize, sampling: Sampling) -> Result<Started> {
        self.start_salted(prompt, limit, sampling, &[])
    }

    /// The same for one of several parties. It shares cached prefixes only with prompts that have the same `salt`.
    pub fn start_salted(&mut self, prompt: &[u32], limit: usize, sampling: Sampling, salt: &[u8]) -> Result<Started> {
        self.model.check(prompt, self.context)?;
        sampling.check()?;
        let known: Vec<_> =
            self.slots.iter().map(|slot| if slot.salt == salt { self.known(slot, prompt) } else { 0 }).collect();
        // A slot whose text this continues is taken over. Any other keeps its text for as long as possible.
        let merit = |&(number, slot): &(usize, &Slot)| {
            let continues = match self.entries.contains(&Entry::Share) {
                true => slot.fed < known[number] + LEAST_SHARED.min(known[number]),
                false => 2 * known[number] > slot.fed || known[number] >= LEAST_SHARED,
            };
            (if continues { known[number] } else { 0 }, std::cmp::Reverse(slot.arrival))
        };
        let free = self.slots.iter().enumerate().filter(|(_, slot)| slot.job.is_none());
        let (slot, _) = free.max_by_key(merit).ok_or_else(|| Error::Input("every slot is in use".into()))?;

        let (donor, mut reused) = ((0..known.len()).max_by_key(|&number| known[number]).unwrap_or(slot), known[slot]);
        if self.entries.contains(&Entry::Share) && known[donor] >= reused + LEAST_SHARED {
            self.copies.push((donor, slot, reused..known[donor]));
            reused = known[donor];
        }
        // The last token is never fed back, so it needs no position.
        let limit = limit.clamp(1, self.context - prompt.len() + 1);
        self.arrivals += 1;
        let job = Some(Job { sampling, prompt: prompt.len(), limit });
        self.slots[slot] = Slot { tokens: prompt.into(), fed: reused, job, salt: salt.into(), arrival: self.arrivals };
        Ok(Started { slot, reused, limit })
    }

    /// Frees a slot before its limit. Its tokens stay there to be reused.
    pub fn stop(&mut self, slot: usize) {
        self.slots.get_mut(slot).into_iter().for_each(|slot| slot.job = None);
    }

    /// Stops every sequence, and forgets what the slots hold.
    pub(crate) fn clear(&mut self) {
        self.slots.fill(Slot::default());
        self.copies.clear();
    }
}
