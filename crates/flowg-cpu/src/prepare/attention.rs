//! Attention, over a KV cache or spelled out in the graph.

use flowg_compile::schedule::{Branch, PlainAttention, result_of};
use flowg_ir::{BinaryOp, DType, Op, Value};

use super::Preparer;
use super::values::clamped;
use crate::expr::{Expr, Kind, Sink, Source};
use crate::phases::attention::{Attention, Cache, MANY_ROWS, Scores};

impl Preparer<'_> {
    /// Makes `value` what the kernel holds.
    fn hold(&mut self, value: Value) {
        self.known.insert(value, Expr::new(DType::F32, self.len(value), Kind::Resident(0)).cast(self.dtype(value)));
    }

    fn attention(&mut self, branch: &Branch, operands: [Expr; 3], scores: Scores, sizes: [usize; 6]) {
        let [tokens, heads, sharing, slots, width, value_width] = sizes;
        let [queries, keys, values] = operands.map(|operand| Source::new(&operand.cast(DType::F32)));
        self.hold(result_of(self.node(branch.anchors[0])));
        let ((expr, place), rows) =
            (self.output(branch), Attention::cut(tokens * sharing, heads, self.setting.threads));
        let sink = Sink::new(&expr, place);
        self.push(Attention {
            queries,
            keys,
            values,
            scores,
            sink,
            tokens,
            heads,
            sharing,
            slots,
            width,
            value_width,
            rows,
        });
    }

    /// The keys or the values of a cache, times their scales.
    fn entries(&mut self, cache: Value, scales: Option<Value>) -> Expr {
        let entries = self.value(cache);
        scales.map_or(entries.clone(), |scales| {
            let factors = self.value(scales).cast(DType::F32).stretch(self.shape(cache)[3] / self.shape(scales)[3]);
            entries.cast(DType::F32).binary(BinaryOp::Mul, &factors)
        })
    }

    pub(super) fn cached_attention(&mut self, branch: &Branch) {
        let node = self.node(branch.anchors[0]);
        let Op::CachedAttention(cached) = node.op() else { unreachable!("it is an attention") };
        let x = cached.operands(node.operands()).expect("the graph is verified");
        let (given, keys) = (self.shape(result_of(node)), self.shape(x.keys));
        let table = x.pages.map_or_else(|| vec![keys[0], 1], |pages| self.shape(pages));
        let mut indices = |indices: Value, len: usize| Source::new(&clamped(&self.value(indices), len));
        let cache = Cache {
            scale: cached.scale.get(),
            window: cached.window as usize,
            cap: cached.cap.get(),
            sequences: indices(x.sequences, table[0]),
            positions: indices(x.positions, table[1] * keys[1]),
            firsts: x.firsts.map(|firsts| indices(firsts, table[1] * keys[1])),
            pages: x.pages.map(|pages| (indices(pages, keys[0]), table[1])),
            sinks: x.sinks.map(|sinks| Source::new(&self.value(sinks))),
            value_pitch: self.shape(x.values)[3],
        };
        let [key_scales, value_scales] = x.scales.map_or([None; 2], |scales| scales.map(Some));
        let operands = [self.value(x.queries), self.entries(x.keys, key_scales), self.entries(x.values, value_scales)];
        let sizes = [given[0], keys[2], given[1] / keys[2], keys[1], keys[3], given[2]];
        self.attention(branch, operands, Scores::Cached(Box::new(cache)), sizes);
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
        self.attention(branch, operands, scores, [tokens, heads, 1, slots, width, width]);
    }
}
