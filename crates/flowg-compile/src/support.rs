//! Refuses, all at once and before any kernel is written, what the templates cannot express.

use flowg_ir::{Combiner, Dim, FunctionGraph, Node, Op, Type};

use crate::kernel::register;
use crate::{Error, Target, tuning};

/// The most causes that one error lists.
const LISTED: usize = 20;

/// One workgroup sorts a line, and must end before a driver takes it for hung.
const LONGEST_SORT: i64 = 1 << 22;

pub(crate) fn check_target(target: &Target) -> Result<(), Error> {
    let sound = target.subgroup.is_power_of_two()
        && target.subgroup <= 128
        && target.max_threads >= 128
        && target.shared_bytes >= 16 << 10
        && (1..=4096).contains(&target.compute_units);
    let cause =
        if sound { tuning::fault(&target.tuning) } else { Some("its limits are not those of a Vulkan device".into()) };
    cause.map_or(Ok(()), |cause| Err(Error::Unsupported(vec![format!("target: {cause}")])))
}

fn type_fault(ty: &Type) -> Option<String> {
    let too_long = |dim: &Dim| dim.as_const().is_some_and(|n| n > i32::MAX.into());
    if register(ty.dtype()).is_none() {
        Some(format!("{} does not run on a GPU", ty.dtype()))
    } else if ty.shape().iter().any(too_long) {
        Some(format!("{ty} has an axis of 2^31 elements or more"))
    } else {
        None
    }
}

fn node_fault(graph: &FunctionGraph, node: &Node) -> Option<String> {
    match node.op() {
        Op::Scatter(combiner) if *combiner != Combiner::Replace && graph.ty(node.operands()[0]).dtype().bytes() > 4 => {
            Some("a GPU combines only updates of up to 32 bits".into())
        }
        Op::Sort { axis, .. } if graph.ty(node.operands()[0]).shape()[*axis].as_const() > Some(LONGEST_SORT) => {
            Some(format!("a GPU sorts lines of up to {LONGEST_SORT} elements"))
        }
        _ => node.results().iter().find_map(|&result| type_fault(graph.ty(result))),
    }
}

pub(crate) fn check_graphs(graphs: &[FunctionGraph]) -> Result<(), Error> {
    let mut faults = Vec::new();
    for graph in graphs {
        let mut note = |place: String, cause: Option<String>| {
            faults.extend(cause.map(|cause| format!("function {:?}: {place}: {cause}", graph.name())));
        };
        for (name, input) in graph.inputs() {
            note(format!("input {name:?}"), type_fault(graph.ty(*input)));
        }
        for node in graph.nodes() {
            if let cause @ Some(_) = node_fault(graph, node) {
                note(format!("node {:?} ({})", node.origin(), node.op().name()), cause);
            }
        }
    }
    if faults.len() > LISTED {
        let more = faults.split_off(LISTED).len();
        faults.push(format!("and {more} more"));
    }
    if faults.is_empty() { Ok(()) } else { Err(Error::Unsupported(faults)) }
}
