//! Signals as POSIX has them.
#![allow(unsafe_code)]

use std::ffi::c_int;

pub(crate) use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

/// `nohup`, and a shell's `&`, start a program with some signals ignored, and so they must stay.
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only fills in the present one.
    unsafe {
        let mut present: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut present) == 0 && present.sa_sigaction == libc::SIG_IGN
    }
}

/// Makes these signals remove the temporary files, and then end the process as they would have. A prompt that sets
/// its own handler for Ctrl-C replaces this one.
pub(crate) fn clean_up_on(signals: &[c_int]) -> std::io::Result<()> {
    let mut caught = signal_hook::iterator::Signals::new(signals.iter().filter(|&&signal| !is_ignored(signal)))?;
    let wait = move || {
        for signal in caught.forever() {
            flowg_ir::files::remove_temporaries(|| _ = signal_hook::low_level::emulate_default_handler(signal));
        }
    };
    std::thread::Builder::new().name("signals".into()).spawn(wait).map(drop)
}

/// Makes Ctrl-C call `handler`, and no longer end the process.
pub(crate) fn on_interrupt(handler: fn()) -> Result<(), ctrlc::Error> {
    ctrlc::set_handler(handler)
}
