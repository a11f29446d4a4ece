//! Each composite's decomposition against its definition, and inlining.

use std::sync::Arc;

use fastrand::Rng;
use flowg_ir::{
    AttentionOperands, Bindings, Builder, CachedAttention, CustomOp, DType, Dim, ExpertMatMul, FunctionGraph,
    Interpreter, Module, Op, Precision, RmsNorm, Rope, Symbol, Tensor, Type,
};

fn random(rng: &mut Rng, shape: &[usize]) -> Tensor {
    let values: Vec<_> = (0..shape.iter().product()).map(|_| rng.f32() * 4.0 - 2.0).collect();
    Tensor::from_f32(shape, &values).unwrap()
}

/// Runs `op`, or its decomposition, with every axis of [`ROWS`] left symbolic.
fn run(op: &Op, inputs: &[Tensor], decomposed: bool) -> Vec<f64> {
    let mut module = Module::new();
    let rows = Dim::from(ROWS);
    let t = module.add_symbol(Symbol::new("T", 1, None).unwrap()).unwrap();
    let mut b = Builder::new(&mut module, "main");
    let symbolic = |tensor: &Tensor| tensor.ty().map_dims(|dim| if *dim == rows { t.clone() } else { dim.clone() });
    let values: Vec<_> = inputs.iter().zip('a'..).map(|(tensor, name)| b.input(name, symbolic(tensor))).collect();
    let results = if decomposed { b.decompose(op, &values) } else { b.push(op.clone(), &values) }.unwrap();
    results.into_iter().zip('m'..).for_each(|(result, name)| b.output(name, result));
    let function = b.finish().unwrap();
    assert_eq!(function.nodes().iter().all(|node| node.op().is_primitive()), decomposed);
    module.add_function(function).unwrap();
    assert_eq!(Module::from_text(&module.to_text()).unwrap(), module);
    Interpreter::new(&module, &Bindings::new())
        .unwrap()
        .run("main", inputs)
        .unwrap()
        .iter()
        .flat_map(Tensor::to_f64)
        .collect()
}

#[track_caller]
fn check(op: Op, inputs: &[Tensor], want: impl IntoIterator<Item = f64>) {
    let want: Vec<_> = want.into_iter().collect();
    for decomposed in [false, true] {
        let got = run(&op, inputs, decomposed);
        assert_eq!(got.len(), want.len());
        assert!(got.iter().zip(&want).all(|(a, b)| (a - b).abs() < 1e-5), "{op:?}: {got:?} is not {want:?}");
    }
}

#[test]
fn fft_at_lengths_with_small_and_large_factors() {
    let rng = &mut Rng::with_seed(7);
    for (length, inverse) in [1, 2, 6, ROWS, 31, 37, 64, 96].into_iter().flat_map(|n| [(n, false), (n, true)]) {
        let parts = [(); 2].map(|()| random(rng, &[2, length]));
        let [real, imaginary] = parts.each_ref().map(Tensor::to_f64);
        let bin = |part: usize, at: usize| {
            let term = |n: usize| {
                let angle = std::f64::consts::TAU * (n * at) as f64 / length as f64 * if inverse { 1.0 } else { -1.0 };
                let ((sin, cos), from) = (angle.sin_cos(), at / length * length + n);
                [real[from] * cos - imaginary[from] * sin, real[from] * sin + imaginary[from] * cos][part]
            };
            (0..length).map(term).sum::<f64>()
        };
        let want = (0..2).flat_map(|part| (0..2 * length).map(move |at| (part, at))).map(|(part, at)| bin(part, at));
        check(Op::Fft(flowg_ir::Fft::default().inverse(inverse)), &parts, want);
    }
}

/// No other axis in these tests has this length.
const ROWS: usize = 11;

#[test]
fn row_functions_match_their_formulas() {
    let mut rng = Rng::with_seed(1);
    for width in 1..9 {
        let inputs = [random(&mut rng, &[ROWS, width]), random(&mut rng, &[width])];
        let (x, weight) = (inputs[0].to_f64(), inputs[1].to_f64());
        let row = |i: usize| x[i / width * width..][..width].iter();
        let rms = |i| (row(i).map(|v| v * v).sum::<f64>() / width as f64 + 0.25).sqrt();
        check(
            Op::RmsNorm(RmsNorm::default().epsilon(0.25)),
            &inputs,
            (0..x.len()).map(|i| x[i] / rms(i) * weight[i % width]),
        );
        check(Op::Softmax, &inputs[..1], (0..x.len()).map(|i| x[i].exp() / row(i).map(|v| v.exp()).sum::<f64>()));
        check(Op::Silu, &inputs[..1], x.iter().map(|v| v / (1.0 + (-v).exp())));
        let first_peak = |row: &[f64]| row.iter().position(|v| row.iter().all(|other| v >= other)).unwrap() as f64;
        check(Op::ArgMax, &inputs[..1], x.chunks(width).map(first_peak));
    }
    check(Op::Softmax, &[Tensor::from_f32([2], &[1000.0, 1000.0]).unwrap()], [0.5, 0.5]);
}

#[test]
fn rope_rotates_pairs_and_passes_the_rest() {
    let mut rng = Rng::with_seed(2);
    for (interleaved, pairs) in [(true, 3), (true, 2), (false, 3), (false, 2)] {
        let inputs =
            [random(&mut rng, &[ROWS, 2, 6]), random(&mut rng, &[ROWS, pairs]), random(&mut rng, &[ROWS, pairs])];
        let (mut want, cos, sin) = (inputs[0].to_f64(), inputs[1].to_f64(), inputs[2].to_f64());
        for (index, head) in want.chunks_mut(6).enumerate() {
            for pair in 0..pairs {
                let (i, j) = if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
                let (cos, sin) = (cos[index / 2 * pairs + pair], sin[index / 2 * pairs + pair]);
                (head[i], head[j]) = (head[i] * cos - head[j] * sin, head[i] * sin + head[j] * cos);
            }
        }
        check(Op::Rope(Rope::default().interleaved(interleaved)), &inputs, want);
    }
}

#[test]
fn attention_evaluated_directly_equals_its_decomposition() {
    let mut rng = Rng::with_seed(3);
    let attention = |window, cap: f32| {
        Op::CachedAttention(CachedAttention::default().scale(0.7).precision(Precision::Exact).window(window).cap(cap))
    };
    for _ in 0..30 {
        let [streams, context, kv_heads, group, width] = [3, 8, 3, 3, 6].map(|most| rng.usize(1..=most));
        let cache = [streams, context, kv_heads, width];
        let mut indices =
            |len: usize| Tensor::from_i32([ROWS], &[(); ROWS].map(|()| rng.i32(-1..=len as i32))).unwrap();
        let (sequences, positions) = (indices(streams), indices(context));
        let q = random(&mut rng, &[ROWS, kv_heads * group, width]);
        let inputs = [q, random(&mut rng, &cache), random(&mut rng, &cache), sequences, positions];
        let op = attention(rng.u32(0..5), [0.0, 1.5][rng.usize(..2)]);
        check(op.clone(), &inputs, run(&op, &inputs, true));
    }

    // Two slots with equal scores are averaged, and the third is out of sight.
    let cache = |values: [f32; 3]| Tensor::from_f32([1, 3, 1, 1], &values).unwrap();
    let [sequences, positions] = [0, 1].map(|index| Tensor::from_i32([ROWS], &[index; ROWS]).unwrap());
    let q = random(&mut rng, &[ROWS, 2, 1]);
    let inputs = [q, cache([1.0, 1.0, f32::NAN]), cache([2.0, 4.0, f32::NAN]), sequences, positions];
    check(attention(0, 0.0), &inputs, [3.0; 2 * ROWS]);
    check(attention(1, 0.0), &inputs, [4.0; 2 * ROWS]);
}

#[test]
fn attention_with_any_of_its_options_equals_its_decomposition() {
    let mut rng = Rng::with_seed(6);
    for _ in 0..60 {
        let [pages, slots, kv_heads, group, half, value_half] = [4, 4, 2, 3, 3, 3].map(|most| rng.usize(1..=most));
        let ints = |rng: &mut Rng, shape: &[usize], end: i32| {
            Tensor::from_i32(shape, &Vec::from_iter((0..shape.iter().product()).map(|_| rng.i32(-1..=end)))).unwrap()
        };
        let is_scaled = rng.bool();
        let [keys, values] = [half, value_half].map(|half| {
            let shape = [pages, slots, kv_heads, 2 * half];
            let bytes: Vec<_> = (0..shape.iter().product()).map(|_| rng.i8(-2..=2) as u8).collect();
            if is_scaled { Tensor::from_bytes(DType::I8, shape, bytes).unwrap() } else { random(&mut rng, &shape) }
        });
        let [sequences, positions, firsts] = [3, 12, 12].map(|end| ints(&mut rng, &[ROWS], end));
        let mut operands = AttentionOperands::new([
            random(&mut rng, &[ROWS, kv_heads * group, 2 * half]),
            keys,
            values,
            sequences,
            positions,
        ]);
        operands.firsts = rng.bool().then_some(firsts);
        operands.sinks = rng.bool().then(|| random(&mut rng, &[kv_heads * group]));
        operands.pages = rng.bool().then(|| ints(&mut rng, &[2, 3], pages as i32));
        operands.scales = is_scaled.then(|| [1, 2].map(|blocks| random(&mut rng, &[pages, slots, kv_heads, blocks])));
        let attention = CachedAttention::default().scale(0.3).window(rng.u32(0..5)).value_width(rng.u32(0..3));
        let (op, inputs) = attention.over(operands);
        check(op.clone(), &inputs, run(&op, &inputs, true));
    }

    // The sequence's slots are 30, 40, 10 and 20. From the second on, three equal scores and a sink share the weight.
    let (zeros, values) = ([0.0; 4], [10.0, 20.0, 30.0, 40.0]);
    let [keys, values] = [zeros, values].map(|cache| Tensor::from_f32([2, 2, 1, 1], &cache).unwrap());
    let [sequences, positions, firsts] = [0, 3, 1].map(|index| Tensor::from_i32([1], &[index]).unwrap());
    let mut operands = AttentionOperands::new([random(&mut rng, &[1, 1, 1]), keys, values, sequences, positions]);
    (operands.firsts, operands.pages) = (Some(firsts), Tensor::from_i32([1, 2], &[1, 0]).ok());
    operands.sinks = Tensor::from_f32([1], &[0.0]).ok();
    let (op, inputs) = CachedAttention::default().over(operands);
    check(op, &inputs, [70.0 / 4.0]);
}

#[test]
fn each_row_meets_its_own_expert() {
    let mut rng = Rng::with_seed(4);
    let chosen = [(); ROWS].map(|()| rng.i32(-1..=4));
    let inputs =
        [random(&mut rng, &[ROWS, 3]), random(&mut rng, &[4, 2, 3]), Tensor::from_i32([ROWS], &chosen).unwrap()];
    let (x, weights) = (inputs[0].to_f64(), inputs[1].to_f64());
    let product = |i: usize| {
        (0..3).map(|k| x[i / 2 * 3 + k] * weights[(chosen[i / 2].clamp(0, 3) as usize * 2 + i % 2) * 3 + k]).sum()
    };
    check(Op::ExpertMatMul(ExpertMatMul::default().precision(Precision::Exact)), &inputs, (0..2 * ROWS).map(product));
}

#[test]
fn the_recurrences_evaluated_directly_equal_their_decompositions() {
    let mut rng = Rng::with_seed(5);
    for _ in 0..30 {
        let [streams, groups, sharing, width, depth] = [3, 2, 3, 3, 4].map(|most| rng.usize(1..=most));
        let heads = groups * sharing;
        let decay: Vec<_> = (0..ROWS * heads).map(|_| (rng.f32() - 0.2).max(0.0)).collect();
        let sequences = Tensor::from_i32([ROWS], &[(); ROWS].map(|()| rng.i32(-1..=streams as i32))).unwrap();
        let [b, c] = [(); 2].map(|()| random(&mut rng, &[ROWS, groups, depth]));
        let (state, x) = (random(&mut rng, &[streams, heads, width, depth]), random(&mut rng, &[ROWS, heads, width]));
        let inputs = [state, x, Tensor::from_f32([ROWS, heads], &decay).unwrap(), b, c, sequences];
        check(Op::SelectiveScan, &inputs, run(&Op::SelectiveScan, &inputs, true));
        let rate = Vec::from_iter((0..ROWS * heads).map(|_| 0.1 * rng.f32()));
        let inputs = [&inputs[..], &[Tensor::from_f32([ROWS, heads], &rate).unwrap()]].concat();
        check(Op::DeltaRule, &inputs, run(&Op::DeltaRule, &inputs, true));
    }

    // The first token forgets a NaN, and leaves 1 * 3; the second halves that and adds 2 * 3.
    let floats = |shape: &[usize], values: &[f32]| Tensor::from_f32(shape, values).unwrap();
    let [x, b, c] = [[1.0, 2.0], [3.0, 3.0], [1.0, 10.0]].map(|values| floats(&[2, 1, 1], &values));
    let inputs =
        [floats(&[1; 4], &[f32::NAN]), x, floats(&[2, 1], &[0.0, 0.5]), b, c, Tensor::from_i32([2], &[0; 2]).unwrap()];
    check(Op::SelectiveScan, &inputs, [7.5, 3.0, 75.0]);
    // By the delta rule the second recalls 1.5 * 3, and stores a fifth of 2 - 4.5: 1.5 - 0.5 * 3.
    check(Op::DeltaRule, &[&inputs[..], &[floats(&[2, 1], &[1.0, 0.2])]].concat(), [0.0, 3.0, 0.0]);
}

const COUNTER: &str = r#"flowg 1
    symbol N min=1 max=4
    state @0 "count" : i32[]
    function "count" {
      %x = input "x" : f32[N]
      %n = dim() i32 N
      %before = state() @0
      %sum = add(%before, %n)
      %after = assign(mut %before, %sum)
      %y = neg(move %x)
      output "count" %after
    }
    function "twice" {
      %x = input "x" : f32[N]
      %y = concat(%x, %x) axis=0
      %z = reshape(%y) [2, N]
      output "z" %z
    }"#;

fn function(module: &Module, name: &str) -> FunctionGraph {
    module.function(name).unwrap().clone()
}

#[test]
fn inlining_binds_symbols_and_threads_state() {
    let mut module = Module::from_text(COUNTER).unwrap();
    let callee = function(&module, "count");
    let mut b = Builder::new(&mut module, "main");
    let x = b.input("x", Type::new(DType::F32, [3]));
    b.inline(&callee, &[x]).unwrap();
    let count = b.inline(&callee, &[x]).unwrap()[0];
    let long = b.concat(&[x, x], 0).unwrap();
    assert!(b.inline(&callee, &[long]).unwrap_err().to_string().ends_with("6 is above its maximum of 4"));
    b.output("count", count);
    let main = b.finish().unwrap();
    module.add_function(main).unwrap();

    let mut interpreter = Interpreter::new(&module, &Bindings::new()).unwrap();
    let x = [Tensor::from_f32([3], &[0.0; 3]).unwrap()];
    assert_eq!(interpreter.run("main", &x).unwrap()[0].to_i32(), [6]);
    assert_eq!(interpreter.run("count", &x).unwrap()[0].to_i32(), [9]);
}

#[test]
fn a_custom_op_is_its_body_and_is_refused_without_one() {
    let mut module = Module::from_text(COUNTER).unwrap();
    let n = Dim::symbol("N");
    let bare = CustomOp::new("twice", [Type::new(DType::F32, [&n])], [Type::new(DType::F32, [Dim::from(2), n])]);
    assert!(bare.clone().with_body(function(&module, "count")).is_err());
    let whole = Op::Custom(Arc::new(bare.clone().with_body(function(&module, "twice")).unwrap()));
    let bare = Op::Custom(Arc::new(bare));

    let mut b = Builder::new(&mut module, "main");
    let x = b.input("x", Type::new(DType::F32, [2]));
    assert!(b.decompose(&bare, &[x]).unwrap_err().to_string().contains("twice: this custom op has no body"));
    let results = [("decomposed", b.decompose(&whole, &[x]).unwrap()), ("kept", b.push(whole, &[x]).unwrap())];
    results.into_iter().for_each(|(name, values)| b.output(name, values[0]));
    let main = b.finish().unwrap();
    module.add_function(main).unwrap();
    let x = [Tensor::from_f32([2], &[1.0, 2.0]).unwrap()];
    let want = Tensor::from_f32([2, 2], &[1.0, 2.0, 1.0, 2.0]).unwrap();
    assert_eq!(Interpreter::new(&module, &Bindings::new()).unwrap().run("main", &x).unwrap(), [want.clone(), want]);
}
