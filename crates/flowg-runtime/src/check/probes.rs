//! Small graphs with their inputs, which together reach every template and all that a language leaves to a driver.

use std::sync::Arc;

use flowg_frontends::gguf::codecs;
use flowg_ir::{BinaryOp, Builder, Codec, Combiner, Constant, DType, Module, Precision, ReduceOp, Result};
use flowg_ir::{Tensor, UnaryOp, Value};

use crate::tuning::ROUNDED;

/// What another order of additions in f32 allows.
const EXACT: f64 = 1e-4;

/// A module whose function `main` gives the same on every device, within a tolerance.
pub(super) struct Probe {
    pub(super) module: Module,
    pub(super) inputs: Vec<Tensor>,
    pub(super) tolerance: f64,
}

/// A probe's name, and what makes it.
pub(super) type Recipe = (String, Box<dyn Fn() -> Result<Probe>>);

struct Writer<'m> {
    b: Builder<'m>,
    inputs: Vec<Tensor>,
    random: fastrand::Rng,
}

impl Writer<'_> {
    fn given(&mut self, tensor: Tensor) -> Value {
        let ty = tensor.ty();
        self.inputs.push(tensor);
        self.b.input(format!("x{}", self.inputs.len()), ty)
    }

    /// Numbers within ±1.
    fn scattered(&mut self, shape: &[usize]) -> Result<Tensor> {
        let numbers: Vec<_> = (0..shape.iter().product()).map(|_: usize| 2.0 * self.random.f32() - 1.0).collect();
        Tensor::from_f32(shape, &numbers)
    }

    fn floats(&mut self, shape: &[usize]) -> Result<Value> {
        self.scattered(shape).map(|tensor| self.given(tensor))
    }

    fn integers(&mut self, len: usize, mut number: impl FnMut(&mut fastrand::Rng, i32) -> i32) -> Result<Value> {
        let numbers: Vec<_> = (0..len as i32).map(|i| number(&mut self.random, i)).collect();
        Ok(self.given(Tensor::from_i32([len], &numbers)?))
    }

    fn dense(&mut self, shape: [usize; 2]) -> Result<Value> {
        let weights = self.scattered(&shape)?;
        self.b.constant(Constant::new("dense", weights))
    }

    /// Weights of random blocks, among those whose elements are about as large as a model's.
    fn encoded(&mut self, codec: &Arc<Codec>, shape: [usize; 2]) -> Result<Value> {
        // Floats without a scale need small exponents.
        let mask = if codec.scale().is_empty() { 0xA7 } else { 0xFF };
        let blocks = std::iter::repeat_with(|| Vec::from_iter((0..codec.bytes()).map(|_| self.random.u8(..) & mask)));
        let is_usual = |block: &Vec<u8>| {
            let elements = codec.decode(block);
            elements.iter().all(|x| x.abs() < 0.5) && elements.iter().any(|x| x.abs() > 0.02)
        };
        let pool: Vec<_> = blocks.filter(is_usual).take(13).collect();
        let bytes = (0..shape[0] * shape[1] / codec.block()).flat_map(|_| &pool[self.random.usize(..pool.len())]);
        let bytes: Vec<_> = bytes.copied().collect();
        self.b.constant(Constant::encoded(codec.name(), &shape, codec.clone(), bytes)?)
    }

    /// For each count of rows, so many times `weights`.
    fn matmuls(&mut self, counts: &[usize], depth: usize, weights: Value, precision: Precision) -> Result<Vec<Value>> {
        let matmul =
            |&rows: &usize| self.floats(&[rows, depth]).and_then(|x| self.b.matmul(x, weights, true, precision));
        counts.iter().map(matmul).collect()
    }
}

fn probe(tolerance: f64, write: impl FnOnce(&mut Writer<'_>) -> Result<Vec<Value>>) -> Result<Probe> {
    let mut module = Module::new();
    let mut w = Writer { b: Builder::new(&mut module, "main"), inputs: vec![], random: fastrand::Rng::with_seed(1) };
    write(&mut w)?.into_iter().enumerate().for_each(|(i, value)| w.b.output(format!("y{i}"), value));
    let (function, inputs) = (w.b.finish()?, w.inputs);
    module.add_function(function)?;
    Ok(Probe { module, inputs, tolerance })
}

/// As bits: every 61st half widened, the floats at and beside the ties after those narrowed, and sums in f32 that round.
fn rounding(w: &mut Writer<'_>) -> Result<Vec<Value>> {
    let halves = (0..0x7C00u16).step_by(61).chain([1, 0x3FF, 0x7BFF]).flat_map(|bits| [bits, bits | 0x8000]);
    let bytes: Vec<_> = halves.flat_map(u16::to_le_bytes).collect();
    let halves = Tensor::from_bytes(DType::F16, [bytes.len() / 2], bytes)?;
    let tie = |x: f32| x + (f32::from_bits(x.to_bits() & 0x7F80_0000) / 2048.0).max(0.5f32.powi(25)).copysign(x);
    let ties: Vec<_> = halves.to_f32().into_iter().map(tie).flat_map(|x| [x.next_down(), x, x.next_up()]).collect();
    let (halves, ties) = (w.given(halves), w.given(Tensor::from_f32([ties.len()], &ties)?));
    let (wide, narrow) = (w.b.cast(halves, DType::F32)?, w.b.cast(ties, DType::F16)?);
    let (small, large) = (w.floats(&[256])?, w.b.literal(3.0, DType::F32)?);
    let sums = w.b.add(small, large)?;
    Ok(vec![w.b.bitcast(wide, DType::U32)?, w.b.bitcast(narrow, DType::U16)?, w.b.bitcast(sums, DType::U32)?])
}

fn attention(w: &mut Writer<'_>, tokens: usize, width: usize) -> Result<Value> {
    let (queries, keys, values) = (w.floats(&[tokens, width])?, w.floats(&[32, width])?, w.floats(&[32, width])?);
    let (scores, softness) = (w.b.matmul(queries, keys, true, Precision::Reduced)?, w.b.literal(0.25, DType::F32)?);
    let shares = w.b.mul(scores, softness).and_then(|scores| w.b.softmax(scores))?;
    w.b.matmul(shares, values, false, Precision::Reduced)
}

fn cached_attention(w: &mut Writer<'_>, tokens: usize, slots: usize, width: usize) -> Result<Vec<Value>> {
    let mut cache = || w.floats(&[1, slots, 2, width]).and_then(|floats| w.b.cast(floats, DType::F16));
    let (keys, values, queries) = (cache()?, cache()?, w.floats(&[tokens, 4, width])?);
    let (sequences, positions) =
        (w.integers(tokens, |_, _| 0)?, w.integers(tokens, |_, i| (slots - tokens) as i32 + i)?);
    Ok(vec![w.b.cached_attention([queries, keys, values, sequences, positions], 0.25, Precision::Reduced)?])
}

/// One kernel or two for each fast path.
pub(super) fn fast_paths() -> Result<Probe> {
    probe(ROUNDED, |w| {
        let codec = codecs().find(|codec| codec.name().eq_ignore_ascii_case("q8_0")).expect("it is one of GGUF's");
        let (coded, dense) = (w.encoded(&codec, [32, 128])?, w.dense([32, 128])?);
        let (coded, dense) =
            (w.matmuls(&[1], 128, coded, Precision::Reduced)?, w.matmuls(&[32], 128, dense, Precision::Reduced)?);
        Ok([rounding(w)?, coded, dense, vec![attention(w, 32, 128)?]].concat())
    })
}

fn functions(w: &mut Writer<'_>) -> Result<Vec<Value>> {
    use UnaryOp::*;
    let special = [0.0, -0.0, 1.0, 0.5, 2.5, -3.5, 11.0, -200.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    let numbers = [&special[..], &w.scattered(&[501])?.to_f32()].concat();
    let (x, y) = (w.given(Tensor::from_f32([512], &numbers)?), w.floats(&[512])?);
    let unary = [Exp, Log, Sqrt, Rsqrt, Sin, Cos, Tanh, Erf, Sigmoid, Round, Floor].map(|op| w.b.unary(op, x));
    let binary = [BinaryOp::Div, BinaryOp::Rem, BinaryOp::Min, BinaryOp::Max].map(|op| w.b.binary(op, x, y));
    unary.into_iter().chain(binary).chain([w.b.cast(x, DType::I32), w.b.cast(x, DType::U8)]).collect()
}

fn integers(w: &mut Writer<'_>) -> Result<Vec<Value>> {
    let (a, b) = (w.integers(512, |random, _| random.i32(..))?, w.integers(512, |_, i| i - 200)?);
    let mut results = Vec::new();
    for dtype in [DType::I8, DType::U32, DType::I32, DType::I64] {
        let (a, b) = (w.b.cast(a, dtype)?, w.b.cast(b, dtype)?);
        for op in [BinaryOp::Mul, BinaryOp::Div, BinaryOp::Rem, BinaryOp::Shr] {
            results.push(w.b.binary(op, a, b)?);
        }
    }
    Ok(results)
}

fn lines(w: &mut Writer<'_>, len: usize) -> Result<Vec<Value>> {
    let (x, weights, counts) =
        (w.floats(&[3, len])?, w.floats(&[len])?, w.integers(len, |random, _| random.i32(0..9))?);
    let (bins, (sorted, order)) = (w.integers(9, |_, _| 0)?, w.b.sort(x, 1, false)?);
    let reductions =
        [w.b.reduce(ReduceOp::Max, x, 1)?, w.b.argmax(x)?, w.b.softmax(x)?, w.b.rms_norm(x, weights, 1e-5)?];
    let totals = [w.b.scan(ReduceOp::Sum, counts, 0)?, w.b.scatter(Combiner::Add, bins, counts, &[counts])?];
    Ok([&reductions[..], &totals, &[sorted, order]].concat())
}

/// All the others, the most basic first.
pub(super) fn all() -> Vec<Recipe> {
    fn recipe(
        name: impl Into<String>,
        tolerance: f64,
        write: impl Fn(&mut Writer<'_>) -> Result<Vec<Value>> + 'static,
    ) -> Recipe {
        (name.into(), Box::new(move || probe(tolerance, &write)))
    }
    let mut all = vec![
        recipe("rounding", 0.0, rounding),
        recipe("functions", EXACT, functions),
        recipe("integers", 0.0, integers),
    ];
    for len in [100, 40_000] {
        all.push(recipe(format!("reductions, scans and sorts of {len}"), EXACT, move |w| lines(w, len)));
    }
    for (name, precision, tolerance) in [("exact", Precision::Exact, EXACT), ("reduced", Precision::Reduced, ROUNDED)] {
        all.push(recipe(format!("{name} matmuls"), tolerance, move |w| {
            w.dense([1100, 200]).and_then(|weights| w.matmuls(&[1, 7, 500], 200, weights, precision))
        }));
    }
    all.push(recipe("attention", ROUNDED, |w| Ok(vec![attention(w, 1, 64)?, attention(w, 100, 64)?])));
    for (tokens, slots, width) in [(1, 3000, 128), (16, 300, 64), (100, 300, 128), (1, 300, 256)] {
        let name = format!("attention of {tokens} over a cache of {slots} by {width}");
        all.push(recipe(name, ROUNDED, move |w| cached_attention(w, tokens, slots, width)));
    }
    all.extend(codecs().map(|codec| {
        recipe(format!("matmuls with {}", codec.name()), 2.0 * ROUNDED, move |w| {
            w.encoded(&codec, [70, 512]).and_then(|weights| w.matmuls(&[1, 70], 512, weights, Precision::Reduced))
        })
    }));
    all
}
