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

    pub(crate) fn max_across<'k>(&'k self, lanes: u32, value: Val<'k>) -> Val<'k> {
        self.across(lanes, [value], |[a], [b]| [a.max(b)])[0]
    }
}
