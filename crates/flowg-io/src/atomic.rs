//! Writing under a temporary name, then renaming.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use flowg_ir::files::{Replacement, Temporary, copy_access, destination, folder_of, uninterrupted};

use crate::Error;

/// A file that takes its name at [`PendingFile::commit`], and vanishes if it is dropped before.
pub struct PendingFile {
    path: PathBuf,
    writer: BufWriter<File>,
    name: Replacement,
}

impl PendingFile {
    /// Starts a file. This fails at once if the folder cannot be written to.
    pub fn create(path: &Path) -> Result<Self, Error> {
        let started = Replacement::start(path);
        let (file, name) = started.map_err(|cause| Error::of_access(path, format!("cannot be written: {cause}")))?;
        Ok(Self { path: path.into(), writer: BufWriter::new(file), name })
    }

    /// Adds what `write` writes.
    pub fn append(&mut self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
        write(&mut self.writer).map_err(|cause| Error::of_writing(&self.path, cause))
    }

    /// Gives the file its name, in place of any file that had it, and with that one's mode.
    pub fn commit(self) -> Result<(), Error> {
        self.commit_open().map(drop)
    }

    /// The same, for a file that is to grow further.
    pub(crate) fn commit_open(mut self) -> Result<File, Error> {
        self.append(|out| out.flush())?;
        self.name.commit().map_err(|cause| Error::of_access(&self.path, cause))?;
        Ok(self.writer.into_parts().0)
    }
}

/// Writes a whole file. A failure leaves any earlier file of that name as it was.
pub fn write_file(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
    let mut file = PendingFile::create(path)?;
    file.append(write)?;
    file.commit()
}

/// Lets `fill` fill a new folder, then gives that the name `path`.
///
/// A folder of that name is replaced only if `ours` accepts the relative path of every file in it, so that nothing
/// but an earlier output is ever deleted. The new folder and its files take the modes of the old.
pub fn write_folder(
    path: &Path,
    ours: fn(&Path) -> bool,
    fill: impl FnOnce(&Path) -> io::Result<()>,
) -> Result<(), Error> {
    let target = destination(path);
    let write = || {
        let replacing = target.try_exists()?;
        if replacing && let Some(other) = foreign_file(&target, Path::new(""), ours)? {
            return Err(io::Error::other(format!("it holds {}, which is no earlier output", other.display())));
        }
        let scratch = Temporary::folder(folder_of(&target))?;
        let (new, old) = (scratch.path().join("new"), scratch.path().join("old"));
        fs::create_dir(&new)?;
        fill(&new)?;
        flowg_ir::Watch::current().check().map_err(io::Error::other)?;
        if !replacing {
            return fs::rename(new, &target);
        }
        copy_modes(&target, &new)?;
        uninterrupted(|| exchange(&new, &target, &old))
    };
    write().map_err(|cause| Error::of_access(path, format!("cannot be written: {cause}")))
}

/// Puts `new` in the place of `target`, which then lies at `new` or at `spare`.
fn exchange(new: &Path, target: &Path, spare: &Path) -> io::Result<()> {
    // With two renames there is a moment at which a kill leaves no output.
    #[cfg(any(target_os = "linux", target_vendor = "apple"))]
    {
        use rustix::fs::{CWD, RenameFlags, renameat_with};
        if renameat_with(CWD, new, CWD, target, RenameFlags::EXCHANGE).is_ok() {
            return Ok(());
        }
    }
    fs::rename(target, spare)?;
    fs::rename(new, target).inspect_err(|_| drop(fs::rename(spare, target)))
}

/// Gives `new`, and all in it, the mode of what has the same place in `old`.
fn copy_modes(old: &Path, new: &Path) -> io::Result<()> {
    let Ok(metadata) = fs::metadata(old) else { return Ok(()) };
    if new.is_dir() {
        for entry in fs::read_dir(new)? {
            let name = entry?.file_name();
            copy_modes(&old.join(&name), &new.join(&name))?;
        }
    }
    copy_access(&metadata, new)
}

fn foreign_file(root: &Path, inner: &Path, ours: fn(&Path) -> bool) -> io::Result<Option<PathBuf>> {
    for entry in fs::read_dir(root.join(inner))? {
        let entry = entry?;
        let path = inner.join(entry.file_name());
        let found =
            if entry.file_type()?.is_dir() { foreign_file(root, &path, ours)? } else { (!ours(&path)).then_some(path) };
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        write_file(&path, |out| out.write_all(b"old")).unwrap();
        assert!(write_file(&path, |out| out.write_all(b"new").and(Err(io::Error::other("full")))).is_err());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[cfg(unix)]
    #[test]
    fn what_is_rewritten_keeps_its_mode_and_is_never_more_readable_meanwhile() {
        use std::os::unix::fs::PermissionsExt;
        let folder = tempfile::tempdir().unwrap();
        let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        let set = |path: &Path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        let temporaries_are_private = || {
            let paths = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
            let temporaries: Vec<_> = paths.filter(|path| path.extension().is_some()).collect();
            assert!(temporaries.len() == 1 && mode(&temporaries[0]) & 0o077 == 0, "{temporaries:?}");
            Ok(())
        };
        let (file, tree) = (folder.path().join("file"), folder.path().join("tree"));
        fs::write(&file, "old").unwrap();
        for wanted in [0o600, 0o640, 0o444, 0o775] {
            set(&file, wanted);
            write_file(&file, |_| temporaries_are_private()).unwrap();
            assert_eq!(mode(&file), wanted);
        }
        let fill = |new: &Path| temporaries_are_private().and_then(|()| fs::write(new.join("plan"), ""));
        write_folder(&tree, |_| true, fill).unwrap();
        set(&tree, 0o750);
        set(&tree.join("plan"), 0o600);
        write_folder(&tree, |_| true, fill).unwrap();
        assert_eq!([mode(&tree), mode(&tree.join("plan"))], [0o750, 0o600]);
    }

    #[test]
    fn only_an_earlier_output_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("out");
        let write =
            |text: &str| write_folder(&path, |file| file == Path::new("plan"), |new| fs::write(new.join("plan"), text));
        write("first").unwrap();
        write("second").unwrap();
        fs::write(path.join("notes"), "mine").unwrap();
        assert!(write("third").unwrap_err().to_string().contains("notes"));
        assert_eq!(fs::read(path.join("plan")).unwrap(), b"second");
    }
}
