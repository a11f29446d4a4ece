//! The routes of a window, which `flowg-emit/web/window-remote.js` uses. Each starts with the token.

use std::pin::pin;
use std::sync::Arc;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::{Path, Request, State};
use axum::http::header::{self, CONTENT_TYPE, HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use flowg_runtime::StepReceipt;
use futures_util::future::{Either, select};
use serde_json::{Value, json};

use super::inbox::{MAX_WAITING, Write};
use super::{Board, Latest, REMEMBERED_WORDS};
use crate::page::POLICY;
use crate::refusal::{self, Checked, Refusal};

type Context = State<Arc<Board>>;

/// A frame's arrays start at multiples of this, so that the page can view them in place.
const ALIGNMENT: usize = 8;

/// The port is not compared, since a tunnel may give another.
fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|host| ["127.0.0.1", "localhost", "[::1]"].contains(&host.host()))
}

async fn guard(State(board): Context, request: Request, next: Next) -> Checked<Response> {
    let host = request.headers().get(HOST).and_then(|host| host.to_str().ok()).filter(|host| is_loopback(host));
    let mut origins = request.headers().get_all(ORIGIN).iter();
    if !host.is_some_and(|host| origins.all(|origin| *origin == format!("http://{host}"))) {
        return Err(Refusal::new(StatusCode::FORBIDDEN, "only its own page, on loopback, may use a window"));
    }
    // Hashes compare in constant time.
    if blake3::hash(request.uri().path().split('/').nth(1).unwrap_or_default().as_bytes()) != board.token {
        return Err(Refusal::new(StatusCode::FORBIDDEN, "open the whole address that flowg has printed"));
    }
    let mut response = next.run(request).await;
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
        (header::REFERRER_POLICY, "same-origin"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    Ok(response)
}

async fn file(Path((_, name)): Path<(String, String)>) -> Checked<Response> {
    let found = flowg_emit::WINDOW_FILES.iter().find(|(known, _)| *known == name);
    let (_, text) = found.ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, "there is no such file"))?;
    Ok(([(CONTENT_TYPE, if name.ends_with(".css") { "text/css" } else { "text/javascript" })], *text).into_response())
}

async fn layout(State(board): Context) -> Response {
    refusal::json(&json!({"name": board.name, "window": board.window, "values": board.status().values}))
}

/// The length of a head in JSON, that head, and the arrays that it lists.
fn encoded(board: &Board, Latest { run, outputs }: &Latest) -> Checked<Vec<u8>> {
    let contents = board.window.contents(outputs).map_err(Refusal::failed)?;
    let described = contents.iter().map(|content| {
        let arrays = content.arrays.iter().map(|array| json!({"dtype": array.dtype().name(), "shape": array.shape()}));
        json!({"texts": content.texts, "arrays": Vec::from_iter(arrays)})
    });
    let head = json!({"run": run, "contents": Vec::from_iter(described)}).to_string();
    let mut bytes = [&(head.len() as u32).to_le_bytes(), head.as_bytes()].concat();
    for array in contents.iter().flat_map(|content| &content.arrays) {
        bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        bytes.extend_from_slice(array.bytes());
    }
    Ok(bytes)
}

/// The latest frame, once that is later than the one that the page has.
async fn frame(State(board): Context, Path((_, after)): Path<(String, u64)>) -> Checked<Vec<u8>> {
    let mut latest = board.latest.subscribe();
    let latest = match select(pin!(latest.wait_for(|latest| latest.run > after)), pin!(board.stopper.wait())).await {
        Either::Left((Ok(latest), _)) => latest.clone(),
        _ => return Err(Refusal::new(StatusCode::GONE, "the program has ended")),
    };
    encoded(&board, &latest)
}

/// Whether a step belongs to a stage. Its name starts with those of the stages that enclose it.
fn is_in(board: &Board, step: &StepReceipt, stage: &str) -> bool {
    let is_stage = |word: &&str| board.window.stages.iter().any(|stage| stage.name == *word);
    step.name.split(' ').take_while(is_stage).any(|word| word == stage)
}

async fn chain(State(board): Context) -> Response {
    let is_paused = board.inbox.orders().is_paused;
    let (status, monitor) = (board.status(), board.monitor.as_ref());
    let (receipt, runs) = (&status.receipt.0, status.receipt.1.max(1) as f64);
    let stages = board.window.stages.iter().map(|stage| {
        let header = monitor.and_then(|monitor| monitor.poll(&stage.name)).map(|header| {
            // JSON has no NaN and no infinity, which are what one watches a header for.
            let [norm, max_abs] = [header.norm, header.max_abs].map(|size| size.to_string().replace("inf", "Infinity"));
            json!({
                "runs": header.runs, "norm": norm, "maxAbs": max_abs, "ticks": header.ticks,
                "status": header.status as u8, "fill": header.fill,
            })
        });
        let steps = receipt.steps.iter().filter(|step| is_in(&board, step, &stage.name));
        let joules = steps.map(|step| step.energy.joules()).sum::<f64>() / runs;
        let is_awake = stage.slot.map(|slot| status.values[slot].get(4).is_some_and(|&flag| flag != 0));
        json!({"header": header, "joules": joules, "isAwake": is_awake})
    });
    refusal::json(&json!({
        "device": receipt.device, "runs": status.runs, "seconds": status.seconds, "notice": status.notice,
        "isPaused": is_paused, "joules": receipt.energy.joules() / runs, "isMeasured": receipt.energy.measured,
        "stages": Value::from_iter(stages),
    }))
}

async fn write(State(board): Context, Path((_, slot)): Path<(String, usize)>, body: Body) -> Checked<()> {
    let own =
        board.window.slots.get(slot).ok_or_else(|| Refusal::new(StatusCode::NOT_FOUND, "there is no such slot"))?;
    let size = own.words.saturating_mul(4);
    let bytes = to_bytes(body, size).await.ok().filter(|bytes| bytes.len() == size);
    let bytes = bytes.ok_or_else(|| Refusal::bad(format!("the slot {:?} takes {size} bytes", own.name)))?;
    let is_event = bytes[..4 * own.events].iter().any(|&byte| byte != 0);
    board.inbox.change(|orders| {
        if !orders.push(Write { slot, bytes: bytes.to_vec(), is_event }) {
            return Err(Refusal::new(
                StatusCode::TOO_MANY_REQUESTS,
                format!("{MAX_WAITING} inputs wait for their runs"),
            ));
        } else if own.words <= REMEMBERED_WORDS {
            board.status().values[slot] = bytes.into();
        }
        Ok(())
    })
}

async fn command(State(board): Context, Path((_, name)): Path<(String, String)>) -> Checked<()> {
    board.inbox.change(|orders| {
        match &*name {
            "pause" => orders.is_paused = true,
            "resume" => (orders.is_paused, orders.steps) = (false, orders.steps.max(1)),
            "step" => (orders.is_paused, orders.steps) = (true, orders.steps.saturating_add(1)),
            "end" => orders.is_ending = true,
            _ => return Err(Refusal::new(StatusCode::NOT_FOUND, "the commands are pause, resume, step and end")),
        }
        Ok(())
    })
}

pub(super) fn router(board: Arc<Board>) -> Router {
    let page = flowg_emit::window_page("window-remote.js");
    Router::new()
        .route("/{token}/", get(([(CONTENT_TYPE, "text/html; charset=utf-8")], page)))
        .route("/{token}/layout", get(layout))
        .route("/{token}/chain", get(chain))
        .route("/{token}/{file}", get(file))
        .route("/{token}/frames/{after}", get(frame))
        .route("/{token}/slots/{slot}", post(write))
        .route("/{token}/commands/{name}", post(command))
        .fallback(async || Refusal::new(StatusCode::NOT_FOUND, "there is no such route; the address ends with a slash"))
        .layer(from_fn_with_state(board.clone(), guard))
        .with_state(board)
}
