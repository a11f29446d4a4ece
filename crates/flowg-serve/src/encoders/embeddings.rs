//! OpenAI's `/v1/embeddings`.

use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use flowg_llm::{Encoder, EncoderInput};
use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Encoding, HARMLESS, Truncation, prompt, usage};
use crate::admission::{Admitted, admit};
use crate::fields::Fields;
use crate::refusal::{Checked, Refusal};
use crate::{Context, jobs};

/// How far from 1 rounding may leave the length of a normalized embedding.
const UNIT_SLACK: f64 = 1e-3;

enum Input {
    Texts(Vec<String>),
    Tokens(Vec<Vec<u32>>),
}

impl Input {
    fn read(given: &RawValue) -> Option<Self> {
        let json = given.get();
        let texts = serde_json::from_str(json).or_else(|_| serde_json::from_str(json).map(|one| vec![one]));
        let tokens = || serde_json::from_str(json).or_else(|_| serde_json::from_str(json).map(|one| vec![one]));
        texts.map(Self::Texts).or_else(|_| tokens().map(Self::Tokens)).ok()
    }
}

/// How the embeddings are written.
#[derive(Clone, Copy)]
struct Form {
    dimensions: usize,
    is_base64: bool,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Numbers {
    Floats(Vec<f32>),
    Base64(String),
}

#[derive(Serialize)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Numbers,
}

/// Unlike a `Value`, it writes an f32 with no more digits than that has.
#[derive(Serialize)]
struct List<'a> {
    object: &'static str,
    data: Vec<Embedding>,
    model: &'a str,
    usage: Value,
}

fn length(row: &[f32]) -> f64 {
    row.iter().map(|&number| f64::from(number).powi(2)).sum::<f64>().sqrt()
}

impl Form {
    fn read(body: &mut Fields<'_>, width: usize) -> Checked<Self> {
        let is_base64 = body.checked("encoding_format", "float or base64", |format: String| {
            ["float", "base64"].contains(&&*format).then_some(format == "base64")
        })?;
        let dimensions = body.integer("dimensions")?.unwrap_or(width as i128);
        if !(1..=width as i128).contains(&dimensions) {
            return Err(body.refusal("dimensions", format!("must be from 1 to the model's {width}")));
        }
        Ok(Self { dimensions: dimensions as usize, is_base64: is_base64 == Some(true) })
    }

    /// An embedding of length 1 keeps that length when it is shortened.
    fn numbers(self, mut row: Vec<f32>) -> Numbers {
        if self.dimensions < row.len() {
            let is_normalized = (length(&row) - 1.0).abs() < UNIT_SLACK;
            row.truncate(self.dimensions);
            let divisor = Some(length(&row)).filter(|&length| is_normalized && length > 0.0).unwrap_or(1.0);
            row.iter_mut().for_each(|number| *number = (f64::from(*number) / divisor) as f32);
        }
        match self.is_base64 {
            true => Numbers::Base64(BASE64_STANDARD.encode(Vec::from_iter(row.into_iter().flat_map(f32::to_le_bytes)))),
            false => Numbers::Floats(row),
        }
    }
}

fn parse(encoder: &Encoder, body: &[u8]) -> Checked<(Vec<EncoderInput>, Form)> {
    const KIND: &str = "a text, a list of token ids, or a list of one or more of either";
    let mut body = Fields::of_body(body)?;
    let input = body.checked("input", KIND, Input::read)?;
    let (form, cut) = (Form::read(&mut body, encoder.width())?, Truncation::read(&mut body, encoder, false)?);
    let prompt = prompt(&mut body, encoder)?;
    body.pass(HARMLESS);
    body.finish(&[
        ("add_special_tokens", &["true"]),
        ("embed_dtype", &["\"float32\""]),
        ("endianness", &["\"little\""]),
    ])?;
    let inputs = match input {
        Some(Input::Texts(texts)) if !texts.is_empty() => {
            cut.inputs("input", &texts, String::len, |text| encoder.text_within(text, prompt, cut.most))
        }
        Some(Input::Tokens(_)) if prompt.is_some() => {
            Err(Refusal::of_field("prompt_name", "needs texts, not token ids"))
        }
        Some(Input::Tokens(lists)) => cut.inputs("input", &lists, |_| 0, |ids| encoder.tokens_within(ids, cut.most)),
        _ => Err(Refusal::of_field("input", format!("must be {KIND}"))),
    };
    Ok((inputs?, form))
}

pub(super) async fn embed(State(shared): Context, request: Request) -> Checked<Response> {
    let Admitted { name, endpoint, parsed: (inputs, form), place } =
        admit(&shared, request, |model: &Encoding<false>, body, _| parse(&model.encoder, body)).await?;
    let usage = usage(&inputs);
    let rows = jobs::ask(&endpoint.jobs, inputs, place).await?;
    jobs::render(move || {
        let embedding = |(index, row)| Embedding { object: "embedding", index, embedding: form.numbers(row) };
        let list =
            List { object: "list", data: rows.into_iter().enumerate().map(embedding).collect(), model: &name, usage };
        Ok(([(CONTENT_TYPE, "application/json")], serde_json::to_vec(&list).map_err(Refusal::failed)?).into_response())
    })
    .await
}
