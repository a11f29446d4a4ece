//! A file that is written under a temporary name, and then renamed.

use std::fs::{self, File, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use super::{Temporary, destination, folder_of, uninterrupted};

/// Gives a new file or folder the owner, the group and the mode of an old one, as far as this user may.
pub fn copy_access(old: &Metadata, new: &Path) -> io::Result<()> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
        _ = chown(new, Some(old.uid()), Some(old.gid())).or_else(|_| chown(new, None, Some(old.gid())));
        // Another group must not gain what the old one was allowed.
        let kept = if fs::metadata(new)?.gid() == old.gid() { 0o7777 } else { 0o1707 | (old.mode() & 0o7) << 3 };
        let set = fs::set_permissions(new, fs::Permissions::from_mode(old.mode() & kept));
        // A file system without modes refuses, and gives every file the same.
        if fs::metadata(new)?.mode() == old.mode() { Ok(()) } else { set }
    }
    #[cfg(not(unix))]
    fs::set_permissions(new, old.permissions())
}

/// The name that a new file takes at [`Replacement::commit`]. Dropped before, it leaves the old file as it was.
#[derive(Debug)]
pub struct Replacement(Option<(Temporary, PathBuf)>);

impl Replacement {
    /// Starts the file that is to be `path`. A pipe or a device is written in place.
    pub fn start(path: &Path) -> io::Result<(File, Self)> {
        let old = fs::metadata(path).ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Ok((File::options().write(true).open(path)?, Self(None)));
        }
        let target = destination(path);
        let (file, temporary) = Temporary::file(folder_of(&target), old.is_some())?;
        Ok((file, Self(Some((temporary, target)))))
    }

    /// Whether it is a pipe or a device.
    pub fn is_in_place(&self) -> bool {
        self.0.is_none()
    }

    /// Gives the file its name, and the mode of the file that had it, unless a file that it was made from has changed.
    pub fn commit(self) -> io::Result<()> {
        crate::Watch::current().check().map_err(io::Error::other)?;
        let Some((temporary, target)) = &self.0 else { return Ok(()) };
        if let Ok(old) = fs::metadata(target) {
            copy_access(&old, temporary.path())?;
        }
        uninterrupted(|| fs::rename(temporary.path(), target))
    }
}
