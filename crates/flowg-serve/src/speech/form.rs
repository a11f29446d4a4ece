//! The multipart form of a request for a transcript. Each field is honoured or refused.

use std::convert::Infallible;

use axum::body::Bytes;
use axum::http::HeaderMap;
use axum::http::header::CONTENT_TYPE;
use flowg_llm::{SpeechModel, SpeechOptions};
use futures_util::stream;

use super::transcript::Format;
use crate::refusal::{Checked, Refusal};

const MOST_FIELDS: usize = 64;
/// The bytes of any field but the file.
const MOST_TEXT_BYTES: usize = 64 << 10;
const HARMLESS: [&str; 3] = ["model", "seed", "user"];
/// The fields that are not implemented, with the values that ask for nothing.
const IDLE: [(&str, &[&str]); 4] = [
    ("chunking_strategy", &["auto"]),
    ("stream_include_usage", &["false"]),
    ("temperature_inc", &["0", "0.0"]),
    ("timestamp_granularities", &["segment"]),
];

pub(super) struct Form {
    file: Option<Bytes>,
    /// By their names, without the brackets of a list. Empty ones are left out.
    texts: Vec<(String, String)>,
    /// It keeps its part of the memory for bodies while the recording waits.
    body: Bytes,
}

/// A recording that is still to be decoded.
pub(super) struct Upload {
    pub(super) bytes: Bytes,
    _body: Bytes,
}

pub(super) struct Asked {
    pub(super) file: Upload,
    pub(super) options: SpeechOptions,
    pub(super) format: Format,
    pub(super) streams: bool,
}

impl Form {
    pub(super) async fn read(headers: &HeaderMap, body: Bytes) -> Checked<Self> {
        let broken = |cause| Refusal::bad(format!("the body must be multipart/form-data: {cause}"));
        let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        let boundary = multer::parse_boundary(kind).map_err(broken)?;
        let mut parts = multer::Multipart::new(stream::iter([Ok::<_, Infallible>(body.clone())]), boundary);
        let mut form = Self { file: None, texts: Vec::new(), body };
        for _ in 0..=MOST_FIELDS {
            let Some(part) = parts.next_field().await.map_err(broken)? else { return Ok(form) };
            let name = part.name().unwrap_or_default().trim_end_matches("[]").to_owned();
            form.add(name, part.bytes().await.map_err(broken)?)?;
        }
        Err(Refusal::bad(format!("the form has more than {MOST_FIELDS} fields")))
    }

    fn add(&mut self, name: String, bytes: Bytes) -> Checked<()> {
        if name == "file" {
            return self.file.replace(bytes).map_or(Ok(()), |_| Err(Refusal::of_field("file", "is given twice")));
        }
        let text = std::str::from_utf8(&bytes).ok().filter(|text| text.len() <= MOST_TEXT_BYTES);
        let text =
            text.ok_or_else(|| Refusal::of_field(&name, format!("must be UTF-8 of up to {MOST_TEXT_BYTES} bytes")))?;
        self.texts.extend((!text.is_empty()).then(|| (name, text.into())));
        Ok(())
    }

    pub(super) fn model(&self) -> Option<String> {
        self.texts.iter().find(|(name, _)| name == "model").map(|(_, text)| text.clone())
    }

    fn take(&mut self, field: &str) -> Checked<Option<String>> {
        let mut found = self.texts.extract_if(.., |(name, _)| name == field).map(|(_, text)| text);
        match (found.next(), found.next()) {
            (only, None) => Ok(only),
            _ => Err(Refusal::of_field(field, "is given twice")),
        }
    }

    /// Refuses a field that is left, unless it asks for nothing.
    fn finish(&self) -> Checked<()> {
        for (name, text) in self.texts.iter().filter(|(name, _)| !HARMLESS.contains(&&**name)) {
            match IDLE.iter().find(|(known, _)| known == name) {
                Some((_, allowed)) if allowed.contains(&&*text.to_lowercase()) => {}
                Some((_, allowed)) => {
                    return Err(Refusal::of_field(name, format!("is not supported, other than as {}", allowed[0])));
                }
                None => {
                    return Err(Refusal::of_field(name, "is not supported, and could change the answer; leave it out"));
                }
            }
        }
        Ok(())
    }

    fn options(&mut self, model: &SpeechModel, translates: bool, format: Format) -> Checked<SpeechOptions> {
        let checked = |field: &str, options: SpeechOptions| match model.transcription(&[], &options) {
            Ok(_) => Ok(options),
            Err(cause) => Err(Refusal::of_field(field, format!("cannot be used: {cause}"))),
        };
        let mut options = checked("model", SpeechOptions::new().translate(translates))?;
        options = checked("response_format", options.timestamps(format.has_timestamps()))?;
        // That is whisper.cpp's word for detecting it.
        if let Some(language) = self.take("language")?.filter(|language| language != "auto") {
            options = checked("language", options.language(format!("{language:.100}")))?;
        }
        checked("prompt", options.prompt(self.take("prompt")?.unwrap_or_default()))
    }

    pub(super) fn asked(mut self, model: &SpeechModel, translates: bool) -> Checked<Asked> {
        let format = self.take("response_format")?.map_or(Some(Format::Json), |name| Format::named(&name));
        let format =
            format.ok_or_else(|| Refusal::of_field("response_format", format!("must be {}", Format::NAMES)))?;
        let streams = self.take("stream")?.map_or(Ok(false), |flag| flag.to_lowercase().parse());
        let streams = streams.map_err(|_| Refusal::of_field("stream", "must be true or false"))?;
        if streams && format.has_timestamps() {
            return Err(Refusal::of_field("stream", "needs the response_format json or text"));
        } else if self.take("temperature")?.is_some_and(|number| number.parse() != Ok(0.0)) {
            return Err(Refusal::of_field("temperature", "must be 0, since speech is decoded greedily"));
        }
        let options = self.options(model, translates, format)?;
        self.finish()?;
        let bytes = self.file.ok_or_else(|| Refusal::of_field("file", "is missing"))?;
        Ok(Asked { file: Upload { bytes, _body: self.body }, options, format, streams })
    }
}
