//! The formats `spirv` and `ptx`: a folder of kernels, weights and `plan.json`, which docs/plan.md describes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use flowg_compile::{BUFFER_ALIGNMENT, Contents, Executable, Language, Plan, Target};
use flowg_io::Error as FileError;
use flowg_ir::{Bytes, Metadata, Module};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{Emitter, Error, Output, ptx, spirv};

const FORMAT: &str = "flowg-plan";
/// The latest. A plan is written in the first [version](version_of) that can hold it.
const VERSION: u32 = 3;
pub(crate) const PLAN: &str = "plan.json";
pub(crate) const WEIGHTS: &str = "weights.bin";
pub(crate) const KERNELS: &str = "kernels";
const SPIRV_MAGIC: u32 = 0x0723_0203;
/// The largest `plan.json` that is read.
const PLAN_BYTES: usize = 256 << 20;
/// What one core repacks at a time, and how many such pieces are held before they are written.
const PIECE_BYTES: u64 = 512 << 10;
const PIECES: u64 = 64;

/// The part that every version starts with.
#[derive(Deserialize)]
struct Header {
    format: String,
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct Envelope<'a> {
    format: String,
    version: u32,
    checksum: String,
    #[serde(borrow)]
    body: &'a RawValue,
}

#[derive(Serialize, Deserialize)]
struct Body {
    #[serde(default)]
    language: Language,
    target: Target,
    plan: Plan,
    kernel_checksums: Vec<String>,
    weights: Weights,
    metadata: Metadata,
}

#[derive(Serialize, Deserialize)]
struct Weights {
    bytes: u64,
    checksum: String,
    ranges: Vec<Range>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Range {
    pub(crate) buffer: usize,
    pub(crate) offset: u64,
    pub(crate) bytes: u64,
}

pub(crate) enum Folder {
    Spirv,
    Ptx,
}

impl Emitter for Folder {
    fn name(&self) -> &str {
        if let Self::Ptx = self { "ptx" } else { "spirv" }
    }

    fn suffix(&self) -> Option<&str> {
        Some(if let Self::Ptx = self { ".ptx" } else { ".spirv" })
    }

    fn compiles(&self) -> bool {
        true
    }

    fn emit(&self, module: &Module, target: &Target, output: Output<'_>) -> Result<(), Error> {
        let Output::Path(path) = output else {
            return Err(Error::Stream(io::Error::other(format!("{} is a folder, so it needs a path", self.name()))));
        };
        let executable = if let Self::Ptx = self {
            ptx::compile(module, target)?
        } else {
            // No Vulkan driver promises that layout, and a folder may go to any.
            let mut target = target.clone();
            target.mma_layout = false;
            spirv::compile(module, &target)?
        };
        Ok(flowg_io::write_folder(path, belongs, |folder| write(&executable, folder))?)
    }
}

fn belongs(file: &Path) -> bool {
    let kernel = file.parent() == Some(Path::new(KERNELS))
        && file.extension().is_some_and(|extension| extension == "spv" || extension == "ptx");
    kernel || file == Path::new(PLAN) || file == Path::new(WEIGHTS)
}

fn kernel_path(folder: &Path, name: &str, language: Language) -> PathBuf {
    folder.join(KERNELS).join(name).with_extension(if language == Language::Ptx { "ptx" } else { "spv" })
}

fn checksum(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_string()
}

/// Version 2 adds kernels with descriptors, and version 3 PTX, effects, 16- and 64-bit capabilities and words in Control.
fn version_of(executable: &Executable) -> u32 {
    let (plan, target) = (executable.plan(), executable.target());
    let asks_more = plan.entries.iter().any(|entry| !entry.effects.is_empty() || entry.steering.is_some());
    let has_more = target.float64 || target.atomics64 || target.float16 || !target.half_conversion.is_emulated();
    if asks_more || has_more || executable.language() != Language::Spirv {
        3
    } else {
        1 + u32::from(plan.kernels.iter().any(|kernel| kernel.descriptors))
    }
}

fn write(executable: &Executable, folder: &Path) -> io::Result<()> {
    let plan = executable.plan();
    fs::create_dir(folder.join(KERNELS))?;
    let kernels = plan.kernels.par_iter().enumerate().map(|(index, kernel)| {
        let code = executable.code(index);
        fs::write(kernel_path(folder, &kernel.name, executable.language()), &code).map(|()| checksum(&code))
    });
    let body = serde_json::value::to_raw_value(&Body {
        language: executable.language(),
        target: executable.target().clone(),
        plan: plan.clone(),
        kernel_checksums: kernels.collect::<io::Result<_>>()?,
        weights: write_weights(executable, &folder.join(WEIGHTS))?,
        metadata: executable.metadata().clone(),
    })?;
    let version = version_of(executable);
    let envelope = Envelope { format: FORMAT.into(), version, checksum: checksum(body.get().as_bytes()), body: &body };
    fs::write(folder.join(PLAN), serde_json::to_string_pretty(&envelope)? + "\n")
}

/// Hands `take` the bytes of a Heap buffer, a batch at a time.
fn each_batch(contents: &Contents, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let (bytes, piece) = (contents.len(), PIECE_BYTES.next_multiple_of(contents.granule().max(1)));
    let mut batch = Vec::new();
    (0..bytes).step_by((piece * PIECES) as usize).try_for_each(|start| {
        batch.resize((piece * PIECES).min(bytes - start) as usize, 0);
        batch
            .par_chunks_mut(piece as usize)
            .enumerate()
            .for_each(|(index, room)| contents.fill(start + index as u64 * piece, room));
        take(&batch)
    })
}

/// Writes constants one after another, each padded to a multiple of `alignment`, and shows `observe` all that it writes.
pub(crate) fn write_padded<'a>(
    path: &Path,
    constants: impl Iterator<Item = &'a Contents>,
    alignment: u64,
    mut observe: impl FnMut(&[u8]),
) -> io::Result<()> {
    let mut out = BufWriter::new(File::create(path)?);
    let mut write = |bytes: &[u8]| {
        observe(bytes);
        out.write_all(bytes)
    };
    for contents in constants {
        each_batch(contents, &mut write)?;
        write(&vec![0; (contents.len().next_multiple_of(alignment) - contents.len()) as usize])?;
    }
    out.flush()
}

fn write_weights(executable: &Executable, path: &Path) -> io::Result<Weights> {
    let (mut hasher, mut ranges, mut end) = (blake3::Hasher::new(), Vec::new(), 0);
    let constants = (0..executable.plan().buffers.len()).filter_map(|buffer| {
        let contents = executable.contents(buffer)?;
        ranges.push(Range { buffer, offset: end, bytes: contents.len() });
        end += contents.len().next_multiple_of(BUFFER_ALIGNMENT);
        Some(contents)
    });
    write_padded(path, constants, BUFFER_ALIGNMENT, |bytes| _ = hasher.update_rayon(bytes))?;
    Ok(Weights { bytes: end, checksum: hasher.finalize().to_string(), ranges })
}

fn map(path: &Path) -> Result<Bytes, FileError> {
    Bytes::map(path).map_err(|error| FileError::new(path, error.cause()))
}

fn damaged(path: &Path, how: impl std::fmt::Display) -> FileError {
    FileError::new(path, format!("the file is damaged: {how}; compile the model again"))
}

fn read_body(path: &Path) -> Result<Body, FileError> {
    let file = map(path)?;
    if file.len() > PLAN_BYTES {
        return Err(FileError::new(path, format!("it passes the limit of {} MiB", PLAN_BYTES >> 20)));
    }
    let text = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&file);
    let Header { format, version } = serde_json::from_slice(text).map_err(|cause| damaged(path, cause))?;
    if format != FORMAT || !(1..=VERSION).contains(&version) {
        return Err(FileError::new(
            path,
            format!("it is version {version} of {format:?}; this flowg reads versions 1 to {VERSION} of {FORMAT:?}"),
        ));
    }
    let envelope: Envelope = serde_json::from_slice(text).map_err(|cause| damaged(path, cause))?;
    if checksum(envelope.body.get().as_bytes()) != envelope.checksum {
        return Err(damaged(path, "its checksum does not match"));
    }
    serde_json::from_str(envelope.body.get()).map_err(|cause| damaged(path, cause))
}

fn read_kernel(path: &Path, expected: &str, language: Language) -> Result<Bytes, FileError> {
    let code = map(path)?;
    if checksum(&code) != expected {
        return Err(damaged(path, "its checksum does not match"));
    }
    // A copy, since the file may change before a device compiles it.
    match code.as_chunks() {
        _ if language == Language::Ptx => Ok(code.to_vec().into()),
        ([magic, _, _, _, _, ..], []) if *magic == SPIRV_MAGIC.to_le_bytes() => Ok(code.to_vec().into()),
        _ => Err(damaged(path, "it is not SPIR-V")),
    }
}

/// Reads a folder that one of these emitters wrote, checking every file against its checksum.
pub fn load(folder: &Path) -> Result<Executable, Error> {
    Ok(read(folder)?)
}

fn read(folder: &Path) -> Result<Executable, FileError> {
    let (plan_path, weights_path) = (folder.join(PLAN), folder.join(WEIGHTS));
    let Body { language, target, plan, kernel_checksums, weights, metadata } = read_body(&plan_path)?;
    if !matches!(language, Language::Spirv | Language::Ptx) {
        return Err(damaged(&plan_path, "its kernels are neither SPIR-V nor PTX"));
    }
    let mut kernels = Vec::new();
    for (index, kernel) in plan.kernels.iter().enumerate() {
        // The name becomes a path, so it must not lead out of the folder.
        let plain = kernel.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let expected = kernel_checksums.get(index).filter(|_| plain);
        let expected = expected
            .ok_or_else(|| damaged(&plan_path, format!("kernel {:?} has a bad name or no checksum", kernel.name)))?;
        kernels.push(read_kernel(&kernel_path(folder, &kernel.name, language), expected, language)?);
    }

    let file = map(&weights_path)?;
    if file.len() as u64 != weights.bytes {
        return Err(damaged(&weights_path, format!("it has {} bytes, not {}", file.len(), weights.bytes)));
    }
    let mut images = BTreeMap::new();
    for Range { buffer, offset, bytes } in weights.ranges {
        let end = offset.checked_add(bytes).filter(|&end| end <= weights.bytes);
        let end = end.ok_or_else(|| damaged(&plan_path, format!("buffer {buffer} lies past the end of {WEIGHTS}")))?;
        images.insert(buffer, Contents::raw(file.slice(offset as usize..end as usize)));
    }
    if blake3::Hasher::new().update_rayon(&file).finalize().to_string() != weights.checksum {
        return Err(damaged(&weights_path, "its checksum does not match"));
    }
    Ok(Executable::new(language, plan, target, images, move |kernel| kernels[kernel].clone()).with_metadata(metadata))
}
