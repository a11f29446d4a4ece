//! IR text, and what every format's graph goes through once it is loaded.

use std::path::Path;

use fastrand::Rng;
use flowg_compile::Target;
use flowg_emit::{Output, Registry, spirv};
use flowg_ir::{Bindings, DType, Module, Node, Op, Tensor, Type};
use flowg_runtime::Model;

use crate::{File, Format, Reached, edge, files, lux, onnx, pick, text};

pub(crate) const FORMAT: Format = Format {
    name: "fgt",
    quick: 400,
    seeds,
    mutate: |rng, file, seeds| {
        let other = pick(rng, seeds);
        text::mutate(rng, file, other, VALUES)
    },
    check,
};

#[rustfmt::skip]
pub(crate) const VALUES: &[&str] = &[
    "[]", "[0]", "[1]", "[0, 0]", "[1, 0]", "[N]", "[4294967296, 4294967296]", "[65536, 65536]", "N", "N*N", "N / 0",
    "N - 9", "max(N, 3)", "9223372036854775807*N", "f32", "f16", "bf16", "f64", "i8", "u8", "i16", "i32", "u32", "i64", "u64",
    "bool", "f32[]", "i32[]", "f32[0]", "true", "false", "nan", "-inf", "add", "div", "pow", "min", "max", "sum", "shl",
];

/// The text of a module without the types of its nodes, which would catch most changes at once.
fn untyped(module: &Module) -> File {
    let text = module.to_text();
    let lines = text.lines().map(|line| match line.split_once(" : ") {
        Some((node, _)) if node.trim_start().starts_with('%') && !node.contains("= input ") => node,
        _ => line,
    });
    lines.flat_map(|line| [line, "\n"]).collect::<String>().into()
}

/// Small modules from every front-end.
pub(crate) fn modules() -> Vec<Module> {
    let written = files("fgt", &["fixtures"]);
    let written = written.iter().map(|text| Module::from_text(str::from_utf8(text).unwrap()).unwrap());
    let scratch = tempfile::tempdir().unwrap();
    let imported = |(index, file): (usize, File)| {
        let path = scratch.path().join(index.to_string());
        std::fs::write(&path, file).unwrap();
        Model::load(path).ok()?.module().cloned()
    };
    let foreign = onnx::built().into_iter().chain(files("onnx", &[]).into_iter().step_by(4));
    let foreign = foreign.chain([crate::gguf::llama().bytes()]).enumerate().filter_map(imported);
    let programs = lux::programs().into_iter().filter_map(|program| lux::compile(&program));
    let size = |module: &Module| module.constants().iter().map(|constant| constant.data().len()).sum::<usize>();
    let small = foreign.chain(programs).filter(|module| size(module) < 10_000 && module.to_text().len() < 30_000);
    written.chain(small).collect()
}

fn seeds() -> Vec<File> {
    modules().iter().map(untyped).chain(files("fgt", &["fixtures"])).collect()
}

/// Loads any kind of model, and compiles it.
pub(crate) fn check(rng: &mut Rng, path: &Path) -> Reached {
    let Ok(mut model) = Model::load(path) else { return Reached::Refused };
    model.signatures().iter().for_each(|signature| _ = signature.to_string());
    let _ = model.effects();
    if !model.symbols().is_empty() && rng.u8(..3) == 0 {
        let sizes: Bindings = model.symbols().iter().map(|symbol| (symbol.name(), edge(rng, 4))).collect();
        model = model.clone().with_sizes(&sizes).unwrap_or(model);
    }
    let Ok(module) = model.to_emitted("spirv", &Bindings::new()) else { return Reached::Accepted };
    let reached = compile(rng, &module);
    run(rng, &module);
    reached
}

/// Runs a small graph that has no loop on the CPU, which prepares its kernels only then, or in the interpreter.
fn run(rng: &mut Rng, module: &Module) -> Option<()> {
    let function = rng.choice(module.functions())?;
    let sizes: Bindings =
        module.symbols().iter().map(|symbol| (symbol.name(), symbol.min().max(rng.i64(0..5)))).collect();
    let shape =
        |ty: &Type| ty.eval(&sizes).ok().filter(|shape| shape.iter().map(|&n| n.max(1)).product::<usize>() < 5000);
    let is_quick = |node: &Node| {
        let is_small = node.results().iter().all(|&result| shape(function.ty(result)).is_some());
        is_small && node.op().bodies().is_empty() && !matches!(node.op(), Op::Custom(_))
    };
    if !function.nodes().iter().all(is_quick) || module.states().iter().any(|state| shape(state.ty()).is_none()) {
        return None;
    }
    let mut inputs = Vec::new();
    for (name, value) in function.inputs() {
        let (dtype, shape) = (function.ty(*value).dtype(), shape(function.ty(*value))?);
        let most = if dtype == DType::Bool || rng.bool() { 1 } else { 255 };
        let bytes: Vec<_> = (0..shape.iter().product::<usize>() * dtype.bytes()).map(|_| rng.u8(..=most)).collect();
        inputs.push((name.clone(), Tensor::from_bytes(dtype, shape, bytes).ok()?.into()));
    }
    let call = Model::from_module("mutant", module.clone()).call(function.name(), &inputs, &sizes).ok()?;
    let device = flowg_runtime::select_with_threads(if rng.u8(..3) == 0 { "ref" } else { "cpu" }, 1).unwrap();
    device.load(call.workload(), &mut |_, _| ()).ok()?.run(call.function(), call.inputs()).ok().map(drop)
}

/// Compiles for the CPU and for some GPU, down to SPIR-V, and now and then to another format.
pub(crate) fn compile(rng: &mut Rng, module: &Module) -> Reached {
    module.verify().expect("what a parser accepts is verified");
    let for_cpu = flowg_compile::schedule::schedule(module, &Target::minimal());
    let mut target = Target::portable();
    let format = *pick(rng, &["onnx", "stablehlo", "linalg", "triton", "wgsl", "wasm", "dot", "text"]);
    if rng.u8(..4) == 0 {
        let _ = Registry::new().find(format).unwrap().emit(module, &target, Output::Path("output".as_ref()));
        let _ = std::fs::remove_file("output").or_else(|_| std::fs::remove_dir_all("output"));
    }
    if rng.bool() {
        (target.subgroup, target.max_threads, target.shared_bytes) = (32, 1024, 48 << 10);
        (target.integer_dot, target.matrix, target.clock) = (true, Some([16; 3]), true);
    }
    let Ok(executable) = spirv::compile(module, &target) else {
        return if for_cpu.is_ok() { Reached::Compiled } else { Reached::Accepted };
    };
    (0..executable.plan().kernels.len()).for_each(|kernel| _ = executable.code(kernel));
    Reached::Compiled
}
