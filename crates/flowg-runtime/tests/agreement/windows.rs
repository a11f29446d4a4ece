//! Depthwise and grouped convolutions, pools and group norms, which have kernels of their own once they are large enough.

use flowg_ir::{Conv, DType, GroupNorm, Op, Pool, PoolOp, Window};

use crate::case::{EXACT, check};

/// Channels, the image's side, and the window's side, stride and dilation.
const SHAPES: [[u32; 5]; 5] =
    [[16, 20, 3, 1, 1], [72, 14, 5, 2, 1], [58, 15, 3, 2, 2], [96, 14, 7, 1, 1], [19, 23, 4, 1, 2]];

fn window([_, _, side, stride, dilation]: [u32; 5]) -> Window {
    Window::default()
        .kernel(vec![side; 2])
        .strides(vec![stride; 2])
        .dilations(vec![dilation; 2])
        .pads(vec![side / 2; 4])
}

#[test]
fn depthwise_convolutions() {
    for shape in SHAPES {
        check(&format!("depthwise {shape:?}"), EXACT, |c| {
            let [channels, image, side, ..] = shape.map(|n| n as usize);
            let (x, weights) =
                (c.floats(&[2, channels, image, image]), c.dense(DType::F32, &[channels, 1, side, side])?);
            let conv = Conv::default().window(window(shape)).groups(shape[0]);
            let y = c.b.push(Op::Conv(conv.into()), &[x, weights])?[0];
            Ok(vec![c.b.silu(y)?])
        });
    }
}

#[test]
fn pools() {
    for shape in SHAPES {
        check(&format!("pools {shape:?}"), EXACT, |c| {
            let x = c.floats(&[2, shape[1] as usize, shape[1] as usize, shape[0] as usize]);
            let pool = |op| Op::Pool(Pool::default().op(op).window(window(shape)).channels_last(true).into());
            [PoolOp::Max, PoolOp::Average].into_iter().map(|op| Ok(c.b.push(pool(op), &[x])?[0])).collect()
        });
    }
}

#[test]
fn narrow_groups_and_their_norm() {
    for (each, filters) in [(4, 32), (2, 24), (16, 64)] {
        check(&format!("groups of {each}"), EXACT, |c| {
            let (x, weights) = (c.floats(&[2, 40, 40, 8 * each]), c.dense(DType::F32, &[filters, each, 3, 3])?);
            let conv = Conv::default().window(window([0, 0, 3, 1, 1])).groups(8u32).channels_last(true);
            let y = c.b.push(Op::Conv(conv.into()), &[x, weights])?[0];
            let (image, scale) = (c.b.transpose(y, &[0, 3, 1, 2])?, c.floats(&[filters]));
            c.b.push(Op::GroupNorm(GroupNorm::default().groups(4u32)), &[image, scale, scale])
        });
    }
}
