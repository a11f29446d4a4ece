//! Runs of any graph on arrays.

use std::collections::BTreeMap;

use flowg_io::Datum;
use flowg_ir::{Bindings, Dim, Type};
use flowg_runtime::AnyTensor;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::arrays::{self, numpy_name};
use crate::dlpack::Resident;
use crate::errors::{Failure, Result};
use crate::source::{Placing, Source};
use crate::threads::{Shared, interruptibly, lock};

/// An element type's name in NumPy, and each dimension as it prints.
pub(crate) type Described = (&'static str, Vec<String>);

pub(crate) fn described(ty: &Type) -> Described {
    (numpy_name(ty.dtype()), ty.shape().iter().map(Dim::to_string).collect())
}

/// The inputs of a call: plain tensors, wherever they lie, and all the others.
#[derive(Default)]
struct Feed {
    tensors: Vec<(String, AnyTensor)>,
    others: Vec<(String, Datum)>,
}

enum Outputs {
    Host(Vec<(String, Datum)>),
    Resident(Vec<(String, AnyTensor)>),
}

impl Feed {
    fn add(&mut self, name: String, datum: Datum) {
        match datum {
            Datum::Tensor(tensor) => self.tensors.push((name, tensor.into())),
            other => self.others.push((name, other)),
        }
    }

    /// `convert` turns any object that cannot be borrowed into an array, a list of those, a `Resident` or `None`.
    fn read(given: &Bound<'_, PyDict>, convert: &Bound<'_, PyAny>) -> Result<Self> {
        let mut feed = Self::default();
        for (key, object) in given {
            let name: String = key.extract()?;
            if let Some(datum) = arrays::borrowed(&object)? {
                feed.add(name, datum);
                continue;
            }
            let object = convert.call1((key, object))?;
            if let Ok(resident) = object.cast::<Resident>() {
                feed.tensors.push((name, resident.get().0.clone()));
            } else if let Ok(list) = object.cast::<PyList>() {
                feed.add(name, Datum::Sequence(list.iter().map(|it| arrays::tensor(&it)).collect::<Result<_>>()?));
            } else if object.is_none() {
                feed.add(name, Datum::Optional(None));
            } else {
                let lacking = || Failure::Input(format!("input {name:?} has an element type that flowg lacks"));
                let datum = arrays::borrowed(&object)?.ok_or_else(lacking)?;
                feed.add(name, datum);
            }
        }
        Ok(feed)
    }

    /// The outputs, and what a Lux program has printed.
    fn run(&self, runner: &mut flowg_runtime::Runner, keeps: bool) -> (Result<Outputs>, Vec<u8>) {
        let mut printed = Vec::new();
        let is_resident = keeps || self.tensors.iter().any(|(_, tensor)| tensor.as_host().is_none());
        let on_host = |(name, tensor): &(String, AnyTensor)| Ok((name.clone(), tensor.to_host()?.into()));
        let mut run = || -> std::result::Result<_, flowg_runtime::Error> {
            if !is_resident || !self.others.is_empty() {
                let given = self.tensors.iter().map(on_host).chain(self.others.iter().cloned().map(Ok));
                return runner
                    .run(&given.collect::<std::result::Result<Vec<_>, flowg_runtime::Error>>()?, &mut printed)
                    .map(Outputs::Host);
            }
            let outputs = runner.run_resident(&self.tensors, &mut printed)?;
            if keeps {
                Ok(Outputs::Resident(outputs))
            } else {
                outputs.iter().map(on_host).collect::<std::result::Result<_, _>>().map(Outputs::Host)
            }
        };
        (run().map_err(Failure::from), printed)
    }
}

#[pyclass(frozen, module = "flowg._native")]
pub(crate) struct Runner {
    runner: Shared<flowg_runtime::Runner>,
    /// Each with whether it has a default, and as it prints.
    #[pyo3(get)]
    inputs: Vec<(String, Option<Described>, bool, String)>,
    #[pyo3(get)]
    outputs: Vec<(String, Option<Described>)>,
    #[pyo3(get)]
    has_state: bool,
}

#[pymethods]
impl Runner {
    #[new]
    fn new(
        py: Python<'_>,
        source: &Source,
        placing: Placing,
        function: Option<String>,
        sizes: BTreeMap<String, i64>,
    ) -> Result<Self> {
        let model = source.0.clone();
        interruptibly(py, move || {
            let runner = flowg_runtime::Runner::new(model, function.as_deref(), Box::new(placing.placer()?))?;
            let input = |it: &flowg_runtime::Input| {
                (it.name.clone(), it.ty.as_ref().map(described), it.has_default, it.to_string())
            };
            Ok(Self {
                inputs: runner.inputs().iter().map(input).collect(),
                outputs: runner.outputs().iter().map(|(name, ty)| (name.clone(), ty.as_ref().map(described))).collect(),
                has_state: runner.has_state(),
                runner: Shared::new(runner.with_sizes(Bindings::from_iter(sizes))),
            })
        })
    }

    /// With `keeps`, the outputs stay where they are.
    fn run<'py>(
        &self,
        given: &Bound<'py, PyDict>,
        convert: &Bound<'py, PyAny>,
        keeps: bool,
    ) -> Result<Bound<'py, PyDict>> {
        let (py, feed, shared) = (given.py(), Feed::read(given, convert)?, self.runner.get());
        // Starting a thread would take longer than a small model's run.
        let at_once = py.detach(|| {
            let mut runner = lock(shared);
            (feed.others.is_empty() && runner.is_ready_for(&feed.tensors)).then(|| feed.run(&mut runner, keeps))
        });
        let (outputs, printed) = match at_once {
            Some(outcome) => outcome,
            None => {
                let shared = shared.clone();
                interruptibly(py, move || Ok(feed.run(&mut lock(&shared), keeps)))?
            }
        };
        if !printed.is_empty() {
            py.import("sys")?.getattr("stdout")?.call_method1("write", (String::from_utf8_lossy(&printed),))?;
        }
        let named = PyDict::new(py);
        match outputs? {
            Outputs::Host(all) => {
                all.into_iter().try_for_each(|(name, datum)| named.set_item(name, arrays::to_python(py, datum)?))
            }
            Outputs::Resident(all) => {
                all.into_iter().try_for_each(|(name, tensor)| named.set_item(name, Resident(tensor)))
            }
        }?;
        Ok(named)
    }

    fn reset(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| lock(self.runner.get()).reset())?)
    }

    fn device(&self, py: Python<'_>) -> String {
        py.detach(|| lock(self.runner.get()).device())
    }
}
