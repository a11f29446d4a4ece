//! A matrix of codes and the grids of its factors, laid together as the blocks of a codec.

use std::sync::Arc;

use flowg_ir::{Bytes, Codec, Constant, Field, FieldKind, Piece};
use rayon::prelude::*;

use crate::error::{Fault, refuse, require};

/// Every device has fast kernels for blocks of a multiple of this many elements, and for a factor that serves half as many.
const UNIT: usize = 32;

/// A factor for each tile of each matrix of a stack.
pub(super) struct Grid {
    pub(super) kind: FieldKind,
    /// Bytes in a factor.
    pub(super) size: usize,
    pub(super) data: Bytes,
    /// The matrices, rows and columns that a factor serves.
    pub(super) tile: [usize; 3],
}

/// `element = (code - zero) × product(scales)`.
pub(super) struct Blocks {
    pub(super) encoding: String,
    /// Matrices, rows and columns, none of them 0.
    pub(super) sizes: [usize; 3],
    pub(super) kind: FieldKind,
    pub(super) width: u32,
    /// One after another, low bits first.
    pub(super) codes: Bytes,
    pub(super) scales: Vec<Grid>,
    pub(super) zeros: Option<Grid>,
}

impl Blocks {
    fn grids(&self) -> impl Iterator<Item = &Grid> {
        self.scales.iter().chain(&self.zeros)
    }

    fn codec(&self, block: usize) -> flowg_ir::Result<Codec> {
        let mut end = 0;
        let mut field = |kind: &FieldKind, width: u32, count: usize| {
            let start = end;
            end += count as u32 * width;
            Field::new(kind.clone(), [Piece::new(width, (start..end).step_by(width as usize))])
        };
        let code = field(&self.kind, self.width, block)?;
        let factor = |grid: &Grid| field(&grid.kind, 8 * grid.size as u32, block.div_ceil(grid.tile[2]));
        let factors = self.grids().map(factor).collect::<flowg_ir::Result<Vec<_>>>()?;
        let codec = Codec::new(&self.encoding, end as usize / 8, code, &factors[..self.scales.len()])?;
        if self.zeros.is_some() { codec.with_offset(-1.0, factors) } else { Ok(codec) }
    }

    /// The constant, of a shape with these sizes.
    pub(super) fn constant(&self, name: &str, shape: &[usize]) -> Result<Constant, Fault> {
        let [matrices, rows, columns] = self.sizes;
        let counts = |grid: &Grid| [0, 1, 2].map(|axis| self.sizes[axis].div_ceil(grid.tile[axis]));
        require!(
            self.codes.len() * 8 == matrices * rows * columns * self.width as usize
                && self.grids().all(|grid| grid.data.len() == counts(grid).iter().product::<usize>() * grid.size),
            "the sizes of its codes, scales and zeros do not agree with a shape of {shape:?}"
        );
        let suits = |block: usize, span: usize| span.is_multiple_of(block) || span == UNIT / 2;
        let fits =
            |&block: &usize| columns.is_multiple_of(block) && self.grids().all(|grid| suits(block, grid.tile[2]));
        let Some(block) = [256, 128, 64, UNIT, 16, 8].into_iter().find(fits) else {
            refuse!(Unsupported, "its {columns} columns, or those that share a scale, are not a multiple of 8");
        };
        let codec = Arc::new(self.codec(block)?);
        let (blocks, code_bytes) = (columns / block, block * self.width as usize / 8);
        let mut data = vec![0; matrices * rows * blocks * codec.bytes()];
        data.par_chunks_mut(blocks * codec.bytes()).enumerate().for_each(|(row, out)| {
            for (number, out) in out.chunks_mut(codec.bytes()).enumerate() {
                let (codes, mut rest) = out.split_at_mut(code_bytes);
                codes.copy_from_slice(&self.codes[(row * blocks + number) * code_bytes..][..code_bytes]);
                for grid in self.grids() {
                    let ([_, down, across], [deep, high, wide]) = (counts(grid), grid.tile);
                    let first = (row / rows / deep * down + row % rows / high) * across + number * block / wide;
                    let factors = rest.split_off_mut(..block.div_ceil(wide) * grid.size).expect("the codec has room");
                    factors.copy_from_slice(&grid.data[first * grid.size..][..factors.len()]);
                }
            }
        });
        self.codes.release(0..self.codes.len());
        let constant = Constant::encoded(name, shape, codec, data)?;
        Ok(if block < UNIT { Constant::new(name, constant.to_tensor()) } else { constant })
    }
}
