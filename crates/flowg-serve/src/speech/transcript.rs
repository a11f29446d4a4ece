//! A transcript in each `response_format`.

use std::io::{self, Write};

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use flowg_llm::Phrase;
use serde_json::{Value, json};

use crate::refusal::{self, Checked, Refusal};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Json,
    Text,
    Srt,
    Vtt,
    VerboseJson,
}

impl Format {
    pub(super) const NAMES: &str = "json, text, srt, vtt or verbose_json";

    pub(super) fn named(name: &str) -> Option<Self> {
        Some(match name {
            "json" => Self::Json,
            "text" => Self::Text,
            "srt" => Self::Srt,
            "vtt" => Self::Vtt,
            "verbose_json" => Self::VerboseJson,
            _ => return None,
        })
    }

    pub(super) fn has_timestamps(self) -> bool {
        !matches!(self, Self::Json | Self::Text)
    }
}

pub(super) struct Transcript {
    pub(super) phrases: Vec<Phrase>,
    pub(super) seconds: f64,
    /// The spoken one's code, unless the model knows only English.
    pub(super) language: Option<String>,
    pub(super) translates: bool,
}

/// As `01:02:03.456`, with `mark` for the point.
fn clock(seconds: f64, mark: char) -> String {
    let millis = (seconds * 1e3).round() as u64;
    format!("{:02}:{:02}:{:02}{mark}{:03}", millis / 3_600_000, millis / 60_000 % 60, millis / 1000 % 60, millis % 1000)
}

/// A subtitle's times and words. The words are one line, and can pass neither for times nor, in WebVTT, for markup.
fn cue(phrase: &Phrase, format: Format) -> String {
    let mut words = Vec::from_iter(phrase.text.split_whitespace()).join(" ");
    if format == Format::Vtt {
        words = words.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    }
    let mark = if format == Format::Vtt { '.' } else { ',' };
    format!("{} --> {}\n{}\n\n", clock(phrase.start, mark), clock(phrase.end, mark), words.replace("-->", "-- >"))
}

/// How many times smaller zlib makes a text, which is many if the model has repeated itself.
fn compression_ratio(text: &str) -> io::Result<f64> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(text.as_bytes())?;
    Ok(text.len() as f64 / encoder.finish()?.len() as f64)
}

fn joined(phrases: &[Phrase]) -> String {
    String::from_iter(phrases.iter().map(|phrase| &*phrase.text)).trim().into()
}

impl Transcript {
    fn segments(&self) -> io::Result<Vec<Value>> {
        let mut segments = Vec::new();
        for window in self.phrases.chunk_by(|a, b| a.seek == b.seek) {
            let ratio = compression_ratio(&joined(window))?;
            for Phrase { start, end, text, tokens, seek, mean_logprob, no_speech, .. } in window {
                segments.push(json!({
                    "id": segments.len(), "seek": seek, "start": start, "end": end, "text": text, "tokens": tokens,
                    "temperature": 0.0, "avg_logprob": mean_logprob, "compression_ratio": ratio, "no_speech_prob": no_speech,
                }));
            }
        }
        Ok(segments)
    }

    pub(super) fn written(&self, format: Format) -> Checked<Response> {
        const PLAIN: &str = "text/plain; charset=utf-8";
        let (text, usage) = (joined(&self.phrases), json!({"type": "duration", "seconds": self.seconds.ceil() as u64}));
        let cues =
            self.phrases.iter().filter(|phrase| !phrase.text.trim().is_empty()).map(|phrase| cue(phrase, format));
        let (kind, body) = match format {
            Format::Text => (PLAIN, text + "\n"),
            Format::Srt => (PLAIN, cues.zip(1..).map(|(cue, number): (_, u64)| format!("{number}\n{cue}")).collect()),
            Format::Vtt => ("text/vtt; charset=utf-8", format!("WEBVTT\n\n{}", String::from_iter(cues))),
            Format::Json => return Ok(refusal::json(&json!({"text": text, "usage": usage}))),
            Format::VerboseJson => {
                let task = if self.translates { "translate" } else { "transcribe" };
                let language = self.language.as_deref().filter(|_| !self.translates).unwrap_or("en");
                let segments = self.segments().map_err(Refusal::failed)?;
                return Ok(refusal::json(&json!({
                    "task": task, "language": language, "duration": self.seconds, "text": text, "segments": segments,
                    "usage": usage,
                })));
            }
        };
        Ok(([(CONTENT_TYPE, kind)], body).into_response())
    }
}
