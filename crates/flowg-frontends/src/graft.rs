//! Changes what a finished module does with some tensors of its file, whichever architecture put them there.

use std::collections::BTreeMap;
use std::ops::Range;

use flowg_ir::{Constant, Module, Op, Precision, Result, Rewriter, Tensor, Value, rewrite};

use crate::error::{Fault, refuse};

/// What a node does with a matrix.
#[derive(Clone, Copy)]
pub(crate) enum Reader {
    MatMul(Precision),
    ExpertMatMul(Precision),
    /// It looks up rows.
    Gather,
}

pub(crate) struct Use {
    /// Which of the tensors it is.
    pub(crate) tensor: usize,
    /// The part of its first axis that the node takes, since an architecture may cut a tensor.
    pub(crate) rows: Range<usize>,
    pub(crate) reader: Reader,
}

/// A constant in the type and the encoding of another.
pub(crate) fn like(
    other: &Constant,
    name: &str,
    shape: Vec<usize>,
    data: impl Into<flowg_ir::Bytes>,
) -> Result<Constant> {
    match other.codec() {
        Some(codec) => Constant::encoded(name, &shape, codec.clone(), data),
        None => Ok(Constant::new(name, Tensor::from_bytes(other.ty().dtype(), shape, data)?)),
    }
}

/// The rows of `whole` whose very bytes `part` has.
fn rows_within(whole: &Constant, part: &Constant) -> Option<Range<usize>> {
    let (shape, own) = (whole.shape(), part.shape());
    let size = whole.data().len().checked_div(*shape.first()?)?;
    let start = part.data().as_ptr().addr().checked_sub(whole.data().as_ptr().addr())?;
    let first = start.checked_div(size)?;
    (shape.get(1..) == own.get(1..) && start % size == 0 && first + own[0] <= shape[0]).then(|| first..first + own[0])
}

/// Lets `change` give a value in place of each node that reads one of the tensors, and refuses a tensor if it gives none,
/// or if some rows have no such node. `feature` says in that message what is not supported.
pub(crate) fn onto_uses(
    module: &mut Module,
    tensors: &[&Constant],
    feature: &str,
    mut change: impl FnMut(&mut Rewriter<'_>, &Use) -> Result<Option<Value>>,
) -> Result<(), Fault> {
    let starts: BTreeMap<_, _> =
        tensors.iter().enumerate().map(|(at, tensor)| (tensor.data().as_ptr().addr(), at)).collect();
    let mut is_changed: Vec<_> = tensors.iter().map(|tensor| vec![false; tensor.shape()[0]]).collect();
    let mut missed = None;
    for function in module.functions().to_vec().iter().filter(|_| !tensors.is_empty()) {
        let changed = rewrite(module, function, |r| {
            let find = |(place, &operand): (usize, &Value)| {
                let &Op::Constant(id) = function.producer(operand)?.op() else { return None };
                let part = r.module().constant(id);
                let (_, &tensor) = starts.range(..=part.data().as_ptr().addr()).next_back()?;
                Some((place, tensor, rows_within(tensors[tensor], part)?))
            };
            let Some((place, tensor, rows)) = r.node().operands().iter().enumerate().find_map(find) else {
                return Ok(None);
            };
            let reader = match (r.op(), place, r.operands().len()) {
                (&Op::MatMul { transpose_b: true, precision, .. }, 1, _) => Some(Reader::MatMul(precision)),
                (Op::ExpertMatMul(experts), 1, _) => Some(Reader::ExpertMatMul(experts.precision)),
                (Op::Gather, 0, 2) => Some(Reader::Gather),
                _ => None,
            };
            is_changed[tensor][rows.clone()].fill(true);
            let value = reader.map(|reader| change(r, &Use { tensor, rows, reader })).transpose()?.flatten();
            missed = missed.or(value.is_none().then_some(tensor));
            Ok(value.map(|value| vec![value]))
        })?;
        module.replace_function(changed)?;
    }
    match missed.or(is_changed.iter().position(|rows| rows.contains(&false))) {
        Some(tensor) => {
            refuse!(Unsupported, "tensor {:?} cannot have {feature} in this architecture", tensors[tensor].name())
        }
        None => Ok(()),
    }
}
