//! From a draft to the IR's functions.

use std::rc::Rc;

use flowg_ir::{
    Bindings, Builder, Combiner, DType, FunctionGraph, Interpreter, Module, Op, StateId, Tensor, Type, Value,
};
use foldhash::{HashMap, HashSet};

use super::{Draft, Id, Node, Source};
use crate::fault::{Result, fail};

pub(crate) const MAIN: &str = "main";
/// The most turns of a loop whose result is needed at compile time.
const MAX_TURNS: u64 = 1 << 20;

/// A slot, by a value that names it, and what it is to hold at the end.
pub(crate) type Store = (Id, Id);

struct Writer<'a, 'm> {
    draft: &'a Draft,
    b: Builder<'m>,
    values: HashMap<Id, Value>,
    slots: HashMap<Id, StateId>,
}

impl Writer<'_, '_> {
    fn slot(&mut self, id: Id) -> StateId {
        let Source::Slot(name, ty) = &self.draft.entry(id).source else { unreachable!("the value names a slot") };
        *self.slots.entry(id).or_insert_with(|| self.b.module_mut().add_state(&**name, ty.clone()))
    }

    fn value(&mut self, id: Id) -> Result<Value> {
        let id = self.draft.resolve(id);
        if !self.values.contains_key(&id) {
            let entry = self.draft.entry(id);
            match &entry.source {
                Source::Node(node) if entry.is_free || matches!(node.op, Op::Constant(_)) => self.node(node)?,
                Source::Slot(_, stored) => {
                    let slot = self.slot(id);
                    let mut value = self.b.state(slot)?;
                    if *stored != entry.ty {
                        value = self.b.slice(value, 0, 0, entry.ty.elements())?;
                        value = self.b.reshape(value, entry.ty.shape())?;
                    }
                    self.values.insert(id, value);
                }
                _ => fail!("an array of {} is used outside the branch or loop that makes it", entry.ty),
            }
        }
        Ok(self.values[&id])
    }

    fn node(&mut self, node: &Node) -> Result<()> {
        let operands = node.operands.iter().map(|&id| self.value(id)).collect::<Result<Vec<_>>>()?;
        self.b.set_origin(&node.origin);
        self.values.extend(node.results.iter().copied().zip(self.b.push(node.op.clone(), &operands)?));
        Ok(())
    }

    /// A value that stays valid when state changes.
    fn lasting(&mut self, id: Id) -> Result<Value> {
        let value = self.value(id)?;
        let is_state = self.b.graph().producer(value).is_some_and(|node| matches!(node.op(), Op::State(_)));
        Ok(if is_state { self.b.push(Op::Reshape(self.b.ty(value).shape().into()), &[value])?[0] } else { value })
    }

    fn store(&mut self, slot: Id, value: Value) -> Result<()> {
        let (slot, count) = (self.slot(slot), self.b.ty(value).elements());
        if self.b.module().state(slot).ty() == self.b.ty(value) {
            self.b.assign(slot, value)?;
        } else {
            let (flat, places) = (self.b.reshape(value, [&count])?, self.b.iota(Type::new(DType::I32, [&count]), 0)?);
            self.b.scatter_state(Combiner::Replace, slot, flat, &[places])?;
        }
        Ok(())
    }
}

impl Draft {
    pub(super) fn write(
        &self,
        module: &mut Module,
        name: &str,
        nodes: &[Rc<Node>],
        [inputs, outputs]: [&[(String, Id)]; 2],
        stores: &[Store],
    ) -> Result<FunctionGraph> {
        let (b, values, slots) = (Builder::new(module, name), HashMap::default(), HashMap::default());
        let mut writer = Writer { draft: self, b, values, slots };
        for (name, id) in inputs {
            writer.values.insert(*id, writer.b.input(name, self.ty(*id).clone()));
        }
        let results: Vec<_> = outputs.iter().map(|(_, id)| *id).chain(stores.iter().map(|(_, id)| *id)).collect();
        self.live(nodes, &results).0.into_iter().try_for_each(|node| writer.node(node))?;
        let values = results.iter().map(|&id| writer.lasting(id)).collect::<Result<Vec<_>>>()?;
        outputs.iter().zip(&values).for_each(|((name, _), &value)| writer.b.output(name, value));
        stores.iter().zip(&values[outputs.len()..]).try_for_each(|(&(slot, _), &value)| writer.store(slot, value))?;
        Ok(writer.b.finish()?)
    }

    /// The module whose one function is the code that is not in a body.
    pub(crate) fn finish(&self, inputs: &[(String, Id)], outputs: &[(String, Id)], stores: &[Store]) -> Result<Module> {
        let mut module = self.module.clone();
        let function = self.write(&mut module, MAIN, &self.frames[0].nodes, [inputs, outputs], stores)?;
        module.add_function(function)?;
        Ok(module)
    }

    /// The inputs that these results depend on.
    pub(crate) fn needed_by(&self, results: &[Id]) -> HashSet<Id> {
        self.live(&self.frames[0].nodes, results).1.into_iter().collect()
    }

    /// The inputs that a value is computed from, in whichever body.
    pub(crate) fn depends_on(&self, id: Id) -> Vec<Id> {
        let nodes = self.frames.iter().flat_map(|frame| &frame.nodes).filter(|node| !node.op.has_effect());
        self.live(&nodes.cloned().collect::<Vec<_>>(), &[id]).1.into_iter().collect()
    }

    /// Computes a value now, from the inputs whose data is known.
    pub(crate) fn evaluate(&self, id: Id, data: impl Fn(Id) -> Option<Tensor>) -> Result<Tensor> {
        if let Some(tensor) = data(id) {
            return Ok(tensor);
        }
        let nodes: Vec<_> = self.frames.iter().flat_map(|frame| &frame.nodes).cloned().collect();
        // Measures always count as live, so those of unknown data are left out beforehand.
        let (mut unknown, mut inputs, mut tensors, mut known) = (HashSet::default(), vec![], vec![], vec![]);
        for node in nodes {
            let is_unknown = |&operand: &Id| match &self.entry(self.resolve(operand)).source {
                Source::Node(_) => unknown.contains(&self.resolve(operand)),
                _ => data(self.resolve(operand)).is_none(),
            };
            if node.operands.iter().any(is_unknown) { unknown.extend(node.results.clone()) } else { known.push(node) }
        }
        known.retain(|node| !node.op.has_effect() || matches!(node.op, Op::Measure { .. }));
        if unknown.contains(&id) || self.node(id).is_none() {
            fail!("this depends on an input, on state or on a loop, so it is not known at compile time");
        }
        for needed in self.live(&known, &[id]).1 {
            inputs.extend(data(needed).map(|tensor| (tensors.push(tensor), (format!("{needed:?}"), needed)).1));
        }
        let mut module = self.module.clone();
        let function = self.write(&mut module, MAIN, &known, [&inputs, &[("value".into(), id)]], &[])?;
        module.add_function(function)?;
        let mut interpreter = Interpreter::new(&module, &Bindings::new())?.with_max_iterations(MAX_TURNS);
        Ok(interpreter.run(MAIN, &tensors)?.swap_remove(0))
    }

    /// Whether a later function could have a value without a slot for it.
    pub(crate) fn outlives_a_run(&self, id: Id) -> bool {
        let entry = self.entry(self.resolve(id));
        entry.is_free
            || matches!(entry.source, Source::Slot(..))
            || matches!(&entry.source, Source::Node(node) if matches!(node.op, Op::Constant(_)))
    }

    /// A slot with room for a value, whatever the data.
    pub(crate) fn slot_for(&mut self, id: Id) -> Id {
        let ty = self.ty(id).clone();
        let is_measured = ty.shape().iter().any(|dim| self.is_measured(dim));
        let stored = if is_measured { Type::new(ty.dtype(), [self.most(&ty.elements())]) } else { ty.clone() };
        self.add(ty, Source::Slot(format!("{}{}", flowg_ir::State::KEPT, id.0).into(), stored))
    }

    /// The name and the type of the slot that a value lies in.
    pub(crate) fn home(&self, id: Id) -> Option<(&str, &Type)> {
        if let Source::Slot(name, ty) = &self.entry(self.resolve(id)).source { Some((name, ty)) } else { None }
    }
}
