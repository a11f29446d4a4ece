//! Convolutions.

use flowg_ir::Dim;
use flowg_ir::trace::window::overlapped;

use super::window::{auto_pad, padded_window, per_axis, stated_window};
use super::{Expr, Node, Operator, Result, dims, many, one};
use crate::error::require;
use crate::formula::activation::swish;
use crate::formula::conv::Convolution;
use crate::formula::window::slides;

pub(super) const ATTRIBUTES: &str = "auto_pad dilations group kernel_shape pads strides";

pub(super) const OPERATORS: &[Operator] = &[
    one("Conv", ATTRIBUTES, conv).wide(),
    one("ConvTranspose", "auto_pad dilations group kernel_shape output_padding output_shape pads strides", transposed)
        .wide(),
    one("Col2Im", "dilations pads strides", columns_to_image).wide(),
    many("CausalConvWithState", "activation dilation", causal_conv).wide(),
];

fn kernel(n: &Node<'_>, weights: Expr<'_>) -> Result<Vec<i64>> {
    let kernel = weights.split_shape(2).1.iter().map(|length| n.tracer.fixed(length)).collect::<Result<Vec<_>>>()?;
    let stated = n.ints("kernel_shape").unwrap_or_else(|| kernel.clone());
    require!(stated == kernel, "attribute \"kernel_shape\" is {stated:?}, but the weights are {}", weights.ty());
    Ok(kernel)
}

pub(super) fn convolution<'g>(
    n: &Node<'g>,
    x: Expr<'g>,
    weights: Expr<'g>,
    bias: Option<Expr<'g>>,
) -> Result<Convolution<'g>> {
    let window = padded_window(n, &kernel(n, weights)?)?;
    Ok(Convolution { x, weights, bias, window, groups: n.positive("group", Some(1))? })
}

fn conv<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let convolution = convolution(n, n.input(0), n.input(1), n.optional(2))?;
    let y = convolution.lower()?;
    n.scope.import.convolutions.borrow_mut().insert(y.id(), convolution);
    Ok(y)
}

fn transposed<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, weights, groups) = (n.input(0), n.input(1), n.positive("group", Some(1))?);
    let (kernel, places, mode) = (kernel(n, weights)?, x.split_shape(2).1, auto_pad(n)?);
    let window = stated_window(n, &kernel)?;
    let mut slides = window.stated()?;
    require!(kernel.len() == places.len(), "input {} does not suit the weights {}", x.ty(), weights.ty());
    let (extra, stated) = (per_axis(n, "output_padding", kernel.len(), 0)?, n.ints("output_shape").unwrap_or_default());
    require!(stated.is_empty() || stated.len() >= kernel.len(), "attribute \"output_shape\" is too short");
    let mut lengths = Vec::new();
    for (axis, slide) in slides.iter_mut().enumerate() {
        let whole = (&places[axis] - 1) * slide.stride + slide.reach() + extra[axis];
        let wanted = (!stated.is_empty()).then(|| Dim::from(stated[stated.len() - kernel.len() + axis]));
        let wanted = wanted.or_else(|| mode.starts_with("SAME").then(|| &places[axis] * slide.stride));
        if let Some(wanted) = &wanted {
            slide.share(&n.tracer.larger(&(&whole - wanted), &0.into()), mode == "SAME_UPPER");
        }
        lengths.push(wanted.unwrap_or_else(|| whole - &slide.before - &slide.after));
    }
    let starts = slides.into_iter().map(|slide| slide.before).collect();
    Convolution { x, weights, bias: n.optional(2), window, groups }.transposed(starts, lengths)
}

fn columns_to_image<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, lengths, kernel) = (n.input(0), n.input(1).sizes()?, n.input(2).ints()?);
    x.dims::<3>()?;
    let slides = slides(n.tracer, &padded_window(n, &kernel)?, &lengths)?;
    let kernel: Vec<_> = kernel.into_iter().map(Dim::from).collect();
    let channels = x.dim(1).floor_div(&kernel.iter().product());
    let places = slides.iter().map(|slide| slide.places.clone()).collect();
    let spread = x.unmerge(1, channels).transpose([0, 3, 2, 1]).regroup(2..3, kernel).regroup(1..2, places);
    Ok(overlapped(spread, &slides, &lengths).channels_first())
}

fn causal_conv<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (x, weights, [batch, channels, length]) = (n.input(0), n.input(1), n.input(0).dims()?);
    require!(weights.rank() == 3, "the weights must have rank 3, not {}", weights.ty());
    let window = stated_window(n, &kernel(n, weights)?)?.dilations([n.positive("dilation", Some(1))? as u32]);
    let history = dims![batch, channels, window.stated()?[0].reach() - 1];
    let joined = n
        .tracer
        .concat(&[n.optional(3).map_or_else(|| n.tracer.zeros(x.dtype(), &history), |past| past.fit(&history)), x], 2);
    let y = Convolution { x: joined, weights, bias: n.optional(2), window, groups: n.tracer.fixed(&channels)?.max(1) }
        .lower()?;
    let y = if n.choice("activation", &["none", "silu", "swish"])? == "none" { y } else { swish(y, 1.0) };
    Ok(vec![y, joined.slice(2, length, &history[2])])
}
