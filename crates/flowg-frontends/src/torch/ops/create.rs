//! Operators that make tensors, copy them or change their type.

use flowg_ir::DType;

use super::{Call, Expr, Operator, Result, one};
use crate::error::require;
use crate::formula::slice::float_range_length;

pub(super) const OPERATORS: &[Operator] = &[
    one("clone _to_copy lift_fresh_copy", |c| Ok(c.x())),
    one("to type_as contiguous", |c| Ok((c.item("other"), c.x()).1)).may_view(),
    one("copy", |c| Ok(c.tensor("src").broadcast(c.x().shape()))),
    one("scalar_tensor", |c| Ok(c.x())),
    one("zeros empty empty_strided empty_permuted new_zeros new_empty new_empty_strided", |c| {
        Ok(filled(c, c.tracer.literal(0, DType::I32)))
    }),
    one("ones new_ones", |c| Ok(filled(c, c.tracer.literal(1, DType::I32)))),
    one("full new_full", |c| Ok(filled(c, c.tensor("fill_value")))),
    one("zeros_like empty_like zero", |c| Ok(c.tracer.zeros(c.dtype(), c.x().shape()))),
    one("ones_like", |c| Ok(c.tracer.literal(1, c.dtype()).broadcast(c.x().shape()))),
    one("full_like fill", |c| Ok(c.nth(1).cast(c.dtype()).broadcast(c.x().shape()))),
    one("arange", range),
    one("linspace", evenly_spaced),
    one("eye", |c| {
        let rows = c.size("n");
        Ok(c.tracer.count(c.maybe_size("m").unwrap_or(rows.clone()), 1, 2).eq(c.tracer.count(rows, 0, 2)))
    }),
];

fn filled<'g>(c: &Call<'_, 'g>, value: Expr<'g>) -> Expr<'g> {
    ["self", "stride", "physical_layout"].into_iter().for_each(|idle| _ = c.item(idle));
    value.cast(c.dtype()).broadcast(c.sizes("size"))
}

fn range<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let or = |name, default: i32| c.optional(name).unwrap_or_else(|| c.tracer.literal(default, DType::I64));
    let (start, end, step) = (or("start", 0), c.tensor("end"), or("step", 1));
    require!(step.float()? != 0.0, "the step is zero");
    let count = if [start, end, step].iter().any(|x| x.dtype().is_float()) {
        match (start.is_constant() && start.float()? == 0.0, end.dtype().is_float(), step.float()?) {
            (true, false, 1.0) => end.size()?,
            _ => float_range_length(start, end, step)?,
        }
    } else {
        let step = step.int()?;
        ((end.size()? - start.size()?) * step.signum() - 1).floor_div(&step.saturating_abs().into()) + 1
    };
    require!(c.tracer.assume(&count), "its step leads away from its end");
    let each = c.promote(c.tracer.count(count, 0, 1));
    let each = if c.has("step") { each * c.promote(step) } else { each };
    Ok(if c.has("start") { each + c.promote(start) } else { each })
}

fn evenly_spaced<'g>(c: &Call<'_, 'g>) -> Result<Expr<'g>> {
    let (steps, dtype) = (c.size("steps"), if c.dtype() == DType::F64 { DType::F64 } else { DType::F32 });
    let (start, end, each) =
        (c.tensor("start").cast(dtype), c.tensor("end").cast(dtype), c.tracer.count(&steps, 0, 1).cast(dtype));
    let last = each.like(steps - 1);
    let step = (end - start) / last.max(1);
    // Each half counts from its own end, so that both ends are exact.
    Ok((each * 2).le(last).select(start + each * step, end - (last - each) * step))
}
