//! Mapped files, and finding out that one has changed.
//!
//! A file that is written in place changes under its mapping, and one that shrinks takes pages away. `sigbus.rs` makes
//! the second as harmless as the first, and a [`Watch`] tells of both before anything computed from the file is used.
#![allow(unsafe_code)]

#[cfg(unix)]
mod sigbus;
mod stamp;
mod watch;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use memmap2::Mmap;

use crate::{Error, Result};
use stamp::Stamp;
pub use watch::Watch;

/// A file up to this size is read, which takes no longer than to map it.
const MAX_READ_BYTES: u64 = 256 << 10;
/// An ONNX model may have a file for each tensor, so only this many keep their handles. The rest are asked for by path.
const MAX_HANDLES: usize = 128;

static HANDLES: AtomicUsize = AtomicUsize::new(0);

pub(crate) enum Contents {
    Read(Vec<u8>),
    Mapped(Mapping),
}

pub(crate) struct Mapping {
    pub(crate) map: Mmap,
    status: Arc<Status>,
}

/// What is known of a mapped file. It outlives the mapping, since copies of its bytes do.
struct Status {
    path: PathBuf,
    state: Mutex<State>,
}

enum State {
    Mapped(Live),
    Unmapped { changed: bool },
}

struct Live {
    handle: Option<File>,
    /// The path with its links resolved.
    target: PathBuf,
    stamp: Stamp,
    changed: bool,
    #[cfg(unix)]
    region: sigbus::Region,
}

fn changed(path: &Path) -> Error {
    Error::io(path, "the file changed while it was in use; load it again, and next time replace it by renaming")
}

pub(crate) fn open(path: &Path) -> Result<Contents> {
    let failed = |cause| Error::io(path, cause);
    // Asked before opening, since opening a pipe waits for a writer.
    if !std::fs::metadata(path).map_err(failed)?.is_file() {
        return Err(Error::io(path, "not a regular file"));
    }
    let file = File::open(path).map_err(failed)?;
    let mut stamp = Stamp::of(&file.metadata().map_err(failed)?);
    let target = path.canonicalize().unwrap_or_else(|_| path.into());
    if stamp.bytes <= MAX_READ_BYTES {
        let mut bytes = Vec::with_capacity(stamp.bytes as usize);
        (&file).take(stamp.bytes).read_to_end(&mut bytes).map_err(failed)?;
        return if stamp.is_outdated(Some(&file), &target) { Err(changed(path)) } else { Ok(Contents::Read(bytes)) };
    }
    // SAFETY: the mapping is read-only and stays readable for as long as it lives, whatever happens to the file. No
    // process can keep another from changing the bytes; every value of them is valid, and a `Watch` tells of it.
    let map = unsafe { Mmap::map(&file) }.map_err(failed)?;
    let handle = (HANDLES.fetch_add(1, Ordering::Relaxed) < MAX_HANDLES).then_some(file);
    let live = Live {
        handle,
        target,
        stamp,
        changed: false,
        #[cfg(unix)]
        region: sigbus::Region::guard(&map),
    };
    let status = Arc::new(Status { path: path.into(), state: Mutex::new(State::Mapped(live)) });
    watch::enter(&status);
    Ok(Contents::Mapped(Mapping { map, status }))
}

impl Live {
    fn has_changed(&mut self) -> bool {
        #[cfg(unix)]
        if self.region.has_faulted() {
            return true;
        }
        self.changed = self.changed || self.stamp.is_outdated(self.handle.as_ref(), &self.target);
        self.changed
    }
}

impl State {
    fn has_changed(&mut self) -> bool {
        match self {
            Self::Mapped(live) => live.has_changed(),
            Self::Unmapped { changed } => *changed,
        }
    }
}

impl Status {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check(&self) -> Result<()> {
        if self.state().has_changed() { Err(changed(&self.path)) } else { Ok(()) }
    }
}

impl Drop for Mapping {
    /// Gives the region up before its addresses can be used again.
    fn drop(&mut self) {
        let mut state = self.status.state();
        *state = State::Unmapped { changed: state.has_changed() };
        HANDLES.fetch_sub(1, Ordering::Relaxed);
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::fs;
    use std::os::unix::fs::{FileExt, PermissionsExt};

    use super::*;
    use crate::Bytes;

    const BYTES: usize = 4 * MAX_READ_BYTES as usize;

    /// A mapped file of sevens, after `act`: whether a watch still passes it, and its last byte.
    fn after(act: impl FnOnce(&Path, &File)) -> (bool, u8) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("weights");
        fs::write(&path, vec![7; BYTES]).unwrap();
        let (bytes, file) = (Bytes::map(&path).unwrap(), File::options().write(true).open(&path).unwrap());
        // File times move in ticks of the system's clock.
        std::thread::sleep(std::time::Duration::from_millis(25));
        act(&path, &file);
        let (last, watch) = (std::hint::black_box(bytes[BYTES - 1]), Watch::of([&bytes]));
        let verdict = watch.check();
        drop(bytes);
        assert_eq!(watch.check(), verdict);
        (verdict.inspect_err(|error| assert!(error.place().ends_with("weights"))).is_ok(), last)
    }

    #[test]
    fn a_file_that_shrinks_stays_readable_and_is_named() {
        assert_eq!(after(|_, file| file.set_len(10).unwrap()), (false, 0));
    }

    #[test]
    fn a_write_is_found_even_if_the_time_is_set_back() {
        assert_eq!(after(|_, file| file.write_all_at(&[1], BYTES as u64 - 1).unwrap()), (false, 1));
        let secretly = |_: &Path, file: &File| {
            let time = file.metadata().unwrap().modified().unwrap();
            file.write_all_at(&[1], 0).and_then(|()| file.set_modified(time)).unwrap();
        };
        assert_eq!(after(secretly), (false, 7));
    }

    #[test]
    fn what_leaves_the_contents_alone_is_no_change() {
        let acts: [fn(&Path) -> std::io::Result<()>; 5] = [
            |path| fs::remove_file(path),
            |path| fs::rename(path, path.with_extension("old")),
            |path| fs::hard_link(path, path.with_extension("link")),
            |path| fs::set_permissions(path, fs::Permissions::from_mode(0o400)),
            |path| {
                fs::write(path.with_extension("new"), "new").and_then(|()| fs::rename(path.with_extension("new"), path))
            },
        ];
        acts.into_iter().for_each(|act| assert_eq!(after(|path, _| act(path).unwrap()), (true, 7)));
    }

    #[test]
    fn work_fails_if_a_file_changed_under_it_although_that_is_unmapped() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let work = |shrinks: bool| {
            fs::write(&file, vec![7; BYTES]).unwrap();
            Watch::default().during(|| {
                let many = (0..MAX_HANDLES + 2).map(|_| Bytes::map(&file)).collect::<Result<Vec<_>>>()?;
                shrinks.then(|| file.as_file().set_len(0));
                Ok::<_, Error>(many.iter().map(|bytes| usize::from(bytes[0])).sum::<usize>())
            })
        };
        let (sum, watch) = work(false).unwrap();
        assert!(work(true).is_err());
        assert_eq!((sum, watch.check()), (7 * (MAX_HANDLES + 2), Ok(())));
    }
}
