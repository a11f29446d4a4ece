//! Branches and loops. A branch is chosen and a loop unrolled at import, so conditions are demands on their values.

use flowg_ir::DType;
use onnx_protobuf::GraphProto;

use super::{Expr, Item, Node, Operator, Result, items, unrolled};
use crate::error::{refuse, require};
use crate::onnx::node::axis_of;
use crate::onnx::tensors::Element;

pub(super) const OPERATORS: &[Operator] = &[
    items("If", "then_branch else_branch", |n| {
        n.run(n.graph(if n.input(0).int()? != 0 { "then_branch" } else { "else_branch" })?, vec![])
    }),
    items("Loop", "body", repeat),
    items(
        "Scan",
        "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
        |n| if n.version < 9 { scan_batches(n) } else { scan(n, &n.items, "scan_input_directions") },
    ),
];

/// The values that each turn gave for output `index` of the body, along a new axis.
fn stacked<'g>(n: &Node<'g>, body: &GraphProto, index: usize, turns: &[Expr<'g>], axis: i64) -> Result<Item<'g>> {
    if let Some(first) = turns.first() {
        return Ok(Item::Tensor(n.draft.stack(turns, axis_of(axis, first.rank() + 1)?)));
    }
    let declared = body.output[index].type_.tensor_type();
    let Ok(element) = Element::from_code(declared.elem_type.into()) else {
        refuse!(Unsupported, "it takes no turn, and output {index} of its body declares no type");
    };
    let mut shape: Vec<_> = declared.shape.dim.iter().map(|dim| dim.dim_value()).collect();
    shape.insert(axis_of(axis, shape.len() + 1)?, 0);
    Ok(Item::new(element, n.draft.zeros(element.storage(), shape)))
}

fn collect<'g>(lists: &mut [Vec<Expr<'g>>], results: Vec<Item<'g>>) -> Result<()> {
    lists.iter_mut().zip(results).try_for_each(|(list, item)| item.tensor().map(|x| list.push(x)))
}

fn repeat<'g>(n: &Node<'g>) -> Result<Vec<Item<'g>>> {
    let (body, limit) = (n.graph("body")?, n.optional(0).map_or(Ok(i64::MAX), Expr::int)?);
    let mut carried: Vec<_> = n.items.iter().skip(2).cloned().collect();
    let mut condition = n.optional(1).unwrap_or_else(|| n.draft.literal(1, DType::Bool));
    let first_list = 1 + carried.len();
    require!(body.output.len() >= first_list, "its body must give a condition and {} values", carried.len());
    let mut lists = vec![Vec::new(); body.output.len() - first_list];
    for turn in 0..limit {
        if condition.int()? == 0 {
            break;
        }
        unrolled(n, &(turn + 1).into())?;
        let counters = [n.draft.literal(turn, DType::I64), condition].map(Item::Tensor);
        carried = n.run(body, counters.into_iter().chain(carried).collect())?;
        collect(&mut lists, carried.split_off(first_list))?;
        let next = carried.remove(0).tensor()?;
        // With a count and no condition, the standard ignores the body's.
        condition = if n.has(1) || !n.has(0) { next } else { condition };
    }
    for (index, turns) in lists.iter().enumerate() {
        carried.push(stacked(n, body, first_list + index, turns, 0)?);
    }
    Ok(carried)
}

fn scan<'g>(n: &Node<'g>, inputs: &[Item<'g>], directions: &str) -> Result<Vec<Item<'g>>> {
    let (body, scanned) = (n.graph("body")?, n.positive("num_scan_inputs", None)? as usize);
    require!(scanned <= inputs.len(), "it has fewer than {scanned} inputs");
    let (mut carried, states) = (inputs[..inputs.len() - scanned].to_vec(), inputs.len() - scanned);
    require!(body.output.len() >= states, "its body must give {states} states");
    let setting = |name: &str, index: usize| n.ints(name).and_then(|values| values.get(index).copied()).unwrap_or(0);
    let mut sources = Vec::new();
    for (index, item) in inputs[states..].iter().enumerate() {
        let x = item.tensor()?;
        let x = x.move_axis(axis_of(setting("scan_input_axes", index), x.rank())?, 0);
        sources.push(if setting(directions, index) != 0 { x.reverse(0) } else { x });
    }
    let length = sources[0].dim(0);
    require!(sources.iter().all(|x| n.draft.assume_equal(&x.dim(0), &length)), "its inputs differ in length");
    let mut lists = vec![Vec::new(); body.output.len() - states];
    for turn in 0..unrolled(n, &length)? {
        carried.extend(sources.iter().map(|x| Item::Tensor(x.at(0, turn))));
        carried = n.run(body, carried)?;
        collect(&mut lists, carried.split_off(states))?;
    }
    for (index, turns) in lists.iter_mut().enumerate() {
        if setting("scan_output_directions", index) != 0 {
            turns.reverse();
        }
        carried.push(stacked(n, body, states + index, turns, setting("scan_output_axes", index))?);
    }
    Ok(carried)
}

/// Version 8, in which every input and output has a batch axis.
fn scan_batches<'g>(n: &Node<'g>) -> Result<Vec<Item<'g>>> {
    if n.has(0) {
        refuse!(Unsupported, "sequence lengths are not supported at version 8");
    }
    let mut lists = vec![Vec::new(); n.graph("body")?.output.len()];
    for batch in 0..unrolled(n, &n.input(1).dim(0))? {
        let inputs: Vec<_> = (1..n.items.len()).map(|index| Item::Tensor(n.input(index).at(0, batch))).collect();
        collect(&mut lists, scan(n, &inputs, "directions")?)?;
    }
    Ok(lists.iter().map(|batches| Item::Tensor(n.draft.stack(batches, 0))).collect())
}
