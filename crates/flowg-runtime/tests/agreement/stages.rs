//! Chains of stages from Rust, and Lux's maps in the stored forms.

use flowg_compile::Target;
use flowg_emit::spirv;
use flowg_ir::{Bindings, Module, Tensor};
use flowg_runtime::{Chain, LuxSource, Model, Status};

const SHIFT: &str = "@group(0) @binding(0) var<storage, read> x: array<f32>;
    @group(0) @binding(1) var<storage, read> constants: array<f32>;
    @group(0) @binding(2) var<storage, read_write> y: array<f32>;
    @compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3u) { y[id.x] = x[id.x] + constants[0]; }";

fn devices() -> impl Iterator<Item = &'static str> {
    ["cpu"].into_iter().chain(std::env::var_os("FLOWG_TEST_CPU_ONLY").is_none().then_some("vulkan"))
}

fn floats(values: &[f32]) -> Tensor {
    Tensor::from_f32([values.len()], values).unwrap()
}

#[test]
fn a_chain_forks_joins_wakes_and_asks() {
    for device in devices() {
        let mut chain = Chain::boot(device).unwrap();
        chain.write("x", floats(&[3.0, -4.0])).unwrap();
        let scale = "stage scale(inbox, by) { inbox * by }";
        chain.stage(scale, &["x"], "twice", &[("by", 2.0)]).unwrap();
        chain.stage(scale, &["x"], "back", &[("by", -1.0)]).unwrap();
        let join = "stage join(a, b) { a + b } regulate { if header.norm > 7 { ask(\"smaller numbers\") } }";
        chain.stage(join, &["twice", "back"], "joined", &[]).unwrap();
        chain.stage("dormant stage grow(inbox) { 10 * inbox }", &["joined"], "x", &[]).unwrap();
        let mut built = chain.build().unwrap();
        let monitor = built.monitor().unwrap();

        assert_eq!(built.execute().unwrap(), None);
        let header = monitor.poll("join").unwrap();
        assert_eq!((header.runs, header.norm, header.max_abs, header.status), (1, 5.0, 4.0, Status::Sound));
        built.control("grow", 1.0).unwrap();
        assert_eq!(built.execute().unwrap(), None);
        assert_eq!(built.read("x").unwrap().to_f32(), [30.0, -40.0]);
        assert_eq!(built.execute().unwrap().as_deref(), Some("smaller numbers"));
        assert_eq!(monitor.poll("join").unwrap().status, Status::Asking);
        built.write("x", &floats(&[1.0, 0.0])).unwrap();
        assert_eq!(built.execute().unwrap(), None);
        assert_eq!((built.read("x").unwrap().to_f32(), built.receipt().submits), (vec![10.0, 0.0], 4));
    }
}

#[test]
fn the_header_of_a_large_outbox_counts_every_element() {
    let len = (1 << 22) + 5;
    for device in devices() {
        let mut chain = Chain::boot(device).unwrap();
        chain.write("x", floats(&vec![0.0; len])).unwrap();
        let mut built = chain.stage("stage pass(x) { -x } regulate {}", &["x"], "y", &[]).unwrap().build().unwrap();
        for (first, second) in [(0, len - 1), (len - 6, 1 << 17)] {
            let mut values = vec![0.0; len];
            (values[first], values[second]) = (3.0, 4.0);
            built.write("x", &floats(&values)).unwrap();
            built.execute().unwrap();
            let header = built.monitor().unwrap().poll("pass").unwrap();
            assert_eq!((header.norm, header.max_abs), (5.0, 4.0), "{device}");
        }
    }
}

#[test]
fn a_chain_takes_spirv_with_constants() {
    let source = format!("kernel k(x, c) -> f32[2] from \"\"\"{SHIFT}\"\"\"\nfn main(x: f32[2]) {{ k(x, x) }}");
    let model = Model::from_lux(LuxSource::new("k", &source)).unwrap();
    let executable = spirv::compile(model.graph().unwrap(), &Target::portable()).unwrap();
    let code = executable.code(executable.plan().kernels.iter().position(|kernel| kernel.descriptors).unwrap());
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("shift {1}.spv");
    std::fs::write(&file, code).unwrap();
    for device in devices().skip(1) {
        let mut chain = Chain::boot(device).unwrap();
        chain.write("x", floats(&[1.0, 2.0])).unwrap().kernel(&file, &["x"], "x", &[0.5]).unwrap();
        let mut built = chain.build().unwrap();
        (0..2).for_each(|_| _ = built.execute().unwrap());
        assert_eq!(built.read("x").unwrap().to_f32(), [2.0, 3.0]);
    }
}

fn programs() -> impl Iterator<Item = &'static str> {
    let pages = [include_str!("../../../../docs/stages.md"), include_str!("../../../../fixtures/lux/cases.md")];
    pages.into_iter().flat_map(|page| page.split("```")).filter_map(|block| block.strip_prefix("lux\n"))
}

#[test]
fn programs_survive_the_text_form() {
    let compiled: Vec<_> =
        programs().filter_map(|text| LuxSource::new("p", text).compile(&Bindings::new()).ok()).collect();
    assert!(compiled.len() > 5);
    for module in compiled.iter().map(|program| program.module()) {
        assert_eq!(Module::from_text(&module.to_text()).unwrap(), *module);
    }
}

/// Words change places at random. What comes of it is refused with a place, or compiles.
#[test]
fn damaged_programs_never_panic() {
    let (mut random, mut compiled) = (fastrand::Rng::with_seed(1), 0);
    for text in programs().collect::<Vec<_>>().repeat(40) {
        let mut words: Vec<_> = text.split_inclusive([' ', '(', '[', ',', '\n']).collect();
        let (from, to) = (random.usize(..words.len()), random.usize(..words.len()));
        words[to] = words[from];
        match LuxSource::new("damaged.lux", &words.concat()).compile(&Bindings::new()) {
            Ok(program) => compiled += usize::from(spirv::compile(program.module(), &Target::portable()).is_ok()),
            Err(error) => assert!(error.to_string().contains("damaged.lux:"), "{}\n{error}", words.concat()),
        }
    }
    assert!(compiled > 20);
}
