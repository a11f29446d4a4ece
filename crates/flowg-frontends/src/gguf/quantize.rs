//! Packs a model's dense matrices into blocks as it is loaded.

use flowg_ir::{Constant, DType, Tensor};
use half::f16;
use rayon::prelude::*;

use super::container::Container;
use super::encodings;
use crate::error::{Fault, refuse};

const BLOCK: usize = 32;
/// Small tensors on whose precision much depends, or that no matmul reads.
const KEPT: &[&str] = &["ffn_gate_inp.", "position_embd.", "ssm_conv1d.", "ssm_norm."];

/// An encoding that dense weights can be packed in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// 8.5 bits a weight.
    Q8_0,
    /// 4.5 bits a weight. The embedding and the output matrix, which suffer most, get `Q8_0`.
    Q4_0,
}

impl Quantization {
    /// Writes a block, unless its scale is not finite.
    fn pack(self, x: &[f32], block: &mut [u8]) -> Option<()> {
        let extreme = x.iter().fold(0.0f32, |extreme, &x| if x.abs() > extreme.abs() { x } else { extreme });
        let scale = if self == Self::Q8_0 { extreme.abs() / 127.0 } else { extreme / -8.0 };
        let (inverse, stored) = (if scale == 0.0 { 0.0 } else { scale.recip() }, f16::from_f32(scale));
        let (head, codes) = block.split_at_mut(2);
        head.copy_from_slice(&stored.to_le_bytes());
        let nibble = |x: f32| ((x * inverse + 8.5) as u8).min(15);
        for (i, code) in codes.iter_mut().enumerate() {
            *code = match self {
                Self::Q8_0 => (x[i] * inverse).round() as i8 as u8,
                Self::Q4_0 => nibble(x[i]) | nibble(x[i + BLOCK / 2]) << 4,
            };
        }
        (stored.is_finite() && !x.iter().any(|x| x.is_nan())).then_some(())
    }

    fn matrix(self, weights: &Constant, columns: usize) -> Result<Constant, Fault> {
        let name = if self == Self::Q8_0 { "Q8_0" } else { "Q4_0" };
        let codec = encodings::codecs().find(|codec| codec.name() == name).expect("the table has both");
        let (dtype, data) = (weights.ty().dtype(), weights.data());
        let (from, to) = (columns * dtype.bytes(), columns / BLOCK * codec.bytes());
        let mut packed = vec![0; data.len() / from * to];
        let row = |(row, blocks): (usize, &mut [u8])| {
            let floats = Tensor::from_bytes(dtype, [columns], data.slice(row * from..(row + 1) * from)).ok()?.to_f32();
            floats.chunks(BLOCK).zip(blocks.chunks_mut(codec.bytes())).try_for_each(|(x, block)| self.pack(x, block))
        };
        if packed.par_chunks_mut(to).enumerate().try_for_each(row).is_none() {
            refuse!(Malformed, "tensor {:?} has weights that are not finite, or too large for {name}", weights.name());
        }
        data.release(0..data.len());
        Ok(Constant::encoded(weights.name(), &weights.shape(), codec, packed)?)
    }

    pub(crate) fn apply(self, container: &mut Container) -> Result<(), Fault> {
        if let Some(codec) = container.tensors.values().find_map(Constant::codec) {
            refuse!(
                Unsupported,
                "its weights are already packed, in {}; only F32, F16 and BF16 can be quantized",
                codec.name()
            );
        }
        for (name, weights) in &mut container.tensors {
            if let [_, .., columns @ (1..)] = weights.shape()[..]
                && columns.is_multiple_of(BLOCK)
                && matches!(weights.ty().dtype(), DType::F32 | DType::F16 | DType::BF16)
                && name.ends_with(".weight")
                && !KEPT.iter().any(|kept| name.contains(kept))
            {
                *weights = if name.starts_with("blk.") { self } else { Self::Q8_0 }.matrix(weights, columns)?;
            }
        }
        Ok(())
    }
}
