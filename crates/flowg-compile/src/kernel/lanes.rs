//! Reductions across invocations: by shuffles inside a subgroup, and through workgroup memory beyond it.

use super::{Builder, Scope, Val};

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

    pub(crate) fn sum_across<'k>(&'k self, lanes: u32, value: Val<'k>) -> Val<'k> {
        self.across(lanes, [value], |[a], [b]| [a + b])[0]
    }

    pub(crate) fn max_across<'k>(&'k self, lanes: u32, value: Val<'k>) -> Val<'k> {
        self.across(lanes, [value], |[a], [b]| [a.max(b)])[0]
    }
}
