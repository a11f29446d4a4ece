//! Tracing: building a function by running code that handles tensors.
//!
//! A [`Trace`] records operations. A [`Tracer`] holds one behind handles with arithmetic operators, so that a lowering
//! reads like its formula. Its operations never fail: the first fault is kept, later operations give placeholders, and
//! [`Tracer::check`] tells.
//!
//! ```
//! use flowg_ir::trace::Tracer;
//! use flowg_ir::{DType, Dim, Symbol, Type};
//!
//! let tracer = Tracer::new(&[Symbol::new("N", 1, None)?])?;
//! let x = tracer.input("x", Type::new(DType::F32, [Dim::symbol("N"), 8.into()]), None);
//! let centered = x - x.mean(&[1]);
//! let y = centered * ((centered * centered).mean(&[1]) + 1e-5).rsqrt();
//! let module = tracer.finish(&[("y".into(), y)])?;
//! assert_eq!(module.functions()[0].outputs().len(), 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod arithmetic;
mod control;
mod expr;
mod fault;
mod finish;
mod fractions;
mod layout;
mod quantized;
mod record;
mod sizes;
mod values;
pub mod window;

use std::cell::{RefCell, RefMut};
use std::collections::BTreeSet;

pub use arithmetic::Operand;
pub(crate) use control::ids;
pub use expr::{Expr, ToDim};
pub use fault::{Fault, Result};
use foldhash::HashMap;
pub(crate) use fractions::simplest_fraction;
pub use record::{Carried, Evaluation, Id, Ports, Region, Trace, TracedNode};

use crate::passes::{is_static, stored_elements};
use crate::{Constant, DType, Dim, Module, Op, Scalar, Symbol, Tensor, Type};

/// The key of a module's metadata that lists, as texts, dimensions that must not be negative in a run.
pub const ASSUMPTIONS_KEY: &str = "sizes.assumed";

/// What is known of values, beside what the trace knows.
#[derive(Default)]
struct Facts {
    /// If no input and no symbol affects a value, and it is cheap to compute: how many stored elements it is made from.
    stored: HashMap<Id, usize>,
    /// Small tensors of integers that are expressions over the symbols.
    sizes: HashMap<Id, Vec<Dim>>,
    /// The values of inputs, and whether each has been asked for.
    given: HashMap<Id, (Tensor, bool)>,
    inputs: Vec<(String, Id)>,
}

/// Traces one function through [`Expr`] handles. It simplifies as it goes, and follows sizes as expressions.
pub struct Tracer {
    trace: RefCell<Trace>,
    facts: RefCell<Facts>,
    /// Expressions that were taken to be zero or more, and that every run must therefore check.
    assumed: RefCell<BTreeSet<Dim>>,
    fault: RefCell<Option<Fault>>,
}

impl Trace {
    /// Lends the trace to a tracer, for formulas that hold whatever the sizes are.
    pub(crate) fn formulas<T>(&mut self, write: impl FnOnce(&Tracer) -> Result<T>) -> Result<T> {
        let tracer = Tracer::on(Module::new());
        std::mem::swap(self, &mut tracer.trace());
        let outcome = write(&tracer);
        std::mem::swap(self, &mut tracer.trace());
        match tracer.assumed.take().first() {
            Some(size) => Err(Fault::Undetermined(format!("it needs {size} >= 0"))),
            None => tracer.check().and(outcome),
        }
    }
}

impl Tracer {
    /// A tracer whose shapes may name these symbols.
    pub fn new(symbols: &[Symbol]) -> Result<Self> {
        let mut module = Module::new();
        symbols.iter().try_for_each(|symbol| module.add_symbol(symbol.clone()).map(drop))?;
        Ok(Self::on(module))
    }

    pub(crate) fn on(module: Module) -> Self {
        let (facts, assumed, fault) = Default::default();
        Self { trace: RefCell::new(Trace::new(module)), facts, assumed, fault }
    }

    /// Names the operations that follow.
    pub fn set_origin(&self, origin: &str) {
        self.trace.borrow_mut().set_origin(origin);
    }

    /// Keeps a fault, unless one came before it.
    pub fn fail(&self, fault: Fault) {
        self.fault.borrow_mut().get_or_insert(fault);
    }

    /// Takes the fault that was kept.
    pub fn check(&self) -> Result<()> {
        self.fault.take().map_or(Ok(()), Err)
    }

    pub(crate) fn expr(&self, id: Id) -> Expr<'_> {
        Expr { tracer: self, id }
    }

    pub(crate) fn trace(&self) -> RefMut<'_, Trace> {
        self.trace.borrow_mut()
    }

    /// What stands for a value after a fault.
    pub fn placeholder(&self) -> Expr<'_> {
        let zero = self.trace.borrow_mut().push(Op::Literal(0.0.into(), DType::F32), &[]);
        zero.map_or_else(|_| self.parameter(Type::scalar(DType::F32)), |results| self.expr(results[0]))
    }

    /// An input of the function. Its value, if given, is read only where a shape or a branch depends on it.
    pub fn input(&self, name: &str, ty: Type, value: Option<Tensor>) -> Expr<'_> {
        let (id, facts) = (self.trace.borrow_mut().parameter(name, ty), &mut *self.facts.borrow_mut());
        facts.inputs.push((name.into(), id));
        facts.given.extend(value.map(|value| (id, (value, false))));
        self.expr(id)
    }

    /// A constant. What only constants affect is folded when the function is finished.
    pub fn constant(&self, name: &str, tensor: Tensor) -> Expr<'_> {
        let (elements, constant) = (tensor.elements(), self.opaque(Constant::new(name, tensor)));
        self.know_stored(constant.id, elements);
        constant
    }

    /// A constant that is taken as it is, such as weights in blocks. A body captures it like any other value.
    pub fn opaque(&self, constant: Constant) -> Expr<'_> {
        let id = self.trace.borrow_mut().constant(constant);
        self.kept(id.map(|id| vec![id])).map_or_else(|| self.placeholder(), |ids| self.expr(ids[0]))
    }

    fn know_stored(&self, id: Id, elements: usize) {
        self.facts.borrow_mut().stored.insert(id, elements);
        self.trace.borrow_mut().make_free(id);
    }

    fn kept<T>(&self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|fault| self.fail(fault)).ok()
    }

    fn vector(&self, dtype: DType, bytes: Vec<u8>) -> Expr<'_> {
        let tensor = Tensor::from_bytes(dtype, [bytes.len() / dtype.bytes()], bytes);
        let origin = self.trace.borrow().origin().clone();
        self.constant(&origin, tensor.expect("the shape comes from the length"))
    }

    /// A constant of rank 1, converted to `dtype`.
    pub fn floats(&self, values: impl IntoIterator<Item = f64>, dtype: DType) -> Expr<'_> {
        match (dtype, values.into_iter()) {
            (DType::F32, values) => self.vector(dtype, values.flat_map(|x| (x as f32).to_le_bytes()).collect()),
            (_, values) => self.vector(DType::F64, values.flat_map(f64::to_le_bytes).collect()).cast(dtype),
        }
    }

    /// The same from integers.
    pub fn ints(&self, values: impl IntoIterator<Item = i64>, dtype: DType) -> Expr<'_> {
        match (dtype, values.into_iter()) {
            (DType::Bool, values) => self.vector(dtype, values.map(|x| u8::from(x != 0)).collect()),
            (DType::I32, values) => self.vector(dtype, values.flat_map(|x| (x as i32).to_le_bytes()).collect()),
            (_, values) => self.vector(DType::I64, values.flat_map(i64::to_le_bytes).collect()).cast(dtype),
        }
    }

    /// A number of rank 0, converted to `dtype`.
    pub fn literal(&self, value: impl Into<Scalar>, dtype: DType) -> Expr<'_> {
        let value = value.into();
        let value = if dtype.is_float() { Scalar::Float(value.as_f64()) } else { Scalar::Int(value.as_i64()) };
        self.push(Op::Literal(value, dtype), &[])
    }

    /// Zeros of any shape, which take no memory.
    pub fn zeros(&self, dtype: DType, shape: impl IntoIterator<Item = impl ToDim>) -> Expr<'_> {
        self.literal(0, dtype).broadcast(shape)
    }

    /// The i32 values from 0 to below `length`, along `axis` of a tensor whose other `rank - 1` axes have length 1.
    pub fn count(&self, length: impl ToDim, axis: usize, rank: usize) -> Expr<'_> {
        let shape = (0..rank).map(|index| if index == axis { length.to_dim() } else { 1.into() });
        self.push(Op::Iota { ty: Type::new(DType::I32, shape), axis }, &[])
    }

    /// Joins tensors whose other axes agree.
    pub fn concat<'t>(&'t self, parts: &[Expr<'t>], axis: usize) -> Expr<'t> {
        let fitted = |part: &Expr<'t>| {
            let mut shape = parts[0].shape();
            shape.iter_mut().skip(axis).take(1).for_each(|length| *length = part.dim(axis));
            part.fit(&shape)
        };
        let mut parts: Vec<_> = parts.iter().map(fitted).collect();
        let filled = |part: &Expr<'t>| part.dim(axis).as_const() != Some(0);
        if parts.iter().any(filled) {
            parts.retain(filled);
        }
        self.push(Op::Concat { axis }, &parts)
    }

    /// Joins tensors of one shape along a new axis.
    pub fn stack<'t>(&'t self, parts: &[Expr<'t>], axis: usize) -> Expr<'t> {
        self.concat(&parts.iter().map(|part| part.unsqueeze(axis)).collect::<Vec<_>>(), axis)
    }

    /// Makes a run fail with `message` unless every element of `condition` holds. What can be settled now, is.
    pub fn require(&self, condition: Expr<'_>, message: &str) {
        let holds = if condition.rank() == 0 { condition } else { condition.flatten().reduce(crate::ReduceOp::Min, 0) };
        match holds.is_constant().then(|| holds.int()) {
            _ if condition.elements().as_const() == Some(0) => {}
            None => _ = holds.apply(Op::Assert(message.into())),
            Some(Ok(0)) => self.fail(Fault::Malformed(message.into())),
            Some(outcome) => _ = self.kept(outcome),
        }
    }

    /// Adds an operation and gives its last result, or finds something simpler that has that value.
    pub fn push<'t>(&'t self, op: Op, operands: &[Expr<'t>]) -> Expr<'t> {
        let placeholder = || operands.first().copied().unwrap_or_else(|| self.placeholder());
        let Some(ty) = self.result_types(&op, operands).and_then(|mut types| types.pop()) else { return placeholder() };
        let simpler = (self.trivial(&op, operands, &ty))
            .or_else(|| self.fold_sizes(&op, operands, &ty))
            .or_else(|| self.transpose_bytes(&op, operands))
            .or_else(|| self.sink_transposes(&op, operands));
        simpler.or_else(|| self.record(op, operands)?.pop()).unwrap_or_else(placeholder)
    }

    /// Adds an operation of `N` results as it is.
    pub fn push_all<'t, const N: usize>(&'t self, op: Op, operands: &[Expr<'t>]) -> [Expr<'t>; N] {
        let results = self.result_types(&op, operands).and_then(|_| self.record(op, operands));
        let results = results.and_then(|results| {
            self.kept(results.try_into().map_err(|_| Fault::Malformed(format!("the operation has no {N} results"))))
        });
        results.unwrap_or_else(|| [operands.first().copied().unwrap_or_else(|| self.placeholder()); N])
    }

    /// There are none after a fault.
    fn result_types(&self, op: &Op, operands: &[Expr<'_>]) -> Option<Vec<Type>> {
        if self.fault.borrow().is_some() {
            return None;
        }
        let trace = self.trace.borrow();
        let types: Vec<_> = operands.iter().map(|operand| trace.ty(operand.id)).collect();
        self.kept(op.result_types(trace.module(), &types).map_err(|error| {
            // Sizes that differ as expressions may yet agree as numbers.
            let is_symbolic = !is_static(op) || types.iter().any(|ty| ty.static_shape().is_none());
            if is_symbolic { Fault::Undetermined(error.to_string()) } else { error.into() }
        }))
    }

    fn record<'t>(&'t self, op: Op, operands: &[Expr<'t>]) -> Option<Vec<Expr<'t>>> {
        let ids: Vec<_> = operands.iter().map(|operand| operand.id).collect();
        let results = self.trace.borrow_mut().push(op, &ids);
        let results = self.kept(results)?;
        for &result in &results {
            let stored = {
                let (trace, facts) = (self.trace.borrow(), self.facts.borrow());
                let operands = ids.iter().map(|id| facts.stored.get(id).copied());
                trace
                    .node(result)
                    .and_then(|node| stored_elements(trace.module(), &node.op, trace.ty(result), operands))
            };
            stored.into_iter().for_each(|stored| self.know_stored(result, stored));
        }
        Some(results.into_iter().map(|id| self.expr(id)).collect())
    }

    /// The result of an operation that changes nothing, gives nothing, or continues the view before it.
    fn trivial<'t>(&'t self, op: &Op, operands: &[Expr<'t>], ty: &Type) -> Option<Expr<'t>> {
        let x = *operands.first()?;
        let unchanged = self.trace.borrow().ty(x.id) == ty;
        match (op, x.producer()) {
            (Op::Reshape(_) | Op::Broadcast(_) | Op::Cast(_) | Op::Bitcast(_) | Op::Pad { .. }, _) if unchanged => {
                Some(x)
            }
            (Op::Slice { step: 1, .. }, _) if unchanged => Some(x),
            (Op::Concat { .. }, _) if operands.len() == 1 => Some(x),
            (Op::Transpose(order), _) if order.is_sorted() => Some(x),
            (Op::Broadcast(_), None | Some((Op::Literal(..), _))) => None,
            _ if ty.shape().iter().any(|dim| dim.as_const() == Some(0)) => Some(self.zeros(ty.dtype(), ty.shape())),
            (Op::Reshape(_), Some((Op::Reshape(_), inner))) | (Op::Broadcast(_), Some((Op::Broadcast(_), inner))) => {
                Some(self.push(op.clone(), &inner))
            }
            (Op::Transpose(outer), Some((Op::Transpose(order), inner))) => {
                Some(inner[0].transpose(outer.iter().map(|&axis| order[axis])))
            }
            _ => None,
        }
    }
}
