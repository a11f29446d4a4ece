//! What each kernel template can take. Passes and fusion read this table, and so need not know the templates.

mod attention;
mod recurrence;
mod sizes;
mod views;

use flowg_ir::{BinaryOp, CachedAttention, DType, Dim, ExpertMatMul, FunctionGraph, Node, Op, Precision, Uses, Value};

pub use attention::PlainAttention;
pub(crate) use attention::{AttentionTiles, plain_attention};
pub(crate) use recurrence::is_in_place;
pub(crate) use sizes::{BATCH_TOKENS, few, is_batch, is_long_sort, known, likely_length, lines_of};
use sizes::{MATVEC_ROWS, is_long_scan};
pub(crate) use views::Views;

use crate::Target;
use crate::weights::TILE;

/// The most columns for which a batch's matmul, as a router's is, would leave all but a few workgroups idle.
const NARROW: u32 = 256;
/// What every device allows along an axis of the workgroups, which a matmul's batches or experts take.
const MOST_GROUPS: i64 = 65_535;
/// The longest reduction that needs no loop.
const UNROLLED: i64 = 9;
/// The shortest window over channels that is better off as an anchor, with an epilogue and loads that neighbours share.
const ANCHORED: i64 = 8;
/// The most operands of a concatenation, each of which is a branch in its kernel.
pub(crate) const MOST_PARTS: usize = 32;

/// The kind of loops that a group needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "each has a module of its name")]
pub enum Template {
    Map,
    Each,
    Reduce,
    Scan,
    LongScan,
    Sort,
    Radix,
    /// A custom operation's own kernel.
    Custom,
    Matvec,
    Matmul,
    TileMatmul,
    Attention,
    TileAttention,
    Recurrence,
}

/// The one result of a node that a kernel computes. Of a sort that is the order: its values are gathered by it.
pub fn result_of(node: &Node) -> Value {
    *node.results().last().expect("a node has a result")
}

pub(crate) fn is_elementwise(op: &Op) -> bool {
    matches!(op, Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast(_) | Op::Bitcast(_) | Op::Silu)
}

fn is_constant(graph: &FunctionGraph, value: Value) -> bool {
    graph.producer(value).is_some_and(|source| matches!(source.op(), Op::Constant(_)))
}

/// Whether `node` multiplies by a constant matrix whose rows are its output columns, which is then packed.
pub(crate) fn is_linear(graph: &FunctionGraph, node: &Node) -> bool {
    matches!(node.op(), Op::MatMul { transpose_b: true, .. }) && {
        let ty = graph.ty(node.operands()[1]);
        ty.rank() == 2
            && ty.dtype().is_float()
            && graph.ty(result_of(node)).dtype() != DType::F64
            && ty.shape().iter().all(|dim| dim.as_const() > Some(0))
            && is_constant(graph, node.operands()[1])
    }
}

/// Whether `node` is an expert matmul with constant weights of whole tiles, which are then packed as one matrix.
pub(crate) fn is_routed(graph: &FunctionGraph, node: &Node) -> bool {
    matches!(node.op(), Op::ExpertMatMul(_)) && {
        let weights = node.operands()[1];
        let sizes: Option<Vec<_>> = graph.ty(weights).shape().iter().map(Dim::as_const).collect();
        matches!(sizes.as_deref(), Some(&[1..=MOST_GROUPS, columns @ (1..), (1..)]) if columns % i64::from(TILE) == 0)
            && graph.ty(node.operands()[0]).rank() > 1
            && is_constant(graph, weights)
    }
}

/// The length of the axis that `node` reduces, if that is short enough to be written out as an expression.
pub(crate) fn unrolled_length(graph: &FunctionGraph, node: &Node) -> Option<u32> {
    let Op::Reduce { axis, .. } = node.op() else { return None };
    let (len, after) = graph.ty(node.operands()[0]).shape()[*axis..].split_first()?;
    let is_window = *axis >= 2 && matches!(after, [channels] if channels.as_const() >= Some(8));
    len.as_const().filter(|&len| len <= UNROLLED && !(is_window && len >= ANCHORED)).map(|len| len as u32)
}

/// Whether a node is a custom operation that the target runs as its kernel.
pub(crate) fn runs_kernel(node: &Node, target: &Target) -> bool {
    matches!(node.op(), Op::Custom(custom) if custom.kernel().is_some() && target.custom_kernels)
}

/// Whether a template takes the node as it is. A softmax counts as taken; it is only in a [`plain_attention`].
pub(crate) fn is_claimed(graph: &FunctionGraph, uses: &Uses, node: &Node, target: &Target) -> bool {
    let ty = |operand: usize| graph.ty(node.operands()[operand]);
    let is_narrow = |value: Value| graph.ty(value).dtype().bytes() <= 4;
    match node.op() {
        // The last step of a layer norm joins the first, which takes off the mean, only as a reduction.
        Op::RmsNorm(_) => {
            is_narrow(node.operands()[0])
                && graph.producer(node.operands()[0]).is_none_or(|source| *source.op() != Op::Binary(BinaryOp::Sub))
        }
        Op::Silu | Op::Rope(_) | Op::Softmax => true,
        Op::Clock => target.clock,
        Op::ArgMax => is_narrow(node.operands()[0]),
        Op::MatMul { .. } => {
            let batch: Dim = ty(1).shape()[..ty(1).rank() - 2].iter().product();
            let result = graph.ty(node.results()[0]);
            let has_groups = batch.as_const() <= Some(MOST_GROUPS);
            if result.dtype() == DType::F64 {
                // A thin one reads each element once, as the reduction does without packing it or filling up a tile.
                let least = if target.multi_dispatch { 16 } else { 4 };
                let is_thin = |length: &Dim| length.as_const().is_some_and(|length| length < least);
                let has_room = !target.multi_dispatch || has_groups && batch.as_const().is_some();
                return target.double_matmuls && has_room && !result.shape()[result.rank() - 2..].iter().any(is_thin);
            }
            is_narrow(node.results()[0]) && has_groups
        }
        Op::CachedAttention(cached) => {
            node.operands().iter().all(|&x| is_narrow(x)) && attention::takes_cache(graph, node, cached)
        }
        Op::ExpertMatMul(_) => is_routed(graph, node) && is_narrow(node.results()[0]) && target.workgroup_barriers,
        Op::SelectiveScan | Op::DeltaRule => {
            let number = graph.producer_index(node.results()[0]).expect("it is the node's result");
            is_narrow(node.results()[0]) && is_in_place(graph, uses, number)
        }
        op => op.is_primitive() || runs_kernel(node, target),
    }
}

/// Whether the target has matrix tiles that `tile_matmul` can use.
fn has_matmul_tiles(target: &Target) -> bool {
    let fits = |sides: [u32; 3]| sides.iter().all(|side| [8, 16].contains(side));
    target.subgroup >= 8 && 4 * target.subgroup <= target.max_threads && target.matrix.is_some_and(fits)
}

impl Template {
    /// Every template.
    pub const ALL: [Self; 14] = {
        use Template::*;
        [
            Map,
            Each,
            Reduce,
            Scan,
            LongScan,
            Sort,
            Radix,
            Custom,
            Matvec,
            Matmul,
            TileMatmul,
            Attention,
            TileAttention,
            Recurrence,
        ]
    };

    /// The template whose loops compute `node`, if it is more than an expression of its operands' elements.
    pub(crate) fn anchored_by(graph: &FunctionGraph, node: &Node, target: &Target) -> Option<Self> {
        match node.op() {
            Op::Custom(_) => return Some(Self::Custom),
            Op::Map { .. } => return Some(Self::Each),
            _ => {}
        }
        let shape = graph.ty(*node.operands().first()?).shape();
        match node.op() {
            Op::Reduce { .. } if unrolled_length(graph, node).is_some() => None,
            Op::Reduce { .. } | Op::ArgMax | Op::RmsNorm(_) => Some(Self::Reduce),
            Op::Scan { axis, .. } if is_long_scan(shape, *axis, target) => Some(Self::LongScan),
            Op::Sort { axis, .. } if target.multi_dispatch && is_long_sort(shape, *axis, target) => Some(Self::Radix),
            Op::Sorted { .. } => Some(Self::Radix),
            Op::Scan { .. } => Some(Self::Scan),
            Op::Sort { .. } => Some(Self::Sort),
            Op::MatMul { precision, .. } if is_linear(graph, node) => {
                Some(Self::linear(shape, &graph.ty(node.operands()[1]).shape()[0], *precision, target))
            }
            Op::MatMul { .. } => Some(Self::Matmul),
            Op::ExpertMatMul(ExpertMatMul { precision, .. }) => {
                let (rows, experts) =
                    (graph.ty(node.operands()[2]).elements(), &graph.ty(node.operands()[1]).shape()[0]);
                // Tiles pay once several rows share each expert.
                let scattered =
                    rows.as_const().is_some_and(|rows| rows <= MATVEC_ROWS.max(2 * i64::from(known(experts))));
                let tiles = *precision == Precision::Reduced && has_matmul_tiles(target) && !scattered;
                Some(if tiles { Self::TileMatmul } else { Self::Matvec })
            }
            Op::CachedAttention(_) if is_batch(&shape[0]) => Some(Self::Attention),
            Op::CachedAttention(CachedAttention { precision, .. }) => {
                let widths = [&shape[2], &graph.ty(result_of(node)).shape()[2]];
                Some(Self::attention(&shape[0], widths, *precision, target))
            }
            _ => None,
        }
    }

    /// The template for the attention that ends in the matmul `last`.
    pub(crate) fn for_plain_attention(graph: &FunctionGraph, last: &Node, target: &Target) -> Self {
        let (Op::MatMul { precision, .. }, [.., tokens, width]) = (last.op(), graph.ty(last.results()[0]).shape())
        else {
            unreachable!("an attention ends in a matmul")
        };
        Self::attention(tokens, [width; 2], *precision, target)
    }

    fn attention(tokens: &Dim, widths: [&Dim; 2], precision: Precision, target: &Target) -> Self {
        let tiles = precision == Precision::Reduced
            && !few(tokens)
            && AttentionTiles::choose(widths.map(known), u32::MAX, false, target).is_some();
        if tiles { Self::TileAttention } else { Self::Attention }
    }

    /// The template for an input of this shape times weights with so many columns.
    fn linear(input: &[Dim], columns: &Dim, precision: Precision, target: &Target) -> Self {
        let (_, rows) = input.split_last().expect("a matrix has a last axis");
        let rows = rows.iter().cloned().product();
        // Tiles that are filled in registers overtake a matvec sooner.
        let most = if target.has_open_tiles() { 2 } else { MATVEC_ROWS as u32 };
        let has_tiles = precision == Precision::Reduced && has_matmul_tiles(target);
        if few(&rows) && target.workgroup_barriers && (!has_tiles || known(&rows) <= most) {
            Self::Matvec
        } else if has_tiles {
            Self::TileMatmul
        } else if is_batch(&rows) && known(columns) <= NARROW && target.subgroup > 1 {
            Self::Matvec
        } else {
            Self::Matmul
        }
    }

    /// Whether its anchor takes no epilogue, and has a buffer for each result.
    pub(crate) fn writes_all_results(self) -> bool {
        matches!(self, Self::Custom | Self::Each)
    }

    /// What its kernels are called.
    pub fn name(self) -> &'static str {
        match self {
            Self::Map => "map",
            Self::Each => "each",
            Self::Reduce => "reduce",
            Self::Scan => "scan",
            Self::LongScan => "long_scan",
            Self::Sort => "sort",
            Self::Radix => "radix",
            Self::Custom => "custom",
            Self::Matvec => "matvec",
            Self::Matmul => "matmul",
            Self::TileMatmul => "tile_matmul",
            Self::Attention => "attention",
            Self::TileAttention => "tile_attention",
            Self::Recurrence => "recurrence",
        }
    }
}
