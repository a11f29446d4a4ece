//! The jobs, on every device, with a model whose every prediction is known.

mod cache;
mod engine;
mod grammar;
mod pass;
mod speculation;

use flowg_ir::{BinaryOp, Constant, DType, Module, Tensor};
use flowg_llm::contract::{Inputs, Outputs};
use flowg_llm::{Benchmark, Contract, Error, Generation, LanguageModel, Logits, Sampling};
use flowg_runtime::{Model, Session, Workload};

const VOCABULARY: usize = 13;
const DEVICES: [&str; 3] = ["ref", "cpu", "vulkan"];

fn successor(token: u32, position: usize) -> u32 {
    (token + position as u32 + 1) % VOCABULARY as u32
}

/// A model whose logits are `peak` for the [`successor`] and 0 for the other tokens.
fn counting(peak: f32) -> LanguageModel {
    with_table(VOCABULARY, |row, column| if column == (row + 1) % VOCABULARY { peak } else { 0.0 })
}

/// A model whose logits are a row of a table: that of the token plus its position.
fn with_table(vocabulary: usize, logit: impl Fn(usize, usize) -> f32) -> LanguageModel {
    let build = || -> flowg_ir::Result<Module> {
        let mut module = Module::new();
        let (mut b, Inputs { tokens, positions, wanted, .. }) = Contract::new(vocabulary, 2000).begin(&mut module)?;
        let rows = (0..vocabulary * vocabulary).map(|index| logit(index / vocabulary, index % vocabulary));
        let table =
            b.constant(Constant::new("table", Tensor::from_f32([vocabulary; 2], &rows.collect::<Vec<_>>())?))?;
        let (sum, modulus) = (b.add(tokens, positions)?, b.literal(vocabulary as i32, DType::I32)?);
        let row = b.binary(BinaryOp::Rem, sum, modulus)?;
        let row = b.gather(row, &[wanted])?;
        let logits = b.gather(table, &[row])?;
        let function = Contract::end(b, Outputs::new(logits))?;
        module.add_function(function).map(|()| module)
    };
    LanguageModel::new(Model::from_module("counting", build().unwrap())).unwrap()
}

fn load(device: &str, workload: &Workload) -> Box<dyn Session> {
    flowg_runtime::select(device).unwrap().load(workload, &mut |_, _| ()).unwrap()
}

fn prompt(length: usize) -> Vec<u32> {
    (0..length).map(|index| (index * 5 % VOCABULARY) as u32).collect()
}

fn warm() -> Sampling {
    let mut sampling = Sampling::default();
    sampling.temperature = 1.0;
    sampling
}

#[test]
fn generation_carries_the_token_and_its_position_on() {
    for (device, length) in DEVICES.into_iter().flat_map(|device| [1, 512, 513, 1100].map(|length| (device, length))) {
        let mut text = prompt(length);
        (0..20).for_each(|_| text.push(successor(text[text.len() - 1], text.len() - 1)));
        for sampling in [Sampling::default(), warm()] {
            let job = Generation::new(&counting(100.0), &text[..length], 20, sampling).unwrap();
            let mut session = load(device, job.workload());
            let generated: Vec<_> = job.run(&mut *session).map(Result::unwrap).collect();
            assert_eq!(generated, text[length..], "{device}, {length} tokens, {sampling:?}");
            let choices = if sampling == warm() { 20 } else { 0 };
            assert_eq!(session.receipt().submits as usize, length.div_ceil(512) + 19 + choices);
        }
    }
}

#[test]
fn logits_do_not_depend_on_the_batch() {
    let tokens = prompt(600);
    let row = |(position, &token)| {
        (0..VOCABULARY as u32).map(move |id| if id == successor(token, position) { 2.0 } else { 0.0 })
    };
    let expected: Vec<f32> = tokens.iter().enumerate().flat_map(row).collect();
    for (device, batch) in DEVICES.into_iter().flat_map(|device| [1, 7, usize::MAX].map(|batch| (device, batch))) {
        let job = Logits::new(&counting(2.0), &tokens, batch).unwrap();
        let logits: Vec<_> =
            job.run(&mut *load(device, job.workload())).flat_map(|batch| batch.unwrap().to_f32()).collect();
        assert!(logits == expected, "{device}, batch {batch}");
    }
}

#[test]
fn logits_that_are_not_finite_are_refused() {
    for (device, peak) in DEVICES.into_iter().flat_map(|device| [f32::NAN, f32::INFINITY].map(|peak| (device, peak))) {
        for sampling in [Sampling::default(), warm()] {
            let job = Generation::new(&counting(peak), &[3], 4, sampling).unwrap();
            assert!(
                matches!(job.run(&mut *load(device, job.workload())).next(), Some(Err(Error::NotFinite))),
                "{device}, {peak}"
            );
        }
        let job = Logits::new(&counting(peak), &[3], 1).unwrap();
        assert!(matches!(job.run(&mut *load(device, job.workload())).next(), Some(Err(Error::NotFinite))));
    }
}

#[test]
fn the_context_limits_a_job() {
    let model = counting(1.0).with_context(10);
    let limit = |length, limit| {
        Generation::new(&model, &prompt(length), limit, Sampling::default()).map(|job| job.limit()).ok()
    };
    assert_eq!([limit(4, 0), limit(4, 5), limit(4, usize::MAX), limit(10, 5)], [0, 5, 7, 1].map(Some));
    assert_eq!([limit(0, 5), limit(11, 5)], [None; 2]);
    assert!(Benchmark::new(&model, 4, 6, 4).is_ok() && Benchmark::new(&model, 4, 7, 4).is_err());
}

#[test]
fn a_benchmark_does_all_of_its_work() {
    let benchmark = Benchmark::new(&counting(1.0), 600, 30, 5).unwrap();
    let mut session = load("vulkan", benchmark.workload());
    for (&test, (name, entry, runs)) in benchmark.tests().iter().zip([("pp600", "prompt", 2), ("tg30", "greedy", 30)]) {
        assert_eq!((test.to_string().as_str(), benchmark.time(&mut *session, test, 3).unwrap().len()), (name, 3));
        let timings = benchmark.profile(&mut *session, test).unwrap();
        assert!(!timings.is_empty() && timings.iter().all(|timing| timing.entry == entry && timing.count == runs));
    }
}
