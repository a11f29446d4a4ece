//! The attentions that templates take: over a cache, or spelled out as a matmul, elementwise steps, a softmax and
//! another matmul.

use flowg_ir::{CachedAttention, CompareOp, DType, Dim, FunctionGraph, Node, Op, Uses, Value};

use super::is_elementwise;
use crate::Target;

/// The most features in a head. Latent attention has 576.
const MAX_WIDTH: i64 = 640;
/// The widest head whose sums one workgroup holds in tiles.
const MOST_SUMMED: u32 = 256;
/// The most steps between the scores and the softmax.
const MAX_STEPS: usize = 8;

/// The nodes before the last matmul. Scales, masks, biases and caps are all among the steps.
#[derive(Clone, Debug)]
pub struct PlainAttention {
    /// The first matmul.
    pub scores: usize,
    /// The elementwise nodes after it, last first.
    pub steps: Vec<usize>,
    /// The softmax of the last step.
    pub softmax: usize,
    /// The comparison and the selection that make zeros of its NaNs, as PyTorch's export has them for rows that see no key.
    pub guard: Option<[usize; 2]>,
}

/// The attention that ends in the node `last`, if one does.
pub(crate) fn plain_attention(graph: &FunctionGraph, uses: &Uses, last: usize) -> Option<PlainAttention> {
    let (nodes, node) = (graph.nodes(), &graph.nodes()[last]);
    let (Op::MatMul { transpose_b: false, .. }, &[weights, values]) = (node.op(), node.operands()) else { return None };
    // The node that computes a value for one user alone, and that can wait for the last.
    let private = |value: Value| {
        graph.producer_index(value).filter(|&node| uses.has_one_user(value) && !reads_state(graph, node))
    };
    let last_step = private(weights).filter(|_| weights != values)?;
    let (softmax, guard) = match guarded(graph, uses, last_step) {
        Some([softmax, comparison]) => (softmax, Some([comparison, last_step])),
        None => (last_step, None),
    };
    if *nodes[softmax].op() != Op::Softmax || graph.ty(node.results()[0]).dtype() == DType::F64 {
        return None;
    }

    let suits = |scores: &Node| {
        let [query, keys] = [0, 1].map(|operand| scores.operands()[operand]);
        let shape = graph.ty(query).shape();
        graph.ty(weights).dtype() == DType::F32
            && graph.ty(weights).elements().as_const() != Some(0)
            && graph.ty(scores.results()[0]).dtype() == DType::F32
            && [keys, values].iter().all(|&x| graph.ty(x).rank() == shape.len())
            && shape.last() == graph.ty(values).shape().last()
            && shape.last().is_some_and(takes_width)
            // A matmul that may end one attention does not begin another.
            && graph.producer(query).is_none_or(|source| !matches!(source.op(), Op::Softmax | Op::Select))
    };
    let mut paths = vec![(private(nodes[softmax].operands()[0])?, vec![])];
    loop {
        let (node, mut steps) = paths.pop()?;
        match nodes[node].op() {
            Op::MatMul { .. } if suits(&nodes[node]) => {
                return Some(PlainAttention { scores: node, steps, softmax, guard });
            }
            op if is_elementwise(op) && steps.len() < MAX_STEPS => {
                steps.push(node);
                paths.extend(
                    nodes[node].operands().iter().filter_map(|&operand| Some((private(operand)?, steps.clone()))),
                );
            }
            _ => {}
        }
    }
}

fn reads_state(graph: &FunctionGraph, node: usize) -> bool {
    graph.nodes()[node].operands().iter().any(|&x| graph.producer(x).is_some_and(Node::names_state))
}

/// If a node is `select(x != x, 0, x)` and nothing else needs those: the nodes that give `x` and the comparison.
fn guarded(graph: &FunctionGraph, uses: &Uses, number: usize) -> Option<[usize; 2]> {
    let (Op::Select, &[is_nan, zero, x]) = (graph.nodes()[number].op(), graph.nodes()[number].operands()) else {
        return None;
    };
    let [source, comparison] = [graph.producer_index(x)?, graph.producer_index(is_nan)?];
    let suits = *graph.nodes()[comparison].op() == Op::Compare(CompareOp::Ne)
        && graph.nodes()[comparison].operands() == [x, x]
        && graph.uniform(zero)?.as_f64() == 0.0
        && uses.has_one_user(is_nan)
        && !uses.is_output(x)
        && uses.users(x).iter().all(|user| [comparison, number].contains(user))
        && !reads_state(graph, source);
    suits.then_some([source, comparison])
}

/// Whether the attention templates take the shapes of an attention over a cache.
pub(super) fn takes_cache(graph: &FunctionGraph, node: &Node, cached: &CachedAttention) -> bool {
    let x = cached.operands(node.operands()).expect("the graph is verified");
    let length = |value: Value, axis: usize| &graph.ty(value).shape()[axis];
    let mut fixed = vec![length(x.queries, 1), length(x.keys, 2), length(x.values, 3)];
    fixed.extend(x.pages.map(|_| length(x.keys, 1)));
    fixed.extend(x.scales.into_iter().flatten().map(|scales| length(scales, 3)));
    fixed.iter().all(|dim| (Some(1)..=Some(i32::MAX.into())).contains(&dim.as_const()))
        && [x.queries, node.results()[0]].iter().all(|&heads| takes_width(length(heads, 2)))
}

fn takes_width(width: &Dim) -> bool {
    width.as_const().is_some_and(|width| (1..=MAX_WIDTH).contains(&width))
}

/// How `tile_attention` cuts its work.
#[derive(Clone, Copy)]
pub(crate) struct AttentionTiles {
    /// The sides of one cooperative matmul.
    pub(crate) sides: [u32; 3],
    pub(crate) subgroups: u32,
    /// Keys that one step takes.
    pub(crate) block: u32,
    /// Features in a key.
    pub(crate) width: u32,
    /// Those of a value that one workgroup sums up.
    pub(crate) summed: u32,
    /// Scores or sums of a token that pass through workgroup memory at once.
    pub(crate) strip: u32,
    /// Whether the queries stay in registers. If not, they stay in workgroup memory.
    pub(crate) holds_queries: bool,
}

impl AttentionTiles {
    /// `work` is the tokens of all heads together.
    pub(crate) fn choose([width, value_width]: [u32; 2], work: u32, is_cached: bool, target: &Target) -> Option<Self> {
        let sides @ [m, n, k] = target.matrix?;

        let suits = sides.iter().all(|side| [8, 16].contains(side))
            && [m, 2 * m, 4 * m].contains(&target.subgroup)
            && 4 * target.subgroup <= m * n
            && [width, value_width].iter().all(|width| width.is_multiple_of(n.max(k)));
        // The rest is for reductions across subgroups.
        let fits = |shape: &Self| {
            16 * (shape.staged_len() + shape.strips_len()) + 256 <= target.shared_bytes
                && shape.subgroups * target.subgroup <= target.max_threads
        };
        let whole =
            Self { sides, subgroups: 4, block: 2 * n, width, summed: value_width, strip: 2 * n, holds_queries: true };
        let part_within =
            |most: u32| (1..=most / n).rev().map(|tiles| tiles * n).find(|part| value_width.is_multiple_of(*part));
        if target.few_tiles && width > 4 * n {
            let block = if width > 8 * n { n.max(k) } else { whole.block };
            let lean = Self { block, summed: part_within(8 * n)?, holds_queries: false, ..whole };
            return [4, 2].map(|subgroups| Self { subgroups, ..lean }).into_iter().find(|lean| suits && fits(lean));
        }
        // The sums of a very wide head fit in no registers, so several workgroups compute its scores.
        if width.max(value_width) > MOST_SUMMED {
            let summed = part_within(MOST_SUMMED / 2)?;
            return Some(Self { block: n.max(k), summed, ..whole }).filter(|wide| suits && fits(wide));
        }
        let usual = Some(whole).filter(|usual| suits && fits(usual))?;
        // Too few workgroups to fill the device wait for their loads, so smaller ones take longer steps.
        let is_small = work.div_ceil(usual.tokens()) <= target.compute_units / 2 && width <= 4 * n && n == 16;
        let is_open = target.has_open_tiles();
        // Without a cache, a narrow head gains more from the workgroups that fewer registers make room for.
        let takes_long_steps = width <= 128 && (is_cached || width > 64);
        let subgroups = target.tuned("tile_attention.subgroups", if is_small { 2 } else { usual.subgroups });
        let block = target
            .tuned("tile_attention.block", if is_small || is_open && takes_long_steps { 4 * n } else { usual.block });
        let tuned = Self { subgroups, block, strip: if is_open { usual.strip } else { block }, ..usual };
        Some(if fits(&tuned) { tuned } else { usual })
    }

    pub(crate) fn tokens(self) -> u32 {
        self.subgroups * self.sides[0]
    }

    /// Whether there are registers for the next keys while the values are used.
    pub(crate) fn prefetches_keys(self) -> bool {
        self.holds_queries || self.width <= MOST_SUMMED
    }

    /// The tokens whose queries are staged at once.
    pub(crate) fn staged_tokens(self) -> u32 {
        if self.width > MOST_SUMMED && self.holds_queries { self.sides[0] } else { self.tokens() }
    }

    /// Vectors from one staged line of so many features to the next; the odd one spreads them over the banks.
    pub(crate) fn stride(features: u32) -> u32 {
        features / 8 + 1
    }

    /// The vector at which the staged values start, after the keys.
    pub(crate) fn values_start(self) -> u32 {
        self.block * Self::stride(self.width)
    }

    fn entries_len(self) -> u32 {
        self.values_start() + self.block * Self::stride(self.summed)
    }

    /// The vector at which the staged queries start. Unless they stay, keys and values take their place.
    pub(crate) fn queries_start(self) -> u32 {
        if self.holds_queries { 0 } else { self.entries_len() }
    }

    pub(crate) fn staged_len(self) -> u32 {
        self.entries_len().max(self.queries_start() + self.staged_tokens() * Self::stride(self.width))
    }

    /// Vectors from one token's scores to the next one's.
    pub(crate) fn strip_stride(self) -> u32 {
        self.strip / 4 + 1
    }

    pub(crate) fn strips_len(self) -> u32 {
        self.tokens() * self.strip_stride()
    }
}
