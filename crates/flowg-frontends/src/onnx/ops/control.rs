//! Branches and loops. What is known at import is settled there, and the rest is left to the device.

use flowg_ir::DType;
use onnx_protobuf::GraphProto;

use super::iteration::{Iteration, Repetition, as_items, tensors};
use super::{Expr, Item, Node, Operator, Result, items, unrolled};
use crate::error::{Fault, refuse, require};
use crate::formula::axis_of;
use crate::onnx::tensors::Element;

pub(super) const OPERATORS: &[Operator] = &[
    items("If", "then_branch else_branch", branch),
    items("Loop", "body", repeat),
    items(
        "Scan",
        "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions",
        |n| if n.version < 9 { scan_batches(n) } else { scan(n, &n.items, "scan_input_directions") },
    ),
];

fn branch<'g>(n: &Node<'g>) -> Result<Vec<Item<'g>>> {
    let run = |holds: bool| n.run(n.graph(if holds { "then_branch" } else { "else_branch" })?, vec![]);
    match n.input(0).int() {
        Err(Fault::Undetermined(_)) => {
            n.tracer.branch(n.input(0).scalar().cast(DType::Bool), |holds| tensors(&run(holds)?)).map(as_items)
        }
        holds => run(holds? != 0),
    }
}

/// The values that the iterations gave for output `index` of the body, with their axis in its place.
fn listed<'g>(n: &Node<'g>, body: &GraphProto, index: usize, list: Option<Expr<'g>>, axis: i64) -> Result<Item<'g>> {
    if let Some(list) = list {
        return Ok(Item::Tensor(list.move_axis(0, axis_of(axis, list.rank())?)));
    }
    let declared = body.output[index].type_.tensor_type();
    let Ok(element) = Element::from_code(declared.elem_type.into()) else {
        refuse!(Unsupported, "it takes no iteration, and output {index} of its body declares no type");
    };
    let mut shape: Vec<_> = declared.shape.dim.iter().map(|dim| dim.dim_value()).collect();
    shape.insert(axis_of(axis, shape.len() + 1)?, 0);
    Ok(Item::new(element, n.tracer.zeros(element.storage(), shape)))
}

fn repeat<'g>(n: &Node<'g>) -> Result<Vec<Item<'g>>> {
    let (body, carried) = (n.graph("body")?, n.items.iter().skip(2).cloned().collect::<Vec<_>>());
    let first_list = 1 + carried.len();
    require!(body.output.len() >= first_list, "its body must give a condition and {} values", carried.len());
    // A count that only a run can tell becomes a part of the condition.
    let (limit, count) = match n.optional(0).map(Expr::size).transpose() {
        Err(Fault::Undetermined(_)) => (None, Some(n.input(0).scalar().index())),
        limit => (limit?, None),
    };
    let allows = |number: Expr<'g>, wish: Option<Expr<'g>>| {
        count.map(|count| number.lt(count)).into_iter().chain(wish.map(Expr::scalar)).reduce(|a, b| a & b)
    };
    let iteration = |number: Expr<'g>, carried: Vec<Item<'g>>| {
        let holds = n.tracer.literal(1, DType::Bool).with_rank(n.optional(1).map_or(0, Expr::rank));
        let mut carried =
            n.run(body, as_items([number.cast(DType::I64), holds]).into_iter().chain(carried).collect())?;
        let listed = tensors(&carried.split_off(first_list))?;
        // With a count and no condition, the standard ignores the body's.
        let wish = Some(carried.remove(0).tensor()?).filter(|_| n.has(1) || !n.has(0));
        Ok(Iteration { again: allows(number + 1, wish), carried, listed })
    };
    let start = allows(n.tracer.literal(0, DType::I32), n.optional(1));
    let (mut results, lists) = Repetition { limit, start, carried, iteration: &iteration }.run(n)?;
    for index in first_list..body.output.len() {
        results.push(listed(n, body, index, lists.get(index - first_list).copied(), 0)?);
    }
    Ok(results)
}

fn scan<'g>(n: &Node<'g>, inputs: &[Item<'g>], directions: &str) -> Result<Vec<Item<'g>>> {
    let (body, scanned) = (n.graph("body")?, n.positive("num_scan_inputs", None)? as usize);
    require!(scanned <= inputs.len(), "it has fewer than {scanned} inputs");
    let (carried, states) = (inputs[..inputs.len() - scanned].to_vec(), inputs.len() - scanned);
    require!(body.output.len() >= states, "its body must give {states} states");
    let setting = |name: &str, index: usize| n.ints(name).and_then(|values| values.get(index).copied()).unwrap_or(0);
    let mut sources = Vec::new();
    for (index, item) in inputs[states..].iter().enumerate() {
        let x = item.tensor()?;
        let x = x.move_axis(axis_of(setting("scan_input_axes", index), x.rank())?, 0);
        sources.push(if setting(directions, index) != 0 { x.reverse(0) } else { x });
    }
    let length = sources[0].dim(0);
    require!(sources.iter().all(|x| n.tracer.assume_equal(&x.dim(0), &length)), "its inputs differ in length");
    let iteration = |number: Expr<'g>, mut carried: Vec<Item<'g>>| {
        carried.extend(as_items(sources.iter().map(|x| x.gather(&[number]))));
        let mut carried = n.run(body, carried)?;
        Ok(Iteration { again: None, listed: tensors(&carried.split_off(states))?, carried })
    };
    let (mut results, lists) =
        Repetition { limit: Some(length), start: None, carried, iteration: &iteration }.run(n)?;
    for index in 0..body.output.len() - states {
        let reverses = setting("scan_output_directions", index) != 0;
        let list = lists.get(index).map(|list| if reverses { list.reverse(0) } else { *list });
        results.push(listed(n, body, states + index, list, setting("scan_output_axes", index))?);
    }
    Ok(results)
}

/// Version 8, in which every input and output has a batch axis.
fn scan_batches<'g>(n: &Node<'g>) -> Result<Vec<Item<'g>>> {
    if n.has(0) {
        refuse!(Unsupported, "sequence lengths are not supported at version 8");
    }
    let mut lists = vec![Vec::new(); n.graph("body")?.output.len()];
    for batch in 0..unrolled(n, &n.input(1).dim(0))? {
        let inputs: Vec<_> = (1..n.items.len()).map(|index| Item::Tensor(n.input(index).at(0, batch))).collect();
        lists.iter_mut().zip(tensors(&scan(n, &inputs, "directions")?)?).for_each(|(list, x)| list.push(x));
    }
    Ok(lists.iter().map(|batches| Item::Tensor(n.tracer.stack(batches, 0))).collect())
}
