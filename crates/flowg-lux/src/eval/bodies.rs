//! What Lux asks of branches and maps, beyond what the IR does.

use flowg_ir::trace::{Carried, Id, Region, TracedNode};
use flowg_ir::{Dim, FunctionGraph, Op};

use super::Evaluator;
use crate::array_ops::ArrayOps;
use crate::fault::{Fault, Result};

/// The most nodes in a branch that is computed whether it is taken or not, and the most elements in each.
const CHEAP_NODES: usize = 48;
const CHEAP_ELEMENTS: i64 = 64;

/// Which outputs of a body are arrays that a map's elements share, given which inputs are; none if it reads one.
fn updates_only(body: &FunctionGraph, shared: &[bool]) -> Option<Vec<bool>> {
    let mut is_shared = vec![false; body.value_count()];
    body.inputs().iter().zip(shared).for_each(|((_, input), &is)| is_shared[input.index()] = is);
    for node in body.nodes() {
        let given: Vec<_> = node.operands().iter().map(|operand| is_shared[operand.index()]).collect();
        let results = match node.op() {
            _ if !given.contains(&true) => vec![],
            Op::Scatter(_) | Op::Atomic(_) => given[..1].to_vec(),
            Op::If([then, otherwise]) => updates_only(then, &given[1..]).and(updates_only(otherwise, &given[1..]))?,
            Op::While { body, .. } => updates_only(body, &given[1..])?.split_off(1),
            _ => return None,
        };
        node.results().iter().zip(results).for_each(|(result, is)| is_shared[result.index()] = is);
    }
    Some(body.outputs().iter().map(|(_, output)| is_shared[output.index()]).collect())
}

impl Evaluator {
    /// Whether computing a body and selecting among `results` costs less than an indirect dispatch.
    fn is_cheap(&self, region: &Region, results: &[Id]) -> bool {
        let elements = |id: Id| self.trace.ty(id).elements().as_const();
        let is_small = |&id: &Id| elements(id).is_some_and(|count| count <= CHEAP_ELEMENTS);
        let is_plain = |node: &TracedNode| {
            use Op::*;
            let elementwise = matches!(node.op, Unary(_) | Binary(_) | Compare(_) | Select | Cast(_) | Bitcast(_));
            let reads = node.op == Gather && elements(node.operands[0]) > Some(0);
            let moves = matches!(node.op, Literal(..) | DimValue(..) | Broadcast(_) | Reshape(_) | Concat { .. });
            (elementwise || reads || moves) && node.results.iter().all(is_small)
        };
        region.nodes().len() <= CHEAP_NODES && region.nodes().all(is_plain) && results.iter().all(is_small)
    }

    /// The results of the first branch if the condition holds, and else those of the second.
    pub(super) fn branch(&mut self, condition: Id, branches: [(Region, Vec<Id>); 2]) -> Result<Vec<Id>> {
        if branches[0].1.is_empty() {
            return Ok(vec![]);
        } else if !branches.iter().all(|(region, results)| self.is_cheap(region, results)) {
            return Ok(self.trace.branch(condition, branches)?);
        }
        let [then, otherwise] = branches.map(|(region, results)| {
            self.trace.absorb(region);
            results
        });
        then.into_iter().zip(otherwise).map(|(a, b)| self.trace.select(condition, a, b)).collect()
    }

    /// A map whose result does not depend on the order of its elements. It gives the last version of each target, then
    /// the stacked elements.
    pub(super) fn unordered_map(
        &mut self,
        region: Region,
        indices: &[(Id, Dim)],
        targets: &[Carried],
        elements: &[Id],
    ) -> Result<Vec<Id>> {
        if !targets.is_empty() {
            let shared: Vec<_> = targets.iter().map(|target| target.parameter).collect();
            let results: Vec<_> = targets.iter().map(|target| target.next).chain(elements.iter().copied()).collect();
            let inputs = [&shared[..], &self.trace.captures(&region, &shared, &results)].concat();
            let body = self.trace.function("map", &region, &inputs, &results)?;
            if updates_only(&body, &vec![true; shared.len()]).is_none() {
                let fault =
                    Fault::new("this map reads an array that it updates, so the order of its elements would show");
                return Err(fault.help("read a copy, `let before = x`; or update with `+=` or an atomic function"));
            }
        } else if elements.is_empty() {
            return Ok(vec![]);
        }
        Ok(self.trace.map(region, indices, targets, elements)?)
    }
}
