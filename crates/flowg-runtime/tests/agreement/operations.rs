//! Each operation alone, with its corner cases.

use flowg_ir::{BinaryOp, Combiner, CompareOp, DType, Op, Precision, ReduceOp, Type, UnaryOp};

use crate::case::{Batch, EXACT, check};

const TYPES: [DType; 13] = {
    use DType::*;
    [Bool, I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64]
};

#[test]
fn unary_operations() {
    for dtype in TYPES {
        check(&format!("unary {dtype}"), EXACT, |c| {
            let x = c.random(dtype, &[3, 7]);
            Ok(UnaryOp::ALL.iter().filter_map(|&op| c.b.unary(op, x).ok()).collect())
        });
    }
}

#[test]
fn binary_operations_and_comparisons() {
    for dtype in TYPES {
        check(&format!("binary {dtype}"), EXACT, |c| {
            let (a, b) = (c.random(dtype, &[50, 6]), c.random(dtype, &[50, 6]));
            let mut results: Vec<_> = BinaryOp::ALL.iter().filter_map(|&op| c.b.binary(op, a, b).ok()).collect();
            results.extend(CompareOp::ALL.iter().filter_map(|&op| c.b.compare(op, a, b).ok()));
            Ok(results)
        });
    }
}

#[test]
fn casts_saturate_and_round() {
    let special = [0.0, -0.5, 2.5, 127.9, -129.0, 300.0, 65519.0, -7e4, 3e9, -3e9, 5e9, f64::INFINITY, f64::NAN];
    for from in TYPES {
        check(&format!("cast {from}"), 0.0, |c| {
            let x = c.given(from, &[special.len()], special);
            TYPES.iter().map(|&to| c.b.cast(x, to)).collect()
        });
    }
}

#[test]
fn nan_wins_a_maximum() {
    check("nan", 0.0, |c| {
        let x = c.given(DType::F32, &[2, 3], [1.0, f64::NAN, 5.0, -2.0, -1.0, -1.0]);
        let one = c.b.literal(1.0, DType::F32)?;
        Ok(vec![c.b.binary(BinaryOp::Max, x, one)?, c.b.reduce(ReduceOp::Min, x, 1)?, c.b.argmax(x)?])
    });
}

#[test]
fn reductions() {
    for (shape, axis) in
        [([2, 3, 5000], 2), ([1, 2, 40_004], 2), ([3, 1001, 2], 1), ([7, 40, 33], 0), ([4, 0, 2], 1), ([1, 1, 7], 2)]
    {
        for dtype in [DType::F32, DType::I64, DType::U8, DType::F16] {
            check(&format!("reduce {dtype} {shape:?}"), EXACT, |c| {
                let x = c.random(dtype, &shape);
                let sums = [ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max].into_iter().map(|op| c.b.reduce(op, x, axis));
                Ok([sums.collect::<Result<_, _>>()?, vec![c.b.argmax(x)?]].concat())
            });
        }
    }
}

#[test]
fn norms_and_softmax() {
    for shape in [[1, 64], [5, 577], [70, 2048], [3, 1]] {
        check(&format!("norm {shape:?}"), EXACT, |c| {
            let (x, weight) = (c.floats(&shape), c.floats(&shape[1..]));
            Ok(vec![c.b.rms_norm(x, weight, 0.01)?, c.b.softmax(x)?])
        });
    }
}

#[test]
fn ropes() {
    for (interleaved, pairs) in [(true, 8), (false, 8), (true, 3), (false, 3)] {
        check(&format!("rope {interleaved} {pairs}"), EXACT, |c| {
            let (x, cos, sin) = (c.floats(&[5, 3, 16]), c.floats(&[5, pairs]), c.floats(&[5, pairs]));
            Ok(vec![c.b.rope(x, cos, sin, interleaved)?])
        });
    }
}

#[test]
fn gathers_clamp_and_scatters_drop() {
    for dtype in [DType::F32, DType::F16, DType::I8] {
        check(&format!("indexing {dtype}"), EXACT, |c| {
            let (table, updates) = (c.random(dtype, &[6, 4, 3]), c.random(dtype, &[5, 3]));
            let rows = c.given(DType::I64, &[5], [0.0, -1.0, 5.0, 4294967297.0, 2.0]);
            let columns = c.given(DType::U8, &[5], [3.0, 0.0, 9.0, 1.0, 1.0]);
            let mut results = vec![c.b.gather(table, &[rows])?, c.b.gather(table, &[rows, columns])?];
            for &combiner in Combiner::ALL {
                results.push(c.b.scatter(combiner, table, updates, &[rows, columns])?);
            }
            Ok(results)
        });
    }
}

#[test]
fn colliding_updates_all_count() {
    check("histogram", 0.0, |c| {
        let (bins, ones, at) =
            (c.random(DType::I16, &[9]), c.random(DType::I16, &[3000]), c.random(DType::I32, &[3000]));
        Ok(vec![c.b.scatter(Combiner::Add, bins, ones, &[at])?])
    });
}

#[test]
fn general_products() {
    for (dtype, transposed) in [(DType::F32, false), (DType::F16, true), (DType::I32, false), (DType::I64, false)] {
        check(&format!("matmul {dtype}"), EXACT, |c| {
            let a = c.random(dtype, &[2, 67, 45]);
            let batched = c.random(dtype, if transposed { &[2, 70, 45] } else { &[2, 45, 70] });
            let shared = c.random(dtype, if transposed { &[3, 45] } else { &[45, 3] });
            [batched, shared].iter().map(|&b| c.b.matmul(a, b, transposed, Precision::Exact)).collect()
        });
    }
}

#[test]
fn more_buffers_than_push_constants_hold() {
    check("wide concat", 0.0, |c| {
        let parts: Vec<_> = (1..25).map(|len| c.floats(&[2, len])).collect();
        Ok(vec![c.b.concat(&parts, 1)?])
    });
}

#[test]
fn state_is_read_before_it_is_replaced() {
    check("swap", EXACT, |c| {
        let slots = ["a", "b"].map(|name| c.b.module_mut().add_state(name, Type::new(DType::F32, [8, 8])));
        let (x, a, b) = (c.floats(&[8, 8]), c.b.state(slots[0])?, c.b.state(slots[1])?);
        let (kept, turned) = (c.b.push(Op::Reshape(vec![8.into(), 8.into()]), &[a])?[0], c.b.transpose(a, &[1, 0])?);
        let product = c.b.matmul(x, a, false, Precision::Exact)?;
        let (next_a, next_b) = (c.b.add(turned, b)?, c.b.add(kept, x)?);
        let new_a = c.b.assign(slots[0], next_a)?;
        c.b.assign(slots[1], next_b)?;
        Ok(vec![c.b.sub(product, new_a)?, kept, new_a, x, x])
    });
}

#[test]
fn integers_of_64_bits_are_exact() {
    for dtype in [DType::I64, DType::U64] {
        check(&format!("wide {dtype}"), 2e-7, |c| {
            let mut rng = c.rng.fork();
            let mut numbers = std::iter::repeat_with(|| (rng.i64(..) >> rng.u32(..64)) as f64);
            let [a, b] = [(); 2].map(|()| c.given(dtype, &[500], &mut numbers));
            let mut results: Vec<_> = BinaryOp::ALL.iter().filter_map(|&op| c.b.binary(op, a, b).ok()).collect();
            let float = c.b.cast(a, DType::F32)?;
            results.extend([c.b.compare(CompareOp::Lt, a, b)?, float, c.b.cast(a, DType::I16)?]);
            Ok(results)
        });
    }
}

#[test]
fn scans_and_sorts() {
    for (shape, axis) in [([2, 3, 1500], 2), ([3, 77, 2], 1), ([5, 1, 1], 0), ([2, 1, 3], 1)] {
        for dtype in [DType::F32, DType::I64] {
            check(&format!("scan and sort {dtype} {shape:?}"), EXACT, |c| {
                let x = c.random(dtype, &shape);
                let with_nans = if dtype.is_float() { c.b.unary(UnaryOp::Sqrt, x)? } else { x };
                let (up, down) = (c.b.sort(with_nans, axis, false)?, c.b.sort(with_nans, axis, true)?);
                Ok(vec![
                    c.b.scan(ReduceOp::Sum, x, axis)?,
                    c.b.scan(ReduceOp::Max, x, axis)?,
                    up.0,
                    up.1,
                    down.0,
                    down.1,
                ])
            });
        }
    }
}

#[test]
fn a_layer_norm_spelled_out_is_one_dispatch() {
    let dispatches = check("layer norm", EXACT, |c| {
        let (x, gain) = (c.floats(&[3, 5, 384]), c.floats(&[384]));
        let mean = |c: &mut crate::case::Case<'_>, x| {
            let (sum, count) = (c.b.reduce(ReduceOp::Sum, x, 2)?, c.b.literal(384.0, DType::F32)?);
            let sum = c.b.reshape(sum, [3, 5, 1])?;
            c.b.div(sum, count)
        };
        let centre = mean(c, x)?;
        let centred = c.b.sub(x, centre)?;
        let squares = c.b.mul(centred, centred)?;
        let variance = mean(c, squares)?;
        let scale = c.b.unary(UnaryOp::Rsqrt, variance)?;
        let unit = c.b.mul(centred, scale)?;
        Ok(vec![c.b.mul(unit, gain)?])
    });
    assert_eq!(dispatches, 1);
}

#[test]
fn powers_are_exact_where_they_can_be() {
    let special = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 3.0, 5.0, 0.5, f64::INFINITY, f64::NEG_INFINITY, f64::NAN];
    check("powers", 1e-8, |c| {
        let (base, exponent) = (c.given(DType::F32, &[12, 1], special), c.given(DType::F32, &[12], special));
        let powers = c.b.binary(BinaryOp::Pow, base, exponent)?;
        Ok(vec![c.b.cast(powers, DType::I32)?, c.b.compare(CompareOp::Eq, powers, powers)?])
    });
}

#[test]
fn odd_functions_near_zero() {
    for x in [1e-10, 1e-3, 0.099, 0.101] {
        check(&format!("near zero {x}"), EXACT, |c| {
            let x = c.given(DType::F32, &[2], [x, -x]);
            Ok(vec![c.b.unary(UnaryOp::Erf, x)?, c.b.unary(UnaryOp::Tanh, x)?])
        });
    }
}

#[test]
fn a_batch_past_the_limit_of_a_workgroup_axis() {
    check("tall", EXACT, |c| {
        let (a, b) = (c.floats(&[70_000, 1, 2]), c.random(DType::F16, &[70_000, 2, 2]));
        Ok(vec![c.b.matmul(a, b, false, Precision::Exact)?])
    });
}

#[test]
fn quotients_are_correctly_rounded() {
    check("quotients", 0.0, |c| {
        let (a, b) = (c.floats(&[3000]), c.floats(&[3000]));
        let special = [0.0, -0.0, 0.5, 5.0 / 255.0, -3.0, 1e15, f64::INFINITY, f64::NAN];
        let (rows, columns) = (c.given(DType::F32, &[8, 1], special), c.given(DType::F32, &[8], special));
        let quotients = [c.b.div(a, b)?, c.b.div(rows, columns)?];
        Ok(quotients.into())
    });
}

#[test]
fn a_number_does_not_cancel_itself_unless_it_is_finite() {
    let values = [f64::NAN, f64::INFINITY, 0.0, 2.0];
    check("subtracting itself", EXACT, |c| {
        let x = c.given(DType::F32, &[4], values);
        Ok(vec![c.b.sub(x, x)?])
    });
    let mut batch = Batch::default();
    batch.add("cancelling", |c| {
        let (x, zero) = (c.given(DType::F32, &[4], values), c.b.literal(0.0, DType::F32)?);
        Ok(vec![c.b.div(x, x)?, c.b.mul(x, zero)?])
    });
    // WGSL lets a device assume that all numbers are finite, as docs/web.md says.
    batch.check(EXACT, |label, workload| {
        crate::devices::sessions(label, workload).into_iter().filter(|(device, _)| device != "webgpu").collect()
    });
}

#[test]
fn a_long_sum_keeps_its_small_terms() {
    // One running total would be off by 4e-3.
    check("long sum", 1e-4, |c| {
        let tenth = c.given(DType::F32, &[1], [0.1]);
        let tenths = c.b.broadcast(tenth, [1 << 20])?;
        Ok(vec![c.b.reduce(ReduceOp::Sum, tenths, 0)?])
    });
}
