//! Cuts a function with branches, loops or measures into straight blocks, which pass values on through state slots.

use std::collections::{HashMap, HashSet};

use flowg_ir::{
    BinaryOp, Builder, DType, Dim, FunctionGraph, Module, Node, Op, Result, Scalar, StateId, Type, Value, Wire,
};

use super::reuse::{ancestor, last_reads, overwritten};
use super::{Exit, Loop};

/// The iterations that a loop is expected to take if it does not say.
const USUAL_ITERATIONS: i64 = 32;
/// The longest chain of views over a constant that each block repeats for itself.
const MAX_REPEATED: usize = 8;

pub(super) struct Flow {
    /// Functions with no inputs and no outputs.
    pub(super) blocks: Vec<(FunctionGraph, Exit<StateId>)>,
    pub(super) inputs: Vec<StateId>,
    pub(super) outputs: Vec<StateId>,
    pub(super) loops: Vec<Loop>,
}

pub(super) fn has_control(graph: &FunctionGraph) -> bool {
    let is_control = |op: &Op| matches!(op, Op::If(_) | Op::While { .. } | Op::Measure { .. } | Op::Publish(_));
    graph.nodes().iter().any(|node| is_control(node.op()))
}

/// Adds the slots that it needs to `module`.
pub(super) fn flatten(module: &mut Module, graph: &FunctionGraph) -> Result<Flow> {
    let mut cutter = Cutter { module, calls: vec![], blocks: vec![(vec![], Exit::End)], loops: vec![] };
    let inputs: Vec<_> = graph.inputs().iter().map(|(_, input)| cutter.slot(graph.ty(*input))).collect();
    let first_own = cutter.module.states().len();
    let mut outputs = Vec::new();
    for (result, (name, _)) in cutter.inline(graph, slots(&inputs), &[], &[])?.into_iter().zip(graph.outputs()) {
        let slot = match result {
            Held::Slot(slot) if slot.index() >= first_own && !outputs.contains(&slot) => slot,
            _ => cutter.stored(result, name),
        };
        outputs.push(slot);
    }
    let (blocks, loops) = (cutter.build(graph.name())?, cutter.loops);
    Ok(Flow { blocks, inputs, outputs, loops })
}

/// A value of the function, with all bodies written out.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Held {
    /// The latest version.
    Slot(StateId),
    /// A call's number, and which of its results.
    Result(usize, usize),
}

fn slots(slots: &[StateId]) -> Vec<Held> {
    slots.iter().copied().map(Held::Slot).collect()
}

/// One node of a block.
struct Call {
    op: Op,
    operands: Vec<Held>,
    /// Whether it updates its first operand, a slot, in place.
    updates: bool,
    types: Vec<Type>,
    origin: String,
    block: usize,
    /// If it is a constant, or a view of one: through how many nodes.
    repeated: Option<usize>,
}

struct Cutter<'m> {
    module: &'m mut Module,
    calls: Vec<Call>,
    /// The calls of each. The last is still open.
    blocks: Vec<(Vec<usize>, Exit<StateId>)>,
    loops: Vec<Loop>,
}

impl Cutter<'_> {
    fn ty(&self, held: Held) -> &Type {
        match held {
            Held::Slot(slot) => self.module.state(slot).ty(),
            Held::Result(call, index) => &self.calls[call].types[index],
        }
    }

    fn slot(&mut self, ty: &Type) -> StateId {
        self.module.add_state("", ty.clone())
    }

    fn call(&mut self, op: Op, operands: &[Held], updates: bool, origin: &str) -> Result<Vec<Held>> {
        let types = op.result_types(self.module, &operands.iter().map(|&held| self.ty(held)).collect::<Vec<_>>())?;
        let repeated = match (&op, operands) {
            (_, []) => Some(1),
            (Op::Reshape(_) | Op::Broadcast(_) | Op::Transpose(_), &[Held::Result(call, _)]) => {
                self.calls[call].repeated.map(|length| length + 1).filter(|&length| length <= MAX_REPEATED)
            }
            _ => None,
        };
        let (number, block) = (self.calls.len(), self.blocks.len() - 1);
        let results = (0..types.len()).map(|index| if updates { operands[0] } else { Held::Result(number, index) });
        let results = results.collect();
        self.calls.push(Call { op, operands: operands.into(), updates, types, origin: origin.into(), block, repeated });
        self.blocks[block].0.push(number);
        Ok(results)
    }

    /// A value that stays as it is when slots change.
    fn copy(&mut self, value: Held, origin: &str) -> Result<Held> {
        Ok(self.call(Op::Reshape(self.ty(value).shape().into()), &[value], false, origin)?[0])
    }

    /// Overwrites the slots all at once, so that a value may be one of them.
    fn store(&mut self, targets: &[StateId], values: &[Held], origin: &str) -> Result<()> {
        let mut changes = Vec::new();
        for (&target, &value) in targets.iter().zip(values).filter(|(target, value)| Held::Slot(**target) != **value) {
            let value = match value {
                Held::Slot(slot) if targets.contains(&slot) => self.copy(value, origin)?,
                _ => value,
            };
            changes.push([Held::Slot(target), value]);
        }
        changes.iter().try_for_each(|change| self.call(Op::Assign, change, true, origin).map(drop))
    }

    /// A new slot that holds `value`.
    fn stored(&mut self, value: Held, origin: &str) -> StateId {
        let slot = self.slot(&self.ty(value).clone());
        self.store(&[slot], &[value], origin).expect("the slot has the value's type");
        slot
    }

    /// Ends the open block, whose exit the caller sets, and gives its number.
    fn cut(&mut self) -> usize {
        self.blocks.push((vec![], Exit::End));
        self.blocks.len() - 2
    }

    /// The outputs of `graph`. It may overwrite the slots of the arguments that are `free`, and its outputs
    /// may go to their `homes` as soon as those are no longer read.
    fn inline(
        &mut self,
        graph: &FunctionGraph,
        arguments: Vec<Held>,
        free: &[bool],
        homes: &[StateId],
    ) -> Result<Vec<Held>> {
        let inputs = || graph.inputs().iter().map(|(_, input)| *input);
        let (mut held, last_reads) = (inputs().zip(arguments).collect::<HashMap<_, _>>(), last_reads(graph));
        let owned = inputs().zip(free).filter(|(_, is_free)| **is_free).map(|(input, _)| input);
        let mut owned: HashSet<_> = owned.collect();
        let mut homes: HashMap<_, _> =
            graph.outputs().iter().map(|(_, output)| *output).zip(homes.iter().copied()).collect();
        for (slot, version, value) in overwritten(graph) {
            owned.insert(version);
            held.insert(version, Held::Slot(slot));
            homes.insert(value, slot);
        }
        for ((number, node), _) in graph.nodes().iter().enumerate().zip(graph.live_nodes()).filter(|(_, live)| *live) {
            let operands: Vec<_> = node.operands().iter().map(|operand| held[operand]).collect();
            let is_free = |operand: &Value| {
                owned.contains(operand)
                    && last_reads[operand.index()] == number
                    && operands.iter().filter(|&&other| other == held[operand]).count() == 1
            };
            let free: Vec<_> = node.operands().iter().map(is_free).collect();
            // The value that lies in a slot, and is read later.
            let occupant = |slot: Held, owned: &HashSet<Value>, held: &HashMap<Value, Held>| {
                owned.iter().copied().find(|value| held.get(value) == Some(&slot) && last_reads[value.index()] > number)
            };
            let is_in_place = matches!(node.op(), Op::Scatter(_)) && !node.updates_state() && free[0];
            let results = match node.op() {
                Op::State(slot) => vec![Held::Slot(*slot)],
                Op::If(branches) => self.branch(node, [&branches[0], &branches[1]], &operands, &free)?,
                Op::While { body, turns } => self.repeat(node, body, turns, operands, &free)?,
                Op::Measure { symbol, bound } => vec![self.measure(node, symbol, bound, operands[0])?],
                Op::Publish(slot) => {
                    self.store(&[*slot], &operands, node.origin())?;
                    vec![self.copy(operands[0], node.origin())?]
                }
                Op::Assign => {
                    // What has taken the slot over moves out, if it is wanted later.
                    if let Some(heir) = occupant(operands[0], &owned, &held) {
                        held.insert(heir, self.copy(operands[0], node.origin())?);
                        owned.remove(&heir);
                    }
                    if operands[0] == operands[1] {
                        operands[..1].into()
                    } else {
                        self.call(Op::Assign, &operands, true, node.origin())?
                    }
                }
                op => self.call(op.clone(), &operands, node.updates_state() || is_in_place, node.origin())?,
            };
            if is_in_place || matches!(node.op(), Op::If(_) | Op::While { .. }) {
                owned.extend(node.results());
            }
            held.extend(node.results().iter().copied().zip(results));
            for (&result, &home) in node.results().iter().filter_map(|result| homes.get_key_value(result)) {
                let is_taken = || occupant(Held::Slot(home), &owned, &held).is_some();
                let is_shared = last_reads[result.index()] > number && !node.operands().is_empty();
                if is_shared && matches!(held[&result], Held::Result(..)) && !is_taken() {
                    self.store(&[home], &[held[&result]], node.origin())?;
                    held.insert(result, Held::Slot(home));
                }
            }
        }
        Ok(graph.outputs().iter().map(|(_, output)| held[output]).collect())
    }

    fn branch(
        &mut self,
        node: &Node,
        branches: [&FunctionGraph; 2],
        operands: &[Held],
        free: &[bool],
    ) -> Result<Vec<Held>> {
        let (flag, mut results) = (self.stored(operands[0], node.origin()), Vec::new());
        let (operands, mut taken) = (&operands[1..], vec![false; operands.len() - 1]);
        for (output, (_, value)) in branches[0].outputs().iter().enumerate() {
            let donor =
                branches.iter().filter_map(|branch| ancestor(branch, output)).find(|&at| free[at + 1] && !taken[at]);
            results.push(match donor.map(|at| (at, operands[at])) {
                Some((at, Held::Slot(slot))) => (taken[at] = true, slot).1,
                _ => self.slot(branches[0].ty(*value)),
            });
        }
        let before = self.cut();
        let mut ends = Vec::new();
        for branch in branches {
            let values = self.inline(branch, operands.to_vec(), &taken, &results)?;
            self.store(&results, &values, node.origin())?;
            ends.push(self.cut());
        }
        self.blocks[before].1 = Exit::Branch { flag, then: before + 1, otherwise: ends[0] + 1 };
        ends.iter().for_each(|&end| self.blocks[end].1 = Exit::Jump(ends[1] + 1));
        Ok(slots(&results))
    }

    fn repeat(
        &mut self,
        node: &Node,
        body: &FunctionGraph,
        turns: &Dim,
        mut operands: Vec<Held>,
        free: &[bool],
    ) -> Result<Vec<Held>> {
        let count = body.outputs().len();
        let own = |(&first, &is_free)| match first {
            Held::Slot(slot) if is_free => slot,
            _ => self.stored(first, node.origin()),
        };
        let carried: Vec<_> = operands[..count].iter().zip(free).map(own).collect();
        operands.splice(..count, slots(&carried[1..]));
        let (before, outer_loops) = (self.cut(), self.loops.len());
        let next = self.inline(body, operands, &vec![true; count - 1], &carried)?;
        self.store(&carried, &next, node.origin())?;
        let last = self.cut();
        for block in [before, last] {
            self.blocks[block].1 = Exit::Branch { flag: carried[0], then: before + 1, otherwise: last + 1 };
        }
        let times = if turns.as_const() == Some(0) { USUAL_ITERATIONS.into() } else { turns.clone() };
        let inner = self.loops.split_off(outer_loops);
        self.loops.push(Loop { blocks: before + 1..last + 1, times, inner });
        Ok(slots(&carried[1..]))
    }

    fn measure(&mut self, node: &Node, symbol: &str, bound: &Dim, count: Held) -> Result<Held> {
        // Unsigned numbers stay so until they are within the bound.
        let wide = if self.ty(count).dtype() == DType::U64 { DType::U64 } else { DType::I64 };
        let mut call = |op, operands: &[Held]| self.call(op, operands, false, node.origin()).map(|results| results[0]);
        let count = call(Op::Cast(wide), &[count])?;
        let (least, most) = (Op::Literal(Scalar::Int(0), wide), Op::DimValue(bound.maximum(&0.into()), wide));
        let (least, most) = (call(least, &[])?, call(most, &[])?);
        let count = call(Op::Binary(BinaryOp::Max), &[count, least])?;
        let count = call(Op::Binary(BinaryOp::Min), &[count, most])?;
        let count = call(Op::Cast(DType::I32), &[count])?;
        let (count, block) = (self.stored(count, node.origin()), self.cut());
        self.blocks[block].1 = Exit::Measure { count, symbol: symbol.into(), next: block + 1 };
        Ok(Held::Slot(count))
    }

    fn build(&mut self, name: &str) -> Result<Vec<(FunctionGraph, Exit<StateId>)>> {
        let mut passed = HashMap::new();
        for call in &self.calls {
            for &operand in &call.operands {
                if let Held::Result(source, index) = operand
                    && let Call { block, repeated: None, types, .. } = &self.calls[source]
                    && *block != call.block
                {
                    passed.entry(operand).or_insert_with(|| self.module.add_state("", types[index].clone()));
                }
            }
        }
        let block = |(calls, exit): &(Vec<usize>, Exit<StateId>)| {
            let b = Builder::new(self.module, name);
            let mut writer = Writer { b, calls: &self.calls, passed: &passed, values: HashMap::new() };
            for &call in calls.iter().filter(|&&call| self.calls[call].repeated.is_none()) {
                writer.write(call)?;
            }
            Ok((writer.b.finish()?, exit.clone()))
        };
        self.blocks.iter().map(block).collect()
    }
}

/// Writes the function of one block.
struct Writer<'a> {
    b: Builder<'a>,
    calls: &'a [Call],
    /// The slot of each result that another block uses.
    passed: &'a HashMap<Held, StateId>,
    values: HashMap<Held, Value>,
}

impl Writer<'_> {
    fn value(&mut self, held: Held) -> Result<Value> {
        match (held, self.passed.get(&held)) {
            (Held::Slot(slot), _) | (_, Some(&slot)) => return self.b.state(slot),
            (Held::Result(call, _), None) if !self.values.contains_key(&held) => self.write(call)?,
            _ => {}
        }
        Ok(self.values[&held])
    }

    fn write(&mut self, number: usize) -> Result<()> {
        let call = &self.calls[number];
        let operands = call.operands.iter().map(|&held| self.value(held)).collect::<Result<Vec<_>>>()?;
        let wire = |index| if call.updates && index == 0 { Wire::BorrowMut } else { Wire::Read };
        self.b.set_origin(&call.origin);
        let results =
            self.b.push_wired(call.op.clone(), &operands, &(0..operands.len()).map(wire).collect::<Vec<_>>())?;
        for (index, value) in results.into_iter().enumerate() {
            match self.passed.get(&Held::Result(number, index)) {
                Some(&slot) => _ = self.b.assign(slot, value)?,
                None => _ = self.values.insert(Held::Result(number, index), value),
            }
        }
        Ok(())
    }
}
