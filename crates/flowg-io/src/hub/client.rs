//! The three requests that a download takes: a repository's listing, a file's size and hash, and its bytes.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::time::Duration;

use ureq::http::Response;
use ureq::{Agent, Body, RequestBuilder};

use super::cache::{is_hash, token};
use super::is_plain;

/// Tries in a row that bring no byte.
const TRIES: u32 = 3;
const MAX_REDIRECTS: usize = 5;

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    repository: String,
    token: Option<String>,
}

/// A file on the Hub.
pub(super) struct Remote {
    pub(super) name: String,
    pub(super) bytes: u64,
    /// Its SHA-256, or for a small one the SHA-1 that Git gives it.
    pub(super) hash: String,
    url: String,
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn escaped(path: &str) -> String {
    let byte = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_.~/".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    path.bytes().map(byte).collect()
}

/// Why a request failed. The client's own words may quote a URL with its password or signature, or a header with the token.
fn without_secrets(cause: ureq::Error) -> String {
    use ureq::Error::{ConnectionFailed, HostNotFound, Io, Rustls, Timeout, Tls, TooManyRedirects};
    match cause {
        ConnectionFailed | HostNotFound | Io(_) | Rustls(_) | Timeout(_) | Tls(_) | TooManyRedirects => {
            cause.to_string()
        }
        _ => "the request or its answer is not valid HTTP; check HF_ENDPOINT, HF_TOKEN and the proxy".into(),
    }
}

impl Client {
    pub(super) fn new(repository: &str) -> Result<Self, String> {
        // This bounds one try, and the next goes on from where it ended.
        let seconds = std::env::var("HF_HUB_DOWNLOAD_TIMEOUT")
            .ok()
            .and_then(|text| text.parse().ok())
            .unwrap_or(30)
            .clamp(1, 3600);
        let config = crate::http_agent_config().map_err(|cause| cause.to_string())?;
        let config = config.http_status_as_error(false).timeout_recv_body(Some(Duration::from_secs(seconds)));
        let endpoint =
            std::env::var("HF_ENDPOINT").ok().filter(|url| !url.is_empty()).unwrap_or("https://huggingface.co".into());
        Ok(Self {
            agent: config.build().new_agent(),
            endpoint: endpoint.trim_end_matches('/').into(),
            repository: repository.into(),
            token: token(),
        })
    }

    /// Follows redirects within the Hub, and gives the last URL there with its answer. The token goes nowhere else.
    fn ask<B>(
        &self,
        mut url: String,
        request: impl Fn(&str) -> RequestBuilder<B>,
        send: impl Fn(RequestBuilder<B>) -> Result<Response<Body>, ureq::Error>,
    ) -> Result<(String, Response<Body>), String> {
        for _ in 0..MAX_REDIRECTS {
            let response = send(self.signed(request(&url)).config().max_redirects(0).build())
                .map_err(|cause| format!("cannot reach the Hub: {}", without_secrets(cause)))?;
            match (response.status().as_u16(), header(&response, "location")) {
                (300..=399, Some(target)) if target.starts_with(&format!("{}/", self.endpoint)) => url = target.into(),
                (300..=399, Some(path)) if path.starts_with('/') && !path.starts_with("//") => {
                    let origin = self
                        .endpoint
                        .match_indices('/')
                        .nth(2)
                        .map_or(&*self.endpoint, |(end, _)| &self.endpoint[..end]);
                    url = format!("{origin}{path}");
                }
                (200..=399, _) => return Ok((url, response)),
                (status @ (401 | 403), _) => {
                    return Err(format!(
                        "the Hub answers {status}: there is no such model, or it needs an HF_TOKEN that may read it"
                    ));
                }
                (404, _) => return Err("the Hub has no such model or revision".into()),
                (status, _) => return Err(format!("the Hub answers {status}")),
            }
        }
        Err("the Hub redirects without end".into())
    }

    fn signed<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        let request = request.header("accept-encoding", "identity");
        self.token.iter().fold(request, |request, token| request.header("authorization", format!("Bearer {token}")))
    }

    /// The commit that a revision stands for, and its files.
    pub(super) fn list(&self, revision: &str) -> Result<(String, Vec<String>), String> {
        let url = format!("{}/api/models/{}/revision/{revision}", self.endpoint, self.repository);
        let (_, mut response) = self.ask(url, |url| self.agent.get(url), |request| request.call())?;
        let text =
            response.body_mut().read_to_vec().map_err(|cause| format!("cannot read the list of its files: {cause}"))?;
        let listing: serde_json::Value = serde_json::from_slice(&text).unwrap_or_default();
        let (Some(commit), Some(files)) =
            (listing["sha"].as_str().filter(|commit| is_hash(commit)), listing["siblings"].as_array())
        else {
            return Err("the Hub's answer is no list of files".into());
        };
        let names = files.iter().filter_map(|file| file["rfilename"].as_str()).filter(|name| is_plain(name));
        Ok((commit.into(), names.map(String::from).collect()))
    }

    pub(super) fn describe(&self, commit: &str, name: &str) -> Result<Remote, String> {
        let url = format!("{}/{}/resolve/{commit}/{}", self.endpoint, self.repository, escaped(name));
        let (url, response) = self
            .ask(url, |url| self.agent.head(url), |request| request.call())
            .map_err(|cause| format!("{name}: {cause}"))?;
        let either = |linked, own| header(&response, linked).or(header(&response, own));
        let hash = either("x-linked-etag", "etag")
            .map(|tag| tag.trim_start_matches("W/").trim_matches('"'))
            .filter(|tag| is_hash(tag));
        match (hash, either("x-linked-size", "content-length").and_then(|size| size.parse().ok())) {
            (Some(hash), Some(bytes)) => Ok(Remote { name: name.into(), bytes, hash: hash.to_lowercase(), url }),
            _ => Err(format!("{name}: the Hub does not tell its size and hash")),
        }
    }

    /// One try at the bytes that `partial` lacks.
    fn resume(&self, file: &Remote, partial: &mut File, progress: &mut dyn FnMut(u64)) -> io::Result<()> {
        let mut done = partial.seek(io::SeekFrom::End(0))?;
        // A redirect drops the token.
        let request = self.signed(self.agent.get(&file.url));
        let response = if done > 0 { request.header("range", format!("bytes={done}-")) } else { request }
            .call()
            .map_err(|cause| io::Error::other(without_secrets(cause)))?;
        match response.status().as_u16() {
            206 => {}
            200 => done = partial.set_len(0).and_then(|()| partial.seek(io::SeekFrom::Start(0)))?,
            status => return Err(io::Error::other(format!("the Hub answers {status}"))),
        }
        let (mut body, mut buffer) = (response.into_body().into_reader().take(file.bytes - done), vec![0; 1 << 18]);
        while let count @ 1.. = body.read(&mut buffer)? {
            partial.write_all(&buffer[..count])?;
            done += count as u64;
            progress(done);
        }
        if done < file.bytes { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }

    /// Completes `partial`, and checks its hash.
    pub(super) fn fetch(&self, file: &Remote, partial: &mut File, progress: &mut dyn FnMut(u64)) -> io::Result<()> {
        let (mut most, mut failures) = (partial.metadata()?.len(), 0);
        while partial.metadata()?.len() < file.bytes {
            if let Err(cause) = self.resume(file, partial, progress) {
                let length = partial.metadata()?.len();
                (failures, most) = (if length > most { 0 } else { failures + 1 }, most.max(length));
                if failures == TRIES {
                    return Err(io::Error::other(format!(
                        "the download stopped, and the next will go on from there: {cause}"
                    )));
                }
            }
        }
        if !super::digest::matches(partial, &file.hash)? {
            partial.set_len(0)?;
            return Err(io::Error::other("what arrived does not have the hash that the Hub gave; try again"));
        }
        partial.sync_all()
    }
}
