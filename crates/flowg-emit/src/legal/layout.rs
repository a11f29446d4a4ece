//! Convolutions and pools for a format that has them only channels-first.
//!
//! Each gets a transpose before it and one after. The latter sinks past what is elementwise, and cancels against the next.

use flowg_ir::passes::{FoldConstants, PassManager};
use flowg_ir::{Builder, CompareOp, Conv, FunctionGraph, Module, Op, Pool, PoolOp, Result, Value, WeightLayout};

use super::{number, rewrite};

pub(super) fn channels_first(module: &mut Module, graph: FunctionGraph) -> Result<FunctionGraph> {
    let mut has_windows = false;
    graph.walk(&mut |_, node| has_windows |= matches!(node.op(), Op::Conv(_) | Op::ConvTranspose(_) | Op::Pool(_)));
    if !has_windows {
        return Ok(graph);
    }
    let graph = rewrite(module, &graph, &mut rule)?;
    // The weights go back into their usual order.
    PassManager::new().with(FoldConstants::new()).run_on(module, &graph)
}

fn rule(b: &mut Builder<'_>, op: &Op, x: &[Value]) -> Result<Option<Vec<Value>>> {
    let result = match op {
        Op::Transpose(order) => transposed(b, x[0], order)?,
        Op::Conv(conv) => convolution(b, conv, x, |conv| Op::Conv(conv.into()))?,
        Op::ConvTranspose(attributes) => {
            convolution(b, &attributes.conv, x, |conv| Op::ConvTranspose((**attributes).clone().conv(conv).into()))?
        }
        Op::Pool(pool) => {
            in_layout(b, x[0], pool.channels_last, |b, x| pooled(b, (**pool).clone().channels_last(false), x))?
        }
        _ => return sunk(b, op, x),
    };
    Ok(Some(vec![result]))
}

fn to_first(rank: usize) -> Vec<usize> {
    [0, rank - 1].into_iter().chain(1..rank - 1).collect()
}

fn to_last(rank: usize) -> Vec<usize> {
    [0].into_iter().chain(2..rank).chain([1]).collect()
}

/// A transpose that merges with the one before it, and goes beneath a broadcast.
fn transposed(b: &mut Builder<'_>, x: Value, order: &[usize]) -> Result<Value> {
    let source = b.graph().producer(x).and_then(|node| Some((node.op().clone(), *node.operands().first()?)));
    match source {
        Some((Op::Transpose(inner), source)) => {
            b.transpose(source, &Vec::from_iter(order.iter().map(|&axis| inner[axis])))
        }
        Some((Op::Broadcast(shape), mut source)) => {
            if let rank @ 1.. = b.ty(source).rank() {
                let own = [vec![1.into(); shape.len() - rank], b.ty(source).shape().to_vec()].concat();
                source = b.reshape(source, own).and_then(|source| b.transpose(source, order))?;
            }
            b.broadcast(source, order.iter().map(|&axis| &shape[axis]))
        }
        _ => b.transpose(x, order),
    }
}

/// What `compute` makes of an image channels-first, in the layout that the image has.
fn in_layout(
    b: &mut Builder<'_>,
    image: Value,
    channels_last: bool,
    compute: impl FnOnce(&mut Builder<'_>, Value) -> Result<Value>,
) -> Result<Value> {
    if !channels_last {
        return compute(b, image);
    }
    let rank = b.ty(image).rank();
    let result = transposed(b, image, &to_first(rank)).and_then(|image| compute(b, image))?;
    b.transpose(result, &to_last(rank))
}

fn convolution(b: &mut Builder<'_>, conv: &Conv, x: &[Value], op: impl FnOnce(Conv) -> Op) -> Result<Value> {
    let weights = transposed(b, x[1], &conv.layout.inverse_order(b.ty(x[1]).rank()))?;
    let op = op(conv.clone().channels_last(false).layout(WeightLayout::Oihw));
    in_layout(b, x[0], conv.channels_last, |b, image| Ok(b.push(op, &[&[image, weights], &x[2..]].concat())?[0]))
}

/// Consumers' maxima pass over NaN, and stop at the least finite number. A second pool tells where that happened.
fn pooled(b: &mut Builder<'_>, pool: Pool, x: Value) -> Result<Value> {
    let (takes_maxima, op) = (pool.op == PoolOp::Max, Op::Pool(pool.into()));
    let y = b.push(op.clone(), &[x])?[0];
    if !takes_maxima {
        return Ok(y);
    }
    let [lowest, ordinary, unordered, least, nan] =
        [0.0, 1.0, 2.0, f64::NEG_INFINITY, f64::NAN].map(|value| number(b, x, value));
    let (lowest, ordinary, unordered, least, nan) = (lowest?, ordinary?, unordered?, least?, nan?);
    let mut choose =
        |x, op, bound, then, otherwise| b.compare(op, x, bound).and_then(|holds| b.select(holds, then, otherwise));
    let kinds = choose(x, CompareOp::Eq, least, lowest, unordered)?;
    let kinds = choose(x, CompareOp::Gt, least, ordinary, kinds)?;
    let kinds = b.push(op, &[kinds])?[0];
    let mut choose = |kind, then, otherwise| {
        b.compare(CompareOp::Eq, kinds, kind).and_then(|holds| b.select(holds, then, otherwise))
    };
    let special = choose(lowest, least, nan)?;
    choose(ordinary, y, special)
}

/// The operation before the transpose of its operands, if each is a channels-first image or a broadcast.
fn sunk(b: &mut Builder<'_>, op: &Op, x: &[Value]) -> Result<Option<Vec<Value>>> {
    let Some(rank @ 3..) = x.first().map(|&x| b.ty(x).rank()) else { return Ok(None) };
    let source = |x: &Value| b.graph().producer(*x).map(|node| node.op());
    let is_image = |x: &Value| source(x) == Some(&Op::Transpose(to_last(rank)));
    if !x.iter().any(is_image) || !x.iter().all(|x| is_image(x) || matches!(source(x), Some(Op::Broadcast(_)))) {
        return Ok(None);
    }
    let op = match op {
        Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast(_) => op.clone(),
        Op::Concat { axis } => Op::Concat { axis: to_last(rank)[*axis] },
        Op::Resize(resize) if resize.axes.iter().all(|&axis| (1..rank - 1).contains(&(axis as usize))) => {
            Op::Resize((**resize).clone().axes(Vec::from_iter(resize.axes.iter().map(|axis| axis + 1))).into())
        }
        _ => return Ok(None),
    };
    let operands = x.iter().map(|&x| transposed(b, x, &to_first(rank))).collect::<Result<Vec<_>>>()?;
    let result = b.push(op, &operands)?[0];
    Ok(Some(vec![b.transpose(result, &to_last(rank))?]))
}
