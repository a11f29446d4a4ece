//! The metadata and tensors of a model, gathered from one file or from the parts of a split one.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use flowg_ir::{Bytes, Constant, Metadata, Tensor};

use super::encodings::{self, Encoding};
use super::header::{self, Header, TensorInfo, quoted};
use crate::error::{Error, Fault, InFile, Result, refuse};

pub(crate) struct Container {
    pub metadata: Metadata,
    pub tensors: BTreeMap<String, Constant>,
    /// Whether the tensors are as a checkpoint has them, and not as a converter left them.
    pub is_checkpoint: bool,
}

pub(super) fn read_header(path: &Path) -> Result<(Header, Bytes)> {
    let file = Bytes::map(path).map_err(Error::Unreadable)?;
    let header = header::parse(&file).map_err(|fault| fault.in_file(path))?;
    file.release(0..header.data_start);
    Ok((header, file))
}

impl Container {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let (header, file) = read_header(path)?;
        let mut container = Self { metadata: header.metadata.clone(), tensors: BTreeMap::new(), is_checkpoint: false };
        container.add_tensors(&header, &file).map_err(|fault| fault.in_file(path))?;

        let parts = header.metadata.int("split.count").unwrap_or(1);
        for part in 1..parts {
            let sibling = part_path(path, &header.metadata, part, parts).map_err(|fault| fault.in_file(path))?;
            let (header, file) = read_header(&sibling)?;
            if (header.metadata.int("split.no"), header.metadata.int("split.count")) != (Some(part), Some(parts)) {
                return Err(Fault::Malformed(format!("it is not part {} of {parts}", part + 1)).in_file(&sibling));
            }
            container.add_tensors(&header, &file).map_err(|fault| fault.in_file(&sibling))?;
        }
        let found = container.tensors.len() as i64;
        match header.metadata.int("split.tensors.count") {
            Some(expected) if parts > 1 && expected != found => {
                Err(Fault::Malformed(format!("the {parts} parts hold {found} tensors, not {expected}")).in_file(path))
            }
            _ => Ok(container),
        }
    }

    fn add_tensors(&mut self, header: &Header, file: &Bytes) -> Result<(), Fault> {
        let mut extents = Vec::new();
        for info in &header.tensors {
            let (constant, extent) = locate(info, header, file)
                .map_err(|fault| fault.within(format_args!("tensor {}", quoted(&info.name))))?;
            if self.tensors.insert(info.name.clone(), constant).is_some() {
                refuse!(Malformed, "tensor {} appears twice", quoted(&info.name));
            }
            extents.push((extent.start, extent.end, &info.name));
        }
        extents.sort();
        match extents.windows(2).find(|pair| pair[0].1 > pair[1].0) {
            Some([a, b]) => {
                refuse!(Malformed, "tensors {} and {} overlap: the file is corrupt", quoted(a.2), quoted(b.2))
            }
            _ => Ok(()),
        }
    }
}

/// The path of part `part`, counted from 0, given that of the first.
fn part_path(first: &Path, metadata: &Metadata, part: i64, parts: i64) -> Result<PathBuf, Fault> {
    let suffix = |part: i64| format!("-{:05}-of-{parts:05}.gguf", part + 1);
    if metadata.int("split.no") != Some(0) {
        refuse!(Malformed, "this is a later part of a split model; name the file that ends in {}", suffix(0));
    }
    match first.file_name().and_then(|name| name.to_str()?.strip_suffix(&suffix(0))) {
        Some(stem) => Ok(first.with_file_name(format!("{stem}{}", suffix(part)))),
        None => refuse!(Malformed, "the model is split in {parts} files, so this one's name must end in {}", suffix(0)),
    }
}

fn locate(info: &TensorInfo, header: &Header, file: &Bytes) -> Result<(Constant, Range<usize>), Fault> {
    let encoding = encodings::by_number(info.encoding)?;
    let (block, block_bytes) = match &encoding {
        Encoding::Dense(dtype) => (1, dtype.bytes() as u64),
        Encoding::Blocks(codec) => (codec.block() as u64, codec.bytes() as u64),
    };
    let row = info.shape.last().copied().unwrap_or(1);
    if !row.is_multiple_of(block) {
        refuse!(Malformed, "its rows of {row} elements are not whole blocks of {block}");
    }
    let elements = info.shape.iter().try_fold(1u64, |product, &length| product.checked_mul(length));
    let Some(size) = elements.and_then(|elements| (elements / block).checked_mul(block_bytes)) else {
        refuse!(Malformed, "the size of shape {:?} overflows: the file is corrupt", info.shape);
    };
    let start = header.data_start as u128 + u128::from(info.offset);
    let end = start + u128::from(size);
    if end > file.len() as u128 {
        refuse!(Malformed, "it ends at byte {end}, past the file's {}: the file is truncated or corrupt", file.len());
    }
    if !info.offset.is_multiple_of(header.alignment as u64) {
        refuse!(Malformed, "its offset {} is not a multiple of {}: the file is corrupt", info.offset, header.alignment);
    }
    let extent = start as usize..end as usize;
    let (shape, data) =
        (info.shape.iter().map(|&length| length as usize).collect::<Vec<_>>(), file.slice(extent.clone()));
    let constant = match encoding {
        Encoding::Dense(dtype) => Constant::new(&info.name, Tensor::from_bytes(dtype, shape, data)?),
        Encoding::Blocks(codec) => Constant::encoded(&info.name, &shape, codec, data)?,
    };
    Ok((constant, extent))
}
