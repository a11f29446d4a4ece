//! The text of one kernel: its lines, its parameters, and arithmetic on indices.
//!
//! Every expression is a tile or a number, and they broadcast together. Loads are masked by their buffer's length, so
//! an index may be anything in the parts of a tile that are not used.

use std::collections::{BTreeSet, HashMap};

use flowg_compile::schedule::{Block, Task};
use flowg_ir::{Dim, FunctionGraph, Module, Value};

use crate::Error;

/// What a pointer parameter is given.
#[derive(PartialEq)]
pub(super) enum Pointer {
    Buffer(usize),
    Table(Vec<u8>),
}

pub(super) struct Written {
    /// All that follows the kernel's name.
    pub(super) code: String,
    pub(super) pointers: Vec<Pointer>,
    pub(super) sizes: Vec<Dim>,
    /// What its 32-bit indices count up to.
    pub(super) counts: BTreeSet<Dim>,
}

pub(super) struct Kernel<'a> {
    pub(super) module: &'a Module,
    pub(super) graph: &'a FunctionGraph,
    pub(super) block: &'a Block,
    pub(super) task: &'a Task,
    /// The tiles that a template has computed, which stand for their values at whatever index.
    pub(super) held: HashMap<Value, String>,
    pub(super) refusal: Option<Error>,
    /// For each open scope, the names of what it has computed.
    scopes: Vec<HashMap<String, String>>,
    names: usize,
    written: Written,
}

pub(super) fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn position<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}

impl<'a> Kernel<'a> {
    pub(super) fn new(module: &'a Module, block: &'a Block, task: &'a Task) -> Self {
        let written = Written { code: String::new(), pointers: vec![], sizes: vec![], counts: BTreeSet::new() };
        let (graph, held, scopes) = (&block.graph, HashMap::new(), vec![HashMap::new()]);
        Self { module, graph, block, task, held, refusal: None, scopes, names: 0, written }
    }

    pub(super) fn finish(mut self) -> Result<Written, Error> {
        let pointers = (0..self.written.pointers.len()).map(|index| format!("p{index}"));
        let parameters = list(pointers.chain((0..self.written.sizes.len()).map(|index| format!("n{index}"))));
        self.written.code.insert_str(0, &format!("({parameters}):\n"));
        self.refusal.map_or(Ok(self.written), Err)
    }

    pub(super) fn shape(&self, value: Value) -> &'a [Dim] {
        self.graph.ty(value).shape()
    }

    pub(super) fn line(&mut self, text: &str) {
        self.written.code.extend(std::iter::repeat_n("    ", self.scopes.len()).chain([text, "\n"]));
    }

    fn fresh(&mut self) -> String {
        self.names += 1;
        format!("v{}", self.names)
    }

    /// A name of its own, which may be assigned again.
    pub(super) fn variable(&mut self, expression: &str) -> String {
        let name = self.fresh();
        self.line(&format!("{name} = {expression}"));
        name
    }

    /// What `compute` gives, unless an open scope already has it under this key.
    pub(super) fn once(&mut self, key: String, compute: impl FnOnce(&mut Self) -> String) -> String {
        if let Some(name) = self.scopes.iter().find_map(|scope| scope.get(&key)) {
            return name.clone();
        }
        let name = compute(self);
        self.scopes.last_mut().expect("a scope is open").insert(key, name.clone());
        name
    }

    /// A name for an expression over names that never change.
    pub(super) fn val(&mut self, expression: String) -> String {
        self.once(expression.clone(), |k| k.variable(&expression))
    }

    /// An index as a tile, of one element if it was a number. Triton's interpreter mistypes a comparison of numbers.
    pub(super) fn tile(&mut self, index: &str) -> String {
        self.val(format!("{index} + tl.zeros([1], tl.int32)"))
    }

    pub(super) fn scope(&mut self, head: &str, body: impl FnOnce(&mut Self)) {
        self.line(head);
        self.scopes.push(HashMap::new());
        body(self);
        self.scopes.pop();
    }

    /// Hands `body` the start of each `step` elements below `end`.
    pub(super) fn repeat(&mut self, end: &str, step: i64, body: impl FnOnce(&mut Self, &str)) {
        let start = self.fresh();
        self.scope(&format!("for {start} in range(0, {end}, {step}):"), |k| body(k, &start));
    }

    pub(super) fn dim(&mut self, dim: &Dim) -> String {
        dim.as_const()
            .map_or_else(|| format!("n{}", position(&mut self.written.sizes, dim.clone())), |value| value.to_string())
    }

    /// The number of elements of a shape, for an index that runs over all of them.
    pub(super) fn count(&mut self, shape: &[Dim]) -> String {
        let count: Dim = shape.iter().product();
        // Tiles reach past the end.
        self.written.counts.insert(&count + (1 << 16));
        self.dim(&count)
    }

    pub(super) fn pointer(&mut self, pointer: Pointer, element: &str) -> String {
        let parameter = position(&mut self.written.pointers, pointer);
        self.val(format!("p{parameter}.to(tl.pointer_type(tl.{element}))"))
    }

    pub(super) fn flatten(&mut self, shape: &[Dim], index: &[String]) -> String {
        let mut axes = shape.iter().zip(index).filter(|(dim, _)| dim.as_const() != Some(1));
        let Some((_, first)) = axes.next() else { return "0".into() };
        axes.fold(first.clone(), |flat, (dim, i)| {
            let length = self.dim(dim);
            self.val(format!("{flat} * {length} + {i}"))
        })
    }

    pub(super) fn unflatten(&mut self, shape: &[Dim], flat: &str) -> Vec<String> {
        let (mut index, mut rest) = (vec!["0".to_owned(); shape.len()], flat.to_owned());
        let axes: Vec<_> = (0..shape.len()).filter(|&axis| shape[axis].as_const() != Some(1)).collect();
        let Some((&first, later)) = axes.split_first() else { return index };
        for &axis in later.iter().rev() {
            let length = self.dim(&shape[axis].maximum(&1.into()));
            index[axis] = self.val(format!("{rest} % {length}"));
            rest = self.val(format!("{rest} // {length}"));
        }
        index[first] = rest;
        index
    }

    /// The same element's index in another shape. Runs of axes that hold the same elements are converted apart, so
    /// that the indices of a tile's rows and of its columns mix only where they must.
    pub(super) fn reshape(&mut self, from: &[Dim], index: &[String], to: &[Dim]) -> Vec<String> {
        let elements = |shape: &[Dim]| shape.iter().product::<Dim>();
        let mut cuts = (1..=from.len()).flat_map(|i| (1..=to.len()).map(move |j| (i, j)));
        let is_cut = |&(i, j): &(usize, usize)| {
            elements(&from[..i]) == elements(&to[..j]) && elements(&from[i..]) == elements(&to[j..])
        };
        let (i, j) = cuts.find(is_cut).unwrap_or((from.len(), to.len()));
        if i > 1 || j > 1 {
            self.written.counts.insert(elements(&from[..i]));
        }
        let flat = self.flatten(&from[..i], index);
        let mut result = self.unflatten(&to[..j], &flat);
        if j < to.len() {
            result.extend(self.reshape(&from[i..], &index[i..], &to[j..]));
        }
        result
    }
}
