//! How a matmul's operands are staged, and how its results are shared out.

use flowg_ir::{DType, Dim, Op, Precision};

use crate::claims::is_linear;
use crate::fuse::Branch;
use crate::templates::Fused;
use crate::templates::packed::LEVEL_PAIRS;
use crate::weights::UNIT;

/// The threads side by side in a workgroup, unless its tile is narrow.
const ACROSS: u32 = 16;
/// The sums of a thread in the smallest tile.
const FEWEST_SUMS: u32 = 16;

/// What the lines of both operands are in workgroup memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    /// So many words of elements as they are.
    Plain(u32),
    /// A unit as halves with a scale.
    Halves,
    /// A unit as two blocks of bytes, each with a scale.
    Bytes,
    /// A unit in TF32, which subgroups multiply as tiles.
    Tiles,
}

impl Form {
    /// The vectors of four words from one line to the next. An odd number spreads lines over the banks.
    pub(super) fn stride(self) -> u32 {
        match self {
            Self::Plain(depth) => depth / 4 + 1,
            Self::Tiles => UNIT / 4 + 1,
            Self::Halves => UNIT / 8 + 1,
            Self::Bytes => 3,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) form: Form,
    /// A thread's rows and columns of each of a branch's matmuls.
    pub(super) own: [u32; 2],
    /// The threads down and across.
    pub(super) threads: [u32; 2],
}

impl Shape {
    /// A workgroup's rows.
    pub(super) fn height(self) -> u32 {
        self.own[0] * self.threads[0]
    }

    /// A workgroup's columns of each matmul.
    pub(super) fn width(self) -> u32 {
        self.own[1] * self.threads[1]
    }

    /// The largest tiles that the target has room for, and that still give nearly every compute unit a workgroup.
    pub(super) fn choose(f: &Fused<'_>, rows: &Dim, batches: &Dim) -> Self {
        let (target, matmuls) = (f.target, f.anchor().0.anchors.len() as u32);
        let widths = || f.group.branches.iter().map(|branch| target.guess(columns(f, branch)).max(1));
        let [rows, batches] = [rows, batches].map(|dim| target.guess(dim).max(1));
        let is_worthwhile = |shape: &Self| {
            let (down, across) = (rows.div_ceil(shape.height()), widths().map(|all| all.div_ceil(shape.width())));
            let tiles = u64::from(down) * across.map(u64::from).sum::<u64>();
            let results = u64::from(rows) * widths().map(u64::from).sum::<u64>();
            let fill = results as f64 / tiles as f64 / f64::from(shape.height() * shape.width());
            fill >= 0.75 && tiles.saturating_mul(batches.into()) >= (target.compute_units * 7 / 8).into()
        };
        let tables = if takes_bytes(f) { 4 * LEVEL_PAIRS * f.level_tables().len() as u32 } else { 0 };
        let fits = |shape: &Self| {
            let bytes = (shape.height() + matmuls * shape.width()) * shape.form.stride() * 16 + tables;
            shape.threads[0] * shape.threads[1] <= target.max_threads && bytes <= target.shared_bytes
        };
        let with_sums = |sums: u32| {
            let each = (sums / matmuls).max(FEWEST_SUMS);
            let own = [if each >= 32 { 8 } else { 4 }, if each >= 64 { 8 } else { 4 }];
            let is_narrow = sums == FEWEST_SUMS && (matmuls > 1 || widths().all(|all| all <= 2 * ACROSS));
            let across = if is_narrow { ACROSS / 2 } else { ACROSS };
            let forms = forms(f, sums, across);
            let tall =
                move |down| forms.clone().into_iter().map(move |form| Self { form, own, threads: [down, across] });
            [16, 8].into_iter().flat_map(tall).filter(fits)
        };
        let chosen = match target.tuned("matmul.sums", 0) {
            0 => [64, 32].into_iter().flat_map(with_sums).find(is_worthwhile),
            sums => with_sums(sums).next(),
        };
        let is_short = |shape: &Self| rows > 32 || shape.height() <= 32;
        chosen.or_else(|| with_sums(FEWEST_SUMS).find(is_short)).expect("every target has room for the smallest")
    }
}

/// The columns of each of a branch's matmuls.
pub(super) fn columns<'k>(f: &Fused<'k>, branch: &Branch) -> &'k Dim {
    f.shape(f.node(branch.anchors[0]).results()[0]).last().expect("a matrix has a last axis")
}

fn may_round(f: &Fused<'_>) -> bool {
    let mut nodes = f.group.branches.iter().flat_map(|branch| &branch.anchors).map(|&anchor| f.node(anchor));
    nodes.all(|node| {
        matches!(node.op(), Op::MatMul { precision: Precision::Reduced, .. })
            && f.graph.ty(node.results()[0]).dtype().is_float()
    })
}

fn takes_bytes(f: &Fused<'_>) -> bool {
    let has_codes = |branch: &Branch| {
        branch.anchors.iter().all(|&anchor| is_linear(f.graph, f.node(anchor)))
            && f.weights(branch).iter().all(|matrix| matrix.layout.has_byte_codes())
    };
    f.target.integer_dot && may_round(f) && f.group.branches.iter().all(has_codes)
}

/// The words in each element of the operands, as they are multiplied.
pub(super) fn element_words(f: &Fused<'_>) -> u32 {
    1 + u32::from(f.graph.ty(f.anchor().1.results()[0]).dtype() == DType::F64)
}

/// Whether the right operand is no packed matrix, and so can be read in any order.
pub(super) fn is_dense(f: &Fused<'_>) -> bool {
    !is_linear(f.graph, f.anchor().1)
}

fn takes_tiles(f: &Fused<'_>) -> bool {
    f.target.tf32 && f.target.has_open_tiles() && may_round(f) && is_dense(f) && element_words(f) == 1
}

/// The forms that suit a thread with so many sums, the best first.
fn forms(f: &Fused<'_>, sums: u32, across: u32) -> Vec<Form> {
    let plain = vec![Form::Plain(UNIT), Form::Plain(UNIT / 2)];
    match sums {
        _ if takes_bytes(f) => vec![Form::Bytes],
        // Each sum takes two registers.
        64 if element_words(f) == 2 => vec![],
        _ if takes_tiles(f) && across == ACROSS => vec![Form::Tiles],
        // A small tile spends on scaling what halves save.
        _ if sums == FEWEST_SUMS || !f.target.float16 || !may_round(f) || element_words(f) == 2 => plain,
        // Each sum takes a second register while a unit lasts.
        32 => vec![Form::Halves],
        _ => vec![],
    }
}
