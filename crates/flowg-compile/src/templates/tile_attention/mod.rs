//! Attention for many tokens on cooperative matrices, in one pass over the keys with a running softmax.
//!
//! A workgroup takes some tokens of one head, and each subgroup a strip of them. Scores pass through workgroup memory
//! to the lanes, which turn them into weights, unless they can do so [in registers](in_registers). Values are requested before the scores are computed, and the next keys
//! before the values are used.
//!
//! The widest heads have their values cut among several workgroups, each of which computes all the scores.
//!
//! A weight of zero would not hide a value of a cache that is not finite, so those are staged as zeros. If there were any,
//! each token adds the ones that it sees at the end.

mod in_registers;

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
    /// Under a guard, not zero once it has met a product that is not finite, which rounding to halves may have caused.
    overflowed: Var<'k>,
}

/// Lines of features, and the vector from which they are staged.
#[derive(Clone, Copy)]
struct Lines {
    start: u32,
    count: u32,
    width: u32,
}

/// What a token sees of one sequence.
struct Seen<'k> {
    token: Index<'k>,
    /// The slots that it sees of its own.
    slots: [Index<'k>; 2],
    /// Their end, or zero if this is another.
    end: Val<'k>,
}

pub(super) fn write<'k>(f: &Fused<'k>) -> Launch {
    let (k, p) = (f.k, &Problem::of(f));
    let work = f.target.guess(&(&p.tokens * &p.heads));
    let (tokens, shape) = (
        &p.tokens,
        AttentionTiles::choose([p.width, p.value_width], work, p.is_cached(), f.target)
            .expect("chosen only where a shape suits"),
    );
    let ([m, n, _], threads) = (shape.sides, shape.subgroups * f.target.subgroup);
    k.threads(threads);

    // Later tokens see more keys, so they start first.
    let groups = tokens.ceil_div(&shape.tokens().into());
    let (head, top) = (k.group(0), (f.dim(&groups).val() - 1 - k.group(1).val()).index() * shape.tokens());
    let parts = p.value_width / shape.summed;
    let first_feature = if parts == 1 { k.index(0) } else { k.group(2).clamp(parts) * shape.summed };
    let strip_top = k.builtin(Builtin::Subgroup).below(shape.subgroups) * m;
    let lane = k.builtin(Builtin::Lane).below(f.target.subgroup);
    let (part, row) = if f.target.has_open_tiles() { (lane / 2 % 2, lane / 4 + lane % 2 * 8) } else { lane.div_rem(m) };
    let token = top + strip_top + row;
    let (sequence, seen) = p.context(token.clamp(f.dim(tokens)));
    let (sequence, first_seen) = (sequence.val(), p.first(token.clamp(f.dim(tokens)), seen));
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
        sums: (0..shape.summed / n).map(|_| k.var(zero)).collect(),
        left_out: k.var(k.u32(0)),
        overflowed: k.var(k.u32(0)),
    };

    let rows = f.target.has_open_tiles().then(|| t.rows(top + strip_top));

    let queries = t.queries(strip_top, |line, feature| p.query([(top + line).clamp(f.dim(tokens)), head, feature]));
    let [key_lines, value_lines] = t.lines();

    // The tokens usually belong to one sequence, but need not.
    let [lowest, highest] = match p.is_cached() {
        true => k.across(threads, [sequence; 2], |[a, b], [c, d]| [a.min(c), b.max(d)]),
        false => [sequence; 2],
    };
    k.repeat(if p.is_cached() { (highest - lowest + 1).index() } else { k.index(1) }, |i| {
        let current = lowest.index() + i;
        let seen_by = |token: Index<'k>| {
            let (sequence, end) = p.context(token);
            Seen {
                token,
                slots: [p.first(token, end), end],
                end: sequence.val().eq(current.val()).select(end.val(), 0),
            }
        };
        let own = seen_by(token.clamp(f.dim(tokens)));
        let (visible, rows) =
            (own.end, rows.as_ref().map(|rows| (rows, rows.each_ref().map(|row| seen_by(row.token)))));
        k.barrier(Scope::Workgroup);
        let len = if p.is_cached() { k.max_across(threads, visible) } else { seen.val() };
        let start = match first_seen.as_constant() {
            Some(_) => first_seen,
            None => k.across(threads, [visible.ne(0).select(first_seen.val(), len)], |[a], [b]| [a.min(b)])[0].index(),
        };
        let at = |step: Index<'k>, line: Index<'k>, feature| {
            [current, (start + step * shape.block + line).clamp(len.max(1).index()), head, feature]
        };
        let keys = |step| t.fetch(key_lines, |line, feature| p.key(at(step, line, feature)));
        // The second condition always holds, and keeps the branch that a prefetch needs.
        let exists = |step: Index<'k>| (start + step * shape.block).lt(len.index()) & top.lt(f.dim(tokens));
        t.stage(key_lines, &keys(k.index(0)));
        k.barrier(Scope::Workgroup);
        k.repeat((len - start.val()).index().div_ceil(shape.block), |step| {
            let value = |line, feature| p.value(at(step, line, first_feature + feature));
            let values = k.prefetch(exists(step), || t.fetch(value_lines, value));
            let (first, products) = (start + step * shape.block, t.products(strip_top, &queries));
            t.note_overflow(&products);
            let weights = rows.as_ref().map(|(rows, seen)| t.weigh_in_registers(rows, seen, first, &products));
            if weights.is_none() {
                t.weigh(&own, first, &products);
            }
            k.when(exists(step), || {
                t.stage(value_lines, &values);
                if p.is_cached() {
                    t.leave_out(&values);
                }
            });
            k.barrier(Scope::Workgroup);
            let early = shape.prefetches_keys().then(|| k.prefetch(exists(step + 1), || keys(step + 1)));
            t.accumulate(&weights.unwrap_or_else(|| t.load_weights()));
            k.when(exists(step + 1), || t.stage(key_lines, &early.unwrap_or_else(|| keys(step + 1))));
            k.barrier(Scope::Workgroup);
        });
    });

    let total = match &rows {
        Some(rows) => p.with_sink(head, t.total_of_rows(rows), || t.largest_of_rows(rows)),
        None => p.with_sink(head, k.across_strides(m, t.total.get(), |a, b| a + b), || t.largest.get()),
    };
    // A guard must not hide the NaNs of an overflow.
    let is_sound = p.is_guarded().then(|| k.max_across(threads, t.overflowed.get()).eq(0));
    let is_zeroed = is_sound.map_or(p.is_zeroed(total), |is_sound| is_sound & p.is_zeroed(total));
    let left_out = p.is_cached().then(|| k.max_across(threads, t.left_out.get()).ne(0));
    for (sums, first) in t.sums.chunks((shape.strip / n) as usize).zip((0u32..).step_by(shape.strip as usize)) {
        sums.iter()
            .zip(0u32..)
            .for_each(|(sum, j)| t.strips.set_rows(t.strip + j * n / 4, shape.strip_stride(), sum.get()));
        k.barrier(Scope::Subgroup);
        let (own, first) = (sums.len() as u32 * n / 4 / t.parts, first_feature + first);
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
                p.finish([token, head, feature], sums.lanes(), total, |mean| {
                    is_zeroed.select(k.f32(0.0), mean_of_halves(mean))
                });
            }
        });
        k.barrier(Scope::Subgroup);
    }
    Launch::of(&p.heads, groups, parts)
}

/// A mean of halves as one that an f16 holds. Its weights were rounded and their total was not, which may carry it too far.
fn mean_of_halves(mean: Val<'_>) -> Val<'_> {
    mean.abs().lt(66_000.0).select(mean.min(65_504.0).max(-65_504.0), mean)
}

impl<'f, 'k> TileAttention<'f, 'k> {
    /// A block of keys, and one of values.
    fn lines(&self) -> [Lines; 2] {
        let AttentionTiles { block: count, width, summed, .. } = self.shape;
        [Lines { start: 0, count, width }, Lines { start: self.shape.values_start(), count, width: summed }]
    }

    /// The `i`-th tile of the staged queries, from a token on.
    fn staged_query(&self, top: Index<'k>, i: u32) -> Val<'k> {
        let ([m, _, side], stride) = (self.shape.sides, AttentionTiles::stride(self.shape.width));
        self.staged.rows(
            Ty::Matrix(Role::A, m, side),
            top * stride + (self.shape.queries_start() + i * side / 8),
            stride,
        )
    }

    /// Stages the queries, and gives the tiles of the strip that starts at the workgroup's token `strip_top` if they are held.
    fn queries(&self, strip_top: Index<'k>, query: impl Fn(Index<'k>, Index<'k>) -> Val<'k>) -> Vec<Val<'k>> {
        let (k, [m, _, side], width) = (self.f.k, self.shape.sides, self.shape.width);
        let lines = Lines { start: self.shape.queries_start(), count: self.shape.staged_tokens(), width };
        let ty = Ty::Matrix(Role::A, m, side);
        let tiles = |top: Index<'k>| (0..width / side).map(move |i| self.staged_query(top, i));
        if !self.shape.holds_queries {
            k.share(lines.count * width / 8, |task| {
                let (line, piece) = task.div_rem(width / 8);
                let eight = self.f.rounding(|| Vec::from_iter((0..8).map(|i| query(line, piece * 8 + i))));
                self.staged.set(line * AttentionTiles::stride(width) + piece + lines.start, Val::halves(&eight));
            });
            k.barrier(Scope::Workgroup);
            return vec![];
        } else if lines.count == self.shape.tokens() {
            self.stage(lines, &self.fetch(lines, query));
            k.barrier(Scope::Workgroup);
            return tiles(strip_top).collect();
        }
        let held: Vec<_> = (0..width / side).map(|_| k.var(k.constant(ty, 0))).collect();
        k.repeat(self.shape.subgroups, |strip| {
            self.stage(lines, &self.fetch(lines, |line, feature| query(strip * m + line, feature)));
            k.barrier(Scope::Workgroup);
            k.when(strip_top.val().eq((strip * m).val()), || {
                held.iter().zip(tiles(k.index(0))).for_each(|(held, tile)| held.set(tile));
            });
            k.barrier(Scope::Workgroup);
        });
        held.iter().map(|tile| tile.get()).collect()
    }

    /// This thread's tasks among some lines: whether each exists, its line, and which eight features it takes.
    fn tasks(&self, lines: Lines) -> impl Iterator<Item = (Val<'k>, Index<'k>, Index<'k>)> + use<'k> {
        let (k, threads, pieces) = (self.f.k, self.shape.subgroups * self.f.target.subgroup, lines.width / 8);
        (0..(lines.count * pieces).div_ceil(threads)).map(move |round| {
            let (line, piece) = (k.threads(threads) + round * threads).div_rem(pieces);
            (line.lt(lines.count), line, piece)
        })
    }

    /// Its vectors of halves of them.
    fn fetch(&self, lines: Lines, element: impl Fn(Index<'k>, Index<'k>) -> Val<'k>) -> Vec<Val<'k>> {
        let eight = |line, piece: Index<'k>| Vec::from_iter((0..8).map(|i| element(line, piece * 8 + i)));
        self.tasks(lines).map(|(_, line, piece)| Val::halves(&self.f.rounding(|| eight(line, piece)))).collect()
    }

    fn stage(&self, lines: Lines, fetched: &[Val<'k>]) {
        let stride = AttentionTiles::stride(lines.width);
        for ((exists, line, piece), &halves) in self.tasks(lines).zip(fetched) {
            self.f.k.when(exists, || self.staged.set(line * stride + piece + lines.start, halves));
        }
    }

    /// Stages a block of values again with zeros for those that are not finite, if there are any.
    fn leave_out(&self, fetched: &[Val<'k>]) {
        // An exponent of all ones carries into the sign.
        let (k, carried) = (self.f.k, |word: Val<'k>| (word & 0x7C00_7C00) + 0x0400_0400);
        let any = fetched.iter().flat_map(|halves| halves.lanes()).fold(k.u32(0), |any, word| any | carried(word))
            & 0x8000_8000;
        k.when(any.ne(0), || {
            let finite = |word: Val<'k>| word & !(((carried(word) & 0x8000_8000) >> 15) * 0xFFFF);
            let finite: Vec<_> =
                fetched.iter().map(|halves| k.vector(&Vec::from_iter(halves.lanes().map(finite)))).collect();
            self.stage(self.lines()[1], &finite);
            self.left_out.set(any);
        });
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

    /// The tiles of the strip's products with the staged keys.
    fn products(&self, strip_top: Index<'k>, queries: &[Val<'k>]) -> Vec<Val<'k>> {
        let (k, shape, [m, n, side]) = (self.f.k, self.shape, self.shape.sides);
        let stride = AttentionTiles::stride(shape.width);
        let zero = k.constant(Ty::Matrix(Role::Sum, m, n), 0);
        let keys = |first: u32, i: u32| {
            self.staged.columns(Ty::Matrix(Role::B, side, n), k.index(first * stride + i * side / 8), stride)
        };
        let firsts = (0..shape.block).step_by(n as usize);
        if shape.holds_queries {
            let tile = |first| queries.iter().zip(0..).fold(zero, |sum, (q, i)| q.mul_add(keys(first, i), sum));
            return firsts.map(tile).collect();
        }
        (0..shape.width / side).fold(vec![zero; firsts.len()], |sums, i| {
            let query = self.staged_query(strip_top, i);
            sums.into_iter().zip(firsts.clone()).map(|(sum, first)| query.mul_add(keys(first, i), sum)).collect()
        })
    }

    /// Where lanes can reach into tiles, one sum shows whether any of the products is not finite.
    fn note_overflow(&self, products: &[Val<'k>]) {
        if self.p.is_guarded() && self.f.target.has_open_tiles() {
            let sum = Val::sum(products.iter().flat_map(|tile| tile.sums()));
            self.overflowed.update(|before| sum.is_finite().select(before, 1));
        }
    }

    /// The score of the key `offset` slots after `first`, or minus infinity if the token does not see it.
    fn masked(&self, seen: &Seen<'k>, first: Index<'k>, offset: u32, product: Val<'k>) -> Val<'k> {
        if self.p.is_guarded() && !self.f.target.has_open_tiles() {
            self.overflowed.update(|before| product.is_finite().select(before, 1));
        }
        let (slot, [start, end]) = (first + offset, seen.slots);
        let is_seen = match self.p.is_cached() {
            true => (seen.end - first.val()).bits(Ty::I32).gt(offset) & !slot.lt(start),
            false => slot.lt(end),
        };
        is_seen.select(self.p.score([seen.token, self.f.k.group(0), slot.clamp(end)], product), f32::NEG_INFINITY)
    }

    /// Turns the products with the keys from `first` on into weights, which it leaves in the strip.
    fn weigh(&self, seen: &Seen<'k>, first: Index<'k>, products: &[Val<'k>]) {
        let (k, shape, [m, n, _]) = (self.f.k, self.shape, self.shape.sides);
        for (&tile, j) in products.iter().zip(0u32..) {
            self.strips.set_rows(self.strip + j * n / 4, shape.strip_stride(), tile);
        }
        k.barrier(Scope::Subgroup);
        let own = shape.block / self.parts;
        let products =
            (0..own / 4).flat_map(|i| self.strips.get(self.line + self.part * (own / 4) + i).bits(Ty::F32X4).lanes());
        let scores: Vec<_> =
            products.zip(0..).map(|(product, i)| self.masked(seen, first + self.part * own, i, product)).collect();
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

    /// The weights that [`Self::weigh`] has left. The sums so far are rescaled to suit them.
    fn load_weights(&self) -> Vec<Val<'k>> {
        let (shape, [m, n, side]) = (self.shape, self.shape.sides);
        let tile = |ty, vector: u32| self.strips.rows(ty, self.strip + vector, shape.strip_stride());
        let rescale = tile(Ty::Matrix(Role::Sum, m, n), shape.block / 8);
        self.sums.iter().for_each(|sum| sum.update(|sum| sum * rescale));
        (0..shape.block / side).map(|i| tile(Ty::Matrix(Role::A, m, side), i * side / 8)).collect()
    }

    fn accumulate(&self, weights: &[Val<'k>]) {
        let (k, shape, [_, n, side]) = (self.f.k, self.shape, self.shape.sides);
        let stride = AttentionTiles::stride(shape.summed);
        for (sum, j) in self.sums.iter().zip(0u32..) {
            sum.set(weights.iter().zip(0u32..).fold(sum.get(), |sum, (weights, i)| {
                let start = k.index(shape.values_start() + i * side * stride + j * n / 8);
                weights.mul_add(self.staged.rows(Ty::Matrix(Role::B, side, n), start, stride), sum)
            }));
        }
    }
}
