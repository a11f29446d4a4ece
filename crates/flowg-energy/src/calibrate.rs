//! Runs the probes on a device, under its power counter if it has one.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flowg_io::PendingFile;
use flowg_ir::{Bindings, Codec, Module, Tensor};

use crate::costs::{Amount, Costs};
use crate::counter::Counter;
use crate::dispatches::{Dispatches, number};
use crate::fit::{Sample, fit};
use crate::probes::{self, Probe, RUN, SETUP};
use crate::{Calibration, Class, Hardware};

/// How long a probe runs: NVML's counter steps ten times a second, and a clock needs far less.
const COUNTED: Duration = Duration::from_millis(600);
const TIMED: Duration = Duration::from_millis(50);

/// A device that probes can run on.
pub trait Bench {
    /// A loaded module.
    type Session;
    /// Why a probe failed, or its result could not be stored.
    type Error: From<flowg_ir::Error> + From<flowg_io::Error>;

    /// The encodings of weights, under their names in GGUF.
    fn codecs(&self) -> Vec<Arc<Codec>>;

    /// Loads every function of a module, and tells what each will dispatch.
    fn load(&self, name: &str, module: Module) -> Result<(Self::Session, Vec<Dispatches>), Self::Error>;

    /// Runs a function to its end.
    fn run(&self, session: &mut Self::Session, function: &str, inputs: &[Tensor]) -> Result<(), Self::Error>;
}

fn sample<B: Bench>(bench: &B, probe: Probe, counter: Option<&Counter>) -> Result<Sample, B::Error> {
    let ((module, inputs), sizes) = (probe.build(&bench.codecs())?, Bindings::new());
    let (mut session, functions) = bench.load(&format!("{probe:?}"), module)?;
    let dispatches = functions.iter().find(|one| one.function == RUN).expect("every function is loaded");
    let mut work = BTreeMap::<_, Amount>::new();
    for (step, amount) in dispatches.expected(&sizes, probe.keys()) {
        let total = work.entry(step.kind.clone()).or_default();
        *total = total.plus(amount, 1.0);
    }

    bench.run(&mut session, SETUP, &[])?;
    let mut repeat = |duration: Duration| {
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || start.elapsed() < duration {
            let run = Instant::now();
            bench.run(&mut session, RUN, &inputs)?;
            times.push(run.elapsed());
        }
        times.sort_unstable();
        Result::<_, B::Error>::Ok(times[times.len() / 2].as_secs_f64())
    };
    // Clocks and power settle first.
    repeat(if counter.is_some() { COUNTED / 3 } else { TIMED / 3 })?;
    let (seconds, watts) = match counter {
        Some(counter) => counter.during(|| repeat(COUNTED)),
        None => (repeat(TIMED), None),
    };
    Ok(Sample { work, transferred: number(&dispatches.transfer, &sizes), seconds: seconds?.max(1e-9), watts })
}

/// Measures what each class of kernel costs on a device, and stores that at `path`. `progress` hears the probes done and
/// their number.
pub fn calibrate<B: Bench>(
    device: &Hardware,
    bench: &B,
    path: &Path,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<Calibration, B::Error> {
    // If the folder cannot be made, creating the file says so, and before the work.
    _ = path.parent().map(std::fs::create_dir_all);
    drop(PendingFile::create(path)?);

    let side = match device.class {
        Class::DiscreteGpu => 4096,
        Class::SoftwareGpu => 512,
        _ => 2048,
    };
    let (probes, counter, mut samples) = (probes::all(side), Counter::find(device), Vec::new());
    for &probe in &probes {
        progress(samples.len() as u64, probes.len() as u64);
        samples.push(sample(bench, probe, counter.as_ref())?);
    }
    let calibration =
        Calibration::new(device, fit(&Costs::prior(device), &samples, counter.as_ref().map(Counter::name)));
    let probe = |(probe, sample): (&Probe, &Sample)| {
        let work = sample.work.iter().map(|(kind, a)| (kind, serde_json::json!([a.dispatches, a.operations, a.bytes])));
        let Sample { transferred, seconds, watts, .. } = sample;
        let (name, work) = (format!("{probe:?}"), work.collect::<serde_json::Value>());
        serde_json::json!({"name": name, "work": work, "transferred": transferred, "seconds": seconds, "watts": watts})
    };
    flowg_io::write_file(path, |out| {
        let mut file = serde_json::to_value(&calibration)?;
        file["probes"] = probes.iter().zip(&samples).map(probe).collect();
        writeln!(out, "{file:#}")
    })?;
    Ok(calibration)
}
