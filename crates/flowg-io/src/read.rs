//! Reading any tensor file, told apart by its content.

use std::io::{Cursor, Read};
use std::path::Path;

use flowg_ir::{Bytes, DType, Tensor, Type};

use crate::{Error, csv, image, json, npy, text};

/// The most bytes that the arrays of one `.npz` file may unpack to.
const MAX_UNPACKED: u64 = 1 << 33;
/// How much of a file is looked at to tell text from other formats.
const HEAD_BYTES: usize = 512;

/// What a tensor file holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contents {
    /// One tensor.
    One(Tensor),
    /// Tensors by name.
    Named(Vec<(String, Tensor)>),
}

/// The type that the reader's user expects of the tensor with a name, or of the only one. Text needs it, having no types.
pub type Wanted<'a> = &'a dyn Fn(Option<&str>) -> Option<Type>;

fn npz(file: &Bytes) -> Result<Contents, String> {
    let mut archive = zip::ZipArchive::new(Cursor::new(&file[..])).map_err(|cause| cause.to_string())?;
    let (mut tensors, mut room) = (Vec::new(), MAX_UNPACKED);
    for index in 0..archive.len() {
        let member = archive.by_index(index).map_err(|cause| cause.to_string())?;
        let (name, size, mut bytes) =
            (String::from_utf8_lossy(member.name_raw()).into_owned(), member.size(), Vec::new());
        room = room.checked_sub(size).ok_or(format!("its arrays unpack to more than {MAX_UNPACKED} bytes"))?;
        member.take(size + 1).read_to_end(&mut bytes).map_err(|cause| format!("{name:?}: {cause}"))?;
        let tensor = npy::parse(&bytes.into()).map_err(|cause| format!("{name:?}: {cause}"))?;
        tensors.push((name.strip_suffix(".npy").unwrap_or(&name).into(), tensor));
    }
    Ok(Contents::Named(tensors))
}

fn safetensors(file: &Bytes) -> Result<Contents, String> {
    let (header, metadata) = safetensors::SafeTensors::read_metadata(file).map_err(|cause| cause.to_string())?;
    let tensor = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        let dtype: DType = (format!("{:?}", info.dtype).to_lowercase().parse())
            .map_err(|_| format!("{name:?}: elements of type {:?} cannot be read", info.dtype))?;
        let bytes = file.slice(8 + header + info.data_offsets.0..8 + header + info.data_offsets.1);
        Ok((name, Tensor::from_bytes(dtype, &info.shape[..], bytes).map_err(|error| error.to_string())?))
    };
    let mut tensors = metadata.tensors().into_iter().map(tensor).collect::<Result<Vec<_>, String>>()?;
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(Contents::Named(tensors))
}

/// Reads a `.npy`, `.npz`, `.safetensors`, JSON, CSV, PNG or JPEG file. Any other binary file gives `None`.
pub fn read(path: &Path, wanted: Wanted<'_>) -> Result<Option<Contents>, Error> {
    let file = Bytes::map(path).map_err(|error| Error::new(path, error.cause()))?;
    let is_control = |byte: &u8| *byte < b' ' && !byte.is_ascii_whitespace();
    let contents = match &file[..] {
        [0x93, b'N', ..] => npy::parse(&file).map(Contents::One),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => npz(&file),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => safetensors(&file),
        _ if image::is_image(&file) => image::parse(&file, wanted(None), &[0.0], &[1.0]).map(Contents::One),
        [0..=0xfd, ..] if file.iter().take(HEAD_BYTES).any(is_control) => return Ok(None),
        _ => match text::decode(&file) {
            text if text.trim_start().starts_with(['[', '{']) => json::parse(&text, wanted),
            text => csv::parse(&text, wanted(None)).map(Contents::One).map_err(|cause| format!("read as CSV: {cause}")),
        },
    };
    contents.map(Some).map_err(|cause| Error::new(path, cause))
}
