//! Attention, over a KV cache or spelled out in the graph.

use flowg_compile::schedule::{Branch, PlainAttention, result_of};
use flowg_ir::{BinaryOp, CachedAttention, DType, Op, Value};

use super::Preparer;
use super::values::clamped;
use crate::expr::{Expr, Kind, Sink, Source};
use crate::phases::attention::{Attention, MANY_ROWS, Scores};

impl Preparer<'_> {
    /// Makes `value` what the kernel holds.
    fn hold(&mut self, value: Value) {
        self.known.insert(value, Expr::new(DType::F32, self.len(value), Kind::Resident(0)).cast(self.dtype(value)));
    }

    fn attention(&mut self, branch: &Branch, operands: [Expr; 3], scores: Scores, sizes: [usize; 5]) {
        let [tokens, heads, sharing, slots, width] = sizes;
        let [queries, keys, values] = operands.map(|operand| Source::new(&operand.cast(DType::F32)));
        self.hold(result_of(self.node(branch.anchors[0])));
        let ((expr, place), rows) =
            (self.output(branch), Attention::cut(tokens * sharing, heads, self.setting.threads));
        let sink = Sink::new(&expr, place);
        self.push(Attention { queries, keys, values, scores, sink, tokens, heads, sharing, slots, width, rows });
    }

    pub(super) fn cached_attention(&mut self, branch: &Branch) {
        let node = self.node(branch.anchors[0]);
        let (
            &Op::CachedAttention(CachedAttention { scale, window, cap, .. }),
            &[queries, keys, values, sequences, positions],
        ) = (node.op(), node.operands())
        else {
            unreachable!("it is an attention")
        };
        let (asking, cache) = (self.shape(queries), self.shape(keys));
        let [sequences, positions] = [(sequences, 0), (positions, 1)]
            .map(|(index, axis)| Source::new(&clamped(&self.value(index), cache[axis])));
        let operands = [queries, keys, values].map(|operand| self.value(operand));
        let sizes = [asking[0], cache[2], asking[1] / cache[2], cache[1], cache[3]];
        self.attention(
            branch,
            operands,
            Scores::Cached { scale: scale.get(), window: window as usize, cap: cap.get(), sequences, positions },
            sizes,
        );
    }

    pub(super) fn plain_attention(&mut self, branch: &Branch, plain: &PlainAttention) {
        let (first, last) = (self.node(plain.scores), self.node(branch.anchors[0]));
        let (result, values) = (result_of(last), last.operands()[1]);
        let rank = self.shape(result).len();
        let ([heads, tokens, width], slots) = (self.around(result, rank - 2), self.shape(values)[rank - 2]);
        if slots == 0 {
            self.known.insert(result, Expr::constant(self.dtype(result), self.len(result), 0));
            return self.finish(branch);
        }
        let mut operands = [first.operands()[0], first.operands()[1], values].map(|operand| self.value(operand));
        if let Op::MatMul { transpose_b: false, .. } = first.op() {
            operands[1] = operands[1].transpose(&[heads, width, slots], &[0, 2, 1]);
        }
        self.hold(result_of(first));
        if let [adds @ .., scale] = &plain.steps[..]
            && adds.iter().all(|&step| *self.node(step).op() == Op::Binary(BinaryOp::Add))
        {
            let scaled = result_of(self.node(*scale));
            let product = self.value(scaled).without_division();
            self.known.insert(scaled, product);
        }
        let mut logits = self.value(self.node(plain.softmax).operands()[0]);
        if tokens >= MANY_ROWS {
            logits = logits.transpose(&[heads, tokens, slots], &[0, 2, 1]);
        }
        let scores = Scores::Plain { logits: Source::new(&logits), is_guarded: plain.guard.is_some() };
        self.attention(branch, operands, scores, [tokens, heads, 1, slots, width]);
    }
}
