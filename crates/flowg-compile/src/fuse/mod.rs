//! Cuts a simplified function into groups, one dispatch each.
//!
//! A value is either *stored* in a buffer or recomputed, as an expression, inside each group that reads it. A group is
//! built around *anchors*, the nodes that need a template's loops. What follows an anchor element by element joins it as
//! its epilogue. Matmuls of one input with several weights then merge, and a norm of that input may join them too.

mod bounds;
mod compact;
mod signature;
mod storage;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use flowg_ir::{Combiner, Dim, FunctionGraph, Node, Op, Rope, Value};

pub(crate) use bounds::fit_halves;
pub(crate) use compact::{Order, Storage, passes_rounding, storage_of_values};
pub(crate) use signature::{Form, Signature, Survey};

use crate::Target;
use crate::claims::{
    PlainAttention, Template, Views, is_elementwise, is_linear, is_routed, plain_attention, result_of,
};
use crate::element::Code;

/// The most nodes in an epilogue, and the most in an expression that is recomputed.
const MAX_NODES: usize = 48;
/// The longest row that one workgroup passes over several times, however few rows there are.
const LONGEST_ROW: i64 = 1 << 16;
/// The most branches in a group.
pub(crate) const MAX_BRANCHES: usize = 4;

/// One dispatch. Nodes are named by their positions in the function.
#[derive(Clone, Debug)]
pub struct Group {
    /// The kind of loops that it needs.
    pub template: Template,
    /// Each has workgroups of its own.
    pub branches: Vec<Branch>,
    /// The norm that gives every branch its input.
    pub norm: Option<usize>,
    /// The nodes that make the anchor the end of an attention.
    pub attention: Option<PlainAttention>,
    /// What each element does, if the anchor is a map.
    pub code: Option<Arc<Code>>,
    /// Whether an f16 is sure to hold the input of its matrix tiles.
    pub(crate) input_fits: bool,
}

impl Group {
    fn new(template: Template, anchors: Vec<usize>, sink: Sink) -> Self {
        let branches = vec![Branch { anchors, sink }];
        Self { template, branches, norm: None, attention: None, code: None, input_fits: false }
    }

    /// The state that it overwrites element by element, and so may read from the buffer that it writes.
    pub(crate) fn replaced(&self, graph: &FunctionGraph) -> Option<Value> {
        let node = &graph.nodes()[self.branches[0].sink.node()];
        (self.template == Template::Map && *node.op() == Op::Assign).then(|| node.operands()[0])
    }

    /// The values whose buffers it writes.
    pub(crate) fn destinations(&self, graph: &FunctionGraph) -> Vec<Value> {
        match self.template.writes_all_results() {
            true => graph.nodes()[self.branches[0].sink.node()].results().to_vec(),
            false => self.branches.iter().map(|branch| branch.sink.destination(graph)).collect(),
        }
    }
}

/// Anchors that one thread finishes together, and what is written from them.
#[derive(Clone, Debug)]
pub struct Branch {
    /// The nodes that need the template's loops.
    pub anchors: Vec<usize>,
    /// What is written.
    pub sink: Sink,
}

/// How a node's buffer is written.
#[derive(Clone, Copy, Debug)]
pub enum Sink {
    /// With all elements of a value: the node's own result, or what it starts as.
    Fill(usize, Value),
    /// With the node's updates, at its indices.
    Scatter(usize, Combiner),
}

impl Sink {
    fn of(graph: &FunctionGraph, number: usize) -> Self {
        let node = &graph.nodes()[number];
        match node.op() {
            Op::Scatter(combiner) => Self::Scatter(number, *combiner),
            Op::Assign => Self::Fill(number, node.operands()[1]),
            _ => Self::Fill(number, result_of(node)),
        }
    }

    /// The node whose buffer is written.
    pub fn node(self) -> usize {
        let (Self::Fill(node, _) | Self::Scatter(node, _)) = self;
        node
    }

    /// The value whose elements are written.
    pub fn source(self, graph: &FunctionGraph) -> Value {
        match self {
            Self::Fill(_, source) => source,
            Self::Scatter(node, _) => graph.nodes()[node].operands()[1],
        }
    }

    /// The value whose buffer they are written to.
    pub fn destination(self, graph: &FunctionGraph) -> Value {
        result_of(&graph.nodes()[self.node()])
    }
}

/// The groups, in an order in which they can run, and for each value whether it lies in a buffer.
pub(crate) fn fuse(graph: &FunctionGraph, target: &Target) -> (Vec<Group>, Vec<bool>) {
    let mut fusion = Fusion::new(graph, target);
    (0..graph.nodes().len()).for_each(|number| fusion.recurrence(number));
    (0..graph.nodes().len()).for_each(|number| fusion.attention(number));
    (0..graph.nodes().len()).for_each(|number| fusion.row(number));
    // Later anchors first, so that a node which follows two joins the one that it has to wait for.
    (0..graph.nodes().len()).rev().for_each(|number| fusion.anchor(number));
    fusion.merge_siblings();
    fusion.fold_norms();
    storage::store_the_rest(&fusion)
}

/// A matmul's input, its operation and, of an expert matmul, the choices and the number of experts.
type Kinship<'a> = (Value, &'a Op, Option<(Value, &'a Dim)>);

/// A group being formed.
struct Candidate {
    group: Group,
    /// It runs in the place of its last node, which must come before this one.
    deadline: usize,
}

impl Candidate {
    fn position(&self) -> usize {
        self.group.branches.iter().map(|branch| branch.sink.node()).max().expect("a group has a branch")
    }
}

struct Fusion<'a> {
    graph: &'a FunctionGraph,
    target: &'a Target,
    uses: Views,
    /// For each node that reads a state version, the node that replaces that version.
    deadlines: Vec<usize>,
    /// For each node, the candidate that computes it.
    owner: Vec<Option<usize>>,
    candidates: Vec<Option<Candidate>>,
}

impl<'a> Fusion<'a> {
    fn new(graph: &'a FunctionGraph, target: &'a Target) -> Self {
        let uses = Views::of(graph);
        let mut deadlines = vec![usize::MAX; graph.nodes().len()];
        for (number, node) in graph.nodes().iter().enumerate().filter(|(_, node)| node.updates_state()) {
            for &reader in uses.users(node.operands()[0]).iter().filter(|&&reader| reader != number) {
                deadlines[reader] = deadlines[reader].min(number);
            }
        }
        Self { graph, target, uses, deadlines, owner: vec![None; graph.nodes().len()], candidates: vec![] }
    }

    fn node(&self, number: usize) -> &'a Node {
        &self.graph.nodes()[number]
    }

    fn result(&self, number: usize) -> Value {
        result_of(self.node(number))
    }

    fn users_of(&self, number: usize) -> &[usize] {
        self.uses.users(self.result(number))
    }

    /// Whether `node` needs, of the values that `inside` accepts, only the elements that a thread of `anchor` holds.
    fn follows(&self, anchor: &Node, node: &Node, inside: impl Fn(&Value) -> bool) -> bool {
        let only = |operand: usize| node.operands().iter().enumerate().all(|(i, value)| i == operand || !inside(value));
        let even = |value: Value| {
            self.graph.ty(value).shape().last().and_then(|dim| dim.as_const()).is_some_and(|n| n % 2 == 0)
        };
        match node.op() {
            Op::Reshape(_) => true,
            Op::Scatter(_) | Op::Assign => node.updates_state() && only(1),
            Op::Rope(Rope { interleaved: true, .. }) => {
                matches!(anchor.op(), Op::MatMul { .. })
                    && even(result_of(anchor))
                    && even(node.operands()[0])
                    && only(0)
            }
            op => is_elementwise(op),
        }
    }

    /// The longest epilogue from which a single value leaves, with the anchor first. It may lead into another candidate,
    /// and through the nodes that `also` accepts.
    fn epilogue(&self, anchor: usize, may_enter: impl Fn(usize) -> bool, also: impl Fn(&Node) -> bool) -> Vec<usize> {
        let (mut members, mut closed) = (vec![anchor], 1);
        let (mut waiting, mut deadline) = (BTreeSet::new(), usize::MAX);
        loop {
            let last = members[members.len() - 1];
            if self.uses.is_output(self.result(last)) || self.node(last).names_state() || members.len() == MAX_NODES {
                break;
            }
            waiting.extend(self.users_of(last));
            deadline = deadline.min(self.deadlines[last]);
            let Some(next) = waiting.pop_first() else { break };
            let inside = |value: &Value| self.graph.producer_index(*value).is_some_and(|node| members.contains(&node));
            if next >= deadline
                || !may_enter(next)
                || !(self.follows(self.node(anchor), self.node(next), inside) || also(self.node(next)))
            {
                break;
            }
            members.push(next);
            if waiting.is_empty() {
                closed = members.len();
            }
        }
        members.truncate(closed);
        members
    }

    /// The input of a matmul with weights, and what else must agree for two of them to share a kernel.
    fn kinship(&self, anchor: usize) -> Option<Kinship<'a>> {
        let node = self.node(anchor);
        let experts = || Some((*node.operands().get(2)?, &self.graph.ty(node.operands()[1]).shape()[0]));
        (is_linear(self.graph, node) || is_routed(self.graph, node)).then(|| (node.operands()[0], node.op(), experts()))
    }

    fn deadline(&self, members: &[usize]) -> usize {
        members.iter().map(|&member| self.deadlines[member]).min().unwrap_or(usize::MAX)
    }

    /// Starts a candidate of `members`, the last of which it writes.
    fn propose(&mut self, template: Template, anchors: Vec<usize>, members: &[usize]) -> &mut Group {
        let group = Group::new(template, anchors, Sink::of(self.graph, members[members.len() - 1]));
        let candidate = Candidate { group, deadline: self.deadline(members) };
        members.iter().for_each(|&member| self.owner[member] = Some(self.candidates.len()));
        &mut self.candidates.push_mut(None).insert(candidate).group
    }

    /// The first branch writes `y`, and the second is the state that the scan updates in place.
    fn recurrence(&mut self, scan: usize) {
        if self.node(scan).op().is_recurrence() {
            let state = Branch { anchors: vec![], sink: Sink::Fill(scan + 1, self.node(scan).operands()[0]) };
            self.propose(Template::Recurrence, vec![scan], &[scan + 1, scan]).branches.push(state);
        }
    }

    /// Its epilogue is at most a cast, since anything more might be a step of another attention.
    fn attention(&mut self, last: usize) {
        let Some(plain) = plain_attention(self.graph, &self.uses, last) else { return };
        let is_cast = |node: usize| matches!(self.node(node).op(), Op::Cast(flowg_ir::DType::F16));
        let members = [
            &[plain.scores, plain.softmax],
            &plain.steps[..],
            plain.guard.as_slice().as_flattened(),
            &self.epilogue(last, is_cast, |_| false),
        ]
        .concat();
        let template = Template::for_plain_attention(self.graph, self.node(last), self.target);
        self.propose(template, vec![last], &members).attention = Some(plain);
    }

    /// Joins reductions along the last axis whose results spread back over their rows, as in a softmax or a layer norm.
    fn row(&mut self, first: usize) {
        let (&Op::Reduce { axis, .. }, None) = (self.node(first).op(), self.owner[first]) else { return };
        let shape_before = |node: &Node| self.graph.ty(node.operands()[0]).shape();
        let full = shape_before(self.node(first));
        let spreads = |node: &Node| {
            matches!(node.op(), Op::Broadcast(to) if to == full)
                && *shape_before(node) == [&full[..axis], &[1.into()]].concat()
        };
        let folds =
            |node: &Node| matches!(*node.op(), Op::Reduce { axis: a, .. } if a == axis) && shape_before(node) == full;
        if axis + 1 != full.len() || full[axis].as_const() > Some(LONGEST_ROW) {
            return;
        }
        let members = self.epilogue(first, |node| self.owner[node].is_none(), |node| spreads(node) || folds(node));
        if members.iter().any(|&member| spreads(self.node(member))) {
            let anchors = members.iter().copied().filter(|&member| folds(self.node(member))).collect();
            self.propose(Template::Reduce, anchors, &members);
        }
    }

    fn anchor(&mut self, anchor: usize) {
        let template = Template::anchored_by(self.graph, self.node(anchor), self.target);
        let Some(template) = template.filter(|_| self.owner[anchor].is_none()) else { return };
        if template.writes_all_results() {
            self.propose(template, vec![anchor], &[anchor]);
            return;
        }

        // Two matmuls whose results meet element by element, as a gate and what it gates, become one branch.
        let is_twin = |candidate: usize| {
            let anchors =
                self.candidates[candidate].as_ref().map_or(&[][..], |candidate| &candidate.group.branches[0].anchors);
            matches!(*anchors, [other] if self.kinship(other).is_some() && self.kinship(other) == self.kinship(anchor)
                && self.graph.ty(self.result(other)) == self.graph.ty(self.result(anchor)))
        };
        let shared = self.epilogue(anchor, |node| self.owner[node].is_none_or(is_twin), |_| false);
        let last = shared[shared.len() - 1];
        if let Some(twin) = self.owner[last]
            && shared.iter().all(|&member| self.owner[member].is_none_or(|owner| owner == twin))
            && self.candidates[twin].as_ref().is_some_and(|candidate| candidate.position() == last)
        {
            let deadline = self.deadline(&shared);
            let candidate = self.candidates[twin].as_mut().expect("checked above");
            candidate.group.branches[0].anchors.insert(0, anchor);
            candidate.deadline = candidate.deadline.min(deadline);
            return shared.iter().for_each(|&member| self.owner[member] = Some(twin));
        }

        self.propose(template, vec![anchor], &self.epilogue(anchor, |node| self.owner[node].is_none(), |_| false));
    }

    /// Whether no group that reads `value` runs until after the node `position`. Views do not read, but pass it on.
    fn unread_until(&self, value: Value, position: usize) -> bool {
        let mut values = vec![value];
        while let Some(value) = values.pop() {
            for &user in self.uses.users(value).iter().filter(|&&user| user <= position) {
                match self.owner[user] {
                    None if self.uses.is_view(self.node(user)) && self.deadlines[user] == usize::MAX => {
                        values.push(self.result(user))
                    }
                    Some(candidate)
                        if self.candidates[candidate]
                            .as_ref()
                            .is_some_and(|candidate| candidate.position() > position) => {}
                    _ => return false,
                }
            }
        }
        true
    }

    /// Merges matmuls of one input, as those for queries, keys and values, if nothing needs one before the last.
    fn merge_siblings(&mut self) {
        let mut order: Vec<_> = (0..self.candidates.len()).collect();
        order.sort_by_key(|&candidate| self.candidates[candidate].as_ref().map(Candidate::position));
        let mut latest = HashMap::new();
        for number in order {
            let Some(candidate) = &self.candidates[number] else { continue };
            let (anchors, position) = (&candidate.group.branches[0].anchors, candidate.position());
            let Some(kinship) = self.kinship(anchors[0]) else { continue };
            let Some(earlier) = latest.insert((kinship, anchors.len()), number) else { continue };
            let can_wait = |Candidate { group, deadline }: &Candidate| {
                group.branches.len() < MAX_BRANCHES
                    && position < *deadline
                    && group
                        .branches
                        .iter()
                        .all(|branch| self.unread_until(branch.sink.destination(self.graph), position))
            };
            if !self.candidates[earlier].as_ref().is_some_and(can_wait) {
                continue;
            }
            let mut merged = self.candidates[earlier].take().expect("checked above");
            let candidate = self.candidates[number].take().expect("checked above");
            merged.group.branches.extend(candidate.group.branches);
            merged.deadline = merged.deadline.min(candidate.deadline);
            self.candidates[number] = Some(merged);
        }
    }

    fn fold_norms(&mut self) {
        for number in 0..self.candidates.len() {
            let Some(Candidate { group, .. }) = &self.candidates[number] else { continue };
            let anchors: Vec<_> = group.branches.iter().flat_map(|branch| branch.anchors.clone()).collect();
            let Some(&input) = self.node(anchors[0]).operands().first() else { continue };
            let Some(norm) = self.graph.producer_index(input).filter(|_| group.template == Template::Matvec) else {
                continue;
            };
            if matches!(self.node(norm).op(), Op::RmsNorm(_))
                && is_linear(self.graph, self.node(anchors[0]))
                && self.graph.ty(input).dtype() == flowg_ir::DType::F32
                && self.deadlines[norm] == usize::MAX
                && !self.uses.is_output(input)
                && self.users_of(norm).iter().all(|user| anchors.contains(user))
            {
                self.candidates[self.owner[norm].expect("a norm is an anchor")] = None;
                self.candidates[number].as_mut().expect("checked above").group.norm = Some(norm);
            }
        }
    }
}
