//! Single elements of encoded weights, as a gather of embeddings reads them.

use flowg_ir::{Codec, Field};

use super::Run;
use super::source::{advance, by_rows};
use crate::kernels::coded::{Unpacked, unpack};
use crate::memory::{Scratch, Span};
use crate::simd::{LANES, Level};
use crate::weights::{Format, UNIT};

/// From the blocks of the file.
pub(super) fn encoded(codec: &Codec, blocks: Span<'_>, runs: &[Run], mut out: &mut [f32]) {
    by_rows(runs, codec.block(), |block, first, len| {
        let (block, out) = (blocks.read(block * codec.bytes(), codec.bytes()), advance(&mut out, len));
        if len == codec.block() {
            return codec.decode_block(block, out);
        }
        for (i, out) in (first..).zip(out) {
            let product = |fields: &[Field]| -> f32 {
                fields.iter().map(|field| field.value(block, i * field.count() / codec.block())).product()
            };
            let offset = if codec.offset().is_empty() { -0.0 } else { codec.offset_sign() * product(codec.offset()) };
            *out = codec.code().value(block, i) * product(codec.scale()) + offset;
        }
    });
}

/// From panels, so that the file's pages need not come back into memory.
pub(super) fn repacked(
    level: Level,
    (format, columns): (&Format, usize),
    panels: Span<'_>,
    runs: &[Run],
    mut out: &mut [f32],
    mut scratch: Scratch<'_>,
) {
    let (units, block, signed) = (scratch.take::<Unpacked>(format.units), format.units * UNIT, level.integers().0 == 0);
    let (blocks, bytes) = (columns / block, format.block_bytes());
    by_rows(runs, block, |number, first, len| {
        let row = number / blocks;
        unpack(level, format, panels.read((row / LANES * blocks + number % blocks) * bytes, bytes), units);
        for (i, out) in (first..).zip(advance(&mut out, len)) {
            *out = units[i / UNIT].weight(format, signed, row % LANES, i % UNIT);
        }
    });
}
