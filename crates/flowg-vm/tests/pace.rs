//! Runs that a watchdog would not let be one submit.

use std::time::Duration;

use flowg_compile::Target;
use flowg_emit::spirv;
use flowg_ir::{Bindings, Interpreter, Module, Tensor};
use flowg_vm::{Adapter, Machine};

const SIDE: usize = 192;

/// A matmul of some 14 million operations in one dispatch, and a loop of as many more as the input says.
const GRAPH: &str = r#"flowg 1
body @0 function "step" {
  %left = input "left" : i32[]  %x = input "x" : i32[192, 192]
  %one = literal() i32 1  %next = sub(%left, %one)  %again = gt(%left, %one)
  %square = matmul(%x, %x) transpose_b=false precision=exact
  output "again" %again  output "left" %next  output "x" %square
}
function "square" {
  %x = input "x" : i32[192, 192]
  %y = matmul(%x, %x) transpose_b=false precision=exact
  output "y" %y
}
function "power" {
  %x = input "x" : i32[192, 192]  %count = input "count" : i32[]
  %go = literal() bool 1
  %left, %y = while(%go, %count, %x) body=@0 turns=2
  output "y" %y
}"#;

fn load(longest: Duration) -> Machine {
    let executable = spirv::compile(&Module::from_text(GRAPH).unwrap(), &Target::portable()).unwrap();
    let adapter = Adapter::vulkan().unwrap().remove(0).with_submit_limit(longest);
    Machine::load(&adapter, executable, &Bindings::new(), &[], &mut |_, _| ()).unwrap()
}

/// Checks a run against the interpreter, and gives its submits.
fn submits(machine: &mut Machine, entry: &str, count: Option<i32>) -> u64 {
    let x = Tensor::from_i32([SIDE; 2], &Vec::from_iter((0..(SIDE * SIDE) as i32).map(|i| i * i % 11 - 5))).unwrap();
    let inputs = Vec::from_iter([x].into_iter().chain(count.map(|count| Tensor::from_i32([0; 0], &[count]).unwrap())));
    let (module, before) = (Module::from_text(GRAPH).unwrap(), machine.counters().submits);
    let ticket = machine.submit(entry, &inputs, &Bindings::new()).unwrap();
    let expected = Interpreter::new(&module, &Bindings::new()).unwrap().run(entry, &inputs).unwrap();
    assert!(machine.wait(ticket).unwrap() == expected, "{entry}");
    machine.counters().submits - before
}

#[test]
fn what_fits_is_one_submit() {
    let mut machine = load(Duration::from_secs(60));
    assert_eq!([submits(&mut machine, "square", None), submits(&mut machine, "power", Some(2))], [1, 1]);
}

#[test]
fn one_long_dispatch_goes_in_parts_with_the_same_results_and_one_line_of_the_profile() {
    let mut machine = load(Duration::from_nanos(1));
    // A part is a row of workgroups at the least.
    assert_eq!([(); 2].map(|()| submits(&mut machine, "square", None)), [6, 6]);
    assert_eq!(machine.counters().dispatches, 2);
    machine.start_profile().unwrap();
    submits(&mut machine, "square", None);
    let timings = machine.end_profile().unwrap();
    assert!(matches!(&timings[..], [only] if only.count == 1 && only.nanoseconds > 0.0), "{timings:?}");
}

#[test]
fn a_loop_that_outlasts_its_recording_goes_in_parts_too() {
    assert!(submits(&mut load(Duration::from_nanos(1)), "power", Some(5)) > 5);
}
