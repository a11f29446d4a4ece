//! Writing under a temporary name, then renaming.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use crate::Error;

/// Where a write to `path` lands, through any link, and the folder around that.
fn resolve(path: &Path) -> (PathBuf, PathBuf) {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.components().collect());
    let folder = target.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new(".")).into();
    (target, folder)
}

fn temporary() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".flowg-").suffix(".part");
    builder
}

/// A file that takes its name at [`PendingFile::commit`], and vanishes if it is dropped before.
pub struct PendingFile {
    path: PathBuf,
    writer: BufWriter<File>,
    /// The temporary and the final name; none for a pipe or device, which is written in place.
    rename: Option<(TempPath, PathBuf)>,
}

impl PendingFile {
    /// Starts a file. This fails at once if the folder cannot be written to.
    pub fn create(path: &Path) -> Result<Self, Error> {
        let open = || -> io::Result<_> {
            if fs::metadata(path).is_ok_and(|metadata| !metadata.is_file()) {
                return Ok((File::options().write(true).open(path)?, None));
            }
            let (target, folder) = resolve(path);
            let (file, name) = temporary().make_in(folder, |name| File::create_new(name))?.into_parts();
            Ok((file, Some((name, target))))
        };
        let (file, rename) = open().map_err(|cause| Error::new(path, format!("cannot be written: {cause}")))?;
        Ok(Self { path: path.into(), writer: BufWriter::new(file), rename })
    }

    /// Adds what `write` writes.
    pub fn append(&mut self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
        write(&mut self.writer).map_err(|cause| Error::of_writing(&self.path, cause))
    }

    /// Gives the file its name, in place of any file that had it.
    pub fn commit(mut self) -> Result<(), Error> {
        self.append(|out| out.flush())?;
        drop(self.writer);
        let Some((name, target)) = self.rename else { return Ok(()) };
        name.persist(target).map_err(|cause| Error::new(&self.path, cause.error))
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
/// but an earlier output is ever deleted.
pub fn write_folder(
    path: &Path,
    ours: fn(&Path) -> bool,
    fill: impl FnOnce(&Path) -> io::Result<()>,
) -> Result<(), Error> {
    let (target, around) = resolve(path);
    let write = || {
        let replacing = target.try_exists()?;
        if replacing && let Some(other) = foreign_file(&target, Path::new(""), ours)? {
            return Err(io::Error::other(format!("it holds {}, which is no earlier output", other.display())));
        }
        let scratch = temporary().tempdir_in(around)?;
        let (new, old) = (scratch.path().join("new"), scratch.path().join("old"));
        fs::create_dir(&new)?;
        fill(&new)?;
        if replacing {
            // With two renames there is a moment at which a kill leaves no output.
            #[cfg(any(target_os = "linux", target_vendor = "apple"))]
            {
                use rustix::fs::{CWD, RenameFlags, renameat_with};
                if renameat_with(CWD, &new, CWD, &target, RenameFlags::EXCHANGE).is_ok() {
                    return Ok(());
                }
            }
            fs::rename(&target, &old)?;
        }
        fs::rename(new, &target).inspect_err(|_| drop(fs::rename(old, &target)))
    };
    write().map_err(|cause| Error::new(path, format!("cannot be written: {cause}")))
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
