//! `/v1/rerank` as Cohere, Jina, vLLM and llama-server have it, and with `texts` as Text Embeddings Inference has it.

use std::hash::{BuildHasher, RandomState};

use axum::extract::{Request, State};
use axum::response::Response;
use flowg_llm::{Encoder, EncoderInput};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{Encoding, HARMLESS, Truncation, prompt, usage};
use crate::admission::{Admitted, admit};
use crate::fields::Fields;
use crate::refusal::{self, Checked};
use crate::{Context, jobs};

/// The query is tokenized with each document.
const MOST_QUERY_BYTES: usize = 16 << 10;
const IDLE: &[(&str, &[&str])] = &[
    ("max_chunks_per_doc", &["1"]),
    ("rank_fields", &["[\"text\"]"]),
    ("raw_scores", &["false"]),
    ("return_embeddings", &["false"]),
    ("use_activation", &["true"]),
];

/// How the ranking is written.
struct Form {
    /// If they are to be given back.
    documents: Option<Vec<String>>,
    top: usize,
    /// Whether the request had `texts`, and so gets a bare list.
    is_bare: bool,
}

/// A text, or an object of which only the text is ranked.
fn text_of(document: &RawValue) -> Option<String> {
    #[derive(Deserialize)]
    struct Object {
        text: String,
    }
    let object = || serde_json::from_str(document.get()).ok().filter(|_| document.get().starts_with('{'));
    serde_json::from_str(document.get()).ok().or_else(|| object().map(|Object { text }| text))
}

fn documents(body: &mut Fields<'_>, field: &str) -> Checked<Option<Vec<String>>> {
    let kind = "a list of texts, or of objects with a \"text\"";
    body.checked(field, kind, |list: Vec<&RawValue>| list.into_iter().map(text_of).collect())
}

/// As in vLLM, 0 stands for all.
fn top(body: &mut Fields<'_>, field: &str) -> Checked<usize> {
    match body.integer(field)? {
        None | Some(0) => Ok(usize::MAX),
        Some(count @ 1..) => Ok(usize::try_from(count).unwrap_or(usize::MAX)),
        Some(_) => Err(body.refusal(field, "must not be negative")),
    }
}

fn parse(encoder: &Encoder, body: &[u8]) -> Checked<(Vec<EncoderInput>, Form)> {
    let mut body = Fields::of_body(body)?;
    if encoder.width() != 1 {
        return Err(
            body.refusal("model", format!("gives {} scores for a pair, and a ranking needs one", encoder.width()))
        );
    }
    let query = body.checked("query", &format!("a text of up to {MOST_QUERY_BYTES} bytes"), |query: String| {
        (query.len() <= MOST_QUERY_BYTES).then_some(query)
    })?;
    let query = query.ok_or_else(|| body.refusal("query", "is missing"))?;
    let (field, documents) = match documents(&mut body, "documents")? {
        Some(documents) => ("documents", documents),
        None => ("texts", documents(&mut body, "texts")?.ok_or_else(|| body.refusal("documents", "is missing"))?),
    };
    let is_bare = field == "texts";
    let returns = body.flag("return_documents")?.or(body.flag("return_text")?).unwrap_or(!is_bare);
    let top = top(&mut body, "top_n")?.min(top(&mut body, "top_k")?);
    let (cut, prompt) = (Truncation::read(&mut body, encoder, true)?, prompt(&mut body, encoder)?);
    if body.integer("max_tokens_per_doc")?.is_some_and(|most| most < cut.most as i128) {
        let fault = format!("is not supported below the {} tokens of a pair; use \"truncate_prompt_tokens\"", cut.most);
        return Err(body.refusal("max_tokens_per_doc", fault));
    }
    body.pass(HARMLESS);
    body.finish(IDLE)?;
    let inputs =
        cut.inputs(field, &documents, String::len, |text| encoder.pair_within(&query, text, prompt, cut.most))?;
    Ok((inputs, Form { documents: returns.then_some(documents), top, is_bare }))
}

impl Form {
    fn result(&self, index: usize, score: f32) -> Value {
        let mut result = json!({"index": index});
        result[if self.is_bare { "score" } else { "relevance_score" }] = score.into();
        match self.documents.as_ref().map(|documents| &*documents[index]) {
            Some(text) if self.is_bare => result["text"] = text.into(),
            Some(text) => result["document"] = json!({"text": text}),
            None => {}
        }
        result
    }

    fn ranking(&self, model: &str, rows: &[Vec<f32>], usage: Value) -> Value {
        let mut scores = Vec::from_iter(rows.iter().map(|row| row[0]).enumerate());
        scores.sort_by(|a, b| b.1.total_cmp(&a.1));
        let results =
            Value::from_iter(scores.into_iter().take(self.top).map(|(index, score)| self.result(index, score)));
        if self.is_bare {
            return results;
        }
        let id = format!("rerank-{:016x}", RandomState::new().hash_one(0));
        let meta = json!({"tokens": {"input_tokens": usage["total_tokens"]}});
        json!({"id": id, "object": "list", "model": model, "results": results, "usage": usage, "meta": meta})
    }
}

pub(super) async fn rerank(State(shared): Context, request: Request) -> Checked<Response> {
    let Admitted { name, endpoint, parsed: (inputs, form), place } =
        admit(&shared, request, |model: &Encoding<true>, body, _| parse(&model.encoder, body)).await?;
    let usage = usage(&inputs);
    let rows = jobs::ask(&endpoint.jobs, inputs, place).await?;
    jobs::render(move || Ok(refusal::json(&form.ranking(&name, &rows, usage)))).await
}
