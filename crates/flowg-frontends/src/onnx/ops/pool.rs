//! Pools, as reductions of windows.

use flowg_ir::ReduceOp::{Max, Min, Sum};
use flowg_ir::{Combiner, DType, Dim};

use super::window::{Slide, padded, windows};
use super::{Expr, Node, Operator, Result, dims, many, one};
use crate::error::{refuse, require};

pub(super) const OPERATORS: &[Operator] = &[
    many("MaxPool", "auto_pad ceil_mode dilations kernel_shape pads storage_order strides", max_pool),
    one("AveragePool", "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides", average_pool).wide(),
    one("LpPool", "auto_pad ceil_mode dilations kernel_shape p pads strides", lp_pool).wide(),
    one("GlobalAveragePool", "", |n| Ok(n.input(0).mean(&spatial(n)))).wide(),
    one("GlobalMaxPool", "", |n| Ok(n.input(0).fold(Max, &spatial(n)))),
    one("GlobalLpPool", "p", |n| lp(n, |powers| Ok(powers.fold(Sum, &spatial(n))))).wide(),
    one("MaxUnpool", "kernel_shape pads strides", max_unpool),
];

fn spatial(n: &Node<'_>) -> Vec<usize> {
    (2..n.input(0).rank()).collect()
}

fn kernel(n: &Node<'_>) -> Result<Vec<i64>> {
    let Some(kernel) = n.ints("kernel_shape") else { refuse!(Malformed, "attribute \"kernel_shape\" is missing") };
    Ok(kernel)
}

fn slides(n: &Node<'_>) -> Result<Vec<Slide>> {
    Slide::over(n, &kernel(n)?, &n.input(0).split_shape(2).1)
}

/// The windows of `[N, C, spatial..]`. Their elements lie along the axis that is that tensor's last.
fn patches<'g>(x: Expr<'g>, slides: &[Slide], fill: Expr<'g>) -> Expr<'g> {
    windows(padded(x.channels_last(), slides, fill), slides, fill)
}

fn max_pool<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (x, slides) = (n.input(0), slides(n)?);
    let values = patches(x, &slides, x.lowest());
    let peak = values.reduce(Max, x.last());
    if !n.wants(1) {
        return Ok(vec![peak.channels_first()]);
    }
    let flat = n.draft.count(x.elements(), 0, 1).reshape(x.shape());
    let hit = values.eq(peak.unsqueeze(x.last())) | values.ne(values);
    let mut index = hit.select(patches(flat, &slides, flat.like(i32::MAX)), i32::MAX).reduce(Min, x.last());
    if n.flag("storage_order") {
        let order = || (0..2).chain((2..x.rank()).rev());
        index = flat.reshape(order().map(|axis| x.dim(axis))).transpose(order()).flatten().gather(&[index]);
    }
    Ok(vec![peak.channels_first(), index.cast(DType::I64).channels_first()])
}

fn average_pool<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, slides, counts_padding) = (n.input(0), slides(n)?, n.flag("count_include_pad"));
    let sums = patches(x, &slides, x.like(0)).sum(x.last());
    let full = |slide: &Slide| slide.overhang == 0 && (counts_padding || &slide.before + &slide.after == 0.into());
    let count = if slides.iter().all(full) {
        x.like(slides.iter().map(|slide| slide.kernel as f64).product::<f64>())
    } else {
        let ones = x.like(1).broadcast([dims![1], x.split_shape(2).1, dims![1]].concat());
        windows(padded(ones, &slides, x.like(i32::from(counts_padding))), &slides, x.like(0)).sum(x.last())
    };
    Ok((sums / count).channels_first())
}

fn lp<'g>(n: &Node<'g>, sum: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>) -> Result<Expr<'g>> {
    let (x, p) = (n.input(0), n.positive("p", Some(2))? as f64);
    Ok(if p == 2.0 { sum(x * x)?.sqrt() } else { sum(x.abs().pow(p))?.pow(p.recip()) })
}

fn lp_pool<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    lp(n, |x| Ok(patches(x, &slides(n)?, x.like(0)).sum(x.last()).channels_first()))
}

fn max_unpool<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, slides) = (n.input(0), Slide::stated(n, &kernel(n)?)?);
    require!(slides.len() + 2 == x.rank(), "the window does not suit {}", x.ty());
    let length =
        |(slide, axis): (&Slide, _)| (x.dim(axis) - 1) * slide.stride + slide.kernel - &slide.before - &slide.after;
    let implied = [x.split_shape(2).0, slides.iter().zip(2..).map(length).collect()].concat();
    let shape = n.optional(2).map_or_else(|| Ok(implied.clone()), Expr::sizes)?;
    // Releases of the standard disagree on which of the two shapes the indices then count in.
    if shape.len() != implied.len() || !shape.iter().zip(&implied).all(|(a, b)| n.draft.assume_equal(a, b)) {
        refuse!(Unsupported, "an output shape {shape:?} other than the implied {implied:?} has no agreed meaning");
    }
    let zeros = n.draft.zeros(x.dtype(), [shape.iter().product::<Dim>()]);
    Ok(zeros.scatter(Combiner::Replace, x, &[n.input(1).index()]).reshape(shape))
}
