//! Derivatives and batches of functions. The function is traced once, and the IR's transformation takes its place.

use std::rc::Rc;

use flowg_ir::trace::Id;
use flowg_ir::{Dim, FunctionGraph, Op, ReduceOp, trace};

use super::Evaluator;
use super::call::Given;
use crate::array_ops::ArrayOps;
use crate::fault::{Fault, Result, fail};
use crate::files::Span;
use crate::labels::Labels;
use crate::value::{Val, Variable};

/// A function that is made of another.
pub(crate) struct Derived {
    pub(crate) function: Val,
    way: Way,
}

enum Way {
    /// It gives `rule` the function as one of the arguments that `by` chooses, and those arguments.
    Wrapped { by: Val, rule: Val },
    /// It takes the arguments at these places, as a tuple if `is_tuple`.
    Bound { arguments: Vec<Given>, places: Vec<usize>, is_tuple: bool },
}

impl Derived {
    pub(crate) fn wrapped(function: Val, by: Val, rule: Val) -> Val {
        Val::Derived(Rc::new(Self { function, way: Way::Wrapped { by, rule } }))
    }

    fn parameters(&self) -> Vec<&str> {
        match (&self.function, &self.way) {
            (Val::Function(closure), Way::Wrapped { .. }) => {
                closure.function.parameters.iter().map(|x| &*x.name).collect()
            }
            (Val::Derived(inner), Way::Wrapped { .. }) => inner.parameters(),
            _ => vec![],
        }
    }
}

/// One call as a function of the IR. It gives the arrays of `value`, then those that the call puts in variables.
struct Outlined {
    graph: FunctionGraph,
    /// What follows the call's own arguments.
    captures: Vec<Id>,
    value: Val,
    changed: Vec<(Variable, Val)>,
}

impl Evaluator {
    pub(super) fn call_derived(&mut self, derived: &Derived, given: Vec<Given>, span: Span) -> Result<Val> {
        match &derived.way {
            Way::Wrapped { by, rule } => {
                let places = match by {
                    Val::None => (0..given.len()).collect(),
                    _ => (by.items().unwrap_or(std::slice::from_ref(by)).iter())
                        .map(|choice| self.place_of(choice, &derived.parameters(), &given))
                        .collect::<Result<Vec<_>>>()?,
                };
                let (is_tuple, mut chosen) =
                    (by.is_none() || by.items().is_some(), places.iter().map(|&at| given[at].value.clone()));
                let chosen = if is_tuple { Val::tuple(chosen)? } else { chosen.next().expect("one was asked for") };
                let bound = Derived {
                    function: derived.function.clone(),
                    way: Way::Bound { arguments: given, places, is_tuple },
                };
                self.apply(rule, [Val::Derived(bound.into()), chosen])
            }
            Way::Bound { arguments, places, is_tuple } => {
                let (mut arguments, own) = (arguments.clone(), &given[0].value);
                let chosen = if *is_tuple { self.members(own)? } else { vec![own.clone()] };
                places.iter().zip(chosen).for_each(|(&at, value)| arguments[at].value = value);
                self.call(&derived.function, arguments, span)
            }
        }
    }

    /// The place among a call's arguments of the one that a position or a name chooses.
    fn place_of(&mut self, choice: &Val, parameters: &[&str], given: &[Given]) -> Result<usize> {
        let (position, name) = match choice {
            Val::Text(name) => (parameters.iter().position(|own| *own == &**name), Some(&**name)),
            _ => {
                let position = usize::try_from(self.integer(choice)?).ok();
                (position, position.and_then(|at| parameters.get(at).copied()))
            }
        };
        let is_it = |(at, argument): (usize, &Given)| {
            argument.name.as_deref().map_or(Some(at) == position, |own| Some(own) == name)
        };
        given.iter().enumerate().position(is_it).ok_or_else(|| match name {
            Some(name) => Fault::new(format!("this call gives no `{name}`")),
            None => Fault::new(format!(
                "this call has no argument at {}",
                self.describe(choice).replace("the integer", "place")
            )),
        })
    }

    fn outlined(&mut self, function: &Val, parameter: &Val) -> Result<Outlined> {
        let variables = self.changing(&Default::default());
        let call = |e: &mut Self| e.apply(function, [parameter.clone()]).and_then(|value| e.on_device(&value));
        let (region, value, after) = self.in_body(&variables, call)?;
        value.map_leaves(&mut |leaf| match leaf {
            Val::Poison => Err(Fault::echo()),
            _ if leaf.held() != leaf.arrays() || leaf.scope().is_some() => {
                fail!("the function must give numbers and arrays, not {}", self.describe(leaf))
            }
            _ => Ok(Val::None),
        })?;
        let changed: Vec<_> =
            variables.into_iter().zip(after).filter(|(own, after)| own.get().arrays() != after.arrays()).collect();
        let results: Vec<_> =
            value.arrays().into_iter().chain(changed.iter().flat_map(|(_, after)| after.arrays())).collect();
        let captures = self.trace.captures(&region, &parameter.arrays(), &results);
        let graph =
            self.trace.function("function", &region, &[parameter.arrays(), captures.clone()].concat(), &results)?;
        Ok(Outlined { graph, captures, value, changed })
    }

    /// What a derivative is taken by, as arrays of floats, and the call that has it for its parameter.
    fn differentiated(&mut self, function: &Val, x: &Val) -> Result<(Val, Outlined)> {
        let x = self.on_device(&x.map_leaves(&mut |leaf| Ok(leaf.as_f64().map_or(leaf.clone(), Val::Float)))?)?;
        let is_float = |leaf: &Val| matches!(leaf, Val::Array(id, Labels::None) if self.trace.dtype(*id).is_float());
        x.map_leaves(&mut |leaf| match leaf {
            Val::Poison => Err(Fault::echo()),
            _ if is_float(leaf) || leaf.is_none() => Ok(Val::None),
            _ => Err(self.expected("floats to differentiate by", leaf).help("pass the rest as other arguments")),
        })?;
        let parameter = x.map_arrays(|id| Ok(self.trace.given_like(id)))?;
        self.derivatives.push(parameter.arrays().first().copied());
        let call = self.outlined(function, &parameter);
        self.derivatives.pop();
        Ok((x, call?))
    }

    /// Whether a derivative that is being taken may reach a value. Any variable of a loop is taken to be reached.
    pub(crate) fn varies(&self, value: &Val) -> bool {
        let Some(&first) = self.derivatives.iter().flatten().next() else { return false };
        let (mut pending, mut seen) = (value.arrays(), foldhash::HashSet::default());
        while let Some(id) = pending.pop() {
            match self.trace.node(id) {
                _ if id < first || !self.trace.dtype(id).is_float() || !seen.insert(id) => {}
                Some(node) => pending.extend(&node.operands),
                None => return true,
            }
        }
        false
    }

    /// Zeros like the value of `function(x)`, which does not run.
    pub(crate) fn zeros_of(&mut self, function: &Val, x: &Val) -> Result<Val> {
        let value = self.differentiated(function, x)?.1.value;
        self.zeros_like(&value)
    }

    fn zeros_like(&mut self, value: &Val) -> Result<Val> {
        value.map_arrays(|id| {
            let zero = self.trace.literal(0, self.trace.dtype(id))?;
            self.trace.broadcast(zero, &self.trace.shape(id))
        })
    }

    /// A derivative for each array in `value`. `none` stands for zeros, and a number for a group of arrays.
    fn directions(&mut self, value: &Val, given: &Val) -> Result<Vec<Option<Id>>> {
        let unlike = |e: &Self| Fault::new(format!("{} is no derivative of {}", e.describe(given), e.describe(value)));
        match (value, given) {
            (_, Val::Poison) => Err(Fault::echo()),
            (Val::Array(id, Labels::None), _) if given.is_numeric() && self.trace.dtype(*id).is_float() => {
                let direction = self.array_of(given, self.trace.dtype(*id))?;
                Ok(vec![Some(self.trace.broadcast(direction, &self.trace.shape(*id)).map_err(|_| unlike(self))?)])
            }
            (Val::Group(group), Val::Group(own)) if group.members.len() == own.members.len() => {
                let mut all = Vec::new();
                for (at, member) in group.members.iter().enumerate() {
                    let name = group.names.get(at).map_or(at.to_string(), ToString::to_string);
                    all.extend(
                        self.directions(member, &own.members[own.position(&name).ok_or_else(|| unlike(self))?])?,
                    );
                }
                Ok(all)
            }
            (Val::Group(group), _) if given.is_weak() => Ok(group
                .members
                .iter()
                .map(|member| self.directions(member, given))
                .collect::<Result<Vec<_>>>()?
                .concat()),
            _ if given.is_none() || given.is_weak() || value.arrays().is_empty() => {
                Ok(vec![None; value.arrays().len()])
            }
            _ => Err(unlike(self)),
        }
    }

    /// The call's value, from the results of its transformed function. Its variables get theirs.
    fn concluded(call: &Outlined, results: &[Id]) -> Result<Val> {
        let value = with_arrays(&call.value, results)?;
        let mut rest = &results[value.arrays().len()..];
        for (variable, after) in &call.changed {
            variable.set(with_arrays(after, rest)?);
            rest = &rest[after.arrays().len()..];
        }
        Ok(value)
    }

    /// The value of `function(x)`, and the cotangent of `x`. `cotangent` is that of the value, or a function that gives it.
    pub(crate) fn vjp(&mut self, function: &Val, x: &Val, cotangent: &Val) -> Result<Val> {
        let (x, call) = self.differentiated(function, x)?;
        let cotangent = if cotangent.scope().is_some() {
            let zeros = self.zeros_like(&call.value)?;
            self.apply(cotangent, [zeros])?
        } else {
            cotangent.clone()
        };
        let mut seeds = self.directions(&call.value, &cotangent)?;
        seeds.resize(call.graph.outputs().len(), None);
        let (arguments, by) = ([x.arrays(), call.captures.clone()].concat(), Vec::from_iter(0..x.arrays().len()));
        // A `for` keeps to its turns, and a model's loop need not.
        let (results, cotangents) =
            self.trace.pull_back(&call.graph, &arguments, &by, &seeds, self.has_model_loops).map_err(explained)?;
        Val::tuple([Self::concluded(&call, &results)?, with_arrays(&x, &cotangents)?])
    }

    /// The value of `function(x)`, and its tangent.
    pub(crate) fn jvp(&mut self, function: &Val, x: &Val, tangent: &Val) -> Result<Val> {
        let (x, call) = self.differentiated(function, x)?;
        let (arguments, mut tangents) = ([x.arrays(), call.captures.clone()].concat(), self.directions(&x, tangent)?);
        tangents.resize(arguments.len(), None);
        let (results, tangents) = self.trace.push_forward(&call.graph, &arguments, &tangents)?;
        Val::tuple([Self::concluded(&call, &results)?, with_arrays(&call.value, &tangents)?])
    }

    /// What `function` gives for each row of the arrays in `rows`, stacked.
    pub(crate) fn vectorized(&mut self, function: &Val, rows: &Val) -> Result<Val> {
        let rows = self.on_device(rows)?;
        let lengths: Vec<_> = rows.arrays().into_iter().map(|id| self.trace.shape(id).into_iter().next()).collect();
        let Some(size) = lengths.first().cloned().flatten().filter(|_| lengths.iter().all(|own| *own == lengths[0]))
        else {
            let fault = self.expected("arrays of one length", &rows);
            return Err(fault.help("in `vmap(f, (0, none))`, all calls share the second argument"));
        };
        let parameter = rows.map_arrays(|id| {
            let row = self.trace.given(flowg_ir::Type::new(self.trace.dtype(id), &self.trace.shape(id)[1..]));
            self.assume(row, self.interval(id));
            Ok(row)
        })?;
        let call = self.outlined(function, &parameter)?;
        let arguments =
            rows.arrays().into_iter().map(|id| (id, true)).chain(call.captures.iter().map(|&id| (id, false)));
        let mut results = self.trace.vectorize(&call.graph, &arguments.collect::<Vec<_>>(), &size)?.into_iter();
        let value = call.value.map_arrays(|one| {
            let (id, shape): (Id, Vec<Dim>) = (results.next().expect("an array has a result").0, self.trace.shape(one));
            let stacked = self.trace.broadcast(id, &[vec![size.clone()], shape].concat())?;
            self.assume(stacked, self.interval(one));
            Ok(stacked)
        })?;
        for (variable, after) in &call.changed {
            let least_counts =
                variable.is(&self.recorder.failure) || self.fuel.as_ref().is_some_and(|fuel| fuel.is(variable));
            variable.set(after.map_arrays(|_| match results.next().expect("an array has a result") {
                (id, false) => Ok(id),
                (id, true) if least_counts => self.trace.one(Op::Reduce { op: ReduceOp::Min, axis: 0 }, &[id]),
                _ => fail!("the calls of a `vmap` cannot print, or change state, each in its own way"),
            })?);
        }
        Ok(value)
    }
}

/// The same structure with the first of these arrays.
fn with_arrays(like: &Val, arrays: &[Id]) -> Result<Val> {
    let mut arrays = arrays.iter().copied();
    like.map_arrays(|_| Ok(arrays.next().expect("there is one for each")))
}

fn explained(fault: trace::Fault) -> Fault {
    if fault.to_string().contains("a bound on the turns") {
        Fault::from(fault).help("count with `for _ in 0..most`, and `break`; or take `jvp`, which needs no bound")
    } else {
        fault.into()
    }
}
