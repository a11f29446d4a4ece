//! A whole program: its top level, `main`, and the module that they make.

use flowg_ir::trace::{Id, Ports};
use flowg_ir::{Bindings, DType, Dim, Module, State, Symbol, Tensor, Type};

use super::Evaluator;
use super::state::Store;
use crate::fault::{Fault, Result, Severity, fail};
use crate::labels::Labels;
use crate::syntax::tree::{Function, Parameter, Role};
use crate::value::{Access, Val};

impl Evaluator {
    /// Runs the top level, then `main` if there is one. It adds the inputs as it meets them, and gives the results.
    pub(crate) fn program(&mut self, sizes: &Bindings, inputs: &mut Vec<(String, Id)>) -> Result<Val> {
        let source = self.source.clone();
        let mut results = self.top_level()?;
        if let Some(Val::Function(main)) = self.scope.own("main").map(|main| main.get()) {
            let function = &*main.function;
            self.called.insert(function.span);
            self.here = function.span;
            results = self.within(self.scope.inner(), |evaluator| {
                for parameter in &function.parameters {
                    let value = evaluator.input(parameter, sizes, inputs).map_err(|fault| fault.at(parameter.span))?;
                    evaluator.scope.declare(&parameter.name, value, Access::Fixed);
                }
                let value = evaluator.enter(function)?;
                evaluator
                    .results(&value)
                    .map_err(|fault| fault.at(function.body.last().map_or(function.span, |x| x.span)))
            })?;
        }
        let mut given = source.settings.iter().map(|(name, _)| name).filter(|_| self.faults.is_empty());
        if let Some(name) = given.find(|name| !self.settings.contains(*name)) {
            let fault = Fault::new(format!(
                "{}: it has no setting `{name}`, only {:?}",
                source.name,
                Vec::from_iter(&self.settings)
            ));
            return Err(fault.suggest(name, &self.settings));
        }
        Ok(results)
    }

    /// What the user has set, in the kind of the default, or else that.
    pub(crate) fn setting(&mut self, name: &str, default: Val) -> Result<Val> {
        self.settings.insert(name.into());
        let Some((_, text)) = self.source.settings.iter().rfind(|(key, _)| key == name) else { return Ok(default) };
        let digits = text.replace('_', "");
        let parsed = match default {
            Val::Bool(_) => text.parse().ok().map(Val::Bool),
            Val::Int(_) => digits.parse::<i64>().ok().map(Val::int),
            Val::Float(_) => digits.parse().ok().map(Val::Float),
            _ => Some(Val::Text(text.as_str().into())),
        };
        parsed.ok_or_else(|| {
            Fault::new(format!("`{name}` is set to {text:?}, which is not like {}", self.describe(&default)))
        })
    }

    /// A parameter of `main` with a default is a setting, and any other an input.
    fn input(&mut self, parameter: &Parameter, sizes: &Bindings, inputs: &mut Vec<(String, Id)>) -> Result<Val> {
        let Parameter { name, annotation, default, .. } = parameter;
        if let Some(default) = default {
            let value = self.eval(default).and_then(|default| self.setting(name, default))?;
            return annotation.as_ref().map_or(Ok(value.clone()), |wanted| self.conform(value, wanted, "this setting"));
        }
        let Some(annotation) = annotation else {
            return Err(
                Fault::new("an input needs a type").help(format!("write `{name}: f32[N]`, or give it a default"))
            );
        };
        let mut size = |evaluator: &mut Self, name: &str| {
            let given = sizes.get(name);
            let symbol = evaluator.trace.module_mut().add_symbol(Symbol::new(name, given.unwrap_or(0), given)?)?;
            Ok(given.map_or(symbol, Dim::from))
        };
        let value = self.instance(annotation, &mut size)?;
        inputs.extend(value.named_arrays(name));
        Ok(value)
    }

    fn results(&mut self, value: &Val) -> Result<Val> {
        self.on_device(value)?.map_leaves(&mut |leaf| match leaf {
            Val::Array(_, Labels::OpenTexts) => fail!("the codes of texts depend on what other texts there are"),
            Val::None | Val::Array(..) => self.without_null_integers(leaf),
            Val::Poison => Err(Fault::echo()),
            _ => fail!("`main` gives numbers and arrays, not {}", self.describe(leaf)),
        })
    }

    /// Checks each function that nothing called: its names, and all else if its parameters have types.
    pub(crate) fn check_the_rest(&mut self) -> Result<()> {
        let mut functions = Vec::new();
        for name in self.scope.own_names() {
            if let Some(Val::Function(closure)) = self.scope.own(&name).map(|variable| variable.get()) {
                functions.extend(
                    (closure.function.name == name && !name.starts_with('%')).then(|| closure.function.clone()),
                );
            }
        }
        functions.sort_by_key(|function| function.span.start);
        for function in functions {
            if !self.called.contains(&function.span) && matches!(function.role, Role::Plain) {
                let (earlier, globals) = (self.faults.len(), self.globals.clone());
                self.sources.restart();
                self.within(self.scope.inner(), |evaluator| evaluator.check_function(&function))
                    .or_else(|fault| self.report(fault))?;
                let found = self.faults.split_off(earlier);
                self.faults.extend(found.into_iter().filter(|fault| fault.0.severity != Severity::NeedsSizes));
                self.globals = globals;
            }
        }
        Ok(())
    }

    fn check_function(&mut self, function: &Function) -> Result<()> {
        let mut size = |evaluator: &mut Self, name: &str| {
            let known =
                evaluator.trace.module().symbol(name).cloned().map_or_else(|| Symbol::new(name, 0, None), Ok)?;
            Ok(evaluator.trace.module_mut().add_symbol(known)?)
        };
        for parameter in &function.parameters {
            // What depends on a parameter of unknown type is passed over in silence.
            let value = parameter.annotation.as_ref().and_then(|wanted| self.instance(wanted, &mut size).ok());
            let value = value.unwrap_or_else(|| {
                for name in parameter.annotation.iter().flat_map(|wanted| wanted.names()) {
                    if self.scope.find(&name).is_none() {
                        self.scope.declare(&name, Val::Poison, Access::Fixed);
                    }
                }
                Val::Poison
            });
            self.scope.declare(&parameter.name, value, Access::Fixed);
        }
        self.enter(function).map(drop)
    }

    /// The module, and the data for the inputs that follow the given ones.
    pub(crate) fn module_of(
        &mut self,
        inputs: &[(String, Id)],
        results: &Val,
        stores: &[Store],
    ) -> Result<(Module, Vec<Tensor>)> {
        let mut outputs = results.named_arrays(if results.as_record().is_some() { "" } else { "output" });
        self.recorder.effects.results = outputs.len();
        self.recorder.finish(&self.trace);
        self.finish_window()?;
        outputs.extend(self.recorder.outputs.iter().zip(0..).map(|(&id, at)| (format!("host.{at}"), id)));
        let roots: Vec<_> = outputs.iter().map(|x| x.1).chain(stores.iter().map(|x| x.1)).collect();
        let (of_host, data) = self.host_inputs(&self.trace.needed_by(&roots))?;
        let mut module =
            self.trace.finish("main", &Ports { inputs: &[inputs, &of_host].concat(), outputs: &outputs, stores })?;
        // The host may set a control that nothing reads.
        for (name, dtype) in &self.recorder.effects.controls {
            let slot = format!("{}{name}", State::CONTROL);
            if module.states().iter().all(|state| state.name() != slot) {
                module.add_state(slot, super::state::control_slot(*dtype));
            }
        }
        for slot in &self.recorder.effects.window.slots {
            if module.states().iter().all(|state| state.name() != slot.name) {
                module.add_state(slot.name.clone(), Type::new(DType::I32, [slot.words]));
            }
        }
        self.recorder.effects.store(module.metadata_mut());
        Ok((module, data))
    }

    pub(crate) fn types_of(&self, ports: &[(String, Id)]) -> Vec<(String, Type)> {
        ports.iter().map(|(name, id)| (name.clone(), self.trace.ty(*id).clone())).collect()
    }
}
