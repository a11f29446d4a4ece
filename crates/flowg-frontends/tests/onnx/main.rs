//! The ONNX importer on models written here. Operators are checked against outside results in `tests/onnx`.

mod model;
mod refusals;

use flowg_ir::trace::ASSUMPTIONS_KEY;
use flowg_ir::{DType, Module, Tensor};
use model::*;
use onnx_protobuf::attribute_proto::AttributeType;
use onnx_protobuf::{AttributeProto, FunctionProto};

fn count(module: &Module, name: &str) -> usize {
    module.functions()[0].nodes().iter().filter(|node| node.op().name() == name).count()
}

#[test]
fn a_chain_of_shape_operators_folds_to_symbols() {
    let graph =
        Graph::giving("y").input("x", FLOAT, "batch length 6").ints("first", &[1], &[0]).ints("rest", &[2], &[-1, 3]);
    let graph = graph.nodes("s = Shape x; n = Gather s first").with("to = Concat n rest", vec![int("axis", 0)]);
    let module = dynamic(&graph.nodes("y = Reshape x to").model());
    let main = &module.functions()[0];
    assert_eq!(main.ty(main.outputs()[0].1).to_string(), "f32[batch, 2*length, 3]");
    assert_eq!(main.nodes().len(), 1);
}

#[test]
fn a_slice_by_a_symbol_records_its_assumption() {
    let graph =
        Graph::giving("y").input("x", FLOAT, "T").floats("table", &[3], &[10.0, 20.0, 30.0]).ints("zero", &[1], &[0]);
    let module = dynamic(&graph.nodes("s = Shape x; part = Slice table zero s; y = Add x part").model());
    assert_eq!(module.metadata().texts(ASSUMPTIONS_KEY).unwrap(), ["-T + 3"]);
    assert_eq!(run(&module, &[vector(&[1.0, 2.0])])[0].to_f32(), [11.0, 22.0]);
}

#[test]
fn batch_norm_folds_into_the_weights_and_layers_stay_channels_last() {
    let graph = Graph::giving("y").input("x", FLOAT, "N 2 1 2").floats("w", &[2, 2, 1, 1], &[1.0, 2.0, 3.0, 4.0]);
    let graph =
        graph.floats("scale", &[2], &[4.0, 6.0]).floats("ones", &[2], &[1.0; 2]).floats("variance", &[2], &[4.0; 2]);
    let exact = vec![attribute("epsilon", AttributeType::FLOAT)];
    let graph = graph.nodes("a = Conv x w").with("b = BatchNormalization a scale ones ones variance", exact);
    let module = dynamic(&graph.nodes("c = Relu b; y = Conv c w").model());
    assert_eq!([count(&module, "conv"), count(&module, "mul"), count(&module, "transpose")], [2, 0, 2]);
    // The pixels (1, 0) and (0, 1) become (1, 7) and (3, 10) after the norm.
    let x = Tensor::from_f32([1, 2, 1, 2], &[1.0, 0.0, 0.0, 1.0]).unwrap();
    assert_eq!(run(&module, &[x])[0].to_f32(), [15.0, 23.0, 31.0, 49.0]);
}

#[test]
fn integers_stay_exact_past_53_bits() {
    let graph = Graph::giving("y").ints("a", &[1], &[(1 << 62) + 1]).ints("b", &[], &[2]).nodes("y = Add a b");
    let y = run(&dynamic(&graph.model()), &[]).remove(0);
    assert_eq!((y.dtype(), y.to_i64()), (DType::I64, vec![(1 << 62) + 3]));
}

#[test]
fn a_loop_on_data_has_one_graph_for_all_inputs() {
    let body = Graph::giving("more twice").input("i", INT64, "").input("go", 9, "").input("v", FLOAT, "1");
    let body = subgraph("body", body.nodes("twice = Add v v; more = Less twice limit"));
    let graph = Graph::giving("y").input("x", FLOAT, "1").floats("limit", &[], &[20.0]).ints("most", &[], &[99]);
    let model = graph.nodes("start = Less x limit").with("y = Loop most start x", vec![body]).model();
    let module = dynamic(&model);
    assert_eq!(count(&module, "while"), 1);
    for (x, y) in [(3.0, 24.0), (11.0, 22.0), (50.0, 50.0)] {
        assert_eq!(run_specialized(&model, &[("x", vector(&[x]))]), [[y]]);
        assert_eq!(run(&module, &[vector(&[x])])[0].to_f32(), [y]);
    }
}

#[test]
fn an_initializer_is_the_default_of_its_input() {
    let graph = Graph::giving("y").input("x", FLOAT, "1").input("k", FLOAT, "1").floats("k", &[1], &[2.0]);
    let model = graph.nodes("y = Mul x k").model();
    assert_eq!(run(&dynamic(&model), &[vector(&[3.0])])[0].to_f32(), [6.0]);
    assert_eq!(run_specialized(&model, &[("x", vector(&[3.0])), ("k", vector(&[5.0]))]), [[15.0]]);
}

#[test]
fn a_function_takes_attributes_from_its_call_or_its_defaults() {
    let slope = |name, f| AttributeProto { f, ..attribute(name, AttributeType::FLOAT) };
    let function = FunctionProto {
        name: "Leak".into(),
        input: vec!["a".into()],
        output: vec!["b".into()],
        node: vec![node(
            "b = LeakyRelu a",
            vec![AttributeProto { ref_attr_name: "slope".into(), ..slope("alpha", 0.0) }],
        )],
        attribute_proto: vec![slope("slope", 0.5)],
        opset_import: opset(21),
        ..Default::default()
    };
    let graph = Graph::giving("y z").input("x", FLOAT, "1").nodes("y = Leak x");
    let mut model = graph.with("z = Leak x", vec![slope("slope", 0.25)]).model();
    model.functions.push(function);
    assert_eq!(run_specialized(&model, &[("x", vector(&[-8.0]))]), [[-4.0], [-2.0]]);
}

#[test]
fn a_long_chain_listed_backwards_imports_without_recursion() {
    const LENGTH: usize = 30_000;
    let graph = Graph::giving(&format!("v{LENGTH}")).input("v0", FLOAT, "1");
    let graph = (0..LENGTH).rev().fold(graph, |graph, index| graph.nodes(&format!("v{} = Add v{index} v0", index + 1)));
    assert_eq!(run(&dynamic(&graph.model()), &[vector(&[1.0])])[0].to_f32(), [LENGTH as f32 + 1.0]);
}

#[test]
fn every_narrow_float_survives_a_cast_to_its_own_type() {
    use flowg_io::Narrow::*;
    for (narrow, code) in [(F8E4M3, 17), (F8E4M3Uz, 18), (F8E5M2, 19), (F8E5M2Uz, 20), (F4E2M1, 23), (F8E8M0, 24)] {
        let values: Vec<_> = (0..=255).map(|code| narrow.value(code)).filter(|value| value.is_finite()).collect();
        let model = Graph::giving("y").input("x", FLOAT, "N").with("y = Cast x", vec![int("to", code)]).model();
        assert_eq!(run_specialized(&model, &[("x", vector(&values))]), [values], "{narrow}");
    }
}

#[test]
fn each_iteration_of_a_loop_draws_other_random_numbers() {
    let body = Graph::giving("go drawn").input("i", INT64, "").input("go", 9, "").nodes("drawn = RandomUniformLike x");
    let graph = Graph::giving("y").input("x", FLOAT, "1").ints("most", &[], &[40]).nodes("yes = Equal most most");
    let module = dynamic(&graph.with("y = Loop most yes", vec![subgraph("body", body)]).model());
    let mut drawn = run(&module, &[vector(&[0.0])])[0].to_f32();
    drawn.sort_by(f32::total_cmp);
    drawn.dedup();
    assert_eq!((count(&module, "while"), drawn.len()), (1, 40));
}

#[test]
fn what_the_data_selects_can_be_cut_and_ranked_in_the_dynamic_graph() {
    let graph =
        Graph::giving("rest best").input("x", FLOAT, "N").ints("one", &[1], &[1]).ints("end", &[1], &[i64::MAX]);
    let graph = graph.floats("zero", &[], &[0.0]).ints("three", &[1], &[3]);
    let graph = graph.nodes("keep = Greater x zero; kept = Compress x keep; rest = Slice kept one end");
    let module = dynamic(&graph.nodes("count = Shape kept; k = Min count three; best = TopK kept k").model());
    let results = |x: &[f32]| run(&module, &[vector(x)]).iter().map(Tensor::to_f32).collect::<Vec<_>>();
    assert_eq!(results(&[2.0, -1.0, 5.0, 1.0, 4.0]), [[5.0, 1.0, 4.0], [5.0, 4.0, 2.0]]);
    assert_eq!(results(&[-2.0, 7.0]), [vec![], vec![7.0]]);
    assert_eq!(results(&[-2.0]), [[0.0; 0]; 2]);
}

#[test]
fn the_exported_graph_computes_what_each_specialized_one_is_told() {
    fn axes(rng: &mut fastrand::Rng, rank: i64, count: usize) -> Vec<i64> {
        let mut all = Vec::from_iter(0..rank);
        rng.shuffle(&mut all);
        all[..count].iter().map(|axis| axis - rank * i64::from(rng.bool())).collect()
    }
    type Lists = fn(&mut fastrand::Rng) -> Vec<Vec<i64>>;
    let bounds: Lists = |rng| {
        let mut pair = |choices: &[i64]| vec![*rng.choice(choices).unwrap(), *rng.choice(choices).unwrap()];
        let places = [0, 1, 2, 3, -1, -2, -5, 9, i64::MAX, i64::MIN];
        let (starts, ends, steps) = (pair(&places), pair(&places), pair(&[1, 2, -1, -3]));
        vec![starts, ends, axes(rng, 4, 2), steps]
    };
    let cases: [(&str, Lists); 9] = [
        ("y = ReduceMean x a", |rng| vec![axes(rng, 4, 2)]),
        ("y = ReduceLogSumExp x a", |rng| vec![axes(rng, 4, 1)]),
        ("m = ReduceMax x a; y = Squeeze m a", |rng| vec![axes(rng, 4, 3)]),
        ("y = Unsqueeze x a", |rng| vec![axes(rng, 6, 2)]),
        ("y = CumSum x a", |rng| vec![axes(rng, 4, 1)]),
        ("y = TopK x a", |rng| vec![vec![rng.i64(0..=4)]]),
        ("y = Reshape x a", |rng| vec![vec![rng.choice([0, 1, 4]).unwrap(), -1, rng.i64(1..=3)]]),
        ("y = Slice x a b c d", bounds),
        ("s = Slice x a b c d; y = ReduceSumSquare s c", bounds),
    ];
    let (mut rng, x) = (fastrand::Rng::with_seed(5), Vec::from_iter((0..24).map(|at| (at * 7 % 24) as f32)));
    let x = Tensor::from_f32([2, 1, 3, 4], &x).unwrap();
    for ((nodes, lists), _) in cases.into_iter().flat_map(|case| (0..25).map(move |round| (case, round))) {
        let (mut graph, mut given) =
            (Graph::giving("y").input("x", FLOAT, "2 1 3 4"), vec![("x".to_string(), x.clone())]);
        for (name, list) in ["a", "b", "c", "d"].into_iter().zip(lists(&mut rng)) {
            graph = graph.input(name, INT64, &list.len().to_string());
            let bytes = Vec::from_iter(list.iter().flat_map(|value| value.to_le_bytes()));
            given.push((name.into(), Tensor::from_bytes(DType::I64, [list.len()], bytes).unwrap()));
        }
        let source = open(&graph.nodes(nodes).model()).unwrap();
        let exported = match source.exported(&Default::default(), false).unwrap() {
            flowg_frontends::General::Graph(module) => module,
            flowg_frontends::General::Undetermined(reason) => panic!("{nodes}: {reason}"),
        };
        let particular =
            source.particular(&Vec::from_iter(given.iter().map(|(name, x)| (name.clone(), x.clone().into())))).unwrap();
        let [got, want] = [&exported, particular.module()].map(|module| run(module, particular.inputs()).remove(0));
        let close = got.to_f32().iter().zip(want.to_f32()).all(|(got, want)| (got - want).abs() <= 1e-6 * want.abs());
        let lists: Vec<_> = given[1..].iter().map(|(_, list)| list.to_i64()).collect();
        assert!(got.ty() == want.ty() && close, "{nodes} of {lists:?}: {} {:?}", got.ty(), got.to_f32());
    }
}
