//! Files against the hashes that the Hub names them by.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::Hub;
use super::cache::is_hash;

/// Whether a file has this SHA-256, or this hash as a blob of Git.
pub(super) fn matches(file: &mut File, hash: &str) -> io::Result<bool> {
    let mut digest = Context::new(if hash.len() == 64 { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY });
    if hash.len() != 64 {
        digest.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
    }
    file.rewind()?;
    let mut buffer = vec![0; 1 << 18];
    while let count @ 1.. = file.read(&mut buffer)? {
        digest.update(&buffer[..count]);
    }
    Ok(digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect::<String>() == hash)
}

/// The repository's blob that `path` is or links to, if it is one.
fn blob_of(path: &Path) -> Option<PathBuf> {
    let is_blob = |path: &PathBuf| {
        path.parent().is_some_and(|folder| folder.ends_with("blobs"))
            && path.file_name().and_then(|name| name.to_str()).is_some_and(is_hash)
    };
    let linked = || Some(path.parent()?.join(fs::read_link(path).ok()?));
    Some(path.into()).filter(is_blob).or_else(|| linked().filter(is_blob))
}

impl Hub<'_> {
    /// Where it is noted that a blob was found whole, and the note for its present size and time.
    fn receipt(&self, blob: &Path) -> Option<(PathBuf, String)> {
        let metadata = fs::metadata(blob).ok()?;
        let time = metadata.modified().ok()?.duration_since(UNIX_EPOCH).ok()?.as_nanos();
        Some((self.receipts.as_ref()?.join(blob.file_name()?), format!("{} {time}", metadata.len())))
    }

    /// Spares a blob that was just checked the next check.
    pub(super) fn note_whole(&self, blob: &Path) {
        if let Some((path, note)) = self.receipt(blob) {
            let _ = path.parent().map(fs::create_dir_all);
            let _ = fs::write(path, note);
        }
    }

    /// Whether a path leads to a blob that no longer has the hash in its name. It is read only if it has changed.
    pub(super) fn is_damaged(&self, path: &Path) -> bool {
        let Some(blob) = blob_of(path) else { return false };
        if self.receipt(&blob).is_some_and(|(path, note)| fs::read_to_string(path).is_ok_and(|known| known == note)) {
            return false;
        }
        let hash = blob.file_name().unwrap_or_default().to_string_lossy();
        let is_whole = File::open(&blob).and_then(|mut file| matches(&mut file, &hash));
        is_whole.is_ok_and(|is_whole| {
            is_whole.then(|| self.note_whole(&blob));
            !is_whole
        })
    }

    pub(super) fn is_whole(&self, path: &Path) -> bool {
        path.exists() && !self.is_damaged(path)
    }
}
