//! Reductions across invocations: by shuffles inside a subgroup, and through workgroup memory beyond it.

use super::{Atomic, Builder, Index, Scope, Ty, Val};

impl Builder {
    /// Combines `values` over each aligned run of `lanes` threads, a power of two, and gives all of them the result.
    ///
    /// Every thread of the workgroup must get here. Up to the subgroup size there is no barrier, so loops may call it.
    pub(crate) fn across<'k, const N: usize>(
        &'k self,
        lanes: u32,
        mut values: [Val<'k>; N],
        combine: impl Fn([Val<'k>; N], [Val<'k>; N]) -> [Val<'k>; N],
    ) -> [Val<'k>; N] {
        let mut done = lanes.min(self.subgroup);
        for step in 0..done.ilog2() {
            values = combine(values, values.map(|value| value.shuffle_xor(1 << step)));
        }
        let threads = self.thread_count();
        while done < lanes {
            let (part, lane) = self.threads(threads).div_rem(done);
            let arrays = values.map(|value| self.shared(value.ty(), threads / done));
            self.when(lane.lt(1), || arrays.iter().zip(values).for_each(|(array, value)| array.set(part, value)));
            self.barrier(Scope::Workgroup);
            let parts = (lanes / done).min(32);
            let first = part / parts * parts;
            let read = |i| arrays.map(|array| array.get(first + i));
            values = (1..parts).map(read).fold(read(0), &combine);
            done *= parts;
        }
        values
    }

    /// For each of `values`, its fold over the threads before this one, and over the whole workgroup.
    ///
    /// Every thread must get here; loops may call it.
    pub(crate) fn before<'k>(
        &'k self,
        values: &[Val<'k>],
        identity: Val<'k>,
        combine: impl Fn(Val<'k>, Val<'k>) -> Val<'k>,
    ) -> Vec<[Val<'k>; 2]> {
        let (threads, thread) = (self.thread_count(), self.threads(self.thread_count()));
        let mut folds: Vec<_> = values.iter().map(|&value| [identity, value]).collect();
        let mut done = threads.min(self.subgroup);
        for bit in (0..done.ilog2()).map(|step| 1 << step) {
            for [before, total] in &mut folds {
                let other = total.shuffle_xor(bit);
                (*before, *total) =
                    ((thread.val() & bit).eq(0).select(*before, combine(other, *before)), combine(*total, other));
            }
        }
        while done < threads {
            let ((part, lane), parts) = (thread.div_rem(done), (threads / done).min(8));
            let arrays: Vec<_> = values.iter().map(|_| self.shared(identity.ty(), threads / done)).collect();
            self.barrier(Scope::Workgroup);
            self.when(lane.lt(1), || arrays.iter().zip(&folds).for_each(|(array, [_, total])| array.set(part, *total)));
            self.barrier(Scope::Workgroup);
            for (array, [before, total]) in arrays.iter().zip(&mut folds) {
                let (mut earlier, first) = (identity, part / parts * parts);
                *total = array.get(first);
                for i in 1..parts {
                    earlier = (part % parts).val().eq(i).select(*total, earlier);
                    *total = combine(*total, array.get(first + i));
                }
                *before = combine(earlier, *before);
            }
            done *= parts;
        }
        folds
    }

    /// Combines `value` over the lanes of a subgroup that are a multiple of `stride` apart.
    pub(crate) fn across_strides<'k>(
        &self,
        stride: u32,
        value: Val<'k>,
        combine: fn(Val<'k>, Val<'k>) -> Val<'k>,
    ) -> Val<'k> {
        (stride.ilog2()..self.subgroup.ilog2()).fold(value, |value, step| combine(value, value.shuffle_xor(1 << step)))
    }

    /// Whether this workgroup is the last of `expected` to get here. It then sees what all wrote to coherent buffers.
    ///
    /// They meet at a word of `counters`, which must be zero, and is again afterwards. Nobody waits for anybody.
    pub(crate) fn arrives_last<'k>(&'k self, counters: usize, counter: Index<'k>, expected: Index<'k>) -> Val<'k> {
        let (leads, arrivals) = (self.threads(self.thread_count()).lt(1), self.shared(Ty::U32, 1));
        self.barrier(Scope::Device);
        self.when(leads, || {
            let arrived = self.atomic(Atomic::Add, counters, counter, self.u32(1)) + 1;
            self.when(arrived.eq(expected.val()), || self.store(counters, counter, self.u32(0)));
            arrivals.set(0, arrived);
        });
        self.barrier(Scope::Device);
        arrivals.get(0).eq(expected.val())
    }

    pub(crate) fn sum_across<'k>(&'k self, lanes: u32, value: Val<'k>) -> Val<'k> {
        self.across(lanes, [value], |[a], [b]| [a + b])[0]
    }

    /// The sum of each of `values` over each aligned run of `lanes` threads, a power of two up to 32.
    ///
    /// Every thread of the workgroup must get here; loops may call it.
    pub(crate) fn sums_across<'k>(&'k self, lanes: u32, values: &[Val<'k>]) -> Vec<Val<'k>> {
        let shuffled: Vec<_> = values.iter().map(|&value| self.sum_across(lanes.min(self.subgroup), value)).collect();
        if lanes <= self.subgroup {
            return shuffled;
        }
        let (all, parts) = (self.thread_count() / self.subgroup, lanes / self.subgroup);
        let (part, lane) = self.threads(self.thread_count()).div_rem(self.subgroup);
        let array = self.shared(values[0].ty(), all * values.len() as u32);
        self.barrier(Scope::Workgroup);
        self.when(lane.lt(1), || shuffled.iter().zip(0u32..).for_each(|(&sum, i)| array.set(part + i * all, sum)));
        self.barrier(Scope::Workgroup);
        let total = |i: u32| Val::sum((0..parts).map(|other| array.get(part / parts * parts + (i * all + other))));
        (0..values.len() as u32).map(total).collect()
    }

    pub(crate) fn max_across<'k>(&'k self, lanes: u32, value: Val<'k>) -> Val<'k> {
        self.across(lanes, [value], |[a], [b]| [a.max(b)])[0]
    }
}
