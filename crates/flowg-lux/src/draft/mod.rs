//! The graph while a program is traced. Values are numbered across all bodies, so a body simply uses what it needs.

mod bodies;
mod write;

use std::rc::Rc;

use flowg_ir::{BinaryOp, CompareOp, DType, Dim, Module, Op, Scalar, Symbol, Type};
use foldhash::HashMap;

pub(crate) use bodies::Region;
pub(crate) use write::Store;

use crate::fault::{Fault, Result, Severity};

/// The most values in a program, with its calls and imports written out.
const MAX_VALUES: usize = 1 << 21;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Id(u32);

pub(crate) struct Node {
    pub(crate) op: Op,
    pub(crate) operands: Vec<Id>,
    pub(crate) results: Vec<Id>,
    origin: Rc<str>,
}

#[derive(Clone)]
enum Source {
    /// An input, or a parameter of a body.
    Given,
    Node(Rc<Node>),
    /// A parameter that turned out to keep the value that it starts with.
    Same(Id),
    /// What the state slot of this name and type holds at the start. It may be longer, and of rank 1.
    Slot(Rc<str>, Type),
}

struct Entry {
    ty: Type,
    source: Source,
    /// Whether it needs no memory, so that each body computes it for itself.
    is_free: bool,
    /// Its elements are known to lie in `0..below`.
    below: Option<Dim>,
}

#[derive(Default)]
struct Frame {
    nodes: Vec<Rc<Node>>,
    known: HashMap<(Op, Vec<Id>), Rc<Node>>,
    /// The size that was measured from a count and a bound.
    measured: HashMap<(Id, Dim), Dim>,
}

pub(crate) struct Draft {
    /// Symbols, constants, and the slots that are published to.
    pub(crate) module: Module,
    /// What the nodes that follow are called in profiles.
    pub(crate) origin: Rc<str>,
    values: Vec<Entry>,
    /// The function, then each body that is open.
    frames: Vec<Frame>,
    /// The bound of each measured symbol.
    bounds: HashMap<String, Dim>,
    first_value: usize,
}

impl Draft {
    pub(crate) fn new() -> Self {
        let (module, values, bounds) = Default::default();
        Self { module, origin: "".into(), values, frames: vec![Frame::default()], bounds, first_value: 0 }
    }

    /// Starts another function. Only free values, constants and what lies in slots may still be used.
    pub(crate) fn restart(&mut self) {
        (self.frames, self.first_value) = (vec![Frame::default()], self.values.len());
    }

    fn entry(&self, id: Id) -> &Entry {
        &self.values[id.0 as usize]
    }

    fn add(&mut self, ty: Type, source: Source) -> Id {
        self.values.push(Entry { ty, source, is_free: false, below: None });
        Id(self.values.len() as u32 - 1)
    }

    pub(crate) fn ty(&self, id: Id) -> &Type {
        &self.entry(id).ty
    }

    pub(crate) fn dtype(&self, id: Id) -> DType {
        self.ty(id).dtype()
    }

    pub(crate) fn shape(&self, id: Id) -> Vec<Dim> {
        self.ty(id).shape().to_vec()
    }

    pub(crate) fn rank(&self, id: Id) -> usize {
        self.ty(id).rank()
    }

    pub(crate) fn node(&self, id: Id) -> Option<&Node> {
        if let Source::Node(node) = &self.entry(id).source { Some(node) } else { None }
    }

    pub(crate) fn below(&self, id: Id) -> Option<&Dim> {
        self.entry(id).below.as_ref()
    }

    pub(crate) fn known_below(&mut self, id: Id, end: Dim) -> Id {
        self.values[id.0 as usize].below = Some(end);
        id
    }

    /// The number that all its elements are, if it is written so.
    pub(crate) fn uniform(&self, id: Id) -> Option<Scalar> {
        match self.node(id)? {
            Node { op: Op::Literal(value, _), .. } => Some(*value),
            Node { op: Op::Broadcast(_), operands, .. } if self.entry(id).is_free => self.uniform(operands[0]),
            _ => None,
        }
    }

    /// Whether no body is open.
    pub(crate) fn is_top(&self) -> bool {
        self.frames.len() == 1
    }

    /// Whether a value was made in the innermost body that is open.
    pub(crate) fn is_local(&self, id: Id) -> bool {
        self.frames.last().and_then(|frame| frame.nodes.first()?.results.first()).is_some_and(|&first| first <= id)
    }

    pub(crate) fn given(&mut self, ty: Type) -> Id {
        self.add(ty, Source::Given)
    }

    pub(crate) fn slot(&mut self, name: &str, ty: Type) -> Id {
        self.add(ty.clone(), Source::Slot(name.into(), ty))
    }

    /// Says that a parameter is just another value.
    pub(crate) fn equate(&mut self, parameter: Id, value: Id) {
        self.values[parameter.0 as usize].source = Source::Same(value);
    }

    fn resolve(&self, mut id: Id) -> Id {
        while let Source::Same(other) = self.entry(id).source {
            id = other;
        }
        id
    }

    fn frame(&mut self) -> &mut Frame {
        self.frames.last_mut().expect("the function's own frame stays")
    }

    /// Adds a node, unless an equal one is in sight.
    pub(crate) fn push(&mut self, op: Op, operands: &[Id]) -> Result<Vec<Id>> {
        let is_shared = op.bodies().is_empty() && !matches!(op, Op::Atomic(_) | Op::Publish(_));
        let key = (op, operands.to_vec());
        if let Some(node) = self.frames.iter().filter(|_| is_shared).find_map(|frame| frame.known.get(&key)) {
            return Ok(node.results.clone());
        } else if self.values.len() - self.first_value > MAX_VALUES {
            return Err(Fault::new(format!("the program has more than {MAX_VALUES} operations")).with(Severity::Fatal));
        }
        let types: Vec<_> = operands.iter().map(|&operand| self.ty(operand)).collect();
        let types = key.0.result_types(&self.module, &types)?;
        let is_free = match (&key.0, operands) {
            (Op::Literal(..) | Op::DimValue(..) | Op::Iota { .. }, _) => true,
            (Op::Broadcast(_), &[x]) => self.entry(x).is_free && self.node(x).is_some_and(|x| x.operands.is_empty()),
            _ => false,
        };
        let below = match &key.0 {
            Op::Broadcast(_) | Op::Reshape(_) | Op::Transpose(_) | Op::Slice { .. } | Op::Gather => {
                self.below(operands[0]).cloned()
            }
            Op::Iota { ty, axis } => Some(ty.shape()[*axis].clone()),
            _ => None,
        };
        let results: Vec<_> = (self.values.len() as u32..).take(types.len()).map(Id).collect();
        let (op, operands, origin) = (key.0.clone(), key.1.clone(), self.origin.clone());
        let node = Rc::new(Node { op, operands, results: results.clone(), origin });
        let entry = |ty| Entry { ty, source: Source::Node(node.clone()), is_free, below: below.clone() };
        self.values.extend(types.into_iter().map(entry));
        self.frame().known.extend(is_shared.then(|| (key, node.clone())));
        self.frame().nodes.push(node);
        Ok(results)
    }

    pub(crate) fn one(&mut self, op: Op, operands: &[Id]) -> Result<Id> {
        Ok(self.push(op, operands)?[0])
    }

    pub(crate) fn literal(&mut self, value: impl Into<Scalar>, dtype: DType) -> Result<Id> {
        let value = value.into();
        self.one(Op::Literal(if dtype.is_float() { value.as_f64().into() } else { value }, dtype), &[])
    }

    pub(crate) fn size(&mut self, dim: &Dim, dtype: DType) -> Result<Id> {
        match dim.as_const() {
            Some(value) => self.literal(value, dtype),
            None => self.one(Op::DimValue(dim.clone(), dtype), &[]),
        }
    }

    pub(crate) fn iota(&mut self, shape: &[Dim], axis: usize) -> Result<Id> {
        self.one(Op::Iota { ty: Type::new(DType::I32, shape), axis }, &[])
    }

    pub(crate) fn cast(&mut self, x: Id, dtype: DType) -> Result<Id> {
        if self.dtype(x) == dtype { Ok(x) } else { self.one(Op::Cast(dtype), &[x]) }
    }

    pub(crate) fn reshape(&mut self, x: Id, shape: &[Dim]) -> Result<Id> {
        if self.ty(x).shape() == shape { Ok(x) } else { self.one(Op::Reshape(shape.into()), &[x]) }
    }

    pub(crate) fn flat(&mut self, x: Id) -> Result<Id> {
        self.reshape(x, &[self.ty(x).elements()])
    }

    pub(crate) fn broadcast(&mut self, x: Id, shape: &[Dim]) -> Result<Id> {
        if self.ty(x).shape() == shape { Ok(x) } else { self.one(Op::Broadcast(shape.into()), &[x]) }
    }

    pub(crate) fn transpose(&mut self, x: Id, order: Vec<usize>) -> Result<Id> {
        if order.iter().copied().eq(0..self.rank(x)) { Ok(x) } else { self.one(Op::Transpose(order), &[x]) }
    }

    /// Puts one axis in another place, and keeps the others in order.
    pub(crate) fn move_axis(&mut self, x: Id, from: usize, to: usize) -> Result<Id> {
        let mut order: Vec<_> = (0..self.rank(x)).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.transpose(x, order)
    }

    /// The shape that these values broadcast to.
    pub(crate) fn common_shape(&self, values: &[Id]) -> Result<Vec<Dim>> {
        let mut shape = vec![Dim::from(1); values.iter().map(|&x| self.rank(x)).max().unwrap_or(0)];
        for &x in values {
            for (common, dim) in shape.iter_mut().rev().zip(self.ty(x).shape().iter().rev()) {
                if common.as_const() == Some(1) {
                    *common = dim.clone();
                } else if common != dim && dim.as_const() != Some(1) {
                    let types: Vec<_> = values.iter().map(|&x| self.ty(x).to_string()).collect();
                    let types = types.join(" and ");
                    let fault = Fault::new(format!("{types} do not broadcast: {common} is not {dim}"));
                    let is_measured = self.is_measured(common) || self.is_measured(dim);
                    return Err(if is_measured {
                        fault.help("each mask gives a length of its own: use one for both")
                    } else {
                        fault
                    });
                }
            }
        }
        Ok(shape)
    }

    pub(crate) fn broadcast_together(&mut self, values: &[Id]) -> Result<Vec<Id>> {
        let shape = self.common_shape(values)?;
        values.iter().map(|&x| self.broadcast(x, &shape)).collect()
    }

    pub(crate) fn elementwise(&mut self, op: Op, operands: &[Id]) -> Result<Id> {
        let operands = self.broadcast_together(operands)?;
        self.one(op, &operands)
    }

    pub(crate) fn binary(&mut self, op: BinaryOp, a: Id, b: Id) -> Result<Id> {
        self.elementwise(Op::Binary(op), &[a, b])
    }

    /// `a` and a number of its type.
    pub(crate) fn with(&mut self, op: BinaryOp, a: Id, b: impl Into<Dim>) -> Result<Id> {
        let b = self.size(&b.into(), self.dtype(a))?;
        self.binary(op, a, b)
    }

    pub(crate) fn compare(&mut self, op: CompareOp, a: Id, b: impl Into<Dim>) -> Result<Id> {
        let b = self.size(&b.into(), self.dtype(a))?;
        self.elementwise(Op::Compare(op), &[a, b])
    }

    pub(crate) fn select(&mut self, condition: Id, then: Id, otherwise: Id) -> Result<Id> {
        self.elementwise(Op::Select, &[condition, then, otherwise])
    }

    pub(crate) fn gather(&mut self, x: Id, indices: &[Id]) -> Result<Id> {
        let indices = self.broadcast_together(indices)?;
        self.one(Op::Gather, &[&[x], &indices[..]].concat())
    }

    /// A symbol of its own for a size that the data gives.
    pub(crate) fn measured_symbol(&mut self, bound: &Dim) -> Result<String> {
        let names = (self.bounds.len() + 1..).map(|number| format!("n{number}"));
        let name = names.into_iter().find(|name| self.module.symbol(name).is_none()).expect("there are many");
        self.module.add_symbol(Symbol::new(&name, 0, None)?)?;
        self.bounds.insert(name.clone(), self.most(bound));
        Ok(name)
    }

    /// A count as a size, clamped to `0..=bound`.
    pub(crate) fn measure(&mut self, count: Id, bound: &Dim) -> Result<Dim> {
        let key = (count, bound.clone());
        if let Some(size) = self.frames.iter().find_map(|frame| frame.measured.get(&key)) {
            return Ok(size.clone());
        }
        let symbol = self.measured_symbol(bound)?;
        self.push(Op::Measure { symbol: symbol.as_str().into(), bound: bound.clone() }, &[count])?;
        self.frame().measured.insert(key, Dim::symbol(&symbol));
        Ok(Dim::symbol(&symbol))
    }

    /// The most that a size can be, whatever the data.
    pub(crate) fn most(&self, dim: &Dim) -> Dim {
        let [_, most] = dim.range(&|symbol| self.bounds.get(symbol).cloned());
        most
    }

    /// The symbols that the function itself measures.
    pub(crate) fn measured_at_the_top(&self) -> Vec<String> {
        let symbol =
            |node: &Rc<Node>| if let Op::Measure { symbol, .. } = &node.op { Some(symbol.to_string()) } else { None };
        self.frames[0].nodes.iter().filter_map(symbol).collect()
    }

    pub(crate) fn is_measured(&self, dim: &Dim) -> bool {
        dim.symbols().iter().any(|symbol| self.bounds.contains_key(*symbol))
    }
}
