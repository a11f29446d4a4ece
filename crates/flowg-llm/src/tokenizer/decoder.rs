//! Turning a stream of tokens into text.

use super::recipe::Algorithm;
use super::vocabulary::Kind;
use super::{SPACE, Tokenizer};

/// The byte that a character of a byte-level vocabulary stands for. A printable Latin-1 byte stands for itself, and the
/// others count up from U+0100.
pub(super) fn byte_of(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (33..=126 | 161..=172 | 174..=255) => code,
        code @ 256..=288 => code - 256,
        code @ 289..=322 => code - 289 + 127,
        323 => 173,
        _ => return None,
    };
    Some(byte as u8)
}

impl Tokenizer {
    /// Whether this is a control token, which has no text.
    pub fn is_control(&self, id: u32) -> bool {
        self.kinds.get(id as usize) == Some(&Kind::Control)
    }

    /// Appends the bytes that a token stands for. A control token, or an id past the vocabulary, has none.
    pub(super) fn write_bytes(&self, id: u32, out: &mut Vec<u8>) {
        let Some(text) = self.spelling(id) else { return };
        match self.kinds[id as usize] {
            Kind::Control | Kind::Unused => {}
            Kind::Unknown => out.extend("\u{fffd}".bytes()),
            Kind::Added => out.extend(text.bytes()),
            Kind::Byte(byte) => out.push(byte),
            Kind::Normal if self.pipeline.is_byte_level => {
                for character in text.chars() {
                    match byte_of(character) {
                        Some(byte) => out.push(byte),
                        None => out.extend(character.encode_utf8(&mut [0; 4]).bytes()),
                    }
                }
            }
            Kind::Normal if self.pipeline.algorithm == (Algorithm::WordPiece { has_hashes: true }) => {
                out.extend(text.strip_prefix("##").map_or_else(|| format!(" {text}"), String::from).bytes());
            }
            Kind::Normal => out.extend(text.replace(SPACE, " ").bytes()),
        }
    }
}

/// Decodes tokens one at a time. A character that spans tokens is held back until it is whole.
#[derive(Debug)]
pub struct Decoder<'t> {
    tokenizer: &'t Tokenizer,
    /// The start of a character: at most three bytes between calls.
    pending: Vec<u8>,
}

impl<'t> Decoder<'t> {
    pub(super) fn new(tokenizer: &'t Tokenizer) -> Self {
        Self { tokenizer, pending: Vec::new() }
    }

    /// Goes on with what [`Self::suspend`] gave, for an owner that cannot hold a borrow.
    pub(crate) fn resume(tokenizer: &'t Tokenizer, pending: Vec<u8>) -> Self {
        Self { tokenizer, pending }
    }

    pub(crate) fn suspend(self) -> Vec<u8> {
        self.pending
    }

    /// The text that this token completes, possibly none. Bytes that are not UTF-8 give U+FFFD.
    pub fn push(&mut self, id: u32) -> String {
        self.tokenizer.write_bytes(id, &mut self.pending);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.pending.len() - if unfinished { tail.len() } else { 0 };
        String::from_utf8_lossy(self.pending.drain(..ready).as_slice()).into_owned()
    }

    /// Ends the stream: U+FFFD if a character was left unfinished, and otherwise nothing.
    pub fn finish(self) -> String {
        String::from_utf8_lossy(&self.pending).into_owned()
    }
}
