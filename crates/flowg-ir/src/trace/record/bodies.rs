//! Branches, loops and maps, whose nodes take as operands whatever their bodies use from outside.

use std::collections::BTreeSet;
use std::rc::Rc;

use foldhash::HashSet;

use super::{Frame, Id, Ports, Trace, TracedNode};
use crate::trace::fault::{Fault, Result, refuse};
use crate::{Body, Dim, FunctionGraph, Op};

/// A body whose recording has ended.
#[derive(Default)]
pub struct Region(Frame);

impl Region {
    /// Its nodes, in order.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = &TracedNode> {
        self.0.nodes.iter().map(|node| &**node)
    }

    fn measured(&self) -> impl Iterator<Item = &str> {
        self.nodes().filter_map(|node| if let Op::Measure { symbol, .. } = &node.op { Some(&**symbol) } else { None })
    }
}

/// A value that a loop carries, or an array that a map updates.
#[derive(Clone, Copy, Debug)]
pub struct Carried {
    /// What stands for it in the body.
    pub parameter: Id,
    /// What it starts as.
    pub first: Id,
    /// What the body makes of it.
    pub next: Id,
}

fn each(carried: &[Carried], part: impl Fn(&Carried) -> Id) -> Vec<Id> {
    carried.iter().map(part).collect()
}

impl Trace {
    /// Starts a body. The nodes that follow are its own.
    pub fn open(&mut self) {
        self.frames.push(Frame::default());
    }

    /// Ends the innermost body.
    ///
    /// # Panics
    /// If none is open.
    pub fn close(&mut self) -> Region {
        assert!(!self.is_top(), "no body is open");
        Region(self.frames.pop().expect("checked above"))
    }

    /// Opens a body again, to add to it.
    pub fn reopen(&mut self, region: Region) {
        self.frames.push(region.0);
    }

    /// Makes a body's nodes those of the code around it.
    pub fn absorb(&mut self, region: Region) {
        self.frame().nodes.extend(region.0.nodes);
    }

    /// Whether no body is open.
    pub fn is_top(&self) -> bool {
        self.frames.len() == 1
    }

    /// Whether a value was made in the innermost body that is open.
    pub fn is_local(&self, id: Id) -> bool {
        self.frames.last().and_then(|frame| frame.nodes.first()?.results.first()).is_some_and(|&first| first <= id)
    }

    /// The nodes that `results` or an effect depend on, in order, and the values that they capture.
    pub(super) fn live<'n>(&self, nodes: &'n [Rc<TracedNode>], results: &[Id]) -> (Vec<&'n TracedNode>, BTreeSet<Id>) {
        let mut needed: HashSet<_> = results.iter().map(|&id| self.resolve(id)).collect();
        let mut live = Vec::new();
        for node in nodes.iter().rev() {
            let is_used = node.results.iter().filter(|result| needed.remove(result)).count() > 0;
            if is_used || node.op.has_effect() {
                needed.extend(node.operands.iter().map(|&id| self.resolve(id)));
                live.push(&**node);
            }
        }
        live.reverse();
        (live, needed.into_iter().filter(|&id| !self.entry(id).is_free).collect())
    }

    /// The parameters and slots that these values, or an effect, depend on.
    pub fn needed_by(&self, results: &[Id]) -> BTreeSet<Id> {
        self.live(&self.frames[0].nodes, results).1
    }

    /// The values other than `parameters` that a region takes from outside, to give `results`.
    pub fn captures(&self, region: &Region, parameters: &[Id], results: &[Id]) -> Vec<Id> {
        let mut captures = self.live(&region.0.nodes, results).1;
        parameters.iter().for_each(|parameter| _ = captures.remove(parameter));
        captures.into_iter().collect()
    }

    /// A region as a function of its own, which must use nothing from outside but `inputs`.
    pub fn function(&mut self, name: &str, region: &Region, inputs: &[Id], results: &[Id]) -> Result<FunctionGraph> {
        for &result in results {
            let ty = self.ty(result);
            if region.measured().any(|symbol| ty.shape().iter().any(|dim| dim.symbols().contains(symbol))) {
                refuse!(Malformed, "the size of {ty} depends on the data in this {name}, so the array cannot leave it");
            }
        }
        let numbered = |prefix: &str, ids: &[Id]| -> Vec<_> {
            ids.iter().zip(0..).map(|(&id, index)| (format!("{prefix}{index}"), id)).collect()
        };
        let ports = Ports { inputs: &numbered("in", inputs), outputs: &numbered("out", results), stores: &[] };
        let mut module = std::mem::take(&mut self.module);
        let function = self.write(&mut module, name, &region.0.nodes, &ports);
        self.module = module;
        function
    }

    fn body(&mut self, name: &str, region: &Region, inputs: &[Id], results: &[Id]) -> Result<Body> {
        Body::new(self.function(name, region, inputs, results)?)
            .map_err(|error| Fault::Unsupported(error.cause().into()))
    }

    /// The results of the first region if the condition holds, and else those of the second.
    pub fn branch(&mut self, condition: Id, branches: [(Region, Vec<Id>); 2]) -> Result<Vec<Id>> {
        let taken: BTreeSet<_> = branches.iter().flat_map(|(region, ids)| self.captures(region, &[], ids)).collect();
        let taken = Vec::from_iter(taken);
        let [then, otherwise] = branches.map(|(region, results)| self.body("branch", &region, &taken, &results));
        self.push(Op::If([then?, otherwise?]), &[&[condition], &taken[..]].concat())
    }

    /// A loop that runs while a condition holds: `first` before it, then `next`. It gives the last carried values.
    ///
    /// `iterations` is how many to expect, or 0.
    pub fn repeat(
        &mut self,
        region: Region,
        [first, next]: [Id; 2],
        carried: &[Carried],
        iterations: Dim,
    ) -> Result<Vec<Id>> {
        let (parameters, results) = (each(carried, |x| x.parameter), [vec![next], each(carried, |x| x.next)].concat());
        let taken = self.captures(&region, &parameters, &results);
        let body = self.body("loop", &region, &[parameters, taken.clone()].concat(), &results)?;
        self.push(Op::While { body, turns: iterations }, &[vec![first], each(carried, |x| x.first), taken].concat())
    }

    /// A map over the axes that `indices` run along: each is an i32 parameter, and the length of its axis.
    ///
    /// It gives the last version of each target, then the stacked elements.
    pub fn map(
        &mut self,
        region: Region,
        indices: &[(Id, Dim)],
        targets: &[Carried],
        elements: &[Id],
    ) -> Result<Vec<Id>> {
        let (indices, shape): (Vec<_>, _) = indices.iter().cloned().unzip();
        let parameters = [indices, each(targets, |x| x.parameter)].concat();
        let results = [&each(targets, |x| x.next), elements].concat();
        let taken = self.captures(&region, &parameters, &results);
        let body = self.body("map", &region, &[parameters, taken.clone()].concat(), &results)?;
        self.push(Op::Map { shape, targets: targets.len(), body }, &[each(targets, |x| x.first), taken].concat())
    }
}
