//! The values of an [`Expr`], where a shape or a setting depends on them.

use super::fault::{Result, refuse};
use super::{Evaluation, Expr, Id, Tracer};
use crate::Tensor;
use crate::passes::MOST_COMPUTED;

/// The most numbers in a tensor that gives shapes, axes or sizes.
const MAX_LISTED: usize = 1 << 20;

impl Tracer {
    /// The inputs whose given values were read. The function holds only for those values.
    pub fn consulted(&self) -> Vec<(String, Expr<'_>, Tensor)> {
        let facts = self.facts.borrow();
        let read = |(name, id): &(String, Id)| match facts.given.get(id)? {
            (value, true) => Some((name.clone(), self.expr(*id), value.clone())),
            _ => None,
        };
        facts.inputs.iter().filter_map(read).collect()
    }
}

impl Expr<'_> {
    /// The value. It is undetermined if it depends on a symbol, or on an input whose value was not given.
    pub fn tensor(self) -> Result<Tensor> {
        self.tracer.check()?;
        let (trace, facts, read) =
            (self.tracer.trace.borrow(), &self.tracer.facts, std::cell::RefCell::new(Vec::new()));
        let given = |id: Id| {
            facts.borrow().given.get(&id).map(|(value, _)| value.clone()).inspect(|_| read.borrow_mut().push(id))
        };
        // With all inputs given, what is not computed now cannot be left to a run either.
        let may_wait = facts.borrow().given.len() < facts.borrow().inputs.len() || facts.borrow().inputs.is_empty();
        let is_costly = |id: Id| {
            may_wait && !facts.borrow().stored.contains_key(&id) && trace.ty(id).static_elements() > Some(MOST_COMPUTED)
        };
        let sizes = &crate::Bindings::new();
        let how =
            Evaluation { given: &given, sizes, remembers: true, is_costly: &is_costly, most_iterations: u64::MAX };
        let value = trace.evaluate(self.id, &how)?;
        read.take()
            .into_iter()
            .for_each(|id| _ = facts.borrow_mut().given.entry(id).and_modify(|given| given.1 = true));
        Ok(value)
    }

    fn listed(self) -> Result<Tensor> {
        match self.ty().static_elements() {
            Some(0) => self.tracer.zeros(self.dtype(), [0]).tensor(),
            Some(count) if count > MAX_LISTED => {
                refuse!(Malformed, "{} is too large to be a list of sizes or settings", self.ty())
            }
            _ => self.tensor(),
        }
    }

    /// The elements, as integers.
    pub fn ints(self) -> Result<Vec<i64>> {
        Ok(self.listed()?.to_i64())
    }

    /// The elements, as floats.
    pub fn floats(self) -> Result<Vec<f64>> {
        Ok(self.listed()?.to_f64())
    }

    /// The only element, as an integer.
    pub fn int(self) -> Result<i64> {
        Ok(self.scalar().ints()?[0])
    }

    /// The only element, as a float.
    pub fn float(self) -> Result<f64> {
        Ok(self.scalar().floats()?[0])
    }
}
