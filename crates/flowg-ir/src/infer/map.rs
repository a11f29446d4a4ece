//! The type rule of a map, and the rule that lets its elements update shared arrays in place.

use foldhash::HashMap;

use super::{Checked, call};
use crate::error::ensure;
use crate::{AtomicOp, Body, DType, Dim, FunctionGraph, Op, Type};

pub(super) fn map(shape: &[Dim], targets: usize, body: &Body, operands: &[&Type]) -> Checked<Vec<Type>> {
    let index = Type::scalar(DType::I32);
    let mut results = call(body, &[&vec![&index; shape.len()], operands].concat())?;
    ensure!(!results.is_empty() && targets <= operands.len().min(results.len()), "it has too few operands or results");
    let (first, number) = (shape.len(), |at: usize| (at < targets).then_some(at));
    let given: Vec<_> = (0..body.inputs().len()).map(|at| at.checked_sub(first).and_then(number)).collect();
    let is_in_order = follow(body, &given)?.into_iter().eq((0..results.len()).map(number));
    ensure!(is_in_order, "a map cannot give all of an array that it updates");
    for element in &mut results[targets..] {
        *element = Type::new(element.dtype(), shape.iter().chain(element.shape()));
    }
    Ok(results)
}

/// Which target each output is the last version of, given which each input is.
fn follow(graph: &FunctionGraph, inputs: &[Option<usize>]) -> Checked<Vec<Option<usize>>> {
    const STALE: &str = "a map cannot use an array as it was before an update";
    let (mut target_of, mut latest) = (HashMap::default(), HashMap::default());
    for ((_, input), target) in graph.inputs().iter().zip(inputs) {
        if let Some(target) = *target {
            ensure!(latest.insert(target, *input).is_none(), "{STALE}");
            target_of.insert(*input, target);
        }
    }
    let which = |target_of: &HashMap<_, usize>, latest: &HashMap<_, _>, value| match target_of.get(&value) {
        Some(target) if latest[target] != value => Err(STALE),
        target => Ok(target.copied()),
    };
    for node in graph.nodes() {
        let given = node.operands().iter().map(|&operand| which(&target_of, &latest, operand));
        let given = given.collect::<Result<Vec<_>, _>>()?;
        let only_first = given.iter().skip(1).all(Option::is_none);
        let results = match node.op() {
            Op::Constant(_) | Op::Measure { .. } | Op::Publish(_) | Op::Map { .. } | Op::Assert(_) | Op::Entropy => {
                return Err(format!("a map cannot hold a {}", node.op().name()));
            }
            Op::Custom(custom) => {
                let body = custom.body().filter(|_| given.iter().all(Option::is_none));
                follow(body.ok_or("a map cannot run a kernel")?, &given)?
            }
            Op::Gather if only_first => vec![],
            Op::Scatter(_) | Op::Atomic(_) if only_first => vec![given[0]],
            Op::If([then, otherwise]) => {
                let results = follow(then, &given[1..])?;
                ensure!(results == follow(otherwise, &given[1..])?, "a branch cannot replace a map's shared array");
                results
            }
            Op::While { body, .. } => {
                let results = follow(body, &given[1..])?;
                ensure!(given.starts_with(&results), "a loop cannot replace a map's shared array");
                results[1..].to_vec()
            }
            _ if given.iter().all(Option::is_none) => vec![],
            _ => return Err("a map reads an array that it updates only by index".into()),
        };
        for (&result, target) in node.results().iter().zip(results) {
            target_of.extend(target.map(|target| (result, target)));
            latest.extend(target.map(|target| (target, result)));
        }
    }
    let outputs = graph.outputs().iter().map(|(_, output)| which(&target_of, &latest, *output));
    let outputs = outputs.collect::<Result<Vec<_>, _>>()?;
    let is_kept = |(&target, &version)| graph.producer(version).is_none() || outputs.contains(&Some(target));
    ensure!(latest.iter().all(is_kept), "an update of a map's shared array is dropped");
    Ok(outputs)
}

pub(super) fn atomic(op: AtomicOp, operands: &[&Type]) -> Checked<Vec<Type>> {
    let (&target, rest) = operands.split_first().ok_or("it needs a target")?;
    let (values, indices) = rest.split_at_checked(op.values()).ok_or("it needs a value")?;
    let element = Type::scalar(target.dtype());
    ensure!(target.dtype().bytes() == 4, "an atomic update takes i32, u32 or f32, not {}", target.dtype());
    ensure!(op != AtomicOp::CompareSwap || target.dtype().is_integer(), "it compares integers, not floats");
    ensure!(values.iter().all(|&value| *value == element), "its values are {values:?}, expected {element}");
    ensure!(super::indexed(target, indices)? == element, "an atomic update takes one element of {target}");
    Ok(vec![target.clone(), element])
}
