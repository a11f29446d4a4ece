//! Running any graph on tensors.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use flowg_ir::{Bindings, DType, Tensor, Type};
use flowg_runtime::{Model, Signature, Workload};

use crate::options::Dimensions;
use crate::run::Arguments;
use crate::terminal::print;

/// The most elements of a random input.
const RANDOM_ELEMENTS: usize = 1 << 30;
const SHOWN_ELEMENTS: usize = 8;

#[derive(clap::Args)]
pub(crate) struct Inputs {
    /// A .npy file; without NAME, for the next input that no other file names
    #[arg(long, value_name = "[NAME=]FILE")]
    input: Vec<String>,
    /// Make up the inputs that no file gives: floats in [-1, 1), and zeros and ones for other types
    #[arg(long)]
    random_inputs: bool,
    #[command(flatten)]
    dimensions: Dimensions,
    /// The function to run [default: main, or else the first]
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
}

/// One function with its inputs.
pub(crate) struct Call {
    pub(crate) signature: Signature,
    pub(crate) inputs: Vec<Tensor>,
    pub(crate) workload: Workload,
}

impl Inputs {
    pub(crate) fn given(&self) -> bool {
        !self.input.is_empty() || self.random_inputs || !self.dimensions.is_empty() || self.function.is_some()
    }

    fn signature(&self, model: &Model) -> Result<Signature> {
        let all = model.signatures();
        let named = all.iter().find(|signature| signature.name == self.function.as_deref().unwrap_or("main"));
        let names: Vec<_> = all.iter().map(|signature| &signature.name).collect();
        let found = named.or(all.first().filter(|_| self.function.is_none())).cloned();
        found.ok_or_else(|| anyhow!("{}: no such function to run; it has {names:?}", model.name()))
    }

    /// The tensor in each input's file, where there is one.
    fn read(&self, signature: &Signature) -> Result<Vec<Option<Tensor>>> {
        let mut files = vec![None; signature.inputs.len()];
        let mut unnamed = Vec::new();
        for text in &self.input {
            let named = |(index, (name, _)): (usize, &(String, Type))| {
                Some((index, text.strip_prefix(name)?.strip_prefix('=')?))
            };
            match (signature.inputs.iter().enumerate().find_map(named), text.split_once('=')) {
                (Some((index, file)), _) => ensure!(
                    files[index].replace(file).is_none(),
                    "input {:?} is given twice",
                    signature.inputs[index].0
                ),
                (None, Some((name, _))) if !Path::new(text).exists() => {
                    bail!("there is no input {name:?} in {signature}")
                }
                (None, _) => unnamed.push(text.as_str()),
            }
        }
        let mut unnamed = unnamed.into_iter();
        files.iter_mut().filter(|file| file.is_none()).for_each(|file| *file = unnamed.next());
        ensure!(unnamed.next().is_none(), "too many inputs for {signature}");
        files.into_iter().map(|file| Ok(file.map(|file| flowg_io::npy::read(Path::new(file))).transpose()?)).collect()
    }

    /// Finds the function and its inputs. Those with no file are made up if `random`, or if the user asked for it.
    pub(crate) fn call(&self, model: Model, random: bool) -> Result<Call> {
        let signature = self.signature(&model)?;
        let files = self.read(&signature)?;
        let mut present = signature.clone();
        present.inputs = signature
            .inputs
            .iter()
            .zip(&files)
            .filter(|(_, file)| file.is_some())
            .map(|(input, _)| input.clone())
            .collect();
        let bindings =
            present.bind(&files.iter().flatten().cloned().collect::<Vec<_>>(), &self.dimensions.bindings(&model)?)?;

        let mut inputs = Vec::new();
        for ((name, ty), file) in signature.inputs.iter().zip(files) {
            inputs.push(match file {
                Some(tensor) => tensor,
                None if random || self.random_inputs => made_up(ty, &bindings, inputs.len())
                    .map_err(|cause| anyhow!("input {name:?}: {cause}; give sizes with --dim NAME=N"))?,
                None => bail!("input {name:?} of {signature} is missing; give --input NAME=FILE or --random-inputs"),
            });
        }
        let workload =
            bindings.iter().fold(Workload::new(model), |workload, (symbol, value)| workload.fix(symbol, value));
        Ok(Call { workload: workload.expect(&signature.name, Bindings::new()), signature, inputs })
    }
}

/// The same values on every run and device.
fn made_up(ty: &Type, bindings: &Bindings, seed: usize) -> Result<Tensor> {
    let shape = ty.eval(bindings)?;
    let count: usize = shape.iter().product();
    ensure!(count <= RANDOM_ELEMENTS, "{count} random elements pass the limit of {RANDOM_ELEMENTS}");
    let mut bytes = Vec::with_capacity(count * ty.dtype().bytes());
    let mut state = seed as u64;
    for _ in 0..count {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let value = (state >> 40) as f32 / (1 << 23) as f32 - 1.0;
        let bits = match ty.dtype() {
            DType::F64 => f64::from(value).to_bits(),
            DType::F32 => value.to_bits().into(),
            DType::BF16 => half::bf16::from_f32(value).to_bits().into(),
            DType::F16 => half::f16::from_f32(value).to_bits().into(),
            _ => state >> 63,
        };
        bytes.extend_from_slice(&bits.to_le_bytes()[..ty.dtype().bytes()]);
    }
    Ok(Tensor::from_bytes(ty.dtype(), shape, bytes)?)
}

fn summary(tensor: &Tensor) -> String {
    let values = tensor.to_f64();
    let spell = |&value: &f64| {
        if tensor.dtype().is_float() && tensor.dtype() != DType::F64 {
            (value as f32).to_string()
        } else {
            value.to_string()
        }
    };
    let mut text = values.iter().take(SHOWN_ELEMENTS).map(spell).collect::<Vec<_>>().join(", ");
    if values.len() > SHOWN_ELEMENTS {
        let [min, max] = [f64::min, f64::max].map(|pick| spell(&values.iter().copied().fold(f64::NAN, pick)));
        let mean = (values.iter().sum::<f64>() / values.len() as f64) as f32;
        text += &format!(", ... (min {min}, mean {mean}, max {max})");
    }
    format!("{} = {text}", tensor.ty())
}

pub(crate) fn run(arguments: &Arguments, model: Model) -> Result<()> {
    let call = arguments.inputs.call(model, false)?;
    if let Some(folder) = &arguments.output_dir {
        std::fs::create_dir_all(folder).map_err(|cause| flowg_io::Error::new(folder, cause))?;
    }
    arguments.execute(&call.workload, |session| {
        let outputs = session.run(&call.signature.name, &call.inputs)?;
        for (index, (tensor, (name, _))) in outputs.iter().zip(&call.signature.outputs).enumerate() {
            match &arguments.output_dir {
                Some(folder) => flowg_io::npy::write(&folder.join(format!("output_{index}.npy")), tensor)?,
                None => print(format!("{name}: {}", summary(tensor)))?,
            }
        }
        Ok(())
    })
}
