//! Turning a stream of tokens into text.

use super::Tokenizer;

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
