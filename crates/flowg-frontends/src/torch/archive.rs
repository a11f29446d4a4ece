//! The zip file: the program's JSON, and the storage of each tensor. Nothing pickled is read.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{Cursor, Read};

use flowg_ir::{Bytes, Tensor};
use serde::de::DeserializeOwned;
use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive};

use super::schema::{Payload, Payloads, Program, Size, Versioned};
use crate::Parts;
use crate::error::{Fault, refuse, require, room_for};
use flowg_ir::trace::Result;

const SCHEMA_VERSION: u32 = 8;
/// The most bytes that are unpacked, or copied out of strided storage. What PyTorch stores whole is mapped instead.
const MAX_COPIED: u64 = 1 << 32;

pub(super) struct Contents {
    pub program: Program,
    /// Parameters, buffers and constants. Those that are one tensor under several names share their place in `tensors`.
    pub places: HashMap<String, usize>,
    pub tensors: Vec<Tensor>,
    /// What `program` was read from.
    json: Bytes,
}

/// Removes the notes on nodes, which hold the exporter's source lines and paths.
fn without_notes(json: &mut serde_json::Value) {
    match json {
        serde_json::Value::Object(fields) => {
            fields.retain(|key, value| key != "metadata" || !value.is_object());
            fields.values_mut().for_each(without_notes);
        }
        serde_json::Value::Array(items) => items.iter_mut().for_each(without_notes),
        _ => {}
    }
}

impl Contents {
    /// The skeleton is a line of JSON with the places, and then the program.
    pub(super) fn to_parts(&self) -> Result<Parts> {
        let mut program = serde_json::from_slice(&self.json).map_err(damaged)?;
        without_notes(&mut program);
        let places = serde_json::to_string(&BTreeMap::from_iter(&self.places)).map_err(damaged)?;
        Ok(Parts { skeleton: format!("{places}\n{program}").into_bytes().into(), weights: self.tensors.clone() })
    }

    pub(super) fn from_parts(Parts { skeleton, weights }: Parts) -> Result<Self> {
        let end = skeleton.iter().position(|&byte| byte == b'\n').unwrap_or(0);
        let places: HashMap<String, usize> = serde_json::from_slice(&skeleton[..end]).map_err(damaged)?;
        require!(places.values().all(|&place| place < weights.len()), "its weights are not those of its program");
        let json = skeleton.slice(end..skeleton.len());
        Ok(Self { program: serde_json::from_slice(&json).map_err(damaged)?, places, tensors: weights, json })
    }
}

struct Archive {
    file: Bytes,
    zip: ZipArchive<Cursor<Bytes>>,
    /// The folder that holds everything, with its slash.
    root: String,
    room: u64,
    /// The mapped members whose checksums have been found right.
    checked: HashSet<usize>,
}

fn damaged(cause: impl std::fmt::Display) -> Fault {
    Fault::Malformed(format!("the archive is damaged or cut short: {cause}"))
}

/// PyTorch writes zero when it is told to leave checksums out.
fn verify(name: &str, bytes: &[u8], checksum: u32) -> Result<()> {
    match checksum == 0 || crc32fast::hash(bytes) == checksum {
        true => Ok(()),
        false => Err(damaged(format_args!("{name:?} does not match its checksum"))),
    }
}

impl Archive {
    fn spend(&mut self, bytes: u64) -> Result<()> {
        require!(bytes <= self.room, "its contents unpack to more than {MAX_COPIED} bytes");
        self.room -= bytes;
        Ok(())
    }

    fn member(&mut self, name: &str) -> Result<Bytes> {
        let Some(index) = self.zip.index_for_name(&format!("{}{name}", self.root)) else {
            refuse!(Malformed, "the archive has no {name:?}")
        };
        let member = self.zip.by_index(index).map_err(damaged)?;
        let (size, start) =
            (member.size(), member.data_start().filter(|_| member.compression() == CompressionMethod::Stored));
        let checksum = member.crc32();
        drop(member);
        if let Some(start) = start {
            require!(start.saturating_add(size) <= self.file.len() as u64, "{name:?} is cut short");
            let bytes = self.file.slice(start as usize..(start + size) as usize);
            if self.checked.insert(index) {
                verify(name, &bytes, checksum)?;
            }
            return Ok(bytes);
        }
        self.spend(size)?;
        let mut bytes = room_for(size as usize)?;
        self.zip.by_index(index).map_err(damaged)?.take(size).read_to_end(&mut bytes).map_err(damaged)?;
        verify(name, &bytes, checksum)?;
        Ok(bytes.into())
    }

    fn json<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        serde_json::from_slice(&self.member(name)?).map_err(|cause| Fault::Malformed(format!("{name}: {cause}")))
    }

    fn tensor(&mut self, folder: &str, payload: &Payload) -> Result<Tensor> {
        let Some(meta) = payload.tensor_meta.as_ref().filter(|_| !payload.use_pickle) else {
            refuse!(Unsupported, "it is pickled, as tensor subclasses and script objects are, and flowg runs no pickle")
        };
        let count = |size: &Size| usize::try_from(size.fixed()?).ok();
        let [shape, strides] =
            [&meta.sizes, &meta.strides].map(|sizes| sizes.iter().map(count).collect::<Option<Vec<_>>>());
        let (Some(shape), Some(strides), Some(offset)) = (shape, strides, count(&meta.storage_offset)) else {
            refuse!(Malformed, "its sizes and strides are no counts")
        };
        let (dtype, parts) = (meta.dtype()?, meta.is_complex().then_some(2));
        let (width, stored) = (dtype.bytes() * parts.unwrap_or(1), Vec::from_iter(shape.iter().copied().chain(parts)));
        if shape.contains(&0) {
            return Ok(Tensor::from_bytes(dtype, stored, Vec::new())?);
        }
        let storage = self.member(&format!("{folder}/{}", payload.path_name))?;
        let last = shape
            .iter()
            .zip(&strides)
            .try_fold(offset, |at, (length, stride)| at.checked_add((length - 1).checked_mul(*stride)?));
        let Some(last) = last.filter(|&last| shape.len() == strides.len() && last < storage.len() / width) else {
            refuse!(Malformed, "{dtype}{shape:?} with strides {strides:?} does not fit its {} bytes", storage.len())
        };
        if meta.is_contiguous() {
            return Ok(Tensor::from_bytes(dtype, stored, storage.slice(offset * width..(last + 1) * width))?);
        }
        let total = shape.iter().fold(width, |bytes, &length| bytes.saturating_mul(length));
        self.spend(total as u64)?;
        let (mut bytes, mut index, mut at) = (room_for(total)?, vec![0; shape.len()], offset);
        while bytes.len() < total {
            bytes.extend_from_slice(&storage[at * width..][..width]);
            for axis in (0..shape.len()).rev() {
                index[axis] += 1;
                if index[axis] < shape[axis] {
                    at += strides[axis];
                    break;
                }
                (index[axis], at) = (0, at - (shape[axis] - 1) * strides[axis]);
            }
        }
        Ok(Tensor::from_bytes(dtype, stored, bytes)?)
    }
}

pub(super) fn read(file: Bytes) -> Result<Contents> {
    let config = Config { archive_offset: ArchiveOffset::Known(0) };
    let zip = ZipArchive::with_config(config, Cursor::new(file.clone())).map_err(damaged)?;
    let names: Vec<String> = zip.file_names().flatten().map(Into::into).collect();
    let has = |ending: &str| names.iter().any(|name| name.ends_with(ending));
    let mut programs = names.iter().filter_map(|name| name.strip_suffix(".json")?.rsplit_once("models/"));
    let first = programs.next();
    let (root, model) = match programs.find(|(_, model)| *model == "model").or(first) {
        Some((root, model)) if has(&format!("{model}_weights_config.json")) => (root, model),
        _ if first.is_some() || has("serialized_exported_program.json") => {
            refuse!(Unsupported, "its weights are pickled; save it again with PyTorch 2.9 or later")
        }
        _ if has("data.pkl") => refuse!(
            Unsupported,
            "this is a pickle from torch.save or TorchScript; write the model with torch.export.save instead"
        ),
        _ => refuse!(Malformed, "this zip file is no archive of torch.export.save"),
    };
    let mut archive = Archive { file, zip, root: root.into(), room: MAX_COPIED, checked: HashSet::new() };
    if archive.member("byteorder").is_ok_and(|order| order.starts_with(b"big")) {
        refuse!(Unsupported, "its weights are big-endian");
    }
    let json = format!("models/{model}.json");
    let version = archive.json::<Versioned>(&json)?.schema_version.major;
    if version != SCHEMA_VERSION {
        refuse!(Unsupported, "it has version {version} of PyTorch's schema, and flowg reads version {SCHEMA_VERSION}");
    }
    let (program, json) = (archive.json(&json)?, archive.member(&json)?);
    let mut contents = Contents { program, places: HashMap::new(), tensors: Vec::new(), json };
    for kind in ["weights", "constants"] {
        let payloads: Payloads = archive.json(&format!("data/{kind}/{model}_{kind}_config.json"))?;
        let (mut payloads, mut known) = (Vec::from_iter(&payloads.config), HashMap::new());
        payloads.sort_by_key(|(name, _)| *name);
        for (name, payload) in payloads {
            if !known.contains_key(payload) {
                let tensor = archive.tensor(&format!("data/{kind}"), payload);
                contents.tensors.push(tensor.map_err(|fault| fault.within(format_args!("tensor {name:?}")))?);
                known.insert(payload, contents.tensors.len() - 1);
            }
            contents.places.insert(name.clone(), known[payload]);
        }
    }
    Ok(contents)
}
