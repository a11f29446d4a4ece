//! Finds the f32 values that their readers round to f16, and that can therefore be stored as those will take them.

use flowg_ir::{BinaryOp, DType, Dim, FunctionGraph, Module, Node, Op, Value};

use crate::Target;
use crate::claims::{Template, Views, plain_attention, result_of};
use crate::weights::SPAN;

/// The fewest elements for which a copy in f16 saves its readers more than it costs.
const WORTH_A_COPY: u32 = 1 << 13;

/// How the elements of a value lie in its buffer, row by row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Storage {
    /// In its own type.
    Plain,
    /// So, and then once more as f16, for matrix tiles.
    Twice(Order),
    /// In two planes of 16-bit elements. The first holds each element as an f16, and is all that matrix tiles read. Where
    /// an element is too large for that, the second holds its exponent and leading bits.
    Compact(Order),
    /// In the first of those planes alone, since no element is too large.
    Halves(Order),
}

/// The order of the elements in a plane of 16 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Order {
    Natural,
    /// The four units of each [`SPAN`] take turns, pair by pair. Weights have that order in a tile whose lanes each decode
    /// a unit.
    Interleaved,
}

impl Storage {
    pub(crate) fn order(self) -> Order {
        match self {
            Self::Plain => Order::Natural,
            Self::Twice(order) | Self::Compact(order) | Self::Halves(order) => order,
        }
    }
}

/// How a value is read, through any views of it.
#[derive(Clone, Copy, Default)]
struct Reads {
    is_exact: bool,
    is_by_matmul: bool,
    /// Whether a reader that rounds it needs the natural order.
    is_in_order: bool,
}

impl Reads {
    const EXACT: Self = Self { is_exact: true, is_by_matmul: false, is_in_order: false };
    const BY_ATTENTION: Self = Self { is_exact: false, is_by_matmul: false, is_in_order: true };

    fn add(&mut self, other: Self) {
        self.is_exact |= other.is_exact;
        self.is_by_matmul |= other.is_by_matmul;
        self.is_in_order |= other.is_in_order;
    }
}

/// By [`Value::index`], how each value lies if it is stored, given which of them fit halves.
pub(crate) fn storage_of_values(
    module: &Module,
    graph: &FunctionGraph,
    fit_halves: &[bool],
    target: &Target,
) -> Vec<Storage> {
    let mut storage = vec![Storage::Plain; graph.value_count()];
    if target.matrix.is_none() {
        return storage;
    }
    let (views, nodes) = (Views::of(graph), graph.nodes());
    let is_of_view = |node: &Node| graph.producer(node.operands()[0]).is_some_and(|source| views.is_view(source));
    // For each node, how it reads those of its operands that it may round.
    let mut rounds = vec![[None; 2]; nodes.len()];
    for (number, node) in nodes.iter().enumerate().rev() {
        let (result, mut reads) = (result_of(node), Reads::default());
        for &user in views.users(result) {
            for (place, _) in nodes[user].operands().iter().enumerate().filter(|(_, operand)| **operand == result) {
                reads.add(rounds[user].get(place).copied().flatten().unwrap_or(Reads::EXACT));
            }
        }
        if !may_be_halves(graph, node) || views.is_output(result) {
            reads = Reads::EXACT;
        }
        let order = if reads.is_by_matmul && !reads.is_in_order { Order::Interleaved } else { Order::Natural };
        storage[result.index()] = match reads.is_exact {
            true if reads.is_by_matmul && is_worth_a_copy(graph, result, target) => Storage::Twice(order),
            true => Storage::Plain,
            false if fit_halves[result.index()] => Storage::Halves(order),
            false => Storage::Compact(order),
        };

        if views.is_view(node) {
            reads.is_in_order |= reads.is_by_matmul && !matches!(node.op(), Op::Reshape(_));
            rounds[number][0] = Some(reads);
        } else if scales_down(graph, node) && !reads.is_by_matmul && is_of_view(node) {
            rounds[number][0] = Some(reads);
        } else if let Some(attention) = plain_attention(graph, &views, number) {
            if Template::for_plain_attention(graph, node, target) == Template::TileAttention {
                rounds[attention.scores] = [Some(Reads::BY_ATTENTION); 2];
                rounds[number][1] = Some(Reads::BY_ATTENTION);
            }
        } else if Template::anchored_by(graph, node, target) == Some(Template::TileMatmul) {
            let is_in_order = !takes_interleaved(module, graph, node, target);
            rounds[number][0] = Some(Reads { is_exact: false, is_by_matmul: true, is_in_order });
        }
    }
    storage
}

/// Whether a node may take its first operand rounded to f16, where its result will be.
pub(crate) fn passes_rounding(graph: &FunctionGraph, node: &Node) -> bool {
    use Op::{Broadcast, Gather, Pad, Reshape, Slice, Transpose};
    matches!(node.op(), Reshape(_) | Broadcast(_) | Transpose(_) | Slice { .. } | Pad { .. } | Gather)
        || scales_down(graph, node)
}

/// Whether a node multiplies by a number a little below one, as an attention's queries and keys may be.
fn scales_down(graph: &FunctionGraph, node: &Node) -> bool {
    *node.op() == Op::Binary(BinaryOp::Mul)
        && graph.uniform(node.operands()[1]).is_some_and(|factor| (1.0 / 32.0..=1.0).contains(&factor.as_f64()))
}

/// Whether a node's result is of f32, and is written whole to working memory of its own.
fn may_be_halves(graph: &FunctionGraph, node: &Node) -> bool {
    graph.ty(result_of(node)).dtype() == DType::F32
        && !node.operands().is_empty()
        && !matches!(node.op(), Op::SelectiveScan | Op::DeltaRule | Op::Custom(_) | Op::Map { .. } | Op::Scatter(_))
        && !node.names_state()
}

fn is_worth_a_copy(graph: &FunctionGraph, value: Value, target: &Target) -> bool {
    let has_whole_vectors = graph.ty(value).shape().last().and_then(Dim::as_const).is_some_and(|len| len % 8 == 0);
    has_whole_vectors && target.guess(&graph.ty(value).elements()) >= WORTH_A_COPY
}

/// Whether a matmul on tiles decodes its weights in registers, if its input is interleaved.
fn takes_interleaved(module: &Module, graph: &FunctionGraph, node: &Node, target: &Target) -> bool {
    let weights = node.operands()[1];
    let Some(&Op::Constant(id)) = graph.producer(weights).map(Node::op) else { return false };
    let depth = graph.ty(weights).shape().last().and_then(Dim::as_const);
    target.group_matmul
        && target.has_open_tiles()
        && module.constant(id).codec().is_some_and(|codec| codec.block().is_power_of_two())
        && depth.is_some_and(|depth| depth % i64::from(SPAN) == 0)
}
