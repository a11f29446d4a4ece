//! Words that must be decoded before they are staged, copied some steps ahead to a thread's own places in workgroup memory.
//!
//! Loads into registers cannot run that far ahead: NVIDIA's assembler makes a wait for one of them a wait for all.

use crate::kernel::{Builder, Elem, Index, Shared, Ty, Val};

/// The words in a vector of each size.
pub(super) const WIDTHS: [u32; 3] = [1, 2, 4];

#[derive(Clone, Copy)]
pub(super) struct Ring<'k> {
    /// For each width, if any vector has it.
    arrays: [Option<Shared<'k>>; 3],
    slots: u32,
    threads: u32,
}

impl<'k> Ring<'k> {
    /// With room for so many vectors of each width for each thread, in each of `slots` steps.
    pub(super) fn new(k: &'k Builder, vectors: [u32; 3], slots: u32, threads: u32) -> Self {
        let array = |i: usize| {
            (vectors[i] > 0).then(|| k.shared(Ty::Vector(Elem::U32, WIDTHS[i]), vectors[i] * slots * threads))
        };
        Self { arrays: std::array::from_fn(array), slots, threads }
    }

    /// The array of whole vectors, for a user with a layout of its own.
    pub(super) fn vectors(self) -> Shared<'k> {
        self.arrays[2].expect("it has room for them")
    }

    /// Where vectors like these lie for a step.
    fn places(self, step: Index<'k>, vectors: &[Val<'k>]) -> Vec<(Shared<'k>, Index<'k>)> {
        let mut counts = [0; 3];
        let place = |vector: &Val<'k>| {
            let width = vector.ty().lanes().ilog2() as usize;
            counts[width] += 1;
            let row = step % self.slots + (counts[width] - 1) * self.slots;
            (self.arrays[width].expect("it has room for them"), row * self.threads + vector.k.threads(self.threads))
        };
        vectors.iter().map(place).collect()
    }

    pub(super) fn start_copies(self, step: Index<'k>, vectors: &[Val<'k>]) {
        self.places(step, vectors)
            .into_iter()
            .zip(vectors)
            .for_each(|((array, place), &vector)| array.start_copy(place, vector));
    }

    /// What has arrived in the place of these vectors.
    pub(super) fn arrived(self, step: Index<'k>, vectors: &[Val<'k>]) -> Vec<Val<'k>> {
        self.places(step, vectors).into_iter().map(|(array, place)| array.get(place)).collect()
    }
}
