//! The selective scan and the delta rule, in place. A task takes one head, whose state stays in cache while it passes over the tokens.

use bytemuck::{cast, cast_slice_mut};

use crate::expr::Source;
use crate::memory::{Place, Scratch, Writer};
use crate::pool::{Context, Phase};
use crate::simd::{LANES, Level, Simd, vectorized};

pub(crate) struct Recurrence {
    /// `x`, the decay, `b`, `c`, and the sequences as i64.
    pub(crate) operands: [Source; 5],
    /// The delta rule's.
    pub(crate) rate: Option<Source>,
    pub(crate) state: Place,
    pub(crate) y: Place,
    /// The shape of the state.
    pub(crate) sizes: [usize; 4],
    pub(crate) tokens: usize,
    pub(crate) groups: usize,
}

/// Advances one line of the state, and gives its product with `c`.
#[inline(always)]
fn advance(line: &mut [f32], [decay, x]: [f32; 2], b: &[f32], c: &[f32]) -> f32 {
    let mut sums = [0.0; LANES];
    let ((whole, rest), (b, b_rest), (c, c_rest)) =
        (line.as_chunks_mut::<LANES>(), b.as_chunks::<LANES>(), c.as_chunks::<LANES>());
    for ((elements, b), c) in whole.iter_mut().zip(b).zip(c) {
        *elements = std::array::from_fn(|i| decay * elements[i] + x * b[i]);
        sums = std::array::from_fn(|i| sums[i] + elements[i] * c[i]);
    }
    let mut total = 0.0;
    for ((element, b), c) in rest.iter_mut().zip(b_rest).zip(c_rest) {
        *element = decay * *element + x * b;
        total += *element * c;
    }
    let sums: [f32; 4] = std::array::from_fn(|i| (sums[i] + sums[i + 8]) + (sums[i + 4] + sums[i + 12]));
    total + (sums[0] + sums[2]) + (sums[1] + sums[3])
}

impl Phase for Recurrence {
    fn tasks(&self) -> usize {
        self.sizes[1]
    }

    fn scratch(&self) -> usize {
        8 * self.sizes[2]
    }

    fn run(&self, head: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        let [streams, heads, width, depth] = self.sizes;
        let ([x, decay, b, c, rate, recalled], sequence) =
            ([width, 1, depth, depth, 1, width].map(|len| scratch.take::<f32>(len)), scratch.take::<u64>(1));
        let [Some(mut results), Some(mut states)] = writer.targets([Some(self.y), Some(self.state)]) else {
            unreachable!("both places were given")
        };
        for token in 0..self.tokens {
            let (row, group) = (token * heads + head, token * self.groups + head / (heads / self.groups));
            let y: &mut [f32] = cast_slice_mut(results.bytes(4 * row * width, 4 * width));
            self.operands[4].read_all(cx, token, cast_slice_mut(sequence), scratch.rest());
            if sequence[0] >= streams as u64 {
                y.fill(0.0);
                continue;
            }
            let parts = [(&mut *x, row), (&mut *decay, row), (&mut *b, group), (&mut *c, group)];
            for (source, (out, number)) in self.operands.iter().zip(parts) {
                source.read_all(cx, number * out.len(), cast_slice_mut(out), scratch.rest());
            }
            let bytes = 4 * width * depth;
            let state: &mut [f32] = cast_slice_mut(states.bytes((sequence[0] as usize * heads + head) * bytes, bytes));
            if decay[0] == 0.0 {
                state.fill(0.0);
            }
            if let Some(source) = &self.rate {
                source.read_all(cx, row, cast_slice_mut(rate), scratch.rest());
                products(cx.level, b, state, recalled);
                x.iter_mut().zip(&*recalled).for_each(|(x, recalled)| *x = rate[0] * (*x - decay[0] * recalled));
            }
            vectorized!(cx.level, |_s| {
                for ((line, y), &x) in state.chunks_exact_mut(depth).zip(y.iter_mut()).zip(x.iter()) {
                    *y = advance(line, [decay[0], x], b, c);
                }
            });
        }
    }
}

/// The product of a vector with each row.
fn products(level: Level, vector: &[f32], rows: &[f32], out: &mut [f32]) {
    let (whole, rest) = vector.as_chunks::<LANES>();
    vectorized!(level, |s| {
        for (out, row) in out.iter_mut().zip(rows.chunks_exact(vector.len())) {
            let ((row, row_rest), mut sums) = (row.as_chunks::<LANES>(), s.zero());
            for (&a, &b) in whole.iter().zip(row) {
                sums = s.fma(cast(a), cast(b), sums);
            }
            *out = rest.iter().zip(row_rest).fold(s.sum(sums), |sum, (a, b)| sum + a * b);
        }
    })
}
