//! The list of tokens and what kind each is.

use flowg_ir::keys::Reader;
use flowg_ir::{Metadata, MetadataValue};

use super::{Result, TokenizerError, setting};

/// The longest spelling of a token. Those of real models have a few hundred bytes at most.
const MAX_TOKEN_BYTES: usize = 4096;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Normal,
    Unknown,
    Control,
    /// Plain text that is always matched whole.
    Added,
    Unused,
    Byte(u8),
}

impl Kind {
    pub(super) fn is_matched_whole(self) -> bool {
        matches!(self, Self::Added | Self::Control | Self::Unknown)
    }

    pub(super) fn byte(self) -> Option<u8> {
        if let Self::Byte(byte) = self { Some(byte) } else { None }
    }

    pub(super) fn letter(self) -> char {
        match self {
            Self::Normal => 'n',
            Self::Unknown => '?',
            Self::Control => 'c',
            Self::Added => 'a',
            Self::Unused => '-',
            Self::Byte(_) => 'b',
        }
    }
}

pub(super) struct Vocabulary<'m> {
    texts: &'m [String],
    kinds: Vec<Kind>,
}

impl<'m> Vocabulary<'m> {
    pub(super) fn read(reader: &'m Reader) -> Result<Self> {
        let texts = setting(reader, "tokens", Metadata::texts)?.filter(|texts| !texts.is_empty());
        let texts = texts.ok_or_else(|| TokenizerError::new("tokens", "it is missing or empty"))?;
        if let Some(id) = texts.iter().position(|text| text.len() > MAX_TOKEN_BYTES) {
            return Err(TokenizerError::new("tokens", format!("token {id} is longer than {MAX_TOKEN_BYTES} bytes")));
        }
        let numbers = setting(reader, "token_type", Metadata::ints)?;
        if let Some(numbers) = numbers.filter(|numbers| numbers.len() != texts.len()) {
            return Err(TokenizerError::new(
                "token_type",
                format!("{} types for {} tokens", numbers.len(), texts.len()),
            ));
        }
        let kind = |(id, text): (usize, &String)| match (numbers.map(|numbers| numbers[id]), spelled_byte(text)) {
            (None | Some(6), Some(byte)) => Ok(Kind::Byte(byte)),
            (None | Some(0 | 1), _) => Ok(Kind::Normal),
            (Some(2), _) => Ok(Kind::Unknown),
            (Some(3), _) => Ok(Kind::Control),
            // Older converters gave this type to the tokens that frame a chat.
            (Some(4), _) if text == "<start_of_turn>" || text.starts_with("<|") && text.ends_with("|>") => {
                Ok(Kind::Control)
            }
            (Some(4), _) => Ok(Kind::Added),
            (Some(5), _) => Ok(Kind::Unused),
            (Some(number), _) => {
                Err(TokenizerError::new("token_type", format!("token {id} cannot have type {number}")))
            }
        };
        Ok(Self { texts, kinds: texts.iter().enumerate().map(kind).collect::<Result<_>>()? })
    }

    pub(super) fn len(&self) -> usize {
        self.texts.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &'m str, Kind)> {
        (0..).zip(self.texts).zip(&self.kinds).map(|((id, text), kind)| (id, text.as_str(), *kind))
    }

    pub(super) fn find(&self, text: &str) -> Option<u32> {
        self.texts.iter().position(|known| known == text).map(|id| id as u32)
    }

    /// The id that a metadata entry gives. Writers use -1, signed or not, for "none".
    pub(super) fn declared(&self, reader: &Reader, key: &str) -> Result<Option<u32>> {
        match setting(reader, key, Metadata::int)? {
            None | Some(-1 | 0xffff_ffff) => Ok(None),
            Some(id) if (0..self.len() as i64).contains(&id) => Ok(Some(id as u32)),
            Some(id) => Err(TokenizerError::new(key, format!("{id} is out of range for {} tokens", self.len()))),
        }
    }

    /// The ids that a metadata entry lists, but for those that the vocabulary lacks.
    pub(super) fn declared_list(&self, reader: &Reader, key: &str) -> Result<Option<Vec<u32>>> {
        let ids = setting(reader, key, |metadata, key| match metadata.get(key)? {
            MetadataValue::Bytes(small) => Some(small.iter().copied().map(i64::from).collect()),
            _ => metadata.ints(key).map(Vec::from),
        })?;
        let known =
            |ids: Vec<i64>| ids.into_iter().filter(|id| (0..self.len() as i64).contains(id)).map(|id| id as u32);
        Ok(ids.map(|ids| known(ids).collect()))
    }

    pub(super) fn text(&self, id: u32) -> &'m str {
        &self.texts[id as usize]
    }

    pub(super) fn make_control(&mut self, id: u32) {
        self.kinds[id as usize] = Kind::Control;
    }

    /// The tokens that text can become, by their spellings. Control tokens are left out, so that no text can merge its way
    /// into one, but for a single character, which has no other token.
    pub(super) fn ordinary(&self) -> impl Iterator<Item = (u32, &'m str, Kind)> {
        self.iter().filter(|&(_, text, kind)| kind != Kind::Control || text.chars().count() == 1)
    }

    pub(super) fn into_kinds(self) -> Vec<Kind> {
        self.kinds
    }
}

/// The byte of a token spelled like `<0x0A>`.
fn spelled_byte(text: &str) -> Option<u8> {
    u8::from_str_radix(text.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?, 16).ok()
}
