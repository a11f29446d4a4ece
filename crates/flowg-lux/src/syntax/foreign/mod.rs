//! What the parsers of JMax and Joule share. Each yields Lux's tree, with spans into the user's own file.

pub(super) mod build;
mod cursor;
pub(super) mod exits;
mod lex;

use std::path::Path;

pub(super) use cursor::{Cursor, Reader};
pub(super) use lex::Token;

use crate::fault::Fault;
use crate::files::Span;

/// The syntax of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Language {
    Lux,
    JMax,
    Joule,
}

impl Language {
    /// The one that a file's ending names.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        match &*crate::host::extension(path) {
            "lux" => Some(Self::Lux),
            "jm" | "jmax" => Some(Self::JMax),
            "joule" => Some(Self::Joule),
            _ => None,
        }
    }
}

/// Refuses a part of a language by its name.
pub(super) fn uncovered(what: impl std::fmt::Display, span: Span) -> Fault {
    Fault::new(format!("flowg does not cover {what}")).at(span)
}
