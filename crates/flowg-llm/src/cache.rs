//! How KV caches lie in memory. A model's `forward` has a slot for every position of every sequence; this rewrites it to
//! keep a ring for each sliding window, pages that all sequences share for the rest, and entries of 8 bits if asked.

use std::collections::HashMap;

use flowg_frontends::contract::Size;
use flowg_ir::{
    AttentionOperands, Builder, Combiner, DType, Dim, FunctionGraph, Module, Node, Op, ReduceOp, Result, StateId,
    Symbol, Type, Value, Wire,
};

/// The positions in a page.
pub(crate) const PAGE: usize = 64;
/// The symbol for the number of pages.
pub(crate) const PAGES: &str = "pages";
/// The features that share a scale in a cache of 8 bits.
const BLOCK: i64 = 32;

/// What the KV cache holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheType {
    /// The model's own type, which is f16 for a GGUF file or a checkpoint.
    #[default]
    F16,
    /// Blocks of 32 bytes with an f16 scale, which take 53% of that.
    Q8_0,
}

/// What a job asks of the caches.
#[derive(Clone, Copy)]
pub(crate) struct Storage {
    pub(crate) context: usize,
    /// The most tokens of one sequence in a run.
    pub(crate) longest_run: usize,
    pub(crate) is_paged: bool,
    pub(crate) cache_type: CacheType,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Dense,
    /// Position `p` lies at `p` modulo this length.
    Ring(usize),
    Paged,
}

/// A `forward` whose caches have been rewritten.
pub(crate) struct Rewritten {
    pub(crate) forward: FunctionGraph,
    /// `i32[S, _]`: the pages of each sequence, if any cache has pages.
    pub(crate) table: Option<StateId>,
    /// The length of the shortest ring.
    pub(crate) ring: Option<usize>,
}

/// The KV caches of a `forward`.
pub(crate) struct Caches {
    /// The slot that each value is a version of.
    versions: HashMap<Value, StateId>,
    /// For each, the longest window that reads it, or none if something reads all of it.
    windows: HashMap<StateId, Option<usize>>,
}

impl Caches {
    /// Finds them, if all that `forward` does with them is to store each token's entry and to attend.
    pub(crate) fn of(module: &Module, forward: &FunctionGraph) -> Option<Self> {
        let (leading, inputs) = ([Size::Sequences, Size::Context].map(Size::dim), forward.inputs());
        let (positions, sequences) = (inputs[1].1, inputs[2].1);
        // A ring holds what the tokens of the run see, and no more.
        let is_of_run = |value: Value| match forward.producer(value) {
            Some(node) => *node.op() == Op::Gather && forward.producer(node.operands()[0]).is_none(),
            None => true,
        };
        let mut caches = Self { versions: HashMap::new(), windows: HashMap::new() };
        for node in forward.nodes() {
            let slots: Vec<_> = node.operands().iter().map(|operand| caches.versions.get(operand).copied()).collect();
            match (node.op(), &slots[..]) {
                (&Op::State(slot), _) if module.state(slot).ty().shape().starts_with(&leading) => {
                    caches.versions.insert(node.results()[0], slot);
                    caches.windows.insert(slot, Some(0));
                }
                (Op::Scatter(Combiner::Replace), &[Some(slot), None, None, None])
                    if node.operands()[2..] == [sequences, positions] && node.wires()[0] == Wire::BorrowMut =>
                {
                    caches.versions.insert(node.results()[0], slot);
                }
                (Op::CachedAttention(cached), &[None, Some(keys), Some(values), ..])
                    if !cached.pages && !cached.scales =>
                {
                    let window = (cached.window > 0 && is_of_run(node.operands()[4])).then_some(cached.window as usize);
                    let known = caches.windows[&keys].zip(caches.windows[&values]).zip(window);
                    let longest = known.map(|((keys, values), own)| keys.max(values).max(own));
                    caches.windows.extend([(keys, longest), (values, longest)]);
                }
                _ if slots.iter().any(Option::is_some) => return None,
                _ => {}
            }
        }
        let window = |operand: Value| caches.versions.get(&operand).map(|slot| caches.windows[slot]);
        let attentions = forward.nodes().iter().filter(|node| matches!(node.op(), Op::CachedAttention(_)));
        let is_plain = attentions.into_iter().all(|node| window(node.operands()[1]) == window(node.operands()[2]))
            && forward.outputs().iter().all(|(_, output)| !caches.versions.contains_key(output))
            && caches.windows.iter().all(|(&slot, &window)| window != Some(0) && module.state(slot).ty().rank() == 4);
        is_plain.then_some(caches)
    }

    /// Adds the slots that `storage` asks for to `module`, and gives a `forward` that uses them.
    pub(crate) fn rewrite(&self, module: &mut Module, forward: &FunctionGraph, storage: Storage) -> Result<Rewritten> {
        let form =
            |window: Option<usize>| match window.map(|window| (window + storage.longest_run).next_multiple_of(PAGE)) {
                Some(length) if length < storage.context => Form::Ring(length),
                _ if storage.is_paged => Form::Paged,
                _ => Form::Dense,
            };
        let forms: HashMap<_, _> = self.windows.iter().map(|(&slot, &window)| (slot, form(window))).collect();
        let ring =
            forms.values().filter_map(|form| if let Form::Ring(length) = form { Some(*length) } else { None }).min();
        let mut table = None;
        if forms.values().any(|form| *form == Form::Paged) {
            module.add_symbol(Symbol::new(PAGES, 1, None)?)?;
            let shape = [Size::Sequences.dim(), Size::Context.dim().ceil_div(&PAGE.into())];
            table = Some(module.add_state("page_table", Type::new(DType::I32, shape)));
        }
        let mut b = Builder::new(module, forward.name());
        let values =
            forward.inputs().iter().map(|(name, old)| (*old, b.input(name, forward.ty(*old).clone()))).collect();
        let (slots, places) = Default::default();
        let mut writer =
            Writer { b, caches: self, forms, cache_type: storage.cache_type, table, values, slots, places };
        forward.nodes().iter().try_for_each(|node| writer.node(node))?;
        forward.outputs().iter().for_each(|(name, old)| writer.b.output(name, writer.values[old]));
        Ok(Rewritten { forward: writer.b.finish()?, table, ring })
    }
}

/// Copies a `forward` node by node.
struct Writer<'a> {
    b: Builder<'a>,
    caches: &'a Caches,
    forms: HashMap<StateId, Form>,
    cache_type: CacheType,
    table: Option<StateId>,
    values: HashMap<Value, Value>,
    /// What takes the place of each cache: its entries, and their scales if they are bytes.
    slots: HashMap<StateId, (StateId, Option<StateId>)>,
    /// Where the run's tokens go in the caches of each form.
    places: Vec<(Form, [Value; 2])>,
}

impl Writer<'_> {
    fn node(&mut self, node: &Node) -> Result<()> {
        self.b.set_origin(node.origin());
        let cache = |index: usize| self.caches.versions.get(node.operands().get(index)?).copied();
        let new = |index: usize| self.values[&node.operands()[index]];
        let results = match (node.op(), cache(0), cache(1).zip(cache(2))) {
            (&Op::State(slot), ..) if self.forms.contains_key(&slot) => return self.declare(slot),
            (&Op::State(slot), ..) => vec![self.b.state(slot)?],
            (_, Some(slot), _) => return self.store(slot, new(1), [new(2), new(3)]),
            (Op::CachedAttention(cached), _, Some(slots)) => {
                let given: Vec<_> =
                    (0..node.operands().len()).map(|i| new(if i == 1 || i == 2 { 0 } else { i })).collect();
                let operands = self.read(cached.operands(&given).expect("the graph is verified"), slots.into())?;
                let (op, operands) = cached.clone().over(operands);
                self.b.push(op, &operands)?
            }
            (op, ..) => {
                let operands: Vec<_> = (0..node.operands().len()).map(new).collect();
                self.b.push_wired(op.clone(), &operands, node.wires())?
            }
        };
        self.values.extend(node.results().iter().copied().zip(results));
        Ok(())
    }

    fn declare(&mut self, slot: StateId) -> Result<()> {
        let (form, old) = (self.forms[&slot], self.b.module().state(slot).clone());
        let mut shape = old.ty().shape().to_vec();
        match form {
            Form::Dense if self.cache_type == CacheType::F16 => return Ok(_ = self.slots.insert(slot, (slot, None))),
            Form::Dense => {}
            Form::Ring(length) => shape[1] = length.into(),
            Form::Paged => [shape[0], shape[1]] = [Dim::symbol(PAGES), PAGE.into()],
        }
        let mut add = |part: &str, dtype, shape: &[Dim]| {
            self.b.module_mut().add_state(format!("{}.{part}", old.name()), Type::new(dtype, shape))
        };
        let new = if self.cache_type == CacheType::Q8_0 {
            let entries = add("codes", DType::I8, &shape);
            // A head that is no whole number of blocks is one block.
            shape[3] = shape[3].as_const().filter(|width| width % BLOCK == 0).map_or(1, |width| width / BLOCK).into();
            (entries, Some(add("scales", DType::F16, &shape)))
        } else {
            (add("entries", old.ty().dtype(), &shape), None)
        };
        self.slots.insert(slot, new);
        Ok(())
    }

    /// The indices into a cache of this form, for each token. They are out of range if the token's own are.
    fn place(&mut self, form: Form, own: [Value; 2]) -> Result<[Value; 2]> {
        let known = self.places.iter().find(|(known, _)| *known == form).map(|(_, place)| *place);
        let (length, table) = match (form, known) {
            (_, Some(place)) => return Ok(place),
            (Form::Dense, _) => return Ok(own),
            (Form::Ring(length), _) => (length as i32, None),
            (Form::Paged, _) => (PAGE as i32, self.table.map(|table| self.b.state(table)).transpose()?),
        };
        let operands: Vec<_> = own.into_iter().chain(table).collect();
        let place = self.b.traced(&operands, |given| {
            let (sequence, position) = (given[0], given[1]);
            let exists = sequence.ge(0) & sequence.lt(Size::Sequences.dim()) & position.lt(Size::Context.dim());
            let page = given.get(2).map_or(sequence, |table| table.gather(&[sequence, position / length]));
            vec![(exists & position.ge(0)).select(page, -1), position % length]
        })?;
        Ok(self.places.push_mut((form, [place[0], place[1]])).1)
    }

    fn store(&mut self, slot: StateId, mut x: Value, own: [Value; 2]) -> Result<()> {
        let (place, (entries, scales)) = (self.place(self.forms[&slot], own)?, self.slots[&slot]);
        if let Some(scales) = scales {
            let blocks = self.b.module().state(scales).ty().shape()[3].clone();
            let packed = self.b.traced(&[x], |given| {
                let x = given[0].cast(DType::F32).unmerge(2, blocks);
                let scale = (x.abs().reduce(ReduceOp::Max, 3) / 127.0).cast(DType::F16);
                let step = scale.cast(DType::F32).unsqueeze(3);
                vec![
                    step.gt(0.0).select((x / step).round().clamp(-127.0, 127.0), 0.0).cast(DType::I8).merge(2..4),
                    scale,
                ]
            })?;
            self.b.scatter_state(Combiner::Replace, scales, packed[1], &place)?;
            x = packed[0];
        }
        self.b.scatter_state(Combiner::Replace, entries, x, &place).map(drop)
    }

    /// `operands` with the keys and values that take the place of two caches.
    fn read(&mut self, mut operands: AttentionOperands<Value>, old: [StateId; 2]) -> Result<AttentionOperands<Value>> {
        let [(keys, key_scales), (values, value_scales)] = old.map(|slot| self.slots[&slot]);
        (operands.keys, operands.values) = (self.b.state(keys)?, self.b.state(values)?);
        if let Some((keys, values)) = key_scales.zip(value_scales) {
            operands.scales = Some([self.b.state(keys)?, self.b.state(values)?]);
        }
        operands.pages = match self.forms[&old[0]] {
            Form::Dense => None,
            // A ring is a single page that holds every stretch of the context in turn.
            Form::Ring(length) => {
                let shape = [Size::Sequences.dim(), Size::Context.dim().ceil_div(&length.into())];
                Some(self.b.iota(Type::new(DType::I32, shape), 0)?)
            }
            Form::Paged => self.table.map(|table| self.b.state(table)).transpose()?,
        };
        Ok(operands)
    }
}
