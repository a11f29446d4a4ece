//! An imported model as a function. Its nodes are copied in at each call, and its state becomes variables.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;

use flowg_ir::{Bindings, CompareOp, Constant, DType, Dim, FunctionGraph, Module, Node, Op, Tensor, Value, Wire};
use foldhash::HashMap;

use super::Evaluator;
use super::call::{Given, arrange};
use crate::draft::Id;
use crate::effects::Effects;
use crate::fault::{Fault, Result, fail};
use crate::value::{Val, Variable};

/// The metadata that lists sizes which must not be negative.
const ASSUMPTIONS: &str = "sizes.assumed";

pub(crate) struct Model {
    name: String,
    module: Module,
    sizes: Bindings,
    states: Vec<Variable>,
    /// By [`flowg_ir::ConstId::index`], those that have been used.
    constants: RefCell<HashMap<usize, Id>>,
}

impl Model {
    fn function(&self) -> &FunctionGraph {
        self.module.function("main").unwrap_or(&self.module.functions()[0])
    }

    pub(super) fn signature(&self) -> String {
        let function = self.function();
        let inputs: Vec<_> = function.inputs().iter().map(|(name, x)| format!("{name}: {}", function.ty(*x))).collect();
        format!("{}({})", self.name, inputs.join(", "))
    }

    fn weight(&self, name: &str) -> Result<usize> {
        let names = || self.module.constants().iter().map(Constant::name);
        let missing = || Fault::new(format!("`{}` has no weight `{name}`", self.name)).suggest(name, names());
        names().position(|known| known == name).ok_or_else(missing)
    }
}

/// One call on its way into the draft.
struct Copy<'a> {
    model: &'a Model,
    symbols: HashMap<String, Dim>,
    /// What stands in for the results of named nodes.
    replaced: Vec<Given>,
}

impl Copy<'_> {
    fn dim(&self, dim: &Dim) -> Dim {
        dim.substitute(|name| self.symbols.get(name).cloned())
    }
}

impl Evaluator {
    pub(super) fn import_model(&mut self, name: &str, path: &Path, given: Vec<Given>) -> Result<Val> {
        let mut sizes = Bindings::new();
        for size in given {
            sizes.set(
                size.name.as_deref().ok_or_else(|| Fault::new("each size needs its name"))?,
                self.integer(&size.value)?,
            );
        }
        let module = self.importing(|e| e.source.import(path, &sizes).map_err(Fault::new))?;
        if module.functions().is_empty() {
            fail!("{} has no function", path.display());
        }
        let mut states = Vec::new();
        for state in module.states() {
            let ty = state.ty().map_dims(|dim| dim.substitute(|name| sizes.get(name).map(Dim::from)));
            if let Some(open) = ty.elements().symbols().first() {
                let fault =
                    Fault::new(format!("the state {:?} of this model is {ty}, which needs sizes", state.name()));
                return Err(fault.help(format!("add them: `with ({open} = 1)`")));
            }
            let like = self.d.given(ty);
            states.push(self.zero_state(&format!("{name}.{}", state.name()), &like.into())?);
        }
        Ok(Val::Model(Rc::new(Model { name: name.into(), module, sizes, states, constants: RefCell::default() })))
    }

    fn constant_of(&mut self, model: &Model, index: usize) -> Result<Id> {
        if !model.constants.borrow().contains_key(&index) {
            let id = self.d.constant(model.module.constants()[index].clone())?;
            model.constants.borrow_mut().insert(index, id);
        }
        Ok(model.constants.borrow()[&index])
    }

    pub(super) fn weight_of(&mut self, model: &Model, name: &str) -> Result<Val> {
        Ok(self.constant_of(model, model.weight(name)?)?.into())
    }

    /// The bytes of a weight as they are stored, a row of them for each of its rows.
    pub(crate) fn stored_bytes(&mut self, model: &Model, name: &str) -> Result<Val> {
        let weight = &model.module.constants()[model.weight(name)?];
        let mut shape = weight.shape();
        shape.pop();
        shape.push(weight.data().len() / shape.iter().product::<usize>().max(1));
        Ok(self.d.constant(Constant::new(name, Tensor::from_bytes(DType::U8, shape, weight.data().clone())?))?.into())
    }

    pub(super) fn call_model(&mut self, model: &Model, given: Vec<Given>) -> Result<Val> {
        if self.maps > 0 && !model.states.is_empty() {
            fail!("a map cannot call a model that has state");
        }
        let function = model.function();
        let names: Vec<_> = function.inputs().iter().map(|(name, _)| name.as_str()).collect();
        let is_node = |name: &str| !names.contains(&name) && function.nodes().iter().any(|node| node.origin() == name);
        let (replaced, given) = given.into_iter().partition(|argument| argument.name.as_deref().is_some_and(is_node));
        let symbols = model.sizes.iter().map(|(name, size)| (name.into(), size.into())).collect();
        let (mut copy, mut arguments) = (Copy { model, symbols, replaced }, Vec::new());
        for (slot, (name, input)) in arrange(&model.name, &names, given)?.into_iter().zip(function.inputs()) {
            let (ty, Some(argument)) = (function.ty(*input), slot) else {
                fail!("`{}` needs `{name}`", model.signature())
            };
            let is_float = self.promote(std::slice::from_ref(&argument.value))?.0.is_float();
            let id = *arguments.push_mut(self.declared(&argument.value, ty.dtype())?);
            for (symbol, size) in
                ty.shape().iter().zip(self.d.shape(id)).filter_map(|(x, size)| Some((x.as_symbol()?, size)))
            {
                copy.symbols.entry(symbol.into()).or_insert(size);
            }
            let wanted = ty.map_dims(|dim| copy.dim(dim));
            if wanted != *self.d.ty(id) || is_float && !ty.dtype().is_float() {
                fail!("`{name}` of `{}` must be {wanted}, but it is {}", model.name, self.describe(&argument.value));
            }
        }
        let mut needs: Vec<Dim> = Vec::new();
        for symbol in model.module.symbols().iter().filter(|symbol| copy.symbols.contains_key(symbol.name())) {
            let is_open = copy.dim(&symbol.dim()).as_const().is_none();
            needs.extend((!is_open || symbol.min() > 1).then(|| symbol.dim() - symbol.min()));
            needs.extend(symbol.max().map(|max| Dim::from(max) - symbol.dim()));
        }
        needs.extend(
            model
                .module
                .metadata()
                .texts(ASSUMPTIONS)
                .unwrap_or_default()
                .iter()
                .map(|x| x.parse().unwrap_or((-1).into())),
        );
        for need in needs {
            self.require_size(
                &copy.dim(&need),
                &format!("`{}` takes only sizes for which {need} is not negative", model.name),
            )?;
        }
        let origin = self.d.origin.clone();
        let results = self.copy_graph(&mut copy, function, &arguments);
        self.d.origin = origin;
        let (mut results, effects) =
            (results?, Effects::load(model.module.metadata()).transpose().map_err(Fault::new)?);
        if let Some(effects) = effects {
            let own = results.split_off(effects.results.min(results.len()));
            for (number, check) in effects.checks.iter().enumerate() {
                let Some(&failure) = effects.failure.and_then(|output| own.get(output)) else { break };
                let holds = self.d.compare(CompareOp::Ne, failure, number)?;
                self.require(holds, &Val::Text(format!("a check has failed at {}", check.place).into()))?;
            }
        }
        match &results[..] {
            &[only] => Ok(only.into()),
            all => Val::record(function.outputs().iter().zip(all).map(|((name, _), &id)| (name.as_str(), id.into()))),
        }
    }

    fn copy_graph(&mut self, copy: &mut Copy<'_>, graph: &FunctionGraph, arguments: &[Id]) -> Result<Vec<Id>> {
        let mut ids: HashMap<Value, Id> =
            graph.inputs().iter().map(|(_, input)| *input).zip(arguments.iter().copied()).collect();
        // For each version of state, its slot.
        let mut versions = HashMap::default();
        for (at, node) in graph.nodes().iter().enumerate() {
            self.d.origin = format!("{}.{}", copy.model.name, node.origin()).into();
            let operands: Vec<_> = node.operands().iter().map(|operand| ids[operand]).collect();
            let mut results = self.copy_node(copy, node, &operands)?;
            let slot = match node.op() {
                Op::State(slot) => Some(slot.index()),
                _ => (node.wires().first() == Some(&Wire::BorrowMut)).then(|| versions[&node.operands()[0]]),
            };
            if let Some(slot) = slot {
                versions.insert(node.results()[0], slot);
                copy.model.states[slot].set(results[0]);
            }
            let ends_origin = graph.nodes().get(at + 1).is_none_or(|next| next.origin() != node.origin());
            if let Some(found) =
                copy.replaced.iter().position(|x| ends_origin && x.name.as_deref() == Some(node.origin()))
            {
                let (own, new) = (self.d.ty(results[0]).clone(), copy.replaced.swap_remove(found).value);
                results[0] = self.array_of(&new, own.dtype())?;
                if *self.d.ty(results[0]) != own {
                    fail!(
                        "`{}` of `{}` must be {own}, but it is {}",
                        node.origin(),
                        copy.model.name,
                        self.describe(&new)
                    );
                }
            }
            ids.extend(node.results().iter().copied().zip(results));
        }
        Ok(graph.outputs().iter().map(|(_, output)| ids[output]).collect())
    }

    fn copy_node(&mut self, copy: &mut Copy<'_>, node: &Node, operands: &[Id]) -> Result<Vec<Id>> {
        let mut body = |e: &mut Self, graph: &FunctionGraph, arguments: &[Id]| {
            e.trace(&[], |e| e.copy_graph(copy, graph, arguments)).map(|(region, results, _)| (region, results))
        };
        let fresh =
            |e: &mut Self, firsts: &[Id]| firsts.iter().map(|&id| e.d.given(e.d.ty(id).clone())).collect::<Vec<_>>();
        let carried = |ids: [&[Id]; 3]| (0..ids[0].len()).map(|at| ids.map(|ids| ids[at])).collect::<Vec<_>>();
        match node.op() {
            Op::Constant(id) => Ok(vec![self.constant_of(copy.model, id.index())?]),
            Op::State(slot) => Ok(vec![copy.model.states[slot.index()].id()]),
            Op::Assign => Ok(vec![operands[1]]),
            Op::Publish(_) => Ok(operands.into()),
            Op::If([then, otherwise]) => {
                let branches = [body(self, then, &operands[1..])?, body(self, otherwise, &operands[1..])?];
                self.d.branch(operands[0], branches)
            }
            Op::While { body: turn, turns } => {
                let (firsts, fixed) = operands[1..].split_at(node.results().len());
                let parameters = fresh(self, firsts);
                let (region, next) = body(self, turn, &[&parameters, fixed].concat())?;
                self.d.repeat(
                    region,
                    [operands[0], next[0]],
                    &carried([&parameters, firsts, &next[1..]]),
                    copy.dim(turns),
                )
            }
            Op::Map { shape, targets, body: element } => {
                let (firsts, fixed) = operands.split_at(*targets);
                let indices: Vec<_> = shape.iter().map(|_| self.d.given(flowg_ir::Type::scalar(DType::I32))).collect();
                let parameters = fresh(self, firsts);
                let (region, next) = body(self, element, &[&indices, &parameters, fixed].concat())?;
                indices.iter().zip(shape).for_each(|(&index, len)| _ = self.d.known_below(index, copy.dim(len)));
                self.d.map(region, &indices, &carried([&parameters, firsts, &next]), &next[*targets..])
            }
            Op::Measure { symbol, bound } => {
                let size = self.measure(operands[0], &copy.dim(bound))?;
                copy.symbols.insert(symbol.to_string(), size.clone());
                Ok(vec![self.d.size(&size, DType::I32)?])
            }
            Op::Custom(custom) if let Some(graph) = custom.body() => {
                let outer = copy.symbols.clone();
                for (ty, &operand) in custom.operands().iter().zip(operands) {
                    let pairs = ty.shape().iter().zip(self.d.shape(operand));
                    copy.symbols.extend(pairs.filter_map(|(formal, size)| Some((formal.as_symbol()?.into(), size))));
                }
                (self.copy_graph(copy, graph, operands), copy.symbols = outer).0
            }
            op => self.d.push(op.map_dims(|dim| copy.dim(dim)), operands),
        }
    }
}
