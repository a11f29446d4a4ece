//! Where each method keeps its codes, scales and zeros.

use flowg_ir::{Bytes, FieldKind};
use rayon::prelude::*;
use safetensors::Dtype;

use super::blocks::{Blocks, Grid};
use super::{Matrix, Parts, Raw, Scheme};
use crate::error::{Fault, refuse, require};
use crate::gguf::encodings::FP4_LEVELS;

/// Which nibble of its word each of eight outputs has in AWQ.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// A tensor's matrices, rows and columns.
fn sizes(shape: &[usize]) -> Result<[usize; 3], Fault> {
    match *shape {
        [rows @ 1..=usize::MAX, columns @ 1..=usize::MAX] => Ok([1, rows, columns]),
        [matrices, rows, columns] if !shape.contains(&0) => Ok([matrices, rows, columns]),
        _ => refuse!(Malformed, "a shape of {shape:?} is that of no matrix"),
    }
}

/// The `index`-th number of up to eight bits.
#[inline]
fn bits(data: &[u8], index: usize, width: usize) -> u8 {
    let (byte, shift) = (index * width / 8, index * width % 8);
    let pair = u16::from_le_bytes([data[byte], if shift + width > 8 { data[byte + 1] } else { 0 }]);
    (pair >> shift & ((1 << width) - 1)) as u8
}

/// Numbers of `width` bits for each row and column, one after another.
fn packed([rows, columns]: [usize; 2], width: usize, number: impl Fn(usize, usize) -> u8 + Sync) -> Bytes {
    // Neighbouring rows often come from one cache line.
    const STRIP: usize = 32;
    let mut data = vec![0; (rows * columns * width).div_ceil(8)];
    data.par_chunks_mut(STRIP * columns * width / 8).enumerate().for_each(|(strip, out)| {
        for column in 0..columns {
            for row in 0..STRIP.min(rows - strip * STRIP) {
                let at = (row * columns + column) * width;
                let [low, high] = (u16::from(number(strip * STRIP + row, column)) << (at % 8)).to_le_bytes();
                out[at / 8] |= low;
                if high != 0 {
                    out[at / 8 + 1] |= high;
                }
            }
        }
    });
    data.into()
}

/// An E8M0 number.
fn power_of_two(bits: i32) -> f32 {
    if bits == 255 { f32::NAN } else { 2f64.powi(bits - 127) as f32 }
}

impl Raw {
    fn expect(&self, dtype: Dtype, shape: &[usize]) -> Result<(), Fault> {
        let (name, has) = (&self.name, (self.dtype, &self.shape[..]));
        require!(
            has == (dtype, shape),
            "{name:?} is {:?} of shape {:?}, but must be {dtype:?} of {shape:?}",
            has.0,
            has.1
        );
        Ok(())
    }

    fn integers(&self) -> Vec<i64> {
        match self.dtype {
            Dtype::I32 => self.data.as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into()).collect(),
            Dtype::I64 => self.data.as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect(),
            _ => Vec::new(),
        }
    }

    /// As the scales of matrices of these sizes. Its shape may leave out any last axes, or that of the matrices.
    fn scales(self, shape: &[usize], tile: Option<[usize; 2]>) -> Result<Grid, Fault> {
        let (kind, size) = match self.dtype {
            Dtype::F32 => (FieldKind::F32, 4),
            Dtype::F16 => (FieldKind::F16, 2),
            Dtype::BF16 => (FieldKind::BF16, 2),
            Dtype::F8_E4M3 => (FieldKind::e4m3(), 1),
            Dtype::F8_E8M0 | Dtype::U8 => (FieldKind::Table((0..256).map(power_of_two).collect()), 1),
            other => refuse!(Unsupported, "{:?} holds {other:?}, which is not supported for scales", self.name),
        };
        let (lengths, mut spans) = (sizes(shape)?, [1; 3]);
        for axis in 3 - shape.len()..3 {
            let (length, count) = (lengths[axis], self.shape.get(axis + shape.len() - 3).copied().unwrap_or(1));
            let stated = tile.filter(|_| axis > 0).map(|tile| tile[axis - 1]);
            spans[axis] = match stated {
                Some(side) if count > 1 && length.div_ceil(side) == count => side,
                _ if length.is_multiple_of(count) => length / count,
                _ => refuse!(Malformed, "{:?} has shape {:?}, which does not divide {shape:?}", self.name, self.shape),
            };
        }
        Ok(Grid { kind, size, data: self.data, tile: spans })
    }
}

/// Unsigned codes with a zero for each scale, which is left out if it is always the middle one.
fn integers(method: &str, sizes: [usize; 3], width: usize, codes: Bytes, scales: Grid, zeros: Option<Bytes>) -> Blocks {
    let middle = 1 << (width - 1);
    let zeros = zeros.filter(|zeros| zeros.iter().any(|&zero| zero != middle));
    let kind = FieldKind::Unsigned { zero: if zeros.is_some() { 0 } else { middle.into() } };
    let zeros = zeros.map(|data| Grid { kind: FieldKind::Unsigned { zero: 0 }, size: 1, data, tile: scales.tile });
    Blocks {
        encoding: format!("{method}{width}"),
        sizes,
        kind,
        width: width as u32,
        codes,
        scales: vec![scales],
        zeros,
    }
}

/// The columns by their groups, unless they already are. Each group but the last must be full.
fn order(groups: Option<Raw>, columns: usize, size: usize) -> Result<Option<Vec<i32>>, Fault> {
    let Some(groups) = groups else { return Ok(None) };
    let numbers = groups.integers();
    let mut order: Vec<_> = (0..numbers.len()).collect();
    order.sort_by_key(|&column| numbers[column]);
    if order.len() != columns
        || order.iter().enumerate().any(|(place, &column)| numbers[column] != (place / size) as i64)
    {
        refuse!(Unsupported, "{:?} does not put {columns} columns in groups of {size}", groups.name);
    }
    Ok((!order.is_sorted()).then(|| order.into_iter().map(|column| column as i32).collect()))
}

fn column_at(order: Option<&[i32]>, place: usize) -> usize {
    order.map_or(place, |order| order[place] as usize)
}

/// AWQ and GPTQ, whose tensors have a column for each output.
fn transposed(scheme: &Scheme, module: &str, codes: &Raw, parts: &mut Parts<'_>) -> Result<Matrix, Fault> {
    let (scales, zeros) = (parts.take(&format!("{module}.scales"))?, parts.take(&format!("{module}.qzeros"))?);
    let ([_, lines, _], [_, _, rows]) = (sizes(&codes.shape)?, sizes(&scales.shape)?);
    let (method, width, group, columns) = match *scheme {
        Scheme::Awq { group } => ("AWQ", 4, group, lines),
        Scheme::Gptq { bits, group, .. } => ("GPTQ", bits as usize, group, lines * 32 / bits as usize),
        Scheme::Rows { .. } => refuse!(Unsupported, "it belongs to AWQ or GPTQ, which config.json does not name"),
    };
    let (group, is_awq) = (group.unwrap_or(columns).min(columns), matches!(scheme, Scheme::Awq { .. }));
    let (groups, words) = (columns.div_ceil(group), rows * width / 32);
    require!((rows * width).is_multiple_of(32), "its {rows} outputs do not fill whole words");
    codes.expect(Dtype::I32, &[lines, if is_awq { words } else { rows }])?;
    zeros.expect(Dtype::I32, &[groups, words])?;
    scales.expect(scales.dtype, &[groups, rows])?;
    let order = order(parts.optional(&format!("{module}.g_idx")), columns, group)?;

    let across = |data: &[u8], line: usize, row: usize| {
        bits(data, line * rows + if is_awq { row / 8 * 8 + AWQ_PLACES[row % 8] } else { row }, width)
    };
    let data = &codes.data[..];
    let down = |row: usize, column: usize| {
        let byte = |byte: usize| data.get((byte / 4 * rows + row) * 4 + byte % 4).copied().unwrap_or(0);
        let (first, shift) = (column * width / 8, column * width % 8);
        (u16::from_le_bytes([byte(first), byte(first + 1)]) >> shift & ((1 << width) - 1)) as u8
    };
    let code = |row, place| match column_at(order.as_deref(), place) {
        column if is_awq => across(data, column, row),
        column => down(row, column),
    };
    let lift = u8::from(matches!(scheme, Scheme::Gptq { is_first_version: true, .. }));
    let zero = |row, group| across(&zeros.data, group, row).wrapping_add(lift) & (0xFF >> (8 - width));
    let mut scales = Raw { shape: vec![rows, groups], ..scales }.scales(&[rows, columns], Some([1, group]))?;
    let (size, stored) = (scales.size, scales.data);
    scales.data = packed([rows, groups * size], 8, |row, byte| stored[(byte / size * rows + row) * size + byte % size]);
    let zeros = Some(packed([rows, groups], 8, zero));
    let blocks = integers(method, [1, rows, columns], width, packed([rows, columns], width, code), scales, zeros);
    codes.data.release(0..codes.data.len());
    Ok(Matrix { weights: blocks.constant(&format!("{module}.weight"), &[rows, columns])?, order })
}

/// The integers of compressed-tensors that are packed in words. Its zeros are packed along the rows.
fn in_words(name: &str, codes: Raw, parts: &mut Parts<'_>) -> Result<Matrix, Fault> {
    let shape = parts.take(&format!("{name}_shape"))?.integers();
    let (&[rows @ 1..=usize::MAX, words], &[_, columns @ 1..=i64::MAX]) = (&codes.shape[..], &shape[..]) else {
        refuse!(Unsupported, "it is not a single matrix");
    };
    let (columns, width) = (columns as usize, words * 32 / columns as usize);
    if !(2..=8).contains(&width) || width * columns != words * 32 {
        refuse!(Unsupported, "its rows of {words} words are not filled by {columns} codes of 2 to 8 bits");
    }
    let scales = parts.take(&format!("{name}_scale"))?.scales(&[rows, columns], None)?;
    let order = order(parts.optional(&format!("{name}_g_idx")), columns, scales.tile[2])?;
    let [down, across] = [rows / scales.tile[1], columns / scales.tile[2]];
    let unpack = |zeros: Raw| {
        zeros.expect(Dtype::I32, &[(down * width).div_ceil(32), across])?;
        let bit = |column: usize, at: usize| bits(&zeros.data, (at / 32 * across + column) * 32 + at % 32, 1);
        Ok::<_, Fault>(packed([down, across], 8, |row, column| {
            (0..width).map(|i| bit(column, row * width + i) << i).sum()
        }))
    };
    let zeros = parts.optional(&format!("{name}_zero_point")).map(unpack).transpose()?;
    let codes = match order.as_deref() {
        Some(order) => {
            packed([rows, columns], width, |row, place| bits(&codes.data, row * columns + order[place] as usize, width))
        }
        None => codes.data,
    };
    let blocks = integers("INT", [1, rows, columns], width, codes, scales, zeros);
    Ok(Matrix { weights: blocks.constant(name, &[rows, columns])?, order })
}

/// MXFP4 and NVFP4, with two codes in each byte of `shape`. The latter may have a scale that divides all others.
fn fp4(name: &str, shape: &[usize], codes: Bytes, scales: Raw, divisor: Option<Raw>) -> Result<Matrix, Fault> {
    let (mut shape, encoding) = (shape.to_vec(), if scales.dtype == Dtype::F8_E4M3 { "NVFP4" } else { "MXFP4" });
    shape.last_mut().into_iter().for_each(|bytes| *bytes = bytes.saturating_mul(2));
    let (sizes, mut scales) = (sizes(&shape)?, vec![scales.scales(&shape, None)?]);
    // Twice the FP4 values are integers, which the fast kernels need. The scales are halved to match.
    let FieldKind::Table(values) = &scales[0].kind else { refuse!(Unsupported, "its scales are not of eight bits") };
    scales[0].kind = FieldKind::Table(values.iter().map(|value| (value / 2.0).copysign(*value)).collect());
    if let Some(divisor) = divisor {
        let [divisor] = divisor.floats()?.to_f32()[..] else { refuse!(Unsupported, "it has several global scales") };
        scales.push(Grid {
            kind: FieldKind::F32,
            size: 4,
            data: divisor.recip().to_le_bytes().to_vec().into(),
            tile: sizes,
        });
    }
    let kind = FieldKind::Table(FP4_LEVELS.map(f32::from).into());
    let blocks = Blocks { encoding: encoding.into(), sizes, kind, width: 4, codes, scales, zeros: None };
    Ok(Matrix { weights: blocks.constant(name, &shape)?, order: None })
}

/// FP8 and INT8.
fn in_bytes(codes: Raw, tile: Option<[usize; 2]>, parts: &mut Parts<'_>) -> Result<Matrix, Fault> {
    let Raw { name, dtype, shape, data } = codes;
    let scales =
        parts.optional(&format!("{name}_scale_inv")).map_or_else(|| parts.take(&format!("{name}_scale")), Ok)?;
    let (encoding, kind) = if dtype == Dtype::I8 { ("INT8", FieldKind::Signed) } else { ("FP8", FieldKind::e4m3()) };
    let scales = scales.scales(&shape, tile)?;
    let zeros = parts.optional(&format!("{name}_zero_point")).filter(|zeros| zeros.data.iter().any(|&byte| byte != 0));
    if zeros.as_ref().is_some_and(|zeros| (dtype, zeros.dtype) != (Dtype::I8, Dtype::I8)) {
        refuse!(Unsupported, "it has zero points, which are supported only among signed bytes");
    }
    let zeros = zeros.map(|zeros| Grid { kind: FieldKind::Signed, size: 1, data: zeros.data, tile: scales.tile });
    let (sizes, scales) = (sizes(&shape)?, vec![scales]);
    let blocks = Blocks { encoding: encoding.into(), sizes, kind, width: 8, codes: data, scales, zeros };
    Ok(Matrix { weights: blocks.constant(&name, &shape)?, order: None })
}

/// The matrix of some codes, which takes what goes with them from `parts`.
pub(super) fn read(scheme: &Scheme, codes: Raw, parts: &mut Parts<'_>) -> Result<Matrix, Fault> {
    let own = codes.name.clone();
    if let Some(module) = own.strip_suffix(".qweight") {
        return transposed(scheme, module, &codes, parts);
    }
    let &Scheme::Rows { tile } = scheme else { refuse!(Unsupported, "it has no place in AWQ or GPTQ") };
    match (own.strip_suffix("_packed"), own.strip_suffix("_blocks"), codes.dtype, &codes.shape[..]) {
        (Some(name), _, Dtype::I32, _) => in_words(name, codes, parts),
        (Some(name), _, Dtype::U8, shape) => {
            let (scales, divisor) =
                (parts.take(&format!("{name}_scale"))?, parts.optional(&format!("{name}_global_scale")));
            fp4(name, shape, codes.data.clone(), scales, divisor)
        }
        (_, Some(name), Dtype::U8, [outer @ .., blocks, 16]) => {
            let scales = parts.take(&format!("{name}_scales"))?;
            fp4(name, &[outer, &[blocks.saturating_mul(16)]].concat(), codes.data.clone(), scales, None)
        }
        (None, None, ..) => in_bytes(codes, tile, parts),
        (.., dtype, shape) => refuse!(Unsupported, "codes of {dtype:?} in a shape of {shape:?} are not supported"),
    }
}
