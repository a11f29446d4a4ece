//! The routes of encoders: embeddings and reranking.

mod embeddings;
mod rerank;
mod worker;

use std::ops::DerefMut;
use std::sync::{Arc, mpsc};

use axum::Router;
use axum::routing::post;
use flowg_llm::{Encoder, EncoderInput, EncoderJob};
use flowg_runtime::Session;
use serde_json::{Value, json};

use crate::fields::Fields;
use crate::models::Endpoint;
use crate::refusal::{Checked, Refusal};
use crate::{Error, Service, Shared};

/// The requests whose texts share runs.
const SLOTS: usize = 64;
/// The most texts, bytes and tokens that one request brings.
const MOST_TEXTS: usize = 4096;
const MOST_TEXT_BYTES: usize = 1 << 20;
const MOST_TOKENS: usize = 1 << 20;
/// The fields that say who asks, and how soon.
const HARMLESS: &[&str] = &["metadata", "model", "priority", "request_id", "user"];

/// What the routes have of an encoder, which scores `PAIRS` or else embeds texts.
struct Encoding<const PAIRS: bool> {
    encoder: Arc<Encoder>,
    jobs: mpsc::Sender<worker::Job>,
}

impl<const PAIRS: bool> Endpoint for Encoding<PAIRS> {
    const PURPOSE: &str = if PAIRS { "reranks" } else { "gives embeddings" };
}

impl<'s> Service<'s> {
    /// Adds a model of embeddings or a reranker, with a job for its longest texts and a session of that job's workload.
    pub fn add_encoder<'d, S>(
        &mut self,
        name: &str,
        encoder: Encoder,
        job: EncoderJob,
        mut session: S,
    ) -> Result<(), Error>
    where
        S: DerefMut<Target = dyn Session + 'd> + Send + 's,
    {
        let (encoder, (jobs, queue)) = (Arc::new(encoder), mpsc::channel());
        let work = move |log: &_| Ok(worker::work(&job, &mut *session, queue, log)?);
        match encoder.is_reranker() {
            true => self.add(name, SLOTS, Encoding::<true> { encoder, jobs }, work),
            false => self.add(name, SLOTS, Encoding::<false> { encoder, jobs }, work),
        }
    }
}

/// What becomes of a text that is longer than the model takes.
#[derive(Clone, Copy)]
struct Truncation {
    is_allowed: bool,
    most: usize,
}

impl Truncation {
    /// Reads the fields of Ollama, Jina, Voyage and vLLM.
    fn read(body: &mut Fields<'_>, encoder: &Encoder, is_usual: bool) -> Checked<Self> {
        const COUNT: &str = "truncate_prompt_tokens";
        let (asked, own) = (body.flag("truncate")?.or(body.flag("truncation")?), encoder.most_tokens());
        Ok(match body.integer(COUNT)? {
            None => Self { is_allowed: asked.unwrap_or(is_usual), most: own },
            Some(-1) => Self { is_allowed: true, most: own },
            Some(most @ 1..) => Self { is_allowed: true, most: most.min(own as i128) as usize },
            Some(_) => return Err(body.refusal(COUNT, "must be -1, or a whole number above 0")),
        })
    }

    /// Tokenizes each of the `items` that the request has in `field`.
    fn inputs<T>(
        self,
        field: &str,
        items: &[T],
        bytes: impl Fn(&T) -> usize,
        tokenize: impl Fn(&T) -> Result<EncoderInput, flowg_llm::Error>,
    ) -> Checked<Vec<EncoderInput>> {
        if items.len() > MOST_TEXTS {
            return Err(Refusal::of_field(field, format!("has {} texts, past the limit of {MOST_TEXTS}", items.len())));
        }
        let (mut inputs, mut tokens) = (Vec::new(), 0);
        for (index, item) in items.iter().enumerate() {
            let refuse = |fault: String| Refusal::of_field(&format!("{field}[{index}]"), fault);
            if bytes(item) > MOST_TEXT_BYTES {
                return Err(refuse(format!("passes the limit of {MOST_TEXT_BYTES} bytes")));
            }
            let input = tokenize(item).map_err(|cause| refuse(format!("cannot be used: {cause}")))?;
            if input.is_cut() && !self.is_allowed {
                let mut refusal = refuse(format!(
                    "has more than the model's {} tokens; split it, or let its end be left off with \"truncate\": true",
                    self.most
                ));
                refusal.code = Some("context_length_exceeded");
                return Err(refusal);
            }
            tokens += input.tokens();
            if tokens > MOST_TOKENS {
                return Err(Refusal::of_field(
                    field,
                    format!("passes the limit of {MOST_TOKENS} tokens in one request"),
                ));
            }
            inputs.push(input);
        }
        Ok(inputs)
    }
}

/// The model's prompt that `prompt_name` asks for.
fn prompt<'e>(body: &mut Fields<'_>, encoder: &'e Encoder) -> Checked<Option<&'e str>> {
    let found = body.text("prompt_name")?.map(|name| encoder.prompt(&format!("{name:.100}")));
    found.transpose().map_err(|cause| body.refusal("prompt_name", format!("cannot be used: {cause}")))
}

fn usage(inputs: &[EncoderInput]) -> Value {
    let tokens: usize = inputs.iter().map(EncoderInput::tokens).sum();
    json!({"prompt_tokens": tokens, "total_tokens": tokens})
}

pub(crate) fn routes() -> Router<Arc<Shared>> {
    let router = Router::new().route("/v1/embeddings", post(embeddings::embed));
    let paths = ["/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking"];
    paths.into_iter().fold(router, |router, path| router.route(path, post(rerank::rerank)))
}
