//! The verifier: types, order of definition, and wires.

use foldhash::{HashMap, HashSet};

use crate::error::ensure;
use crate::graph::place;
use crate::infer::{infer, well_formed};
use crate::{Dim, Error, FunctionGraph, Module, Node, Op, Result, State, StateId, Type, Value, Wire};

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Owned,
    Constant,
    Version(StateId),
    Moved,
    Stale,
}

/// Follows what may still be done with each value as nodes go by in program order.
#[derive(Default)]
pub(crate) struct Ownership {
    status: HashMap<Value, Status>,
    versions: HashMap<StateId, Value>,
}

impl Ownership {
    pub(crate) fn define(&mut self, input: Value) {
        self.status.insert(input, Status::Owned);
    }

    /// The latest version of a slot, if the function has touched it.
    pub(crate) fn version(&self, slot: StateId) -> Option<Value> {
        self.versions.get(&slot).copied()
    }

    fn live(&self, value: Value) -> Result<Status, &'static str> {
        match self.status.get(&value) {
            None => Err("is not defined before its use"),
            Some(Status::Moved) => Err("is used after it was moved"),
            Some(Status::Stale) => Err("is a stale version of a state slot that has since been updated"),
            Some(status) => Ok(*status),
        }
    }

    /// Checks a node's wires, and records their effect only if all are sound.
    pub(crate) fn step(&mut self, node: &Node) -> Result<(), String> {
        let Node { op, operands, wires, results, .. } = node;
        ensure!(wires.len() == operands.len(), "it has {} wires for {} operands", wires.len(), operands.len());
        ensure!(*op != Op::Assign || wires.first() == Some(&Wire::BorrowMut), "it must mutably borrow its target");
        let mut defined = match op {
            Op::Constant(_) => Status::Constant,
            Op::State(slot) if self.versions.contains_key(slot) => return Err("the slot is named twice".into()),
            Op::State(slot) => Status::Version(*slot),
            _ => Status::Owned,
        };
        let mut uses = HashMap::<Value, usize>::default();
        operands.iter().for_each(|&operand| *uses.entry(operand).or_default() += 1);
        for (index, (&operand, &wire)) in operands.iter().zip(wires).enumerate() {
            let status = self.live(operand).map_err(|cause| format!("operand {index} {cause}"))?;
            ensure!(wire == Wire::Read || uses[&operand] == 1, "operand {index} is taken and also used by this node");
            match wire {
                Wire::Read => {}
                Wire::Move => {
                    ensure!(status == Status::Owned, "operand {index} is a constant or state: it cannot move")
                }
                Wire::BorrowMut => {
                    let target = index == 0 && matches!(op, Op::Scatter(_) | Op::Assign);
                    ensure!(target, "only the target of a scatter or an assignment can be mutably borrowed");
                    ensure!(matches!(status, Status::Version(_)), "only a state version can be mutably borrowed");
                    defined = status;
                }
            }
        }
        for (&operand, wire) in operands.iter().zip(wires).filter(|(_, wire)| **wire != Wire::Read) {
            self.status.insert(operand, if *wire == Wire::Move { Status::Moved } else { Status::Stale });
        }
        for &result in results {
            self.status.insert(result, defined);
            if let Status::Version(slot) = defined {
                self.versions.insert(slot, result);
            }
        }
        Ok(())
    }
}

fn declared(module: &Module, dim: &Dim) -> Result<(), String> {
    ensure!(!dim.is_overflow(), "a dimension overflows");
    match dim.symbols().into_iter().find(|name| module.symbol(name).is_none()) {
        Some(name) => Err(format!("symbol {name} is not declared in the module")),
        None => Ok(()),
    }
}

fn check_type(module: &Module, ty: &Type) -> Result<(), String> {
    well_formed(ty)?;
    ty.shape().iter().try_for_each(|dim| declared(module, dim))
}

pub(crate) fn states(module: &Module) -> Result<()> {
    module.states().iter().try_for_each(|state| {
        check_type(module, state.ty()).map_err(|cause| Error::invalid(format!("state {:?}", state.name()), cause))
    })
}

pub(crate) fn function(module: &Module, graph: &FunctionGraph) -> Result<()> {
    crate::body::written_out(graph)?;
    let mut unknown = HashSet::default();
    if let Some((symbol, _)) = graph.measured().into_iter().find(|(symbol, _)| !unknown.insert(*symbol)) {
        return Err(Error::invalid(format!("function {:?}", graph.name), format!("symbol {symbol} is measured twice")));
    }
    let is_metrics =
        |slot: StateId| module.states().get(slot.index()).is_some_and(|x| x.name().starts_with(State::METRICS));
    if graph.effects().publishes
        && graph.nodes.iter().any(|node| matches!(node.op, Op::State(slot) if is_metrics(slot)))
    {
        return Err(Error::invalid(
            format!("function {:?}", graph.name),
            "it publishes metrics, so it cannot read any",
        ));
    }
    Verifier { module, seen: HashSet::default(), unknown }.function(graph)
}

struct Verifier<'a> {
    module: &'a Module,
    /// Bodies of custom operations that have passed, so that a shared one is checked once.
    seen: HashSet<*const FunctionGraph>,
    /// The measured symbols that have no value at this point.
    unknown: HashSet<&'a str>,
}

impl<'a> Verifier<'a> {
    fn known(&self, dim: &Dim) -> Result<(), String> {
        declared(self.module, dim)?;
        match dim.symbols().into_iter().find(|name| self.unknown.contains(name)) {
            Some(name) => Err(format!("symbol {name} is used where it has not been measured")),
            None => Ok(()),
        }
    }

    fn function(&mut self, graph: &'a FunctionGraph) -> Result<()> {
        let port =
            |kind, name, cause: &str| Error::invalid(format!("function {:?}: {kind} {name:?}", graph.name), cause);
        let mut ownership = Ownership::default();
        for (kind, ports) in [("input", &graph.inputs), ("output", &graph.outputs)] {
            let mut names = HashSet::default();
            if let Some((name, _)) = ports.iter().find(|(name, _)| !names.insert(name)) {
                return Err(port(kind, name, "the name is used twice"));
            }
        }
        for (name, value) in &graph.inputs {
            let ty = graph.ty(*value);
            let sound = well_formed(ty).and_then(|()| ty.shape().iter().try_for_each(|dim| self.known(dim)));
            sound.map_err(|cause| port("input", name, &cause))?;
            ownership.define(*value);
        }
        for node in &graph.nodes {
            let here = || place(&graph.name, &node.origin, &node.op);
            ownership
                .step(node)
                .and_then(|()| self.types(graph, node))
                .map_err(|cause| Error::invalid(here(), cause))?;
            if let Op::Custom(custom) = &node.op
                && let Some(body) = custom.body()
                && self.seen.insert(body)
            {
                self.function(body).map_err(|error| error.within(here()))?;
            }
            for body in node.op.bodies() {
                self.function(body).map_err(|error| error.within(here()))?;
                self.unknown.extend(body.measured().into_iter().map(|(symbol, _)| symbol));
            }
            if let Op::Measure { symbol, .. } = &node.op {
                self.unknown.remove(&**symbol);
            }
        }
        for (name, value) in &graph.outputs {
            ownership.live(*value).map_err(|cause| port("output", name, &format!("it {cause}")))?;
        }
        Ok(())
    }

    fn types(&self, graph: &FunctionGraph, node: &Node) -> Result<(), String> {
        let operands: Vec<_> = node.operands.iter().map(|&value| graph.ty(value)).collect();
        let recorded: Vec<_> = node.results.iter().map(|&value| graph.ty(value).clone()).collect();
        let inferred = infer(self.module, &node.op, &operands)?;
        ensure!(inferred == recorded, "it gives {inferred:?}, but its results are {recorded:?}");
        let mut dims: Vec<_> = recorded.iter().flat_map(Type::shape).cloned().collect();
        match &node.op {
            Op::If(_) => {}
            Op::While { turns, .. } => dims.push(turns.clone()),
            Op::Map { shape, .. } => dims.extend(shape.clone()),
            op => {
                op.map_dims(|dim| dims.push_mut(dim.clone()).clone());
            }
        }
        dims.iter().try_for_each(|dim| self.known(dim))
    }
}
