//! The devices under test.

use flowg_cpu::Processor;
use flowg_runtime::{Device, Session, Workload, select};

/// `cpu` with each instruction set that this machine has, the best first, and with a name for messages.
pub(crate) fn processors(threads: usize) -> Vec<(String, Processor)> {
    let best = Processor::detect().and_then(|cpu| cpu.with_threads(threads)).unwrap();
    let named = |simd| (format!("cpu ({simd}, {threads} threads)"), best.with_simd(simd).unwrap());
    Processor::simd_levels().into_iter().map(named).collect()
}

/// `vulkan`, or `cuda` if `FLOWG_TEST_CUDA` is set.
pub(crate) fn gpu() -> &'static str {
    if std::env::var_os("FLOWG_TEST_CUDA").is_some() { "cuda" } else { "vulkan" }
}

/// Each with the name of its device.
pub(crate) type Sessions = Vec<(String, Box<dyn Session>)>;

fn load(label: &str, name: String, device: &dyn Device, workload: &Workload) -> (String, Box<dyn Session>) {
    let session = device.load(workload, &mut |_, _| ()).unwrap_or_else(|error| panic!("{label} on {name}: {error}"));
    (name, session)
}

/// Sessions on `ref`, and then on each of [`processors`].
pub(crate) fn host_sessions(label: &str, workload: &Workload) -> Sessions {
    let reference = load(label, "ref".into(), &*select("ref").unwrap(), workload);
    [reference]
        .into_iter()
        .chain(processors(3).into_iter().map(|(name, cpu)| load(label, name, &cpu, workload)))
        .collect()
}

/// Those, and last one on [the GPU](gpu) unless `FLOWG_TEST_CPU_ONLY` is set, as it is for long runs of random graphs.
/// `FLOWG_TEST_DEVICES` names more, such as `webgpu wasm`.
pub(crate) fn sessions(label: &str, workload: &Workload) -> Sessions {
    let mut sessions = host_sessions(label, workload);
    for name in std::env::var("FLOWG_TEST_DEVICES").unwrap_or_default().split_whitespace() {
        match select(name).unwrap().load(workload, &mut |_, _| ()) {
            // WGSL has no such types.
            Err(error)
                if name == "webgpu"
                    && ["no f64", "no 64-bit atomics"].iter().any(|s| error.to_string().contains(s)) => {}
            loaded => sessions.push((name.into(), loaded.unwrap_or_else(|error| panic!("{label} on {name}: {error}")))),
        }
    }
    if std::env::var_os("FLOWG_TEST_CPU_ONLY").is_none() {
        sessions.push(load(label, gpu().into(), &*select(gpu()).unwrap(), workload));
    }
    sessions
}
