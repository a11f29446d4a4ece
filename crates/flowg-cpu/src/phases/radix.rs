//! A stable sort by one digit after another, the least first. For each, one phase counts the digits of each piece of a
//! line, and the next moves the piece's elements to where those counts say.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use flowg_ir::DType;

use super::Pieces;
use super::fold::elements;
use crate::expr::{CHUNK, Source};
use crate::memory::{Place, Scratch, Target, Writer};
use crate::pool::{Context, Phase};
use crate::simd::vectorized;

pub(crate) const DIGIT_BITS: usize = 11;
pub(crate) const DIGITS: usize = 1 << DIGIT_BITS;
/// Elements with one digit wait until they are so many, and then fill whole cache lines.
const BATCH: usize = 32;

/// One of the two phases for a digit.
pub(crate) struct Radix {
    pub(crate) keys: Source,
    /// A type of register.
    pub(crate) dtype: DType,
    pub(crate) descending: bool,
    pub(crate) shift: usize,
    pub(crate) pieces: Pieces,
    /// A u32 for each piece and digit.
    pub(crate) counts: Place,
    /// Where the keys go, and where the i32 indices come from and go. With no place for either, the phase counts.
    pub(crate) sorted: Option<Place>,
    pub(crate) order: Option<(Source, Place)>,
}

/// The bits of a register's element.
trait Key: Pod {
    /// The low digit, after `shift`, of a number that orders as the element does: NaN above all, and both zeros the same.
    fn digit(self, dtype: DType, shift: usize) -> u16;
}

macro_rules! keys {
    ($($bits:ty, $float:ty;)+) => {$(
        impl Key for $bits {
            #[inline(always)]
            fn digit(self, dtype: DType, shift: usize) -> u16 {
                const SIGN: $bits = 1 << (<$bits>::BITS - 1);
                let rank = match (dtype, self & !SIGN) {
                    (DType::U64, _) => self,
                    (DType::I32 | DType::I64, _) => self ^ SIGN,
                    (_, size) if size > <$float>::INFINITY.to_bits() => <$bits>::MAX,
                    (_, size) => if size == self { SIGN + size } else { SIGN - size },
                };
                (rank >> shift) as u16 % DIGITS as u16
            }
        }
    )+};
}
keys! { u32, f32; u64, f64; }

/// Elements on their way to the stretches of their digits.
struct Outbox<'a, T> {
    to: Target<'a>,
    waiting: &'a mut [[T; BATCH]; DIGITS],
    /// For each digit, the position of its first element and of its next one.
    firsts: &'a [usize; DIGITS],
    nexts: &'a mut [usize; DIGITS],
}

impl<'a, T: Pod> Outbox<'a, T> {
    fn new(to: Target<'a>, firsts: &'a [usize; DIGITS], scratch: &mut Scratch<'a>) -> Self {
        let (waiting, nexts) = (table(scratch), table(scratch));
        *nexts = *firsts;
        Self { to, waiting, firsts, nexts }
    }

    /// Writes what waits of the batch that ends at `end`, or would go on past it.
    fn flush(&mut self, digit: usize, end: usize) {
        let start = ((end - 1) / BATCH * BATCH).max(self.firsts[digit]);
        let bytes: &[u8] = cast_slice(&self.waiting[digit][start % BATCH..][..end - start]);
        self.to.bytes(start * size_of::<T>(), bytes.len()).copy_from_slice(bytes);
    }

    fn send(&mut self, digits: &[u16], values: &[T]) {
        for (&digit, &value) in digits.iter().zip(values) {
            let digit = usize::from(digit) % DIGITS;
            let next = self.nexts[digit];
            (self.waiting[digit][next % BATCH], self.nexts[digit]) = (value, next + 1);
            if next % BATCH == BATCH - 1 {
                self.flush(digit, next + 1);
            }
        }
    }

    fn finish(mut self) {
        for digit in 0..DIGITS {
            let next = self.nexts[digit];
            if next > self.firsts[digit] && !next.is_multiple_of(BATCH) {
                self.flush(digit, next);
            }
        }
    }
}

fn table<'a, T: Pod>(scratch: &mut Scratch<'a>) -> &'a mut [T; DIGITS] {
    scratch.take(DIGITS).first_chunk_mut().expect("it is as long")
}

impl Radix {
    /// For each digit, where the first of a piece's elements with it goes.
    fn firsts(&self, piece: usize, cx: Context<'_>, firsts: &mut [usize; DIGITS], totals: &mut [usize; DIGITS]) {
        let counts = cast_slice::<_, u32>(cx.memory.at(self.counts).whole()).as_chunks::<DIGITS>().0;
        totals.fill(0);
        for other in self.pieces.beside(piece) {
            if other == piece {
                *firsts = *totals;
            }
            totals.iter_mut().zip(&counts[other]).for_each(|(total, &count)| *total += count as usize);
        }
        let mut start = self.pieces.line_start(piece);
        for (first, total) in firsts.iter_mut().zip(totals) {
            (*first, start) = (*first + start, start + *total);
        }
    }

    fn piece<'a, T: Key>(&self, piece: usize, cx: Context<'a>, writer: &'a mut Writer<'_>, mut scratch: Scratch<'a>) {
        let (room, digits, flip) =
            (scratch.take(8 * CHUNK), scratch.take::<u16>(CHUNK), u16::from(self.descending) * (DIGITS as u16 - 1));
        let (firsts, mut counts) = (table(&mut scratch), None);
        let is_counting = self.sorted.is_none() && self.order.is_none();
        let [mut all_counts, sorted, order] =
            writer.targets([is_counting.then_some(self.counts), self.sorted, self.order.as_ref().map(|&(_, to)| to)]);
        if let Some(all_counts) = &mut all_counts {
            let own = cast_slice_mut::<_, u32>(all_counts.bytes(4 * DIGITS * piece, 4 * DIGITS));
            counts.insert(own.first_chunk_mut::<DIGITS>().expect("it is as long")).fill(0);
        } else {
            self.firsts(piece, cx, firsts, table(&mut scratch));
        }
        let mut sorted = sorted.map(|to| Outbox::<T>::new(to, firsts, &mut scratch));
        let mut order =
            self.order.as_ref().zip(order).map(|((from, _), to)| (from, Outbox::<u32>::new(to, firsts, &mut scratch)));
        for run in self.pieces.runs(piece) {
            let (keys, digits) =
                (cast_slice::<_, T>(elements(&self.keys, cx, run, room, scratch.rest())), &mut digits[..run.len]);
            vectorized!(cx.level, |_s| for (digit, key) in digits.iter_mut().zip(keys) {
                *digit = key.digit(self.dtype, self.shift) ^ flip;
            });
            if let Some(counts) = &mut counts {
                digits.iter().for_each(|&digit| counts[usize::from(digit) % DIGITS] += 1);
            }
            sorted.iter_mut().for_each(|outbox| outbox.send(digits, keys));
            if let Some((from, outbox)) = &mut order {
                outbox.send(digits, cast_slice(elements(from, cx, run, room, scratch.rest())));
            }
        }
        sorted.into_iter().for_each(Outbox::finish);
        order.into_iter().for_each(|(_, outbox)| outbox.finish());
    }
}

impl Phase for Radix {
    fn tasks(&self) -> usize {
        self.pieces.count()
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, mut scratch: Scratch<'_>) {
        if self.keys.size == 4 {
            self.piece::<u32>(task, cx, writer, scratch.rest())
        } else {
            self.piece::<u64>(task, cx, writer, scratch.rest())
        }
    }
}
