//! Sequences and optionals. Their structure exists only at import; the graph holds their tensors.

use std::rc::Rc;

use flowg_ir::{DType, Dim};

use super::{Expr, Item, Node, Operator, Result, items, one, unrolled};
use crate::error::require;
use crate::formula::axis_of;
use crate::formula::slice::parts;

pub(super) const OPERATORS: &[Operator] = &[
    items("SequenceEmpty", "dtype", |_| sequence(vec![])),
    items("SequenceConstruct", "", |n| sequence(n.inputs())),
    one("SequenceLength", "", |n| Ok(n.tracer.size(&n.sequence(0)?.len().into(), DType::I64))),
    one("SequenceAt", "", |n| Ok(n.sequence(0)?[position(n, 1, 0)?])),
    items("SequenceInsert", "", |n| edit(n, position(n, 2, 1)?, |tensors, at| tensors.insert(at, n.input(1)))),
    items("SequenceErase", "", |n| edit(n, position(n, 1, 0)?, |tensors, at| _ = tensors.remove(at))),
    items("SplitToSequence", "axis keepdims", split),
    one("ConcatFromSequence", "axis new_axis", concat),
    items("SequenceMap", "body", map),
    items("Optional", "type", |n| Ok(vec![n.item(0)])),
    one("OptionalHasElement", "", |n| Ok(n.tracer.literal(n.has(0), DType::Bool))),
    items("OptionalGetElement", "", |n| {
        require!(n.has(0), "the optional is empty");
        Ok(vec![n.item(0)])
    }),
];

fn sequence(tensors: Vec<Expr<'_>>) -> Result<Vec<Item<'_>>> {
    Ok(vec![Item::Sequence(Rc::new(tensors))])
}

/// The place that input `index` names, or else the last one. `beyond` places may follow the last tensor.
fn position(n: &Node<'_>, index: usize, beyond: i64) -> Result<usize> {
    let length = n.sequence(0)?.len() as i64;
    let at = n.optional(index).map_or(Ok(length + beyond - 1), Expr::int)?;
    require!((-length..length + beyond).contains(&at), "a sequence of {length} has no position {at}");
    Ok(if at < 0 { at + length } else { at } as usize)
}

fn edit<'g>(n: &Node<'g>, at: usize, change: impl FnOnce(&mut Vec<Expr<'g>>, usize)) -> Result<Vec<Item<'g>>> {
    let mut tensors = n.sequence(0)?.to_vec();
    change(&mut tensors, at);
    sequence(tensors)
}

fn split<'g>(n: &Node<'g>) -> Result<Vec<Item<'g>>> {
    let (x, axis) = (n.input(0), n.axis(0, n.input(0).rank())?);
    let each = match n.optional(1) {
        Some(lengths) if lengths.rank() > 0 => return sequence(parts(x, axis, &lengths.sizes()?)?),
        each => each.map_or(Ok(1), Expr::int)?,
    };
    require!(each > 0, "parts cannot have length {each}");
    let count = unrolled(n, &x.dim(axis).ceil_div(&each.into()))?;
    let lengths: Vec<_> =
        (0..count as i64).map(|i| (x.dim(axis) - Dim::from(each) * i).minimum(&each.into())).collect();
    let squeezed = !n.has(1) && n.int("keepdims", 1) == 0;
    sequence(
        parts(x, axis, &lengths)?.into_iter().map(|part| if squeezed { part.squeeze(axis) } else { part }).collect(),
    )
}

fn concat<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (tensors, new_axis) = (n.sequence(0)?, n.flag("new_axis"));
    require!(!tensors.is_empty(), "the sequence is empty");
    let axis = axis_of(n.required_int("axis")?, tensors[0].rank() + usize::from(new_axis))?;
    Ok(if new_axis { n.tracer.stack(&tensors, axis) } else { n.tracer.concat(&tensors, axis) })
}

fn map<'g>(n: &Node<'g>) -> Result<Vec<Item<'g>>> {
    let (body, length) = (n.graph("body")?, n.sequence(0)?.len());
    let uneven = n.items.iter().any(|item| matches!(item, Item::Sequence(tensors) if tensors.len() != length));
    require!(!uneven, "its sequences differ in length");
    let mut lists = vec![Vec::new(); body.output.len()];
    for index in 0..length {
        let member = |item: &Item<'g>| {
            if let Item::Sequence(tensors) = item { Item::Tensor(tensors[index]) } else { item.clone() }
        };
        for (list, result) in lists.iter_mut().zip(n.run(body, n.items.iter().map(member).collect())?) {
            list.push(result.tensor()?);
        }
    }
    Ok(lists.into_iter().map(|list| Item::Sequence(Rc::new(list))).collect())
}
