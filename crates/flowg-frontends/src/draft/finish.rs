//! From a draft to a module: what no output needs is dropped, and what only constants affect is folded.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use flowg_ir::{
    Bindings, Body, Builder, ConstId, Constant, DType, Dim, FunctionGraph, Module, Op, Scalar, Symbol, Value,
};

use super::Result;
use super::control::{Control, Region};
use super::{Draft, Entry, Expr, Id, Source, static_elements};
use crate::error::refuse;
use crate::onnx::ASSUMPTIONS_KEY;

/// Up to this many 64-bit elements are folded even where that stores more, since devices are slow with them.
const FEW_ELEMENTS: usize = 64;

/// The most elements that memory is planned for where the data decides a size. Past it, sizes are found at import.
const MOST_MEASURED: i64 = 1 << 28;

/// Folding never makes a model much larger: a broadcast or an index pattern stays an operation.
fn folds(entry: &Entry) -> bool {
    let few = if entry.ty.dtype().bytes() == 8 { FEW_ELEMENTS } else { 1 };
    let sizes = entry.stored.zip(static_elements(&entry.ty));
    sizes.is_some_and(|(stored, count)| count > 0 && count <= stored.max(few))
}

impl Entry {
    /// Whether it is a constant, which every body names for itself.
    pub(super) fn is_written_at_each_use(&self) -> bool {
        folds(self) || matches!(self.source, Source::Constant(_))
    }
}

fn sizes(b: &mut Builder<'_>, sizes: &[Dim], entry: &Entry) -> flowg_ir::Result<Value> {
    let mut part = |dim| b.dim_value(dim, entry.ty.dtype()).and_then(|value| b.reshape(value, [1]));
    let parts = sizes.iter().map(&mut part).collect::<flowg_ir::Result<Vec<_>>>()?;
    let whole = if let [only] = parts[..] { only } else { b.concat(&parts, 0)? };
    b.reshape(whole, entry.ty.shape())
}

impl Draft {
    /// The symbols, with both bounds at the value of those that are fixed.
    pub(crate) fn pinned(symbols: &[Symbol], fixed: &Bindings) -> Result<Vec<Symbol>> {
        let pinned = |symbol: &Symbol| match fixed.get(symbol.name()) {
            Some(value) => symbol.check(value).and_then(|()| Symbol::new(symbol.name(), value, Some(value))),
            None => Ok(symbol.clone()),
        };
        Ok(symbols.iter().map(pinned).collect::<flowg_ir::Result<_>>()?)
    }

    /// A module whose function `main` takes every input and gives `outputs`.
    pub(crate) fn finish(&self, symbols: &[Symbol], outputs: &[(String, Expr<'_>)]) -> Result<Module> {
        self.check()?;
        let entries = self.entries.borrow().clone();
        let (mut live, mut folded) = (vec![false; entries.len()], Vec::new());
        outputs.iter().for_each(|(_, output)| live[output.id] = true);
        for (id, entry) in entries.iter().enumerate().rev() {
            live[id] |= matches!(entry.source, Source::Node(Op::Measure { .. }, _));
            let mut needed = entry.operands().to_vec();
            match &entry.source {
                _ if !live[id] => continue,
                _ if folds(entry) => {
                    folded.push(id);
                    continue;
                }
                Source::Control(control) => needed.extend(control.regions.iter().flat_map(|region| &region.outputs)),
                _ => {}
            }
            needed.into_iter().for_each(|operand| live[operand] = true);
            if entry.ty.shape().iter().any(|dim| self.is_measured(dim)) {
                let room = Dim::from(MOST_MEASURED) - self.most(&entry.ty.elements());
                if room.substitute(|_| Some(1.into())).as_const() < Some(0) || !self.assume(&room) {
                    refuse!(Undetermined, "the data may make {:?} too large to plan for", entry.origin);
                }
            }
        }
        self.evaluate(&folded, false)?;

        let mut module = Module::new();
        for symbol in symbols {
            module.add_symbol(symbol.clone())?;
        }
        let assumed: Vec<_> = self.assumed.borrow().iter().map(Dim::to_string).collect();
        if !assumed.is_empty() {
            module.metadata_mut().set(ASSUMPTIONS_KEY, assumed);
        }
        for (symbol, ..) in &*self.measured.borrow() {
            module.add_symbol(Symbol::new(symbol, 0, None)?)?;
        }
        let outputs: Vec<_> = outputs.iter().map(|(name, output)| (name.clone(), output.id)).collect();
        let mut writer = Writer { entries: &entries, live, constants: HashMap::new() };
        let function = writer.function(&mut module, "main", 0..entries.len(), &[], &outputs)?;
        module.add_function(function)?;
        Ok(module)
    }
}

struct Writer<'a> {
    entries: &'a [Rc<Entry>],
    live: Vec<bool>,
    constants: HashMap<Id, ConstId>,
}

impl Writer<'_> {
    fn constant(&mut self, b: &mut Builder<'_>, id: Id) -> flowg_ir::Result<Value> {
        let entry = &self.entries[id];
        let constant = match (&entry.source, entry.value.get()) {
            (_, Some(tensor)) if tensor.elements() == 0 || tensor.elements() == 1 && tensor.dtype() != DType::U64 => {
                let value = match tensor.dtype().is_float() {
                    true => Scalar::Float(tensor.to_f64().pop().unwrap_or(0.0)),
                    false => Scalar::Int(tensor.to_i64().pop().unwrap_or(0)),
                };
                let literal = b.literal(value, tensor.dtype())?;
                return b.broadcast(literal, entry.ty.shape());
            }
            (Source::Constant(constant), _) => constant.clone(),
            (_, tensor) => Constant::new(&*entry.origin, tensor.expect("what folds was evaluated").clone()),
        };
        let constant = *self.constants.entry(id).or_insert_with(|| b.module_mut().add_constant(constant));
        Ok(b.push(Op::Constant(constant), &[])?[0])
    }

    fn value(&mut self, b: &mut Builder<'_>, values: &mut HashMap<Id, Vec<Value>>, id: Id) -> flowg_ir::Result<Value> {
        if let Some(results) = values.get(&id) {
            return Ok(results[results.len() - 1]);
        }
        self.constant(b, id).inspect(|&value| _ = values.insert(id, vec![value]))
    }

    fn control(&mut self, module: &mut Module, name: &str, control: &Control) -> flowg_ir::Result<Op> {
        let mut body = |region: &Region| {
            let inputs = [&region.parameters, &control.operands[1 + region.parameters.len()..]].concat();
            let outputs: Vec<_> = region.outputs.iter().enumerate().map(|(i, &id)| (i.to_string(), id)).collect();
            Body::new(self.function(module, name, region.entries.clone(), &inputs, &outputs)?)
        };
        Ok(match &control.regions[..] {
            [then, otherwise] => Op::If([body(then)?, body(otherwise)?]),
            regions => Op::While { body: body(&regions[0])?, turns: control.turns.clone() },
        })
    }

    /// The function of the live entries in a range. Writing an entry takes it off the live ones.
    fn function(
        &mut self,
        module: &mut Module,
        name: &str,
        range: Range<Id>,
        inputs: &[Id],
        outputs: &[(String, Id)],
    ) -> flowg_ir::Result<FunctionGraph> {
        let entries = self.entries;
        // Bodies first, outermost first, which leaves this function's own entries.
        let mut controls = HashMap::new();
        for id in range.clone().rev() {
            if let (Source::Control(control), true) = (&entries[id].source, self.live[id]) {
                controls.insert(id, self.control(module, &entries[id].origin, control)?);
            }
        }
        let mut b = Builder::new(module, name);
        let input = |(index, &id): (usize, &Id)| (id, vec![b.input(index.to_string(), entries[id].ty.clone())]);
        let mut values: HashMap<_, _> = inputs.iter().enumerate().map(input).collect();
        for (id, entry) in range.clone().zip(&entries[range]) {
            b.set_origin(&entry.origin);
            let results = match &entry.source {
                Source::Input(name) => vec![b.input(name, entry.ty.clone())],
                _ if !std::mem::take(&mut self.live[id]) || entry.is_written_at_each_use() => continue,
                Source::Parameter | Source::Constant(_) => continue,
                Source::Sizes(list) => vec![sizes(&mut b, list, entry)?],
                Source::Result(control, index) => vec![values[control][*index]],
                source => {
                    let op = if let Source::Node(op, _) = source { op } else { &controls[&id] };
                    let operands = entry.operands().iter().map(|&id| self.value(&mut b, &mut values, id));
                    let operands = operands.collect::<flowg_ir::Result<Vec<_>>>()?;
                    b.push(op.clone(), &operands)?
                }
            };
            values.insert(id, results);
        }
        for (name, id) in outputs {
            let value = self.value(&mut b, &mut values, *id)?;
            b.output(name, value);
        }
        b.finish()
    }
}
