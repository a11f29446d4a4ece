//! OpenAI's `/v1/responses`.

mod input;
mod output;
mod store;

use std::sync::Arc;

use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use super::conversation::Conversation;
use super::decoding::{self, Decoding};
use super::format::Format;
use super::idle::IDLE;
use super::tools::Toolset;
use super::{Asked, Parsed};
use crate::fields::Fields;
use crate::refusal::{self, Checked, Refusal};
use output::{Keeper, Responses};
use store::Item;
pub(super) use store::Store;

/// What a response repeats of its request, each with its value if the request has none.
fn repeated(body: &Fields<'_>, asked: &Asked<'_>) -> Value {
    let sampling = asked.served.sampling;
    let mut all = json!({
        "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
        "previous_response_id": null, "prompt_cache_key": null, "reasoning": {"effort": null, "summary": null},
        "store": true, "temperature": sampling.temperature, "text": {"format": {"type": "text"}}, "tool_choice": "auto",
        "tools": [], "top_logprobs": 0, "top_p": sampling.top_p, "truncation": "disabled", "user": null,
    });
    for (name, value) in all.as_object_mut().into_iter().flatten() {
        if let Some(given) = body.peek(name) {
            *value = given;
        }
    }
    all
}

fn conversation<'a>(asked: &Asked<'a>, body: &mut Fields<'_>, store: &Store) -> Checked<(Conversation<'a>, Vec<Item>)> {
    let mut text = body.object("text")?;
    let mut chat = Conversation::new(asked.served, Toolset::read(body)?, Format::of_object(text.object("format")?)?)?;
    text.finish(&[("verbosity", &["\"medium\""])])?;
    if let Some(instructions) = body.text("instructions")?.filter(|text| !text.is_empty()) {
        chat.resume("system");
        chat.add_text(&instructions);
    }
    let items = input::read(&mut chat, body, asked, store)?;
    let mut reasoning = body.object("reasoning")?;
    if let Some(level) = reasoning.text("effort")? {
        chat.set_effort(&reasoning, "effort", &level)?;
    }
    // The reasoning is given whole.
    reasoning.pass(&["generate_summary", "summary"]);
    reasoning.finish(&[("context", &["\"auto\""])])?;
    chat.read_variables(body)?;
    Ok((chat, items))
}

pub(super) fn parse(asked: &Asked<'_>, mut body: Fields<'_>, store: Arc<Store>) -> Checked<Parsed> {
    let repeated = repeated(&body, asked);
    let (chat, input) = conversation(asked, &mut body, &store)?;
    let keeper = (body.flag("store")? != Some(false)).then_some(Keeper { store, party: asked.party, input });
    let mut decoding = Decoding::of_chat(&mut body, asked, "stop")?;
    // All else that can be included belongs to features that are refused.
    let included = body.take::<Vec<String>>("include", "a list of texts")?.unwrap_or_default();
    let alternatives = decoding::alternatives(&mut body, "top_logprobs")?.unwrap_or(0);
    let has_logprobs = alternatives > 0 || included.iter().any(|name| name == "message.output_text.logprobs");
    decoding.request.logprobs = has_logprobs.then_some(alternatives);
    // It limits only the tools that OpenAI runs itself.
    body.pass(&["client_metadata", "max_tool_calls", "stream_options"]);
    body.finish(&[IDLE, &[("background", &["false"]), ("truncation", &["\"disabled\""])]].concat())?;

    let dialect = Responses::new(repeated, has_logprobs.then(|| asked.served.tokenizer.clone()), keeper);
    Ok(Parsed { streams: decoding.streams, task: chat.task(asked, decoding)?, dialect: Box::new(dialect) })
}

pub(super) fn count_tokens(asked: &Asked<'_>, mut body: Fields<'_>, store: &Store) -> Checked<Value> {
    let (chat, _) = conversation(asked, &mut body, store)?;
    body.pass(&["model"]);
    body.finish(&[("truncation", &["\"disabled\""])])?;
    Ok(json!({"object": "response.input_tokens", "input_tokens": chat.tokens(asked)?.len()}))
}

/// Gives a stored response, or deletes it.
pub(super) fn stored(store: &Store, party: &blake3::Hash, method: &Method, id: &str) -> Checked<Response> {
    let unknown = || Refusal::new(StatusCode::NOT_FOUND, format!("no response with the id {id:.100} is stored"));
    let stored = store.find(party, id).ok_or_else(unknown)?;
    if method != Method::DELETE {
        return Ok(([(CONTENT_TYPE, "application/json")], stored.response.clone()).into_response());
    }
    store.forget(id);
    Ok(refusal::json(&json!({"id": id, "object": "response", "deleted": true})))
}
