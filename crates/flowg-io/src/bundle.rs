//! Files of several named tensors: `.npz` and `.safetensors`.

use std::io::{self, Cursor, Read, Write};

use flowg_ir::{Bytes, DType, Tensor};
use safetensors::tensor::{TensorInfo, TensorView};

use crate::npy;

/// The most bytes that the arrays of one `.npz` file may unpack to.
const MAX_UNPACKED: u64 = 1 << 33;

pub(crate) fn read_npz(file: &Bytes) -> Result<Vec<(String, Tensor)>, String> {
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
    Ok(tensors)
}

pub(crate) fn read_safetensors(file: &Bytes) -> Result<Vec<(String, Tensor)>, String> {
    let (header, metadata) = safetensors::SafeTensors::read_metadata(file).map_err(|cause| cause.to_string())?;
    let tensor = |(name, info): (String, &TensorInfo)| {
        let dtype: DType = (format!("{:?}", info.dtype).to_lowercase().parse())
            .map_err(|_| format!("{name:?}: elements of type {:?} cannot be read", info.dtype))?;
        let bytes = file.slice(8 + header + info.data_offsets.0..8 + header + info.data_offsets.1);
        Ok((name, Tensor::from_bytes(dtype, &info.shape[..], bytes).map_err(|error| error.to_string())?))
    };
    let mut tensors = metadata.tensors().into_iter().map(tensor).collect::<Result<Vec<_>, String>>()?;
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(tensors)
}

pub(crate) fn write_npz(out: &mut dyn Write, tensors: &[(String, Tensor)]) -> io::Result<()> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, tensor) in tensors {
        let options = zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
        archive.start_file(format!("{name}.npy"), options.large_file(tensor.bytes().len() >= 1 << 30))?;
        npy::encode(&mut archive, tensor)?;
    }
    out.write_all(&archive.finish()?.into_inner())
}

pub(crate) fn write_safetensors(out: &mut dyn Write, tensors: &[(String, Tensor)]) -> io::Result<()> {
    let mut views = Vec::new();
    for (name, tensor) in tensors {
        let dtype = serde_json::from_value(tensor.dtype().to_string().to_uppercase().into())?;
        views.push((name, TensorView::new(dtype, tensor.shape().into(), tensor.bytes()).map_err(io::Error::other)?));
    }
    out.write_all(&safetensors::serialize(views, None).map_err(io::Error::other)?)
}
