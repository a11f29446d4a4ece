//! Why tracing stopped.

use std::fmt;

/// A result whose error is [`Fault`].
pub type Result<T> = std::result::Result<T, Fault>;

/// A cause, and what it says of the program that is being traced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The program is wrong.
    Malformed(String),
    /// It is sound, but uses something that is not implemented, or passes a limit.
    Unsupported(String),
    /// Its graph depends on something that only a run can tell.
    Undetermined(String),
}

impl Fault {
    /// The same fault with a wider place, such as a node, in front of its cause.
    #[must_use]
    pub fn within(mut self, place: impl fmt::Display) -> Self {
        let (Self::Malformed(cause) | Self::Unsupported(cause) | Self::Undetermined(cause)) = &mut self;
        *cause = format!("{place}: {cause}");
        self
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Malformed(cause) | Self::Unsupported(cause) | Self::Undetermined(cause)) = self;
        f.write_str(cause)
    }
}

impl std::error::Error for Fault {}

impl From<crate::Error> for Fault {
    fn from(error: crate::Error) -> Self {
        Self::Malformed(error.to_string())
    }
}

/// Returns a [`Fault`] of the given kind with a formatted cause.
macro_rules! refuse {
    ($kind:ident, $($cause:tt)+) => {
        return Err($crate::trace::Fault::$kind(format!($($cause)+)))
    };
}
pub(super) use refuse;
