//! Sliding windows over the spatial axes of a channels-last tensor, for convolutions and pools.

use flowg_ir::Dim;

use crate::error::require;
use flowg_ir::trace::{Expr, Result, Tracer};

/// How a window slides along one axis.
#[derive(Clone)]
pub(crate) struct Slide {
    pub kernel: i64,
    pub stride: i64,
    pub dilation: i64,
    pub before: Dim,
    pub after: Dim,
    /// The number of places that the window takes.
    pub places: Dim,
    /// How far the last window may reach past the padding.
    pub overhang: i64,
}

impl Slide {
    /// One slide for each axis of a kernel, with no places yet. `pads` lists all fronts, then all backs.
    pub(crate) fn each(kernel: &[i64], strides: &[i64], dilations: &[i64], pads: &[i64]) -> Result<Vec<Self>> {
        let rank = kernel.len();
        let lists = [(kernel, rank, 1), (strides, rank, 1), (dilations, rank, 1), (pads, 2 * rank, 0)];
        let sound = |(list, count, least): (&[i64], usize, i64)| {
            list.len() == count && list.iter().all(|value| (least..=i32::MAX.into()).contains(value))
        };
        require!((1..=8).contains(&rank) && sound(lists[0]), "{kernel:?} is not the shape of a window of 1 to 8 axes");
        require!(
            lists.into_iter().all(sound),
            "strides {strides:?}, dilations {dilations:?} and pads {pads:?} do not suit a window of {kernel:?}"
        );
        let slide = |axis: usize| Self {
            kernel: kernel[axis],
            stride: strides[axis],
            dilation: dilations[axis],
            before: pads[axis].into(),
            after: pads[rank + axis].into(),
            places: Dim::default(),
            overhang: 0,
        };
        Ok((0..rank).map(slide).collect())
    }

    /// Counts the places on an axis. With `ceil`, a last window may hang over the padding, if it starts before that.
    pub(crate) fn place(&mut self, tracer: &Tracer, length: &Dim, ceil: bool) -> Result<()> {
        let (room, stride) = (length + &self.before + &self.after - self.reach(), Dim::from(self.stride));
        self.places = room.floor_div(&stride) + 1;
        if ceil && self.stride > 1 {
            let last = (&room + (self.stride - 1)).minimum(&(length + &self.before - 1));
            (self.places, self.overhang) = (last.floor_div(&stride) + 1, self.stride - 1);
        }
        require!(tracer.assume(&(&self.places - 1)), "a window of {} does not fit an axis of {length}", self.reach());
        Ok(())
    }

    /// The distance from a window's first element to just past its last.
    pub(crate) fn reach(&self) -> i64 {
        (self.kernel - 1) * self.dilation + 1
    }

    /// Divides a padding between the two ends; an odd element goes behind if `upper`.
    pub(crate) fn share(&mut self, total: &Dim, upper: bool) {
        let half = total.floor_div(&2.into());
        (self.before, self.after) = if upper { (half.clone(), total - half) } else { (total - &half, half) };
    }
}

pub(crate) fn padded<'g>(x: Expr<'g>, slides: &[Slide], fill: Expr<'g>) -> Expr<'g> {
    slides.iter().zip(1..).fold(x, |x, (slide, axis)| x.pad(axis, &slide.before, &slide.after, fill))
}

/// From `[N, spatial.., C]`, already padded, to `[N, places.., elements of a window, C]`. An overhang reads `fill`.
pub(crate) fn windows<'g>(x: Expr<'g>, slides: &[Slide], fill: Expr<'g>) -> Expr<'g> {
    let (tracer, rank, axes) = (x.tracer, slides.len(), || slides.iter().zip(1..));
    let x = axes().fold(x, |x, (slide, axis)| x.pad(axis, 0, slide.overhang, fill));
    if slides.iter().all(|slide| slide.kernel == 1) {
        return axes().fold(x, |x, (slide, axis)| x.strided(axis, 0, &slide.places, slide.stride)).unsqueeze(rank + 1);
    }
    let count = |length: Dim, axis| tracer.count(length, axis, 1 + 2 * rank);
    let spatial = axes().map(|(slide, axis)| {
        count(slide.places.clone(), axis) * slide.stride + count(slide.kernel.into(), rank + axis) * slide.dilation
    });
    let indices: Vec<_> = [count(x.dim(0), 0)].into_iter().chain(spatial).collect();
    x.gather(&indices).merge(rank + 1..2 * rank + 1)
}

/// The converse of [`windows`]: from `[N, places.., kernel.., C]` to `[N, lengths.., C]`, adding where windows overlap.
pub(crate) fn overlapped<'g>(mut x: Expr<'g>, slides: &[Slide], lengths: &[Dim]) -> Expr<'g> {
    let (tracer, rank) = (x.tracer, slides.len());
    for ((slide, length), axis) in slides.iter().zip(lengths).zip(1..) {
        // Without dilation, only every stride-th element of the kernel can meet a given position.
        let taps = if slide.dilation == 1 { (slide.kernel - 1) / slide.stride + 1 } else { slide.kernel };
        let (position, tap) = (tracer.count(length, 0, 2) + slide.before.clone(), tracer.count(taps, 1, 2));
        let element = if slide.dilation == 1 { position % slide.stride + tap * slide.stride } else { tap };
        let start = position - element * slide.dilation;
        let place = start / slide.stride;
        let meets = position.ge(0)
            & start.ge(0)
            & (start % slide.stride).eq(0)
            & place.lt(x.dim(axis))
            & element.lt(slide.kernel);
        let terms = x.move_axis(axis, 0).move_axis(rank + 1, 1).gather(&[place, element]);
        x = meets.along(0, terms.rank()).select(terms, 0).sum(1).move_axis(0, axis);
    }
    x
}
