//! The kernel templates. Each writes the loops of one kind of group and leaves what is fused around them to [`Fused`].

mod attention;
mod each;
mod fused;
mod line;
mod long_scan;
mod map;
mod matmul;
mod matvec;
mod problem;
pub(crate) mod radix;
mod rank;
mod recurrence;
mod reduce;
mod routing;
mod scalar;
mod serial_matmul;
mod stretch;
mod tally;
mod tile_attention;
mod tile_matmul;

use flowg_ir::{Dim, FunctionGraph, Node, Op, Precision};

pub(crate) use fused::{Fused, Leaf};
pub use scalar::{fold_identity, fold_step, merge_step};

use crate::fuse::Group;
use crate::kernel::{Builder, Index};
use crate::weights::TILE;
use crate::{Region, Target};

/// The most rows for which a product with weights is done row by row.
const MATVEC_ROWS: i64 = 4;
/// The most tokens that are taken to be of different sequences, and so attend one by one.
pub(crate) const BATCH_TOKENS: i64 = 32;
/// The most columns for which a batch's product, as a router's is, would leave all but a few workgroups idle.
const NARROW: u32 = 256;
/// The most experts: they take an axis of the workgroups.
const MOST_EXPERTS: i64 = 65_535;
/// The longest reduction that needs no loop: the window of a pool or of a depthwise convolution.
const UNROLLED: i64 = 9;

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

/// How to dispatch a kernel.
#[derive(Clone)]
pub(crate) struct Launch {
    pub(crate) groups: [Dim; 3],
    /// The region and bytes of each buffer that the template added for itself.
    pub(crate) scratch: Vec<(Region, Dim)>,
}

impl Launch {
    fn of(x: impl Into<Dim>, y: impl Into<Dim>, z: impl Into<Dim>) -> Self {
        Self { groups: [x.into(), y.into(), z.into()], scratch: vec![] }
    }

    /// At least `count` workgroups, and the number of this one. Devices limit each axis, so many take two.
    pub(crate) fn line(k: &Builder, count: Dim) -> (Self, Index<'_>) {
        const WIDTH: u32 = 1 << 15;
        match count.as_const() {
            Some(count) if count <= WIDTH.into() => (Self::of(count, 1, 1), k.group(0).val().below(count as u32)),
            _ => {
                let launch = Self::of(count.minimum(&WIDTH.into()), count.ceil_div(&WIDTH.into()), 1);
                (launch, k.group(1) * WIDTH + k.group(0))
            }
        }
    }
}

/// Whether `node` multiplies by a constant matrix whose rows are its output columns, which is then packed.
pub(crate) fn is_linear(graph: &FunctionGraph, node: &Node) -> bool {
    matches!(node.op(), Op::MatMul { transpose_b: true, .. }) && {
        let weights = node.operands()[1];
        graph.ty(weights).rank() == 2
            && graph.ty(weights).dtype().is_float()
            && graph.ty(weights).shape().iter().all(|dim| dim.as_const() > Some(0))
            && graph.producer(weights).is_some_and(|source| matches!(source.op(), Op::Constant(_)))
    }
}

/// Whether `node` is an expert product with constant weights of whole tiles, which are then packed as one matrix.
pub(crate) fn is_routed(graph: &FunctionGraph, node: &Node) -> bool {
    matches!(node.op(), Op::ExpertMatMul { .. }) && {
        let weights = node.operands()[1];
        let sizes: Option<Vec<_>> = graph.ty(weights).shape().iter().map(Dim::as_const).collect();
        matches!(sizes.as_deref(), Some(&[1..=MOST_EXPERTS, columns @ (1..), (1..)]) if columns % i64::from(TILE) == 0)
            && graph.ty(node.operands()[0]).rank() > 1
            && graph.producer(weights).is_some_and(|source| matches!(source.op(), Op::Constant(_)))
    }
}

/// The length of the axis that `node` reduces, if that is short enough to be written out as an expression.
pub(crate) fn unrolled_length(graph: &FunctionGraph, node: &Node) -> Option<u32> {
    let Op::Reduce { axis, .. } = node.op() else { return None };
    graph.ty(node.operands()[0]).shape()[*axis].as_const().filter(|&len| len <= UNROLLED).map(|len| len as u32)
}

impl Template {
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
            Op::Reduce { .. } | Op::ArgMax | Op::RmsNorm { .. } => Some(Self::Reduce),
            Op::Scan { axis, .. } if long_scan::applies(shape, *axis, target) => Some(Self::LongScan),
            Op::Sort { axis, .. } if target.has_passes && radix::applies(shape, *axis, target) => Some(Self::Radix),
            Op::Sorted { .. } => Some(Self::Radix),
            Op::Scan { .. } => Some(Self::Scan),
            Op::Sort { .. } => Some(Self::Sort),
            Op::MatMul { precision, .. } if is_linear(graph, node) => {
                Some(Self::linear(shape, &graph.ty(node.operands()[1]).shape()[0], *precision, target))
            }
            Op::MatMul { .. } => Some(Self::Matmul),
            Op::ExpertMatMul { precision } => {
                let (rows, experts) =
                    (graph.ty(node.operands()[2]).elements(), &graph.ty(node.operands()[1]).shape()[0]);
                // Tiles pay once several rows share each expert.
                let scattered =
                    rows.as_const().is_some_and(|rows| rows <= MATVEC_ROWS.max(2 * i64::from(known(experts))));
                let tiles = *precision == Precision::Reduced && tile_matmul::applies(target) && !scattered;
                Some(if tiles { Self::TileMatmul } else { Self::Matvec })
            }
            Op::CachedAttention { .. } if is_batch(&shape[0]) => Some(Self::Attention),
            Op::CachedAttention { precision, .. } => Some(Self::attention(&shape[0], &shape[2], *precision, target)),
            _ => None,
        }
    }

    /// The template for the attention that ends in the product `last`.
    pub(crate) fn for_plain_attention(graph: &FunctionGraph, last: &Node, target: &Target) -> Self {
        let (Op::MatMul { precision, .. }, [.., tokens, width]) = (last.op(), graph.ty(last.results()[0]).shape())
        else {
            unreachable!("an attention ends in a product")
        };
        Self::attention(tokens, width, *precision, target)
    }

    fn attention(tokens: &Dim, width: &Dim, precision: Precision, target: &Target) -> Self {
        let tiles = precision == Precision::Reduced
            && !few(tokens)
            && tile_attention::Shape::choose(known(width), u32::MAX, target).is_some();
        if tiles { Self::TileAttention } else { Self::Attention }
    }

    /// The template for an input of this shape times weights with so many columns.
    fn linear(input: &[Dim], columns: &Dim, precision: Precision, target: &Target) -> Self {
        let (_, rows) = input.split_last().expect("a matrix has a last axis");
        let rows = rows.iter().cloned().product();
        if few(&rows) && !target.serial {
            Self::Matvec
        } else if precision == Precision::Reduced && tile_matmul::applies(target) {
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

    /// The dispatches that a group takes, one after another. All of them ask for the same scratch memory.
    pub(crate) fn passes(self, graph: &FunctionGraph, group: &Group) -> usize {
        match self {
            Self::LongScan => long_scan::PASSES,
            Self::Radix => radix::passes(graph.ty(graph.nodes()[group.branches[0].anchors[0]].operands()[0]).dtype()),
            Self::Custom => 0,
            _ => 1,
        }
    }

    pub(crate) fn write(self, fused: &Fused<'_>) -> Launch {
        match self {
            Self::Map => tally::write(fused).unwrap_or_else(|| map::write(fused)),
            Self::Each => each::write(fused),
            Self::Reduce => reduce::write(fused),
            Self::Scan => line::scan(fused),
            Self::Sort if rank::applies(fused) => rank::write(fused),
            Self::Sort => line::sort(fused),
            Self::LongScan => long_scan::write(fused),
            Self::Radix => radix::write(fused),
            Self::Custom => unreachable!("it has no pass"),
            Self::Recurrence => recurrence::write(fused),
            Self::Matvec => matvec::write(fused),
            Self::Matmul if fused.target.serial => serial_matmul::write(fused),
            Self::Matmul => matmul::write(fused),
            Self::TileMatmul => tile_matmul::write(fused),
            Self::Attention => attention::write(fused),
            Self::TileAttention => tile_attention::write(fused),
        }
    }
}

/// Whether the attention templates take a query and keys of these shapes.
pub(crate) fn claims_attention(query: &[Dim], keys: &[Dim]) -> bool {
    [&query[1], &query[2], &keys[2]].iter().all(|dim| dim.as_const() > Some(0)) && claims_width(&query[2])
}

/// Whether they take heads of this many features.
pub(crate) fn claims_width(width: &Dim) -> bool {
    width.as_const().is_some_and(|width| (1..=attention::MAX_WIDTH).contains(&width))
}

/// Whether the recurrence template takes a state and a `b` of these shapes.
pub(crate) fn claims_recurrence(state: &[Dim], b: &[Dim]) -> bool {
    [&state[1], &state[2], &state[3], &b[1]].iter().all(|dim| dim.as_const() > Some(0))
        && state[3].as_const() <= Some(recurrence::MAX_DEPTH)
        && (&state[1] * &state[2]).as_const() <= Some(i32::MAX.into())
}

fn is_batch(tokens: &Dim) -> bool {
    tokens.as_const().is_some_and(|tokens| tokens <= BATCH_TOKENS)
}

fn few(rows: &Dim) -> bool {
    rows.as_const().is_some_and(|rows| rows <= MATVEC_ROWS)
}

/// A dimension that a template takes only when it is a constant.
fn known(dim: &Dim) -> u32 {
    dim.as_const().expect("checked when the template was chosen") as u32
}

/// The largest power of two, up to `limit`, that is known to divide `dim`.
fn run_length(dim: &Dim, limit: u32) -> u32 {
    dim.as_const().map_or(1, |n| 1 << n.trailing_zeros().min(limit.ilog2()))
}

/// The workgroup size called `name`, within what the target allows.
fn threads(target: &Target, name: &str, default: u32) -> u32 {
    if target.serial {
        return 1;
    }
    1 << target.tuned(name, default).min(target.max_threads).max(target.subgroup).max(32).ilog2()
}
