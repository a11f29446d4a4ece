//! ONNX's element types and stored tensors.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt;
use std::path::{Component, Path, PathBuf};

use flowg_io::{Datum, Narrow};
use flowg_ir::{Bytes, DType, Tensor};
use onnx_protobuf::{SparseTensorProto, TensorProto};

use super::Result;
use crate::error::{Fault, refuse, require, room_for};

/// The most bytes that a model's sparse tensors may take once they are dense.
const MAX_DENSIFIED: usize = 1 << 31;

/// The type of a tensor's elements.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Element {
    Plain(DType),
    Narrow(Narrow),
}

const ELEMENTS: &[(i64, Element)] = {
    use Element::{Narrow as N, Plain as P};
    &[
        (1, P(DType::F32)),
        (2, P(DType::U8)),
        (3, P(DType::I8)),
        (4, P(DType::U16)),
        (5, P(DType::I16)),
        (6, P(DType::I32)),
        (7, P(DType::I64)),
        (9, P(DType::Bool)),
        (10, P(DType::F16)),
        (11, P(DType::F64)),
        (12, P(DType::U32)),
        (13, P(DType::U64)),
        (16, P(DType::BF16)),
        (17, N(Narrow::F8E4M3)),
        (18, N(Narrow::F8E4M3Uz)),
        (19, N(Narrow::F8E5M2)),
        (20, N(Narrow::F8E5M2Uz)),
        (21, N(Narrow::U4)),
        (22, N(Narrow::I4)),
        (23, N(Narrow::F4E2M1)),
        (24, N(Narrow::F8E8M0)),
        (25, N(Narrow::U2)),
        (26, N(Narrow::I2)),
    ]
};

impl Element {
    pub(super) fn from_code(code: i64) -> Result<Self> {
        match (ELEMENTS.iter().find(|(known, _)| *known == code), code) {
            (Some((_, element)), _) => Ok(*element),
            (_, 8) => refuse!(Unsupported, "tensors of strings are not supported"),
            (_, 14 | 15) => refuse!(Unsupported, "tensors of complex numbers are not supported"),
            _ => refuse!(Unsupported, "element type {code} is not supported"),
        }
    }

    fn code(self) -> i32 {
        ELEMENTS.iter().find(|(_, element)| *element == self).map_or(0, |(code, _)| *code as i32)
    }

    /// The type that holds an element in the IR.
    pub(super) fn storage(self) -> DType {
        if let Self::Plain(dtype) = self { dtype } else { DType::U8 }
    }

    /// How many elements share one stored byte.
    fn per_byte(self) -> usize {
        if let Self::Narrow(narrow) = self { 8 / narrow.bits() as usize } else { 1 }
    }

    pub(super) fn datum(self, tensor: Tensor) -> Datum {
        if let Self::Narrow(narrow) = self { Datum::Narrow(narrow, tensor) } else { Datum::Tensor(tensor) }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(dtype) => dtype.fmt(f),
            Self::Narrow(narrow) => narrow.fmt(f),
        }
    }
}

/// Reads stored tensors, from the model or from files in its folder.
pub(super) struct Store {
    /// The model file.
    model: Option<PathBuf>,
    mapped: RefCell<HashMap<String, Bytes>>,
    densified: Cell<usize>,
}

fn shape_of(dims: &[i64]) -> Result<(Vec<usize>, usize)> {
    let shape: Option<Vec<_>> = dims.iter().map(|&length| usize::try_from(length).ok()).collect();
    let count = shape.as_ref().and_then(|shape| shape.iter().copied().try_fold(1, usize::checked_mul));
    shape.zip(count).ok_or_else(|| Fault::Malformed(format!("no tensor has the shape {dims:?}")))
}

/// For a folder in a snapshot of the Hugging Face cache, where its files may lie: among the repository's blobs, or among
/// those that all repositories share.
fn hub_stores(folder: &Path) -> Vec<PathBuf> {
    let is_repository =
        |path: &&Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"models--"));
    let snapshots = folder.ancestors().filter(|path| path.ends_with("snapshots"));
    let owners =
        snapshots.filter_map(Path::parent).filter(is_repository).flat_map(|repository| repository.ancestors().take(2));
    owners.filter_map(|owner| owner.join("blobs").canonicalize().ok()).collect()
}

impl Store {
    /// Without a model file, external data is refused.
    pub(super) fn new(model: Option<PathBuf>) -> Self {
        Self { model, mapped: RefCell::default(), densified: Cell::new(0) }
    }

    fn file(&self, location: &str) -> Result<Bytes> {
        if let Some(file) = self.mapped.borrow().get(location) {
            return Ok(file.clone());
        }
        let Some(model) = &self.model else { refuse!(Unsupported, "its data is in another file, {location:?}") };
        let inside =
            Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        require!(inside, "its external data {location:?} lies outside the model's folder");
        let resolve = |path: &Path| {
            path.canonicalize().map_err(|cause| Fault::Malformed(format!("its external data {location:?}: {cause}")))
        };
        let path = resolve(&model.with_file_name(location))?;
        // Download caches make the model and its data links into one other folder.
        let folders = [resolve(&model.with_file_name("."))?, resolve(model)?.with_file_name("")];
        let stores = hub_stores(&folders[0]);
        let inside = folders.into_iter().chain(stores).any(|folder| path.starts_with(folder));
        require!(inside, "its external data {location:?} is a link out of the model's folder; copy the file there");
        let file = Bytes::map(path)?;
        self.mapped.borrow_mut().insert(location.into(), file.clone());
        Ok(file)
    }

    fn external(&self, proto: &TensorProto, needed: usize) -> Result<Bytes> {
        let entry = |key: &str| proto.external_data.iter().find(|entry| entry.key == key).map(|entry| &entry.value);
        let number = |key: &str, default: usize| {
            let parsed = entry(key).map_or(Ok(default), |text| text.parse());
            parsed.map_err(|_| Fault::Malformed(format!("the {key} of its external data is not a number")))
        };
        let Some(location) = entry("location") else { refuse!(Malformed, "its external data has no location") };
        let (file, offset, length) = (self.file(location)?, number("offset", 0)?, number("length", needed)?);
        let end = offset.saturating_add(length);
        require!(end <= file.len(), "it ends at byte {end} of {location:?}, which has only {}", file.len());
        Ok(file.slice(offset..end))
    }

    pub(super) fn read(&self, proto: &TensorProto) -> Result<(Element, Tensor)> {
        self.read_with(proto, proto.raw_data.clone())
    }

    /// Reads a tensor whose raw data the caller has taken out, to spare a copy.
    pub(super) fn read_with(&self, proto: &TensorProto, raw: Vec<u8>) -> Result<(Element, Tensor)> {
        self.decode(proto, raw).map_err(|fault| fault.within(format_args!("tensor {:?}", proto.name)))
    }

    fn decode(&self, proto: &TensorProto, raw: Vec<u8>) -> Result<(Element, Tensor)> {
        let element = Element::from_code(proto.data_type.into())?;
        let ((shape, count), dtype, per_byte) = (shape_of(&proto.dims)?, element.storage(), element.per_byte());
        let (size, needed) = (dtype.bytes(), count.div_ceil(per_byte).saturating_mul(dtype.bytes()));
        let low = |bits: u64| bits.to_le_bytes().into_iter().take(size);
        let mut bytes = match dtype {
            _ if proto.data_location.value() == 1 => self.external(proto, needed)?,
            _ if !raw.is_empty() => raw.into(),
            DType::F32 => Vec::from_iter(proto.float_data.iter().flat_map(|value| value.to_le_bytes())).into(),
            DType::F64 => Vec::from_iter(proto.double_data.iter().flat_map(|value| value.to_le_bytes())).into(),
            DType::I64 => Vec::from_iter(proto.int64_data.iter().flat_map(|value| value.to_le_bytes())).into(),
            DType::U32 | DType::U64 => Vec::from_iter(proto.uint64_data.iter().flat_map(|&value| low(value))).into(),
            _ => Vec::from_iter(proto.int32_data.iter().flat_map(|&value| low(value as u64))).into(),
        };
        require!(bytes.len() == needed, "{element}{shape:?} needs {needed} bytes, but it has {}", bytes.len());
        if per_byte > 1 {
            let bits = 8 / per_byte;
            let code = |index: usize| (bytes[index / per_byte] >> (index % per_byte * bits)) & ((1 << bits) - 1);
            bytes = Vec::from_iter((0..count).map(code)).into();
        } else if dtype == DType::Bool {
            bytes = Vec::from_iter(bytes.iter().map(|&byte| u8::from(byte != 0))).into();
        }
        Ok((element, Tensor::from_bytes(dtype, shape, bytes)?))
    }

    /// A sparse tensor, made dense.
    pub(super) fn read_sparse(&self, proto: &SparseTensorProto) -> Result<(Element, Tensor)> {
        let ((element, values), (_, indices)) = (self.read(&proto.values)?, self.read(&proto.indices)?);
        let ((shape, count), size) = (shape_of(&proto.dims)?, values.dtype().bytes());
        self.densified.update(|bytes| bytes.saturating_add(count.saturating_mul(size)));
        let fits = self.densified.get() <= MAX_DENSIFIED;
        require!(fits, "with one of shape {shape:?}, its sparse tensors pass the limit of 2 GiB when made dense");
        let axes = if indices.shape().len() == 1 { vec![count] } else { shape.clone() };
        let matched = !axes.is_empty() && indices.elements() == values.elements() * axes.len();
        require!(matched, "a sparse tensor has {} values, but indices of {}", values.elements(), indices.ty());
        let mut bytes = room_for(count * size)?;
        bytes.resize(count * size, 0);
        for (coordinates, value) in indices.to_i64().chunks(axes.len()).zip(values.bytes().chunks(size)) {
            let inside = coordinates.iter().zip(&axes).all(|(&index, &length)| (index as u64) < length as u64);
            require!(inside, "index {coordinates:?} lies outside a sparse tensor of shape {shape:?}");
            let at = coordinates.iter().zip(&axes).fold(0, |at, (&index, length)| at * length + index as usize);
            bytes[at * size..][..size].copy_from_slice(value);
        }
        Ok((element, Tensor::from_bytes(values.dtype(), shape, bytes)?))
    }
}

pub(super) fn to_proto(name: &str, element: Element, tensor: &Tensor) -> TensorProto {
    let bits = 8 / element.per_byte();
    let pack = |codes: &[u8]| codes.iter().rev().fold(0u32, |byte, &code| byte << bits | u32::from(code)) as u8;
    TensorProto {
        name: name.into(),
        dims: tensor.shape().iter().map(|&length| length as i64).collect(),
        data_type: element.code(),
        raw_data: tensor.bytes().chunks(element.per_byte()).map(pack).collect(),
        ..TensorProto::default()
    }
}
