//! Runs the `fused.fg` of the example `ir-pass` on the GPU. Threads share the model, and each has a session of its own.

use flowg_ir::{Bindings, Tensor};

fn main() -> Result<(), flowg_runtime::Error> {
    let model = flowg_runtime::Model::load("fused.fg")?;
    let run = |x: f32| {
        let call = model.call("main", &[("x".into(), Tensor::from_f32([1], &[x])?.into())], &Bindings::new())?;
        flowg_runtime::select("vulkan")?.load(call.workload(), &mut |_, _| ())?.run("main", call.inputs())
    };
    let threads = std::thread::scope(|all| [1.0, 2.0, 3.0].map(|x| all.spawn(move || run(x))).map(|one| one.join()));
    threads.into_iter().try_for_each(|ended| ended.unwrap().map(|outputs| println!("{:.2?}", outputs[0].to_f32())))
}
