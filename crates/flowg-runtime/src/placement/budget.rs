//! Refuses the run that would take a session past its energy budget.

use std::collections::HashMap;

use flowg_ir::{Bindings, Tensor};

use super::layout::Layout;
use crate::{EnergyEstimate, Error, Probe, Receipt, Result, Session, Signature, Timing, Transfers, Workload};

pub(super) struct Budgeted {
    inner: Box<dyn Session>,
    layout: Layout,
    signatures: Vec<Signature>,
    fixed: Bindings,
    joules: f64,
    /// By function: the sizes of its last run, what that took, and the less of that and what the run before it took.
    /// One slow run, as a first is where the driver compiles late, then refuses no job.
    last: HashMap<String, (Bindings, f64, Option<f64>)>,
    finished: std::collections::VecDeque<Vec<Tensor>>,
}

impl Budgeted {
    pub(super) fn new(inner: Box<dyn Session>, layout: Layout, workload: &Workload, joules: f64) -> Self {
        let (signatures, fixed, (last, finished)) =
            (workload.model.signatures(), workload.fixed.clone(), Default::default());
        Self { inner, layout, signatures, fixed, joules, last, finished }
    }
}

impl Session for Budgeted {
    /// Each run ends before the next is weighed.
    fn submit(&mut self, function: &str, inputs: &[Tensor]) -> Result<()> {
        let sizes = Signature::find(&self.signatures, function)?.bind(inputs, &self.fixed)?;
        let route = self.layout.routes.iter().find(|route| route.function == function);
        let next = match self.last.get(function) {
            Some((known, _, Some(least))) if *known == sizes => *least,
            _ => route.map_or(0.0, |route| self.layout.of_route(route, &sizes).joules),
        };
        let spent = self.inner.energy();
        if spent.joules() + next > self.joules {
            let [budget, next] = [self.joules, next].map(|joules| EnergyEstimate::new(joules, spent.measured));
            return Err(Error::Budget { budget, spent, next });
        }
        self.finished.push_back(self.inner.run(function, inputs)?);
        let took = self.inner.energy().since(spent).joules();
        let least = self.last.get(function).filter(|last| last.0 == sizes).map(|last| last.1.min(took));
        self.last.insert(function.into(), (sizes, took, least));
        Ok(())
    }

    fn receive(&mut self) -> Result<Option<Vec<Tensor>>> {
        Ok(self.finished.pop_front())
    }

    fn reset(&mut self) -> Result<()> {
        self.inner.reset()
    }

    fn energy(&self) -> EnergyEstimate {
        self.inner.energy()
    }

    fn receipt(&self) -> Receipt {
        self.inner.receipt()
    }

    fn resize(&mut self, sizes: &Bindings) -> Result<()> {
        self.inner.resize(sizes)?;
        self.fixed = self.fixed.iter().chain(sizes.iter()).collect();
        Ok(())
    }

    fn read_state(&mut self, slot: &str) -> Result<Vec<u8>> {
        self.inner.read_state(slot)
    }

    fn write_state(&mut self, slot: &str, bytes: &[u8]) -> Result<()> {
        self.inner.write_state(slot, bytes)
    }

    fn probe(&mut self, slot: &str) -> Result<Probe> {
        self.inner.probe(slot)
    }

    fn transfers(&self) -> Transfers {
        self.inner.transfers()
    }

    fn device_bytes(&self) -> u64 {
        self.inner.device_bytes()
    }

    fn start_profile(&mut self) -> Result<()> {
        self.inner.start_profile()
    }

    fn end_profile(&mut self) -> Result<Vec<Timing>> {
        self.inner.end_profile()
    }
}
