//! The C library. `include/flowg.h` is generated from these files, and `docs/c.md` is its manual.
#![allow(unsafe_code)]

pub mod error;
pub mod generate;
pub mod model;
pub mod tensor;

use std::ffi::c_char;

/// The version of the library, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn flowg_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
