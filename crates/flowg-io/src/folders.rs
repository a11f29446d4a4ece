//! Where flowg keeps a user's files, by each system's own rules.

use std::path::PathBuf;

/// For what is kept for speed alone.
pub fn cache() -> Option<PathBuf> {
    Some(dirs::cache_dir()?.join("flowg"))
}

/// For what was measured on this machine.
pub fn data() -> Option<PathBuf> {
    Some(dirs::data_local_dir()?.join("flowg"))
}

/// For histories. Only Linux keeps them apart from data.
pub fn state() -> Option<PathBuf> {
    Some(dirs::state_dir().or_else(dirs::data_local_dir)?.join("flowg"))
}
