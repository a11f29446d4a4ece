//! Random graphs, which try fusion, views and buffer reuse in combinations that no one would write down.

use flowg_ir::{BinaryOp, DType, Op, Precision, ReduceOp, Result, UnaryOp, Value};

use crate::case::{Case, check};

fn shape(c: &Case<'_>, value: Value) -> Vec<usize> {
    c.b.ty(value).shape().iter().map(|dim| dim.as_const().unwrap() as usize).collect()
}

/// One more operation on values of rank 3.
fn grow(c: &mut Case<'_>, values: &[Value]) -> Result<Value> {
    let x = values[values.len() - 1 - c.rng.usize(..values.len().min(3))];
    let (dims, axis) = (shape(c, x), c.rng.usize(..3));
    let alike: Vec<_> = values.iter().copied().filter(|&value| shape(c, value) == dims).collect();
    let other = alike[c.rng.usize(..alike.len())];
    match c.rng.u32(..16) {
        0 => c.b.unary([UnaryOp::Tanh, UnaryOp::Abs, UnaryOp::Sigmoid][axis], x),
        1 | 2 => c.b.binary([BinaryOp::Add, BinaryOp::Mul, BinaryOp::Max][axis], x, other),
        3 => c.b.transpose(x, &[[1, 0, 2], [2, 0, 1], [0, 2, 1]][axis]),
        4 => c.b.reshape(
            x,
            [[dims[2], dims[0], dims[1]], [1, dims[0] * dims[1], dims[2]], [dims[0], 1, dims[1] * dims[2]]][axis],
        ),
        5 => {
            let (len, step) = (dims[axis].div_ceil(2), [2, -2, 1][c.rng.usize(..3)]);
            let start = if step == 2 {
                0
            } else if step == 1 {
                dims[axis] - len
            } else {
                dims[axis] - 1
            };
            Ok(c.b.push(Op::Slice { axis, start: start.into(), len: len.into(), step }, &[x])?[0])
        }
        6 => c.b.concat(&[x, other], axis),
        7 => {
            let fill = c.b.literal(0.25, DType::F32)?;
            Ok(c.b.push(Op::Pad { axis, before: 1.into(), after: 2.into() }, &[x, fill])?[0])
        }
        8 => {
            let peak = c.b.reduce(ReduceOp::Max, x, axis)?;
            let peak = c.b.reshape(peak, (0..3).map(|i| if i == axis { 1 } else { dims[i] }))?;
            c.b.add(x, peak)
        }
        9 => {
            let weight = c.floats(&dims[2..]);
            c.b.rms_norm(x, weight, 0.1)
        }
        10 => c.b.softmax(x),
        11 => c.b.scan(ReduceOp::Max, x, axis),
        12 => Ok(c.b.sort(x, axis, axis == 1)?.0),
        13 => {
            let scores = c.b.matmul(x, other, true, Precision::Exact)?;
            let capped = c.b.unary(UnaryOp::Tanh, scores)?;
            let weights = c.b.softmax(capped)?;
            c.b.matmul(weights, other, false, Precision::Exact)
        }
        _ => {
            let weights = c.dense(DType::F32, &[[8, 18, 5][axis], dims[2]])?;
            c.b.matmul(x, weights, true, Precision::Exact)
        }
    }
}

#[test]
fn random_graphs() {
    let count = std::env::var("FLOWG_RANDOM_GRAPHS").map_or(40, |count| count.parse().unwrap());
    for number in 0..count {
        check(&format!("random graph {number}"), 1e-4, |c| {
            let dims = [[1, 1, 24], [2, 3, 8], [3, 5, 7], [1, 4, 16]][c.rng.usize(..4)];
            let mut values = vec![c.floats(&dims), c.floats(&dims)];
            for _ in 0..14 {
                values.push(grow(c, &values)?);
            }
            Ok(vec![values[15], values[14], values[c.rng.usize(..14)]])
        });
    }
}
