//! Folds of windows over channels that lie side by side, as depthwise convolutions and pools are.

use bytemuck::{bytes_of, pod_read_unaligned};
use flowg_ir::{BinaryOp, DType};

use super::source::{advance, by_rows};
use super::{Affine, Expr, Function, Kind, Run};
use crate::kernels::math;
use crate::memory::{LINE, Place, Scratch};
use crate::pool::Context;
use crate::simd::{LANES, Simd, vectorized};

/// Vectors that are folded together, so that none waits for its last step.
const TOGETHER: usize = 4;

/// The image, or the weights. Distances count elements.
#[derive(Clone)]
struct Factor {
    place: Place,
    /// Where each result's window starts, at the first channel.
    windows: Affine,
    /// From there to each element of the window.
    taps: Vec<usize>,
}

impl Factor {
    fn new(x: &Expr, len: usize, channels: usize) -> Option<Self> {
        let (place, map) = x.in_memory().filter(|_| x.dtype == DType::F32)?;
        let (rest, within) = map.split(channels)?;
        let (windows, taps) = rest.split(len)?;
        let suits = within == Affine::identity(channels) && taps.is_forward();
        suits.then(|| Self { place, windows, taps: (0..len).map(|tap| taps.at(tap) as usize).collect() })
    }
}

/// For each row and channel, the fold of a window's elements or of their products with weights.
#[derive(Clone)]
pub(crate) struct Window {
    op: BinaryOp,
    factors: Vec<Factor>,
    channels: usize,
}

/// Up to a vector of results.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Piece {
    /// Where the vector's window starts in each factor.
    starts: [usize; 2],
    /// The lanes that are wanted.
    first: usize,
    len: usize,
}

impl Expr {
    /// The fold along the middle axis, if its operands lie so that it can be done in vectors.
    pub(crate) fn fold_windows(&self, op: BinaryOp, [outer, len, channels]: [usize; 3]) -> Option<Self> {
        let factors = match (op, &*self.kind) {
            _ if channels < LANES || self.len == 0 => return None,
            (BinaryOp::Add, Kind::Apply(Function::Binary(BinaryOp::Mul), factors)) => factors,
            (BinaryOp::Add | BinaryOp::Min | BinaryOp::Max, _) => std::slice::from_ref(self),
            _ => return None,
        };
        let factors = factors.iter().map(|x| Factor::new(x, len, channels)).collect::<Option<_>>()?;
        Some(Self::new(DType::F32, outer * channels, Kind::Window(Window { op, factors, channels })))
    }
}

impl Window {
    pub(super) fn read(&self, cx: Context<'_>, runs: &[Run], out: &mut [u8], mut scratch: Scratch<'_>) {
        let (room, mut count) = (scratch.take::<Piece>(out.len() / 4), 0);
        by_rows(runs, self.channels, |row, column, len| {
            let starts = [0, self.factors.len() - 1].map(|factor| self.factors[factor].windows.at(row) as usize);
            for wanted in (column..column + len).step_by(LANES) {
                // The last vector of a row may overlap the one before it.
                let channel = wanted.min(self.channels - LANES);
                let (starts, len) = (starts.map(|start| start + channel), LANES.min(column + len - wanted));
                room[count] = Piece { starts, first: wanted - channel, len };
                count += 1;
            }
        });
        let pieces = &room[..count];
        vectorized!(cx.level, |s| match (self.op, self.factors.len()) {
            (BinaryOp::Add, 2) => self.fold(
                s,
                cx,
                pieces,
                out,
                -0.0,
                #[inline(always)]
                |total, x, w| s.fma(x, w, total)
            ),
            (BinaryOp::Add, _) => self.fold(
                s,
                cx,
                pieces,
                out,
                -0.0,
                #[inline(always)]
                |total, x, _| s.add(total, x)
            ),
            (BinaryOp::Min, _) => self.fold(
                s,
                cx,
                pieces,
                out,
                f32::INFINITY,
                #[inline(always)]
                |total, x, _| math::min(s, total, x)
            ),
            _ => self.fold(
                s,
                cx,
                pieces,
                out,
                f32::NEG_INFINITY,
                #[inline(always)]
                |total, x, _| math::max(s, total, x)
            ),
        });
    }

    #[inline(always)]
    fn fold<S: Simd>(
        &self,
        s: S,
        cx: Context<'_>,
        pieces: &[Piece],
        mut out: &mut [u8],
        identity: f32,
        step: impl Fn(S::V, S::V, S::V) -> S::V,
    ) {
        let factors = [&self.factors[0], &self.factors[self.factors.len() - 1]];
        let spans = factors.map(|factor| cx.memory.at(factor.place));
        let reach = factors.map(|factor| 4 * factor.taps.iter().max().unwrap_or(&0) + LINE);
        for pieces in pieces.chunks(TOGETHER) {
            // Slices of one length, so that one check of a tap serves them all.
            let mut windows = [[&[][..]; 2]; TOGETHER];
            for (i, window) in windows.iter_mut().enumerate() {
                let starts = pieces[i.min(pieces.len() - 1)].starts;
                *window = [
                    &spans[0].read(4 * starts[0], reach[0])[..reach[0]],
                    &spans[1].read(4 * starts[1], reach[1])[..reach[1]],
                ];
            }
            let mut totals = [s.float(identity); TOGETHER];
            for (&x_at, &w_at) in factors[0].taps.iter().zip(&factors[1].taps) {
                for (total, [x, w]) in totals.iter_mut().zip(windows) {
                    let (x, w) = (&x[4 * x_at..][..LINE], &w[4 * w_at..][..LINE]);
                    *total = step(*total, pod_read_unaligned(x), pod_read_unaligned(w));
                }
            }
            for (piece, total) in pieces.iter().zip(totals) {
                match advance(&mut out, 4 * piece.len) {
                    whole if whole.len() == LINE => whole.copy_from_slice(bytes_of(&total)),
                    part => part.copy_from_slice(&bytes_of(&total)[4 * piece.first..][..4 * piece.len]),
                }
            }
        }
    }
}
