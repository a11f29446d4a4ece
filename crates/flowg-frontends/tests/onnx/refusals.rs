//! What is wrong with a model is named, and never a panic.

use flowg_frontends::onnx::{General, Source};
use flowg_ir::Bindings;
use onnx_protobuf::attribute_proto::AttributeType;
use onnx_protobuf::tensor_proto::DataLocation;
use onnx_protobuf::{FunctionProto, Message, StringStringEntryProto};

use crate::model::*;

fn start() -> Graph {
    Graph::giving("y").input("x", FLOAT, "N 3 4 4").floats("w", &[1, 4, 1, 1], &[1.0; 4])
}

#[test]
fn faults_name_their_node() {
    let cases = [
        (start().nodes("a = Foo x; b = Bar a; y = Foo b"), r#"unsupported operators: Bar (at "b"); Foo (at "a", "y")"#),
        (start().nodes("y = Relu a; a = Add x a"), r#"node "a" (Add): it is part of a cycle"#),
        (start().nodes("y = Add x lost"), r#"node "y" (Add): no input, initializer or node gives "lost""#),
        (start().nodes("y = Add x"), r#"node "y" (Add): input 1: a tensor is missing"#),
        (start().nodes("y = Conv x w"), r#"node "y" (Conv): input has 3 channels, weights expect 4"#),
        (
            start().nodes("y = Add x w"),
            r#"node "y" (Add): the shapes [[N, 3, 4, 4], [1, 4, 1, 1]] do not broadcast together"#,
        ),
        (start().with("y = Softmax x", vec![int("axis", 4)]), r#"node "y" (Softmax): there is no axis 4 at rank 4"#),
        (start().with("y = Relu x", vec![int("leak", 1)]), r#"node "y" (Relu): attribute "leak" is not supported"#),
        (
            start().with("y = Elu x", vec![int("alpha", 1)]),
            r#"node "y" (Elu): attribute "alpha" must be FLOAT, not INT"#,
        ),
        (
            start().ints("i", &[], &[-2]).nodes("y = Gather w i"),
            r#"node "y" (Gather): index -2 lies outside an axis of length 1"#,
        ),
    ];
    for (graph, expected) in cases {
        assert_eq!(refusal(&graph.model()), format!("test.onnx: {expected}"));
    }
}

#[test]
fn a_lowering_survives_the_placeholders_that_follow_a_fault() {
    let graph = Graph::giving("y").input("boxes", FLOAT, "N 0 4").input("scores", FLOAT, "N N 0");
    let graph = graph.ints("most", &[2], &[1, 1]).nodes("y = NonMaxSuppression boxes scores most");
    assert!(refusal(&graph.model()).starts_with(r#"test.onnx: node "y" (NonMaxSuppression): "#));
}

#[test]
fn nesting_and_recursion_are_bounded() {
    let wrap = |inner: Graph, _| Graph::giving("y").with("y = If x", vec![subgraph("then_branch", inner)]);
    assert!(refusal(&(0..40).fold(Graph::giving("x"), wrap).model()).contains("messages nest more than 64 deep"));

    let mut model = start().nodes("y = Again x").model();
    let (input, output) = (vec!["x".into()], vec!["y".into()]);
    model.functions.push(FunctionProto {
        name: "Again".into(),
        input,
        output,
        node: model.graph.node.clone(),
        ..Default::default()
    });
    assert!(refusal(&model).ends_with("subgraphs and calls nest more than 32 deep"));

    let groups = [vec![0x08, 10], [0xfb, 0x07].repeat(100_000)].concat();
    assert!(Source::from_bytes("test.onnx", groups.into()).is_err());
}

#[test]
fn a_damaged_file_is_refused_or_read_without_a_panic() {
    let graph = start()
        .floats("k", &[2, 3, 1, 1], &[1.0; 6])
        .with("features = Conv x k", vec![attribute("pads", AttributeType::INTS)]);
    let bytes = graph.with("y = Flatten features", vec![int("axis", 1)]).model().write_to_bytes().unwrap();
    let load = |bytes: &[u8]| Source::from_bytes("test.onnx", bytes.to_vec().into())?.general(&Bindings::new());
    assert!(load(&bytes).is_ok());
    let errors: Vec<_> = (0..bytes.len()).map(|length| load(&bytes[..length]).err().unwrap().to_string()).collect();
    assert!(errors.contains(&r#"test.onnx: node "features": the file is cut short or damaged"#.into()));
    let mut random = fastrand::Rng::with_seed(7);
    for _ in 0..3000 {
        let mut damaged = bytes.clone();
        damaged[random.usize(..bytes.len())] = random.u8(..);
        if let Ok(General::Graph(module)) = load(&damaged) {
            module.verify().unwrap();
        }
    }
}

#[test]
fn external_data_comes_only_from_the_folder_of_the_model() {
    let root = tempfile::tempdir().unwrap();
    let (folder, outside) = (root.path().join("model"), root.path().join("outside.bin"));
    std::fs::create_dir(&folder).unwrap();
    for path in [&folder.join("data.bin"), &outside] {
        std::fs::write(path, [1f32, 2.0, 3.0].map(f32::to_le_bytes).concat()).unwrap();
    }
    let load = |location: &str, offset: &str| {
        let mut graph = Graph::giving("w").floats("w", &[2], &[]);
        let entry = |(key, value): (&str, &str)| StringStringEntryProto {
            key: key.into(),
            value: value.into(),
            ..Default::default()
        };
        graph.0.initializer[0].data_location = DataLocation::EXTERNAL.into();
        graph.0.initializer[0].external_data = [("location", location), ("offset", offset)].map(entry).into();
        std::fs::write(folder.join("m.onnx"), graph.model().write_to_bytes().unwrap()).unwrap();
        let particular = Source::open(folder.join("m.onnx")).and_then(|source| source.particular(&[]));
        particular.map(|particular| run(particular.module(), &[])[0].to_f32()).map_err(|error| error.to_string())
    };
    assert_eq!(load("data.bin", "4").unwrap(), [2.0, 3.0]);
    assert!(load("data.bin", "8").unwrap_err().contains("which has only 12"));
    for location in ["../outside.bin", outside.to_str().unwrap()] {
        assert!(load(location, "0").unwrap_err().contains("outside the model's folder"));
    }
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(&outside, folder.join("link.bin")).unwrap();
        assert!(load("link.bin", "0").unwrap_err().contains("a link out of the model's folder"));
    }
}

#[test]
fn calls_that_double_at_each_level_are_counted_before_they_are_written_out() {
    let mut model = start().nodes("y = F29 x").model();
    for level in 0..30 {
        let callee = if level == 0 { "Sin".into() } else { format!("F{}", level - 1) };
        let node = Graph::default().nodes(&format!("a = {callee} x; y = {callee} a")).0.node;
        let (name, input, output) = (format!("F{level}"), vec!["x".into()], vec!["y".into()]);
        model.functions.push(FunctionProto {
            name,
            input,
            output,
            node,
            opset_import: opset(21),
            ..Default::default()
        });
    }
    assert_eq!(
        open(&model).err().unwrap().to_string(),
        "test.onnx: its loops and calls unroll to more than 2000000 nodes"
    );
}

#[test]
fn what_is_costly_to_import_is_left_to_the_device() {
    let nodes = |graph: Graph| dynamic(&graph.model()).functions()[0].nodes().len();
    let square = || Graph::giving("y").ints("s", &[2], &[40_000; 2]);
    assert!(nodes(square().nodes("z = ConstantOfShape s; p = MatMul z z; y = ReduceSum p")) > 2);
    let sized = square().nodes("z = ConstantOfShape s; p = MatMul z z; n = ReduceSum p; y = Range n n n").model();
    assert!(matches!(open(&sized).unwrap().general(&Bindings::new()), Ok(General::Undetermined(_))));

    let rows = || Graph::giving("y").input("x", FLOAT, "3 40").with("y = Unique x", vec![int("axis", 0)]);
    let x: Vec<_> = (0..120).map(|at| if at % 40 == 39 { [2.0, 1.0, 2.0][at / 40] } else { 5.0 }).collect();
    let unique = run(&dynamic(&rows().model()), &[flowg_ir::Tensor::from_f32([3, 40], &x).unwrap()]);
    assert_eq!(unique[0].to_f32(), x[40..]);
    assert!(nodes(rows()) < 100);
}
