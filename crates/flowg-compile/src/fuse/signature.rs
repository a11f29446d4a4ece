//! What a group computes, apart from which buffers it does so on. Groups with equal signatures share a kernel.

use std::hash::{DefaultHasher, Hash, Hasher};

use flowg_ir::{Combiner, FunctionGraph, Op, Type, Value};
use foldhash::HashMap;

use super::{Group, Sink, Storage};
use crate::Target;
use crate::claims::{Template, result_of};
use crate::weights::Layout;

/// A group's expressions in postfix order.
pub(crate) type Signature = Vec<Token>;

/// How a stored value lies in its buffer.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Form {
    /// Element after element.
    Dense(Storage),
    /// As a matrix of weights.
    Packed(Layout),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Token {
    /// With [`Group::input_fits`].
    Template(Template, bool),
    Read(Type, Form),
    /// What the buffer that is written holds before.
    Replaced(Type),
    Compute(Op, usize),
    /// The value that the token at this position gave.
    Again(usize),
    Write(Type, Form, Option<Combiner>),
}

/// A walk from a group's sinks back to the buffers that it reads.
pub(crate) struct Survey {
    pub(crate) signature: Signature,
    /// The stored values that the group reads, in the order of its arguments.
    pub(crate) reads: Vec<Value>,
    /// The nodes that it computes, in program order.
    pub(crate) nodes: Vec<usize>,
}

struct Walk<'a, L> {
    graph: &'a FunctionGraph,
    stored: &'a [bool],
    form: L,
    seen: HashMap<Value, usize>,
    replaced: Option<Value>,
    survey: Survey,
}

impl Survey {
    /// Names the kernel, and to within a factor of two the sizes of what it reads.
    pub(crate) fn key(&self, target: &Target) -> String {
        let mut hasher = DefaultHasher::new();
        (env!("CARGO_PKG_VERSION"), &self.signature, target.subgroup, target.integer_dot).hash(&mut hasher);
        for token in &self.signature {
            if let Token::Read(ty, Form::Dense(_)) = token {
                // The first axis is the one that varies from job to job; a cache's length does not shape a kernel.
                ty.shape().first().map(|dim| target.guess(dim).checked_ilog2()).hash(&mut hasher);
            }
        }
        format!("{:016x}", hasher.finish())
    }

    /// Whether the group also reads the buffer that it writes.
    pub(crate) fn reads_replaced(&self) -> bool {
        self.signature.iter().any(|token| matches!(token, Token::Replaced(_)))
    }

    pub(crate) fn of(graph: &FunctionGraph, stored: &[bool], group: &Group, form: impl Fn(Value) -> Form) -> Self {
        let signature = vec![Token::Template(group.template, group.input_fits)];
        let survey = Self { signature, reads: vec![], nodes: vec![] };
        let mut walk = Walk { graph, stored, form, seen: HashMap::default(), replaced: None, survey };
        for branch in &group.branches {
            // In their own order, which the order of the epilogue's operands need not be.
            branch.anchors.iter().for_each(|&anchor| walk.compute(anchor));
            let (node, destination) = (branch.sink.node(), branch.sink.destination(graph));
            let combiner = match branch.sink {
                Sink::Fill(_, source) if source == destination && !branch.anchors.contains(&node) => {
                    walk.compute(node);
                    None
                }
                Sink::Fill(_, source) => {
                    walk.replaced = group.replaced(graph);
                    walk.value(source);
                    None
                }
                Sink::Scatter(_, combiner) => {
                    graph.nodes()[node].operands()[1..].iter().for_each(|&operand| walk.value(operand));
                    Some(combiner)
                }
            };
            walk.survey.signature.push(Token::Write(graph.ty(destination).clone(), (walk.form)(destination), combiner));
            walk.survey.nodes.push(node);
        }
        walk.survey.nodes.sort_unstable();
        walk.survey.nodes.dedup();
        walk.survey
    }
}

impl<L: Fn(Value) -> Form> Walk<'_, L> {
    fn push(&mut self, value: Value, token: Token) {
        self.seen.insert(value, self.survey.signature.len());
        self.survey.signature.push(token);
    }

    fn value(&mut self, value: Value) {
        if let Some(&position) = self.seen.get(&value) {
            self.survey.signature.push(Token::Again(position));
        } else if self.replaced == Some(value) {
            self.push(value, Token::Replaced(self.graph.ty(value).clone()));
        } else if self.stored[value.index()] {
            self.survey.reads.push(value);
            self.push(value, Token::Read(self.graph.ty(value).clone(), (self.form)(value)));
        } else {
            self.compute(self.graph.producer_index(value).expect("inputs are stored"));
        }
    }

    fn compute(&mut self, number: usize) {
        let node = &self.graph.nodes()[number];
        // A map's targets lie in the buffers that it writes.
        let targets = if let Op::Map { targets, .. } = node.op() { *targets } else { 0 };
        node.operands()[targets..].iter().for_each(|&operand| self.value(operand));
        self.survey.nodes.push(number);
        self.push(result_of(node), Token::Compute(node.op().clone(), node.operands().len()));
    }
}
