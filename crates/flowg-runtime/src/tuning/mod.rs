//! Searches the kernels' parameters on a device, and keeps the winners for that device and driver.

mod witness;

use std::collections::BTreeMap;
use std::path::PathBuf;

use flowg_compile::tuning::{PARAMETERS, Settings};
use flowg_vm::{Adapter, Description};
use serde::Serialize;
use serde::de::DeserializeOwned;

use witness::{Witness, agree};

pub(crate) use witness::{ROUNDED, difference};

use crate::select::select_gpu;
use crate::{Error, Result, Session, Timing, Workload};

/// The share of its time that a kernel must save for a setting to count as better and not as noise.
const MARGIN: f64 = 0.03;

/// How often the defaults and the winners are timed again, in turns.
const CONFIRMATIONS: usize = 3;

type Winners = BTreeMap<String, Settings>;

fn path(adapter: &Adapter) -> Option<PathBuf> {
    let Description { name, driver, .. } = adapter.description();
    cache_file("tuning", &name, &driver)
}

/// The file in a folder of the cache that belongs to a device and its driver.
pub(crate) fn cache_file(folder: &str, name: &str, driver: &str) -> Option<PathBuf> {
    let device = format!("{name} {driver}").replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    Some(flowg_io::folders::cache()?.join(folder).join(device + ".json"))
}

/// The stored settings by kernel. They are a cache: a file that cannot be read holds none.
pub(crate) fn winners(adapter: &Adapter) -> Winners {
    path(adapter).and_then(|path| serde_json::from_slice(&std::fs::read(path).ok()?).ok()).unwrap_or_default()
}

/// What the cache holds at `path`, or else what `find` gives, which it then holds.
pub(crate) fn remembered<T: Serialize + DeserializeOwned>(
    path: Option<PathBuf>,
    find: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let Some(path) = path else { return find() };
    if let Some(known) = std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
        return Ok(known);
    }
    let found = find()?;
    let _ = path.parent().map(std::fs::create_dir_all);
    let _ = flowg_io::write_file(&path, |out| Ok(serde_json::to_writer(out, &found)?));
    Ok(found)
}

/// What tuning found for one kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuned {
    /// The kernel's name in profiles.
    pub kernel: String,
    /// Its time with the defaults, over all its dispatches.
    pub default_nanoseconds: f64,
    /// Its time with `settings`.
    pub best_nanoseconds: f64,
    /// The parameters that differ from the defaults.
    pub settings: BTreeMap<String, u32>,
}

/// The values to try for a template, one parameter after another.
fn trials(template: &str) -> impl Iterator<Item = (&'static str, u32)> {
    let own = PARAMETERS.iter().filter(move |(name, _)| name.split('.').next() == Some(template));
    own.flat_map(|&(name, values)| values.iter().map(move |&value| (name, value)))
}

/// Tunes the kernels of a workload on the Vulkan device called `device`. Later loads on it use the result.
///
/// Each round loads the workload with one parameter of every kernel changed, and `profile` runs and times it. A round counts
/// only if its results agree with the defaults'. `progress` hears the rounds done and their number.
pub fn tune<E: From<Error>>(
    device: &str,
    workload: &Workload,
    mut profile: impl FnMut(&mut dyn Session) -> Result<Vec<Timing>, E>,
    progress: &mut dyn FnMut(u64, u64),
) -> Result<Vec<Tuned>, E> {
    let device =
        select_gpu(if device == "auto" && crate::placement::needs_vulkan(workload) { "vulkan" } else { device })?;
    let refuse = |cause: &str| Error::Input(format!("{}: {cause}", workload.model.name()));
    let module =
        workload.model.module().ok_or_else(|| refuse("it is compiled already; tune the model that it came from"))?;
    let path =
        path(&device.adapter).ok_or_else(|| refuse("there is no cache folder for the result; set XDG_CACHE_HOME"))?;
    // If the folder cannot be made, creating the file says so, and before the search.
    let _ = path.parent().map(std::fs::create_dir_all);
    drop(flowg_io::PendingFile::create(&path).map_err(Error::from)?);
    let (module, target) = (workload.shaped(workload.expected_of(module)), device.target(workload)?);
    let program = flowg_compile::compile(&module, &target).map_err(|error| Error::Compile(error.into()))?;
    let kernels: Vec<_> = program.plan().kernels.iter().zip(program.tunables()).collect();

    let mut expected = None;
    // The time of each kernel, which is infinite if the results differ from the first.
    let mut time = |settings: &[Settings]| -> Result<Vec<f64>, E> {
        let mut target = target.clone();
        target.winners = kernels.iter().map(|(_, kernel)| kernel.key.clone()).zip(settings.iter().cloned()).collect();
        let mut session = Witness::new(device.load_for(workload, &target, &mut |_, _| ())?, &module, &workload.fixed);
        let timings = profile(&mut session)?;
        if !agree(expected.get_or_insert_with(|| session.results.clone()), &session.results) {
            return Ok(vec![f64::INFINITY; kernels.len()]);
        }
        let total =
            |name: &str| timings.iter().filter(|timing| timing.kernel == name).map(|timing| timing.nanoseconds).sum();
        Ok(kernels.iter().map(|(info, _)| total(&info.name)).collect())
    };
    let mut best = vec![Settings::new(); kernels.len()];
    let mut least = time(&best)?;
    if time(&best)?.contains(&f64::INFINITY) {
        return Err(refuse("its results differ from run to run, so a faster kernel could not be checked").into());
    }
    let rounds = kernels.iter().map(|(_, kernel)| trials(kernel.template).count()).max().unwrap_or(0);
    for round in 0..rounds {
        progress(round as u64, rounds as u64);
        let mut tried = best.clone();
        for (settings, (_, kernel)) in tried.iter_mut().zip(&kernels) {
            let trial = trials(kernel.template).nth(round).filter(|(name, _)| !target.tuning.contains_key(*name));
            settings.extend(trial.map(|(name, value)| (name.into(), value)));
        }
        for (kernel, nanoseconds) in time(&tried)?.into_iter().enumerate() {
            if nanoseconds < least[kernel] * (1.0 - MARGIN) {
                (best[kernel], least[kernel]) = (tried[kernel].clone(), nanoseconds);
            }
        }
    }

    // The best of many samples is partly luck, so only what wins again is kept.
    let untouched = vec![Settings::new(); kernels.len()];
    let [mut defaults, mut least] = [(); 2].map(|()| vec![f64::INFINITY; kernels.len()]);
    for _ in 0..CONFIRMATIONS {
        for (settings, shortest) in [(&untouched, &mut defaults), (&best, &mut least)] {
            shortest.iter_mut().zip(time(settings)?).for_each(|(shortest, time)| *shortest = shortest.min(time));
        }
    }
    for kernel in 0..kernels.len() {
        if best[kernel].is_empty() || least[kernel] >= defaults[kernel] * (1.0 - MARGIN) {
            (best[kernel], least[kernel]) = (Settings::new(), defaults[kernel]);
        }
    }

    let mut stored = winners(&device.adapter);
    stored.extend(kernels.iter().map(|(_, kernel)| kernel.key.clone()).zip(best.iter().cloned()));
    stored.retain(|_, settings| !settings.is_empty());

    flowg_io::write_file(&path, |out| Ok(serde_json::to_writer_pretty(out, &stored)?)).map_err(Error::from)?;
    let tuned = |(kernel, settings): (usize, Settings)| Tuned {
        kernel: kernels[kernel].0.name.clone(),
        default_nanoseconds: defaults[kernel],
        best_nanoseconds: least[kernel],
        settings,
    };
    Ok(best.into_iter().enumerate().map(tuned).collect())
}
