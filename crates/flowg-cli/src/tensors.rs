//! Running any graph on tensors.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use flowg_io::npy::COMPLEX_PARTS;
use flowg_io::{Datum, Source};
use flowg_ir::{Bindings, DType, Tensor, Type};
use flowg_runtime::{Call, Input, Model, Sources};

use crate::job::Job;
use crate::options::Dimensions;
use crate::outputs::spare_inputs;
use crate::terminal::print;

/// The most elements of a random input.
const RANDOM_ELEMENTS: usize = 1 << 30;
const SHOWN_ELEMENTS: usize = 8;
const PIECE_ELEMENTS: usize = 1 << 16;

#[derive(clap::Args)]
pub(crate) struct Inputs {
    /// A .npy, .npz, .safetensors, .pb, JSON, CSV, PNG or JPEG file; without NAME, for the next input that no other file names
    #[arg(long, value_name = "[NAME=]FILE")]
    input: Vec<String>,
    /// The encoding of text files that have no byte order mark, as windows-1252 or shift_jis [default: utf-8]
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// A path or URL for a compiled Lux program to read in place of NAME; or a URL with its password and query, which
    /// such a program does not hold
    #[arg(long, value_name = "[NAME=]SOURCE")]
    source: Vec<String>,
    /// What to take off an image's levels, which run from 0 to 1: one number, or one for each channel
    #[arg(long, value_name = "R,G,B", value_delimiter = ',', default_value = "0", allow_hyphen_values = true)]
    image_mean: Vec<f32>,
    /// What to divide them by after that
    #[arg(long, value_name = "R,G,B", value_delimiter = ',', default_value = "1")]
    image_std: Vec<f32>,
    /// Make up the inputs that no file gives: floats in [-1, 1), and zeros and ones for other types
    #[arg(long)]
    random_inputs: bool,
    #[command(flatten)]
    dimensions: Dimensions,
    /// The function to run [default: main, or else the first]
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    #[command(flatten)]
    pub(crate) controls: crate::watch::Controls,
}

fn listed(function: &str, inputs: &[Input]) -> String {
    let needed: Vec<_> = inputs.iter().filter(|input| !input.has_default).map(Input::to_string).collect();
    format!("{}({})", function.escape_debug(), needed.join(", "))
}

/// The inputs that need a value and have none.
fn open<'a>(inputs: &'a [Input], given: &[(String, Datum)]) -> Vec<&'a Input> {
    inputs.iter().filter(|input| !input.has_default && given.iter().all(|(name, _)| *name != input.name)).collect()
}

impl Inputs {
    pub(crate) fn given(&self) -> bool {
        !self.input.is_empty() || self.random_inputs || !self.dimensions.is_empty() || self.function.is_some()
    }

    /// What the files hold: those with a name first, then the others in order.
    fn read(&self, model: &Model, function: &str, inputs: &[Input]) -> Result<Vec<(String, Datum)>> {
        let read = |file: &Path, input: Option<&Input>| -> Result<Vec<(String, Datum)>> {
            let image =
                |input: &Input| flowg_io::image::read(file, input.ty.clone(), &self.image_mean, &self.image_std);
            Ok(match input.zip(input.map(image).transpose()?.flatten()) {
                Some((input, image)) => vec![(input.name.clone(), image.into())],
                None => {
                    let file = self.encoding.iter().try_fold(Source::map(file)?, |x, label| x.with_encoding(label))?;
                    model.parse_inputs(function, &file, input.map(|input| input.name.as_str()))?
                }
            })
        };
        let real_part =
            |name: &str| inputs.iter().find(|input| input.name.strip_prefix(name) == Some(COMPLEX_PARTS[0]));
        let (mut given, mut unnamed) = (Vec::new(), Vec::new());
        for text in &self.input {
            let named =
                inputs.iter().find_map(|input| Some((input, text.strip_prefix(&input.name)?.strip_prefix('=')?)));
            match (named, text.split_once('=')) {
                (Some((input @ Input { name, .. }, file)), _) => {
                    let found = read(Path::new(file), Some(input))?.into_iter().find(|(key, _)| key == name);
                    given.push(found.ok_or_else(|| anyhow!("{file}: it holds no tensor {name:?}"))?);
                }
                (None, Some((name, file))) if let Some(real) = real_part(name) => {
                    given.extend(read(Path::new(file), Some(real))?)
                }
                (None, Some((name, _))) if !Path::new(text).exists() => {
                    bail!("there is no input {name:?} in {}", listed(function, inputs))
                }
                (None, _) => unnamed.push(Path::new(text)),
            }
        }
        for file in unnamed {
            given.extend(read(file, open(inputs, &given).first().copied())?);
        }
        Ok(given)
    }

    /// Finds the function and its inputs. Those with no file are made up if `random`, or if the user asked for it.
    pub(crate) fn call(&self, model: &Model, random: bool) -> Result<Call> {
        let functions = model.functions();
        let usual = functions.iter().find(|name| *name == "main").or(functions.first());
        let function = self.function.as_ref().or(usual).map_or("main", String::as_str);
        let (inputs, fixed) = (model.inputs(function)?, self.dimensions.bindings(model)?);
        let mut given = self.read(model, function, &inputs)?;
        if !random && !self.random_inputs || !self.source.is_empty() {
            let sources = self.source.iter().fold(Sources::new(), Sources::with);
            given.extend(model.read_sources_with(&given, &self.encoding.iter().fold(sources, Sources::encoding))?);
        }

        let mut sizes = fixed.clone();
        for (name, datum) in &given {
            let declared = inputs.iter().find(|input| input.name == *name).and_then(|input| input.ty.as_ref());
            let (Some(ty), Datum::Tensor(tensor)) = (declared, datum) else { continue };
            for (symbol, &length) in
                ty.shape().iter().zip(tensor.shape()).filter_map(|(dim, n)| Some((dim.as_symbol()?, n)))
            {
                sizes.set(symbol, sizes.get(symbol).unwrap_or(length as i64));
            }
        }
        for (symbol, usual) in model.usual_sizes()?.iter() {
            sizes.set(symbol, sizes.get(symbol).unwrap_or(usual));
        }
        for input in open(&inputs, &given) {
            let (name, seed) = (&input.name, inputs.iter().take_while(|other| other.name != input.name).count());
            let Some(ty) = input.ty.as_ref().filter(|_| random || self.random_inputs) else {
                let or = if input.ty.is_some() { " or --random-inputs" } else { "" };
                bail!("input {name:?} of {} is missing; give --input NAME=FILE{or}", listed(function, &inputs));
            };
            let tensor = made_up(ty, &sizes, seed)
                .map_err(|cause| anyhow!("input {name:?}: {cause}; give sizes with --dim NAME=N"))?;
            given.push((name.clone(), tensor.into()));
        }
        Ok(model.call(function, &given, &fixed)?)
    }
}

/// The same values on every run and device.
fn made_up(ty: &Type, bindings: &Bindings, seed: usize) -> Result<Tensor> {
    let shape = ty.eval(bindings)?;
    let count: usize = shape.iter().product();
    ensure!(count <= RANDOM_ELEMENTS, "{count} random elements pass the limit of {RANDOM_ELEMENTS}");
    let mut bytes = Vec::new();
    bytes
        .try_reserve_exact(count * ty.dtype().bytes())
        .map_err(|_| anyhow!("there is no memory for {count} elements"))?;
    let mut state = seed as u64;
    for _ in 0..count {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let value = (state >> 40) as f32 / (1 << 23) as f32 - 1.0;
        let bits = flowg_io::float_bits(ty.dtype(), value.into()).unwrap_or(state >> 63);
        bytes.extend_from_slice(&bits.to_le_bytes()[..ty.dtype().bytes()]);
    }
    Ok(Tensor::from_bytes(ty.dtype(), shape, bytes)?)
}

/// The first elements and, if there are more, the least, the mean and the greatest.
fn summary(tensor: &Tensor) -> String {
    let (bytes, dtype) = (tensor.bytes(), tensor.dtype());
    let part = |range: std::ops::Range<usize>| {
        let part = bytes.slice(range.start * dtype.bytes()..tensor.elements().min(range.end) * dtype.bytes());
        Tensor::from_bytes(dtype, [part.len() / dtype.bytes()], part).expect("the shape comes from the length")
    };
    // Piece by piece, since f64 takes up to eight times the tensor's memory.
    let pieces = || (0..tensor.elements()).step_by(PIECE_ELEMENTS).map(|start| part(start..start + PIECE_ELEMENTS));
    let floats = || pieces().flat_map(|piece| piece.to_f64());
    let integers = || {
        pieces().flat_map(|piece| match dtype {
            DType::U64 => piece.bytes().as_chunks().0.iter().map(|x| i128::from(u64::from_le_bytes(*x))).collect(),
            _ => piece.to_i64().into_iter().map(i128::from).collect::<Vec<_>>(),
        })
    };
    let is_single = dtype.is_float() && dtype != DType::F64;
    let spell = |value: f64| if is_single { (value as f32).to_string() } else { value.to_string() };
    let (first, [min, max]): (Vec<_>, _) = if dtype.is_float() {
        let ends = [f64::min, f64::max].map(|pick| spell(floats().fold(f64::NAN, pick)));
        (floats().take(SHOWN_ELEMENTS).map(spell).collect(), ends)
    } else {
        let ends = [integers().min(), integers().max()].map(|end| end.unwrap_or(0).to_string());
        (integers().take(SHOWN_ELEMENTS).map(|whole| whole.to_string()).collect(), ends)
    };
    let mut text = first.join(", ");
    if tensor.elements() > SHOWN_ELEMENTS {
        let mean = spell(floats().sum::<f64>() / tensor.elements() as f64);
        text += &format!(", ... (min {min}, mean {mean}, max {max})");
    }
    format!("{} = {text}", tensor.ty())
}

/// Formats that hold one tensor take a file for each member of a sequence, and none for an empty optional.
fn write(folder: &Path, index: usize, format: &str, name: &str, datum: &Datum) -> Result<()> {
    let path = |member: &str| {
        let path = folder.join(format!("output_{index}{member}.{format}"));
        spare_inputs(&path).map(|()| path)
    };
    let write_tensor = if format == "csv" { flowg_io::csv::write } else { flowg_io::npy::write };
    let one = |member: &str, tensor: &Tensor| -> Result<()> { Ok(write_tensor(&path(member)?, tensor)?) };
    match (format, datum) {
        ("pb", _) => flowg_runtime::write_pb(&path("")?, name, datum)?,
        ("json", _) => flowg_io::json::write(&path("")?, datum)?,
        (_, Datum::Optional(Some(inner))) => write(folder, index, format, name, inner)?,
        (_, Datum::Sequence(tensors)) => tensors.iter().zip(0..).try_for_each(|(x, at)| one(&format!("_{at}"), x))?,
        _ => datum.tensors().iter().try_for_each(|tensor| one("", tensor))?,
    }
    Ok(())
}

pub(crate) fn run(job: &Job, inputs: &Inputs, output_dir: Option<&Path>, format: &str, model: Model) -> Result<()> {
    let call = model.reading(|| inputs.call(&model, false))?;
    if let Some(folder) = output_dir {
        std::fs::create_dir_all(folder).map_err(|cause| flowg_io::Error::new(folder, cause))?;
    }
    job.execute(call.workload(), |session| {
        let performance = inputs.controls.perform(&call, session)?;
        if let Some(request) = performance.request {
            bail!("{}: it asks for data: {request}", model.name());
        }
        for (index, (name, datum)) in performance.outputs.iter().enumerate() {
            match (output_dir, datum.tensors()) {
                (Some(folder), _) => write(folder, index, format, name, datum)?,
                (None, tensors) if tensors.is_empty() => print(format!("{name}: {datum}"))?,
                (None, tensors) => {
                    tensors.iter().try_for_each(|tensor| print(format!("{name}: {}", summary(tensor))))?
                }
            }
        }
        Ok(())
    })
}
