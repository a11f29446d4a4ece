//! Operators that take or give complex numbers. Such a tensor is held as `torch.view_as_real` shows it.

use super::elementwise::angle;
use super::{Call, Expr, Item, Operator, Result, many, one};
use crate::error::{refuse, require};
use crate::formula::signal::Complex;

pub(super) const OPERATORS: &[Operator] = &[
    one("view_as_real", |c| Ok(c.stored())).views(),
    one("view_as_complex", |c| Ok(c.x())).views(),
    one("real", |c| Ok(c.stored().at(c.stored().last(), 0))).views(),
    one("imag", |c| Ok(c.stored().at(c.stored().last(), 1))).views(),
    one("conj _conj", conjugate).lazy_view(),
    one("conj_physical _conj_physical", conjugate),
    one("complex", |c| Ok(joined([c.input(), c.promote(c.nth(1))]))),
    one("polar", |c| Ok(joined(polar(c.input(), c.promote(c.nth(1)))))),
    one("abs absolute", |c| Ok(magnitude(parts(c, 0)))),
    one("angle", |c| Ok(angle(parts(c, 0)[1], parts(c, 0)[0]))),
    one("exp", |c| Ok(joined(polar(parts(c, 0)[0].exp(), parts(c, 0)[1])))),
    one("add", |c| sum(c, |a, b| a + b)),
    one("sub subtract", |c| sum(c, |a, b| a - b)),
    one("mul multiply", |c| Ok(joined(times(parts(c, 0), parts(c, 1))))),
    one("div divide true_divide", |c| Ok(joined(over(parts(c, 0), parts(c, 1))))),
    many("sym_size", |c| Ok(vec![partwise(c, 0)?[0]])),
    many("_assert_tensor_metadata", |c| partwise(c, 0)),
];

/// The operators that do to each part of their first argument what they do to a real one.
const PARTWISE: &str = "alias detach resolve_conj resolve_neg clone _to_copy to contiguous view _unsafe_view reshape \
    flatten unflatten squeeze unsqueeze expand permute transpose t mT movedim slice select narrow split \
    split_with_sizes chunk unbind cat concat stack flip roll index index_select gather pad constant_pad_nd repeat \
    neg negative sum mean fft_fftshift fft_ifftshift";

/// The complex form of a real operator, if that is so simple.
pub(super) fn from_real(name: &str, real: Operator) -> Option<Operator> {
    let row = Operator { sharing: real.sharing, ..many("", each_part) };
    PARTWISE.split_whitespace().any(|listed| listed == name).then_some(row)
}

pub(super) fn joined(z: Complex<'_>) -> Expr<'_> {
    let parts = z[0].tracer.broadcast_together(&z);
    z[0].tracer.stack(&parts, parts[0].rank())
}

/// An argument, real or complex, in the type that the result's parts are computed in.
pub(super) fn parts<'g>(c: &Call<'_, 'g>, index: usize) -> Complex<'g> {
    match c.at(index) {
        Item::Complex(z) => [0, 1].map(|part| c.promote(z.at(z.last(), part))),
        _ => [c.promote(c.nth(index)), c.promote(c.tracer.zeros(c.dtype(), c.nth(index).shape()))],
    }
}

fn part_of<'g>(item: &Item<'g>, part: usize) -> Item<'g> {
    match item {
        Item::Complex(z) => Item::Tensor(z.at(z.last(), part)),
        Item::Tensor(x) if part == 1 => Item::Tensor(x.tracer.zeros(x.dtype(), x.shape())),
        Item::Number(x) if part == 1 => Item::Number(x.like(0)),
        Item::List(items) => Item::List(items.iter().map(|item| part_of(item, part)).collect()),
        other => other.clone(),
    }
}

/// The real operator on one part of the first argument, and of the value that a padding has.
fn partwise<'g>(c: &Call<'_, 'g>, part: usize) -> Result<Vec<Expr<'g>>> {
    let Some(real) = super::find(c.name) else { refuse!(Unsupported, "the operator is not supported") };
    let mut own = c.clone();
    for (index, given) in own.arguments.iter_mut().enumerate() {
        if index == 0 || given.name == "value" {
            given.item = part_of(&given.item, part);
        }
    }
    let results = real.lower(&own)?;
    c.arguments.iter().zip(&own.arguments).for_each(|(given, own)| given.was_read.set(own.was_read.get()));
    Ok(results)
}

fn each_part<'g>(c: &Call<'_, 'g>) -> Result<Vec<Expr<'g>>> {
    let gives_complex = c.results.iter().flatten().all(|meta| meta.is_complex());
    require!(
        gives_complex && (c.name != "view" || c.has("size")),
        "it reinterprets or drops a part; use torch.view_as_real"
    );
    Ok(partwise(c, 0)?.into_iter().zip(partwise(c, 1)?).map(|(real, imaginary)| joined([real, imaginary])).collect())
}

fn conjugate<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let z = c.stored();
    Ok(joined([z.at(z.last(), 0), -z.at(z.last(), 1)]))
}

fn polar<'g>(length: Expr<'g>, angle: Expr<'g>) -> Complex<'g> {
    [length * angle.cos(), length * angle.sin()]
}

/// No square is formed that could overflow or vanish.
fn magnitude(z: Complex<'_>) -> Expr<'_> {
    let [a, b] = z.map(Expr::abs);
    let (long, short) = (a.max(b), a.min(b));
    let slope = long.eq(0).select(long, short / long);
    (a.eq(f64::INFINITY) | b.eq(f64::INFINITY)).select(a.like(f64::INFINITY), long * (slope * slope + 1).sqrt())
}

fn sum<'g>(c: &Call<'_, 'g>, combine: fn(Expr<'g>, Expr<'g>) -> Expr<'g>) -> Result<Expr<'g>> {
    let (a, b) = (parts(c, 0), parts(c, 1));
    let b = c.maybe_operand("alpha").map_or(b, |alpha| b.map(|part| part * alpha));
    Ok(joined([0, 1].map(|part| combine(a[part], b[part]))))
}

fn times<'g>([a, b]: Complex<'g>, [c, d]: Complex<'g>) -> Complex<'g> {
    [a * c - b * d, a * d + b * c]
}

/// The divisor is scaled by its larger part first, so that its square cannot overflow.
fn over<'g>(z: Complex<'g>, [c, d]: Complex<'g>) -> Complex<'g> {
    let long = c.abs().max(d.abs());
    let (c, d) = (c / long, d / long);
    let quotient = times(z, [c, -d]).map(|part| part / (c * c + d * d) / long);
    [0, 1].map(|part| long.eq(0).select(z[part] / long, quotient[part]))
}
