//! Turns the groups of a block into phases, once the sizes are known.

mod attention;
mod each;
mod formula;
mod lines;
mod matmul;
mod order;
mod values;

use std::collections::HashMap;
use std::ops::Range;

use flowg_compile::schedule::{Block, Branch, Group, Sink, Task, result_of};
use flowg_ir::{BinaryOp, Bindings, Combiner, CompareOp, DType, Module, Node, Op, ReduceOp, Value};

use crate::Error;
use crate::expr::{Expr, Function, Source, register};
use crate::memory::{LINE, Place};
use crate::phases::each::Clock;
use crate::phases::fold::Passes;
use crate::phases::recurrence::Recurrence;
use crate::phases::write::{Fill, Scatter};
use crate::pool::{Phase, Phases};
use crate::simd::Level;
use crate::weights::Panels;

/// What is the same for all blocks of a machine.
pub(crate) struct Setting {
    pub(crate) module: Module,
    pub(crate) level: Level,
    pub(crate) threads: usize,
    /// The repacked form of constants, by their own buffers.
    pub(crate) packed: HashMap<usize, Panels>,
    /// The buffer for what one phase of a group leaves to another.
    pub(crate) temporary: usize,
}

/// A block, ready to run.
pub(crate) struct Prepared {
    pub(crate) phases: Phases,
    /// For each of the block's tasks, its phases and the bytes that it moves.
    pub(crate) steps: Vec<(Range<usize>, u64)>,
    pub(crate) temporary_bytes: usize,
}

struct Preparer<'a> {
    setting: &'a Setting,
    block: &'a Block,
    bindings: &'a Bindings,
    /// By [`Value::index`].
    shapes: Vec<Vec<usize>>,
    phases: Vec<Box<dyn Phase>>,
    /// The rest concerns the group at hand.
    known: HashMap<Value, Expr>,
    temporary_bytes: usize,
    chain: Option<Passes>,
    /// Scatters that wait for the phase that computes their updates.
    scatters: Vec<Box<dyn Phase>>,
}

/// The block's conditions must hold.
pub(crate) fn prepare(setting: &Setting, block: &Block, bindings: &Bindings) -> Result<Prepared, Error> {
    let (graph, mut shapes) = (&block.graph, vec![vec![]; block.graph.value_count()]);
    for &value in graph.inputs().iter().map(|(_, input)| input).chain(graph.nodes().iter().flat_map(Node::results)) {
        shapes[value.index()] = graph.ty(value).eval(bindings)?;
    }
    for node in graph.nodes() {
        if let Op::DimValue(dim, _) | Op::Slice { start: dim, .. } | Op::Pad { before: dim, .. } = node.op() {
            dim.eval(bindings)?;
        } else if let Op::Map { .. } = node.op() {
            let mut outcome = Ok(0);
            node.op().map_dims(|dim| {
                (outcome = std::mem::replace(&mut outcome, Ok(0)).and(dim.eval(bindings)), dim.clone()).1
            });
            outcome?;
        }
    }
    let (phases, known, scatters) = Default::default();
    let mut p = Preparer { setting, block, bindings, shapes, phases, known, temporary_bytes: 0, chain: None, scatters };
    let (mut steps, mut temporary_bytes) = (Vec::new(), 0);
    for task in &block.tasks {
        let first = p.phases.len();
        if task.group.code.is_some() || task.group.branches.iter().any(|branch| p.len(branch.sink.source(graph)) > 0) {
            p.group(&task.group);
        }
        p.phases.append(&mut p.scatters);
        p.known.clear();
        temporary_bytes = temporary_bytes.max(std::mem::take(&mut p.temporary_bytes));
        steps.push((first..p.phases.len(), p.traffic(task)));
    }
    Ok(Prepared { phases: p.phases.into(), steps, temporary_bytes })
}

impl<'a> Preparer<'a> {
    fn node(&self, number: usize) -> &'a Node {
        &self.block.graph.nodes()[number]
    }

    fn dtype(&self, value: Value) -> DType {
        self.block.graph.ty(value).dtype()
    }

    fn shape(&self, value: Value) -> Vec<usize> {
        self.shapes[value.index()].clone()
    }

    fn len(&self, value: Value) -> usize {
        self.shapes[value.index()].iter().product()
    }

    /// The elements in the axes before `axis`, in it, and after it.
    fn around(&self, value: Value, axis: usize) -> [usize; 3] {
        let shape = &self.shapes[value.index()];
        [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
    }

    fn place(&self, value: Value) -> Option<Place> {
        let len = self.len(value) * self.dtype(value).bytes();
        self.block.buffers[value.index()].map(|buffer| Place { buffer, start: 0, len })
    }

    fn packed(&self, value: Value) -> Option<&'a Panels> {
        self.setting.packed.get(&self.block.buffers[value.index()]?)
    }

    fn push(&mut self, phase: impl Phase + 'static) {
        self.phases.push(Box::new(phase));
    }

    /// Memory for so many items of so many bytes, until the end of the group.
    fn temporary(&mut self, count: usize, bytes: usize) -> Place {
        let place =
            Place { buffer: self.setting.temporary, start: self.temporary_bytes, len: count.saturating_mul(bytes) };
        self.temporary_bytes = (place.start.saturating_add(place.len)).min(isize::MAX as usize).next_multiple_of(LINE);
        place
    }

    /// Writes an expression out now.
    fn stage(&mut self, expr: &Expr) -> Place {
        let place = self.temporary(expr.len, expr.dtype.bytes());
        self.push(Fill::new(expr, place, self.setting.threads));
        place
    }

    fn group(&mut self, group: &Group) {
        let branch = &group.branches[0];
        match branch.anchors.first().map(|&anchor| self.node(anchor).op()) {
            None if *self.node(branch.sink.node()).op() == Op::Clock => {
                self.push(Clock(self.place(branch.sink.destination(&self.block.graph)).expect("a sink has a buffer")))
            }
            None => self.finish(branch),
            Some(_) if let Some(code) = &group.code => self.each(self.node(branch.anchors[0]), code),
            Some(Op::CachedAttention(_)) => self.cached_attention(branch),
            Some(_) if let Some(plain) = &group.attention => self.plain_attention(branch, plain),
            Some(Op::MatMul { .. } | Op::ExpertMatMul(_)) => self.matmul(group),
            Some(Op::SelectiveScan | Op::DeltaRule) => self.recurrence(self.node(branch.anchors[0])),
            Some(Op::Scan { .. } | Op::Sorted { .. }) => self.ordered(branch),
            Some(&Op::Sort { axis, .. })
                if self.shape(result_of(self.node(branch.anchors[0])))[axis] > order::SHORT_SORT =>
            {
                self.ordered(branch)
            }
            Some(_) => self.lines(branch),
        }
    }

    fn recurrence(&mut self, node: &Node) {
        let (state, b) = (node.operands()[0], self.shape(node.operands()[3]));
        let mut operands: [_; 5] = std::array::from_fn(|i| self.value(node.operands()[i + 1]));
        operands[4] = operands[4].cast(DType::I64);
        let [state, y] =
            [state, result_of(node)].map(|value| self.place(value).expect("a scan's state and sink have buffers"));
        let sizes = self.shape(node.operands()[0]).try_into().expect("the verifier checks ranks");
        let rate = node.operands().get(6).map(|&rate| Source::new(&self.value(rate)));
        self.push(Recurrence {
            rate,
            operands: operands.each_ref().map(Source::new),
            state,
            y,
            sizes,
            tokens: b[0],
            groups: b[1],
        });
    }

    /// What a branch writes.
    fn written(&mut self, branch: &Branch) -> Expr {
        match branch.sink {
            Sink::Fill(node, source) if source == result_of(self.node(node)) && !self.known.contains_key(&source) => {
                self.compute(self.node(node))
            }
            sink => self.value(sink.source(&self.block.graph)),
        }
    }

    /// What a branch writes, and where a phase that is about to be added must write it.
    fn output(&mut self, branch: &Branch) -> (Expr, Place) {
        let expr = self.written(branch);
        if let Sink::Scatter(node, combiner) = branch.sink {
            let place = self.temporary(expr.len, expr.dtype.bytes());
            self.scatter(self.node(node), combiner, &Expr::memory(expr.dtype, place));
            return (expr, place);
        }
        (expr, self.place(branch.sink.destination(&self.block.graph)).expect("a sink has a buffer"))
    }

    /// Writes a branch whose anchors, if any, are known as expressions.
    fn finish(&mut self, branch: &Branch) {
        if let Sink::Scatter(node, combiner) = branch.sink {
            let updates = self.written(branch);
            return self.scatter(self.node(node), combiner, &updates);
        }
        let (expr, place) = self.output(branch);
        self.push(Fill::new(&expr, place, self.setting.threads));
    }

    fn scatter(&mut self, node: &Node, combiner: Combiner, updates: &Expr) {
        let (target, indices) = (result_of(node), &node.operands()[2..]);
        if updates.len == 0 || self.len(target) == 0 {
            return;
        }
        let (shape, count) = (self.shape(target), self.len(indices[0]));
        let (mut row, mut inside) = (Expr::constant(DType::I64, count, 0), Expr::constant(DType::Bool, count, true));
        for (&index, &len) in indices.iter().zip(&shape) {
            // As an unsigned number, a negative index lies past the end.
            let index = self.value(index).cast(DType::I64);
            let (unsigned, end) = (index.cast(DType::U64), Expr::constant(DType::U64, count, len as i64));
            let below = Expr::apply(Function::Compare(CompareOp::Lt), DType::Bool, &[&unsigned, &end]);
            inside = inside.binary(BinaryOp::And, &below);
            row = row.binary(BinaryOp::Mul, &row.like(len as i64)).binary(BinaryOp::Add, &index);
        }
        let rows = match *indices {
            [only] => self.value(only).cast(DType::I64),
            _ => Expr::apply(Function::Select, DType::I64, &[&inside, &row, &row.like(-1)]),
        };
        let op = match combiner {
            Combiner::Add => Some(ReduceOp::Sum),
            Combiner::Mul => Some(ReduceOp::Product),
            Combiner::Min => Some(ReduceOp::Min),
            Combiner::Max => Some(ReduceOp::Max),
            _ => None,
        };
        let place = self.place(target).expect("a sink has a buffer");
        if let Some(op) = op.filter(|_| updates.len == count && updates.dtype == register(updates.dtype)) {
            let is_plain =
                matches!(*indices, [only] if register(self.dtype(only)) == DType::I32 && shape[0] <= i32::MAX as usize);
            let bins = if is_plain { self.value(indices[0]).cast(DType::I32) } else { rows };
            return self.tally(op, updates, &bins, place);
        }
        self.scatters.push(Box::new(Scatter {
            updates: Source::new(updates),
            rows: Source::new(&rows),
            count,
            width: updates.len / count,
            tasks: Scatter::tasks_for(count, updates.len / count, self.setting.threads),
            combine: op.map(flowg_ir::ReduceOp::step),
            dtype: updates.dtype,
            place,
        }));
    }

    /// The bytes that a task moves. How much it reads of a gather's table or of a KV cache cannot be told in advance.
    fn traffic(&self, task: &Task) -> u64 {
        let (graph, branches) = (&self.block.graph, &task.group.branches);
        let anchors = || branches.iter().flat_map(|branch| &branch.anchors).map(|&anchor| self.node(anchor));
        let dense = |value: Value| (self.len(value) * self.dtype(value).bytes()) as u64;
        let written: u64 = branches.iter().map(|branch| dense(branch.sink.source(graph))).sum();
        let read = |&value: &Value| match anchors().find(|anchor| anchor.operands().contains(&value)).map(Node::op) {
            Some(Op::MatMul { .. }) if let Some(panels) = self.packed(value) => panels.place.len as u64,
            Some(Op::CachedAttention(_) | Op::ExpertMatMul(_)) => dense(value).min(written),
            None if anchors().next().is_none() && task.name.contains("gather") => dense(value).min(written),
            _ => dense(value),
        };
        task.reads.iter().map(read).sum::<u64>() + written
    }
}
