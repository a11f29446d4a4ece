//! The VM on the first Vulkan device, with graphs whose results are known.

use flowg_compile::Target;
use flowg_emit::spirv;
use flowg_ir::{Bindings, Builder, Constant, DType, Dim, Module, Symbol, Tensor, Type, Value};
use flowg_vm::{Adapter, Error, Machine};

fn function(module: &mut Module, name: &str, body: impl FnOnce(&mut Builder) -> flowg_ir::Result<Value>) {
    let mut b = Builder::new(module, name);
    let result = body(&mut b).unwrap();
    b.output("result", result);
    let function = b.finish().unwrap();
    module.add_function(function).unwrap();
}

fn try_load(module: &Module, target: &Target, fixed: &Bindings) -> Result<Machine, Error> {
    Machine::load(&Adapter::vulkan()?[0], spirv::compile(module, target).unwrap(), fixed, &[], &mut |_, _| ())
}

fn load(module: &Module, fixed: &Bindings) -> Machine {
    try_load(module, &Target::portable(), fixed).unwrap()
}

fn n(value: usize) -> Bindings {
    Bindings::from_iter([("N", value as i64)])
}

fn run(machine: &mut Machine, entry: &str, inputs: &[Tensor], bindings: &Bindings) -> Vec<i32> {
    let ticket = machine.submit(entry, inputs, bindings).unwrap();
    machine.wait(ticket).unwrap()[0].to_i32()
}

fn integers(values: impl IntoIterator<Item = i32>) -> Tensor {
    let values: Vec<_> = values.into_iter().collect();
    Tensor::from_i32([values.len()], &values).unwrap()
}

/// `add(x[N])` adds to a total and gives it; `double()` doubles the total and gives it.
fn accumulator() -> Module {
    let mut module = Module::new();
    let ty = Type::new(DType::I32, [module.add_symbol(Symbol::new("N", 1, None).unwrap()).unwrap()]);
    let total = module.add_state("total", ty.clone());
    function(&mut module, "add", |b| {
        let (x, before) = (b.input("x", ty), b.state(total)?);
        let sum = b.add(before, x)?;
        b.assign(total, sum).map(|_| sum)
    });
    function(&mut module, "double", |b| {
        let before = b.state(total)?;
        let sum = b.add(before, before)?;
        b.assign(total, sum).map(|_| sum)
    });
    module
}

#[test]
fn queued_runs_share_state_in_order_and_keep_their_own_outputs() {
    // A short output is written straight to the host, and a long one copied.
    for length in [1, 1000] {
        let (mut machine, none) = (load(&accumulator(), &n(length)), Bindings::new());
        let (mut total, mut queued) = (0, Vec::new());
        for step in 0..30 {
            let (entry, inputs) =
                if step % 3 == 2 { ("double", vec![]) } else { ("add", vec![integers(vec![step; length])]) };
            total += if inputs.is_empty() { total } else { step };
            queued.push((machine.submit(entry, &inputs, &none).unwrap(), total));
        }
        for (ticket, total) in queued.into_iter().rev() {
            assert_eq!(machine.wait(ticket).unwrap()[0].to_i32(), vec![total; length]);
        }
        assert_eq!(machine.counters().submits, 30);
        machine.reset().unwrap();
        assert_eq!(run(&mut machine, "add", &[integers(vec![7; length])], &none), vec![7; length]);
    }
}

#[test]
fn working_memory_grows_under_queued_runs() {
    let mut module = Module::new();
    let ty = Type::new(DType::I32, [module.add_symbol(Symbol::new("N", 0, None).unwrap()).unwrap()]);
    function(&mut module, "twice", |b| {
        let x = b.input("x", ty.clone());
        b.add(x, x)
    });
    function(&mut module, "same", |b| Ok(b.input("x", ty)));
    let mut machine = load(&module, &Bindings::new());
    let lengths = [3, 0, 100_000, 1, 300_001].into_iter().chain(0..40);
    let runs = lengths.flat_map(|length| [("twice", 2, length), ("same", 1, length)]);
    let submit = |(entry, factor, length)| {
        (machine.submit(entry, &[integers(0..length)], &n(length as usize)).unwrap(), factor, length)
    };
    for (ticket, factor, length) in runs.map(submit).collect::<Vec<_>>() {
        assert!(
            machine.wait(ticket).unwrap()[0] == integers((0..length).map(|value| value * factor)),
            "{factor} x {length}"
        );
    }
}

#[test]
fn weights_span_allocations_and_staging_blocks() {
    // Three tables of 24 MiB take three turns of staging, and here an allocation each.
    const LENGTH: i32 = (6 << 20) + 5;
    let mut module = Module::new();
    function(&mut module, "look", |b| {
        let indices = b.input("indices", Type::new(DType::I32, [1001]));
        let mut sum = indices;
        for factor in [10, 20, 40] {
            let table = b.constant(Constant::new("table", integers((0..LENGTH).map(|index| index * factor))))?;
            let found = b.gather(table, &[indices])?;
            sum = b.add(sum, found)?;
        }
        Ok(sum)
    });
    let adapter = Adapter::vulkan().unwrap().remove(0).with_block_limit(40 << 20);
    let executable = spirv::compile(&module, &Target::portable()).unwrap();
    let mut reports = Vec::new();
    let mut machine =
        Machine::load(&adapter, executable, &Bindings::new(), &[], &mut |done, total| reports.push((done, total)))
            .unwrap();
    assert!(reports.len() == 3 && reports.is_sorted() && reports[2].0 == reports[2].1, "{reports:?}");
    let indices = || (0..=1000).map(|step| (step * i64::from(LENGTH - 1) / 1000) as i32);
    assert_eq!(
        run(&mut machine, "look", &[integers(indices())], &Bindings::new()),
        indices().map(|index| index * 71).collect::<Vec<_>>()
    );
}

#[test]
fn arguments_past_the_push_constants_go_through_memory() {
    let mut module = Module::new();
    function(&mut module, "join", |b| {
        let parts: Vec<_> =
            (0..20).map(|index| b.input(format!("x{index}"), Type::new(DType::I32, [Dim::from(2)]))).collect();
        b.concat(&parts, 0)
    });
    let executable = spirv::compile(&module, &Target::portable()).unwrap();
    assert!(executable.plan().kernels.iter().any(|kernel| kernel.buffers * 8 > flowg_compile::PUSH_CONSTANT_BYTES));
    let inputs: Vec<_> = (0..20).map(|index| integers([2 * index, 2 * index + 1])).collect();
    assert_eq!(
        run(&mut load(&module, &Bindings::new()), "join", &inputs, &Bindings::new()),
        (0..40).collect::<Vec<_>>()
    );
}

#[test]
fn a_refused_run_leaves_the_machine_usable() {
    let (mut machine, none) = (load(&accumulator(), &n(2)), Bindings::new());
    let mut refusal =
        |entry, inputs: &[Tensor], bindings| machine.submit(entry, inputs, bindings).unwrap_err().to_string();
    let three = n(3);
    assert!(refusal("halve", &[], &none).contains("no function"));
    assert!(refusal("add", &[], &none).contains("takes [i32[2]]"));
    assert!(refusal("add", &[integers(0..3)], &three).contains("fixed at 2"));
    assert_eq!(run(&mut machine, "add", &[integers(1..3)], &none), [1, 2]);
}

#[test]
fn what_the_device_cannot_hold_or_run_is_refused() {
    let refusal = |target: &Target, length| try_load(&accumulator(), target, &n(length)).err().unwrap().to_string();
    let mut target = Target::portable();
    assert!(refusal(&target, 1 << 42).contains("too large"));
    assert!(refusal(&target, 0).contains("below its minimum"));
    target.shared_bytes = 1 << 30;
    assert!(refusal(&target, 1).contains("workgroup memory"));
}
