//! The parts of a URL that may be secret: its user, its password and its query.

use std::ops::Range;

const SCHEMES: [&str; 2] = ["http://", "https://"];

/// The length of the scheme that a text starts with.
fn scheme(text: &str) -> Option<usize> {
    let starts = |scheme: &&str| text.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme));
    SCHEMES.into_iter().find(starts).map(str::len)
}

/// Whether a source is an `http` or `https` URL.
pub fn is_url(source: &str) -> bool {
    scheme(source).is_some()
}

/// Where a URL has its user and password, with the `@`, and its query, with the `?`. Either may be empty.
fn secret_ranges(url: &str) -> Option<[Range<usize>; 2]> {
    let start = scheme(url)?;
    let authority = url[start..].split(['/', '?', '#']).next().unwrap_or_default();
    let port = authority.rsplit(['@', ']']).next().and_then(|host| host.split_once(':')).map(|(_, port)| port);
    // What stands in place of a port may be the start of a password in which `/`, `?` or `#` is not escaped.
    let searched = if port.is_some_and(|port| port.parse::<u16>().is_err()) { &url[start..] } else { authority };
    let host = start + searched.rfind('@').map_or(0, |at| at + 1);
    Some([start..host, url[host..].find(['?', '#']).map_or(url.len(), |at| host + at)..url.len()])
}

/// A URL without its user, its password and its query, or any other source as it is.
pub fn shortened(source: &str) -> String {
    secret_ranges(source)
        .map_or(source.into(), |[user, query]| [&source[..user.start], &source[user.end..query.start]].concat())
}

/// The password of a URL, or its user if it has none, and its query. A fragment is not sent, and is no secret.
pub fn secrets(source: &str) -> Vec<&str> {
    let Some([user, query]) = secret_ranges(source) else { return Vec::new() };
    let user = source[user].strip_suffix('@').unwrap_or_default();
    let password = user.split_once(':').map(|(_, password)| password).filter(|password| !password.is_empty());
    let query = source[query].strip_prefix('?').and_then(|query| query.split('#').next());
    [password.unwrap_or(user), query.unwrap_or_default()].into_iter().filter(|secret| !secret.is_empty()).collect()
}

/// A text with a star for each byte of the secret parts of the URLs in it, so that all else keeps its place.
pub fn masked(text: &str) -> String {
    let mut masked = text.to_owned();
    for (start, _) in text.match_indices(['h', 'H']).filter(|(start, _)| is_url(&text[*start..])) {
        // One in quotes may hold spaces.
        let is_quoted = text[..start].ends_with('"');
        let ends = |c: char| c == '"' || c == '\n' || !is_quoted && c.is_whitespace();
        let url = text[start..].split(ends).next().unwrap_or_default();
        let Some([user, query]) = secret_ranges(url) else { continue };
        for range in [user.start..user.end.saturating_sub(1), query.start + 1..query.end] {
            if !range.is_empty() {
                masked.replace_range(start + range.start..start + range.end, &"*".repeat(range.len()));
            }
        }
    }
    masked
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_secret_parts_are_found_however_a_url_is_written() {
        for (url, short, hidden) in [
            ("https://ann:pw@host:8/a.csv?key=k#part", "https://host:8/a.csv", &["pw", "key=k"][..]),
            ("HTTP://token@[::1]:80?k", "HTTP://[::1]:80", &["token", "k"]),
            ("http://ann:p/w?@x@host/a", "http://host/a", &["p/w?@x"]),
            ("http://host/@ann/a.csv#part", "http://host/@ann/a.csv", &[]),
            ("what?.csv", "what?.csv", &[]),
        ] {
            assert_eq!((&*shortened(url), &secrets(url)[..]), (short, hidden));
        }
        let line = "read(\"http://ann:pé@host/a?k=a b\") # or http://host/b?k=1 too";
        assert_eq!(masked(line), "read(\"http://*******@host/a?*****\") # or http://host/b?*** too");
    }
}
