//! Who may ask: the checks of `Host`, `Origin` and the key.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, AUTHORIZATION, HOST};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::Shared;
use crate::refusal::{Checked, Refusal, json};

/// The host of `name` or `name:port`, as names are compared.
fn host_of(authority: &str) -> Option<String> {
    let authority: Authority = authority.parse().ok().filter(|_| !authority.contains('@'))?;
    Some(authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase())
}

/// Whether this is a name that no stranger's DNS can point at the server.
fn is_own_name(shared: &Shared, host: &str) -> bool {
    let is_public = |public: &String| host_of(public).as_deref() == Some(host);
    host == "localhost" || host.ends_with(".localhost") || shared.settings.public_hosts.iter().any(is_public)
}

fn is_own(shared: &Shared, authority: &str) -> bool {
    let Some(host) = host_of(authority) else { return false };
    let is_local = |address: IpAddr| address.to_canonical().is_loopback() || address.is_unspecified();
    is_own_name(shared, &host) || host.parse().is_ok_and(is_local) || shared.settings.public_hosts.contains(&"*".into())
}

/// Whether a request comes from the server's own page. A stranger's page can seem to, by pointing its name at the server,
/// so that name must be the server's, or an address, unless a key keeps strangers out.
fn is_from_own_page(shared: &Shared, origin: &HeaderValue, headers: &HeaderMap) -> bool {
    let origin = origin.to_str().unwrap_or_default();
    let authority = origin.strip_prefix("http://").or(origin.strip_prefix("https://"));
    let authority = authority.filter(|&authority| headers.get(HOST).is_some_and(|host| host == authority));
    authority.and_then(host_of).is_some_and(|host| {
        host.parse::<IpAddr>().is_ok() || is_own_name(shared, &host) || !shared.settings.api_keys.is_empty()
    })
}

/// Any web page can give its own name a loopback address, and its requests then seem to come from the server's own origin.
pub(crate) async fn check_host(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Checked<Response> {
    if shared.is_on_loopback && shared.settings.api_keys.is_empty() {
        let headers = request.headers().get_all(HOST).iter().map(|host| String::from_utf8_lossy(host.as_bytes()));
        let mut named = headers.chain(request.uri().authority().map(|authority| authority.as_str().into()));
        if let Some(foreign) = named.find(|authority| !is_own(&shared, authority)) {
            let message = format!(
                "the Host {:?} is not this server's; behind a proxy, name it with --public-host",
                format!("{foreign:.100}")
            );
            return Err(Refusal::new(StatusCode::FORBIDDEN, message));
        }
    }
    Ok(next.run(request).await)
}

/// A browser names the page that a request comes from. Any page could otherwise make a loopback server work.
pub(crate) async fn check_origin(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Checked<Response> {
    let Some(origin) = request.headers().get(header::ORIGIN).cloned() else { return Ok(next.run(request).await) };
    let is_allowed = |allowed: &String| allowed == "*" || origin == allowed.trim_end_matches('/');
    if !shared.settings.origins.iter().any(is_allowed) && !is_from_own_page(&shared, &origin, request.headers()) {
        return Err(Refusal::new(StatusCode::FORBIDDEN, "a web page needs --allow-origin to use this server"));
    }
    let wanted = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let mut response =
        if request.method() == Method::OPTIONS { json(&serde_json::json!({})) } else { next.run(request).await };
    response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    response.headers_mut().insert(header::VARY, HeaderValue::from_static("origin"));
    response.headers_mut().extend(wanted.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
    Ok(response)
}

/// The keys that a request bears, as OpenAI's clients and as Anthropic's send them. Either may be empty.
pub(crate) fn keys(headers: &HeaderMap) -> [&[u8]; 2] {
    let [authorization, other] =
        [AUTHORIZATION.as_str(), "x-api-key"].map(|name| headers.get(name).map_or(&[][..], HeaderValue::as_bytes));
    let bearer =
        authorization.split_at_checked("bearer ".len()).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "));
    [bearer.map_or(authorization, |(_, key)| key), other]
}

pub(crate) async fn check_key(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    // Hashes compare in constant time, so the time tells nothing of where a wrong key differs.
    let given = keys(request.headers()).map(blake3::hash);
    let known = &shared.settings.api_keys;
    if known.is_empty() || known.iter().any(|key| !key.is_empty() && given.contains(&blake3::hash(key.as_bytes()))) {
        return next.run(request).await;
    }
    Refusal::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong").into_response()
}
