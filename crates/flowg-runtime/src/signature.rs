//! The inputs and outputs of a function, and the dimensions that given inputs imply.

use std::fmt;

use flowg_io::Datum;
use flowg_ir::{Bindings, Dim, Tensor, Type};

use crate::{AnyTensor, Error, Result};

/// What a function takes and gives. It prints as `main(x: f32[N]) -> (y: f32[N])`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Signature {
    /// The function's name.
    pub name: String,
    /// The name and type of each input.
    pub inputs: Vec<(String, Type)>,
    /// The name and type of each output.
    pub outputs: Vec<(String, Type)>,
    /// Expressions that the graph was built to find zero or more.
    pub(crate) assumed: Vec<Dim>,
    /// The inputs that the graph was made for, if it serves no others.
    pub(crate) only_inputs: Option<Vec<Tensor>>,
}

impl Signature {
    /// The sizes that `given` has as the `inputs` of a `main` that has no graph yet, and those already `known`.
    pub(crate) fn sizes_of_main(
        inputs: &[(String, Type)],
        given: &[(String, Datum)],
        known: &Bindings,
    ) -> Result<Bindings> {
        let declared =
            Self { name: "main".into(), inputs: inputs.into(), outputs: vec![], assumed: vec![], only_inputs: None };
        declared.bind(&declared.tensors(given)?, known)
    }

    /// Among those of a session, the one of `function`.
    pub(crate) fn find<'a>(loaded: &'a [Self], function: &str) -> Result<&'a Self> {
        loaded.iter().find(|signature| signature.name == function).ok_or_else(|| Error::not_loaded(function))
    }

    /// The given inputs, in their order.
    pub(crate) fn tensors(&self, given: &[(String, Datum)]) -> Result<Vec<Tensor>> {
        let tensor = |(name, ty): &(String, Type)| match given.iter().find(|(key, _)| key == name) {
            Some((_, Datum::Tensor(tensor))) => Ok(tensor.clone()),
            Some((_, other)) => Err(Error::Input(format!("input {name:?} must be {ty}, but {other} was given"))),
            None => Err(Error::Input(format!("input {name:?} of {self} is missing"))),
        };
        let inputs = self.inputs.iter().map(tensor).collect::<Result<Vec<_>>>()?;
        if inputs.len() != given.len() {
            return Err(Error::Input(format!("{} inputs were given to {self}", given.len())));
        }
        Ok(inputs)
    }

    /// `known`, with the symbols that are whole axes of `inputs`. Refuses inputs of other types or shapes.
    pub fn bind(&self, inputs: &[Tensor], known: &Bindings) -> Result<Bindings> {
        let bindings = self.bind_types(&inputs.iter().map(Tensor::ty).collect::<Vec<_>>(), known)?;
        let is_same = |(a, b): (&Tensor, &Tensor)| a.bytes().as_ptr() == b.bytes().as_ptr() || a == b;
        if self.only_inputs.as_ref().is_some_and(|only| !only.iter().zip(inputs).all(is_same)) {
            let cause = "this model's graph depends on its inputs' values, so others need a new call";
            return Err(Error::Input(cause.into()));
        }
        Ok(bindings)
    }

    /// The same for inputs that may lie on a device. They are read only if the graph depends on their values.
    pub(crate) fn bind_resident(&self, inputs: &[AnyTensor], known: &Bindings) -> Result<Bindings> {
        match self.only_inputs {
            Some(_) => self.bind(&inputs.iter().map(AnyTensor::to_host).collect::<Result<Vec<_>, _>>()?, known),
            None => self.bind_types(&inputs.iter().map(AnyTensor::ty).collect::<Vec<_>>(), known),
        }
    }

    /// The part of [`Self::bind`] that needs only the inputs' types.
    pub(crate) fn bind_types(&self, inputs: &[Type], known: &Bindings) -> Result<Bindings> {
        if inputs.len() != self.inputs.len() {
            return Err(Error::Input(format!("{} inputs were given to {self}", inputs.len())));
        }
        let mut bindings = known.clone();
        let axes = self.inputs.iter().zip(inputs).flat_map(|((_, ty), given)| ty.shape().iter().zip(given.shape()));
        for (symbol, length) in axes.filter_map(|(dim, length)| Some((dim.as_symbol()?, length.as_const()?))) {
            bindings.set(symbol, bindings.get(symbol).unwrap_or(length));
        }
        for ((name, ty), given) in self.inputs.iter().zip(inputs) {
            let wanted = ty.map_dims(|dim| dim.substitute(|symbol| bindings.get(symbol).map(Into::into)));
            if wanted != *given {
                let here = if wanted == *ty { String::new() } else { format!(", here {wanted}") };
                return Err(Error::Input(format!("input {name:?} must be {ty}{here}, but {given} was given")));
            }
        }
        let broken = |dim: &&Dim| {
            dim.symbols().iter().all(|name| bindings.get(name).is_some())
                && !dim.eval(&bindings).is_ok_and(|value| value >= 0)
        };
        if let Some(dim) = self.assumed.iter().find(broken) {
            let sizes: Vec<_> =
                dim.symbols().iter().filter_map(|name| Some(format!("{name} = {}", bindings.get(name)?))).collect();
            return Err(Error::Input(format!(
                "the graph holds only where {dim} >= 0, which fails for {}",
                sizes.join(", ")
            )));
        }
        Ok(bindings)
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [inputs, outputs] = [&self.inputs, &self.outputs].map(|ports| {
            ports.iter().map(|(name, ty)| format!("{}: {ty}", name.escape_debug())).collect::<Vec<_>>().join(", ")
        });
        write!(f, "{}({inputs}) -> ({outputs})", self.name.escape_debug())
    }
}

impl Error {
    pub(crate) fn no_state(slot: &str) -> Self {
        Self::Input(format!("no function uses the state {slot:?}"))
    }

    pub(crate) fn not_loaded(function: &str) -> Self {
        Self::Input(format!("no function {function:?} was loaded"))
    }
}
