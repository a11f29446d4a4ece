//! Quantized checkpoints. Codes, scales and zeros, which are separate tensors there, become one encoded matrix.

mod blocks;
mod config;
mod layouts;

use std::collections::BTreeMap;

use flowg_ir::{Bytes, Constant, DType, Module, Tensor};
use safetensors::Dtype;

use crate::error::{Fault, refuse};
use crate::graft;
pub(super) use config::Scheme;

/// The endings of the tensors that hold codes in words or in blocks.
const CODES: &[&str] = &[".qweight", ".weight_packed", "_blocks"];
/// Of those that go with codes.
const COMPANIONS: &[&str] =
    &[".qzeros", ".scales", "g_idx", "_scale", "_scale_inv", "_scales", ".weight_shape", ".weight_zero_point"];
/// Of those that say how to round activations and the KV cache, which flowg holds more exactly.
#[rustfmt::skip]
const ROUNDING: &[&str] = &[
    ".input_scale", ".input_global_scale", ".input_zero_point", ".input_scale_ub", "activation_scale", ".output_scale",
    ".k_scale", ".v_scale", ".kv_scale", ".q_scale",
];

/// A tensor as a safetensors file has it.
pub(super) struct Raw {
    pub(super) name: String,
    pub(super) dtype: Dtype,
    pub(super) shape: Vec<usize>,
    pub(super) data: Bytes,
}

impl Raw {
    pub(super) fn floats(self) -> Result<Tensor, Fault> {
        let dtype = match self.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => refuse!(Unsupported, "tensor {:?} holds {other:?}, which is not supported for weights", self.name),
        };
        Ok(Tensor::from_bytes(dtype, self.shape, self.data)?)
    }

    fn holds_codes(&self) -> bool {
        matches!(self.dtype, Dtype::F8_E4M3 | Dtype::I8) && !ends_in(&self.name, COMPANIONS)
            || ends_in(&self.name, CODES)
    }
}

fn ends_in(name: &str, endings: &[&str]) -> bool {
    endings.iter().any(|ending| name.ends_with(ending))
}

/// A matrix, or a stack of them, with a row for each output.
pub(super) struct Matrix {
    /// Under the name that it would have in a plain checkpoint.
    pub(super) weights: Constant,
    /// If its columns were sorted by their groups: the input that each one meets.
    pub(super) order: Option<Vec<i32>>,
}

/// The tensors that wait for the rest of their matrix, which another file may have.
pub(super) struct Parts<'a> {
    scheme: Option<&'a Scheme>,
    tensors: BTreeMap<String, Raw>,
}

impl<'a> Parts<'a> {
    pub(super) fn new(scheme: Option<&'a Scheme>) -> Self {
        Self { scheme, tensors: BTreeMap::new() }
    }

    /// Gives a tensor back, unless it is part of the quantization.
    pub(super) fn offer(&mut self, raw: Raw) -> Result<Option<Raw>, Fault> {
        let Some(scheme) = self.scheme else { return Ok(Some(raw)) };
        // AutoGPTQ saves a bias of zeros where there was none.
        let is_no_bias = matches!(scheme, Scheme::Gptq { .. })
            && raw.name.ends_with(".bias")
            && raw.data.iter().all(|&byte| byte == 0);
        if is_no_bias || ends_in(&raw.name, ROUNDING) {
            return Ok(None);
        } else if !raw.holds_codes() && !goes_with_codes(&raw.name) {
            return Ok(Some(raw));
        }
        match self.tensors.insert(raw.name.clone(), raw) {
            Some(earlier) => refuse!(Malformed, "tensor {:?} appears twice", earlier.name),
            None => Ok(None),
        }
    }

    fn optional(&mut self, name: &str) -> Option<Raw> {
        self.tensors.remove(name)
    }

    fn take(&mut self, name: &str) -> Result<Raw, Fault> {
        self.optional(name).ok_or_else(|| Fault::Malformed(format!("tensor {name:?} is missing")))
    }

    pub(super) fn matrices(mut self) -> Result<Vec<Matrix>, Fault> {
        let Some(scheme) = self.scheme else { return Ok(Vec::new()) };
        let names: Vec<_> = self.tensors.values().filter(|raw| raw.holds_codes()).map(|raw| raw.name.clone()).collect();
        let matrix = |name: String| {
            let codes = self.take(&name)?;
            layouts::read(scheme, codes, &mut self).map_err(|fault| fault.within(format_args!("tensor {name:?}")))
        };
        let matrices = names.into_iter().map(matrix).collect::<Result<_, _>>()?;
        match self.tensors.keys().next() {
            Some(name) => refuse!(Unsupported, "tensor {name:?} belongs to no matrix of this quantization"),
            None => Ok(matrices),
        }
    }
}

/// A scale that is not named after a matrix is a parameter of the model.
fn goes_with_codes(name: &str) -> bool {
    let of_matrices = [".weight_scale", ".weight_global_scale", "_proj_scale"];
    ends_in(name, if name.ends_with("_scale") { &of_matrices } else { COMPANIONS })
}

impl Matrix {
    /// Makes the matmuls of these weights take their inputs in the order of the columns.
    pub(super) fn reorder_inputs(matrices: &[Self], module: &mut Module) -> Result<(), Fault> {
        let sorted: Vec<_> =
            matrices.iter().filter_map(|matrix| Some((&matrix.weights, matrix.order.as_ref()?))).collect();
        let weights: Vec<_> = sorted.iter().map(|&(weights, _)| weights).collect();
        graft::onto_uses(module, &weights, "columns in the order of their activations", |r, used| {
            let graft::Reader::MatMul(_) = used.reader else { return Ok(None) };
            let (order, mut operands) = (sorted[used.tensor].1, r.operands().to_vec());
            let name = format!("{}.order", weights[used.tensor].name());
            let order = r.constant(Constant::new(name, Tensor::from_i32([order.len()], order)?))?;
            let ty = flowg_ir::Type::new(DType::I32, r.ty(operands[0]).shape().to_vec());
            let mut indices =
                (0..ty.shape().len() - 1).map(|axis| r.iota(ty.clone(), axis)).collect::<Result<Vec<_>, _>>()?;
            indices.push(r.broadcast(order, ty.shape().to_vec())?);
            operands[0] = r.gather(operands[0], &indices)?;
            Ok(Some(r.keep(&operands)?[0]))
        })
    }
}
