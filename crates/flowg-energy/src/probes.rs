//! The graphs that calibration runs: for each class of kernel, a few that differ in their mix of dispatches, operations
//! and bytes. Their operands are noise, since zeros take less power.

use std::sync::Arc;

use flowg_ir::{
    Builder, Bytes, Codec, Constant, DType, Module, Precision, ReduceOp, Result, StateId, Tensor, Type, UnaryOp, Value,
};

/// Fills the state, once.
pub(super) const SETUP: &str = "setup";
pub(super) const RUN: &str = "run";

#[derive(Clone, Copy, Debug)]
pub(super) enum Probe {
    /// Elements that come from the host and go back.
    Transfer(usize),
    /// Elements, and multiply-adds for each.
    Map(usize, usize),
    /// Rows, their length, and how many softmaxes follow one another.
    Softmax(usize, usize, usize),
    Sum(usize),
    Scan(usize, usize),
    Sort(usize, usize),
    /// Rows, the side of the weights, their encoding, and how many matmuls follow one another.
    Matmul(usize, usize, &'static str, usize),
    /// Rows, their width, the encoding, and how many gated perceptrons follow one another, each three times as wide inside.
    Layers(usize, usize, &'static str, usize),
    /// Tokens, the keys that they see, the width of a head, and how many attentions follow one another.
    Attention(usize, usize, usize, usize),
    /// Tokens, each of a sequence of its own or all of one.
    Recurrence(usize, bool),
}

/// The probes of a device on which a matrix of `side` by `side` is large, so that sixteen of them fit in no cache.
pub(super) fn all(side: usize) -> Vec<Probe> {
    use Probe::*;
    let (large, rows) = (4 * side * side, side / 8);
    vec![
        Transfer(4),
        Transfer(large / 16),
        Map(large, 1),
        Map(large / 8, 20),
        Softmax(1, 256, 64),
        Softmax(large / 4096, 1024, 2),
        Sum(large),
        Scan(1, large / 4),
        Scan(side, 256),
        Sort(1, large / 64),
        Sort(side / 8, 128),
        Matmul(1, 512, "Q8_0", 64),
        Matmul(1, side, "Q4_K", 16),
        Matmul(1, side, "Q8_0", 16),
        Matmul(1, side, "f16", 8),
        Matmul(16, side / 2, "Q4_K", 8),
        Layers(3 * rows / 4, side / 8, "Q8_0", 12),
        Layers(3 * rows / 4, side / 2, "Q4_K", 4),
        Layers(2 * rows, 3 * side / 8, "f16", 4),
        Matmul(rows / 2, side / 2, "f32", 2),
        Matmul(8 * rows, 64, "f32", 8),
        Attention(1, 64, 64, 32),
        Attention(1, 2 * side, 128, 4),
        Attention(rows / 2, 64, 64, 8),
        Attention(rows, side / 2, 128, 1),
        Recurrence(side / 128, true),
        Recurrence(rows, false),
    ]
}

/// `len` bytes of a xorshift sequence.
fn random(len: usize, seed: u64) -> Vec<u8> {
    let next = |x: &u64| Some(x ^ x << 13).map(|x| x ^ x >> 7).map(|x| x ^ x << 17);
    let mut bytes = Vec::with_capacity(len + 8);
    std::iter::successors(Some(0x2545_f491_4f6c_dd1d + seed), next)
        .take(len.div_ceil(8))
        .for_each(|x| bytes.extend(x.to_le_bytes()));
    bytes.truncate(len);
    bytes
}

/// Weights of about 0.02.
fn weights(codecs: &[Arc<Codec>], [rows, columns]: [usize; 2], encoding: &str, seed: u64) -> Result<Constant> {
    let Some(codec) = codecs.iter().find(|codec| codec.name() == encoding).cloned() else {
        let dtype: DType = encoding.parse()?;
        let mut bytes = random(rows * columns * dtype.bytes(), seed);
        // The last byte has the sign and most of the exponent.
        let (kept, exponent) = if dtype == DType::F16 { (0x83, 0x24) } else { (0x80, 0x3c) };
        bytes
            .iter_mut()
            .skip(dtype.bytes() - 1)
            .step_by(dtype.bytes())
            .for_each(|byte| *byte = *byte & kept | exponent);
        return Ok(Constant::new("weights", Tensor::from_bytes(dtype, [rows, columns], bytes)?));
    };
    // A block starts with its scales, in f16.
    let (elements, size, scales): (_, _, &[u8]) =
        if encoding == "Q4_K" { (256, 144, &[0x3e, 0x05, 0xea, 0x10]) } else { (32, 34, &[0x6c, 0x0c]) };
    let mut bytes = random(rows * columns / elements * size, seed);
    bytes.chunks_mut(size).for_each(|block| block[..scales.len()].copy_from_slice(scales));
    Constant::encoded("weights", &[rows, columns], codec, Bytes::from(bytes))
}

fn noise(b: &mut Builder, slot: StateId) -> Result<()> {
    let ty = b.module().state(slot).ty().clone();
    let index = b.iota(Type::new(DType::U32, [ty.elements()]), 0)?;
    let (factor, scale) = (b.literal(0x9e37_79b1_u32, DType::U32)?, b.literal(0.5f32.powi(31), DType::F32)?);
    let spread = b.mul(index, factor)?;
    let bits = b.mul(spread, index)?;
    let signed = b.bitcast(bits, DType::I32)?;
    let number = b.cast(signed, DType::F32)?;
    let scaled = b.mul(number, scale)?;
    let stored = b.cast(scaled, ty.dtype())?;
    let shaped = b.reshape(stored, ty.shape())?;
    b.assign(slot, shaped).map(drop)
}

fn state(b: &mut Builder, dtype: DType, shape: &[usize]) -> Result<Value> {
    let slot = b.module_mut().add_state("noise", Type::new(dtype, shape.iter().copied()));
    b.state(slot)
}

fn integers(b: &mut Builder, values: impl Iterator<Item = usize>) -> Result<Value> {
    let values: Vec<_> = values.map(|value| value as i32).collect();
    b.constant(Constant::new("integers", Tensor::from_i32([values.len()], &values)?))
}

impl Probe {
    fn result(self, b: &mut Builder, codecs: &[Arc<Codec>]) -> Result<Value> {
        let floats = |b: &mut Builder, shape: &[usize]| state(b, DType::F32, shape);
        match self {
            Self::Transfer(count) => {
                let x = b.input("x", Type::new(DType::F32, [count]));
                b.unary(UnaryOp::Neg, x)
            }
            Self::Map(count, terms) => floats(b, &[count])
                .and_then(|x| (0..terms).try_fold(x, |sum, _| b.mul(sum, x).and_then(|product| b.add(product, x)))),
            Self::Softmax(rows, len, count) => floats(b, &[rows, len])
                .and_then(|x| (0..count).try_fold(x, |y, _| b.add(x, y).and_then(|sum| b.softmax(sum)))),
            Self::Sum(count) => floats(b, &[count / 4096, 4096]).and_then(|x| b.reduce(ReduceOp::Sum, x, 1)),
            Self::Scan(rows, len) => floats(b, &[rows, len]).and_then(|x| b.scan(ReduceOp::Sum, x, 1)),
            Self::Sort(rows, len) => floats(b, &[rows, len]).and_then(|x| Ok(b.sort(x, 1, false)?.1)),
            Self::Matmul(rows, side, encoding, count) => {
                let precision = if encoding == "f32" { Precision::Exact } else { Precision::Reduced };
                let (x, weights) = (floats(b, &[rows, side])?, weights(codecs, [side; 2], encoding, 0)?);
                let gain = b.literal(50.0 / (side as f32).sqrt(), DType::F32)?;
                (0..count).try_fold(x, |x, _| {
                    let weights = b.constant(weights.clone())?;
                    b.matmul(x, weights, true, precision).and_then(|y| b.mul(y, gain))
                })
            }
            Self::Layers(rows, width, encoding, count) => {
                let (x, scale) = (floats(b, &[rows, width])?, floats(b, &[width])?);
                let (gate, down) = (
                    weights(codecs, [3 * width, width], encoding, 0)?,
                    weights(codecs, [width, 3 * width], encoding, 1)?,
                );
                let up = weights(codecs, [3 * width, width], encoding, 2)?;
                let matmul = |b: &mut Builder, x, weights: &Constant| {
                    let weights = b.constant(weights.clone())?;
                    b.matmul(x, weights, true, Precision::Reduced)
                };
                (0..count).try_fold(x, |x, _| {
                    let normed = b.rms_norm(x, scale, 1e-5)?;
                    let (gate, up) = (matmul(b, normed, &gate)?, matmul(b, normed, &up)?);
                    let active = b.silu(gate).and_then(|gate| b.mul(gate, up))?;
                    matmul(b, active, &down).and_then(|update| b.add(x, update))
                })
            }
            Self::Attention(tokens, keys, width, count) => {
                let (x, sequences) = (floats(b, &[tokens, 32, width])?, integers(b, (0..tokens).map(|_| 0))?);
                let positions = integers(b, (0..tokens).map(|_| keys - 1))?;
                (0..count).try_fold(x, |query, _| {
                    let mut cache = || state(b, DType::F16, &[1, keys, 8, width]);
                    let operands = [query, cache()?, cache()?, sequences, positions];
                    b.cached_attention(operands, 0.5, Precision::Reduced).and_then(|y| b.add(x, y))
                })
            }
            Self::Recurrence(tokens, is_batch) => {
                let sequences = integers(b, (0..tokens).map(|token| if is_batch { token } else { 0 }))?;
                let shape = [if is_batch { tokens } else { 1 }, 64, 64, 128];
                let slot = b.module_mut().add_state("noise", Type::new(DType::F32, shape));
                let (x, decay) = (floats(b, &[tokens, 64, 64])?, floats(b, &[tokens, 64])?);
                let operands = [x, decay, floats(b, &[tokens, 1, 128])?, floats(b, &[tokens, 1, 128])?, sequences];
                b.selective_scan(slot, operands)
            }
        }
    }

    /// A module with the functions [`SETUP`] and [`RUN`], and the inputs of the latter.
    pub(super) fn build(self, codecs: &[Arc<Codec>]) -> Result<(Module, Vec<Tensor>)> {
        let (mut module, mut inputs) = (Module::new(), Vec::new());
        let mut b = Builder::new(&mut module, RUN);
        let (result, noisy) = (self.result(&mut b, codecs)?, b.module().state_ids());
        if let Self::Transfer(count) = self {
            inputs.push(Tensor::from_f32([count], &vec![1.5; count])?);
            b.output("y", result);
        } else {
            let ty = b.ty(result).clone();
            let slot = b.module_mut().add_state("result", ty);
            b.assign(slot, result)?;
        }
        let run = b.finish()?;
        let mut b = Builder::new(&mut module, SETUP);
        noisy.into_iter().try_for_each(|slot| noise(&mut b, slot))?;
        let setup = b.finish()?;
        [run, setup].into_iter().try_for_each(|function| module.add_function(function))?;
        Ok((module, inputs))
    }

    /// The keys that each of its tokens sees.
    pub(super) fn keys(self) -> f64 {
        if let Self::Attention(_, keys, ..) = self { keys as f64 } else { 0.0 }
    }
}
