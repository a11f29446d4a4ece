//! Elementwise operations over the whole range of their types, element by element, in units of the last place.

use flowg_ir::{BinaryOp, Bindings, Builder, DType, Module, Op, Tensor, Type, UnaryOp};
use flowg_runtime::{Model, Workload};

use crate::case::tensor;
use crate::devices::sessions;

const COUNT: usize = 6000;

/// Special values, the hardest f32 arguments of the sine, and seeded numbers of usual and of all magnitudes.
fn numbers(dtype: DType, seed: u64) -> Vec<f64> {
    let (mut rng, most) = (fastrand::Rng::with_seed(seed), if dtype == DType::F64 { 1000.0 } else { 120.0 });
    let special = [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 3e38];
    let hard = [252.898_208_618_164_06, 16_367_173.0 * 2f64.powi(72)];
    let mut numbers: Vec<_> = (0..100).map(|i| special[if seed == 0 { i % 10 } else { i / 10 }]).chain(hard).collect();
    numbers.extend((1..200).map(|quarters| f64::from(quarters * quarters) * std::f64::consts::FRAC_PI_2));
    while numbers.len() < COUNT {
        let range = [3.0, 8.0, 30.0, most][numbers.len() % 4];
        numbers.push((range * (2.0 * rng.f64() - 1.0)).exp2() * if rng.bool() { 1.0 } else { -1.0 });
    }
    numbers
}

/// The most units that a result may be off, for these operands.
fn allowed(op: &Op, dtype: DType, [x, y]: [f64; 2]) -> f64 {
    use {BinaryOp::*, UnaryOp::*};
    match (op, dtype) {
        (Op::Binary(Pow), _) if y.fract() == 0.0 && y.abs() < 64.0 => 2.0 + 2.0 * y.abs(),
        (Op::Binary(Pow), DType::F64) => 3.0 + (y * x.abs().ln()).abs() / 16.0,
        (Op::Unary(Sin | Cos), _) => 4.0,
        (Op::Unary(Exp | Log | Rsqrt | Sigmoid | Tanh), DType::F64) => 4.0,
        (Op::Unary(Erf), DType::F64) => 8.0,
        // In f32 these rest on a device's own exponential and logarithm, within the bounds that Vulkan states.
        (Op::Unary(Exp | Sigmoid), _) => 6.0 + 2.0 * x.abs(),
        (Op::Unary(Log), _) => 3.0 + 8.0 / x.ln().abs(),
        (Op::Unary(Tanh | Erf), _) => 64.0,
        (Op::Unary(Sqrt | Rsqrt), DType::F32) => 3.0,
        (Op::Binary(Pow), _) => 8.0 + 8.0 * y.abs() * (1.0 + x.abs().log2().abs()),
        (Op::Binary(Div), _) => 1.0,
        _ => 0.0,
    }
}

/// How far `got` lies from `wanted`. A device may flush what is not a normal number.
fn units(dtype: DType, wanted: f64, got: f64) -> f64 {
    let (least, epsilon) = match dtype {
        DType::F64 => (f64::MIN_POSITIVE, f64::EPSILON),
        _ => (f32::MIN_POSITIVE.into(), f32::EPSILON.into()),
    };
    if wanted == got || wanted.is_nan() && got.is_nan() || wanted.abs() <= least && got.abs() <= least {
        return 0.0;
    }
    let distance = (wanted - got).abs() / (wanted.abs().log2().floor().exp2() * epsilon);
    if distance.is_nan() { f64::INFINITY } else { distance }
}

fn check(dtype: DType, ops: &[Op], operands: impl Fn(&mut Builder<'_>, [flowg_ir::Value; 2]) -> [flowg_ir::Value; 2]) {
    let inputs = [0, 1].map(|seed| tensor(dtype, &[COUNT], numbers(dtype, seed).into_iter()));
    let mut module = Module::new();
    let mut b = Builder::new(&mut module, "main");
    let given = ["x", "y"].map(|name| b.input(name, Type::new(dtype, [COUNT])));
    let (operands, mut tested) = (operands(&mut b, given), Vec::new());
    for op in ops {
        if let Ok(results) = b.push(op.clone(), &operands[..if let Op::Unary(_) = op { 1 } else { 2 }]) {
            b.output(op.name(), results[0]);
            tested.push(op);
        }
    }
    let function = b.finish().unwrap();
    module.add_function(function).unwrap();
    let workload = Workload::new(Model::from_module("elementwise", module)).expect("main", Bindings::new());
    let run = |(device, mut session): (String, Box<dyn flowg_runtime::Session>)| {
        (device, session.run("main", &inputs).unwrap().iter().map(Tensor::to_f64).collect::<Vec<_>>())
    };
    let all: Vec<_> = sessions("elementwise", &workload).into_iter().map(run).collect();
    let ([x, y], mut faults) = (inputs.each_ref().map(Tensor::to_f64), Vec::new());
    for (device, outputs) in &all[1..] {
        for ((op, wanted), got) in tested.iter().zip(&all[0].1).zip(outputs) {
            let is_off = |&i: &usize| units(dtype, wanted[i], got[i]) > allowed(op, dtype, [x[i], y[i]]);
            let describe = |i: usize| {
                let (name, off) = (op.name(), units(dtype, wanted[i], got[i]));
                format!(
                    "{device}: {dtype} {name}({:e}, {:e}) is {:e}, not {:e}: {off} units",
                    x[i], y[i], got[i], wanted[i]
                )
            };
            faults.extend((0..COUNT).filter(is_off).take(3).map(describe));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn binary_ops() -> Vec<Op> {
    BinaryOp::ALL.iter().copied().map(Op::Binary).collect()
}

#[test]
fn unary_operations() {
    let ops: Vec<_> = UnaryOp::ALL.iter().copied().map(Op::Unary).collect();
    [DType::F32, DType::F64].into_iter().for_each(|dtype| check(dtype, &ops, |_, operands| operands));
}

#[test]
fn binary_operations() {
    [DType::F32, DType::F64].into_iter().for_each(|dtype| check(dtype, &binary_ops(), |_, operands| operands));
}

#[test]
fn a_known_zero_or_a_repeated_operand_keeps_nan() {
    let ops = [BinaryOp::Mul, BinaryOp::Div, BinaryOp::Sub].map(Op::Binary);
    for dtype in [DType::F32, DType::F64] {
        let zeros = |b: &mut Builder<'_>| b.literal(0, dtype).and_then(|zero| b.broadcast(zero, [COUNT])).unwrap();
        check(dtype, &ops, |b, [x, _]| [x, zeros(b)]);
        check(dtype, &ops, |b, [_, y]| [zeros(b), y]);
        check(dtype, &ops, |_, [x, _]| [x, x]);
    }
}
