//! Reads and writes an f32 value that is [stored compactly](crate::fuse::Storage::Compact).

use flowg_ir::DType;

use crate::fuse::Order;
use crate::kernel::{Builder, Index, Ty, Val, View};
use crate::weights::{SPAN, UNIT};

/// The least magnitude that rounds to infinity as an f16.
const OVERFLOW: f32 = 65_520.0;
/// The bits of an f32's mantissa that the second plane drops. It keeps nine, and all of the exponent but its first bit.
const DROPPED: u32 = 14;

impl Order {
    /// Where the element of this number lies.
    pub(super) fn place(self, element: Index<'_>) -> Index<'_> {
        if self == Self::Natural {
            return element;
        }
        let (span, within) = element.div_rem(SPAN);
        let (unit, within) = within.div_rem(UNIT);
        let (pair, half) = within.div_rem(2);
        span * SPAN + pair * 8 + unit * 2 + half
    }
}

#[derive(Clone, Copy)]
pub(super) struct Compact<'k> {
    halves: View<'k>,
    large: View<'k>,
    /// The element at which the second plane starts.
    offset: Index<'k>,
}

impl<'k> Compact<'k> {
    /// The second plane starts at a whole vector, which the alignment of buffers leaves room for.
    pub(super) fn new(k: &'k Builder, buffer: usize, elements: Index<'k>) -> Self {
        let [halves, large] = [DType::F16, DType::U16].map(|dtype| View::new(k, buffer, dtype));
        Self { halves, large, offset: elements.div_ceil(8) * 8 }
    }

    /// An element, however large.
    pub(super) fn get(self, index: Index<'k>) -> Val<'k> {
        let half = self.halves.get(index);
        let large = half.bits(Ty::U32) & 0xC000_0000 | self.large.get(self.offset + index) << DROPPED;
        (half.bits(Ty::U32) << 1).eq(f32::INFINITY.to_bits() << 1).select(large.bits(Ty::F32), half)
    }

    pub(super) fn set(self, elements: &[(Index<'k>, Val<'k>)]) {
        self.halves.set(elements);
        let overflows = elements.iter().map(|(_, x)| !x.abs().lt(OVERFLOW)).reduce(|a, b| a | b);
        let Some(overflows) = overflows else { return };
        overflows.k.when(overflows, || {
            let leading = |x: Val<'k>| (x.bits(Ty::U32) + (1 << (DROPPED - 1))) >> DROPPED;
            self.large.set(&elements.iter().map(|&(index, x)| (self.offset + index, leading(x))).collect::<Vec<_>>());
        });
    }
}
