//! How settings reach kernels.

use flowg_compile::tuning::{PARAMETERS, Settings};
use flowg_compile::{Target, compile};
use flowg_ir::{Builder, Constant, DType, Module, Precision, Tensor, Type};

/// Products with one row and with many, and an attention.
fn module() -> flowg_ir::Result<Module> {
    let mut module = Module::new();
    let mut b = Builder::new(&mut module, "main");
    let weights = b.constant(Constant::new("weights", Tensor::from_f32([64, 64], &[0.0; 4096])?))?;
    for rows in [1, 100] {
        let x = b.input(format!("x{rows}"), Type::new(DType::F32, [2, rows, 64]));
        let q = b.matmul(x, weights, true, Precision::Reduced)?;
        let scores = b.matmul(q, x, true, Precision::Reduced)?;
        let shares = b.softmax(scores)?;
        let y = b.matmul(shares, x, false, Precision::Reduced)?;
        b.output(format!("y{rows}"), y);
    }
    let function = b.finish()?;
    module.add_function(function)?;
    Ok(module)
}

fn card() -> Target {
    let mut target = Target::portable();
    (target.subgroup, target.max_threads, target.shared_bytes, target.matrix) = (32, 256, 32 << 10, Some([16; 3]));
    target
}

#[test]
fn a_winner_shapes_its_own_kernel_alone() {
    let (module, mut target) = (module().unwrap(), card());
    let threads =
        |target: &Target| compile(&module, target).unwrap().plan().kernels.iter().map(|k| k.threads).collect();
    let mut expected: Vec<u32> = threads(&target);
    let program = compile(&module, &target).unwrap();
    let kernel = program.tunables().iter().position(|kernel| kernel.template == "attention").unwrap();
    let settings = Settings::from([("attention.threads".into(), 64), ("matvec.threads".into(), 128)]);
    target.winners.insert(program.tunables()[kernel].key.clone(), settings);
    assert_ne!(std::mem::replace(&mut expected[kernel], 64), 64);
    assert_eq!(threads(&target), expected);
}

#[test]
fn a_winner_that_does_not_fit_or_is_damaged_gives_way() {
    let (module, mut target) = (module().unwrap(), card());
    let program = compile(&module, &target).unwrap();
    for (name, values) in PARAMETERS {
        for value in [0, values[0], values[values.len() - 1]] {
            let settings = Settings::from([(name.to_string(), value)]);
            target.winners = program.tunables().iter().map(|kernel| (kernel.key.clone(), settings.clone())).collect();
            assert!(compile(&module, &target).unwrap().plan().kernels.iter().all(|kernel| kernel.threads <= 256));
        }
    }
}
