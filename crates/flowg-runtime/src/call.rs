//! From a model and named inputs to something that a device can run.

use std::fmt;
use std::path::Path;

use flowg_frontends::onnx::{self, Particular};
use flowg_frontends::torch;
use flowg_io::npy::COMPLEX_PARTS;
use flowg_io::{Contents, Datum};
use flowg_ir::{Bindings, Tensor, Type};

use crate::model::Origin;
use crate::{Error, Model, Result, Signature, Workload};

/// An input of a function. It prints as its name and type.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Input {
    /// Its name.
    pub name: String,
    /// Its type, if it is a plain tensor of known rank.
    pub ty: Option<Type>,
    /// Whether a run may leave it out.
    pub has_default: bool,
    text: String,
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// One run of a function, ready for [`crate::Device::load`] and [`crate::Session::run`].
///
/// ```no_run
/// use flowg_ir::{Bindings, Tensor};
///
/// let model = flowg_runtime::Model::load("model.onnx")?;
/// let x = Tensor::from_f32([1, 2], &[0.5, 1.5])?;
/// let call = model.call("main", &[("x".into(), x.into())], &Bindings::new())?;
/// let mut session = flowg_runtime::select("auto")?.load(call.workload(), &mut |_, _| ())?;
/// for (name, output) in call.outputs(session.run(call.function(), call.inputs())?)? {
///     println!("{name}: {output}");
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Call {
    function: String,
    workload: Workload,
    inputs: Vec<Tensor>,
    output_names: Vec<String>,
    particular: Option<Particular>,
    /// If it is one of a Lux program.
    pub(crate) program: Option<crate::lux::Performer>,
}

impl Call {
    /// The name of the function.
    pub fn function(&self) -> &str {
        &self.function
    }

    /// What to load. Its session also runs other inputs of the same shapes, but refuses them if the graph had to be
    /// made from their values, as where an ONNX model takes a shape as an input.
    pub fn workload(&self) -> &Workload {
        &self.workload
    }

    /// What to run the function on.
    pub fn inputs(&self) -> &[Tensor] {
        &self.inputs
    }

    /// The model's named outputs, from the results of the run. It fails if a check of a Lux program did.
    pub fn outputs(&self, results: Vec<Tensor>) -> Result<Vec<(String, Datum)>> {
        Ok(self.named(match self.host()? {
            Some(host) => host.silent().perform(results, &mut std::io::sink())?.results,
            None => results,
        }))
    }

    pub(crate) fn named(&self, results: Vec<Tensor>) -> Vec<(String, Datum)> {
        let outputs = match &self.particular {
            Some(particular) => particular.outputs(results),
            None => results.into_iter().map(Datum::Tensor).collect(),
        };
        self.output_names.iter().cloned().zip(outputs).collect()
    }
}

impl Model {
    /// The names of its functions.
    pub fn functions(&self) -> Vec<String> {
        match self.origin {
            Origin::Settled => self.signatures().into_iter().map(|f| f.name).collect(),
            _ => vec!["main".into()],
        }
    }

    fn signature(&self, function: &str) -> Result<Signature> {
        let found = self.signatures().into_iter().find(|signature| signature.name == function);
        found.ok_or_else(|| {
            Error::Input(format!("{}: no such function to run; it has {:?}", self.name(), self.functions()))
        })
    }

    /// The inputs of a function, in order.
    pub fn inputs(&self, function: &str) -> Result<Vec<Input>> {
        let of_port = |port: &onnx::Port| Input {
            name: port.name().into(),
            ty: port.ty(),
            has_default: port.has_default(),
            text: port.to_string(),
        };
        let plain = |(name, ty): (String, Type)| Input {
            text: format!("{}: {ty}", name.escape_debug()),
            name,
            ty: Some(ty),
            has_default: false,
        };
        Ok(match (&self.origin, function) {
            (Origin::Onnx(source), "main") => source.inputs().iter().map(of_port).collect(),
            (Origin::Embedded(embedded), "main") if let Some(source) = &embedded.ports => {
                let mut inputs: Vec<_> = self.signature(function)?.inputs.into_iter().map(plain).collect();
                inputs.extend(source.inputs().iter().filter(|port| port.has_default()).map(of_port));
                inputs
            }
            (Origin::Torch(source), "main") if self.undetermined().is_some() => {
                source.inputs().iter().cloned().map(plain).collect()
            }
            (Origin::Lux(script), "main") => script.inputs.iter().cloned().map(plain).collect(),
            _ => self.signature(function)?.inputs.into_iter().map(plain).collect(),
        })
    }

    /// Reads a tensor file of any format. It gives the inputs that it names, or else the one called `name`.
    pub fn read_inputs(&self, function: &str, path: &Path, name: Option<&str>) -> Result<Vec<(String, Datum)>> {
        self.parse_inputs(function, &flowg_io::Source::map(path)?, name)
    }

    /// The same for a file that has been mapped, and perhaps been given an encoding.
    #[doc(hidden)]
    pub fn parse_inputs(
        &self,
        function: &str,
        file: &flowg_io::Source,
        name: Option<&str>,
    ) -> Result<Vec<(String, Datum)>> {
        let (inputs, path) = (self.inputs(function)?, file.path());
        let find = |name: &str| inputs.iter().find(|input| input.name == name);
        let datum = match flowg_io::parse(file, &|key| key.and_then(find).or(name.and_then(find))?.ty.clone())? {
            None if let Some(source) = self.onnx_ports() => {
                onnx::read_pb(path, source.inputs().iter().find(|port| Some(port.name()) == name))?
            }
            None => onnx::read_pb(path, None)?,
            Some(Contents::One(tensor)) => tensor.into(),
            Some(Contents::Named(parts)) if parts.iter().map(|(key, _)| key).eq(COMPLEX_PARTS) => {
                let stem = name.map(|name| name.strip_suffix(COMPLEX_PARTS[0]).unwrap_or(name));
                let stem =
                    stem.filter(|stem| COMPLEX_PARTS.iter().all(|part| find(&format!("{stem}{part}")).is_some()));
                let stem = stem.ok_or_else(|| flowg_io::Error::new(path, "it is complex, and its input is not"))?;
                return Ok(parts.into_iter().map(|(part, tensor)| (format!("{stem}{part}"), tensor.into())).collect());
            }
            Some(Contents::Named(tensors)) => match (tensors.iter().find(|(key, _)| find(key).is_none()), &tensors[..])
            {
                (None, _) => return Ok(tensors.into_iter().map(|(key, tensor)| (key, tensor.into())).collect()),
                (_, [(_, only)]) => only.clone().into(),
                (Some((key, _)), _) => {
                    return Err(flowg_io::Error::new(path, format!("there is no input {key:?}")).into());
                }
            },
        };
        let name = name.ok_or_else(|| flowg_io::Error::new(path, "too many inputs: none is left for this file"))?;
        Ok(vec![(name.into(), datum)])
    }

    /// Prepares a run. `sizes` gives the symbols that no input's shape does.
    ///
    /// An ONNX or PyTorch model is imported again if its dynamic graph does not serve these inputs.
    pub fn call(&self, function: &str, given: &[(String, Datum)], sizes: &Bindings) -> Result<Call> {
        let inputs = self.inputs(function)?;
        let listed =
            || inputs.iter().filter(|input| !input.has_default).map(Input::to_string).collect::<Vec<_>>().join(", ");
        for (index, (name, _)) in given.iter().enumerate() {
            if inputs.iter().all(|input| input.name != *name) {
                return Err(Error::Input(format!("there is no input {name:?} in {function}({})", listed())));
            } else if given[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(Error::Input(format!("input {name:?} is given twice")));
            }
        }
        self.check_rights()?;
        self.reading(|| match &self.origin {
            Origin::Settled => self.settled_call(function, given, sizes),
            Origin::Onnx(source) => self.onnx_call(source, given, sizes),
            Origin::Torch(source) => self.torch_call(source, given, sizes),
            Origin::Lux(script) => script.call(self, given, sizes),
            Origin::Embedded(embedded) => {
                self.general_call(function, given, sizes).or_else(|refusal| embedded.call(self, given, sizes, refusal))
            }
        })
    }

    fn torch_call(&self, source: &torch::Source, given: &[(String, Datum)], sizes: &Bindings) -> Result<Call> {
        self.general_call("main", given, sizes).or_else(|_| {
            let sizes = Signature::sizes_of_main(source.inputs(), given, sizes)?;
            let model = self.clone().with_sizes(&sizes)?;
            match model.undetermined() {
                Some(reason) => Err(Error::Input(format!("{}: {reason}", self.name()))),
                None => model.general_call("main", given, &sizes),
            }
        })
    }

    fn onnx_call(&self, source: &onnx::Source, given: &[(String, Datum)], sizes: &Bindings) -> Result<Call> {
        require_feature!("onnx", self.name());
        let function = "main";
        let output_names = source.outputs().iter().map(|port| port.name().into()).collect();
        if let Ok(call) = self.general_call(function, given, sizes) {
            return Ok(Call { output_names, ..call });
        }
        let particular = source.particular(given)?;
        let mut model = Model::from_module(self.name(), particular.module().clone()).with_precision(self.precision)?;
        model.only_inputs = Some(particular.inputs().to_vec());
        let (workload, inputs) = (Workload::new(model).expect(function, Bindings::new()), particular.inputs().to_vec());
        Ok(Call {
            function: function.into(),
            workload,
            inputs,
            output_names,
            particular: Some(particular),
            program: None,
        })
    }

    pub(crate) fn general_call(&self, function: &str, given: &[(String, Datum)], sizes: &Bindings) -> Result<Call> {
        let signature = self.signature(function)?;
        let inputs = signature.tensors(given)?;
        let bindings = signature.bind(&inputs, sizes)?;
        let workload =
            bindings.iter().fold(Workload::new(self.clone()), |workload, (name, size)| workload.fix(name, size));
        let output_names = signature.outputs.into_iter().map(|(name, _)| name).collect();
        let workload = workload.expect(function, Bindings::new());
        Ok(Call { function: function.into(), workload, inputs, output_names, particular: None, program: None })
    }
}
