//! A stable sort by one byte after another, the least first. Each byte takes three passes: workgroups count its values
//! in their stretches, the counts become offsets, and the workgroups move their elements there.

use std::ops::Range;

use flowg_ir::{DType, Node, Op};

use super::stretch::{Stretch, Stretches};
use super::{Fused, Launch};
use crate::Region;
use crate::kernel::{Access, Atomic, Index, Scope, Ty, Unary, Val, register};

const VALUES: u32 = 256;
/// The threads that rank their elements together, with a bit each in a word.
const TEAM: u32 = 32;
/// Copies of each count, so that equal bytes seldom meet.
const COPIES: u32 = 8;
const SIGN: u32 = 1 << 31;

/// The bytes of a register in which elements of a type can differ.
fn bytes(dtype: DType) -> Range<u32> {
    match dtype {
        DType::F16 => 1..4,
        DType::BF16 => 2..4,
        _ => 0..dtype.bytes() as u32,
    }
}

pub(super) fn passes(dtype: DType) -> usize {
    3 * bytes(dtype).len()
}

struct Pass<'f, 'k> {
    f: &'f Fused<'k>,
    all: Stretches<'f, 'k>,
    dtype: DType,
    descending: bool,
    /// Whether the result is the order. An element is its key's words, and then its index if so.
    is_order: bool,
    byte: u32,
    threads: u32,
    /// A thread's elements of a tile.
    share: u32,
    /// The buffers that elements come from and go to, with a plane for each word.
    from: usize,
    to: usize,
    /// For each line and value, a number for each stretch, and then their total.
    counts: usize,
}

impl<'k> Pass<'_, 'k> {
    fn key_words(&self) -> u32 {
        self.dtype.bytes().div_ceil(4) as u32
    }

    fn words(&self) -> u32 {
        self.key_words() + u32::from(self.is_order)
    }

    fn slot(&self, stretch: &Stretch<'_, 'k>, word: u32, i: Index<'k>) -> Index<'k> {
        (stretch.line * self.words() + word) * self.f.dim(&self.all.len) + i
    }

    fn count_slot(&self, row: Index<'k>, stretch: Index<'k>) -> Index<'k> {
        row * (self.f.dim(&self.all.count) + 1) + stretch
    }

    /// The element at a position, or the line's last one.
    fn load(&self, stretch: &Stretch<'_, 'k>, i: Index<'k>) -> Vec<Val<'k>> {
        let (k, i) = (self.f.k, i.clamp(self.f.dim(&self.all.len)));
        if self.byte > bytes(self.dtype).start {
            return (0..self.words()).map(|word| k.load(self.from, 1, self.slot(stretch, word, i))).collect();
        }
        let mut words = match stretch.element(i) {
            key if key.ty().bytes() == 8 => key.bits(Ty::U64).words().into(),
            key if key.ty() == Ty::BOOL => vec![key.encode(DType::Bool)],
            key => vec![key.bits(Ty::U32)],
        };
        words.extend(self.is_order.then(|| i.val()));
        words
    }

    fn store(&self, stretch: &Stretch<'_, 'k>, i: Index<'k>, words: &[Val<'k>]) {
        if self.byte + 1 < bytes(self.dtype).end {
            return words
                .iter()
                .zip(0..)
                .for_each(|(&x, word)| self.f.k.store(self.to, self.slot(stretch, word, i), x));
        }
        let result = match register(self.dtype) {
            _ if self.is_order => words[words.len() - 1].bits(Ty::I32),
            Ty::BOOL => words[0].ne(0),
            ty if ty.bytes() == 8 => Val::join(Ty::U64, words[0], words[1]).bits(ty),
            ty => words[0].bits(ty),
        };
        stretch.finish(i, vec![result]);
    }

    /// This pass's byte of a number that orders as the key does, with NaN above all and both zeros the same.
    fn value(&self, words: &[Val<'k>]) -> Val<'k> {
        let (k, word, is_highest) = (self.f.k, words[self.byte as usize / 4], self.byte + 1 == bytes(self.dtype).end);
        let rank = if self.dtype == DType::F64 {
            let size = Val::join(Ty::U64, words[0], words[1] & !SIGN);
            let signed = words[1].lt(SIGN).select(size, -size) ^ k.integer(Ty::U64, i64::MIN);
            let is_nan = size.gt(k.integer(Ty::U64, f64::INFINITY.to_bits() as i64));
            is_nan.select(k.u32(u32::MAX), signed.words()[self.byte as usize / 4])
        } else if self.dtype.is_float() {
            let size = word & !SIGN;
            size.gt(f32::INFINITY.to_bits()).select(k.u32(u32::MAX), word.eq(size).select(size, k.u32(0) - size) ^ SIGN)
        } else {
            word
        };
        let flips_sign = is_highest && self.dtype.is_signed() && !self.dtype.is_float();
        (rank >> (8 * (self.byte % 4)) & 0xFF) ^ (u32::from(flips_sign) << 7 ^ (0xFF * u32::from(self.descending)))
    }

    fn count(&self, stretch: &Stretch<'_, 'k>) {
        let (k, thread) = (self.f.k, self.f.k.threads(self.threads));
        let counts = k.shared(Ty::U32, VALUES * COPIES);
        k.share(VALUES * COPIES, |i| counts.set(i, k.u32(0)));
        k.barrier(Scope::Workgroup);
        stretch.tiles(|tile| {
            let places = (0..self.share).map(|i| tile + thread + i * self.threads);
            for (i, value) in places.map(|i| (i, self.value(&self.load(stretch, i)))).collect::<Vec<_>>() {
                let one = i.lt(self.f.dim(&self.all.len)).select(k.u32(1), 0);
                counts.atomic(Atomic::Add, value.index() * COPIES + thread % COPIES, one);
            }
        });
        k.barrier(Scope::Workgroup);
        k.share(VALUES, |value| {
            let count = Val::sum((0..COPIES).map(|copy| counts.get(value * COPIES + copy)));
            k.store(self.counts, self.count_slot(stretch.line * VALUES + value, stretch.number), count);
        });
    }

    /// A workgroup for each line and value replaces each count by the sum of those before it.
    fn offsets(&self) -> Launch {
        let (k, rows, stretches) = (self.f.k, &self.all.lines * i64::from(VALUES), self.f.dim(&self.all.count));
        let ((launch, row), thread) = (Launch::line(k, rows.clone()), k.threads(self.threads));
        k.when(row.lt(self.f.dim(&rows)), || {
            let total = k.var(k.u32(0));
            k.repeat((stretches + 1).div_ceil(self.threads), |round| {
                let (i, count) = (round * self.threads + thread, k.var(k.u32(0)));
                k.when(i.lt(stretches), || count.set(k.load(self.counts, 1, self.count_slot(row, i))));
                let [before, sum] = k.before(&[count.get()], k.u32(0), |a, b| a + b)[0];
                k.when(i.lt(stretches + 1), || k.store(self.counts, self.count_slot(row, i), total.get() + before));
                total.update(|total| total + sum);
            });
        });
        launch
    }

    /// For each of the values that this thread looks after, the sum of the counts of all smaller ones.
    fn starts(&self, counts: &[Val<'k>]) -> Vec<Val<'k>> {
        let [mut next, _] = self.f.k.before(&[Val::sum(counts.iter().copied())], self.f.k.u32(0), |a, b| a + b)[0];
        counts.iter().map(|&count| (next, next = next + count).0).collect()
    }

    /// Each tile is sorted in workgroup memory, so that neighbouring threads write to neighbouring places.
    fn scatter(&self, stretch: &Stretch<'_, 'k>) {
        let (k, len, threads) = (self.f.k, self.f.dim(&self.all.len), self.threads);
        let (thread, teams) = (k.threads(threads), threads / TEAM);
        let (team, lane) = thread.div_rem(TEAM);
        let in_team = if self.f.target.subgroup >= TEAM { Scope::Subgroup } else { Scope::Workgroup };
        let own: Vec<_> = (0..VALUES / threads).map(|i| thread * (VALUES / threads) + i).collect();
        let counted =
            |value, stretch_| k.load(self.counts, 1, self.count_slot(stretch.line * VALUES + value, stretch_));
        let totals: Vec<_> = own.iter().map(|&value| counted(value, self.f.dim(&self.all.count))).collect();
        let firsts = own.iter().zip(self.starts(&totals)).map(|(&value, start)| start + counted(value, stretch.number));
        let nexts: Vec<_> = firsts.map(|first| k.var(first)).collect();
        // Until a tile passes through `room`, it holds for each team and value the threads that have that value now.
        let [room, counts, shifts] = [threads * self.share, teams * VALUES, VALUES].map(|len| k.shared(Ty::U32, len));

        stretch.tiles(|tile| {
            let places: Vec<_> = (0..self.share).map(|i| tile + (team * self.share + i) * TEAM + lane).collect();
            let elements: Vec<_> = places.iter().map(|&i| self.load(stretch, i)).collect();
            k.barrier(Scope::Workgroup);
            for slot in (0..VALUES / TEAM).map(|i| team * VALUES + i * TEAM + lane) {
                [room, counts].iter().for_each(|array| array.set(slot, k.u32(0)));
            }
            let rank = |(i, words): (&Index<'k>, &Vec<Val<'k>>)| {
                // What lies past the end sorts last.
                let slot = team * VALUES + i.lt(len).select(self.value(words), VALUES - 1).index();
                let bit = k.u32(1) << lane.val();
                k.barrier(in_team);
                room.atomic(Atomic::Add, slot, bit);
                k.barrier(in_team);
                let (peers, earlier) = (room.get(slot), counts.get(slot));
                let rank = earlier + (peers & (bit - 1)).unary(Unary::CountOnes);
                k.barrier(in_team);
                k.when((peers >> lane.val()).eq(1), || {
                    counts.set(slot, rank + 1);
                    room.set(slot, k.u32(0));
                });
                (slot, rank)
            };
            let ranks: Vec<_> = places.iter().zip(&elements).map(rank).collect();
            k.barrier(Scope::Workgroup);

            let of_teams = |&value: &Index<'k>| (0..teams).map(|team| counts.get(value + team * VALUES)).collect();
            let of_teams: Vec<Vec<_>> = own.iter().map(of_teams).collect();
            let totals: Vec<_> = of_teams.iter().map(|counts| Val::sum(counts.iter().copied())).collect();
            for (i, mut start) in self.starts(&totals).into_iter().enumerate() {
                shifts.set(own[i], nexts[i].get() - start);
                nexts[i].update(|next| next + totals[i]);
                for (&count, team) in of_teams[i].iter().zip(0..) {
                    counts.set(own[i] + team * VALUES, start);
                    start = start + count;
                }
            }
            k.barrier(Scope::Workgroup);

            let slots: Vec<_> = ranks.into_iter().map(|(slot, rank)| (counts.get(slot) + rank).index()).collect();
            let mut sorted: Vec<_> = (0..self.share).map(|i| (thread + i * threads, Vec::new())).collect();
            for word in 0..self.words() as usize {
                if word > 0 {
                    k.barrier(Scope::Workgroup);
                }
                slots.iter().zip(&elements).for_each(|(&slot, words)| room.set(slot, words[word]));
                k.barrier(Scope::Workgroup);
                sorted.iter_mut().for_each(|(slot, words)| words.push(room.get(*slot)));
            }
            for (slot, words) in sorted {
                let place = (shifts.get(self.value(&words).index()) + slot.val()).index();
                k.when((tile + slot).lt(len), || self.store(stretch, place, &words));
            }
        });
    }
}

pub(super) fn write(f: &Fused<'_>) -> Launch {
    let (k, node): (_, &Node) = (f.k, f.anchor().1);
    let (&Op::Sort { axis, descending } | &Op::Sorted { axis, descending }) = node.op() else {
        unreachable!("the anchor is a sort")
    };
    let (dtype, is_order) = (f.graph.ty(node.operands()[0]).dtype(), matches!(node.op(), Op::Sort { .. }));
    let threads = if f.target.max_threads >= VALUES && f.target.shared_bytes >= 32 << 10 { VALUES } else { VALUES / 2 };
    let share = f.target.tuned("radix.share", if dtype.bytes() > 4 { 8 } else { 16 });
    let (round, step) = (f.pass / 3, f.pass % 3);
    let access = |writes: bool| if writes { Access::Write } else { Access::Read };
    let sides = [0, 1].map(|side| k.buffer(access(side == round % 2)));
    let (to, from, counts) = (sides[round % 2], sides[1 - round % 2], k.buffer(access(step < 2)));
    let (all, byte) = (Stretches::new(f, axis, threads * share), bytes(dtype).start + round as u32);
    let pass = Pass { f, all, dtype, descending, is_order, byte, threads, share, from, to, counts };

    k.threads(threads);
    let mut launch = match step {
        0 => pass.all.each(|stretch| pass.count(&stretch)),
        1 => pass.offsets(),
        _ => pass.all.each(|stretch| pass.scatter(&stretch)),
    };
    let Stretches { lines, len, count, .. } = &pass.all;
    let side = lines * len * i64::from(4 * pass.words());
    launch.scratch = [side.clone(), side, lines * &(count + 1) * i64::from(4 * VALUES)]
        .map(|bytes| (Region::Registers, bytes))
        .into();
    launch
}
