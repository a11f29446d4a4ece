//! Assertions and entropy, on every device.

use flowg_ir::{Bindings, Module, Tensor};
use flowg_runtime::{Model, Workload};

use crate::devices::{Sessions, sessions};

fn load(text: &str) -> Sessions {
    let model = Model::from_module("effects", Module::from_text(text).unwrap());
    sessions("effects", &Workload::new(model).expect("main", Bindings::new()))
}

#[test]
fn a_failed_assertion_names_itself_ends_its_loop_and_spoils_no_later_run() {
    let text = r#"flowg 1
        body @0 function "countdown" {
          %left = input "left" : i32[]
          %two = literal() i32 2
          %next = sub(%left, %two)
          %zero = literal() i32 0
          %holds = ge(%next, %zero)
          %checked = assert(%holds) "the count is odd"
          %again = ne(%next, %zero)
          output "again" %again
          output "left" %next
        }
        function "main" {
          %count = input "count" : i32[]
          %most = literal() i32 100
          %small = lt(%count, %most)
          %checked = assert(%small) "the count is large"
          %start = literal() bool 1
          %left = while(%start, %count) body=@0 turns=4
          output "left" %left
        }"#;
    for (device, mut session) in load(text) {
        let mut run = |count| session.run("main", &[Tensor::from_i32([0; 0], &[count]).unwrap()]);
        assert!(run(7).unwrap_err().to_string().contains("the count is odd"), "{device}");
        assert!(run(101).unwrap_err().to_string().contains("the count is large"), "{device}");
        assert_eq!(run(20).unwrap(), [Tensor::from_i32([0; 0], &[0]).unwrap()], "{device}");
    }
}

#[test]
fn each_run_draws_its_own_entropy() {
    for (device, mut session) in load("flowg 1\nfunction \"main\" {\n%bits = entropy()\noutput \"bits\" %bits\n}") {
        let [a, b, c] = [(); 3].map(|()| session.run("main", &[]).unwrap());
        assert!(a != b || b != c, "{device}");
    }
}
