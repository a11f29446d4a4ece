//! Small integer tensors as expressions over the symbols, and what is assumed of those expressions.
//!
//! Where a lowering must choose by a comparison that the expressions do not settle, it assumes the usual case. The
//! module lists the assumptions, and a run whose sizes break one must be traced again for those sizes.

use crate::{
    BinaryOp, Bindings, Builder, CompareOp, DType, Dim, Interpreter, Module, Op, ReduceOp, Tensor, Type, UnaryOp,
};

use super::Result;
use super::fault::{Fault, refuse};
use super::{Expr, Tracer};

/// The most elements that are followed as expressions.
pub(super) const MAX_SIZES: usize = 64;

impl Tracer {
    /// Whether `dim >= 0` is evident, or already assumed.
    pub fn proves(&self, dim: &Dim) -> bool {
        let evident = |dim: &Dim| dim.lower_bound() >= Some(0) || self.assumed.borrow().contains(dim);
        evident(dim) || self.is_measured(dim) && evident(&self.trace.borrow().range(dim)[0])
    }

    /// Takes `dim >= 0` to hold, unless the opposite is evident.
    pub fn assume(&self, dim: &Dim) -> bool {
        if self.proves(dim) {
            return true;
        }
        let possible = !self.proves(&(dim * -1 - 1));
        if possible && self.is_measured(dim) {
            self.fail(Fault::Undetermined(format!("it needs {dim} >= 0 of a size that the data decides")));
        } else if possible {
            self.assumed.borrow_mut().insert(dim.clone());
        }
        possible
    }

    /// The same for a lowering that can do without: nothing is assumed of a measured size.
    pub fn prefers(&self, dim: &Dim) -> bool {
        if self.is_measured(dim) { self.proves(dim) } else { self.assume(dim) }
    }

    /// Takes `a == b` to hold, unless the opposite is evident.
    pub fn assume_equal(&self, a: &Dim, b: &Dim) -> bool {
        a == b || (self.assume(&(a - b)) && self.assume(&(b - a)))
    }

    /// The value of a length that a lowering cannot leave symbolic.
    pub fn fixed(&self, dim: &Dim) -> Result<i64> {
        match dim.as_const() {
            Some(value) => Ok(value),
            None => refuse!(Undetermined, "it depends on the size {dim}"),
        }
    }

    /// The value of a length, at rank 0.
    pub fn size(&self, dim: &Dim, dtype: DType) -> Expr<'_> {
        match dim.as_const() {
            Some(value) => self.literal(value, dtype),
            None if matches!(dtype, DType::I32 | DType::I64) => self.sizes(vec![dim.clone()], Type::scalar(dtype)),
            None => self.push(Op::DimValue(dim.clone(), dtype), &[]),
        }
    }

    /// A tensor of type `ty` with these elements.
    pub fn sizes(&self, sizes: Vec<Dim>, ty: Type) -> Expr<'_> {
        match sizes.iter().map(Dim::as_const).collect::<Option<Vec<_>>>() {
            Some(values) => self.ints(values, ty.dtype()).reshape(ty.shape()),
            None => {
                let Some(tensor) = self.spelled_out(&sizes, &ty) else { return self.placeholder() };
                self.facts.borrow_mut().sizes.insert(tensor.id, sizes);
                tensor
            }
        }
    }

    /// The nodes that compute sizes in a run, with nothing simplified.
    fn spelled_out(&self, sizes: &[Dim], ty: &Type) -> Option<Expr<'_>> {
        let one = |op, operands| self.record(op, &Vec::from_iter(operands))?.pop();
        let number = |dim: &Dim| one(Op::DimValue(dim.clone(), ty.dtype()), vec![]);
        if ty.rank() == 0 {
            return number(sizes.first()?);
        }
        let parts = sizes.iter().map(|dim| one(Op::Reshape(vec![1.into()]), vec![number(dim)?]));
        let whole = one(Op::Concat { axis: 0 }, parts.collect::<Option<_>>()?)?;
        if ty.rank() == 1 { Some(whole) } else { one(Op::Reshape(ty.shape().into()), vec![whole]) }
    }

    /// The result of an operation on expressions, if it has one.
    pub(super) fn fold_sizes<'t>(&'t self, op: &Op, operands: &[Expr<'t>], ty: &Type) -> Option<Expr<'t>> {
        let symbolic = |x: &Expr<'t>| x.holds_sizes();
        let small = |ty: &Type| !ty.dtype().is_float() && ty.static_elements().is_some_and(|count| count <= MAX_SIZES);
        let followed = |x: &Expr<'t>| symbolic(x) || (x.is_constant() && small(&x.ty()));
        if !operands.iter().any(symbolic) || !small(ty) || !operands.iter().all(followed) {
            return None;
        }
        let lists = operands.iter().map(|x| x.sizes().ok()).collect::<Option<Vec<_>>>()?;
        self.folded(op, operands, &lists, ty).map(|sizes| self.sizes(sizes, ty.clone()))
    }

    /// The elements of that result, from those of each operand.
    pub(super) fn folded(&self, op: &Op, operands: &[Expr<'_>], lists: &[Vec<Dim>], ty: &Type) -> Option<Vec<Dim>> {
        let pairs = || lists[0].iter().zip(&lists[1]);
        let sizes: Vec<Dim> = match op {
            Op::Cast(DType::I32 | DType::I64) => lists[0].clone(),
            Op::Unary(UnaryOp::Neg) => lists[0].iter().map(|dim| dim * -1).collect(),
            Op::Unary(UnaryOp::Abs) => lists[0].iter().map(|dim| self.larger(dim, &(dim * -1))).collect(),
            Op::Binary(op) => pairs().map(|(a, b)| self.binary(*op, a, b)).collect::<Option<_>>()?,
            Op::Compare(op) => {
                pairs().map(|(a, b)| Some(i64::from(self.compare(*op, a, b)?).into())).collect::<Option<_>>()?
            }
            Op::Select => {
                (0..lists[0].len()).map(|i| lists[1 + usize::from(lists[0][i] == 0.into())][i].clone()).collect()
            }
            Op::Reduce { op: ReduceOp::Product, .. } if ty.rank() == 0 => vec![lists[0].iter().product()],
            Op::Reduce { op: ReduceOp::Sum, .. } if ty.rank() == 0 => vec![lists[0].iter().sum()],
            _ => rearranged(op, operands, lists)?,
        };
        // An expression that overflowed has no symbols; the operation itself then wraps as it should.
        let sound = |dim: &Dim| dim.as_const().is_some() || !dim.symbols().is_empty();
        sizes.iter().all(sound).then_some(sizes)
    }

    /// The remainders of sizes by positive divisors, if both are expressions.
    pub(super) fn fold_modulo<'t>(&'t self, x: Expr<'t>, divisor: Expr<'t>) -> Option<Expr<'t>> {
        let both = self.broadcast_together(&[x, divisor]);
        if !both.iter().any(|x| x.holds_sizes()) || !both.iter().all(|x| x.holds_sizes() || x.is_constant()) {
            return None;
        }
        let rest = |(a, b): (Dim, Dim)| self.prefers(&(&b - 1)).then(|| &a - a.floor_div(&b) * b);
        let rests = both[0].sizes().ok()?.into_iter().zip(both[1].sizes().ok()?).map(rest);
        Some(self.sizes(rests.collect::<Option<_>>()?, both[0].ty()))
    }

    /// The larger of two sizes, without a maximum where their order is known.
    pub fn larger(&self, a: &Dim, b: &Dim) -> Dim {
        if self.proves(&(a - b)) {
            a.clone()
        } else if self.proves(&(b - a)) {
            b.clone()
        } else {
            a.maximum(b)
        }
    }

    fn binary(&self, op: BinaryOp, a: &Dim, b: &Dim) -> Option<Dim> {
        // Integers divide towards zero and expressions downwards, so the dividend's sign must be known.
        let is_negated = || !self.proves(a) && self.proves(&(a * -1));
        let quotient = || match is_negated() {
            true => self.assume(&(b - 1)).then(|| (a * -1).floor_div(b) * -1),
            false => (self.assume(a) && self.assume(&(b - 1))).then(|| a.floor_div(b)),
        };
        Some(match op {
            BinaryOp::Add => a + b,
            BinaryOp::Sub => a - b,
            BinaryOp::Mul => a * b,
            BinaryOp::Div => quotient()?,
            BinaryOp::Rem => {
                let rest = a - quotient()? * b;
                (is_negated() || self.assume(&rest)).then_some(rest)?
            }
            BinaryOp::Max => self.larger(a, b),
            BinaryOp::Min if self.proves(&(a - b)) => b.clone(),
            BinaryOp::Min if self.proves(&(b - a)) => a.clone(),
            BinaryOp::Min => a.minimum(b),
            _ => return None,
        })
    }

    pub(super) fn compare(&self, op: CompareOp, a: &Dim, b: &Dim) -> Option<bool> {
        let at_least = |a: &Dim, b: &Dim| match self.proves(&(a - b)) {
            true => Some(true),
            false => self.proves(&(b - a - 1)).then_some(false),
        };
        let equal = || match (at_least(a, b), at_least(b, a)) {
            (Some(false), _) | (_, Some(false)) => Some(false),
            (one, other) => one.and(other),
        };
        match op {
            CompareOp::Eq => equal(),
            CompareOp::Ne => Some(!equal()?),
            CompareOp::Ge => at_least(a, b),
            CompareOp::Le => at_least(b, a),
            CompareOp::Lt => Some(!at_least(a, b)?),
            CompareOp::Gt => Some(!at_least(b, a)?),
        }
    }
}

/// Runs an operation that only moves elements, on labels that stand for those in `lists`.
pub(super) fn rearranged<T: Clone>(op: &Op, operands: &[Expr<'_>], lists: &[Vec<T>]) -> Option<Vec<T>> {
    let moved = match op {
        Op::Reshape(_) => return Some(lists[0].clone()),
        Op::Broadcast(_) | Op::Transpose(_) | Op::Slice { .. } | Op::Concat { .. } | Op::Pad { .. } => operands.len(),
        Op::Gather => 1,
        Op::Scatter(crate::Combiner::Replace) => 2,
        _ => return None,
    };
    let mut next = 0;
    let mut labelled = |x: &Expr<'_>, list: &Vec<T>| {
        let labels: Vec<_> = (next..).take(list.len()).collect();
        next += labels.len() as i32;
        Tensor::from_i32(x.ty().static_shape()?, &labels).ok()
    };
    let tensors = (operands.iter().zip(lists).enumerate())
        .map(|(index, (x, list))| if index < moved { labelled(x, list) } else { x.tensor().ok() })
        .collect::<Option<Vec<_>>>()?;
    let all = lists[..moved].concat();
    Some(interpret(op, &tensors).ok()?.to_i32().into_iter().map(|label| all[label as usize].clone()).collect())
}

/// The result of one operation.
fn interpret(op: &Op, operands: &[Tensor]) -> crate::Result<Tensor> {
    let mut module = Module::new();
    let mut b = Builder::new(&mut module, "");
    let inputs: Vec<_> = operands.iter().enumerate().map(|(index, x)| b.input(index.to_string(), x.ty())).collect();
    let result = b.push(op.clone(), &inputs)?[0];
    b.output("", result);
    let function = b.finish()?;
    module.add_function(function)?;
    Ok(Interpreter::new(&module, &Bindings::new())?.run("", operands)?.remove(0))
}

impl Expr<'_> {
    /// The elements, as expressions over the symbols.
    pub fn sizes(self) -> Result<Vec<Dim>> {
        let known = self.tracer.facts.borrow().sizes.get(&self.id).cloned();
        if let Some(sizes) = known {
            return Ok(sizes);
        }
        self.tracer.check()?;
        match self.ints() {
            Err(fault @ Fault::Undetermined(_)) => self.derived_sizes().ok_or(fault),
            values => Ok(values?.into_iter().map(Dim::from).collect()),
        }
    }

    /// Whether its elements are followed as expressions over the symbols.
    pub fn holds_sizes(self) -> bool {
        self.tracer.facts.borrow().sizes.contains_key(&self.id)
    }

    /// Whether only a run can tell its elements.
    pub fn is_undetermined(self) -> bool {
        match self.sizes() {
            Err(Fault::Undetermined(_)) => return true,
            Err(fault) => self.tracer.fail(fault),
            Ok(_) => {}
        }
        false
    }

    /// The only element, as an expression over the symbols.
    pub fn size(self) -> Result<Dim> {
        let scalar = self.scalar();
        self.tracer.check()?;
        Ok(scalar.sizes()?.remove(0))
    }
}
