//! Builds a function with its inputs, runs it on every device and compares.

use std::collections::HashMap;
use std::sync::Arc;

use flowg_ir::{Bindings, Builder, Codec, Constant, DType, Module, Result, Tensor, Type, Value};
use flowg_runtime::{Device, Model, Session, Workload};

use crate::devices::{Sessions, host_sessions, processors, sessions};

/// What rounding in f32 allows, as a share of an output's largest magnitude.
pub(crate) const EXACT: f64 = 2e-5;
/// What operands in f16 or in 8-bit blocks allow.
pub(crate) const REDUCED: f64 = 1.5e-2;

pub(crate) struct Case<'m> {
    pub b: Builder<'m>,
    pub rng: fastrand::Rng,
    inputs: Vec<Tensor>,
    /// An output below this magnitude is what a cancellation left, and has the rounding of numbers of this size.
    pub least: f64,
}

pub(crate) fn tensor(dtype: DType, shape: &[usize], values: impl Iterator<Item = f64>) -> Tensor {
    let bits = |x: f64| match dtype {
        DType::F32 => (x as f32).to_bits().into(),
        DType::F64 => x.to_bits(),
        DType::F16 => half::f16::from_f64(x).to_bits().into(),
        DType::BF16 => half::bf16::from_f64(x).to_bits().into(),
        DType::Bool => (x > 0.0).into(),
        _ => x as i64 as u64,
    };
    let bytes = values.take(shape.iter().product()).flat_map(|x| bits(x).to_le_bytes().into_iter().take(dtype.bytes()));
    Tensor::from_bytes(dtype, shape, bytes.collect::<Vec<_>>()).unwrap()
}

impl Case<'_> {
    pub(crate) fn given(&mut self, dtype: DType, shape: &[usize], values: impl IntoIterator<Item = f64>) -> Value {
        self.inputs.push(tensor(dtype, shape, values.into_iter()));
        self.b.input(format!("x{}", self.inputs.len()), Type::new(dtype, shape.iter().copied()))
    }

    /// Floats within ±2, or integers within ±9.
    pub(crate) fn random(&mut self, dtype: DType, shape: &[usize]) -> Value {
        let (mut rng, range) = (self.rng.fork(), if dtype.is_float() { 2.0 } else { 9.9 });
        self.given(dtype, shape, std::iter::repeat_with(|| (2.0 * rng.f64() - 1.0) * range))
    }

    pub(crate) fn floats(&mut self, shape: &[usize]) -> Value {
        self.random(DType::F32, shape)
    }

    pub(crate) fn dense(&mut self, dtype: DType, shape: &[usize]) -> Result<Value> {
        let values = std::iter::repeat_with(|| (self.rng.f64() - 0.5) / 4.0);
        self.b.constant(Constant::new("dense", tensor(dtype, shape, values)))
    }

    /// Writes the function as `STEM.fgt` and its inputs as `STEM.N.npy`.
    pub(crate) fn write(&self, outputs: &[Value], stem: &std::path::Path) -> Result<()> {
        let (mut module, graph) = (self.b.module().clone(), self.b.graph());
        let mut b = Builder::new(&mut module, "main");
        let mut copies: HashMap<_, _> =
            graph.inputs().iter().map(|(name, input)| (*input, b.input(name, graph.ty(*input).clone()))).collect();
        for node in graph.nodes() {
            let operands: Vec<_> = node.operands().iter().map(|operand| copies[operand]).collect();
            copies.extend(node.results().iter().copied().zip(b.push_wired(
                node.op().clone(),
                &operands,
                node.wires(),
            )?));
        }
        outputs.iter().enumerate().for_each(|(i, value)| b.output(format!("y{i}"), copies[value]));
        let function = b.finish()?;
        module.add_function(function)?;
        std::fs::write(stem.with_extension("fgt"), module.to_text()).unwrap();
        let input = |(i, x)| flowg_io::npy::write(&stem.with_extension(format!("{i}.npy")), x);
        self.inputs.iter().enumerate().try_for_each(input).unwrap();
        Ok(())
    }

    /// Weights of random blocks, among those whose elements are about as large as a model's.
    pub(crate) fn encoded(&mut self, codec: &Arc<Codec>, [rows, columns]: [usize; 2]) -> Result<Value> {
        let mut pool = Vec::new();
        while pool.len() < 61 {
            // Floats without a scale need small exponents.
            let mask = if codec.scale().is_empty() { 0xA7 } else { 0xFF };
            let block: Vec<u8> = (0..codec.bytes()).map(|_| self.rng.u8(..) & mask).collect();
            let elements = codec.decode(&block);
            if elements.iter().all(|x| x.abs() < 0.5) && elements.iter().any(|x| x.abs() > 0.02) {
                pool.push(block);
            }
        }
        let blocks: Vec<&[u8]> = (0..rows * columns / codec.block()).map(|_| &pool[self.rng.usize(..61)][..]).collect();
        self.b.constant(Constant::encoded(codec.name(), &[rows, columns], codec.clone(), blocks.concat())?)
    }
}

/// Runs what `build` makes twice, so that state is carried over, and returns the dispatches of one run.
pub(crate) fn check(label: &str, tolerance: f64, build: impl FnOnce(&mut Case<'_>) -> Result<Vec<Value>>) -> u64 {
    check_on(label, tolerance, build, sessions)
}

/// The same for what a GPU refuses, or computes less exactly.
pub(crate) fn check_on_cpu(label: &str, tolerance: f64, build: impl FnOnce(&mut Case<'_>) -> Result<Vec<Value>>) {
    check_on(label, tolerance, build, host_sessions);
}

fn check_on(
    label: &str,
    tolerance: f64,
    build: impl FnOnce(&mut Case<'_>) -> Result<Vec<Value>>,
    load: fn(&str, &Workload) -> Sessions,
) -> u64 {
    let mut batch = Batch::default();
    batch.add(label, build);
    batch.check(tolerance, load)
}

/// Functions of one module, so that each device is opened once for all of them.
#[derive(Default)]
pub(crate) struct Batch {
    module: Module,
    /// The name, the inputs and [`Case::least`] of each.
    functions: Vec<(String, Vec<Tensor>, f64)>,
}

impl Batch {
    pub(crate) fn add(&mut self, label: &str, build: impl FnOnce(&mut Case<'_>) -> Result<Vec<Value>>) {
        let seed = label.bytes().fold(0u64, |seed, byte| (seed ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
        let (b, rng) = (Builder::new(&mut self.module, label), fastrand::Rng::with_seed(seed));
        let mut case = Case { b, rng, inputs: vec![], least: 0.0 };
        let outputs = build(&mut case).unwrap_or_else(|error| panic!("{label}: {error}"));
        outputs.iter().enumerate().for_each(|(i, &value)| case.b.output(format!("y{i}"), value));
        let function = case.b.finish().unwrap();
        self.functions.push((label.into(), case.inputs, case.least));
        self.module.add_function(function).unwrap();
    }

    /// Returns the dispatches of one run of each function on the last device.
    pub(crate) fn check(self, tolerance: f64, load: fn(&str, &Workload) -> Sessions) -> u64 {
        let (first, runs) = (&self.functions[0].0, if self.module.states().is_empty() { 1 } else { 2 });
        let workload = Workload::new(Model::from_module(first, self.module));
        let workload =
            self.functions.iter().fold(workload, |workload, (name, ..)| workload.expect(name, Bindings::new()));
        let mut sessions = load(first, &workload);
        let mut alone = processors(1)[0].1.load(&workload, &mut |_, _| ()).unwrap();
        for (run, (label, inputs, least)) in (0..runs).flat_map(|run| self.functions.iter().map(move |f| (run, f))) {
            let outputs = |(device, session): &mut (String, Box<dyn Session>)| {
                session.run(label, inputs).unwrap_or_else(|error| panic!("{label} on {device}: {error}"))
            };
            let all: Vec<_> = sessions.iter_mut().map(outputs).collect();
            for ((device, _), got) in sessions.iter().zip(&all).skip(1) {
                for (output, (wanted, got)) in all[0].iter().zip(got).enumerate() {
                    compare(
                        &format!("{label} on {device}, run {run}, output {output}"),
                        wanted,
                        got,
                        tolerance,
                        *least,
                    );
                }
            }
            assert!(alone.run(label, inputs).unwrap() == all[1], "{label}: the bits depend on the number of threads");
        }
        sessions[sessions.len() - 1].1.receipt().dispatches / runs
    }
}

pub(crate) fn compare(label: &str, wanted: &Tensor, got: &Tensor, tolerance: f64, least: f64) {
    assert_eq!(wanted.ty(), got.ty(), "{label}");
    if !wanted.dtype().is_float() {
        assert!(wanted.bytes() == got.bytes(), "{label}: {:?}, not {:?}", got.to_f64(), wanted.to_f64());
    }
    // A narrow float may round the other way.
    let tolerance = match wanted.dtype() {
        DType::F32 => tolerance,
        DType::F64 => tolerance.min(1e-13),
        DType::F16 => tolerance + f64::from(half::f16::EPSILON),
        DType::BF16 => tolerance + f64::from(half::bf16::EPSILON),
        _ => 0.0,
    };
    let (wanted, got) = (wanted.to_f64(), got.to_f64());
    let largest = wanted.iter().filter(|x| x.is_finite()).fold(least, |largest, x| x.abs().max(largest));
    for (i, (wanted, got)) in wanted.into_iter().zip(got).enumerate() {
        let agrees = wanted == got || wanted.is_nan() && got.is_nan() || (wanted - got).abs() <= tolerance * largest;
        assert!(agrees, "{label}: element {i} is {got}, not {wanted}; the largest is {largest}");
    }
}
