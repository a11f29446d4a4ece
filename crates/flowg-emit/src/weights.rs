//! The `.safetensors` file beside a format that is text.

use std::io;

use flowg_io::PendingFile;
use flowg_ir::{DType, Tensor};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use crate::{Error, Output};

/// A constant of more bytes than this goes to the file, where there can be one.
const MOST_INLINE_BYTES: usize = 1024;

pub(crate) struct Weights {
    path: Option<std::path::PathBuf>,
    /// Of the number that starts each key, so that keys sort in the order in which they were made.
    digits: usize,
    tensors: Vec<(String, Tensor)>,
}

impl Weights {
    /// For at most `count` tensors.
    pub(crate) fn beside(output: &Output<'_>, count: usize) -> Self {
        Self { path: output.beside(".safetensors"), digits: count.to_string().len(), tensors: Vec::new() }
    }

    /// Takes a tensor and gives its key, unless it belongs in the text.
    pub(crate) fn take(&mut self, name: &str, tensor: &Tensor) -> Option<String> {
        self.path.as_ref().filter(|_| tensor.bytes().len() > MOST_INLINE_BYTES)?;
        let key = format!("{:01$}.{name}", self.tensors.len(), self.digits);
        self.tensors.push((key.clone(), tensor.clone()));
        Some(key)
    }

    /// Writes the text, and the file if it has a tensor.
    pub(crate) fn write_with(mut self, text: &str, output: Output<'_>) -> Result<(), Error> {
        let mut file =
            self.path.filter(|_| !self.tensors.is_empty()).map(|path| PendingFile::create(&path)).transpose()?;
        file.as_mut().map(|file| file.append(|out| write(&mut self.tensors, out))).transpose()?;
        output.write_with(file, |out| out.write_all(text.as_bytes()))
    }
}

/// The library lays out the header; the tensors follow it straight from where they are mapped.
fn write(order: &mut [(String, Tensor)], out: &mut dyn io::Write) -> io::Result<()> {
    // Wider elements first keeps each tensor aligned.
    order.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().bytes()));
    let mut end = 0;
    let entries = order.iter().map(|(key, tensor)| {
        let data_offsets = (end, end + tensor.bytes().len());
        end = data_offsets.1;
        (key.clone(), TensorInfo { dtype: stored_type(tensor.dtype()), shape: tensor.shape().to_vec(), data_offsets })
    });
    let header = Metadata::new(None, entries.collect()).map_err(io::Error::other)?;
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    order.iter().try_for_each(|(_, tensor)| out.write_all(tensor.bytes()))
}

fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::Bool => Dtype::BOOL,
        DType::I8 => Dtype::I8,
        DType::I16 => Dtype::I16,
        DType::U16 => Dtype::U16,
        DType::I32 => Dtype::I32,
        DType::U32 => Dtype::U32,
        DType::I64 => Dtype::I64,
        DType::U64 => Dtype::U64,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        _ => Dtype::U8,
    }
}
