//! Operators that read an image at coordinates that are themselves computed.

use flowg_ir::ReduceOp::{Max, Sum};
use flowg_ir::trace::window::weighed;
use flowg_ir::{Dim, Precision};

use super::conv::convolution;
use super::{Expr, Node, Operator, Result, dims, one, plus};
use crate::error::require;
use crate::formula::index::checked;
use crate::formula::sample::{Taps, grid_sample, interpolate};

pub(super) const OPERATORS: &[Operator] = &[
    one("GridSample", "align_corners mode padding_mode", sample),
    one("AffineGrid", "align_corners", affine_grid).wide(),
    one("DeformConv", "dilations group kernel_shape offset_group pads strides", deform_conv).wide(),
    one(
        "RoiAlign",
        "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale",
        roi_align,
    )
    .wide(),
];

fn sample<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let filter = n.choice("mode", &["linear", "bilinear", "nearest", "cubic", "bicubic"])?;
    let padding = n.choice("padding_mode", &["zeros", "border", "reflection"])?;
    Ok(grid_sample(n.input(0).wide(), n.input(1).wide(), filter, padding, n.flag("align_corners"))?
        .cast(n.input(0).dtype()))
}

fn affine_grid<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (theta, size) = (n.input(0), n.input(1).sizes()?);
    require!((4..=5).contains(&size.len()), "{size:?} is not the shape of images or volumes");
    let lengths = &size[2..];
    let coordinate = |(axis, length): (usize, &Dim)| {
        let index = n.tracer.count(length, axis, lengths.len()).cast(theta.dtype());
        if n.flag("align_corners") {
            index * 2 / index.like(length - 1).max(1) - 1
        } else {
            (index * 2 + 1) / length.clone() - 1
        }
    };
    let rows: Vec<_> = lengths.iter().enumerate().rev().map(coordinate).chain([theta.like(1)]).collect();
    let points = n.tracer.stack(&n.tracer.broadcast_together(&rows), lengths.len()).merge(0..lengths.len());
    let theta = theta.fit(&dims![size[0], lengths.len(), lengths.len() + 1]);
    Ok(points.times_transposed(theta).regroup(1..2, lengths.to_vec()))
}

fn deform_conv<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, groups) = (n.input(0), n.positive("offset_group", Some(1))?);
    let convolution = convolution(n, x, n.input(1), n.optional(3))?;
    let (slides, images) = (convolution.slides()?, x.dim(0) * groups);
    let rank = slides.len();
    let (kernel, places): (Vec<Dim>, Vec<_>) =
        slides.iter().map(|slide| (slide.kernel.into(), slide.places.clone())).unzip();
    // The points are [N * groups, kernel.., places..].
    let offsets = n.input(2).reshape([dims![images], kernel.clone(), dims![rank], places.clone()].concat());
    let taps = slides.iter().enumerate().map(|(axis, slide)| {
        let count = |length: &Dim, first| n.tracer.count(length, first + axis, 1 + 2 * rank);
        let regular = count(&kernel[axis], 1) * slide.dilation + count(&slide.places, 1 + rank) * slide.stride
            - slide.before.clone();
        Taps::around(regular.cast(x.dtype()) + offsets.at(1 + rank, axis), "linear").within(x.dim(2 + axis))
    });
    let image = n.tracer.count(&images, 0, 1 + 2 * rank);
    let read = interpolate(x.unmerge(1, groups).merge(0..2).channels_last(), image, &taps.collect::<Vec<_>>(), Sum);
    let read =
        n.optional(4).map_or(read, |mask| read * mask.reshape([dims![images], kernel, places, dims![1]].concat()));
    let by_group = read.merge(1..1 + rank).regroup(0..1, dims![x.dim(0), groups]);
    let patches = by_group.move_axis(2, rank + 2).move_axis(1, rank + 2).merge(rank + 2..rank + 4);
    let sums = weighed(patches, convolution.weights, convolution.groups, Precision::Exact);
    Ok(plus(sums, convolution.bias.map(|bias| bias.fit(&[sums.dim(rank + 1)]))).channels_first())
}

fn roi_align<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, boxes, [count, _]) = (n.input(0), n.input(1) * n.float("spatial_scale", 1.0), n.input(1).dims()?);
    x.dims::<4>()?;
    let modes = if n.version < 16 { ["output_half_pixel", "half_pixel"] } else { ["half_pixel", "output_half_pixel"] };
    let centered = n.choice("coordinate_transformation_mode", &modes)? == "half_pixel";
    let (mut taps, mut samples) = (Vec::new(), x.like(1).with_rank(5));
    // The points are [boxes, rows, columns, samples down, samples across].
    for (axis, name) in ["output_height", "output_width"].into_iter().enumerate() {
        let (bins, length) = (n.positive(name, Some(1))?, x.like(x.dim(2 + axis)));
        let [start, end] =
            [1 - axis, 3 - axis].map(|side| boxes.at(1, side).along(0, 5) - if centered { 0.5 } else { 0.0 });
        let bin = if centered { end - start } else { (end - start).max(1) } / bins;
        let per_bin =
            if n.int("sampling_ratio", 0) > 0 { x.like(n.int("sampling_ratio", 0)) } else { bin.ceil().max(0) };
        let most = per_bin.flatten().reduce(Max, 0).max(1).int()?;
        let [place, sample] =
            [(bins, 1), (most, 3)].map(|(length, first)| n.tracer.count(length, first + axis, 5).cast(x.dtype()));
        let at = start + place * bin + (sample + 0.5) * bin / per_bin.max(1);
        let counted = (sample.lt(per_bin) & at.ge(-1) & at.le(length)).unsqueeze(5);
        let linear = Taps::around(at.clamp(0, length - 1), "linear");
        taps.push(Taps { weights: counted.select(linear.weights, 0), ..linear });
        samples = samples * per_bin;
    }
    let fold = if n.choice("mode", &["avg", "max"])? == "avg" { Sum } else { Max };
    let image = checked(n.input(2).fit(&[count]), n.input(0).dim(0))?.along(0, 5);
    let pooled = interpolate(x.channels_last(), image, &taps, fold).merge(3..5).reduce(fold, 3);
    Ok(if fold == Sum { pooled / samples.squeeze(4).max(1) } else { pooled }.channels_first())
}
