//! Statuses, messages, and the guard that keeps panics on this side.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// What a call came to. After any but `FLOWG_STATUS_OK`, `flowg_last_error` has the message.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum FlowgStatus {
    /// It succeeded.
    Ok,
    /// An argument is null or out of range, or an input has a wrong name, type or shape.
    BadInput,
    /// The model, a file or the device failed.
    Failed,
    /// flowg has a bug. Free the model.
    Internal,
}

pub(crate) struct Failure(FlowgStatus, String);

pub(crate) type Result<T> = std::result::Result<T, Failure>;

pub(crate) fn bad_input(message: impl ToString) -> Failure {
    Failure(FlowgStatus::BadInput, message.to_string())
}

impl From<flowg_runtime::Error> for Failure {
    fn from(cause: flowg_runtime::Error) -> Self {
        let is_input = matches!(cause, flowg_runtime::Error::Input(_));
        if is_input { bad_input(cause) } else { Self(FlowgStatus::Failed, cause.to_string()) }
    }
}

impl From<flowg_llm::Error> for Failure {
    fn from(cause: flowg_llm::Error) -> Self {
        match cause {
            flowg_llm::Error::Runtime(cause) => cause.into(),
            flowg_llm::Error::Input(_) | flowg_llm::Error::TooLong { .. } => bad_input(cause),
            _ => Self(FlowgStatus::Failed, cause.to_string()),
        }
    }
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

pub(crate) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("it has no zero")
}

pub(crate) fn guarded(work: impl FnOnce() -> Result<()>) -> FlowgStatus {
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Failure(FlowgStatus::Internal, format!("flowg has a bug: {}", cause.unwrap_or("it panicked"))))
    });
    let Err(Failure(status, message)) = outcome else { return FlowgStatus::Ok };
    _ = MESSAGE.try_with(|last| last.replace(c_string(&flowg_io::url::masked(&message))));
    status
}

/// The message of the last call that failed on this thread. It lasts until the next one fails there.
#[unsafe(no_mangle)]
pub extern "C" fn flowg_last_error() -> *const c_char {
    MESSAGE.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub(crate) fn given<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| bad_input(format!("{name} is null")))
}

/// # Safety
/// `start` is null, or a string that ends with a zero and outlives the result.
pub(crate) unsafe fn text<'a>(start: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: as the caller has promised.
    let text = (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_str());
    text.transpose().map_err(|cause| bad_input(format!("{name} is not UTF-8: {cause}")))
}

/// # Safety
/// Unless `start` is null, so many elements lie there and outlive the result.
pub(crate) unsafe fn slice<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if len.saturating_mul(size_of::<T>()) > isize::MAX as usize => Err(bad_input(format!("{name} is too long"))),
        // SAFETY: as the caller has promised.
        _ => given((!start.is_null()).then(|| unsafe { std::slice::from_raw_parts(start, len) }), name),
    }
}
