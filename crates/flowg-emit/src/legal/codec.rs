//! Encoded constants as expressions over planes of their bits, which together are no larger than the blocks were.
//!
//! Each field of the codec becomes one plane for each power of two in its width. Decoding then needs shifts, masks and
//! products, and neither a gather of bytes nor a reinterpretation of bits.

use std::collections::HashMap;

use flowg_ir::{BinaryOp, Builder, Codebook, ConstId, Constant, DType, Field, FieldKind, Op, Result, Tensor, Value};
use half::f16;
use rayon::prelude::*;

/// The bytes of a plane that one task fills.
const TASK_BYTES: usize = 1 << 16;

/// Planes are made once, however many nodes name their constant.
type Planes = HashMap<(ConstId, usize, u32), ConstId>;

pub(super) fn rule() -> impl FnMut(&mut Builder<'_>, &Op, &[Value]) -> Result<Option<Vec<Value>>> {
    let (mut planes, mut codebooks) = (Planes::new(), HashMap::new());
    move |b, op, _| match *op {
        Op::Constant(id) if b.module().constant(id).codec().is_some() && !b.module().constant(id).data().is_empty() => {
            let constant = b.module().constant(id).clone();
            let (planes, codebooks) = (&mut planes, &mut codebooks);
            Ok(Some(vec![Decoder { b, planes, codebooks, id, constant: &constant, field: 0 }.decode()?]))
        }
        _ => Ok(None),
    }
}

/// A codebook's vectors, as halves if those hold them exactly.
fn narrowest(book: &Codebook) -> Result<Tensor> {
    let (values, shape) = (book.values(), [book.values().len() / book.length(), book.length()]);
    if values.iter().any(|&value| f16::from_f32(value).to_f32() != value) {
        return Tensor::from_f32(shape, values);
    }
    let halves = values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes());
    Tensor::from_bytes(DType::F16, shape, halves.collect::<Vec<_>>())
}

struct Decoder<'a, 'm> {
    b: &'a mut Builder<'m>,
    planes: &'a mut Planes,
    /// The constant that holds each codebook, for all that share it.
    codebooks: &'a mut HashMap<FieldKind, ConstId>,
    id: ConstId,
    constant: &'a Constant,
    /// How many fields have been read.
    field: usize,
}

impl Decoder<'_, '_> {
    fn block_bytes(&self) -> usize {
        self.constant.codec().expect("the constant is encoded").bytes()
    }

    fn blocks(&self) -> usize {
        self.constant.data().len() / self.block_bytes()
    }

    fn decode(&mut self) -> Result<Value> {
        let codec = self.constant.codec().expect("the constant is encoded");
        // The fewest runs in a block such that no scale or offset changes within one.
        let factors = || codec.scale().iter().chain(codec.offset());
        let runs = (1..=codec.block()).find(|runs| factors().all(|field| runs % field.count() == 0));
        let runs = self.blocks() * runs.expect("each count divides the block");
        let codes = self.values(codec.code())?;
        let mut value = self.b.reshape(codes, [runs, self.blocks() * codec.block() / runs])?;
        let join = if codec.offset_sign() < 0.0 { BinaryOp::Sub } else { BinaryOp::Add };
        for (op, fields) in [(BinaryOp::Mul, codec.scale()), (join, codec.offset())] {
            let mut product = None;
            for field in fields {
                let (values, count) = (self.values(field)?, self.blocks() * field.count());
                let column = self.b.reshape(values, [count, 1])?;
                let repeated = self.b.broadcast(column, [count, runs / count])?;
                let factor = self.b.reshape(repeated, [runs, 1])?;
                product = Some(product.map_or(Ok(factor), |product| self.b.mul(product, factor))?);
            }
            value = product.map_or(Ok(value), |product| self.b.binary(op, value, product))?;
        }
        self.b.reshape(value, self.constant.shape())
    }

    /// A field's values in all blocks, as f32 of rank 1.
    fn values(&mut self, field: &Field) -> Result<Value> {
        self.field += 1;
        let width = field.width();
        let whole = match (field.kind(), width) {
            (FieldKind::F16, _) => Some(DType::F16),
            (FieldKind::BF16, _) => Some(DType::BF16),
            (FieldKind::F32, _) => Some(DType::F32),
            (FieldKind::Signed, 8) => Some(DType::I8),
            _ => None,
        };
        if let Some(dtype) = whole {
            let plane = self.plane(field, 0, width, dtype)?;
            return self.b.cast(plane, DType::F32);
        }
        let wide = if width < 31 { DType::I32 } else { DType::I64 };
        let bits = self.bits(field, wide)?;
        let number = match field.kind() {
            FieldKind::Table(values) => {
                let table =
                    Constant::new(format!("{}.table", self.constant.name()), Tensor::from_f32([values.len()], values)?);
                let table = self.b.constant(table)?;
                return self.b.gather(table, &[bits]);
            }
            FieldKind::Codebook(book) => return self.vectors(field, book, bits),
            FieldKind::Unsigned { zero: 0 } => bits,
            FieldKind::Unsigned { zero } => {
                let bits = self.b.cast(bits, if *zero < 0 { DType::I64 } else { wide })?;
                let zero = super::number(self.b, bits, *zero)?;
                self.b.sub(bits, zero)?
            }
            _ => {
                let sign = self.b.literal(1i64 << (width - 1), wide)?;
                let biased = self.b.binary(BinaryOp::Xor, bits, sign)?;
                self.b.sub(biased, sign)?
            }
        };
        self.b.cast(number, DType::F32)
    }

    /// The values of a field whose `indices` choose from a codebook.
    fn vectors(&mut self, field: &Field, book: &Codebook, indices: Value) -> Result<Value> {
        let (blocks, b) = (self.blocks(), &mut *self.b);
        let id = match self.codebooks.get(field.kind()) {
            Some(&id) => id,
            None => {
                let vectors = Constant::new(format!("{}.codebook", self.constant.name()), narrowest(book)?);
                *self.codebooks.entry(field.kind().clone()).or_insert(b.module_mut().add_constant(vectors))
            }
        };
        let vectors = b.push(Op::Constant(id), &[])?[0];
        let chosen = b.gather(vectors, &[indices])?;
        let mut values = b.cast(chosen, DType::F32)?;
        if !book.order().is_empty() {
            let order: Vec<_> = book.order().iter().map(|&position| position as i32).collect();
            let order = b.constant(Constant::new("order", Tensor::from_i32([order.len()], &order)?))?;
            values = b.reshape(values, [blocks, field.indices() * book.length()])?;
            values = b.transpose(values, &[1, 0])?;
            values = b.gather(values, &[order])?;
            values = b.transpose(values, &[1, 0])?;
        }
        b.reshape(values, [blocks * field.count()])
    }

    /// A field's bits as non-negative integers.
    fn bits(&mut self, field: &Field, dtype: DType) -> Result<Value> {
        let (count, mut low, mut sum) = (self.blocks() * field.indices(), 0, None);
        while low < field.width() {
            let width = 1 << (field.width() - low).min(8).ilog2();
            let mut part = self.plane(field, low, width, DType::U8)?;
            let b = &mut *self.b;
            if width < 8 {
                let shifts: Vec<u8> = (0..8).step_by(width as usize).collect();
                let shifts =
                    b.constant(Constant::new("shifts", Tensor::from_bytes(DType::U8, [shifts.len()], shifts)?))?;
                let column = b.reshape(part, [b.ty(part).elements(), 1.into()])?;
                let (shifted, mask) =
                    (b.binary(BinaryOp::Shr, column, shifts)?, b.literal((1 << width) - 1, DType::U8)?);
                part = b.binary(BinaryOp::And, shifted, mask)?;
                part = b.reshape(part, [b.ty(part).elements()])?;
                if b.ty(part).elements() != count.into() {
                    part = b.slice(part, 0, 0, count)?;
                }
            }
            part = b.cast(part, dtype)?;
            if let Some(lower) = sum {
                let weight = b.literal(1i64 << low, dtype)?;
                part = b.mul(part, weight)?;
                part = b.add(lower, part)?;
            }
            (low, sum) = (low + width, Some(part));
        }
        Ok(sum.expect("a field has a bit"))
    }

    /// `width` bits from bit `low` of each of the field's values, one after another.
    fn plane(&mut self, field: &Field, low: u32, width: u32, dtype: DType) -> Result<Value> {
        let key = (self.id, self.field, low);
        if !self.planes.contains_key(&key) {
            let (data, block_bytes, per_block) = (self.constant.data(), self.block_bytes(), field.indices());
            let (count, width) = (self.blocks() * per_block, width as usize);
            let mut bytes = vec![0u8; (count * width).div_ceil(8)];
            bytes.par_chunks_mut(TASK_BYTES).enumerate().for_each(|(task, out)| {
                let first = task * TASK_BYTES * 8 / width;
                let (mut block, mut index) = (first / per_block, first % per_block);
                for place in 0..(out.len() * 8 / width).min(count - first) {
                    let bits = field.bits(&data[block * block_bytes..], index) >> low & u32::MAX >> (32 - width);
                    let shifted = (bits << (place * width % 8)).to_le_bytes();
                    out[place * width / 8..]
                        .iter_mut()
                        .zip(&shifted[..width.div_ceil(8)])
                        .for_each(|(out, byte)| *out |= byte);
                    (block, index) = if index + 1 == per_block { (block + 1, 0) } else { (block, index + 1) };
                }
            });
            let tensor = Tensor::from_bytes(dtype, [bytes.len() / dtype.bytes()], bytes)?;
            let name = format!("{}.field{}.bit{low}", self.constant.name(), self.field - 1);
            self.planes.insert(key, self.b.module_mut().add_constant(Constant::new(name, tensor)));
        }
        Ok(self.b.push(Op::Constant(self.planes[&key]), &[])?[0])
    }
}
