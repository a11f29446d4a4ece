//! What the attention templates need to know of an attention, whether over a cache or spelled out in the graph.

use std::f32::consts::LOG2_E;

use flowg_ir::{CachedAttention, Dim, Node, Op, Value};

use super::{Fused, known, scalar};
use crate::kernel::{Index, Ty, Val};

enum Source<'k> {
    Cached {
        operands: [Value; 5],
        scale: f32,
        window: u32,
        cap: f32,
    },
    /// Each index into the batch axes is a head. `logits` is what the softmax takes.
    Plain {
        batch: &'k [Dim],
        scores: &'k Node,
        logits: Value,
        values: Value,
    },
}

pub(super) struct Problem<'f, 'k> {
    f: &'f Fused<'k>,
    source: Source<'k>,
    pub(super) tokens: Dim,
    pub(super) heads: Dim,
    /// Neighbouring heads that have the same keys and values.
    pub(super) sharing: u32,
    /// Features in a head.
    pub(super) width: u32,
}

impl<'f, 'k> Problem<'f, 'k> {
    pub(super) fn of(f: &'f Fused<'k>) -> Self {
        let node = f.anchor().1;
        let shape = f.shape(node.results()[0]);
        let (rank, width) = (shape.len(), known(&shape[shape.len() - 1]));
        if let Some(plain) = &f.group.attention {
            let (batch, logits) = (&shape[..rank - 2], f.node(plain.softmax).operands()[0]);
            let source = Source::Plain { batch, scores: f.node(plain.scores), logits, values: node.operands()[1] };
            return Self {
                f,
                source,
                tokens: shape[rank - 2].clone(),
                heads: batch.iter().product(),
                sharing: 1,
                width,
            };
        }
        let (&Op::CachedAttention(CachedAttention { scale, window, cap, .. }), Ok(operands)) =
            (node.op(), <[Value; 5]>::try_from(node.operands()))
        else {
            unreachable!("the anchor is an attention")
        };
        let (source, sharing) = (
            Source::Cached { operands, scale: scale.get(), window, cap: cap.get() },
            known(&shape[1]) / known(&f.shape(operands[1])[2]),
        );
        Self { f, source, tokens: shape[0].clone(), heads: shape[1].clone(), sharing, width }
    }

    /// The sequence of a token, and the end of the slots that the token sees.
    pub(super) fn context(&self, token: Index<'k>) -> (Index<'k>, Index<'k>) {
        let f = self.f;
        match self.source {
            Source::Cached { operands: [_, keys, _, sequences, positions], .. } => (
                f.clamped(sequences, &[token], &f.shape(keys)[0]),
                f.clamped(positions, &[token], &f.shape(keys)[1]) + 1,
            ),
            Source::Plain { batch, values, .. } => (f.k.index(0), f.dim(&f.shape(values)[batch.len()])),
        }
    }

    /// The first slot that a token sees, given their end.
    pub(super) fn first(&self, end: Index<'k>) -> Index<'k> {
        match self.source {
            Source::Cached { window: window @ 1.., .. } => (end.val().max(window) - window).index(),
            _ => self.f.k.index(0),
        }
    }

    pub(super) fn is_cached(&self) -> bool {
        matches!(self.source, Source::Cached { .. })
    }

    fn in_head(&self, value: Value, batch: &[Dim], head: Index<'k>, at: [Index<'k>; 2]) -> Val<'k> {
        self.f.at(value, &[&self.f.unflatten(batch, head)[..], &at].concat())
    }

    pub(super) fn query(&self, [token, head, feature]: [Index<'k>; 3]) -> Val<'k> {
        match self.source {
            Source::Cached { operands, .. } => self.f.at(operands[0], &[token, head, feature]),
            Source::Plain { batch, scores, .. } => self.in_head(scores.operands()[0], batch, head, [token, feature]),
        }
    }

    pub(super) fn key(&self, [sequence, slot, head, feature]: [Index<'k>; 4]) -> Val<'k> {
        match self.source {
            Source::Cached { operands, .. } => self.f.at(operands[1], &[sequence, slot, head / self.sharing, feature]),
            Source::Plain { batch, scores, .. } => {
                let by_rows = matches!(scores.op(), Op::MatMul { transpose_b: true, .. });
                self.in_head(scores.operands()[1], batch, head, if by_rows { [slot, feature] } else { [feature, slot] })
            }
        }
    }

    pub(super) fn value(&self, [sequence, slot, head, feature]: [Index<'k>; 4]) -> Val<'k> {
        match self.source {
            Source::Cached { operands, .. } => self.f.at(operands[2], &[sequence, slot, head / self.sharing, feature]),
            Source::Plain { batch, values, .. } => self.in_head(values, batch, head, [slot, feature]),
        }
    }

    /// The score of a key, from its product with the query.
    pub(super) fn score(&self, [token, head, slot]: [Index<'k>; 3], product: Val<'k>) -> Val<'k> {
        match self.source {
            Source::Cached { scale, cap: 0.0, .. } => product * (scale * LOG2_E),
            Source::Cached { scale, cap, .. } => scalar::tanh(product * (scale / cap)) * (cap * LOG2_E),
            Source::Plain { batch, scores, logits, .. } => {
                self.f.hold(scores.results()[0], vec![product]);
                self.in_head(logits, batch, head, [token, slot])
            }
        }
    }

    /// The weight of a score that lies `difference` above the largest.
    pub(super) fn weight(&self, difference: Val<'k>) -> Val<'k> {
        match self.source {
            Source::Cached { .. } => difference.exp2(),
            // Masks use the most negative float, which must not be scaled before the largest score is taken off.
            Source::Plain { .. } => (difference * LOG2_E).exp2(),
        }
    }

    pub(super) fn is_guarded(&self) -> bool {
        self.f.group.attention.as_ref().is_some_and(|plain| plain.guard.is_some())
    }

    /// Whether a guard makes zeros of the row whose weights have this sum. A softmax is NaN for a whole row or not at all.
    pub(super) fn is_zeroed(&self, total: Val<'k>) -> Val<'k> {
        if self.is_guarded() { !total.gt(0.0) } else { self.f.k.constant(Ty::BOOL, 0) }
    }

    /// Writes a run of a head's features, from their weighted sums and the sum of the weights, with `change` of each.
    pub(super) fn finish(
        &self,
        [token, head, first]: [Index<'k>; 3],
        sums: impl Iterator<Item = Val<'k>>,
        total: Val<'k>,
        change: impl Fn(Val<'k>) -> Val<'k>,
    ) {
        let inverse = total.splat(1.0) / total;
        let (outer, inverse) = match self.source {
            Source::Cached { .. } => (vec![token, head], inverse),
            Source::Plain { batch, .. } => {
                let no_keys = self.context(token).1.lt(1);
                ([self.f.unflatten(batch, head), vec![token]].concat(), no_keys.select(total.splat(0.0), inverse))
            }
        };
        self.f.finish(self.f.anchor().0, &outer, first, &[sums.map(|sum| change(sum * inverse)).collect()]);
    }
}
