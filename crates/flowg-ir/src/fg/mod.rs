//! The `.fg` file: a header, the graph, and aligned weights. See `docs/fg-format.md`.

mod stored;

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::Path;

use blake3::{Hash, Hasher};
use rayon::prelude::*;

use crate::error::ensure;
use crate::files::Replacement;
use crate::{Bytes, Error, ErrorKind, Module, Result};

/// The first byte is not ASCII and the last two are a line ending, so a transfer as text shows.
const MAGIC: &[u8; 8] = b"\x89FLOWG\r\n";
const VERSION: u64 = 1;
/// The header's fields before its own checksum.
const FIELDS_BYTES: usize = 64;
const HEADER_BYTES: usize = FIELDS_BYTES + blake3::OUT_LEN;
const MAX_GRAPH_BYTES: usize = 1 << 30;
const WEIGHTS_ALIGNMENT: usize = 4096;
const CONSTANT_ALIGNMENT: usize = 256;
/// The weights are hashed in chunks of this size, each on its own.
const CHUNK_BYTES: usize = 4 << 20;

/// Whether a file that starts with these bytes is an `.fg` file.
pub fn is_fg(start: &[u8]) -> bool {
    start.starts_with(MAGIC)
}

impl Module {
    /// Writes an `.fg` file under a temporary name, then renames it. Equal modules that share their
    /// custom operations alike give equal files.
    ///
    /// ```
    /// use flowg_ir::{Constant, Module, Tensor};
    ///
    /// let mut module = Module::new();
    /// module.add_constant(Constant::new("bias", Tensor::from_f32([2], &[0.5, -1.0])?));
    /// let folder = tempfile::tempdir()?;
    /// module.save(folder.path().join("model.fg"))?;
    /// assert_eq!(Module::open(folder.path().join("model.fg"))?, module);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        self.verify()?;
        replace(path, |file| write(self, file)).map_err(|cause| Error::io(path, cause))
    }

    /// Maps an `.fg` file, checks the checksums of its graph and its weights, and verifies the graph.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let malformed = |cause: String| Error::new(ErrorKind::Format, path.display(), cause);
        let file = Bytes::map(path)?;
        let (graph, weights, checksum) = sections(&file).map_err(malformed)?;
        let graph: stored::Graph = match postcard::take_from_bytes(graph) {
            Ok((graph, [])) => graph,
            Ok(_) => return Err(malformed("bytes are left over after the graph".into())),
            Err(cause) => return Err(malformed(format!("the graph cannot be decoded: {cause}"))),
        };
        let module = graph.restore(&weights).map_err(|error| error.within(path.display()))?;
        if hash_weights(&weights) != checksum {
            return Err(malformed("the weights do not match their checksum: the file is corrupt".into()));
        }
        Ok(module)
    }
}

fn replace(path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let (mut file, name) = Replacement::start(path)?;
    write(&mut file)?;
    if !name.is_in_place() {
        file.sync_all()?;
    }
    drop(file);
    name.commit()
}

fn write(module: &Module, file: &mut File) -> io::Result<()> {
    let mut end = 0usize;
    let place = |constant: &crate::Constant| {
        let start = end.next_multiple_of(CONSTANT_ALIGNMENT);
        end = start + constant.data().len();
        start
    };
    let offsets: Vec<_> = module.constants().iter().map(place).collect();
    let mut graph = postcard::to_stdvec(&stored::Graph::new(module, &offsets)).map_err(io::Error::other)?;
    let graph_len = graph.len();
    if graph_len > MAX_GRAPH_BYTES {
        return Err(io::Error::other("the graph and metadata are larger than the limit of 1 GiB"));
    }
    graph.resize(weights_start(graph_len) - HEADER_BYTES, 0);

    let mut out = BufWriter::new(file);
    out.write_all(&[0; HEADER_BYTES])?;
    out.write_all(&graph)?;
    let mut weights = WeightsWriter { out, written: 0, chunk: Hasher::new(), whole: Hasher::new() };
    for (constant, offset) in module.constants().iter().zip(offsets) {
        weights.append(&[0; CONSTANT_ALIGNMENT][..offset - weights.written])?;
        for (index, part) in constant.data().chunks(CHUNK_BYTES).enumerate() {
            weights.append(part)?;
            constant.data().release(index * CHUNK_BYTES..(index + 1) * CHUNK_BYTES);
        }
    }
    let (mut out, checksum) = weights.finish();

    let numbers = [VERSION, graph_len as u64, end as u64].map(u64::to_le_bytes);
    let fields = [MAGIC, numbers.as_flattened(), checksum.as_bytes()].concat();
    out.rewind()?;
    out.write_all(&fields)?;
    out.write_all(hash_graph(&fields, &graph).as_bytes())?;
    out.flush()
}

/// Hashes the weights as they go by, with the outcome of [`hash_weights`].
struct WeightsWriter<W> {
    out: W,
    written: usize,
    chunk: Hasher,
    whole: Hasher,
}

impl<W: Write> WeightsWriter<W> {
    fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        self.out.write_all(bytes)?;
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min(CHUNK_BYTES - self.written % CHUNK_BYTES));
            self.chunk.update(part);
            self.written += part.len();
            if self.written.is_multiple_of(CHUNK_BYTES) {
                self.whole.update(self.chunk.finalize().as_bytes());
                self.chunk.reset();
            }
            bytes = rest;
        }
        Ok(())
    }

    fn finish(mut self) -> (W, Hash) {
        if !self.written.is_multiple_of(CHUNK_BYTES) {
            self.whole.update(self.chunk.finalize().as_bytes());
        }
        (self.out, self.whole.finalize())
    }
}

fn weights_start(graph_len: usize) -> usize {
    (HEADER_BYTES + graph_len).next_multiple_of(WEIGHTS_ALIGNMENT)
}

fn hash_graph(fields: &[u8], padded_graph: &[u8]) -> Hash {
    Hasher::new().update(fields).update(padded_graph).finalize()
}

fn hash_weights(weights: &Bytes) -> Hash {
    let hash_chunk = |(index, chunk): (usize, &[u8])| {
        let hash = blake3::hash(chunk);
        weights.release(index * CHUNK_BYTES..(index + 1) * CHUNK_BYTES);
        *hash.as_bytes()
    };
    blake3::hash(weights.par_chunks(CHUNK_BYTES).enumerate().map(hash_chunk).collect::<Vec<_>>().as_flattened())
}

/// The checked graph, the unchecked weights, and the checksum that they should have.
fn sections(file: &Bytes) -> Result<(&[u8], Bytes, Hash), String> {
    let size = file.len();
    ensure!(size > 0, "not an .fg file: it is empty");
    ensure!(is_fg(file) || MAGIC.starts_with(file), "not an .fg file: it does not start with the magic bytes");
    ensure!(size >= HEADER_BYTES, "the file is truncated: it ends inside its header, at byte {size}");
    let [version, graph_len, weights_len] = [1, 2, 3].map(|index| u64::from_le_bytes(file.as_chunks().0[index]));
    let [weights_checksum, graph_checksum] = [1, 2].map(|index| Hash::from_bytes(file.as_chunks().0[index]));
    ensure!(version == VERSION, "the file has format version {version}, and this flowg reads version {VERSION}");
    ensure!(graph_len <= MAX_GRAPH_BYTES as u64, "a graph of {graph_len} bytes is past the limit: the file is corrupt");
    let start = weights_start(graph_len as usize);
    let expected = start as u128 + u128::from(weights_len);
    ensure!(
        expected == size as u128,
        "the file has {size} bytes, not the {expected} in its header: it is truncated or corrupt"
    );
    let intact = hash_graph(&file[..FIELDS_BYTES], &file[HEADER_BYTES..start]) == graph_checksum;
    ensure!(intact, "the header or the graph does not match its checksum: the file is corrupt");
    Ok((&file[HEADER_BYTES..][..graph_len as usize], file.slice(start..size), weights_checksum))
}
