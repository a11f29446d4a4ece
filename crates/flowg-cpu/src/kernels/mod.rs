//! The innermost loops. They know of slices and vectors, and nothing of graphs or threads.

pub(crate) mod ahead;
pub(crate) mod coded;
pub(crate) mod dense;
pub(crate) mod lanes;
pub(crate) mod library;
mod lookup;
pub(crate) mod math;
pub(crate) mod softmax;
