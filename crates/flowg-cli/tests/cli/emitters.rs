//! What each format says of a graph that it cannot express. `tests/emitters` runs those that it can.

use crate::Desk;

const KERNEL: &str = include_str!("../../../../fixtures/emitters/kernel.fgt");

/// The command fails with all the causes, and leaves no file.
#[track_caller]
fn refuses(text: &str, format: &str, causes: &[&str]) {
    let desk = Desk::new();
    desk.write("graph.fgt", text);
    causes.iter().for_each(|cause| desk.refuses(&format!("compile graph.fgt -o out --emit {format}"), 1, cause));
    assert_eq!(std::fs::read_dir(desk.path(".")).unwrap().count(), 2, "{format} left a file");
}

#[test]
fn a_kernel_with_no_body_is_named_wherever_it_stands() {
    let (start, end) = (KERNEL.find("  function \"scale").unwrap(), KERNEL.find("}\n\nbody").unwrap());
    let bodiless = [&KERNEL[..start], &KERNEL[end..]].concat();
    for format in ["onnx", "stablehlo --dim N=2", "linalg --dim N=2", "triton"] {
        refuses(&bodiless, format, &["function \"turn\": scale and count: it has no body", "function \"main\": scale"]);
    }
    refuses(&bodiless, "wasm", &["scale and count"]);
}

#[test]
fn static_formats_name_free_and_measured_sizes() {
    for format in ["stablehlo", "linalg"] {
        refuses(KERNEL, format, &["has static shapes; give --dim N=N"]);
        let measured = include_str!("../../../../fixtures/emitters/measure.fgt");
        refuses(measured, &format!("{format} --dim N=4"), &["measure: the data decides a size"]);
    }
}

#[test]
fn wgsl_names_the_node_that_has_f64() {
    let text = r#"flowg 1 function "main" { %x = input "x" : f32[2] %y = cast(%x) f64 from "widen" output "y" %y }"#;
    refuses(text, "wgsl", &["widen", "f64"]);
}

#[test]
fn onnx_names_a_size_that_no_input_gives() {
    let text = r#"flowg 1 symbol N min=1 function "main" { %y = iota() i32[N] axis=0 output "y" %y }"#;
    refuses(text, "onnx", &["takes sizes only from the axes of inputs; give --dim N=N"]);
}
