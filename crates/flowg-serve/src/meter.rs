//! What a request took, for the metrics and for its line in the log.

use std::fmt::Write;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use axum::extract::{MatchedPath, Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use flowg_runtime::{EnergyEstimate, Session};

use crate::Context;
use crate::log::Log;
use crate::metrics::{Labels, Metrics, labels};

/// What nginx logs for a client that left before it had a response.
const CLIENT_LEFT: u16 = 499;
/// Monitors ask these every few seconds, so only their refusals are logged.
const POLLED: [&str; 4] = ["/health", "/metrics", "/v2/health/live", "/v2/health/ready"];

#[derive(Default)]
struct Totals {
    status: Option<StatusCode>,
    has_failed: bool,
    prompt: usize,
    cached: usize,
    generated: usize,
    first_token: Option<Duration>,
    joules: f64,
}

/// It is counted and logged when it is dropped, which is once both the response and the job have ended.
struct Record {
    method: Method,
    /// The route's pattern, and never the path that the client sent.
    route: Option<MatchedPath>,
    arrival: Instant,
    model: OnceLock<Labels>,
    totals: Mutex<Totals>,
    metrics: Arc<Metrics>,
    log: Option<Log>,
}

/// Through which the work on a request reports what it takes.
#[derive(Clone)]
pub(crate) struct Meter(Arc<Record>);

impl Meter {
    fn totals(&self) -> MutexGuard<'_, Totals> {
        self.0.totals.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn model(&self) -> &Labels {
        self.0.model.get_or_init(|| labels(&[("model", "")]))
    }

    pub(crate) fn set_model(&self, name: &str) {
        _ = self.0.model.set(labels(&[("model", name)]));
    }

    /// Adds the tokens of a prompt, of which the KV cache held `cached`.
    pub(crate) fn prompt(&self, tokens: usize, cached: usize) {
        let mut totals = self.totals();
        (totals.prompt, totals.cached) = (totals.prompt + tokens, totals.cached + cached);
        self.0.metrics.prompt_tokens.get_or_create(self.model()).inc_by(tokens as u64);
        self.0.metrics.cached_tokens.get_or_create(self.model()).inc_by(cached as u64);
    }

    /// What times the tokens of one sequence of this request.
    pub(crate) fn pace(&self) -> Pace {
        Pace { meter: self.clone(), last: None }
    }

    pub(crate) fn joules(&self, joules: f64) {
        self.totals().joules += joules;
        self.0.metrics.joules.get_or_create(self.model()).inc_by(joules);
    }

    /// Counts the request as a 500, even if its stream has begun as a 200.
    pub(crate) fn fail(&self) {
        self.totals().has_failed = true;
    }
}

pub(crate) struct Pace {
    meter: Meter,
    last: Option<Instant>,
}

impl Pace {
    /// Notes that so many tokens have been generated just now.
    pub(crate) fn tokens(&mut self, count: usize) {
        let (now, Record { arrival, metrics, .. }, model) = (Instant::now(), &*self.meter.0, self.meter.model());
        let mut totals = self.meter.totals();
        totals.generated += count;
        metrics.generated_tokens.get_or_create(model).inc_by(count as u64);
        if let Some(last) = self.last.replace(now) {
            metrics.between_tokens.get_or_create(model).observe((now - last).as_secs_f64());
        } else if totals.first_token.is_none() {
            totals.first_token = Some(now - *arrival);
            metrics.first_token.get_or_create(model).observe((now - *arrival).as_secs_f64());
        }
    }
}

/// The energy of a session that has been charged to requests.
pub(crate) struct Consumption(EnergyEstimate);

impl Consumption {
    pub(crate) fn of(session: &dyn Session) -> Self {
        Self(session.energy())
    }

    /// [Charges](charge) what the session has taken since the last step.
    pub(crate) fn share<'m>(&mut self, session: &dyn Session, requests: impl IntoIterator<Item = (&'m Meter, usize)>) {
        let earlier = std::mem::replace(&mut self.0, session.energy());
        charge(self.0.since(earlier).joules(), requests);
    }
}

/// Counts a step of a model, and parts its energy among the requests in it by their weights.
pub(crate) fn charge<'m>(joules: f64, requests: impl IntoIterator<Item = (&'m Meter, usize)>) {
    let requests = Vec::from_iter(requests);
    let Some((first, _)) = requests.first() else { return };
    first.0.metrics.batches.get_or_create(first.model()).inc();
    let total: usize = requests.iter().map(|(_, weight)| weight).sum();
    for (meter, weight) in requests {
        meter.joules(joules * weight as f64 / total.max(1) as f64);
    }
}

impl Totals {
    /// As `name=value`, each behind a space.
    fn described(&self) -> String {
        let mut text = String::new();
        let counts =
            [("prompt_tokens", self.prompt), ("cached_tokens", self.cached), ("generated_tokens", self.generated)];
        for (name, count) in counts.into_iter().filter(|&(_, count)| count > 0) {
            _ = write!(text, " {name}={count}");
        }
        if let Some(wait) = self.first_token {
            _ = write!(text, " first_token_ms={:.1}", wait.as_secs_f64() * 1e3);
        }
        if self.joules > 0.0 {
            _ = write!(text, " joules={:.3e}", self.joules);
        }
        text
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let totals = self.totals.get_mut().unwrap_or_else(PoisonError::into_inner);
        let status = if totals.has_failed { 500 } else { totals.status.map_or(CLIENT_LEFT, u16::from) };
        let (route, seconds) =
            (self.route.as_ref().map_or("other", MatchedPath::as_str), self.arrival.elapsed().as_secs_f64());
        let model = self.model.get().map_or("", |labels| &labels[0].1);
        self.metrics
            .requests
            .get_or_create(&labels(&[("model", model), ("route", route), ("status", &status.to_string())]))
            .inc();
        self.metrics.duration.get_or_create(&labels(&[("model", model), ("route", route)])).observe(seconds);
        if let Some(log) = self.log.as_ref().filter(|_| status != 200 || !POLLED.contains(&route)) {
            let model = if model.is_empty() { String::new() } else { format!(" model={model:?}") };
            let method = self.method.as_str();
            log.write(format!("{method:.16} {route} {status} ms={:.1}{model}{}", seconds * 1e3, totals.described()));
        }
    }
}

/// Gives each request its [`Meter`].
pub(crate) async fn attach(State(shared): Context, mut request: Request, next: Next) -> Response {
    let meter = Meter(Arc::new(Record {
        method: request.method().clone(),
        route: request.extensions().get().cloned(),
        arrival: Instant::now(),
        model: OnceLock::new(),
        totals: Mutex::default(),
        metrics: shared.metrics.clone(),
        log: shared.settings.logs_requests.then(|| shared.log.clone()),
    }));
    request.extensions_mut().insert(meter.clone());
    let response = next.run(request).await;
    meter.totals().status = Some(response.status());
    response
}
