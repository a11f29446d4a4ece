//! Which type numbers of different types meet in, so that none loses its value, and which type plain floats have.

use flowg_ir::trace::Id;
use flowg_ir::{CompareOp, DType, FunctionGraph, Module, Op, ReduceOp};

use super::Evaluator;
use super::convert::join;
use crate::array_ops::ArrayOps;
use crate::fault::Result;
use crate::labels::Labels;
use crate::value::Val;

/// The greatest integer up to which a float type holds them all.
fn exact_up_to(float: DType) -> i128 {
    match float {
        DType::BF16 => 1 << 8,
        DType::F16 => 1 << 11,
        _ => 1 << 24,
    }
}

fn has_f64(graph: &FunctionGraph) -> bool {
    graph.inputs().iter().any(|(_, input)| graph.ty(*input).dtype() == DType::F64)
        || graph.nodes().iter().any(|node| {
            node.results().iter().any(|&result| graph.ty(result).dtype() == DType::F64)
                || node.op().bodies().iter().any(|body| has_f64(body))
        })
}

/// Whether both are integers or both floats, and the first holds all that the second does.
pub(super) fn holds(wide: DType, narrow: DType) -> bool {
    let is_alike = wide.is_float() && narrow.is_float() || wide.is_integer() && narrow.is_integer();
    is_alike && join(wide, narrow).is_ok_and(|common| common == wide)
}

impl Evaluator {
    /// Whether the program has to be compiled again with plain floats as f64, given its module if it has one. That is
    /// so if it takes f64 from a file or an input, names that type, or lets an f32 meet one.
    pub(crate) fn needs_f64(&self, module: Option<&Module>) -> bool {
        let main = module.map(|module| &module.functions()[0]);
        let takes_f64 = |main: &FunctionGraph| main.inputs().iter().any(|(_, x)| main.ty(*x).dtype() == DType::F64);
        self.float != DType::F64
            && match main {
                Some(main) => takes_f64(main) || self.wants_f64.get() && has_f64(main),
                None => self.wants_f64.get() || self.sources.has_f64(),
            }
    }

    /// The greatest magnitude of the integers in a value that a float would have to hold.
    fn magnitude(&self, value: &Val, has_typed_float: bool) -> i128 {
        match value {
            Val::Int(size) if let Some(whole) = size.as_const() => {
                if whole as f32 as i64 == whole {
                    0
                } else {
                    i128::from(whole).abs()
                }
            }
            Val::Array(id, Labels::None) if self.trace.dtype(*id).is_integer() => {
                self.guesses.set(self.guesses.get() + 1);
                // A sum or a count is exact, and so is what only plain numbers make of it.
                if self.trace.dtype(*id).bytes() == 8 && !has_typed_float {
                    i128::MAX
                } else {
                    self.interval(*id).magnitude()
                }
            }
            Val::Range(ends) => ends.iter().map(|end| self.magnitude(end, has_typed_float)).max().unwrap_or(0),
            _ => value.items().into_iter().flatten().map(|x| self.magnitude(x, has_typed_float)).max().unwrap_or(0),
        }
    }

    /// `float`, or a wider type if the integers among the values need one.
    pub(super) fn float_for(&self, values: &[Val], float: DType, has_typed_float: bool) -> DType {
        let counted = values.iter().filter(|value| !(has_typed_float && value.is_weak()));
        let magnitude = counted.map(|value| self.magnitude(value, has_typed_float)).max().unwrap_or(0);
        [float, DType::F32]
            .into_iter()
            .find(|&dtype| magnitude <= exact_up_to(dtype) || dtype == DType::F64)
            .unwrap_or(DType::F64)
    }

    /// A cast, done as early as it can be: by the host for floats from a file, and before a sum that is to wrap.
    pub(crate) fn cast(&mut self, id: Id, dtype: DType) -> Result<Id> {
        match (self.trace.dtype(id), dtype) {
            (DType::F32, DType::F64) => self.wants_f64.set(true),
            (DType::F64, DType::F32 | DType::F16 | DType::BF16) => {
                if let Some(rounded) = self.rounded_by_host(id, dtype, 0)? {
                    return Ok(rounded);
                }
            }
            (DType::I64, DType::I32) if let Some(node) = self.trace.node(id) => {
                let (op, operand) = (node.op.clone(), node.operands.first().copied().unwrap_or(id));
                match op {
                    Op::Cast(_) if !self.trace.dtype(operand).is_float() => return self.trace.cast(operand, dtype),
                    Op::Reshape(_) | Op::Reduce { op: ReduceOp::Sum, .. } | Op::Scan { op: ReduceOp::Sum, .. }
                        if self.trace.is_local(id) =>
                    {
                        let narrow = crate::with_stack(|| self.cast(operand, dtype))?;
                        return self.trace.one(op, &[narrow]);
                    }
                    _ => {}
                }
            }
            _ => {}
        }
        self.trace.cast(id, dtype)
    }

    /// A value in the type that its place declares. An integer that does not fit fails the run.
    pub(crate) fn declared(&mut self, value: &Val, dtype: DType) -> Result<Id> {
        let own = self.promote(std::slice::from_ref(value))?;
        if own.1 || !own.0.is_integer() || !dtype.is_integer() {
            return self.array_of(value, dtype);
        }
        let wide = self.array(value)?;
        if self.interval(wide).fits(dtype) {
            return self.cast(wide, dtype);
        }
        let narrow = self.trace.cast(wide, dtype)?;
        let back = self.trace.cast(narrow, own.0)?;
        let mut fits = self.trace.elementwise(Op::Compare(CompareOp::Eq), &[back, wide])?;
        if own.0.is_signed() != dtype.is_signed() {
            let is_natural = self.trace.compare(CompareOp::Ge, if dtype.is_signed() { narrow } else { wide }, 0)?;
            fits = self.trace.binary(flowg_ir::BinaryOp::And, fits, is_natural)?;
        }
        self.require(fits, &Val::Text(format!("an integer does not fit in {dtype}").into()))?;
        Ok(narrow)
    }

    /// The same for a place whose floats may be f32 only since plain numbers are.
    pub(crate) fn stored_as(&mut self, value: &Val, dtype: DType) -> Result<Id> {
        if (self.promote(std::slice::from_ref(value))?, dtype) == ((DType::F64, false), DType::F32)
            && self.float == DType::F32
        {
            self.wants_f64.set(true);
            return self.array(value).and_then(|wide| self.trace.cast(wide, dtype));
        }
        self.declared(value, dtype)
    }
}
