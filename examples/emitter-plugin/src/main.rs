//! A format called `census`, which counts the operations of each function.
//!
//! On `PATH`, this program makes `flowg compile MODEL --emit census` work. It is run as
//! `flowg-emit-census MODEL.fg [-o PATH]`, and finds its own emitter as a library's user would: in a [`Registry`].

use std::collections::BTreeMap;
use std::path::Path;
use std::process::ExitCode;

use flowg_emit::{Emitter, Error, Output, Registry, Target};
use flowg_ir::{FunctionGraph, Module};

struct Census;

fn count(graph: &FunctionGraph, counts: &mut BTreeMap<&'static str, usize>) {
    for node in graph.nodes() {
        *counts.entry(node.op().name()).or_default() += 1;
        node.op().bodies().iter().for_each(|body| count(body, counts));
    }
}

impl Emitter for Census {
    fn name(&self) -> &str {
        "census"
    }

    fn emit(&self, module: &Module, _: &Target, output: Output<'_>) -> Result<(), Error> {
        output.write(|out| {
            module.functions().iter().try_for_each(|function| {
                let mut counts = BTreeMap::new();
                count(function, &mut counts);
                counts.iter().try_for_each(|(op, count)| writeln!(out, "{:?}\t{op}\t{count}", function.name()))
            })
        })
    }
}

fn emit(model: &Path, output: Output<'_>) -> Result<(), Error> {
    let mut registry = Registry::new();
    registry.register(Census);
    let emitter = registry.find("census").expect("it was just registered");
    emitter.emit(&Module::open(model)?, &Target::portable(), output)
}

fn main() -> ExitCode {
    let result = match &std::env::args_os().skip(1).collect::<Vec<_>>()[..] {
        [model] => emit(Path::new(model), Output::Stream(&mut std::io::stdout())),
        [model, flag, path] if flag == "-o" => emit(Path::new(model), Output::Path(Path::new(path))),
        _ => {
            eprintln!("usage: flowg-emit-census MODEL.fg [-o PATH]");
            return ExitCode::from(2);
        }
    };
    result.inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
