//! Matmuls, where nearly all the time goes.

use rayon::prelude::*;

use super::element::{View, write_float, write_int};
use crate::DType;
use crate::error::ensure;

/// Rows of the second operand that one task decodes and keeps in cache.
const ROWS_PER_TASK: usize = 8;

/// Several partial sums, so that the additions do not wait for one another.
pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a_chunks, a_tail), (b_chunks, b_tail)) = (a.as_chunks::<4>(), b.as_chunks::<4>());
    let mut sums = [0.0; 4];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        sums = [sums[0] + a[0] * b[0], sums[1] + a[1] * b[1], sums[2] + a[2] * b[2], sums[3] + a[3] * b[3]];
    }
    sums.into_iter().chain(a_tail.iter().zip(b_tail).map(|(a, b)| a * b)).sum()
}

pub(super) fn matmul(a: &View<'_>, b: &View<'_>, transpose_b: bool, dtype: DType, out: &mut [u8]) {
    let (batch_axes, matrix) = b.shape.split_at(b.shape.len() - 2);
    let (n, k) = if transpose_b { (matrix[0], matrix[1]) } else { (matrix[1], matrix[0]) };
    let size = dtype.bytes();
    // With a rank-2 `b`, all the leading axes of `a` count as rows.
    let m = out.len() / size / n / batch_axes.iter().product::<usize>();
    if k == 0 {
        return;
    }
    for (batch, out) in out.chunks_exact_mut(m * n * size).enumerate() {
        let (a_first, b_first) = (batch * m * k, batch * n * k);
        if dtype.is_integer() {
            for (index, out) in out.chunks_exact_mut(size).enumerate() {
                let (row, column) = (index / n, index % n);
                let at = |i| b_first + if transpose_b { column * k + i } else { i * n + column };
                let terms = (0..k).map(|i| a.int(a_first + row * k + i).wrapping_mul(b.int(at(i))));
                write_int(dtype, terms.fold(0, i128::wrapping_add), out);
            }
            continue;
        }
        let left = a.read(a_first..a_first + m * k);
        let whole = (!transpose_b).then(|| b.read(b_first..b_first + n * k));
        let mut transposed = vec![0.0; n * m];
        transposed.par_chunks_mut(ROWS_PER_TASK * m).enumerate().for_each(|(task, sums)| {
            let (first, count) = (task * ROWS_PER_TASK, sums.len() / m);
            let right = match &whole {
                Some(whole) => (0..count * k).map(|i| whole[i % k * n + first + i / k]).collect(),
                None => b.read(b_first + first * k..b_first + (first + count) * k),
            };
            for (row, left) in left.chunks_exact(k).enumerate() {
                for (column, right) in right.chunks_exact(k).enumerate() {
                    sums[column * m + row] = dot(left, right);
                }
            }
        });
        for (index, out) in out.chunks_exact_mut(size).enumerate() {
            write_float(dtype, transposed[index % n * m + index / n], out);
        }
    }
}

pub(super) fn expert_matmul(
    x: &View<'_>,
    weights: &View<'_>,
    experts: &View<'_>,
    out: &mut [u8],
) -> Result<(), String> {
    let &[count, columns, depth] = &weights.shape[..] else { unreachable!("the graph is verified") };
    ensure!(count > 0, "there are no experts");
    out.par_chunks_mut(4 * columns).enumerate().filter(|_| depth > 0).for_each(|(row, out)| {
        let (left, expert) =
            (x.read(row * depth..(row + 1) * depth), experts.int(row).clamp(0, count as i128 - 1) as usize);
        for (line, out) in (expert * columns..).zip(out.chunks_exact_mut(4)) {
            write_float(DType::F32, dot(&left, &weights.read(line * depth..(line + 1) * depth)), out);
        }
    });
    Ok(())
}
