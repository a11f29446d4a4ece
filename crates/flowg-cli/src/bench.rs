//! `flowg bench`.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::Result;
use flowg_ir::Bindings;
use flowg_llm::{Benchmark, LanguageModel};
use flowg_runtime::{Call, EnergyEstimate, Session, Timing, Workload};
use serde_json::json;

use crate::options::Execution;
use crate::terminal::{note, print, print_json, size};
use crate::{profile, tensors};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    execution: Execution,
    /// Tokens in the prompt test; 0 skips it
    #[arg(short, value_name = "N", default_value_t = 512)]
    p: usize,
    /// Tokens in the generation test; 0 skips it
    #[arg(short, value_name = "N", default_value_t = 128)]
    n: usize,
    /// Tokens in the context before each test
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: usize,
    /// Run this many sequences at once, as a server does: their prompts, and then their generation
    #[arg(long, value_name = "N", conflicts_with = "depth")]
    sequences: Option<usize>,
    /// Timed runs of each test, after one warm-up
    #[arg(short, value_name = "N", default_value = "5")]
    r: NonZeroUsize,
    /// A function with no inputs to run once first, such as one that fills the state
    #[arg(long, value_name = "NAME")]
    setup: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "Tensors")]
    inputs: tensors::Inputs,
}

struct Measured {
    test: String,
    /// None for a test that counts runs.
    tokens: Option<usize>,
    samples_ms: Vec<f64>,
    median_ms: f64,
    per_second: f64,
    /// The median, for a token or a run.
    energy: EnergyEstimate,
}

impl Measured {
    fn new(test: String, tokens: Option<usize>, samples: &[(Duration, EnergyEstimate)]) -> Self {
        let mut energies: Vec<_> = samples.iter().map(|&(_, energy)| energy).collect();
        energies.sort_by_key(|energy| energy.picojoules);
        let mut energy = energies[energies.len() / 2];
        energy.picojoules /= tokens.unwrap_or(1) as u64;
        let samples_ms: Vec<_> = samples.iter().map(|(time, _)| time.as_secs_f64() * 1e3).collect();
        let mut sorted = samples_ms.clone();
        sorted.sort_by(f64::total_cmp);
        let median_ms = sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2]);
        Self { test, tokens, samples_ms, median_ms, energy, per_second: tokens.unwrap_or(1) as f64 * 1e3 / median_ms }
    }

    fn show_profile(&self, timings: &[Timing], session: &dyn Session, execution: &Execution) {
        note(format!("== {}", self.test));
        profile::show(timings, &session.receipt().device, execution.placing.threads);
    }
}

pub(crate) fn bench(arguments: &Arguments) -> Result<()> {
    let (execution, repeats) = (&arguments.execution, arguments.r.get());
    let model = execution.open()?;
    let mut results = Vec::new();
    let (device, session) = if LanguageModel::recognizes(&model) && !arguments.inputs.given() {
        let benchmark = match arguments.sequences {
            Some(count) if arguments.p > 0 || arguments.n > 0 => {
                Benchmark::of_sequences(&execution.language_model(model)?, arguments.p, arguments.n, count)?
            }
            _ => execution.benchmark(model, arguments.p, arguments.n, arguments.depth)?,
        };
        let (device, mut session) = execution.load(benchmark.workload(), None)?;
        for &test in benchmark.tests() {
            device.kind.warm_up(|| benchmark.measure(&mut *session, test, 0))?;
            let result =
                Measured::new(test.to_string(), Some(test.tokens()), &benchmark.measure(&mut *session, test, repeats)?);
            if execution.profile {
                result.show_profile(&benchmark.profile(&mut *session, test)?, &*session, execution);
            }
            results.push(result);
        }
        (device, session)
    } else {
        let call = arguments.inputs.call(&model, true)?;
        let setup = arguments.setup.as_ref().map(|name| model.call(name, &[], &Bindings::new())).transpose()?;
        let announce = |workload: Workload, setup: &Call| workload.expect(setup.function(), Bindings::new());
        let (device, mut session) = execution.load(&setup.iter().fold(call.workload().clone(), announce), None)?;
        setup.map(|setup| session.run(setup.function(), setup.inputs())).transpose()?;
        device.kind.warm_up(|| session.run(call.function(), call.inputs()))?;
        let sample = |_| {
            let (before, start) = (session.energy(), Instant::now());
            session.run(call.function(), call.inputs()).map(|_| (start.elapsed(), session.energy().since(before)))
        };
        let result = Measured::new("run".into(), None, &(0..=repeats).map(sample).collect::<Result<Vec<_>, _>>()?[1..]);
        if execution.profile {
            session.start_profile()?;
            session.run(call.function(), call.inputs())?;
            result.show_profile(&session.end_profile()?, &*session, execution);
        }
        results.push(result);
        (device, session)
    };

    let device_bytes = session.device_bytes();
    if arguments.json {
        let results = results.iter().map(|Measured { test, tokens, samples_ms, median_ms, per_second, energy }| {
            json!({
                "test": test, "median_ms": median_ms, "per_second": per_second, "tokens": tokens, "samples_ms": samples_ms,
                "joules": energy.joules(), "measured": energy.measured,
            })
        });
        let results: Vec<_> = results.collect();
        return print_json(
            &json!({"device": device.id, "device_name": device.name, "device_bytes": device_bytes, "results": results}),
        );
    }
    print(format!("{} ({}), {} of device memory", device.id, device.name, size(device_bytes)))?;
    results.iter().try_for_each(|Measured { test, tokens, median_ms, per_second, energy, .. }| {
        let (unit, energy) = (if tokens.is_some() { "token" } else { "run" }, crate::energy::described(*energy));
        print(format!("{test:<8} {median_ms:>10.3} ms {per_second:>12.1} {unit}s/s {energy:>22} a {unit}"))
    })
}
