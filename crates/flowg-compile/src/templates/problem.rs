//! What the attention templates need to know of an attention, whether over a cache or spelled out in the graph.

use std::f32::consts::LOG2_E;

use flowg_ir::{AttentionOperands, CachedAttention, Dim, Node, Op, Value};

use super::{Fused, known, scalar};
use crate::kernel::{Index, Ty, Val};

enum Source<'k> {
    Cached {
        operands: AttentionOperands<Value>,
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
    /// Features in a query or a key, and in a value.
    pub(super) width: u32,
    pub(super) value_width: u32,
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
                value_width: width,
            };
        }
        let Op::CachedAttention(ref cached @ CachedAttention { scale, window, cap, .. }) = *node.op() else {
            unreachable!("the anchor is an attention")
        };
        let operands = cached.operands(node.operands()).expect("the graph is verified");
        let (source, keys) =
            (Source::Cached { operands, scale: scale.get(), window, cap: cap.get() }, f.shape(operands.keys));
        let (tokens, heads, sharing) = (shape[0].clone(), shape[1].clone(), known(&shape[1]) / known(&keys[2]));
        Self { f, source, tokens, heads, sharing, width: known(&keys[3]), value_width: width }
    }

    /// The sequence of a token, and the end of the slots that the token sees.
    pub(super) fn context(&self, token: Index<'k>) -> (Index<'k>, Index<'k>) {
        let f = self.f;
        match self.source {
            Source::Cached { operands: AttentionOperands { keys, sequences, positions, pages, .. }, .. } => {
                let streams = &f.shape(pages.unwrap_or(keys))[0];
                let slots = pages.map_or(1.into(), |pages| f.shape(pages)[1].clone()) * &f.shape(keys)[1];
                (f.clamped(sequences, &[token], streams), f.clamped(positions, &[token], &slots) + 1)
            }
            Source::Plain { batch, values, .. } => (f.k.index(0), f.dim(&f.shape(values)[batch.len()])),
        }
    }

    /// The first slot that a token sees, given their end.
    pub(super) fn first(&self, token: Index<'k>, end: Index<'k>) -> Index<'k> {
        let Source::Cached { window, operands, .. } = self.source else { return self.f.k.index(0) };
        let first = if window == 0 { self.f.k.index(0) } else { (end.val().max(window) - window).index() };
        operands.firsts.map_or(first, |firsts| {
            let given = self.f.at(firsts, &[token]).max(0).bits(Ty::U32);
            given.min(end.val() - 1).max(first.val()).index()
        })
    }

    pub(super) fn is_cached(&self) -> bool {
        matches!(self.source, Source::Cached { .. })
    }

    fn in_head(&self, value: Value, batch: &[Dim], head: Index<'k>, at: [Index<'k>; 2]) -> Val<'k> {
        self.f.at(value, &[&self.f.unflatten(batch, head)[..], &at].concat())
    }

    pub(super) fn query(&self, [token, head, feature]: [Index<'k>; 3]) -> Val<'k> {
        match self.source {
            Source::Cached { operands, .. } => self.f.at(operands.queries, &[token, head, feature]),
            Source::Plain { batch, scores, .. } => self.in_head(scores.operands()[0], batch, head, [token, feature]),
        }
    }

    /// An element of the keys or the values of a cache, which are `which` 0 and 1.
    fn entry(&self, x: &AttentionOperands<Value>, which: usize, at: [Index<'k>; 4]) -> Val<'k> {
        let (f, cache, [sequence, slot, head, feature]) = (self.f, [x.keys, x.values][which], at);
        let (page, slot) = x.pages.map_or((sequence, slot), |pages| {
            let (number, within) = slot.div_rem(known(&f.shape(cache)[1]));
            (f.clamped(pages, &[sequence, number], &f.shape(cache)[0]), within)
        });
        let element = f.at(cache, &[page, slot, head / self.sharing, feature]);
        x.scales.map_or(element, |scales| {
            let block = known(&f.shape(cache)[3]) / known(&f.shape(scales[which])[3]);
            element.convert(Ty::F32) * f.at(scales[which], &[page, slot, head / self.sharing, feature / block])
        })
    }

    pub(super) fn key(&self, at @ [_, slot, head, feature]: [Index<'k>; 4]) -> Val<'k> {
        match self.source {
            Source::Cached { operands, .. } => self.entry(&operands, 0, at),
            Source::Plain { batch, scores, .. } => {
                let by_rows = matches!(scores.op(), Op::MatMul { transpose_b: true, .. });
                self.in_head(scores.operands()[1], batch, head, if by_rows { [slot, feature] } else { [feature, slot] })
            }
        }
    }

    pub(super) fn value(&self, at @ [_, slot, head, feature]: [Index<'k>; 4]) -> Val<'k> {
        match self.source {
            Source::Cached { operands, .. } => self.entry(&operands, 1, at),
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

    /// The sum of a head's weights, relative to the `largest` score, with that of its sink.
    pub(super) fn with_sink(&self, head: Index<'k>, total: Val<'k>, largest: impl FnOnce() -> Val<'k>) -> Val<'k> {
        let Source::Cached { operands: AttentionOperands { sinks: Some(sinks), .. }, .. } = self.source else {
            return total;
        };
        total + self.weight(self.f.at(sinks, &[head]) * LOG2_E - largest())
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
