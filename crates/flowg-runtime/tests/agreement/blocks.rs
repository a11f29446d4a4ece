//! Sizes and values at which the CPU's kernels change their ways, or cut their work among threads.

use std::sync::Arc;

use flowg_ir::{Codec, Constant, DType, Field, FieldKind, Piece, Precision, ReduceOp, Type};

use crate::case::{EXACT, REDUCED, check, check_on_cpu, tensor};

#[test]
fn integer_products_are_exact_at_the_ends_of_their_ranges() {
    // Rows that span a byte at any offset, in which neighbouring products would overflow 16 bits, and one that does not.
    for (label, depth, spread) in
        [("byte weights", 515, 255.0), ("whole tiles", 192, 255.0), ("wide weights", 515, 70_000.0)]
    {
        check(label, 0.0, |c| {
            let mut rng = c.rng.fork();
            let weight = |i: usize| (i / depth * 9) as f64 - 128.0 + if rng.u8(..4) > 0 { spread } else { 0.0 };
            let weights =
                c.b.constant(Constant::new("weights", tensor(DType::I32, &[109, depth], (0..).map(weight))))?;
            let row = |i: usize| match (i / depth, rng.u8(..4)) {
                (5, _) => f64::from(rng.i32(..)),
                (row, 0) => -40.0 * row as f64,
                (row, _) => 255.0 - 40.0 * row as f64,
            };
            let x = c.given(DType::I32, &[77, depth], (0..).map(row));
            Ok(vec![c.b.matmul(x, weights, true, Precision::Exact)?])
        });
    }
}

#[test]
fn products_of_every_shape_of_tile() {
    for [rows, columns, depth] in [[1, 1030, 70], [2, 17, 600], [5, 33, 1], [151, 113, 530], [300, 290, 9]] {
        check(&format!("tiles {rows} {columns} {depth}"), EXACT, |c| {
            let (x, weights) = (c.floats(&[rows, depth]), c.dense(DType::F32, &[columns, depth])?);
            let (bias, given) = (c.floats(&[columns]), c.floats(&[depth, columns]));
            let product = c.b.matmul(x, weights, true, Precision::Exact)?;
            Ok(vec![c.b.add(product, bias)?, c.b.matmul(x, given, false, Precision::Exact)?])
        });
    }
}

#[test]
fn a_table_that_is_also_a_matrix_is_read_exactly() {
    let codecs = flowg_frontends::gguf::codecs().map(Some).chain([None]);
    for codec in codecs {
        check_on_cpu(&format!("tied {:?}", codec.as_ref().map(|codec| codec.name())), EXACT, |c| {
            let table = match &codec {
                Some(codec) => c.encoded(codec, [35, 768])?,
                None => c.dense(DType::F16, &[35, 768])?,
            };
            let rows = c.given(DType::I32, &[7], [34.0, 0.0, 17.0, 15.0, 16.0, 99.0, -1.0]);
            let (x, turned) = (c.b.gather(table, &[rows])?, c.b.transpose(table, &[1, 0])?);
            Ok(vec![x, c.b.matmul(x, table, true, Precision::Exact)?, c.b.slice(turned, 0, 250, 9)?])
        });
    }
}

#[test]
fn a_last_block_of_few_rows_is_computed_as_the_others_are() {
    let codec = flowg_frontends::gguf::codecs().next().unwrap();
    for rows in [7, 13, 14, 25, 145] {
        check_on_cpu(&format!("last block {rows}"), REDUCED, |c| {
            let (x, weights) = (c.floats(&[rows, 1120]), c.encoded(&codec, [16, 1120])?);
            Ok(vec![c.b.matmul(x, weights, true, Precision::Reduced)?])
        });
    }
}

#[test]
fn codecs_of_any_width_and_block() {
    let unsigned = FieldKind::Unsigned { zero: 1 };
    for (block, width, kind) in [
        (32, 1, &unsigned),
        (96, 3, &FieldKind::Signed),
        (64, 7, &unsigned),
        (64, 8, &unsigned),
        (20, 4, &unsigned),
        (32, 9, &FieldKind::Signed),
    ] {
        check_on_cpu(&format!("codec {block} {width}"), REDUCED, |c| {
            let code = Field::new(kind.clone(), [Piece::new(width, (0..block).map(|i| 8 + i * width))])?;
            let scales = FieldKind::Table([0.3, -0.4].map(|scale| scale / (1 << width) as f32).into());
            let codec =
                Codec::new("own", 1 + (block * width / 8) as usize, code, [Field::new(scales, [Piece::new(1, [0])])?])?;
            let weights = c.encoded(&Arc::new(codec), [19, 960])?;
            let inputs = [1, 7].map(|rows| c.floats(&[rows, 960]));
            inputs.iter().map(|&x| c.b.matmul(x, weights, true, Precision::Reduced)).collect()
        });
    }
}

#[test]
fn long_axes_are_folded_in_pieces() {
    for (shape, axis) in [([1, 3, 20_001], 2), ([2, 1500, 40], 1), ([1, 9000, 3], 1), ([3, 11, 1100], 1)] {
        check(&format!("folds {shape:?}"), EXACT, |c| {
            let (x, n) = (c.floats(&shape), c.random(DType::I8, &shape));
            let folds = [(ReduceOp::Sum, x), (ReduceOp::Max, x), (ReduceOp::Sum, n), (ReduceOp::Min, n)];
            folds.into_iter().map(|(op, x)| c.b.reduce(op, x, axis)).collect()
        });
    }
}

#[test]
fn a_value_that_is_not_finite_spoils_only_the_tokens_that_see_it() {
    check_on_cpu("hidden infinity", EXACT, |c| {
        let (q, keys) = (c.floats(&[40, 2, 16]), c.floats(&[1, 40, 1, 16]));
        let value = |i: i32| if i == 25 * 16 { f64::INFINITY } else { f64::from(i % 7) };
        let values = c.given(DType::F32, &[1, 40, 1, 16], (0..).map(value));
        let positions = c.b.iota(Type::new(DType::I32, [40]), 0)?;
        Ok(vec![c.b.cached_attention([q, keys, values, positions, positions], 0.25, Precision::Exact)?])
    });
}

#[test]
fn doubles_keep_their_precision() {
    check_on_cpu("f64", 0.0, |c| {
        let [a, b] =
            [[5, 12], [12, 3]].map(|shape| c.given(DType::F64, &shape, (1..).map(|i| f64::from(i * 1_000_003))));
        let product = c.b.matmul(a, b, false, Precision::Exact)?;
        let third = c.b.literal(1.0 / 3.0, DType::F64)?;
        Ok(vec![c.b.mul(a, third)?, c.b.scan(ReduceOp::Sum, a, 1)?, c.b.cast(a, DType::BF16)?, c.b.argmax(product)?])
    });
}
