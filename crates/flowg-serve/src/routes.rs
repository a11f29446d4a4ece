//! All routes, behind the checks of who may ask.

use std::sync::Arc;

use axum::Router;
use axum::body::HttpBody;
use axum::extract::{Path, Request, State};
use axum::http::header::{CONNECTION, CONTENT_LENGTH};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;
use serde_json::{Value, json};

use crate::models::Deployed;
use crate::refusal::{self, Checked, Refusal};
use crate::{Context, Shared, access, encoders, graphs, meter, metrics, now, page, speech, text};

const NO_ROUTE: &str = "there is no such route; OpenAI's are under /v1, as in /v1/chat/completions and /v1/models";

/// A refusal may leave a body unread, which ends the connection. A client that is not told sends its next request there.
async fn close_after_refusal(request: Request, next: Next) -> Response {
    let has_body = !request.body().is_end_stream();
    let mut response = next.run(request).await;
    if has_body && !response.status().is_success() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

fn described(shared: &Shared, name: &str) -> Value {
    let purposes = Vec::from_iter(shared.models.iter().filter(|model| *model.name == *name).map(|model| model.purpose));
    json!({"id": name, "object": "model", "created": now(), "owned_by": "flowg", "purposes": purposes})
}

async fn models(State(shared): Context) -> Response {
    refusal::json(
        &json!({"object": "list", "data": Vec::from_iter(shared.models.names().into_iter().map(|name| described(&shared, name)))}),
    )
}

async fn model(State(shared): Context, Path(name): Path<String>) -> Checked<Response> {
    let found = shared.models.names().contains(&&*name).then(|| refusal::json(&described(&shared, &name)));
    found.ok_or_else(|| shared.models.unknown(&name))
}

async fn health(State(shared): Context) -> Response {
    refusal::json(&json!({"status": "ok", "requests": shared.models.iter().map(Deployed::requests).sum::<usize>()}))
}

/// Gives a refusal the form of the API that its route belongs to.
async fn reword(request: Request, next: Next) -> Response {
    let uri = request.uri().clone();
    let mut response = next.run(request).await;
    let body = |refusal| text::error_body(uri.path(), refusal).or_else(|| graphs::error_body(uri.path(), refusal));
    if let Some(body) = response.extensions().get().and_then(body) {
        *response.body_mut() = body.to_string().into();
        response.headers_mut().remove(CONTENT_LENGTH);
    }
    response
}

pub(crate) fn router(shared: Arc<Shared>) -> Router {
    Router::new()
        .merge(text::routes())
        .merge(encoders::routes())
        .merge(speech::routes())
        .merge(graphs::routes())
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/metrics", get(metrics::scrape))
        .fallback(async || Refusal::new(StatusCode::NOT_FOUND, NO_ROUTE))
        .layer(from_fn_with_state(shared.clone(), access::check_key))
        .route("/health", get(health))
        .merge(graphs::probes())
        .merge(page::routes())
        .method_not_allowed_fallback(async || {
            Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes another method")
        })
        .layer(from_fn_with_state(shared.clone(), access::check_origin))
        .layer(from_fn_with_state(shared.clone(), access::check_host))
        .layer(from_fn(reword))
        .layer(from_fn(close_after_refusal))
        .layer(from_fn_with_state(shared.clone(), meter::attach))
        .with_state(shared)
}
