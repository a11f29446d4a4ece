//! Convolutions, pools, resizing and sampling.

use flowg_ir::Coordinates::{self, AlignCorners, Asymmetric, HalfPixel, TfHalfPixelForNn};
use flowg_ir::Interpolation::{self, Cubic, Linear, Nearest};
use flowg_ir::ReduceOp::{Max, Sum};
use flowg_ir::trace::window::{Slide, overlapped, padded, windows};
use flowg_ir::{DType, Dim, Padding, Resize, Rounding, Window};

use super::{Call, Expr, Operator, Result, dims, many, one};
use crate::error::{refuse, require};
use crate::formula::conv::Convolution;
use crate::formula::pool::{average_pool, max_pool, max_pool_labels, sum_pool};
use crate::formula::resize::{self, Target, scaled_length};
use crate::formula::sample::grid_sample;
use crate::formula::window::{self, slides};

pub(super) const OPERATORS: &[Operator] = &[
    one("convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d", convolution),
    many(
        "max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices",
        maxima,
    ),
    one("avg_pool1d avg_pool2d avg_pool3d", averages),
    one("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d", |c| {
        adaptive(c, false)
    }),
    many("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d", |c| Ok(vec![adaptive(c, true)?])),
    one("upsample_nearest1d upsample_nearest2d upsample_nearest3d", |c| resize(c, Nearest, Asymmetric)),
    one("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", |c| {
        resize(c, Nearest, TfHalfPixelForNn)
    }),
    one("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", |c| resize(c, Linear, HalfPixel)),
    one("upsample_bicubic2d", |c| resize(c, Cubic, HalfPixel)),
    one("grid_sampler grid_sampler_2d grid_sampler_3d", sample),
    one("im2col", image_to_columns),
    one("col2im", columns_to_image),
];

/// Applies `function` to the first argument as `[N, C, spatial..]`; it may come without the axis of `N`.
fn batched<'g>(x: Expr<'g>, spatial: usize, function: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>) -> Result<Expr<'g>> {
    require!((spatial + 1..=spatial + 2).contains(&x.rank()), "{} is no image of {spatial} axes", x.ty());
    let y = function(x.with_rank(spatial + 2))?;
    Ok(if x.rank() == spatial + 1 { y.squeeze(0) } else { y })
}

/// The number before the `d` in the operator's name.
fn spatial_axes(c: &Call<'_, '_>) -> usize {
    c.name.chars().find_map(|letter| letter.to_digit(10)).unwrap_or(2) as usize
}

fn window(c: &Call<'_, '_>, kernel: &[i64], strides: &[i64]) -> Result<Window> {
    let is_named = matches!(c.item("padding"), super::Item::Text(_));
    let pads = if is_named { vec![0; kernel.len()] } else { c.per_axis("padding", kernel.len(), 0) };
    let window = window::window(kernel, strides, &c.per_axis("dilation", kernel.len(), 1), &pads.repeat(2))?;
    let is_same = is_named && c.text("padding", "") == "same";
    Ok(if is_same { window.padding(Padding::SameUpper) } else { window.ceil(c.flag("ceil_mode", false)) })
}

fn convolution<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (weights, bias, groups) = (c.operand("weight"), c.maybe_operand("bias"), c.int("groups", 1));
    require!((1..=i32::MAX.into()).contains(&groups), "it cannot have {groups} groups");
    let kernel = weights.split_shape(2).1.iter().map(|length| c.tracer.fixed(length)).collect::<Result<Vec<_>>>()?;
    let window = window(c, &kernel, &c.per_axis("stride", kernel.len(), 1))?;
    let extra = c.per_axis("output_padding", kernel.len(), 0);
    batched(c.input(), kernel.len(), |x| {
        let convolution = Convolution { x, weights, bias, window, groups };
        if c.flag("transposed", c.name.contains("transpose")) {
            return transposed(&convolution, &extra);
        }
        let y = convolution.lower()?;
        c.scope.import.convolutions.borrow_mut().insert(y.id(), convolution);
        Ok(y)
    })
}

fn transposed<'g>(convolution: &Convolution<'g>, extra: &[i64]) -> Result<Expr<'g>> {
    let slides = convolution.window.stated()?;
    require!(extra.len() == slides.len(), "{extra:?} does not suit a window of {:?}", convolution.window.kernel);
    let grown = |(axis, slide): (usize, &Slide)| {
        (convolution.x.dim(2 + axis) - 1) * slide.stride + slide.reach() + extra[axis] - &slide.before - &slide.after
    };
    let starts = slides.iter().map(|slide| slide.before.clone()).collect();
    convolution.transposed(starts, slides.iter().enumerate().map(grown).collect())
}

/// A pool's stride is by default its kernel.
fn pool_window(c: &Call<'_, '_>) -> Result<Window> {
    let kernel = c.per_axis("kernel_size", spatial_axes(c), 0);
    let strides = if c.items("stride").is_empty() { kernel.clone() } else { c.per_axis("stride", kernel.len(), 1) };
    window(c, &kernel, &strides)
}

fn maxima<'g>(c: &Call<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let places = |x: Expr<'g>| {
        let plane = x.split_shape(2).1;
        let labels = c.tracer.count(plane.iter().product::<Dim>(), 0, 1).reshape(plane).broadcast(x.shape());
        max_pool_labels(x, &pool_window(c)?, labels)
    };
    let peaks = batched(c.x(), spatial_axes(c), |x| max_pool(x, pool_window(c)?))?;
    Ok(if c.results.len() > 1 { vec![peaks, batched(c.x(), spatial_axes(c), places)?] } else { vec![peaks] })
}

fn averages<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let counts_padding = c.flag("count_include_pad", true);
    batched(c.input(), spatial_axes(c), |x| match c.maybe_operand("divisor_override") {
        Some(divisor) => Ok(sum_pool(x, pool_window(c)?)? / divisor),
        None => average_pool(x, pool_window(c)?, counts_padding),
    })
}

/// Part `i` of `n` takes the elements from `floor(i * length / n)` to `ceil((i + 1) * length / n)`.
fn adaptive<'g>(c: &Call<'_, 'g>, takes_maximum: bool) -> Result<Expr<'g>> {
    let (sizes, spatial) = (c.sizes("output_size"), spatial_axes(c));
    let sizes = if sizes.len() == 1 { vec![sizes[0].clone(); spatial] } else { sizes };
    batched(c.input(), spatial, |x| {
        let (x, axes) = (x.channels_last(), Vec::from_iter(1..=spatial));
        if sizes.iter().all(|size| *size == 1.into()) {
            return Ok(if takes_maximum { x.fold(Max, &axes) } else { x.mean(&axes) }.channels_first());
        }
        let pooled = axes.into_iter().zip(&sizes).try_fold(x, |x, (axis, parts)| {
            let length = x.dim(axis);
            require!(c.tracer.assume(&(parts - 1)), "it cannot give an axis of {parts}");
            let (part, taps) = (c.tracer.count(parts, 0, 2), c.tracer.count(length.ceil_div(parts) + 1, 1, 2));
            let (start, end) =
                (part * length.clone() / parts.clone(), ((part + 1) * length + (parts - 1)) / parts.clone());
            let (inside, values) = ((start + taps).lt(end).along(axis, x.rank() + 1), x.take(axis, start + taps));
            Ok(match takes_maximum {
                true => inside.select(values, x.lowest()).reduce(Max, axis + 1),
                false => {
                    inside.select(values, 0).reduce(Sum, axis + 1)
                        / (end - start).flatten().cast(x.dtype()).along(axis, x.rank())
                }
            })
        })?;
        Ok(pooled.channels_first())
    })
}

fn resize<'g>(c: &Call<'_, 'g>, interpolation: Interpolation, coordinates: Coordinates) -> Result<Expr<'g>> {
    let (x, spatial, corners) = (c.x(), spatial_axes(c), c.flag("align_corners", false));
    require!(x.rank() == spatial + 2, "{} is no batch of images of {spatial} axes", x.ty());
    let names: &[&str] = if spatial == 1 { &["scales"] } else { &["scales_d", "scales_h", "scales_w"][3 - spatial..] };
    let (sizes, factors) = (c.sizes("output_size"), c.tensors("scale_factors"));
    let target = |index: usize| {
        let old = x.dim(2 + index);
        let scale = factors.get(index).copied().or(c.optional(names[index])).map(Expr::float).transpose()?;
        let length = match (sizes.get(index), scale) {
            (Some(size), _) => size.clone(),
            (_, Some(scale)) => scaled_length(c.tracer, &old, scale, DType::F64)?,
            _ => refuse!(Malformed, "it has neither sizes nor scales"),
        };
        let is_fractional = scale.is_some_and(|scale| scale.fract() != 0.0);
        // Whether the length is so many times the old one. If the sizes do not tell, it is assumed not to be.
        let may_be_times = |times: i64| {
            let excess = if scale > Some(times as f64) { &length - &old * times } else { &old * times - &length };
            length == &old * times || excess.as_const().is_none() && !c.tracer.assume(&(excess - 1))
        };
        if is_fractional && coordinates == Asymmetric && [1, 2].into_iter().any(may_be_times) {
            refuse!(
                Unsupported,
                "PyTorch's kernels disagree where such a scale turns {old} into {length}; give a size"
            );
        }
        // A linear filter copies an axis whose length stays.
        let stays = || length == old || is_fractional && may_be_times(1);
        let scale = scale.filter(|_| !(corners || interpolation == Linear && stays()));
        Ok(Target { axis: 2 + index, length, scale, region: (0.0, 1.0) })
    };
    let mut method = Resize::default().interpolation(interpolation);
    method.coordinates = if corners { AlignCorners } else { coordinates };
    if interpolation == Nearest {
        method.rounding = Rounding::FloorF32;
    }
    resize::resize(x, method, (0..spatial).map(target).collect::<Result<_>>()?)
}

fn sample<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let choice = |name: &str, words: [&'static str; 3]| match words.get(c.count(name) as usize) {
        Some(word) => Ok(*word),
        None => refuse!(Malformed, "argument {name:?} must be 0, 1 or 2"),
    };
    let filter = choice("interpolation_mode", ["linear", "nearest", "cubic"])?;
    let padding = choice("padding_mode", ["zeros", "border", "reflection"])?;
    grid_sample(c.input(), c.operand("grid"), filter, padding, c.flag("align_corners", false))
}

fn block_slides(c: &Call<'_, '_>, lengths: &[Dim]) -> Result<Vec<Slide>> {
    let kernel = c.per_axis("kernel_size", 2, 0);
    require!(kernel.len() == 2 && lengths.len() == 2, "a window of {kernel:?} does not suit the axes {lengths:?}");
    slides(c.tracer, &window(c, &kernel, &c.per_axis("stride", 2, 1))?, lengths)
}

fn image_to_columns<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    batched(c.x(), 2, |x| {
        let (slides, zero) = (block_slides(c, &x.split_shape(2).1)?, x.like(0));
        Ok(windows(padded(x.channels_last(), &slides, zero), &slides, zero)
            .merge(1..3)
            .transpose([0, 3, 2, 1])
            .merge(1..3))
    })
}

fn columns_to_image<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let lengths = c.sizes("output_size");
    let slides = block_slides(c, &lengths)?;
    batched(c.input(), 1, |x| {
        let (kernel, places) = (dims![slides[0].kernel, slides[1].kernel], dims![slides[0].places, slides[1].places]);
        let channels = x.dim(1).floor_div(&kernel.iter().product());
        let spread = x.unmerge(1, channels).transpose([0, 3, 2, 1]).regroup(2..3, kernel).regroup(1..2, places);
        Ok(overlapped(spread, &slides, &lengths).channels_first())
    })
}
