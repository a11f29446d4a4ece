//! ONNX models from end to end.

use flowg_ir::{Bindings, Tensor};
use flowg_runtime::{Model, select};
use onnx_protobuf::tensor_shape_proto::Dimension;
use onnx_protobuf::{GraphProto, Message, ModelProto, NodeProto, OperatorSetIdProto, ValueInfoProto};

use crate::Desk;

/// One node, whose inputs are f32 vectors with lengths of their own.
pub(crate) fn model(operator: &str, inputs: &[&str]) -> Vec<u8> {
    let named = |name: &str| ValueInfoProto { name: name.into(), ..Default::default() };
    let vector = |name: &&str| {
        let mut info = named(name);
        let tensor = info.type_.mut_or_insert_default().mut_tensor_type();
        tensor.elem_type = 1;
        tensor.shape.mut_or_insert_default().dim.push(Dimension::default());
        info
    };
    let input = inputs.iter().map(ToString::to_string).collect();
    let node = vec![NodeProto { op_type: operator.into(), input, output: vec!["y".into()], ..Default::default() }];
    let graph =
        GraphProto { node, input: inputs.iter().map(vector).collect(), output: vec![named("y")], ..Default::default() };
    let opset_import = vec![OperatorSetIdProto { version: 21, ..Default::default() }];
    ModelProto { ir_version: 10, opset_import, graph: Some(graph).into(), ..Default::default() }
        .write_to_bytes()
        .unwrap()
}

#[test]
fn sizes_that_break_an_assumption_import_again() {
    let desk = Desk::new();
    desk.write("sum.bin", model("Add", &["a", "b"]));
    desk.write("three.csv", "value\n1\n2\n3\n");
    desk.write("one.json", "[10]");
    assert_eq!(
        desk.run("run sum.bin --device vulkan --input three.csv --input one.json").out,
        "y: f32[3] = 11, 12, 13\n"
    );
    desk.run("compile sum.bin --emit fg");
    desk.run("run sum.fg --input three.csv --input three.csv --output-dir . --output-format pb");
    assert_eq!(
        desk.run("run sum.fg --device ref --input output_0.pb --input a=three.csv").out,
        "y: f32[3] = 3, 6, 9\n"
    );
    assert_eq!(desk.run("run sum.fg --input three.csv --input one.json").out, "y: f32[3] = 11, 12, 13\n");
    desk.refuses("run sum.bin --input three.csv", 1, "input \"b\" of main(a: f32[a_0], b: f32[b_0]) is missing");
}

#[test]
fn a_size_that_depends_on_data_is_measured_on_the_device() {
    let desk = Desk::new();
    desk.write("where.onnx", model("NonZero", &["x"]));
    for format in ["fg", "spirv"] {
        desk.run(&format!("compile where.onnx --emit {format}"));
        for (x, y) in [("[0, 5, 0, 7]", "[[1,3]]\n"), ("[0, 0]", "[[]]\n")] {
            desk.write("x.json", x);
            desk.run(&format!("run where.{format} --device vulkan --input x.json --output-dir . --output-format json"));
            assert_eq!(desk.read("output_0.json"), y.as_bytes());
        }
    }
}

#[test]
fn a_model_with_no_general_graph_survives_in_an_fg_file() {
    let desk = Desk::new();
    desk.write("range.onnx", model("Range", &["a", "b", "c"]));
    desk.refuses("compile range.onnx --emit spirv", 1, "no graph until its inputs are known: node \"y\" (Range)");
    desk.run("compile range.onnx --emit fg");
    desk.write("x.json", r#"{"a": [1], "b": [6], "c": [2]}"#);
    assert_eq!(desk.run("run range.fg --device vulkan --input x.json").out, "y: f32[3] = 1, 3, 5\n");
}

#[test]
fn a_graph_made_from_values_refuses_others_on_any_thread() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("range.onnx");
    std::fs::write(&path, model("Range", &["a", "b", "c"])).unwrap();
    let inputs = |end: f32| [1.0, end, 2.0].map(|x| Tensor::from_f32([1], &[x]).unwrap());
    let given: Vec<_> = ["a", "b", "c"].map(String::from).into_iter().zip(inputs(6.0).map(Into::into)).collect();
    let call = Model::load(&path).unwrap().call("main", &given, &Bindings::new()).unwrap();
    for device in ["ref", "cpu", "vulkan", "vulkan,cpu"] {
        let mut session = select(device).unwrap().load(call.workload(), &mut |_, _| ()).unwrap();
        let worker = std::thread::spawn(move || [6.0, 9.0].map(|end| session.run("main", &inputs(end))));
        let [same, other] = worker.join().unwrap();
        assert_eq!(same.unwrap()[0].to_f32(), [1.0, 3.0, 5.0]);
        assert!(other.unwrap_err().to_string().contains("need a new call"), "{device}");
    }
}
