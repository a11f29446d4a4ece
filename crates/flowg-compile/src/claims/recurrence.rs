//! Finds the recurrences that can update their state in place.

use flowg_ir::{Dim, FunctionGraph, Op, Uses};

/// The longest line of the state.
const MAX_DEPTH: i64 = 256;

/// Whether a node is a recurrence whose last state only replaces its first, in the very next node.
pub(crate) fn is_in_place(graph: &FunctionGraph, uses: &Uses, number: usize) -> bool {
    let [scan, assign, ..] = &graph.nodes()[number..] else { return false };
    scan.op().is_recurrence()
        && *assign.op() == Op::Assign
        && assign.operands() == [scan.operands()[0], scan.results()[0]]
        && !scan.operands()[1..].contains(&scan.operands()[0])
        && uses.has_one_user(scan.results()[0])
        && fits_registers(graph.ty(scan.operands()[0]).shape(), graph.ty(scan.operands()[3]).shape())
}

/// Whether the recurrence template takes a state and a `b` of these shapes.
fn fits_registers(state: &[Dim], b: &[Dim]) -> bool {
    [&state[1], &state[2], &state[3], &b[1]].iter().all(|dim| dim.as_const() > Some(0))
        && state[3].as_const() <= Some(MAX_DEPTH)
        && (&state[1] * &state[2]).as_const() <= Some(i32::MAX.into())
}
