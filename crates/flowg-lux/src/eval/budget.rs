//! Energy budgets: each call of a function that has one is priced once it has been written out.

use flowg_energy::{Unbounded, most_joules, scalar_joules};
use flowg_ir::trace::{Id, TracedNode};
use flowg_ir::{FunctionGraph, Op};

use super::Evaluator;
use crate::array_ops::ArrayOps;
use crate::fault::{Fault, Result, Severity};
use crate::syntax::tree::{Budget, Function};
use crate::value::Val;

/// With three digits, as `12.5 nJ`.
fn spelled(joules: f64) -> String {
    let (mut amount, mut prefixes) = (joules, ["m", "µ", "n", "p"].into_iter());
    let mut prefix = "";
    while amount < 0.9995
        && let Some(smaller) = prefixes.next()
    {
        (amount, prefix) = (amount * 1e3, smaller);
    }
    format!("{} {prefix}J", format!("{amount:.2e}").parse().unwrap_or(amount))
}

impl Evaluator {
    /// Looks at the nodes of the innermost body that is open.
    fn with_nodes<T>(&mut self, look: impl FnOnce(&mut dyn Iterator<Item = &TracedNode>) -> T) -> T {
        if self.trace.is_top() {
            return look(&mut self.trace.nodes());
        }
        let region = self.trace.close();
        let found = look(&mut region.nodes());
        self.trace.reopen(region);
        found
    }

    /// What a node's copy takes in place of an operand: a parameter, unless the price depends on what it is.
    fn stand_in(&mut self, operand: Id, inputs: &mut Vec<Id>) -> Result<Id> {
        match self.trace.node(operand).map(|node| (node.op.clone(), node.operands.clone())) {
            Some((Op::Literal(..), _)) => Ok(operand),
            Some((op @ Op::Broadcast(_), spread)) if self.trace.rank(spread[0]) == 0 => {
                self.stand_in(spread[0], inputs).and_then(|one| self.trace.one(op, &[one]))
            }
            _ => {
                inputs.push(self.trace.given_like(operand));
                Ok(inputs[inputs.len() - 1])
            }
        }
    }

    /// A graph with a copy of each node from the `first` on.
    fn work_since(&mut self, first: usize) -> Result<FunctionGraph> {
        let nodes: Vec<_> = self.with_nodes(|nodes| {
            let works = |node: &&TracedNode| !node.operands.is_empty() && !matches!(node.op, Op::Measure { .. });
            nodes.skip(first).filter(works).map(|x| (x.op.clone(), x.operands.clone(), x.origin.clone())).collect()
        });
        let (mut inputs, mut results, outer) = (Vec::new(), Vec::new(), self.trace.origin().clone());
        let (region, (), _) = self.in_body(&[], |e| {
            for (op, operands, origin) in nodes {
                let operands = operands.iter().map(|&x| e.stand_in(x, &mut inputs)).collect::<Result<Vec<_>>>()?;
                e.trace.set_origin(origin);
                results.extend(e.trace.push(op, &operands)?);
            }
            Ok(())
        })?;
        self.trace.set_origin(outer);
        inputs.extend(self.trace.captures(&region, &inputs, &results));
        Ok(self.trace.function("budget", &region, &inputs, &results)?)
    }

    /// Runs a function's body, and refuses it if it can take more than its budget.
    pub(super) fn budgeted(&mut self, function: &Function, budget: Budget) -> Result<Val> {
        let (first, folded) = (self.with_nodes(|nodes| nodes.count()), self.folded);
        let value = self.body_of(function)?;
        let work = self.work_since(first)?;
        let (name, allowed) = (&function.name, spelled(budget.joules));
        let unbounded = |cause: String| Fault::new(format!("`{name}` has an energy budget of {allowed}, but {cause}"));
        let fault = match most_joules(&work, &|size| self.trace.most(size).as_const()) {
            Ok(joules) => match joules + scalar_joules(self.folded - folded) {
                joules if joules <= budget.joules => return Ok(value),
                joules => Fault::new(format!(
                    "`{name}` is over its energy budget: the estimate is {}, and the budget {allowed}",
                    spelled(joules)
                )),
            },
            Err(Unbounded::Loop(place)) => unbounded(format!("the loop at {place} has no bound"))
                .help("loop over a range whose ends are known at compile time, and leave it with `break`"),
            Err(Unbounded::Kernel(place)) => unbounded(format!("the work of the kernel at {place} is not known")),
            Err(Unbounded::Size(size)) => {
                unbounded(format!("its work grows with the size {size}")).with(Severity::NeedsSizes)
            }
        };
        Err(fault.at(function.span).label(budget.span, "the budget"))
    }
}
