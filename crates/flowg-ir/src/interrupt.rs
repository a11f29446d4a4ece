//! How a prompt ends a run on Ctrl-C, and lives on. Every device asks between the iterations of a loop.

use std::sync::atomic::{AtomicBool, Ordering};

/// What a run that was ended fails with.
pub const MESSAGE: &str = "the run was interrupted";

static REQUESTED: AtomicBool = AtomicBool::new(false);

/// Makes the loops of this process fail, or lets them run again. A signal handler may call it.
pub fn request(is_requested: bool) {
    REQUESTED.store(is_requested, Ordering::Relaxed);
}

/// Whether loops are to fail.
pub fn is_requested() -> bool {
    REQUESTED.load(Ordering::Relaxed)
}
