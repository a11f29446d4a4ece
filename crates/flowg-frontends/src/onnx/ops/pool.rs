//! Pools.

use flowg_ir::ReduceOp::{Max, Sum};
use flowg_ir::trace::window::Slide;
use flowg_ir::{Combiner, DType, Dim, Window};

use super::window::{padded_window, stated_window};
use super::{Expr, Node, Operator, Result, many, one};
use crate::error::{refuse, require};
use crate::formula::index::checked;
use crate::formula::pool::{average_pool, max_pool, max_pool_labels, sum_pool};

pub(super) const OPERATORS: &[Operator] = &[
    many("MaxPool", "auto_pad ceil_mode dilations kernel_shape pads storage_order strides", max_pools),
    one("AveragePool", "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides", |n| {
        average_pool(n.input(0), window(n)?, n.flag("count_include_pad"))
    })
    .wide(),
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

pub(super) fn window(n: &Node<'_>) -> Result<Window> {
    padded_window(n, &kernel(n)?)
}

fn max_pools<'g>(n: &Node<'g>) -> Result<Vec<Expr<'g>>> {
    let (x, window) = (n.input(0), window(n)?);
    if !n.wants(1) {
        return Ok(vec![max_pool(x, window)?]);
    }
    let flat = n.tracer.count(x.elements(), 0, 1).reshape(x.shape());
    let mut index = max_pool_labels(x, &window, flat)?;
    if n.flag("storage_order") {
        let order = || (0..2).chain((2..x.rank()).rev());
        index = flat.reshape(order().map(|axis| x.dim(axis))).transpose(order()).flatten().gather(&[index]);
    }
    Ok(vec![max_pool(x, window)?, index.cast(DType::I64)])
}

fn lp<'g>(n: &Node<'g>, sum: impl FnOnce(Expr<'g>) -> Result<Expr<'g>>) -> Result<Expr<'g>> {
    let (x, p) = (n.input(0), n.positive("p", Some(2))? as f64);
    Ok(if p == 2.0 { sum(x * x)?.sqrt() } else { sum(x.abs().pow(p))?.pow(p.recip()) })
}

fn lp_pool<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    lp(n, |x| sum_pool(x, window(n)?))
}

fn max_unpool<'g>(n: &Node<'g>) -> Result<Expr<'g>> {
    let (x, slides) = (n.input(0), stated_window(n, &kernel(n)?)?.stated()?);
    require!(slides.len() + 2 == x.rank(), "the window does not suit {}", x.ty());
    let length =
        |(slide, axis): (&Slide, _)| (x.dim(axis) - 1) * slide.stride + slide.kernel - &slide.before - &slide.after;
    let implied = [x.split_shape(2).0, slides.iter().zip(2..).map(length).collect()].concat();
    let shape = n.optional(2).map_or_else(|| Ok(implied.clone()), Expr::sizes)?;
    // Releases of the standard disagree on which of the two shapes the indices then count in.
    if shape.len() != implied.len() || !shape.iter().zip(&implied).all(|(a, b)| n.tracer.assume_equal(a, b)) {
        refuse!(Unsupported, "an output shape {shape:?} other than the implied {implied:?} has no agreed meaning");
    }
    let zeros = n.tracer.zeros(x.dtype(), [shape.iter().product::<Dim>()]);
    Ok(zeros.scatter(Combiner::Replace, x, &[checked(n.input(1), zeros.dim(0))?]).reshape(shape))
}
