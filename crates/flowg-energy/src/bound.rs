//! The most energy that a graph's own work can take, for budgets that a compiler checks.

use flowg_compile::schedule::operations;
use flowg_ir::{BinaryOp, CompareOp, Dim, FunctionGraph, Node, Op, Value};

use crate::costs::{DDR_JOULES, F32_JOULES};

/// How many conditions that are joined by `and` are searched for a loop's counter.
const MOST_CONDITIONS: usize = 16;

/// Why a graph's work has no bound.
#[derive(Debug)]
pub enum Unbounded {
    /// Only a run can tell how long the loop with this origin takes.
    Loop(String),
    /// This size has no greatest value.
    Size(Dim),
    /// The kernel with this origin is opaque.
    Kernel(String),
}

/// The greatest value of a size, if it has one.
pub type Most<'a> = &'a dyn Fn(&Dim) -> Option<i64>;

/// The joules of so many operations on single numbers.
pub fn scalar_joules(operations: usize) -> f64 {
    operations as f64 * F32_JOULES
}

/// The joules of a graph's operations and of the bytes that they move, at the prior's prices for a processor. Each loop
/// takes all its iterations, each branch its dearer side, and nothing is fused.
pub fn most_joules(graph: &FunctionGraph, most: Most<'_>) -> Result<f64, Unbounded> {
    graph.nodes().iter().map(|node| of_node(graph, node, most)).sum()
}

fn of_node(graph: &FunctionGraph, node: &Node, most: Most<'_>) -> Result<f64, Unbounded> {
    let number = |size: Dim| most(&size).map(|size| size.max(0) as f64).ok_or(Unbounded::Size(size));
    Ok(match node.op() {
        Op::If([then, otherwise]) => most_joules(then, most)?.max(most_joules(otherwise, most)?),
        Op::While { body, turns } => {
            let iterations = match turns.as_const() {
                Some(0) => counted(graph, node, body).ok_or_else(|| Unbounded::Loop(node.origin().into()))?,
                _ => number(turns.clone())?,
            };
            iterations * most_joules(body, most)?
        }
        Op::Map { shape, body, targets } => {
            let written = number(bytes(graph, &node.results()[*targets..]))?;
            number(shape.iter().product())? * most_joules(body, most)? + written * DDR_JOULES
        }
        Op::Custom(_) => return Err(Unbounded::Kernel(node.origin().into())),
        _ => number(operations(graph, node))? * F32_JOULES + number(moved(graph, node))? * DDR_JOULES,
    })
}

/// Single numbers stay in registers, and one that is spread over a shape is not stored.
fn bytes(graph: &FunctionGraph, values: &[Value]) -> Dim {
    let is_spread = |value: Value| {
        graph
            .producer(value)
            .is_some_and(|x| matches!(x.op(), Op::Broadcast(_)) && graph.ty(x.operands()[0]).rank() == 0)
    };
    values.iter().filter(|&&x| graph.ty(x).rank() > 0 && !is_spread(x)).map(|&x| size(graph, x)).sum()
}

fn size(graph: &FunctionGraph, value: Value) -> Dim {
    graph.ty(value).elements() * graph.ty(value).dtype().bytes() as i64
}

fn moved(graph: &FunctionGraph, node: &Node) -> Dim {
    match node.op() {
        Op::Gather => size(graph, node.results()[0]),
        Op::Scatter(_) | Op::Atomic(_) => size(graph, node.operands()[1]),
        Op::Broadcast(_) | Op::Reshape(_) | Op::Transpose(_) | Op::Slice { .. } => 0.into(),
        _ if node.operands().is_empty() => 0.into(),
        _ => bytes(graph, node.operands()) + bytes(graph, node.results()),
    }
}

fn literal(graph: &FunctionGraph, value: Value) -> Option<i128> {
    match graph.producer(value)?.op() {
        Op::Literal(number, dtype) if dtype.is_integer() && (dtype.is_signed() || number.as_i64() >= 0) => {
            Some(number.as_i64().into())
        }
        _ => None,
    }
}

/// The iterations of a loop that needs an integer to stay short of a known end, and moves it there by a known step.
fn counted(graph: &FunctionGraph, node: &Node, body: &FunctionGraph) -> Option<f64> {
    let mut conditions = vec![body.outputs()[0].1];
    for _ in 0..MOST_CONDITIONS {
        let Some(test) = body.producer(conditions.pop()?) else { continue };
        match test.op() {
            Op::Binary(BinaryOp::And) => conditions.extend(test.operands()),
            Op::Compare(op) if let Some(count) = steps_to_end(graph, node, body, *op, test.operands()) => {
                return Some(count);
            }
            _ => {}
        }
    }
    None
}

fn steps_to_end(
    graph: &FunctionGraph,
    node: &Node,
    body: &FunctionGraph,
    op: CompareOp,
    sides: &[Value],
) -> Option<f64> {
    let (next, end) = (sides[0], literal(body, sides[1])?);
    let place = body.outputs()[1..].iter().position(|(_, output)| *output == next)?;
    let update = body.producer(next).filter(|update| update.operands().first() == Some(&body.inputs()[place].1))?;
    let step = match update.op() {
        Op::Binary(BinaryOp::Add) => literal(body, update.operands()[1])?,
        Op::Binary(BinaryOp::Sub) => -literal(body, update.operands()[1])?,
        _ => return None,
    };
    let last = match op {
        CompareOp::Lt if step > 0 => end - 1,
        CompareOp::Le if step > 0 => end,
        CompareOp::Gt if step < 0 => end + 1,
        CompareOp::Ge if step < 0 => end,
        _ => return None,
    };
    // A counter that wraps round never gets there.
    let (dtype, start) = (body.ty(next).dtype(), literal(graph, node.operands()[1 + place])?);
    let span = 1i128 << (8 * dtype.bytes());
    let low = if dtype.is_signed() { -span / 2 } else { 0 };
    let fits = [last, start].iter().all(|value| (low..low + span).contains(&(value + step)));
    fits.then(|| ((last - start) / step + 1).max(1) as f64)
}
