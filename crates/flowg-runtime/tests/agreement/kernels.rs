//! Custom operations that bring their own kernels.

use std::sync::Arc;

use flowg_compile::Target;
use flowg_emit::{Output, Registry, spirv};
use flowg_ir::{Builder, CustomKernel, CustomOp, DType, Dim, Metadata, Module, Op, Symbol, Tensor, Type};
use flowg_runtime::{Model, Session, Workload, select};

use crate::case::tensor;

const BINDINGS: &str = "@group(0) @binding(0) var<storage, read_write> x: array<f32>;
    @group(0) @binding(1) var<storage, read_write> y: array<f32>;";

fn wgsl(bindings: &str, size: u32, body: &str) -> CustomKernel {
    let entry = format!("@compute @workgroup_size({size}) fn main(@builtin(global_invocation_id) id: vec3u)");
    CustomKernel::Wgsl(format!("{bindings}\n{entry} {{\n{body}\n}}"))
}

/// An operation from `f32[N]` to `f32[N]` with no body, between two others.
fn around(kernel: CustomKernel, attributes: Metadata) -> Module {
    let mut module = Module::new();
    let n = module.add_symbol(Symbol::new("N", 0, None).unwrap()).unwrap();
    let types = [Type::new(DType::F32, [Dim::symbol("L")])];
    let custom = CustomOp::new("mine", types.clone(), types).with_kernel(kernel).with_attributes(attributes);
    module.add_symbol(Symbol::new("L", 0, None).unwrap()).unwrap();
    let mut b = Builder::new(&mut module, "main");
    let x = b.input("x", Type::new(DType::F32, [n]));
    let twice = b.add(x, x).unwrap();
    let y = b.push(Op::Custom(Arc::new(custom)), &[twice]).unwrap()[0];
    let y = b.add(y, x).unwrap();
    b.output("y", y);
    let function = b.finish().unwrap();
    module.add_function(function).unwrap();
    module
}

fn load(device: &str, model: Model) -> Result<Box<dyn Session>, String> {
    let workload = Workload::new(model).expect("main", [("N", 4)].into_iter().collect());
    select(device).unwrap().load(&workload, &mut |_, _| ()).map_err(|error| error.to_string())
}

fn has_gpu() -> bool {
    std::env::var_os("FLOWG_TEST_CPU_ONLY").is_none()
}

#[test]
fn a_kernel_agrees_with_its_body_in_and_out_of_a_loop() {
    let module = Module::from_text(include_str!("../../../../fixtures/emitters/kernel.fgt")).unwrap();
    let workload = Workload::new(Model::from_module("kernel", module)).expect("main", [("N", 5)].into_iter().collect());
    let mut sessions = crate::devices::sessions("kernel", &workload);
    for (rows, turns) in [(100, 3), (5, 0), (33, 4)] {
        let x = tensor(DType::F32, &[rows, 2], (0..).map(|i| f64::from(i).sin()));
        let inputs = [x, Tensor::from_i32([0; 0], &[turns]).unwrap()];
        let wanted = sessions[0].1.run("main", &inputs).unwrap();
        for (device, session) in &mut sessions[1..] {
            let got = session.run("main", &inputs).unwrap();
            assert_eq!(got[0].to_i32(), [(rows * rows) as i32 * (turns + 1)], "{device}");
            assert!(got[1].to_f32().iter().zip(wanted[1].to_f32()).all(|(a, b)| (a - b).abs() < 1e-4), "{device}");
        }
    }
    assert!(!has_gpu() || sessions[sessions.len() - 1].1.receipt().submits == 3);
}

#[test]
fn a_kernel_with_no_body_runs_from_every_form_and_stays_in_bounds() {
    let kernel = wgsl(BINDINGS, 64, "y[id.x] = x[id.x + 1u]; y[id.x + 1000000u] = 9.0;");
    let module = around(kernel, Metadata::new());
    let executable = spirv::compile(&module, &Target::portable()).unwrap();
    let spirv = executable.code(executable.plan().kernels.iter().position(|kernel| kernel.descriptors).unwrap());
    let spirv: Vec<_> = spirv.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    let (folder, registry) = (tempfile::tempdir().unwrap(), Registry::new());
    let stored = ["fg", "spirv"].map(|format| {
        let path = folder.path().join(format);
        registry.find(format).unwrap().emit(&module, &Target::portable(), Output::Path(&path)).unwrap();
        Model::load(&path).unwrap().with_rights(flowg_rights::Rights::all())
    });
    let from_spirv = Model::from_module("spirv", around(CustomKernel::SpirV(spirv), Metadata::new()));
    for model in stored.into_iter().chain([from_spirv]).filter(|_| has_gpu()) {
        let mut session = load("vulkan", model).unwrap();
        let x = [Tensor::from_f32([3], &[1.0, 2.0, 4.0]).unwrap()];
        assert_eq!(session.run("main", &x).unwrap()[0].to_f32(), [5.0, 10.0, 4.0]);
        assert_eq!(session.receipt().submits, 1);
    }
    for device in ["cpu", "ref"] {
        let x = [Tensor::from_f32([1], &[1.0]).unwrap()];
        let run = |mut session: Box<dyn Session>| session.run("main", &x).map_err(|error| error.to_string());
        let error = load(device, Model::from_module("bare", module.clone())).and_then(run).unwrap_err();
        assert!(error.contains("mine") && error.contains("no body"), "{device}: {error}");
    }
}

#[test]
fn a_bad_kernel_is_refused_at_its_line() {
    let copy = "y[id.x] = x[id.x];";
    let shared = format!("{BINDINGS} var<workgroup> w: array<f32, 100000>;");
    let mut threads = Metadata::new();
    threads.set("threads", "Q + 1");
    for (kernel, attributes, cause) in [
        (wgsl(BINDINGS, 64, "y[id.x] = z;"), Metadata::new(), "kernel:4:"),
        (wgsl(BINDINGS, 64, "y[id.x] = id.x;"), Metadata::new(), "kernel:4:"),
        (
            wgsl(BINDINGS, 64, "x[id.x] = y[0];"),
            Metadata::new(),
            "kernel:1: the variable \"x\" does not fit: it is an operand",
        ),
        (wgsl(&BINDINGS.replace("f32", "i32"), 64, copy), Metadata::new(), "declare it as array<f32>"),
        (wgsl(&BINDINGS.replace("<f32>", "<f32, 64>"), 64, copy), Metadata::new(), "declare it as array<f32>"),
        (wgsl(&BINDINGS.replace("binding(1)", "binding(7)"), 64, copy), Metadata::new(), "kernel:2:"),
        (wgsl(BINDINGS, 64, "_ = x[0];"), Metadata::new(), "never uses binding 1"),
        (wgsl(BINDINGS, 512, copy), Metadata::new(), "passes the target's 128 threads"),
        (wgsl(&shared, 64, "y[id.x] = w[id.x];"), Metadata::new(), "workgroup memory"),
        (wgsl(BINDINGS, 64, copy), threads, "\"threads\" must be"),
        (CustomKernel::Wgsl("fn f() {}".into()), Metadata::new(), "one entry point"),
        (CustomKernel::Wgsl("(".repeat(10_000)), Metadata::new(), "kernel:1:"),
        (CustomKernel::SpirV(vec![0x0723_0203, 0x10000, 0, 9, 0, 0x2_0011]), Metadata::new(), "SPIR-V cannot be read"),
    ] {
        let error = flowg_compile::compile(&around(kernel, attributes), &Target::portable()).unwrap_err().to_string();
        assert!(error.contains("\"mine\"") && error.contains(cause), "{cause}: {error}");
    }
}
