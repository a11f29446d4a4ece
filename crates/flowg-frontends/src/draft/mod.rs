//! The graph while it is being imported: operations of the IR, with what is known of their values.
//!
//! Adding an operation never fails. The first fault is kept, later operations give placeholders, and the caller asks
//! [`Draft::check`] once for each node of the model. That lets a lowering read like its formula.

mod arithmetic;
mod control;
mod evaluate;
mod expr;
mod finish;
mod layout;
mod sizes;

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

pub(crate) use expr::{Expr, ToDim, dims};
use flowg_ir::{Constant, DType, Dim, Module, Op, Scalar, Tensor, Type};

use crate::error::Fault;

/// The most operations that a model may unroll to.
const MAX_ENTRIES: usize = 4_000_000;
/// The most elements that importing computes out of fewer.
const MAX_COMPUTED: usize = 1 << 20;

pub(crate) type Result<T> = std::result::Result<T, Fault>;

type Id = usize;
/// An operation and its operands.
type Key = (Op, Vec<Id>);

enum Source {
    Input(String),
    Constant(Constant),
    /// A small tensor of integers that are expressions over the symbols.
    Sizes(Vec<Dim>),
    /// The last result of an operation.
    Node(Op, Vec<Id>),
    /// A value that a loop carries, inside it.
    Parameter,
    /// It has no value of its own.
    Control(control::Control),
    /// A control entry, and which of its results.
    Result(Id, usize),
}

struct Entry {
    source: Source,
    ty: Type,
    origin: Rc<str>,
    /// If no input and no symbol affects the value, and it is cheap to compute: how many stored elements it is made from.
    stored: Option<usize>,
    value: OnceCell<Tensor>,
}

impl Entry {
    fn operands(&self) -> &[Id] {
        match &self.source {
            Source::Node(_, operands) => operands,
            Source::Control(control) => &control.operands,
            Source::Result(control, _) => std::slice::from_ref(control),
            _ => &[],
        }
    }
}

#[derive(Default)]
pub(crate) struct Draft {
    is_dynamic: bool,
    entries: RefCell<Vec<Rc<Entry>>>,
    shared: RefCell<HashMap<Key, Id>>,
    /// For each open body, what it has added to `shared`.
    scopes: RefCell<Vec<Vec<Key>>>,
    /// Each symbol that the device measures, its count, and the most that it can be.
    measured: RefCell<Vec<(String, Id, Dim)>>,
    /// Expressions that were taken to be zero or more, and that every run must therefore check.
    assumed: RefCell<BTreeSet<Dim>>,
    origin: RefCell<Rc<str>>,
    fault: RefCell<Option<Fault>>,
    /// Type rules ask for a module, but none that is used here looks into it.
    no_module: Module,
}

fn static_shape(ty: &Type) -> Option<Vec<usize>> {
    ty.shape().iter().map(|dim| usize::try_from(dim.as_const()?).ok()).collect()
}

fn static_elements(ty: &Type) -> Option<usize> {
    static_shape(ty)?.into_iter().try_fold(1, usize::checked_mul)
}

fn mentions_symbols(op: &Op) -> bool {
    let mut found = false;
    op.map_dims(|dim| {
        found |= dim.as_const().is_none();
        Dim::default()
    });
    found
}

impl Draft {
    /// Names the operations that follow.
    pub(crate) fn set_origin(&self, origin: &str) {
        self.origin.replace(origin.into());
    }

    /// Keeps a fault, unless one came before it.
    pub(crate) fn fail(&self, fault: Fault) {
        self.fault.borrow_mut().get_or_insert(fault);
    }

    /// Takes the fault that was kept.
    pub(crate) fn check(&self) -> Result<()> {
        self.fault.take().map_or(Ok(()), Err)
    }

    fn entry(&self, id: Id) -> Rc<Entry> {
        self.entries.borrow()[id].clone()
    }

    fn add(&self, source: Source, ty: Type, stored: Option<usize>, value: Option<Tensor>) -> Expr<'_> {
        let mut entries = self.entries.borrow_mut();
        if entries.len() == MAX_ENTRIES {
            self.fail(Fault::Unsupported(format!("the graph unrolls to more than {MAX_ENTRIES} operations")));
        }
        let (origin, value) = (self.origin.borrow().clone(), value.map_or_else(OnceCell::new, OnceCell::from));
        entries.push(Rc::new(Entry { source, ty, origin, stored, value }));
        Expr { draft: self, id: entries.len() - 1 }
    }

    /// What stands for a value after a fault.
    pub(crate) fn placeholder(&self) -> Expr<'_> {
        self.add(Source::Node(Op::Literal(0.0.into(), DType::F32), vec![]), Type::scalar(DType::F32), Some(1), None)
    }

    /// A parameter. Its value, if given, is read only where a shape or a branch depends on it.
    pub(crate) fn input(&self, name: &str, ty: Type, value: Option<Tensor>) -> Expr<'_> {
        self.add(Source::Input(name.into()), ty, None, value)
    }

    pub(crate) fn constant(&self, name: &str, tensor: Tensor) -> Expr<'_> {
        let source = Source::Constant(Constant::new(name, tensor.clone()));
        self.add(source, tensor.ty(), Some(tensor.elements()), Some(tensor))
    }

    /// Weights in blocks. They are never folded, so that they stay encoded.
    pub(crate) fn encoded(&self, constant: Constant) -> Expr<'_> {
        let ty = constant.ty().clone();
        self.add(Source::Constant(constant), ty, None, None)
    }

    fn vector(&self, dtype: DType, bytes: Vec<u8>) -> Expr<'_> {
        let tensor = Tensor::from_bytes(dtype, [bytes.len() / dtype.bytes()], bytes);
        let origin = self.origin.borrow().clone();
        self.constant(&origin, tensor.expect("the shape comes from the length"))
    }

    pub(crate) fn floats(&self, values: impl IntoIterator<Item = f64>, dtype: DType) -> Expr<'_> {
        self.vector(DType::F64, values.into_iter().flat_map(f64::to_le_bytes).collect()).cast(dtype)
    }

    pub(crate) fn ints(&self, values: impl IntoIterator<Item = i64>, dtype: DType) -> Expr<'_> {
        self.vector(DType::I64, values.into_iter().flat_map(i64::to_le_bytes).collect()).cast(dtype)
    }

    /// A number of rank 0, converted to `dtype`.
    pub(crate) fn literal(&self, value: impl Into<Scalar>, dtype: DType) -> Expr<'_> {
        let value = value.into();
        let value = if dtype.is_float() { Scalar::Float(value.as_f64()) } else { Scalar::Int(value.as_i64()) };
        self.push(Op::Literal(value, dtype), &[])
    }

    pub(crate) fn zeros(&self, dtype: DType, shape: impl IntoIterator<Item = impl ToDim>) -> Expr<'_> {
        self.literal(0, dtype).broadcast(shape)
    }

    /// The i32 values from 0 to below `length`, along `axis` of a tensor whose other `rank - 1` axes have length 1.
    pub(crate) fn count(&self, length: impl ToDim, axis: usize, rank: usize) -> Expr<'_> {
        let shape = (0..rank).map(|index| if index == axis { length.to_dim() } else { 1.into() });
        self.push(Op::Iota { ty: Type::new(DType::I32, shape), axis }, &[])
    }

    /// Joins tensors whose other axes agree.
    pub(crate) fn concat<'g>(&'g self, parts: &[Expr<'g>], axis: usize) -> Expr<'g> {
        let fitted = |part: &Expr<'g>| {
            let mut shape = parts[0].shape();
            shape.iter_mut().skip(axis).take(1).for_each(|length| *length = part.dim(axis));
            part.fit(&shape)
        };
        let mut parts: Vec<_> = parts.iter().map(fitted).collect();
        let filled = |part: &Expr<'g>| part.dim(axis).as_const() != Some(0);
        if parts.iter().any(filled) {
            parts.retain(filled);
        }
        self.push(Op::Concat { axis }, &parts)
    }

    /// Joins tensors of one shape along a new axis.
    pub(crate) fn stack<'g>(&'g self, parts: &[Expr<'g>], axis: usize) -> Expr<'g> {
        self.concat(&parts.iter().map(|part| part.unsqueeze(axis)).collect::<Vec<_>>(), axis)
    }

    /// Adds an operation, or finds something simpler that has its value.
    pub(crate) fn push<'g>(&'g self, op: Op, operands: &[Expr<'g>]) -> Expr<'g> {
        let placeholder = || operands.first().copied().unwrap_or_else(|| self.placeholder());
        if self.fault.borrow().is_some() {
            return placeholder();
        }
        let key = (op, operands.iter().map(|operand| operand.id).collect::<Vec<_>>());
        if let Some(&id) = self.shared.borrow().get(&key) {
            return Expr { draft: self, id };
        }
        let (op, entries) = (&key.0, key.1.iter().map(|&id| self.entry(id)).collect::<Vec<_>>());
        let symbolic = mentions_symbols(op) || entries.iter().any(|entry| static_shape(&entry.ty).is_none());
        let ty = match op.result_types(&self.no_module, &entries.iter().map(|entry| &entry.ty).collect::<Vec<_>>()) {
            Ok(mut types) => types.pop().expect("an operation has a result"),
            Err(error) => {
                // Sizes that differ as expressions may yet agree as numbers.
                self.fail(if symbolic { Fault::Undetermined(error.to_string()) } else { error.into() });
                return placeholder();
            }
        };
        let simpler = (self.trivial(op, operands, &ty))
            .or_else(|| self.fold_sizes(op, operands, &ty))
            .or_else(|| self.sink_transposes(op, operands));
        let result = simpler.unwrap_or_else(|| {
            let join = if matches!(op, Op::Concat { .. }) { usize::saturating_add } else { usize::max };
            let stored = entries.iter().try_fold(1, |total, entry| Some(join(total, entry.stored?)));
            let stored = stored.filter(|&stored| static_elements(&ty) <= Some(stored.max(MAX_COMPUTED)));
            self.add(Source::Node(op.clone(), key.1.clone()), ty, stored.filter(|_| !symbolic), None)
        });
        self.scopes.borrow_mut().last_mut().into_iter().for_each(|keys| keys.push(key.clone()));
        self.shared.borrow_mut().insert(key, result.id);
        result
    }

    /// The result of an operation that changes nothing, gives nothing, or continues the view before it.
    fn trivial<'g>(&'g self, op: &Op, operands: &[Expr<'g>], ty: &Type) -> Option<Expr<'g>> {
        let x = *operands.first()?;
        let unchanged = x.entry().ty == *ty;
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
