//! From a trace to the IR's functions.

use std::rc::Rc;

use foldhash::HashMap;

use super::{Id, Source, Trace, TracedNode};
use crate::trace::fault::{Result, refuse};
use crate::{Builder, Combiner, DType, FunctionGraph, Module, Op, StateId, Type, Value};

/// What a function takes, gives and leaves in state.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ports<'a> {
    /// Parameters, with their names.
    pub inputs: &'a [(String, Id)],
    /// Any values, with their names.
    pub outputs: &'a [(String, Id)],
    /// A value that names a slot, and what the slot is to hold at the end.
    pub stores: &'a [(Id, Id)],
}

pub(super) struct Writer<'a, 'm> {
    trace: &'a Trace,
    b: &'a mut Builder<'m>,
    values: HashMap<Id, Value>,
    slots: HashMap<Id, StateId>,
    /// Whether the builder's module is another than the trace's, and so lacks its constants.
    copies_constants: bool,
}

impl<'a, 'm> Writer<'a, 'm> {
    pub(super) fn new(trace: &'a Trace, b: &'a mut Builder<'m>, values: HashMap<Id, Value>) -> Self {
        Self { trace, b, values, slots: HashMap::default(), copies_constants: false }
    }

    fn slot(&mut self, id: Id) -> Result<StateId> {
        let Some((name, ty)) = self.trace.slot_of(id) else { refuse!(Malformed, "only a slot can be stored to") };
        Ok(*self.slots.entry(id).or_insert_with(|| self.b.module_mut().add_state(name, ty.clone())))
    }

    fn read_slot(&mut self, id: Id) -> Result<Value> {
        let (slot, ty) = (self.slot(id)?, self.trace.ty(id));
        let whole = self.b.state(slot)?;
        if self.b.ty(whole) == ty {
            return Ok(whole);
        }
        let elements = self.b.slice(whole, 0, 0, ty.elements())?;
        Ok(self.b.reshape(elements, ty.shape())?)
    }

    /// A value that was written, or one that any function can have. Chains of those can be long, so nothing recurses.
    pub(super) fn value(&mut self, wanted: Id) -> Result<Value> {
        let (trace, mut pending) = (self.trace, vec![self.trace.resolve(wanted)]);
        while let Some(&id) = pending.last() {
            match &trace.entry(id).source {
                _ if self.values.contains_key(&id) => _ = pending.pop(),
                Source::Node(node) if trace.is_written_at_each_use(id) => {
                    let (mut operands, count) = (node.operands.iter().map(|&x| trace.resolve(x)), pending.len());
                    pending.extend(operands.by_ref().filter(|operand| !self.values.contains_key(operand)));
                    if pending.len() == count {
                        self.node(node)?;
                    }
                }
                Source::Slot(..) => _ = self.read_slot(id).map(|value| self.values.insert(id, value))?,
                _ => {
                    refuse!(Malformed, "an array of {} is used outside the branch or loop that makes it", trace.ty(id))
                }
            }
        }
        Ok(self.values[&trace.resolve(wanted)])
    }

    pub(super) fn node(&mut self, node: &TracedNode) -> Result<()> {
        let operands = node.operands.iter().map(|&id| self.value(id)).collect::<Result<Vec<_>>>()?;
        self.b.set_origin(&node.origin);
        let results = match node.op {
            Op::Constant(id) if self.copies_constants => vec![self.b.constant(self.trace.module.constant(id).clone())?],
            _ => self.b.push(node.op.clone(), &operands)?,
        };
        self.values.extend(node.results.iter().copied().zip(results));
        Ok(())
    }

    /// A value that stays valid when state changes.
    fn lasting(&mut self, id: Id) -> Result<Value> {
        let value = self.value(id)?;
        let is_version = self.b.graph().producer(value).is_some_and(crate::Node::names_state);
        Ok(if is_version { self.b.copy(value)? } else { value })
    }

    fn store(&mut self, slot: Id, value: Value) -> Result<()> {
        let (slot, count) = (self.slot(slot)?, self.b.ty(value).elements());
        if self.b.module().state(slot).ty() == self.b.ty(value) {
            self.b.assign(slot, value)?;
        } else {
            let (flat, places) = (self.b.reshape(value, [&count])?, self.b.iota(Type::new(DType::I32, [&count]), 0)?);
            self.b.scatter_state(Combiner::Replace, slot, flat, &[places])?;
        }
        Ok(())
    }
}

impl Trace {
    pub(super) fn write(
        &self,
        module: &mut Module,
        name: &str,
        nodes: &[Rc<TracedNode>],
        ports: &Ports<'_>,
    ) -> Result<FunctionGraph> {
        let mut b = Builder::new(module, name);
        let inputs = ports.inputs.iter().map(|(name, id)| (*id, b.input(name, self.ty(*id).clone()))).collect();
        let mut writer = Writer::new(self, &mut b, inputs);
        let results: Vec<_> =
            ports.outputs.iter().map(|(_, id)| *id).chain(ports.stores.iter().map(|(_, id)| *id)).collect();
        self.live(nodes, &results).0.into_iter().try_for_each(|node| writer.node(node))?;
        let values = results.iter().map(|&id| writer.lasting(id)).collect::<Result<Vec<_>>>()?;
        let (outputs, stored) = values.split_at(ports.outputs.len());
        ports.outputs.iter().zip(outputs).for_each(|((name, _), &value)| writer.b.output(name, value));
        ports.stores.iter().zip(stored).try_for_each(|(&(slot, _), &value)| writer.store(slot, value))?;
        Ok(b.finish()?)
    }

    /// A module whose one function, `name`, is the code that is in no body. What no port needs is left out.
    pub fn finish(&self, name: &str, ports: &Ports<'_>) -> Result<Module> {
        let mut module = self.module.clone();
        let function = self.write(&mut module, name, &self.frames[0].nodes, ports)?;
        module.add_function(function)?;
        Ok(module)
    }

    /// The code that is in no body, as a function of the trace's own module.
    pub(crate) fn top_function(&mut self, name: &str, ports: &Ports<'_>) -> Result<FunctionGraph> {
        let mut module = std::mem::take(&mut self.module);
        let function = self.write(&mut module, name, &self.frames[0].nodes, ports);
        self.module = module;
        function
    }

    /// Adds the code that is in no body to a function of another module, which declares the same symbols.
    pub(crate) fn splice(
        &self,
        b: &mut Builder<'_>,
        arguments: HashMap<Id, Value>,
        results: &[Id],
    ) -> Result<Vec<Value>> {
        let mut writer = Writer { copies_constants: true, ..Writer::new(self, b, arguments) };
        self.live(&self.frames[0].nodes, results).0.into_iter().try_for_each(|node| writer.node(node))?;
        results.iter().map(|&id| writer.value(id)).collect()
    }
}
