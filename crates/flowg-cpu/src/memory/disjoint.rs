//! Why the tasks of each kind of phase may run at once.
//!
//! The scheduler never gives a group's result the buffer of a value that the group reads, except state that it updates in
//! place, and a temporary is new for each phase that fills it. So the reasons here concern only what a phase writes.

use crate::phases::attention::Attention;
use crate::phases::doubles::Doubles;
use crate::phases::each::{Clock, Each};
use crate::phases::experts::Experts;
use crate::phases::fold::{Columns, Passes};
use crate::phases::line::Lines;
use crate::phases::matmul::Matmul;
use crate::phases::operand::{Narrow, Quantize};
use crate::phases::radix::Radix;
use crate::phases::recurrence::Recurrence;
use crate::phases::scan::Scan;
use crate::phases::tally::Tally;
use crate::phases::write::{Fill, Scatter};
use crate::weights::Packing;

/// A phase whose tasks keep apart. The borrow checker cannot see that, since a task's share is a tile, or depends on data.
///
/// # Safety
/// Bytes that one task has borrowed from its [`Writer`](super::Writer) must not be read or written in any other way while
/// that borrow lasts: not by another task, and not by the same one through a [`Span`](super::Span).
pub(crate) unsafe trait Disjoint {}

// SAFETY: a task writes the output rows of its own head and queries.
unsafe impl Disjoint for Attention {}
// SAFETY: it has one task, which reads nothing.
unsafe impl Disjoint for Clock {}
// SAFETY: a task writes the results of its own strips.
unsafe impl Disjoint for Columns {}
// SAFETY: a task writes its own block of a temporary, which no operand lies in.
unsafe impl Disjoint for Doubles {}
// SAFETY: a task writes the results of its own elements. An array that all may update is touched only under `targets`.
unsafe impl Disjoint for Each {}
// SAFETY: a row has one expert, and a task writes its own columns of the rows that chose its expert.
unsafe impl Disjoint for Experts {}
// SAFETY: a task writes its own chunks. A `Sink` that reads its own place does so before it writes, at the same positions.
unsafe impl Disjoint for Fill {}
// SAFETY: a task writes the results of its own lines.
unsafe impl Disjoint for Lines {}
// SAFETY: a task writes its own block of rows and columns of one branch, and branches have places of their own.
unsafe impl Disjoint for Matmul {}
// SAFETY: a task writes its own rows, and their facts.
unsafe impl Disjoint for Narrow {}
// SAFETY: a task writes whole panels of its own, and reads only the constant.
unsafe impl Disjoint for Packing {}
// SAFETY: a task writes the results of its own lines, and a later pass reads only those of the same lines.
unsafe impl Disjoint for Passes {}
// SAFETY: a task writes its own units.
unsafe impl Disjoint for Quantize {}
// SAFETY: a task writes its piece's counts, or else the stretches that the counts give its piece, which partition the
// line. Keys and indices move from one side to the other.
unsafe impl Disjoint for Radix {}
// SAFETY: a task writes the state and the results of its own head.
unsafe impl Disjoint for Recurrence {}
// SAFETY: a task writes the totals of its own pieces, or in the next phase their results.
unsafe impl Disjoint for Scan {}
// SAFETY: a row of the target belongs to the task of its number modulo the tasks. Updates are copied before it is borrowed.
unsafe impl Disjoint for Scatter {}
// SAFETY: a task writes its own table. Only a phase of one task has the scatter's target for its table.
unsafe impl Disjoint for Tally {}
