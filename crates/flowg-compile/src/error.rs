//! Why a module does not compile.

/// A reason to refuse a module.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The module breaks a rule of the IR.
    #[error(transparent)]
    Ir(#[from] flowg_ir::Error),
    /// What the target cannot run: a place and a cause for each.
    #[error("{}", .0.join("\n"))]
    Unsupported(Vec<String>),
}
