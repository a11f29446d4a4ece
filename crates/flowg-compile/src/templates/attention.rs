//! Attention for one token at a time.
//!
//! A few lanes share a key, each with its own features, and keep a running softmax over their keys. These merge within
//! the subgroup and then the workgroup. With few tokens, a long context is also split among workgroups: each leaves its
//! part in a buffer, and whichever ends last merges them, so there is no second dispatch and nobody waits.

use flowg_ir::Dim;

use super::problem::Problem;
use super::{Fused, Launch, few, is_batch, known, run_length, sharing_lanes, threads};
use crate::Region;
use crate::kernel::{Access, Builder, Index, Scope, Ty, Val, Var, View};

/// The most teams in a workgroup. Their merge is written out, and drivers take minutes to compile hundreds of parts.
const MAX_PARTS: u32 = 32;

/// No larger than any finite score, yet finite, so that differences of maxima are never NaN.
pub(super) const NO_SCORE: f32 = f32::MIN;

/// What a repeated key weighs beside its original: too little to show, yet not zero, which would make NaN of infinity.
const REPEAT_WEIGHT: f32 = 1e-15;

/// A softmax over some keys: the largest score, and sums weighted relative to it: of ones, then of features.
struct Partial<T> {
    largest: T,
    sums: Vec<T>,
}

impl<'k> Partial<Var<'k>> {
    fn empty(k: &'k Builder, features: usize) -> Self {
        Self { largest: k.var(k.f32(NO_SCORE)), sums: (0..=features).map(|_| k.var(k.f32(0.0))).collect() }
    }

    fn get(&self) -> Partial<Val<'k>> {
        Partial { largest: self.largest.get(), sums: self.sums.iter().map(|sum| sum.get()).collect() }
    }

    fn set(&self, value: Partial<Val<'k>>) {
        self.largest.set(value.largest);
        self.sums.iter().zip(value.sums).for_each(|(sum, value)| sum.set(value));
    }
}

impl<'k> Partial<Val<'k>> {
    /// Each of the last parts is a repeat of another unless it `counts`.
    fn merge(p: &Problem<'_, 'k>, parts: &[Self], counts: &[Val<'k>]) -> Self {
        let largest = Val::tree(&parts.iter().map(|part| part.largest).collect::<Vec<_>>(), Val::max);
        let mut weights: Vec<_> = parts.iter().map(|part| p.weight(part.largest - largest)).collect();
        for (weight, counts) in weights.iter_mut().rev().zip(counts.iter().rev()) {
            *weight = counts.select(*weight, *weight * REPEAT_WEIGHT);
        }
        let sum = |i: usize| {
            let rest = parts.iter().zip(&weights).skip(1);
            rest.fold(parts[0].sums[i] * weights[0], |sum, (part, &weight)| part.sums[i].mul_add(weight, sum))
        };
        Self { largest, sums: (0..parts[0].sums.len()).map(sum).collect() }
    }

    /// Merges the partials of the lanes of a subgroup that are a multiple of `stride` apart.
    fn merge_lanes(self, p: &Problem<'_, 'k>, stride: u32) -> Self {
        let k = self.largest.k;
        let largest = k.across_strides(stride, self.largest, Val::max);
        let weight = p.weight(self.largest - largest);
        Self {
            largest,
            sums: self.sums.iter().map(|&sum| k.across_strides(stride, sum * weight, |a, b| a + b)).collect(),
        }
    }

    /// Reads the record at `start`: the largest score, the sum of weights, then every feature.
    fn read(get: impl Fn(Index<'k>) -> Val<'k>, start: Index<'k>, features: &[Index<'k>]) -> Self {
        let sums = [start + 1].into_iter().chain(features.iter().map(|&feature| start + feature + 2));
        Self { largest: get(start), sums: sums.map(get).collect() }
    }

    /// Writes a record's `features`, and its head too if this thread `leads`.
    fn write(&self, set: impl Fn(Index<'k>, Val<'k>), start: Index<'k>, features: &[Index<'k>], leads: Val<'k>) {
        leads.k.when(leads, || {
            set(start, self.largest);
            set(start + 1, self.sums[0]);
        });
        features.iter().zip(&self.sums[1..]).for_each(|(&feature, &sum)| set(start + feature + 2, sum));
    }
}

pub(super) fn write<'k>(f: &Fused<'k>) -> Launch {
    let (k, target, p) = (f.k, f.target, &Problem::of(f));
    let (tokens, width, sharing) = (&p.tokens, p.value_width, p.sharing);

    let run = run_length(&width.into(), 8).min(run_length(&p.width.into(), 8));
    let lanes = (width.max(p.width) / run).next_power_of_two().min(sharing_lanes(target, width.max(p.width)));
    // The threads that leave one partial softmax together.
    let team = lanes.max(target.subgroup);
    let own_of = |width: u32| (width / run).div_ceil(lanes) * run;
    let own = own_of(width.max(p.width));
    // Heads that share keys share their loads, unless that leaves too few workgroups or registers.
    let decodes = few(tokens) || p.is_cached() && is_batch(tokens);
    // Where dispatches overlap, a batch fills the device with smaller workgroups, and fewer of them.
    let [usual_heads, usual_threads, resident] = match (few(tokens), decodes) {
        (true, _) => [1, 256, 1024],
        (_, true) if target.dependent_launch => [2, 128, 256],
        (_, true) => [4, 256, 1024],
        _ => [32 / own, 64, 1024],
    };
    let most_heads = if decodes { target.tuned("attention.heads", usual_heads) } else { usual_heads };
    let heads = (1..=most_heads.max(1)).rev().find(|heads| sharing.is_multiple_of(*heads)).unwrap_or(1);
    let record = width + 2;
    let batch = (target.tuned("attention.batch", 32) / own).max(1);
    let exchanged = if team > target.subgroup { team / target.subgroup * batch } else { 0 };
    let mut threads = threads(target, "attention.threads", usual_threads).min(MAX_PARTS * team);
    while threads > team && 4 * (threads / team * heads * (record + exchanged) + 1) > target.shared_bytes {
        threads /= 2;
    }
    let (parts, slots) = (threads / team, threads / lanes);
    let wanted_groups = target.compute_units * target.tuned("attention.resident", resident) / threads;
    // The counters outlive a run, so their number must be fixed.
    let splits = match p.heads.as_const() {
        Some(all_heads) if decodes && target.coherent_workgroups => {
            (wanted_groups / (all_heads as u32 / heads) / known(tokens).div_ceil(4).max(1)).clamp(1, 32)
        }
        _ => 1,
    };

    let thread = k.threads(threads);
    let (first_head, token, split) = (k.group(0) * heads, k.group(1), k.group(2));
    let (sequence, end) = p.context(token);
    let first = p.first(token, end);
    let len = if first.as_constant() == Some(0) { end } else { (end.val() - first.val()).index() };
    let pass = slots * batch;
    let least_share = target.tuned("attention.share", 256).div_ceil(pass);
    let share = len.div_ceil(splits * pass).val().max(least_share).index() * pass;
    let active = if splits == 1 { k.index(1) } else { (len.val().max(1) - 1).index() / share + 1 };

    let partials = k.shared(Ty::F32, parts * heads * record);
    let exchange = (splits > 1).then(|| (k.buffer(Access::Coherent), k.buffer(Access::Write)));
    k.when(split.lt(active), || {
        let (slot, lane) = thread.div_rem(lanes);
        // Lanes past the head's end repeat its last run, with zeros for the query and the key.
        let number = |i: u32| lane + i / run * lanes;
        let [asked, features] = [p.width, width]
            .map(|width| Vec::from_iter((0..own_of(width)).map(|i| number(i).clamp(width / run) * run + i % run)));
        let inside = |(x, i): (Val<'k>, u32)| number(i).lt(p.width / run).select(x, 0.0);
        let query = |head: u32| asked.iter().map(move |&feature| p.query([token, first_head + head, feature]));
        let queries: Vec<Vec<_>> = (0..heads).map(|head| query(head).zip(0..).map(inside).collect()).collect();
        let running: Vec<_> = (0..heads).map(|_| Partial::empty(k, features.len())).collect();

        let start = split * share;
        k.repeat((len.val() - start.val()).min(share.val()).index().div_ceil(pass), |round| {
            let slots: Vec<_> = (0..batch).map(|i| start + round * pass + slot + i * slots).collect();
            let load = |&slot: &Index<'k>| {
                let at = |&feature: &Index<'k>| [sequence, first + slot.clamp(len), first_head, feature];
                let key = asked.iter().map(|feature| p.key(at(feature))).zip(0..).map(inside).collect();
                (slot, key, features.iter().map(|feature| p.value(at(feature))).collect())
            };
            let rows: Vec<_> = slots.iter().map(load).collect();
            let product = |q: &[Val<'k>], key: &Vec<Val<'k>>| {
                q.iter().zip(key).fold(k.f32(0.0), |sum, (q, &key)| q.mul_add(key, sum))
            };
            let products: Vec<_> = queries.iter().flat_map(|q| rows.iter().map(|row| product(q, &row.1))).collect();
            let products = k.sums_across(lanes, &products);
            for ((products, running), head) in products.chunks(rows.len()).zip(&running).zip(0u32..) {
                let one_key = |((slot, _, value), &product): (&(Index<'k>, _, Vec<Val<'k>>), _)| Partial {
                    largest: p.score([token, first_head + head, slot.clamp(len)], product),
                    sums: [&[k.f32(1.0)], &value[..]].concat(),
                };
                let parts: Vec<_> = [running.get()].into_iter().chain(rows.iter().zip(products).map(one_key)).collect();
                running.set(Partial::merge(p, &parts, &slots.iter().map(|slot| slot.lt(len)).collect::<Vec<_>>()));
            }
        });

        let (part, within) = thread.div_rem(team);
        for (running, head) in running.iter().zip(0u32..) {
            let (merged, start) = (running.get().merge_lanes(p, lanes), (part * heads + head) * record);
            k.when(within.lt(lanes), || {
                merged.write(|i, value| partials.set(i, value), start, &features, within.lt(1))
            });
        }
        k.barrier(Scope::Workgroup);

        let pair = run.min(2);
        let each_pair = |visit: &dyn Fn(Index<'k>, &[Index<'k>])| {
            k.share(heads * width / pair, |task| {
                let (head, first) = (task * pair).div_rem(width);
                visit(head, &(0..pair).map(|i| first + i).collect::<Vec<_>>());
            });
        };
        let of_workgroup = |head: Index<'k>, features: &[Index<'k>]| {
            let read = |part: u32| Partial::read(|i| partials.get(i), (head + part * heads) * record, features);
            Partial::merge(p, &(0..parts).map(read).collect::<Vec<_>>(), &[])
        };
        let finish = |head: Index<'k>, features: &[Index<'k>], whole: Partial<Val<'k>>| {
            let at = [token, first_head + head, features[0]];
            let total = p.with_sink(at[1], whole.sums[0], || whole.largest);
            p.finish(at, whole.sums[1..].iter().copied(), total, |mean| p.is_zeroed(total).select(k.f32(0.0), mean));
        };
        k.when(active.lt(2), || each_pair(&|head, features| finish(head, features, of_workgroup(head, features))));

        let Some((records, counters)) = exchange else { return };
        k.when(!active.lt(2), || {
            let records = View::new(k, records, flowg_ir::DType::F32);
            let start = |head: Index<'k>, split: Index<'k>| {
                ((token * known(&p.heads) + first_head + head) * splits + split) * record
            };
            each_pair(&|head, features| {
                let set = |i, value| records.set(&[(i, value)]);
                of_workgroup(head, features).write(set, start(head, split), features, features[0].lt(1));
            });
            k.when(k.arrives_last(counters, token * known(&p.heads) + first_head, active), || {
                each_pair(&|head, features| {
                    let read = |split: Index<'k>| {
                        Partial::read(|i| records.get(i), start(head, split.clamp(active)), features)
                    };
                    let all: Vec<_> = (0..splits).map(|split| read(k.index(split))).collect();
                    let counts: Vec<_> = (0..splits).map(|split| k.index(split).lt(active)).collect();
                    finish(head, features, Partial::merge(p, &all, &counts));
                });
            });
        });
    });

    let mut launch = Launch::of(p.heads.floor_div(&heads.into()), tokens.clone(), splits);
    if splits > 1 {
        let per_head = |bytes: u32| -> Dim { tokens * &p.heads * i64::from(bytes) };
        launch.scratch = vec![(Region::Registers, per_head(4 * splits * record)), (Region::Globals, per_head(4))];
    }
    launch
}
