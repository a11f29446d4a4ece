//! The module `flowg._native`. The package around it, in `python/flowg`, has the documented names and checks arguments.

mod arrays;
mod dlpack;
mod encoder;
mod errors;
mod generator;
mod graph;
mod runner;
mod source;
mod threads;

use pyo3::prelude::*;

#[pyfunction]
fn command(py: Python<'_>, words: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| flowg_cli::main(words))
}

/// As JSON.
#[pyfunction]
fn devices(py: Python<'_>) -> String {
    py.detach(|| serde_json::json!(flowg_runtime::list().0).to_string())
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        command, devices, dlpack::Resident, encoder::Encoder, generator::Generator, graph::Builder, graph::Function,
        graph::Module, graph::formats, runner::Runner, source::Source, threads::note_fork,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
