//! Reads a URL that a request names, from the hosts that the server was told to allow and from no other.

use axum::http::Uri;
use axum::http::uri::Authority;

use crate::Settings;

/// `url` if its host is allowed. An entry without a port stands for the scheme's own.
fn allowed(url: &str, hosts: &[String]) -> Result<Uri, String> {
    const NO_URL: &str = "it is no data, http or https URL";
    let uri: Uri = url.parse().map_err(|_| NO_URL)?;
    let usual = match uri.scheme_str() {
        Some("http") => 80,
        Some("https") => 443,
        _ => return Err(NO_URL.into()),
    };
    let authority = uri.authority().filter(|authority| !authority.as_str().contains('@')).ok_or(NO_URL)?;
    let place = |authority: &Authority| (authority.host().to_ascii_lowercase(), authority.port_u16().unwrap_or(usual));
    let allows = |host: &String| host == "*" || host.parse().is_ok_and(|host| place(&host) == place(authority));
    if !hosts.iter().any(allows) {
        let host = authority.as_str();
        return Err(format!(
            "the server may not fetch from {host:.100}; send a data URL, or start it with --fetch-from"
        ));
    }
    Ok(uri)
}

/// The URL that a `Location` means in an answer from `base`.
#[cfg(feature = "fetch")]
fn resolved(base: &Uri, location: &str) -> String {
    let (scheme, host) = (base.scheme_str().unwrap_or_default(), base.authority().map_or("", Authority::as_str));
    let has_scheme = location.split(['/', '?', '#']).next().is_some_and(|first| first.contains(':'));
    match location.as_bytes() {
        _ if has_scheme => location.into(),
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{host}{location}"),
        _ => format!("{scheme}://{host}{}/{location}", base.path().rsplit_once('/').map_or("", |(folder, _)| folder)),
    }
}

/// What a URL gives, up to the size of the largest body. Each redirect is checked as the URL itself is.
#[cfg(feature = "fetch")]
pub(super) fn get(url: &str, settings: &Settings) -> Result<Vec<u8>, String> {
    use std::time::Instant;

    const MAX_REDIRECTS: usize = 5;
    let (mut uri, deadline) = (allowed(url, &settings.fetch_hosts)?, Instant::now() + crate::connections::PATIENCE);
    let failed = |cause: &dyn std::fmt::Display| format!("it could not be fetched: {cause}");
    for _ in 0..=MAX_REDIRECTS {
        let config = flowg_io::http_agent_config().map_err(|cause| failed(&cause))?.max_redirects(0);
        let agent = config.timeout_global(Some(deadline.saturating_duration_since(Instant::now()))).build().new_agent();
        let response = agent.get(&uri).call().map_err(|cause| failed(&cause))?;
        let location = response.headers().get("location").and_then(|location| location.to_str().ok());
        match location.filter(|_| response.status().is_redirection()) {
            Some(location) => uri = allowed(&resolved(&uri, location), &settings.fetch_hosts)?,
            None => {
                let body = response.into_body().into_with_config().limit(settings.max_body as u64);
                return body.read_to_vec().map_err(|cause| failed(&cause));
            }
        }
    }
    Err(failed(&format!("it has more than {MAX_REDIRECTS} redirects")))
}

#[cfg(not(feature = "fetch"))]
pub(super) fn get(url: &str, settings: &Settings) -> Result<Vec<u8>, String> {
    allowed(url, &settings.fetch_hosts).and(Err("this build has no HTTP client; send a data URL".into()))
}
