//! Compares a device with the reference: briefly before its first use, and at length when a user asks.

mod paths;
mod probes;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use flowg_compile::Target;
use flowg_ir::{Bindings, Tensor};
use serde::Serialize;

use probes::Probe;

use crate::reference::Reference;
use crate::tuning::{cache_file, difference, remembered};
use crate::vm::VmDevice;
use crate::{Device, Error, Model, Result, Session, Workload};

/// After so long, a device's remaining probes are left out.
const PATIENCE: Duration = Duration::from_secs(60);

/// A probe with the reference's results.
struct Trial {
    workload: Workload,
    inputs: Vec<Tensor>,
    expected: Vec<Tensor>,
    tolerance: f64,
}

impl Trial {
    fn new(Probe { module, inputs, tolerance }: Probe) -> Result<Self> {
        let workload = Workload::new(Model::from_module("check", module)).expect("main", Bindings::new());
        let expected = Reference.load(&workload, &mut |_, _| ())?.run("main", &inputs)?;
        Ok(Self { workload, inputs, expected, tolerance })
    }

    /// How a session's results differ, if they do.
    fn fault(&self, mut session: Box<dyn Session>) -> Result<Option<String>> {
        let outputs = self.expected.iter().zip(session.run("main", &self.inputs)?).enumerate();
        let of_output =
            |(i, (expected, found))| Some(format!("output {i}: {}", difference(expected, &found, self.tolerance)?));
        Ok(outputs.into_iter().find_map(of_output))
    }
}

/// All that a device may have: what it reports, and a layout of tiles that no specification promises.
fn hoped_for(device: &VmDevice) -> Result<Target> {
    let target = device.adapter.target()?.unwrap_or_else(Target::portable);
    let mut open = target.clone();
    open.mma_layout = target.matrix == Some([16; 3]) && target.subgroup == 32;
    Ok(if device.adapter.wants_check() && device.adapter.accepts(&open) { open } else { target })
}

/// See [`paths::faulty`].
fn faulty_paths(device: &VmDevice, target: &Target) -> Result<Option<Vec<String>>> {
    let trial = Trial::new(probes::fast_paths()?)?;
    let agrees = |target: &Target| {
        // So that such small matmuls take the paths of large ones.
        let mut target = target.clone();
        target.tuning = [("tile_matmul.direct_rows".into(), 64), ("matmul.sums".into(), 32)].into();
        match device.load_for(&trial.workload, &target, &mut |_, _| ()) {
            Err(Error::Vm(flowg_vm::Error::Driver { action, .. })) if action.starts_with("compile") => Ok(false),
            session => Ok(trial.fault(session?)?.is_none()),
        }
    };
    paths::faulty(target, agrees)
}

/// Where the cache has what [`faulty_paths`] found.
fn verdict_file(device: &VmDevice, target: &Target) -> Option<PathBuf> {
    let (about, tried) =
        (device.adapter.description(), String::from_iter(paths::of(target).iter().map(|name| &name[..1])));
    let version = format!("{} {} {}{tried}", about.driver, env!("CARGO_PKG_VERSION"), target.subgroup);
    cache_file("checks", &about.name, &version)
}

fn refusal(device: &VmDevice, cause: String) -> Error {
    flowg_vm::Error::Unsupported { device: device.adapter.description().name, cause }.into()
}

/// All that a device may have, and the fast paths of that which give wrong results. That is found out once for each driver.
fn verdict(device: &VmDevice) -> Result<(Target, Vec<String>)> {
    let target = hoped_for(device)?;
    if !device.adapter.wants_check() {
        return Ok((target, vec![]));
    }
    let faulty = remembered(verdict_file(device, &target), || faulty_paths(device, &target))?;
    let cause = "it computes wrong results; `flowg devices --check` tells which, and `--device cpu` avoids it";
    Ok((target, faulty.ok_or_else(|| refusal(device, cause.into()))?))
}

/// What to build a device's kernels for: all that it has been seen to do right.
pub(crate) fn trusted_target(device: &VmDevice) -> Result<Target> {
    verdict(device).map(|(target, faulty)| paths::without(&target, &faulty))
}

/// Refuses kernels that were built for a fast path on which the device gives wrong results.
pub(crate) fn trust(device: &VmDevice, built_for: &Target) -> Result<()> {
    let faulty = verdict(device)?.1;
    let Some(path) = paths::of(built_for).into_iter().find(|path| faulty.iter().any(|name| name == path)) else {
        return Ok(());
    };
    Err(refusal(device, format!("the kernels use {path}, with which it computes wrong results; compile them again")))
}

/// One comparison of a device with the reference.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What was computed.
    pub name: String,
    /// What went wrong, if anything.
    pub fault: Option<String>,
}

/// What [`check`] found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The fast paths that gave wrong results, and are not used.
    pub turned_off: Vec<String>,
    /// The comparisons that were made.
    pub findings: Vec<Finding>,
    /// How many there was no time for.
    pub left_out: usize,
}

/// Compares the device called `name` with the reference, for up to a minute. `progress` hears the comparisons done and
/// their number.
pub fn check(name: &str, progress: &mut dyn FnMut(u64, u64)) -> Result<Report> {
    let (start, recipes) = (Instant::now(), probes::all());
    let (device, mut turned_off) = (crate::select(name)?, Vec::new());
    let gpu = crate::select::with_kernels(name).ok().filter(|gpu| gpu.adapter.wants_check());
    let mut target = Target::portable();
    if let Some(gpu) = &gpu {
        // Afresh, and with the plainest kernels if none are right.
        let hoped = hoped_for(gpu)?;
        let file = verdict_file(gpu, &hoped);
        file.iter().for_each(|file| _ = std::fs::remove_file(file));
        let plainest = || paths::of(&hoped).into_iter().map(String::from).collect();
        turned_off = remembered(file, || faulty_paths(gpu, &hoped))?.unwrap_or_else(plainest);
        target = paths::without(&hoped, &turned_off);
    }
    let load = |workload: &Workload| match &gpu {
        Some(gpu) => gpu.load_for(workload, &target, &mut |_, _| ()),
        None => device.load(workload, &mut |_, _| ()),
    };
    let mut findings = Vec::new();
    for (name, make) in recipes.iter().take_while(|_| start.elapsed() < PATIENCE) {
        progress(findings.len() as u64, recipes.len() as u64);
        let trial = Trial::new(make()?)?;
        let fault = load(&trial.workload).and_then(|session| trial.fault(session));
        findings.push(Finding { name: name.clone(), fault: fault.unwrap_or_else(|error| Some(error.to_string())) });
    }
    Ok(Report { turned_off, left_out: recipes.len() - findings.len(), findings })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// If not, the other tests would quietly run plainer kernels.
    #[test]
    fn the_test_devices_keep_their_fast_paths() {
        for name in ["vulkan", "webgpu"] {
            let device = crate::select::with_kernels(name).unwrap();
            assert_eq!(faulty_paths(&device, &hoped_for(&device).unwrap()).unwrap(), Some(vec![]), "{name}");
        }
    }

    #[test]
    fn a_device_that_truncates_to_f16_is_caught() {
        let trial = Trial::new(probes::fast_paths().unwrap()).unwrap();
        let toward_zero = |x: f32| {
            let nearest = half::f16::from_f32(x);
            nearest.to_bits() - u16::from(nearest.to_f32().abs() > x.abs())
        };
        let ties = trial.inputs.iter().find(|input| input.shape() == trial.expected[1].shape()).unwrap();
        let bytes: Vec<_> = ties.to_f32().into_iter().map(toward_zero).flat_map(u16::to_le_bytes).collect();
        let truncated = Tensor::from_bytes(flowg_ir::DType::U16, ties.shape(), bytes).unwrap();
        assert_eq!(difference(&trial.expected[1], &truncated, trial.tolerance).unwrap(), "element 2 is 0, not 1");
    }
}
