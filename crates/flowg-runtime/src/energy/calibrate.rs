//! Runs the probes on a device, under its power counter if it has one.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use flowg_io::PendingFile;
use flowg_ir::Bindings;

use super::chain::{Amount, number};
use super::counter::Counter;
use super::fit::{Sample, fit};
use super::probes::{self, Probe, RUN, SETUP};
use super::{Calibration, Costs};
use crate::placement::Sketch;
use crate::{Device, DeviceKind, Error, Model, Result, Workload};

/// How long a probe runs: NVML's counter steps ten times a second, and a clock needs far less.
const COUNTED: Duration = Duration::from_millis(600);
const TIMED: Duration = Duration::from_millis(50);

fn sample(device: &dyn Device, probe: Probe, counter: Option<&Counter>) -> Result<Sample> {
    let ((module, inputs), sizes) = (probe.build()?, Bindings::new());
    let workload = Workload::new(Model::from_module(format!("{probe:?}"), module)).expect(RUN, sizes.clone());
    let chain = Sketch::of(&workload, &device.info())?.chains.swap_remove(0);
    let mut work = BTreeMap::<_, Amount>::new();
    for (step, amount) in chain.expected(&sizes, probe.keys()) {
        let total = work.entry(step.kind.clone()).or_default();
        *total = total.plus(amount, 1.0);
    }

    let mut session = device.load(&workload.expect(SETUP, sizes.clone()), &mut |_, _| ())?;
    session.run(SETUP, &[])?;
    let mut repeat = |duration: Duration| {
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || start.elapsed() < duration {
            let run = Instant::now();
            session.run(RUN, &inputs)?;
            times.push(run.elapsed());
        }
        times.sort_unstable();
        Result::<_>::Ok(times[times.len() / 2].as_secs_f64())
    };
    // Clocks and power settle first.
    repeat(if counter.is_some() { COUNTED / 3 } else { TIMED / 3 })?;
    let (seconds, watts) = match counter {
        Some(counter) => counter.during(|| repeat(COUNTED)),
        None => (repeat(TIMED), None),
    };
    Ok(Sample { work, transferred: number(&chain.transfer, &sizes), seconds: seconds?.max(1e-9), watts })
}

/// Measures what each class of kernel costs on a device, and stores that for all later estimates on it and its driver.
/// `progress` hears the probes done and their number.
pub fn calibrate(device: &dyn Device, progress: &mut dyn FnMut(u64, u64)) -> Result<Calibration> {
    let info = device.info();
    if info.target.is_none() && info.kind != DeviceKind::Cpu {
        return Err(Error::Device(format!("{} cannot be calibrated, only cpu and Vulkan devices", info.id)));
    }
    let path = Calibration::path(&info)
        .ok_or_else(|| Error::Device("there is no folder to keep the result in; set XDG_DATA_HOME".into()))?;
    // If the folder cannot be made, creating the file says so, and before the work.
    _ = path.parent().map(std::fs::create_dir_all);
    drop(PendingFile::create(&path)?);

    let side = match info.kind {
        DeviceKind::Discrete => 4096,
        DeviceKind::Software => 512,
        _ => 2048,
    };
    let (probes, counter, mut samples) = (probes::all(side), Counter::find(&info), Vec::new());
    for &probe in &probes {
        progress(samples.len() as u64, probes.len() as u64);
        samples.push(sample(device, probe, counter.as_ref())?);
    }
    let calibration = Calibration::new(&info, fit(&Costs::prior(&info), &samples, counter.as_ref().map(Counter::name)));
    let probe = |(probe, sample): (&Probe, &Sample)| {
        let work = sample.work.iter().map(|(kind, a)| (kind, serde_json::json!([a.dispatches, a.operations, a.bytes])));
        let Sample { transferred, seconds, watts, .. } = sample;
        let (name, work) = (format!("{probe:?}"), work.collect::<serde_json::Value>());
        serde_json::json!({"name": name, "work": work, "transferred": transferred, "seconds": seconds, "watts": watts})
    };
    flowg_io::write_file(&path, |out| {
        let mut file = serde_json::to_value(&calibration)?;
        file["probes"] = probes.iter().zip(&samples).map(probe).collect();
        writeln!(out, "{file:#}")
    })?;
    Ok(calibration)
}
