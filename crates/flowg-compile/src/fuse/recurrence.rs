//! Finds the selective scans that can update their state in place.

use flowg_ir::{FunctionGraph, Op};

use super::Uses;
use crate::templates::claims_recurrence;

/// Whether a node is a selective scan whose last state only replaces its first, in the very next node.
pub(crate) fn is_in_place(graph: &FunctionGraph, uses: &Uses, number: usize) -> bool {
    let [scan, assign, ..] = &graph.nodes()[number..] else { return false };
    *scan.op() == Op::SelectiveScan
        && *assign.op() == Op::Assign
        && assign.operands() == [scan.operands()[0], scan.results()[0]]
        && !scan.operands()[1..].contains(&scan.operands()[0])
        && uses.users(scan.results()[0]) == [number + 1]
        && !uses.is_output(scan.results()[0])
        && claims_recurrence(graph.ty(scan.operands()[0]).shape(), graph.ty(scan.operands()[3]).shape())
}
