//! The console's Ctrl-C, for which a process has one handler.

use std::sync::OnceLock;

/// The exit status of a process that Ctrl-C has ended.
const STATUS_CONTROL_C_EXIT: i32 = 0xC000_013A_u32.cast_signed();

static OWN: OnceLock<fn()> = OnceLock::new();

/// Makes Ctrl-C remove the temporary files, and then end the process as it would have.
pub(crate) fn clean_up_on_interrupt() -> Result<(), ctrlc::Error> {
    ctrlc::set_handler(|| match OWN.get() {
        Some(handler) => handler(),
        None => flowg_ir::files::remove_temporaries(|| std::process::exit(STATUS_CONTROL_C_EXIT)),
    })
}

/// Makes Ctrl-C call `handler`, and no longer end the process.
pub(crate) fn on_interrupt(handler: fn()) -> Result<(), ctrlc::Error> {
    OWN.set(handler).map_err(|_| ctrlc::Error::MultipleHandlers)
}
