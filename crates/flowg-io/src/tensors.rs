//! Reading any tensor file, told apart by its content, and writing any, told apart by its name.

use std::collections::HashSet;
use std::path::Path;

use flowg_ir::{Tensor, Type};

use crate::elements::Elements;
use crate::source::{deliver, extension};
use crate::{Error, Source, bundle, csv, image, json, npy, text};

/// What a tensor file holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contents {
    /// One tensor.
    One(Tensor),
    /// Tensors by name.
    Named(Vec<(String, Tensor)>),
}

/// The type that the reader's user expects of the tensor with a name, or of the only one. Without one,
/// numbers in text are `bool`, `i64`, `u64` or `f64`: the first that holds them all.
pub type Wanted<'a> = &'a dyn Fn(Option<&str>) -> Option<Type>;

/// Reads a `.npy`, `.npz`, `.safetensors`, JSON, CSV or image file. Any other binary file gives `None`.
/// What is skipped or rounded in a text is told on the standard error.
pub fn read(path: &Path, wanted: Wanted<'_>) -> Result<Option<Contents>, Error> {
    parse(&Source::map(path)?, wanted)
}

fn parse_text(source: &Source, text: &str, wanted: Wanted<'_>) -> Result<Contents, String> {
    let mut notes = Vec::new();
    let contents = if text.trim_start().starts_with(['[', '{']) {
        json::parse(text, wanted, &mut notes)?
    } else {
        let (dtype, rank) = wanted(None).map(|ty| (ty.dtype(), ty.rank())).unzip();
        let tensor = Elements::tensor(dtype, &mut notes, |elements| csv::parse(text, rank, elements));
        Contents::One(tensor.map_err(|cause| format!("read as CSV: {cause}"))?)
    };
    notes.iter().for_each(|note| source.tell(note));
    Ok(contents)
}

/// Does what [`read`] does, for bytes from anywhere.
pub fn parse(source: &Source, wanted: Wanted<'_>) -> Result<Option<Contents>, Error> {
    let file = source.bytes();
    let contents = match &file[..] {
        [0x93, b'N', ..] => npy::contents(file),
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => bundle::read_npz(file).map(Contents::Named),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => bundle::read_safetensors(file).map(Contents::Named),
        _ if image::is_image(file) => image::parse(file, wanted(None), &[0.0], &[1.0]).map(Contents::One),
        _ if source.encoding().is_none() && !text::is_text(file) => return Ok(None),
        _ => parse_text(source, &text::decode(source)?, wanted),
    };
    contents.map(Some).map_err(|cause| source.error(cause))
}

/// Writes one tensor as `.npy`, `.csv`, `.json` or an image, or named ones as `.npz` or `.safetensors`.
pub fn write(path: &Path, contents: &Contents) -> Result<(), Error> {
    let mut names = HashSet::new();
    match (contents, &*extension(path)) {
        (Contents::One(tensor), "npy") => npy::write(path, tensor),
        (Contents::One(tensor), "csv") => csv::write(path, tensor),
        (Contents::One(tensor), "json") => json::write(path, &tensor.clone().into()),
        (Contents::One(tensor), "png" | "jpg" | "jpeg" | "gif") => image::write(path, tensor),
        (Contents::One(_), _) => {
            Err(Error::new(path, "a tensor's name must end in .npy, .csv, .json, .png, .jpg or .gif"))
        }
        (Contents::Named(tensors), _) if !tensors.iter().all(|(name, _)| names.insert(name)) => {
            Err(Error::new(path, "two tensors have the same name"))
        }
        (Contents::Named(tensors), "npz") => deliver(path, |out| bundle::write_npz(out, tensors)),
        (Contents::Named(tensors), "safetensors") => deliver(path, |out| bundle::write_safetensors(out, tensors)),
        (Contents::Named(_), _) => Err(Error::new(path, "named tensors need a name that ends in .npz or .safetensors")),
    }
}
