//! What the host has, and how much of it to use.

use crate::Error;
use crate::simd::Level;

/// The most threads in a pool.
const MOST_THREADS: usize = 1024;
const VARIABLE: &str = "FLOWG_SIMD";

/// An instruction set of this processor, and a number of threads.
#[derive(Clone, Copy, Debug)]
pub struct Processor {
    pub(crate) level: Level,
    pub(crate) threads: usize,
}

/// The value of a `name: value` line in one of the system's files.
fn fact(file: &str, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.trim_start().strip_prefix(':')?.trim().to_string()))
}

#[cfg(not(target_os = "linux"))]
fn system() -> &'static sysinfo::System {
    use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};
    static SYSTEM: std::sync::OnceLock<System> = std::sync::OnceLock::new();
    let wanted =
        RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()).with_memory(MemoryRefreshKind::nothing().with_ram());
    SYSTEM.get_or_init(|| System::new_with_specifics(wanted))
}

/// The physical cores among the processors that this process may run on, where the system tells.
fn allowed_cores() -> Option<usize> {
    let mut cores = std::collections::HashSet::new();
    for range in fact("/proc/self/status", "Cpus_allowed_list")?.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let siblings =
            |cpu| std::fs::read(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok();
        cores.extend((first.parse::<usize>().ok()?..=last.parse().ok()?).filter_map(siblings));
    }
    (!cores.is_empty()).then_some(cores.len())
}

impl Processor {
    /// What its schedules are made for.
    pub fn target() -> flowg_compile::Target {
        let mut target = flowg_compile::Target::minimal();
        (target.value_sorts, target.clock, target.double_matmuls) = (true, true, true);
        target
    }

    /// The best instruction set, or the one that `FLOWG_SIMD` names, with a thread for each physical core that the
    /// process may use.
    pub fn detect() -> Result<Self, Error> {
        let cores = allowed_cores().unwrap_or_else(num_cpus::get_physical);
        // This also knows of a container's share of processor time.
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(cores).clamp(1, MOST_THREADS);
        let best = Self { level: Level::available()[0], threads };
        match std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) {
            Some(name) => {
                best.with_simd(&name.to_string_lossy()).map_err(|error| Error::Setting(format!("{VARIABLE}: {error}")))
            }
            None => Ok(best),
        }
    }

    /// The names of the instruction sets that this processor has, the best first.
    pub fn simd_levels() -> Vec<&'static str> {
        Level::available().into_iter().map(Level::name).collect()
    }

    /// The same with one of [`Processor::simd_levels`].
    pub fn with_simd(self, name: &str) -> Result<Self, Error> {
        let level = Level::available().into_iter().find(|level| level.name() == name);
        let refuse = || {
            format!("{name:?} is no instruction set of this processor, which has {}", Self::simd_levels().join(", "))
        };
        Ok(Self { level: level.ok_or_else(|| Error::Setting(refuse()))?, ..self })
    }

    /// The same with 1 to 1,024 threads.
    pub fn with_threads(self, threads: usize) -> Result<Self, Error> {
        match threads {
            1..=MOST_THREADS => Ok(Self { threads, ..self }),
            _ => Err(Error::Setting(format!("cpu runs on 1 to {MOST_THREADS} threads, not {threads}"))),
        }
    }

    /// The name of its instruction set.
    pub fn simd(self) -> &'static str {
        self.level.name()
    }

    /// Its number of threads.
    pub fn threads(self) -> usize {
        self.threads
    }

    /// What its maker calls it, or else its architecture.
    pub fn name() -> String {
        #[cfg(target_os = "linux")]
        let name = fact("/proc/cpuinfo", "model name");
        #[cfg(not(target_os = "linux"))]
        let name = system().cpus().first().map(|cpu| cpu.brand().trim().to_owned());
        name.unwrap_or_else(|| format!("{} processor", std::env::consts::ARCH))
    }

    /// The size of the host's memory, or its container's share of that, where the system tells.
    #[cfg(target_os = "linux")]
    pub fn memory_bytes() -> Option<u64> {
        let total = fact("/proc/meminfo", "MemTotal")?.strip_suffix("kB")?.trim().parse::<u64>().ok()? << 10;
        let share = |file| std::fs::read_to_string(file).ok()?.trim().parse::<u64>().ok();
        let files = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
        Some(files.into_iter().filter_map(share).fold(total, u64::min))
    }

    /// The size of the host's memory, where the system tells.
    #[cfg(not(target_os = "linux"))]
    pub fn memory_bytes() -> Option<u64> {
        Some(system().total_memory()).filter(|&bytes| bytes > 0)
    }
}
