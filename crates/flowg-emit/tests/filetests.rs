//! Runs the tests that are files, in the repository's `tests/`. Its README describes them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use flowg_compile::schedule::{Template, pass_names, print_after};
use flowg_compile::{Target, compile, passes};
use flowg_emit::{Output, Registry, WasmProgram, WebProgram, ptx, spirv};
use flowg_ir::{Bindings, DType, Interpreter, Module, Tensor};
use rspirv::binary::Disassemble;

/// What a symbol is taken to be when a case is run.
const SIZE: i64 = 5;

struct Case {
    path: PathBuf,
    module: Module,
    target: Target,
}

fn target_named(name: &str) -> Target {
    let mut target = Target::portable();
    match name {
        "portable" => {}
        "hopper" => target = Target::cuda(90),
        "serial" => target = WasmProgram::target(),
        "subgroups" | "matrices" => {
            (target.subgroup, target.max_threads, target.shared_bytes) = (32, 1024, 48 << 10);
            target.coherent_workgroups = true;
            (target.integer_dot, target.matrix) = (true, (name == "matrices").then_some([16; 3]));
        }
        _ => panic!("there is no target {name:?}"),
    }
    target
}

fn cases(folder: &str) -> Vec<Case> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests").join(folder);
    let paths = fs::read_dir(&folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let paths: BTreeSet<_> = paths.filter(|path| path.extension().is_some_and(|ending| ending == "fgt")).collect();
    assert!(!paths.is_empty(), "{} has no case", folder.display());
    let case = |path: PathBuf| {
        let text = fs::read_to_string(&path).unwrap();
        let mut words = text.lines().find_map(|line| line.strip_prefix("# target: ")).unwrap_or("portable").split(' ');
        let mut target = target_named(words.next().unwrap());
        target.tuning = words
            .map(|word| word.split_once('=').unwrap())
            .map(|(name, n)| (name.into(), n.parse().unwrap()))
            .collect();
        let module = Module::from_text(&text).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        Case { path, module, target }
    };
    paths.into_iter().map(case).collect()
}

/// The differences found so far. The test fails with all of them.
#[derive(Default)]
struct Report(Vec<String>);

impl Report {
    /// Compares `found` with the file beside the case that has this ending.
    fn compare(&mut self, what: &str, case: &Case, ending: &str, found: &str) {
        let path = case.path.with_extension(ending);
        if std::env::var_os("FLOWG_BLESS").is_some() {
            return fs::write(path, found).unwrap();
        }
        let expected = fs::read_to_string(&path).unwrap_or_default();
        if expected != found {
            let same = expected.lines().zip(found.lines()).take_while(|(a, b)| a == b).count();
            let [expected, found] = [&expected, found].map(|text| text.lines().nth(same).unwrap_or("(the end)"));
            self.0.push(format!("{what}: {}:{}\n  expected {expected}\n  found    {found}", path.display(), same + 1));
        }
    }

    fn finish(self) {
        assert!(self.0.is_empty(), "\n{}\nIf that is intended, run again with FLOWG_BLESS=1.", self.0.join("\n"));
    }
}

fn emitted(format: &str, case: &Case) -> Vec<u8> {
    let mut bytes = Vec::new();
    let emitted = Registry::new().find(format).unwrap().emit(&case.module, &case.target, Output::Stream(&mut bytes));
    emitted.unwrap_or_else(|error| panic!("{}: {error}", case.path.display()));
    bytes
}

fn text(format: &str, case: &Case) -> String {
    String::from_utf8(emitted(format, case)).unwrap()
}

/// What the reference interpreter gives for small whole numbers, in which every order of summing is exact.
fn results(module: &Module) -> Vec<Vec<f64>> {
    let sizes: Bindings = module.symbols().iter().map(|symbol| (symbol.name(), SIZE)).collect();
    let function = &module.functions()[0];
    let input = |(number, (_, value)): (usize, &(String, _))| {
        let (dtype, shape) = (function.ty(*value).dtype(), function.ty(*value).eval(&sizes).unwrap());
        let values = (0..shape.iter().product()).map(|index: usize| ((index * 7 + number * 3) % 11) as i32 - 4);
        match dtype {
            DType::I32 => Tensor::from_i32(shape, &values.collect::<Vec<_>>()),
            _ => Tensor::from_f32(shape, &values.map(|value| value as f32).collect::<Vec<_>>()),
        }
    };
    let inputs: Vec<_> = function.inputs().iter().enumerate().map(input).collect::<Result<_, _>>().unwrap();
    let outputs = Interpreter::new(module, &sizes).unwrap().run(function.name(), &inputs).unwrap();
    outputs.iter().map(Tensor::to_f64).collect()
}

fn agree(expected: &[Vec<f64>], found: &[Vec<f64>]) -> bool {
    let is_near = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-5 * a.abs().max(1.0);
    expected.iter().map(Vec::len).eq(found.iter().map(Vec::len))
        && expected.iter().flatten().zip(found.iter().flatten()).all(is_near)
}

/// The module after one pass alone, unless the pass changes a function's ports and so runs only in the whole pipeline.
fn after(pass: &str, case: &Case) -> Option<Module> {
    let pipelines = [passes::on_functions(&case.target), passes::on_blocks(&case.target)];
    let mut alone = pipelines.map(|all| all.only(|name| name == pass)).into_iter().find(|it| it.names().count() > 0)?;
    let mut module = case.module.clone();
    alone.run(&mut module).unwrap_or_else(|error| panic!("{}: {error}", case.path.display()));
    Some(module)
}

#[test]
fn passes() {
    let mut report = Report::default();
    for pass in pass_names() {
        let (what, mut changes) = (format!("pass {pass}"), false);
        for case in cases(&format!("passes/{pass}")) {
            let Some(module) = after(&pass, &case) else {
                let found = print_after(&case.module, &case.target, std::slice::from_ref(&pass));
                report.compare(&what, &case, "out", &found.unwrap_or_else(|error| error.to_string()));
                changes = true;
                continue;
            };
            changes |= module.functions() != case.module.functions();
            report.compare(&what, &case, "out", &module.to_text());
            if !agree(&results(&case.module), &results(&module)) {
                report.0.push(format!("{what}: {} computes something else after it", case.path.display()));
            }
        }
        report.0.extend((!changes).then(|| format!("{what}: it changes none of its cases")));
    }
    report.finish();
}

#[test]
fn fusion_and_schedules() {
    let mut report = Report::default();
    for (folder, format) in [("fusion", "schedule"), ("schedule", "schedule"), ("plans", "plan")] {
        cases(folder).iter().for_each(|case| report.compare(folder, case, "out", &text(format, case)));
    }
    report.finish();
}

#[test]
fn templates() {
    let mut report = Report::default();
    for template in Template::ALL.map(Template::name).into_iter().chain(["control"]) {
        for case in cases(&format!("kernels/{template}")) {
            let program = compile(&case.module, &case.target).unwrap_or_else(|error| panic!("{template}: {error}"));
            program.kernels().iter().for_each(|kernel| kernel.verify().unwrap());
            let is_own = |name: &str| name.rsplit_once('_').is_some_and(|(stem, _)| stem == template);
            let kernels = program.plan().kernels.iter().zip(program.kernels()).filter(|(info, _)| is_own(&info.name));
            let found: String = kernels.map(|(info, kernel)| format!("kernel {}{kernel}", info.name)).collect();
            assert!(!found.is_empty(), "{} does not reach the template {template}", case.path.display());
            report.compare(&format!("template {template}"), &case, "out", &found);
        }
    }
    report.finish();
}

fn spirv_text(case: &Case) -> String {
    let disassembled =
        |kernel| rspirv::dr::load_words(spirv::words(kernel, &case.target)).unwrap().disassemble() + "\n";
    compile(&case.module, &case.target).unwrap().kernels().iter().map(disassembled).collect()
}

fn ptx_text(case: &Case) -> String {
    let executable = ptx::compile(&case.module, &Target::cuda(90)).unwrap();
    (0..executable.plan().kernels.len()).map(|it| String::from_utf8(executable.code(it).to_vec()).unwrap()).collect()
}

fn onnx_text(case: &Case) -> String {
    let model: onnx_protobuf::ModelProto = onnx_protobuf::Message::parse_from_bytes(&emitted("onnx", case)).unwrap();
    let line = |node: &onnx_protobuf::NodeProto| format!("{:?} = {}{:?}\n", node.output, node.op_type, node.input);
    model.graph.node.iter().map(line).collect()
}

#[test]
fn printers() {
    let mut report = Report::default();
    for case in cases("printers") {
        let own = [
            ("spvasm", spirv_text(&case)),
            ("ptx", ptx_text(&case)),
            ("wgsl", WebProgram::compile(&case.module, &case.target).unwrap().sources().join("\n")),
            ("wat", WasmProgram::compile(&case.module).unwrap().kernels_text().to_owned()),
            ("onnx.txt", onnx_text(&case)),
        ];
        let streamed = ["stablehlo", "linalg", "triton", "dot"].map(|format| (format, text(format, &case)));
        for (ending, found) in own.into_iter().chain(streamed) {
            report.compare(&format!("printer {ending}"), &case, ending, &found);
        }
    }
    report.finish();
}
