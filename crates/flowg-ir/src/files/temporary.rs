//! Temporary files and folders, listed so that a process can remove them when a signal ends it.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// How often removing is tried while another thread may still add files to a folder.
const ATTEMPTS: usize = 100;

static EXISTING: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn existing() -> MutexGuard<'static, Vec<PathBuf>> {
    EXISTING.lock().unwrap_or_else(PoisonError::into_inner)
}

fn remove(path: &Path) -> bool {
    _ = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    !path.exists()
}

/// Removes every [`Temporary`], and then calls `end`, which should end the process. Meanwhile no other is made.
pub fn remove_temporaries(end: impl FnOnce()) {
    let paths = existing();
    for path in paths.iter() {
        _ = (0..ATTEMPTS).any(|_| remove(path));
    }
    end();
}

/// Runs a short step that [`remove_temporaries`] waits for. The step must not make or drop a [`Temporary`].
pub fn uninterrupted<T>(step: impl FnOnce() -> T) -> T {
    let _paths = existing();
    step()
}

/// A file or a folder that is removed when this is dropped, unless it has been renamed.
#[derive(Debug)]
pub struct Temporary(PathBuf);

impl Temporary {
    fn make<T>(around: &Path, create: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(T, Self)> {
        let mut builder = tempfile::Builder::new();
        builder.prefix(".flowg-").suffix(".part").disable_cleanup(true);
        let mut paths = existing();
        let (made, path) = builder.make_in(around, create)?.into_parts();
        paths.push(path.to_path_buf());
        Ok((made, Self(path.to_path_buf())))
    }

    /// A file in the folder `around`. Only its owner may open a private one; any other gets the usual mode.
    pub fn file(around: &Path, is_private: bool) -> io::Result<(File, Self)> {
        let mut options = File::options();
        options.write(true).create_new(true);
        if is_private {
            #[cfg(unix)]
            std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        }
        Self::make(around, |path| options.open(path))
    }

    /// A folder in `around` that only its owner may enter.
    pub fn folder(around: &Path) -> io::Result<Self> {
        let builder = &mut DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(builder, 0o700);
        Ok(Self::make(around, |path| builder.create(path))?.1)
    }

    /// Where it lies.
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Temporary {
    fn drop(&mut self) {
        let mut paths = existing();
        remove(&self.0);
        paths.retain(|path| *path != self.0);
    }
}
