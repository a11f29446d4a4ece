//! An operation that a transformation has no rule for, as a function of those that it has rules for.

use super::batch::{Batch, Kind};
use super::replay::Replay;
use crate::trace::{Expr, Fault, Result};
use crate::{Body, Builder, Dim, FunctionGraph, Op, ReduceOp};

impl<'t> Replay<'_, 't> {
    /// That function, and its arguments, which start with the operands.
    pub(super) fn expansion(self, op: &Op, operands: &[Expr<'t>]) -> Result<(FunctionGraph, Vec<Expr<'t>>)> {
        // The places that elements are taken from come from the operand itself, which the function sees as fixed.
        match *op {
            Op::Sort { axis, descending } => self.outlined(operands, |x| {
                let order = operands[0].argsort(axis, descending);
                Ok(vec![x[0].gather(&order.coordinates(axis)), order])
            }),
            Op::Scan { op: ReduceOp::Product, axis } => self.outlined(operands, |x| Ok(vec![products(x[0], axis)])),
            Op::Scan { op, axis } => self.outlined(operands, |x| {
                let keeps = operands[0].ne(operands[0].scan(op, axis)) & operands[0].eq(operands[0]);
                let leader = (!keeps).select(x[0].positions(axis), 0).scan(ReduceOp::Max, axis);
                Ok(vec![x[0].gather(&leader.coordinates(axis))])
            }),
            Op::Map { ref shape, targets, ref body } => {
                self.outlined(operands, |x| self.all_at_once(shape, targets, body, x))
            }
            Op::Custom(ref custom) if custom.body().is_none() => {
                Err(Fault::Unsupported(format!("the kernel {:?} has no body to transform", custom.name())))
            }
            _ if op.is_primitive() => Err(Fault::Unsupported(format!("`{}` cannot be transformed", op.name()))),
            _ => {
                let types: Vec<_> = operands.iter().map(|operand| operand.ty()).collect();
                let mut trace = self.tracer.trace();
                let origin = trace.origin().clone();
                let mut b = Builder::new(trace.module_mut(), op.name());
                b.set_origin(origin);
                let inputs: Vec<_> =
                    types.into_iter().zip(0..).map(|(ty, at)| b.input(format!("in{at}"), ty)).collect();
                b.decompose(op, &inputs)?.into_iter().zip(0..).for_each(|(y, at)| b.output(format!("out{at}"), y));
                Ok((b.finish()?, operands.into()))
            }
        }
    }

    /// A map as operations on whole arrays.
    fn all_at_once(self, shape: &[Dim], targets: usize, body: &Body, x: &[Expr<'t>]) -> Result<Vec<Expr<'t>>> {
        let size = shape.iter().product();
        let index = |axis| (self.tracer.count(&shape[axis], axis, shape.len()).broadcast(shape).flatten(), Kind::Each);
        let given = x.iter().enumerate().map(|(at, &x)| (x, if at < targets { Kind::Shared } else { Kind::Same }));
        let batch = Batch { replay: self, size: &size, mask: None };
        let results = batch.call(body, &(0..shape.len()).map(index).chain(given).collect::<Vec<_>>())?;
        let stacked = results[targets..].iter().map(|&element| batch.each(element).regroup(0..1, shape.into()));
        Ok(results[..targets].iter().map(|target| target.0).chain(stacked).collect())
    }
}

/// Running products by doubling the reach, which needs no division and so is right at zeros.
fn products(x: Expr<'_>, axis: usize) -> Expr<'_> {
    let (places, length) = (x.tracer.count(x.dim(axis), 0, 1), x.dim(axis).as_const().unwrap_or(i32::MAX.into()));
    let reaches = (0..31).map(|power| 1i32 << power).take_while(|&reach| i64::from(reach) < length);
    reaches.fold(x, |y, reach| y * places.ge(reach).along(axis, x.rank()).select(y.take(axis, places - reach), 1.0))
}
