//! The record of a trace. Values are numbered across all bodies, so a body simply uses what it needs.

mod bodies;
mod evaluate;
mod write;

use std::cell::OnceCell;
use std::rc::Rc;

pub use bodies::{Carried, Region};
pub use evaluate::Evaluation;
use foldhash::HashMap;
pub use write::Ports;

use super::fault::{Result, refuse};
use crate::{ConstId, Constant, Dim, Module, Op, Scalar, Symbol, Tensor, Type};

/// The most values in one function, with its calls and loops written out.
const MAX_VALUES: usize = 4_000_000;

/// A value of one [`Trace`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(u32);

impl Id {
    /// Its number: values count from 0 as they are made.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One recorded use of an operation.
#[derive(Debug)]
#[non_exhaustive]
pub struct TracedNode {
    /// The operation.
    pub op: Op,
    /// What it takes.
    pub operands: Vec<Id>,
    /// What it gives.
    pub results: Vec<Id>,
    /// Where it came from.
    pub origin: Rc<str>,
}

#[derive(Clone)]
enum Source {
    /// An input of this name, or a parameter of a body.
    Parameter(Rc<str>),
    Node(Rc<TracedNode>),
    /// A parameter that turned out to be another value.
    Same(Id),
    /// What the state slot of this name and type holds on entry. The slot may be longer, and of rank 1.
    Slot(Rc<str>, Type),
}

struct Entry {
    ty: Type,
    source: Source,
    /// Whether each body computes it for itself, and does not capture it.
    is_free: bool,
    /// Its elements are known to lie in `0..below`.
    below: Option<Dim>,
    value: OnceCell<Tensor>,
}

#[derive(Default)]
struct Frame {
    nodes: Vec<Rc<TracedNode>>,
    known: HashMap<(Op, Vec<Id>), Rc<TracedNode>>,
    /// The size that was measured from a count and a bound.
    measured: HashMap<(Id, Dim), Dim>,
}

/// Operations in the order of their recording, from which functions are written.
///
/// Unlike a [`Builder`](crate::Builder) it shares equal nodes, lets a body use any value in sight, and computes values
/// on demand. Every method reports its own fault. [`Tracer`](super::Tracer) puts formulas on top of it.
pub struct Trace {
    module: Module,
    origin: Rc<str>,
    values: Vec<Entry>,
    /// The function, then each body that is open.
    frames: Vec<Frame>,
    /// The most that each measured symbol can be.
    bounds: HashMap<String, Dim>,
    /// The node that measures each.
    measures: HashMap<String, Rc<TracedNode>>,
    first_value: usize,
}

impl Trace {
    /// An empty trace. Its functions are written on `module`, which declares the symbols that they use.
    pub fn new(module: Module) -> Self {
        let (values, bounds, measures) = Default::default();
        Self { module, origin: "".into(), values, frames: vec![Frame::default()], bounds, measures, first_value: 0 }
    }

    /// The symbols, constants and slots so far.
    pub fn module(&self) -> &Module {
        &self.module
    }

    /// The same, to add to them.
    pub fn module_mut(&mut self) -> &mut Module {
        &mut self.module
    }

    /// The origin of the nodes that follow.
    pub fn origin(&self) -> &Rc<str> {
        &self.origin
    }

    /// Sets that origin, and gives the one before.
    pub fn set_origin(&mut self, origin: impl Into<Rc<str>>) -> Rc<str> {
        std::mem::replace(&mut self.origin, origin.into())
    }

    /// Starts another function. Of earlier values it may use those that [outlive a run](Self::outlives_a_run).
    pub fn restart(&mut self) {
        (self.frames, self.first_value) = (vec![Frame::default()], self.values.len());
    }

    fn entry(&self, id: Id) -> &Entry {
        &self.values[id.index()]
    }

    fn add(&mut self, ty: Type, source: Source) -> Id {
        self.values.push(Entry { ty, source, is_free: false, below: None, value: OnceCell::new() });
        Id(self.values.len() as u32 - 1)
    }

    fn frame(&mut self) -> &mut Frame {
        self.frames.last_mut().expect("the function's own frame stays")
    }

    /// The type of a value.
    pub fn ty(&self, id: Id) -> &Type {
        &self.entry(id).ty
    }

    /// The node that gives a value, if one does.
    pub fn node(&self, id: Id) -> Option<&TracedNode> {
        if let Source::Node(node) = &self.entry(id).source { Some(node) } else { None }
    }

    /// An `n` such that all of a value's elements are known to lie in `0..n`.
    pub fn below(&self, id: Id) -> Option<&Dim> {
        self.entry(id).below.as_ref()
    }

    /// Records such a fact, and gives the value.
    pub fn known_below(&mut self, id: Id, end: Dim) -> Id {
        self.values[id.index()].below = Some(end);
        id
    }

    /// The number that all of a value's elements are, if it is a literal or a broadcast of one.
    pub fn uniform(&self, id: Id) -> Option<Scalar> {
        let node = self.node(id)?;
        let source = if let Op::Broadcast(_) = node.op { self.node(node.operands[0])? } else { node };
        if let Op::Literal(number, _) = source.op { Some(number) } else { None }
    }

    /// A value from outside: an input, which errors call `name`, or a parameter of a body.
    pub fn parameter(&mut self, name: &str, ty: Type) -> Id {
        self.add(ty, Source::Parameter(name.into()))
    }

    /// What a state slot holds on entry, seen as `ty`. A slot of another type has rank 1 and starts with the elements.
    pub fn slot(&mut self, name: &str, stored: Type, ty: Type) -> Id {
        self.add(ty, Source::Slot(name.into(), stored))
    }

    /// The name and the type of the slot that a value lies in.
    pub fn slot_of(&self, id: Id) -> Option<(&str, &Type)> {
        if let Source::Slot(name, ty) = &self.entry(self.resolve(id)).source { Some((name, ty)) } else { None }
    }

    /// Says that a value is just another.
    pub fn equate(&mut self, id: Id, other: Id) {
        self.values[id.index()].source = Source::Same(other);
    }

    fn resolve(&self, mut id: Id) -> Id {
        while let Source::Same(other) = self.entry(id).source {
            id = other;
        }
        id
    }

    /// Makes each body compute a value for itself. Its operands must be such values too.
    pub(super) fn make_free(&mut self, id: Id) {
        self.values[id.index()].is_free = true;
    }

    /// Whether a later function could have a value without a new slot for it.
    pub fn outlives_a_run(&self, id: Id) -> bool {
        let id = self.resolve(id);
        self.is_written_at_each_use(id) || self.slot_of(id).is_some()
    }

    fn is_written_at_each_use(&self, id: Id) -> bool {
        self.entry(id).is_free || self.node(id).is_some_and(|node| matches!(node.op, Op::Constant(_)))
    }

    /// Adds a constant to the module, where every body can take it from.
    pub fn constant(&mut self, constant: Constant) -> Result<Id> {
        let id = self.module.add_constant(constant);
        self.known_constant(id)
    }

    /// The same for one that the module has.
    pub(crate) fn known_constant(&mut self, id: ConstId) -> Result<Id> {
        let bodies = self.frames.split_off(1);
        let results = self.push(Op::Constant(id), &[]);
        self.frames.extend(bodies);
        Ok(results?[0])
    }

    /// Records a node, unless an equal one is in sight, and gives its results.
    pub fn push(&mut self, op: Op, operands: &[Id]) -> Result<Vec<Id>> {
        let is_shared = op.bodies().is_empty() && !matches!(op, Op::Atomic(_) | Op::Publish(_));
        let key = (op, operands.to_vec());
        if let Some(node) = self.frames.iter().filter(|_| is_shared).find_map(|frame| frame.known.get(&key)) {
            return Ok(node.results.clone());
        } else if self.values.len() - self.first_value > MAX_VALUES {
            refuse!(Unsupported, "it unrolls to more than {MAX_VALUES} operations");
        }
        let types = key.0.result_types(&self.module, &operands.iter().map(|&x| self.ty(x)).collect::<Vec<_>>())?;
        let results: Vec<_> = (self.values.len() as u32..).take(types.len()).map(Id).collect();
        let (op, origin) = (key.0.clone(), self.origin.clone());
        let node = Rc::new(TracedNode { op, operands: operands.to_vec(), results: results.clone(), origin });
        let is_free = self.needs_no_memory(&node);
        for (index, ty) in types.into_iter().enumerate() {
            let below = self.bound_of(&node, index);
            self.values.push(Entry { ty, source: Source::Node(node.clone()), is_free, below, value: OnceCell::new() });
        }
        if let Op::Measure { symbol, .. } = &node.op {
            self.measures.insert(symbol.to_string(), node.clone());
        }
        self.frame().known.extend(is_shared.then(|| (key, node.clone())));
        self.frame().nodes.push(node);
        Ok(results)
    }

    fn needs_no_memory(&self, node: &TracedNode) -> bool {
        let is_formula = |op: &Op| matches!(op, Op::Literal(..) | Op::DimValue(..) | Op::Iota { .. });
        match node.op {
            Op::Broadcast(_) => self.node(node.operands[0]).is_some_and(|source| is_formula(&source.op)),
            ref op => is_formula(op),
        }
    }

    /// What [`Self::below`] can tell of a node's result.
    fn bound_of(&self, node: &TracedNode, result: usize) -> Option<Dim> {
        let first = || self.ty(node.operands[0]);
        match node.op {
            Op::Broadcast(_) | Op::Reshape(_) | Op::Transpose(_) | Op::Slice { .. } | Op::Gather => {}
            Op::Cast(to) if to.is_integer() && to.bytes() >= 4 => {
                let fits = |end: &&Dim| to.bytes() == 8 || end.as_const().is_none_or(|end| end <= i32::MAX.into());
                return self.below(node.operands[0]).filter(fits).cloned();
            }
            Op::Iota { ref ty, axis } if ty.dtype().bytes() >= 4 => return Some(ty.shape()[axis].clone()),
            Op::Sort { axis, .. } if result == 1 => return Some(first().shape()[axis].clone()),
            Op::ArgMax => return first().shape().last().cloned(),
            _ => return None,
        }
        self.below(node.operands[0]).cloned()
    }

    /// Declares a symbol for a size of at most `bound` that the data gives. Its name starts with `prefix`.
    pub fn measured_symbol(&mut self, prefix: &str, bound: &Dim) -> Result<String> {
        let mut names = (self.bounds.len() + 1..).map(|number| format!("{prefix}{number}"));
        let name = names.find(|name| self.module.symbol(name).is_none()).expect("there are many");
        self.module.add_symbol(Symbol::new(&name, 0, None)?)?;
        self.bounds.insert(name.clone(), self.most(bound));
        Ok(name)
    }

    /// A count as a size, clamped to `0..=bound`. A new symbol for it starts with `prefix`.
    pub fn measure(&mut self, prefix: &str, count: Id, bound: &Dim) -> Result<Dim> {
        let key = (count, bound.clone());
        if let Some(size) = self.frames.iter().find_map(|frame| frame.measured.get(&key)) {
            return Ok(size.clone());
        }
        let symbol = self.measured_symbol(prefix, bound)?;
        self.push(Op::Measure { symbol: symbol.as_str().into(), bound: bound.clone() }, &[count])?;
        self.frame().measured.insert(key, Dim::symbol(&symbol));
        Ok(Dim::symbol(&symbol))
    }

    /// The least and the most that a size can be, whatever the data.
    pub fn range(&self, dim: &Dim) -> [Dim; 2] {
        dim.range(&|symbol| self.bounds.get(symbol).cloned())
    }

    /// The most that a size can be, whatever the data.
    pub fn most(&self, dim: &Dim) -> Dim {
        let [_, most] = self.range(dim);
        most
    }

    /// Whether the data decides a size.
    pub fn is_measured(&self, dim: &Dim) -> bool {
        !self.bounds.is_empty() && dim.symbols().iter().any(|symbol| self.bounds.contains_key(*symbol))
    }

    /// The nodes so far that are in no body.
    pub fn nodes(&self) -> impl Iterator<Item = &TracedNode> {
        self.frames[0].nodes.iter().map(|node| &**node)
    }
}
