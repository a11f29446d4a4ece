//! Groups that work along one axis: reductions, norms and short sorts.

use flowg_compile::schedule::{Branch, result_of};
use flowg_ir::{BinaryOp, DType, Node, Op, ReduceOp, RmsNorm, UnaryOp};

use super::Preparer;
use super::values::padded;
use crate::expr::{Affine, CHUNK, Expr, Function, Kind, Sink, Source, register};
use crate::memory::Place;
use crate::phases::Cut;
use crate::phases::fold::{Columns, Fold, Pass, Passes};
use crate::phases::line::{Job, Lines};
use crate::simd::LANES;

/// Longer axes are folded in pieces of these lengths first, which threads share and which keep rounding errors small.
const LINE_PIECE: usize = 4096;
const COLUMN_PIECE: usize = 256;

pub(super) fn identity(op: ReduceOp, dtype: DType, len: usize) -> Expr {
    Expr::constant(dtype, len, op.identity(dtype))
}

impl Preparer<'_> {
    /// A fold of `len` elements for each result, and those results.
    fn fold(&mut self, op: ReduceOp, x: &Expr, len: usize) -> (Fold, Expr) {
        let dtype = register(x.dtype);
        let place = self.temporary(x.len / len, dtype.bytes());
        (Fold { source: Source::new(&x.cast(dtype)), op: op.step(), dtype, len, place }, Expr::memory(dtype, place))
    }

    /// Adds a fold along the last axis to the chain that is being made, and gives its results.
    fn chain(&mut self, op: ReduceOp, x: &Expr, len: usize) -> Expr {
        let (fold, results) = self.fold(op, x, len);
        let lines = Cut::new(results.len, len, self.setting.threads);
        self.chain.get_or_insert(Passes { passes: vec![], len, lines }).passes.push(Pass::Fold(fold));
        results
    }

    /// Ends the chain, with the pass that writes an expression if there is one.
    pub(super) fn end_chain(&mut self, output: Option<(Expr, Place)>) {
        let mut chain = self.chain.take().expect("a fold has begun it");
        chain
            .passes
            .extend(output.map(|(expr, place)| Pass::Write(Sink::new(&expr, place), expr.len / chain.lines.count())));
        self.push(chain);
    }

    /// Each element of `x` so many times. In a chain, what is computed for each line gets a pass of its own.
    pub(super) fn stretch(&mut self, x: &Expr, times: usize) -> Expr {
        // Only what follows from a fold: anything else may be read for other lines, or before the chain starts.
        let follows = |chain: &Passes| {
            chain.passes.iter().any(|pass| matches!(pass, Pass::Fold(fold) if x.follows(|kind| matches!(kind, Kind::Memory(place) if *place == fold.place))))
        };
        if !matches!(*x.kind, Kind::Apply(..)) || !self.chain.as_ref().is_some_and(follows) {
            return x.stretch(times);
        }
        let place = self.temporary(x.len, x.dtype.bytes());
        self.chain.iter_mut().for_each(|chain| chain.passes.push(Pass::Write(Sink::new(x, place), 1)));
        Expr::memory(x.dtype, place).stretch(times)
    }

    /// Begins a chain.
    pub(super) fn norm(&mut self, node: &Node) -> Expr {
        let (&Op::RmsNorm(RmsNorm { epsilon, .. }), &[x, weight]) = (node.op(), node.operands()) else {
            unreachable!("it is a norm")
        };
        let (dtype, len) = (self.dtype(x), self.len(weight));
        let [x, weight] = [x, weight].map(|operand| self.value(operand).cast(register(dtype)));
        let sums = self.chain(ReduceOp::Sum, &x.binary(BinaryOp::Mul, &x), len);
        let mean = sums.binary(BinaryOp::Div, &sums.like(len as i64)).binary(BinaryOp::Add, &sums.like(epsilon.get()));
        let scale = self.stretch(&Expr::apply(Function::Unary(UnaryOp::Rsqrt), mean.dtype, &[&mean]), len);
        let weight = weight.view(&Affine::new(0, &[sums.len, len], &[0, 1]));
        x.binary(BinaryOp::Mul, &scale).binary(BinaryOp::Mul, &weight).cast(dtype)
    }

    /// Adds the phases that fold the middle axis, which is not empty, and gives their results.
    fn reduce(&mut self, op: ReduceOp, x: &Expr, [outer, len, inner]: [usize; 3]) -> Expr {
        let piece = if inner == 1 { LINE_PIECE } else { COLUMN_PIECE };
        if (2..LANES).contains(&inner) {
            return self.reduce(op, &x.transpose(&[outer, len, inner], &[0, 2, 1]), [outer * inner, len, 1]);
        } else if len > 2 * piece {
            let pieces = len.div_ceil(piece);
            let x = padded(x, [outer, len, inner], [0, pieces * piece - len], &identity(op, x.dtype, 1));
            let partial = self.reduce(op, &x, [outer * pieces, piece, inner]);
            return self.reduce(op, &partial, [outer, pieces, inner]);
        }
        if let Some(folded) = x.fold_windows(op.step(), [outer, len, inner]) {
            return folded;
        } else if inner == 1 {
            let results = self.chain(op, x, len);
            self.end_chain(None);
            return results;
        }
        let (fold, results) = self.fold(op, x, len);
        let strips = Cut::new(outer * inner.div_ceil(CHUNK), len * inner.min(CHUNK), self.setting.threads);
        self.push(Columns { fold, inner, strips });
        results
    }

    /// Adds the phase that does a job along the middle axis, and gives its results.
    fn along(&mut self, job: Job, x: &Expr, [outer, len, inner]: [usize; 3]) -> Expr {
        let dtype = register(x.dtype);
        let source = Source::new(&x.cast(dtype).transpose(&[outer, len, inner], &[0, 2, 1]));
        let (result, each) = (DType::I32, if let Job::Sort { .. } = job { len } else { 1 });
        let place = self.temporary(outer * inner * each, result.bytes());
        self.push(Lines { job, source, dtype, len, place, lines: Cut::new(outer * inner, len, self.setting.threads) });
        Expr::memory(result, place).transpose(&[outer, inner, each], &[0, 2, 1])
    }

    pub(super) fn lines(&mut self, branch: &Branch) {
        let first = self.node(branch.anchors[0]);
        let spreads =
            branch.anchors.len() > 1 || self.len(branch.sink.source(&self.block.graph)) != self.len(result_of(first));
        for &anchor in &branch.anchors {
            let node = self.node(anchor);
            let (input, result) = (node.operands()[0], result_of(node));
            let (x, last) = (self.value(input), self.shape(input).len() - 1);
            let expr = match *node.op() {
                Op::Reduce { op, .. } if x.len == 0 => identity(op, x.dtype, self.len(result)),
                Op::Reduce { op, .. } if spreads => self.chain(op, &x, self.around(input, last)[1]),
                Op::Reduce { op, axis } => self.reduce(op, &x, self.around(input, axis)),
                Op::RmsNorm(_) => self.norm(node),
                Op::Sort { axis, descending } => self.along(Job::Sort { descending }, &x, self.around(input, axis)),
                Op::ArgMax => self.along(Job::ArgMax, &x, self.around(input, last)),
                ref op => unreachable!("{} anchors no line", op.name()),
            };
            self.known.insert(result, expr.cast(self.dtype(result)));
        }
        if self.chain.is_none() {
            return self.finish(branch);
        }
        let output = self.output(branch);
        self.end_chain(Some(output));
    }
}
