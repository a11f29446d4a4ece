//! The graph around a template: any operand's elements as expressions of buffers, and what becomes of results.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use flowg_ir::{Combiner, DType, Dim, FunctionGraph, Node, Op, Rope, Value};
use foldhash::HashMap;

use super::compact::Compact;
use super::packed::{LEVEL_PAIRS, Levels, Packed};
use super::{known, run_length, scalar};
use crate::Target;
use crate::claims::result_of;
use crate::fuse::{Branch, Group, Order, Sink, Storage, passes_rounding};
use crate::kernel::{Builder, Elem, Index, Scope, Shared, Ty, Val, View};
use crate::weights::{Book, Layout};

/// How many numbers a scalar argument holds.
const WORD: i64 = 1 << 32;

/// A value that lies in one of the kernel's buffers.
#[derive(Clone, Copy)]
pub(crate) struct Leaf<'a> {
    pub(crate) buffer: usize,
    pub(crate) layout: Option<&'a Layout>,
    pub(crate) storage: Storage,
}

/// One group on its way to becoming a kernel.
pub(crate) struct Fused<'k> {
    pub(super) k: &'k Builder,
    pub(super) target: &'k Target,
    pub(super) graph: &'k FunctionGraph,
    pub(super) group: &'k Group,
    /// Which of the template's dispatches this is.
    pub(crate) pass: usize,
    reads: HashMap<Value, Leaf<'k>>,
    /// The buffer that each sink writes.
    writes: HashMap<Value, Leaf<'k>>,
    /// The dimensions that became scalar arguments.
    scalars: RefCell<Vec<Dim>>,
    /// For each anchor, the aligned run of its last axis that this thread has just computed.
    resident: RefCell<HashMap<Value, Vec<Val<'k>>>>,
    /// The tables of codes that are in workgroup memory.
    levels: RefCell<Vec<([u8; 16], Shared<'k>)>>,
    /// The codebooks that have room there.
    books: RefCell<Vec<(Arc<Book>, Shared<'k>)>>,
    /// Whether elements are being read to be rounded to f16.
    is_rounding: Cell<bool>,
}

impl<'k> Fused<'k> {
    pub(crate) fn new(
        k: &'k Builder,
        target: &'k Target,
        graph: &'k FunctionGraph,
        group: &'k Group,
        reads: HashMap<Value, Leaf<'k>>,
        writes: HashMap<Value, Leaf<'k>>,
    ) -> Self {
        Self {
            k,
            target,
            graph,
            group,
            pass: 0,
            reads,
            writes,
            scalars: RefCell::default(),
            resident: RefCell::default(),
            levels: RefCell::default(),
            books: RefCell::default(),
            is_rounding: Cell::new(false),
        }
    }

    pub(crate) fn into_scalars(self) -> Vec<Dim> {
        self.scalars.into_inner()
    }

    pub(super) fn node(&self, number: usize) -> &'k Node {
        &self.graph.nodes()[number]
    }

    /// The first branch and its first anchor: all that most templates have.
    pub(super) fn anchor(&self) -> (&'k Branch, &'k Node) {
        let branch = &self.group.branches[0];
        (branch, self.node(branch.anchors[0]))
    }

    pub(super) fn shape(&self, value: Value) -> &'k [Dim] {
        self.graph.ty(value).shape()
    }

    /// Whether a value comes from a buffer.
    pub(super) fn is_read(&self, value: Value) -> bool {
        self.reads.contains_key(&value)
    }

    /// The packed weights of each of a branch's matmuls.
    pub(super) fn weights(&self, branch: &Branch) -> Vec<Packed<'k>> {
        let packed = |&anchor| {
            let leaf = self.reads[&self.node(anchor).operands()[1]];
            let layout = leaf.layout.expect("the weights of a linear matmul are packed");
            let own = layout.levels();
            let staged = self.levels.borrow().iter().find(|(known, _)| Some(*known) == own).map(|&(_, staged)| staged);
            let levels = if self.target.byte_permute { own.map(Levels::Picked) } else { staged.map(Levels::Staged) };
            let book =
                self.books.borrow().iter().find(|(known, _)| Some(known) == layout.book()).map(|&(_, copy)| copy);
            Packed { k: self.k, layout, buffer: leaf.buffer, levels, book }
        };
        branch.anchors.iter().map(packed).collect()
    }

    /// The tables that [`Self::stage_levels`] stages.
    pub(super) fn level_tables(&self) -> Vec<[u8; 16]> {
        let weights = self.group.branches.iter().flat_map(|branch| self.weights(branch));
        let staged = weights.filter(|_| !self.target.byte_permute);
        let mut tables: Vec<_> = staged.filter_map(|matrix| matrix.layout.levels()).collect();
        tables.sort_unstable();
        tables.dedup();
        tables
    }

    /// Puts the tables of the weights' codes in workgroup memory, where threads can look up different entries at once.
    pub(super) fn stage_levels(&self) {
        for table in self.level_tables() {
            let staged = self.k.shared(Ty::U32, LEVEL_PAIRS);
            let level = |code: Index<'k>| Val::pick(&table.map(|level| self.k.u32(level.into())), code);
            self.k.share(LEVEL_PAIRS, |byte| staged.set(byte, level(byte % 16) | level(byte / 16) << 16));
            self.k.barrier(Scope::Workgroup);
            self.levels.borrow_mut().push((table, staged));
        }
    }

    /// Those of the weights' codebooks that fit `room` bytes of workgroup memory, and the bytes that they take. The others
    /// are read from their buffers.
    pub(super) fn books_within(&self, room: u32) -> (Vec<Arc<Book>>, u32) {
        let (mut books, mut taken) = (Vec::new(), 0);
        let weights = self.group.branches.iter().flat_map(|branch| self.weights(branch));
        for book in weights.filter_map(|matrix| matrix.layout.book()) {
            if !books.contains(book) && taken + book.bytes() <= room {
                books.push(book.clone());
                taken += book.bytes();
            }
        }
        (books, taken)
    }

    /// Gives each codebook an array in workgroup memory.
    pub(super) fn reserve_books(&self, books: Vec<Arc<Book>>) {
        for book in books {
            let copy = self.k.shared(Ty::Vector(Elem::U32, book.entry_words), book.entries());
            self.books.borrow_mut().push((book, copy));
        }
    }

    /// Copies the codebooks of a branch's weights to their room. A barrier must follow.
    pub(super) fn stage_books(&self, branch: &Branch) {
        let mut weights = self.weights(branch);
        weights.dedup_by_key(|matrix| matrix.layout.book());
        for matrix in weights {
            if let (Some(book), Some(copy)) = (matrix.layout.book(), matrix.book) {
                self.k.share(book.entries(), |entry| copy.set(entry, matrix.stored_vector(entry)));
            }
        }
    }

    /// The columns of each of a branch's matmuls.
    pub(super) fn columns(&self, branch: &Branch) -> u32 {
        known(self.shape(result_of(self.node(branch.anchors[0]))).last().expect("a matrix has a last axis"))
    }

    /// The buffer that a branch writes.
    pub(super) fn written(&self, branch: &Branch) -> usize {
        self.writes[&branch.sink.destination(self.graph)].buffer
    }

    pub(super) fn dim(&self, dim: &Dim) -> Index<'k> {
        if let Some(constant) = dim.as_const() {
            return self.k.index(constant as u32);
        }
        // A factor that is left out of the argument tells which accesses are aligned.
        let (mut scalars, factor) = (self.scalars.borrow_mut(), run_length(dim, 8));
        let dim = &dim.floor_div(&factor.into());
        let number = scalars.iter().position(|known| known == dim).unwrap_or_else(|| {
            scalars.push(dim.clone());
            scalars.len() - 1
        });
        self.k.argument(number).index() * factor
    }

    pub(super) fn flatten(&self, shape: &[Dim], at: &[Index<'k>]) -> Index<'k> {
        let rest = shape.iter().zip(at).skip(1);
        rest.fold(at.first().copied().unwrap_or(self.k.index(0)), |flat, (dim, &i)| flat * self.dim(dim) + i)
    }

    pub(super) fn unflatten(&self, shape: &[Dim], mut flat: Index<'k>) -> Vec<Index<'k>> {
        let mut at = vec![self.k.index(0); shape.len()];
        let Some(outermost) = shape.iter().position(|dim| dim.as_const() != Some(1)) else { return at };
        for axis in (outermost + 1..shape.len()).rev() {
            (flat, at[axis]) = flat.div_rem(self.dim(&shape[axis]));
        }
        at[outermost] = flat;
        at
    }

    /// The coordinates in shape `to` of the element at `at` in shape `from`.
    pub(super) fn reshape(&self, from: &[Dim], to: &[Dim], at: &[Index<'k>]) -> Vec<Index<'k>> {
        let kept = from.iter().zip(to).take_while(|(a, b)| a == b).count();
        [&at[..kept], &self.unflatten(&to[kept..], self.flatten(&from[kept..], &at[kept..]))].concat()
    }

    /// The coordinates in shape `from` of the element that a broadcast puts at `at`.
    pub(super) fn unbroadcast(&self, from: &[Dim], at: &[Index<'k>]) -> Vec<Index<'k>> {
        let kept = |(dim, &i): (&Dim, _)| if dim.as_const() == Some(1) { self.k.index(0) } else { i };
        from.iter().zip(&at[at.len() - from.len()..]).map(kept).collect()
    }

    /// One element of `value`. The coordinates must lie inside its shape.
    pub(super) fn at(&self, value: Value, at: &[Index<'k>]) -> Val<'k> {
        if let Some(run) = self.resident.borrow().get(&value) {
            return at.last().map_or(run[0], |&last| Val::pick(run, last % run.len() as u32));
        }
        let key = at
            .iter()
            .map(|index| index.key())
            .chain([2 * value.index() + usize::from(self.is_rounding.get())])
            .collect();
        self.k.remember(key, || match self.reads.get(&value) {
            Some(&Leaf { buffer, layout: Some(layout), .. }) => {
                let (&column, row) = at.split_last().expect("a packed constant has a last axis");
                Packed { k: self.k, layout, buffer, levels: None, book: None }
                    .element(self.flatten(self.shape(value), row), column)
            }
            Some(leaf) => self.read(leaf, value, self.flatten(self.shape(value), at)),
            None => {
                let node = self.graph.producer(value).expect("inputs lie in buffers");
                let was_rounding =
                    self.is_rounding.replace(self.is_rounding.get() && passes_rounding(self.graph, node));
                let element = self.compute(node, at);
                self.is_rounding.set(was_rounding);
                element
            }
        })
    }

    /// The element at a position of a stored value.
    fn read(&self, leaf: &Leaf<'k>, value: Value, position: Index<'k>) -> Val<'k> {
        match (leaf.storage, self.is_rounding.get()) {
            (Storage::Plain, _) | (Storage::Twice(_), false) => self.view(leaf, value).get(position),
            (Storage::Compact(order), false) => self.compact(leaf, value).get(order.place(position)),
            _ => View::new(self.k, leaf.buffer, DType::F16).get(self.among_halves(leaf, value, position)),
        }
    }

    /// Writes elements of a stored value, each at its position.
    fn write(&self, value: Value, elements: &[(Index<'k>, Val<'k>)]) {
        let leaf = &self.writes[&value];
        let moved = || Vec::from_iter(elements.iter().map(|&(at, x)| (self.among_halves(leaf, value, at), x)));
        if let Storage::Plain | Storage::Twice(_) = leaf.storage {
            self.view(leaf, value).set(elements);
        }
        match leaf.storage {
            Storage::Plain => {}
            Storage::Compact(_) => self.compact(leaf, value).set(&moved()),
            Storage::Twice(_) | Storage::Halves(_) => View::new(self.k, leaf.buffer, DType::F16).set(&moved()),
        }
    }

    /// Where the f16 of an element lies in its buffer.
    fn among_halves(&self, leaf: &Leaf<'k>, value: Value, position: Index<'k>) -> Index<'k> {
        let place = leaf.storage.order().place(position);
        if let Storage::Twice(_) = leaf.storage {
            place + self.dim(&self.graph.ty(value).elements()) * 2
        } else {
            place
        }
    }

    /// The order of the halves of a value, or of the one that it is a reshape of.
    pub(super) fn order(&self, value: Value) -> Order {
        match (self.reads.get(&value), self.graph.producer(value)) {
            (Some(leaf), _) => leaf.storage.order(),
            (_, Some(node)) if matches!(node.op(), Op::Reshape(_)) => self.order(node.operands()[0]),
            _ => Order::Natural,
        }
    }

    /// What `read` gives, for a caller that rounds it to f16. An element that is too large for that may be infinite.
    pub(super) fn rounding<T>(&self, read: impl FnOnce() -> T) -> T {
        self.is_rounding.set(true);
        let elements = read();
        self.is_rounding.set(false);
        elements
    }

    fn compact(&self, leaf: &Leaf<'k>, value: Value) -> Compact<'k> {
        Compact::new(self.k, leaf.buffer, self.dim(&self.graph.ty(value).elements()))
    }

    /// `at` for `outer` followed by `last`.
    pub(super) fn along(&self, value: Value, outer: &[Index<'k>], last: Index<'k>) -> Val<'k> {
        self.at(value, &[outer, &[last]].concat())
    }

    /// Elements `first..first + len` of an axis of `size`, with zeros past its end. `first` is a multiple of `len`.
    pub(super) fn padded(
        &self,
        size: &Dim,
        first: Index<'k>,
        len: u32,
        element: impl Fn(Index<'k>) -> Val<'k>,
    ) -> Vec<Val<'k>> {
        let run = run_length(size, len);
        let runs = self.dim(size) / run;
        let one = |i: u32| {
            let number = (first + i) / run;
            number.lt(runs).select(element(number.clamp(runs) * run + i % run), 0)
        };
        (0..len).map(one).collect()
    }

    /// Makes `run` the aligned run of `value`'s last axis that this thread has computed.
    pub(super) fn hold(&self, value: Value, run: Vec<Val<'k>>) {
        let dtype = self.graph.ty(value).dtype();
        self.resident.borrow_mut().insert(value, run.into_iter().map(|x| scalar::narrow(x, dtype)).collect());
    }

    /// An element of an integer tensor, brought into the range of an axis of this size.
    pub(super) fn clamped(&self, indices: Value, at: &[Index<'k>], size: &Dim) -> Index<'k> {
        match self.affine(indices, at).filter(|(_, most)| (size - most).lower_bound() > Some(0)) {
            Some((index, _)) => index,
            None => self.at(indices, at).max(0).position().index().clamp(self.dim(size)),
        }
    }

    fn view(&self, leaf: &Leaf<'k>, value: Value) -> View<'k> {
        View::new(self.k, leaf.buffer, self.graph.ty(value).dtype())
    }

    /// The buffer of a value that the group writes.
    pub(super) fn result(&self, value: Value) -> View<'k> {
        self.view(&self.writes[&value], value)
    }

    pub(super) fn dim_value(&self, dim: &Dim, dtype: DType) -> Val<'k> {
        let k = self.k;
        match dim.as_const() {
            Some(number) => scalar::literal(k, flowg_ir::Scalar::Int(number), dtype),
            None => {
                let word = |dim: &Dim| self.dim(&(dim - dim.floor_div(&WORD.into()) * WORD)).val();
                scalar::cast(Val::join(Ty::I64, word(dim), word(&dim.floor_div(&WORD.into()))), dtype)
            }
        }
    }

    fn compute(&self, node: &Node, at: &[Index<'k>]) -> Val<'k> {
        let (k, operands, result) = (self.k, node.operands(), node.results()[0]);
        let dtype = self.graph.ty(result).dtype();
        let moved = |value, axis: usize, to| self.at(value, &[&at[..axis], &[to], &at[axis + 1..]].concat());
        match node.op() {
            Op::Literal(number, _) => scalar::literal(k, *number, dtype),
            Op::DimValue(dim, _) => self.dim_value(dim, dtype),
            Op::Clock => k.clock(),
            Op::Iota { axis, .. } => scalar::cast(at[*axis].val(), dtype),
            Op::Reshape(to) => self.at(operands[0], &self.reshape(to, self.shape(operands[0]), at)),
            Op::Broadcast(_) => self.at(operands[0], &self.unbroadcast(self.shape(operands[0]), at)),
            Op::Transpose(order) => {
                let mut from = at.to_vec();
                order.iter().zip(at).for_each(|(&axis, &i)| from[axis] = i);
                self.at(operands[0], &from)
            }
            Op::Slice { axis, start, step, .. } => {
                // An empty slice may start before its axis.
                let (start, distance) = (self.dim(&start.maximum(&0.into())), at[*axis] * step.unsigned_abs() as u32);
                moved(
                    operands[0],
                    *axis,
                    if *step < 0 { (start.val() - distance.val()).index() } else { start + distance },
                )
            }
            Op::Concat { axis } => self.patchwork(operands, *axis, at, 0.into(), scalar::zero(k, dtype)),
            Op::Pad { axis, before, .. } => match self.shape(operands[0])[*axis].as_const() {
                // Without a branch, neighbours along other axes share their loads.
                Some(len @ 1..) => {
                    let within = (at[*axis].val() - self.dim(before).val()).index();
                    within
                        .lt(len as u32)
                        .select(moved(operands[0], *axis, within.clamp(len as u32)), self.at(operands[1], &[]))
                }
                _ => self.patchwork(&operands[..1], *axis, at, before.clone(), self.at(operands[1], &[])),
            },
            Op::Gather => {
                let (which, rest) = at.split_at(self.shape(operands[1]).len());
                let chosen =
                    operands[1..].iter().zip(self.shape(operands[0])).map(|(&i, dim)| self.clamped(i, which, dim));
                self.at(operands[0], &chosen.chain(rest.iter().copied()).collect::<Vec<_>>())
            }
            Op::Reduce { op, axis } => {
                let fold = scalar::Fold::new(k, *op, dtype);
                let element = |i| self.at(operands[0], &[&at[..*axis], &[k.index(i)], &at[*axis..]].concat());
                let elements = (0..known(&self.shape(operands[0])[*axis])).map(|i| fold.enter(element(i)));
                scalar::narrow(fold.leave(elements.reduce(|a, b| fold.combine(a, b)).unwrap_or(fold.identity)), dtype)
            }
            Op::Rope(Rope { interleaved, .. }) => scalar::narrow(self.rope(operands, *interleaved, at), dtype),
            op => {
                let elements: Vec<_> = operands.iter().map(|&operand| self.at(operand, at)).collect();
                scalar::apply(op, &elements, self.graph.ty(operands[0]).dtype(), dtype)
            }
        }
    }

    /// An element of `parts` laid end to end along `axis` from `start` on, or `fill` outside them.
    fn patchwork(&self, parts: &[Value], axis: usize, at: &[Index<'k>], mut start: Dim, fill: Val<'k>) -> Val<'k> {
        let element = self.k.var(fill);
        for &part in parts {
            let len = &self.shape(part)[axis];
            // Before the start this wraps, and so compares as past the end.
            let within = at[axis].val() - self.dim(&start).val();
            self.k.when(within.lt(self.dim(len).val()), || {
                element.set(self.at(part, &[&at[..axis], &[within.index()], &at[axis + 1..]].concat()));
            });
            start = &start + len;
        }
        element.get()
    }

    fn rope(&self, operands: &[Value], interleaved: bool, at: &[Index<'k>]) -> Val<'k> {
        let (&[x, cos, sin], &[token, head, feature]) = (operands, at) else {
            unreachable!("the verifier checks ranks")
        };
        let pairs = self.dim(&self.shape(cos)[1]);
        let (pair, second, first, step) = if interleaved {
            (feature / 2, feature % 2, feature / 2 * 2, self.k.index(1))
        } else {
            (feature % pairs, feature / pairs, feature % pairs, pairs)
        };
        let whole = &self.shape(cos)[1] * 2 == self.shape(x)[2];
        let element = self.k.var(self.at(x, at));
        self.k.when(if whole { self.k.constant(Ty::BOOL, 1) } else { feature.lt(pairs * 2) }, || {
            let [a, b] = [first, first + step].map(|feature| self.at(x, &[token, head, feature]));
            let [cos, sin] = [cos, sin].map(|table| self.at(table, &[token, pair]));
            element.set(second.lt(1).select(a * cos - b * sin, a * sin + b * cos));
        });
        element.get()
    }

    /// Hands over each anchor's results for a run of its last axis, and writes what the branch makes of them.
    ///
    /// The run starts at `first`, a multiple of its length, which is a power of two. It may pass the axis's end.
    pub(super) fn finish(&self, branch: &Branch, outer: &[Index<'k>], first: Index<'k>, results: &[Vec<Val<'k>>]) {
        let (last, len) = (self.last_axis(branch), results[0].len() as u32);
        let finish = |piece| self.prepare_pieces(branch, outer, first, results, piece)();
        let piece = run_length(&last, len);
        if piece == len || !self.target.vector_unit {
            return finish(piece);
        }
        // A branch costs one thread little, and lets every run but the last stay a vector.
        let is_whole = (first / len).lt(self.dim(&last) / len);
        self.k.when(is_whole, || finish(len));
        self.k.when(!is_whole, || finish(piece));
    }

    /// The length of the last axis of a branch's anchors.
    fn last_axis(&self, branch: &Branch) -> Dim {
        self.shape(result_of(self.node(branch.anchors[0]))).last().cloned().unwrap_or(1.into())
    }

    /// [`Self::finish`] up to its stores, which it returns. The loads of several runs can then be under way together.
    pub(super) fn prepare<'a>(
        &'a self,
        branch: &'a Branch,
        outer: &[Index<'k>],
        first: Index<'k>,
        results: &[Vec<Val<'k>>],
    ) -> impl Fn() + use<'a, 'k> {
        self.prepare_pieces(branch, outer, first, results, run_length(&self.last_axis(branch), results[0].len() as u32))
    }

    /// [`Self::prepare`] in pieces of `len`, each of which lies wholly inside the axis or wholly past its end.
    fn prepare_pieces<'a>(
        &'a self,
        branch: &'a Branch,
        outer: &[Index<'k>],
        first: Index<'k>,
        results: &[Vec<Val<'k>>],
        len: u32,
    ) -> impl Fn() + use<'a, 'k> {
        let anchors: Vec<_> = branch.anchors.iter().map(|&anchor| result_of(self.node(anchor))).collect();
        let (shape, source) = (self.shape(anchors[0]), branch.sink.source(self.graph));
        let last = self.last_axis(branch);
        let hold = move |runs: &[Vec<Val<'k>>]| {
            anchors.iter().zip(runs).for_each(|(&anchor, run)| self.hold(anchor, run.clone()))
        };
        let mut pieces = Vec::new();
        for start in (0..results[0].len() as u32).step_by(len as usize) {
            let (number, count) = ((first + start) / len, self.dim(&last) / len);
            let place = |i| [outer, &[number.clamp(count) * len + i]].concat()[..shape.len()].to_vec();
            let places: Vec<_> = (0..len).map(place).collect();
            let runs: Vec<_> = results.iter().map(|all| all[start as usize..][..len as usize].to_vec()).collect();
            hold(&runs);
            // The builder remembers these for the stores.
            places.iter().for_each(|at| _ = self.at(source, &self.reshape(shape, self.shape(source), at)));
            pieces.push((number.lt(count), places, runs));
        }
        move || {
            for (exists, places, runs) in &pieces {
                hold(runs);
                self.k.when(*exists, || self.sink(&branch.sink, shape, places));
            }
        }
    }

    /// Computes and writes the elements of a sink's source that have these coordinates in the shape `seen`.
    pub(super) fn sink(&self, sink: &Sink, seen: &[Dim], places: &[Vec<Index<'k>>]) {
        let (source, destination) = (sink.source(self.graph), sink.destination(self.graph));
        let (shape, view) = (self.shape(destination), self.result(destination));
        let places: Vec<_> = places.iter().map(|at| self.reshape(seen, self.shape(source), at)).collect();
        match *sink {
            Sink::Fill(..) => {
                let (positions, values): (Vec<_>, _) =
                    places.iter().map(|at| (self.flatten(shape, at), self.at(source, at))).unzip();
                let elements: Vec<_> = positions.into_iter().zip(self.k.together(values)).collect();
                self.write(destination, &elements);
            }
            Sink::Scatter(_, Combiner::Replace) => self.scatter(sink, &places, |updates| view.set(updates)),
            _ => self.scatter(sink, &places, |updates| updates.iter().for_each(|&(i, new)| self.combine(sink, i, new))),
        }
    }

    /// Hands `write` those of a scatter's updates at `places` that lie inside its target, each with its position there.
    pub(super) fn scatter(&self, sink: &Sink, places: &[Vec<Index<'k>>], write: impl Fn(&[(Index<'k>, Val<'k>)])) {
        let (source, shape) = (sink.source(self.graph), self.shape(sink.destination(self.graph)));
        let indices = &self.node(sink.node()).operands()[2..];
        let rank = self.shape(indices[0]).len();
        let same_slice = |a: &Vec<Index<'k>>, b: &Vec<Index<'k>>| (0..rank).all(|axis| a[axis].key() == b[axis].key());
        for places in places.chunk_by(same_slice) {
            let chosen: Vec<_> = indices.iter().map(|&i| self.at(i, &places[0][..rank]).position().index()).collect();
            let inside = chosen.iter().zip(shape).map(|(i, dim)| i.lt(self.dim(dim))).reduce(|a, b| a & b);
            self.k.when(inside.expect("a scatter has indices"), || {
                let update = |at: &Vec<_>| (self.flatten(shape, &[&chosen, &at[rank..]].concat()), self.at(source, at));
                write(&places.iter().map(update).collect::<Vec<_>>());
            });
        }
    }

    /// Merges an update into an element of a scatter's target, atomically.
    pub(super) fn combine(&self, sink: &Sink, position: Index<'k>, new: Val<'k>) {
        let (&Sink::Scatter(_, combiner), target) = (sink, sink.destination(self.graph)) else {
            unreachable!("it is a scatter")
        };
        scalar::merge(self.result(target), combiner, position, new);
    }
}
