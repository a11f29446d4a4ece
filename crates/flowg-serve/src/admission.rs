//! Letting a request in: its model is chosen, it takes a place there, and it is parsed away from the thread that speaks HTTP.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::request::Parts;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::spawn_blocking;

use crate::connections::Activity;
use crate::fields::Fields;
use crate::meter::Meter;
use crate::models::Endpoint;
use crate::refusal::{Checked, Refusal};
use crate::{Shared, body};

/// The most bytes of JSON that the thread that speaks HTTP looks through itself.
const SMALL_BODY: usize = 64 << 10;

/// A job's place in a slot or in the queue. It keeps the job's connection open, and ends with the job, whether or not the
/// client has read the answer.
pub(crate) struct Place {
    pub(crate) meter: Meter,
    activity: Activity,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.activity.note(-1);
    }
}

pub(crate) struct Admitted<E, T> {
    /// The model's own, which a single model's clients need not know.
    pub(crate) name: Arc<str>,
    pub(crate) endpoint: Arc<E>,
    pub(crate) parsed: T,
    pub(crate) place: Place,
}

/// Takes a place at the model of this name, and lets `parse` work on another thread.
pub(crate) async fn admit_to<E: Endpoint, T: Send + 'static>(
    shared: &Shared,
    head: &Parts,
    name: Option<&str>,
    parse: impl FnOnce(&E, &Meter) -> Checked<T> + Send + 'static,
) -> Checked<Admitted<E, T>> {
    let (model, endpoint) = shared.models.choose::<E>(name)?;
    let attached = head.extensions.get::<Activity>().cloned().zip(head.extensions.get::<Meter>().cloned());
    let (activity, meter) = attached.ok_or_else(|| Refusal::failed("there is no connection"))?;
    meter.set_model(&model.name);
    if shared.stopper.is_stopping() {
        return Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down"));
    }
    let full =
        |_| Refusal::new(StatusCode::TOO_MANY_REQUESTS, "every slot is in use and the queue is full; try again later");
    let permit = model.places.clone().try_acquire_owned().map_err(full)?;
    activity.note(1);
    let (name, place) = (model.name.clone(), Place { meter, activity, _permit: permit });
    let parser = model.parsers.clone().acquire_owned().await.map_err(Refusal::failed)?;
    // Both go along, so that they bound this work too if the client leaves meanwhile.
    let work = move || {
        let _parser = parser;
        Ok(Admitted { parsed: parse(&endpoint, &place.meter)?, name, endpoint, place })
    };
    spawn_blocking(work).await.map_err(Refusal::failed)?
}

async fn model_name(body: Bytes) -> Checked<Option<String>> {
    let is_small = body.len() <= SMALL_BODY;
    let read = move || Fields::of_body(&body)?.text("model");
    if is_small { read() } else { spawn_blocking(read).await.map_err(Refusal::failed)? }
}

/// [`admit_to`] for a body of JSON, whose `model` has the name.
pub(crate) async fn admit<E: Endpoint, T: Send + 'static>(
    shared: &Shared,
    request: Request,
    parse: impl FnOnce(&E, &[u8], &Meter) -> Checked<T> + Send + 'static,
) -> Checked<Admitted<E, T>> {
    let (head, body) = request.into_parts();
    let body = body::read(shared, &head, body).await?;
    let name = if shared.models.names().len() > 1 { model_name(body.clone()).await? } else { None };
    admit_to(shared, &head, name.as_deref(), move |endpoint, meter| parse(endpoint, &body, meter)).await
}
