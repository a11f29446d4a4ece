//! Gathers and scatters.

use flowg_ir::{Combiner, DType};

use super::{Expr, Node, Operator, Result, one, unrolled};
use crate::error::require;
use crate::formula::index::{checked, resolved};

pub(super) const OPERATORS: &[Operator] = &[
    one("Gather", "axis", gather).moves(),
    one("GatherElements", "axis", |n| Ok(n.input(0).gather(&element_indices(n)?))).moves(),
    one("GatherND", "batch_dims", |n| Ok(n.input(0).gather(&row_indices(n)?))).moves(),
    one("Scatter", "axis", |n| scatter(n, &element_indices(n)?)),
    one("ScatterElements", "axis reduction", |n| scatter(n, &element_indices(n)?)),
    one("ScatterND", "reduction", |n| scatter(n, &row_indices(n)?)),
    one("TensorScatter", "axis mode", tensor_scatter),
    one("OneHot", "axis", one_hot),
];

fn gather<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, indices) = (n.input(0), n.input(1));
    let axis = n.axis(0, x.rank())?;
    let from_start = resolved(indices, x.dim(axis))?;
    if indices.is_constant() && indices.elements() == 1.into() {
        return Ok(x.slice(axis, from_start.size()?, 1).regroup(axis..axis + 1, indices.shape()));
    }
    Ok(x.take(axis, from_start))
}

fn element_indices<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (x, indices) = (n.input(0), n.input(1));
    let axis = n.axis(0, x.rank())?;
    let inside = |other| other == axis || n.tracer.assume(&(x.dim(other) - indices.dim(other)));
    require!(indices.rank() == x.rank() && (0..x.rank()).all(inside), "{} cannot index {}", indices.ty(), x.ty());
    Ok(resolved(indices, x.dim(axis))?.coordinates(axis))
}

/// The last axis of the indices holds coordinates.
fn row_indices<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (x, indices, batch) = (n.input(0), n.input(1), n.int("batch_dims", 0) as usize);
    let width = unrolled(n, &indices.dim(indices.last()))?;
    require!(batch < indices.rank() && batch + width <= x.rank(), "{} cannot index {}", indices.ty(), x.ty());
    let indices = indices.fit(&[x.split_shape(batch).0, indices.split_shape(batch).1].concat());
    let leading = (0..batch).map(|axis| Ok(n.tracer.count(x.dim(axis), axis, indices.last())));
    leading.chain((0..width).map(|i| resolved(indices.at(indices.last(), i), x.dim(batch + i)))).collect()
}

fn scatter<'g>(n: &Node<'g>, indices: &[Expr<'g>]) -> Result<Expr<'g>> {
    let (x, updates) = (n.input(0), n.input(2));
    let combiner = match (n.choice("reduction", &["none", "add", "mul", "min", "max", "mean"])?, x.dtype()) {
        ("none", _) => Combiner::Replace,
        ("max", _) | ("add", DType::Bool) => Combiner::Max,
        ("min", _) | ("mul", DType::Bool) => Combiner::Min,
        ("add", _) => Combiner::Add,
        ("mul", _) => Combiner::Mul,
        (_, dtype) => {
            let sum = |x: Expr<'g>, updates| x.scatter(Combiner::Add, updates, indices);
            let [x, updates] = [x, updates].map(|x| if dtype.is_float() { x.wide() } else { x.cast(DType::I64) });
            let (total, count) =
                (sum(x, updates), sum(x.like(1).broadcast(x.shape()), x.like(1).broadcast(updates.shape())));
            return Ok((if dtype.is_float() { total } else { total - total.modulo(count) } / count).cast(dtype));
        }
    };
    Ok(x.scatter(combiner, updates, indices))
}

fn tensor_scatter<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (cache, update) = (n.input(0), n.input(1));
    let axis = n.axis(-2, cache.rank())?;
    require!(axis > 0, "it cannot write along the batch axis");
    let mut indices: Vec<_> = (0..=axis).map(|other| n.tracer.count(update.dim(other), other, axis + 1)).collect();
    indices[axis] = super::plus(indices[axis], n.optional(2).map(|start| start.index().along(0, axis + 1)));
    if n.choice("mode", &["linear", "circular"])? == "circular" {
        indices[axis] = indices[axis].modulo(cache.dim(axis));
    } else {
        indices[axis] = checked(indices[axis], cache.dim(axis))?;
    }
    Ok(cache.scatter(Combiner::Replace, update, &indices))
}

fn one_hot<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (indices, depth, values) = (n.input(0).index(), n.input(1).size()?, n.input(2).flatten().fit(&[2.into()]));
    let axis = n.axis(-1, indices.rank() + 1)?;
    let indices = if n.version >= 11 { indices.lt(0).select(indices + depth.clone(), indices) } else { indices };
    let hit = indices.unsqueeze(axis).eq(n.tracer.count(depth, axis, indices.rank() + 1));
    Ok(hit.select(values.at(0, 1), values.at(0, 0)))
}
