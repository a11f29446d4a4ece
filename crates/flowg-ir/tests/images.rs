//! Convolutions, pools, resizing and norms against their definitions, written as loops.

use fastrand::Rng;
use flowg_ir::passes::decompose;
use flowg_ir::{
    Bindings, Builder, Conv, ConvTranspose, Coordinates, Dim, GroupNorm, Interpolation, Interpreter, LayerNorm, Module,
    Op, Padding, Pool, PoolOp, Resize, Symbol, Tensor, Type, WeightLayout, Window,
};

fn random(rng: &mut Rng, shape: &[usize]) -> Tensor {
    Tensor::from_f32(shape, &Vec::from_iter((0..shape.iter().product()).map(|_| rng.f32() * 2.0 - 1.0))).unwrap()
}

/// Runs `op` whole and decomposed, with a symbolic batch. Each operand is transposed by its order on the way in, and the
/// result by the inverse of the first.
#[track_caller]
fn check(op: Op, inputs: &[(&Tensor, Vec<usize>)], want: &[f64]) {
    let mut module = Module::new();
    let batch = module.add_symbol(Symbol::new("N", 1, None).unwrap()).unwrap();
    let mut b = Builder::new(&mut module, "main");
    let mut operands = Vec::new();
    for (index, (tensor, order)) in inputs.iter().enumerate() {
        let mut shape = tensor.ty().shape().to_vec();
        shape[0] = if index == 0 { batch.clone() } else { shape[0].clone() };
        let input = b.input(index.to_string(), Type::new(tensor.dtype(), shape));
        operands.push(b.transpose(input, order).unwrap());
    }
    let mut back = Vec::from_iter(0..inputs[0].1.len());
    back.sort_by_key(|&axis| inputs[0].1[axis]);
    let y = b.push(op.clone(), &operands).and_then(|y| b.transpose(y[0], &back)).unwrap();
    b.output("y", y);
    let whole = b.finish().unwrap();
    let parts = decompose(&mut module, &whole, |_, _| true).unwrap();
    assert!(parts.nodes().iter().all(|node| node.op().is_primitive()));
    for function in [whole, parts] {
        let mut module = module.clone();
        module.add_function(function).unwrap();
        assert_eq!(Module::from_text(&module.to_text()).unwrap(), module);
        let tensors: Vec<_> = inputs.iter().map(|(tensor, _)| (*tensor).clone()).collect();
        let got = Interpreter::new(&module, &Bindings::new()).unwrap().run("main", &tensors).unwrap()[0].to_f64();
        let agrees = got.len() == want.len() && got.iter().zip(want).all(|(a, b)| a == b || (a - b).abs() < 1e-5);
        assert!(agrees, "{op:?}: {got:?} is not {want:?}");
    }
}

/// A window over one axis, and for each of its places the positions that it reads, which may lie outside.
fn window(rng: &mut Rng, length: usize) -> (Window, Vec<Vec<i64>>) {
    let (kernel, stride, dilation, length) = (rng.i64(1..=3), rng.i64(1..=3), rng.i64(1..=2), length as i64);
    let (reach, padding) = ((kernel - 1) * dilation + 1, *rng.choice(Padding::ALL).unwrap());
    let window = Window::default().kernel([kernel as u32]).strides([stride as u32]).dilations([dilation as u32]);
    let (window, before, places) = if padding == Padding::Explicit {
        let pads = [rng.i64(0..kernel), rng.i64(0..kernel)];
        (window.pads(pads.map(|pad| pad as u32)), pads[0], (length + pads[0] + pads[1] - reach) / stride + 1)
    } else {
        let places = (length + stride - 1) / stride;
        let total = ((places - 1) * stride + reach - length).max(0);
        (window.padding(padding), (total + i64::from(padding == Padding::SameLower)) / 2, places)
    };
    (
        window,
        (0..places).map(|place| (0..kernel).map(|tap| place * stride + tap * dilation - before).collect()).collect(),
    )
}

fn image_order(channels_last: bool) -> Vec<usize> {
    if channels_last { vec![0, 2, 1] } else { vec![0, 1, 2] }
}

const BATCH: usize = 2;
const LENGTH: usize = 7;

#[test]
fn a_convolution_and_its_transpose_in_every_layout() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..60 {
        let (groups, each, given, (window, reads)) =
            (rng.usize(1..=3), rng.usize(1..=2), rng.usize(1..=2), window(rng, LENGTH));
        let (channels, filters, kernel, places) = (groups * each, groups * given, reads[0].len(), reads.len());
        let shapes = [&[BATCH, channels, LENGTH][..], &[BATCH, filters, places], &[filters, each, kernel], &[filters]];
        let [x, y, weights, bias] = shapes.map(|shape| random(rng, shape));
        let (xs, ys, ws, biases) = (x.to_f64(), y.to_f64(), weights.to_f64(), bias.to_f64());
        let mut forward: Vec<_> = (0..ys.len()).map(|at| biases[at / places % filters]).collect();
        let mut backward = vec![0.0; xs.len()];
        for (to, from) in (0..ys.len()).flat_map(|to| (0..each * kernel).map(move |from| (to, from))) {
            let (image, filter, position) =
                (to / places / filters, to / places % filters, reads[to % places][from % kernel]);
            if (0..LENGTH as i64).contains(&position) {
                let source = (image * channels + filter / given * each + from / kernel) * LENGTH + position as usize;
                forward[to] += xs[source] * ws[filter * each * kernel + from];
                backward[source] += ys[to] * ws[filter * each * kernel + from];
            }
        }

        let (channels_last, layout) = (rng.bool(), *rng.choice(WeightLayout::ALL).unwrap());
        let conv = Conv::default().groups(groups as u32).channels_last(channels_last).layout(layout);
        let (order, weights) = (image_order(channels_last), (&weights, layout.order(3)));
        let op = Op::Conv(conv.clone().window(window.clone()).into());
        check(op, &[(&x, order.clone()), weights.clone(), (&bias, vec![0])], &forward);
        let unpadded = conv.window(window.pads([]).padding(Padding::Explicit));
        let transposed =
            ConvTranspose::default().conv(unpadded).starts([(-reads[0][0]).into()]).lengths([LENGTH.into()]);
        check(Op::ConvTranspose(transposed.into()), &[(&y, order), weights], &backward);
    }
}

#[test]
fn a_pool_folds_each_window() {
    let rng = &mut Rng::with_seed(2);
    for _ in 0..60 {
        let ((window, reads), x) = (window(rng, LENGTH), random(rng, &[BATCH, 3, LENGTH]));
        let (op, counts_padding, channels_last) = (*rng.choice(PoolOp::ALL).unwrap(), rng.bool(), rng.bool());
        let fold = |line: &[f64], positions: &[i64]| {
            let inside: Vec<_> =
                positions.iter().filter_map(|&at| line.get(usize::try_from(at).ok()?)).copied().collect();
            match (op, inside.iter().sum::<f64>()) {
                (PoolOp::Max, _) => inside.into_iter().fold(f64::NEG_INFINITY, f64::max),
                (PoolOp::Average, sum) => sum / if counts_padding { positions.len() } else { inside.len() } as f64,
                (_, sum) => sum,
            }
        };
        let lines = x.to_f64();
        let want: Vec<_> = lines.chunks(LENGTH).flat_map(|line| reads.iter().map(|at| fold(line, at))).collect();
        let pool = Pool::default().op(op).window(window).counts_padding(counts_padding).channels_last(channels_last);
        check(Op::Pool(pool.into()), &[(&x, image_order(channels_last))], &want);
    }
}

#[test]
fn a_resize_repeats_or_interpolates() {
    let x = Tensor::from_f32([1, 3], &[0.0, 4.0, 12.0]).unwrap();
    let to = |length: usize| Resize::default().axes([1]).lengths([length.into()]);
    let linear = |length| to(length).interpolation(Interpolation::Linear);
    for (resize, want) in [
        (to(6), &[0.0, 0.0, 4.0, 4.0, 12.0, 12.0][..]),
        (to(2), &[0.0, 12.0]),
        (linear(6), &[0.0, 1.0, 3.0, 6.0, 10.0, 12.0]),
        (linear(5).coordinates(Coordinates::AlignCorners), &[0.0, 2.0, 4.0, 8.0, 12.0]),
        (linear(3).axes([0]), &[0.0, 4.0, 12.0, 0.0, 4.0, 12.0, 0.0, 4.0, 12.0]),
        (Resize::default().axes([0]).lengths([Dim::symbol("N") * 2]), &[0.0, 4.0, 12.0, 0.0, 4.0, 12.0]),
    ] {
        check(Op::Resize(resize.into()), &[(&x, vec![0, 1])], want);
    }
}

#[test]
fn norms_give_mean_zero_and_variance_one() {
    let rng = &mut Rng::with_seed(3);
    let [x, weight, bias] = [&[BATCH, 6, 6][..], &[6], &[6]].map(|shape| random(rng, shape));
    // The run that is standardized together, and the elements from one weight to the next.
    for (op, run, step) in [
        (Op::LayerNorm(LayerNorm::default().epsilon(0.25)), 6, 1),
        (Op::GroupNorm(GroupNorm::default().epsilon(0.25)), 6, 6),
        (Op::GroupNorm(GroupNorm::default().epsilon(0.25).groups(2u32)), 18, 6),
    ] {
        let (xs, weights, biases) = (x.to_f64(), weight.to_f64(), bias.to_f64());
        let element = |at: usize| {
            let own = &xs[at / run * run..][..run];
            let mean = own.iter().sum::<f64>() / run as f64;
            let variance = own.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / run as f64;
            (xs[at] - mean) / (variance + 0.25).sqrt() * weights[at / step % 6] + biases[at / step % 6]
        };
        let inputs = [(&x, vec![0, 1, 2]), (&weight, vec![0]), (&bias, vec![0])];
        check(op, &inputs, &Vec::from_iter((0..xs.len()).map(element)));
    }
}

fn parsed(node: &str) -> Result<Module, String> {
    let inputs = r#"%x = input "x" : f32[N, 4, 5] %w = input "w" : f32[6, 4, 3]"#;
    let text = format!(r#"flowg 1 symbol N min=1 function "main" {{ {inputs} %y = {node} output "y" %y }}"#);
    Module::from_text(&text).map_err(|error| error.to_string())
}

#[test]
fn an_absent_attribute_is_its_default_in_any_order() {
    let spelled = parsed("conv(%x, %w) groups=1 layout=oihw window=(ceil=false kernel=[3])").unwrap();
    assert_eq!(spelled, parsed("conv(%x, %w) window=(kernel=[3])").unwrap());
}

#[test]
fn what_does_not_suit_is_refused() {
    for (node, cause) in [
        ("conv(%x, %w) window=(kernel=[3]) sparsity=2", r#"attribute "sparsity" of Conv is unknown"#),
        ("conv(%x, %w) window=(kernel=[2])", "no kernel of [2]"),
        ("conv(%x, %w) window=(kernel=[3]) groups=2", "input has 4 channels, weights expect 8"),
        ("conv(%x, %w) window=(kernel=[3]) groups=0", "0 groups"),
        ("conv(%x, %w, %w) window=(kernel=[3])", "the bias must have 6 elements"),
        ("pool(%x) window=(kernel=[2] strides=[0])", "do not suit a window"),
        ("pool(%x) window=(kernel=[9])", "negative length"),
        ("resize(%x) axes=[0] lengths=[3] coordinates=tf_crop_and_resize", "a crop depends on the sizes N and 3"),
        ("resize(%x) axes=[2] lengths=[99999999] interpolation=cubic", "past the limit"),
        ("group_norm(%x) groups=3", "4 channels do not fall into 3 groups"),
    ] {
        let said = parsed(node).unwrap_err();
        assert!(said.contains(cause), "{node}: {said}");
    }
}
