//! Groups of matmuls: their operands are brought into the forms that the kernels read.

use flowg_compile::schedule::{Group, result_of};
use flowg_ir::{DType, ExpertMatMul, Node, Op, Precision};

use super::Preparer;
use super::values::{clamped, padded};
use crate::expr::{Affine, Expr, Kind, Sink, Source};
use crate::kernels::coded::Quantized;
use crate::kernels::dense::Element;
use crate::kernels::library;
use crate::load::unwidened;
use crate::memory::{LINE, Place};
use crate::phases::Cut;
use crate::phases::block::Words;
use crate::phases::doubles::{Doubles, PANEL};
use crate::phases::experts::Experts;
use crate::phases::matmul::{Branch, Factors, Left, Matmul};
use crate::phases::operand::{Narrow, Quantize, RowFacts};
use crate::simd::LANES;
use crate::weights::{Layout, Panels, UNIT};

/// Rows in shorter segments than this are copied first.
const SHORTEST_SEGMENT: usize = 8;

/// The left operand of all the matmuls of a group, and the forms of it that have been made.
struct Operand {
    expr: Expr,
    depth: usize,
    words: Option<(Place, Affine, Affine)>,
    /// Rounded by units, and by their halves.
    quantized: [Option<Place>; 2],
}

/// A right operand as `[batches, panels, depth, width]`, filled up with zeros.
fn in_panels(x: &Expr, transposed: bool, [batches, depth, width]: [usize; 3]) -> Expr {
    let columns = x.len / batches / depth;
    let (count, zero) = (columns.div_ceil(width), Expr::constant(x.dtype, 1, 0));
    let ends = [0, count * width - columns];
    if transposed {
        padded(x, [batches, columns, depth], ends, &zero).transpose(&[batches * count, width, depth], &[0, 2, 1])
    } else {
        padded(x, [batches * depth, columns, 1], ends, &zero).transpose(&[batches, depth, count, width], &[0, 2, 1, 3])
    }
}

impl Preparer<'_> {
    pub(super) fn matmul(&mut self, group: &Group) {
        let first = self.node(group.branches[0].anchors[0]);
        let (&[input, right, ..], is_float) = (first.operands(), self.dtype(result_of(first)).is_float()) else {
            unreachable!("a matmul has two operands")
        };
        let (dtype, depth) =
            (if is_float { DType::F32 } else { DType::I32 }, self.around(input, self.shape(input).len() - 1)[1]);
        if depth == 0 {
            self.known
                .insert(result_of(first), Expr::constant(self.dtype(result_of(first)), self.len(result_of(first)), 0));
            return self.finish(&group.branches[0]);
        } else if self.dtype(result_of(first)) == DType::F64 {
            self.doubles(first, depth);
            return self.finish(&group.branches[0]);
        }
        if let Some(norm) = group.norm {
            let normed = self.norm(self.node(norm));
            let place = self.temporary(normed.len, normed.dtype.bytes());
            self.known.insert(input, Expr::memory(normed.dtype, place));
            self.end_chain(Some((normed, place)));
        }
        let mut left = Operand { expr: self.value(input).cast(dtype), depth, words: None, quantized: [None; 2] };
        let (batches, mut branches) = (self.shape(right).iter().rev().skip(2).product::<usize>(), Vec::new());
        for branch in &group.branches {
            let mut matmuls = Vec::new();
            for (number, &anchor) in branch.anchors.iter().enumerate() {
                let node = self.node(anchor);
                matmuls.push(self.factors(node, &mut left, batches));
                let held = Expr::new(dtype, self.len(result_of(node)), Kind::Resident(number));
                self.known.insert(result_of(node), held.cast(self.dtype(result_of(node))));
            }
            let (expr, place) = self.output(branch);
            branches.push(Branch {
                matmuls,
                columns: expr.len / (left.expr.len / depth),
                sink: Sink::new(&expr, place),
            });
        }
        if let &[_, _, chosen] = first.operands() {
            let chosen = clamped(&self.value(chosen), batches);
            let chosen = self.stage(&chosen);
            return branches
                .into_iter()
                .for_each(|branch| self.push(Experts { branch, chosen, experts: batches, depth }));
        }
        self.push(Matmul::new(
            branches,
            [batches, left.expr.len / depth / batches, depth],
            self.setting.level,
            self.setting.threads,
        ));
    }

    /// A matmul in f64, whose result is then known.
    fn doubles(&mut self, node: &Node, depth: usize) {
        let [left, right] = [0, 1].map(|operand| self.value(node.operands()[operand]).cast(DType::F64));
        let batches = self.shape(node.operands()[1]).iter().rev().skip(2).product();
        let sizes = [batches, left.len / batches / depth, right.len / batches / depth, depth];
        let transposed = matches!(node.op(), Op::MatMul { transpose_b: true, .. });
        let right = self.stage(&in_panels(&right, transposed, [batches, depth, PANEL]));
        let left = if let Kind::Memory(place) = *left.kind { place } else { self.stage(&left) };
        let place = self.temporary(self.len(result_of(node)), 8);
        self.push(Doubles { left, right, place, sizes });
        self.known.insert(result_of(node), Expr::memory(DType::F64, place));
    }

    fn factors(&mut self, node: &Node, x: &mut Operand, batches: usize) -> Factors {
        let (transpose_b, precision) = match *node.op() {
            Op::MatMul { transpose_b, precision } => (transpose_b, precision),
            Op::ExpertMatMul(ExpertMatMul { precision, .. }) => (true, precision),
            _ => unreachable!("it is a matmul"),
        };
        let weights = node.operands()[1];
        let right = match self.packed(unwidened(&self.block.graph, weights)).filter(|_| transpose_b) {
            Some(panels) => panels.clone(),
            None => {
                let weights = self.value(weights).cast(x.expr.dtype);
                self.panels(&weights, transpose_b, batches, x.depth)
            }
        };
        let left = match right.layout {
            Layout::Coded(ref format) if precision == Precision::Reduced && !format.floats => {
                Left::Quantized(self.quantized(x, format.split))
            }
            Layout::Dense(Element::Bytes) => {
                let (rows, words) = (x.expr.len / x.depth, x.depth.div_ceil(self.setting.level.integers().1));
                let (place, facts) = (self.temporary(rows * words, 4), self.temporary(rows, size_of::<RowFacts>()));
                let cut = Cut::new(rows, x.depth, self.setting.threads);
                self.push(Narrow { source: Source::new(&x.expr), depth: x.depth, words, place, facts, rows: cut });
                let words = Words::new(
                    place,
                    Affine::new(0, &[rows], &[words as isize]),
                    &Affine::identity(words),
                    &right.layout,
                );
                let wide = Box::new([&x.expr, &self.value(weights).cast(DType::I32)].map(Source::new));
                Left::Bytes { words, facts, wide, depth: x.depth }
            }
            _ => {
                let (place, rows, within) = self.words(x);
                let sizes = [rows.len() / batches, self.len(result_of(node)) / rows.len().max(1), x.depth];
                let mut words = Words::new(place, rows, &within, &right.layout);
                // A language model's matmuls are reduced, and there a row must have one result in any batch.
                let is_plain = matches!(node.op(), Op::MatMul { precision: Precision::Exact, .. })
                    && matches!(right.layout, Layout::Dense(Element::F32));
                words.library = self.setting.level.blas().filter(|_| is_plain && library::is_large(sizes));
                Left::Words(words)
            }
        };
        Factors { left, right }
    }

    /// Writes out the panels of a right operand that was not packed at load.
    fn panels(&mut self, x: &Expr, transposed: bool, batches: usize, depth: usize) -> Panels {
        let panels = in_panels(x, transposed, [batches, depth, LANES]);
        let element = if x.dtype == DType::F32 { Element::F32 } else { Element::I32 };
        Panels { layout: Layout::Dense(element), place: self.stage(&panels), panel_bytes: depth * LINE }
    }

    fn quantized(&mut self, x: &mut Operand, by_halves: bool) -> Place {
        *x.quantized[usize::from(by_halves)].get_or_insert_with(|| {
            let units = x.expr.len / UNIT;
            let place = self.temporary(units, size_of::<Quantized>());
            // Up to a few rows take less time to round than to hand out.
            let units = if units <= 512 { Cut::by(units, units) } else { Cut::new(units, UNIT, self.setting.threads) };
            self.push(Quantize { source: Source::new(&x.expr), place, units, by_halves });
            place
        })
    }

    /// The operand in memory, with the map of its rows and that within a row. So the windows of an image are never stored.
    fn words(&mut self, x: &mut Operand) -> (Place, Affine, Affine) {
        let in_place = |expr: &Expr| {
            let (place, map) = expr.in_memory()?;
            let (rows, within) = map.split(x.depth)?;
            let suits = within.inner().stride == 1 && within.inner().len >= SHORTEST_SEGMENT.min(x.depth);
            (suits && within.is_forward()).then_some((place, rows, within))
        };
        let words = x.words.take().or_else(|| in_place(&x.expr));
        let words = words.or_else(|| in_place(&Expr::memory(x.expr.dtype, self.stage(&x.expr))));
        x.words.insert(words.expect("dense rows suit")).clone()
    }
}
