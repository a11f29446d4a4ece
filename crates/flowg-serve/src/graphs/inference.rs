//! The bodies of an inference's request and response, with the protocol's extension for binary tensors.

use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use flowg_ir::{DType, Tensor};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::interface::{MOST_OUTPUT_BYTES, Named, too_large};
use super::{VERSION, tensors};
use crate::fields::Fields;
use crate::refusal::{Checked, Refusal};

/// The bytes of JSON at the start of a body, behind which the binary tensors follow.
const JSON_LENGTH: &str = "inference-header-content-length";
const MOST_TENSORS: usize = 1024;
const MOST_AXES: usize = 32;
/// It bounds the axes of an empty tensor too, which a body's size does not.
const MOST_ELEMENTS: usize = i32::MAX as usize;
/// MLServer's clients say so of plain tensors.
const PLAIN: (&str, &[&str]) = ("content_type", &["\"np\""]);

/// What a request says of its response.
pub(super) struct Wanted {
    id: Option<String>,
    /// Each with whether it is binary. If there are none, all are wanted.
    outputs: Vec<(String, bool)>,
    are_binary: bool,
}

/// The objects of a list.
fn members<'a>(body: &mut Fields<'a>, field: &str) -> Checked<Option<Vec<Fields<'a>>>> {
    let kind = format!("a list of up to {MOST_TENSORS} objects");
    let list = body.checked(field, &kind, |list: Vec<&RawValue>| (list.len() <= MOST_TENSORS).then_some(list))?;
    let child = |(index, member)| body.child(&format!("{field}[{index}]"), member);
    list.map(|list| list.into_iter().enumerate().map(child).collect()).transpose()
}

fn required<T>(fields: &Fields<'_>, name: &str, value: Option<T>) -> Checked<T> {
    value.ok_or_else(|| fields.refusal(name, "is missing"))
}

fn shape(input: &mut Fields<'_>) -> Checked<Vec<usize>> {
    let kind = format!("a list of up to {MOST_AXES} lengths, for up to {MOST_ELEMENTS} elements");
    let shape = input.checked("shape", &kind, |shape: Vec<usize>| {
        let elements = shape.iter().fold(1usize, |count, &length| count.saturating_mul(length.max(1)));
        (shape.len() <= MOST_AXES && elements <= MOST_ELEMENTS).then_some(shape)
    })?;
    required(input, "shape", shape)
}

/// Takes the next `size` bytes of the binary part.
fn binary_data(dtype: DType, shape: &[usize], size: usize, rest: &mut &[u8]) -> Result<Vec<u8>, String> {
    let (needed, left) = (shape.iter().product::<usize>() * dtype.bytes(), rest.len());
    if size != needed {
        return Err(format!("is {size}, but its shape and datatype take {needed} bytes"));
    }
    let bytes =
        rest.split_off(..size).ok_or_else(|| format!("is {size}, but only {left} bytes are left behind the JSON"))?;
    if dtype == DType::Bool && bytes.iter().any(|&byte| byte > 1) {
        return Err("covers a BOOL that is neither 0 nor 1".into());
    }
    Ok(bytes.into())
}

fn input(mut input: Fields<'_>, rest: &mut &[u8]) -> Checked<(String, Tensor)> {
    const SIZE: &str = "binary_data_size";
    let name = input.text("name")?;
    let dtype = input
        .checked("datatype", &format!("one of {}", tensors::all_datatypes()), |name: String| tensors::dtype(&name))?;
    let (name, dtype, shape) =
        (required(&input, "name", name)?, required(&input, "datatype", dtype)?, shape(&mut input)?);
    let mut parameters = input.object("parameters")?;
    let (data, size) = (input.take::<&RawValue>("data", "a list")?, parameters.take(SIZE, "a number of bytes")?);
    let bytes = match (data, size) {
        (Some(data), None) => tensors::from_json(dtype, &shape, data.get()).map_err(|cause| {
            input.refusal("data", format!("does not suit the shape {shape:?}: {:.200}", cause.to_string()))
        }),
        (None, Some(size)) => binary_data(dtype, &shape, size, rest).map_err(|fault| parameters.refusal(SIZE, fault)),
        (Some(_), Some(_)) => Err(input.refusal("data", format!("must not be given beside {SIZE}"))),
        (None, None) => Err(input.refusal("data", "is missing")),
    };
    parameters.finish(&[PLAIN])?;
    let tensor = Tensor::from_bytes(dtype, shape, bytes?).map_err(Refusal::bad)?;
    input.finish(&[]).map(|()| (name, tensor))
}

fn output(mut output: Fields<'_>, are_binary: bool) -> Checked<(String, bool)> {
    let (name, mut parameters) = (output.text("name")?, output.object("parameters")?);
    let (name, is_binary) = (required(&output, "name", name)?, parameters.flag("binary_data")?.unwrap_or(are_binary));
    parameters.finish(&[PLAIN, ("classification", &["0"])])?;
    output.finish(&[]).map(|()| (name, is_binary))
}

/// The JSON of a body, and its binary part.
fn parted<'b>(headers: &HeaderMap, body: &'b [u8]) -> Checked<(&'b [u8], &'b [u8])> {
    let Some(length) = headers.get(JSON_LENGTH) else { return Ok((body, &[])) };
    let length = length.to_str().ok().and_then(|length| length.parse().ok()).filter(|&length| length > 0);
    length.and_then(|length| body.split_at_checked(length)).ok_or_else(|| {
        Refusal::bad(format!("Inference-Header-Content-Length must be from 1 to the body's {} bytes", body.len()))
    })
}

pub(super) fn parse(headers: &HeaderMap, body: &[u8]) -> Checked<(Named, Wanted)> {
    let (json, mut rest) = parted(headers, body)?;
    let mut body = Fields::of_body(json)?;
    let (id, mut parameters) = (body.text("id")?, body.object("parameters")?);
    let are_binary = parameters.flag("binary_data_output")? == Some(true);
    parameters.pass(&["priority", "timeout"]);
    parameters.finish(&[PLAIN])?;
    let (inputs, outputs) = (members(&mut body, "inputs")?, members(&mut body, "outputs")?.unwrap_or_default());
    let inputs =
        required(&body, "inputs", inputs)?.into_iter().map(|one| input(one, &mut rest)).collect::<Checked<_>>()?;
    let outputs = outputs.into_iter().map(|one| output(one, are_binary)).collect::<Checked<_>>()?;
    if !rest.is_empty() {
        return Err(Refusal::bad(format!("{} bytes are left behind the last binary input", rest.len())));
    }
    // KServe's own client repeats the name of the path.
    body.pass(&["model_name", "model_version"]);
    body.finish(&[]).map(|()| (inputs, Wanted { id, outputs, are_binary }))
}

#[derive(Serialize)]
struct Output<'a> {
    name: &'a str,
    datatype: &'static str,
    shape: &'a [usize],
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<Box<RawValue>>,
}

#[derive(Serialize)]
struct Answer<'a> {
    model_name: &'a str,
    model_version: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    outputs: Vec<Output<'a>>,
}

impl<'a> Output<'a> {
    fn new(name: &'a str, tensor: &'a Tensor, is_binary: bool) -> Checked<Self> {
        let written = || {
            let fault = || format!("output {name:?} has NaN or infinity, which JSON lacks; ask for it as binary_data");
            RawValue::from_string(tensors::to_json(tensor).ok_or_else(|| Refusal::bad(fault()))?)
                .map_err(Refusal::failed)
        };
        let parameters = is_binary.then(|| json!({"binary_data_size": tensor.bytes().len()}));
        let data = (!is_binary).then(written).transpose()?;
        Ok(Self { name, datatype: tensors::datatype(tensor.dtype()), shape: tensor.shape(), parameters, data })
    }
}

impl Wanted {
    /// Which of the outputs of these names are wanted, and whether as binary.
    pub(super) fn among(&self, names: &[&str]) -> Checked<Vec<(usize, bool)>> {
        if self.outputs.is_empty() {
            return Ok((0..names.len()).map(|index| (index, self.are_binary)).collect());
        }
        let find = |(name, is_binary): &(String, bool)| match names.iter().position(|known| known == name) {
            Some(index) => Ok((index, *is_binary)),
            None => Err(Refusal::bad(format!("there is no output {:?}, only {names:?}", format!("{name:.100}")))),
        };
        self.outputs.iter().map(find).collect()
    }

    pub(super) fn response(&self, model_name: &str, results: &Named) -> Checked<Response> {
        let chosen = self.among(&Vec::from_iter(results.iter().map(|(name, _)| &**name)))?;
        if chosen.iter().map(|&(index, _)| results[index].1.bytes().len()).sum::<usize>() > MOST_OUTPUT_BYTES {
            return Err(Refusal::bad(too_large()));
        }
        let outputs =
            chosen.iter().map(|&(index, is_binary)| Output::new(&results[index].0, &results[index].1, is_binary));
        let outputs = outputs.collect::<Checked<_>>()?;
        let answer = Answer { model_name, model_version: VERSION, id: self.id.as_deref(), outputs };
        let mut body = serde_json::to_vec(&answer).map_err(Refusal::failed)?;
        if chosen.iter().all(|(_, is_binary)| !is_binary) {
            return Ok(([(CONTENT_TYPE, "application/json")], body).into_response());
        }
        let length = [(JSON_LENGTH, body.len())];
        for &(index, _) in chosen.iter().filter(|(_, is_binary)| *is_binary) {
            body.extend_from_slice(results[index].1.bytes());
        }
        Ok(([(CONTENT_TYPE, "application/octet-stream")], length, body).into_response())
    }
}
