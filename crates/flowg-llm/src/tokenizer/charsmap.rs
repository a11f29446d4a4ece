//! Checks SentencePiece's table of replacements, whose links the `tokenizers` crate follows blindly.
//!
//! The table is the size of a double-array trie, the trie, and the replacements with a zero behind each.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::{Result, TokenizerError};

/// Set in a unit that holds where a replacement starts. Any other is a node.
const IS_VALUE: u32 = 1 << 31;
const HAS_VALUE: u32 = 1 << 8;

fn is_sound(table: &[u8]) -> Option<bool> {
    let (size, rest) = table.split_first_chunk()?;
    let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*size) as usize / 4 * 4)?;
    let replacements = str::from_utf8(replacements).ok()?;
    let units: Vec<_> = trie.as_chunks().0.iter().map(|&unit| u32::from_le_bytes(unit)).collect();
    let is_sound_node = |(index, &unit): (usize, &u32)| {
        // A child's index is this with its byte flipped in.
        let base = index ^ ((unit as usize >> 10) << ((unit >> 6) & 8));
        (base | 0xff) < units.len()
            && (unit & HAS_VALUE == 0 || replacements.is_char_boundary((units[base] & !IS_VALUE) as usize))
    };
    Some(
        units.first()? & IS_VALUE == 0
            && units.iter().enumerate().filter(|(_, unit)| *unit & IS_VALUE == 0).all(is_sound_node),
    )
}

/// Checks the tables of a normalizer of `tokenizer.json`.
pub(super) fn check(normalizer: &Value) -> Result<()> {
    if let Some(text) = normalizer["precompiled_charsmap"].as_str()
        && BASE64_STANDARD.decode(text).ok().and_then(|table| is_sound(&table)) != Some(true)
    {
        return Err(TokenizerError::new("precompiled_charsmap", "it is damaged"));
    }
    normalizer["normalizers"].as_array().into_iter().flatten().try_for_each(check)
}
