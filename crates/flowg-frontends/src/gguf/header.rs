//! The header of one GGUF file: metadata and the table of tensors.

use flowg_ir::{Metadata, MetadataValue};

use crate::error::{Fault, refuse};

// Each limit is far above what real models use, and keeps a corrupt count from costing time or memory.
const MAX_HEADER_BYTES: usize = 128 << 20;
const MAX_ENTRIES: u64 = 1 << 16;
const MAX_LIST: u64 = 1 << 22;
const MAX_NAME_BYTES: u64 = (1 << 16) - 1;
const MAX_LIST_NESTING: usize = 8;
const MAX_RANK: u32 = 4;

pub(super) struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<TensorInfo>,
    pub alignment: usize,
    /// Where the offsets of the tensors count from.
    pub data_start: usize,
}

pub(super) struct TensorInfo {
    pub name: String,
    /// Outermost axis first, the reverse of the file's order.
    pub shape: Vec<u64>,
    pub encoding: u32,
    pub offset: u64,
}

/// Text from the file, made safe and short enough for a message.
pub(super) fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

pub(super) fn parse(file: &[u8]) -> Result<Header, Fault> {
    check_magic(file)?;
    let mut reader = Reader { file, at: 4 };
    match reader.u32()? {
        2 | 3 => {}
        version if matches!(version.swap_bytes(), 2 | 3) => {
            refuse!(Unsupported, "the file is big-endian; convert it to little-endian")
        }
        version => refuse!(Unsupported, "GGUF version {version} is not supported, only versions 2 and 3"),
    }
    let tensor_count = reader.count("tensors", 24, MAX_ENTRIES)?;
    let entry_count = reader.count("metadata entries", 13, MAX_ENTRIES)?;

    let mut metadata = Metadata::new();
    for index in 0..entry_count {
        let key = reader.text(MAX_NAME_BYTES).map_err(|fault| fault.within(format_args!("metadata entry {index}")))?;
        let value = reader.u32().and_then(|kind| reader.value(kind));
        let value = value.map_err(|fault| fault.within(format_args!("metadata {}", quoted(&key))))?;
        if metadata.get(&key).is_some() {
            refuse!(Malformed, "metadata {} appears twice", quoted(&key));
        }
        metadata.set(key, value);
    }
    let tensors = (0..tensor_count)
        .map(|index| reader.tensor().map_err(|fault| fault.within(format_args!("tensor {index}"))))
        .collect::<Result<_, _>>()?;
    let alignment = match metadata.get("general.alignment") {
        None => 32,
        Some(&MetadataValue::Int(n)) if u32::try_from(n).is_ok_and(u32::is_power_of_two) => n as usize,
        Some(_) => refuse!(Malformed, "metadata \"general.alignment\" is not a power of two"),
    };
    Ok(Header { metadata, tensors, alignment, data_start: reader.at.next_multiple_of(alignment) })
}

/// Failed downloads are the usual reason for a wrong magic number, so they are named.
fn check_magic(file: &[u8]) -> Result<(), Fault> {
    if file.starts_with(b"GGUF") {
        return Ok(());
    }
    let start = String::from_utf8_lossy(&file[..file.len().min(512)]).to_lowercase();
    let start = start.trim_start_matches('\u{feff}').trim_start();
    let cause = match file {
        [] => "it is empty",
        _ if b"GGUF".starts_with(file) => "it is truncated",
        _ if start.starts_with("version https://git-lfs") => {
            "it is a Git LFS pointer; fetch the model with `git lfs pull`"
        }
        _ if start.starts_with('<') && start.contains("html") => "it is an HTML page; download the raw file instead",
        [b'l', b'm', b'g', b'g', ..] | [b'f', b'm', b'g', b'g', ..] | [b't', b'j', b'g', b'g', ..] => {
            "it is in the older GGML format; convert it to GGUF"
        }
        _ => "it does not start with the bytes \"GGUF\"",
    };
    refuse!(Malformed, "not a GGUF file: {cause}")
}

// The type numbers of metadata values; all others are integers.
const U8: u32 = 0;
const F32: u32 = 6;
const BOOL: u32 = 7;
const TEXT: u32 = 8;
const LIST: u32 = 9;
const F64: u32 = 12;

/// The least number of bytes that a value of this type takes.
fn least_size(kind: u32) -> Result<u64, Fault> {
    Ok(match kind {
        0 | 1 | BOOL => 1,
        2 | 3 => 2,
        4 | 5 | F32 => 4,
        TEXT | 10 | 11 | F64 => 8,
        LIST => 12,
        _ => refuse!(Malformed, "unknown value type {kind}"),
    })
}

struct Reader<'a> {
    file: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8], Fault> {
        let Some(bytes) = self.file[self.at..].get(..len) else {
            refuse!(Malformed, "the file is truncated: it ends inside its header, at byte {}", self.file.len());
        };
        self.at += len;
        if self.at > MAX_HEADER_BYTES {
            refuse!(Malformed, "the header is larger than the limit of {} MiB", MAX_HEADER_BYTES >> 20);
        }
        Ok(bytes)
    }

    fn unsigned(&mut self, len: usize) -> Result<u64, Fault> {
        Ok(self.take(len)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn u32(&mut self) -> Result<u32, Fault> {
        Ok(self.unsigned(4)? as u32)
    }

    /// A count of things that each take at least `size` of the bytes that are left.
    fn count(&mut self, what: &str, size: u64, limit: u64) -> Result<usize, Fault> {
        let count = self.unsigned(8)?;
        let left = (self.file.len() - self.at) as u64;
        if count > left / size {
            refuse!(Malformed, "{count} {what} do not fit in the {left} bytes left: the file is truncated or corrupt");
        }
        if count > limit {
            refuse!(Malformed, "{count} {what} are more than the limit of {limit}: the file is probably corrupt");
        }
        Ok(count as usize)
    }

    fn text(&mut self, limit: u64) -> Result<String, Fault> {
        let len = self.count("bytes of text", 1, limit)?;
        Ok(String::from_utf8_lossy(self.take(len)?).into_owned())
    }

    /// An unsigned 64-bit value past `i64::MAX` keeps its bits.
    fn integer(&mut self, kind: u32) -> Result<i64, Fault> {
        let bits = self.unsigned(least_size(kind)? as usize)?;
        Ok(match kind {
            1 => (bits as i8).into(),
            3 => (bits as i16).into(),
            5 => (bits as i32).into(),
            _ => bits as i64,
        })
    }

    fn float(&mut self, kind: u32) -> Result<f64, Fault> {
        Ok(if kind == F32 { f32::from_bits(self.u32()?).into() } else { f64::from_bits(self.unsigned(8)?) })
    }

    fn value(&mut self, kind: u32) -> Result<MetadataValue, Fault> {
        Ok(match kind {
            F32 | F64 => self.float(kind)?.into(),
            BOOL => (self.integer(kind)? != 0).into(),
            TEXT => self.text(MAX_HEADER_BYTES as u64)?.into(),
            LIST => return self.list(1),
            _ => self.integer(kind)?.into(),
        })
    }

    /// A list of lists is stepped over, since nothing reads one. Its key stays, to be refused if it could matter.
    fn list(&mut self, nesting: usize) -> Result<MetadataValue, Fault> {
        if nesting > MAX_LIST_NESTING {
            refuse!(Malformed, "lists nest more than {MAX_LIST_NESTING} deep");
        }
        let kind = self.u32()?;
        let count = self.count("list items", least_size(kind)?, MAX_LIST)?;
        let items = 0..count;
        Ok(match kind {
            U8 => self.take(count)?.to_vec().into(),
            F32 | F64 => items.map(|_| self.float(kind)).collect::<Result<Vec<_>, _>>()?.into(),
            TEXT => items.map(|_| self.text(MAX_HEADER_BYTES as u64)).collect::<Result<Vec<_>, _>>()?.into(),
            LIST => items.into_iter().try_for_each(|_| self.list(nesting + 1).map(drop)).map(|()| "[[...]]".into())?,
            _ => items.map(|_| self.integer(kind)).collect::<Result<Vec<_>, _>>()?.into(),
        })
    }

    fn tensor(&mut self) -> Result<TensorInfo, Fault> {
        let name = self.text(MAX_NAME_BYTES)?;
        let rank = self.u32()?;
        if rank > MAX_RANK {
            refuse!(Malformed, "{} has {rank} axes, but GGUF allows {MAX_RANK}", quoted(&name));
        }
        let mut shape = (0..rank).map(|_| self.unsigned(8)).collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        Ok(TensorInfo { name, shape, encoding: self.u32()?, offset: self.unsigned(8)? })
    }
}
