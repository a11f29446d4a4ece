//! Python's arithmetic on sizes and other numbers. Integers stay expressions over the symbols where they can.

use flowg_ir::{DType, Dim};

use super::elementwise::{compared, floor_divided, truncated};
use super::{Call, Expr, Operator, Result, one};

pub(super) const OPERATORS: &[Operator] = &[
    one("sym_size", |c| Ok(c.tracer.size(&c.x().dim(c.axis("dim", 0, c.x())?), DType::I64))),
    one("sym_numel", |c| Ok(c.tracer.size(&c.x().elements(), DType::I64))),
    one("item _local_scalar_dense", |c| {
        Ok(if c.x().dtype().is_integer() { c.x().cast(DType::I64) } else { c.x() }.scalar())
    }),
    one("_operator.add", |c| arithmetic(c, |a, b| a + b, |a, b| a + b)),
    one("_operator.sub", |c| arithmetic(c, |a, b| a - b, |a, b| a - b)),
    one("_operator.mul", |c| arithmetic(c, |a, b| a * b, |a, b| a * b)),
    one("_operator.floordiv", |c| arithmetic(c, Dim::floor_div, floor_divided)),
    one("_operator.mod", |c| arithmetic(c, |a, b| a - a.floor_div(b) * b, |a, b| a.modulo(b))),
    one("torch.sym_max", |c| arithmetic(c, Dim::maximum, |a, b| a.max(b))),
    one("torch.sym_min", |c| arithmetic(c, Dim::minimum, |a, b| a.min(b))),
    one("_operator.pow", power),
    one("_operator.truediv", |c| Ok(real(c, 0) / real(c, 1))),
    one("torch.sym_float", |c| Ok(real(c, 0))),
    one("torch.sym_sqrt torch._sym_sqrt", |c| Ok(real(c, 0).sqrt())),
    one("math.trunc torch.sym_int", |c| Ok(truncated(c.x()).cast(DType::I64))),
    one("_operator.neg", |c| Ok(-c.x())),
    one("_operator.pos", |c| Ok(c.x())),
    one("torch.sym_not", |c| Ok(!c.x())),
    one("_operator.and_", |c| Ok(c.x() & c.nth(1))),
    one("_operator.or_", |c| Ok(c.x() | c.nth(1))),
    one("torch.sym_ite", |c| Ok(c.x().select(c.nth(1), c.nth(2)))),
    one("_operator.eq _operator.ne _operator.lt _operator.le _operator.gt _operator.ge", compared),
];

/// An argument as a float. It has Python's 64 bits if it is settled at import or the program needs such floats; any
/// other program must run on devices that lack them.
fn real<'g>(c: &Call<'_, 'g>, index: usize) -> Expr<'g> {
    let is_settled = (0..c.arguments.len()).all(|index| c.nth(index).is_constant());
    c.nth(index).cast(if is_settled || c.scope.import.has_f64 { DType::F64 } else { DType::F32 })
}

fn arithmetic<'g>(
    c: &Call<'_, 'g>,
    on_sizes: fn(&Dim, &Dim) -> Dim,
    on_values: fn(Expr<'g>, Expr<'g>) -> Expr<'g>,
) -> Result<Expr<'g>> {
    if c.x().dtype().is_float() || c.nth(1).dtype().is_float() {
        return Ok(on_values(real(c, 0), real(c, 1)));
    }
    let [a, b] = [0, 1].map(|index| c.nth(index).cast(DType::I64));
    if a.is_undetermined() || b.is_undetermined() {
        return Ok(on_values(a, b));
    }
    Ok(c.tracer.size(&on_sizes(&a.size()?, &b.size()?), DType::I64))
}

fn power<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (base, exponent) = (c.x(), c.nth(1));
    if base.dtype().is_integer()
        && exponent.dtype().is_integer()
        && exponent.is_constant()
        && let times @ 0..=64 = exponent.int()?
    {
        return Ok((0..times).fold(base.like(1), |product, _| product * base));
    }
    Ok(real(c, 0).pow(real(c, 1)))
}
