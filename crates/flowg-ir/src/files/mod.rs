//! What every writer in flowg shares, `.fg` files among them: an output appears whole, keeps the mode of what it
//! replaces, leaves nothing behind, and can be told from the files that were read.

mod inputs;
mod replacement;
mod temporary;

use std::fs;
use std::path::{Path, PathBuf};

pub(crate) use inputs::note_input;
pub use inputs::{inputs, recording_inputs};
pub use replacement::{Replacement, copy_access};
pub use temporary::{Temporary, remove_temporaries, uninterrupted};

/// As many links as Linux follows in a row.
const MAX_LINKS: usize = 40;

/// Where a write to `path` lands, through every link, whether or not a file is there yet.
pub fn destination(path: &Path) -> PathBuf {
    if let Ok(existing) = fs::canonicalize(path) {
        return existing;
    }
    let follow = |link: &PathBuf| Some(folder_of(link).join(fs::read_link(link).ok()?));
    let plain: PathBuf = path.components().collect();
    let last = std::iter::successors(Some(plain), follow).take(MAX_LINKS).last().expect("it starts with the path");
    match (fs::canonicalize(folder_of(&last)), last.file_name()) {
        (Ok(folder), Some(name)) => folder.join(name),
        _ => last,
    }
}

/// The folder that holds a file, which is `.` for a bare name.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
