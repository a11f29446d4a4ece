//! Staging two dense operands. All threads take part, and neighbours read neighbouring elements.

use flowg_ir::{Op, Value};

use super::Matmul;
use super::shape::{columns, element_words};
use crate::kernel::{Index, Scope, Ty, Val};
use crate::templates::Fused;

/// The most vectors that a thread requests while it multiplies, on NVIDIA's cards and on those with fewer registers.
const MOST_AHEAD: [u32; 2] = [8, 4];

/// Whether neighbours along an axis are likely to be neighbours in memory.
fn is_contiguous(f: &Fused<'_>, value: Value, axis: usize) -> bool {
    let is_last = axis + 1 == f.shape(value).len();
    let Some(node) = f.graph.producer(value).filter(|node| !f.is_read(value) && !node.operands().is_empty()) else {
        return is_last;
    };
    let source = node.operands()[0];
    match node.op() {
        Op::Transpose(order) => is_contiguous(f, source, order[axis]),
        _ if f.shape(source).len() == f.shape(value).len() => is_contiguous(f, source, axis),
        _ => f.shape(source).len().checked_sub(1).is_some_and(|last| is_contiguous(f, source, last) == is_last),
    }
}

/// One vector of a line.
#[derive(Clone, Copy)]
struct Piece<'k> {
    is_right: bool,
    line: Index<'k>,
    vector: Index<'k>,
    exists: Val<'k>,
}

impl<'k> Matmul<'_, 'k> {
    fn operand(&self, is_right: bool) -> Value {
        self.f.node(self.branch.anchors[0]).operands()[usize::from(is_right)]
    }

    /// Whether the depth is an operand's last axis.
    fn lies_along(&self, is_right: bool) -> bool {
        !is_right || matches!(self.f.node(self.branch.anchors[0]).op(), Op::MatMul { transpose_b: true, .. })
    }

    /// This thread's pieces of both operands' lines, which have so many `vectors`.
    fn pieces(&self, vectors: u32) -> Vec<Piece<'k>> {
        let (threads, mut pieces) = (self.shape.threads[0] * self.shape.threads[1], Vec::new());
        for (is_right, lines) in [(false, self.shape.height()), (true, self.shape.width())] {
            let operand = self.operand(is_right);
            let depth_axis = self.f.shape(operand).len() - if self.lies_along(is_right) { 1 } else { 2 };
            for round in 0..(lines * vectors).div_ceil(threads) {
                let task = self.f.k.threads(threads) + round * threads;
                let (line, vector) = match is_contiguous(self.f, operand, depth_axis) {
                    true => task.div_rem(vectors),
                    false => (task % lines, task / lines),
                };
                pieces.push(Piece { is_right, line, vector, exists: task.lt(lines * vectors) });
            }
        }
        pieces
    }

    /// The elements of a piece whose line starts at `first` of the depth.
    fn elements(&self, piece: Piece<'k>, first: Index<'k>) -> Vec<Val<'k>> {
        let (f, operand, len) = (self.f, self.operand(piece.is_right), 4 / element_words(self.f));
        let element = |i| {
            if !piece.is_right {
                return f.along(operand, &self.row((self.corner[0] + piece.line).clamp(self.row_count())), i);
            }
            let column = (self.corner[1] + piece.line).clamp(f.dim(columns(f, self.branch)));
            f.at(operand, &[self.batch, &if self.lies_along(true) { [column, i] } else { [i, column] }].concat())
        };
        let elements = f.padded(self.depth, first + piece.vector * len, len, element);
        elements.into_iter().map(|x| if element_words(f) == 2 { x.convert(Ty::F64) } else { x }).collect()
    }

    fn stage(&self, piece: Piece<'k>, elements: impl Iterator<Item = Val<'k>>) {
        let words = |x: Val<'k>| if x.ty() == Ty::F64 { x.bits(Ty::U64).words().to_vec() } else { vec![x] };
        let (line, words) =
            (if piece.is_right { self.line(0, piece.line) } else { piece.line }, elements.flat_map(words));
        let words: Vec<_> = words.collect();
        self.f.k.when(piece.exists, || self.set(line, piece.vector, &words));
    }

    /// Stages `len` elements of the depth at a time, as `prepare` makes them, and lets `multiply` use them.
    pub(super) fn over_depth(&self, len: u32, prepare: impl Fn(Val<'k>) -> Val<'k>, multiply: impl Fn()) {
        let (f, k) = (self.f, self.f.k);
        let (pieces, steps) = (self.pieces(len * element_words(f) / 4), f.dim(self.depth).div_ceil(len));
        let request = |step: Index<'k>| Vec::from_iter(pieces.iter().map(|&piece| self.elements(piece, step * len)));
        let stage = |all: Vec<Vec<Val<'k>>>| {
            pieces.iter().zip(all).for_each(|(&piece, own)| self.stage(piece, own.into_iter().map(&prepare)));
            k.barrier(Scope::Workgroup);
        };
        if pieces.len() as u32 > MOST_AHEAD[usize::from(!f.target.mma_layout)] {
            return k.repeat(steps, |step| {
                stage(request(step));
                multiply();
                k.barrier(Scope::Workgroup);
            });
        }
        // One more iteration than steps: each requests the elements that the next one stages.
        let types: Vec<Vec<_>> =
            k.aside(|| request(k.index(0)).iter().map(|own| own.iter().map(|x| x.ty()).collect()).collect());
        let zero = |&ty: &Ty| k.var(if ty == Ty::F64 { k.float(ty, 0.0) } else { k.constant(ty, 0) });
        let ahead: Vec<Vec<_>> = types.iter().map(|own| own.iter().map(zero).collect()).collect();
        k.repeat(steps + 1, |step| {
            let has_begun = step.val().ne(0);
            k.when(has_begun, || stage(ahead.iter().map(|own| own.iter().map(|x| x.get()).collect()).collect()));
            k.when(step.lt(steps), || {
                ahead.iter().flatten().zip(request(step).concat()).for_each(|(variable, x)| variable.set(x))
            });
            k.when(has_begun, || {
                multiply();
                k.barrier(Scope::Workgroup);
            });
        });
    }
}
