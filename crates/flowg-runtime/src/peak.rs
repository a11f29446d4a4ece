//! The limits that a profile holds dispatches against: the best that a device does on the largest, plainest work.

use flowg_ir::{Bindings, Builder, Constant, DType, Module, Precision, ReduceOp, Tensor, Type, Value};
use serde::{Deserialize, Serialize};

use crate::{Device, DeviceInfo, DeviceKind, Model, Result, Timing, Workload};

/// Samples of each probe.
const RUNS: usize = 5;

/// What a device reaches in a second when a dispatch does nothing else.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Peak {
    /// The bytes of a sum that is larger than the caches.
    pub bytes: f64,
    /// The operations of a large matmul, in f16 where there are matrix units.
    pub operations: f64,
}

/// A sum of so many elements and a square matmul, of operands that the device makes itself.
fn probes(elements: usize, side: usize) -> flowg_ir::Result<Module> {
    let mut module = Module::new();
    let slots = [(DType::F32, vec![elements / 4096, 4096]), (DType::F16, vec![side, side])];
    let [long, square] = slots.map(|(dtype, shape)| module.add_state(dtype.to_string(), Type::new(dtype, shape)));
    let mut b = Builder::new(&mut module, "main");
    let (long, square): (Value, Value) = (b.state(long)?, b.state(square)?);
    let sums = b.reduce(ReduceOp::Sum, long, 1)?;
    let weights = b.constant(Constant::new("weights", Tensor::from_f32([side, side], &vec![0.5; side * side])?))?;
    let product = b.matmul(square, weights, true, Precision::Reduced)?;
    let largest = b.reduce(ReduceOp::Max, product, 1)?;
    b.output("sums", sums);
    b.output("largest", largest);
    let function = b.finish()?;
    module.add_function(function)?;
    Ok(module)
}

impl Peak {
    /// Measures a device, in a second or so, unless that was done for its driver before.
    pub fn of(device: &dyn Device) -> Result<Self> {
        let DeviceInfo { name, driver, kind, .. } = device.info();
        let path = crate::tuning::cache_file("peaks", &name, &driver.unwrap_or_default());
        crate::tuning::remembered(path, || match kind {
            DeviceKind::Discrete => Self::measure(device, 1 << 27, 4096),
            DeviceKind::Integrated | DeviceKind::Cpu => Self::measure(device, 1 << 26, 1024),
            _ => Self::measure(device, 1 << 20, 128),
        })
    }

    fn measure(device: &dyn Device, elements: usize, side: usize) -> Result<Self> {
        let workload =
            Workload::new(Model::from_module("peak", probes(elements, side)?)).expect("main", Bindings::new());
        let (mut session, mut timings) = (device.load(&workload, &mut |_, _| ())?, Vec::new());
        // Memory that was never written may all be one page of zeros.
        session.write_state("f32", &vec![0x3F; 4 * elements])?;
        device.info().kind.warm_up(|| session.run("main", &[]))?;
        for _ in 0..RUNS {
            session.start_profile()?;
            session.run("main", &[])?;
            timings.extend(session.end_profile()?);
        }
        let best = |amount: fn(&Timing) -> u64| {
            let most = timings.iter().map(amount).max().unwrap_or(0);
            let least = timings.iter().filter(|timing| amount(timing) == most).map(|timing| timing.nanoseconds);
            1e9 * most as f64 / least.fold(f64::INFINITY, f64::min).max(1.0)
        };
        Ok(Self { bytes: best(|timing| timing.bytes), operations: best(|timing| timing.operations) })
    }
}
