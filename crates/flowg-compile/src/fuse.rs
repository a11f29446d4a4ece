//! Cuts a simplified function into groups, one dispatch each.
//!
//! A value is either *stored* in a buffer or recomputed, as an expression, inside each group that reads it. A group is
//! built around *anchors*, the nodes that need a template's loops. What follows an anchor element by element joins it as
//! its epilogue. Products of one input with several weights then merge, and a norm of that input may join them too.

use std::collections::{BTreeSet, HashMap};

use flowg_ir::{Combiner, FunctionGraph, Node, Op, Value};

use crate::Target;
use crate::simplify::{names_state, updates_state};
use crate::templates::{Template, is_linear};

/// The most nodes in an epilogue, and the most in an expression that is recomputed.
const MAX_NODES: usize = 48;
/// The most branches in a group.
const MAX_BRANCHES: usize = 4;

/// One dispatch. Nodes are named by their positions in the function.
#[derive(Clone, Debug)]
pub(crate) struct Group {
    pub(crate) template: Template,
    /// Each has workgroups of its own.
    pub(crate) branches: Vec<Branch>,
    /// The norm that gives every branch its input.
    pub(crate) norm: Option<usize>,
}

/// Anchors whose results have one shape, and what is written from them.
#[derive(Clone, Debug)]
pub(crate) struct Branch {
    pub(crate) anchors: Vec<usize>,
    pub(crate) sink: Sink,
}

/// How a node's buffer is written.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Sink {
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
            _ => Self::Fill(number, node.results()[0]),
        }
    }

    pub(crate) fn node(self) -> usize {
        let (Self::Fill(node, _) | Self::Scatter(node, _)) = self;
        node
    }

    /// The value whose elements are written.
    pub(crate) fn source(self, graph: &FunctionGraph) -> Value {
        match self {
            Self::Fill(_, source) => source,
            Self::Scatter(node, _) => graph.nodes()[node].operands()[1],
        }
    }

    /// The value whose buffer they are written to.
    pub(crate) fn destination(self, graph: &FunctionGraph) -> Value {
        graph.nodes()[self.node()].results()[0]
    }
}

/// The groups, in an order in which they can run, and for each value whether it lies in a buffer.
pub(crate) fn fuse(graph: &FunctionGraph, target: &Target) -> (Vec<Group>, Vec<bool>) {
    let mut fusion = Fusion::new(graph, target);
    // Later anchors first, so that a node which follows two joins the one that it has to wait for.
    (0..graph.nodes().len()).rev().for_each(|number| fusion.anchor(number));
    fusion.merge_siblings();
    fusion.fold_norms();
    fusion.store_the_rest()
}

/// A group being formed.
struct Draft {
    group: Group,
    /// It runs in the place of its last node, which must come before this one.
    deadline: usize,
}

impl Draft {
    fn position(&self) -> usize {
        self.group.branches.iter().map(|branch| branch.sink.node()).max().expect("a group has a branch")
    }
}

struct Fusion<'a> {
    graph: &'a FunctionGraph,
    target: &'a Target,
    /// For each value, the nodes that take it.
    users: Vec<Vec<usize>>,
    is_output: Vec<bool>,
    /// For each node that reads a state version, the node that replaces that version.
    deadlines: Vec<usize>,
    /// For each node, the draft that computes it.
    owner: Vec<Option<usize>>,
    drafts: Vec<Option<Draft>>,
}

fn is_elementwise(op: &Op) -> bool {
    matches!(op, Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Select | Op::Cast(_) | Op::Bitcast(_) | Op::Silu)
}

fn is_view(op: &Op) -> bool {
    matches!(op, Op::Reshape(_) | Op::Broadcast(_) | Op::Transpose(_) | Op::Slice { .. })
}

impl<'a> Fusion<'a> {
    fn new(graph: &'a FunctionGraph, target: &'a Target) -> Self {
        let mut users = vec![vec![]; graph.value_count()];
        for (number, node) in graph.nodes().iter().enumerate() {
            node.operands().iter().for_each(|operand| users[operand.index()].push(number));
        }
        users.iter_mut().for_each(Vec::dedup);
        let mut deadlines = vec![usize::MAX; graph.nodes().len()];
        for (number, node) in graph.nodes().iter().enumerate().filter(|(_, node)| updates_state(node)) {
            for &reader in users[node.operands()[0].index()].iter().filter(|&&reader| reader != number) {
                deadlines[reader] = deadlines[reader].min(number);
            }
        }
        let mut is_output = vec![false; graph.value_count()];
        graph.outputs().iter().for_each(|(_, value)| is_output[value.index()] = true);
        Self { graph, target, users, is_output, deadlines, owner: vec![None; graph.nodes().len()], drafts: vec![] }
    }

    fn node(&self, number: usize) -> &'a Node {
        &self.graph.nodes()[number]
    }

    fn result(&self, number: usize) -> Value {
        self.node(number).results()[0]
    }

    fn users_of(&self, number: usize) -> &[usize] {
        &self.users[self.result(number).index()]
    }

    /// Whether `node` needs, of the values that `inside` accepts, only the elements that a thread of `anchor` holds.
    fn follows(&self, anchor: &Node, node: &Node, inside: impl Fn(&Value) -> bool) -> bool {
        let only = |operand: usize| node.operands().iter().enumerate().all(|(i, value)| i == operand || !inside(value));
        let even = |value: Value| {
            self.graph.ty(value).shape().last().and_then(|dim| dim.as_const()).is_some_and(|n| n % 2 == 0)
        };
        match node.op() {
            Op::Reshape(_) => true,
            Op::Scatter(_) | Op::Assign => updates_state(node) && only(1),
            Op::Rope { interleaved: true } => {
                matches!(anchor.op(), Op::MatMul { .. })
                    && even(anchor.results()[0])
                    && even(node.operands()[0])
                    && only(0)
            }
            op => is_elementwise(op),
        }
    }

    /// The longest epilogue from which a single value leaves, with the anchor first. It may lead into another draft.
    fn epilogue(&self, anchor: usize, may_enter: impl Fn(usize) -> bool) -> Vec<usize> {
        let (mut members, mut closed) = (vec![anchor], 1);
        let (mut waiting, mut deadline) = (BTreeSet::new(), usize::MAX);
        loop {
            let last = members[members.len() - 1];
            if self.is_output[self.result(last).index()] || names_state(self.node(last)) || members.len() == MAX_NODES {
                break;
            }
            waiting.extend(self.users_of(last));
            deadline = deadline.min(self.deadlines[last]);
            let Some(next) = waiting.pop_first() else { break };
            let inside = |value: &Value| self.graph.producer_index(*value).is_some_and(|node| members.contains(&node));
            if next >= deadline || !may_enter(next) || !self.follows(self.node(anchor), self.node(next), inside) {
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

    /// The input of a product with weights, and what else must agree for two of them to share a kernel.
    fn kinship(&self, anchor: usize) -> Option<(Value, &'a Op)> {
        let node = self.node(anchor);
        is_linear(self.graph, node).then(|| (node.operands()[0], node.op()))
    }

    fn anchor(&mut self, anchor: usize) {
        let Some(template) = Template::anchored_by(self.graph, self.node(anchor), self.target) else { return };
        let deadline =
            |members: &[usize]| members.iter().map(|&member| self.deadlines[member]).min().unwrap_or(usize::MAX);

        // Two products whose results meet element by element, as a gate and what it gates, become one branch.
        let is_twin = |draft: usize| {
            let anchors = self.drafts[draft].as_ref().map_or(&[][..], |draft| &draft.group.branches[0].anchors);
            matches!(*anchors, [other] if self.kinship(other).is_some() && self.kinship(other) == self.kinship(anchor)
                && self.graph.ty(self.result(other)) == self.graph.ty(self.result(anchor)))
        };
        let shared = self.epilogue(anchor, |node| self.owner[node].is_none_or(is_twin));
        let last = shared[shared.len() - 1];
        if let Some(twin) = self.owner[last]
            && shared.iter().all(|&member| self.owner[member].is_none_or(|owner| owner == twin))
            && self.drafts[twin].as_ref().is_some_and(|draft| draft.position() == last)
        {
            let deadline = deadline(&shared);
            let draft = self.drafts[twin].as_mut().expect("checked above");
            draft.group.branches[0].anchors.insert(0, anchor);
            draft.deadline = draft.deadline.min(deadline);
            return shared.iter().for_each(|&member| self.owner[member] = Some(twin));
        }

        let members = self.epilogue(anchor, |node| self.owner[node].is_none());
        let branch = Branch { anchors: vec![anchor], sink: Sink::of(self.graph, members[members.len() - 1]) };
        let draft =
            Draft { group: Group { template, branches: vec![branch], norm: None }, deadline: deadline(&members) };
        members.iter().for_each(|&member| self.owner[member] = Some(self.drafts.len()));
        self.drafts.push(Some(draft));
    }

    /// Merges products of one input, as those for queries, keys and values, if nothing needs one before the last.
    fn merge_siblings(&mut self) {
        let mut order: Vec<_> = (0..self.drafts.len()).collect();
        order.sort_by_key(|&draft| self.drafts[draft].as_ref().map(Draft::position));
        let mut latest = HashMap::new();
        for number in order {
            let Some(draft) = &self.drafts[number] else { continue };
            let (anchors, position) = (&draft.group.branches[0].anchors, draft.position());
            let Some(kinship) = self.kinship(anchors[0]) else { continue };
            let Some(earlier) = latest.insert((kinship, anchors.len()), number) else { continue };
            let can_wait = |earlier: &mut Draft| {
                let mut users = earlier
                    .group
                    .branches
                    .iter()
                    .flat_map(|branch| &self.users[branch.sink.destination(self.graph).index()]);
                earlier.group.branches.len() < MAX_BRANCHES
                    && position < earlier.deadline
                    && users.all(|&user| user > position)
            };
            let Some(mut merged) = self.drafts[earlier].take_if(can_wait) else { continue };
            let draft = self.drafts[number].take().expect("checked above");
            merged.group.branches.extend(draft.group.branches);
            merged.deadline = merged.deadline.min(draft.deadline);
            self.drafts[number] = Some(merged);
        }
    }

    fn fold_norms(&mut self) {
        for number in 0..self.drafts.len() {
            let Some(Draft { group, .. }) = &self.drafts[number] else { continue };
            let anchors: Vec<_> = group.branches.iter().flat_map(|branch| branch.anchors.clone()).collect();
            let input = self.node(anchors[0]).operands()[0];
            let Some(norm) = self.graph.producer_index(input).filter(|_| group.template == Template::Matvec) else {
                continue;
            };
            if matches!(self.node(norm).op(), Op::RmsNorm { .. })
                && self.graph.ty(input).dtype() == flowg_ir::DType::F32
                && self.deadlines[norm] == usize::MAX
                && !self.is_output[input.index()]
                && self.users_of(norm).iter().all(|user| anchors.contains(user))
            {
                self.drafts[self.owner[norm].expect("a norm is an anchor")] = None;
                self.drafts[number].as_mut().expect("checked above").group.norm = Some(norm);
            }
        }
    }

    /// Whether `user` reads elements of `value` so often that computing them each time would be wasteful.
    fn rereads(&self, user: &Node, value: Value) -> bool {
        match user.op() {
            Op::MatMul { .. } | Op::CachedAttention { .. } | Op::Broadcast(_) => true,
            Op::Rope { .. } | Op::RmsNorm { .. } => user.operands()[1..].contains(&value),
            _ => false,
        }
    }

    /// Decides which of the nodes outside groups are stored, and gives those a group each.
    fn store_the_rest(self) -> (Vec<Group>, Vec<bool>) {
        let nodes = self.graph.nodes();
        // How often each element of a node's result is read, seen through views: once, or more.
        let mut reads = vec![0usize; nodes.len()];
        for number in (0..nodes.len()).rev() {
            let count = |&user: &usize| {
                let passes_on = is_view(nodes[user].op()) && self.owner[user].is_none();
                if self.rereads(&nodes[user], self.result(number)) {
                    2
                } else if passes_on {
                    reads[user].max(1)
                } else {
                    1
                }
            };
            reads[number] = self.users_of(number).iter().map(count).sum::<usize>().min(2);
        }

        let mut stored = vec![true; self.graph.value_count()];
        let mut sizes = vec![0; self.graph.value_count()];
        let mut groups: Vec<_> =
            self.drafts.iter().flatten().map(|draft| (draft.position(), draft.group.clone())).collect();
        for (number, node) in nodes.iter().enumerate() {
            let result = self.result(number).index();
            if self.owner[number].is_some() || matches!(node.op(), Op::Constant(_) | Op::State(_)) {
                stored[result] = self.owner[number].is_none();
                continue;
            }
            let size = 1 + node.operands().iter().map(|operand| sizes[operand.index()]).sum::<usize>();
            let cheap = is_view(node.op()) || node.operands().is_empty();
            stored[result] = self.is_output[result]
                || matches!(node.op(), Op::Scatter(_) | Op::Assign)
                || self.deadlines[number] != usize::MAX
                || size > MAX_NODES
                || reads[number] > 1 && !cheap;
            if !stored[result] {
                sizes[result] = size;
                continue;
            }
            let map = |sink| {
                (
                    number,
                    Group { template: Template::Map, branches: vec![Branch { anchors: vec![], sink }], norm: None },
                )
            };
            if matches!(node.op(), Op::Scatter(_)) && !updates_state(node) {
                groups.push(map(Sink::Fill(number, node.operands()[0])));
            }
            groups.push(map(Sink::of(self.graph, number)));
        }
        groups.sort_by_key(|(position, _)| *position);
        for branch in groups.iter().flat_map(|(_, group)| &group.branches) {
            stored[branch.sink.destination(self.graph).index()] = true;
        }
        (groups.into_iter().map(|(_, group)| group).collect(), stored)
    }
}
