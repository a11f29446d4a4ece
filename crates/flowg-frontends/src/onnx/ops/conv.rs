//! Convolutions, as windows times weights.

use flowg_ir::Dim;

use super::elementwise::swish;
use super::window::{Slide, auto_pad, overlapped, padded, per_axis, windows};
use super::{Expr, Node, Operator, Result, dims, many, one, plus};
use crate::error::require;

pub(super) const ATTRIBUTES: &str = "auto_pad dilations group kernel_shape pads strides";

pub(super) const OPERATORS: &[Operator] = &[
    one("Conv", ATTRIBUTES, conv).wide(),
    one("ConvTranspose", "auto_pad dilations group kernel_shape output_padding output_shape pads strides", transposed)
        .wide(),
    one("Col2Im", "dilations pads strides", columns_to_image).wide(),
    many("CausalConvWithState", "activation dilation", causal_conv).wide(),
];

/// `[N, C, spatial..]` under weights `[M, C / groups, kernel..]`.
#[derive(Clone)]
pub(in crate::onnx) struct Convolution<'g> {
    x: Expr<'g>,
    pub(super) weights: Expr<'g>,
    pub(super) bias: Option<Expr<'g>>,
    pub(super) slides: Vec<Slide>,
    groups: i64,
}

fn kernel(n: &Node<'_>, weights: Expr<'_>) -> Result<Vec<i64>> {
    let kernel = weights.split_shape(2).1.iter().map(|length| n.draft.fixed(length)).collect::<Result<Vec<_>>>()?;
    let stated = n.ints("kernel_shape").unwrap_or_else(|| kernel.clone());
    require!(stated == kernel, "attribute \"kernel_shape\" is {stated:?}, but the weights are {}", weights.ty());
    Ok(kernel)
}

impl<'g> Convolution<'g> {
    pub(super) fn new(n: &Node<'g>, x: Expr<'g>, weights: Expr<'g>, bias: Option<Expr<'g>>) -> Result<Self> {
        let slides = Slide::over(n, &kernel(n, weights)?, &x.split_shape(2).1)?;
        Ok(Self { x, weights, bias, slides, groups: n.positive("group", Some(1))? })
    }

    pub(super) fn lower(&self) -> Result<Expr<'g>> {
        let (zero, channels) = (self.x.like(0), self.weights.dim(1) * self.groups);
        let agree = self.x.draft.assume_equal(&self.x.dim(1), &channels);
        require!(agree, "input has {} channels, weights expect {channels}", self.x.dim(1));
        let x = self.x.channels_last().slice(self.x.last(), 0, channels);
        Ok(self.weigh(windows(padded(x, &self.slides, zero), &self.slides, zero)))
    }

    /// From `[N, places.., K, C]` to `[N, M, places..]`.
    pub(super) fn weigh(&self, patches: Expr<'g>) -> Expr<'g> {
        let (filters, within) = (self.weights.dim(0), self.slides.len() + 1);
        let rows = self.weights.channels_last().merge(1..self.weights.rank());
        let sums = if self.groups == 1 {
            patches.merge(within..within + 2).times_transposed(rows)
        } else if self.weights.dim(1) == 1.into() {
            (patches.repeat(within + 1, filters.floor_div(&self.groups.into())) * rows.swap_last()).sum(within)
        } else {
            let grouped = patches.merge(0..within).unmerge(2, self.groups).move_axis(2, 0).merge(2..4);
            let sums = grouped.times_transposed(rows.unmerge(0, self.groups)).move_axis(0, 1);
            sums.reshape([patches.split_shape(within).0, dims![filters]].concat())
        };
        plus(sums, self.bias.map(|bias| bias.fit(&[filters]))).channels_first()
    }
}

fn conv<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let convolution = Convolution::new(n, n.input(0), n.input(1), n.optional(2))?;
    let y = convolution.lower()?;
    n.scope.import.convolutions.borrow_mut().insert(y.id(), convolution);
    Ok(y)
}

fn transposed<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, weights, groups) = (n.input(0), n.input(1), n.positive("group", Some(1))?);
    let (kernel, places, mode) = (kernel(n, weights)?, x.split_shape(2).1, auto_pad(n)?);
    let mut slides = Slide::stated(n, &kernel)?;
    let agree = kernel.len() == places.len() && n.draft.assume_equal(&x.dim(1), &weights.dim(0));
    require!(agree, "input {} does not suit the weights {}", x.ty(), weights.ty());
    let (extra, stated) = (per_axis(n, "output_padding", kernel.len(), 0)?, n.ints("output_shape").unwrap_or_default());
    require!(stated.is_empty() || stated.len() >= kernel.len(), "attribute \"output_shape\" is too short");
    let mut lengths = Vec::new();
    for (axis, slide) in slides.iter_mut().enumerate() {
        let whole = (&places[axis] - 1) * slide.stride + slide.reach() + extra[axis];
        let wanted = (!stated.is_empty()).then(|| Dim::from(stated[stated.len() - kernel.len() + axis]));
        let wanted = wanted.or_else(|| mode.starts_with("SAME").then(|| &places[axis] * slide.stride));
        if let Some(wanted) = &wanted {
            slide.share(&n.draft.larger(&(&whole - wanted), &0.into()), mode == "SAME_UPPER");
        }
        lengths.push(wanted.unwrap_or_else(|| whole - &slide.before - &slide.after));
    }
    // Each place gives a whole window of each filter: [G, kernel.. * M / G, C / G].
    let rows = weights.channels_last().merge(1..weights.rank()).unmerge(0, groups).swap_last();
    let pixels = x.channels_last().merge(0..x.last());
    let products = match groups {
        1 => pixels.times_transposed(rows.squeeze(0)),
        _ => {
            let grouped = pixels.unmerge(1, groups).move_axis(1, 0).times_transposed(rows);
            grouped.unmerge(2, kernel.iter().map(|&size| Dim::from(size)).product::<Dim>()).move_axis(0, 2)
        }
    };
    let filters = weights.dim(1) * groups;
    let spread = products.reshape([dims![x.dim(0)], places, weights.split_shape(2).1, dims![filters]].concat());
    Ok(plus(overlapped(spread, &slides, &lengths), n.optional(2).map(|bias| bias.fit(&[filters]))).channels_first())
}

fn columns_to_image<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, lengths, kernel) = (n.input(0), n.input(1).sizes()?, n.input(2).ints()?);
    x.dims::<3>()?;
    let slides = Slide::over(n, &kernel, &lengths)?;
    let kernel: Vec<_> = kernel.into_iter().map(Dim::from).collect();
    let channels = x.dim(1).floor_div(&kernel.iter().product());
    let places = slides.iter().map(|slide| slide.places.clone()).collect();
    let spread = x.unmerge(1, channels).transpose([0, 3, 2, 1]).regroup(2..3, kernel).regroup(1..2, places);
    Ok(overlapped(spread, &slides, &lengths).channels_first())
}

fn causal_conv<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (x, weights, [batch, channels, length]) = (n.input(0), n.input(1), n.input(0).dims()?);
    let mut slides = Slide::stated(n, &kernel(n, weights)?)?;
    (slides[0].dilation, slides[0].places) = (n.positive("dilation", Some(1))?, length.clone());
    require!(slides.len() == 1, "the weights must have rank 3, not {}", weights.ty());
    let history = dims![batch, channels, slides[0].reach() - 1];
    let joined = n
        .draft
        .concat(&[n.optional(3).map_or_else(|| n.draft.zeros(x.dtype(), &history), |past| past.fit(&history)), x], 2);
    let y =
        Convolution { x: joined, weights, bias: n.optional(2), slides, groups: n.draft.fixed(&channels)? }.lower()?;
    let y = if n.choice("activation", &["none", "silu", "swish"])? == "none" { y } else { swish(y, 1.0) };
    Ok(vec![y, joined.slice(2, length, &history[2])])
}
