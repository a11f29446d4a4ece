//! Attention for many tokens on cooperative matrices, in one pass over the keys with a running softmax.
//!
//! A workgroup takes some tokens of one head, and each subgroup a strip of them. Scores pass through workgroup memory
//! to the lanes, which turn them into weights. Values are requested before the scores are computed, and the next keys
//! before the values are used.
//!
//! A weight of zero would not hide a value of a cache that is not finite, so those are staged as zeros. If there were any,
//! each token adds the ones that it sees at the end.

use super::attention::NO_SCORE;
use super::problem::Problem;
use super::{Fused, Launch};
use crate::claims::AttentionTiles;
use crate::kernel::{Builtin, Index, Role, Scope, Shared, Ty, Val, Var};

struct TileAttention<'f, 'k> {
    f: &'f Fused<'k>,
    p: &'f Problem<'f, 'k>,
    shape: AttentionTiles,
    /// Keys, then values; before that, the queries.
    staged: Shared<'k>,
    /// For each token its scores. Its weights then replace them, followed by the factor that rescales its sums.
    strips: Shared<'k>,
    /// Where this subgroup's strip starts, and where this lane's token's line does.
    strip: Index<'k>,
    line: Index<'k>,
    /// Which of the lanes that share the token this is, and how many do.
    part: Index<'k>,
    parts: u32,
    largest: Var<'k>,
    /// This lane's part of the sum of the token's weights.
    total: Var<'k>,
    sums: Vec<Var<'k>>,
    /// Not zero once this thread has staged a zero for a value that is not finite.
    left_out: Var<'k>,
}

pub(super) fn write<'k>(f: &Fused<'k>) -> Launch {
    let (k, p) = (f.k, &Problem::of(f));
    let work = f.target.guess(&(&p.tokens * &p.heads));
    let (tokens, shape) =
        (&p.tokens, AttentionTiles::choose(p.width, work, f.target).expect("chosen only where a shape suits"));
    let ([m, n, side], threads) = (shape.sides, shape.subgroups * f.target.subgroup);
    k.threads(threads);

    // Later tokens see more keys, so they start first.
    let groups = tokens.ceil_div(&shape.tokens().into());
    let (head, top) = (k.group(0), (f.dim(&groups).val() - 1 - k.group(1).val()).index() * shape.tokens());
    let strip_top = k.builtin(Builtin::Subgroup).below(shape.subgroups) * m;
    let (part, row) = k.builtin(Builtin::Lane).below(f.target.subgroup).div_rem(m);
    let token = top + strip_top + row;
    let (sequence, seen) = p.context(token.clamp(f.dim(tokens)));
    let (sequence, first_seen) = (sequence.val(), p.first(seen));
    let zero = k.constant(Ty::Matrix(Role::Sum, m, n), 0);
    let t = TileAttention {
        f,
        p,
        shape,
        staged: k.shared(Ty::U32X4, shape.staged_len()),
        strips: k.shared(Ty::U32X4, shape.strips_len()),
        strip: strip_top * shape.strip_stride(),
        line: (strip_top + row) * shape.strip_stride(),
        part,
        parts: f.target.subgroup / m,
        largest: k.var(k.f32(NO_SCORE)),
        total: k.var(k.f32(0.0)),
        sums: (0..shape.width / n).map(|_| k.var(zero)).collect(),
        left_out: k.var(k.u32(0)),
    };

    t.fetch(0, shape.tokens(), false, &|line, feature| p.query([(top + line).clamp(f.dim(tokens)), head, feature]))();
    k.barrier(Scope::Workgroup);
    let query_tile =
        |i: u32| t.staged.rows(Ty::Matrix(Role::A, m, side), strip_top * shape.stride() + i * side / 8, shape.stride());
    let queries: Vec<_> = (0..shape.width / side).map(query_tile).collect();

    // The tokens usually belong to one sequence, but need not.
    let [lowest, highest] = k.across(threads, [sequence; 2], |[a, b], [c, d]| [a.min(c), b.max(d)]);
    k.repeat((highest - lowest + 1).index(), |i| {
        let current = lowest.index() + i;
        let visible = sequence.eq(current.val()).select(seen.val(), 0);
        k.barrier(Scope::Workgroup);
        let len = k.max_across(threads, visible);
        let start = match first_seen.as_constant() {
            Some(_) => first_seen,
            None => k.across(threads, [visible.ne(0).select(first_seen.val(), len)], |[a], [b]| [a.min(b)])[0].index(),
        };
        let at = |step: Index<'k>, line: Index<'k>, feature| {
            [current, (start + step * shape.block + line).clamp(len.max(1).index()), head, feature]
        };
        let fetch_keys = |step| t.fetch(0, shape.block, false, &|line, feature| p.key(at(step, line, feature)));
        fetch_keys(k.index(0))();
        k.barrier(Scope::Workgroup);
        k.repeat((len - start.val()).index().div_ceil(shape.block), |step| {
            let stage_values =
                t.fetch(shape.block, shape.block, p.is_cached(), &|line, feature| p.value(at(step, line, feature)));
            t.score(&queries);
            t.weigh(start + step * shape.block, first_seen, visible, |slot, product| {
                p.score([token.clamp(f.dim(tokens)), head, slot.clamp(seen)], product)
            });
            stage_values();
            k.barrier(Scope::Workgroup);
            let stage_keys = fetch_keys(step + 1);
            t.accumulate();
            stage_keys();
            k.barrier(Scope::Workgroup);
        });
    });

    let total = k.across_strides(m, t.total.get(), |a, b| a + b);
    let left_out = p.is_cached().then(|| k.max_across(threads, t.left_out.get()).ne(0));
    for (sums, first) in t.sums.chunks((shape.block / n) as usize).zip((0..).step_by(shape.block as usize)) {
        sums.iter()
            .zip(0u32..)
            .for_each(|(sum, j)| t.strips.set_rows(t.strip + j * n / 4, shape.strip_stride(), sum.get()));
        k.barrier(Scope::Subgroup);
        let own = sums.len() as u32 * n / 4 / t.parts;
        if let Some(left_out) = left_out {
            k.when(left_out, || {
                k.repeat(own, |i| {
                    let vector = part * own + i;
                    let value = |slot, j: u32| p.value([sequence.index(), slot, head, vector * 4 + first + j]);
                    t.restore(vector, [first_seen, seen], value);
                });
            });
        }
        k.when(token.lt(f.dim(tokens)), || {
            for vector in (0..own).map(|i| part * own + i) {
                let (feature, sums) = (vector * 4 + first, t.strips.get(t.line + vector).bits(Ty::F32X4));
                p.finish([token, head, feature], sums.lanes(), total);
            }
        });
        k.barrier(Scope::Subgroup);
    }
    Launch::of(&p.heads, groups, 1)
}

impl<'f, 'k> TileAttention<'f, 'k> {
    /// Requests `count` lines of features, and returns what stages them from `first_line` on.
    fn fetch(
        &self,
        first_line: u32,
        count: u32,
        only_finite: bool,
        element: &dyn Fn(Index<'k>, Index<'k>) -> Val<'k>,
    ) -> impl Fn() + use<'k> {
        let (k, shape, staged) = (self.f.k, self.shape, self.staged);
        let left_out = self.left_out;
        let threads = shape.subgroups * self.f.target.subgroup;
        let fetch = |round: u32| {
            let (line, piece) = (k.threads(threads) + round * threads).div_rem(shape.width / 8);
            let floats: [_; 8] = self.f.rounding(|| std::array::from_fn(|i| element(line, piece * 8 + i as u32)));
            (line.lt(count), (line + first_line) * shape.stride() + piece, floats)
        };
        let fetched: Vec<_> = (0..(count * shape.width / 8).div_ceil(threads)).map(fetch).collect();
        move || {
            for (wanted, place, floats) in &fetched {
                k.when(*wanted, || {
                    let halves = Val::halves(floats);
                    staged.set(*place, halves);
                    if only_finite {
                        // An exponent of all ones carries into the sign.
                        let flags = |word: Val<'k>| ((word & 0x7C00_7C00) + 0x0400_0400) & 0x8000_8000;
                        let any = halves.lanes().map(flags).fold(k.u32(0), |any, flags| any | flags);
                        k.when(any.ne(0), || {
                            let finite: Vec<_> =
                                halves.lanes().map(|word| word & !((flags(word) >> 15) * 0xFFFF)).collect();
                            staged.set(*place, k.vector(&finite));
                            left_out.set(any);
                        });
                    }
                });
            }
        }
    }

    /// Adds, to four of this token's sums, the values among `slots` that are not finite as halves.
    fn restore(&self, vector: Index<'k>, [first, end]: [Index<'k>; 2], value: impl Fn(Index<'k>, u32) -> Val<'k>) {
        let k = self.f.k;
        let sums: Vec<_> = self.strips.get(self.line + vector).bits(Ty::F32X4).lanes().map(|sum| k.var(sum)).collect();
        k.repeat((end.val() - first.val()).index(), |i| {
            for (sum, value) in sums.iter().zip((0..).map(|j| value(first + i, j))) {
                sum.update(|sum| value.abs().lt(65_520.0).select(sum, sum + value * f32::MAX));
            }
        });
        self.strips
            .set(self.line + vector, k.vector(&sums.iter().map(|sum| sum.get().bits(Ty::U32)).collect::<Vec<_>>()));
    }

    fn score(&self, queries: &[Val<'k>]) {
        let (k, shape, [m, n, side]) = (self.f.k, self.shape, self.shape.sides);
        for first in (0..shape.block).step_by(n as usize) {
            let scores = queries.iter().zip(0u32..).fold(k.constant(Ty::Matrix(Role::Sum, m, n), 0), |sum, (q, i)| {
                let start = k.index(first * shape.stride() + i * side / 8);
                q.mul_add(self.staged.columns(Ty::Matrix(Role::B, side, n), start, shape.stride()), sum)
            });
            self.strips.set_rows(self.strip + first / 4, shape.strip_stride(), scores);
        }
        k.barrier(Scope::Subgroup);
    }

    /// Turns the scores of the keys from `first` on into weights, of which only those in `start..visible` get any.
    fn weigh(
        &self,
        first: Index<'k>,
        start: Index<'k>,
        visible: Val<'k>,
        score: impl Fn(Index<'k>, Val<'k>) -> Val<'k>,
    ) {
        let (k, shape, [m, n, _]) = (self.f.k, self.shape, self.shape.sides);
        let own = shape.block / self.parts;
        let remaining = (visible - (first + self.part * own).val()).bits(Ty::I32);
        let scores =
            (0..own / 4).flat_map(|i| self.strips.get(self.line + self.part * (own / 4) + i).bits(Ty::F32X4).lanes());
        let sees = |i: u32| remaining.gt(i) & !(first + self.part * own + i).lt(start);
        let scores: Vec<_> = scores
            .zip(0u32..)
            .map(|(s, i)| sees(i).select(score(first + self.part * own + i, s), f32::NEG_INFINITY))
            .collect();
        let before = self.largest.get();
        let largest = k.across_strides(m, Val::tree(&scores, Val::max), Val::max).max(before);
        let (rescale, weights) =
            (self.p.weight(before - largest), scores.iter().map(|&s| self.p.weight(s - largest)).collect::<Vec<_>>());
        self.largest.set(largest);
        self.total.update(|total| total.mul_add(rescale, Val::sum(weights.iter().copied())));

        k.barrier(Scope::Subgroup);
        for (weights, i) in weights.chunks(8).zip(0u32..) {
            self.strips.set(self.line + self.part * (own / 8) + i, Val::halves(weights));
        }
        let vectors = n / 4 / self.parts;
        for i in 0..vectors {
            self.strips
                .set(self.line + self.part * vectors + (shape.block / 8 + i), k.vector(&[rescale.bits(Ty::U32); 4]));
        }
    }

    fn accumulate(&self) {
        let (k, shape, [m, n, side]) = (self.f.k, self.shape, self.shape.sides);
        let tile = |ty, vector: u32| self.strips.rows(ty, self.strip + vector, shape.strip_stride());
        let rescale = tile(Ty::Matrix(Role::Sum, m, n), shape.block / 8);
        let weights: Vec<_> =
            (0..shape.block / side).map(|i| tile(Ty::Matrix(Role::A, m, side), i * side / 8)).collect();
        for (sum, j) in self.sums.iter().zip(0u32..) {
            sum.set(weights.iter().zip(0u32..).fold(sum.get() * rescale, |sum, (weights, i)| {
                let start = k.index((shape.block + i * side) * shape.stride() + j * n / 8);
                weights.mul_add(self.staged.rows(Ty::Matrix(Role::B, side, n), start, shape.stride()), sum)
            }));
        }
    }
}
