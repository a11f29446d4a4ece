//! Sliding windows over the spatial axes of a channels-last tensor, for convolutions and pools.

use flowg_ir::Dim;

use super::{Expr, Node, Result};
use crate::error::require;

/// How a window slides along one axis.
#[derive(Clone)]
pub(super) struct Slide {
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

/// An attribute with `count` numbers, each at least `least`, which is also their default.
pub(super) fn per_axis(n: &Node<'_>, name: &str, count: usize, least: i64) -> Result<Vec<i64>> {
    let values = n.ints(name).filter(|values| !values.is_empty()).unwrap_or_else(|| vec![least; count]);
    let sound = values.len() == count && values.iter().all(|value| (least..=i32::MAX.into()).contains(value));
    require!(sound, "attribute {name:?} must hold {count} numbers from {least} to below 2^31, not {values:?}");
    Ok(values)
}

pub(super) fn auto_pad(n: &Node<'_>) -> Result<&'static str> {
    n.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""])
}

impl Slide {
    /// The slides that a node's attributes state, with no places yet.
    pub fn stated(n: &Node<'_>, kernel: &[i64]) -> Result<Vec<Self>> {
        let rank = kernel.len();
        let sound = (1..=8).contains(&rank) && kernel.iter().all(|size| (1..=i32::MAX.into()).contains(size));
        require!(sound, "{kernel:?} is not the shape of a window of 1 to 8 axes");
        let (strides, dilations) = (per_axis(n, "strides", rank, 1)?, per_axis(n, "dilations", rank, 1)?);
        let pads = if auto_pad(n)? == "VALID" { vec![0; 2 * rank] } else { per_axis(n, "pads", 2 * rank, 0)? };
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

    /// The slides of a node over axes of the given lengths.
    pub fn over(n: &Node<'_>, kernel: &[i64], lengths: &[Dim]) -> Result<Vec<Self>> {
        require!(kernel.len() == lengths.len(), "a window of {kernel:?} does not suit the axes {lengths:?}");
        let (mut slides, mode) = (Self::stated(n, kernel)?, auto_pad(n)?);
        for (slide, length) in slides.iter_mut().zip(lengths) {
            let stride = Dim::from(slide.stride);
            if mode.starts_with("SAME") {
                slide.places = length.ceil_div(&stride);
                let total = n.draft.larger(&((&slide.places - 1) * &stride + slide.reach() - length), &0.into());
                slide.share(&total, mode == "SAME_UPPER");
                continue;
            }
            let room = length + &slide.before + &slide.after - slide.reach();
            slide.places = room.floor_div(&stride) + 1;
            if n.flag("ceil_mode") && slide.stride > 1 {
                // A last window that would start in the padding behind is left out.
                let last = (&room + (slide.stride - 1)).minimum(&(length + &slide.before - 1));
                (slide.places, slide.overhang) = (last.floor_div(&stride) + 1, slide.stride - 1);
            }
            require!(
                n.draft.assume(&(&slide.places - 1)),
                "a window of {} does not fit an axis of {length}",
                slide.reach()
            );
        }
        Ok(slides)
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

pub(super) fn padded<'g>(x: Expr<'g>, slides: &[Slide], fill: Expr<'g>) -> Expr<'g> {
    slides.iter().zip(1..).fold(x, |x, (slide, axis)| x.pad(axis, &slide.before, &slide.after, fill))
}

/// From `[N, spatial.., C]`, already padded, to `[N, places.., elements of a window, C]`. An overhang reads `fill`.
pub(super) fn windows<'g>(x: Expr<'g>, slides: &[Slide], fill: Expr<'g>) -> Expr<'g> {
    let (draft, rank, axes) = (x.draft, slides.len(), || slides.iter().zip(1..));
    let x = axes().fold(x, |x, (slide, axis)| x.pad(axis, 0, slide.overhang, fill));
    if slides.iter().all(|slide| slide.kernel == 1) {
        return axes().fold(x, |x, (slide, axis)| x.strided(axis, 0, &slide.places, slide.stride)).unsqueeze(rank + 1);
    }
    let count = |length: Dim, axis| draft.count(length, axis, 1 + 2 * rank);
    let spatial = axes().map(|(slide, axis)| {
        count(slide.places.clone(), axis) * slide.stride + count(slide.kernel.into(), rank + axis) * slide.dilation
    });
    let indices: Vec<_> = [count(x.dim(0), 0)].into_iter().chain(spatial).collect();
    x.gather(&indices).merge(rank + 1..2 * rank + 1)
}

/// The converse of [`windows`]: from `[N, places.., kernel.., C]` to `[N, lengths.., C]`, adding where windows overlap.
pub(super) fn overlapped<'g>(mut x: Expr<'g>, slides: &[Slide], lengths: &[Dim]) -> Expr<'g> {
    let (draft, rank) = (x.draft, slides.len());
    for ((slide, length), axis) in slides.iter().zip(lengths).zip(1..) {
        // Without dilation, only every stride-th element of the kernel can meet a given position.
        let taps = if slide.dilation == 1 { (slide.kernel - 1) / slide.stride + 1 } else { slide.kernel };
        let (position, tap) = (draft.count(length, 0, 2) + slide.before.clone(), draft.count(taps, 1, 2));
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
