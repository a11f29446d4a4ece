//! A block of a matmul of floats, by a library that takes only dense matrices.

use bytemuck::{cast_slice, cast_slice_mut};

use super::dense::{Block, Sums, Word};
use crate::memory::LINE;
use crate::simd::Line;
use crate::simd::blas::Blas;

/// Whether a matmul of these rows, columns and depth gains more than the copies cost.
pub(crate) fn is_large(sizes: [usize; 3]) -> bool {
    sizes.into_iter().all(|size| size >= 64)
}

/// `left` and `right` are room for the block's rows and panels. The sums have nothing between their rows.
pub(crate) fn multiply(blas: Blas, block: &Block<'_>, left: &mut [f32], right: &mut [Line], sums: &mut Sums<'_, '_>) {
    let steps = right.len() / sums.panels;
    for (&row, mut out) in block.rows.iter().zip(left.chunks_exact_mut(steps)) {
        for segment in block.segments {
            let room = out.split_off_mut(..segment.len).expect("the segments add up to the steps");
            cast_slice_mut::<_, Word>(room).copy_from_slice(&block.left[row + segment.start..][..segment.len]);
        }
    }
    for (step, out) in right.chunks_exact_mut(sums.panels).enumerate() {
        for (panel, out) in out.iter_mut().enumerate() {
            bytemuck::bytes_of_mut(out)
                .copy_from_slice(&block.right[panel * block.panel_bytes + step * LINE..][..LINE]);
        }
    }
    blas.multiply(left, cast_slice(right), steps, cast_slice_mut(sums.lines), sums.fresh);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::dense::{self, Element, Segment};
    use crate::simd::{LANES, Level};

    #[test]
    fn it_agrees_with_the_kernels_on_windows_and_parts_of_the_depth() {
        let numbers: Vec<_> = (0..2000).map(|i| (i * 7 % 23 - 11) as f32).collect();
        let (rows, segments) = ([3, 40, 41, 900, 7], [Segment { start: 0, len: 4 }, Segment { start: 30, len: 3 }]);
        let bytes = cast_slice(&numbers);
        let block = Block {
            left: cast_slice(&numbers),
            rows: &rows,
            segments: &segments,
            right: bytes,
            panel_bytes: 20 * LINE,
        };
        let [mut wanted, mut got] = [[[f32::NAN.to_bits(); LANES]; 15]; 2];
        for fresh in [true, false] {
            dense::multiply(Level::PORTABLE, Element::F32, &block, &mut Sums::new(&mut wanted, 3, fresh));
            let (left, right) = (&mut [0.0; 35], &mut [[0; LANES]; 21]);
            multiply(Blas::by_definition(), &block, left, right, &mut Sums::new(&mut got, 3, fresh));
            assert_eq!(cast_slice::<_, f32>(&got), cast_slice::<_, f32>(&wanted));
        }
    }
}
