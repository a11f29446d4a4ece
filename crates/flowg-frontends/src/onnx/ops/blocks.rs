//! Weights that are quantized in blocks. A matmul takes them as a codec, and a lookup decodes only what it takes.

use std::sync::Arc;

use flowg_io::Narrow;
use flowg_ir::{Codec, Constant, DType, Dim, Field, FieldKind, Piece};

use super::cast::{decode, integer_range};
use super::{Expr, Item, Node, Operator, Result, one, plus};
use crate::error::{refuse, require};
use crate::formula::axis_of;
use crate::formula::index::resolved;
use crate::onnx::tensors::Element;

pub(super) const OPERATORS: &[Operator] = &[
    one("MatMulNBits", "K N accuracy_level bits block_size", n_bits_matmul).wide(),
    one("MatMulBnb4", "K N block_size quant_type training_mode transB", bnb4_matmul).wide(),
    one("GatherBlockQuantized", "bits block_size gather_axis quantize_axis", gather).wide(),
];

/// Kernels decode so many elements at a time.
const UNIT: usize = 32;

/// The levels of bitsandbytes' FP4 with a clear sign bit, in twelfths.
const FP4: [f32; 8] = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];

/// The levels of NF4, which are quantiles of the normal distribution.
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

fn is_block_length(length: usize) -> bool {
    length.is_power_of_two() && (16..=4096).contains(&length)
}

/// A constant matrix, each of whose rows is a run of blocks.
struct Blocks<'g> {
    /// The rows, the blocks in each, and the elements in each of those.
    shape: [usize; 3],
    bits: usize,
    kind: FieldKind,
    /// Whether the first code of a byte lies in its high bits.
    high_first: bool,
    /// Packed into u8.
    codes: Expr<'g>,
    scales: Expr<'g>,
    zeros: Option<Expr<'g>>,
}

impl<'g> Blocks<'g> {
    /// The codes of `joined` blocks, then their f32 scales, then f32 offsets if they have zero points.
    fn codec(&self, joined: u32) -> flowg_ir::Result<Codec> {
        let (bits, block) = (self.bits as u32, self.shape[2] as u32);
        let (code_bits, flip) = (block * joined * bits, if self.high_first { 8 - bits } else { 0 });
        let places = (0..code_bits).step_by(self.bits).map(|at| at ^ flip);
        let codes = Field::new(self.kind.clone(), [Piece::new(bits, places)])?;
        let start = |field: u32| code_bits + 32 * joined * field;
        let float = |field| Field::new(FieldKind::F32, [Piece::new(32, (start(field)..start(field + 1)).step_by(32))]);
        let letter = if matches!(self.kind, FieldKind::Table(_)) { "F" } else { "N" };
        let name = format!("{letter}{bits}_{block}{}", if self.zeros.is_some() { "Z" } else { "" });
        let codec = Codec::new(name, start(1 + u32::from(self.zeros.is_some())) as usize / 8, codes, [float(0)?])?;
        if self.zeros.is_some() { codec.with_offset(-1.0, [float(1)?]) } else { Ok(codec) }
    }

    /// The matrix as an encoded constant. Blocks shorter than a unit are joined, and rows padded to suit.
    fn encoded(&self, name: &str) -> Result<Expr<'g>> {
        let [rows, per_row, block] = self.shape;
        let (joined, block_bytes) = (UNIT.div_ceil(block), block * self.bits / 8);
        let padded = per_row.next_multiple_of(joined);
        let stored =
            |x: Expr<'g>, each: usize| x.reshape([rows, per_row, each]).pad(1, 0, padded - per_row, x.like(0)).tensor();
        let codes = stored(self.codes, block_bytes)?;
        require!(codes.dtype() == DType::U8, "the weights must be u8, not {}", codes.dtype());
        let flat = |x: Expr<'g>| x.cast(DType::F32).flatten();
        let offsets = self.zeros.map(|zeros| flat(zeros) * flat(self.scales));
        let floats = [Some(flat(self.scales)), offsets].into_iter().flatten().map(|x| stored(x, 1));
        let floats = floats.collect::<Result<Vec<_>>>()?;
        let mut data = Vec::with_capacity(rows * padded * (block_bytes + 4 * floats.len()));
        for (index, codes) in codes.bytes().chunks(joined * block_bytes).enumerate() {
            data.extend_from_slice(codes);
            floats.iter().for_each(|all| data.extend_from_slice(&all.bytes()[4 * joined * index..][..4 * joined]));
        }
        let codec = Arc::new(self.codec(joined as u32)?);
        Ok(self.codes.tracer.opaque(Constant::encoded(name, &[rows, padded * block], codec, data)?))
    }
}

/// `x`, whose rows have `inner` elements, times the transpose of weights whose rows may be padded.
fn times<'g>(x: Expr<'g>, weights: Expr<'g>, inner: usize) -> Expr<'g> {
    let rows = x.with_rank(2);
    let rows = rows.fit(&[rows.split_shape(rows.last()).0, vec![inner.into()]].concat());
    let y = rows.pad(rows.last(), 0, weights.dim(1) - inner as i64, x.like(0)).times_transposed(weights);
    if x.rank() == 1 { y.flatten() } else { y }
}

/// The fields of each byte along the last axis, as i32, from the low bits up.
fn unpacked(bytes: Expr<'_>, bits: usize) -> Expr<'_> {
    let shifts = bytes.tracer.count(8 / bits, 0, 1) * bits as i64;
    let fields = (bytes.cast(DType::I32).unsqueeze(bytes.rank()) >> shifts) & ((1 << bits) - 1);
    fields.merge(bytes.last()..bytes.rank() + 1)
}

/// The attributes `K`, `N` and `block_size`.
fn sizes(n: &Node<'_>) -> Result<[usize; 3]> {
    let sizes = [n.positive("K", None)?, n.positive("N", None)?, n.positive("block_size", None)?].map(|v| v as usize);
    if !is_block_length(sizes[2]) {
        refuse!(Unsupported, "it takes blocks of a power of two from 16 to 4096, not of {}", sizes[2]);
    }
    Ok(sizes)
}

fn n_bits_matmul<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let ([inner, rows, block], bits) = (sizes(n)?, n.positive("bits", Some(4))? as usize);
    if ![2, 4, 8].contains(&bits) || n.has(4) {
        refuse!(Unsupported, "it takes 2, 4 or 8 bits, and no group indices");
    }
    let per_row = inner.div_ceil(block);
    let zeros = n.optional(3).map(|zeros| match zeros.dtype() {
        DType::U8 => unpacked(zeros.reshape([rows, (per_row * bits).div_ceil(8)]), bits).slice(1, 0, per_row),
        _ => zeros,
    });
    let kind = FieldKind::Unsigned { zero: if zeros.is_some() { 0 } else { 1 << (bits - 1) } };
    let (shape, codes, scales) = ([rows, per_row, block], n.input(1), n.input(2));
    let blocks = Blocks { shape, bits, kind, high_first: false, codes, scales, zeros };
    Ok(plus(times(n.input(0), blocks.encoded(&n.proto.input[1])?, inner), n.optional(5)))
}

/// Its blocks run on from one row into the next.
fn bnb4_matmul<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let ([inner, rows, block], codes) = (sizes(n)?, n.input(1).flatten());
    let levels: Vec<f32> = match n.required_int("quant_type")? {
        0 => [12.0, -12.0].into_iter().flat_map(|peak| FP4.map(|level| level / peak)).collect(),
        1 => NF4.into(),
        other => refuse!(Malformed, "attribute \"quant_type\" must be 0 or 1, not {other}"),
    };
    if n.int("transB", 1) == 0 {
        refuse!(Unsupported, "attribute \"transB\" is supported only as 1");
    }
    require!(codes.dtype() == DType::U8, "the weights must be u8, not {}", codes.dtype());
    let (count, piece) = (rows * inner, block.min(1 << inner.trailing_zeros()));
    let peaks = n.input(2).flatten().fit(&[count.div_ceil(block).into()]);
    let codes = codes.fit(&[count.div_ceil(2).into()]);
    let scales = |each: usize| peaks.repeat(0, block / each).slice(0, 0, count / each);
    let weights = if is_block_length(piece) {
        let (shape, kind) = ([rows, inner / piece, piece], FieldKind::Table(levels.into()));
        let blocks = Blocks { shape, bits: 4, kind, high_first: true, codes, scales: scales(piece), zeros: None };
        blocks.encoded(&n.proto.input[1])?
    } else {
        let codes = unpacked(codes.unsqueeze(1), 4).reverse(1).flatten().slice(0, 0, count);
        let levels = n.tracer.floats(levels.into_iter().map(f64::from), DType::F32);
        (levels.gather(&[codes]) * scales(1)).reshape([rows, inner])
    };
    Ok(times(n.input(0), weights, inner))
}

/// What DequantizeLinear gives, as f32, if that is a constant matrix of integers in blocks that a codec can hold.
pub(super) fn dequantized_matrix<'g>(n: &Node<'g>) -> Result<Option<Expr<'g>>> {
    let ((element, codes), block) = (n.item(0).stored()?, n.int("block_size", 0) as usize);
    let bits = if let Element::Narrow(narrow) = element { narrow.bits() as usize } else { 8 * codes.dtype().bytes() };
    let is_constant = |item: &Item<'g>| item.stored().map_or(true, |(_, x)| x.is_constant());
    let is_suited = bits <= 8 && is_block_length(block) && codes.rank() == 2 && n.items.iter().all(is_constant);
    let Some((least, _)) = integer_range(element).filter(|_| is_suited && n.input(1).elements() != 1.into()) else {
        return Ok(None);
    };
    let axis = n.axis(1, 2)?;
    let codes = codes.move_axis(axis, 1).bitcast(DType::U8);
    let [rows, inner] = [n.tracer.fixed(&codes.dim(0))? as usize, n.tracer.fixed(&codes.dim(1))? as usize];
    if rows * inner == 0 || !inner.is_multiple_of(block) {
        return Ok(None);
    }
    let pack = |codes: &[u8]| codes.iter().rev().fold(0, |byte, &code| byte << bits | u16::from(code)) as u8;
    let packed: Vec<_> = codes.tensor()?.bytes().chunks(8 / bits).map(pack).collect();
    let name = &n.proto.input[0];
    let codes = n.tracer.constant(name, flowg_ir::Tensor::from_bytes(DType::U8, [packed.len()], packed)?);
    let per_block =
        |index| Result::Ok(decode(&n.item(index))?.move_axis(axis, 1).fit(&[rows, inner / block].map(Dim::from)));
    let (scales, zeros) = (per_block(1)?, n.has(2).then(|| per_block(2)).transpose()?);
    let kind = if least < 0.0 { FieldKind::Signed } else { FieldKind::Unsigned { zero: 0 } };
    let blocks = Blocks { shape: [rows, inner / block, block], bits, kind, high_first: false, codes, scales, zeros };
    Ok(Some(blocks.encoded(name)?.slice(1, 0, inner).move_axis(1, axis)))
}

fn gather<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let ((element, table), bits) = (n.item(0).stored()?, n.positive("bits", Some(4))? as usize);
    let axis = axis_of(n.int("gather_axis", 0), table.rank())?;
    let along = axis_of(n.int("quantize_axis", 1), table.rank())?;
    let (is_packed, is_float) = match element {
        Element::Plain(DType::U8) => (true, false),
        Element::Narrow(narrow) => (false, !matches!(narrow, Narrow::I4 | Narrow::U4 | Narrow::I2 | Narrow::U2)),
        _ => refuse!(Malformed, "the table cannot be {element}"),
    };
    let is_sound = [2, 4, 8].contains(&bits) && along == table.last() && along != axis;
    require!(
        !is_packed || is_sound,
        "a table of u8 must have 2, 4 or 8 bits, in blocks along a last axis of their own"
    );

    let per_byte = if is_packed { 8 / bits as i64 } else { 1 };
    let length = table.dim(along) * per_byte;
    let is_one_block = is_float && n.int("block_size", 128) == 0;
    let block = if is_one_block { length.clone() } else { n.positive("block_size", Some(128))?.into() };
    let mut blocks = table.shape();
    blocks[along] = length.ceil_div(&block);
    let scales = if is_float { n.input(2).broadcast(&blocks) } else { n.input(2).fit(&blocks) };

    let indices = resolved(n.input(1), table.dim(axis))?;
    let values = |item: Item<'g>, taken: Expr<'g>| match item {
        Item::Narrow(narrow, _) => decode(&Item::Narrow(narrow, taken)),
        _ => Ok(unpacked(taken, bits).wide()),
    };
    let of_blocks = |x: Expr<'g>| x.take(axis, if axis == along { indices / block.clone() } else { indices });
    let moved = if along > axis { along + indices.rank() - 1 } else { along };
    let spread = |x: Expr<'g>| if axis == along { x } else { x.repeat(moved, &block).slice(moved, 0, &length) };
    let codes = values(n.item(0), table.take(axis, indices))?;
    let zeros = if n.has(3) {
        let (own, zeros) = n.item(3).stored()?;
        require!(own == element && !is_float, "a table of {element} cannot have zero points of {own}");
        blocks[along] = blocks[along].ceil_div(&per_byte.into());
        spread(values(n.item(3), of_blocks(zeros.fit(&blocks)))?)
    } else {
        codes.like(if is_packed { 1 << (bits - 1) } else { 0 })
    };
    Ok((codes - zeros) * spread(of_blocks(scales)))
}
