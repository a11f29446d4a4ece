//! Finds out whether a Vulkan driver holds tiles as `mma` does. No specification says so, and the fastest kernels need it.

use flowg_compile::Target;
use flowg_ir::{Bindings, Builder, Constant, DType, Module, Precision, Tensor, Type};

use super::witness::agree;
use crate::reference::Reference;
use crate::vm::VmDevice;
use crate::{Device, Model, Result, Workload};

const SHAPE: [usize; 2] = [32, 128];

/// Numbers within ±1 that no exchange of rows or columns leaves as they are.
fn scattered(seed: u32) -> Tensor {
    let number = |i: u32| (i.wrapping_mul(i).wrapping_mul(seed).wrapping_mul(0x9E37_79B9) >> 24) as f32 / 128.0 - 1.0;
    let numbers: Vec<_> = (1..=(SHAPE[0] * SHAPE[1]) as u32).map(number).collect();
    Tensor::from_f32(SHAPE, &numbers).expect("they fill the shape")
}

/// A matmul and an attention, whose kernels use all that the layout allows.
fn module() -> flowg_ir::Result<Module> {
    let mut module = Module::new();
    let mut b = Builder::new(&mut module, "main");
    let [queries, keys, values] = ["q", "k", "v"].map(|name| b.input(name, Type::new(DType::F32, SHAPE)));
    let weights = b.constant(Constant::new("weights", scattered(7)))?;
    let product = b.matmul(queries, weights, true, Precision::Reduced)?;
    let scores = b.matmul(queries, keys, true, Precision::Reduced)?;
    let softness = b.literal(0.25, DType::F32)?;
    let shares = b.mul(scores, softness).and_then(|scores| b.softmax(scores))?;
    let attended = b.matmul(shares, values, false, Precision::Reduced)?;
    b.output("product", product);
    b.output("attended", attended);
    let function = b.finish()?;
    module.add_function(function)?;
    Ok(module)
}

fn agrees(device: &VmDevice, target: &Target) -> Result<bool> {
    let (workload, inputs) = (
        Workload::new(Model::from_module("tile layout", module()?)).expect("main", Bindings::new()),
        [1, 3, 5].map(scattered),
    );
    let got = device.load_for(&workload, target, &mut |_, _| ())?.run("main", &inputs)?;
    Ok(agree(&Reference.load(&workload, &mut |_, _| ())?.run("main", &inputs)?, &got))
}

/// Whether kernels for `target` give the right results on a device if they assume that layout.
///
/// A device that may have it runs some once, and the answer is kept for its driver.
pub(crate) fn holds(device: &VmDevice, target: &Target) -> bool {
    let mut open = target.clone();
    (open.mma_layout, open.tuning) = (true, [("tile_matmul.direct_rows".into(), 64)].into());
    if target.matrix != Some([16; 3]) || target.subgroup != 32 || !device.adapter.accepts(&open) {
        return false;
    }
    let path = super::path(&device.adapter).map(|path| path.with_extension("tiles.json"));
    super::remembered(path, || agrees(device, &open)).unwrap_or(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_assumes_nothing_passes_the_check() {
        let device = crate::select::select_gpu("vulkan").unwrap();
        assert!(agrees(&device, &device.adapter.target().unwrap().unwrap()).unwrap());
    }
}
