//! The decompositions of convolutions, as windows times weights.

use crate::trace::window::{overlapped, padded, weighed, windows};
use crate::trace::{Expr, Result};
use crate::{Conv, ConvTranspose, Dim, dims};

/// The image channels-last, and the weights as `oihw`. Each transpose cancels if the formula wants the stored order.
fn arranged<'t>(operands: &[Expr<'t>], conv: &Conv) -> [Expr<'t>; 2] {
    let (x, weights) = (operands[0].wide_if_float(), operands[1].wide_if_float());
    [if conv.channels_last { x } else { x.channels_last() }, weights.transpose(conv.layout.inverse_order(x.rank()))]
}

fn finished<'t>(sums: Expr<'t>, operands: &[Expr<'t>], conv: &Conv) -> Expr<'t> {
    let y = operands.get(2).map_or(sums, |bias| sums + bias.wide_if_float());
    if conv.channels_last { y } else { y.channels_first() }
}

pub(super) fn convolve<'t>(operands: &[Expr<'t>], conv: &Conv) -> Result<Expr<'t>> {
    let [x, weights] = arranged(operands, conv);
    let (slides, zero) = (conv.window.slides(&x.shape()[1..x.last()])?, x.like(0));
    let patches = windows(padded(x, &slides, zero), &slides, zero);
    Ok(finished(weighed(patches, weights, conv.groups.into(), conv.precision), operands, conv))
}

pub(super) fn transposed<'t>(operands: &[Expr<'t>], attributes: &ConvTranspose) -> Result<Expr<'t>> {
    let ConvTranspose { conv, starts, lengths } = attributes;
    let ([x, weights], groups) = (arranged(operands, conv), i64::from(conv.groups));
    let (kernel, channels) = (weights.split_shape(2).1, weights.dim(1) * groups);
    let mut slides = conv.window.stated()?;
    slides.iter_mut().zip(starts).for_each(|(slide, start)| slide.before = start.clone());

    // Each place gives a whole window of each channel.
    let rows = weights.transpose((2..weights.rank()).chain([1, 0])).merge(0..weights.last());
    let pixels = x.merge(0..x.last());
    let spread = if groups == 1 {
        pixels.times_transposed_at(rows, conv.precision)
    } else {
        let [pixels, rows] = [pixels, rows].map(|matrix| matrix.unmerge(1, groups).move_axis(1, 0));
        pixels.times_transposed_at(rows, conv.precision).unmerge(2, kernel.iter().product::<Dim>()).move_axis(0, 2)
    };
    let spread = spread.reshape([x.split_shape(x.last()).0, kernel, dims![channels]].concat());
    Ok(finished(overlapped(spread, &slides, lengths), operands, conv))
}
