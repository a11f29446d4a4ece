//! What the file system says of a file's contents, without reading them.

use std::fs::{File, Metadata};
use std::path::Path;
use std::time::SystemTime;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Stamp {
    pub(super) bytes: u64,
    modified: Option<SystemTime>,
    inode: Inode,
}

/// All zero on a system that has none.
#[derive(Clone, Copy, Default, PartialEq)]
struct Inode {
    number: [u64; 2],
    /// Moves at every write, even if the time of modification is then set back, as `cp -p` may do.
    changed: [i64; 2],
    /// The links, mode and owners, whose change moves that time too. So does renaming.
    attributes: [u64; 4],
}

impl Stamp {
    pub(super) fn of(file: &Metadata) -> Self {
        #[cfg(unix)]
        let inode = {
            use std::os::unix::fs::MetadataExt;
            Inode {
                number: [file.dev(), file.ino()],
                changed: [file.ctime(), file.ctime_nsec()],
                attributes: [file.nlink(), file.mode().into(), file.uid().into(), file.gid().into()],
            }
        };
        #[cfg(not(unix))]
        let inode = Inode::default();
        Self { bytes: file.len(), modified: file.modified().ok(), inode }
    }

    /// Whether the file may have been written to. One that was renamed, replaced or deleted keeps its contents.
    pub(super) fn is_outdated(&mut self, handle: Option<&File>, path: &Path) -> bool {
        let at_path = || path.metadata().ok().map(|file| Self::of(&file));
        let now = match handle {
            Some(file) => file.metadata().ok().map(|file| Self::of(&file)),
            None => at_path(),
        };
        let Some(now) = now.filter(|now| now != self && now.inode.number == self.inode.number) else { return false };
        let is_renamed = at_path().is_none_or(|there| there.inode.number != now.inode.number);
        let is_explained = is_renamed || now.inode.attributes != self.inode.attributes;
        let is_outdated = (now.bytes, now.modified) != (self.bytes, self.modified) || !is_explained;
        *self = now;
        is_outdated
    }
}
