//! Refuses, all at once and before any kernel is written, what the templates cannot express.

use flowg_ir::{Combiner, DType, Dim, FunctionGraph, Node, Op, Type};

use crate::element::{Code, Step};
use crate::error::place;
use crate::schedule::{Block, Schedule};
use crate::{Error, Target, tuning};

/// The most causes that one error lists.
const LISTED: usize = 20;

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

fn type_fault(ty: &Type, target: &Target) -> Option<String> {
    let too_long = |dim: &Dim| dim.as_const().is_some_and(|n| n > i32::MAX.into());
    if ty.dtype() == DType::F64 && !target.float64 {
        Some("this device has no f64; use `--device auto` or `cpu`, or cast the values to f32".into())
    } else if ty.shape().iter().any(too_long) {
        Some(format!("{ty} has an axis of 2^31 elements or more"))
    } else {
        None
    }
}

fn node_fault(graph: &FunctionGraph, node: &Node, target: &Target) -> Option<String> {
    match node.op() {
        Op::Scatter(combiner) => update_fault(*combiner, graph.ty(node.operands()[0]).dtype(), target),
        _ => None,
    }
    .or_else(|| node.results().iter().find_map(|&result| type_fault(graph.ty(result), target)))
}

/// Why a target cannot compute a node, even in a function of its own.
pub fn node_refusal(graph: &FunctionGraph, node: &Node, target: &Target) -> Option<String> {
    let inner = |body: &flowg_ir::Body| body.nodes().iter().find_map(|node| node_refusal(body, node, target));
    let operands = || node.operands().iter().find_map(|&operand| type_fault(graph.ty(operand), target));
    node_fault(graph, node, target).or_else(operands).or_else(|| node.op().bodies().iter().find_map(inner))
}

fn update_fault(combiner: Combiner, dtype: DType, target: &Target) -> Option<String> {
    let needs_exchange = combiner != Combiner::Replace && (combiner != Combiner::Add || dtype.is_float());
    (needs_exchange && dtype.bytes() > 4 && !target.atomics64).then(|| {
        format!("this device has no 64-bit atomics, which a scatter of {dtype} needs; use `--device auto` or `cpu`")
    })
}

fn code_fault(code: &Code, target: &Target) -> Option<String> {
    let mut fault = None;
    Step::walk(&code.steps, &mut |step| {
        fault = fault.take().or_else(|| match step {
            Step::Update { value, how, .. } => update_fault(*how, code.types[value.0], target),
            _ => type_fault(&Type::scalar(code.types[step.defines()?.0]), target),
        });
    });
    fault
}

pub(crate) fn check_schedule(schedule: &Schedule, target: &Target) -> Result<(), Error> {
    let mut faults = Vec::new();
    for routine in &schedule.routines {
        for input in &routine.inputs {
            let fault = |cause| format!("function {:?}: input {:?}: {cause}", routine.name, input.name);
            faults.extend(type_fault(&Type::new(input.dtype, &input.shape), target).map(fault));
        }
        for Block { graph, tasks, .. } in &routine.blocks {
            for group in tasks.iter().map(|task| &task.group) {
                let fault = |cause| format!("{}: {cause}", place(graph, group.branches[0].sink.node()));
                faults.extend(group.code.as_deref().and_then(|code| code_fault(code, target)).map(fault));
            }
            for (number, node) in graph.nodes().iter().enumerate() {
                let fault = |cause| format!("{}: {cause}", place(graph, number));
                faults.extend(node_fault(graph, node, target).map(fault));
            }
        }
    }
    faults.dedup();
    if faults.len() > LISTED {
        let more = faults.split_off(LISTED).len();
        faults.push(format!("and {more} more"));
    }
    if faults.is_empty() { Ok(()) } else { Err(Error::Unsupported(faults)) }
}
