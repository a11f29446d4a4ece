//! Turns assertions and entropy into ports, for back ends whose kernels can neither fail nor draw.

use std::sync::Arc;

use crate::graph::{Effects, place};
use crate::rewrite::Replacement;
use crate::{BinaryOp, Body, CompareOp, DType, FunctionGraph, Module, Op, Result, Rewriter, Type, Value};

/// A function with no [`Op::Assert`] and no [`Op::Entropy`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Exposed {
    /// The function.
    pub function: FunctionGraph,
    /// Whether its last input is a `u32[]` that the host must fill with random bits for each run.
    pub takes_entropy: bool,
    /// The place and the message of each assertion. If there are any, the last output is an `i32[]`: the index of the
    /// first that failed, or [`Self::NONE_FAILED`]. Loops end once one has failed.
    pub assertions: Vec<String>,
}

impl Exposed {
    /// The last output of a run in which all assertions held.
    pub const NONE_FAILED: i32 = i32::MAX;
}

/// Gives a function the ports that [`Exposed`] describes.
pub fn expose_effects(module: &mut Module, function: &FunctionGraph) -> Result<Exposed> {
    let (effects, mut assertions) = (function.effects(), Vec::new());
    let function = match effects.asserts || effects.draws {
        true => thread(module, function, effects, Role::Function, &mut assertions)?,
        false => function.clone(),
    };
    Ok(Exposed { function, takes_entropy: effects.draws, assertions })
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Function,
    Branch,
    Loop,
}

/// The values that pass through one function or body.
struct Threads<'a> {
    failed: Option<Value>,
    entropy: Option<Value>,
    assertions: &'a mut Vec<String>,
}

fn free_name(function: &FunctionGraph, wanted: &str) -> String {
    let mut name = wanted.to_owned();
    while function.inputs().iter().chain(function.outputs()).any(|(taken, _)| *taken == name) {
        name.push('_');
    }
    name
}

/// A body takes the failure so far after its carried values, and the entropy last. It gives the failure last.
fn thread(
    module: &mut Module,
    function: &FunctionGraph,
    effects: Effects,
    role: Role,
    assertions: &mut Vec<String>,
) -> Result<FunctionGraph> {
    let mut r = Rewriter::new(module, function);
    let failed = match role {
        _ if !effects.asserts => None,
        Role::Function => Some(r.literal(Exposed::NONE_FAILED, DType::I32)?),
        _ => Some(r.input(free_name(function, "failed"), Type::scalar(DType::I32))),
    };
    let entropy = effects.draws.then(|| r.input(free_name(function, "entropy"), Type::scalar(DType::U32)));
    let mut threads = Threads { failed, entropy, assertions };
    r.apply(|r| threads.node(r))?;
    if let Some(failed) = threads.failed {
        if role == Role::Loop {
            let again = r.graph().outputs()[0].1;
            r.graph_mut().outputs[0].1 = unless_failed(&mut r, again, failed)?;
            r.graph_mut().inputs[function.outputs().len() - 1..=function.inputs().len()].rotate_right(1);
        }
        r.output(free_name(function, "failed"), failed);
    }
    r.finish()
}

fn unless_failed(r: &mut Rewriter<'_>, condition: Value, failed: Value) -> Result<Value> {
    let none = r.literal(Exposed::NONE_FAILED, DType::I32)?;
    let is_sound = r.compare(CompareOp::Eq, failed, none)?;
    r.binary(BinaryOp::And, condition, is_sound)
}

impl Threads<'_> {
    fn node(&mut self, r: &mut Rewriter<'_>) -> Replacement {
        match r.op() {
            Op::Entropy => Ok(self.entropy.map(|entropy| vec![entropy])),
            Op::Assert(message) => self.assertion(r, message),
            op if op.effects().asserts || op.effects().draws => self.control(r),
            _ => Ok(None),
        }
    }

    fn assertion(&mut self, r: &mut Rewriter<'_>, message: &Arc<str>) -> Replacement {
        let (holds, earlier) = (r.operands()[0], self.failed.expect("the function asserts"));
        let (own, none) =
            (r.literal(self.assertions.len() as i64, DType::I32)?, r.literal(Exposed::NONE_FAILED, DType::I32)?);
        let failed = r.select(holds, none, own)?;
        let is_first = r.graph().uniform(earlier).is_some();
        self.failed = Some(if is_first { failed } else { r.binary(BinaryOp::Min, earlier, failed)? });
        self.assertions.push(format!("{}: {message}", place(r.graph().name(), r.node().origin(), r.op())));
        Ok(Some(vec![holds]))
    }

    fn control(&mut self, r: &mut Rewriter<'_>) -> Replacement {
        let (op, mut operands) = (r.op(), r.operands().to_vec());
        let (effects, role) = (op.effects(), if let Op::If(_) = op { Role::Branch } else { Role::Loop });
        let threaded =
            op.map_bodies(|body| Body::new(thread(r.module_mut(), body, effects, role, self.assertions)?))?;
        match self.failed.filter(|_| effects.asserts) {
            Some(failed) if role == Role::Loop => {
                operands[0] = unless_failed(r, operands[0], failed)?;
                operands.insert(1 + r.node().results().len(), failed);
            }
            failed => operands.extend(failed),
        }
        operands.extend(self.entropy.filter(|_| effects.draws));
        let mut results = r.push(threaded, &operands)?;
        if effects.asserts {
            self.failed = results.pop();
        }
        Ok(Some(results))
    }
}
