//! The runs of a served graph, within its energy budget.

use std::io::sink;

use flowg_io::Datum;
use flowg_ir::{Bindings, Tensor};
use flowg_runtime::{Error, Runner};

use super::interface::Named;

pub(super) struct Sessions {
    pub(super) runner: Runner,
    pub(super) max_joules: f64,
}

impl Sessions {
    pub(super) fn run(&mut self, given: &[(String, Datum)]) -> Result<Named, Error> {
        if self.runner.joules() >= self.max_joules {
            return Err(Error::Denied(format!("the energy budget of {} J is spent", self.max_joules)));
        }
        let plain = |(name, datum)| match datum {
            Datum::Tensor(tensor) => Ok((name, tensor)),
            other => Err(Error::Input(format!("output {name:?} is {other}, which the protocol has no type for"))),
        };
        self.runner.run(given, &mut sink())?.into_iter().map(plain).collect()
    }

    /// The results of the dynamic graph, for inputs in its order. Requests vary in size, so no size gets kernels of its own.
    pub(super) fn run_dynamic(&mut self, inputs: &[Tensor], sizes: &Bindings) -> Result<Vec<Tensor>, Error> {
        self.runner.load_dynamic(sizes)?;
        let names = self.runner.signature().into_iter().flat_map(|signature| &signature.inputs);
        let given: Vec<_> = names.zip(inputs).map(|((name, _), input)| (name.clone(), input.clone().into())).collect();
        Ok(self.run(&given)?.into_iter().map(|(_, result)| result).collect())
    }
}
