//! Where bytes come from and go to: files, pipes, the standard streams and URLs.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use encoding_rs::Encoding;
use flowg_ir::Bytes;

use crate::url::{is_url, shortened};
use crate::{Error, ErrorKind, write_file};

/// The most bytes that are taken from a pipe or a URL. A file is mapped, and has no limit.
const MAX_STREAMED: u64 = 1 << 32;

pub(crate) const MAX_REDIRECTS: u32 = 10;

/// The bytes of a file, and the name that errors call it by.
#[derive(Clone, Debug)]
pub struct Source {
    name: String,
    path: PathBuf,
    bytes: Bytes,
    encoding: Option<&'static Encoding>,
    /// The notes that the user has seen. A file may be parsed more than once.
    told: Arc<Mutex<HashSet<String>>>,
}

impl Source {
    /// Bytes that are already at hand.
    pub fn new(name: impl Into<String>, bytes: impl Into<Bytes>) -> Self {
        let name = name.into();
        Self { path: name.as_str().into(), name, bytes: bytes.into(), encoding: None, told: Arc::default() }
    }

    /// Maps a regular file.
    pub fn map(path: &Path) -> Result<Self, Error> {
        let bytes = Bytes::map(path).map_err(|error| Error::of_access(path, error.cause()))?;
        Ok(Self { path: path.into(), ..Self::new(path.display().to_string(), bytes) })
    }

    /// Says how its text is encoded, by a label of the WHATWG's Encoding Standard such as `windows-1251` or
    /// `shift_jis`. A byte order mark wins over that, and with neither a text is UTF-8.
    pub fn with_encoding(self, label: &str) -> Result<Self, Error> {
        let encoding = Encoding::for_label_no_replacement(label.as_bytes());
        let unknown = || {
            self.error(format!("there is no encoding {label:?}; some are latin1, cp1251, gbk and utf-16le"))
                .of_kind(ErrorKind::Encoding)
        };
        Ok(Self { encoding: Some(encoding.ok_or_else(unknown)?), ..self })
    }

    pub(crate) fn encoding(&self) -> Option<&'static Encoding> {
        self.encoding
    }

    /// Its text, for a format that has no way to name another encoding than UTF-8 but a byte order mark.
    #[doc(hidden)]
    pub fn text(&self) -> Result<Cow<'_, str>, Error> {
        let refusal = |(line, encoding)| self.error(format!("line {line} is not valid {encoding}; save it as UTF-8"));
        crate::text::text_of(self).map_err(refusal).map_err(|error| error.of_kind(ErrorKind::Encoding))
    }

    /// Writes a note about it to the standard error, unless that has been done.
    #[doc(hidden)]
    pub fn tell(&self, note: &str) {
        if self.told.lock().unwrap_or_else(PoisonError::into_inner).insert(note.into()) {
            let line = format!("{}: {note}", self.name).replace(char::is_control, "\u{fffd}");
            _ = writeln!(io::stderr(), "{line}");
        }
    }

    /// What errors call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The path that it was mapped from, or else its name.
    #[doc(hidden)]
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The contents.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub(crate) fn error(&self, cause: impl ToString) -> Error {
        Error::at(&self.name, cause).of_kind(ErrorKind::Malformed)
    }
}

fn display_name(source: &str) -> String {
    if source == "-" { "standard input".into() } else { shortened(source) }
}

#[cfg(feature = "media")]
fn get(url: &str, redirects: u32) -> io::Result<Box<dyn Read + Send>> {
    let config =
        crate::http_agent_config()?.max_redirects(redirects).timeout_global(Some(std::time::Duration::from_secs(600)));
    let response = config.build().new_agent().get(url).call().map_err(io::Error::other)?;
    if response.status().is_redirection() {
        return Err(io::Error::other("the server answers with a redirect, which is not followed"));
    } else if response.body().content_length().is_some_and(|length| length > MAX_STREAMED) {
        return Err(io::Error::other(too_long()));
    }
    Ok(Box::new(response.into_body().into_reader()))
}

#[cfg(not(feature = "media"))]
fn get(_: &str, _: u32) -> io::Result<Box<dyn Read + Send>> {
    Err(io::Error::other(crate::needs_media("HTTP")))
}

fn too_long() -> String {
    format!("it has more than {MAX_STREAMED} bytes; save it to a file first")
}

/// The name of what [`fetch`] would read, and a stream of it.
pub(crate) fn open(source: &str, redirects: u32) -> Result<(String, Box<dyn Read + Send>), Error> {
    let stream = match source {
        "-" => Ok(Box::new(io::stdin()) as Box<dyn Read + Send>),
        _ if is_url(source) => get(source, redirects),
        _ => File::open(source).map(|file| Box::new(file) as _),
    };
    let name = display_name(source);
    let stream = stream.map_err(|cause| Error::of_access(&name, cause))?;
    Ok((name, stream))
}

/// Reads a path, `-` for the standard input, or an `http` or `https` URL.
///
/// A pipe or URL may give 4 GiB. A server has 15 seconds to connect, 60 to answer and 600 to finish.
pub fn fetch(source: &str) -> Result<Source, Error> {
    read(source, MAX_REDIRECTS)
}

/// Does what [`fetch`] does, but refuses a redirect, which could lead to another host.
pub fn fetch_directly(source: &str) -> Result<Source, Error> {
    read(source, 0)
}

fn read(source: &str, redirects: u32) -> Result<Source, Error> {
    if source != "-" && !is_url(source) && Path::new(source).is_file() {
        return Source::map(Path::new(source));
    }
    let ((name, stream), mut bytes) = (open(source, redirects)?, Vec::new());
    match stream.take(MAX_STREAMED + 1).read_to_end(&mut bytes) {
        Ok(length) if length as u64 > MAX_STREAMED => Err(Error::at(&name, too_long())),
        Ok(_) => Ok(Source::new(name, bytes)),
        Err(cause) => Err(Error::of_access(&name, cause)),
    }
}

/// Writes a whole file, or to the standard output if `path` is `-`.
pub(crate) fn deliver(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
    if path != Path::new("-") {
        return write_file(path, write);
    }
    let mut out = BufWriter::new(io::stdout().lock());
    write(&mut out).and_then(|()| out.flush()).map_err(|cause| Error::of_writing("standard output".as_ref(), cause))
}

/// The ending of a file's name, in lower case.
pub(crate) fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}
