//! Transformations that make another function of a function: its derivatives, and its form for a batch.
//!
//! ```
//! use flowg_ir::{Bindings, Interpreter, Module, Tensor, transform};
//!
//! let mut module = Module::from_text(
//!     r#"flowg 1
//!     function "square" {
//!       %x = input "x" : f32[]
//!       %y = mul(%x, %x)
//!       output "y" %y
//!     }"#,
//! )?;
//! let square = module.functions()[0].clone();
//! let derivative = transform::reverse(&mut module, &square, &["x"])?;
//! module.add_function(derivative)?;
//!
//! let [x, seed] = [3.0, 1.0].map(|number| Tensor::from_f32([], &[number]));
//! let results = Interpreter::new(&module, &Bindings::new())?.run("square.reverse", &[x?, seed?])?;
//! assert_eq!(results[1].to_f64(), [6.0]);
//! # Ok::<(), flowg_ir::Error>(())
//! ```
//!
//! Only floats have derivatives, so one ends at a cast or a bitcast to an integer. Operands that tie for a minimum or a
//! maximum share its derivative, and that of `abs` at 0 is 0. A derivative of 0 hides an infinite or NaN factor, so the
//! side of a `select` that is not taken does no harm. The new function reads state and leaves it as it is.

mod batch;
mod expand;
mod forward;
mod replay;
mod reverse;
mod slopes;
mod transposes;
mod varied;

use replay::Replay;

use crate::trace::{self, Expr, Fault, Id, Ports, Trace, ids};
use crate::{Dim, Error, FunctionGraph, Module, Op, Result, Type};

/// What the name of a derivative's input or output starts with.
pub const PREFIX: &str = "d.";

/// Reverse mode, by the inputs or the constants that `by` names.
///
/// After its own inputs, `NAME.reverse` takes a cotangent `d.OUTPUT` for each output of floats. After its own outputs it
/// gives `d.NAME` for each of `by`. A loop on the way must state its `turns`, and keeps its values for so many.
pub fn reverse(module: &mut Module, function: &FunctionGraph, by: &[&str]) -> Result<FunctionGraph> {
    derive(module, function, by, "reverse", |trace, opened, inputs| {
        let mut seed = |(name, value): &(String, _)| {
            let ty: &Type = function.ty(*value);
            ty.dtype().is_float().then(|| inputs.push_mut(named(name, trace.parameter(name, ty.clone()))).1)
        };
        let seeds: Vec<_> = function.outputs().iter().map(&mut seed).collect();
        let (results, cotangents) = trace.pull_back(&opened.graph, &opened.arguments, &opened.chosen, &seeds, true)?;
        Ok((results, by.iter().zip(cotangents).map(|(name, id)| named(name, id)).collect()))
    })
}

/// Forward mode, by the inputs or the constants that `by` names.
///
/// After its own inputs, `NAME.forward` takes a tangent `d.NAME` for each of `by`. After its own outputs it gives
/// `d.OUTPUT` for each output of floats.
pub fn forward(module: &mut Module, function: &FunctionGraph, by: &[&str]) -> Result<FunctionGraph> {
    derive(module, function, by, "forward", |trace, opened, inputs| {
        let mut tangents = vec![None; opened.arguments.len()];
        for (name, &at) in by.iter().zip(&opened.chosen) {
            let tangent = trace.parameter(name, trace.ty(opened.arguments[at]).clone());
            tangents[at] = Some(inputs.push_mut(named(name, tangent)).1);
        }
        let (results, tangents) = trace.push_forward(&opened.graph, &opened.arguments, &tangents)?;
        let tangents = function.outputs().iter().zip(tangents).filter(|(_, id)| trace.ty(*id).dtype().is_float());
        Ok((results, tangents.map(|((name, _), id)| named(name, id)).collect()))
    })
}

/// `NAME.batch`, in which the inputs that `by` names and all outputs have a new first axis of `size`.
pub fn batch(module: &mut Module, function: &FunctionGraph, by: &[&str], size: &Dim) -> Result<FunctionGraph> {
    write(module, function, "batch", |trace| {
        if let Some(name) = by.iter().find(|name| function.inputs().iter().all(|(own, _)| own != *name)) {
            return Err(Fault::Malformed(format!("it has no input {name:?}")));
        }
        let (mut inputs, mut arguments) = (Vec::new(), Vec::new());
        for (name, input) in function.inputs() {
            let (ty, is_batched) = (function.ty(*input), by.contains(&name.as_str()));
            let ty = Type::new(ty.dtype(), is_batched.then_some(size).into_iter().chain(ty.shape()));
            arguments.push((inputs.push_mut((name.clone(), trace.parameter(name, ty))).1, is_batched));
        }
        let results = trace.vectorize(function, &arguments, size)?;
        let results = trace.formulas(|tracer| {
            let stretched =
                |(id, is_batched)| if is_batched { id } else { batch::stretched(tracer.expr(id), size).id() };
            Ok(results.into_iter().map(stretched).collect::<Vec<_>>())
        })?;
        Ok([inputs, outputs_of(function, results)])
    })
}

type Named = Vec<(String, Id)>;

fn named(name: &str, id: Id) -> (String, Id) {
    (format!("{PREFIX}{name}"), id)
}

fn outputs_of(function: &FunctionGraph, results: Vec<Id>) -> Named {
    function.outputs().iter().map(|(name, _)| name.clone()).zip(results).collect()
}

/// A function that takes its state and some of its constants as arguments too.
struct Opened {
    graph: FunctionGraph,
    arguments: Vec<Id>,
    /// The place among those of each name that was asked for.
    chosen: Vec<usize>,
}

fn open(trace: &mut Trace, function: &FunctionGraph, inputs: &Named, by: &[&str]) -> trace::Result<Opened> {
    let (mut arguments, mut chosen, mut constants) = (Vec::from_iter(inputs.iter().map(|(_, id)| *id)), vec![], vec![]);
    for (index, name) in by.iter().enumerate() {
        let mut constant = None;
        function.walk(&mut |_, node| match node.op() {
            &Op::Constant(id) if trace.module().constant(id).name() == *name => constant = Some(id),
            _ => {}
        });
        let place = match (inputs.iter().position(|(own, _)| own == name), constant) {
            _ if by[..index].contains(name) => return Err(Fault::Malformed(format!("{name:?} is named twice"))),
            (Some(place), _) => place,
            (None, Some(id)) => {
                constants.push(id);
                arguments.extend(trace.push(Op::Constant(id), &[])?);
                arguments.len() - 1
            }
            (None, None) => return Err(Fault::Malformed(format!("it has no input or constant {name:?}"))),
        };
        if !trace.ty(arguments[*chosen.push_mut(place)]).dtype().is_float() {
            return Err(Fault::Malformed(format!("{name:?} is {}, and has no derivative", trace.ty(arguments[place]))));
        }
    }
    if constants.is_empty() {
        return Ok(Opened { graph: function.clone(), arguments, chosen });
    }
    trace.formulas(|tracer| {
        let given: Vec<_> = arguments.iter().map(|&id| tracer.expr(id)).collect();
        let (graph, given) = Replay::new(tracer).outlined(&given, |x| {
            let (own, weights) = x.split_at(inputs.len());
            let replaced: Vec<_> = constants.iter().copied().zip(weights.iter().copied()).collect();
            Replay { replaced: &replaced, ..Replay::new(tracer) }.call(function, own)
        })?;
        Ok(Opened { graph, arguments: ids(&given), chosen })
    })
}

/// `derivative` may add inputs. It gives the function's own results, and the outputs that follow them.
fn derive(
    module: &mut Module,
    function: &FunctionGraph,
    by: &[&str],
    suffix: &str,
    derivative: impl FnOnce(&mut Trace, &Opened, &mut Named) -> trace::Result<(Vec<Id>, Named)>,
) -> Result<FunctionGraph> {
    write(module, function, suffix, |trace| {
        let input = |(name, value): &(String, _)| (name.clone(), trace.parameter(name, function.ty(*value).clone()));
        let mut inputs: Named = function.inputs().iter().map(input).collect();
        let opened = open(trace, function, &inputs, by)?;
        let (results, derivatives) = derivative(trace, &opened, &mut inputs)?;
        Ok([inputs, [outputs_of(function, results), derivatives].concat()])
    })
}

/// The function whose inputs and outputs `ports` traces. The module gains the symbols and constants that it needs.
fn write(
    module: &mut Module,
    function: &FunctionGraph,
    suffix: &str,
    ports: impl FnOnce(&mut Trace) -> trace::Result<[Named; 2]>,
) -> Result<FunctionGraph> {
    let mut trace = Trace::new(std::mem::take(module));
    let written = ports(&mut trace).and_then(|[inputs, outputs]| {
        let ports = Ports { inputs: &inputs, outputs: &outputs, stores: &[] };
        trace.top_function(&format!("{}.{suffix}", function.name()), &ports)
    });
    *module = std::mem::take(trace.module_mut());
    written.map_err(|fault| Error::invalid(format!("function {:?}", function.name()), fault))
}

fn zeros_like(x: Expr<'_>) -> Expr<'_> {
    x.tracer.zeros(x.dtype(), x.shape())
}

/// The derivatives at the marked places, with zeros for those that there are not.
fn dense<'t>(derivatives: &[Option<Expr<'t>>], values: &[Expr<'t>], marks: &[bool]) -> Vec<Expr<'t>> {
    (0..marks.len())
        .filter(|&at| marks[at])
        .map(|at| derivatives[at].unwrap_or_else(|| zeros_like(values[at])))
        .collect()
}

/// The converse of [`dense`].
fn sparse<'t>(dense: &[Expr<'t>], marks: &[bool]) -> Vec<Option<Expr<'t>>> {
    let mut dense = dense.iter().copied();
    marks.iter().map(|&is_marked| if is_marked { dense.next() } else { None }).collect()
}

/// Calls of a function of the trace's module, transformed.
impl Trace {
    /// The results of a call, and the cotangents of the arguments at the places `by`, given those of some results.
    ///
    /// With `asserts`, a run fails where a loop outlasts its `turns`. Without, the caller knows that none does.
    pub fn pull_back(
        &mut self,
        function: &FunctionGraph,
        arguments: &[Id],
        by: &[usize],
        cotangents: &[Option<Id>],
        asserts: bool,
    ) -> trace::Result<(Vec<Id>, Vec<Id>)> {
        self.formulas(|tracer| {
            let arguments = replay::arguments(tracer, function, arguments.iter().copied())?;
            let outputs = function.outputs().iter().map(|(_, output)| function.ty(*output));
            let seeds = replay::derivatives(tracer, outputs, cotangents)?;
            let mut is_varied = vec![false; arguments.len()];
            for &at in by {
                *is_varied.get_mut(at).ok_or_else(|| Fault::Malformed(format!("there is no argument {at}")))? = true;
            }
            let call =
                reverse::Call { arguments: &arguments, is_varied: &is_varied, sums: vec![None; arguments.len()] };
            let (results, sums) = Replay { asserts, ..Replay::new(tracer) }.pull(function, call, &seeds)?;
            Ok((
                ids(&results),
                by.iter().map(|&at| sums[at].unwrap_or_else(|| zeros_like(arguments[at])).id()).collect(),
            ))
        })
    }

    /// The results of a call and their tangents, given those of some arguments.
    pub fn push_forward(
        &mut self,
        function: &FunctionGraph,
        arguments: &[Id],
        tangents: &[Option<Id>],
    ) -> trace::Result<(Vec<Id>, Vec<Id>)> {
        self.formulas(|tracer| {
            let arguments = replay::arguments(tracer, function, arguments.iter().copied())?;
            let inputs = function.inputs().iter().map(|(_, input)| function.ty(*input));
            let duals = arguments.into_iter().zip(replay::derivatives(tracer, inputs, tangents)?);
            let results = Replay::new(tracer).push(function, &duals.collect::<Vec<_>>())?;
            Ok(results.into_iter().map(|dual| (dual.0.id(), forward::tangent(dual).id())).unzip())
        })
    }

    /// The results of `size` calls at once. An argument or a result that is marked has a first axis for the calls; any
    /// other is the same in all.
    pub fn vectorize(
        &mut self,
        function: &FunctionGraph,
        arguments: &[(Id, bool)],
        size: &Dim,
    ) -> trace::Result<Vec<(Id, bool)>> {
        self.formulas(|tracer| {
            let kind = |is_batched| if is_batched { batch::Kind::Each } else { batch::Kind::Same };
            let lanes: Vec<_> = arguments.iter().map(|&(id, is_batched)| (tracer.expr(id), kind(is_batched))).collect();
            let fits = |(&(x, kind), (_, input)): (&batch::Lanes<'_>, &(String, _))| {
                let ty: &Type = function.ty(*input);
                x.ty()
                    == Type::new(ty.dtype(), (kind == batch::Kind::Each).then_some(size).into_iter().chain(ty.shape()))
            };
            if lanes.len() != function.inputs().len() || !lanes.iter().zip(function.inputs()).all(fits) {
                return Err(Fault::Malformed(format!(
                    "the arguments are no batch of {size} for {:?}",
                    function.name()
                )));
            }
            let results = batch::Batch { replay: Replay::new(tracer), size, mask: None }.call(function, &lanes)?;
            Ok(results.into_iter().map(|(x, kind)| (x.id(), kind == batch::Kind::Each)).collect())
        })
    }
}
