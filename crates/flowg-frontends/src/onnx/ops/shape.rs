//! Operators that read a shape, or give the same elements another.

use flowg_ir::{DType, Dim, Type};

use super::{Expr, Node, Operator, Result, computed, dims, items, one};
use crate::error::{refuse, require};
use crate::formula::slice::{reshaped, tiled};
use crate::formula::{axes_of, axis_of};

pub(super) const OPERATORS: &[Operator] = &[
    items("Identity", "", |n| Ok(vec![n.item(0)])),
    one("Shape", "start end", shape),
    one("Size", "", |n| Ok(n.tracer.size(&n.item(0).stored()?.1.elements(), DType::I64))),
    one("Reshape", "allowzero", reshape).moves(),
    one("Flatten", "axis", flatten).moves(),
    one("Squeeze", "axes", squeeze).moves(),
    one("Unsqueeze", "axes", unsqueeze).moves(),
    one("Transpose", "perm", transpose).moves(),
    one("Expand", "", expand).moves(),
    one("Tile", "", tile).moves(),
    one("Concat", "axis", |n| Ok(n.tracer.concat(&n.inputs(), axis_of(n.required_int("axis")?, n.input(0).rank())?))),
    one("DepthToSpace", "blocksize mode", depth_to_space),
    one("SpaceToDepth", "blocksize mode", space_to_depth),
];

fn shape<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let shape = n.item(0).stored()?.1.shape();
    let rank = shape.len() as i64;
    let [start, end] =
        [n.int("start", 0), n.int("end", rank)].map(|i| if i < 0 { i + rank } else { i }.clamp(0, rank) as usize);
    let lengths = &shape[start..end.max(start)];
    require!(lengths.iter().all(|length| n.tracer.assume(length)), "the shape {shape:?} has a negative length");
    Ok(n.tracer.sizes(lengths.to_vec(), Type::new(DType::I64, [lengths.len()])))
}

fn reshape<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    if let Some(asked) = n.computed(1) {
        return computed::reshape(x, asked, n.flag("allowzero"));
    }
    let mut asked = n.input(1).sizes()?;
    for axis in 0..asked.len() {
        if asked[axis] == 0.into() && !n.flag("allowzero") {
            require!(axis < x.rank(), "the 0 in {asked:?} copies an axis that {} lacks", x.ty());
            asked[axis] = x.dim(axis);
        }
    }
    reshaped(x, &asked)
}

fn flatten<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    let axis = if n.int("axis", 1) == x.rank() as i64 { x.rank() } else { n.axis(1, x.rank())? };
    Ok(x.merge(axis..x.rank()).merge(0..axis))
}

fn squeeze<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    if let Some(list) = n.computed(1) {
        return computed::squeeze(x, list);
    }
    let axes = match n.list("axes", 1)?.filter(|axes| !axes.is_empty()) {
        Some(axes) => axes_of(&axes, x.rank())?,
        None if x.elements().as_const().is_none() => {
            refuse!(Undetermined, "it depends on which of {:?} are 1", x.shape())
        }
        None => (0..x.rank()).filter(|&axis| x.dim(axis) == 1.into()).collect(),
    };
    let ones: Vec<_> = (0..x.rank()).map(|axis| if axes.contains(&axis) { 1.into() } else { x.dim(axis) }).collect();
    Ok(x.fit(&ones).reshape((0..x.rank()).filter(|axis| !axes.contains(axis)).map(|axis| x.dim(axis))))
}

fn unsqueeze<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    if let Some(list) = n.computed(1) {
        return computed::unsqueeze(n.input(0), list);
    }
    let Some(axes) = n.list("axes", 1)? else { refuse!(Malformed, "its axes are missing") };
    require!(axes.len() <= 32, "{} new axes are more than a tensor can have", axes.len());
    let mut axes = axes_of(&axes, n.input(0).rank() + axes.len())?;
    axes.sort_unstable();
    Ok(axes.into_iter().fold(n.input(0), Expr::unsqueeze))
}

fn transpose<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let x = n.input(0);
    Ok(x.transpose(
        n.ints("perm").map_or_else(|| Ok((0..x.rank()).rev().collect()), |order| axes_of(&order, x.rank()))?,
    ))
}

fn expand<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    Ok(n.input(0).broadcast(n.tracer.common_shape(&[n.input(1).sizes()?, n.input(0).shape()])))
}

fn tile<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, repeats) = (n.input(0), n.input(1).sizes()?);
    require!(repeats.len() == x.rank(), "{} needs one repeat for each axis, not {repeats:?}", x.ty());
    Ok(repeats
        .iter()
        .enumerate()
        .filter(|(_, times)| **times != 1.into())
        .fold(x, |x, (axis, times)| tiled(x, axis, times)))
}

fn depth_to_space<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, size) = (n.input(0), n.positive("blocksize", None)?);
    let [batch, channels, height, width] = x.dims()?;
    let depth = channels.floor_div(&(size * size).into());
    let blocks = match n.choice("mode", &["DCR", "CRD"])? {
        "DCR" => x.regroup(1..2, dims![size, size, depth]).transpose([0, 3, 4, 1, 5, 2]),
        _ => x.regroup(1..2, dims![depth, size, size]).transpose([0, 1, 4, 2, 5, 3]),
    };
    Ok(blocks.reshape([batch, depth, height * size, width * size]))
}

fn space_to_depth<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, size) = (n.input(0), Dim::from(n.positive("blocksize", None)?));
    let [batch, channels, height, width] = x.dims()?;
    let (rows, columns) = (height.floor_div(&size), width.floor_div(&size));
    let blocks =
        x.fit(&dims![batch, channels, &rows * &size, &columns * &size]).regroup(2..4, dims![rows, size, columns, size]);
    let order = if n.choice("mode", &["DCR", "CRD"])? == "DCR" { [0, 3, 5, 1, 2, 4] } else { [0, 1, 3, 5, 2, 4] };
    Ok(blocks.transpose(order).merge(1..4))
}
