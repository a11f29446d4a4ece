//! `flowg tune`.

use anyhow::Result;
use flowg_llm::LanguageModel;
use flowg_runtime::{Session, Timing, Workload};

use crate::options::Execution;
use crate::tensors;
use crate::terminal::{note, print};

/// Runs of a graph in one profile.
const RUNS: usize = 5;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    execution: Execution,
    /// Tune for prompts of this many tokens; 0 leaves them out
    #[arg(short, value_name = "N", default_value_t = 512)]
    p: usize,
    /// Tune on generating this many tokens; 0 leaves it out
    #[arg(short, value_name = "N", default_value_t = 32)]
    n: usize,
    /// Tune with this many tokens already in the context
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: usize,
    #[command(flatten, next_help_heading = "Tensors")]
    inputs: tensors::Inputs,
}

pub(crate) fn tune(arguments: &Arguments) -> Result<()> {
    let execution = &arguments.execution;
    let model = execution.open()?;
    if LanguageModel::recognizes(&model) && !arguments.inputs.given() {
        let benchmark = execution.benchmark(model, arguments.p, arguments.n, arguments.depth)?;
        return search(execution, benchmark.workload(), |session| {
            let mut timings = Vec::new();
            for &test in benchmark.tests() {
                benchmark.time(session, test, 1)?;
                timings.extend(benchmark.profile(session, test)?);
            }
            Ok(timings)
        });
    }
    let call = arguments.inputs.call(&model, true)?;
    search(execution, call.workload(), |session| {
        session.run(call.function(), call.inputs())?;
        session.start_profile()?;
        (0..RUNS).try_for_each(|_| session.run(call.function(), call.inputs()).map(drop))?;
        Ok(session.end_profile()?)
    })
}

fn search(
    execution: &Execution,
    workload: &Workload,
    profile: impl FnMut(&mut dyn Session) -> Result<Vec<Timing>>,
) -> Result<()> {
    anyhow::ensure!(execution.authority.max_joules(None).is_none(), "a search cannot keep to a token's energy budget");
    let mut progress = |done: u64, rounds| note(format!("round {} of {rounds}", done + 1));
    let kernels = flowg_runtime::tune(
        &execution.authority.devices(&execution.placing.device)?,
        workload,
        profile,
        &mut progress,
    )?;
    let line = |name: &str, before: f64, after: f64, rest: &str| {
        print(format!("{name:<20} {:>10.1} µs -> {:>10.1} µs  {rest}", before / 1e3, after / 1e3).trim_end())
    };
    for kernel in kernels.iter().filter(|kernel| !kernel.settings.is_empty()) {
        let settings: Vec<_> = kernel.settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
        line(&kernel.kernel, kernel.default_nanoseconds, kernel.best_nanoseconds, &settings.join(","))?;
    }
    let before = kernels.iter().map(|kernel| kernel.default_nanoseconds).sum();
    line("all kernels", before, kernels.iter().map(|kernel| kernel.best_nanoseconds).sum(), "")
}
