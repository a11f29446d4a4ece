//! The `com.microsoft` operators that ONNX Runtime's optimizers and quantizers write, other than attention.

use std::sync::Arc;

use flowg_ir::{Codec, Constant, DType, Field, FieldKind, Piece};

use super::norm::rms_norm;
use super::quantize::{DEQUANTIZE, QUANTIZE, integer_matmul, quantize_dynamically};
use super::{Expr, Node, Operator, Result, many, one, plus};
use crate::error::{refuse, require};
use crate::formula::activation::{gelu, swish, tanh_gelu};
use crate::formula::index::checked;
use crate::formula::linear::{matmul, scaled};
use crate::formula::norm;

pub(super) const OPERATORS: &[Operator] = &[
    one("Gelu", "", |n| Ok(gelu(n.input(0)))).wide(),
    one("BiasGelu", "", |n| Ok(gelu(n.input(0) + n.input(1)))).wide(),
    one("FastGelu", "", |n| Ok(tanh_gelu(plus(n.input(0), n.optional(1))))).wide(),
    one("QuickGelu", "alpha", |n| Ok(swish(n.input(0), n.float("alpha", 1.702)))).wide(),
    many("SkipLayerNormalization", "epsilon", |n| skip_norm(n, true)),
    many("SkipSimplifiedLayerNormalization", "epsilon", |n| skip_norm(n, false)),
    many("EmbedLayerNormalization", "epsilon mask_index_type", embed_and_norm),
    one("FusedMatMul", "alpha transA transB transBatchA transBatchB", fused_matmul),
    one("MatMulNBits", "K N accuracy_level bits block_size", block_matmul).wide(),
    one("MatMulIntegerToFloat", "", |n| {
        let sums = integer_matmul(n.input(0), n.optional(4), n.input(1), n.optional(5))?;
        Ok(plus((sums.wide() * (n.input(2).wide() * n.input(3).wide())).cast(n.input(2).dtype()), n.optional(6)))
    }),
    one("DynamicQuantizeMatMul", "", |n| {
        let [codes, scale, zero] = quantize_dynamically(n.input(0));
        Ok(plus(
            integer_matmul(codes, Some(zero), n.input(1), n.optional(3))?.wide() * (scale * n.input(2)),
            n.optional(4),
        ))
    }),
    QUANTIZE,
    DEQUANTIZE,
];

/// What ONNX Runtime writes into the standard's domain.
pub(super) const WITHOUT_DOMAIN: &[Operator] =
    &[one("SimplifiedLayerNormalization", "axis epsilon stash_type", |n| Ok(rms_norm(n)?.cast(n.input(1).dtype())))];

fn skip_norm<'g>(n: &Node<'g>, full: bool) -> Result<Vec<Expr<'g>>> {
    let (dtype, epsilon, wide) =
        (n.input(0).dtype(), n.float("epsilon", 1e-12), |index| n.optional(index).map(Expr::wide));
    let sum = plus(n.input(0).wide() + n.input(1).wide(), wide(if full { 4 } else { 3 }));
    let axis = sum.last();
    let (y, inverse_deviation) = if full {
        (norm::layer_norm(sum, axis, epsilon, n.input(2), wide(3)), norm::moments(sum, axis, epsilon)[1])
    } else {
        (norm::rms_norm(sum, axis, epsilon, n.input(2)), ((sum * sum).mean(&[axis]) + epsilon).rsqrt())
    };
    Ok(vec![y.cast(dtype), sum.mean(&[axis]), inverse_deviation, sum.cast(dtype)])
}

fn embed_and_norm<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (ids, [batch, _]) = (n.input(0), n.input(0).dims()?);
    let rows = |table, indices: Expr<'g>| {
        Result::Ok(n.input(table).gather(&[checked(indices, n.input(table).dim(0))?]).wide())
    };
    let placed = rows(2, ids)? + rows(3, n.optional(8).unwrap_or_else(|| ids.positions(1)))?;
    let sum = plus(placed, n.optional(1).map(|segments| rows(4, segments)).transpose()?);
    let y = norm::layer_norm(sum, 2, n.float("epsilon", 1e-12), n.input(5), Some(n.input(6)));
    let lengths =
        n.optional(7).map_or_else(|| n.tracer.zeros(DType::I32, [batch]), |mask| mask.eq(1).cast(DType::I32).sum(1));
    Ok(vec![y.cast(n.input(2).dtype()), lengths, sum.cast(n.input(2).dtype())])
}

fn fused_matmul<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let [a, b] = [(n.input(0), "A"), (n.input(1), "B")].map(|(x, name)| {
        let x = if n.flag(&format!("transBatch{name}")) { x.move_axis(0, x.rank().saturating_sub(2)) } else { x };
        if n.flag(&format!("trans{name}")) { x.swap_last() } else { x }
    });
    Ok(scaled(matmul(a, b)?, n.float("alpha", 1.0)).cast(a.dtype()))
}

/// The codes of `joined` blocks, then their f32 scales, then f32 offsets if they have zero points of their own.
fn block_codec(bits: u32, block: u32, joined: u32, own_zero: bool) -> flowg_ir::Result<Codec> {
    let (zero, count) = (if own_zero { 0 } else { 1 << (bits - 1) }, block * joined);
    let codes = Field::new(FieldKind::Unsigned { zero }, [Piece::new(bits, (0..count).map(|index| index * bits))])?;
    let offset = |field: u32| count * bits + 32 * joined * field;
    let float = |field| Field::new(FieldKind::F32, [Piece::new(32, (offset(field)..offset(field + 1)).step_by(32))]);
    let name = format!("N{bits}_{block}{}", if own_zero { "Z" } else { "" });
    let codec = Codec::new(name, offset(1 + u32::from(own_zero)) as usize / 8, codes, [float(0)?])?;
    if own_zero { codec.with_offset(-1.0, [float(1)?]) } else { Ok(codec) }
}

/// The weights stay in their blocks, as a codec.
fn block_matmul<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let [inner, rows, block] =
        [n.positive("K", None)?, n.positive("N", None)?, n.positive("block_size", None)?].map(|v| v as usize);
    let bits = n.positive("bits", Some(4))? as usize;
    if ![2, 4, 8].contains(&bits) || !block.is_power_of_two() || !(16..=4096).contains(&block) || n.has(4) {
        refuse!(Unsupported, "it takes 2, 4 or 8 bits, blocks of a power of two from 16 to 4096, and no group indices");
    }
    let (per_row, block_bytes) = (inner.div_ceil(block), block * bits / 8);
    // GPU kernels decode 32 elements at a time, so shorter blocks are joined, and rows padded to suit.
    let joined = 32usize.div_ceil(block);
    let padded = per_row.next_multiple_of(joined);
    let stored =
        |x: Expr<'g>, each: usize| x.reshape([rows, per_row, each]).pad(1, 0, padded - per_row, x.like(0)).tensor();
    let codes = stored(n.input(1), block_bytes)?;
    require!(codes.dtype() == DType::U8, "the weights must be u8, not {}", codes.dtype());
    let unpacked = |zeros: Expr<'g>| {
        let shifts = n.tracer.count(8 / bits, 0, 1) * bits as i64;
        let fields =
            (zeros.cast(DType::I32).reshape([rows, (per_row * bits).div_ceil(8), 1]) >> shifts) & ((1 << bits) - 1);
        fields.merge(1..3).slice(1, 0, per_row)
    };
    let zeros = n.optional(3).map(|zeros| if zeros.dtype() == DType::U8 { unpacked(zeros) } else { zeros });
    let flat = |x: Expr<'g>| x.cast(DType::F32).flatten();
    let offsets = zeros.map(|zeros| flat(zeros) * flat(n.input(2)));
    let floats = [Some(flat(n.input(2))), offsets].into_iter().flatten().map(|x| stored(x, 1));
    let floats = floats.collect::<Result<Vec<_>>>()?;
    let mut data = Vec::with_capacity(rows * padded * (block_bytes + 4 * floats.len()));
    for (index, codes) in codes.bytes().chunks(joined * block_bytes).enumerate() {
        data.extend_from_slice(codes);
        floats.iter().for_each(|values| data.extend_from_slice(&values.bytes()[4 * joined * index..][..4 * joined]));
    }
    let codec = Arc::new(block_codec(bits as u32, block as u32, joined as u32, zeros.is_some())?);
    let weights = n.tracer.opaque(Constant::encoded(&n.proto.input[1], &[rows, padded * block], codec, data)?);
    let x = n.input(0).with_rank(2);
    let x = x.fit(&[x.split_shape(x.last()).0, vec![inner.into()]].concat());
    let y = plus(x.pad(x.last(), 0, padded * block - inner, x.like(0)).times_transposed(weights), n.optional(5));
    Ok(if n.input(0).rank() == 1 { y.flatten() } else { y })
}
