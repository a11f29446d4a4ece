//! Power counters: NVML, hwmon and RAPL.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use crate::{Class, Hardware};

const POLLING: Duration = Duration::from_millis(10);

pub(super) enum Counter {
    #[cfg(feature = "nvml")]
    Nvml(Box<nvml_wrapper::Nvml>, String),
    /// A file of microwatts.
    Hwmon(PathBuf),
    /// For each package a file of microjoules, and where that wraps.
    Rapl(Vec<(PathBuf, f64)>),
}

fn read(path: &Path) -> Option<f64> {
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

fn entries(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl Counter {
    /// The counter of a device, if this process may read one.
    pub(super) fn find(device: &Hardware) -> Option<Self> {
        let address = device.pci_address.as_deref();
        #[cfg(feature = "nvml")]
        if let Some(address) = address
            && let Ok(nvml) = nvml_wrapper::Nvml::init()
            && let counter = Self::Nvml(nvml.into(), address.into())
            && counter.reading().is_some()
        {
            return Some(counter);
        }
        Self::in_files("/sys".as_ref(), address, device.class != Class::DiscreteGpu)
    }

    fn in_files(root: &Path, address: Option<&str>, is_in_package: bool) -> Option<Self> {
        let monitors = address.into_iter().flat_map(|at| entries(root.join("bus/pci/devices").join(at).join("hwmon")));
        let mut files = monitors.flat_map(|monitor| ["power1_input", "power1_average"].map(|name| monitor.join(name)));
        // The other zones lie within the packages, or around them.
        let is_package = |zone: &PathBuf| {
            zone.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"intel-rapl:"))
                && std::fs::read(zone.join("name")).is_ok_and(|name| name.starts_with(b"package"))
        };
        let packages = || {
            let zones = entries(root.join("class/powercap")).filter(|zone| is_in_package && is_package(zone));
            let files = zones.map(|zone| Some((zone.join("energy_uj"), read(&zone.join("max_energy_range_uj"))?)));
            files.collect::<Option<Vec<_>>>().filter(|files| !files.is_empty()).map(Self::Rapl)
        };
        let found = files.find(|file| read(file).is_some()).map(Self::Hwmon).or_else(packages);
        found.filter(|counter| counter.reading().is_some())
    }

    pub(super) fn name(&self) -> &'static str {
        match self {
            #[cfg(feature = "nvml")]
            Self::Nvml(..) => "NVML",
            Self::Hwmon(_) => "hwmon",
            Self::Rapl(_) => "RAPL",
        }
    }

    /// Its numbers, in microjoules or microwatts.
    fn reading(&self) -> Option<Vec<f64>> {
        match self {
            #[cfg(feature = "nvml")]
            Self::Nvml(nvml, address) => {
                Some(vec![1e3 * nvml.device_by_pci_bus_id(&**address).ok()?.total_energy_consumption().ok()? as f64])
            }
            Self::Hwmon(file) => Some(vec![read(file)?]),
            Self::Rapl(packages) => packages.iter().map(|(file, _)| read(file)).collect(),
        }
    }

    /// The mean power between readings, each with its time in seconds. A count of energy moves in steps, so only the
    /// stretch from its first step to its last counts.
    fn watts(&self, mut readings: Vec<(f64, Vec<f64>)>) -> Option<f64> {
        let microwatts = if let Self::Hwmon(_) = self {
            readings.iter().map(|(_, power)| power[0]).sum::<f64>() / readings.len() as f64
        } else {
            readings.dedup_by(|later, earlier| later.1 == earlier.1);
            let steps = readings.get(1..).filter(|steps| steps.len() > 1)?;
            let wrap = |package: usize| if let Self::Rapl(packages) = self { packages[package].1 } else { f64::NAN };
            let gains =
                steps.windows(2).flat_map(|pair| pair[1].1.iter().zip(&pair[0].1).map(|(a, b)| a - b).enumerate());
            let gained: f64 = gains.map(|(package, gain)| if gain < 0.0 { gain + wrap(package) } else { gain }).sum();
            gained / (steps[steps.len() - 1].0 - steps[0].0)
        };
        Some(microwatts / 1e6).filter(|&watts| watts > 0.0)
    }

    /// Runs `work`, and gives the mean power meanwhile unless the counter has not moved.
    pub(super) fn during<T>(&self, work: impl FnOnce() -> T) -> (T, Option<f64>) {
        let ((running, stopped), start) = (channel::<()>(), Instant::now());
        std::thread::scope(|scope| {
            let watcher = scope.spawn(move || {
                let mut readings = Vec::new();
                while stopped.recv_timeout(POLLING) == Err(RecvTimeoutError::Timeout) {
                    readings.extend(self.reading().map(|reading| (start.elapsed().as_secs_f64(), reading)));
                }
                self.watts(readings)
            });
            let result = work();
            drop(running);
            (result, watcher.join().ok().flatten())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_in_files_are_found_and_read() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, text: &str| {
            std::fs::create_dir_all(root.path().join(&path).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(path), text).unwrap();
        };
        assert!(Counter::in_files(root.path(), Some("0000:03:00.0"), true).is_none());
        for (zone, name) in
            [("rapl:0", "package-0"), ("rapl:0:0", "core"), ("rapl:1", "psys"), ("rapl-mmio:0", "package-0")]
        {
            for (file, text) in [("name", name), ("energy_uj", "7\n"), ("max_energy_range_uj", "10000000\n")] {
                write(format!("class/powercap/intel-{zone}/{file}"), text);
            }
        }
        assert!(Counter::in_files(root.path(), None, false).is_none());
        let rapl = Counter::in_files(root.path(), None, true).unwrap();
        assert_eq!((rapl.reading(), rapl.during(|| std::thread::sleep(5 * POLLING)).1), (Some(vec![7.0]), None));
        // 30 W, in steps of a tenth of a second, through several wraps.
        let reading = |tick: u32| (f64::from(tick) / 100.0, vec![f64::from(tick / 10 * 3_000_000 % 10_000_000)]);
        assert!((rapl.watts((7..118).map(reading).collect()).unwrap() - 30.0).abs() < 1e-9);

        write("bus/pci/devices/0000:03:00.0/hwmon/hwmon4/power1_average".into(), "151000000\n");
        let hwmon = Counter::in_files(root.path(), Some("0000:03:00.0"), false).unwrap();
        assert_eq!((hwmon.name(), hwmon.watts(vec![(0.0, hwmon.reading().unwrap())])), ("hwmon", Some(151.0)));
    }
}
