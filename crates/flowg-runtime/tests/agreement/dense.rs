//! Matmuls of two operands that are no weights, as in training and linear algebra.

use flowg_ir::{DType, Precision};

use crate::case::{Batch, EXACT, REDUCED};
use crate::devices::sessions;

/// Every way in which two operands may lie, for results of so many rows and columns.
fn add(batch: &mut Batch, dtype: DType, precision: Precision, [rows, columns, depth]: [usize; 3]) {
    batch.add(&format!("dense {dtype} {rows} {columns} {depth}"), |c| {
        let (left, turned) = (c.random(dtype, &[rows, depth]), c.random(dtype, &[depth, rows]));
        let (right, across) = (c.random(dtype, &[depth, columns]), c.random(DType::F32, &[columns, depth]));
        let (turned, bias) = (c.b.transpose(turned, &[1, 0])?, c.random(dtype, &[columns]));
        let (first, second) =
            (c.b.matmul(left, across, true, precision)?, c.b.matmul(turned, right, false, precision)?);
        Ok(vec![c.b.add(first, bias)?, second])
    });
}

#[test]
fn deep_and_shallow_ones_in_both_floats() {
    let mut batch = Batch::default();
    for sizes in [[70, 19, 777], [130, 67, 44]] {
        [DType::F32, DType::F64].into_iter().for_each(|dtype| add(&mut batch, dtype, Precision::Exact, sizes));
    }
    batch.add("batches", |c| {
        let (left, right, shared) = (c.floats(&[3, 17, 400]), c.floats(&[3, 400, 21]), c.floats(&[400, 5]));
        [right, shared].into_iter().map(|right| c.b.matmul(left, right, false, Precision::Exact)).collect()
    });
    batch.check(EXACT, sessions);
}

#[test]
fn reduced_ones_keep_the_digits_of_small_numbers() {
    let mut batch = Batch::default();
    add(&mut batch, DType::F32, Precision::Reduced, [150, 75, 301]);
    batch.add("small and not finite", |c| {
        let odd = |i: i32| [f64::INFINITY, f64::NAN].get(i as usize / 64).filter(|_| i % 64 == 5).copied();
        let left = c.given(DType::F32, &[80, 64], (0..).map(|i| odd(i).unwrap_or(f64::from(i % 13 + 1) * 1e-12)));
        let right = c.given(DType::F32, &[64, 96], (0..).map(|i| f64::from(i % 7 + 1)));
        Ok(vec![c.b.matmul(left, right, false, Precision::Reduced)?])
    });
    batch.check(REDUCED, sessions);
}

#[test]
#[ignore = "too large for a GPU that is emulated"]
fn the_largest_tiles() {
    for (dtype, precision, tolerance) in [
        (DType::F32, Precision::Exact, EXACT),
        (DType::F64, Precision::Exact, EXACT),
        (DType::F32, Precision::Reduced, REDUCED),
    ] {
        let mut batch = Batch::default();
        [[1530, 1531, 70], [1024, 1100, 64]].into_iter().for_each(|sizes| add(&mut batch, dtype, precision, sizes));
        batch.check(tolerance, sessions);
    }
}
