//! The rewriter: a rule says what replaces a node, and the rewriter does the wiring.

use std::ops::{Deref, DerefMut};

use crate::graph::place;
use crate::{Body, Builder, Error, FunctionGraph, Module, Node, Op, Result, Value, Wire};

/// What a rule makes of a node: the values that stand for its results, or `None` to keep it.
pub type Replacement = Result<Option<Vec<Value>>>;

/// Builds a function again, showing a rule each live node in turn.
///
/// A rule sees the node at hand with its operands already in the new function, and adds to that function as to any
/// [`Builder`]. Nodes that a replacement leaves unused stay until the next rewrite, or [`dce`](crate::passes::dce).
/// Moves become reads, since a rule may use a value again.
///
/// ```
/// use flowg_ir::{BinaryOp, Module, Op, rewrite};
///
/// let mut module = Module::from_text(
///     r#"flowg 1
///     function "main" {
///       %x = input "x" : f32[4]
///       %y = add(%x, %x)
///       output "y" %y
///     }"#,
/// )?;
/// let function = module.functions()[0].clone();
/// let doubled = rewrite(&mut module, &function, |r| match (r.op(), r.operands()) {
///     (Op::Binary(BinaryOp::Add), &[x, y]) if x == y => {
///         let two = r.literal(2, flowg_ir::DType::F32)?;
///         Ok(Some(vec![r.mul(x, two)?]))
///     }
///     _ => Ok(None),
/// })?;
/// assert_eq!(doubled.nodes().last().unwrap().op().name(), "mul");
/// # Ok::<(), flowg_ir::Error>(())
/// ```
pub fn rewrite(
    module: &mut Module,
    function: &FunctionGraph,
    rule: impl FnMut(&mut Rewriter<'_>) -> Replacement,
) -> Result<FunctionGraph> {
    let mut rewriter = Rewriter::new(module, function);
    rewriter.apply(rule)?;
    rewriter.finish()
}

/// Builds a function again, with each output replaced by what `change` makes of it, which must have the same type.
pub fn rewrite_outputs(
    module: &mut Module,
    function: &FunctionGraph,
    mut change: impl FnMut(&mut Builder<'_>, Value) -> Result<Value>,
) -> Result<FunctionGraph> {
    let mut r = Rewriter::new(module, function);
    r.apply(|_| Ok(None))?;
    for (name, value) in std::mem::take(&mut r.graph_mut().outputs) {
        r.set_origin(&name);
        let value = change(&mut r, value)?;
        r.output(name, value);
    }
    r.finish()
}

/// `function` with `change` applied to the bodies of its branches and loops, innermost first, and then to itself.
///
/// The body of a map is left as it is: it may hold no constant, and its updates have an order of their own.
pub fn with_bodies(
    module: &mut Module,
    function: &FunctionGraph,
    change: &mut dyn FnMut(&mut Module, &FunctionGraph) -> Result<FunctionGraph>,
) -> Result<FunctionGraph> {
    let has_bodies = |op: &Op| matches!(op, Op::If(_) | Op::While { .. });
    if !function.nodes().iter().any(|node| has_bodies(node.op())) {
        return change(module, function);
    }
    let outer = rewrite(module, function, |r| {
        if !has_bodies(r.op()) {
            return Ok(None);
        }
        let (op, operands) = (r.op(), r.operands().to_vec());
        let op = op.map_bodies(|body| Body::new(with_bodies(r.module_mut(), body, change)?))?;
        r.push(op, &operands).map(Some)
    })?;
    change(module, &outer)
}

/// The state of a [`rewrite`]: the node at hand, and the [`Builder`] of the new function.
pub struct Rewriter<'a> {
    builder: Builder<'a>,
    source: &'a FunctionGraph,
    position: usize,
    operands: Vec<Value>,
    /// By [`Value::index`] in the source, what stands for each value.
    copies: Vec<Option<Value>>,
    /// By [`Value::index`] in the new function, how often the source uses what each value stands for.
    uses: Vec<usize>,
}

impl<'a> Rewriter<'a> {
    pub(crate) fn new(module: &'a mut Module, source: &'a FunctionGraph) -> Self {
        let (mut builder, mut copies) = (Builder::new(module, source.name()), vec![None; source.value_count()]);
        for (name, input) in source.inputs() {
            copies[input.index()] = Some(builder.input(name, source.ty(*input).clone()));
        }
        Self { builder, source, position: 0, operands: Vec::new(), copies, uses: Vec::new() }
    }

    /// Copies the nodes and the outputs.
    pub(crate) fn apply(&mut self, mut rule: impl FnMut(&mut Self) -> Replacement) -> Result<()> {
        let (source, live) = (self.source, self.source.live_nodes());
        let counts = use_counts(source, &live);
        for (position, node) in source.nodes().iter().enumerate().filter(|(position, _)| live[*position]) {
            self.position = position;
            self.operands = node.operands().iter().map(|&operand| self.copy_of(operand)).collect();
            self.builder.set_origin(node.origin());
            let results = match rule(self)? {
                Some(results) => self.checked(results)?,
                None => self.keep(&self.operands.clone())?,
            };
            self.uses.resize(self.graph().value_count(), 0);
            for (old, new) in node.results().iter().zip(results) {
                self.copies[old.index()] = Some(new);
                self.uses[new.index()] += counts[old.index()];
            }
        }
        for (name, value) in source.outputs() {
            let value = self.copy_of(*value);
            self.builder.output(name, value);
        }
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<FunctionGraph> {
        self.builder.finish()
    }

    fn copy_of(&self, value: Value) -> Value {
        self.copies[value.index()].expect("uses follow definitions")
    }

    /// Refuses a replacement of other types. A version of state goes stale, so a copy of it stands for a plain value.
    fn checked(&mut self, mut results: Vec<Value>) -> Result<Vec<Value>> {
        let node = self.node();
        let wanted: Vec<_> = node.results().iter().map(|&result| self.source.ty(result)).collect();
        let given: Vec<_> = results.iter().map(|&result| self.ty(result)).collect();
        if wanted != given {
            let cause = format!("it gives {wanted:?}, and cannot be replaced by {given:?}");
            return Err(Error::invalid(place(self.source.name(), node.origin(), node.op()), cause));
        }
        for result in results.iter_mut().filter(|_| !node.names_state()) {
            if self.is_version(*result) {
                *result = self.builder.copy(*result)?;
            }
        }
        Ok(results)
    }

    fn is_version(&self, value: Value) -> bool {
        self.graph().producer(value).is_some_and(Node::names_state)
    }

    /// The node at hand, in the function that is being rewritten. Its values index analyses of that function.
    pub fn node(&self) -> &'a Node {
        &self.source.nodes()[self.position]
    }

    /// Its position in that function.
    pub fn position(&self) -> usize {
        self.position
    }

    /// Its operation.
    pub fn op(&self) -> &'a Op {
        self.node().op()
    }

    /// Its operands, in the new function.
    pub fn operands(&self) -> &[Value] {
        &self.operands
    }

    /// Adds the node at hand as it is, but for its operands.
    pub fn keep(&mut self, operands: &[Value]) -> Result<Vec<Value>> {
        let wire = |&wire: &Wire| if wire == Wire::Move { Wire::Read } else { wire };
        let (op, wires) = (self.op().clone(), self.node().wires().iter().map(wire).collect::<Vec<_>>());
        self.builder.push_wired(op, operands, &wires)
    }

    /// The node of the new function that defines a value, if a rule may use that node's operands here. It may not if
    /// one of them is a version of state, which may have been replaced since.
    pub fn producer(&self, value: Value) -> Option<&Node> {
        self.graph().producer(value).filter(|node| node.operands().iter().all(|&operand| !self.is_version(operand)))
    }

    /// Whether at most one node takes a value of the new function, so that fusing its producer repeats no work.
    pub fn has_one_user(&self, value: Value) -> bool {
        self.uses.get(value.index()).is_none_or(|&count| count <= 1)
    }
}

/// For each value, the live nodes that take it. An output counts as two.
fn use_counts(function: &FunctionGraph, live: &[bool]) -> Vec<usize> {
    let (mut counts, mut last) = (vec![0; function.value_count()], vec![usize::MAX; function.value_count()]);
    for (position, node) in function.nodes().iter().enumerate().filter(|(position, _)| live[*position]) {
        for operand in node.operands().iter().map(|operand| operand.index()) {
            counts[operand] += usize::from(std::mem::replace(&mut last[operand], position) != position);
        }
    }
    function.outputs().iter().for_each(|(_, output)| counts[output.index()] += 2);
    counts
}

impl<'a> Deref for Rewriter<'a> {
    type Target = Builder<'a>;

    fn deref(&self) -> &Builder<'a> {
        &self.builder
    }
}

impl DerefMut for Rewriter<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.builder
    }
}
