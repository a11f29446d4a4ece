//! From an entry's name and sizes to its chain, of which the latest are kept.

use std::collections::VecDeque;
use std::sync::Arc;

use flowg_compile::Executable;
use flowg_ir::Bindings;

use super::chain::{BoundEntry, Residence};
use super::check;
use crate::error::{Error, Result};
use crate::hal::Limits;

/// How many chains stay evaluated, and recorded in each slot.
const KEPT: usize = 16;

/// The few most recently used values, latest first.
pub(crate) struct Recent<T>(pub(crate) VecDeque<T>);

impl<T> Recent<T> {
    pub(crate) fn new() -> Self {
        Self(VecDeque::new())
    }

    pub(crate) fn get_or_make(
        &mut self,
        wanted: impl Fn(&T) -> bool,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<&mut T> {
        let value = match self.0.iter().position(wanted).and_then(|index| self.0.remove(index)) {
            Some(value) => value,
            None => make()?,
        };
        self.0.truncate(KEPT - 1);
        self.0.push_front(value);
        Ok(&mut self.0[0])
    }
}

pub(crate) struct Evaluator {
    pub(crate) executable: Executable,
    pub(crate) limits: Limits,
    fixed: Bindings,
    chains: Recent<(Bindings, Arc<BoundEntry>)>,
}

impl Evaluator {
    pub(crate) fn new(executable: Executable, limits: Limits, fixed: &Bindings) -> Result<Self> {
        check::plan(executable.plan(), executable.target())?;
        check::bindings(executable.plan(), fixed)?;
        Ok(Self { executable, limits, fixed: fixed.clone(), chains: Recent::new() })
    }

    pub(crate) fn chain(&mut self, name: &str, bindings: &Bindings, residence: Residence) -> Result<Arc<BoundEntry>> {
        let plan = self.executable.plan();
        let entry = plan.entries.iter().position(|entry| entry.name == name);
        let entry = entry.ok_or_else(|| Error::Input(format!("no function {name:?} was loaded")))?;
        let evaluate = || {
            let mut all = bindings.clone();
            for (symbol, fixed) in self.fixed.iter() {
                if let Some(other) = bindings.get(symbol).filter(|&other| other != fixed) {
                    let cause = format!("symbol {symbol} was fixed at {fixed} on loading, and cannot be {other}");
                    return Err(Error::Input(cause));
                }
                all.set(symbol, fixed);
            }
            check::bindings(plan, &all)?;
            Ok((bindings.clone(), Arc::new(BoundEntry::new(plan, entry, &all, residence.clone(), &self.limits)?)))
        };
        let is_wanted = |(known, chain): &(Bindings, Arc<BoundEntry>)| {
            chain.entry == entry && known == bindings && chain.residence == residence
        };
        Ok(self.chains.get_or_make(is_wanted, evaluate)?.1.clone())
    }

    /// The fixed symbols, with some of them changed.
    pub(crate) fn fixed_with(&self, sizes: &Bindings) -> Result<Bindings> {
        let fixed = self.fixed.iter().chain(sizes.iter()).collect();
        check::bindings(self.executable.plan(), &fixed).map(|()| fixed)
    }

    /// Refuses values of the fixed symbols for which a recent run would be refused.
    pub(crate) fn try_out(&self, fixed: &Bindings) -> Result<()> {
        self.chains.0.iter().try_for_each(|(own, chain)| {
            let all = own.iter().chain(fixed.iter()).collect();
            BoundEntry::new(self.executable.plan(), chain.entry, &all, chain.residence.clone(), &self.limits).map(drop)
        })
    }

    pub(crate) fn fix(&mut self, fixed: Bindings) {
        (self.fixed, self.chains) = (fixed, Recent::new());
    }

    /// The kernel of each of a chain's launches.
    pub(crate) fn kernels<'a>(&'a self, chain: &'a BoundEntry) -> impl Iterator<Item = usize> + 'a {
        let steps = &self.executable.plan().entries[chain.entry].steps;
        chain.launches.iter().map(|launch| steps[launch.step].kernel)
    }
}
