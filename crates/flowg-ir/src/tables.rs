//! Numbering of what a module shares by reference, for the stored formats.

use std::collections::HashMap;
use std::sync::Arc;

use crate::{Body, Codec, CustomOp, FunctionGraph, Module, Node, Op, Value};

/// What an operation names by a number, which counts from 0 for each kind.
#[derive(Clone, Copy)]
pub(crate) enum Shared<'m> {
    Custom(usize, &'m CustomOp),
    Body(usize, &'m Body),
}

/// What a reader has met so far.
#[derive(Default)]
pub(crate) struct Declared {
    pub customs: Vec<Arc<CustomOp>>,
    pub bodies: Vec<Body>,
}

/// The distinct codecs, custom operations and bodies of a module, each after those that it uses.
#[derive(Default)]
pub(crate) struct Tables<'m> {
    pub codecs: Vec<&'m Codec>,
    /// For each constant, its position in `codecs`.
    pub codec_of: Vec<Option<usize>>,
    pub shared: Vec<Shared<'m>>,
    custom_index: HashMap<*const CustomOp, usize>,
    body_index: HashMap<&'m Body, usize>,
}

impl<'m> Tables<'m> {
    pub(crate) fn new(module: &'m Module) -> Self {
        let mut tables = Self::default();
        let (mut by_address, mut by_value) = (HashMap::new(), HashMap::new());
        for constant in module.constants() {
            let index = constant.codec().map(|codec| {
                *by_address.entry(Arc::as_ptr(codec)).or_insert_with(|| {
                    *by_value.entry(codec).or_insert_with(|| {
                        tables.codecs.push(codec);
                        tables.codecs.len() - 1
                    })
                })
            });
            tables.codec_of.push(index);
        }
        module.functions().iter().for_each(|function| tables.visit(function));
        tables
    }

    fn visit(&mut self, function: &'m FunctionGraph) {
        for node in function.nodes() {
            if let Op::Custom(custom) = node.op()
                && !self.custom_index.contains_key(&Arc::as_ptr(custom))
            {
                custom.body().into_iter().for_each(|body| self.visit(body));
                self.shared.push(Shared::Custom(self.custom_index.len(), custom));
                self.custom_index.insert(Arc::as_ptr(custom), self.custom_index.len());
            }
            for body in node.op().bodies() {
                if !self.body_index.contains_key(body) {
                    self.visit(body);
                    self.shared.push(Shared::Body(self.body_index.len(), body));
                    self.body_index.insert(body, self.body_index.len());
                }
            }
        }
    }

    pub(crate) fn body(&self, body: &Body) -> usize {
        self.body_index[body]
    }

    pub(crate) fn custom(&self, custom: &Arc<CustomOp>) -> usize {
        self.custom_index[&Arc::as_ptr(custom)]
    }
}

/// A step that defines values.
pub(crate) enum Definition<'f> {
    Input(&'f str, Value),
    Node(&'f Node),
}

/// Inputs and nodes in the order that they were built in, so that rebuilding numbers values alike.
pub(crate) fn definitions(function: &FunctionGraph) -> Vec<Definition<'_>> {
    let mut inputs = function.inputs().iter().peekable();
    let mut steps = Vec::new();
    for node in function.nodes() {
        while let Some((name, value)) =
            inputs.next_if(|(_, value)| node.results().first().is_some_and(|first| value < first))
        {
            steps.push(Definition::Input(name, *value));
        }
        steps.push(Definition::Node(node));
    }
    steps.extend(inputs.map(|(name, value)| Definition::Input(name, *value)));
    steps
}
