//! Gathers and scatters.

use flowg_ir::ReduceOp::Sum;
use flowg_ir::{Combiner, DType};

use super::{Call, Expr, Operator, Result, many, one, view};
use crate::error::{refuse, require};
use crate::formula::index::{checked, counts, resolved};
use crate::formula::search::{true_at, unravel};

pub(super) const OPERATORS: &[Operator] = &[
    one("embedding", |c| Ok(c.x().gather(&[checked(c.tensor("indices"), c.x().dim(0))?]))),
    many("embedding_bag _embedding_bag _embedding_bag_forward_only", embedding_bag),
    one("index_select", |c| {
        let axis = c.axis("dim", 0, c.x())?;
        Ok(c.x().take(axis, checked(c.tensor("index").flatten(), c.x().dim(axis))?))
    }),
    one("gather", |c| Ok(c.x().gather(&element_indices(c)?))),
    one("index _unsafe_index", |c| Ok(Indexed::of(c)?.read())),
    one("index_put _unsafe_index_put", put),
    one("scatter", |c| scatter(c, c.text("reduce", "replace"), &element_indices(c)?)),
    one("scatter_add", |c| scatter(c, "sum", &element_indices(c)?)),
    one("scatter_reduce", |c| scatter(c, c.text("reduce", ""), &element_indices(c)?)),
    one("index_add", |c| rows(c, Combiner::Add)),
    one("index_copy index_fill", |c| rows(c, Combiner::Replace)),
    one("slice_scatter", |c| through(c, view::slice)),
    one("select_scatter", |c| through(c, view::select)),
    one("diagonal_scatter", |c| through(c, view::diagonal)),
    one("masked_scatter", masked_scatter),
    one("masked_select", |c| {
        let both = c.tracer.broadcast_together(&[c.x(), c.nth(1)]);
        Ok(both[0].flatten().gather(&[true_at(both[1].flatten())?]))
    }),
    one("nonzero", |c| Ok(c.tracer.stack(&coordinates(c.x().with_rank(1))?, 1).slice(1, 0, c.x().rank()))),
    one("one_hot", |c| {
        let classes = c.size("num_classes");
        Ok(checked(c.x(), classes.clone())?.unsqueeze(c.x().rank()).eq(c.tracer.count(classes, 0, 1)))
    }),
];

/// The coordinates of the elements that are not zero.
fn coordinates(mask: Expr<'_>) -> Result<Vec<Expr<'_>>> {
    Ok(unravel(true_at(mask.flatten().cast(DType::Bool))?, mask))
}

fn element_indices<'g>(c: &Call<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (x, indices, axis) = (c.x(), c.tensor("index"), c.axis("dim", 0, c.x())?);
    let inside = |other| other == axis || c.tracer.assume(&(x.dim(other) - indices.dim(other)));
    require!(indices.rank() == x.rank() && (0..x.rank()).all(inside), "{} cannot index {}", indices.ty(), x.ty());
    Ok(checked(indices, x.dim(axis))?.coordinates(axis))
}

/// NumPy's indexing by tensors, with the indexed axes moved to the front.
struct Indexed<'g> {
    x: Expr<'g>,
    order: Vec<usize>,
    /// They have one shape.
    indices: Vec<Expr<'g>>,
    /// Where the axes of the indices stand in the result: in place of the indexed ones if those are adjacent.
    place: usize,
}

impl<'g> Indexed<'g> {
    fn of(c: &Call<'_, 'g>) -> Result<Self> {
        let (x, mut each) = (c.x(), Vec::new());
        for item in c.items("indices") {
            match item.value() {
                Some(mask) if matches!(mask.dtype(), DType::Bool | DType::U8) => {
                    each.extend(coordinates(mask)?.into_iter().map(Some));
                }
                index => each.push(index.map(|index| resolved(index, x.dim(each.len()))).transpose()?),
            }
        }
        let mut order: Vec<_> = (0..each.len()).filter(|&axis| each[axis].is_some()).collect();
        require!(each.len() <= x.rank() && !order.is_empty(), "its indices do not suit {}", x.ty());
        let place = if order[order.len() - 1] - order[0] < order.len() { order[0] } else { 0 };
        order.extend((0..x.rank()).filter(|&axis| each.get(axis).is_none_or(Option::is_none)));
        let indices = c.tracer.broadcast_together(&Vec::from_iter(each.into_iter().flatten()));
        Ok(Self { x: x.transpose(order.iter().copied()), order, indices, place })
    }

    /// The axes of a gather's result, in the order of NumPy's.
    fn placed(&self) -> Vec<usize> {
        let added = self.indices[0].rank();
        let rank = self.x.rank() + added - self.indices.len();
        (added..added + self.place).chain(0..added).chain(added + self.place..rank).collect()
    }

    fn read(&self) -> Expr<'g> {
        self.x.gather(&self.indices).transpose(self.placed())
    }
}

fn inverse(order: &[usize]) -> Vec<usize> {
    let mut places = Vec::from_iter(0..order.len());
    places.sort_by_key(|&place| order[place]);
    places
}

fn put<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (x, values, accumulates) = (c.x(), c.tensor("values").cast(c.x().dtype()), c.flag("accumulate", false));
    if let [item] = &c.items("indices")[..]
        && let Some(mask) = item.value().filter(|mask| mask.dtype() == DType::Bool)
        && values.rank() == 0
        && !accumulates
    {
        return Ok(mask.along(0, x.rank()).select(values, x));
    }
    let indexed = Indexed::of(c)?;
    let (shape, combiner) = (indexed.read().shape(), if accumulates { Combiner::Add } else { Combiner::Replace });
    let values = values.regroup(0..values.rank().saturating_sub(shape.len()), vec![]).broadcast(shape);
    let merged = indexed.x.scatter(combiner, values.transpose(inverse(&indexed.placed())), &indexed.indices);
    Ok(merged.transpose(inverse(&indexed.order)))
}

fn scatter<'g>(c: &Call<'_, 'g>, reduction: &str, indices: &[Expr<'g>]) -> Result<Expr<'g>> {
    let (x, shape) = (c.input(), c.tensor("index").shape());
    let updates = match c.maybe_operand("src").filter(|source| source.rank() > 0) {
        Some(source) => shape.iter().enumerate().fold(source, |source, (axis, length)| source.slice(axis, 0, length)),
        None => c.maybe_operand("src").unwrap_or_else(|| c.operand("value")).broadcast(&shape),
    };
    let combiner = match reduction {
        "replace" => Combiner::Replace,
        "sum" | "add" | "mean" => Combiner::Add,
        "prod" | "multiply" => Combiner::Mul,
        "amax" => Combiner::Max,
        "amin" => Combiner::Min,
        other => refuse!(Malformed, "{other:?} is no reduction"),
    };
    let (includes, spread) = (c.flag("include_self", true), |value: i32| x.like(value).broadcast(&shape));
    // Without the target's own value, any one update can stand for the identity of a minimum or a maximum.
    let start = match combiner {
        _ if includes => x,
        Combiner::Add | Combiner::Mul => {
            x.scatter(Combiner::Replace, spread((combiner == Combiner::Mul).into()), indices)
        }
        _ => x.scatter(Combiner::Replace, updates, indices),
    };
    let merged = start.scatter(combiner, updates, indices);
    if reduction != "mean" {
        return Ok(merged);
    }
    let count = x.like(i32::from(includes)).broadcast(x.shape()).scatter(Combiner::Add, spread(1), indices).max(1);
    Ok(if x.dtype().is_float() { merged / count } else { super::elementwise::floor_divided(merged, count) })
}

/// Merges whole slices of an axis.
fn rows<'g>(c: &Call<'_, 'g>, combiner: Combiner) -> Result<Expr<'g>> {
    let (x, axis) = (c.input(), c.axis("dim", 0, c.x())?);
    let guard = if c.name == "index_fill" { resolved } else { checked };
    let index = guard(c.tensor("index").flatten(), x.dim(axis))?;
    let updates = c.promote(c.nth(3)).broadcast(x.take(axis, index).shape());
    let updates = c.maybe_operand("alpha").map_or(updates, |alpha| updates * alpha);
    Ok(x.move_axis(axis, 0).scatter(combiner, updates.move_axis(axis, 0), &[index]).move_axis(0, axis))
}

/// Replaces what a view holds.
fn through<'g>(c: &Call<'_, 'g>, view: fn(&Call<'_, 'g>, Expr<'g>) -> Result<Expr<'g>>) -> Result<Expr<'g>> {
    let x = c.x();
    let at = view(c, c.tracer.count(x.elements(), 0, 1).reshape(x.shape()))?;
    let source = c.tensor("src").cast(x.dtype()).broadcast(at.shape());
    Ok(if at.ty().shape() == x.shape() {
        source
    } else {
        x.flatten().scatter(Combiner::Replace, source, &[at]).reshape(x.shape())
    })
}

fn masked_scatter<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let both = c.tracer.broadcast_together(&[c.x(), c.nth(1)]);
    let at = (both[1].flatten().cast(DType::I32).scan(Sum, 0) - 1).reshape(both[0].shape());
    c.tracer.require(at.lt(c.tensor("source").elements()), "the source has fewer elements than the mask takes");
    Ok(both[1].select(c.tensor("source").flatten().gather(&[at]), both[0]))
}

fn embedding_bag<'g>(c: &Call<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let (table, indices, offsets) = (
        c.input(),
        checked(c.tensor("indices"), c.x().dim(0))?,
        counts(c.tensor("offsets"), c.tensor("indices").dim(0), "an offset"),
    );
    let bags = offsets.dim(0) - c.int("include_last_offset", 0);
    let starts = c.tracer.zeros(DType::I32, indices.shape()).scatter(
        Combiner::Add,
        offsets.like(1).broadcast(offsets.shape()),
        &[offsets],
    );
    let bag = indices.eq(c.int("padding_idx", -1)).select(indices.like(-1), starts.scan(Sum, 0) - 1);
    let rows = table.gather(&[indices]);
    let rows = c.maybe_operand("per_sample_weights").map_or(rows, |weights| rows * weights.unsqueeze(1));
    let merged = |combiner, start: Expr<'g>, rows: Expr<'g>| {
        start.broadcast([bags.clone(), rows.dim(1)]).scatter(combiner, rows, &[bag])
    };
    let count = merged(Combiner::Add, table.like(0), table.like(1).broadcast([rows.dim(0), 1.into()]));
    Ok(vec![match c.int("mode", 0) {
        0 => merged(Combiner::Add, table.like(0), rows),
        1 => merged(Combiner::Add, table.like(0), rows) / count.max(1),
        _ => count.gt(0).select(merged(Combiner::Max, table.lowest(), rows), 0),
    }])
}
