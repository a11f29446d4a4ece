//! The driver's compiled code, kept on disk: one file per kernel, device and driver. Any failure is just a miss.

use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

/// Past this many files, the older half goes.
const MOST_FILES: usize = 4096;

/// It holds nothing if the user has no place for it. Dropping one that has grown prunes it.
pub(crate) struct DiskCache {
    folder: Option<PathBuf>,
    grew: AtomicBool,
}

impl DiskCache {
    pub(crate) fn find() -> Self {
        Self { folder: flowg_io::folders::cache().map(|folder| folder.join("pipelines")), grew: AtomicBool::new(false) }
    }

    fn path(&self, key: blake3::Hash) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(&key.to_hex()[..32]))
    }

    /// Drivers trust the data that they are given, so it is stored behind a checksum.
    pub(crate) fn read(&self, key: blake3::Hash) -> Option<Vec<u8>> {
        let file = fs::read(self.path(key)?).ok()?;
        let (checksum, data) = file.split_first_chunk::<32>()?;
        (blake3::keyed_hash(key.as_bytes(), data) == *checksum).then(|| data.to_vec())
    }

    pub(crate) fn write(&self, key: blake3::Hash, data: &[u8]) {
        let Some(path) = self.path(key) else { return };
        self.grew.store(true, Ordering::Relaxed);
        let _ = path.parent().map(fs::create_dir_all);
        let _ = flowg_io::write_file(&path, |out| {
            out.write_all(blake3::keyed_hash(key.as_bytes(), data).as_bytes())?;
            out.write_all(data)
        });
    }
}

impl Drop for DiskCache {
    fn drop(&mut self) {
        let Some(folder) = self.folder.as_ref().filter(|_| self.grew.load(Ordering::Relaxed)) else { return };
        let mut files: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().collect();
        if files.len() > MOST_FILES {
            files.sort_by_cached_key(|file| file.metadata().and_then(|metadata| metadata.modified()).ok());
            for file in &files[..files.len() - MOST_FILES / 2] {
                let _ = fs::remove_file(file.path());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let cache = DiskCache { folder: Some(folder.path().join("new")), grew: false.into() };
        let key = blake3::hash(b"kernel");
        assert_eq!(cache.read(key), None);
        cache.write(key, b"code");
        assert_eq!(cache.read(key).unwrap(), b"code");
        let whole = fs::read(cache.path(key).unwrap()).unwrap();
        for length in [0, 31, 32, 35] {
            fs::write(cache.path(key).unwrap(), &whole[..length]).unwrap();
            assert_eq!(cache.read(key), None);
        }
    }
}
