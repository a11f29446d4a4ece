//! Derivatives against finite differences, to second order, and batches against one call at a time, on seeded data.

use std::sync::Arc;

use flowg_ir::trace::{Carried, Expr, Ports, Trace, Tracer};
use flowg_ir::{
    BinaryOp, Bindings, Builder, CachedAttention, Combiner, Constant, Conv, ConvTranspose, DType, Dim, ExpertMatMul,
    Fft, FunctionGraph, GroupNorm, Interpolation, Interpreter, LayerNorm, Module, Op, Padding, Pool, PoolOp, ReduceOp,
    Resize, RmsNorm, Rope, Symbol, Tensor, Type, UnaryOp, WeightLayout, Window, transform,
};

const LANES: usize = 3;

fn tensor(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = f64>) -> Tensor {
    let bytes = |x: f64| match dtype {
        DType::F64 => x.to_le_bytes().to_vec(),
        DType::F32 => (x as f32).to_le_bytes().to_vec(),
        _ => (x as i32).to_le_bytes().to_vec(),
    };
    let bytes: Vec<_> = values.into_iter().take(shape.iter().product()).flat_map(bytes).collect();
    Tensor::from_bytes(dtype, shape, bytes).unwrap()
}

struct Bench {
    module: Module,
    sizes: Bindings,
    rng: fastrand::Rng,
    label: String,
    /// The step of a finite difference, and the error that it and rounding leave.
    step: f64,
    tolerance: f64,
}

impl Bench {
    fn new(label: &str, module: Module, dtype: DType) -> Self {
        let (step, tolerance) = if dtype == DType::F64 { (1e-6, 1e-6) } else { (4e-3, 4e-3) };
        let (mut sizes, seed) = (Bindings::new(), label.bytes().map(u64::from).sum());
        module.symbol("N").into_iter().for_each(|_| sizes.set("N", 5));
        Self { module, sizes, rng: fastrand::Rng::with_seed(seed), label: label.into(), step, tolerance }
    }

    /// Floats within ±1, or indices of which some are out of range.
    fn random(&mut self, ty: &Type) -> Tensor {
        let (shape, rng) = (ty.eval(&self.sizes).unwrap(), &mut self.rng);
        let element = || if ty.dtype().is_float() { 2.0 * rng.f64() - 1.0 } else { rng.i32(-1..5).into() };
        tensor(ty.dtype(), &shape, std::iter::repeat_with(element))
    }

    fn inputs(&mut self, function: &FunctionGraph) -> Vec<Tensor> {
        function.inputs().iter().map(|(_, input)| self.random(function.ty(*input))).collect()
    }

    fn run(&self, function: &FunctionGraph, inputs: &[Tensor]) -> Vec<Tensor> {
        let mut module = self.module.clone();
        if module.function(function.name()).is_none() {
            module.add_function(function.clone()).unwrap();
        }
        let results =
            Interpreter::new(&module, &self.sizes).and_then(|mut interpreter| interpreter.run(function.name(), inputs));
        results.unwrap_or_else(|error| panic!("{}: {error}", self.label))
    }

    fn agree(&self, what: &str, wanted: &[f64], got: &[f64]) {
        let largest = wanted.iter().fold(1.0, |largest: f64, x| largest.max(x.abs()));
        let is_near =
            wanted.len() == got.len() && wanted.iter().zip(got).all(|(a, b)| (a - b).abs() <= self.tolerance * largest);
        assert!(is_near, "{}, {what}: {got:?}, not {wanted:?}", self.label);
    }

    /// The same function with plain names for its ports, so that those of its derivatives do not clash.
    fn renamed(&mut self, function: &FunctionGraph) -> FunctionGraph {
        let mut b = Builder::new(&mut self.module, format!("{}'", function.name()));
        let inputs =
            function.inputs().iter().zip(0..).map(|((_, x), at)| b.input(format!("x{at}"), function.ty(*x).clone()));
        let inputs: Vec<_> = inputs.collect();
        b.inline(function, &inputs).unwrap().into_iter().zip(0..).for_each(|(y, at)| b.output(format!("y{at}"), y));
        b.finish().unwrap()
    }

    /// Checks both modes, and gives their functions.
    fn derivatives(&mut self, function: &FunctionGraph) -> [FunctionGraph; 2] {
        let floats = function.inputs().iter().filter(|(_, input)| function.ty(*input).dtype().is_float());
        let by: Vec<_> = floats.map(|(name, _)| name.as_str()).collect();
        let derived = [transform::forward, transform::reverse].map(|mode| mode(&mut self.module, function, &by));
        let [forward, reverse] =
            derived.map(|derived| derived.unwrap_or_else(|error| panic!("{}: {error}", self.label)));
        let (given, count, outputs) = (self.inputs(&forward), function.inputs().len(), function.outputs().len());
        let (x, tangents) = given.split_at(count);
        let moved = |step: f64| {
            let mut tangents = tangents.iter();
            let shifted = |x: &Tensor| match x.dtype().is_float().then(|| tangents.next().unwrap().to_f64()) {
                Some(tangent) => {
                    tensor(x.dtype(), x.shape(), x.to_f64().iter().zip(tangent).map(|(x, t)| x + step * t))
                }
                None => x.clone(),
            };
            all(&self.run(function, &x.iter().map(shifted).collect::<Vec<_>>()))
        };
        let slopes: Vec<_> =
            moved(self.step).iter().zip(moved(-self.step)).map(|(a, b)| (a - b) / (2.0 * self.step)).collect();
        let (value, pushed) = (moved(0.0), self.run(&forward, &given));
        self.agree(&format!("values of {}", forward.name()), &value, &all(&pushed[..outputs]));
        self.agree(forward.name(), &slopes, &all(&pushed[outputs..]));

        let seeds = self.inputs(&reverse).split_off(count);
        let pulled = self.run(&reverse, &[x, &seeds].concat());
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        self.agree(&format!("values of {}", reverse.name()), &value, &all(&pulled[..outputs]));
        self.agree(reverse.name(), &[dot(&slopes, &all(&seeds))], &[dot(&all(tangents), &all(&pulled[outputs..]))]);
        [forward, reverse].map(|derived| self.renamed(&derived))
    }

    /// Checks batches of all inputs, and of each alone.
    fn batches(&mut self, function: &FunctionGraph) {
        let names: Vec<_> = function.inputs().iter().map(|(name, _)| name.as_str()).collect();
        for by in names.chunks(1).chain([&names[..]]) {
            let batch = transform::batch(&mut self.module, function, by, &LANES.into());
            let batch = batch.unwrap_or_else(|error| panic!("{}: {error}", self.label));
            let given = self.inputs(&batch);
            let results = self.run(&batch, &given);
            for lane in 0..LANES {
                let row =
                    |x: &Tensor| tensor(x.dtype(), &x.shape()[1..], x.to_f64().split_off(lane * x.elements() / LANES));
                let own = names.iter().zip(&given).map(|(name, x)| if by.contains(name) { row(x) } else { x.clone() });
                for (wanted, got) in self.run(function, &own.collect::<Vec<_>>()).iter().zip(&results) {
                    self.agree(&format!("{} of {by:?}", batch.name()), &wanted.to_f64(), &row(got).to_f64());
                }
            }
        }
    }

    fn check(mut self) {
        let function = self.module.functions()[0].clone();
        let derivatives = self.derivatives(&function);
        derivatives.iter().for_each(|derivative| _ = self.derivatives(derivative));
        if function.measured().is_empty() {
            [&function, &derivatives[1]].into_iter().for_each(|function| self.batches(function));
        }
    }
}

/// The floats of several tensors.
fn all(tensors: &[Tensor]) -> Vec<f64> {
    tensors.iter().filter(|x| x.dtype().is_float()).flat_map(Tensor::to_f64).collect()
}

/// The module of a formula whose inputs have these types, as the text form spells them.
fn traced(types: &[&str], formula: impl for<'t> Fn(&'t Tracer, &[Expr<'t>]) -> Vec<Expr<'t>>) -> Module {
    let symbols = types.iter().any(|ty| ty.contains('N')).then(|| Symbol::new("N", 2, None).unwrap());
    let tracer = Tracer::new(symbols.as_slice()).unwrap();
    let input = |(ty, at): (&&str, usize)| {
        let (dtype, shape) = ty.trim_end_matches(']').split_once('[').unwrap();
        let shape = shape.split_terminator(',').map(|length| length.trim().parse::<Dim>().unwrap());
        tracer.input(&format!("x{at}"), Type::new(dtype.parse().unwrap(), shape), None)
    };
    let results = formula(&tracer, &types.iter().zip(0..).map(input).collect::<Vec<_>>());
    tracer.finish(&results.into_iter().zip(0..).map(|(y, at)| (format!("y{at}"), y)).collect::<Vec<_>>()).unwrap()
}

fn check(label: &str, types: &[&str], formula: impl for<'t> Fn(&'t Tracer, &[Expr<'t>]) -> Vec<Expr<'t>>) {
    let dtype = if types.iter().any(|ty| ty.starts_with("f32")) { DType::F32 } else { DType::F64 };
    // A sine after each result makes its cotangent depend on the inputs.
    let bent = traced(types, |t, x| {
        formula(t, x).into_iter().map(|y| if y.dtype().is_float() { y.sin() } else { y }).collect()
    });
    Bench::new(label, bent, dtype).check();
}

fn check_op(op: Op, types: &[&str]) {
    check(&format!("{op:?}"), types, |tracer, x| vec![tracer.push(op.clone(), x)]);
}

#[test]
fn elementwise() {
    for &op in UnaryOp::ALL.iter().filter(|op| **op != UnaryOp::Not) {
        let shift = if matches!(op, UnaryOp::Log | UnaryOp::Sqrt | UnaryOp::Rsqrt) { 1.5 } else { 0.0 };
        check(op.name(), &["f64[N, 2]"], |_, x| vec![(x[0] + shift).apply(Op::Unary(op))]);
    }
    for &op in BinaryOp::ALL.iter().take_while(|op| **op != BinaryOp::And) {
        check(op.name(), &["f64[7]"; 2], |tracer, x| vec![tracer.push(Op::Binary(op), &[x[0] + 1.5, x[1] + 1.4])]);
    }
    check("powers", &["f64[7]"], |_, x| [0.0, 1.0, 2.0, 3.0].map(|power| x[0].pow(power)).into());
    check("select", &["f64[3, 4]", "f64[4]", "f64[]"], |_, x| vec![x[0].gt(x[1]).select(x[0] * x[1], x[2])]);
    check("the side not taken", &["f64[9]"], |_, x| vec![x[0].gt(0.1).select(x[0] * x[0].sqrt() + x[0].log(), 0.0)]);
    check("casts", &["f32[4]"], |_, x| vec![x[0].cast(DType::F64) * x[0].cast(DType::I32).cast(DType::F64).exp()]);
    check_op(Op::Silu, &["f64[6]"]);
}

#[test]
fn movement() {
    check("views", &["f64[N, 1, 3]"], |_, x| {
        vec![x[0].broadcast([2.into(), x[0].dim(0), 4.into(), 3.into()]).transpose([3, 0, 2, 1]).merge(1..3)]
    });
    check("slices", &["f64[2, 7]"], |_, x| {
        [(1, 4, 1), (0, 3, 3), (2, 2, 3), (6, 7, -1), (5, 3, -2), (3, 0, 1)]
            .map(|(start, len, step)| x[0].strided(1, start, len, step))
            .into()
    });
    check("open slices", &["f64[N, 2]"], |_, x| vec![x[0].slice(0, 1, x[0].dim(0) - 1), x[0].reverse(0)]);
    check("joins", &["f64[2, N]", "f64[2, 3]", "f64[]"], |t, x| {
        vec![t.concat(&[x[0], x[1], x[0]], 1).pad(1, 2, 1, x[2])]
    });
    check_op(Op::Gather, &["f64[4, 3]", "i32[2, 5]"]);
    check_op(Op::Gather, &["f64[3, N, 2]", "i32[]", "i32[]"]);
    for &combiner in Combiner::ALL {
        check_op(Op::Scatter(combiner), &["f64[4, 2]", "f64[9, 2]", "i32[9]"]);
        check_op(Op::Scatter(combiner), &["f64[4, N]", "f64[]", "i32[]", "i32[]"]);
    }
}

#[test]
fn folds() {
    for (&op, axis) in ReduceOp::ALL.iter().flat_map(|op| [(op, 0), (op, 1)]) {
        check_op(Op::Reduce { op, axis }, &["f64[3, 5]"]);
        check_op(Op::Scan { op, axis }, &["f64[3, 5]"]);
    }
    check_op(Op::Scan { op: ReduceOp::Product, axis: 0 }, &["f64[N]"]);
    check("sort", &["f64[4, 3]"], |t, x| t.push_all::<2>(Op::Sort { axis: 0, descending: true }, x).into());
    check_op(Op::Sorted { axis: 1, descending: false }, &["f64[2, N]"]);
    check("argmax", &["f64[3, 4]"], |_, x| vec![x[0].gather(&[x[0].apply(Op::ArgMax)])]);
    for inverse in [false, true] {
        check("fft", &["f64[2, 6]"; 2], |t, x| t.push_all::<2>(Op::Fft(Fft::default().inverse(inverse)), x).into());
    }
}

#[test]
fn products() {
    let op = |transpose_b| Op::MatMul { transpose_b, precision: flowg_ir::Precision::Exact };
    check_op(op(false), &["f64[N, 3]", "f64[3, 2]"]);
    check_op(op(true), &["f64[2, N, 3]", "f64[4, 3]"]);
    check_op(op(false), &["f64[2, 4, 3]", "f32[2, 3, 5]"]);
    check_op(op(true), &["f64[2, 4, 3]", "f64[2, 5, 3]"]);
    check_op(Op::ExpertMatMul(ExpertMatMul::default()), &["f32[3, 4]", "f32[4, 2, 4]", "i32[3]"]);
}

#[test]
fn layers() {
    check_op(Op::Softmax, &["f64[2, N]"]);
    check_op(Op::RmsNorm(RmsNorm::default()), &["f64[N, 4]", "f64[4]"]);
    check_op(Op::LayerNorm(LayerNorm::default()), &["f64[2, 4]", "f64[4]", "f64[4]"]);
    check_op(Op::GroupNorm(GroupNorm::default().groups(2u32)), &["f64[2, 4, 3]", "f64[4]", "f64[4]"]);
    for interleaved in [false, true] {
        check_op(Op::Rope(Rope::default().interleaved(interleaved)), &["f64[2, 2, 6]", "f64[2, 2]", "f64[2, 2]"]);
    }
    let attention = CachedAttention::default().scale(0.5).cap(2.0);
    check_op(
        Op::CachedAttention(attention),
        &["f32[3, 2, 4]", "f32[2, 4, 1, 4]", "f32[2, 4, 1, 4]", "i32[3]", "i32[3]"],
    );
    let types = ["f32[4, 2, 2, 3]", "f32[4, 2, 2]", "f32[4, 2]", "f32[4, 1, 3]", "f32[4, 1, 3]", "i32[4]", "f32[4, 2]"];
    check("selective scan", &types[..6], |t, x| t.push_all::<2>(Op::SelectiveScan, x).into());
    check("delta rule", &types, |t, x| t.push_all::<2>(Op::DeltaRule, x).into());
}

#[test]
fn images() {
    let window = Window::default().kernel([3, 2]).strides([2, 1]).dilations([1, 2]);
    let conv = Conv::default().window(window.clone().pads([1, 0, 2, 1]));
    check_op(Op::Conv(conv.clone().groups(2u32).into()), &["f64[2, 4, 6, 4]", "f64[4, 2, 3, 2]", "f64[4]"]);
    let same = conv.window(window.clone().padding(Padding::SameLower)).channels_last(true).layout(WeightLayout::Hwio);
    check_op(Op::Conv(same.into()), &["f64[1, 6, 4, 2]", "f64[3, 2, 2, 3]"]);
    let [starts, lengths] = [[1, 0], [5, 6]].map(|dims| dims.map(Dim::from));
    let transposed =
        ConvTranspose::default().conv(Conv::default().window(window.clone())).starts(starts).lengths(lengths);
    check_op(Op::ConvTranspose(transposed.into()), &["f64[1, 2, 3, 3]", "f64[2, 3, 3, 2]", "f64[3]"]);
    for &op in PoolOp::ALL {
        check_op(
            Op::Pool(Pool::default().op(op).window(window.clone().pads([1, 0, 0, 0]).ceil(true)).into()),
            &["f64[1, 2, 5, 4]"],
        );
    }
    for &interpolation in Interpolation::ALL {
        let resize = Resize::default().axes([1, 2]).lengths([5, 2].map(Dim::from)).interpolation(interpolation);
        check_op(Op::Resize(Arc::new(resize)), &["f64[1, 3, 4]"]);
    }
}

/// A loop of at most `turns` turns, which also ends once `step` says so.
fn counted<'t>(first: Expr<'t>, turns: Dim, step: impl FnOnce(Expr<'t>, Expr<'t>) -> (Expr<'t>, Expr<'t>)) -> Expr<'t> {
    let (tracer, zero) = (first.tracer, first.tracer.literal(0, DType::I32));
    let iterate = || {
        let [turn, x] = [zero, first].map(|like| tracer.parameter(like.ty()));
        let (goes_on, next) = step(turn, x);
        Ok([vec![turn, x], vec![(turn + 1).lt(turns.clone()) & goes_on, turn + 1, next]])
    };
    tracer.repeat(iterate, |_| (vec![zero.eq(0), zero, first], turns.clone())).unwrap()[1]
}

fn either<'t>(condition: Expr<'t>, side: impl Fn(bool) -> Expr<'t>) -> Expr<'t> {
    condition.tracer.branch(condition, |holds| Ok(vec![side(holds)])).unwrap()[0]
}

#[test]
fn branches_and_loops() {
    check("branch", &["f64[3]", "f64[]"], |_, x| {
        [x[1].gt(0.0), x[1].le(0.0)]
            .map(|holds| either(holds, |side| if side { x[0] * x[1] } else { x[0].exp() }))
            .into()
    });
    check("rows", &["f64[3]", "f64[N, 3]"], |_, x| {
        vec![counted(x[0], x[1].dim(0), |turn, h| (turn.ge(0), (h * x[1].gather(&[turn]) + x[0]).tanh()))]
    });
    check("early end", &["f64[]", "f64[]"], |_, x| {
        vec![counted(x[0], 20.into(), |_, h| (h.lt(2.0), h + (h * x[1]).cos().abs() + 0.2))]
    });
    check("nested", &["f64[4]", "f64[]"], |_, x| {
        vec![counted(x[0], 3.into(), |turn, all| {
            let inner = counted(all.gather(&[turn]), 2.into(), |count, h| {
                (count.ge(0), either(h.gt(0.0), |side| if side { (h * x[1]).sin() } else { h * h }))
            });
            (turn.ge(0), all.scatter(Combiner::Replace, inner, &[turn + 1]))
        })]
    });
    check("measured", &["f64[6]", "i32[]"], |tracer, x| {
        let count = tracer.measure(x[1] + 2, &6.into()).unwrap();
        vec![x[0].slice(0, 0, count).exp().sum(0)]
    });
}

#[test]
fn maps() {
    check("elements", &["f64[N, 2]", "f64[]"], |tracer, x| {
        let element = |[i, j]: [_; 2]| {
            let (own, other) = (x[0].gather(&[i]), x[0].gather(&[j]));
            [counted(own, 4.into(), |turn, h| {
                (turn.lt(j), either(h.sum(0).gt(0.0), |side| if side { h * other } else { h + x[1] }))
            })]
        };
        tracer.map([x[0].dim(0), 3.into()], element).into()
    });
    // Each element adds to one of two places in a target, as a branch decides.
    let mut trace = Trace::new(Module::new());
    let [target, x, shared] = [3, 7, 3].map(|length| trace.parameter("", Type::new(DType::F64, [length])));
    let index = trace.parameter("", Type::scalar(DType::I32));
    let one = |trace: &mut Trace, op, operands: &[_]| trace.push(op, operands).unwrap()[0];
    trace.open();
    let (own, zero) =
        (one(&mut trace, Op::Gather, &[x, index]), one(&mut trace, Op::Literal(0.0.into(), DType::F64), &[]));
    let is_positive = one(&mut trace, Op::Compare(flowg_ir::CompareOp::Gt), &[own, zero]);
    let sides = [(0, UnaryOp::Exp), (2, UnaryOp::Sin)].map(|(place, op)| {
        trace.open();
        let (place, update) =
            (one(&mut trace, Op::Literal(place.into(), DType::I32), &[]), one(&mut trace, Op::Unary(op), &[own]));
        let next = one(&mut trace, Op::Scatter(Combiner::Add), &[shared, update, place]);
        (trace.close(), vec![next])
    });
    let (next, region) = (trace.branch(is_positive, sides).unwrap()[0], trace.close());
    let y =
        trace.map(region, &[(index, 7.into())], &[Carried { parameter: shared, first: target, next }], &[]).unwrap()[0];
    let ports =
        Ports { inputs: &[("target".into(), target), ("x".into(), x)], outputs: &[("y".into(), y)], stores: &[] };
    Bench::new("targets", trace.finish("main", &ports).unwrap(), DType::F64).check();
}

/// The gradient of the sum of a formula's result, at these numbers.
fn gradient(at: &[f64], formula: impl for<'t> Fn(Expr<'t>) -> Expr<'t>) -> flowg_ir::Result<Vec<f64>> {
    let mut module = traced(&[&format!("f64[{}]", at.len())], |_, x| vec![formula(x[0]).flatten().sum(0)]);
    let function = module.functions()[0].clone();
    let reverse = transform::reverse(&mut module, &function, &["x0"])?;
    module.add_function(reverse)?;
    let inputs = [tensor(DType::F64, &[at.len()], at.to_vec()), tensor(DType::F64, &[], [1.0])];
    Ok(Interpreter::new(&module, &Bindings::new())?.run("main.reverse", &inputs)?[1].to_f64())
}

#[test]
fn ties_and_zeros() {
    assert_eq!(gradient(&[2.0, 1.0, 2.0], |x| x.reduce(ReduceOp::Max, 0)).unwrap(), [0.5, 0.0, 0.5]);
    assert_eq!(gradient(&[-1.0, 0.0, 1.0], |x| x.max(0.0) + x.abs()).unwrap(), [-1.0, 0.5, 2.0]);
    assert_eq!(gradient(&[2.0, 0.0, 3.0], |x| x.reduce(ReduceOp::Product, 0)).unwrap(), [0.0, 6.0, 0.0]);
    assert_eq!(gradient(&[2.0, 0.0, 3.0], |x| x.scan(ReduceOp::Product, 0)).unwrap(), [1.0, 8.0, 0.0]);
    assert_eq!(gradient(&[0.0, 4.0], |x| x.gt(0.0).select(x.sqrt(), 0.0)).unwrap(), [0.0, 0.25]);
    assert_eq!(gradient(&[0.0, 2.0], |x| x.at(0, 0).pow(x.at(0, 1))).unwrap(), [0.0, 0.0]);
}

#[test]
fn a_loop_needs_a_bound_and_keeps_to_it() {
    fn squaring(x: Expr<'_>, turns: i64) -> Expr<'_> {
        let iterate = || {
            let own = x.tracer.parameter(x.ty());
            Ok([vec![own], vec![own.sum(0).lt(10.0), own * own]])
        };
        x.tracer.repeat(iterate, |_| (vec![x.sum(0).gt(0.0), x], turns.into())).unwrap()[0]
    }
    assert_eq!(gradient(&[2.0], |x| squaring(x, 3)).unwrap(), [1024.0]);
    assert!(gradient(&[2.0], |x| squaring(x, 2)).unwrap_err().cause().contains("more than the 2 turns"));
    assert!(gradient(&[2.0], |x| squaring(x, 0)).unwrap_err().cause().contains("needs a bound"));
    assert_eq!(gradient(&[2.0], |x| squaring(x.floor(), 0) * x).unwrap(), [256.0]);
}

#[test]
fn by_a_weight_of_a_function_with_state() {
    let mut module = Module::new();
    let slot = module.add_state("total", Type::new(DType::F64, [2]));
    let mut b = Builder::new(&mut module, "main");
    let (x, before) = (b.input("x", Type::new(DType::F64, [2])), b.state(slot).unwrap());
    let weight = b.constant(Constant::new("weight", tensor(DType::F64, &[2], [3.0, 4.0]))).unwrap();
    let sum = b.mul(x, weight).and_then(|product| b.add(before, product)).unwrap();
    let y = b.assign(slot, sum).and_then(|after| b.mul(after, after)).unwrap();
    b.output("y", y);
    let function = b.finish().unwrap();
    assert!(transform::reverse(&mut module, &function, &["w"]).unwrap_err().cause().contains("no input or constant"));
    let reverse = transform::reverse(&mut module, &function, &["weight", "x"]).unwrap();
    module.add_function(reverse).unwrap();
    let mut interpreter = Interpreter::new(&module, &Bindings::new()).unwrap();
    for _ in 0..2 {
        let results =
            interpreter.run("main.reverse", &[[1.0, 2.0], [1.0, 1.0]].map(|x| tensor(DType::F64, &[2], x))).unwrap();
        assert_eq!(all(&results), [9.0, 64.0, 6.0, 32.0, 18.0, 64.0]);
    }
}
