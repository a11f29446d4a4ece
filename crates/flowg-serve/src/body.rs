//! Reading a request's body within the limits of size and time.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::http::StatusCode;
use axum::http::header::CONTENT_ENCODING;
use axum::http::request::Parts;
use http_body_util::BodyExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::Shared;
use crate::connections::PATIENCE;
use crate::refusal::{Checked, Refusal};

/// How much of a refused body is read all the same, since many clients read no answer until they have sent all.
const MOST_DISCARDED: u64 = 64 << 20;
/// Each body has one of these to itself, and takes further ones from the [`Allowance`].
const UNIT: u64 = 1 << 20;
/// How many of the largest bodies the server holds at once.
const LARGEST_AT_ONCE: usize = 16;
/// So many bytes earn a client one more second for the rest.
const BYTES_FOR_A_SECOND: u64 = 64 << 10;

/// The memory that large bodies share. However many of them there are, small ones still get in.
pub(crate) struct Allowance(Arc<Semaphore>);

impl Allowance {
    pub(crate) fn new(max_body: usize) -> Self {
        Self(Semaphore::new(max_body.div_ceil(UNIT as usize) * LARGEST_AT_ONCE).into())
    }
}

/// A body, with its part of the allowance.
#[derive(Default)]
struct Held {
    bytes: Vec<u8>,
    units: Vec<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Held {
    fn extended(mut self, data: &[u8], allowance: &Allowance) -> Option<Self> {
        while (self.bytes.len() + data.len()) as u64 > (self.units.len() as u64 + 1) * UNIT {
            self.units.push(allowance.0.clone().try_acquire_owned().ok()?);
        }
        self.bytes.extend_from_slice(data);
        Some(self)
    }
}

pub(crate) async fn read(shared: &Shared, head: &Parts, mut body: Body) -> Checked<Bytes> {
    let (limit, start) = (shared.settings.max_body as u64, Instant::now());
    let (mut held, mut length) = (Some(Held::default()), 0u64);
    let expected = |length: u64, body: &Body| length.saturating_add(body.size_hint().lower());
    while expected(length, &body) <= MOST_DISCARDED.saturating_add(limit) {
        let patience = PATIENCE + Duration::from_secs(length.min(limit) / BYTES_FOR_A_SECOND);
        let late = |_| {
            let message = format!("the body did not arrive within {} seconds", patience.as_secs());
            Refusal::new(StatusCode::REQUEST_TIMEOUT, message)
        };
        let Some(frame) = timeout_at(start + patience, body.frame()).await.map_err(late)? else { break };
        let frame = frame.map_err(|cause| Refusal::bad(format!("the body is broken: {cause}")))?;
        let data = frame.into_data().unwrap_or_default();
        length += data.len() as u64;
        held = held.filter(|_| expected(length, &body) <= limit).and_then(|held| held.extended(&data, &shared.bodies));
    }
    if expected(length, &body) > limit {
        let message = format!("the body is larger than {limit} bytes, the limit of --max-body");
        return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    } else if head.headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
        return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "the body has a Content-Encoding; send it plain"));
    }
    let crowded = || Refusal::new(StatusCode::TOO_MANY_REQUESTS, "too many large bodies are open; try again later");
    held.map(Bytes::from_owner).ok_or_else(crowded)
}
