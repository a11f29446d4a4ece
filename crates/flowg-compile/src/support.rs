//! Refuses, all at once and before any kernel is written, what the templates cannot express.

use flowg_ir::{Combiner, DType, Dim, FunctionGraph, Node, Op, Type};

use crate::element::{Code, Step};
use crate::kernel::register;
use crate::outline::{Block, Outline};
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

/// Names a node by its origin or, if it has none, by what it gives.
pub(crate) fn place(graph: &FunctionGraph, number: usize) -> String {
    let (function, node) = (graph.name(), &graph.nodes()[number]);
    let op =
        if let Op::Custom(custom) = node.op() { &format!("custom op {:?}", custom.name()) } else { node.op().name() };
    match node.origin() {
        "" => format!("function {function:?}: the {op} that gives {}", graph.ty(node.results()[0])),
        origin => format!("function {function:?}: node {origin:?} ({op})"),
    }
}

fn type_fault(ty: &Type) -> Option<String> {
    let too_long = |dim: &Dim| dim.as_const().is_some_and(|n| n > i32::MAX.into());
    if register(ty.dtype()).is_none() {
        Some(format!("{} does not run on a GPU or in WebAssembly", ty.dtype()))
    } else if ty.shape().iter().any(too_long) {
        Some(format!("{ty} has an axis of 2^31 elements or more"))
    } else {
        None
    }
}

fn node_fault(graph: &FunctionGraph, node: &Node) -> Option<String> {
    match node.op() {
        Op::Scatter(combiner) => update_fault(*combiner, graph.ty(node.operands()[0]).dtype()),
        _ => None,
    }
    .or_else(|| node.results().iter().find_map(|&result| type_fault(graph.ty(result))))
}

/// Why a GPU cannot compute a node, even in a function of its own.
pub fn node_refusal(graph: &FunctionGraph, node: &Node) -> Option<String> {
    let inner = |body: &flowg_ir::Body| body.nodes().iter().find_map(|node| node_refusal(body, node));
    let operands = || node.operands().iter().find_map(|&operand| type_fault(graph.ty(operand)));
    node_fault(graph, node).or_else(operands).or_else(|| node.op().bodies().iter().find_map(inner))
}

fn update_fault(combiner: Combiner, dtype: DType) -> Option<String> {
    (combiner != Combiner::Replace && dtype.bytes() > 4).then(|| "a GPU combines only updates of up to 32 bits".into())
}

fn code_fault(code: &Code) -> Option<String> {
    let mut fault = None;
    Step::walk(&code.steps, &mut |step| {
        fault = fault.take().or_else(|| match step {
            Step::Update { value, how, .. } => update_fault(*how, code.types[value.0]),
            _ => type_fault(&Type::scalar(code.types[step.defines()?.0])),
        });
    });
    fault
}

pub(crate) fn check_outline(outline: &Outline) -> Result<(), Error> {
    let mut faults = Vec::new();
    for routine in &outline.routines {
        for input in &routine.inputs {
            let fault = |cause| format!("function {:?}: input {:?}: {cause}", routine.name, input.name);
            faults.extend(type_fault(&Type::new(input.dtype, &input.shape)).map(fault));
        }
        for Block { graph, tasks, .. } in &routine.blocks {
            for group in tasks.iter().map(|task| &task.group) {
                let fault = |cause| format!("{}: {cause}", place(graph, group.branches[0].sink.node()));
                faults.extend(group.code.as_deref().and_then(code_fault).map(fault));
            }
            for (number, node) in graph.nodes().iter().enumerate() {
                faults.extend(node_fault(graph, node).map(|cause| format!("{}: {cause}", place(graph, number))));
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
