//! Values on demand, from the reference interpreter.

use std::collections::HashMap;
use std::rc::Rc;

use flowg_ir::{Bindings, Builder, Interpreter, Module, Op, Tensor};

use super::Result;
use super::{Draft, Entry, Expr, Id, MAX_COMPUTED, Source, static_elements};
use crate::error::{Fault, refuse, require};

/// The most numbers in a tensor that gives shapes, axes or sizes.
const MAX_LISTED: usize = 1 << 20;

/// The last result of one operation.
pub(super) fn interpret(op: &Op, operands: &[Tensor]) -> Result<Tensor> {
    let run = || {
        let mut module = Module::new();
        let mut b = Builder::new(&mut module, "");
        let inputs: Vec<_> = operands.iter().enumerate().map(|(index, x)| b.input(index.to_string(), x.ty())).collect();
        let results = b.push(op.clone(), &inputs)?;
        b.output("", results[results.len() - 1]);
        let function = b.finish()?;
        module.add_function(function)?;
        Ok(Interpreter::new(&module, &Bindings::new())?.run("", operands)?.remove(0))
    };
    run().map_err(|error: flowg_ir::Error| Fault::Malformed(error.cause().into()))
}

impl Draft {
    /// Gives each target its value. Other values are dropped after their last use, unless `keep` expects more demands.
    pub(super) fn evaluate(&self, targets: &[Id], keep: bool) -> Result<()> {
        let mut uses = HashMap::<Id, usize>::new();
        let mut stack = targets.to_vec();
        while let Some(id) = stack.pop() {
            let entry = self.entry(id);
            if entry.value.get().is_some() {
                continue;
            }
            let count = uses.entry(id).or_default();
            *count += 1;
            match &entry.source {
                Source::Input(name) => refuse!(Undetermined, "it depends on the value of input {name:?}"),
                Source::Sizes(sizes) => refuse!(Undetermined, "it depends on the value of {sizes:?}"),
                Source::Parameter | Source::Result(..) => {
                    refuse!(Undetermined, "it depends on the course of {:?}", entry.origin)
                }
                _ if entry.ty.elements().as_const().is_none() => {
                    refuse!(Undetermined, "it depends on the size of {}", entry.ty)
                }
                Source::Node(op, _) if super::mentions_symbols(op) => refuse!(Undetermined, "it depends on a size"),
                Source::Node(_, operands) if *count == 1 => stack.extend(operands),
                _ => {}
            }
        }
        let mut order: Vec<_> = uses.keys().copied().collect();
        order.sort_unstable();
        let is_costly = |entry: &Rc<Entry>| entry.stored.is_none() && static_elements(&entry.ty) > Some(MAX_COMPUTED);
        if let Some(entry) = order.iter().map(|&id| self.entry(id)).find(is_costly).filter(|_| self.is_dynamic) {
            refuse!(Undetermined, "it depends on {}, which has more than {MAX_COMPUTED} elements", entry.ty);
        }
        let mut passing = HashMap::<Id, Tensor>::new();
        for id in order {
            let entry = self.entry(id);
            let value = match &entry.source {
                Source::Node(op, operands) => {
                    let fetch = |id: &Id| self.entry(*id).value.get().unwrap_or_else(|| &passing[id]).clone();
                    let value = interpret(op, &operands.iter().map(fetch).collect::<Vec<_>>());
                    for operand in operands {
                        if uses.get_mut(operand).is_some_and(|count| std::mem::replace(count, *count - 1) == 1) {
                            passing.remove(operand);
                        }
                    }
                    value.map_err(|fault| fault.within(format_args!("in {:?}", entry.origin)))?
                }
                Source::Constant(constant) => constant.to_tensor(),
                _ => unreachable!("the search refused the other sources"),
            };
            if keep && !matches!(entry.source, Source::Node(Op::Broadcast(_), _)) {
                entry.value.get_or_init(|| value);
            } else {
                passing.insert(id, value);
            }
        }
        for id in targets {
            self.entry(*id).value.get_or_init(|| passing[id].clone());
        }
        Ok(())
    }
}

impl Expr<'_> {
    /// The value. It is undetermined if it depends on a symbol, or on an input whose value was not given.
    pub(crate) fn tensor(self) -> Result<Tensor> {
        self.draft.check()?;
        self.draft.evaluate(&[self.id], true)?;
        Ok(self.entry().value.get().expect("it was evaluated").clone())
    }

    fn listed(self) -> Result<Tensor> {
        let too_many = static_elements(&self.ty()).is_some_and(|count| count > MAX_LISTED);
        require!(!too_many, "{} is too large to be a list of sizes or settings", self.ty());
        let is_empty = static_elements(&self.ty()) == Some(0);
        if is_empty { self.draft.zeros(self.dtype(), [0]) } else { self }.tensor()
    }

    pub(crate) fn ints(self) -> Result<Vec<i64>> {
        Ok(self.listed()?.to_i64())
    }

    pub(crate) fn floats(self) -> Result<Vec<f64>> {
        Ok(self.listed()?.to_f64())
    }

    pub(crate) fn int(self) -> Result<i64> {
        Ok(self.scalar().ints()?[0])
    }

    pub(crate) fn float(self) -> Result<f64> {
        Ok(self.scalar().floats()?[0])
    }
}
