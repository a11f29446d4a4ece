//! Sizes that are known only at a run: all devices give the same result, or all refuse.

use flowg_ir::{Builder, DType, Dim, Module, Op, Precision, ReduceOp, Result, Symbol, Tensor, Type, Value};
use flowg_runtime::{Model, Workload};

use crate::case::{EXACT, compare, tensor};

/// Runs what `build` makes of an `f32[N]` at each length, and gives the lengths that the devices refused.
fn refused(build: impl Fn(&mut Builder<'_>, Value, Dim) -> Result<Value>) -> Vec<usize> {
    let mut module = Module::new();
    let n = module.add_symbol(Symbol::new("N", 0, None).unwrap()).unwrap();
    let mut b = Builder::new(&mut module, "main");
    let x = b.input("x", Type::new(DType::F32, [&n]));
    let y = build(&mut b, x, n).unwrap();
    b.output("y", y);
    let function = b.finish().unwrap();
    module.add_function(function).unwrap();
    let workload = Workload::new(Model::from_module("sizes", module)).expect("main", [("N", 2)].into_iter().collect());
    let mut sessions = crate::devices::sessions("sizes", &workload);
    let is_refused = |&len: &usize| {
        let x = [Tensor::from_f32([len], &[3.0, 1.0, 4.0, 1.5][..len]).unwrap()];
        let wanted = sessions[0].1.run("main", &x).ok();
        for (device, session) in &mut sessions[1..] {
            assert_eq!(wanted, session.run("main", &x).ok(), "on {device} at length {len}");
        }
        wanted.is_none()
    };
    (0..5).filter(is_refused).collect()
}

#[test]
fn a_slice_must_fit() {
    let positions = |b: &mut Builder<'_>, _, n| {
        let table = b.iota(Type::new(DType::F32, [2]), 0)?;
        b.slice(table, 0, 0, n)
    };
    assert_eq!(refused(positions), [3, 4]);
    assert_eq!(refused(|b, x, _| b.slice(x, 0, 1, 1)), [0, 1]);
}

#[test]
fn an_empty_axis_has_no_element_to_choose() {
    let first = |b: &mut Builder<'_>, x, _| {
        let zero = b.literal(0, DType::I32)?;
        b.gather(x, &[zero])
    };
    assert_eq!(refused(first), [0]);
    assert_eq!(refused(|b, x, _| b.argmax(x)), [0]);
}

#[test]
fn an_empty_axis_can_be_reversed_and_padded() {
    let reversed = |b: &mut Builder<'_>, x, n: Dim| {
        let (back, fill) =
            (b.push(Op::Slice { axis: 0, start: &n - 1, len: n, step: -1 }, &[x])?[0], b.literal(9, DType::F32)?);
        b.pad(back, fill, 0, 1, 1)
    };
    assert!(refused(reversed).is_empty());
}

#[test]
fn a_dimension_may_be_negative_or_large() {
    assert!(refused(|b, _, n| b.dim_value((n - 2) * 5_000_000_000i64, DType::I64)).is_empty());
}

#[test]
fn large_outputs_outlive_later_runs_and_the_session() {
    const LEN: usize = 300_000;
    let mut module = Module::new();
    let mut b = Builder::new(&mut module, "main");
    let x = b.input("x", Type::scalar(DType::F32));
    let y = b.broadcast(x, [LEN]).unwrap();
    b.output("y", y);
    let function = b.finish().unwrap();
    module.add_function(function).unwrap();
    let workload = Workload::new(Model::from_module("fill", module)).expect("main", Default::default());
    let mut session = flowg_runtime::select("vulkan").unwrap().load(&workload, &mut |_, _| ()).unwrap();
    let input = |i: u8| [Tensor::from_f32([], &[i.into()]).unwrap()];
    let mut kept: Vec<_> = (0..4).map(|i| session.run("main", &input(i)).unwrap()).collect();
    (4..16).for_each(|i| session.submit("main", &input(i)).unwrap());
    kept.extend(std::iter::from_fn(|| session.receive().unwrap()));
    drop(session);
    assert!(kept.iter().map(|outputs| outputs[0].to_f32()).eq((0..16u8).map(|i| vec![f32::from(i); LEN])));
}

#[test]
fn rows_need_not_be_whole_vectors() -> Result<()> {
    let mut module = Module::new();
    let n = module.add_symbol(Symbol::new("N", 1, None)?)?;
    let mut b = Builder::new(&mut module, "main");
    let x = b.input("x", Type::new(DType::F32, [Dim::from(3), n.clone()]));
    let weight = b.input("weight", Type::new(DType::F32, [n]));
    let left = b.input("left", Type::new(DType::F32, [5, 3]));
    let other = b.input("other", Type::new(DType::F32, [1, 3]));
    let [product, narrowed] = [left, other].map(|left| b.matmul(left, x, false, Precision::Exact));
    let outputs = [
        b.softmax(x)?,
        b.rms_norm(x, weight, 0.01)?,
        b.reduce(ReduceOp::Sum, x, 1)?,
        b.reduce(ReduceOp::Max, x, 1)?,
        b.argmax(x)?,
        product?,
        b.cast(narrowed?, DType::I8)?,
    ];
    outputs.iter().enumerate().for_each(|(i, &value)| b.output(format!("y{i}"), value));
    let function = b.finish()?;
    module.add_function(function)?;
    let workload = Workload::new(Model::from_module("rows", module)).expect("main", [("N", 8)].into_iter().collect());
    let (mut sessions, mut rng) = (crate::devices::sessions("rows", &workload), fastrand::Rng::with_seed(1));
    for len in (1..=11).chain([4097, 8195]) {
        let random = |shape: &[usize]| tensor(DType::F32, shape, std::iter::repeat_with(|| rng.i8(-4..=4).into()));
        let inputs = [&[3, len][..], &[len], &[5, 3], &[1, 3]].map(random);
        let wanted = sessions[0].1.run("main", &inputs).unwrap();
        for (device, session) in &mut sessions[1..] {
            for (i, (wanted, got)) in wanted.iter().zip(&session.run("main", &inputs).unwrap()).enumerate() {
                compare(&format!("output {i} on {device} at length {len}"), wanted, got, EXACT, 0.0);
            }
        }
    }
    Ok(())
}
