//! Lines that are long enough for many workgroups or threads to share: scans, sorts, sums and histograms.

use flowg_ir::{Combiner, DType, Module, ReduceOp, Tensor};
use flowg_runtime::{Model, Workload};

use crate::case::{Case, EXACT, check, tensor};
use crate::devices::sessions;

/// Values of every size that the type has, with repeats. Floats include NaN, both zeros and the infinities.
fn keys(c: &mut Case<'_>, dtype: DType, shape: &[usize]) -> flowg_ir::Value {
    let mut rng = c.rng.fork();
    let key = move || match rng.u32(..16) {
        0 if dtype.is_float() => [f64::NAN, -f64::NAN, 0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY][rng.usize(..6)],
        1..4 => f64::from(rng.i32(-3..3)),
        _ if dtype.is_float() => (rng.f64() - 0.5) * 2f64.powi(rng.i32(-4..12)),
        _ => (rng.i64(..) >> rng.u32(..64)) as f64,
    };
    c.given(dtype, shape, std::iter::repeat_with(key))
}

#[test]
fn long_sorts_are_stable() {
    use DType::*;
    let cases: [(_, &[usize], _); 7] = [
        (F32, &[300_001], 0),
        (I32, &[3, 9000], 1),
        (U8, &[5000, 2], 0),
        (I64, &[8200], 0),
        (F16, &[4097], 0),
        (I16, &[6000], 0),
        (Bool, &[5000], 0),
    ];
    for (number, (dtype, shape, axis)) in cases.into_iter().enumerate() {
        check(&format!("long sort {dtype} {shape:?}"), 0.0, |c| {
            let (x, descending) = (keys(c, dtype, shape), number % 2 == 1);
            Ok(vec![c.b.sort(x, axis, descending)?.1, c.b.sort(x, axis, !descending)?.0])
        });
    }
}

#[test]
fn long_scans_and_sums() {
    use {DType::*, ReduceOp::*};
    let cases: [(_, _, &[usize], _); 7] = [
        (Sum, F32, &[300_000], 0),
        (Sum, I32, &[2, 70_001], 1),
        (Sum, I64, &[20_002], 0),
        (Max, F32, &[9000, 3], 0),
        (Min, I8, &[140_000], 0),
        (Product, U32, &[9001], 0),
        (Sum, I32, &[5_000_000], 0),
    ];
    for (op, dtype, shape, axis) in cases {
        check(&format!("long {op} {dtype} {shape:?}"), EXACT, |c| {
            let x = c.random(dtype, shape);
            let (running, total) = (c.b.scan(op, x, axis)?, c.b.reduce(op, x, axis)?);
            Ok(vec![running, total])
        });
    }
}

#[test]
fn many_updates_of_few_elements() {
    use {Combiner::*, DType::*};
    for (combiner, dtype, bins, count) in [
        (Add, I32, 7, 200_000),
        (Add, F32, 300, 70_001),
        (Min, F32, 2000, 140_000),
        (Max, I32, 1, 20_000),
        (Add, U32, 9000, 400_000),
    ] {
        check(&format!("tally {combiner} {dtype} {bins}"), EXACT, |c| {
            let (target, updates, mut rng) = (c.random(dtype, &[bins]), c.random(dtype, &[count]), c.rng.fork());
            // Some fall outside, at both ends.
            let places = c.given(F32, &[count], std::iter::repeat_with(|| rng.f64() * (bins as f64 + 6.0) - 3.0));
            let indices = c.b.cast(places, I32)?;
            Ok(vec![c.b.scatter(combiner, target, updates, &[indices])?])
        });
    }
}

#[test]
fn long_lines_may_have_a_length_that_the_data_gives() {
    const TEXT: &str = r#"flowg 1
        symbol N min=0
        symbol K min=0
        symbol B min=0
        function "main" {
          %x = input "x" : i32[N]
          %wanted = input "wanted" : i32[]
          %bins = input "bins" : i32[B]
          %count = measure(%wanted) K bound=N
          %head = slice(%x) axis=0 start=0 len=K step=1
          %sorted, %order = sort(%head) axis=0 descending=false
          %sums = scan(%sorted) sum axis=0
          %sum = reduce(%head) sum axis=0
          %tally = scatter(%bins, %head, %head) add
          output "sums" %sums
          output "sum" %sum
          output "tally" %tally
        }"#;
    let workload = Workload::new(Model::from_module("lengths", Module::from_text(TEXT).unwrap()));
    let mut sessions = sessions("lengths", &workload.expect("main", [("N", 30_000), ("B", 10)].into_iter().collect()));
    let mut rng = fastrand::Rng::with_seed(5);
    let x = tensor(DType::I32, &[30_000], std::iter::repeat_with(|| rng.i32(-100..900).into()));
    for (wanted, bins) in [(0, 10), (1, 10), (4097, 0), (30_000, 800)] {
        let bins = Tensor::from_i32([bins], &vec![1; bins]).unwrap();
        let inputs = [x.clone(), Tensor::from_i32([0; 0], &[wanted]).unwrap(), bins];
        let expected = sessions[0].1.run("main", &inputs).unwrap();
        for (device, session) in &mut sessions[1..] {
            assert!(session.run("main", &inputs).unwrap() == expected, "{wanted} elements on {device}");
        }
    }
}
