//! Sliding windows over the spatial axes of a channels-last tensor, for convolutions and pools.

use super::{Expr, Fault, Result};
use crate::{Dim, Padding, Precision, Window, dims};

/// How a window slides along one axis.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Slide {
    /// The window's elements.
    pub kernel: i64,
    /// The distance between its places.
    pub stride: i64,
    /// The distance between its elements.
    pub dilation: i64,
    /// The padding in front.
    pub before: Dim,
    /// The padding behind.
    pub after: Dim,
    /// The number of places that the window takes.
    pub places: Dim,
    /// How far the last window may reach past the padding.
    pub overhang: i64,
}

impl Window {
    /// One slide for each axis, with the explicit padding and no places yet.
    pub fn stated(&self) -> Result<Vec<Slide>> {
        let Self { kernel, strides, dilations, pads, .. } = self;
        let rank = kernel.len();
        let lists = [(kernel, rank, 1), (strides, rank, 1), (dilations, rank, 1), (pads, 2 * rank, 0)];
        let is_sound = |(list, count, least): (&Vec<u32>, usize, u32)| {
            [0, count].contains(&list.len()) && list.iter().all(|value| (least..=i32::MAX as u32).contains(value))
        };
        if !(1..=8).contains(&rank) || !is_sound(lists[0]) {
            return Err(Fault::Malformed(format!("{kernel:?} is not the shape of a window of 1 to 8 axes")));
        } else if !lists.into_iter().all(is_sound) {
            let given = format!("strides {strides:?}, dilations {dilations:?} and pads {pads:?}");
            return Err(Fault::Malformed(format!("{given} do not suit a window of {kernel:?}")));
        }
        let at = |list: &[u32], index: usize, default: u32| i64::from(list.get(index).copied().unwrap_or(default));
        let slide = |axis: usize| Slide {
            kernel: kernel[axis].into(),
            stride: at(strides, axis, 1),
            dilation: at(dilations, axis, 1),
            before: at(pads, axis, 0).into(),
            after: at(pads, rank + axis, 0).into(),
            places: Dim::default(),
            overhang: 0,
        };
        Ok((0..rank).map(slide).collect())
    }

    /// One slide for each axis of these lengths.
    pub fn slides(&self, lengths: &[Dim]) -> Result<Vec<Slide>> {
        let mut slides = self.stated()?;
        if slides.len() != lengths.len() {
            return Err(Fault::Malformed(format!("a window of {:?} does not suit the axes {lengths:?}", self.kernel)));
        }
        for (slide, length) in slides.iter_mut().zip(lengths) {
            match self.padding {
                Padding::Explicit => slide.place(length, self.ceil),
                same => slide.cover(length, same == Padding::SameUpper),
            }
        }
        Ok(slides)
    }
}

impl Slide {
    /// Counts the places on an axis. With `ceil`, a last window may hang over the padding, if it starts before that.
    fn place(&mut self, length: &Dim, ceil: bool) {
        let (room, stride) = (length + &self.before + &self.after - self.reach(), Dim::from(self.stride));
        self.places = room.floor_div(&stride) + 1;
        if ceil && self.stride > 1 {
            let last = (&room + (self.stride - 1)).minimum(&(length + &self.before - 1));
            (self.places, self.overhang) = (last.floor_div(&stride) + 1, self.stride - 1);
        }
    }

    /// Pads an axis so that a window starts at each stride.
    fn cover(&mut self, length: &Dim, upper: bool) {
        self.places = length.ceil_div(&self.stride.into());
        let lack = (&self.places - 1) * self.stride + self.reach() - length;
        self.share(&if lack.lower_bound() >= Some(0) { lack } else { lack.maximum(&0.into()) }, upper);
    }

    /// The distance from a window's first element to just past its last.
    pub fn reach(&self) -> i64 {
        (self.kernel - 1) * self.dilation + 1
    }

    /// Divides a padding between the two ends; an odd element goes behind if `upper`.
    pub fn share(&mut self, total: &Dim, upper: bool) {
        let half = total.floor_div(&2.into());
        (self.before, self.after) = if upper { (half.clone(), total - half) } else { (total - &half, half) };
    }
}

/// `[N, spatial.., C]` with the padding of each slide.
pub fn padded<'t>(x: Expr<'t>, slides: &[Slide], fill: Expr<'t>) -> Expr<'t> {
    slides.iter().zip(1..).fold(x, |x, (slide, axis)| x.pad(axis, &slide.before, &slide.after, fill))
}

/// From `[N, spatial.., C]`, already padded, to `[N, places.., elements of a window, C]`. An overhang reads `fill`.
pub fn windows<'t>(x: Expr<'t>, slides: &[Slide], fill: Expr<'t>) -> Expr<'t> {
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
pub fn overlapped<'t>(mut x: Expr<'t>, slides: &[Slide], lengths: &[Dim]) -> Expr<'t> {
    let (tracer, rank) = (x.tracer, slides.len());
    for ((slide, length), axis) in slides.iter().zip(lengths).zip(1..) {
        // Windows that just touch need no sum.
        if (slide.kernel, slide.dilation) == (slide.stride, 1)
            && slide.before == 0.into()
            && x.dim(axis) * slide.stride == *length
        {
            x = x.move_axis(rank + 1, axis + 1).merge(axis..axis + 2);
            continue;
        }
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

/// From [`windows`] to `[N, places.., M]`: their sums under each filter of `weights [M, C / groups, kernel..]`.
pub fn weighed<'t>(patches: Expr<'t>, weights: Expr<'t>, groups: i64, precision: Precision) -> Expr<'t> {
    let (filters, rank) = (weights.dim(0), weights.rank());
    let (within, rows) = (rank - 1, weights.channels_last().merge(1..rank));
    if groups == 1 {
        patches.merge(within..within + 2).times_transposed_at(rows, precision)
    } else if weights.dim(1) == 1.into() {
        let columns = weights.transpose((2..rank).chain([1, 0])).merge(0..within);
        (patches.repeat(within + 1, filters.floor_div(&groups.into())) * columns).sum(within)
    } else {
        let grouped = patches.merge(0..within).unmerge(2, groups).move_axis(2, 0).merge(2..4);
        let sums = grouped.times_transposed_at(rows.unmerge(0, groups), precision).move_axis(0, 1);
        sums.reshape([patches.split_shape(within).0, dims![filters]].concat())
    }
}
