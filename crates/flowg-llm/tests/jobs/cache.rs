//! Pages, rings and checkpoints, with a model whose prediction changes if any one entry of its caches is wrong.

use fastrand::Rng;
use flowg_ir::{Bindings, Builder, CachedAttention, Combiner, DType, Module, Op, Tensor, Type, Value};
use flowg_llm::contract::{Inputs, Memory, Outputs, Size};
use flowg_llm::{CacheType, Contract, DraftModel, Engine, Generation, LanguageModel, Sampling};
use flowg_runtime::{Device, Error, Model, Placer, Receipt, Session};

use crate::{VOCABULARY, load, prompt};

const WINDOW: usize = 40;

/// What a model has beside attention over all tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Beside {
    Nothing,
    Window,
    State,
}

fn successor(text: &[u32], beside: Beside) -> u32 {
    let sum = |tokens: &[u32]| tokens.iter().sum::<u32>();
    let other = match beside {
        Beside::Nothing => 0,
        Beside::Window => sum(&text[text.len().saturating_sub(WINDOW)..]),
        Beside::State => sum(text),
    };
    (sum(text) + 3 * other + text.len() as u32) % VOCABULARY as u32
}

fn continued(prompt: &[u32], count: usize, beside: Beside) -> Vec<u32> {
    let mut text = prompt.to_vec();
    (0..count).for_each(|_| text.push(successor(&text, beside)));
    text
}

/// The sum of the tokens in a window, as their number times the mean that attention with equal scores gives.
fn attended_sum(b: &mut Builder<'_>, inputs: Inputs, x: Value, window: usize) -> flowg_ir::Result<Value> {
    let ty = Type::new(DType::F16, [Size::Sequences.dim(), Size::Context.dim(), 1.into(), 1.into()]);
    let (slot, halves) = (b.module_mut().add_state(format!("cache{window}"), ty), b.cast(x, DType::F16)?);
    let cache = b.scatter_state(Combiner::Replace, slot, halves, &[inputs.sequences, inputs.positions])?;
    let op = Op::CachedAttention(CachedAttention::default().scale(0.0).window(window as u32));
    let mean = b.push(op, &[x, cache, cache, inputs.sequences, inputs.positions])?[0];
    let most = if window == 0 { i32::MAX } else { window as i32 };
    Ok(b.traced(&[mean, inputs.positions], |x| vec![x[0].flatten() * (x[1] + 1).min(most).cast(DType::F32)])?[0])
}

fn scanned_sum(b: &mut Builder<'_>, inputs: Inputs, x: Value) -> flowg_ir::Result<Value> {
    let ty = Type::new(DType::F32, [Size::Sequences.dim(), 1.into(), 1.into(), 1.into()]);
    let slot = b.module_mut().add_state("sum", ty);
    let made =
        b.traced(&[x, inputs.positions], |x| vec![x[1].ne(0).cast(DType::F32).unsqueeze(1), x[0] * 0.0 + 1.0])?;
    let sum = b.selective_scan(slot, [x, made[0], made[1], made[1], inputs.sequences])?;
    b.reshape(sum, [Size::Tokens.dim()])
}

fn summing(beside: Beside) -> LanguageModel {
    let build = || -> flowg_ir::Result<Module> {
        let (mut module, mut contract) = (Module::new(), Contract::new(VOCABULARY, 100_000));
        contract.memory = if beside == Beside::State { Memory::Recurrent } else { Memory::KvCache };
        let (mut b, inputs) = contract.begin(&mut module)?;
        let x = b.traced(&[inputs.tokens], |x| vec![x[0].cast(DType::F32).along(0, 3)])?[0];
        let all = attended_sum(&mut b, inputs, x, 0)?;
        let other = match beside {
            Beside::Nothing => b.literal(0, DType::F32)?,
            Beside::Window => attended_sum(&mut b, inputs, x, WINDOW)?,
            Beside::State => scanned_sum(&mut b, inputs, x)?,
        };
        let logits = b.traced(&[all, other, inputs.positions, inputs.wanted], |x| {
            let next = ((x[0].round() + x[1].round() * 3.0).cast(DType::I32) + x[2] + 1) % VOCABULARY as i32;
            vec![next.gather(&[x[3]]).unsqueeze(1).eq(next.tracer().count(VOCABULARY, 1, 2)).cast(DType::F32)]
        })?;
        let function = Contract::end(b, Outputs::new(logits[0]))?;
        module.add_function(function).map(|()| module)
    };
    LanguageModel::new(Model::from_module("summing", build().unwrap())).unwrap()
}

/// A session with room for so many pages.
struct Cramped(Box<dyn Session>, i64);

impl Session for Cramped {
    fn submit(&mut self, function: &str, inputs: &[Tensor]) -> Result<(), Error> {
        self.0.submit(function, inputs)
    }
    fn receive(&mut self) -> Result<Option<Vec<Tensor>>, Error> {
        self.0.receive()
    }
    fn reset(&mut self) -> Result<(), Error> {
        self.0.reset()
    }
    fn receipt(&self) -> Receipt {
        self.0.receipt()
    }
    fn resize(&mut self, sizes: &Bindings) -> Result<(), Error> {
        if sizes.get("pages") > Some(self.1) { Err(Error::Device("it is full".into())) } else { self.0.resize(sizes) }
    }
}

/// Starts and stops prompts that go on from earlier texts at random places. It gives the tokens that were reused.
fn converse(
    engine: &mut Engine,
    session: &mut dyn Session,
    mut draft: Option<&mut DraftModel>,
    beside: Beside,
    seed: u64,
) -> usize {
    let (mut rng, mut texts, mut reused) = (Rng::with_seed(seed), vec![prompt(3)], 0);
    let mut running: Vec<Vec<u32>> = vec![Vec::new(); engine.slots()];
    while texts.len() < 25 || engine.running() > 0 {
        if texts.len() < 25 && engine.running() < engine.slots() && rng.bool() {
            let earlier = &texts[texts.len() - 1 - rng.usize(..texts.len().min(3))];
            let dropped = [0, rng.usize(..20), rng.usize(..700)][rng.usize(..3)];
            let mut text = earlier[..earlier.len().saturating_sub(dropped).min(900)].to_vec();
            let added = [1, 30, 600][rng.usize(..3)];
            text.extend((0..added).map(|_| rng.u32(..VOCABULARY as u32)));
            let started = engine.start(&text, rng.usize(1..12), Sampling::default()).unwrap();
            (running[started.slot], reused) = (text.clone(), reused + started.reused);
            texts.push(text);
        }
        let mut stopped = Vec::new();
        for output in engine.step_with(session, draft.as_deref_mut()).unwrap() {
            if stopped.contains(&output.slot) {
                continue;
            }
            let (text, token) = (&mut running[output.slot], output.token.unwrap());
            assert_eq!(token, successor(text, beside), "{beside:?}, seed {seed}, after {} tokens", text.len());
            text.push(token);
            if output.is_last || rng.usize(..20) == 0 {
                engine.stop(output.slot);
                stopped.push(output.slot);
                texts.push(text.clone());
            }
        }
    }
    reused
}

#[test]
fn sequences_that_share_and_rewind_see_their_own_tokens_alone() {
    for beside in [Beside::Nothing, Beside::Window, Beside::State] {
        for (device, slots, seeds) in [("cpu", 4, 0..12), ("cpu", 1, 12..16), ("vulkan", 2, 16..17), ("ref", 2, 17..18)]
        {
            let mut engine = Engine::new(&summing(beside), Some(slots)).unwrap();
            let mut session = load(device, engine.workload());
            let reused: usize = seeds.map(|seed| converse(&mut engine, &mut *session, None, beside, seed)).sum();
            assert!(reused > 0, "{beside:?} on {device}");
        }
    }
}

#[test]
fn sequences_wait_for_each_other_where_pages_run_out() {
    for (beside, seed) in [Beside::Nothing, Beside::Window, Beside::State].into_iter().cycle().zip(0..9) {
        let mut engine = Engine::new(&summing(beside), Some(4)).unwrap();
        let mut session = Cramped(load("cpu", engine.workload()), 26);
        converse(&mut engine, &mut session, None, beside, seed);

        engine.start(&prompt(27 * 64), 1, Sampling::default()).unwrap();
        let refusal = engine.step(&mut session).unwrap().pop().unwrap().token.unwrap_err().to_string();
        assert!(
            refusal.contains("no room for the KV cache of 1728 tokens") && refusal.contains("it is full"),
            "{refusal}"
        );
    }
}

#[test]
fn guesses_that_are_right_or_wrong_leave_the_caches_as_they_should_be() {
    let kinds = [Beside::Nothing, Beside::Window];
    for (beside, guessing) in kinds.into_iter().flat_map(|beside| kinds.map(|guessing| (beside, guessing))) {
        for (device, seeds) in [("cpu", 0..4), ("vulkan", 4..4 + u64::from(beside == Beside::Window))] {
            let mut engine = Engine::new(&summing(beside).with_speculation(15), Some(3)).unwrap();
            let loaded = |workload: &_| Ok::<_, flowg_llm::Error>(load("cpu", workload));
            let mut draft = DraftModel::new(&summing(guessing), &engine, loaded).unwrap();
            let mut session = Cramped(load(device, engine.workload()), 30);
            seeds.for_each(|seed| _ = converse(&mut engine, &mut session, Some(&mut draft), beside, seed));
        }
    }
}

fn answer(engine: &mut Engine, session: &mut dyn Session, prompt: &[u32], count: usize) -> (Vec<u32>, usize) {
    let (mut text, started) = (prompt.to_vec(), engine.start(prompt, count, Sampling::default()).unwrap());
    while engine.running() > 0 {
        text.extend(engine.step(session).unwrap().into_iter().map(|output| output.token.unwrap()));
    }
    (text, started.reused)
}

#[test]
fn a_chat_whose_last_turn_is_rewritten_goes_on_from_a_checkpoint() {
    for beside in [Beside::Window, Beside::State] {
        let mut engine = Engine::new(&summing(beside), Some(1)).unwrap();
        let mut session = load("cpu", engine.workload());
        answer(&mut engine, &mut *session, &prompt(1000), 600);
        let next = [&prompt(996)[..], &[7; 50]].concat();
        assert_eq!(answer(&mut engine, &mut *session, &next, 5), (continued(&next, 5, beside), 984));
    }
}

#[test]
fn a_shared_prefix_is_kept_once_two_prompts_have_parted_after_it() {
    for beside in [Beside::Window, Beside::State] {
        let mut engine = Engine::new(&summing(beside), Some(1)).unwrap();
        let mut session = load("cpu", engine.workload());
        for (ending, reused) in [(1, 0), (2, 0), (3, 700), (4, 700)] {
            let text = [&prompt(700)[..], &[ending; 600]].concat();
            assert_eq!(answer(&mut engine, &mut *session, &text, 3), (continued(&text, 3, beside), reused));
        }
    }
}

#[test]
fn a_limit_on_device_memory_holds_as_the_cache_grows() {
    let load = |engine: &Engine, most: u64| {
        let placer = Placer::new(flowg_runtime::select("vulkan").unwrap(), []).with_max_device_memory(most);
        placer.load(engine.workload(), &mut |_, _| ()).unwrap()
    };
    let mut engine = Engine::new(&summing(Beside::Nothing).with_context(2000), None).unwrap();
    let most = load(&engine, u64::MAX).device_bytes() + (16 << 10);
    let mut session = load(&engine, most);
    for first in 0..VOCABULARY as u32 {
        let text = [&[first][..], &prompt(1900)].concat();
        assert_eq!(answer(&mut engine, &mut *session, &text, 2).0, continued(&text, 2, Beside::Nothing));
        assert!(session.device_bytes() <= most + (4 << 10), "{} of {most}", session.device_bytes());
    }
}

#[test]
fn memory_grows_with_the_text_and_is_given_back() {
    for device in ["cpu", "vulkan"] {
        let mut engine = Engine::new(&summing(Beside::Nothing), None).unwrap();
        let mut session = load(device, engine.workload());
        let cached = |session: &mut dyn Session| session.read_state("cache0.entries").unwrap().len() / 2;
        assert_eq!((engine.context(), cached(&mut *session)), (100_000, 256));
        assert_eq!(
            answer(&mut engine, &mut *session, &prompt(1500), 3).0,
            continued(&prompt(1500), 3, Beside::Nothing)
        );
        assert_eq!(cached(&mut *session), 1536);
        engine.release(&mut *session).unwrap();
        assert_eq!(cached(&mut *session), 256);
    }
}

#[test]
fn a_window_takes_a_ring_whatever_the_context() {
    let job = Generation::new(&summing(Beside::Window), &prompt(1700), 30, Sampling::default()).unwrap();
    let mut session = load("cpu", job.workload());
    let generated: Vec<_> = job.run(&mut *session).map(Result::unwrap).collect();
    assert_eq!(generated, continued(&prompt(1700), 30, Beside::Window)[1700..]);
    assert_eq!(session.read_state("cache40.entries").unwrap().len(), 2 * 576);
}

#[test]
fn a_cache_of_bytes_keeps_a_block_of_one_to_the_precision_of_its_scale() {
    for device in ["ref", "cpu", "vulkan"] {
        let model = summing(Beside::Window).with_cache_type(CacheType::Q8_0);
        let mut engine = Engine::new(&model, Some(2)).unwrap();
        let mut session = load(device, engine.workload());
        assert_eq!(answer(&mut engine, &mut *session, &prompt(20), 9).0, continued(&prompt(20), 9, Beside::Window));
        assert_eq!(session.read_state("cache0.codes").unwrap()[..3], [0, 127, 127]);
    }
}
