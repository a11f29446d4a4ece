//! The routes, and the limits on their bodies.

use std::sync::Arc;

use axum::Router;
use axum::body::{Body, HttpBody};
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::middleware::from_fn_with_state;
use axum::response::Response;
use axum::routing::{get, post};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::answer::{Answer, now};
use crate::connections::{Activity, PATIENCE, Place};
use crate::refusal::{self, Checked, Refusal};
use crate::request::{self, Completion, Kind};
use crate::worker::Job;
use crate::{Served, Shared, access};

/// How much of a refused body is read all the same, since many clients read no answer until they have sent all.
const MOST_DISCARDED: u64 = 64 << 20;
const ROUTES: &str = "the routes are /v1/chat/completions, /v1/completions, /v1/models, /apply-template and /health";

type Context = State<Arc<Shared>>;

async fn read_body(mut body: Body, limit: usize) -> Checked<Vec<u8>> {
    let (mut bytes, mut length) = (Vec::new(), 0u64);
    let is_bearable = |length: u64| length <= MOST_DISCARDED.saturating_add(limit as u64);
    while is_bearable(length.saturating_add(body.size_hint().lower()))
        && let Some(frame) = body.frame().await
    {
        let frame = frame.map_err(|cause| Refusal::bad(format!("the body is broken: {cause}")))?;
        let data = frame.into_data().unwrap_or_default();
        length += data.len() as u64;
        if length <= limit as u64 {
            bytes.extend_from_slice(&data);
        }
    }
    if length.saturating_add(body.size_hint().lower()) > limit as u64 {
        let message = format!("the body is larger than {limit} bytes, the limit of --max-body");
        return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    Ok(bytes)
}

/// Reads the body, takes a place for the request, and lets `parse` work on another thread.
async fn admit<T: Send + 'static>(
    shared: &Shared,
    request: Request,
    parse: impl FnOnce(&Served, &[u8]) -> Checked<T> + Send + 'static,
) -> Checked<(T, Place)> {
    let activity =
        request.extensions().get::<Activity>().cloned().ok_or_else(|| Refusal::failed("there is no connection"))?;
    let late = |_| {
        Refusal::new(
            StatusCode::REQUEST_TIMEOUT,
            format!("the body did not arrive within {} seconds", PATIENCE.as_secs()),
        )
    };
    let body = tokio::time::timeout(PATIENCE, read_body(request.into_body(), shared.settings.max_body))
        .await
        .map_err(late)??;
    if shared.stopper.is_stopping() {
        return Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down"));
    }
    let full =
        |_| Refusal::new(StatusCode::TOO_MANY_REQUESTS, "every slot is in use and the queue is full; try again later");
    let (place, served) =
        (Place::new(shared.places.clone().try_acquire_owned().map_err(full)?, activity), shared.served.clone());
    // The place goes along, so that it bounds this work too if the client leaves meanwhile.
    tokio::task::spawn_blocking(move || Ok((parse(&served, &body)?, place))).await.map_err(Refusal::failed)?
}

async fn complete(shared: &Shared, request: Request, kind: Kind) -> Checked<Response> {
    let keys = access::keys(request.headers()).map(Vec::from);
    let parse = move |served: &Served, body: &[u8]| Completion::parse(served, body, kind, &keys);
    let (Completion { task, streams, streams_usage }, place) = admit(shared, request, parse).await?;
    let (events, received) = mpsc::unbounded_channel();
    _ = shared.jobs.send(Job { task, events, place });
    let answer = Answer::new(&shared.served.name, kind, received);
    if streams { Ok(answer.stream(streams_usage)) } else { answer.whole().await }
}

async fn apply_template(State(shared): Context, request: Request) -> Checked<Response> {
    let (prompt, _) = admit(&shared, request, request::chat_text).await?;
    Ok(refusal::json(&json!({"prompt": prompt})))
}

fn described(shared: &Shared) -> Value {
    json!({"id": shared.served.name, "object": "model", "created": now(), "owned_by": "flowg"})
}

async fn models(State(shared): Context) -> Response {
    refusal::json(&json!({"object": "list", "data": [described(&shared)]}))
}

async fn model(State(shared): Context, Path(name): Path<String>) -> Checked<Response> {
    let found = (name == shared.served.name).then(|| refusal::json(&described(&shared)));
    found.ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, format!("the only model is {:?}", shared.served.name)))
}

async fn health(State(shared): Context) -> Response {
    refusal::json(&json!({"status": "ok", "requests": shared.capacity - shared.places.available_permits()}))
}

pub(crate) fn router(shared: Arc<Shared>) -> Router {
    let completions =
        |kind| post(move |State(shared): Context, request| async move { complete(&shared, request, kind).await });
    Router::new()
        .route("/v1/chat/completions", completions(Kind::Chat))
        .route("/v1/completions", completions(Kind::Text))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/apply-template", post(apply_template))
        .fallback(async || Refusal::new(StatusCode::NOT_FOUND, ROUTES))
        .layer(from_fn_with_state(shared.clone(), access::check_key))
        .route("/health", get(health))
        .method_not_allowed_fallback(async || {
            Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
        })
        .layer(from_fn_with_state(shared.clone(), access::check_origin))
        .layer(from_fn_with_state(shared.clone(), access::check_host))
        .with_state(shared)
}
