//! What `/metrics` tells Prometheus. Every label's value comes from the server's own routes and models.

use std::sync::atomic::AtomicU64;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::Context;
use crate::refusal::{Checked, Refusal};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub(crate) type Labels = Vec<(&'static str, String)>;
type Seconds = Family<Labels, Histogram, fn() -> Histogram>;

pub(crate) struct Metrics {
    registry: Registry,
    open: Family<Labels, Gauge>,
    pub(crate) requests: Family<Labels, Counter>,
    pub(crate) duration: Seconds,
    pub(crate) prompt_tokens: Family<Labels, Counter>,
    pub(crate) cached_tokens: Family<Labels, Counter>,
    pub(crate) generated_tokens: Family<Labels, Counter>,
    pub(crate) first_token: Seconds,
    pub(crate) between_tokens: Seconds,
    pub(crate) batches: Family<Labels, Counter>,
    pub(crate) joules: Family<Labels, Counter<f64, AtomicU64>>,
}

pub(crate) fn labels(pairs: &[(&'static str, &str)]) -> Labels {
    pairs.iter().map(|&(name, value)| (name, value.into())).collect()
}

fn added<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

impl Default for Metrics {
    fn default() -> Self {
        let seconds = || Seconds::new_with_constructor(|| Histogram::new(exponential_buckets(0.0005, 2.0, 20)));
        let mut registry = Registry::with_prefix("flowg");
        let to = &mut registry;
        Self {
            open: added(to, "open_requests", "Requests that run or wait", Family::default()),
            requests: added(to, "requests", "Requests that have ended", Family::default()),
            duration: added(to, "request_duration_seconds", "From a request's arrival to its end", seconds()),
            prompt_tokens: added(to, "prompt_tokens", "Tokens of prompts and of encoded texts", Family::default()),
            cached_tokens: added(to, "cached_tokens", "Tokens of prompts that the KV cache held", Family::default()),
            generated_tokens: added(to, "generated_tokens", "Tokens that were generated", Family::default()),
            first_token: added(
                to,
                "time_to_first_token_seconds",
                "From a request's arrival to its first token",
                seconds(),
            ),
            between_tokens: added(
                to,
                "inter_token_latency_seconds",
                "From one token of an answer to the next",
                seconds(),
            ),
            batches: added(to, "batches", "Steps of a model, each for one request or several", Family::default()),
            joules: added(
                to,
                "energy_joules",
                "Energy of the models' runs, calibrated or estimated",
                Family::default(),
            ),
            registry,
        }
    }
}

pub(crate) async fn scrape(State(shared): Context) -> Checked<Response> {
    for name in shared.models.names() {
        let open: usize = shared.models.iter().filter(|model| *model.name == *name).map(|model| model.requests()).sum();
        shared.metrics.open.get_or_create(&labels(&[("model", name)])).set(open as i64);
    }
    let mut text = String::new();
    encode(&mut text, &shared.metrics.registry).map_err(Refusal::failed)?;
    Ok(([(CONTENT_TYPE, OPEN_METRICS)], text).into_response())
}
