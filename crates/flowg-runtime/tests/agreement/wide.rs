//! Types of 64 bits in every template, and activations that are too large for f16.

use flowg_ir::{Combiner, DType, Op, Precision, ReduceOp};

use crate::case::{REDUCED, check, check_on_cpu};

#[test]
fn f64_in_reductions_scans_and_matmuls() {
    for shape in [[3, 50], [1, 40_000], [700, 9]] {
        check(&format!("f64 {shape:?}"), 1e-13, |c| {
            let (x, weight) = (c.random(DType::F64, &shape), c.random(DType::F64, &shape[1..]));
            let mut results = vec![c.b.softmax(x)?, c.b.argmax(x)?, c.b.rms_norm(x, weight, 0.5)?];
            for axis in [0, 1] {
                results.extend([c.b.reduce(ReduceOp::Sum, x, axis)?, c.b.reduce(ReduceOp::Max, x, axis)?]);
                results.push(c.b.push(Op::Scan { op: ReduceOp::Sum, axis }, &[x])?[0]);
            }
            let rows = c.dense(DType::F64, &[5, shape[1]])?;
            Ok([results, vec![c.b.matmul(x, rows, true, Precision::Exact)?]].concat())
        });
    }
}

#[test]
fn f64_sorts_by_all_its_bits() {
    for (count, descending) in [(40, false), (9000, false), (9000, true)] {
        check(&format!("sort {count} {descending}"), 0.0, |c| {
            let (mut rng, special) = (c.rng.fork(), [f64::NAN, 0.0, -0.0, f64::INFINITY, f64::NEG_INFINITY, -f64::NAN]);
            let close = std::iter::repeat_with(move || f64::from(rng.i8(-2..3)) * (1.0 + rng.f64() * 1e-12));
            let x = c.given(DType::F64, &[count], special.into_iter().chain(close));
            c.b.push(Op::Sort { axis: 0, descending }, &[x])
        });
    }
}

#[test]
fn scatters_combine_64_bit_updates() {
    for (dtype, count) in
        [DType::I64, DType::U64, DType::F64].into_iter().flat_map(|dtype| [(dtype, 300), (dtype, 20_000)])
    {
        check(&format!("scatter {dtype} {count}"), 1e-13, |c| {
            let mut rng = c.rng.fork();
            let large = std::iter::repeat_with(move || rng.i64(-1 << 40..1 << 40) as f64);
            let (bins, updates, at) =
                (c.random(dtype, &[7]), c.given(dtype, &[count], large), c.random(DType::I32, &[count]));
            [Combiner::Add, Combiner::Min, Combiner::Max]
                .iter()
                .map(|&how| c.b.scatter(how, bins, updates, &[at]))
                .collect()
        });
    }
}

/// With `FLOWG_TARGET=matrix=1` on a software driver, and on any GPU with matrix units, this takes the tiles' bands.
#[test]
fn activations_may_pass_the_range_of_f16() {
    for scale in [3e4, 1e9] {
        check(&format!("activations of {scale}"), REDUCED, |c| {
            let (x, up, down) = (c.floats(&[40, 64]), c.dense(DType::F16, &[96, 64])?, c.dense(DType::F16, &[48, 96])?);
            let factors = c.given(DType::F32, &[40, 1], (0..).map(|row| if row % 17 == 3 { scale } else { 1.0 }));
            let hidden = c.b.matmul(x, up, true, Precision::Reduced)?;
            let hidden = c.b.mul(hidden, factors).and_then(|scaled| c.b.add(scaled, scaled))?;
            let y = c.b.matmul(hidden, down, true, Precision::Reduced)?;
            Ok(vec![c.b.div(y, factors)?])
        });
    }
}

#[test]
fn f64_matmuls_with_ragged_blocks() {
    for (left, right, transposed) in [
        (vec![101, 259], vec![259, 263], false),
        (vec![2, 3, 7, 5], vec![2, 3, 19, 5], true),
        (vec![3, 9, 1], vec![1, 4], false),
    ] {
        check_on_cpu(&format!("{left:?} by {right:?}"), 1e-13, |c| {
            let (x, y, weights) =
                (c.random(DType::F64, &left), c.random(DType::F64, &right), c.dense(DType::F32, &right)?);
            let products = [
                c.b.matmul(x, y, transposed, Precision::Exact)?,
                c.b.matmul(x, weights, transposed, Precision::Exact)?,
            ];
            Ok(vec![products[0], c.b.mul(products[1], products[1])?])
        });
    }
}
