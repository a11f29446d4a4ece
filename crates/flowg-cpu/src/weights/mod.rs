//! Constant matrices, repacked at load into panels of sixteen rows. Rows past a matrix's end are zero.

mod coded;
mod lookup;

use flowg_ir::{Constant, DType};

pub(crate) use coded::{Fine, Format, LONGEST_BLOCK, QUADS, UNIT, slices};
pub(crate) use lookup::Lookup;

use crate::kernels::dense::Element;
use crate::memory::{LINE, Place, Scratch, Writer};
use crate::pool::{Context, Phase};
use crate::simd::{LANES, Level};
use coded::Repacker;

/// About how many bytes one task writes.
const TASK_BYTES: usize = 1 << 18;

#[derive(Clone, Debug)]
pub(crate) enum Layout {
    /// A panel of [`Element::Bytes`] holds each row less an offset. It ends with the sums of those, and the offsets.
    Dense(Element),
    Coded(Format),
}

/// The right operand of a matmul: for each batch, its panels.
#[derive(Clone, Debug)]
pub(crate) struct Panels {
    pub(crate) layout: Layout,
    pub(crate) place: Place,
    pub(crate) panel_bytes: usize,
}

/// The phase that writes one matrix.
pub(crate) struct Packing {
    pub(crate) panels: Panels,
    pub(crate) constant: Constant,
    rows: usize,
    repacker: Option<Repacker>,
}

fn integers(dtype: DType, row: &[u8], mut visit: impl FnMut(usize, i32)) {
    match dtype {
        DType::I8 => row.iter().enumerate().for_each(|(k, &x)| visit(k, (x as i8).into())),
        DType::U8 => row.iter().enumerate().for_each(|(k, &x)| visit(k, x.into())),
        _ => row.as_chunks().0.iter().enumerate().for_each(|(k, &x)| visit(k, i32::from_le_bytes(x))),
    }
}

/// What can be taken off each integer of a row to leave signed bytes, if anything.
fn byte_offset(dtype: DType, row: &[u8]) -> Option<i32> {
    let (mut low, mut high) = (i32::MAX, i32::MIN);
    integers(dtype, row, |_, x| (low, high) = (low.min(x), high.max(x)));
    (high.abs_diff(low) <= 255).then_some(low.wrapping_add(128))
}

impl Packing {
    /// For a matrix, or a stack of them, whose rows are the columns of a matmul, unless no kernel takes its type. It will lie at `start`.
    pub(crate) fn new(constant: &Constant, level: Level, buffer: usize, start: usize) -> Option<Self> {
        let shape = constant.shape();
        let (&depth, rows) = shape
            .split_last()
            .map(|(depth, rows)| (depth, rows.iter().product::<usize>()))
            .filter(|&(depth, rows)| rows * depth > 0)?;
        let ((byte_bias, per_lane), dtype) = (level.integers(), constant.ty().dtype());
        let repacker = constant.codec().and_then(|codec| Repacker::new(codec, byte_bias));
        let are_bytes = || constant.data().chunks(depth * dtype.bytes()).all(|row| byte_offset(dtype, row).is_some());
        let dense = |element: Element| (Layout::Dense(element), depth * element.step_bytes());
        let (layout, panel_bytes) = match (&repacker, dtype) {
            (Some(Repacker { format, .. }), _) => (Layout::Coded(format.clone()), format.bytes(depth / UNIT)),
            (_, DType::F32) => dense(Element::F32),
            (_, DType::F16) => dense(Element::F16),
            (_, DType::BF16) => dense(Element::BF16),
            (_, DType::I8 | DType::U8 | DType::I32) if are_bytes() => {
                (Layout::Dense(Element::Bytes), (depth.div_ceil(per_lane) + 2) * LINE)
            }
            (_, DType::I32) => dense(Element::I32),
            _ => return None,
        };
        let place = Place { buffer, start, len: rows.div_ceil(LANES) * panel_bytes };
        Some(Self { panels: Panels { layout, place, panel_bytes }, constant: constant.clone(), rows, repacker })
    }

    fn panels_per_task(&self) -> usize {
        TASK_BYTES.div_ceil(self.panels.panel_bytes)
    }

    fn row(&self, level: Level, row: &[u8], lane: usize, panel: &mut [u8]) {
        fn spread<const N: usize>(row: &[u8], lane: usize, panel: &mut [u8]) {
            let steps = panel.as_chunks_mut::<N>().0.chunks_exact_mut(LANES);
            steps.zip(row.as_chunks().0).for_each(|(step, element)| step[lane] = *element);
        }
        match (&self.repacker, self.constant.codec(), &self.panels.layout) {
            (Some(repacker), ..) => repacker.row(row, lane, panel),
            (_, Some(codec), _) => spread::<4>(bytemuck::cast_slice(&codec.decode(row)), lane, panel),
            (.., Layout::Dense(Element::F16 | Element::BF16)) => spread::<2>(row, lane, panel),
            (.., Layout::Dense(Element::Bytes)) => {
                let (dtype, shift, mut sum) = (self.constant.ty().dtype(), level.integers().1.ilog2(), 0i32);
                let (offset, bits) = (byte_offset(dtype, row).expect("checked by `new`"), 32 >> shift);
                let words: &mut [i32] = bytemuck::cast_slice_mut(panel);
                integers(dtype, row, |k, x| {
                    let (x, within) = (x.wrapping_sub(offset), k & ((1 << shift) - 1));
                    words[(k >> shift) * LANES + lane] |= (x & ((1 << bits) - 1)) << (within * bits);
                    sum = sum.wrapping_add(x);
                });
                let end = words.len() - 2 * LANES;
                (words[end + lane], words[end + LANES + lane]) = (sum, offset);
            }
            _ => spread::<4>(row, lane, panel),
        }
    }
}

impl Phase for Packing {
    fn tasks(&self) -> usize {
        self.rows.div_ceil(LANES * self.panels_per_task())
    }

    fn run(&self, task: usize, cx: Context<'_>, writer: &mut Writer<'_>, _: Scratch<'_>) {
        let (data, Panels { place, panel_bytes, .. }) = (self.constant.data(), &self.panels);
        let (row_bytes, count) = (data.len() / self.rows, LANES * self.panels_per_task());
        let rows = task * count..self.rows.min((task + 1) * count);
        for row in rows.clone() {
            let panel = writer.bytes(*place, row / LANES * panel_bytes, *panel_bytes);
            self.row(cx.level, &data[row * row_bytes..][..row_bytes], row % LANES, panel);
        }
        data.release(rows.start * row_bytes..rows.end * row_bytes);
    }
}
