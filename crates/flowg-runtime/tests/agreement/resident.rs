//! Tensors that stay on a device, and runs that are awaited.

use flowg_ir::{Bindings, Module, Tensor};
use flowg_runtime::{AnyTensor, AsyncSession, Device, Model, Session, Workload, select};

use crate::devices::{gpu, sessions};

const SQUARE: &str = r#"flowg 1
    symbol N min=0
    function "main" {
      %x = input "x" : i32[N]
      %y = mul(%x, %x)
      output "y" %y
    }"#;

/// The first `count` elements, summed from the left.
const RUNNING_SUMS: &str = r#"flowg 1
    symbol N min=0
    symbol K min=0
    function "main" {
      %x = input "x" : i32[N]
      %wanted = input "wanted" : i32[]
      %count = measure(%wanted) K bound=N
      %head = slice(%x) axis=0 start=0 len=K step=1
      %sums = scan(%head) sum axis=0
      output "sums" %sums
    }"#;

fn workload(text: &str) -> Workload {
    let model = Model::from_module("part", Module::from_text(text).unwrap());
    Workload::new(model).expect("main", Bindings::from_iter([("N", 4)]))
}

fn load(device: &dyn Device, text: &str) -> Box<dyn Session> {
    device.load(&workload(text), &mut |_, _| ()).unwrap()
}

fn numbers(count: i32) -> Tensor {
    Tensor::from_i32([count as usize], &Vec::from_iter(0..count)).unwrap()
}

fn scalar(value: i32) -> AnyTensor {
    Tensor::from_i32([0; 0], &[value]).unwrap().into()
}

fn sums_of_squares(count: i32) -> Vec<i32> {
    (0..count).map(|n| n * (n + 1) * (2 * n + 1) / 6).collect()
}

#[test]
fn two_models_on_vulkan_pass_a_tensor_with_no_copy_to_the_host() {
    let device = select(gpu()).unwrap();
    let (mut first, mut second) = (load(&*device, SQUARE), load(&*device, RUNNING_SUMS));
    let squares = first.run_resident("main", &[numbers(500).into()]).unwrap().remove(0);
    assert_eq!((first.transfers().to_device, first.transfers().to_host), (2000, 0));

    // Neither a later run nor the end of its session touches it.
    first.run("main", &[numbers(100_000)]).unwrap();
    drop(first);
    let sums = second.run_resident("main", &[squares, scalar(300)]).unwrap().remove(0);
    assert_eq!((second.transfers().to_device, second.transfers().to_host), (4, 0));
    assert!(sums.as_host().is_none());
    assert_eq!(sums.to_host().unwrap().to_i32(), sums_of_squares(300));
}

#[test]
fn a_tensor_of_any_device_is_an_input_on_any_other() {
    let mut seconds = sessions("sums", &workload(RUNNING_SUMS));
    for (from, mut first) in sessions("squares", &workload(SQUARE)) {
        for (to, second) in &mut seconds {
            for count in [0, 7] {
                let squares = first.run_resident("main", &[numbers(count).into()]).unwrap().remove(0);
                let sums = second.run_resident("main", &[squares, scalar(5)]).unwrap().remove(0);
                assert_eq!(sums.to_host().unwrap().to_i32(), sums_of_squares(count.min(5)), "{from} to {to}");
            }
        }
    }
}

#[test]
fn awaited_runs_keep_their_own_results_and_errors() {
    for (device, session) in sessions("squares", &workload(SQUARE)) {
        let session = AsyncSession::new(session);
        let mut runs: Vec<_> = (0..12).map(|count| session.run("main", vec![numbers(count)])).collect();
        let refused = session.run("main", vec![]);
        runs.push(session.run("main", vec![numbers(12)]));
        let resident = session.run_resident("main", vec![numbers(3).into()]);
        drop(session);
        assert!(pollster::block_on(refused).unwrap_err().to_string().contains("0 inputs"), "{device}");
        assert_eq!(pollster::block_on(resident).unwrap()[0].to_host().unwrap().to_i32(), [0, 1, 4], "{device}");
        for (count, run) in runs.into_iter().enumerate().rev() {
            let expected: Vec<_> = (0..count as i32).map(|n| n * n).collect();
            assert_eq!(pollster::block_on(run).unwrap()[0].to_i32(), expected, "{device}");
        }
    }
}
