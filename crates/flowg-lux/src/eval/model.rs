//! An imported model as a function. Its nodes are copied in at each call, and its state becomes variables.

use std::cell::{OnceCell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use flowg_ir::passes::{Exposed, expose_effects};
use flowg_ir::trace::{ASSUMPTIONS_KEY, Carried, Id};
use flowg_ir::{BinaryOp, Bindings, DType, Dim, FunctionGraph, Module, Node, Op, Value, Wire};
use foldhash::HashMap;

use super::Evaluator;
use super::call::{Given, arrange};
use crate::array_ops::ArrayOps;
use crate::effects::Effects;
use crate::fault::{Fault, Result, fail};
use crate::value::{Val, Variable};

/// What each call adds to a model's entropy: an odd number, so that no two calls draw alike.
const ENTROPY_STEP: i64 = 0x9e37_79b9;

#[derive(Clone)]
pub(crate) struct Model {
    pub(super) name: String,
    pub(super) module: Module,
    /// Its function with ports for assertions and entropy, which join those of the program.
    pub(super) exposed: Exposed,
    /// What the calls so far have added to its entropy, if it takes any.
    draws: Option<Variable>,
    pub(super) sizes: Bindings,
    states: Vec<Variable>,
    /// By [`flowg_ir::ConstId::index`], those that have been used.
    pub(super) constants: RefCell<HashMap<usize, Id>>,
    pub(super) path: PathBuf,
    /// Once it has been asked for: the model with its weights as the file has them, unless this one is that.
    pub(super) unfolded: OnceCell<Option<Rc<Model>>>,
}

pub(super) fn main_of(module: &Module) -> &FunctionGraph {
    module.function("main").unwrap_or(&module.functions()[0])
}

impl Model {
    fn function(&self) -> &FunctionGraph {
        main_of(&self.module)
    }

    pub(super) fn signature(&self) -> String {
        let function = self.function();
        let inputs: Vec<_> = function.inputs().iter().map(|(name, x)| format!("{name}: {}", function.ty(*x))).collect();
        format!("{}({})", self.name, inputs.join(", "))
    }
}

/// One call on its way into the trace.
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
        let mut module = self.importing(|e| e.source.import(path, &sizes).map_err(Fault::new))?;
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
            let like = self.trace.given(ty);
            states.push(self.zero_state(&format!("{name}.{}", state.name()), &like.into())?);
        }
        let function = main_of(&module).clone();
        let (exposed, zero) = (expose_effects(&mut module, &function)?, self.trace.literal(0, DType::U32)?);
        let draws = exposed.takes_entropy.then(|| self.lasting(zero.into()));
        let (name, path, constants, unfolded) = (name.into(), path.into(), RefCell::default(), OnceCell::new());
        Ok(Val::Model(Rc::new(Model { name, module, exposed, draws, sizes, states, constants, path, unfolded })))
    }

    pub(super) fn call_model(&mut self, model: &Model, given: Vec<Given>) -> Result<Val> {
        if self.maps > 0 && (!model.states.is_empty() || model.draws.is_some()) {
            fail!("a map cannot call a model that has state or draws random numbers");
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
                ty.shape().iter().zip(self.trace.shape(id)).filter_map(|(x, size)| Some((x.as_symbol()?, size)))
            {
                copy.symbols.entry(symbol.into()).or_insert(size);
            }
            let wanted = ty.map_dims(|dim| copy.dim(dim));
            if wanted != *self.trace.ty(id) || is_float && !ty.dtype().is_float() {
                fail!("`{name}` of `{}` must be {wanted}, but it is {}", model.name, self.describe(&argument.value));
            }
        }
        self.require_model_sizes(&copy)?;
        if let Some(draws) = &model.draws {
            draws.set(self.trace.with(BinaryOp::Add, draws.id(), ENTROPY_STEP)?);
            let entropy = self.trace.one(Op::Entropy, &[])?;
            arguments.push(self.trace.binary(BinaryOp::Add, entropy, draws.id())?);
        }
        let origin = self.trace.origin().clone();
        let results = self.copy_graph(&mut copy, &model.exposed.function, &arguments);
        self.trace.set_origin(origin);
        let results = self.checked_results(model, results?)?;
        match &results[..] {
            &[only] => Ok(only.into()),
            all => Val::record(function.outputs().iter().zip(all).map(|((name, _), &id)| (name.as_str(), id.into()))),
        }
    }

    /// Fails the run unless the sizes of a call are among those that the model takes.
    fn require_model_sizes(&mut self, copy: &Copy<'_>) -> Result<()> {
        let (module, mut needs) = (&copy.model.module, Vec::<Dim>::new());
        for symbol in module.symbols().iter().filter(|symbol| copy.symbols.contains_key(symbol.name())) {
            let is_open = copy.dim(&symbol.dim()).as_const().is_none();
            needs.extend((!is_open || symbol.min() > 1).then(|| symbol.dim() - symbol.min()));
            needs.extend(symbol.max().map(|max| Dim::from(max) - symbol.dim()));
        }
        let assumed = module.metadata().texts(ASSUMPTIONS_KEY).unwrap_or_default();
        needs.extend(assumed.iter().map(|need| need.parse().unwrap_or((-1).into())));
        for need in needs {
            let message = format!("`{}` takes only sizes for which {need} is not negative", copy.model.name);
            self.require_size(&copy.dim(&need), &message)?;
        }
        Ok(())
    }

    /// Makes a model's assertions, and the checks of a compiled Lux program, the caller's. It gives the other results.
    fn checked_results(&mut self, model: &Model, mut results: Vec<Id>) -> Result<Vec<Id>> {
        let assertions = &model.exposed.assertions;
        if let Some(failure) = results.pop_if(|_| !assertions.is_empty()) {
            self.require_none_of(failure, assertions.iter().cloned())?;
        }
        let Some(effects) = Effects::load(model.module.metadata())? else {
            return Ok(results);
        };
        let for_host = results.split_off(effects.results.min(results.len()));
        if let Some(&failure) = effects.failure.and_then(|output| for_host.get(output)) {
            let messages =
                effects.checks.iter().map(|check| format!("a check has failed at {}", effects.describe(check)));
            self.require_none_of(failure, messages)?;
        }
        Ok(results)
    }

    fn copy_graph(&mut self, copy: &mut Copy<'_>, graph: &FunctionGraph, arguments: &[Id]) -> Result<Vec<Id>> {
        let mut ids: HashMap<Value, Id> =
            graph.inputs().iter().map(|(_, input)| *input).zip(arguments.iter().copied()).collect();
        // For each version of state, its slot.
        let mut versions = HashMap::default();
        for (at, node) in graph.nodes().iter().enumerate() {
            self.trace.set_origin(format!("{}.{}", copy.model.name, node.origin()));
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
                let (own, new) = (self.trace.ty(results[0]).clone(), copy.replaced.swap_remove(found).value);
                results[0] = self.array_of(&new, own.dtype())?;
                if *self.trace.ty(results[0]) != own {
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
            e.in_body(&[], |e| e.copy_graph(copy, graph, arguments)).map(|(region, results, _)| (region, results))
        };
        let fresh = |e: &mut Self, firsts: &[Id]| firsts.iter().map(|&id| e.trace.given_like(id)).collect::<Vec<_>>();
        let carried = |[parameters, firsts, nexts]: [&[Id]; 3]| {
            let one = |at: usize| Carried { parameter: parameters[at], first: firsts[at], next: nexts[at] };
            (0..parameters.len()).map(one).collect::<Vec<_>>()
        };
        match node.op() {
            Op::Constant(id) => Ok(vec![self.constant_of(copy.model, id.index())?]),
            Op::State(slot) => Ok(vec![copy.model.states[slot.index()].id()]),
            Op::Assign => Ok(vec![operands[1]]),
            Op::Publish(_) => Ok(operands.into()),
            Op::If([then, otherwise]) => {
                let branches = [body(self, then, &operands[1..])?, body(self, otherwise, &operands[1..])?];
                self.branch(operands[0], branches)
            }
            Op::While { body: iteration, turns: iterations } => {
                self.has_model_loops = true;
                let (firsts, fixed) = operands[1..].split_at(node.results().len());
                let parameters = fresh(self, firsts);
                let (region, next) = body(self, iteration, &[&parameters, fixed].concat())?;
                let carried = carried([&parameters, firsts, &next[1..]]);
                Ok(self.trace.repeat(region, [operands[0], next[0]], &carried, copy.dim(iterations))?)
            }
            Op::Map { shape, targets, body: element } => {
                let (firsts, fixed) = operands.split_at(*targets);
                let indices: Vec<_> =
                    shape.iter().map(|_| self.trace.given(flowg_ir::Type::scalar(DType::I32))).collect();
                let parameters = fresh(self, firsts);
                let (region, next) = body(self, element, &[&indices, &parameters, fixed].concat())?;
                let axes: Vec<_> = indices.into_iter().zip(shape.iter().map(|len| copy.dim(len))).collect();
                Ok(self.trace.map(region, &axes, &carried([&parameters, firsts, &next]), &next[*targets..])?)
            }
            Op::Measure { symbol, bound } => {
                let size = self.measure(operands[0], &copy.dim(bound))?;
                copy.symbols.insert(symbol.to_string(), size.clone());
                Ok(vec![self.trace.size(&size, DType::I32)?])
            }
            Op::Custom(custom) if let Some(graph) = custom.body() => {
                let outer = copy.symbols.clone();
                for (ty, &operand) in custom.operands().iter().zip(operands) {
                    let pairs = ty.shape().iter().zip(self.trace.shape(operand));
                    copy.symbols.extend(pairs.filter_map(|(formal, size)| Some((formal.as_symbol()?.into(), size))));
                }
                (self.copy_graph(copy, graph, operands), copy.symbols = outer).0
            }
            op => Ok(self.trace.push(op.map_dims(|dim| copy.dim(dim)), operands)?),
        }
    }
}
