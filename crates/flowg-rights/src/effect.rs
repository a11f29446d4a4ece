//! What a graph declares that it does.

use std::fmt;

/// One thing that a model does besides computing. It prints as what follows "it may".
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Effect {
    /// Reads the file at a path.
    Read(String),
    /// Writes the file at a path.
    Write(String),
    /// Asks a server, given as `HOST:PORT`.
    Host(String),
    /// Runs the kernel of a custom operation, which no verifier can keep inside its buffers.
    Kernel(String),
}

impl Effect {
    /// What it is to read from a path or an `http` or `https` URL.
    pub fn reading(source: &str) -> Self {
        let (rest, usual) = match source.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("http") => (rest, 80),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("https") => (rest, 443),
            _ => return Self::Read(source.into()),
        };
        let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
        let host = authority.rsplit('@').next().unwrap_or(authority).to_ascii_lowercase();
        Self::Host(if split_port(&host).1.is_some() { host } else { format!("{host}:{usual}") })
    }

    /// One word: `read`, `write`, `host` or `kernel`.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Read(_) => "read",
            Self::Write(_) => "write",
            Self::Host(_) => "host",
            Self::Kernel(_) => "kernel",
        }
    }

    /// The path, the host or the kernel's name.
    pub fn object(&self) -> &str {
        let (Self::Read(object) | Self::Write(object) | Self::Host(object) | Self::Kernel(object)) = self;
        object
    }

    /// The standard input and output are the caller's to connect, and need no right.
    pub(crate) fn is_standard_stream(&self) -> bool {
        matches!(self, Self::Read(path) | Self::Write(path) if path == "-")
    }

    pub(crate) fn flag(&self) -> String {
        if let Self::Kernel(_) = self { "--allow-kernels".into() } else { format!("--allow-{}", self.kind()) }
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self {
            Self::Host(_) => "ask the host",
            Self::Kernel(_) => "run the custom kernel",
            _ => self.kind(),
        };
        write!(f, "{verb} {:?}", self.object())
    }
}

/// A host's name and its port. The colons of an IPv6 address stand in brackets.
pub(crate) fn split_port(host: &str) -> (&str, Option<&str>) {
    host.rsplit_once(':')
        .filter(|(_, port)| !port.contains(']'))
        .map_or((host, None), |(name, port)| (name, Some(port)))
}
