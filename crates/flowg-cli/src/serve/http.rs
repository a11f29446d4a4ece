//! Connections, routes, and the limits on both.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{self, AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use hyper::{Method, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, mpsc};

use super::Server;
use super::answer::{Answer, error, now};
use super::request::Request;
use super::stops::Stops;
use super::worker::Job;

/// Connections beyond those that have a place. More wait to be accepted.
const SPARE_CONNECTIONS: usize = 512;
/// What a client has for the head of a request, and again for its body.
const PATIENCE: Duration = Duration::from_secs(30);
/// How much of a refused body is read all the same, since many clients read no answer until they have sent all.
const MOST_DISCARDED: u64 = 64 << 20;
/// Threads that tokenize.
const PARSERS: usize = 2;

type Response = hyper::Response<Either<Full<Bytes>, Answer>>;
type Refusal = (StatusCode, String);

fn respond(status: StatusCode, body: &Value) -> Response {
    let mut response = Response::new(Either::Left(body.to_string().into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    if status == StatusCode::TOO_MANY_REQUESTS {
        response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

/// The time that it takes tells nothing of where a wrong key differs.
fn is_authorized(server: &Server, request: &hyper::Request<Incoming>) -> bool {
    let Some(key) = &server.api_key else { return true };
    let given = request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    given.is_some_and(|(scheme, given)| {
        let differences = given.bytes().zip(key.bytes()).fold(0, |all, (a, b)| std::hint::black_box(all | a ^ b));
        scheme.eq_ignore_ascii_case("bearer") && given.len() == key.len() && differences == 0
    })
}

async fn read_body(mut body: Incoming, limit: usize) -> Result<Vec<u8>, Refusal> {
    let (mut bytes, mut length) = (Vec::new(), 0u64);
    let is_bearable = |length: u64| length <= MOST_DISCARDED.saturating_add(limit as u64);
    while is_bearable(length.saturating_add(body.size_hint().lower()))
        && let Some(frame) = body.frame().await
    {
        let frame = frame.map_err(|cause| (StatusCode::BAD_REQUEST, format!("the body is broken: {cause}")))?;
        let data = frame.into_data().unwrap_or_default();
        length += data.len() as u64;
        if length <= limit as u64 {
            bytes.extend_from_slice(&data);
        }
    }
    if length.saturating_add(body.size_hint().lower()) > limit as u64 {
        return Err((
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body is larger than {limit} bytes, the limit of --max-body"),
        ));
    }
    Ok(bytes)
}

async fn complete(server: Arc<Server>, body: Incoming, is_chat: bool) -> Result<Response, Refusal> {
    let late =
        |_| (StatusCode::REQUEST_TIMEOUT, format!("the body did not arrive within {} seconds", PATIENCE.as_secs()));
    let failed = |cause: String| (StatusCode::INTERNAL_SERVER_ERROR, cause);
    let body = tokio::time::timeout(PATIENCE, read_body(body, server.max_body)).await.map_err(late)??;
    let full =
        |_| (StatusCode::TOO_MANY_REQUESTS, "every slot is in use and the queue is full; try again later".into());
    let (place, shared) = (server.places.clone().try_acquire_owned().map_err(full)?, server.clone());
    // The place goes along, so that it bounds this work too if the client leaves meanwhile.
    let parsed = tokio::task::spawn_blocking(move || (Request::parse(&shared, &body, is_chat), place)).await;
    let (request, place) = parsed.map_err(|cause| failed(cause.to_string()))?;
    let Request { prompt, limit, sampling, stops, streams, streams_usage } =
        request.map_err(|cause| (StatusCode::BAD_REQUEST, cause))?;

    let (events, received) = mpsc::unbounded_channel();
    _ = server.jobs.send(Job { prompt, limit, sampling, stops: Stops::new(stops), events });
    let answer = Answer::new(&server.name, is_chat, streams_usage, received, place);
    if !streams {
        return Ok(respond(StatusCode::OK, &answer.whole().await.map_err(failed)?));
    }
    let mut response = Response::new(Either::Right(answer));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    Ok(response)
}

async fn route(server: Arc<Server>, request: hyper::Request<Incoming>) -> Result<Response, Refusal> {
    let model = || json!({"id": server.name, "object": "model", "created": now(), "owned_by": "flowg"});
    let path = request.uri().path();
    let (method, found) = match path {
        "/health" => (
            Method::GET,
            Some(json!({"status": "ok", "requests": server.capacity - server.places.available_permits()})),
        ),
        _ if !is_authorized(&server, &request) => {
            return Err((StatusCode::UNAUTHORIZED, "the API key is missing or wrong".into()));
        }
        "/v1/models" => (Method::GET, Some(json!({"object": "list", "data": [model()]}))),
        _ if path.strip_prefix("/v1/models/") == Some(&server.name) => (Method::GET, Some(model())),
        "/v1/completions" | "/v1/chat/completions" => (Method::POST, None),
        _ => {
            return Err((
                StatusCode::NOT_FOUND,
                "the routes are /v1/chat/completions, /v1/completions, /v1/models and /health".into(),
            ));
        }
    };
    let is_chat = path == "/v1/chat/completions";
    match found {
        _ if request.method() != method && (request.method(), &method) != (&Method::HEAD, &Method::GET) => {
            Err((StatusCode::METHOD_NOT_ALLOWED, format!("this route takes {method}")))
        }
        Some(object) => Ok(respond(StatusCode::OK, &object)),
        None => complete(server, request.into_body(), is_chat).await,
    }
}

/// A browser names the page that a request comes from. Any page could otherwise make a loopback server work.
async fn handle(server: Arc<Server>, request: hyper::Request<Incoming>) -> Result<Response, Infallible> {
    let Some(origin) = request.headers().get(header::ORIGIN).cloned() else {
        return Ok(answer(route(server, request).await));
    };
    if !server.origins.iter().any(|allowed| allowed == "*" || origin == allowed.trim_end_matches('/')) {
        return Ok(answer(Err((StatusCode::FORBIDDEN, "a web page needs --allow-origin to use this server".into()))));
    }
    let wanted = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let mut response = match *request.method() {
        Method::OPTIONS => respond(StatusCode::OK, &json!({})),
        _ => answer(route(server, request).await),
    };
    response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    response.headers_mut().insert(header::VARY, HeaderValue::from_static("origin"));
    response.headers_mut().extend(wanted.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
    Ok(response)
}

fn answer(outcome: Result<Response, Refusal>) -> Response {
    outcome.unwrap_or_else(|(status, message)| {
        let kind = match status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::INTERNAL_SERVER_ERROR => "server_error",
            _ => "invalid_request_error",
        };
        respond(status, &error(kind, &message))
    })
}

async fn accept(listener: tokio::net::TcpListener, server: Arc<Server>) {
    let connections = Arc::new(Semaphore::new(server.capacity + SPARE_CONNECTIONS));
    while let Ok(connection) = connections.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely the process is out of file handles for now.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        _ = stream.set_nodelay(true);
        let server = server.clone();
        tokio::spawn(async move {
            let service = hyper::service::service_fn(|request| handle(server.clone(), request));
            let mut http = hyper::server::conn::http1::Builder::new();
            _ = http
                .timer(TokioTimer::new())
                .header_read_timeout(PATIENCE)
                .serve_connection(TokioIo::new(stream), service)
                .await;
            drop(connection);
        });
    }
}

/// Starts the thread that serves `listener` for as long as the process lives.
pub(super) fn spawn(listener: std::net::TcpListener, server: Arc<Server>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(PARSERS).build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    std::thread::Builder::new().name("http".into()).spawn(move || runtime.block_on(accept(listener, server)))?;
    Ok(())
}
