//! Branches, loops and maps, whose nodes take as operands whatever their bodies use from outside.

use std::collections::BTreeSet;
use std::rc::Rc;

use flowg_ir::{Body, DType, Dim, Op};
use foldhash::HashSet;

use super::{Draft, Frame, Id, Node};
use crate::fault::{Fault, Result, Severity, fail};

/// The most nodes in a branch that is computed whether it is taken or not, and the most elements in each.
const CHEAP_NODES: usize = 48;
const CHEAP_ELEMENTS: i64 = 64;

/// A body whose tracing has ended.
#[derive(Default)]
pub(crate) struct Region(Frame);

impl Region {
    fn measured(&self) -> impl Iterator<Item = &str> {
        self.0.nodes.iter().filter_map(|n| if let Op::Measure { symbol, .. } = &n.op { Some(&**symbol) } else { None })
    }
}

/// Which outputs of a body are arrays that a map's elements share, given which inputs are; none if it reads one.
fn updates_only(body: &Body, shared: &[bool]) -> Option<Vec<bool>> {
    let mut is_shared = vec![false; body.value_count()];
    body.inputs().iter().zip(shared).for_each(|((_, input), &is)| is_shared[input.index()] = is);
    for node in body.nodes() {
        let given: Vec<_> = node.operands().iter().map(|operand| is_shared[operand.index()]).collect();
        let results = match node.op() {
            _ if !given.contains(&true) => vec![],
            Op::Scatter(_) | Op::Atomic(_) => given[..1].to_vec(),
            Op::If([then, otherwise]) => updates_only(then, &given[1..]).and(updates_only(otherwise, &given[1..]))?,
            Op::While { body, .. } => updates_only(body, &given[1..])?.split_off(1),
            _ => return None,
        };
        node.results().iter().zip(results).for_each(|(result, is)| is_shared[result.index()] = is);
    }
    Some(body.outputs().iter().map(|(_, output)| is_shared[output.index()]).collect())
}

impl Draft {
    pub(crate) fn open(&mut self) {
        self.frames.push(Frame::default());
    }

    pub(crate) fn close(&mut self) -> Region {
        Region(self.frames.pop().expect("a body is open"))
    }

    /// Opens a body again, to add to it.
    pub(crate) fn reopen(&mut self, region: Region) {
        self.frames.push(region.0);
    }

    /// Makes a body's nodes those of the code around it.
    pub(crate) fn absorb(&mut self, region: Region) {
        self.frame().nodes.extend(region.0.nodes);
    }

    /// Whether computing a body and choosing among `results` costs less than steering around it.
    pub(crate) fn is_cheap(&self, region: &Region, results: &[Id]) -> bool {
        let is_small = |&id: &Id| self.ty(id).elements().as_const().is_some_and(|count| count <= CHEAP_ELEMENTS);
        let is_plain = |node: &Rc<Node>| {
            use Op::*;
            let elementwise = matches!(node.op, Unary(_) | Binary(_) | Compare(_) | Select | Cast(_) | Bitcast(_));
            let reads = node.op == Gather && self.ty(node.operands[0]).elements().as_const() > Some(0);
            let moves = matches!(node.op, Literal(..) | DimValue(..) | Broadcast(_) | Reshape(_) | Concat { .. });
            (elementwise || reads || moves) && node.results.iter().all(is_small)
        };
        region.0.nodes.len() <= CHEAP_NODES && region.0.nodes.iter().all(is_plain) && results.iter().all(is_small)
    }

    /// The nodes that `results` or a measure depend on, in order, and the values that they take from elsewhere.
    pub(super) fn live<'n>(&self, nodes: &'n [Rc<Node>], results: &[Id]) -> (Vec<&'n Node>, BTreeSet<Id>) {
        let mut needed: HashSet<_> = results.iter().map(|&id| self.resolve(id)).collect();
        let mut live = Vec::new();
        for node in nodes.iter().rev() {
            let used = node.results.iter().filter(|result| needed.remove(result)).count() > 0;
            if used || node.op.has_effect() {
                needed.extend(node.operands.iter().map(|&id| self.resolve(id)));
                live.push(&**node);
            }
        }
        live.reverse();
        (live, needed.into_iter().filter(|&id| !self.entry(id).is_free).collect())
    }

    pub(crate) fn captures(&self, region: &Region, parameters: &[Id], results: &[Id]) -> Vec<Id> {
        self.live(&region.0.nodes, results).1.into_iter().filter(|id| !parameters.contains(id)).collect()
    }

    pub(crate) fn body(&mut self, name: &str, region: &Region, inputs: &[Id], results: &[Id]) -> Result<Body> {
        Body::new(self.graph(name, region, inputs, results)?).map_err(|error| {
            let fault = Fault::new(error.cause()).with(Severity::Fatal);
            fault.help("a function can call itself only if the compiler can tell where that ends")
        })
    }

    pub(crate) fn graph(
        &mut self,
        name: &str,
        region: &Region,
        inputs: &[Id],
        results: &[Id],
    ) -> Result<flowg_ir::FunctionGraph> {
        for &result in results {
            let ty = self.ty(result);
            if region.measured().any(|symbol| ty.shape().iter().any(|dim| dim.symbols().contains(symbol))) {
                fail!("the size of {ty} depends on the data in this {name}, so the array cannot leave it");
            }
        }
        let number =
            |prefix: &str, ids: &[Id]| ids.iter().zip(0..).map(|(&id, i)| (format!("{prefix}{i}"), id)).collect();
        let (inputs, results): (Vec<_>, Vec<_>) = (number("in", inputs), number("out", results));
        let mut module = std::mem::take(&mut self.module);
        let graph = self.write(&mut module, name, &region.0.nodes, [&inputs, &results], &[]);
        self.module = module;
        graph
    }

    /// The results of the first branch if the condition holds, and else those of the second.
    pub(crate) fn branch(&mut self, condition: Id, branches: [(Region, Vec<Id>); 2]) -> Result<Vec<Id>> {
        if branches[0].1.is_empty() {
            return Ok(vec![]);
        }
        if branches.iter().all(|(region, results)| self.is_cheap(region, results)) {
            let [then, otherwise] = branches.map(|(region, results)| (self.absorb(region), results).1);
            return then.into_iter().zip(otherwise).map(|(a, b)| self.select(condition, a, b)).collect();
        }
        let taken: BTreeSet<_> = branches.iter().flat_map(|(region, ids)| self.captures(region, &[], ids)).collect();
        let taken: Vec<_> = taken.into_iter().collect();
        let [then, otherwise] = branches.map(|(region, results)| self.body("branch", &region, &taken, &results));
        self.push(Op::If([then?, otherwise?]), &[&[condition], &taken[..]].concat())
    }

    /// A loop that takes each parameter from its first value to its next, while a condition holds.
    pub(crate) fn repeat(
        &mut self,
        region: Region,
        conditions: [Id; 2],
        carried: &[[Id; 3]],
        turns: Dim,
    ) -> Result<Vec<Id>> {
        let [parameters, first, next] = [0, 1, 2].map(|i| carried.iter().map(|ids| ids[i]).collect::<Vec<_>>());
        let results = [&[conditions[1]], &next[..]].concat();
        let taken = self.captures(&region, &parameters, &results);
        let body = self.body("loop", &region, &[parameters, taken.clone()].concat(), &results)?;
        self.push(Op::While { body, turns }, &[vec![conditions[0]], first, taken].concat())
    }

    /// A map. It gives the last version of each target, then the stacked elements.
    pub(crate) fn map(
        &mut self,
        region: Region,
        indices: &[Id],
        targets: &[[Id; 3]],
        elements: &[Id],
    ) -> Result<Vec<Id>> {
        debug_assert!(indices.iter().all(|&index| self.dtype(index) == DType::I32));
        let shape = indices.iter().filter_map(|&index| self.below(index).cloned()).collect();
        let [parameters, first, next] = [0, 1, 2].map(|i| targets.iter().map(|ids| ids[i]).collect::<Vec<_>>());
        let (parameters, results) = ([indices, &parameters].concat(), [&next, elements].concat());
        if results.is_empty() {
            return Ok(vec![]);
        }
        let taken = self.captures(&region, &parameters, &results);
        let body = self.body("map", &region, &[parameters, taken.clone()].concat(), &results)?;
        let is_target = |at: usize| (indices.len()..indices.len() + targets.len()).contains(&at);
        if updates_only(&body, &(0..body.inputs().len()).map(is_target).collect::<Vec<_>>()).is_none() {
            let fault = Fault::new("this map reads an array that it updates, so the order of its elements would show");
            return Err(fault.help("read a copy, `let before = x`; or update with `+=` or an atomic function"));
        }
        self.push(Op::Map { shape, targets: targets.len(), body }, &[first, taken].concat())
    }

    /// Adds a constant where every body can take it from.
    pub(crate) fn constant(&mut self, constant: flowg_ir::Constant) -> Result<Id> {
        let (id, bodies) = (self.module.add_constant(constant), self.frames.split_off(1));
        let value = self.one(Op::Constant(id), &[]);
        self.frames.extend(bodies);
        value
    }
}
